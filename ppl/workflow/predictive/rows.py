"""A likelihood row by row. A row is an event, or a step of a series."""

from typing import Any

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Indexed
from ppl.expressions.graph.node import Node, const, value_of
from ppl.expressions.graph.rowwise import at_rows
from ppl.expressions.graph.unused import idle_where_unused
from ppl.expressions.numpy_api.tensor import as_tensor
from ppl.modeling.joint import Model
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array


def is_series(likelihood: Likelihood) -> bool:
    return hasattr(likelihood.dist, "term_by_step")


def row_terms(model: Model, likelihood: Likelihood) -> Node:
    """Each row's log-density, counted once. That of a step is given the earlier steps that are present."""
    dist: Any = likelihood.dist
    if is_series(likelihood):
        term = dist.term_by_step(as_tensor(likelihood.data), likelihood.missing is not None).node
    else:
        term = likelihood.unweighted
    return idle_where_unused(model.bind([term]))[0]


def row_weights(likelihood: Likelihood) -> Array:
    """How many times each row counts: 0 if it is missing."""
    rank = len(likelihood.shape) - likelihood.dist.event_ndim + is_series(likelihood)
    weights: Array = np.ones(likelihood.shape[:rank])
    if likelihood.weights is not None:
        weights *= likelihood.weights[(..., *[None] * is_series(likelihood))]
    if likelihood.missing is not None:
        weights *= ~likelihood.missing.all(tuple(range(rank, len(likelihood.shape))))
    return weights


def picked(term: Node, rows: Array) -> Node:
    """`at_rows`, which also looks inside a term that was put together from kinds of rows, as one with gaps is."""
    parts = movement.deposits_of(term)
    if not all(
        p.placement == Indexed() and p.key[0].constant and (np.diff(value_of(p.key[0]).ravel()) > 0).all()
        for p in parts
    ):
        return at_rows(term, rows)
    deposits = []
    for _, values, (key,) in parts:
        places = value_of(key).ravel()
        if (found := np.flatnonzero(np.isin(rows, places))).size:
            own = at_rows(values, np.searchsorted(places, rows[found]))
            deposits.append(movement.Deposit(Indexed(), own, (const(found),)))
    return movement.accumulate(rows.shape, deposits)


def or_impossible(term: Node) -> Node:
    """A log-density with -inf for NaN, as samplers read it."""
    return ops.where(ops.equal(term, term), term, -np.inf)
