"""Terms of a sum seen as a table: a row for each element, and a column for each datum that a row uses."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Indexed, Matrix, Read
from ppl.expressions.graph.node import Const, Node, const, dependents, value_of, walk
from ppl.native.memory import Array


class Lookup(NamedTuple):
    """Row i is `source.flat[key[i]]`: a parameter of the row's group."""

    source: Node
    key: Array


class Table:
    """Arrays of one shape that are elementwise in `data`, `lookups` and `products` with constant matrices."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.size = roots[0].size
        self.nodes = walk(roots, ops.BOUNDARY)
        self.data: dict[Node, Array] = {}
        self.lookups: dict[Node, Lookup] = {}
        self.products: dict[Node, Array] = {}
        self.complete = True
        """False if rows also use something else, such as a latent variable of their own."""
        operands = [*roots, *(arg for node in self.nodes for arg in node.args)]
        for leaf in dict.fromkeys(node for node in operands if node.shape and node in ops.BOUNDARY):
            self.complete = self.complete and self._add(leaf)

    def _add(self, leaf: Node) -> bool:
        if leaf.constant:
            self.data[leaf] = value_of(leaf).ravel()
            return True
        if not isinstance(leaf.op, Read) or not all(isinstance(key.op, Const) for key in leaf.args[1:]):
            return False
        source = leaf.args[0]
        if isinstance(leaf.op.placement, Matrix):
            self.products[leaf] = value_of(leaf.args[1])
        elif 2 * source.size <= leaf.size and source.dtype == "float":
            key = movement.positions(leaf.op.placement, leaf.shape, leaf.args[1:])
            self.lookups[leaf] = Lookup(source, np.asarray(key).ravel())
        else:
            return False
        return True

    def depending_on(self, leaves: Iterable[Node]) -> set[Node]:
        return dependents(self.nodes, leaves)

    def select(self, leaf: Node, rows: Array) -> Node:
        """A leaf at some of the rows."""
        if leaf in self.data:
            return const(self.data[leaf][rows], leaf.dtype)
        if leaf in self.lookups:
            return movement.take(self.lookups[leaf].source, const(self.lookups[leaf].key[rows]))
        assert isinstance(leaf.op, Read)
        return movement.read(leaf.args[0], leaf.op.placement, rows.shape, const(self.products[leaf][rows]))

    def at(self, rows: Array) -> Callable[[Node], Node]:
        """A function that gives any array of the table at these rows."""
        leaves: dict[Node, Node] = {}

        def move(leaf: Node) -> Node:
            return leaves.get(leaf) or leaves.setdefault(leaf, self.select(leaf, rows))

        return lambda node: ops.pushed(node, move) if node.shape else node

    def is_gather(self, leaf: Node) -> bool:
        return isinstance(leaf.op, Read) and isinstance(leaf.op.placement, Indexed)


class Groups(NamedTuple):
    first: Array  # A row of each group.
    of_row: Array
    sizes: Array


def group_by(columns: Iterable[Array], size: int, most: float) -> Groups | None:
    """The rows grouped by their values in all columns, or None as soon as that makes more than `most` groups."""
    labels, count = np.zeros(size, np.intp), 1
    for column in columns:
        levels, codes = _coded(column)
        count, labels = _coded(labels * levels + codes) if count > 1 else (levels, codes)
        if count > most:
            return None
    first = np.empty(count, np.intp)
    first[labels] = np.arange(size)
    return Groups(first, labels, np.bincount(labels))


def _coded(column: Array) -> tuple[int, Array]:
    """The number of distinct values, and each element's rank among them."""
    if column.dtype.kind == "i" and column.max() < 8 * column.size:  # By counting, with no sort.
        ranks = np.cumsum(np.bincount(column) > 0)
        return int(ranks[-1]), ranks[column] - 1
    levels, codes = np.unique(column, return_inverse=True)
    return len(levels), codes
