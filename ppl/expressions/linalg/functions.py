"""`np.linalg` on tensors, and the two terms of a Gaussian density.

The smallest matrices are written out element by element, so that a stack of them is one vector loop.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.graph.node import Node, Op, folded, value_of
from ppl.expressions.linalg.matrix_ops import (
    Cholesky,
    InverseFromFactor,
    SignedLogDeterminant,
    Solve,
    Triangular,
    transposed,
)
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to, stack
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor, spelt
from ppl.native.memory import Array

TINY = 4
"""Matrices of up to this many rows are written out."""


def square_matrix(a: Operand, who: str) -> Tensor:
    matrix = as_tensor(a, f"matrix of {who}")
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{who} needs a square matrix, or a stack of them, not shape {matrix.shape}.")
    return matrix


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1)


def _entries(matrix: Tensor) -> list[list[Tensor]]:
    return [reductions.unstack(row) for row in reductions.unstack(matrix, -2)]


def _less_products(start: Tensor, left: list[Tensor], right: list[Tensor]) -> Tensor:
    return functools.reduce(Tensor.__sub__, map(Tensor.__mul__, left, right), start)


def factor_of(matrix: Tensor) -> Tensor:
    """The lower Cholesky factor. If the matrix is not positive definite, its last element is NaN."""
    n = matrix.shape[-1]
    if not 0 < n <= TINY:
        return Cholesky()(matrix)
    rows: list[list[Tensor]] = []
    for i, entries in enumerate(_entries(matrix)):
        row: list[Tensor] = []
        for j in range(i):
            row.append(_less_products(entries[j], row, rows[j]) / rows[j][j])
        pivot = _less_products(entries[i], row, row)
        root = fn.sqrt(pivot)
        rows.append([*row, root * fn.stop_gradient(pivot / pivot)])  # NaN for a pivot of zero, too.
    zero = broadcast_to(0.0, matrix.shape[:-2])
    return stack([x for row in rows for x in row + [zero] * (n - len(row))], -1).reshape(matrix.shape)


@spelt("cholesky")
def cholesky(a: Operand, *, upper: bool = False) -> Tensor:
    matrix = square_matrix(a, "cholesky")
    factor = factor_of(transposed(matrix) if upper else matrix)
    if matrix.node.constant and np.isnan(value_of(factor.node)).any():
        raise ValueError("The matrix is not positive definite, so it has no Cholesky factor.")
    return transposed(factor) if upper else factor


def _by_rows(op: Triangular | Solve, matrix: Tensor, rows: Tensor) -> Tensor:
    """Solve for vectors along the last axis. Those that share a matrix go in one call."""
    if matrix.ndim == 2:
        return op(matrix, rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])).reshape(rows.shape)
    if matrix.shape[-3] == 1 and rows.ndim > 1:
        return op(matrix[..., 0, :, :], rows)
    return op(matrix, rows[..., None, :])[..., 0, :]


def solve_lower(factor: Tensor, vectors: Tensor, transpose: bool = False) -> Tensor:
    """x with L x = b, or L' x = b, for vectors b along the last axis."""
    if not 0 < factor.shape[-1] <= TINY:
        return _by_rows(Triangular(transpose), factor, vectors)
    order = slice(None, None, -1 if transpose else 1)
    rows = [row[order] for row in _entries(transposed(factor) if transpose else factor)[order]]
    found: list[Tensor] = []
    for row, b in zip(rows, reductions.unstack(vectors)[order]):
        found.append(_less_products(b, row, found) / row[len(found)])
    return stack(found[order], -1)


def times(matrix: Tensor, vectors: Tensor) -> Tensor:
    """A x, for vectors x along the last axis."""
    if matrix.ndim == 2:
        return matrix @ vectors if vectors.ndim == 1 else vectors @ matrix.T
    return reductions.sum(matrix * vectors[..., None, :], -1)


def _system(a: Operand, b: Operand, who: str) -> tuple[Tensor, Tensor, bool]:
    """A x = b as NumPy takes it, with b's columns along the last axis; and whether b was a matrix."""
    matrix, side = square_matrix(a, who), as_tensor(b, f"right-hand side of {who}")
    if not side.ndim or side.shape[-min(2, side.ndim)] != matrix.shape[-1]:
        raise ValueError(
            f"{who} has a matrix of shape {matrix.shape}, but a right-hand side of {side.shape}."
        )
    if side.ndim == 1:
        return matrix, side, False
    return matrix[..., None, :, :] if matrix.ndim > 2 else matrix, transposed(side), True


def solve_triangular(a: Operand, b: Operand, *, lower: bool) -> Tensor:
    """x with a @ x = b, reading only the lower or the upper triangle of a."""
    matrix, vectors, columns = _system(a, b, "solve_triangular")
    x = solve_lower(matrix if lower else transposed(matrix), vectors, transpose=not lower)
    return transposed(x) if columns else x


@spelt("solve")
def solve(a: Operand, b: Operand) -> Tensor:
    matrix, vectors, columns = _system(a, b, "solve")
    x = _by_rows(Solve(), matrix, vectors)
    return transposed(x) if columns else x


@spelt("inv")
def inv(a: Operand) -> Tensor:
    matrix = square_matrix(a, "inv")
    return solve(matrix, np.eye(matrix.shape[-1]))


class SignAndLog(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


@spelt("slogdet")
def slogdet(a: Operand) -> SignAndLog:
    matrix = square_matrix(a, "slogdet")
    both = SignedLogDeterminant()(matrix) if matrix.size else broadcast_to([1.0, 0], (*matrix.shape[:-2], 2))
    return SignAndLog(both[..., 0], both[..., 1])


@spelt("det")
def det(a: Operand) -> Tensor:
    sign, size = slogdet(square_matrix(a, "det"))
    return sign * fn.exp(size)


class Shortcut(Op):
    """The value of its first argument, differentiated in the others by a cheaper way than the chain rule."""

    def __call__(self, value: Tensor, *others: Tensor) -> Tensor:
        return Tensor(folded(Node(self, [x.node for x in (value, *others)], value.shape, "float")))

    def evaluate(self, node: Node, *values: Any) -> Array:
        return np.asarray(values[0])


@dataclass(frozen=True)
class _LogDeterminant(Shortcut):
    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        if not index:
            return None
        return (Tensor(adjoint) * InverseFromFactor()(factor_of(Tensor(node.args[1])))).node


@dataclass(frozen=True)
class _InverseForm(Shortcut):
    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        if not index:
            return None
        factor, n = factor_of(Tensor(node.args[1])), node.args[1].shape[-1]
        solved = solve_lower(factor, solve_lower(factor, Tensor(node.args[2])), transpose=True)
        weighted = Tensor(adjoint)[..., None] * solved
        return (2 * weighted if index == 2 else -weighted.reshape(-1, n).T @ solved.reshape(-1, n)).node


def factor_terms(factor: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """x' inverse(S) x for vectors x along the last axis, and log det S, where S = L L'."""
    form = reductions.sum(fn.square(solve_lower(factor, vectors)), -1)
    return form, 2 * reductions.sum(fn.log(diagonal(factor)), -1)


def covariance_terms(matrix: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """The same from a symmetric S. Its gradient takes one inverse, a sixth of the work of the factor's."""
    form, log_determinant = factor_terms(factor_of(matrix), vectors)
    if matrix.ndim > 2 or len(matrix) <= TINY or matrix.node.constant:
        return form, log_determinant
    return _InverseForm()(form, matrix, vectors), _LogDeterminant()(log_determinant, matrix)
