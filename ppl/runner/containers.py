"""xarray's Dataset and DataTree, made from parts that are known to fit together.

The public constructors copy, align and merge their arguments, which takes longer than all the draws of a small
model. So releases of xarray that we have tested get the same objects by the route that xarray takes internally.
"""

import functools
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import numpy as np

from ppl.native.memory import Array

LAST_TESTED = (2026, 12)
"""The year and month of an xarray release. Later ones use the public constructors, which are only slower."""
MOST_SHARED = 10_000


@functools.cache
def version(distribution: str) -> str:
    return metadata.version(distribution)


def _is_tested() -> bool:
    return tuple(map(int, version("xarray").split(".")[:2])) <= LAST_TESTED


def new_dataset(
    arrays: Mapping[str, tuple[tuple[str, ...], Array]], coords: Mapping[str, Array], attrs: Mapping[str, Any]
) -> Any:
    """From each variable's dimensions and numbers, and each dimension's labels."""
    import xarray as xr

    if not _is_tested() or not arrays.keys().isdisjoint(coords):
        return xr.Dataset(arrays, coords, dict(attrs))
    variables: dict[str, Any] = {
        name: xr.Variable(dims, array, fastpath=True) for name, (dims, array) in arrays.items()
    }
    indexes = {}
    for dim, own in coords.items():
        shared = own.dtype == np.int64 and own.size <= MOST_SHARED
        indexes[dim], ticks = _numbered(dim, own.tobytes()) if shared else _index(dim, own)
        variables[dim] = ticks.copy(deep=False)  # Its attributes are each Dataset's own.
    return xr.Dataset._construct_direct(variables, set(coords), attrs=dict(attrs), indexes=indexes)


def _index(dim: str, labels: Array) -> tuple[Any, Any]:
    """A dimension's index, and its coordinate variable."""
    import xarray as xr

    coords = xr.Coordinates({dim: labels})
    return coords.xindexes[dim], coords.variables[dim]


@functools.lru_cache(maxsize=64)
def _numbered(dim: str, labels: bytes) -> tuple[Any, Any]:
    """An index is slow to build and read-only, so results share those of whole numbers."""
    return _index(dim, np.frombuffer(labels, np.int64))


def new_tree(groups: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """A DataTree with an empty root. It takes the Datasets over, so the caller must not go on using them."""
    import xarray as xr

    if not _is_tested():
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=dict(attrs)), **groups})

    def node(name: str | None, dataset: Any, parent: Any) -> Any:
        made = xr.DataTree.__new__(xr.DataTree)
        made._set_node_data(dataset)
        made._parent, made._children, made._name = parent, {}, name
        return made

    root = node(None, new_dataset({}, {}, attrs), None)
    root._children = {name: node(name, group, root) for name, group in groups.items()}
    return root
