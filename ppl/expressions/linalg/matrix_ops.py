"""Operations on stacks of matrices, with their derivatives. The arguments of one node stack alike.

Right-hand sides are rows: a solve finds, for each row b, the row x with A x = b.
"""

import functools
import importlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.extending import get_cython_function_address

from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Node, Shape, const, folded
from ppl.expressions.graph.routines import Routine, compiled
from ppl.expressions.linalg import matrix_kernels as kernels
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.native.memory import Array

SMALL = 20
"""Up to this many rows, plain loops beat the library's overhead."""


@functools.cache
def library(kind: str, name: str) -> int:
    return int(get_cython_function_address(f"scipy.linalg.cython_{kind}", name))


def lapack() -> Any:
    return importlib.import_module("scipy.linalg.lapack")


def transposed(x: Tensor) -> Tensor:
    return x.swapaxes(-1, -2)


def lower_triangle(x: Tensor, diagonal: float = 1.0) -> Tensor:
    """Zeros above the diagonal, and the diagonal scaled."""
    n = x.shape[-1]
    return fn.strong_multiply(np.tri(n, k=-1) + diagonal * np.eye(n), x)


class MatrixOp(Routine):
    """Calling it stacks its arguments alike and builds a node."""

    def __call__(self, *operands: Tensor) -> Tensor:
        stack = np.broadcast_shapes(*(x.shape[:-2] for x in operands))
        args = [movement.broadcast(x.node, (*stack, *x.shape[-2:])) for x in operands]
        shape = (*stack, *self._shape(*(x.shape[-2:] for x in args)))
        if not all(arg.size for arg in args):  # Sums of no terms, which LAPACK and BLAS refuse.
            return Tensor(movement.broadcast(const(0.0), shape))
        return Tensor(folded(Node(self, args, shape, "float")))

    def _shape(self, *shapes: Shape) -> Shape:
        return shapes[-1]

    def _dimensions(self, node: Node) -> tuple[int, int]:
        """How many matrices the first argument has, and how many columns each."""
        return math.prod(node.args[0].shape[:-2]), node.args[0].shape[-1]

    def _by_size(self, node: Node, small: Callable[..., int], large: Callable[..., int]) -> int:
        return compiled(small if self._is_small(node) else large)

    def _if_large(self, node: Node, kind: str, name: str) -> tuple[int, ...]:
        """The library's function, which only the kernel for large matrices takes."""
        return () if self._is_small(node) else (library(kind, name),)

    def _is_small(self, node: Node) -> bool:
        return node.args[0].shape[-1] <= SMALL

    def _one(self, *matrices: Array) -> tuple[Array, int]:
        """The result for one matrix of each stack, and LAPACK's status."""
        raise NotImplementedError

    def trivial_arguments(self, node: Node) -> list[Node]:
        return [const(np.eye(node.args[0].shape[-1])), *node.args[1:]]

    def evaluate(self, node: Node, *values: Any) -> Array:
        batch = max(map(len, values))
        stacks = [np.broadcast_to(v, (batch, *v.shape[1:])).reshape(-1, *v.shape[-2:]) for v in values]
        results = [x * np.nan if failed else x for x, failed in map(self._one, *stacks)]
        return np.array(results).reshape(batch, *node.shape)


@dataclass(frozen=True)
class Cholesky(MatrixOp):
    """The lower factor, from the lower triangle. It is all NaN unless the matrix is positive definite."""

    fallible = True

    def _one(self, *matrices: Array) -> tuple[Array, int]:
        factor, failed = lapack().dpotrf(matrices[0], lower=True)
        return factor, failed or not np.isfinite(factor.diagonal()).all()

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        # Murray (2016), arXiv:1602.07527, equations 9 and 10.
        factor, solve = Tensor(node), Triangular(transposed=True)
        middle = lower_triangle(transposed(factor) @ lower_triangle(Tensor(adjoint)), 0.5)
        half = solve(factor, transposed(solve(factor, middle)))
        return lower_triangle(half + transposed(half), 0.5).node

    def address(self, node: Node) -> int:
        return self._by_size(node, kernels.small_cholesky, kernels.large_cholesky)

    def sizes(self, node: Node) -> tuple[int, ...]:
        return *self._dimensions(node), *self._if_large(node, "lapack", "dpotrf")


