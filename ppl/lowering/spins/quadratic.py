"""Recognising a term that is a polynomial of degree two in the spins, however it is spelt, as sparse matrices."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Accumulate, Matrix, Placement, Read
from ppl.expressions.graph.node import Node, Shape, const, dependents, value_of, walk
from ppl.expressions.graph.sums import WeightedTerm
from ppl.native.memory import Array

Sparse: TypeAlias = Any
Scaled: TypeAlias = dict[Node, Sparse]
"""A sum of matrices, each times its key: a scalar in other variables, or ONE."""
ONE = const(1.0)
MOST_SCALES = 16
MOST_FILL = 16
"""A product with this many times the entries of its factors, such as a squared total, is not multiplied out."""


class Irregular(Exception):
    """An expression does not have the structure that was looked for."""


def placement_matrix(placement: Placement, key: tuple[Node, ...], shape: Shape, size: int) -> Sparse:
    """The matrix that reads an array of this shape from `size` elements."""
    if not all(index.constant for index in key):
        raise Irregular
    if isinstance(placement, Matrix):
        matrix = sparse.csr_array(value_of(key[0]))
        return matrix @ sparse.eye_array(matrix.shape[1], size, k=placement.offset, format="csr")
    columns = placement.read(np.arange(size)[None], shape, *(value_of(index)[None] for index in key)).ravel()
    return sparse.csr_array(
        (np.ones(len(columns)), columns, np.arange(len(columns) + 1)), (len(columns), size)
    )


def spread(arg: Node, node: Node) -> Sparse:
    """The matrix that takes an argument of an elementwise operation, which may be a scalar, to its elements."""
    return (
        sparse.eye_array(node.size, format="csr") if arg.shape else sparse.csr_array(np.ones((node.size, 1)))
    )


def moved_parts(node: Node) -> Iterator[tuple[Sparse, Node]]:
    """A read or an accumulation, as a sum of matrices times its arguments."""
    if isinstance(node.op, Read):
        yield placement_matrix(node.op.placement, node.args[1:], node.shape, node.args[0].size), node.args[0]
    else:
        for placement, values, key in movement.deposits_of(node):
            yield placement_matrix(placement, key, values.shape, node.size).T.tocsr(), values


def product_entries(left: Sparse, right: Sparse) -> float:
    """An upper bound on the entries of `left @ right`, for matrices held by rows."""
    return float(np.diff(right.indptr)[left.indices].sum(dtype=float))


class Polynomials:
    """Expressions in z, which is the elements of `spins` followed by a 1. Other `variables` change with the spins."""

    def __init__(self, spins: Node, variables: list[Node]) -> None:
        self._spins, self._variables, self._width = spins, variables, spins.size + 1
        self._moving: set[Node] = set()
        self._affine: dict[Node, Scaled] = {
            spins: {ONE: sparse.eye_array(spins.size, self._width, format="csr")}
        }

    def quadratic(self, term: WeightedTerm) -> Scaled:
        """Matrices M such that the term is the sum of scale * z' M z, up to a constant. Raises Irregular.

        Weights on the elements are passed down through the linear operations, until they reach a product.
        """
        order = walk(term)
        self._moving = dependents(order, [self._spins, *self._variables])
        if term.scale in self._moving:
            raise Irregular
        pending: dict[Node, dict[Node, Array]] = defaultdict(dict)
        scale, number = _without_numbers(term.scale)
        pending[term.values][scale] = np.full(term.values.size, number)
        found: Scaled = {}
        for node in (node for node in reversed(order) if node in pending):
            weighted = pending.pop(node).items()
            if node is self._spins or (
                node.op in (ops.multiply, ops.square) and self._moving >= set(node.args)
            ):
                for scale, weights in weighted:
                    self._add_product(found, node, scale, weights)
                continue
            for factor, matrix, arg in self._linear_parts(node):
                for scale, weights in weighted if arg in self._moving else ():
                    _add(pending[arg], scale, factor, matrix.T @ weights)
        return found

    def _add_product(self, found: Scaled, node: Node, scale: Node, weights: Array) -> None:
        if node is self._spins:
            factors = [self._affine[node], {ONE: self._constant(np.ones(node.size))}]
        else:
            factors = [self._applied(spread(arg, node), arg) for arg in (node.args[0], node.args[-1])]
        for first, left in factors[0].items():
            for second, right in factors[1].items():
                rows = (sparse.diags_array(weights) @ left).T.tocsr()
                if product_entries(rows, right) > MOST_FILL * (left.nnz + right.nnz):
                    raise Irregular
                _add(found, scale, ops.multiply(first, second), rows @ right)

    def _linear_parts(self, node: Node) -> Iterator[tuple[Node, Sparse, Node]]:
        """The node as a sum of scalar * matrix @ argument."""
        op, args = node.op, node.args
        if isinstance(op, Read | Accumulate):
            yield from ((ONE, matrix, arg) for matrix, arg in moved_parts(node))
        elif op in (ops.add, ops.subtract, ops.negative, ops.to_float):
            signs = (1, -1) if op is ops.subtract else (-1,) if op is ops.negative else (1, 1)
            yield from ((ONE, sign * spread(arg, node), arg) for sign, arg in zip(signs, args))
        elif op is ops.where and args[0].constant:
            yield _weighted(node, args[0], args[1])
            yield _weighted(node, ops.logical_not(args[0]), args[2])
        elif op is ops.divide and args[1] not in self._moving:
            yield _weighted(node, ops.divide(1.0, args[1]), args[0])
        elif op is ops.multiply and not self._moving >= set(args):
            yield _weighted(node, *(args if args[1] in self._moving else args[::-1]))
        else:
            raise Irregular

    def _applied(self, matrix: Sparse, node: Node) -> Scaled:
        """`matrix @ node` as matrices times z."""
        own = self._as_affine(node)
        if any(product_entries(matrix, part) > MOST_FILL * (matrix.nnz + part.nnz) for part in own.values()):
            raise Irregular
        return {scale: matrix @ part for scale, part in own.items()}

    def _as_affine(self, root: Node) -> Scaled:
        if root not in self._moving:
            if root.constant:
                return {ONE: self._constant(value_of(root).ravel())}
            if (scalar := movement.uniform_value(root)) is None:
                raise Irregular
            return {scalar: self._constant(np.ones(root.size))}
        for node in (node for node in walk([root], self._affine) if node in self._moving):
            total: Scaled = {}
            for factor, matrix, arg in self._linear_parts(node):
                for scale, part in self._applied(matrix, arg).items():
                    _add(total, scale, factor, part)
            self._affine[node] = total
        return self._affine[root]

    def _constant(self, values: Array) -> Sparse:
        rows = np.flatnonzero(values)
        return sparse.csr_array(
            (values[rows], (rows, np.full(len(rows), self._width - 1))), (len(values), self._width)
        )


def _weighted(node: Node, factor: Node, arg: Node) -> tuple[Node, Sparse, Node]:
    if factor.constant:
        weights = np.broadcast_to(value_of(factor), node.shape).ravel()
        return ONE, sparse.diags_array(weights, format="csr") @ spread(arg, node), arg
    if factor.shape:
        raise Irregular
    return factor, spread(arg, node), arg


def _without_numbers(scalar: Node) -> tuple[Node, float]:
    """A scalar as a scale times a number. Terms in beta and in -beta then share a scale, and can prove isotropic."""
    if scalar.constant:
        return ONE, float(value_of(scalar))
    if scalar.op is ops.negative:
        scale, number = _without_numbers(scalar.args[0])
        return scale, -number
    if scalar.op is ops.multiply:
        (left, a), (right, b) = map(_without_numbers, scalar.args)
        return ops.multiply(left, right), a * b
    return scalar, 1.0


def _add(total: dict[Node, Any], scale: Node, factor: Node, part: Any) -> None:
    key = ops.multiply(scale, factor)
    total[key] = total[key] + part if key in total else part
    if len(total) > MOST_SCALES:
        raise Irregular
