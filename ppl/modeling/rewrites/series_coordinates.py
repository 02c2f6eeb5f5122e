"""Learnt coordinates for a random walk or an autoregression.

A backward information filter carries the sites of the later steps to each step, whose z is then standardised given the
earlier ones. Unlike a factorisation of the banded precision matrix, that stays accurate as the noise vanishes.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppl.distributions.supports import Interval
from ppl.expressions.graph.node import Node
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate, moveaxis
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.modeling.rewrites.coordinates import Affine, Coordinates, Placed
from ppl.modeling.rewrites.first_order import NOISE, PRECISION, PULL, SD, X, first_order


class _Steps(NamedTuple):
    """Given the earlier values, a step's standardised noise is `mean - pulls . lags + sd * z`."""

    mean: Tensor
    pulls: list[Tensor]
    sd: Tensor
    log_sd: Tensor


@dataclass(frozen=True, eq=False)
class Autoregressive(Coordinates):
    """y = outer(x), where x[t] = weights . (x[t - 1], x[t - 2], ...) + inner(u)[t] along the last axis.

    The first values, one for each weight, have no lags.
    """

    inner: Affine
    weights: Sequence[Tensor]
    series: Node
    """The model's own expression for x."""

    @property
    def first_site(self) -> tuple[float, float]:
        return 1.0, 0.0  # With h = 0, explosive weights would overflow at a random start.

    def scales(self) -> list[Tensor]:
        return [self.inner.scale, *self.weights, self.outer.scale]

    def tensors(self) -> list[Tensor]:
        return [*super().tensors(), self.inner.offset]

    @functools.cached_property
    def _weights(self) -> list[Tensor]:
        """For each step."""
        later = np.arange(self.shape[-1]) >= len(self.weights)
        weights = [weight[..., None] if weight.ndim else weight for weight in self.weights]
        return weights if len(weights) == 1 else [weight * later for weight in weights]

    def _terms(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The site's h and b on x, and the mean and the scale of what each step adds."""
        (offset, scale), (drift, noise) = self.outer, self.inner.after(self.prior)
        return self.h * fn.square(scale), scale * (self.b - self.h * offset), drift, noise

    def _first_order(self, z: Tensor) -> Tensor:
        h, b, drift, noise = self._terms()
        return first_order(h, b, self._weights[0], drift, noise, z)

    @functools.cached_property
    def _steps(self) -> _Steps:
        (own_h, own_b, drift, noise), weights = self._terms(), self._weights
        cross: list[Tensor] = []
        if len(weights) == 1:
            rows = self._first_order(as_tensor(np.zeros(self.shape)))
            h, pull = rows[PRECISION], rows[PULL]
        else:
            h, b, *cross = _filtered(own_h, own_b, drift, fn.square(noise), weights)
            pull = b - h * drift
        log_sd = -0.5 * fn.log(1 + fn.square(noise) * h)
        gain = noise * fn.square(fn.exp(log_sd))
        pulls = [h * w + v for w, v in zip(weights, cross)] + [h * weights[-1]]
        return _Steps(gain * pull, [gain * own for own in pulls], fn.exp(log_sd), log_sd)

    def place(self, z: Tensor) -> Placed:
        if len(self.weights) == 1:
            rows = self._first_order(z)
            x, noise, log_sd = rows[X], rows[NOISE], fn.log(rows[SD])
        else:
            steps, innovation = self._steps, self.inner.after(self.prior)
            own = steps.mean + steps.sd * z
            weights = [w - innovation.scale * pull for w, pull in zip(self._weights, steps.pulls)]
            x = _recursion(weights, innovation(own))
            noise, log_sd = own - _on_lags(steps.pulls, x), steps.log_sd
        return Placed(
            self.prior(noise), self.outer(x), log_sd + fn.log(self.prior.scale), {self.series: x.node}
        )

    def _standardised(self, free: Tensor, x: Tensor) -> Tensor:
        steps = self._steps
        return (self.prior.inverse(free) - steps.mean + _on_lags(steps.pulls, x)) / steps.sd

    def to_coordinates(self, free: Tensor) -> Tensor:
        return self._standardised(free, _recursion(self._weights, self.inner(free)))

    def from_effect(self, effect: Tensor) -> tuple[Tensor, Tensor]:
        x = self.outer.inverse(effect)
        free = self.inner.inverse(x - _on_lags(self._weights, x))
        return free, self._standardised(free, x)

    def start(self, noise: Tensor) -> Tensor:
        return self.from_effect(self.outer(noise))[1]


@dataclass(frozen=True, eq=False)
class BoundedStart(Autoregressive):
    """The first values lie in an interval. Each is standardised under the filter's Gaussian for it, cut to that."""

    interval: Interval

    def _head(self, x: Tensor) -> Tensor:
        return broadcast_to(x, self.shape)[..., : len(self.weights)]

    def _with_head(self, head: Tensor, x: Tensor) -> Tensor:
        return concatenate([head, broadcast_to(x, self.shape)[..., len(self.weights) :]], -1)

    def _maps(self, head: Tensor) -> tuple[Affine, Affine]:
        """For each first value given the earlier ones: from the filter's z to it, and from z to its free form."""
        steps, prior = self._steps, Affine(*map(self._head, self.prior))
        mean = self._head(steps.mean) - _on_lags([*map(self._head, steps.pulls)], head)
        gaussian = prior.after(Affine(mean, self._head(steps.sd)))
        return gaussian, Affine(*self.interval.free_location_and_scale(*gaussian))

    def place(self, z: Tensor) -> Placed:
        head = as_tensor(np.zeros(self._head(z).shape))
        for _ in self.weights:  # Each pass gets one more of the first values right.
            gaussian, to_free = self._maps(head)
            head = self.interval.constrain(free := to_free(self._head(z)))[0]
        placed = super().place(self._with_head(gaussian.inverse(head), z))
        x = self._with_head(head, Tensor(placed.known[self.series]))  # Rounding must not leave the interval.
        return Placed(
            self._with_head(free, placed.free),
            self.outer(x),
            self._with_head(fn.log(to_free.scale), placed.log_jacobian),
            {self.series: x.node},
        )

    def to_coordinates(self, free: Tensor) -> Tensor:
        head = self.interval.constrain(self._head(free))[0]
        z = super().to_coordinates(self._with_head(head, free))
        return self._with_head(self._maps(head)[1].inverse(self._head(free)), z)

    def from_effect(self, effect: Tensor) -> tuple[Tensor, Tensor]:
        standard, z = super().from_effect(effect)
        free = self.interval.unconstrain(head := self._head(standard))
        return self._with_head(free, standard), self._with_head(self._maps(head)[1].inverse(free), z)

    def start(self, noise: Tensor) -> Tensor:
        return super().start(self._with_head(self.interval.constrain(self._head(noise))[0], noise))


def _on_lags(weights: Sequence[Tensor], x: Tensor) -> Tensor:
    padded = concatenate([np.zeros((*x.shape[:-1], order := len(weights))), x], -1)
    return functools.reduce(fn.add, [w * padded[..., order - lag : -lag] for lag, w in enumerate(weights, 1)])


def _recursion(weights: Sequence[Tensor], innovations: Tensor) -> Tensor:
    def step(lags: Sequence[Tensor], row: Sequence[Tensor]) -> Any:
        value = row[0]
        for weight, lag in reversed(list(zip(row[1:], lags))):  # The newest value is needed last.
            value = value + weight * lag
        return (value, *lags[:-1]), (value,)

    return _along_time(step, len(weights), [innovations, *weights])[0]


def _filtered(
    h: Tensor, b: Tensor, drift: Tensor, variance: Tensor, weights: Sequence[Tensor]
) -> list[Tensor]:
    """What the sites from each step on say of its value: h, b, and its precision with each lag but the last."""
    order = len(weights)
    pairs = [(i, j) for i in range(order) for j in range(i, order)]

    def step(state: Sequence[Tensor], row: Sequence[Tensor]) -> Any:
        # The state is a site on this value and its lags. Integrating the value out gives one on the lags.
        matrix, vector = dict(zip(pairs, state)), state[len(pairs) :]
        h, b, (drift, variance, *w) = matrix[0, 0] + row[0], vector[0] + row[1], row[2:]
        cross, shrink = [matrix[0, j] for j in range(1, order)], 1 / (1 + variance * h)
        pulls = [shrink * own for own in cross]
        gains = [shrink * h * weight + pull for weight, pull in zip(w, pulls)] + [shrink * h * w[-1]]
        entries = {(i, j): gains[i] * w[j] for i, j in pairs}
        linear = [shrink * b * weight - drift * gain for weight, gain in zip(w, gains)]
        for i in range(order - 1):
            linear[i] += vector[i + 1] - variance * b * pulls[i]
            for j in range(i, order - 1):
                entries[i, j] += (w[i] - variance * cross[i]) * pulls[j] + matrix[i + 1, j + 1]
        return (*entries.values(), *linear), (h, b, *cross)

    return _along_time(step, len(pairs) + order, [h, b, drift, variance, *weights], reverse=True)


def _along_time(
    step: Callable[..., Any], carries: int, arrays: Sequence[Tensor], reverse: bool = False
) -> list[Tensor]:
    """The outputs of a scan along the last axis, whose carries start at zero."""
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    rows = tuple(moveaxis(broadcast_to(array, shape), -1, 0) for array in arrays)
    outputs = scan(step, (np.zeros(shape[:-1]),) * carries, rows, reverse=reverse)[1]
    return [moveaxis(x, 0, -1) for x in outputs]
