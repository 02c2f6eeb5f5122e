"""A likelihood row by row. A row is an event, or a step of a series."""

from typing import Any

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.node import Node
from ppl.expressions.numpy_api.tensor import as_tensor
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array


def is_series(likelihood: Likelihood) -> bool:
    return hasattr(likelihood.dist, "term_by_step")


def row_terms(likelihood: Likelihood) -> Node:
    """Each row's log-density, counted once. That of a step is given the earlier steps that are present."""
    dist: Any = likelihood.dist
    if not is_series(likelihood):
        return likelihood.term
    node: Node = dist.term_by_step(as_tensor(likelihood.data), likelihood.missing is not None).node
    return node


def row_weights(likelihood: Likelihood) -> Array:
    """How many times each row counts: 0 if it is missing."""
    rank = len(likelihood.shape) - likelihood.dist.event_ndim + is_series(likelihood)
    weights = np.ones(likelihood.shape[:rank])
    if likelihood.missing is not None:
        weights *= ~likelihood.missing.all(tuple(range(rank, len(likelihood.shape))))
    return weights


def or_impossible(term: Node) -> Node:
    """A log-density with -inf for NaN, as samplers read it."""
    return ops.where(ops.equal(term, term), term, -np.inf)
