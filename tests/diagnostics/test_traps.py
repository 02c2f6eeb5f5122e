"""Models that trap a chain, and the warnings that they draw."""

import numpy as np
import pytest
from scipy.special import expit

import ppl
from ppl.diagnostics import check_health


def test_a_wall_is_named_when_most_transitions_diverge():
    @ppl.model
    def highest(lower):
        top = ppl.prior("top", ppl.Truncated(ppl.Pareto(2, 1), lower))
        ppl.likelihood("y", ppl.Uniform(0, top**2), np.linspace(0, 49, 15))

    with pytest.warns(ppl.SamplingWarning) as caught:
        ppl.sample(highest(None), seed=1, progress=False)
    assert "a wall" in str(caught[0].message)
    top = ppl.expectation(ppl.sample(highest(7), seed=1, progress=False), "top")
    assert abs(top.mean - 7 * 32 / 31) < 4 * top.mcse


def test_a_switch_with_one_value_is_named_only_if_something_can_hold_it():
    draws = {"z": np.ones((4, 100, 2), int)}
    assert check_health(draws, {}, continuous=[]) == []
    assert "z has one value" in check_health(draws, {}, continuous=[], switches={"z": "x"})[0]
    draws["z"][..., 1] = np.random.default_rng(0).integers(0, 2, (4, 100))
    assert not any("one value" in message for message in check_health(draws, {}, switches={"z": "x"}))


def test_a_forgotten_link_is_named():
    x = np.linspace(-1, 1, 60)

    @ppl.model
    def unlinked():
        a, b = ppl.prior("a", ppl.Normal(0, 1)), ppl.prior("b", ppl.Normal(0, 1))
        ppl.likelihood("y", ppl.Bernoulli(a + b * x), np.random.default_rng(0).random(60) < expit(4 * x))

    with pytest.warns(ppl.SamplingWarning) as caught:
        ppl.sample(unlinked(), seed=1, progress=False)
    message = next(str(warning.message) for warning in caught if "diverged" in str(warning.message))
    assert "in likelihood 'y', Bernoulli's p must be" in message and "non-centre" not in message


def test_a_funnel_is_not_blamed_on_a_range_that_is_far_away():
    @ppl.model
    def funnel():
        ppl.prior("x", ppl.Normal(0, np.exp(ppl.prior("v", ppl.Normal(0, 3)))), shape=3, noncentered=False)
        ppl.likelihood("y", ppl.Poisson(ppl.prior("rate", ppl.Normal(50, 1))), 48)

    with pytest.warns(ppl.SamplingWarning, match="non-centre"):
        ppl.sample(funnel(), seed=1, progress=False)


def test_a_parameter_out_of_range_at_the_start_is_named():
    @ppl.model
    def counts():
        ppl.likelihood(
            "y", ppl.Poisson(ppl.prior("a", ppl.Normal(0, 1)) * np.array([0, 1, 2]) + 1), [1, 2, 3]
        )

    with pytest.raises(ValueError, match=r"likelihood 'y', Poisson's \w+ must be .*but is -1 at row 1"):
        ppl.sample(counts(), init={"a": -2})
