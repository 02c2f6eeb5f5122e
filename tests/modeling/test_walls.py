"""A prior that bounds the data is sampled within what the data allow."""

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.diagnostics import mcse

pytestmark = pytest.mark.filterwarnings("error::ppl.diagnostics.SamplingWarning")
QUIET = dict(seed=1, cores=1, progress=False)


def assert_mean(draws, truth):
    assert abs(np.mean(draws) - truth) < 4 * mcse(np.asarray(draws, float))


def test_upper_limits_by_group_leave_out_missing_rows_and_those_of_no_weight():
    group, y = np.array([0, 0, 0, 1, 1, 1]), np.array([1.0, 4, 2, 1.5, np.nan, 9])

    @ppl.model
    def limits():
        u = ppl.prior("u", ppl.LogNormal(1, 0.8), shape=3)
        ppl.likelihood("y", ppl.Uniform(0, u[group]), y, missing="omit", weights=[1, 1, 1, 1, 1, 0])

    idata = ppl.sample(model := limits(), **QUIET)
    logs = np.log(idata["posterior"]["u"].values)
    for k, (rows, lowest) in enumerate([(3, np.log(4)), (1, np.log(1.5)), (0, -np.inf)]):
        mean = 1 - rows * 0.8**2
        assert_mean(logs[..., k], stats.truncnorm((lowest - mean) / 0.8, np.inf, mean, 0.8).mean())
    assert idata["sample_stats"]["lp"].values[0, 0] == pytest.approx(
        model.log_density({"u": np.exp(logs[0, 0])})
    )


def test_a_lower_limit_and_an_init():
    @ppl.model
    def least():
        ppl.likelihood("y", ppl.Pareto(2, ppl.prior("m", ppl.Uniform(0, 10))), [3.0, 5, 4, 8])

    assert_mean(ppl.sample(least(), init={"m": 1}, **QUIET)["posterior"]["m"].values, 3 * 9 / 10)
    assert_mean(ppl.sample(least(), init={"m": 3}, **QUIET)["posterior"]["m"].values, 3 * 9 / 10)
    with pytest.raises(ValueError, match="at most 3"):
        ppl.sample(least(), init={"m": 4}, **QUIET)


@pytest.mark.parametrize("noncentered", [None, True])
def test_limits_that_are_shifted_and_scaled(noncentered):
    """Each row confines its group's c to an interval, whichever the sign of its slope. One row has no slope."""
    group, slope = np.array([0, 0, 1, 1, 1]), np.array([1.0, 1, -2, 4, 0])

    @ppl.model
    def rounded():
        c = ppl.prior("c", ppl.Normal(1, 2), shape=2, noncentered=noncentered)
        centre = (3 - c / 2)[group] * slope
        ppl.likelihood("y", ppl.Uniform(centre - 1, 1 + centre), [2.0, 2.5, -4, 9.5, 0.5])

    draws = ppl.sample(rounded(), **QUIET)["posterior"]["c"].values
    for k, (low, high) in enumerate([(0, 3), (1, 1.75)]):
        law = stats.truncnorm((low - 1) / 2, (high - 1) / 2, 1, 2)
        assert_mean(draws[..., k], law.mean())
        assert_mean(draws[..., k] < law.ppf(0.05), 0.05)
        assert_mean(draws[..., k] > law.ppf(0.95), 0.05)


def test_a_hierarchy_of_limits_keeps_its_prior():
    y, grid = np.random.default_rng(0).uniform(0, 3, (8, 10)), np.linspace(-2, 4, 601)

    @ppl.model
    def limits():
        u = ppl.prior("u", ppl.LogNormal(ppl.prior("m", ppl.Normal(0, 1)), 0.3), shape=8)
        ppl.likelihood("y", ppl.Uniform(0, u[:, None]), y)

    above = stats.norm(grid - 10 * 0.3**2, 0.3).logsf(np.log(y.max(1))[:, None])
    terms = (above - 10 * grid).sum(0) - grid**2 / 2
    draws = ppl.sample(limits(), **QUIET)["posterior"]["m"].values
    assert_mean(draws, np.average(grid, weights=np.exp(terms - terms.max())))
