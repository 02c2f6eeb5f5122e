import arviz as az
import numpy as np
import pytest

from ppl.diagnostics import ess, mcse, rhat
from ppl.diagnostics.convergence import rhat_and_least_ess

CHANGES = {
    "plain": lambda x: x,
    "skewed": lambda x: np.exp(2 * x),
    "ties": lambda x: np.round(x).astype(int),
    "apart": lambda x: x + np.arange(len(x))[:, None, None],
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(
    ("correlation", "chains", "draws"),
    [(0, 4, 1000), (-0.7, 2, 301), (0.9, 4, 500), (0.999, 3, 3000), (0.5, 1, 200), (0.3, 4, 9), (0.5, 6, 14)],
)
def test_matches_arviz(autoregression, result, change, correlation, chains, draws):
    x = CHANGES[change](autoregression(correlation, (chains, draws, 3)))
    idata = result(x=x)
    for method in ("bulk", "mean"):
        np.testing.assert_allclose(ess(x, method), az.ess(idata, method=method)["x"], rtol=1e-6)
    np.testing.assert_allclose(mcse(x), az.mcse(idata)["x"], rtol=1e-6)
    if change != "ties":  # ArviZ counts a constant indicator as independent draws.
        expected = az.ess(idata, method="tail", prob=(0.05, 0.95))["x"]
        np.testing.assert_allclose(ess(x, "tail"), expected, rtol=1e-6)
    if chains > 1:
        np.testing.assert_allclose(rhat(x), az.rhat(idata)["x"], rtol=1e-6)


@pytest.mark.parametrize("change", CHANGES)
def test_the_shared_ranks_give_the_same_figures(autoregression, change):
    x = CHANGES[change](autoregression(0.9, (4, 501, 1)))[..., 0]
    assert rhat_and_least_ess(x) == (rhat(x), np.fmin(ess(x), ess(x, "tail")))


def test_ess_of_an_autoregression_is_known(autoregression):
    sizes = ess(autoregression(0.8, (4, 5000, 50)), "mean")
    assert sizes.mean() == pytest.approx(20000 * 0.2 / 1.8, rel=0.04)


def test_neither_location_nor_scale_matters(autoregression):
    x = autoregression(0.5, (4, 500))
    assert ess(x + 1e9, "mean") == pytest.approx(ess(x, "mean"), rel=1e-5)
    assert mcse(x * 1e-30) * 1e30 == pytest.approx(mcse(x))


def test_shapes_constants_and_missing_values(autoregression):
    x = autoregression(0, (2, 100, 2, 2))
    x[..., 0, 0], x[0, 5, 0, 1] = 0.1, np.nan
    x[..., 1, 0] = [[0.1], [0.7]]
    np.testing.assert_array_equal(np.isnan(ess(x)), [[True, True], [False, False]])
    assert mcse(x)[0, 0] == 0
    assert rhat(x)[1, 0] == np.inf
    assert ess(x)[1, 0] < 4
    assert isinstance(rhat(x[..., 1, 1]), float)
    assert np.isnan(ess(x[:, :3])).all()
    assert ess(np.zeros((2, 10, 0))).shape == (0,)


def test_draws_are_left_alone(autoregression):
    x = autoregression(0, (2, 100))
    before = x.copy()
    mcse(x)
    np.testing.assert_array_equal(x, before)


def test_bad_input():
    with pytest.raises(ValueError, match="chain, draw"):
        ess(np.zeros(10))
    with pytest.raises(ValueError, match="'bulk', 'tail' or 'mean'"):
        ess(np.zeros((2, 10)), "median")
