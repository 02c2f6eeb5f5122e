"""Which elements of the inputs each of several sets of results depends on.

It is read from the graph, backwards, as a gradient is. Where an operation's pattern is not known, every result is
taken to depend on every argument, so a dependence may be overstated but is never missed.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Accumulate, Matrix, Placement, Read, positions
from ppl.expressions.graph.node import Input, Node, Shape, dependents, inputs_of, value_of, walk
from ppl.expressions.graph.routines import AlongAxis
from ppl.expressions.linalg.matrix_ops import Product, Triangular
from ppl.native.memory import Array

Uses: TypeAlias = Any
"""A sparse matrix of truth values, with a row for each element of a node and a column for each set of results."""


def incidence(rows: Any, columns: Any, shape: Shape) -> Uses:
    """The sparse matrix that is true at these places."""
    from scipy import sparse

    rows, columns = np.broadcast_arrays(rows, columns)
    return sparse.csr_array((np.ones(rows.size, bool), (rows.ravel(), columns.ravel())), shape)


def only(uses: Uses, kept: Array) -> Uses:
    """The matrix with its other rows false."""
    rows = np.flatnonzero(kept)
    return incidence(rows, rows, (uses.shape[0],) * 2) @ uses


def classes(shape: Shape, axes: Iterable[int]) -> Uses:
    """Which elements (rows) fall together (columns) when these axes are summed over."""
    merged = {axis % len(shape) for axis in axes}
    kept = [1 if axis in merged else length for axis, length in enumerate(shape)]
    size, count = math.prod(shape), math.prod(kept)
    return incidence(np.arange(size).reshape(shape), np.arange(count).reshape(kept), (size, count))


def trace_uses(seeds: Sequence[tuple[Node, Uses]], wanted: Collection[Node], found: dict[Node, Uses]) -> None:
    """Add to `found` the uses of the `wanted` Inputs, given those of some expressions."""
    order = walk(node for node, _ in seeds)
    active = dependents(order, wanted)

    def add(parts: Iterable[tuple[Node, Uses]]) -> None:
        for node, uses in parts:
            if node in active and uses.nnz:
                found[node] = found[node] + uses if node in found else uses

    add(seeds)
    for node in reversed(order):
        if node in found and not isinstance(node.op, Input):
            add(_of_arguments(node, found.pop(node), active))


def _of_arguments(node: Node, uses: Uses, active: set[Node]) -> Iterator[tuple[Node, Uses]]:
    op = node.op
    if isinstance(op, Accumulate) and all(k.constant for part in op.split(node.args) for k in part.key):
        for placement, values, key in op.split(node.args):
            if values in active:
                yield values, _links(placement, node.size, values.shape, key) @ uses
        return
    for index, arg in enumerate(node.args):
        if arg not in active:
            continue
        if isinstance(op, ops.Elementwise):
            own = _where_it_counts(node, index, uses)
            yield arg, own if arg.shape == node.shape else _by_all(own, 1)
        elif isinstance(op, Read) and index:
            yield arg, uses
        elif isinstance(op, Read) and all(key.constant for key in node.args[1:]):
            yield arg, _links(op.placement, arg.size, node.shape, node.args[1:]).T @ uses
        elif axes := _mixed_axes(node, index):
            yield arg, classes(arg.shape, axes[1:]) @ (classes(node.shape, axes[:1]).T @ uses)
        else:
            yield from (
                (source, _by_all(uses, source.size)) for source in inputs_of([arg]) if source in active
            )


def _by_all(uses: Uses, size: int) -> Uses:
    """The uses of `size` elements, each of which has all of these."""
    return incidence(np.arange(size)[:, None], np.flatnonzero(uses.sum(0)), (size, uses.shape[1]))


def _where_it_counts(node: Node, index: int, uses: Uses) -> Uses:
    """Data can switch an argument off: as a factor of zero, or as the condition of `where`."""
    if node.op is ops.multiply and node.args[1 - index].constant:
        counts = value_of(node.args[1 - index]) != 0
    elif node.op is ops.where and node.args[0].constant:
        counts = (value_of(node.args[0]) != 0) == (index == 1)
    else:
        return uses
    return uses if counts.all() else only(uses, np.broadcast_to(counts, node.shape))


def _mixed_axes(node: Node, index: int) -> tuple[int, ...]:
    """For a routine that mixes elements along one axis only, that axis of its result and of an argument."""
    op = node.op
    if isinstance(op, Product):
        return (-2, -1 if op.flip_right else -2) if index else (-1, -2 if op.flip_left else -1)
    if isinstance(op, Triangular) and index:
        return -2, -2
    return (op.axis, op.axis) if isinstance(op, AlongAxis) and len(node.args) == 1 else ()


def _links(placement: Placement, size: int, shape: Shape, key: tuple[Node, ...]) -> Uses:
    """Which of `size` elements (columns) a placement joins to each element of an array of this shape (rows)."""
    count = math.prod(shape)
    if isinstance(placement, Matrix):
        rows, columns = np.nonzero(value_of(key[0]))
        return incidence(rows, columns + placement.offset, (count, size))
    return incidence(np.arange(count), np.asarray(positions(placement, shape, key)).ravel(), (count, size))
