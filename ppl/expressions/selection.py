"""Some elements of an array, computed without the others: indexing, pushed down through the graph."""

import functools

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Accumulate, Deposit, Matrix, Read, Strided
from ppl.expressions.graph.node import Const, Node, const, value_of
from ppl.expressions.linalg.matrix_ops import Product
from ppl.native.memory import Array

DEEPEST = 64
"""Operations through which an index is pushed. Past them it follows only reads, and the rest is computed whole."""
LONGEST_UNROLLED = 16
"""Terms of a product of a row and a column that are written out, which leaves one loop over the elements."""
GATHER_COST = 16
"""Of a multiplication whose factors are looked up, over one in a dense matrix product."""


def selected(node: Node, index: Array) -> Node:
    """`node.flat[index]`, for an index that is data."""
    return _Selection().of(node, np.asarray(index, np.intp), DEEPEST)


class _Selection:
    """Remembers what it has selected, so that a shared operand is visited once."""

    def __init__(self) -> None:
        self._found: dict[tuple[Node, int], tuple[Node, Array]] = {}

    def of(self, node: Node, index: Array, depth: int) -> Node:
        if (node, id(index)) not in self._found:  # The index is held, so that its id is not used again.
            self._found[node, id(index)] = self._select(node, index, depth - 1), index
        return self._found[node, id(index)][0]

    def _select(self, node: Node, index: Array, depth: int) -> Node:
        op = node.op
        if same := movement.uniform_value(node):
            return movement.broadcast(same, index.shape)
        if isinstance(op, Const):
            values = op.value.ravel()[index]
            equal = values.size and (values == values.flat[0]).all()
            return movement.broadcast(const(values.flat[0] if equal else values, node.dtype), index.shape)
        whole = index.shape == node.shape and (index.ravel() == np.arange(node.size)).all()
        if whole or depth < -DEEPEST or not index.size:
            return node if whole else movement.take(node, const(index))
        if isinstance(op, Read) and not isinstance(op.placement, Matrix):
            return self._of_read(node, op.placement, index, depth)
        # Where elements repeat, it is cheaper to compute each once, and then take them.
        if depth > 0 and index.size <= node.size:
            if isinstance(op, ops.Elementwise):
                parts = (self.of(arg, index, depth) if arg.shape else arg for arg in node.args)
                return movement.broadcast(op(*parts), index.shape)
            if isinstance(op, Read):
                rows = const(value_of(node.args[1])[index.ravel()])
                product = movement.read(node.args[0], op.placement, (index.size,), rows)
                return movement.reshape(product, index.shape)
            if isinstance(op, Accumulate) and (total := self._of_sum(node, index, depth)):
                return total
            if isinstance(op, Product) and len(node.shape) == 2 and GATHER_COST * index.size <= node.size:
                return self._of_product(node, op, index, depth)
        return movement.take(node, const(index))

    def _of_read(self, node: Node, placement: movement.Placement, index: Array, depth: int) -> Node:
        source, *key = node.args
        # A small source that the read spreads out is computed whole.
        below = depth if 2 * source.size > node.size else min(depth, 0)
        if isinstance(placement, Strided):
            steps = map(np.multiply, np.unravel_index(index, node.shape), placement.strides)
            return self.of(source, np.asarray(placement.offset + sum(steps)), below)
        if (known := movement.positions(placement, node.shape, key)) is not None:
            return self.of(source, np.asarray(known.ravel()[index]), below)
        return movement.read(source, placement, index.shape, self.of(key[0], index, depth))

    def _of_sum(self, node: Node, index: Array, depth: int) -> Node | None:
        """From those elements of each deposit that land on a selected position."""
        deposits = list[Deposit]()
        for placement, values, key in movement.deposits_of(node):
            if (targets := movement.positions(placement, values.shape, key)) is None:
                return None
            order = np.argsort(targets, None, kind="stable")
            sizes = np.bincount(targets.ravel(), None, node.size)
            starts, counts = (np.cumsum(sizes) - sizes)[index], sizes[index]
            if not counts.any():
                continue
            if counts.min() == counts.max():
                layers = np.add.outer(np.arange(counts.max()), starts)
                sources = order[layers[0] if len(layers) == 1 else layers]
                places = np.broadcast_to(np.arange(index.size).reshape(index.shape), sources.shape)
            else:
                counts = counts.ravel()
                places = np.repeat(np.arange(index.size), counts)
                sources = order[
                    np.arange(len(places)) + (starts.ravel() - np.cumsum(counts) + counts)[places]
                ]
            part = movement.scatter(self.of(values, np.asarray(sources), depth), places, index.shape)
            deposits += movement.deposits_of(part)
        return movement.accumulate(index.shape, deposits, node.dtype)

    def _of_product(self, node: Node, op: Product, index: Array, depth: int) -> Node:
        """Each element as the product of one row and one column."""
        grids = []
        by_rows = not op.flip_left, op.flip_right
        for matrix, own, by_row in zip(node.args, np.divmod(index, node.shape[1]), by_rows):
            height, width = matrix.shape
            inner, outer = (np.arange(width), own * width) if by_row else (np.arange(height) * width, own)
            grids.append(np.add.outer(inner, outer))

        def product(*places: Array) -> Node:
            return ops.multiply(
                *(self.of(matrix, np.asarray(at), 0) for matrix, at in zip(node.args, places))
            )

        if len(grids[0]) <= LONGEST_UNROLLED:
            return functools.reduce(ops.add, map(product, *grids))
        return movement.reshape(movement.sum_over(product(*grids), [0]), index.shape)
