"""Distributions of whole series. Each can be continued from its start, and gives its density step by step."""

import operator
from dataclasses import dataclass

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.continuous import Normal
from ppl.distributions.supports import Circle, Interval, Support, real
from ppl.distributions.whitening import Extensible, Mapped
from ppl.expressions.graph.node import Shape
from ppl.expressions.loops.scan import gradient_at, scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions, shaping
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate, moveaxis
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special.functions import LOG_SQRT_2PI
from ppl.native.memory import Array


class Series(Extensible):
    """One event is a whole series, whose length is the variable's. Subclasses write `step_log_densities`."""

    is_series = True
    shortest = 1

    @property
    def event_ndim(self) -> int:
        return -self.time_axis

    def step_log_densities(self, x: Tensor) -> Tensor:
        """Each step's log-density given the earlier ones, along the last axis. It is -inf outside the support."""
        raise NotImplementedError

    def length(self, shape: Shape) -> int:
        if len(shape) < self.event_ndim or shape[self.time_axis] < self.shortest:
            raise ValueError(
                f"{type(self).__name__} needs a time axis of length {self.shortest} or more, but the shape is "
                f"{shape}. Give it with shape= or dims=."
            )
        return shape[self.time_axis]

    def log_density_anywhere(self, x: Tensor) -> Tensor:
        self.length(x.shape)
        return self.log_density(x)

    def log_density(self, x: Tensor) -> Tensor:
        return self.step_log_densities(x).sum(-1)

    def steps_with_gaps(self, x: Tensor) -> Tensor:
        """As `step_log_densities`, given the earlier steps that are not NaN. It is 0 at those that are."""
        raise ValueError(f"{type(self).__name__} cannot leave out steps.")

    def term_by_step(self, x: Tensor, gaps: bool = False) -> Tensor:
        steps = self.steps_with_gaps(x) if gaps else self.step_log_densities(x)
        return steps + self.guarded(as_tensor(0.0))[..., None]


@dataclass(frozen=True, eq=False)
class _Starting(Support):
    """Series whose first `count` values lie in a set. That set has a time axis if `axes` is 1."""

    first: Support
    count: int
    axes: int
    event_ndim = 1

    def _head(self, x: Tensor, count: int) -> Tensor:
        return x[..., :count] if self.axes else x[..., 0]

    def _joined(self, head: Tensor, rest: Tensor) -> Tensor:
        return concatenate([head if self.axes else head[..., None], rest], -1)

    def contains(self, x: Tensor) -> Tensor:
        inside = self.first.contains(self._head(x, self.count))
        return inside.all(-1) if inside.ndim and self.axes > self.first.event_ndim else inside

    def violations(self, data: Array) -> Array:
        return super().violations(data) & (np.arange(data.shape[-1]) < self.count)

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - self.count + self.first.free_shape((self.count,))[0])

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        (count,) = self.first.free_shape((self.count,))
        head, log_jacobian = self.first.constrain(self._head(free, count))
        return self._joined(head, free[..., count:]), log_jacobian

    def unconstrain(self, x: Tensor) -> Tensor:
        return self._joined(self.first.unconstrain(self._head(x, self.count)), x[..., self.count :])

    def __str__(self) -> str:
        return f"a series whose first values are {self.first}"


