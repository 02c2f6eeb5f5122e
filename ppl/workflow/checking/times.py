"""The time of each row, by which `cross_validate` leaves out the future."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ppl.expressions.graph.node import Node
from ppl.modeling.joint import Model
from ppl.modeling.variables import Likelihood, Prior
from ppl.native.memory import Array
from ppl.runner.inputs import parents
from ppl.workflow.predictive.dependence import Uses, classes, incidence, trace_uses
from ppl.workflow.predictive.rows import row_terms

PROBES = 16
"""So many rows are traced first. If each uses a whole series, tracing them all would take much memory in vain."""


def sortable(times: Any) -> Any:
    """The argument `time`, with values that sort from the earliest to the latest."""
    import pandas as pd

    if isinstance(times, Mapping):
        if len({own.dtype for own in times.values() if _is_ordinal(own)}) > 1:
            raise ValueError("The times of all likelihoods must have the same categories.")
        return {name: sortable(own) for name, own in times.items()}
    if _is_ordinal(times):
        codes = getattr(times, "cat", times).codes
        return codes / np.where(codes < 0, np.nan, 1)
    if not isinstance(times, str) and pd.api.types.infer_dtype(text := np.ravel(times)) == "string":
        distinct = pd.Index(text).dropna().unique().sort_values()
        dates = pd.to_datetime(distinct, format="ISO8601", errors="coerce", utc=True)
        if dates.hasnans or not dates.is_monotonic_increasing:
            raise ValueError(
                f"time is text, such as {distinct[0]!r}, whose alphabetical order may not be that of time. Give "
                "numbers, dates, or pd.Categorical(values, categories=[...], ordered=True)."
            )
    return times


def _is_ordinal(times: Any) -> bool:
    return bool(getattr(getattr(times, "dtype", None), "ordered", False))


def default_times(model: Model, weights: Mapping[str, Array]) -> dict[str, Array] | None:
    """For the likelihoods with these weights, each row's step of a series. None if they have to do with no series.

    An observed series sets the times if there is one, and otherwise the latent ones on which the rows depend.
    """
    likelihoods = [model.likelihoods[name] for name in weights]
    if observed := [own for own in likelihoods if own.dist.is_series]:
        dim = observed[0].dims[weights[observed[0].name].ndim - 1]
        if untimed := [own for own in likelihoods if not own.dist.is_series and dim not in own.dims]:
            other = untimed[0]
            raise ValueError(
                f"{observed[0].name!r} is a series, so its future is left out, but the rows of {other.name!r} have no "
                f"times. Give them with time=, or score the series alone with var_names={[observed[0].name]}."
            )
        return {
            own.name: np.indices(weights[own.name].shape)[-1 if own.dist.is_series else own.dims.index(dim)]
            for own in likelihoods
        }
    ancestors, pending = set[str](), list(weights)
    while pending:
        found = set(parents(model, pending.pop())) - ancestors - model.observed.keys()
        ancestors |= found
        pending += found
    latent = [p for name, p in model.priors.items() if name in ancestors and p.dist.is_series]
    if not latent:
        return None
    times = {}
    for own in likelihoods:
        present = weights[own.name] > 0
        first, *others = (_latest_steps(model, series, own, present) for series in latent)
        if (first[present] < 0).any() or any((other != first)[present].any() for other in others):
            raise ValueError(
                f"The model has the latent series {', '.join(repr(series.name) for series in latent)}, so the future "
                f"is left out, but the time of each row of {own.name!r} is unclear. Give it with time=, or pass "
                "time=False to leave out rows at random, each of which is then scored given its future too."
            )
        times[own.name] = first
    return times


def _latest_steps(model: Model, series: Prior, likelihood: Likelihood, present: Array) -> Array:
    """The last step of a latent series on which each row depends, or -1 if that tells nothing."""
    axis = series.dist.time_axis  # type: ignore[attr-defined]
    if (dim := series.dims[axis]) in likelihood.dims[: present.ndim]:
        return np.asarray(np.indices(present.shape)[likelihood.dims.index(dim)])
    term, steps = row_terms(model, likelihood), np.full(present.shape, -1)
    rows = np.flatnonzero(present)
    for traced in (rows[:: 1 + len(rows) // PROBES], rows):
        elements, columns = _uses(model, series, term, traced)
        own = np.unravel_index(elements, series.shape)[axis]
        if len(np.unique(columns * series.shape[axis] + own)) == len(traced) * series.shape[axis]:
            return steps
    np.maximum.at(steps.reshape(-1), rows[columns], own)
    return steps


def _uses(model: Model, series: Prior, term: Node, rows: Array) -> tuple[Array, Array]:
    """Pairs of an element of the series and a place in `rows` that depends on it, directly or through other priors."""
    priors = list(model.priors.values())
    later = priors[priors.index(series) + 1 :]
    wanted = {prior.node for prior in (series, *later)}
    found: dict[Node, Uses] = {}
    trace_uses([(term, incidence(rows, np.arange(len(rows)), (term.size, len(rows))))], wanted, found)
    for prior in reversed(later):
        wanted.discard(prior.node)
        if prior.node in found and not prior.dist.is_series:
            events = (classes(prior.shape, range(-prior.dist.event_ndim, 0)).T @ found[prior.node]).tocsr()
            trace_uses([(model.terms[prior.name], events)], wanted, found)
    return found[series.node].nonzero() if series.node in found else (rows[:0], rows[:0])
