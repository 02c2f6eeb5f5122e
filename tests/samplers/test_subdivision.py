"""NUTS subdivides the steps that are too coarse, and its draws stay exact."""

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.diagnostics import mcse

pytestmark = pytest.mark.filterwarnings("ignore::ppl.diagnostics.SamplingWarning")
QUIET = dict(seed=1, cores=1, progress=False)


def assert_quantiles(draws, law, shares):
    for share in shares:
        below = (draws < law.ppf(share)).astype(float)
        assert abs(below.mean() - share) < 4 * mcse(below), share


def subdivided_share(idata):
    """A tree, with a last half that it did not keep, has fewer steps than this otherwise."""
    found = idata["sample_stats"]
    return float((found["n_steps"] >= 2 ** (found["tree_depth"] + 1)).mean())


@pytest.mark.parametrize("tolerance", [0.1, 1.0])
def test_the_law_is_invariant_where_many_steps_subdivide(monkeypatch, tolerance):
    monkeypatch.setattr("ppl.samplers.nuts.adaptation.TOLERANCE", 0.0)
    monkeypatch.setattr("ppl.samplers.nuts.adaptation.LEAST_TOLERANCE", tolerance)
    monkeypatch.setattr("ppl.samplers.nuts.quarter.tree_share", lambda misfit: 1.0)
    model = ppl.model(lambda: ppl.prior("x", ppl.Gamma(0.3, 1), shape=2))()
    idata = ppl.sample(model, ppl.samplers.NUTS(target_accept=0.6), draws=50_000, **QUIET)
    assert subdivided_share(idata) > 0.1
    assert_quantiles(idata["posterior"]["x"].values[..., 0], stats.gamma(0.3), [0.01, 0.1, 0.5, 0.9, 0.99])


def test_a_chain_enters_the_neck_of_a_centred_funnel():
    @ppl.model
    def funnel():
        scale = np.exp(ppl.prior("v", ppl.Normal(0, 2)) / 2)
        ppl.prior("x", ppl.Normal(0, scale), shape=3, noncentered=False)

    idata = ppl.sample(funnel(), draws=20_000, **QUIET)
    assert_quantiles(idata["posterior"]["v"].values, stats.norm(0, 2), [0.005, 0.05, 0.5])


def test_a_gaussian_takes_whole_steps():
    model = ppl.model(lambda: ppl.prior("x", ppl.Normal(0, 1), shape=200))()
    assert subdivided_share(ppl.sample(model, **QUIET)) < 0.005
