"""Quantiles by bisection, for distributions whose CDF has no inverse in closed form."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.compiler.builder import Loop
from ppl.compiler.emitter import CUSTOM, Emitter
from ppl.compiler.recursion import fixed_inputs
from ppl.distributions.supports import Interval
from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import broadcast
from ppl.expressions.graph.node import Node, const, folded, placeholder, value_of, walk
from ppl.expressions.loops.bodies import Body, Looping, tracer
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.special.incomplete import Tails
from ppl.native.memory import Array

REACH = 709.0  # exp of it is nearly the largest float.
HALVINGS = 62


def search(tails: Callable[[Tensor], Tails], within: Interval, lower: Tensor, upper: Tensor) -> Tensor:
    """The least x in an interval with log P(X <= x) >= lower, which is to say log P(X > x) <= upper.

    Where `lower` is NaN the result is not wanted, and may be anything.
    """
    start, end = within.limits()

    def point(t: Tensor) -> Tensor:
        """An increasing map from (-REACH, REACH) onto the interval, fine enough everywhere."""
        if start is not None:
            x = Interval(start, end).constrain(t)[0]
        else:
            x = fn.expm1(t) - fn.expm1(-t) if end is None else end - fn.exp(-t)
        return fn.astype(fn.rint(x), int) if within.discrete else x

    high, width = Tensor(tracer(lower.shape)), Tensor(tracer(()))
    cdf, sf = tails(point(high - width))
    halved = fn.where(fn.where(lower < upper, cdf >= lower, sf <= upper), high - width, high)
    body, outside = Body.closing([high.node, width.node], [halved.node])
    return point(Tensor(folded(Node(Bisection(body), (lower.node, *outside), lower.shape, "float"))))


def is_searched(x: Tensor) -> bool:
    return any(isinstance(node.op, Bisection) for node in walk([x.node]))


@dataclass(frozen=True)
class Bisection(Looping):
    """Its body takes a bracket's upper end and half its width to the next upper end.

    Arguments: an array that is NaN where no result is wanted, then the body's other inputs.
    """

    def evaluate(self, node: Node, *values: Any) -> Array:
        shape = (max(map(len, values)), *node.shape)
        wanted, body, fixed = np.broadcast_to(values[0] == values[0], shape), self.body, list(values[1:])
        high, on_scalars = np.full(shape, REACH), _on_scalars(self.body)
        if on_scalars is None:
            return _bisected(body, high, fixed)
        body, data = on_scalars  # The wanted elements alone become the evaluator's batch.
        arrays = [
            array if array.ndim == len(shape) else array.reshape(-1, *[1] * len(node.shape))
            for array in fixed + data
        ]
        if wanted.any():
            high[wanted] = _bisected(body, high[wanted], [np.broadcast_to(a, shape)[wanted] for a in arrays])
        return high


def _bisected(body: Body, high: Array, fixed: list[Array]) -> Array:
    for step in range(HALVINGS):
        (high,) = body.evaluate(high, np.array([REACH / 2**step]), *fixed)
    return high


def _on_scalars(body: Body) -> tuple[Body, list[Array]] | None:
    """The body of one element, if it is elementwise; and the arrays of data that become its last inputs."""
    order = [node for node in walk(body.results) if node.args and not node.constant]
    if not all(isinstance(node.op, ops.Elementwise) for node in order):
        return None
    data = list({arg: None for node in order for arg in node.args if arg.constant and arg.shape})
    new = {
        node: placeholder(f"<element {k}>", (), node.dtype) for k, node in enumerate([*body.inputs, *data])
    }
    inputs = tuple(new.values())
    for node in order:
        new[node] = node.op.rebuild(node, [new.get(arg, arg) for arg in node.args])
    return Body(inputs, (new[body.results[0]],)), [value_of(node)[None] for node in data]


def _write(emitter: Emitter, node: Node) -> None:
    frame, op = emitter.frame, node.op
    assert isinstance(op, Bisection)
    high, width, *_ = op.body.inputs
    given = {high: emitter.locate(node), width: frame.scalar()}
    given |= fixed_inputs(emitter, op.body.inputs, node.args[1:])
    following = frame.scratch(node.size)
    Emitter(frame, {}).run([(broadcast(const(REACH), node.shape), given[high])])
    loop = Loop(frame.builder)
    half = loop.carry(frame.builder.constant(REACH))
    frame.pointer(given[width]).store(half)
    Emitter(frame, given).run([(op.body.results[0], following)])
    Emitter(frame, {high: following}).run([(high, given[high])])
    loop.update(half, half * 0.5)
    loop.close(frame.builder.constant(HALVINGS, "i64"))


CUSTOM[Bisection] = _write