@dataclass(frozen=True)
class InverseFromFactor(MatrixOp):
    """The inverse of L L', for a lower factor L."""

    def _one(self, *matrices: Array) -> tuple[Array, int]:
        inverse, failed = lapack().dpotri(matrices[0], lower=True)
        return np.tril(inverse) + np.tril(inverse, -1).T, failed

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        inverse, both = Tensor(node), Tensor(adjoint) + transposed(Tensor(adjoint))
        return lower_triangle(-(inverse @ both @ inverse @ lower_triangle(Tensor(node.args[0])))).node

    def address(self, node: Node) -> int:
        return self._by_size(node, kernels.small_inverse, kernels.large_inverse)

    def sizes(self, node: Node) -> tuple[int, ...]:
        return *self._dimensions(node), *self._if_large(node, "lapack", "dpotri")


@dataclass(frozen=True)
class Triangular(MatrixOp):
    """Solves with the lower triangle of the first argument, or with its transpose."""

    transposed: bool = False

    def _is_small(self, node: Node) -> bool:
        return math.prod(node.shape[-2:]) * node.shape[-1] <= 4 * SMALL**2

    def _one(self, *matrices: Array) -> tuple[Array, int]:
        x, failed = lapack().dtrtrs(matrices[0], matrices[1].T, lower=True, trans=self.transposed)
        return x.T, failed

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        back = Triangular(not self.transposed)(Tensor(node.args[0]), Tensor(adjoint))
        if index:
            return back.node
        left, right = (Tensor(node), back) if self.transposed else (back, Tensor(node))
        return lower_triangle(-transposed(left) @ right).node

    def address(self, node: Node) -> int:
        return self._by_size(node, kernels.small_triangular, kernels.large_triangular)

    def sizes(self, node: Node) -> tuple[int, ...]:
        return (
            *self._dimensions(node),
            node.shape[-2],
            self.transposed,
            *self._if_large(node, "blas", "dtrsm"),
        )


@dataclass(frozen=True)
class Solve(MatrixOp):
    """By LU factors. The result is all NaN if the matrix is singular."""

    fallible = True

    def _one(self, *matrices: Array) -> tuple[Array, int]:
        *_, x, failed = lapack().dgesv(matrices[0], matrices[1].T)
        return x.T, failed

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        back = self(transposed(Tensor(node.args[0])), Tensor(adjoint))
        return (back if index else -transposed(back) @ Tensor(node)).node

    def address(self, node: Node) -> int:
        return compiled(kernels.solve)

    def sizes(self, node: Node) -> tuple[int, ...]:
        functions = library("lapack", "dgetrf"), library("lapack", "dgetrs")
        return *self._dimensions(node), node.shape[-2], *functions

    def workspace(self, node: Node) -> int:
        return node.shape[-1] * (node.shape[-1] + 1)


@dataclass(frozen=True)
class SignedLogDeterminant(MatrixOp):
    """The determinant's sign and the log of its size, along the last axis."""

    def _shape(self, *shapes: Shape) -> Shape:
        return (2,)

    def evaluate(self, node: Node, *values: Any) -> Array:
        return np.stack(np.linalg.slogdet(values[0]), -1)

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        matrix = Tensor(node.args[0])
        identity = fn.astype(np.eye(matrix.shape[-1]), float)
        return (Tensor(adjoint)[..., 1, None, None] * Solve()(matrix, identity)).node

    def address(self, node: Node) -> int:
        return compiled(kernels.log_determinant)

    def sizes(self, node: Node) -> tuple[int, ...]:
        return *self._dimensions(node), library("lapack", "dgetrf")

    def workspace(self, node: Node) -> int:
        return node.args[0].shape[-1] * (node.args[0].shape[-1] + 1)


@dataclass(frozen=True)
class Product(MatrixOp):
    """A matrix product by BLAS, which takes either factor transposed at no cost."""

    bilinear = True
    flip_left: bool = False
    flip_right: bool = False

    def _shape(self, *shapes: Shape) -> Shape:
        return shapes[0][self.flip_left], shapes[1][not self.flip_right]

    def evaluate(self, node: Node, *values: Any) -> Array:
        a, b = (
            v.swapaxes(-1, -2) if flip else v for v, flip in zip(values, (self.flip_left, self.flip_right))
        )
        return np.asarray(a @ b)

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        a, b, g = Tensor(node.args[0]), Tensor(node.args[1]), Tensor(adjoint)
        left, right = self.flip_left, self.flip_right
        if index:
            return (Product(True, left)(g, a) if right else Product(not left, False)(a, g)).node
        return (Product(right, True)(b, g) if left else Product(False, not right)(g, b)).node

    def address(self, node: Node) -> int:
        return compiled(kernels.product)

    def sizes(self, node: Node) -> tuple[int, ...]:
        (m, n), k = node.shape[-2:], node.args[0].shape[-2:][not self.flip_left]
        return self._dimensions(node)[0], m, k, n, self.flip_left, self.flip_right, library("blas", "dgemm")
