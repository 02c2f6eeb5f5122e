"""Interval arithmetic over a graph: what a latent index can be, over the whole support."""

import itertools
import math

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Accumulate, Indexed, Matrix, Read, deposits_of, is_concatenation
from ppl.expressions.graph.node import Input, Node, value_of, walk
from ppl.expressions.graph.routines import ArgMax, ArgSort, CumulativeSum

Interval = tuple[float, float]
UNKNOWN = (-math.inf, math.inf)

# Their extremes lie at the corners of the arguments' box, or where an argument is zero.
_MONOTONE = {
    *(ops.add, ops.subtract, ops.negative, ops.multiply, ops.strong_multiply, ops.square, ops.absolute),
    *(ops.sign, ops.floor, ops.rint, ops.maximum, ops.minimum, ops.to_float, ops.to_int, ops.stop_gradient),
    *(ops.exp, ops.expit, ops.softplus, ops.tanh, ops.sqrt, ops.log, ops.divide),
}


def bounds(root: Node) -> Interval:
    """Numbers between which every element of the node lies."""
    known: dict[Node, Interval] = {}
    with np.errstate(all="ignore"):
        for node in walk([root]):
            low, high = _bounds(node, [known[arg] for arg in node.args], known)
            known[node] = (float(low), float(high)) if low <= high else UNKNOWN
    return known[root]


def _bounds(node: Node, args: list[Interval], known: dict[Node, Interval]) -> Interval:
    op = node.op
    if isinstance(op, Input):
        return op.bounds
    if node.constant and not node.args:
        return (value_of(node).min(), value_of(node).max()) if node.size else (0, 0)
    if node.dtype == "bool":
        return 0, 1
    if op is ops.where:
        return min(args[1][0], args[2][0]), max(args[1][1], args[2][1])
    if op is ops.remainder and args[1][0] > 0:
        return 0, args[1][1] - (node.dtype == "int")
    if isinstance(op, ops.Elementwise) and op in _MONOTONE:
        if op is ops.divide and args[1][0] <= 0 <= args[1][1]:
            return UNKNOWN
        points = [(low, high, min(max(0.0, low), high)) for low, high in args]
        values = op.numpy(*np.array(list(itertools.product(*points))).T)
        return values.min(), values.max()
    if isinstance(op, Read) and not isinstance(op.placement, Matrix):
        return args[0]
    if isinstance(op, Accumulate):
        return _accumulated(node, known)
    if op.bilinear and min(args[0][0], args[1][0]) >= 0:
        return 0, math.inf
    if isinstance(op, CumulativeSum):
        length = node.shape[op.axis]
        return min(args[0][0], args[0][0] * length), max(args[0][1], args[0][1] * length)
    if isinstance(op, ArgMax | ArgSort):
        return 0, node.args[0].shape[op.axis] - 1
    return UNKNOWN


def _accumulated(node: Node, known: dict[Node, Interval]) -> Interval:
    parts = deposits_of(node)
    if is_concatenation(node):
        return min(known[p.values][0] for p in parts), max(known[p.values][1] for p in parts)
    low, high = np.zeros((2, 1, node.size))
    for placement, values, key in parts:
        if isinstance(placement, Matrix) or (isinstance(placement, Indexed) and not key[0].constant):
            return UNKNOWN
        for total, bound in zip((low, high), known[values]):
            placement.add(
                total, np.broadcast_to(bound, (1, *values.shape)), *[value_of(k)[None] for k in key]
            )
    return low.min(), high.max()
