"""Sets of matrices, and of arrays that sum to zero."""

import math
from dataclasses import dataclass

import numpy as np

from ppl.distributions.supports import Support
from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Shape, const
from ppl.expressions.linalg import functions as linalg
from ppl.expressions.linalg.matrix_ops import transposed
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import concatenate, moveaxis
from ppl.expressions.numpy_api.tensor import SPELLINGS, Operand, Tensor, as_tensor
from ppl.native.memory import Array

TOLERANCE = 1e-6
"""Wide enough for data that were once float32."""

_MATRIX = (-2, -1)


class Symmetric(Support):
    event_ndim = 2

    def contains(self, x: Tensor) -> Tensor:
        variances = abs(linalg.diagonal(x))
        allowed = TOLERANCE**2 * variances[..., None] * variances[..., None, :]
        return reductions.all(fn.square(x - transposed(x)) <= allowed, _MATRIX)

    def __str__(self) -> str:
        return "symmetric"


class Semidefinite(Symmetric):
    """Covariance matrices that may be singular."""

    @staticmethod
    def root(x: Tensor) -> Tensor:
        """Cholesky's factor, once each variance has grown by a little more than its rounding."""
        return linalg.factor_of(x + np.eye(x.shape[-1]) * (1e-11 * x + 1e-300))

    def contains(self, x: Tensor) -> Tensor:
        return super().contains(x) & (self.root(x)[..., -1, -1] > 0)

    def __str__(self) -> str:
        return "symmetric and positive semidefinite"


class LowerFactor(Support):
    event_ndim = 2

    def contains(self, x: Tensor) -> Tensor:
        below = np.tri(x.shape[-1], dtype=bool)
        return reductions.all(below | (x == 0), _MATRIX) & reductions.all(linalg.diagonal(x) > 0, -1)

    def __str__(self) -> str:
        return "lower triangular, with a positive diagonal"


class CorrelationFactor(LowerFactor):
    """Each element takes a share tanh(u), a partial correlation, of the length that its row has left."""

    def contains(self, x: Tensor) -> Tensor:
        return super().contains(x) & reductions.all(abs(fn.square(x).sum(-1) - 1) <= TOLERANCE, -1)

    def bounds(self) -> tuple[float, float]:
        return -1.0, 1.0

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], math.comb(shape[-1], 2))

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        n = math.isqrt(2 * free.shape[-1]) + 1
        rows, columns = np.tril_indices(n, -1)
        log_sech, stack = _log_sech(free), free.shape[:-1]
        shares, passed = (
            added_at(values, rows * n + columns + shift, n * n).reshape(*stack, n, n)
            for values, shift in ((fn.tanh(free), 0), (log_sech, 1))
        )
        factor = (shares + np.eye(n)) * fn.exp(reductions.cumsum(passed, -1))
        # The Jacobian is triangular. Each sech is in it twice for its own element, and once for each later one.
        return factor, log_sech * (rows - columns + 1)

    def unconstrain(self, x: Tensor) -> Tensor:
        rows, columns = np.tril_indices(x.shape[-1], -1)
        left = fn.sqrt(reductions.cumsum(fn.square(x)[..., ::-1], -1))[..., ::-1]
        return as_tensor(SPELLINGS["arcsinh"](x[..., rows, columns] / left[..., rows, columns + 1]))

    def log_diagonal(self, x: Tensor) -> Tensor:
        """The logs of the factor's diagonal, but for its first element, which is 1."""
        return fn.log(linalg.diagonal(x)[..., 1:])

    def stable_forms(self, x: Tensor, free: Tensor) -> dict[Tensor, Operand]:
        rows = np.tril_indices(x.shape[-1], -1)[0]
        logs = added_at(_log_sech(free), rows - 1, x.shape[-1] - 1)
        return {self.contains(x): True, self.log_diagonal(x): logs}

    def __str__(self) -> str:
        return f"{super().__str__()} and rows of length 1"


def _log_sech(x: Tensor) -> Tensor:
    return math.log(2) - x - fn.softplus(-2 * x)