class AR(Series, Mapped):
    """x[t] = rho[0] x[t - 1] + rho[1] x[t - 2] + ... + Normal(0, sigma) noise, along the last axis.

    With `constant`, rho[0] is an intercept and the lags follow it. The first values, one for each lag, have
    the law `init_dist`, by default Normal(0, 100); ppl.Flat() conditions on them. `steps` counts the rest.
    The precision `tau` may stand for `sigma`.
    """

    def __init__(
        self,
        rho: Operand,
        sigma: Operand = None,
        tau: Operand = None,
        *,
        constant: bool = False,
        init_dist: Distribution | None = None,
        steps: int | None = None,
    ) -> None:
        given = as_tensor(rho, "rho of AR")
        weights = reductions.unstack(
            self.parameter("rho", given if given.ndim else given[None], event_ndim=1)
        )
        if len(weights) <= constant:
            raise ValueError(
                "AR's rho needs a weight for at least one lag, after the intercept if it has one."
            )
        self.intercept, self.weights = weights[0] if constant else as_tensor(0.0), weights[constant:]
        self.sigma = self.declare_scale(sigma, "tau", tau)
        self._start(init_dist, steps)

    def _start(self, init_dist: Distribution | None, steps: int | None) -> None:
        kind, self.order = type(self).__name__, len(self.weights)
        self.init_dist = Normal(0, 100) if init_dist is None else init_dist
        if not isinstance(self.init_dist, Distribution) or self.init_dist.support.discrete:
            raise TypeError(f"{kind}'s init_dist must be a continuous distribution, not {init_dist!r}.")
        # With one lag, an array of first values is one for each series. With more, its last axis is time.
        self._init_axes = int(self.order > 1 or self.init_dist.event_ndim > 0)
        fits = not self._init_axes or self.init_dist.shape[-1:] in ((), (1,), (self.order,))
        if self.init_dist.event_ndim > 1 or not fits:
            raise ValueError(
                f"{kind} has {self.order} first values, but init_dist has shape {self.init_dist.shape}."
            )
        if (first := self.init_dist.support) is not real:
            # Later values follow the first as a number, so for them pi and -pi are far apart.
            first = Interval(first.lower, first.upper) if isinstance(first, Circle) else first
            self.support = _Starting(first, self.order, self._init_axes)
        self.shortest = self.order + 1
        self.event_shape = () if steps is None else (self.order + operator.index(steps),)

    def components(self) -> list[Distribution]:
        return [self.init_dist]

    @property
    def batch_shape(self) -> Shape:
        first = self.init_dist.shape[:-1] if self._init_axes else self.init_dist.shape
        return np.broadcast_shapes(first, *(x.shape for x in (self.intercept, self.sigma, *self.weights)))

    @property
    def shape(self) -> Shape:
        return self.batch_shape + (self.event_shape or (1,) * bool(self.batch_shape))

    def _first_log_densities(self, x: Tensor) -> Tensor:
        if not self._init_axes:
            return self.init_dist.term(x[..., 0])[..., None]
        densities = self.init_dist.term(x[..., : self.order])
        return densities[..., None] / self.order if self.init_dist.event_ndim else densities

    def _noise(self, x: Tensor) -> Tensor:
        noise = x[..., self.order :] - self.intercept[..., None]
        for lag, weight in enumerate(self.weights, 1):
            noise = noise - weight[..., None] * x[..., self.order - lag : -lag]
        return noise / (self.sigma[..., None] if self.sigma.ndim else self.sigma)

    def _joined(self, first: Tensor, rest: Tensor) -> Tensor:
        stack = np.broadcast_shapes(first.shape[:-1], rest.shape[:-1])
        first, rest = broadcast_to(first, (*stack, self.order)), broadcast_to(rest, (*stack, rest.shape[-1]))
        return concatenate([first, rest], -1)

    def step_log_densities(self, x: Tensor) -> Tensor:
        later = -0.5 * fn.square(self._noise(x)) - (fn.log(self.sigma) + LOG_SQRT_2PI)[..., None]
        return self._joined(self._first_log_densities(x), later)

    def standard_log_density(self, z: Tensor) -> Tensor:
        return self._joined(
            self._first_log_densities(z), -0.5 * fn.square(z[..., self.order :]) - LOG_SQRT_2PI
        ).sum(-1)

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        rest = rng.normal((*shape[:-1], self.length(shape) - self.order))
        first = self.init_dist.draw(rng, (*shape[:-1], *[self.order] * self._init_axes))
        return self._joined(first if self._init_axes else first[..., None], rest)

    def to_standard(self, x: Tensor) -> Tensor:
        return self._joined(x[..., : self.order], self._noise(x))

    def to_value(self, z: Tensor) -> Tensor:
        return self._propagated(z, self._innovations(z[..., self.order :]))

    def _innovations(self, noise: Tensor) -> Tensor:
        """What each step adds to the weighted sum of its lags, the intercept included."""
        return self.intercept[..., None] + self.sigma[..., None] * noise

    def _propagated(self, x: Tensor, innovations: Tensor, present: Tensor | None = None) -> Tensor:
        """x's first values, then each later one from its innovation and lags, unless it is `present` in x."""

        def step(lags: tuple[Tensor, ...], row: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], Tensor]:
            value = row[0]
            for weight, lag in reversed(list(zip(self.weights, lags))):  # The newest value is needed last.
                value = value + weight * lag
            value = value if present is None else fn.where(row[1], row[2], value)
            return (value, *lags[:-1]), value

        first = x[..., : self.order]
        rows = [innovations, *(() if present is None else (a[..., self.order :] for a in (present, x)))]
        rest = scan(step, tuple(reductions.unstack(first)[::-1]), tuple(moveaxis(a, -1, 0) for a in rows))[1]
        return self._joined(first, moveaxis(rest, 0, -1))

    def _filtered(self, x: Tensor, innovations: Tensor, present: Tensor) -> Tensor:
        """Each later step's log-density, time first and 0 at a gap, by Kalman's filter on the last few values."""
        stack, order = np.broadcast_shapes(x.shape[:-1], self.batch_shape), self.order
        weights = shaping.stack([broadcast_to(weight, stack) for weight in self.weights], -1)

        def step(
            state: tuple[Tensor, Tensor], row: tuple[Tensor, ...]
        ) -> tuple[tuple[Tensor, Tensor], Tensor]:
            (means, cov), (innovation, value, seen) = state, row
            cross = (cov * weights[..., None, :]).sum(-1)
            mean, variance = innovation + (weights * means).sum(-1), self.sigma**2 + (weights * cross).sum(-1)
            column = concatenate([variance[..., None], cross[..., :-1]], -1)
            rest = concatenate([cross[..., :-1, None], cov[..., :-1, :-1]], -1)
            gain = fn.where(seen[..., None], column / variance[..., None], 0.0)
            means = concatenate([mean[..., None], means[..., :-1]], -1) + gain * (value - mean)[..., None]
            cov = concatenate([column[..., None, :], rest], -2) - gain[..., None] * column[..., None, :]
            return (means, cov), fn.where(seen, Normal(mean, fn.sqrt(variance)).log_density(value), 0.0)

        start = broadcast_to(x[..., order - 1 :: -1], (*stack, order)), np.zeros((*stack, order, order))
        rows = tuple(moveaxis(a, -1, 0) for a in (innovations, x[..., order:], present[..., order:]))
        return as_tensor(scan(step, start, rows)[1])

    def term_with_gaps(self, x: Tensor) -> Tensor:
        """Each series' log-density, with its NaN values integrated out."""
        first, later = self._around_gaps(x)
        return self.guarded(first.sum(-1) + later.sum(0))

    def steps_with_gaps(self, x: Tensor) -> Tensor:
        first, later = self._around_gaps(x)
        return self._joined(first, moveaxis(later, 0, -1))

    def _around_gaps(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The log-densities of the first values, and those of the later ones as `_filtered` gives them."""
        self.length(x.shape)
        present = x == x
        started = present[..., : self.order].all(-1)
        if not (started | ~present.any(-1)).all():
            raise ValueError(
                f"{type(self).__name__} needs the first {self.order} of its values to be present. Start the series "
                "later, or make it a prior and observe it with noise."
            )
        x = fn.where(present, x, 0.0)
        innovations = self._innovations(as_tensor(np.zeros(x.shape[-1] - self.order)))
        first = fn.where(started[..., None], self._first_log_densities(x), 0.0)
        return first, self._filtered(x, innovations, present)

    def imputed(self, rng: Random, x: Tensor) -> Tensor:
        """A simulation smoother, after Durbin and Koopman (2002): draw innovations, then correct them by the data.

        The correction is sigma^2 times the gradient of the filter's log-density, so no backward pass is written out.
        """
        present, later = x == x, np.arange(x.shape[-1]) >= self.order
        # First values for a series that has no data.
        fresh = self.standard_draw(rng, x.shape) if self.init_dist.proper else np.nan
        x = fn.where(present, x, fn.where(later, 0.0, fresh))
        innovations = self._innovations(rng.normal((*x.shape[:-1], x.shape[-1] - self.order)))
        slopes = gradient_at(lambda free: self._filtered(x, free, present).sum(), innovations)
        return self._propagated(x, innovations + self.sigma[..., None] ** 2 * slopes, present)


class GaussianRandomWalk(AR):
    """x[t] = x[t - 1] + Normal(mu, sigma) noise, from x[0] of law `init_dist`, by default Normal(0, 100).

    `steps` counts the later values; by default, the variable's shape does.
    """

    def __init__(
        self,
        mu: Operand = 0.0,
        sigma: Operand = 1.0,
        *,
        init_dist: Distribution | None = None,
        steps: int | None = None,
    ) -> None:
        self.intercept, self.weights = self.parameter("mu", mu), [as_tensor(1.0)]
        self.sigma = self.declare_scale(sigma, "tau", None)
        self._start(init_dist, steps)
