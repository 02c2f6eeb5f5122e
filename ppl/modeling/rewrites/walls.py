"""Bounds that the data put on a prior, as `y ~ Uniform(0, u)` puts the largest y on u.

Past such a wall the density is zero, and no gradient warns of it. So the wall is made an end of the prior's support,
which its transform then keeps away from. Every term of the density stays as it is.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from ppl.distributions import Truncated
from ppl.distributions.supports import Interval
from ppl.expressions.graph.node import Node, evaluate, value_of
from ppl.modeling.joint import Model
from ppl.modeling.rewrites.effects import is_indexing
from ppl.modeling.rewrites.rewritten import Rewritten
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array


def within_walls(model: Model, fixed: Collection[str]) -> Rewritten:
    """The priors are not normalised anew, so this does not suit a sampler that tempers the likelihood away."""
    free = {
        prior.node: prior
        for name, prior in model.priors.items()
        if name not in fixed and type(prior.dist.support) is Interval and not prior.dist.event_ndim
    }
    ends: dict[Node, Array] = {}
    for likelihood in model.likelihoods.values():
        for side, node, elements, data in _walls(model, likelihood, free):
            own = ends.setdefault(node, np.repeat([[-np.inf], [np.inf]], node.size, 1))
            # An upper limit of the data is a lower one of the prior.
            (np.fmax if side else np.fmin).at(own[1 - side], elements, data)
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


def _walls(
    model: Model, likelihood: Likelihood, free: Collection[Node]
) -> Iterator[tuple[int, Node, Array, Array]]:
    """Each side of the data's support that is a prior, that prior, and its element and the datum for each row."""
    support, data = likelihood.dist.support, likelihood.data
    if type(support) is not Interval or likelihood.dist.event_ndim or data is None or not data.constant:
        return
    for side, bound in support.sides():
        node = limit = model.bind([bound.node])[0]
        while is_indexing(node):
            node = node.args[0]
        if node in free:
            (elements,) = evaluate([limit], {node: np.arange(node.size).reshape(node.shape)})
            weights = 1 if likelihood.weights is None else likelihood.weights
            elements, values = np.broadcast_arrays(elements, np.where(weights > 0, value_of(data), np.nan))
            yield side, node, elements.astype(int).ravel(), values.ravel()
