"""An array of log-densities, cut down to some rows or weighted, in forms that keep their sufficient statistics."""

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Read, Strided
from ppl.expressions.graph.node import Node, const, is_number, value_of, walk
from ppl.native.memory import Array


def at_rows(values: Node, rows: Array) -> Node:
    """The elements at some flat positions. Where the work is elementwise, the others are never computed."""

    def move(node: Node) -> Node:
        if isinstance(node.op, Read) and not isinstance(node.op.placement, Strided) and node.args[1].constant:
            source, key = node.args  # An index array or a design matrix, whose own rows can be picked.
            if key.shape[: len(node.shape)] == node.shape:
                kept = value_of(key).reshape(node.size, *key.shape[len(node.shape) :])[rows]
                return movement.read(source, node.op.placement, rows.shape, const(kept, key.dtype))
        return movement.take(node, const(rows))

    return ops.pushed(values, move)


def weighted(values: Node, weights: Array) -> Node:
    """`weights * values`, for weights of at least 0 and of the same shape. A weight of 0 leaves its element out."""
    if weights.all():
        return _distributed(values, weights)
    if not (rows := np.flatnonzero(weights)).size:
        return const(np.zeros(values.shape))
    kept = _distributed(at_rows(values, rows), weights.ravel()[rows])
    return movement.add_at(kept, const(rows), values.shape)


def _distributed(root: Node, weights: Array) -> Node:
    """The product with positive weights, moved inside sums and squares, where `sums.weighted_terms` looks."""
    if (weights == weights.flat[0]).all():
        return ops.multiply(float(weights.flat[0]), root)
    weight, square_root = const(weights, "float"), const(np.sqrt(weights))
    done: dict[Node, Node] = {}

    def times(node: Node) -> Node:
        return done.get(node) or ops.multiply(weight, node)

    for node in walk([root], ops.BOUNDARY):
        op, (first, *others) = node.op, node.args
        if op in (ops.add, ops.subtract, ops.negative):
            done[node] = op.rebuild(node, [times(arg) for arg in node.args])
        elif op in (ops.multiply, ops.divide) and not others[0].shape:
            done[node] = op.rebuild(node, [times(first), *others])
        elif op is ops.multiply and not first.shape:
            done[node] = ops.multiply(first, times(others[0]))
        elif op is ops.where and is_number(others[1], -np.inf):
            done[node] = ops.where(first, times(others[0]), -np.inf)
        elif op is ops.square and first.op in (ops.multiply, ops.divide) and not first.args[1].shape:
            residual, scale = first.args
            done[node] = ops.square(first.op.rebuild(first, [ops.multiply(square_root, residual), scale]))
        elif op is ops.square:
            done[node] = ops.square(ops.multiply(square_root, first))
    return times(root)
