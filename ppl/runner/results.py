"""Arrays into ArviZ's container: `InferenceData` under ArviZ 0.x, `xarray.DataTree` under 1.x."""

import functools
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import Any

import numpy as np

from ppl.expressions.node import value_of
from ppl.modeling.joint import Model
from ppl.native.memory import Array


@functools.cache
def version(distribution: str) -> str:
    return metadata.version(distribution)


def dataset(
    model: Model,
    arrays: Mapping[str, Array],
    leading: Mapping[str, Array],
    attrs: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """An xarray Dataset. `leading` labels the first axes; the rest are `dims`, by default the model's."""
    import xarray as xr

    axes = dims if dims is not None else {name: model.variables[name].dims for name in arrays}
    coords = dict(leading)
    for name, array in arrays.items():
        for dim, size in zip(axes.get(name, ()), array.shape[len(leading) :]):
            if dim not in coords:
                coords[dim] = model.dimensions.labels.get(dim, np.arange(size))
    variables = {name: ((*leading, *axes.get(name, ())), array) for name, array in arrays.items()}
    return xr.Dataset(variables, coords, dict(attrs or {}))


def observed_data(model: Model) -> Any:
    arrays = {
        name: value_of(v.data).astype(v.dtype if v.missing is None else float)
        for name, v in model.variables.items()
        if v.data is not None
    }
    return dataset(model, arrays, {})


def inference_data(groups: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """The groups that hold anything, in the container of the installed ArviZ."""
    filled = {name: group for name, group in groups.items() if len(group)}
    if version("arviz").startswith("0."):
        import arviz as az

        return az.InferenceData(attrs=dict(attrs), **filled)
    import xarray as xr

    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=dict(attrs)), **filled})
