"""The groups of a result: read from whatever holds the draws, and put together so that they agree."""

import json
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from ppl.diagnostics.results import dataset
from ppl.expressions.graph.node import value_of
from ppl.modeling.joint import Model
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array
from ppl.runner import results
from ppl.runner.inputs import data_groups, input_groups
from ppl.workflow.optimization.modes import Mode
from ppl.workflow.predictive.rows import present_rows

Datasets: TypeAlias = dict[str, Any]
DATA = ("observed_data", "constant_data")
COMPLETED = "completed_data"
"""Censored data, with a draw from within each interval. The model drew those, so they are kept apart."""
PAIRED = (COMPLETED, "posterior_predictive", "predictions", "prior_predictive", "log_likelihood")
"""The groups that ArviZ pairs with the data, row by row."""


def groups_of(idata: Any, model: Model) -> Datasets:
    """The groups of a result. A Dataset of draws, the output of `az.extract` or a `Mode` is a posterior."""
    import xarray as xr

    if isinstance(idata, Mode):
        return _of_mode(idata, model)
    if isinstance(idata, xr.DataTree) and not idata.children:
        idata = idata.to_dataset()
    if isinstance(idata, xr.DataArray):
        idata = idata.to_dataset()
    if isinstance(idata, xr.Dataset):
        return {"posterior": by_chain(idata)}
    return {"posterior": dataset(idata, "posterior")} | {name: dataset(idata, name) for name in idata}


def by_chain(draws: Any) -> Any:
    """Draws that `az.extract` stacked along "sample", as one chain. Others as they are."""
    if "sample" not in draws.dims:
        return draws
    stacked = [name for name, coord in draws.coords.items() if "sample" in coord.dims]
    draws = draws.drop_vars(stacked).rename(sample="draw").expand_dims(chain=[0])
    return draws.assign_coords(draw=np.arange(draws.sizes["draw"])).transpose("chain", "draw", ...)


def _of_mode(mode: Mode, model: Model) -> Datasets:
    """A posterior of one draw. A `Mode` that was made by hand is taken to be of this model."""
    own = mode.model or model
    values = {name: np.asarray(x)[None, None] for name, x in mode.values.items() if name in own.recordable}
    attrs = {
        "samplers": json.dumps([{"variables": own.latents}]),
        **results.label_attributes(own),
    }
    posterior = results.dataset(own, values, {"chain": np.arange(1), "draw": np.arange(1)}, attrs)
    return {"posterior": posterior} | (input_groups(own, values) if mode.model else {})


def extended_result(idata: Any, groups: Datasets, model: Model, added: Datasets) -> Any:
    """A result with the `groups` of `idata` and some `added`, and with the model's data in place of any others.

    The fit's own data then move to `fit_observed_data` and `fit_constant_data`, and groups that were paired with
    other data are dropped. Beside a `log_likelihood`, all groups leave out the rows that it does.
    """
    whole = data_groups(model)
    scored = _without_missing(whole, model)
    if not any(_same_data(groups, data, model) for data in (whole, scored)):
        groups = {name: group for name, group in groups.items() if name not in PAIRED}
    if "posterior_predictive" in added:
        groups = {name: group for name, group in groups.items() if name != "predictions"}
    result = in_agreement(groups | whole | added, model)
    changed = any(name in groups and not _equal(groups[name], result[name]) for name in DATA)
    if changed and not any(f"fit_{name}" in groups for name in DATA):
        result |= {f"fit_{name}": groups[name] for name in DATA if name in groups}
    return results.inference_data(result, getattr(idata, "attrs", {}))


def in_agreement(groups: Datasets, model: Model) -> Datasets:
    """The groups, with the data in the form that their replicates and their scores have."""
    copied = any(own.repeats for own in model.likelihoods.values())
    return _without_missing(groups, model) if copied or "log_likelihood" in groups else groups


def _same_data(groups: Datasets, data: Datasets, model: Model) -> bool:
    """Whether the result's groups are of these data, as far as it says."""
    if "observed_data" not in groups:
        for name in ("posterior_predictive", "prior_predictive"):
            for own, array in groups.get(name, {}).items():
                if own in model.likelihoods and array.shape[2:] != model.likelihoods[own].shape:
                    return False
    return all(name not in groups or _equal(groups[name], data[name]) for name in DATA)


