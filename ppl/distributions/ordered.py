"""Independent values, given that they are in increasing order."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ppl.distributions.base import Distribution, throughout
from ppl.distributions.bounded import LogNormal
from ppl.distributions.continuous import Normal
from ppl.distributions.normal_order import log_normal_order
from ppl.distributions.order_grid import OrderGrid
from ppl.distributions.restricted import Wrapper
from ppl.distributions.supports import Increasing, Interval, WithAtoms
from ppl.expressions.graph.node import Shape, value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.random import Random

MOST_UNLIKE = 100
"""The work on the grid grows as the square of the number of components."""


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
        return (throughout(valid, 1) for valid in self.dist.conditions())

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
    def _grid(self) -> OrderGrid:
        if not self._has_grid():
            raise ValueError(
                f"Ordered needs the probability that unlike components are in order, which takes a CDF and at most "
                f"{MOST_UNLIKE} components. Give them the same parameters, or add up positive steps with np.cumsum."
            )
        return OrderGrid(self.dist)

    @functools.cached_property
    def _log_order(self) -> Tensor:
        """log P(X[0] < X[1] < ...)."""
        means = self._standard_means()
        return self._grid.log_probability() if means is None else log_normal_order(means)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        self._length(shape)
        return (
            reductions.sort(self.dist.draw(rng, shape)) if self._identical() else self._grid.draw(rng, shape)
        )


def _same_along_last_axis(value: Tensor) -> bool:
    if value.shape[-1:] in ((), (1,)):
        return True
    if value.node.constant:
        return bool((value_of(value.node) == value_of(value.node)[..., :1]).all())
    first, *others = reductions.unstack(value)
    return all(other.node is first.node for other in others)
