"""What distributions of whole arrays share: a map from a simpler law, and draws of one part given the rest."""

from collections.abc import Iterator

import numpy as np

from ppl.distributions.base import Distribution, Standardized
from ppl.expressions.graph.node import Shape
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import broadcast_to, moveaxis
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.expressions.random import Random


class Mapped(Distribution):
    """`to_value(z)`, where the `standard_` methods describe z."""

    def to_value(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def to_standard(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def standard_log_density(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def standard_draw(self, rng: Random, shape: Shape) -> Tensor:
        return rng.normal(shape)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return self.to_value(self.standard_draw(rng, shape))

    def standardized(self) -> Standardized:
        return Standardized(_Standard(self), self.to_value, self.to_standard)


class _Standard(Distribution):
    """The law of z. Where the parameters are invalid, it too has no density."""

    def __init__(self, of: Mapped) -> None:
        self.of, self.support = of, of.support

    @property
    def event_ndim(self) -> int:
        return self.of.event_ndim

    def conditions(self) -> Iterator[Tensor]:
        return self.of.conditions()

    def log_density(self, x: Tensor) -> Tensor:
        return self.of.standard_log_density(x)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return self.of.standard_draw(rng, shape)


class Extensible(Distribution):
    """A distribution that can draw some elements of an event given the others, and so continue a series."""

    time_axis = -1

    def imputed(self, rng: Random, x: Tensor) -> Tensor:
        """x, with its NaN elements drawn given the others."""
        raise ValueError(f"{type(self).__name__} cannot fill gaps.")

    def continued(self, rng: Random, past: Tensor, shape: Shape) -> Tensor:
        """A draw of this shape, given that it starts with `past`."""
        whole, known = padded(past, shape, self.time_axis)
        return self.imputed(rng, fn.where(known, whole, np.nan))


def padded(past: Tensor, shape: Shape, axis: int) -> tuple[Tensor, Tensor]:
    """A series made longer by repeating its last step, and which steps are its own."""
    steps, count = np.arange(shape[axis]), past.shape[axis]
    whole = moveaxis(moveaxis(past, axis, -1)[..., np.minimum(steps, count - 1)], -1, axis)
    return broadcast_to(whole, shape), as_tensor((steps < count).reshape(-1, *[1] * (-1 - axis)))
