import arviz as az
import numpy as np
import pytest
import xarray as xr
from scipy.signal import lfilter


@pytest.fixture
def autoregression():
    """Stationary standard normal chains (chain, draw, ...) with a given lag-one correlation."""

    def draw(correlation, shape, seed=0):
        noise = np.random.default_rng(seed).normal(size=shape)
        noise[:, 1:] *= np.sqrt(1 - correlation**2)
        return lfilter([1], [1, -correlation], noise, axis=1)

    return draw


@pytest.fixture
def result():
    """Arrays (chain, draw, ...) as a result of the installed generation of ArviZ."""

    def wrap(**arrays):
        data = xr.Dataset(
            {k: (("chain", "draw", *(f"{k}_{i}" for i in range(v.ndim - 2))), v) for k, v in arrays.items()}
        )
        if az.__version__.startswith("0."):
            return az.InferenceData(posterior=data)
        return xr.DataTree.from_dict({"posterior": data})

    return wrap
