"""Wrappers that restrict another distribution: to an interval, or by censoring."""

import math
from collections.abc import Iterator

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.continuous import Normal
from ppl.distributions.discrete import NegativeBinomial, Poisson
from ppl.distributions.inversion import is_searched
from ppl.distributions.supports import Integers, Interval, WithAtoms
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.node import Shape, const, is_number, value_of, walk
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.axes import Axes
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special.functions import logdiffexp
from ppl.expressions.special.incomplete import Tails, from_smaller
from ppl.native.memory import Array


class Wrapper(Distribution):
    """A distribution that is built on another of single numbers."""

    def wrap(self, dist: Distribution) -> Interval:
        """Take the inner distribution, and return its support."""
        if not isinstance(dist, Distribution):
            raise TypeError(
                f"{type(self).__name__} wraps a distribution such as ppl.Normal(0, 1), not {dist!r}."
            )
        if dist.event_ndim or not isinstance(dist.support, Interval):
            raise ValueError(f"{type(self).__name__} needs a distribution of single numbers, not {dist!r}.")
        self.dist, self.proper = dist, dist.proper
        return dist.support

    def components(self) -> list[Distribution]:
        return [self.dist]

    def parameter_axes(self) -> Iterator[tuple[str, Axes]]:
        yield from super().parameter_axes()
        yield from self.dist.parameter_axes()

    def conditions(self) -> Iterator[Tensor]:
        yield from super().conditions()
        yield from self.dist.conditions()


class Bounded(Wrapper):
    """A wrapper with bounds. One that is None, or infinite in places, does not bind there."""

    def bound(self, lower: Operand, upper: Operand) -> None:
        kind = Integers if self.dist.support.discrete else Interval
        if lower is not None:
            lower = self.parameter("lower", lower, kind(), infinite=True)
        if upper is not None:
            upper = self.parameter("upper", upper, kind(lower, closed=kind.discrete), infinite=True)
        self.lower, self.upper = kind(lower, upper).limits()

    def before(self, x: Tensor) -> Tails:
        """log P(X < x) and log P(X >= x)."""
        return self.dist.tails_anywhere(x - 1 if self.dist.support.discrete else x)


class Truncated(Bounded):
    """`dist`, given that it lies from `lower` to `upper`, both included."""

    ATTEMPTS = 8

    def __init__(self, dist: Distribution, lower: Operand = None, upper: Operand = None) -> None:
        inner = self.wrap(dist)
        if isinstance(inner, WithAtoms):
            raise ValueError(
                "Truncate a distribution first, and then censor it or give it a hurdle, as in "
                "ppl.Hurdle(psi, ppl.Truncated(ppl.Gamma(alpha, beta), upper=10))."
            )
        self.bound(lower, upper)
        self.support = inner.narrowed(self.lower, self.upper)

    def _ends(self) -> tuple[Tails, Tails]:
        never, always = as_tensor(-np.inf), as_tensor(0.0)
        start = (never, always) if self.lower is None else self.before(self.lower)
        return start, (always, never) if self.upper is None else self.dist.tails_anywhere(self.upper)

    def _log_mass(self) -> Tensor:
        if not self.proper:
            return as_tensor(0.0)
        start, end = self._ends()
        return (
            end[0] if self.lower is None else start[1] if self.upper is None else log_mass_between(start, end)
        )

    def check(self) -> None:
        super().check()
        if (mass := self._log_mass().node).constant and (value_of(mass) == -np.inf).any():
            raise ValueError(f"{self!r} has no mass between its bounds.")

    def log_density(self, x: Tensor) -> Tensor:
        mass = self._log_mass()  # Latent bounds can be so close that it rounds to nothing.
        return fn.where(mass > -np.inf, self.dist.log_density_anywhere(x) - mass, -np.inf)

    def free_location_and_scale(self) -> tuple[Tensor, Tensor] | None:
        free = self.dist.free_location_and_scale()
        if free is None or all(own.node.constant for own in free):
            return None
        assert isinstance(self.support, Interval)
        centre, log_slope = self.dist.support.constrain(free[0])
        return self.support.free_location_and_scale(centre, free[1] * fn.exp(log_slope))

    def tails(self, x: Tensor) -> Tails:
        (start, end), here = self._ends(), self.dist.tails_anywhere(x)
        return from_smaller(
            log_mass_between(start, here) - self._log_mass(), log_mass_between(here, end) - self._log_mass()
        )

    def quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        # Each tail is a sum, so neither loses digits however far out the interval is.
        (start, end), mass = self._ends(), self._log_mass()
        inner = from_smaller(fn.logaddexp(start[0], lower + mass), fn.logaddexp(end[1], upper + mass))
        return _clipped(self, self.dist.quantile(*inner))

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        from_one = self.upper is None and self.lower is not None and is_number(self.lower.node, 1)
        if from_one and isinstance(self.dist, Poisson | NegativeBinomial):  # As in a hurdle.
            return self.dist.draw_positive(rng, shape)
        inverted = super().draw(rng, shape)
        if not is_searched(inverted) or is_searched(found := self.dist.draw(rng, shape)):
            return inverted
        # A search costs as much as hundreds of draws, so it is left to where a few of those all miss.
        for _ in range(self.ATTEMPTS - 1):
            found = fn.where(self.support.contains(found), found, self.dist.draw(rng, shape))
        inside = self.support.contains(found)
        u = fn.where(inside, np.nan, rng.uniform(shape))
        return fn.where(inside, found, self.quantile(fn.log(u), fn.log1p(-u)))


