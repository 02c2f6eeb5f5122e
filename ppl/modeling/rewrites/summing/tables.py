"""Tables of log-weights: what some terms add up to, for each element of a discrete variable and each of its values."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ppl.compiler.rows.statistics import linear_by_group
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.movement import Accumulate, Deposit, Indexed, Read, Strided
from ppl.expressions.graph.node import Input, Node, const, dependents, is_number, substitute, walk
from ppl.expressions.graph.routines import AlongAxis
from ppl.expressions.selection import selected
from ppl.native.memory import Array

LARGEST_TABLE = 2**23
"""Elements of an array that holds all values of a variable at once."""
MOST_PADDING = 1.6
"""Groups of rows are padded to one length, and summed in vectors, if that makes at most this many times the rows."""
_FINITE = (
    ops.add,
    ops.subtract,
    ops.negative,
    ops.multiply,
    ops.square,
    ops.exp,
    ops.expit,
    ops.softplus,
    ops.to_float,
)


class NotSummable(Exception):
    """The variable's elements interact in a way that has no cheap sum."""


class Rows(NamedTuple):
    """A term, and for each of its elements the entry of a table that it adds to, or -1 for none."""

    values: Node
    entries: Array


def with_values(terms: Sequence[Rows], values: Sequence[Node]) -> list[Rows]:
    return [Rows(own, rows.entries) for own, rows in zip(values, terms)]


def given(terms: Sequence[Node], variable: Node, value: Array | int) -> list[Node]:
    """The terms at one value of the variable."""
    known = movement.broadcast(const(value, variable.dtype), variable.shape)
    moved = dependents(walk(terms), [variable])
    others = {arg: arg for node in moved for arg in node.args if arg not in moved}
    return substitute(terms, {**others, variable: known}, _simplified)


def _simplified(node: Node) -> Node:
    """Drop what a zero switches off, as in `z * p`, and divide by a scalar once."""
    if node.op is ops.multiply and any(is_number(arg, 0) for arg in node.args):
        operations = (x.op for x in walk([node]) if x.args)
        if all(op in _FINITE or isinstance(op, Read | Accumulate) for op in operations):
            return movement.broadcast(const(0, node.dtype), node.shape)
    if node.op is ops.divide and node.shape and not node.args[1].shape:
        return ops.multiply(node.args[0], ops.divide(1.0, node.args[1]))
    return node


def totals(terms: Sequence[Rows], size: int) -> Node:
    """A table with this many entries, each the sum of its rows."""
    parts, alike = [movement.broadcast(const(0.0), (size,))], dict[object, list[Rows]]()
    for values, entries in terms:
        rows = np.flatnonzero(entries >= 0)
        if not rows.size:
            continue
        counts = np.bincount(entries[rows], minlength=size)
        if same := movement.uniform_value(values):
            parts.append(ops.strong_multiply(selected(const(counts), np.arange(size)), same))
        elif values.constant:
            parts.append(movement.scatter(movement.take(values, const(rows)), entries[rows], (size,)))
        elif linear := linear_by_group(values, entries, size):
            parts.append(linear)
        else:
            alike.setdefault((values.shape, entries.tobytes()), []).append(Rows(values, entries))
    parts += [_summed(add_all([x.values for x in own]), own[0].entries, size) for own in alike.values()]
    parts.sort(key=lambda part: (movement.uniform_value(part) is None, not part.constant))
    total = parts[0]
    for part in parts[1:]:  # Scalars first, and then data, so that each kind is added up outside the loop.
        total = ops.add(total, part)
    return total


def _summed(values: Node, entries: Array, size: int) -> Node:
    rows = np.flatnonzero(entries >= 0)
    rows = rows[np.argsort(entries[rows], kind="stable")]
    counts = np.bincount(entries[rows], minlength=size)
    if size * counts.max() > MOST_PADDING * len(rows) or (size < 8 and counts.max() > 1):
        rows.sort()
        return movement.scatter(selected(values, rows), entries[rows], (size,))
    depth = np.arange(counts.max())[:, None]
    present, grid = depth < counts, rows.take(np.cumsum(counts) - counts + depth, mode="clip")
    if len(grid) == 1:
        return ops.where(const(present[0]), selected(values, grid[0]), 0.0)
    return movement.ravel(movement.sum_over(ops.where(const(present), selected(values, grid), 0.0), [0]))


def at_all_values(terms: Sequence[Node], variable: Node, values: Array) -> list[Node]:
    """The terms with a new first axis, along which all elements of the variable take each of the values."""
    count, order = len(values), walk(terms)
    moved = dependents(order, [variable])
    if count * max(node.size for node in moved) > LARGEST_TABLE:
        raise NotSummable
    column = const(values.reshape(count, *[1] * len(variable.shape)), variable.dtype)
    stacked = {variable: movement.broadcast(column, (count, *variable.shape))}
    for node in order:
        if node in moved and not isinstance(node.op, Input):
            stacked[node] = _stacked(node, stacked, count)
    return [stacked[term] for term in terms]


def _stacked(node: Node, stacked: dict[Node, Node], count: int) -> Node:
    op, shape = node.op, (count, *node.shape)

    def full(x: Node) -> Node:
        return stacked.get(x) or movement.broadcast(x, (count, *x.shape))

    def shifted(key: Node, step: int) -> Node:
        return ops.add(full(key), const(step * np.arange(count).reshape(count, *[1] * len(key.shape))))

    if isinstance(op, ops.Elementwise):
        column = (count, *[1] * len(node.shape))
        args = (
            x if x not in stacked else stacked[x] if x.shape else movement.reshape(stacked[x], column)
            for x in node.args
        )
        return movement.broadcast(op(*args), shape)
    if isinstance(op, AlongAxis):
        return replace(op, axis=op.axis + 1)(full(node.args[0]))
    if isinstance(op, Read):
        source, place = node.args[0], op.placement
        if isinstance(place, Strided):
            return movement.read(full(source), Strided(place.offset, (source.size, *place.strides)), shape)
        if isinstance(place, Indexed):
            key = shifted(node.args[1], source.size * (source in stacked))
            return movement.read(stacked.get(source, source), place, shape, key)
    if isinstance(op, Accumulate) and all(isinstance(place, Strided | Indexed) for place in op.placements):
        deposits = [
            Deposit(Strided(place.offset, (node.size, *place.strides)), full(values))
            if isinstance(place, Strided)
            else Deposit(place, full(values), (shifted(key[0], node.size),))
            for place, values, key in movement.deposits_of(node)
        ]
        return movement.accumulate(shape, deposits, node.dtype)
    raise NotSummable


def stacked_totals(terms: Sequence[Rows], variable: Node, values: Array) -> Node:
    """The table (value, element) at once, for a variable with too many values to write out one by one."""
    count, size = len(values), variable.size
    parts = [movement.broadcast(const(0.0), (count, size))]
    for term, (own, entries) in zip(at_all_values([x.values for x in terms], variable, values), terms):
        entries = entries.reshape(own.shape)
        places = np.add.outer(size * np.arange(count), np.maximum(entries, 0))
        parts.append(movement.scatter(ops.where(const(entries >= 0), term, 0.0), places, (count, size)))
    return add_all(parts)
