"""Two recursions along the last axis, whose derivatives are a linear recursion and vector arithmetic.

A `scan` would compute the same, but each step of its reverse pass would wait for a long chain of operations.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Node, folded
from ppl.expressions.graph.routines import Routine, compiled
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import concatenate
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.native.memory import Array, Floats


def lagged(x: Tensor, lag: int = 1) -> Tensor:
    """x[t - lag] along the last axis, and 0 before the start."""
    return concatenate([np.zeros((*x.shape[:-1], lag)), x[..., :-lag]], -1)


class _Recursion(Routine):
    def __call__(self, *operands: Tensor) -> Tensor:
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        return Tensor(
            folded(Node(self, [movement.broadcast(x.node, shape) for x in operands], shape, "float"))
        )

    def sizes(self, node: Node) -> tuple[int, ...]:
        return math.prod(node.shape[:-1]), node.shape[-1]


@dataclass(frozen=True)
class LinearRecursion(_Recursion):
    """Of a and b: x[t] = b[t] + a[t] x[t - 1], or `backwards` its transpose, x[t] = b[t] + a[t + 1] x[t + 1]."""

    backwards: bool = False

    def evaluate(self, node: Node, *values: Any) -> Array:
        a, x = (np.moveaxis(array, -1, 0).copy() for array in np.broadcast_arrays(*values))
        for t in range(len(x) - 1, 0, -1) if self.backwards else range(1, len(x)):
            to, source = (t - 1, t) if self.backwards else (t, t - 1)
            x[to] += a[t] * x[source]
        return np.moveaxis(x, 0, -1)

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        back = LinearRecursion(not self.backwards)(Tensor(node.args[0]), Tensor(adjoint))
        if index:
            return back.node
        return (lagged(back) * Tensor(node) if self.backwards else back * lagged(Tensor(node))).node

    def address(self, node: Node) -> int:
        return compiled(_backwards if self.backwards else _forwards)


def _forwards(out: Floats, a: Floats, b: Floats, count: int, length: int) -> int:
    for start in range(0, count * length, length):
        x = out[start] = b[start]
        for t in range(start + 1, start + length):
            x = out[t] = b[t] + a[t] * x
    return 0


def _backwards(out: Floats, a: Floats, b: Floats, count: int, length: int) -> int:
    for end in range(length - 1, count * length, length):
        x = out[end] = b[end]
        for t in range(end, end - length + 1, -1):
            x = out[t - 1] = b[t - 1] + a[t] * x
    return 0


@dataclass(frozen=True)
class RiccatiRecursion(_Recursion):
    """Of h, w and v: x[t - 1] = h[t - 1] + w[t] x[t] / (1 + v[t] x[t]), from the end."""

    def evaluate(self, node: Node, *values: Any) -> Array:
        x, w, v = (np.moveaxis(array, -1, 0).copy() for array in np.broadcast_arrays(*values))
        for t in range(len(x) - 1, 0, -1):
            x[t - 1] += w[t] * x[t] / (1 + v[t] * x[t])
        return np.moveaxis(x, 0, -1)

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        x, (_, w, v) = Tensor(node), map(Tensor, node.args)
        shrink = 1 / (1 + v * x)
        back = LinearRecursion()(w * fn.square(shrink), Tensor(adjoint))
        by_weight = lagged(back) * x * shrink
        return (back, by_weight, -by_weight * w * x * shrink)[index].node

    def address(self, node: Node) -> int:
        return compiled(_riccati)


def _riccati(out: Floats, h: Floats, w: Floats, v: Floats, count: int, length: int) -> int:
    for end in range(length - 1, count * length, length):
        x = out[end] = h[end]
        for t in range(end, end - length + 1, -1):
            x = out[t - 1] = h[t - 1] + w[t] * x / (1 + v[t] * x)
    return 0
