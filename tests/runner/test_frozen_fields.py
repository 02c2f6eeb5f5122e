"""Chains that are held in different states of equal energy are reported."""

import numpy as np
import pytest

import ppl


def test_a_pattern_that_only_flips_whole():
    @ppl.model
    def plaquettes():
        x = ppl.field("x", ppl.Lattice((3, 3), periodic=True))
        rows = x * np.roll(x, 1, 0)
        ppl.energy("H", -rows * np.roll(rows, 1, 1), beta=4)

    with pytest.warns(ppl.SamplingWarning) as caught:
        ppl.sample(plaquettes(), seed=1, progress=False)
    assert any("R-hat is high for (x.flat" in str(warning.message) for warning in caught)
