"""Distributions of whole series. Each can be continued from its start, and gives its density step by step."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.continuous import Normal
from ppl.distributions.supports import Integers, Interval
from ppl.distributions.whitening import Extensible, Mapped, padded
from ppl.expressions import functions as fn
from ppl.expressions import reductions, shaping
from ppl.expressions.bodies import Body, tracer
from ppl.expressions.bounds import bounds
from ppl.expressions.gradient import gradient
from ppl.expressions.node import Node, Shape, substitute
from ppl.expressions.random import Random
from ppl.expressions.scan import Nested, filled, leaves, outline, scan
from ppl.expressions.shaping import broadcast_to, concatenate, moveaxis
from ppl.expressions.special import LOG_SQRT_2PI
from ppl.expressions.tensor import Operand, Tensor, as_tensor


class Series(Extensible):
    """One event is a whole series, whose length is the variable's. Subclasses write `step_densities`."""

    shortest = 1

    @property
    def event_ndim(self) -> int:
        return -self.time_axis

    def step_densities(self, x: Tensor) -> Tensor:
        """Each step's log-density given the earlier ones, along the last axis. It is -inf outside the support."""
        raise NotImplementedError

    def length(self, shape: Shape) -> int:
        if len(shape) < self.event_ndim or shape[self.time_axis] < self.shortest:
            raise ValueError(
                f"{type(self).__name__} needs a time axis of length {self.shortest} or more, but the shape is "
                f"{shape}. Give it with shape= or dims=."
            )
        return shape[self.time_axis]

    def supported(self, x: Tensor) -> Tensor:
        self.length(x.shape)
        return self.density(x)

    def density(self, x: Tensor) -> Tensor:
        return self.step_densities(x).sum(-1)

    def log_prob_by_step(self, x: Tensor) -> Tensor:
        return self.step_densities(x) + self.guarded(as_tensor(0.0))[..., None]


