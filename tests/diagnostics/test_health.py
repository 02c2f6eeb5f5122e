import numpy as np
import pytest

from ppl.diagnostics import SamplingWarning, agree, check_health, ess, suggest_burn_in


@pytest.mark.parametrize("shape", [(4, 1000), (1, 1000), (4, 1000, 2000), (2, 50_000, 2), (32, 200, 3)])
def test_a_healthy_run_is_silent(autoregression, shape):
    assert check_health({"x": autoregression(0.5, shape)}, {"diverging": np.zeros(shape[:2], bool)}) == []


def test_constants_missing_values_rare_events_and_heavy_tails_are_silent(autoregression):
    x = autoregression(0.3, (4, 1000))
    draws = {
        "x": x,
        "constant": np.full((4, 1000, 2), 0.1),
        "root": np.where(x > 0, x, np.nan),
        "infinite": np.where(x > -2, x, -np.inf),
        "rare": (x > 3.2).astype(float),
        "bit": x > 0,
        "heavy": 1 / x,
        "empty": np.zeros((4, 1000, 0)),
    }
    assert check_health(draws, {}) == []


@pytest.mark.parametrize("fault", ["shifted", "narrow", "heavy and shifted"])
def test_one_bad_element_among_many_is_named(autoregression, fault):
    x = autoregression(0.2, (4, 1000, 20, 30))
    if fault == "heavy and shifted":
        x[:, :, 7, 11] = 1 / x[:, :, 7, 11]
    x[2, :, 7, 11] = x[2, :, 7, 11] / 4 if fault == "narrow" else x[2, :, 7, 11] + 2
    assert "R-hat is high for x[7, 11]" in check_health({"fine": x[..., 0, 0], "x": x}, {})[0]


def test_many_converged_elements_with_a_slow_part_are_seldom_said_to_disagree(autoregression):
    """As for tempered copies, where swaps are fast and valleys slow. The ESS is twice what is wanted."""
    shape, alarms = (2, 1000, 400), 0
    for seed in range(10):
        x = 0.92**0.5 * autoregression(0, shape, seed) + 0.08**0.5 * autoregression(0.96, shape, seed + 10)
        alarms += any("R-hat" in message for message in check_health({"x": x}, {}))
    assert alarms <= 2


def test_half_a_standard_deviation_between_chains_is_mostly_seen_among_many_elements(autoregression):
    found, healthy = 0, autoregression(0.6, (4, 1000, 500))
    for element in range(20):
        x = healthy.copy()
        x[1, :, element] += x.std() / 2
        found += any(f"R-hat is high for x[{element}]" in message for message in check_health({"x": x}, {}))
    assert found > 10


def test_slow_mixing_asks_for_more_draws(autoregression):
    messages = check_health({"slow": autoregression(0.95, (4, 1000))}, {})
    assert "(ESS) is low for slow" in messages[-1]


def test_divergences_name_the_variable_and_block(autoregression):
    x = autoregression(0, (4, 1000, 9))
    flags = x[..., 0] < -2.5
    (message,) = check_health({"theta": x[..., 1:], "tau": np.exp(x[..., 0])}, {"tau_diverging": flags})
    assert message.startswith(f"{flags.sum()} of 4000 transitions of the block tau diverged")
    assert "where tau is low." in message


def test_saturated_trees(autoregression):
    x = autoregression(0, (4, 1000))
    assert "maximum tree depth" in check_health({"x": x}, {"reached_max_treedepth": x > 0})[0]


def test_stuck_chains(autoregression):
    x, y = autoregression(0, (4, 1000)), autoregression(0, (4, 1000), seed=1)
    x[1] = 0.3
    assert "x never moved in chain 1" in check_health({"x": x, "y": y}, {}, continuous=["x", "y"])[0]
    assert "never moved in chains 0, 1" in check_health({"x": np.ones((2, 100))}, {})[0]


@pytest.mark.parametrize("shape", [(1, 100, 3), (4, 100, 3), (4, 100, 200), (2, 1000, 1)])
def test_converged_chains_agree_and_drifting_ones_do_not(autoregression, shape):
    runs = [autoregression(0.7, shape, seed) for seed in range(100)]
    assert sum(not agree(x) for x in runs) <= 3
    for x in runs:
        x[..., 0] += np.linspace(12, 0, shape[1])
    assert sum(agree(x) for x in runs) <= 3


def test_chains_apart_or_frozen_apart_disagree(autoregression):
    x = autoregression(0.5, (4, 200, 2))
    x[..., 1] = 5
    assert agree(x)
    assert not agree(x + np.array([0, 0, 0, 2])[:, None, None] * [1, 0])
    assert not agree(x + np.array([0, 0, 0, 2])[:, None, None] * [0, 1])


def test_suggested_burn_in_covers_the_transient(autoregression, result):
    x = autoregression(0.5, (4, 2000))
    assert suggest_burn_in(result(x=x)) < 50
    transient = 100 * 0.97 ** np.arange(2000)
    count = suggest_burn_in(result(x=x + transient))
    assert transient[count] < 0.1
    assert count < 500
    with pytest.warns(SamplingWarning, match="no burn-in is enough"):
        assert suggest_burn_in(result(x=x + 5 * np.arange(4)[:, None])) == 1000


def test_a_large_variable_does_not_lower_the_standard_for_a_scalar(autoregression):
    rho = autoregression(0.87, (4, 1000))
    assert 200 < min(ess(rho), ess(rho, "tail")) < 400
    messages = check_health({"effects": autoregression(0, (4, 1000, 3800), seed=1), "rho": rho}, {})
    assert "(ESS) is low for rho" in messages[-1]


def test_a_long_chain_that_alternates_is_seen_in_both_states(autoregression):
    x = autoregression(0, (4, 4000))
    x[0, 1::2] += 10
    assert "R-hat is high for x" in check_health({"x": x}, {})[0]
