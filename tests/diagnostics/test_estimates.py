import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.diagnostics import estimate, expectation

TAIL = stats.norm.isf(0.02)


@pytest.mark.parametrize("correlation", [0.3, 0.98])
def test_intervals_cover(autoregression, result, correlation):
    idata = result(x=autoregression(correlation, (4, 1000, 1000)))  # Each column is one repeat.
    for g, truth, least, most in [
        ("x", 0, 0.92, 0.98),
        (lambda p: p["x"] ** 2, 1, 0.92, 0.98),
        (lambda p: p["x"] > TAIL, 0.02, 0.89, 1),
    ]:
        low, high = expectation(idata, g).interval()
        assert least <= np.mean((low <= truth) & (truth <= high)) <= most


def test_error_of_an_autoregression_is_known(autoregression, result):
    x = autoregression(0.8, (4, 20_000))
    found = expectation(result(x=x), "x")
    assert found.mean == pytest.approx(x.mean())
    assert found.mcse == pytest.approx(np.sqrt(9 / x.size), rel=0.1)
    assert str(found) == f"{found.mean:.3f} ± {found.mcse:.3f}"


def test_an_unseen_event_is_not_called_impossible(autoregression, result):
    idata = result(x=autoregression(0.9, (4, 1000)))
    low, high = expectation(idata, lambda p: p["x"] > 10).interval()
    assert low == 0
    assert 0.015 < high < 0.04  # About 6 in an effective sample size of 200.
    assert expectation(idata, lambda p: 0 * p["x"] + 0.1).interval() == (0.1, 0.1)


@pytest.mark.parametrize("correlation", [0.3, 0.97])
def test_jackknife_covers_a_variance(autoregression, result, correlation):
    x = autoregression(correlation, (4, 1000, 400))
    found = estimate(result(x=x), lambda p: p["x"].values.var(axis=(0, 1)))
    np.testing.assert_allclose(found.mean, x.var(axis=(0, 1)))
    exact = np.sqrt(2 * (1 + correlation**2) / (1 - correlation**2) / 4000)
    assert found.mcse.mean() == pytest.approx(exact, rel=0.12)
    low, high = found.interval()
    assert 0.91 <= np.mean((low <= 1) & (high >= 1)) <= 0.99


def test_jackknife_sees_chains_that_disagree(autoregression, result):
    idata = result(x=autoregression(0, (4, 500)) + 3 * np.arange(4)[:, None])
    assert estimate(idata, lambda p: p["x"].mean()).mcse > 1


def test_bad_input(autoregression, result):
    idata = result(x=autoregression(0, (2, 50)))
    for call, message in [
        (lambda: expectation(idata, "y"), "no 'y'. It has: x"),
        (lambda: expectation(idata, "x", group="prior"), "group 'prior'"),
        (lambda: expectation(idata, lambda p: p["x"].var()), "ppl.estimate"),
        (lambda: estimate(idata, lambda p: p["x"] ** 2), "ppl.expectation"),
        (lambda: expectation(idata, "x").interval(95), "between 0 and 1"),
        (lambda: expectation(result(x=np.zeros((2, 3))), "x"), "at least 4 draws"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_statistic_gets_the_arrays_that_it_uses(autoregression, result):
    x = autoregression(0.5, (2, 200, 3))
    idata = result(first=x[..., 0], rest=x[..., 1:])
    errors = [
        estimate(idata, statistic).mcse
        for statistic in (lambda p: p["first"].mean(), lambda p: sum(v.sum() for v in p.values()))
    ]
    assert errors[0] == estimate(result(x=x[..., 0]), lambda p: p["x"].mean()).mcse
    assert errors[1] == pytest.approx(estimate(result(x=x), lambda p: p["x"].sum()).mcse)


def test_a_variable_that_was_thinned_further_is_found():
    @ppl.model
    def pair():
        ppl.derived("square", ppl.prior("x", ppl.Normal(0, 2)) ** 2)

    idata = ppl.sample(pair(), keep={"x": 1, "square": 5}, seed=1)
    assert expectation(idata, "square").mean == pytest.approx(
        np.mean(idata.posterior["x"].values[:, 4::5] ** 2)
    )