class Correlation(CorrelationFactor):
    def contains(self, x: Tensor) -> Tensor:
        unit = reductions.all(abs(linalg.diagonal(x) - 1) <= TOLERANCE, -1)
        return Symmetric().contains(x) & unit & (linalg.factor_of(x)[..., -1, -1] > 0)

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        factor, log_jacobian = super().constrain(free)
        n = factor.shape[-1]
        powers = _log_sech(free) * (n - 1 - np.tril_indices(n, -1)[0])  # Of the factor's diagonal.
        matrix = fn.where(np.eye(n, dtype=bool), 1.0, factor @ transposed(factor))
        return matrix, log_jacobian + powers

    def unconstrain(self, x: Tensor) -> Tensor:
        return super().unconstrain(linalg.factor_of(x))

    def log_diagonal(self, x: Tensor) -> Tensor:
        return super().log_diagonal(linalg.factor_of(x))

    def __str__(self) -> str:
        return "symmetric and positive definite, with a diagonal of 1"


def added_at(values: Tensor, places: Array, length: int) -> Tensor:
    """Zeros of this length along the last axis, with each of the values added at its place."""
    stack = values.shape[:-1]
    key = const(np.arange(math.prod(stack)).reshape(*stack, 1) * length + places)
    return Tensor(movement.add_at(values.node, key, (*stack, length)))


@dataclass(frozen=True)
class ZeroSum(Support):
    """Arrays that sum to zero along each of the last axes.

    A reflection takes the last coordinate to the direction of the sum. It keeps lengths, so it has no Jacobian.
    """

    event_ndim: int = 1

    def contains(self, x: Tensor) -> Tensor:
        axes = tuple(range(-self.event_ndim, 0))
        excess = sum(abs(x.sum(axis, keepdims=True)).sum(axes) for axis in axes)
        return as_tensor(excess <= TOLERANCE * abs(x).sum(axes))

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[: -self.event_ndim], *(n - 1 for n in shape[-self.event_ndim :]))

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        for axis in range(-self.event_ndim, 0):
            n, total = free.shape[axis] + 1, free.sum(axis, keepdims=True)
            free = concatenate([free - total / (n + math.sqrt(n)), total / -math.sqrt(n)], axis)
        return free, as_tensor(0.0)

    def unconstrain(self, x: Tensor) -> Tensor:
        for axis in range(-self.event_ndim, 0):
            along = moveaxis(x, axis, -1)
            x = moveaxis(along[..., :-1] - along[..., -1:] / (1 + math.sqrt(x.shape[axis])), -1, axis)
        return x

    def __str__(self) -> str:
        return "numbers that sum to 0 along " + (
            "each of the last axes" if self.event_ndim > 1 else "the last axis"
        )


class ZeroSumByGroup(Support):
    """As `ZeroSum`, within each group of an event's elements. An element that is alone in its group is free."""

    def __init__(self, groups: Array) -> None:
        self.event_shape, self.event_ndim = groups.shape, groups.ndim
        self.groups = groups.ravel()
        self.sizes = np.bincount(self.groups)
        self.lasts = self.groups.size - 1 - np.unique(self.groups[::-1], return_index=True)[1]
        self.tied = self.sizes > 1
        self.free = np.setdiff1d(np.arange(groups.size), self.lasts[self.tied])

    def flat(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[: -self.event_ndim], self.groups.size)

    def totals(self, x: Tensor, groups: Array) -> Tensor:
        return x.sum(-1, keepdims=True) if len(self.sizes) == 1 else added_at(x, groups, len(self.sizes))

    def contains(self, x: Tensor) -> Tensor:
        excess = abs(self.totals(self.flat(x), self.groups)) * self.tied
        return excess.sum(-1) <= TOLERANCE * abs(self.flat(x)).sum(-1)

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[: -self.event_ndim], len(self.free))

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        groups, roots = self.groups[self.free], np.sqrt(self.sizes)
        lasts = self.totals(free, groups) * (self.tied / -roots)
        joined = concatenate([free + (lasts / (1 + roots))[..., groups], lasts[..., self.tied]], -1)
        order = np.argsort(np.concatenate([self.free, self.lasts[self.tied]]))
        return joined[..., order].reshape(*free.shape[:-1], *self.event_shape), as_tensor(0.0)

    def unconstrain(self, x: Tensor) -> Tensor:
        shifts = self.flat(x)[..., self.lasts] * (self.tied / (1 + np.sqrt(self.sizes)))
        return as_tensor(self.flat(x)[..., self.free] - shifts[..., self.groups[self.free]])

    def __str__(self) -> str:
        return "numbers that sum to 0 over each connected part of the graph"
