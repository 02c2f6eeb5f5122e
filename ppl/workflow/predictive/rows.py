"""A likelihood row by row. A row is an event, or a step of a series."""

from typing import Any

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.node import Node
from ppl.expressions.graph.unused import idle_where_unused
from ppl.expressions.numpy_api.tensor import as_tensor
from ppl.modeling.joint import Model
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array
from ppl.workflow.predictive.batches import require_room


def row_terms(model: Model, likelihood: Likelihood) -> Node:
    """Each row's log-density, counted once. That of a step is given the earlier steps that are present."""
    dist: Any = likelihood.dist
    if likelihood.dist.is_series:
        term = dist.term_by_step(as_tensor(likelihood.data), likelihood.missing is not None).node
    else:
        term = likelihood.unweighted
    return idle_where_unused(model.bind([term]))[0]


def row_weights(likelihood: Likelihood) -> Array:
    """How many times each row counts: 0 if it is missing."""
    weights: Array = np.ones(likelihood.shape[: likelihood.row_ndim])
    if likelihood.weights is not None:
        weights *= likelihood.weights[..., None] if likelihood.dist.is_series else likelihood.weights
    return np.asarray(weights * _is_present(likelihood))


def _is_present(likelihood: Likelihood) -> Array:
    absent = np.zeros(likelihood.shape, bool) if likelihood.missing is None else likelihood.missing
    return np.asarray(~absent.all(tuple(range(likelihood.row_ndim, absent.ndim))))


def present_rows(model: Model, likelihood: Likelihood) -> tuple[Array, dict[str, Array]]:
    """The flat positions of the rows that are present, and a dimension for them with its labels.

    That dimension is the likelihood's own, since other variables may use the whole one. A row whose weight is a whole
    number appears that many times.
    """
    rows, dim = np.flatnonzero(_is_present(likelihood)), f"{likelihood.name}_observed"
    if likelihood.repeats:
        counts = row_weights(likelihood).ravel()[rows].astype(int)
        require_room(1, 32 * int(counts.sum()))
        return np.repeat(rows, counts), {dim: np.arange(counts.sum())}
    labels = model.dimensions.labels.get(likelihood.dims[0]) if likelihood.row_ndim == 1 else None
    return rows, {dim: rows if labels is None else labels[rows]}


def or_impossible(term: Node) -> Node:
    """A log-density with -inf for NaN, as samplers read it."""
    return ops.where(ops.equal(term, term), term, -np.inf)
