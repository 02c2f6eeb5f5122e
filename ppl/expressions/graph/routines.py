"""Operations that compiled code leaves to a C function, and those of them that run along one axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.node import DType, Node, Op, folded
from ppl.native.memory import Array, Floats
from ppl.native.record import compile_for


class Routine(Op):
    """An operation done by a C function.

    It takes pointers to the result and to each argument, all C-ordered float64, then the integers
    `sizes(node)`, then, if `workspace(node)` is not zero, a pointer to that many float64 of scratch.
    It returns 0; 1, with NaN in the result, for a failure that rejects the point and is counted; or FATAL.
    """

    fallible = False
    """Whether it can return a positive number."""

    reads_codes = False
    """Whether it takes a field's bytes as they are."""

    def address(self, node: Node) -> int:
        """The function, which must live as long as this object does."""
        raise NotImplementedError

    def trivial_arguments(self, node: Node) -> Sequence[Node]:
        """Arguments with which it cannot fail, for when its result is not used. By default, its own."""
        return node.args

    def sizes(self, node: Node) -> tuple[int, ...]:
        return ()

    def workspace(self, node: Node) -> int:
        return 0


def compiled(function: Callable[..., int]) -> int:
    """The address of a routine written for Numba. Each parameter is an `int`, or a pointer such as `Floats`."""
    *parameters, _ = function.__annotations__.values()
    return compile_for(function, *parameters)


@dataclass(frozen=True)
class AlongAxis(Routine):
    """Its function sees the argument as (outer, length, inner)."""

    axis: int

    def sizes(self, node: Node) -> tuple[int, ...]:
        shape = node.args[0].shape
        return math.prod(shape[: self.axis]), shape[self.axis], math.prod(shape[self.axis + 1 :])

    def __call__(self, x: Node) -> Node:
        dtype: DType = (
            "float" if x.dtype == "float" and isinstance(self, CumulativeSum | LogCumulativeSum) else "int"
        )
        return folded(Node(self, (x,), self._shape(x), dtype))

    def _shape(self, x: Node) -> tuple[int, ...]:
        return x.shape


@dataclass(frozen=True)
class CumulativeSum(AlongAxis):
    backwards: bool = False

    def evaluate(self, node: Node, *values: Any) -> Array:
        axes = (self.axis + 1,) if self.backwards else ()
        return np.asarray(np.flip(np.cumsum(np.flip(values[0], axes), self.axis + 1), axes))

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        return CumulativeSum(self.axis, not self.backwards)(adjoint)

    def address(self, node: Node) -> int:
        return compiled(_cumulative_sum)

    def sizes(self, node: Node) -> tuple[int, ...]:
        return (*super().sizes(node), self.backwards)


def _cumulative_sum(out: Floats, x: Floats, outer: int, length: int, inner: int, backwards: int) -> int:
    step = -inner if backwards else inner
    for block in range(outer):
        for column in range(inner):
            at = (block * length + (length - 1) * backwards) * inner + column
            total = 0.0
            for k in range(length):
                total += x[at + k * step]
                out[at + k * step] = total
    return 0


@dataclass(frozen=True)
class LogCumulativeSum(AlongAxis):
    """log(cumsum(exp(x))), for finite x."""

    def evaluate(self, node: Node, *values: Any) -> Array:
        return np.logaddexp.accumulate(values[0], self.axis + 1)

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        # Element i gets the sum of adjoint[j] * exp(x[i] - node[j]) over j >= i. Each sign is summed by itself.
        def flipped(x: Node) -> Node:
            return movement.view(x, lambda array: np.flip(array, self.axis))

        def summed(part: Node) -> Node:
            logs = ops.subtract(ops.where(ops.less(0.0, part), ops.log(part), -1e300), node)
            return ops.exp(ops.add(node.args[0], flipped(self(flipped(logs)))))

        return ops.subtract(summed(adjoint), summed(ops.negative(adjoint)))

    def address(self, node: Node) -> int:
        return compiled(_log_cumulative_sum)


def _log_cumulative_sum(out: Floats, x: Floats, outer: int, length: int, inner: int) -> int:
    for block in range(outer):
        for column in range(inner):
            start, top, total = block * length * inner + column, -math.inf, 0.0
            for at in range(start, start + length * inner, inner):
                ratio = math.exp(-abs(x[at] - top))
                top, total = (x[at], total * ratio + 1) if x[at] > top else (top, total + ratio)
                out[at] = top + math.log(total)
    return 0


@dataclass(frozen=True)
class ArgMax(AlongAxis):
    """The axis stays, with length 1. As in NumPy, the first NaN wins."""

    def _shape(self, x: Node) -> tuple[int, ...]:
        return (*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :])

    def evaluate(self, node: Node, *values: Any) -> Array:
        return np.asarray(np.argmax(values[0], self.axis + 1, keepdims=True), float)

    def address(self, node: Node) -> int:
        return compiled(_argmax)


def _argmax(out: Floats, x: Floats, outer: int, length: int, inner: int) -> int:
    for block in range(outer):
        for column in range(inner):
            at = block * length * inner + column
            best, largest = 0, x[at]
            for k in range(1, length):
                if largest == largest and not x[at + k * inner] <= largest:
                    best, largest = k, x[at + k * inner]
            out[block * inner + column] = best
    return 0


@dataclass(frozen=True)
class ArgSort(AlongAxis):
    """Stable."""

    def evaluate(self, node: Node, *values: Any) -> Array:
        return np.asarray(np.argsort(values[0], self.axis + 1, kind="stable"), float)

    def address(self, node: Node) -> int:
        return compiled(_argsort)


def _argsort(result: Floats, argument: Floats, outer: int, length: int, inner: int) -> int:
    out, x = numba.carray(result, (outer, length, inner)), numba.carray(argument, (outer, length, inner))
    for block in range(outer):
        for column in range(inner):
            for k, index in enumerate(np.argsort(x[block, :, column], kind="mergesort")):
                out[block, k, column] = index
    return 0
