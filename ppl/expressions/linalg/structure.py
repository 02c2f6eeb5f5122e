"""What the graph shows of a matrix without computing it: that it is diagonal, and what its rows add up to."""

import functools

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Accumulate, Read, Strided
from ppl.expressions.graph.node import Node, const, value_of
from ppl.expressions.linalg.matrix_ops import Product, transposed
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.selection import LONGEST_UNROLLED, selected

DEEPEST = 12
"""Operations that are looked through."""


def diagonal_if_all(matrix: Tensor) -> Tensor | None:
    """The diagonal of one square matrix, if all else is zero, as in `np.diag(v)` or `s * np.eye(n)`."""
    if matrix.ndim != 2 or not _is_diagonal(matrix.node, DEEPEST):
        return None
    return Tensor(selected(matrix.node, np.arange(len(matrix)) * (len(matrix) + 1)))


def _is_diagonal(node: Node, depth: int) -> bool:
    if not node.shape or not depth:
        return False
    if node.constant:
        return bool(np.count_nonzero(value_of(node)) == np.count_nonzero(value_of(node).diagonal()))
    if isinstance(node.op, Accumulate):
        return all(placement == Strided(0, (node.shape[0] + 1,)) for placement in node.op.placements)
    each = (_is_diagonal(arg, depth - 1) for arg in node.args)
    if node.op is ops.multiply:
        return any(each)
    if node.op is ops.divide:
        return next(each)
    return node.op in (ops.add, ops.subtract, ops.square, ops.to_float) and all(each)


def row_sums(x: Tensor) -> Tensor | None:
    """The sums along the last axis of a matrix product, or of some of its rows, from the sums of its right factor."""
    return _row_sums(x.node, DEEPEST) if x.ndim > 1 else None


def _row_sums(node: Node, depth: int) -> Tensor | None:
    op, width = node.op, node.shape[-1]
    if isinstance(op, Product) and len(node.shape) == 2:
        left, right = (
            transposed(Tensor(x)) if flip else Tensor(x)
            for x, flip in zip(node.args, (op.flip_left, op.flip_right))
        )
        sums = reductions.sum(right, -1)
        if len(sums) > LONGEST_UNROLLED:
            return left @ sums
        starts = np.arange(len(left)) * len(sums)
        return functools.reduce(
            fn.add, [Tensor(selected(left.node, starts + k)) * s for k, s in enumerate(sums)]
        )
    if op is ops.add and depth and all(arg.shape for arg in node.args):
        a, b = (_row_sums(arg, depth - 1) for arg in node.args)
        return None if a is None or b is None else a + b
    if op is ops.multiply and all(arg.shape for arg in node.args):  # One column times one row.
        for column, row in (node.args, node.args[::-1]):
            if _strides(column)[-1:] == (0,) and (strides := _strides(row)) and not any(strides[:-1]):
                first = selected(column, np.arange(0, node.size, width).reshape(node.shape[:-1]))
                return Tensor(first) * Tensor(row)[(0,) * (len(strides) - 1)].sum()
    if isinstance(op, Read) and depth and node.args[0].shape[1:][-1:] == (width,):
        index = movement.positions(op.placement, node.shape, node.args[1:])
        if index is not None and (index == index[..., :1] // width * width + np.arange(width)).all():
            whole = _row_sums(node.args[0], depth - 1)
            return None if whole is None else Tensor(movement.take(whole.node, const(index[..., 0] // width)))
    return None


def _strides(node: Node) -> tuple[int, ...]:
    placement = node.op.placement if isinstance(node.op, Read) else None
    return placement.strides if isinstance(placement, Strided) else ()
