"""The scope of each element of a term: which elements of one discrete variable it depends on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.movement import Accumulate, Indexed, Read
from ppl.expressions.graph.node import Node, Shape, value_of, walk
from ppl.native.memory import Array

NONE = np.iinfo(np.int32).max
WIDEST_INDEX = 64
"""A latent index that can reach more positions than this is taken to read the whole array."""


class Scope(NamedTuple):
    """For each element of an array, the flat positions of the `first` and `last` elements that it depends on.

    They are NONE and -1 if there is none. `many` is true where there are others between them.
    """

    first: Array
    last: Array
    many: Array

    def at(self, index: Array) -> "Scope":
        return Scope(*(np.ravel(part).take(index, mode="clip") for part in self))


def scopes(roots: Sequence[Node], variable: Node) -> list[Scope]:
    """The flat scopes of arrays that depend on the variable. They may be too wide, but never too narrow."""
    own = np.arange(variable.size, dtype=np.int32).reshape(variable.shape)
    found = {variable: Scope(own, own, np.zeros(variable.shape, bool))}
    for node in walk(roots):
        if any(arg in found for arg in node.args):
            found[node] = _scope(node, found)
    return [Scope(*map(np.ravel, found[root])) for root in roots]


def _scope(node: Node, found: dict[Node, Scope]) -> Scope:
    op, known = node.op, [found[arg] for arg in node.args if arg in found]
    if isinstance(op, ops.Elementwise):
        return _union(known, node.shape)
    if isinstance(op, Read):
        source, *key = node.args
        if (index := movement.positions(op.placement, node.shape, key)) is not None:
            return known[0].at(index)
        if source not in found:
            return known[0]
        if isinstance(op.placement, Indexed) and (reached := _reach(key[0])):
            read = [found[source].at(index + op.placement.offset) for index in reached]
            return _union(read + known[1:], node.shape)
    if isinstance(op, Accumulate):
        deposits = [d for d in movement.deposits_of(node) if any(x in found for x in (d.values, *d.key))]
        targets = [movement.positions(placement, values.shape, key) for placement, values, key in deposits]
        parts = [(found[d.values], index) for d, index in zip(deposits, targets) if index is not None]
        if len(parts) == len(deposits):
            return _gathered(parts, node.shape)
    return _union([_gathered([(scope, np.zeros(scope.last.shape, int)) for scope in known], ())], node.shape)


def _reach(key: Node) -> list[Array]:
    """The values that a latent index can have, if it is data plus a number in a narrow range."""
    fixed = [arg for arg in key.args if arg.constant] if key.op is ops.add else []
    low, high = bounds(next(arg for arg in key.args if not arg.constant) if fixed else key)
    if not high - low < WIDEST_INDEX:
        return []
    start = value_of(fixed[0]).astype(int) if fixed else np.zeros((), int)
    return [start + step for step in range(int(low), int(high) + 1)]


def _beyond(scope: Scope, first: Array, last: Array) -> Array:
    """Where a scope holds an element other than these two."""
    others = ((scope.first != first) & (scope.first != last)) | ((scope.last != first) & (scope.last != last))
    return np.asarray(scope.many | (others & (scope.last >= 0)))


def _union(parts: Sequence[Scope], shape: Shape) -> Scope:
    first, last, many = parts[0]
    for part in parts[1:]:
        low, high = np.minimum(first, part.first), np.maximum(last, part.last)
        first, last, many = low, high, _beyond(Scope(first, last, many), low, high) | _beyond(part, low, high)
    return Scope(*(np.broadcast_to(part, shape) for part in (first, last, many)))


def _gathered(parts: Iterable[tuple[Scope, Array]], shape: Shape) -> Scope:
    """The scopes of sums, given those of what is added and the flat positions where it is."""
    flat = [(Scope(*map(np.ravel, scope)), index.ravel()) for scope, index in parts]
    first, last, many = (
        np.full(shape, NONE).ravel(),
        np.full(shape, -1, np.int32).ravel(),
        np.zeros(shape, bool).ravel(),
    )
    for scope, index in flat:
        np.minimum.at(first, index, scope.first)
        np.maximum.at(last, index, scope.last)
    for scope, index in flat:
        many[index[_beyond(scope, first[index], last[index])]] = True
    return Scope(first.reshape(shape), last.reshape(shape), many.reshape(shape))
