"""Arrays into ArviZ's container: `InferenceData` under ArviZ 0.x, `xarray.DataTree` under 1.x."""

import contextlib
import functools
import importlib
import json
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any, Protocol, TypeAlias

import numpy as np

from ppl.expressions.graph.node import value_of
from ppl.modeling.joint import Model
from ppl.native.memory import Array
from ppl.runner.layout import STATS, Average, Track

Groups: TypeAlias = dict[str, dict[str, Array]]


class Store(Protocol):
    tracks: dict[str, Track]

    def read(self, key: str, chains: int, width: int) -> Array: ...


@functools.cache
def version(distribution: str) -> str:
    return metadata.version(distribution)


def load_container() -> None:
    """Import what results are made of. It takes about a second, which Ctrl-C should not have to wait for."""
    importlib.import_module("arviz" if version("arviz").startswith("0.") else "xarray")


def dataset(
    model: Model,
    arrays: Mapping[str, Array],
    leading: Mapping[str, Array],
    attrs: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """An xarray Dataset. `leading` labels the first axes; the rest are `dims`, by default the model's."""
    axes = dims if dims is not None else {name: model.variables[name].dims for name in arrays}
    return labelled(arrays, leading, axes, model.dimensions.labels, attrs or {})


def labelled(
    arrays: Mapping[str, Array],
    leading: Mapping[str, Array],
    axes: Mapping[str, Sequence[str]],
    labels: Mapping[str, Array],
    attrs: Mapping[str, Any],
) -> Any:
    """As `dataset`, with no model. An axis that has no `labels` is numbered."""
    import xarray as xr

    coords = dict(leading)
    for name, array in arrays.items():
        for dim, size in zip(axes.get(name, ()), array.shape[len(leading) :]):
            if dim not in coords:
                coords[dim] = labels[dim] if dim in labels else np.arange(size)
    # ArviZ cannot summarise a variable of truth values, though it wants them among the statistics.
    arrays = {name: x.astype(int) if x.dtype == bool and name in axes else x for name, x in arrays.items()}
    variables = {
        name: xr.Variable((*leading, *axes.get(name, ())), np.asarray(array), fastpath=True)
        for name, array in arrays.items()
    }
    indexes, ticks = {}, {}
    for dim, own in coords.items():
        shared = own.dtype == np.int64 and own.size <= 10_000
        indexes[dim], ticks[dim] = _numbered(dim, own.tobytes()) if shared else _index(dim, own)
    return xr.Dataset(variables, xr.Coordinates(ticks, indexes), dict(attrs))


def _index(dim: str, labels: Array) -> tuple[Any, Any]:
    """A dimension's index, and its coordinate variable."""
    import xarray as xr

    coords = xr.Coordinates({dim: labels})
    return coords.xindexes[dim], coords.variables[dim]


@functools.lru_cache(maxsize=64)
def _numbered(dim: str, labels: bytes) -> tuple[Any, Any]:
    """Building indexes is a tenth of a small run's time too. These are read-only, so results can share them."""
    return _index(dim, np.frombuffer(labels, np.int64))


def read_groups(store: Store, chains: int, draws: int | None = None, prefix: str = "") -> Groups:
    """Everything stored, or its first `draws` draws. With the prefix "warmup_", those of the warm-up."""
    groups: Groups = {}
    for key, track in store.tracks.items():
        rows = store.read(prefix + key, chains, track.width)[:, : draws and draws // track.every]
        for column, values in track.split(rows):
            typed = values != 0 if column.dtype == "bool" else values
            groups.setdefault(column.group, {})[column.name] = typed
    return groups


def draw_datasets(
    store: Store, groups: Groups, labels: Mapping[str, Array], attrs: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """A Dataset for each group. A draw has the same label in all, however far it was thinned."""
    tracks = store.tracks.values()
    every = {column.group: track.every for track in tracks for column in track.columns}
    datasets = {}
    for group, arrays in groups.items():
        (chains, count), step = max(array.shape[:2] for array in arrays.values()), every[group]
        arrays = {name: _padded(array, count) for name, array in arrays.items()}
        arrays |= _over_blocks(arrays) if group == STATS else {}
        leading = {"chain": np.arange(chains), "draw": np.arange(step - 1, count * step, step)}
        axes = {c.name: c.dims for track in tracks for c in track.columns if c.group == group != STATS}
        datasets[prefix + group] = labelled(arrays, leading, axes, labels, attrs)
    return datasets


def _over_blocks(stats: Mapping[str, Array]) -> dict[str, Array]:
    """The statistics that ArviZ reads by name, where several blocks each report their own.

    A flag is set if any block's is. Energies of different blocks do not add up to one Hamiltonian, so `energy` is
    that of the block with the lowest E-BFMI (Betancourt 2016, arXiv:1604.00695): ArviZ then sees the worst.
    """
    blocks = [name.removesuffix("diverging") for name in stats if name.endswith("_diverging")]
    found = {}
    for key in ("diverging", "reached_max_treedepth", "energy"):
        own = [stats[block + key] for block in blocks if block + key in stats]
        if own and key not in stats:
            found[key] = min(own, key=_lowest_bfmi) if key == "energy" else np.any(np.greater(own, 0), 0)
    return found


def _lowest_bfmi(energy: Array) -> float:
    if energy.shape[1] < 2:
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.min(np.square(np.diff(energy)).mean(1) / energy.var(1)))


def _padded(array: Array, count: int) -> Array:
    """A statistic that a later release no longer records is NaN in that release's draws."""
    missing = count - array.shape[1]
    return np.hstack([array, np.full((len(array), missing), np.nan)]) if missing else array


def means(
    averages: Sequence[Average], sums: Sequence[Sequence[Array]], counts: Sequence[int]
) -> dict[str, Array]:
    """Each chain's averages, from its sums and its number of draws. A field's are the frequencies of its values."""
    found = {}
    for (name, shape, _, values), own in zip(averages, zip(*sums)):
        mean = np.stack(own)
        for row, count in zip(mean, counts):
            row /= count or np.nan
        if values is None:
            found[name] = mean.reshape(len(mean), *shape)
        else:
            found[name] = np.moveaxis(mean.reshape(len(mean), -1, *shape), 1, -1)
    return found


def mean_dataset(
    averages: Sequence[Average], arrays: Mapping[str, Array], labels: Mapping[str, Array]
) -> Any:
    values = {f"{name}_value": own for name, *_, own in averages if own is not None}
    axes = {name: (*dims, *[f"{name}_value"] * (own is not None)) for name, _, dims, own in averages}
    chains = np.arange(len(next(iter(arrays.values()))))
    return labelled(arrays, {"chain": chains}, axes, {**labels, **values}, {})


def attribute(value: Any) -> Any:
    """A value as netCDF can hold it: a truth value as 0 or 1, and what is not numbers or text as JSON."""
    if isinstance(value, str | float):
        return value
    with contextlib.suppress(ValueError):  # Rows of different lengths.
        array = np.asarray(value)
        if array.dtype.kind in "biuf" and array.ndim <= 1 and array.size:
            array = array.astype(int) if array.dtype == bool else array.copy()
            return array if array.ndim else array.item()
    return json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else repr(item))


def label_attributes(model: Model) -> dict[str, str]:
    """What `predict` must know of a fit's labels: which dimensions had any, and what each code stood for."""
    dimensions = model.dimensions
    coded = {name: labels for name, labels in dimensions.categories.items() if name in dimensions.coded}
    return {"labelled": json.dumps([*dimensions.labels])} | (
        {"categories": json.dumps(coded)} if coded else {}
    )


def observed_data(model: Model) -> Any:
    gaps = {name for name, likelihood in model.likelihoods.items() if likelihood.incomplete}
    arrays = {
        name: value_of(data).astype(float if name in gaps else model.variables[name].dtype)
        for name, data in model.observed.items()
    }
    return dataset(model, arrays, {})


def inference_data(groups: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """The groups that hold anything, in the container of the installed ArviZ."""
    filled = {name: group for name, group in groups.items() if len(group)}
    if version("arviz").startswith("0."):
        import arviz as az

        return az.InferenceData(attrs=dict(attrs), **filled)
    import xarray as xr

    tree = xr.DataTree()  # Half the time of `from_dict`, which copies each group again.
    tree.attrs, tree.children = dict(attrs), {name: xr.DataTree(group) for name, group in filled.items()}
    return tree
