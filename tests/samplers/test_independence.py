"""Priors whose modes lie far apart, under the default samplers."""

import numpy as np
import pytest
from scipy import stats

import ppl

TWO_NORMALS = ppl.Mixture([0.3, 0.7], [ppl.Normal(-20, 0.5), ppl.Normal(40, 1.5)])


def near(result, g, truth):
    found = ppl.expectation(result, g)
    return np.all(abs(found.mean - truth) < 4.5 * found.mcse) and np.all(found.mcse < 0.05)


@pytest.mark.parametrize(
    ("dist", "share"),
    [
        (ppl.ZeroInflatedPoisson(0.6, 40), 0.6),
        (ppl.Mixture([0.3, 0.7], ppl.Poisson([2, 500])), 0.7),
        (TWO_NORMALS, 0.7),
        (ppl.Truncated(TWO_NORMALS, upper=40), 0.35 / 0.65),
    ],
)
@pytest.mark.parametrize("shape", [(), 20])
@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
def test_each_mode_gets_its_weight(dist, share, shape):
    result = ppl.sample(ppl.model(lambda: ppl.prior("x", dist, shape=shape))(), seed=1)
    assert near(result, lambda draw: draw["x"] > 15, share)


@pytest.mark.parametrize("sampler", [None, "tempering"])
@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
def test_the_likelihood_and_the_other_variables_count(sampler):
    @ppl.model
    def observed():
        share = ppl.prior("share", ppl.Beta(2, 2))
        x = ppl.prior("x", ppl.Mixture([1 - share, share], [ppl.Normal(-20, 0.5), ppl.Normal(40, 1.5)]))
        ppl.likelihood("y", ppl.Normal(x, 30), 25.0)

    low, high = stats.norm.pdf(25, [-20, 40], np.hypot(30, [0.5, 1.5]))
    upper, result = high / (low + high), ppl.sample(observed(), sampler, seed=1)
    assert near(result, lambda draw: draw["x"] > 15, upper)
    assert near(result, "share", 0.4 + 0.2 * upper)
