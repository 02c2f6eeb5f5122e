"""Finite mixtures, and those with a point mass at zero."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.bounded import Gamma, LogNormal
from ppl.distributions.categorical import Categorical, choose, pick
from ppl.distributions.continuous import Normal
from ppl.distributions.discrete import Binomial, NegativeBinomial, Poisson
from ppl.distributions.restricted import Truncated, Wrapper
from ppl.distributions.supports import (
    Circle,
    Integers,
    Interval,
    Support,
    WithAtoms,
    circle,
    real,
    simplex,
    unit_interval,
)
from ppl.expressions.graph import ops
from ppl.expressions.graph.node import Shape
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.axes import Axes, joined
from ppl.expressions.numpy_api.shaping import broadcast_to, moveaxis, stack
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special import functions as special
from ppl.expressions.special.incomplete import Tails, from_smaller

MOST_UNROLLED = 32
"""Components of a bounded prior that are written out one by one. Compile time grows with them."""
MANY_ROWS = 1000
"""From this many rows on, twice as many components are worth writing out."""


def _log_weighted_sum(weights: Sequence[Tensor], logs: Sequence[Tensor], last_axis: bool = False) -> Tensor:
    """log(sum(w * exp(l))), over the lists and perhaps their last axis.

    It takes no log of a weight, so that a weight of zero has a gradient.
    """
    top = functools.reduce(fn.maximum, [fn.where(w > 0, log, -np.inf) for w, log in zip(weights, logs)])
    top = reductions.max(top, -1, keepdims=True) if last_axis else top
    top = fn.stop_gradient(fn.where(fn.isinf(top), 0.0, top))
    total = functools.reduce(
        fn.add, [fn.strong_multiply(w, fn.exp(log - top)) for w, log in zip(weights, logs)]
    )
    return top[..., 0] + fn.log(reductions.sum(total, -1)) if last_axis else top + fn.log(total)


class Mixture(Distribution):
    """Component k with probability `w[k]`.

    `comp_dists` is a list of distributions, or one whose parameters run over the components along their
    last axis (the last before an event's axes).
    """

    def __init__(self, w: Operand, comp_dists: Distribution | Sequence[Distribution]) -> None:
        self.w = self.parameter("w", w, simplex)
        self.parts: list[Distribution] = (
            list(comp_dists) if isinstance(comp_dists, Sequence) else [comp_dists]
        )
        if not self.parts or not all(isinstance(part, Distribution) and part.proper for part in self.parts):
            raise TypeError(f"Mixture's comp_dists must be proper distributions, not {comp_dists!r}.")
        first = self.parts[0]
        self.stacked = len(self.parts) == 1 and (first is comp_dists or self.w.shape[-1] > 1)
        count = (first.batch_shape or (1,))[-1] if self.stacked else len(self.parts)
        if count != self.w.shape[-1]:
            raise ValueError(f"Mixture has {self.w.shape[-1]} weights, but {count} components.")
        kinds = {(p.support.discrete, isinstance(p.support, WithAtoms), p.event_shape) for p in self.parts}
        if len(kinds) > 1:
            raise ValueError(
                "Mixture's components must be all discrete or all continuous, with events of one shape. "
                "For a point mass at zero, use ppl.Hurdle."
            )
        self.event_shape = first.event_shape
        self.support = self._hull()

    def _hull(self) -> Support:
        supports = [part.support for part in self.parts]
        first = supports[0]
        intervals = [support for support in supports if isinstance(support, Interval)]
        if len(intervals) < len(supports):
            if first.discrete:
                lows, highs = zip(*(support.bounds() for support in supports))
                return Integers(min(lows), max(highs))
            return first if all(support == first for support in supports) else real

        def widest(
            ends: Sequence[Any], either: Callable[..., Tensor], reduce: Callable[..., Tensor]
        ) -> Operand:
            if any(end is None for end in ends):
                return None
            return functools.reduce(either, map(self._over(reduce, self.event_ndim), ends))

        lowers, uppers = zip(*(interval.limits() for interval in intervals))
        lower, upper = widest(lowers, fn.minimum, reductions.min), widest(uppers, fn.maximum, reductions.max)
        if any(isinstance(i, Circle) for i in intervals) and all(
            max(map(abs, i.bounds())) <= np.pi for i in intervals
        ):
            return circle
        kind = type(intervals[0]) if len(set(map(type, intervals))) == 1 else Interval
        closed = np.any([np.broadcast_to(interval.closed, 2) for interval in intervals], axis=0)
        return kind(lower, upper, (bool(closed[0]), bool(closed[1])))

    def _over(self, reduce: Callable[..., Tensor], later: int = 0) -> Callable[[Tensor], Tensor]:
        """A reduction over the components' axis, for a value that has one before so many `later` axes."""
        return lambda value: reduce(value, -1 - later) if self.stacked and value.ndim > later else value

    def components(self) -> list[Distribution]:
        return self.parts

    @property
    def event_ndim(self) -> int:
        return self.parts[0].event_ndim

    @property
    def batch_shape(self) -> Shape:
        if self.stacked:
            return np.broadcast_shapes(self.w.shape, self.parts[0].batch_shape)[:-1]
        return super().batch_shape

    def parameter_axes(self) -> Iterator[tuple[str, Axes]]:
        yield from super().parameter_axes()
        classes = self.parameters["w"].axes[-1:]
        for name, axes in (found for part in self.parts for found in part.parameter_axes()):
            if self.stacked and (at := len(axes) - self.event_ndim - 1) >= 0:
                classes = joined(classes, axes[at : at + 1], f"Mixture's {name}")
                axes = axes[:at] + axes[at + 1 :]
            yield name, axes

    def conditions(self) -> Iterator[Tensor]:
        yield from super().conditions()
        for part in self.parts:
            yield from map(self._over(reductions.all), part.conditions())

    def _mixed(self, log_of: Callable[[Distribution, Tensor], Tensor], x: Tensor) -> Tensor:
        if not self.stacked:
            return _log_weighted_sum(reductions.unstack(self.w), [log_of(part, x) for part in self.parts])
        at = x[(..., None, *[slice(None)] * self.event_ndim)]
        latent = not (x.node.constant or self.event_ndim)
        # Unrolled, each component sees x itself, whose logs the support keeps exact next to an edge.
        edged = latent and type(self.support) is Interval and self.support.sides()
        short = 2 * reductions.SHORT_AXIS if x.size >= MANY_ROWS else reductions.SHORT_AXIS
        unrolled = self.w.shape[-1] <= (MOST_UNROLLED if edged else short)
        if latent and unrolled:
            at = broadcast_to(at, (*x.shape, self.w.shape[-1]))
        logs = log_of(self.parts[0], at)
        logs = broadcast_to(logs, np.broadcast_shapes(logs.shape, self.w.shape[-1:]))
        if not unrolled:
            return _log_weighted_sum([self.w], [logs], last_axis=True)
        return _log_weighted_sum(reductions.unstack(self.w), reductions.unstack(logs))

    def log_density(self, x: Tensor) -> Tensor:
        if not isinstance(self.support, WithAtoms):
            return self._mixed(lambda part, at: part.log_density_anywhere(at), x)
        # Where one component has a point mass, the others' densities count for nothing.
        masses = self._mixed(
            lambda part, at: fn.where(part.has_atom(at), part.log_density_anywhere(at), -np.inf), x
        )
        return fn.where(
            masses > -np.inf, masses, self._mixed(lambda part, at: part.log_density_anywhere(at), x)
        )

    def labels(self, y: Operand) -> Categorical:
        """The distribution of the component that each event of y came from.

        As a prior beside the likelihood of y, it adds the labels to the result and changes nothing else.
        """
        return Categorical(self.label_probabilities(y))

    def label_probabilities(self, y: Operand) -> Any:
        """Each component's probability for each event of y, along a new last axis. A masked event gets `w`."""
        masked = isinstance(y, np.ma.MaskedArray)
        x = self._point(y.filled(0) if masked else y)
        shape = np.broadcast_shapes(x.shape[: x.ndim - self.event_ndim], self.batch_shape)

        def each(of: Callable[[Distribution, Tensor], Tensor]) -> Tensor:
            if self.stacked:
                return of(self.parts[0], x[(..., None, *[slice(None)] * self.event_ndim)])
            return stack([broadcast_to(of(part, x), shape) for part in self.parts], -1)

        logs = each(lambda part, at: part.log_density_anywhere(at))
        if isinstance(self.support, WithAtoms):
            atoms = each(lambda part, at: part.has_atom(at)) & (logs > -np.inf) & (self.w > 0)
            logs = fn.where(atoms | ~atoms.any(-1)[..., None], logs, -np.inf)
        if masked:
            logs = fn.where(
                np.ma.getmaskarray(y).any(tuple(range(-self.event_ndim, 0)))[..., None], 0.0, logs
            )
        return self._answer(
            reductions.softmax(broadcast_to(logs + fn.log(self.w), (*shape, self.w.shape[-1]))), x
        )

    def has_atom(self, x: Tensor) -> Tensor:
        at = x[..., None] if self.stacked else x
        return sum((self._over(Tensor.any)(part.has_atom(at)) for part in self.parts), as_tensor(0)) > 0

    def tails(self, x: Tensor) -> Tails:
        lower = self._mixed(lambda part, at: part.tails_anywhere(at)[0], x)
        return from_smaller(lower, self._mixed(lambda part, at: part.tails_anywhere(at)[1], x))

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return self._chosen(rng, shape, lambda part, size: part.draw(rng, size))

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        own = self.support
        if all(type(s) is Interval and _same_limits(s, own) for s in (own, *(p.support for p in self.parts))):
            return self._chosen(rng, shape, lambda part, size: part.draw_unconstrained(rng, size))
        return super().draw_unconstrained(rng, shape)

    def _chosen(self, rng: Random, shape: Shape, draw: Callable[[Distribution, Shape], Tensor]) -> Tensor:
        """The draw of a random component."""
        axis = len(shape) - self.event_ndim
        k = choose(self.w, rng.uniform(shape[:axis]))[(..., *[None] * self.event_ndim)]
        if self.stacked:
            each = draw(self.parts[0], (*shape[:axis], self.w.shape[-1], *shape[axis:]))
            return pick(moveaxis(each, axis, -1), k)
        result, *others = (draw(part, shape) for part in self.parts)
        for index, other in enumerate(others, 1):
            result = fn.where(k == index, other, result)
        return result


def _same_limits(a: Any, b: Any) -> bool:
    """Whether two intervals have the same bounds, and so the same transform."""
    return all(
        x is y or (x is not None and y is not None and ops.to_float(x.node) is ops.to_float(y.node))
        for x, y in zip(a.limits(), b.limits())
    )


class NormalMixture(Mixture):
    """`Mixture(w, Normal(mu, sigma))`. The precision `tau` may replace `sigma`."""

    def __init__(self, w: Operand, mu: Operand, sigma: Operand = None, tau: Operand = None) -> None:
        super().__init__(w, Normal(mu, sigma, tau))


class ZeroInflated(Wrapper):
    """A draw from the counts `dist` with probability `psi`, and otherwise 0."""

    def __init__(self, psi: Operand, dist: Distribution) -> None:
        if not self.wrap(dist).discrete:
            raise ValueError(f"ZeroInflated needs a distribution of counts, not {dist!r}. Use ppl.Hurdle.")
        self._inflate(psi, dist)

    def _inflate(self, psi: Operand, dist: Distribution) -> None:
        inner = self.wrap(dist)
        if inner.bounds()[0] < 0 or not dist.proper:
            raise ValueError(
                f"{type(self).__name__} needs a proper distribution on 0 and above, not {dist!r}."
            )
        self.psi = self.parameter("psi", psi, unit_interval)
        self.support = (Integers if inner.discrete else WithAtoms)(0, inner.upper)

    def log_density(self, x: Tensor) -> Tensor:
        inner = self.dist.log_density_anywhere(x)
        at_zero = _log_weighted_sum([special.complement(self.psi), self.psi], [as_tensor(0.0), inner])
        return fn.where(x == 0, at_zero, special.log_probabilities(self.psi)[0] + inner)

    def tails(self, x: Tensor) -> Tails:
        lower, upper = self.dist.tails_anywhere(x)
        lower = _log_weighted_sum([special.complement(self.psi), self.psi], [as_tensor(0.0), lower])
        return from_smaller(lower, fn.log(self.psi) + upper)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return fn.where(rng.uniform(shape) < self.psi, self.dist.draw(rng, shape), 0)


class Hurdle(ZeroInflated):
    """A draw from `dist`, given that it is above 0, with probability `psi`; and otherwise 0."""

    def __init__(self, psi: Operand, dist: Distribution) -> None:
        inner = self.wrap(dist)
        if inner.discrete or inner.bounds()[0] < 0:
            dist = Truncated(dist, int(inner.discrete))
        self._inflate(psi, dist)

    def log_density(self, x: Tensor) -> Tensor:
        above, zero = special.log_probabilities(self.psi)
        # The zeros are replaced, so that data make no infinite constants in the branch that they do not take.
        return fn.where(x == 0, zero, above + self.dist.log_density_anywhere(fn.where(x == 0, 1, x)))

    def has_atom(self, x: Tensor) -> Tensor:
        return super().has_atom(x) if self.support.discrete else (x == 0) | self.dist.has_atom(x)


class ZeroInflatedPoisson(ZeroInflated):
    """With probability `psi` a Poisson of mean `mu`, and otherwise zero."""

    def __init__(self, psi: Operand, mu: Operand) -> None:
        super().__init__(psi, Poisson(mu))


class ZeroInflatedBinomial(ZeroInflated):
    """With probability `psi` a binomial of `n` trials with probability `p`, and otherwise zero."""

    def __init__(self, psi: Operand, n: Operand, p: Operand) -> None:
        super().__init__(psi, Binomial(n, p))


class ZeroInflatedNegativeBinomial(ZeroInflated):
    """With probability `psi` a negative binomial, of `mu` and `alpha` or of `p` and `n`, and otherwise zero."""

    def __init__(
        self, psi: Operand, mu: Operand = None, alpha: Operand = None, p: Operand = None, n: Operand = None
    ) -> None:
        super().__init__(psi, NegativeBinomial(mu, alpha, p, n))


class HurdlePoisson(Hurdle):
    """With probability `psi` a Poisson of mean `mu`, given that it is not zero, and otherwise zero."""

    def __init__(self, psi: Operand, mu: Operand) -> None:
        super().__init__(psi, Poisson(mu))


class HurdleNegativeBinomial(Hurdle):
    """With probability `psi` a nonzero negative binomial, of `mu` and `alpha` or `p` and `n`, and otherwise zero."""

    def __init__(
        self, psi: Operand, mu: Operand = None, alpha: Operand = None, p: Operand = None, n: Operand = None
    ) -> None:
        super().__init__(psi, NegativeBinomial(mu, alpha, p, n))


class HurdleGamma(Hurdle):
    """With probability `psi` a gamma, of `alpha` and `beta` or of `mu` and `sigma`, and otherwise zero."""

    def __init__(
        self,
        psi: Operand,
        alpha: Operand = None,
        beta: Operand = None,
        mu: Operand = None,
        sigma: Operand = None,
    ) -> None:
        super().__init__(psi, Gamma(alpha, beta, mu, sigma))


class HurdleLogNormal(Hurdle):
    """With probability `psi` a log-normal, of `mu` and either `sigma` or `tau`, and otherwise zero."""

    def __init__(self, psi: Operand, mu: Operand = 0.0, sigma: Operand = None, tau: Operand = None) -> None:
        super().__init__(psi, LogNormal(mu, sigma, tau))
