"""Sums over arrays that are pieced together from slices, such as a lattice's pairs, without piecing them together.

The sum of f(concatenate([a, b]), concatenate([c, d])) is that of f(a, c) and that of f(b, d), which copy nothing.
"""

from collections.abc import Sequence

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.movement import Accumulate, Deposit, Placement, Strided, deposits_of
from ppl.expressions.graph.node import Node, Shape, substitute, walk
from ppl.expressions.graph.ops import Elementwise

SMALLEST = 256
MOST_BLOCKS = 16
"""Smaller arrays, and more blocks, would not repay the loops that are added."""


def summed_by_blocks(roots: Sequence[Node]) -> list[Node]:
    """The same expressions, with each whole sum of that kind made block by block."""
    return substitute(roots, {}, _by_blocks)


def _by_blocks(node: Node) -> Node:
    if node.dtype != "float" or not isinstance(node.op, Accumulate) or len(node.args) != 1:
        return node
    (values,) = node.args
    if values.size < SMALLEST:
        return node
    if node.shape:
        return _by_columns(node, values)
    inside = {values}
    order = walk([values])
    for own in reversed(order):
        if own in inside and isinstance(own.op, Elementwise):
            inside.update(arg for arg in own.args if arg.shape)
    order = [own for own in order if own in inside]
    leaves = {own: _blocks(own) for own in order if not isinstance(own.op, Elementwise)}
    parts = []
    for block, held, _ in max(leaves.values(), key=len):
        known = {leaf: _block_of(leaf, own, block, held.shape) for leaf, own in leaves.items()}
        for own in order:
            if own not in leaves:
                known[own] = own.op.rebuild(own, [known.get(arg, arg) for arg in own.args])
        parts.append(movement.sum_over(known[values]))
    return add_all(parts) if parts else node


def _by_columns(node: Node, values: Node) -> Node:
    """The sums of arrays that are stacked along a last axis, such as cosines and sines, without stacking them."""
    if not isinstance(values.op, Accumulate) or not node.size == values.shape[-1] <= MOST_BLOCKS:
        return node
    if deposits_of(node)[0].placement != Strided(0, (0,) * (len(values.shape) - 1) + (1,)):
        return node
    rows = movement.contiguous(values.shape).strides[:-1]
    columns = (movement.read(values, Strided(k, rows), values.shape[:-1]) for k in range(node.size))
    totals = [movement.ravel(movement.sum_over(column)) for column in columns]
    return movement.reshape(movement.concatenate(totals), node.shape)


def _blocks(node: Node) -> list[Deposit]:
    """Its deposits, if they are strided and write each element exactly once."""
    deposits = deposits_of(node)
    if not 1 < len(deposits) <= MOST_BLOCKS:
        return []
    counts = np.zeros((1, node.size), np.int32)
    for placement, values, _ in deposits:
        if not isinstance(placement, Strided):
            return []
        placement.add(counts, np.ones((1, *values.shape), np.int32))
    return deposits if (counts == 1).all() else []


def _block_of(node: Node, deposits: list[Deposit], block: Placement, shape: Shape) -> Node:
    """Those elements, taken from the deposit that holds them if there is one."""
    assert isinstance(block, Strided)
    last = block.offset + sum(stride * (n - 1) for stride, n in zip(block.strides, shape))
    for placement, values, _ in deposits:
        start = placement.offset
        if (placement, values.shape) == (block, shape):
            return values
        is_inside = (
            min(block.strides, default=0) >= 0 and start <= block.offset and last < start + values.size
        )
        if is_inside and movement.is_contiguous(placement, values.shape):
            return movement.read(values, Strided(block.offset - start, block.strides), shape)
    return movement.read(node, block, shape)
