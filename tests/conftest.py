import platform
import signal

import matplotlib
import numpy as np
import pytest
import xarray as xr

from ppl.runner.results import inference_data, observed_data

matplotlib.use("Agg")
# A shell starts a background job with Ctrl-C ignored, and several tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(
        f"ppl ran on {platform.system()} {platform.machine()}, with NumPy {np.__version__}"
    )


@pytest.fixture(autouse=True)
def close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")


@pytest.fixture
def assert_moments():
    def check(draws, mean, covariance):
        """Independent draws, as rows, have this mean and covariance, within 4.5 standard errors."""
        rows = np.reshape(draws, (-1, len(covariance))) - mean
        for terms, expected in ((rows, 0), (rows[:, :, None] * rows[:, None, :], covariance)):
            errors = terms.std(0) / np.sqrt(len(rows))
            np.testing.assert_array_less(abs(terms.mean(0) - expected), 4.5 * errors + 1e-9)

    return check


@pytest.fixture
def assert_gradient():
    def check(model, values):
        """The compiled gradient matches central differences along a random direction."""
        rng = np.random.default_rng(0)
        moves = {name: rng.normal(size=np.shape(value)) * 1e-7 for name, value in values.items()}
        ends = [model.log_density({k: values[k] + side * moves[k] for k in values}) for side in (1, -1)]
        change = sum(np.sum(slope * moves[name]) for name, slope in model.gradient(values).items())
        assert change * 1e7 == pytest.approx((ends[0] - ends[1]) * 5e6, rel=1e-5)

    return check


@pytest.fixture
def fitted():
    def fit(model, **values):
        """A result whose posterior is 8,000 copies of one point."""
        leading = {"chain": np.arange(1), "draw": np.arange(8000)}
        arrays = {name: (tuple(leading), np.full((1, 8000), value)) for name, value in values.items()}
        return inference_data(
            {"posterior": xr.Dataset(arrays, leading), "observed_data": observed_data(model)}, {}
        )

    return fit