def _equal(first: Any, second: Any) -> bool:
    return bool(first is second or first.equals(second))


def _without_missing(groups: Datasets, model: Model) -> Datasets:
    """The groups with only the rows that were observed. Whole replicates, with imputations, move to `predictions`."""
    groups = dict(groups)
    for name, likelihood in model.likelihoods.items():
        if likelihood.missing is None and not likelihood.repeats:
            continue
        if not (dims := likelihood.dims[: likelihood.row_ndim]):  # A single event has a single score.
            continue
        rows, coords = present_rows(model, likelihood)
        if _along(replicates := groups.get("posterior_predictive", {}), [name], dims):
            groups["predictions"] = groups.get("predictions", replicates[[]]).assign(replicates[[name]])
            # A series that was only filled in has no replicates: it would seem to predict its data perfectly.
            if likelihood.dist.is_series and _holds_data(replicates[name], likelihood):
                groups["posterior_predictive"] = replicates.drop_vars(name)
        chosen = {g: [name] for g in ("observed_data", COMPLETED, "posterior_predictive", "prior_predictive")}
        # Predictors that another likelihood shares stay whole.
        if all(dims[0] not in other.dims for other in model.likelihoods.values() if other is not likelihood):
            chosen["constant_data"] = list(groups.get("constant_data", ()))
        for group, names in chosen.items():
            for own in _along(groups.get(group, {}), names, dims):
                groups[group] = _selected(groups[group], own, dims, rows, coords)
        data = groups["observed_data"]
        if not data[name].isnull().any():  # Counts were floats only to hold NaN.
            groups["observed_data"] = data.assign({name: data[name].astype(likelihood.dtype, copy=False)})
    return groups


def _along(group: Any, names: list[str], dims: tuple[str, ...]) -> list[str]:
    """Those of the names that the group has, with all these dimensions."""
    return [name for name in names if name in group and set(dims) <= set(group[name].dims)]


def _holds_data(draws: Any, likelihood: Likelihood) -> bool:
    """Whether a series that has a gap equals its data at all other steps, in every draw."""
    if likelihood.data is None or likelihood.missing is None:
        return False
    event = tuple(range(-likelihood.dist.event_ndim, 0))
    same = ((draws.values == value_of(likelihood.data)).all((0, 1)) | likelihood.missing).all(event)
    return bool((same & likelihood.missing.any(event) & ~likelihood.missing.all(event)).any())


def _selected(group: Any, name: str, dims: tuple[str, ...], rows: Array, coords: Mapping[str, Array]) -> Any:
    """The group with one variable cut down to some flat positions of `dims`, along the dimension in `coords`."""
    import xarray as xr

    (dim,), array = coords, group[name].variable
    places = np.unravel_index(rows, [array.sizes[own] for own in dims])
    array = array.isel({own: xr.Variable(dim, at) for own, at in zip(dims, places)})
    return without_unused(group.assign({name: array}).assign_coords(coords), dims)


def without_unused(group: Any, dims: tuple[str, ...]) -> Any:
    """The group without those of the `dims` that no variable has any more. ArviZ's plots would look for them."""
    return group.drop_dims(
        [own for own in dims if all(own not in x.dims for x in group.values())], errors="ignore"
    )


def draw_count(leading: Mapping[str, Array]) -> int:
    """How many draws there are, given the labels of the chains and of the draws."""
    return math.prod(map(len, leading.values()))


def as_group(
    model: Model,
    arrays: Mapping[str, Array],
    leading: Mapping[str, Array],
    attrs: Mapping[str, Any],
    dims: Mapping[str, tuple[str, ...]] | None = None,
) -> Any:
    """A Dataset of arrays whose first axis runs over all chains and draws."""
    shaped = {
        name: array.reshape(*map(len, leading.values()), *array.shape[1:]) for name, array in arrays.items()
    }
    return results.dataset(model, shaped, leading, attrs, dims)
