"""One event made of several independent values."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ppl.distributions.base import Distribution, throughout
from ppl.distributions.supports import Support
from ppl.expressions.graph.node import Shape
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.axes import Axes
from ppl.expressions.numpy_api.reductions import unstack
from ppl.expressions.numpy_api.shaping import broadcast_to, stack
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.random import Random
from ppl.native.memory import Array


@dataclass(frozen=True, eq=False)
class _Columns(Support):
    """Vectors whose elements each have a support of their own."""

    parts: Sequence[Support]
    discrete: bool = False
    event_ndim = 1

    def contains(self, x: Tensor) -> Tensor:
        return functools.reduce(
            Tensor.__and__, [s.contains(column) for s, column in zip(self.parts, unstack(x))]
        )

    def violations(self, data: Array) -> Array:
        return np.stack([s.violations(data[..., k]) for k, s in enumerate(self.parts)], -1)

    def bounds(self) -> tuple[float, float]:
        lows, highs = zip(*(support.bounds() for support in self.parts))
        return min(lows), max(highs)

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        raise ValueError(
            "Independent of a list describes data. Declare a prior for each of its distributions."
        )

    def __str__(self) -> str:
        return "; ".join(f"{support} in column {k}" for k, support in enumerate(self.parts))


class Independent(Distribution):
    """Independent values that count as one event: for a mixture, a hidden state or `log_likelihood`.

    `dist` is a distribution, whose last `ndims` axes join its event, or a list with one for each last index.
    """

    def __init__(self, dist: Distribution | Sequence[Distribution], ndims: int = 1) -> None:
        self.listed = isinstance(dist, Sequence)
        self.parts: list[Distribution] = list(dist) if isinstance(dist, Sequence) else [dist]
        if not self.parts or not all(isinstance(part, Distribution) for part in self.parts):
            raise TypeError(f"Independent takes a distribution or a list of them, not {dist!r}.")
        if not isinstance(ndims, int | np.integer) or ndims < 1:
            raise ValueError(f"Independent's ndims must be a whole number of at least 1, not {ndims!r}.")
        self.ndims, self.proper = int(ndims), all(part.proper for part in self.parts)
        if not self.listed:
            self.support = self.parts[0].support
            lengths = self.parts[0].shape[-self.event_ndim :]
            known = len(lengths) == self.event_ndim and 1 not in lengths
            self.event_shape = lengths if known else self.parts[0].event_shape
        elif ndims > 1 or any(part.event_ndim for part in self.parts):
            raise ValueError("Independent of a list takes distributions of single numbers, and no ndims.")
        else:
            supports = [part.support for part in self.parts]
            self.support = _Columns(supports, all(support.discrete for support in supports))
            self.event_shape = (len(self.parts),)

    def components(self) -> list[Distribution]:
        return self.parts

    @property
    def event_ndim(self) -> int:
        return self.ndims + self.parts[0].event_ndim

    @property
    def batch_shape(self) -> Shape:
        return super().batch_shape if self.listed else self.parts[0].batch_shape[: -self.ndims]

    @property
    def shape(self) -> Shape:
        return super().shape if self.listed else self.parts[0].shape

    def parameter_axes(self) -> Iterator[tuple[str, Axes]]:
        for part in self.parts:
            yield from ((name, (*axes, *[None] * self.listed)) for name, axes in part.parameter_axes())

    def conditions(self) -> Iterator[Tensor]:
        for part in self.parts:
            yield from (throughout(valid, 0 if self.listed else self.ndims) for valid in part.conditions())

    def _summed(self, x: Tensor, gaps: bool) -> Tensor:
        """Each event's log-density. With `gaps`, values that are NaN are left out."""
        if x.ndim < self.event_ndim:
            raise ValueError(
                f"Independent needs {self.event_ndim} axes for an event, but the shape is {x.shape}."
            )
        terms = []
        for part, values in zip(self.parts, unstack(x) if self.listed else [x]):
            if gaps and part.event_ndim:
                raise ValueError(
                    "Independent can leave out single values, but not parts of vectors or series."
                )
            present = values == values if gaps else True
            term = fn.where(present, part.log_density_anywhere(fn.where(present, values, 0)), 0.0)
            events = values.shape[: values.ndim - part.event_ndim]
            terms.append(broadcast_to(term, np.broadcast_shapes(events, part.batch_shape)))
        return functools.reduce(fn.add, terms) if self.listed else terms[0].sum(tuple(range(-self.ndims, 0)))

    def log_density(self, x: Tensor) -> Tensor:
        return self._summed(x, gaps=False)

    log_density_anywhere = log_density

    def term_with_gaps(self, x: Tensor) -> Tensor:
        return self.guarded(self._summed(x, gaps=True))

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        if self.listed:
            return stack([broadcast_to(part.draw(rng, shape[:-1]), shape[:-1]) for part in self.parts], -1)
        return self.parts[0].draw(rng, shape)

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        if self.listed:
            return super().draw_unconstrained(rng, shape)
        return self.parts[0].draw_unconstrained(rng, shape)

    def imputed(self, rng: Random, x: Tensor) -> Tensor:
        return fn.where(x == x, x, self.draw(rng, x.shape))
