"""Bounds that the data put on a prior, as `y ~ Uniform(0, u)` puts the largest y on u.

Past such a wall the density is zero, and no gradient warns of it. So the wall is made an end of the prior's support,
which its transform then keeps away from. Every term of the density stays as it is.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl.distributions import Truncated
from ppl.distributions.supports import Interval
from ppl.expressions.graph import ops
from ppl.expressions.graph.node import Node, const, substitute, value_of
from ppl.modeling.joint import Model
from ppl.modeling.rewrites.effects import is_indexing
from ppl.modeling.rewrites.rewritten import Rewritten
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array

MARGIN = 2e-15
"""A few rounding errors, relative to the data."""


def within_walls(model: Model, fixed: Collection[str]) -> Rewritten:
    """The model with its priors' supports narrowed, but for those in `fixed`.

    This does not suit a sampler that tempers the likelihood away, which needs the priors beyond the walls too.
    """
    free = {
        prior.node: prior
        for name, prior in model.priors.items()
        if name not in fixed and type(prior.dist.support) is Interval and not prior.dist.event_ndim
    }
    ends: dict[Node, Array] = {}
    for likelihood in model.likelihoods.values():
        for node, elements, walls, is_upper in _walls(model, likelihood, free):
            own = ends.setdefault(node, np.repeat([[-np.inf], [np.inf]], node.size, 1))
            np.fmax.at(own[0], elements[~is_upper], walls[~is_upper])
            np.fmin.at(own[1], elements[is_upper], walls[is_upper])
    narrowed = {
        free[node].name: replace(free[node], dist=Truncated(free[node].dist, *own.reshape(2, *node.shape)))
        for node, own in ends.items()
        if (own[0] < own[1]).all()
    }
    if not narrowed:
        return Rewritten(model, {})
    return Rewritten(
        Model(model.name, {**model.variables, **narrowed}, model.dimensions, model.definitions), {}
    )


class _Limit(NamedTuple):
    """An expression that is `offset + slope * prior.ravel()[elements]`, with known arrays of its own shape."""

    prior: Node
    elements: Array
    offset: Array
    slope: Array


def _walls(
    model: Model, likelihood: Likelihood, free: Collection[Node]
) -> Iterator[tuple[Node, Array, Array, Array]]:
    """For each end of the data's support that one prior sets, that prior and three arrays with an entry for each row.

    They are the prior's element, its wall (NaN if none), and whether that is an upper bound.
    """
    support, data = likelihood.dist.support, likelihood.data
    if type(support) is not Interval or likelihood.dist.event_ndim or data is None or not data.constant:
        return
    weights = 1 if likelihood.weights is None else likelihood.weights
    for side, bound in support.sides():
        if limit := _as_limit(model.bind([bound.node])[0], free):
            elements, offset, slope, values = np.broadcast_arrays(*limit[1:], value_of(data))
            slope = np.where((weights > 0) & (slope != 0), slope, np.nan)
            # A little further out, so that rounding cuts nothing off, and `init` may lie on the wall itself.
            margin = MARGIN * (abs(values) + abs(offset))
            walls = (values - offset + (-margin if side else margin)) / slope
            is_upper = (slope < 0) == bool(side)
            yield limit.prior, elements.astype(int).ravel(), walls.ravel(), is_upper.ravel()


def _as_limit(node: Node, free: Collection[Node]) -> _Limit | None:
    """None unless the node is one of the `free` priors, indexed, shifted and scaled by known numbers."""
    steps = []
    while node not in free:
        unknown = [arg for arg in node.args if not arg.constant]
        is_affine = node.op in (ops.add, ops.subtract, ops.negative, ops.multiply) or (
            node.op is ops.divide and node.args[1].constant
        )
        if len(unknown) != 1 or not (is_affine or is_indexing(node)):
            return None
        steps.append((node, node := unknown[0]))
    elements, offset, slope = (
        np.arange(node.size).reshape(node.shape),
        np.zeros(node.shape),
        np.ones(node.shape),
    )
    for step, inner in reversed(steps):
        if is_indexing(step):
            elements = _apply(step, inner, elements)
        if step.op not in (ops.add, ops.subtract):
            slope = _apply(step, inner, slope)
        elif step.op is ops.subtract and inner is step.args[1]:
            slope = -slope
        elements, offset, slope = np.broadcast_arrays(elements, _apply(step, inner, offset), slope)
    return _Limit(node, elements, offset, slope)


def _apply(step: Node, inner: Node, array: Array) -> Array:
    """The value of `step`, with an array in place of its argument `inner`."""
    return value_of(substitute([step], {inner: const(array.astype(float))})[0])
