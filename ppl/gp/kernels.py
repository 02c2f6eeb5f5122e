"""Covariance functions, with PyMC's names and parameters. Each is a matrix, and most are also a series of bases."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ppl.distributions.base import numbers_if_known
from ppl.expressions.graph.data import first
from ppl.expressions.graph.node import value_of
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.reductions import unstack
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.special.functions import i0e
from ppl.modeling.variables import ValidRange
from ppl.native.memory import Array

TOLERANCE = 0.01
"""The share of the variance that each cut of a Hilbert-space approximation may lose, along each input."""
MOST_BASES = 20_000
SHORTEST_PERIODIC = 1.3
"""Over the number of harmonics, the least `ls` at which a periodic kernel loses no more than that share."""


class Region(NamedTuple):
    """Where an approximation must hold. Each has a row for each column of the inputs: (least, greatest)."""

    domain: Array | None
    lengths: Array | None


class Features(NamedTuple):
    """A process as `basis @ weights`, for independent normal weights with these log-variances."""

    basis: Tensor
    log_variances: Tensor

    def times(self, other: "Features") -> "Features":
        """Those of the product of two kernels."""
        _require_few(len(self.log_variances) * len(other.log_variances))
        basis = self.basis[:, :, None] * other.basis[:, None, :]
        return Features(
            basis.reshape(len(basis), -1), (self.log_variances[:, None] + other.log_variances).ravel()
        )


def _require_few(count: float) -> None:
    if count > MOST_BASES:
        raise ValueError(
            f"The approximation needs {count:,.0f} basis functions, and the limit is {MOST_BASES:,}. Raise the "
            "shortest of the lengths, lower the longest, use fewer inputs in one kernel, or use ppl.gp.exact."
        )


def as_inputs(x: Operand) -> Tensor:
    """Inputs as (row, column). A vector is one column."""
    inputs = as_tensor(x, "input of a Gaussian process")
    if inputs.ndim not in (1, 2) or not inputs.size:
        raise ValueError(
            f"A Gaussian process takes a vector of inputs, or a row for each, not shape {inputs.shape}."
        )
    if inputs.node.constant and (bad := ~np.isfinite(values := value_of(inputs.node))).any():
        raise ValueError(f"The inputs of a Gaussian process have {first(bad, values)}.")
    return fn.astype(inputs.reshape(len(inputs), -1), float)


class Kernel:
    """A covariance function. `+` and `*` combine kernels, and `*` scales one by a variance.

    `active_dims` picks the columns of the inputs that it reads. A subclass writes `covariance`.
    """

    __array_ufunc__ = None

    def __init__(self, *, active_dims: int | Sequence[int] | None = None) -> None:
        self.active_dims = None if active_dims is None else np.atleast_1d(active_dims)

    def __call__(self, x: Operand, other: Operand = None) -> Operand:
        """The matrix of covariances between the inputs `x` and `other`, which is by default `x`."""
        a, b = as_inputs(x), as_inputs(x if other is None else other)
        if a.shape[1] != b.shape[1]:
            raise ValueError(f"A kernel's two sets of inputs have {a.shape[1]} and {b.shape[1]} columns.")
        return numbers_if_known(broadcast_to(self.covariance(a, b), (len(a), len(b))))

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        """The matrix for two sets of inputs, each of shape (row, column)."""
        raise NotImplementedError

    def features(self, x: Tensor, region: Region) -> Features:
        raise ValueError(f"{type(self).__name__} has no Hilbert-space approximation. Use ppl.gp.exact.")

    def valid_ranges(self, x: Tensor, region: Region) -> Iterator[ValidRange]:
        """The values of its parameters for which `features` is accurate."""
        yield from ()

    def columns(self, x: Tensor) -> list[int]:
        """Those that it reads."""
        if self.active_dims is None:
            return list(range(x.shape[1]))
        if self.active_dims.dtype.kind not in "iu" or not np.isin(self.active_dims, range(x.shape[1])).all():
            raise ValueError(f"active_dims is {self.active_dims}, but the columns are 0 to {x.shape[1] - 1}.")
        return list(self.active_dims.tolist())

    def _positive(self, name: str, value: Operand, most_axes: int = 0) -> Tensor:
        tensor = as_tensor(value, f"{name} of {type(self).__name__}")
        if tensor.ndim > most_axes:
            wanted = "a number, or one for each column" if most_axes else "one number"
            raise ValueError(
                f"{type(self).__name__}'s {name} must be {wanted}, but has shape {tensor.shape}."
            )
        if tensor.node.constant and (bad := ~((values := value_of(tensor.node)) > 0)).any():
            raise ValueError(f"{type(self).__name__}'s {name} must be positive, but is {first(bad, values)}.")
        return Tensor(tensor.node)

    def _each(self, parameter: Tensor, x: Tensor) -> list[tuple[int, Tensor]]:
        """Each column that it reads, with its element of a parameter."""
        columns = self.columns(x)
        if parameter.size not in (1, len(columns)):
            raise ValueError(
                f"{type(self).__name__} has {parameter.size} values of a parameter for {len(columns)} columns."
            )
        return list(zip(columns, unstack(broadcast_to(parameter, (len(columns),)))))

    def __add__(self, other: Operand) -> "Kernel":
        if isinstance(other, int) and other == 0:  # Python's `sum` starts with it.
            return self
        return _Sum(self, other if isinstance(other, Kernel) else Constant(other))

    def __mul__(self, other: Operand) -> "Kernel":
        return _Product(self, other if isinstance(other, Kernel) else Constant(other))

    def __pow__(self, power: int) -> "Kernel":
        if not isinstance(power, int | np.integer) or power < 1:
            raise ValueError(f"A kernel's power must be a whole number of at least 1, not {power!r}.")
        return functools.reduce(Kernel.__mul__, [self] * power)

    __radd__, __rmul__ = __add__, __mul__


class _Sum(Kernel):
    def __init__(self, *parts: Kernel) -> None:
        self.parts = parts

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return self.parts[0].covariance(a, b) + self.parts[1].covariance(a, b)

    def features(self, x: Tensor, region: Region) -> Features:
        a, b = (part.features(x, region) for part in self.parts)
        if a.basis.node is b.basis.node:
            return Features(a.basis, fn.logaddexp(a.log_variances, b.log_variances))
        return Features(concatenate([a.basis, b.basis], 1), concatenate([a.log_variances, b.log_variances]))

    def valid_ranges(self, x: Tensor, region: Region) -> Iterator[ValidRange]:
        for part in self.parts:
            yield from part.valid_ranges(x, region)


class _Product(_Sum):
    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return self.parts[0].covariance(a, b) * self.parts[1].covariance(a, b)

    def features(self, x: Tensor, region: Region) -> Features:
        return self.parts[0].features(x, region).times(self.parts[1].features(x, region))


class Constant(Kernel):
    """The covariance `c` between any two inputs: a common offset of that variance."""

    def __init__(self, c: Operand) -> None:
        self.c = self._positive("variance", c)

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return self.c

    def features(self, x: Tensor, region: Region) -> Features:
        return Features(as_tensor(np.ones((len(x), 1))), fn.log(self.c)[None])


class Linear(Kernel):
    """(x - c) . (x' - c): straight lines that are zero at `c`, with slopes of variance 1.

    `active_dims` picks the columns of the inputs that it reads; by default, all.
    """

    def __init__(self, c: Operand = 0.0, *, active_dims: int | Sequence[int] | None = None) -> None:
        super().__init__(active_dims=active_dims)
        self.c = Tensor(as_tensor(c, "c of Linear").node)

    def _centred(self, x: Tensor) -> Tensor:
        return concatenate([x[:, k, None] - c for k, c in self._each(self.c, x)], 1)

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        return self._centred(a) @ self._centred(b).T

    def features(self, x: Tensor, region: Region) -> Features:
        return Features(self._centred(x), as_tensor(np.zeros(len(self.columns(x)))))


class WhiteNoise(Kernel):
    """Independent values with standard deviation `sigma` at distinct inputs. Tied inputs share theirs.

    `active_dims` picks the columns of the inputs that it reads; by default, all.
    """

    def __init__(self, sigma: Operand, *, active_dims: int | Sequence[int] | None = None) -> None:
        super().__init__(active_dims=active_dims)
        self.sigma = self._positive("sigma", sigma)

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        tied = functools.reduce(Tensor.__and__, [a[:, k, None] == b[:, k] for k in self.columns(a)])
        return fn.square(self.sigma) * tied


class Stationary(Kernel):
    """A function of the distance r, in units of the length scale `ls`, which may differ between columns."""

    def __init__(self, ls: Operand, *, active_dims: int | Sequence[int] | None = None) -> None:
        super().__init__(active_dims=active_dims)
        self.ls = self._positive("ls", ls, most_axes=1)

    def correlation(self, r: Tensor) -> Tensor:
        raise NotImplementedError

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        # With one length scale, the distances are data, and no square root is taken while sampling.
        shared = self.ls.size == 1
        steps = [(a[:, k, None] - b[:, k]) * (1.0 if shared else 1 / ls) for k, ls in self._each(self.ls, a)]
        squared = functools.reduce(fn.add, map(fn.square, steps))
        distance = fn.where(squared > 0, fn.sqrt(squared), 0.0)
        return self.correlation(distance * (1 / abs(self.ls.reshape(())) if shared else 1.0))


class RatQuad(Stationary):
    """(1 + r^2 / (2 alpha))^-alpha, a mixture of `ExpQuad`s, where r is the distance over `ls`.

    `active_dims` picks the columns of the inputs that it reads; by default, all.
    """

    def __init__(
        self, alpha: Operand, ls: Operand, *, active_dims: int | Sequence[int] | None = None
    ) -> None:
        super().__init__(ls, active_dims=active_dims)
        self.alpha = self._positive("alpha", alpha)

    def correlation(self, r: Tensor) -> Tensor:
        return fn.exp(-self.alpha * fn.log1p(fn.square(r) * (0.5 / self.alpha)))


class _Matern(Stationary):
    """Its spectral density is a Student's t with 2 nu degrees of freedom, or in the limit a normal."""

    nu: float

    def _log_spectrum(self, squared: Tensor, columns: int) -> Tensor:
        """At these squared frequencies, for a length scale of 1."""
        nu, half = self.nu, columns / 2
        if nu == math.inf:
            return half * math.log(2 * math.pi) - 0.5 * squared
        peak = half * math.log(2 * math.pi / nu) + math.lgamma(nu + half) - math.lgamma(nu)
        return peak - (nu + half) * fn.log1p(squared / (2 * nu))

    def features(self, x: Tensor, region: Region) -> Features:
        """The sines that vanish on a box around the domain: Solin and Särkkä (2020).

        The box is far enough out for the longest length scale, and the sines fast enough for the shortest.
        """
        from scipy import optimize, special

        if region.domain is None:
            raise ValueError(
                "Give domain=(least, greatest) of the inputs of the fit and of every prediction."
            )
        if region.lengths is None:
            raise ValueError("Give lengths=(shortest, longest): the range of the length scale's prior.")
        reach = optimize.brentq(lambda r: float(self.correlation(as_tensor(r))) - TOLERANCE, 0, 10)
        fastest = special.stdtrit(2 * self.nu, 1 - TOLERANCE / 2)
        factors, log_volume = [], as_tensor(0.0)
        for k, ls in self._each(self.ls, x):
            (low, high), (shortest, longest) = region.domain[k], region.lengths[k]
            width = high - low + reach * longest
            _require_few(count := math.ceil(fastest / shortest * width / math.pi))
            frequencies = np.arange(1, count + 1) * math.pi / width
            sines = fn.sin((x[:, k, None] - low + reach * longest / 2) * frequencies)
            factors.append(Features(sines, fn.square(ls * frequencies)))
            log_volume = log_volume + fn.log(ls) + math.log(2 / width)
        # Squared frequencies add, as log-variances do.
        basis, squared = functools.reduce(Features.times, factors)
        return Features(basis, self._log_spectrum(squared, len(factors)) + log_volume)

    def valid_ranges(self, x: Tensor, region: Region) -> Iterator[ValidRange]:
        assert region.lengths is not None
        for k, ls in self._each(self.ls, x):
            shortest, longest = region.lengths[k]
            advice = f"Widen lengths=({shortest:g}, {longest:g})."
            yield ValidRange(ls.node, shortest, longest, f"{type(self).__name__}'s ls", advice)


class ExpQuad(_Matern):
    """exp(-r^2 / 2), where r is the distance over the length scale `ls`: infinitely smooth functions.

    `active_dims` picks the columns of the inputs that it reads; by default, all.
    """

    nu = math.inf

    def correlation(self, r: Tensor) -> Tensor:
        return fn.exp(-0.5 * fn.square(r))


class Matern52(_Matern):
    """Matérn's kernel of functions with two derivatives, and length scale `ls`.

    `active_dims` picks the columns of the inputs that it reads; by default, all.
    """

    nu = 2.5

    def correlation(self, r: Tensor) -> Tensor:
        s = math.sqrt(5) * r
        return (1 + s * (1 + s * (1 / 3))) * fn.exp(-s)


class Matern32(_Matern):
    """Matérn's kernel of functions with one derivative, and length scale `ls`.

    `active_dims` picks the columns of the inputs that it reads; by default, all.
    """

    nu = 1.5

    def correlation(self, r: Tensor) -> Tensor:
        return (1 + math.sqrt(3) * r) * fn.exp(-math.sqrt(3) * r)


class Matern12(_Matern):
    """exp(-r), where r is the distance over the length scale `ls`: the Ornstein-Uhlenbeck process.

    `active_dims` picks the columns of the inputs that it reads; by default, all.
    """

    nu = 0.5

    def correlation(self, r: Tensor) -> Tensor:
        return fn.exp(-r)


class Periodic(Kernel):
    """exp(-sin^2(pi d / period) / (2 ls^2)) at the distance d, as in PyMC, where `ls` has no unit.

    `ppl.gp.hilbert` keeps this many `harmonics`, which is enough for any `ls` above 1.3 / harmonics.

    `active_dims` picks the columns of the inputs that it reads; by default, all.
    """

    def __init__(
        self,
        period: Operand,
        ls: Operand,
        *,
        harmonics: int = 12,
        active_dims: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(active_dims=active_dims)
        self.period, self.ls = self._positive("period", period, 1), self._positive("ls", ls, 1)
        if not isinstance(harmonics, int | np.integer) or harmonics < 1:
            raise ValueError(f"Periodic's harmonics must be a whole number of at least 1, not {harmonics!r}.")
        self.harmonics = int(harmonics)

    def covariance(self, a: Tensor, b: Tensor) -> Tensor:
        exponent = as_tensor(0.0)
        for (k, period), (_, ls) in zip(self._each(self.period, a), self._each(self.ls, a)):
            sines = fn.sin((a[:, k, None] - b[:, k]) * (math.pi / period))
            exponent = exponent - fn.square(sines) * (0.5 / fn.square(ls))
        return fn.exp(exponent)

    def features(self, x: Tensor, region: Region) -> Features:
        """A Fourier series, whose variances are Bessel functions: Solin and Särkkä (2014)."""
        _require_few(2 * self.harmonics + 1)
        orders, factors = np.arange(1, self.harmonics + 1), []
        for (k, period), (_, ls) in zip(self._each(self.period, x), self._each(self.ls, x)):
            a = 0.25 / fn.square(ls)
            ratios = _bessel_ratios(a, 3 * self.harmonics + 8)
            logs = fn.log(ratios[: self.harmonics]).cumsum() + math.log(2)
            angles = x[:, k, None] * (2 * math.pi / period * orders)
            basis = concatenate([np.ones((len(x), 1)), fn.cos(angles), fn.sin(angles)], 1)
            factors.append(Features(basis, concatenate([[0.0], logs, logs]) + fn.log(i0e(a))))
        return functools.reduce(Features.times, factors)

    def valid_ranges(self, x: Tensor, region: Region) -> Iterator[ValidRange]:
        advice = f"Raise Periodic's harmonics={self.harmonics} to at least {SHORTEST_PERIODIC} / ls."
        for _, ls in self._each(self.ls, x):
            yield ValidRange(ls.node, SHORTEST_PERIODIC / self.harmonics, math.inf, "Periodic's ls", advice)


def _bessel_ratios(a: Tensor, count: int) -> Tensor:
    """I(j, a) / I(j - 1, a) for j from 1, by the backward recurrence. The last few are not yet accurate."""
    orders = np.arange(1.0, count + 1)
    return as_tensor(scan(lambda later, j: (1 / (2 * j / a + later),) * 2, 0.0, orders, reverse=True)[1])
