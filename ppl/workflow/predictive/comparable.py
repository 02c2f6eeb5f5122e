"""Draws that let ArviZ compare weighted or censored data with their replicates, like with like."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.supports import WithAtoms
from ppl.expressions.graph import ops
from ppl.expressions.graph.node import Node, Shape, dependents, placeholder, value_of, walk
from ppl.expressions.graph.rowwise import at_rows
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.random import STREAM, Draw, Random
from ppl.modeling.joint import Model
from ppl.modeling.likelihoods import given_interval
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array
from ppl.native.random import child
from ppl.runner import results
from ppl.workflow.predictive.batches import require_room
from ppl.workflow.predictive.forward import Forward
from ppl.workflow.predictive.groups import COMPLETED, without_unused
from ppl.workflow.predictive.rows import present_rows


def comparable(
    model: Model,
    groups: Mapping[str, Any],
    group: str,
    values: Mapping[str, Array],
    at_data: Collection[str],
    seed: np.random.SeedSequence,
) -> dict[str, Any]:
    """The groups, with a replicate in `group` for each copy of a weighted row, and with censored data completed.

    `values` holds each draw of what the replicates were drawn from. After a fit, a censored value is completed by a
    draw from within its interval, given the last of those draws (Gelman, Van Mechelen, Verbeke, Heitjan and Meulders,
    2005, "Multiple imputation for model checking").
    """
    groups, replicates, completed = dict(groups), groups[group], {}
    if not len(replicates):
        return groups
    fitted = group == "posterior_predictive"
    leading = {dim: replicates[dim].values for dim in ("chain", "draw")}
    sizes = replicates.sizes["chain"], replicates.sizes["draw"]

    def drawn(own: Likelihood, dist: Distribution, shape: Shape, count: int) -> Array:
        name = f"{own.name}/again"
        again = replace(own, name=name, node=placeholder(name, shape, own.node.dtype), dist=dist, data=None)
        larger = Model(model.name, {**model.variables, name: again}, model.dimensions)
        forward = Forward(larger, "predict", [name], model.variables, at_data=at_data)
        stream = child(seed, 2 * (len(model.variables) + [*model.variables].index(own.name)) + (count == 1))
        return forward.run({n: values[n][-count:] for n in forward.needed}, count, stream)[name]

    for name, own in model.likelihoods.items():
        if name not in replicates or own.data is None or not values.keys() >= _needs(model, own, at_data):
            continue
        if fitted and own.interval is not None and not isinstance(own.dist.support, WithAtoms):
            inside = drawn(own, given_interval(own), own.shape, 1)[0]
            completed[name] = np.where(np.less(*own.interval), inside, value_of(own.data))
        if own.repeats and not own.dist.is_series:
            rank, (rows, coords) = own.row_ndim, present_rows(model, own)
            require_room(sizes[0] * sizes[1], 8 * len(rows))
            shape = (len(rows), *own.shape[rank:])
            copies = drawn(own, _Copies(own, rows), shape, sizes[0] * sizes[1]).reshape(*sizes, *shape)
            paired = results.dataset(model, {name: copies}, leading, dims={name: (*coords, *own.dims[rank:])})
            if fitted:
                groups["predictions"] = groups.get("predictions", replicates[[]]).assign(replicates[[name]])
            groups[group] = without_unused(groups[group].assign(paired), own.dims[:rank])
    return groups | ({COMPLETED: results.dataset(model, completed, {})} if completed else {})


def _needs(model: Model, own: Likelihood, at_data: Collection[str]) -> set[str]:
    return set(model.depends_on(own.dist.parameter_nodes())).difference(at_data)


class _Copies(Distribution):
    """Independent draws of some events of a likelihood, which may repeat. The `rows` are in order."""

    def __init__(self, likelihood: Likelihood, rows: Array) -> None:
        self.likelihood, self.rows = likelihood, rows

    def conditions(self) -> Iterator[Tensor]:
        return self.likelihood.dist.conditions()

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        own, copy = self.likelihood, np.arange(len(self.rows)) - np.searchsorted(self.rows, self.rows)
        whole = own.dist.draw(rng, (int(copy.max(initial=0)) + 1, *own.shape))
        events = whole.reshape(len(whole), -1, *shape[1:])
        order = walk([whole.node])
        random = dependents(order, [STREAM]) - {STREAM}
        if shape[1:] or any(
            n.shape != whole.shape or not isinstance(n.op, ops.Elementwise | Draw) for n in random
        ):
            return events[copy, self.rows]
        # Each element is drawn by itself, so only those that are wanted need be.
        places, moved = copy * own.node.size + self.rows, dict[Node, Node]()
        for node in order:
            if node not in random:
                continue
            args = [
                moved.get(a) or (a if a is STREAM or not a.shape else at_rows(a, places)) for a in node.args
            ]
            is_draw = isinstance(node.op, Draw)
            moved[node] = Node(node.op, args, shape, node.dtype) if is_draw else node.op.rebuild(node, args)
        return Tensor(moved[whole.node])
