import matplotlib.pyplot as plt
import numpy as np
import pytest

from ppl import plots
from ppl.diagnostics import expectation


def test_running_estimate_ends_at_the_expectation(autoregression, result):
    x = autoregression(0.8, (4, 1000))
    ax = plots.running_estimate(result(x=x), "x", exact=0)
    counts, means = ax.lines[0].get_data()
    np.testing.assert_allclose(means, [x[:, :count].mean() for count in counts])
    band = ax.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(
        np.unique(band[band[:, 0] == 1000, 1]), expectation(result(x=x), "x").interval()
    )


def test_snapshots_share_a_colour_scale(result):
    x = np.random.default_rng(0).integers(2, size=(2, 30, 5, 6))
    x[1, 0] = 1
    axes = plots.snapshots(result(x=x), "x", chain=1, draws=[0, -1])
    assert [ax.get_title() for ax in axes] == ["draw 0", "draw 29"]
    assert [ax.images[0].get_clim() for ax in axes] == [(0, 1), (0, 1)]
    np.testing.assert_array_equal(axes[1].images[0].get_array(), x[1, -1])
    assert len(plots.snapshots(x[0], axes=plt.subplots(3, 5)[1])) == 12


def test_bad_input(result):
    idata = result(x=np.zeros((2, 30, 5)))
    with pytest.raises(ValueError, match="one number a draw"):
        plots.running_estimate(idata, "x")
    with pytest.raises(ValueError, match="two dimensions"):
        plots.snapshots(idata, "x")
    with pytest.raises(ValueError, match="Name the field"):
        plots.snapshots(idata)
