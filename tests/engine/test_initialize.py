"""Ordinary models whose random starts are almost never valid as a whole."""

import numpy as np
import pytest
from run_models import Walk

import ppl

RNG = np.random.default_rng(0)
COUNTS = RNG.binomial(RNG.poisson(20, 30)[:, None], 0.5, (30, 3))
GROUP = np.repeat(np.arange(60), 3)
SIZES = RNG.uniform(0, 6, 180)
SEEN = RNG.random((80, 4)) < 0.5
INCOME, BOUGHT = RNG.normal(5e4, 2e4, 100), RNG.random(100) < 0.5


def abundance():
    n = ppl.prior("n", ppl.Poisson(20), shape=30)
    ppl.likelihood("y", ppl.Binomial(n[:, None], 0.5), COUNTS)


def occupancy():
    z = ppl.prior("z", ppl.Bernoulli(0.5), shape=80)
    ppl.likelihood("y", ppl.Bernoulli(z[:, None] * ppl.prior("p", ppl.Beta(2, 2))), SEEN)


def upper_bounds():
    theta = ppl.prior("theta", ppl.HalfNormal(5), shape=60)
    ppl.likelihood("y", ppl.Uniform(0, theta[GROUP]), SIZES)


def summed_bounds():
    parts = ppl.prior("parts", ppl.HalfNormal(5), shape=(180, 2))
    ppl.likelihood("y", ppl.Uniform(0, parts.sum(axis=1)), SIZES)


def latent_labels():
    z = ppl.prior("z", ppl.Bernoulli(0.5), shape=180)
    ppl.likelihood("y", ppl.Uniform(0, ppl.constant([1.0, 7.0])[z]), SIZES)


def unscaled():
    b = ppl.prior("b", ppl.Normal(0, 1))
    ppl.likelihood("y", ppl.Bernoulli(0.5 + 0.5 * np.tanh(b * INCOME)), BOUGHT)


@pytest.mark.parametrize(
    "function", [abundance, occupancy, upper_bounds, summed_bounds, latent_labels, unscaled]
)
def test_a_start_is_found(function):
    class Still(Walk):
        handles = {"continuous", "finite", "integer"}
        stats = {}

        def step(self, target, state, rng, tune):
            return state, {}

    idata = ppl.sample(ppl.model(function)(), Still(), warmup=0, draws=1, chains=8, seed=1)
    assert np.isfinite(idata.sample_stats.lp).all()
    assert len(np.unique(idata.sample_stats.lp)) > 1 or function is latent_labels


def test_chains_start_within_a_narrow_prior():
    model = ppl.model(lambda: ppl.prior("rate", ppl.LogNormal(-9, 0.1)))()
    still = ppl.samplers.RandomWalk(scale=1e-12)
    with pytest.warns(ppl.SamplingWarning):
        starts = ppl.sample(model, still, warmup=0, draws=100, chains=20, seed=1)["posterior"]["rate"].values[
            :, 0
        ]
    assert (abs(np.log(starts) + 9) < 0.5).all() and np.log(starts).std() > 0.05
