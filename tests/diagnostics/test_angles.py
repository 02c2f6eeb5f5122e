"""The expectation of an angle is its mean direction."""

import numpy as np
import pytest

import ppl

QUICK = dict(chains=2, cores=1, seed=1, progress=False)


def test_a_direction_at_the_branch_cut_and_none():
    @ppl.model
    def needles():
        ppl.prior("peaked", ppl.VonMises(np.array([3.0, 0.5]), 2.0))
        ppl.prior("flat", ppl.Circle())

    idata = ppl.sample(needles(), **QUICK)
    found = ppl.expectation(idata, "peaked")
    assert (abs(found.mean - [3.0, 0.5]) < 4.5 * found.mcse).all() and (found.mcse < 0.05).all()
    assert ppl.expectation(idata, "flat").mcse == np.inf
    with pytest.raises(ValueError, match="holds angles"):
        ppl.expectation(idata, "peaked", beta=1.0)
