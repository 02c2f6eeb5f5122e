"""Which copies of a field each element of an expression depends on, and so whether anything joins them.

Copies are numbered in C order. They are independent along their first few axes if no element depends on two copies
that differ there. Each independent group of copies is then one stretch of a field's memory.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.external import Call
from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Accumulate, Indexed, Matrix, Read, Strided, deposits_of
from ppl.expressions.graph.node import Node, Shape, value_of, walk
from ppl.expressions.graph.routines import AlongAxis
from ppl.expressions.linalg.matrix_ops import Product
from ppl.modeling.variables import Field, Variable
from ppl.native.memory import Array

_NONE = np.int32(2**31 - 1)


class Span(NamedTuple):
    """The first and the last copy that each element depends on. Where there is none, `last` is negative."""

    first: Array
    last: Array

    def within(self, size: int) -> bool:
        """Whether each element keeps to one group of so many copies."""
        return bool(((self.last < 0) | (self.first // size == self.last // size)).all())

    def strays(self, shape: Shape, axes: int) -> Array:
        """The elements that depend on a copy whose place on the first few axes is not their own."""
        count, size = math.prod(shape[:axes]), math.prod(shape[axes:])
        own = np.arange(count)[:, None]
        first, last = self.first.reshape(count, -1), self.last.reshape(count, -1)
        return np.flatnonzero((last >= 0) & ((first // size != own) | (last // size != own)))


@dataclass(frozen=True)
class EachCopy:
    """A Python function of one array, applied to each copy on its leading axes, for `External` to wrap."""

    function: Callable[..., Array]
    copies: Shape

    def __call__(self, x: Array, *others: Any) -> Array:
        results = np.stack([self.function(x[index], *others) for index in np.ndindex(self.copies)])
        return results.reshape(*self.copies, *results.shape[1:])


def shared_copies(variables: Collection[Variable]) -> tuple[tuple[str, ...], Shape]:
    """The names and lengths of the leading axes along which all of some variables are copies."""
    axes = [list(zip(v.dims, v.copies if isinstance(v, Field) else ())) for v in variables]
    common: list[tuple[str, int]] = []
    for own in zip(*axes):
        if len(set(own)) > 1:
            break
        common.append(own[0])
    return tuple(name for name, _ in common), tuple(length for _, length in common)


def spans(nodes: Sequence[Node], sources: Collection[Node], count: int) -> list[Span] | None:
    """Of some expressions in arrays that each hold `count` copies. None if an operation hides what it reads."""
    numbers = np.arange(count, dtype=np.int32)
    # The last copy is held with its sign changed, so that both ends are found by taking minima.
    ends = np.stack([numbers, -numbers])
    known = {node: np.repeat(ends, node.size // count, 1).reshape(2, *node.shape) for node in sources}
    for node in walk(nodes):
        if node not in known and any(arg in known for arg in node.args):
            if (found := _least(node, known)) is None:
                return None
            known[node] = found
    return [Span(own[0], -own[1]) for own in (_ends(node, known) for node in nodes)]


def independent_axes(nodes: Sequence[Node], sources: Collection[Node], shape: Shape) -> int:
    """Along how many of the copies' leading axes no element of these expressions joins two."""
    found = spans(nodes, sources, math.prod(shape)) if shape else None
    for axes in range(len(shape) if found is not None else 0, 0, -1):
        if all(span.within(math.prod(shape[axes:])) for span in found or ()):
            return axes
    return 0


def own_axes(node: Node, sources: Collection[Node], shape: Shape) -> int:
    """How many leading axes an expression shares with the copies, each element depending on its own alone."""
    found = (
        spans([node], sources, math.prod(shape)) if node.size and node.shape[:1] == shape[:1] != () else None
    )
    for axes in range(len(shape) if found else 0, 0, -1):
        if found and node.shape[:axes] == shape[:axes] and not found[0].strays(shape, axes).size:
            return axes
    return 0


def _ends(node: Node, known: Mapping[Node, Array]) -> Array:
    return known[node] if node in known else np.broadcast_to(_NONE, (2, *node.shape))


def _least(node: Node, known: Mapping[Node, Array]) -> Array | None:
    """For each element, the minimum over the elements of its arguments that it reads."""
    op, shape = node.op, (2, *node.shape)
    if isinstance(op, ops.Elementwise):
        parts = [known[arg] for arg in node.args if arg in known]
        padded = (own.reshape(2, *[1] * (len(shape) - own.ndim), *own.shape[1:]) for own in parts)
        return np.broadcast_to(functools.reduce(np.minimum, padded), shape)
    if isinstance(op, AlongAxis):
        return np.broadcast_to(known[node.args[0]].min(op.axis + 1, keepdims=True), shape)
    if isinstance(op, Product):
        a, b = (_ends(arg, known) for arg in node.args)
        rows, columns = a.min(-2 if op.flip_left else -1), b.min(-1 if op.flip_right else -2)
        return np.minimum(rows[..., None], columns[..., None, :]) if a.ndim == b.ndim == len(shape) else None
    if isinstance(op, Call) and isinstance(each := op.owner.function, EachCopy):
        count = math.prod(each.copies)
        return np.repeat(known[node.args[0]].reshape(2, count, -1).min(2), node.size // count, 1)
    if isinstance(op, Read):
        return _read(node, op, known)
    return _accumulated(node, known) if isinstance(op, Accumulate) else None


def _read(node: Node, op: Read, known: Mapping[Node, Array]) -> Array | None:
    source, *key = node.args
    if not all(own.constant for own in key):  # A table of data may be read at positions that a field decides.
        return None if source in known else known[key[0]]
    flat = np.ascontiguousarray(known[source]).reshape(2, -1)
    if isinstance(op.placement, Strided):
        return op.placement.read(flat, node.shape)
    if isinstance(op.placement, Indexed):
        return op.placement.read(flat, node.shape, value_of(key[0])[None])
    used = value_of(key[0]) != 0
    return np.where(used, flat[:, None, op.placement.offset :][..., : used.shape[1]], _NONE).min(2)


def _accumulated(node: Node, known: Mapping[Node, Array]) -> Array | None:
    flat = np.full((2, node.size), _NONE)
    for placement, values, key in deposits_of(node):
        if isinstance(placement, Matrix) or not all(own.constant for own in key):
            return None
        if values not in known:
            continue
        if isinstance(placement, Strided):
            summed = tuple(axis for axis, stride in enumerate(placement.strides, 1) if stride == 0)
            least = known[values].min(summed, keepdims=True)
            window = placement.window(flat, least.shape[1:])
            np.minimum(window, least, out=window)
        else:
            places = value_of(key[0]).astype(np.intp).ravel() + placement.offset
            for row, own in zip(flat, known[values]):
                np.minimum.at(row, places, own.ravel())
    return flat.reshape(2, *node.shape)
