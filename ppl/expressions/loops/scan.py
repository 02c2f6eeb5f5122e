"""`ppl.scan`: a recursion written as a Python function of one step."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from ppl.expressions.graph import ops
from ppl.expressions.graph.bounds import UNKNOWN, Interval, bounds
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.movement import common_dtype
from ppl.expressions.graph.node import DType, Node, substitute, walk
from ppl.expressions.loops.bodies import cast, tracer
from ppl.expressions.loops.recurrence import Carry, Recurrence
from ppl.expressions.numpy_api.tensor import Tensor, as_node
from ppl.expressions.random import STREAM

Nested: TypeAlias = Any
"""An array, None, or a tuple or dict of such."""


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Nested,
    xs: Nested = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` for each row x of `xs`. Returns the last carry and the stacked ys.

    Each of `init`, `xs` and y may be an array, None, or a tuple or dict of them. Without `xs`, give `length`.
    `step` may use any variable of the model. It is traced, not run at each step, so it must have no side effects.
    With `reverse`, it runs from the last row to the first.
    """
    firsts, arrays = leaves(init, "init of scan"), leaves(xs, "xs of scan")
    count = _length(arrays, length)
    rows = [tracer(array.shape[1:], *_kind(array)) for array in arrays]

    def trace(currents: list[Node]) -> tuple[list[Node], Nested]:
        result = step(filled(init, iter(currents)), filled(xs, iter(rows)))
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(
                "scan's step must return a pair, (carry, output). To keep the carry, return it twice."
            )
        if outline(result[0]) != outline(init):
            raise ValueError(
                f"scan's step returns a carry of shape {outline(result[0])}, but init has {outline(init)}."
            )
        return leaves(result[0], "carry of scan"), result[1]

    # A carry that starts as a whole number may become a float, or leave its range: widen until it fits.
    kinds = [_kind(first) for first in firsts]
    for attempt in range(3 * len(firsts) + 3):
        currents = [tracer(first.shape, *kind) for first, kind in zip(firsts, kinds)]
        followings, outputs = trace(currents)
        before, kinds = kinds, [_widened(*pair, attempt > 1) for pair in zip(currents, followings)]
        if kinds == before:
            break
    kept = leaves(outputs, "output of scan")

    # A draw that is made inside the step is another node each time that the step is traced.
    again, other_outputs = trace(currents)
    common = set(walk([*again, *leaves(other_outputs, "output of scan")]))
    draws = [node for node in walk([*followings, *kept]) if STREAM in node.args and node not in common]

    carries = [Carry(x, cast(a, x.dtype), cast(b, x.dtype)) for x, a, b in zip(currents, firsts, followings)]
    lasts, stacked, _ = Recurrence(
        count, reverse, carries, dict(zip(rows, arrays)), kept, draws=draws
    ).build()
    return filled(init, map(_ranged, lasts, currents)), filled(outputs, map(_ranged, stacked, kept))


def gradient_at(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """The gradient of a function with a scalar result, at x. The function is traced on a stand-in for x."""
    free = tracer(x.shape)
    return Tensor(substitute(gradient(function(Tensor(free)).node, [free]), {free: x.node})[0])


def _length(arrays: list[Node], length: int | None) -> int:
    if any(not array.shape for array in arrays):
        raise ValueError(
            "scan runs along the first axis of xs, but got a single number. Use length= for a count."
        )
    lengths = [array.shape[0] for array in arrays] + ([] if length is None else [operator.index(length)])
    if not lengths:
        raise TypeError("scan needs xs or length.")
    if len(set(lengths)) > 1:
        raise ValueError(f"scan's sequences must have one length, but have {lengths}.")
    if lengths[0] < 1:
        raise ValueError(f"scan needs at least one step, but its length is {lengths[0]}.")
    return lengths[0]


def _kind(node: Node) -> tuple[DType, Interval]:
    """The type of a node's elements, and for whole numbers, which may serve as indices, their range."""
    return node.dtype, bounds(node) if node.dtype == "int" else UNKNOWN


def _widened(current: Node, following: Node, give_up: bool) -> tuple[DType, Interval]:
    if (dtype := common_dtype([current, following])) != "int":
        return dtype, UNKNOWN
    (low, high), (new_low, new_high) = bounds(current), bounds(following)
    if give_up:
        return dtype, (low if new_low >= low else -math.inf, high if new_high <= high else math.inf)
    return dtype, (min(low, new_low), max(high, new_high))


def _ranged(result: Node, source: Node) -> Node:
    """Let the graph show the range that whole numbers had inside the loop."""
    low, high = _kind(source)[1]
    return ops.minimum(ops.maximum(result, int(low)), int(high)) if high - low < 2**53 else result


def leaves(nested: Nested, what: str) -> list[Node]:
    if isinstance(nested, dict):
        nested = tuple(nested[key] for key in sorted(nested))
    if isinstance(nested, tuple):
        return [leaf for item in nested for leaf in leaves(item, what)]
    return [] if nested is None else [as_node(nested, what)]


def outline(nested: Nested) -> Any:
    """The nesting, with each array's shape in its place."""
    if isinstance(nested, dict):
        return {key: outline(item) for key, item in nested.items()}
    if isinstance(nested, tuple):
        return [outline(item) for item in nested]
    return None if nested is None else as_node(nested, "carry of scan").shape


def filled(nested: Nested, leaves: Iterator[Node]) -> Nested:
    """The same nesting, with other arrays."""
    if isinstance(nested, dict):
        return {key: filled(nested[key], leaves) for key in sorted(nested)}
    if isinstance(nested, tuple):
        return getattr(nested, "_make", tuple)([filled(item, leaves) for item in nested])
    return None if nested is None else Tensor(next(leaves))
