"""Cheaper spellings of the same terms, so that a gradient's cost hangs less on how the model is written."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from ppl.compiler.cost import COSTLY, operation_count
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Accumulate, Matrix, Read, Strided
from ppl.expressions.graph.node import Const, Node, const, substitute, value_of, walk
from ppl.expressions.graph.routines import CumulativeSum
from ppl.expressions.graph.sums import WeightedTerm
from ppl.expressions.selection import selected

SMALLEST = 256
"""Elements of an array below which its spelling does not matter."""
SPARSEST = 16
"""A matrix is sparse if no row has more than one entry in this many."""


def respelt(terms: Sequence[WeightedTerm], *rules: Callable[[Node], Node]) -> list[WeightedTerm]:
    """The terms, with each rule applied throughout if that lowers their operation count."""
    roots = [node for term in terms for node in term]
    order = walk(roots)
    for rule in map(functools.cache, rules):
        if any(rule(node) is not node for node in order):
            order = walk(roots := _cheaper(roots, substitute(roots, {}, rule)))
    return list(map(WeightedTerm, roots[::2], roots[1::2]))


def _cheaper(old: list[Node], new: list[Node]) -> list[Node]:
    return new if operation_count(new) < operation_count(old) else old


def only_what_is_read(terms: Sequence[WeightedTerm]) -> list[WeightedTerm]:
    """The terms, with no array computed whole of which they read a small part, as in `(u @ v.T)[user, item]`."""
    roots = [node for term in terms for node in term]
    order, used = walk(roots), Counter({root: root.size for root in roots})
    parts = {node: None for node in order if _is_part(node)}
    if not parts:
        return list(terms)
    for node in order:
        for arg in node.args:
            used[arg] += node.size if node in parts else arg.size
    replacements = {}
    for node in parts:
        if 2 * used[node.args[0]] <= node.args[0].size:
            assert isinstance(node.op, Read)
            index = movement.positions(node.op.placement, node.shape, node.args[1:])
            assert index is not None
            replacements[node] = selected(node.args[0], index)
    roots = _cheaper(roots, substitute(roots, replacements)) if replacements else roots
    return list(map(WeightedTerm, roots[::2], roots[1::2]))


def _is_part(node: Node) -> bool:
    """Whether it reads known elements of a large computed array."""
    if not isinstance(node.op, Read) or isinstance(node.op.placement, Matrix) or not node.shape:
        return False
    source, *key = node.args
    return bool(source.args) and source.size >= SMALLEST and all(isinstance(k.op, Const) for k in key)


def matrix_product(node: Node) -> Node:
    """`(X * b).sum(-1)` is `X @ b`."""
    if not isinstance(node.op, Accumulate) or len(node.args) != 1:
        return node
    (placement,), (product,) = node.op.placements, node.args
    if product.op not in (ops.multiply, ops.strong_multiply) or product.size < SMALLEST or node.size == 1:
        return node
    *rows, width = product.shape
    by_row = placement == movement.contiguous((*rows, 1)) and node.size * width == product.size
    for data, vector in (product.args, product.args[::-1])[: 1 + (product.op is ops.multiply)]:
        if by_row and data.constant and data.shape and vector.dtype == "float" and _same_in_each_row(vector):
            matrix = value_of(data).reshape(-1, width)
            if product.op is ops.multiply or matrix.all():
                row = movement.view(vector, lambda x: x[(0,) * (x.ndim - 1)])
                result = movement.read(row, Matrix(), (node.size,), const(matrix, "float"))
                return movement.reshape(result, node.shape)
    return node


def _same_in_each_row(node: Node) -> bool:
    placement = node.op.placement if isinstance(node.op, Read) and node.shape else None
    return isinstance(placement, Strided) and not any(placement.strides[:-1])


def sparse_product(node: Node) -> Node:
    """A product with a matrix of indicators is a few lookups, and one with a triangle of ones a cumulative sum."""
    if not (isinstance(node.op, Read) and isinstance(node.op.placement, Matrix)) or node.constant:
        return node
    matrix = value_of(node.args[1])
    rows, width = matrix.shape
    most = width // SPARSEST
    if matrix.size < SMALLEST or np.count_nonzero(matrix[0]) > most:
        return node
    vector = movement.read(node.args[0], movement.contiguous((width,), node.op.placement.offset), (width,))
    if rows == width and np.array_equal(matrix, np.tri(width)):
        return CumulativeSum(0)(ops.to_float(vector))
    counts = np.count_nonzero(matrix, axis=1)
    if not 0 < counts.max() <= most:
        return node
    row, column = np.nonzero(matrix)
    columns, weights = np.zeros((counts.max(), rows), int), np.zeros((counts.max(), rows))
    layer = np.arange(len(row)) - (np.cumsum(counts) - counts)[row]
    columns[layer, row], weights[layer, row] = column, matrix[row, column]
    if len(columns) > 8:
        layers = ops.multiply(const(weights), movement.take(vector, const(columns)))
        return movement.ravel(movement.sum_over(layers, [0]))
    parts = (
        ops.multiply(1.0 if (w == 1).all() else const(w), movement.take(vector, const(k)))
        for w, k in zip(weights, columns)
    )
    return functools.reduce(ops.add, parts)


def one_branch(node: Node) -> Node:
    """`where(c, f(a), f(b))` is `f(where(c, a, b))`, for a costly f."""
    if node.op is not ops.where or not node.shape:
        return node
    condition, a, b = node.args
    if a.op is not b.op or not (a.shape and b.shape) or not isinstance(a.op, ops.Elementwise):
        return node
    if a.op is ops.negative and a.args[0].op is b.args[0].op and a.args[0].op in COSTLY:
        return ops.negative(one_branch(ops.where(condition, a.args[0], b.args[0])))
    return a.op(ops.where(condition, a.args[0], b.args[0])) if a.op in COSTLY else node
