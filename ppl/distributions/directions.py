"""Uniform directions: the measures on the sites of XY, Heisenberg and O(n) models."""

import math

import numpy as np

from ppl.distributions import supports
from ppl.distributions.base import Distribution
from ppl.distributions.supports import Support
from ppl.expressions.graph.data import first
from ppl.expressions.graph.node import Shape
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Operand, Tensor
from ppl.expressions.random import Random
from ppl.native.memory import Array

TOLERANCE = 1e-5
"""How far from 1 a unit vector's squared length may be, which allows for data in single precision."""


def _squared_length(x: Tensor) -> Tensor:
    return reductions.sum(fn.square(x), -1)


def components(free: Tensor) -> list[Tensor]:
    """Those of the `direction`, each as an array of its own."""
    inverse = 1 / fn.sqrt(_squared_length(free))
    return [part * inverse for part in reductions.unstack(free)]


def direction(free: Tensor) -> Tensor:
    """Vectors along the last axis, scaled to length 1."""
    return free * (1 / fn.sqrt(_squared_length(free)))[..., None]


class UnitVectors(Support):
    """Each is held as the direction of a point, whose squared radius is Gamma and independent of it, as an angle is."""

    event_ndim = 1

    def contains(self, x: Tensor) -> Tensor:
        return abs(_squared_length(x) - 1) <= TOLERANCE

    def fault(self, bad: Array, data: Array) -> str:
        return f"has a vector of length {first(bad[..., 0], np.linalg.norm(data, axis=-1))}"

    def bounds(self) -> tuple[float, float]:
        return -1.0, 1.0

    def is_surface(self, shape: Shape) -> bool:
        return True

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        n = free.shape[-1]
        return direction(free), supports.radial_log_density(
            _squared_length(free), n, supports.Circle.SHAPE + n / 2
        )

    def unconstrain(self, x: Tensor) -> Tensor:
        return x

    def unconstrain_draw(self, x: Tensor, rng: Random) -> Tensor:
        a = supports.Circle.SHAPE + x.shape[-1] / 2
        return x * fn.sqrt(rng.gamma(a, (*x.shape[:-1], 1)) / a)

    def stable_forms(self, x: Tensor, free: Tensor) -> dict[Tensor, Operand]:
        return {self.contains(x): True}

    def __str__(self) -> str:
        return "a unit vector along the last axis"


class Circle(Distribution):
    """A uniform angle, from -pi to pi. As the `values` of a field, it makes XY spins."""

    support = supports.circle

    def log_density(self, x: Tensor) -> Tensor:
        return broadcast_to(-math.log(math.tau), x.shape)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return math.tau * rng.uniform(shape) - math.pi


class Sphere(Distribution):
    """A uniform unit vector of `n` components, along a last axis. On a field, 3 makes Heisenberg spins."""

    support = UnitVectors()

    def __init__(self, n: int = 3) -> None:
        if not isinstance(n, int | np.integer) or n < 2:
            raise ValueError(
                f"Sphere takes the number of components, a whole number from 2: got {n!r}. For Ising spins, "
                "write values=(-1, 1)."
            )
        self.event_shape = (int(n),)

    def log_density(self, x: Tensor) -> Tensor:
        half = self.event_shape[0] / 2
        return broadcast_to(math.lgamma(half) - half * math.log(math.pi) - math.log(2), x.shape[:-1])

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return direction(rng.normal(shape))

    def __repr__(self) -> str:
        return f"Sphere({self.event_shape[0]})"
