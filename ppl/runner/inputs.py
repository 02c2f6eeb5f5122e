"""What a result records of the fitted inputs: `constant_data` for the user, and `fit_densities` for `predict`.

An element's inputs are whatever its density is computed from. So we store a few draws with each element's
log-density at them. If another model gives other values at those draws, the element's inputs have changed. This
check is our own. It does not depend on how either model is written, and its size is that of a few draws.
"""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from ppl.expressions.graph.node import Node, Shape, evaluate, value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.modeling.dimensions import RESERVED
from ppl.modeling.joint import Model
from ppl.modeling.variables import Likelihood, Prior
from ppl.native.memory import Array
from ppl.runner import results

DENSITIES = "fit_densities"
PROBE_DIMS = ("fit_quantity", "fit_probe")
PROBES = 4
"""How many draws are stored. At a single one, a switch that is off could hide an input."""
MOST_SITES = 2**14
"""Larger fields are not recorded: it would take 64 bytes a site, where a draw takes one."""


def input_groups(model: Model, draws: Mapping[str, Array]) -> dict[str, Any]:
    """The groups that describe a fit's data and inputs, given the draws (chain, draw, ...) that it kept."""
    return data_groups(model) | {DENSITIES: _densities(model, draws)}


def data_groups(model: Model) -> dict[str, Any]:
    return {"observed_data": results.observed_data(model), "constant_data": _constant_data(model)}


def _constant_data(model: Model) -> Any:
    observed = [value_of(data) for data in model.observed.values()]
    arrays = {
        name: array
        for name, array in model.arguments.items()
        if name not in (*RESERVED, *model.dimensions.sizes)
        and not any(array is data or np.array_equal(array, data, equal_nan=True) for data in observed)
    }
    dims = {name: _dims(model, name, array) for name, array in arrays.items()}
    for name, likelihood in model.likelihoods.items():
        for end, array in zip(("lower", "upper"), likelihood.interval or ()):
            arrays[f"{name}_{end}"], dims[f"{name}_{end}"] = array, [*likelihood.dims]
    return results.dataset(model, arrays, {}, dims=dims)


def _dims(model: Model, name: str, array: Array) -> list[str]:
    """Each axis takes the dimension of its length: a likelihood's if there is one, and its own if in doubt."""
    sizes, dims = model.dimensions.sizes, list[str]()
    rows = [dim for likelihood in model.likelihoods.values() for dim in likelihood.dims]
    for axis, size in enumerate(array.shape):
        options = (
            [dim for dim in dict.fromkeys(among) if sizes[dim] == size and dim not in dims]
            for among in (rows, model.dimensions.labels)
        )
        found, own = next(filter(None, options), []), f"{name}_dim_{axis}"
        clear = len(found) == 1 or (found and model.dimensions.labels.keys().isdisjoint(found))
        dims.append(found[0] if clear else own + "_" * (own in sizes))
    return dims


def _densities(model: Model, draws: Mapping[str, Array]) -> Any:
    """(value or log-density, probe, ...) of each kept latent variable, and each likelihood that has `row_effects`.

    The log-density is NaN if it needs a variable that is not here.
    """
    small = [n for n in model.latents if n not in model.fields or model.fields[n].node.size <= MOST_SITES]
    values = {name: _spaced(draws[name]) for name in small if name in draws and draws[name].size}
    names, known = model.cached(("probed", *values), lambda: _probed(model, values.keys()))
    values |= {name: value_of(data)[None] for name, data in model.observed.items()}
    arrays = {name: np.full((2, PROBES, *model.variables[name].shape), np.nan) for name in names}
    inputs = {model.variables[name].node: value for name, value in values.items()}
    for name, array in arrays.items():
        array[0] = values[name]
    # The user's own function may refuse these values, which must not cost the draws. `predict` then warns.
    with contextlib.suppress(Exception):
        for name, logs in zip(known, log_densities(model, known, inputs)):
            arrays[name][1] = logs
    return results.dataset(model, arrays, dict(zip(PROBE_DIMS, map(np.arange, (2, PROBES)))))


def _probed(model: Model, kept: Set[str]) -> tuple[list[str], list[str]]:
    """The variables to record, and those of them whose log-density needs only what is kept and the data."""
    names = [*kept, *(n for n, own in model.likelihoods.items() if kept & set(row_effects(model, own)))]
    return names, [name for name in names if {*kept, *model.observed} >= set(parents(model, name))]


def _spaced(draws: Array) -> Array:
    chains, length = draws.shape[:2]
    return np.asarray(draws[np.divmod(np.arange(PROBES) * chains * length // PROBES, length)], float)


def log_densities(
    model: Model, names: Iterable[str], inputs: Mapping[Node, Array], present: Array | None = None
) -> list[Array]:
    """The log-density of each variable's elements, (probe, ...), for broadcasting against its values.

    An element has that of its event, of its step in a series, or of its whole field but for the constant Z.
    Only the `present` elements of a vector count.
    """
    nodes = [
        _element_terms(model, name, present)
        if present is not None
        else model.cached(("element terms", name), functools.partial(_element_terms, model, name, None))
        for name in names
    ]
    arrays = evaluate([node for node, _ in nodes], inputs, batched=True)
    return [array.reshape(*array.shape, *[1] * lacking) for array, (_, lacking) in zip(arrays, nodes)]


def _element_terms(model: Model, name: str, present: Array | None) -> tuple[Node, int]:
    """The expression of a variable's `log_densities`, and how many of the variable's axes it lacks."""
    variable = model.variables[name]
    dist: Any = getattr(variable, "dist", None)
    x = Tensor(variable.node)
    if name in model.fields:
        measure = as_tensor(0.0) if dist is None else dist.term(x).sum()
        term = sum(map(Tensor, _energy_terms(model, name)), measure)
    elif dist.is_series:
        term = dist.term_by_step(x)
    elif present is not None and hasattr(dist, "term_with_gaps"):
        term = dist.term_with_gaps(fn.where(present, x, np.nan))
    else:
        term = Tensor(variable.term) if isinstance(variable, Prior) else dist.term(x)
    return term.node, x.ndim - term.ndim


def _energy_terms(model: Model, field: str) -> list[Node]:
    groups = (group for group in model.normalisers if field in group.fields)
    return [model.energies[name].term for group in groups for name in group.energies]


def parents(model: Model, name: str) -> list[str]:
    """The other random variables in a variable's law. For a field, those in the energies of its group."""
    own = model.distributed.get(name)
    nodes = _energy_terms(model, name) + ([] if own is None else [own.term, *own.dist.parameter_nodes()])
    return [other for other in model.depends_on(nodes) if other != name]


def row_shape(likelihood: Likelihood) -> Shape:
    """The axes along which its observations lie: events, the steps of a series, or the elements of a lone vector."""
    return likelihood.shape[: max(1, likelihood.row_ndim)]


def row_effects(model: Model, likelihood: Likelihood) -> list[str]:
    """The latent variables with as many rows as a likelihood, on which it depends directly or through others."""
    rows = row_shape(likelihood)
    sized = [name for name in model.latents if rows and model.variables[name].shape[: len(rows)] == rows]
    ancestors, pending = set[str](), parents(model, likelihood.name) if sized else []
    while pending:
        if (name := pending.pop()) not in ancestors and name not in model.likelihoods:
            ancestors.add(name)
            pending += parents(model, name)
    return [name for name in sized if name in ancestors]