def log_mass_between(start: Tails, end: Tails) -> Tensor:
    """The log of the mass between two points, from the tails on whichever side they are small."""
    right = start[1] < end[0]
    return logdiffexp(fn.where(right, start[1], end[0]), fn.where(right, end[1], start[0]))


NARROW = 1e-5
"""The share of its tail below which an interval's probability is taken from the density, and not by subtraction."""


def log_probability_between(dist: Distribution, lower: Array | None, upper: Array | None) -> Tensor:
    """log P(lower <= X <= upper), for finite ends. One of them may be None."""
    if dist.support.discrete:
        lower = None if lower is None else np.ceil(lower) - 1
    if lower is None:
        return dist.guarded(dist.tails_anywhere(as_tensor(upper))[0])
    start = dist.tails_anywhere(as_tensor(lower))
    end = start if upper is None else dist.tails_anywhere(as_tensor(upper))
    mass = start[1] if upper is None else log_mass_between(start, end)
    if isinstance(dist.support, WithAtoms):
        at = as_tensor(lower)
        mass = fn.where(dist.has_atom(at), fn.logaddexp(mass, dist.log_density_anywhere(at)), mass)
    elif (
        upper is not None and not dist.support.discrete and (upper - lower < NARROW * (1 + abs(lower))).any()
    ):
        midpoint_rule = dist.log_density_anywhere(as_tensor((lower + upper) / 2)) + np.log(upper - lower)
        mass = fn.where(mass < fn.minimum(start[1], end[0]) + math.log(NARROW), midpoint_rule, mass)
    return dist.guarded(mass)


def _clipped(dist: Bounded, x: Tensor) -> Tensor:
    return fn.astype(fn.clip(x, dist.lower, dist.upper), int if dist.support.discrete else float)


class TruncatedNormal(Truncated):
    """`Truncated(Normal(mu, sigma), lower, upper)`. The precision `tau` may replace `sigma`."""

    def __init__(
        self,
        mu: Operand = 0.0,
        sigma: Operand = None,
        *,
        tau: Operand = None,
        lower: Operand = None,
        upper: Operand = None,
    ) -> None:
        super().__init__(Normal(mu, sigma, tau), lower, upper)


class Censored(Bounded):
    """`dist`, with what falls below `lower` or above `upper` recorded as that bound."""

    def __init__(self, dist: Distribution, lower: Operand = None, upper: Operand = None) -> None:
        inner = self.wrap(dist)
        self.bound(lower, upper)
        ends = [
            given if own is None else fn.clip(own, self.lower, self.upper)
            for own, given in zip(inner.limits(), (self.lower, self.upper))
        ]
        self.support = (Integers if inner.discrete else WithAtoms)(ends[0], ends[1])

    def log_density(self, x: Tensor) -> Tensor:
        result = self.dist.log_density_anywhere(x)
        if self.upper is not None:
            beyond = self.before(self.upper)[1]
            if isinstance(self.dist.support, WithAtoms):
                beyond = fn.where(self.dist.has_atom(x), fn.logaddexp(beyond, result), beyond)
            result = _where_needed(x == self.upper, beyond, result)
        if self.lower is not None:
            result = _where_needed(x == self.lower, self.dist.tails_anywhere(self.lower)[0], result)
        if self.lower is not None and self.upper is not None and self.support.discrete:
            result = fn.where(self.lower == self.upper, 0.0, result)
        return result

    def has_atom(self, x: Tensor) -> Tensor:
        result = self.dist.has_atom(x)
        for bound in (self.lower, self.upper):
            result = result if bound is None or self.support.discrete else result | (x == bound)
        return result

    def tails(self, x: Tensor) -> Tails:
        return self.dist.tails_anywhere(x)

    def quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        return _clipped(self, self.dist.quantile(lower, upper))

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return _clipped(self, self.dist.draw(rng, shape))


def _where_needed(condition: Tensor, tail: Tensor, otherwise: Tensor) -> Tensor:
    """`where`, but a tail that needs an iteration is computed only in the rows that use it."""
    if condition.node.constant and condition.shape and tail.shape == condition.shape:
        rows = const(np.flatnonzero(value_of(condition.node)))
        if rows.size and any(node.op is ops.TABLE["beta_fraction"] for node in walk([tail.node])):
            picked = ops.pushed(tail.node, lambda node: movement.take(node, rows))
            tail = Tensor(movement.add_at(picked, rows, tail.shape))
    return fn.where(condition, tail, otherwise)
