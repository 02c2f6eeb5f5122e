"""Matrix products on tensors, and `constant`, which lets any data take part in an expression."""

import functools
import math
from typing import Any

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Const, const, value_of
from ppl.expressions.linalg.matrix_ops import Product, transposed
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import bincount, moveaxis, reshape, stack
from ppl.expressions.numpy_api.tensor import SPELLINGS, Operand, Tensor, as_tensor, spelt

SMALLEST_FOR_BLAS = 500
"""Multiplications in a matrix product, below which a fused loop beats a call."""


class SparseMatrix:
    """A SciPy sparse matrix as data: it multiplies vectors with `@`, at the cost of its entries."""

    __array_ufunc__ = None

    def __init__(self, matrix: Any) -> None:
        self.matrix = matrix.tocsr(copy=True).tocoo()
        self.shape: tuple[int, int] = matrix.shape

    @property
    def T(self) -> "SparseMatrix":
        return SparseMatrix(self.matrix.T)

    def __matmul__(self, other: Operand) -> Tensor:
        x = as_tensor(other)
        if x.ndim not in (1, 2) or len(x) != self.shape[1]:
            raise _mismatch(self.shape, x.shape)
        if x.ndim == 2:
            return stack([self @ column for column in x.T], -1)
        if not self.matrix.nnz:
            return as_tensor(np.zeros(self.shape[0]))
        return bincount(self.matrix.row, x[self.matrix.col] * self.matrix.data, self.shape[0])

    def __rmatmul__(self, other: Operand) -> Tensor:
        return (self.T @ as_tensor(other).T).T


def constant(data: Any) -> Any:
    """`data` as part of an expression, where NumPy cannot arrange that itself.

    That is for an xarray DataArray or a sparse matrix on the left of an operator, an array indexed by a latent
    variable, as in `ppl.constant(means)[z]`, and one to fill, as in `ppl.constant(np.zeros(3)).at[0].set(a)`.
    """
    return SparseMatrix(data) if hasattr(data, "tocsr") else as_tensor(data, "data")


def _mismatch(a: tuple[int, ...], b: tuple[int, ...]) -> ValueError:
    return ValueError(f"Cannot multiply matrices of shapes {a} and {b}.")


@spelt("matmul")
def matmul(left: Operand, right: Operand) -> Tensor:
    if isinstance(right, SparseMatrix) or hasattr(right, "tocsr"):
        return (right if isinstance(right, SparseMatrix) else SparseMatrix(right)).__rmatmul__(left)
    a, b = as_tensor(left), as_tensor(right)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(2, b.ndim)]:
        raise _mismatch(a.shape, b.shape)
    if a.node.constant and b.node.constant:
        return as_tensor(value_of(a.node) @ value_of(b.node))
    if b.ndim == 1:
        return _times_vector(a, b)
    if a.ndim == 1:
        return _times_vector(moveaxis(b, -2, -1), a)
    if a.node.constant and b.ndim == 2 and 0 < b.shape[1] <= reductions.SHORT_AXIS:
        return stack([_times_vector(a, column) for column in b.T], -1)
    return _times_matrix(a, b)


def _times_vector(a: Tensor, x: Tensor) -> Tensor:
    if a.ndim > 1 and 0 < len(x) <= reductions.SHORT_AXIS:
        return functools.reduce(fn.add, [column * x[k] for k, column in enumerate(reductions.unstack(a))])
    if a.ndim > 1 and a.size and a.node.constant:
        ready = a.ndim == 2 and isinstance(a.node.op, Const)  # A large matrix is not copied again.
        rows = a.node if ready else const(value_of(a.node).reshape(-1, len(x)), "float")
        return reshape(movement.read(x.node, movement.Matrix(), rows.shape[:1], rows), a.shape[:-1])
    return reductions.sum(a * x, -1)


def _times_matrix(a: Tensor, b: Tensor) -> Tensor:
    (rows, inner), columns = a.shape[-2:], b.shape[-1]
    if b.ndim == 2 < a.ndim:
        return reshape(
            _times_matrix(reshape(a, (math.prod(a.shape[:-1]), inner)), b), (*a.shape[:-1], columns)
        )
    if inner <= reductions.SHORT_AXIS or rows * inner * columns <= SMALLEST_FOR_BLAS:
        return reductions.sum(a[..., :, :, None] * b[..., None, :, :], -2)
    flips = [_is_transposed(x) for x in (a, b)]
    return Product(*flips)(*(transposed(x) if flip else x for x, flip in zip((a, b), flips)))


def _is_transposed(x: Tensor) -> bool:
    return isinstance(x.node.op, movement.Read) and transposed(x).node is x.node.args[0]


@spelt("dot")
def dot(a: Operand, b: Operand) -> Tensor:
    if np.ndim(a) == 0 or np.ndim(b) == 0:
        return as_tensor(as_tensor(a) * b)
    if np.ndim(b) > 2:
        raise ValueError("np.dot takes vectors and matrices here. Use @ for stacks of matrices.")
    return matmul(a, b)


@spelt("cross")
def cross(a: Operand, b: Operand) -> Tensor:
    if np.shape(a)[-1:] != (3,) or np.shape(b)[-1:] != (3,):
        raise ValueError(
            f"np.cross takes vectors of 3 along a last axis: got shapes {np.shape(a)} and {np.shape(b)}."
        )
    u, v = reductions.unstack(a), reductions.unstack(b)
    return stack([u[k - 2] * v[k - 1] - u[k - 1] * v[k - 2] for k in range(3)], -1)


def _outer(name: str) -> Any:
    return lambda a, b: SPELLINGS[name](reshape(a, (*np.shape(a), *[1] * np.ndim(b))), b)


SPELLINGS.update({f"{name}.outer": _outer(name) for name in ("add", "subtract", "multiply")})
SPELLINGS.update(
    outer=lambda a, b: reshape(a, (-1, 1)) * reshape(b, -1),
    inner=lambda a, b: dot(a, as_tensor(b).T),
    vecdot=lambda a, b: reductions.sum(as_tensor(a) * b, -1),
)
