"""Results that are assembled directly equal those of xarray's public constructors."""

import pickle

import numpy as np
import pytest
import xarray as xr

from ppl.runner import containers

COORDS = {"chain": np.arange(2), "town": np.array(["Leeds", "York", "Hull"]), "time": np.array([0.5])}
ARRAYS = {"x": (("chain", "town"), np.arange(6.0).reshape(2, 3)), "k": (("time",), np.array([3]))}


@pytest.fixture(autouse=True, params=["direct", "public"])
def route(request, monkeypatch):
    monkeypatch.setattr(containers, "LAST_TESTED", (9999, 1) if request.param == "direct" else (0, 0))


def test_a_dataset_is_that_of_the_public_constructor():
    made, other = (containers.new_dataset(ARRAYS, COORDS, {"seed": 1}) for _ in range(2))
    other["chain"].attrs["note"] = other.attrs["note"] = "Not shared."
    expected = xr.Dataset(ARRAYS, COORDS, {"seed": 1})
    xr.testing.assert_identical(made, expected)
    assert repr(made) == repr(expected) and made["x"].sel(chain=1, town="York") == 4
    with pytest.raises(ValueError, match="conflicting sizes"):
        containers.new_dataset(ARRAYS, COORDS | {"chain": np.arange(3)}, {})
    with pytest.raises(ValueError, match="both data_vars and coords"):
        containers.new_dataset({"chain": (("chain",), np.zeros(2))}, COORDS, {})


def test_a_tree_is_that_of_the_public_constructor():
    groups = {name: containers.new_dataset(ARRAYS, COORDS, {"of": name}) for name in ("posterior", "prior")}
    expected = xr.DataTree.from_dict({"/": xr.Dataset(attrs={"seed": 1}), **groups})
    made = containers.new_tree(groups, {"seed": 1})
    for tree in (made, made.copy(deep=True), pickle.loads(pickle.dumps(made))):
        xr.testing.assert_identical(tree, expected)
        assert repr(tree) == repr(expected) and tree["prior"].root is tree and tree["prior"].path == "/prior"
    made["posterior"]["y"] = made["posterior"]["x"] + 1
    del made["prior"]
    assert list(made.children) == ["posterior"] and "y" in made["posterior"]
