"""Correlated vectors, and priors for their correlation matrices."""

import math
from collections.abc import Iterator

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.continuous import StudentT
from ppl.distributions.multivariate.supports import Correlation, CorrelationFactor, LowerFactor, Symmetric
from ppl.distributions.supports import positive
from ppl.distributions.whitening import Extensible, Mapped
from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Shape, value_of
from ppl.expressions.linalg import functions as linalg
from ppl.expressions.linalg.matrix_ops import InverseFromFactor, transposed
from ppl.expressions.linalg.structure import diagonal_if_all
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.selection import selected
from ppl.expressions.special.functions import LOG_SQRT_2PI
from ppl.native.memory import Array


class Elliptical(Mapped, Extensible):
    """`mu + L z`, where the density of z depends on its length alone."""

    def locate(self, mu: Operand, **matrices: Operand) -> None:
        """Declare the centre, and one of: the matrix L L', its inverse `tau`, or its factor `chol`."""
        kind = type(self).__name__
        self.form = self.given(*matrices, **matrices)
        matrix = linalg.square_matrix(matrices[self.form], f"{kind}'s {self.form}")
        self.event_shape = matrix.shape[-1:]
        centre = as_tensor(mu, f"mu of {kind}")
        if centre.shape[-1:] not in ((), (1,), self.event_shape):
            raise ValueError(f"{kind}'s mu has shape {centre.shape}, but its {self.form} has {matrix.shape}.")
        self.mu = self.parameter("mu", centre if centre.ndim else centre[None], event_ndim=1)
        self.matrix = self.parameter(self.form, matrix, LowerFactor() if self.form == "chol" else Symmetric())
        self.factor = self.matrix if self.form == "chol" else linalg.factor_of(self.matrix)
        large = matrix.shape[-1] > linalg.TINY and not matrix.node.constant
        self._diagonal = diagonal_if_all(self.matrix) if large else None

    def check(self) -> None:
        super().check()
        if self.factor.node.constant and np.isnan(value_of(self.factor.node)).any():
            raise ValueError(
                f"{type(self).__name__}'s {self.form} must be positive definite. If it falls short only by "
                "rounding, add a small multiple of np.eye(n)."
            )

    def conditions(self) -> Iterator[Tensor]:
        if self._diagonal is not None:  # Nothing else of the matrix needs to be computed.
            others = (own for name, own in self.parameters.items() if name not in ("mu", self.form))
            yield from (own.domain.contains(own.value) for own in others if not own.value.node.constant)
            yield (self._diagonal > 0).all()
            return
        yield from super().conditions()
        if self.form != "chol" and not self.factor.node.constant:
            yield self.factor[..., -1, -1] > 0

    def radial_log_density(self, squared_length: Tensor, count: Operand) -> Tensor:
        """The log-density of `count` elements of z."""
        raise NotImplementedError

    def spread_given(self, rng: Random, squared_length: Operand, count: Operand, shape: Shape) -> Tensor:
        """For each event, a draw of the standard deviation of z's elements, given `count` of them."""
        return as_tensor(1.0)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return self.radial_log_density(fn.square(z).sum(-1), z.shape[-1])

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        return rng.normal(shape) * self.spread_given(rng, 0.0, 0, shape[:-1])[..., None]

    def log_density(self, x: Tensor) -> Tensor:
        if self._diagonal is not None:
            variances = self._diagonal ** {"tau": -1, "chol": 2}.get(self.form, 1)
            squared_length = (fn.square(x - self.mu) * (1 / variances)).sum(-1)
            return self.radial_log_density(squared_length, x.shape[-1]) - 0.5 * fn.log(variances).sum()
        if self.form == "tau":
            log_jacobian = fn.log(linalg.diagonal(self.factor)).sum(-1)
            return self.standard_log_density(self.to_standard(x)) + log_jacobian
        terms = linalg.factor_terms if self.form == "chol" else linalg.covariance_terms
        squared_length, log_determinant = terms(self.matrix, x - self.mu)
        return self.radial_log_density(squared_length, x.shape[-1]) - 0.5 * log_determinant

    def to_value(self, z: Tensor) -> Tensor:
        if self.form == "tau":
            return self.mu + linalg.solve_lower(self.factor, z, transpose=True)
        return self.mu + linalg.times(self.factor, z)

    def to_standard(self, x: Tensor) -> Tensor:
        if self.form == "tau":
            return linalg.times(transposed(self.factor), x - self.mu)
        return linalg.solve_lower(self.factor, x - self.mu)

    def _covariance(self) -> Tensor:
        if self.form == "tau":
            return linalg.inv(self.matrix)
        return self.factor @ transposed(self.factor) if self.form == "chol" else self.matrix

    def _present(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Which elements are not NaN; and a matrix and residuals in which the others are independent zeros."""
        present = x == x
        pairs = present[..., None] & present[..., None, :]
        residuals = fn.where(present, fn.where(present, x, 0.0) - self.mu, 0.0)
        return present, fn.where(pairs, self._covariance(), np.eye(x.shape[-1])), residuals

    def term_with_gaps(self, x: Tensor) -> Tensor:
        """Each event's log-density, with its NaN elements integrated out."""
        present, matrix, residuals = self._present(x)
        if x.node.constant and self.matrix.ndim == 2 and residuals.shape == x.shape and present.any():
            absent = np.isnan(value_of(x.node)).reshape(-1, x.shape[-1])
            terms = _terms_with_gaps(self._covariance(), residuals.reshape(absent.shape), absent)
            squared_length, log_determinant = (
                broadcast_to(t, len(absent)).reshape(x.shape[:-1]) for t in terms
            )
        else:
            squared_length, log_determinant = linalg.covariance_terms(matrix, residuals)
        return self.guarded(self.radial_log_density(squared_length, present.sum(-1)) - 0.5 * log_determinant)

    def term_given(self, x: Tensor, known: Tensor) -> Tensor:
        """For one vector, the log-density of each element of x alone, given the elements of `known` that are not NaN.

        It has no meaning at those elements themselves.
        """
        present, matrix, residuals = self._present(known)
        factor, covariance, count = linalg.factor_of(matrix), self._covariance(), present.sum(-1)
        z = linalg.solve_lower(factor, residuals)
        loadings = linalg.solve_triangular(factor, fn.where(present[:, None], covariance, 0.0), lower=True)
        variance = linalg.diagonal(covariance) - fn.square(loadings).sum(0)
        squared_length, misfit = fn.square(z).sum(-1), fn.square(x - self.mu - z @ loadings) / variance
        joint = self.radial_log_density(squared_length + misfit, count + 1)
        return self.guarded(joint - self.radial_log_density(squared_length, count) - 0.5 * fn.log(variance))

    def imputed(self, rng: Random, x: Tensor) -> Tensor:
        """A free draw, moved by regression on its misfit where x is present."""
        present, matrix, residuals = self._present(x)
        factor = linalg.factor_of(matrix)
        squared_length = linalg.factor_terms(factor, residuals)[0]
        spread = self.spread_given(rng, squared_length, present.sum(-1), x.shape[:-1])
        free = self.to_value(rng.normal(x.shape) * spread[..., None])
        misfit = linalg.solve_lower(factor, fn.where(present, x - free, 0.0))
        move = linalg.times(self._covariance(), linalg.solve_lower(factor, misfit, transpose=True))
        return fn.where(present, x, free + move)


def _terms_with_gaps(covariance: Tensor, residuals: Tensor, absent: Array) -> tuple[Tensor, Tensor]:
    """As `covariance_terms` for the present elements of each row. The residuals are zero where they are absent.

    The quadratic form of the present elements is that of the whole row, with its gaps M at their conditional means.
    With the precision P those are -inverse(P[M, M]) (P r)[M], and the log-determinant gains that of P[M, M]. So a
    row costs what a complete one does, and a solve of the size of its gaps.
    """
    if (absent == absent[0]).all():
        kept = np.flatnonzero(~absent[0])
        return linalg.covariance_terms(covariance[np.ix_(kept, kept)], residuals[:, kept])
    precision = InverseFromFactor()(linalg.factor_of(covariance))
    counts, width = absent.sum(1), absent.shape[1]
    # Rows with about as many gaps go together, and their blocks are padded with an identity.
    sizes = np.minimum(2 ** np.ceil(np.log2(np.maximum(counts, 1))).astype(int), width) * (counts > 0)
    filled, gained = residuals, as_tensor(0.0)
    for size in np.unique(sizes[sizes > 0]):
        rows = np.flatnonzero(sizes == size)
        gaps = np.argsort(~absent[rows], axis=1, kind="stable")[:, :size]
        real = np.arange(size) < counts[rows, None]
        pulls = Tensor(selected(residuals.node, rows[:, None] * width + np.arange(width))) @ precision
        blocks = precision[gaps[:, :, None], gaps[:, None]]
        factors = linalg.factor_of(fn.where(real[:, :, None] & real[:, None], blocks, np.eye(size)))
        half = linalg.solve_lower(factors, fn.where(real, pulls[np.arange(len(rows))[:, None], gaps], 0.0))
        means = -linalg.solve_lower(factors, half, transpose=True)
        filled = filled + Tensor(movement.scatter(means.node, rows[:, None] * width + gaps, absent.shape))
        logs = fn.log(linalg.diagonal(factors)).sum(-1)
        gained = gained + Tensor(movement.scatter(logs.node, rows, counts.shape))
    form, log_determinant = linalg.covariance_terms(covariance, filled)
    return form, log_determinant + 2 * gained


class MvNormal(Elliptical):
    """Normal vectors along the last axis: mean `mu`, and covariance `cov`, precision `tau` or lower factor `chol`."""

    def __init__(
        self, mu: Operand = 0.0, cov: Operand = None, *, tau: Operand = None, chol: Operand = None
    ) -> None:
        self.locate(mu, cov=cov, tau=tau, chol=chol)

    def radial_log_density(self, squared_length: Tensor, count: Operand) -> Tensor:
        return -0.5 * squared_length - as_tensor(count) * LOG_SQRT_2PI


class MvStudentT(Elliptical):
    """Student's t vectors with `nu` degrees of freedom and centre `mu`.

    Give the scale matrix `scale`, its inverse `tau` or its lower factor `chol`.
    """

    def __init__(
        self,
        nu: Operand,
        *,
        mu: Operand = 0.0,
        scale: Operand = None,
        tau: Operand = None,
        chol: Operand = None,
    ) -> None:
        self.nu = self.parameter("nu", nu, positive)
        self.locate(mu, scale=scale, tau=tau, chol=chol)

    def radial_log_density(self, squared_length: Tensor, count: Operand) -> Tensor:
        # The gammas' ratio, as a product of those in single t densities, which stay exact for a huge nu.
        earlier = np.arange(self.event_shape[0])
        degrees = self.nu[..., None] + earlier
        peaks = StudentT(nu=degrees).log_density(as_tensor(0.0)) + 0.5 * fn.log(degrees / self.nu[..., None])
        peak = fn.where(as_tensor(count)[..., None] > earlier, peaks, 0.0).sum(-1)
        return as_tensor(peak - 0.5 * (self.nu + count) * fn.log1p(squared_length / self.nu))

    def spread_given(self, rng: Random, squared_length: Operand, count: Operand, shape: Shape) -> Tensor:
        log_chi_squared = rng.log_gamma((self.nu + count) / 2, shape) + math.log(2)
        return fn.sqrt(self.nu + squared_length) * fn.exp(-0.5 * log_chi_squared)


class LKJCholesky(Distribution):
    """The lower Cholesky factor of an `n` by `n` `LKJCorr` matrix of shape `eta`.

    The density is of the elements below the diagonal.
    """

    support: CorrelationFactor = CorrelationFactor()

    def __init__(self, n: int, eta: Operand = 1.0) -> None:
        if not isinstance(n, int | np.integer) or n < 2:
            raise ValueError(f"{type(self).__name__}'s n must be a whole number of at least 2, not {n!r}.")
        self.eta = self.parameter("eta", eta, positive)
        self.event_shape = (int(n), int(n))

    def _concentrations(self) -> Tensor:
        """Partial correlations in column k are Beta(b, b) on (-1, 1): Lewandowski, Kurowicka and Joe (2009)."""
        return self.eta[..., None] + np.arange(self.event_shape[0] - 2, -1, -1) / 2

    def _with_powers(self, x: Tensor, powers: Operand) -> Tensor:
        b, counts = self._concentrations(), np.arange(self.event_shape[0] - 1, 0, -1)
        log_beta = math.lgamma(0.5) + fn.gammaln(b) - fn.gammaln(b + 0.5)
        terms = fn.strong_multiply(2 * self.eta[..., None] - 2 + powers, self.support.log_diagonal(x))
        return reductions.sum_whole(terms) - (counts * log_beta).sum(-1)

    def log_density(self, x: Tensor) -> Tensor:
        return self._with_powers(x, np.arange(self.event_shape[0] - 2, -1, -1))

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        free_shape = self.support.free_shape(shape)
        b = broadcast_to(self._concentrations()[..., np.tril_indices(shape[-1], -1)[1]], free_shape)
        return (rng.log_gamma(b, free_shape) - rng.log_gamma(b, free_shape)) / 2


class LKJCorr(LKJCholesky):
    """An n by n correlation matrix, with density in proportion to its determinant to the power `eta - 1`."""

    support = Correlation()

    def log_density(self, x: Tensor) -> Tensor:
        return self._with_powers(x, 0)
