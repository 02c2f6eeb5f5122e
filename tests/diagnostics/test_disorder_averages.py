"""Reweighting an average over many samples of disorder, against the closed form for open chains."""

import numpy as np
import pytest

import ppl


def test_each_sample_keeps_its_own_weights():
    couplings = np.random.default_rng(0).normal(size=(60, 7))

    @ppl.model
    def chains():
        u, v = ppl.field("x", ppl.Lattice((8,), periodic=False), copies={"disorder": 60}).pairs()
        ppl.derived("average", ppl.energy("H", -(couplings * u * v).sum(-1), beta=0.4).mean())

    idata = ppl.sample(chains(), keep=["H", "average"], chains=2, cores=1, seed=1, progress=False)
    found = ppl.expectation(idata, lambda p: p["H"].mean("disorder"), beta=[0.2, 0.7])
    exact = [-(couplings * np.tanh(beta * couplings)).sum(1).mean() for beta in (0.2, 0.7)]
    assert (abs(found.mean - exact) < 4.5 * found.mcse).all() and (found.mcse < 0.02).all()
    with pytest.raises(ValueError, match="derives it for each copy"):
        ppl.expectation(idata, "average", beta=0.7)
