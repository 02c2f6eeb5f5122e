"""Eigenvalues of symmetric matrices, and the matrix exponential."""

import importlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph.node import Node, Shape
from ppl.expressions.graph.routines import compiled
from ppl.expressions.linalg import matrix_kernels as kernels
from ppl.expressions.linalg.functions import square_matrix
from ppl.expressions.linalg.matrix_ops import MatrixOp, lapack, library, lower_triangle, transposed
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate
from ppl.expressions.numpy_api.tensor import Operand, Tensor, spelt
from ppl.native.memory import Array


@dataclass(frozen=True)
class Eigen(MatrixOp):
    """From the lower triangle: a row for each eigenvector, its first element not negative, then the eigenvalues."""

    fallible = True

    def _shape(self, *shapes: Shape) -> Shape:
        return shapes[0][0] + 1, shapes[0][0]

    def _one(self, *matrices: Array) -> tuple[Array, int]:
        values, vectors, failed = lapack().dsyev(matrices[0].T, lower=False)
        return np.vstack([(vectors * np.where(vectors[0] < 0, -1, 1)).T, values]), failed

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        # Giles (2008), "An extended collection of matrix derivative results", section 3.1.
        rows, values = Tensor(node)[..., :-1, :], Tensor(node)[..., -1:, :]
        on_diagonal = np.eye(node.shape[-1], dtype=bool)
        turns = rows @ transposed(Tensor(adjoint)[..., :-1, :])
        # Equal eigenvalues do no harm where the eigenvectors are not used.
        turns = fn.strong_multiply(turns, 1 / fn.where(on_diagonal, 1.0, values - transposed(values)))
        whole = transposed(rows) @ fn.where(on_diagonal, Tensor(adjoint)[..., -1:, :], turns) @ rows
        return lower_triangle(whole + transposed(whole), 0.5).node

    def address(self, node: Node) -> int:
        return compiled(kernels.eigen)

    def sizes(self, node: Node) -> tuple[int, ...]:
        return *self._dimensions(node), self.workspace(node), library("lapack", "dsyev")

    def workspace(self, node: Node) -> int:
        return 34 * node.shape[-1]  # LAPACK's optimum, for its blocks of 32.


class Eigensystem(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


@spelt("eigh")
def eigh(a: Operand, UPLO: str = "L") -> Eigensystem:
    if UPLO not in ("L", "U"):
        raise ValueError(f"eigh's UPLO must be 'L' or 'U', not {UPLO!r}.")
    matrix = square_matrix(a, "eigh")
    both = Eigen()(matrix if UPLO == "L" else transposed(matrix))
    return Eigensystem(both[..., -1, :], transposed(both[..., :-1, :]))


@spelt("eigvalsh")
def eigvalsh(a: Operand, UPLO: str = "L") -> Tensor:
    return eigh(a, UPLO).eigenvalues


@dataclass(frozen=True)
class Exponential(MatrixOp):
    """It is all NaN if an element is not finite."""

    def _one(self, *matrices: Array) -> tuple[Array, int]:
        if not np.isfinite(matrices[0]).all():
            return matrices[0], 1
        return importlib.import_module("scipy.linalg").expm(matrices[0]), 0

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        # The Fréchet derivative in direction G is a corner of exp([[A, G], [0, A]]): Van Loan (1978).
        matrix, direction, n = transposed(Tensor(node.args[0])), Tensor(adjoint), node.shape[-1]
        # G is scaled down, since a large one costs squarings.
        size = fn.stop_gradient(abs(direction).sum((-2, -1), keepdims=True)) + 1e-300
        rows = [matrix, direction / size], [broadcast_to(0.0, node.shape), matrix]
        return (self(concatenate([concatenate(row, -1) for row in rows], -2))[..., :n, n:] * size).node

    def cost(self, node: Node) -> float:
        return 10.0 * math.prod(node.shape) * max(node.shape[-1], 32)

    def address(self, node: Node) -> int:
        return compiled(kernels.exponential)

    def sizes(self, node: Node) -> tuple[int, ...]:
        return *self._dimensions(node), library("blas", "dgemm")

    def workspace(self, node: Node) -> int:
        return 5 * node.shape[-1] ** 2


def expm(a: Operand) -> Tensor:
    """The exponential of a square matrix `a`, or of each in a stack, as `scipy.linalg.expm` gives it for data."""
    return Exponential()(square_matrix(a, "expm"))
