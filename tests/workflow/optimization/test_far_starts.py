"""`optimize` from starts that are hundreds of orders of magnitude below the peak."""

import numpy as np
import pytest

import ppl


@pytest.mark.parametrize("columns", [1, 12])
def test_unscaled_predictors_reach_the_maximum_from_every_start(columns):
    rng = np.random.default_rng(columns)
    design = np.column_stack([np.ones(300), rng.normal(5e4, 2e4, (300, columns))])
    counts = rng.poisson(np.exp(design[:, 1] / 4e4))

    @ppl.model
    def claims():
        b = ppl.prior("b", ppl.Flat(), shape=columns + 1)
        ppl.likelihood("y", ppl.Poisson(np.exp(design @ b)), counts)

    exact = np.linalg.lstsq(design, np.log(counts + 1))[0]
    for _ in range(30):  # Newton's method.
        mean = np.exp(design @ exact)
        exact += np.linalg.solve(design.T * mean @ design, design.T @ (counts - mean))

    steep = np.r_[0, np.full(columns, 4e-3 / columns)]
    modes = [*ppl.optimize(claims(), seed=1).restarts, ppl.optimize(claims(), init={"b": steep})]
    for mode in modes:
        assert mode.converged
        np.testing.assert_allclose(design @ mode.values["b"], design @ exact, atol=1e-5)