class AR(Series, Mapped):
    """x[t] = rho[0] x[t - 1] + rho[1] x[t - 2] + ... + Normal(0, sigma) noise, along the last axis.

    With `constant`, rho[0] is an intercept and the lags follow it. The first values, one for each lag, have
    the law `init_dist`, by default Normal(0, 100); ppl.Flat() conditions on them. `steps` counts the rest.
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
        self.sigma = self.spread(sigma, "tau", tau)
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

    def _first_densities(self, x: Tensor) -> Tensor:
        if not self._init_axes:
            return self.init_dist.log_prob(x[..., 0])[..., None]
        densities = self.init_dist.log_prob(x[..., : self.order])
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

    def step_densities(self, x: Tensor) -> Tensor:
        later = -0.5 * fn.square(self._noise(x)) - (fn.log(self.sigma) + LOG_SQRT_2PI)[..., None]
        return self._joined(self._first_densities(x), later)

    def standard_density(self, z: Tensor) -> Tensor:
        return self._joined(
            self._first_densities(z), -0.5 * fn.square(z[..., self.order :]) - LOG_SQRT_2PI
        ).sum(-1)

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        rest = rng.normal((*shape[:-1], self.length(shape) - self.order))
        first = self.init_dist.draw(rng, (*shape[:-1], *[self.order] * self._init_axes))
        return self._joined(first if self._init_axes else first[..., None], rest)

    def to_standard(self, x: Tensor) -> Tensor:
        return self._joined(x[..., : self.order], self._noise(x))

    def to_value(self, z: Tensor) -> Tensor:
        return self._pushed(z, self._pushes(z[..., self.order :]))

    def _pushes(self, noise: Tensor) -> Tensor:
        return self.intercept[..., None] + self.sigma[..., None] * noise

    def _pushed(self, x: Tensor, pushes: Tensor, present: Tensor | None = None) -> Tensor:
        """x's first values, then each later one from its push and its lags, unless it is `present` in x."""

        def step(lags: tuple[Tensor, ...], row: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], Tensor]:
            value = row[0]
            for weight, lag in reversed(list(zip(self.weights, lags))):  # The newest value is needed last.
                value = value + weight * lag
            value = value if present is None else fn.where(row[1], row[2], value)
            return (value, *lags[:-1]), value

        first = x[..., : self.order]
        rows = [pushes, *(() if present is None else (a[..., self.order :] for a in (present, x)))]
        rest = scan(step, tuple(reductions.unstack(first)[::-1]), tuple(moveaxis(a, -1, 0) for a in rows))[1]
        return self._joined(first, moveaxis(rest, 0, -1))

    def _filtered(self, x: Tensor, pushes: Tensor, present: Tensor) -> Tensor:
        """The log-density of the later values that are present, by Kalman's filter on the last few values."""
        stack, order = np.broadcast_shapes(x.shape[:-1], self.batch_shape), self.order
        weights = shaping.stack([broadcast_to(weight, stack) for weight in self.weights], -1)

        def step(
            state: tuple[Tensor, Tensor], row: tuple[Tensor, ...]
        ) -> tuple[tuple[Tensor, Tensor], Tensor]:
            (means, cov), (push, value, seen) = state, row
            cross = (cov * weights[..., None, :]).sum(-1)
            mean, variance = push + (weights * means).sum(-1), self.sigma**2 + (weights * cross).sum(-1)
            column = concatenate([variance[..., None], cross[..., :-1]], -1)
            rest = concatenate([cross[..., :-1, None], cov[..., :-1, :-1]], -1)
            gain = fn.where(seen[..., None], column / variance[..., None], 0.0)
            means = concatenate([mean[..., None], means[..., :-1]], -1) + gain * (value - mean)[..., None]
            cov = concatenate([column[..., None, :], rest], -2) - gain[..., None] * column[..., None, :]
            return (means, cov), fn.where(seen, Normal(mean, fn.sqrt(variance)).density(value), 0.0)

        start = broadcast_to(x[..., order - 1 :: -1], (*stack, order)), np.zeros((*stack, order, order))
        rows = tuple(moveaxis(a, -1, 0) for a in (pushes, x[..., order:], present[..., order:]))
        return as_tensor(scan(step, start, rows)[1]).sum(0)

    def log_prob_present(self, x: Tensor) -> Tensor:
        """Each series' log-density, with its NaN values integrated out."""
        self.length(x.shape)
        present = x == x
        started = present[..., : self.order].all(-1)
        if not (started | ~present.any(-1)).all():
            raise ValueError(
                f"{type(self).__name__} needs the first {self.order} of its values to be present. Start the series "
                "later, or make it a prior and observe it with noise."
            )
        x = fn.where(present, x, 0.0)
        pushes = self._pushes(as_tensor(np.zeros(x.shape[-1] - self.order)))
        first = fn.where(started, self._first_densities(x).sum(-1), 0.0)
        return self.guarded(first + self._filtered(x, pushes, present))

    def imputed(self, rng: Random, x: Tensor) -> Tensor:
        """In a Gaussian model, the conditional mean under pushes with fresh noise is a conditional draw.

        A push's conditional mean exceeds its own by sigma^2 times the log-density's slope, which spares a smoother.
        """
        present, later = x == x, np.arange(x.shape[-1]) >= self.order
        fresh = (
            self.standard_draw(rng, x.shape) if self.init_dist.proper else np.nan
        )  # For a series with no data.
        x = fn.where(present, x, fn.where(later, 0.0, fresh))
        pushes = self._pushes(rng.normal((*x.shape[:-1], x.shape[-1] - self.order)))
        free = tracer(pushes.shape)
        slopes = gradient(self._filtered(x, Tensor(free), present).sum().node, [free])
        moves = self.sigma[..., None] ** 2 * Tensor(substitute(slopes, {free: pushes.node})[0])
        return self._pushed(x, pushes + moves, present)


class GaussianRandomWalk(AR):
    """x[t] = x[t - 1] + Normal(mu, sigma) noise, from x[0] of law `init_dist`, by default Normal(0, 100)."""

    def __init__(
        self,
        mu: Operand = 0.0,
        sigma: Operand = 1.0,
        *,
        init_dist: Distribution | None = None,
        steps: int | None = None,
    ) -> None:
        self.intercept, self.weights = self.parameter("mu", mu), [as_tensor(1.0)]
        self.sigma = self.spread(sigma, "tau", None)
        self._start(init_dist, steps)


