"""Failed solves draw a warning if they cut into the posterior, and only then."""

import warnings

import numpy as np
import pytest

import ppl


@ppl.model
def explosion(centre):
    """The solution 1 / (1 - k t) ends at t = 1 / k, so solves fail from k = 1 on. The data say nothing."""
    k = ppl.prior("k", ppl.Normal(centre, 0.1))
    end = ppl.odeint(lambda t, y: k * y**2, 1.0, [0, 1], max_steps=200)[-1]
    ppl.likelihood("y", ppl.Normal(np.tanh(end), 1e3), 0.0)


def is_warned(model, sampler):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ppl.sample(model, sampler, seed=1)
    return any("failed at" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    "sampler",
    ["slice", *(pytest.param(name, marks=pytest.mark.slow) for name in ("nuts", "tempering", "smc"))],
)
def test_only_failures_near_the_draws_are_warned_of(sampler):
    assert is_warned(explosion(0.9), sampler)
    assert not is_warned(explosion(0.3), sampler)


def test_optimize_says_when_failures_stop_it():
    with pytest.warns(ppl.SamplingWarning, match="solver fails"):
        assert not ppl.optimize(explosion(1.2), seed=1).converged


def test_stiffness_does_not_cut_off_a_posterior():
    @ppl.model
    def decay():
        k = ppl.prior("k", ppl.LogNormal(4.5, 1))
        ppl.likelihood("y", ppl.Normal(ppl.odeint(lambda t, y: k * (1 - y), 0.0, [50, 200], t0=0), 1), [1, 1])

    idata = ppl.sample(decay(), "slice", draws=300, warmup=100, seed=1)
    draws = np.log(idata.posterior["k"].values)
    assert abs(draws.mean() - 4.5) < 4 / np.sqrt(ppl.diagnostics.ess(draws))
