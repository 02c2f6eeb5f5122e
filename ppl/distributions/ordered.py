"""Independent values, given that they are in increasing order.

For unlike components, the probability of that order and the draws both come from each component's exact
probability in the cells of one grid. The two methods are our own.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.bounded import LogNormal
from ppl.distributions.categorical import choose, pick
from ppl.distributions.continuous import Normal
from ppl.distributions.inversion import REACH
from ppl.distributions.normal_order import log_normal_order
from ppl.distributions.restricted import Truncated, Wrapper
from ppl.distributions.supports import Increasing, Interval, WithAtoms
from ppl.expressions.graph.node import Shape, value_of
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to, diff, moveaxis
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special.functions import log_ndtr

QUANTILES = 24
"""How many of each component's quantiles divide the line into panels."""
HALVINGS = 3
"""How many times each panel is halved to give the cells."""
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
MOST_UNLIKE = 100
"""The grid's size grows as the square of the number of components."""


class Ordered(Wrapper):
    """Independent values of the continuous `dist` along the last axis, given that they increase.

    The density is the product of the components' densities, over the probability of their being in order. For
    identical components, it is the law of their sorted draws.
    """

    def __init__(self, dist: Distribution) -> None:
        inner = self.wrap(dist)
        if inner.discrete or isinstance(inner, WithAtoms):
            raise ValueError(f"Ordered needs a continuous distribution, not {dist!r}.")
        self.support = Increasing(Interval(inner.lower, inner.upper, inner.closed))
        self.event_shape = () if dist.shape[-1:] == (1,) else dist.shape[-1:]

    @property
    def batch_shape(self) -> Shape:
        return self.dist.shape[:-1]

    @property
    def shape(self) -> Shape:
        return self.dist.shape

    def conditions(self) -> Iterator[Tensor]:
        return (valid.all(-1) if valid.ndim else valid for valid in self.dist.conditions())

    def _identical(self) -> bool:
        values = [p.value for member in self.dist.family() for p in member.parameters.values()]
        return not self.event_shape or all(_same_along_last_axis(value) for value in values)

    def _length(self, shape: Shape) -> int:
        if not shape:
            raise ValueError("Ordered needs a vector. Give its length as shape=, or in the parameters.")
        return shape[-1]

    def log_density_anywhere(self, x: Tensor) -> Tensor:
        self._length(x.shape)
        return super().log_density_anywhere(x)

    def log_density(self, x: Tensor) -> Tensor:
        product = reductions.sum(self.dist.log_density(x) + np.zeros(x.shape[-1]), -1)
        if not self.proper:
            return product
        if self._identical():
            return product + math.lgamma(x.shape[-1] + 1)
        if all(node.constant for node in self.parameter_nodes()) and not self._has_grid():
            return product  # A constant changes no posterior. Having no draws marks it as left out.
        log_order = self._log_order
        if log_order.node.constant and not np.isfinite(value_of(log_order.node)).all():
            raise ValueError(f"The components of {self!r} are all but never in increasing order.")
        return fn.where(log_order > -np.inf, product - log_order, -np.inf)

    def _has_grid(self) -> bool:
        has_cdf = all(type(member).tails is not Distribution.tails for member in self.dist.family())
        return has_cdf and self.shape[-1] <= MOST_UNLIKE

    def _standard_means(self) -> Tensor | None:
        """If the components, or their logarithms, are normal with one scale: their means in units of it."""
        normal = self.dist.normal if type(self.dist) is LogNormal else self.dist
        if type(normal) is not Normal or not _same_along_last_axis(normal.sigma) or not self._has_grid():
            return None
        return broadcast_to(normal.mu / normal.sigma, self.shape)

    @functools.cached_property
    def _edges(self) -> Tensor:
        """The ends of the cells, (..., edge). They follow the parameters, but no exact result depends on them."""
        if not self._has_grid():
            raise ValueError(
                f"Ordered needs the probability that unlike components are in order, which takes a CDF and at most "
                f"{MOST_UNLIKE} components. Give them the same parameters, or add up positive steps with np.cumsum."
            )
        count, rank = self.shape[-1], len(self.shape)
        # Normal scores out to 30, closest in the middle. Golden-ratio offsets make similar components interleave.
        places = np.arange(QUANTILES).reshape(-1, *[1] * rank) + np.arange(count) * GOLDEN_RATIO % 1
        t = 2 * places / QUANTILES - 1
        scores = as_tensor(np.broadcast_to(12 * t + 18 * t**3, (QUANTILES, *self.shape)))
        # Panels are halved on the unconstrained scale, where a density has no pole at a bound.
        hull = Interval(*self.support.bounds())
        reach = REACH if hull.sides() else 1e300
        points = hull.unconstrain(self.dist.quantile(log_ndtr(scores), log_ndtr(-scores)))
        points = fn.stop_gradient(fn.clip(points, -reach, reach))
        ends = reductions.sort(moveaxis(points, 0, -1).reshape(*self.batch_shape, -1))
        panel, part = np.divmod(np.arange((ends.shape[-1] - 1) * 2**HALVINGS + 1), 2**HALVINGS)
        start, end = ends[..., panel], ends[..., np.minimum(panel + 1, ends.shape[-1] - 1)]
        return hull.constrain(start + (end - start) * (part / 2**HALVINGS))[0]

    @functools.cached_property
    def _masses(self) -> Tensor:
        """Each component's probability in each cell, (component, ..., cell)."""
        edges = moveaxis(self._edges, -1, 0)[..., None]
        below, above = (
            fn.exp(broadcast_to(t, (len(edges), *self.shape))) for t in self.dist.tails_anywhere(edges)
        )
        masses = fn.where(below[1:] < 0.5, diff(below, axis=0), -diff(above, axis=0))
        return moveaxis(moveaxis(fn.maximum(masses, 0.0), 0, -1), -2, 0)

    @functools.cached_property
    def _log_order(self) -> Tensor:
        """log P(X[0] < X[1] < ...), by the trapezoid rule on ever wider cells, and Romberg's extrapolation."""
        if (means := self._standard_means()) is not None:
            return log_normal_order(means)

        def step(last: Tensor, mass: Tensor) -> tuple[Tensor, None]:
            """`last` is the probability that the values so far are in order, with the last one in each cell."""
            return mass * (reductions.cumsum(last, -1) - last / 2), None

        masses, estimates = self._masses, []
        for _ in range(HALVINGS + 1):
            last = scan(step, masses[0], masses[1:])[0]
            estimates.append(fn.log(reductions.sum(last, -1)))
            masses = masses[..., :-1:2] + masses[..., 1::2]
        for level in range(1, HALVINGS + 1):
            estimates = [
                fine + (fine - wide) / (4**level - 1) for fine, wide in itertools.pairwise(estimates)
            ]
        return estimates[0]

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        count = self._length(shape)
        if self._identical():
            return reductions.sort(self.dist.draw(rng, shape))
        attempts = (30 + 2 * count, *shape[:-1])

        def forward(before: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
            return reductions.cumsum(mass * before, -1), mass * before

        def backward(following: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            weights, u = row
            totals = reductions.cumsum(weights, -1)
            cell = choose(weights, u * pick(totals, following) / totals[..., -1])
            return cell, cell

        # Draw the values given that their cells are in order. Rejecting those that are out of order within a cell
        # leaves the exact law, and most attempts succeed.
        weights = scan(forward, np.ones(self._masses.shape[1:]), self._masses)[1]
        top = np.full(attempts, weights.shape[-1] - 1)
        cells = moveaxis(
            scan(backward, top, (weights, rng.uniform((count, *attempts))), reverse=True)[1], 0, -1
        )
        lower, upper = (pick(self._edges[..., None, :], cells + side) for side in (0, 1))
        u = rng.uniform(lower.shape)
        values = Truncated(self.dist, lower, upper).quantile(fn.log(u), fn.log1p(-u))
        in_order = reductions.all(values[..., :-1] <= values[..., 1:], -1)
        chosen = pick(moveaxis(values, 0, -1), reductions.argmax(fn.astype(in_order, int), 0)[..., None])
        return fn.where(in_order.any(0)[..., None], chosen, np.nan)


def _same_along_last_axis(value: Tensor) -> bool:
    if value.shape[-1:] in ((), (1,)):
        return True
    if value.node.constant:
        return bool((value_of(value.node) == value_of(value.node)[..., :1]).all())
    first, *others = reductions.unstack(value)
    return all(other.node is first.node for other in others)