class Recursive(Series):
    """A series whose next value has the distribution `law(state)`, and then makes the state `update(state, y)`.

    The state starts as `init`: an array, or a tuple or dict of them. Time is the first axis. With `xs`, both
    functions take its current row as a further argument. They are traced once, as in `ppl.scan`.
    """

    def __init__(
        self, law: Callable[..., Distribution], update: Callable[..., Nested], init: Nested, xs: Nested = None
    ) -> None:
        self.firsts, self.arrays = leaves(init, "init of Recursive"), leaves(xs, "xs of Recursive")
        if len({array.shape[:1] for array in self.arrays}) > 1 or not all(
            array.shape for array in self.arrays
        ):
            raise ValueError(
                f"Recursive's xs must have one length along the first axis, but have {outline(xs)}."
            )
        states = [tracer(first.shape) for first in self.firsts]
        rows = [tracer(array.shape[1:], array.dtype, bounds(array)) for array in self.arrays]
        state, row = filled(init, iter(states)), [] if xs is None else [filled(xs, iter(rows))]
        self.law = law(state, *row)
        if not isinstance(self.law, Distribution):
            raise TypeError(f"Recursive's law must return a distribution, not {self.law!r}.")
        support = self.support = self.law.support
        self.value = tracer(self.law.shape, "int" if support.discrete else "float", support.bounds())
        following = update(state, Tensor(self.value), *row)
        if outline(following) != outline(init):
            raise ValueError(
                f"Recursive's update returns shape {outline(following)}, but init has {outline(init)}."
            )
        self.tracers, self.followings = [*states, *rows, self.value], leaves(following, "state of Recursive")
        self.term = self.law.log_prob(Tensor(self.value)).sum().node
        outside = Body.closing(self.tracers, [self.term, *self.followings])[1]
        for k, node in enumerate([*self.firsts, *self.arrays, *outside]):
            self.parameter(f"input {k}", Tensor(node), event_ndim=len(node.shape))
        self.event_shape = (*(self.arrays[0].shape[:1] if self.arrays else ()), *self.law.shape)
        self.time_axis = -1 - len(self.law.shape)
        if isinstance(support, Interval) and not all(bound.node.constant for _, bound in support.sides()):
            self.support = (Integers if support.discrete else Interval)(*support.bounds())

    def check(self) -> None:
        super().check()
        self.law.check()

    def _run(self, emit: Callable[[Callable[[Node], Tensor], Any], tuple[Tensor, Tensor]], xs: Any) -> Tensor:
        """Scan. `emit` gives a step's value and its output, from `xs` and a way to put the law in that step."""

        def step(state: tuple[Tensor, ...], x: Any) -> tuple[tuple[Tensor, ...], Tensor]:
            known = dict(zip(self.tracers, [leaf.node for leaf in (*state, *x[0])]))
            value, output = emit(lambda node: Tensor(substitute([node], known)[0]), x[1])
            results = substitute([*self.followings, output.node], {**known, self.value: value.node})
            return tuple(map(Tensor, results[:-1])), Tensor(results[-1])

        return as_tensor(scan(step, tuple(self.firsts), (tuple(self.arrays), xs))[1])

    def _require_one(self, shape: Shape) -> int:
        if len(shape) > self.event_ndim:
            raise ValueError(
                f"Recursive's law has shape {self.law.shape}, so the series needs that after its time axis, "
                f"but has shape {shape}. For several series, give the state an element for each."
            )
        return self.length(shape)

    def step_densities(self, x: Tensor) -> Tensor:
        self._require_one(x.shape)
        return self._run(lambda _, value: (value, Tensor(self.term)), x)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return self._drawn(rng, broadcast_to(0, shape), as_tensor(np.zeros(self._require_one(shape), bool)))

    def continued(self, rng: Random, past: Tensor, shape: Shape) -> Tensor:
        whole, known = padded(past, shape, self.time_axis)
        return self._drawn(rng, whole, known.ravel())

    def _drawn(self, rng: Random, whole: Tensor, known: Tensor) -> Tensor:
        def emit(here: Callable[[Node], Tensor], x: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            value = fn.where(x[1], x[0], here(self.law.draw(rng, self.law.shape).node))
            return value, value + self.law.guarded(as_tensor(0), math.nan).sum()

        return self._run(emit, (whole, known))

    def __repr__(self) -> str:
        return f"Recursive({type(self.law).__name__})"
