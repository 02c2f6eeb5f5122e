"""Trajectories of a quarter period: what they gain on a Gaussian, and that they are exact on anything."""

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.diagnostics import ess, mcse
from ppl.samplers import NUTS
from ppl.samplers.nuts import quarter


@ppl.model
def independent(dist, size):
    ppl.prior("x", dist, shape=size)


@ppl.model
def line(x, y):
    mean = ppl.prior("a", ppl.Normal(0, 10)) * x + ppl.prior("b", ppl.Normal(0, 10))
    ppl.likelihood("y", ppl.Normal(mean, ppl.prior("sigma", ppl.HalfNormal(5))), y)


def test_a_nearly_gaussian_posterior_gets_nearly_independent_draws():
    x = np.linspace(0, 10, 200)
    idata = ppl.sample(line(x, x + np.random.default_rng(0).normal(size=200)), seed=1)
    draws = np.stack([own.values for own in idata["posterior"].values()], axis=-1)
    squares = (draws - draws.mean((0, 1))) ** 2
    assert min(ess(draws).min(), ess(draws, "tail").min(), ess(squares).min()) > 2500
    assert idata["sample_stats"]["n_steps"].mean() < 4


@pytest.mark.parametrize(
    ("dist", "truth"),
    [
        (ppl.Gamma(2, 1), stats.gamma(2)),
        (ppl.StudentT(5, 0, 1), stats.t(5)),
        (ppl.Beta(2, 5), stats.beta(2, 5)),
    ],
    ids=["skewed", "heavy-tailed", "bounded"],
)
def test_they_are_exact_alone_and_far_from_a_gaussian(dist, truth, monkeypatch):
    monkeypatch.setattr(quarter, "tree_share", lambda misfit: 0.0)
    idata = ppl.sample(independent(dist, 2), draws=25_000, seed=1)
    assert np.ptp(idata["sample_stats"]["n_steps"].values) == 0
    for level in (0.01, 0.05, 0.5, 0.95, 0.99):
        below = (idata["posterior"]["x"].values < truth.ppf(level)).mean(-1)
        assert abs(below.mean() - level) < 4 * mcse(below)


@pytest.mark.filterwarnings("ignore::ppl.diagnostics.SamplingWarning")
def test_they_keep_within_max_treedepth():
    idata = ppl.sample(independent(ppl.Gamma(5, 1), 20), NUTS(0.99, max_treedepth=2), seed=1, draws=4000)
    assert idata["sample_stats"]["n_steps"].max() <= 3
