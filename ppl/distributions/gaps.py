"""The law of the entries that an array of data lacks, given those that it has."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.supports import Compositions, Increasing, Interval, Support, WithAtoms, real
from ppl.expressions.graph import movement
from ppl.expressions.graph.node import Node, Shape, const
from ppl.expressions.graph.rowwise import at_rows
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.native.memory import Array


def partly_missing(absent: Array, event_ndim: int) -> Array:
    """Which events have both gaps and values."""
    event = tuple(range(-event_ndim, 0))
    return np.asarray(absent.any(event) & ~absent.all(event))


class Gaps(Distribution):
    """The NaN entries of `data`, which are observations of the variable `source` with the law `dist`.

    Its density is p(missing | present). The likelihood's is p(present), so each of the two is normalised.
    Whole events lie along a first axis. If some event is only partly missing, all the gaps make one vector.
    """

    def __init__(self, dist: Distribution, data: Array, source: Node) -> None:
        if isinstance(dist.support, WithAtoms):
            raise ValueError(
                f"{type(dist).__name__} has both point masses and a density, so no sampler can move its missing "
                "values. Use missing='omit', and ppl.predict will draw them."
            )
        self.dist: Any = dist
        self.data, self.source, self.proper = data, source, dist.proper
        self.absent = np.isnan(data)
        self.joint = bool(partly_missing(self.absent, dist.event_ndim).any())
        self.rank = data.ndim - (0 if self.joint else dist.event_ndim)
        """How many first axes of the data are replaced by the one along which the gaps lie."""
        self.rows = np.flatnonzero(self.absent.all(tuple(range(self.rank, data.ndim))))
        self.event_shape = self.rows.shape if self.joint else data.shape[self.rank :]
        of_elements = isinstance(dist.support, Interval)
        self.support = real if self.joint and not of_elements else self._at_gaps(dist.support)

    @property
    def batch_shape(self) -> Shape:
        return () if self.joint else self.rows.shape

    def components(self) -> list[Distribution]:
        return [self.dist]

    def parameter_nodes(self) -> list[Node]:
        return [*super().parameter_nodes(), self.source]

    def conditions(self) -> Iterator[Tensor]:
        return (valid.all() for valid in self.dist.conditions())

    def picked(self, whole: Tensor) -> Tensor:
        """The part of an array that lies in the gaps."""
        return whole.reshape(-1, *whole.shape[self.rank :])[self.rows]

    def completed(self, x: Tensor, present: Tensor) -> Tensor:
        """An array with x in the gaps, and `present` elsewhere."""
        places = np.maximum(np.cumsum(self.absent) - 1, 0).reshape(self.absent.shape)
        # The inner `where` turns the NaN of data into a number, so that the graph shows the result's range.
        filler = np.clip(0, *self.dist.support.bounds()).astype(present.node.dtype)
        return fn.where(
            self.absent, Tensor(movement.take(x.node, const(places))), fn.where(self.absent, filler, present)
        )

    def _at_gaps(self, support: Support) -> Support:
        def cut(bound: Operand, shape: Shape = self.data.shape) -> Operand:
            same_for_all = bound is None or not as_tensor(bound).shape
            return bound if same_for_all else self.picked(broadcast_to(bound, shape))

        match support:
            case Interval():
                return dataclasses.replace(support, lower=cut(support.lower), upper=cut(support.upper))
            case Increasing():
                return Increasing(self._at_gaps(support.within))  # type: ignore[arg-type]
            case Compositions():
                return Compositions(cut(support.total, self.data.shape[:-1]))
        return support

    def _observed(self) -> Tensor:
        return Tensor(const(self.data, self.source.dtype))

    def term(self, x: Tensor) -> Tensor:
        whole = self.dist.term(self.completed(x, self._observed()))
        if self.joint:
            return as_tensor((whole - self.dist.term_with_gaps(self._observed())).sum())
        return Tensor(at_rows(whole.node, self.rows))

    log_density = term

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        if self.joint:
            return self.picked(self.dist.imputed(rng, self._observed()))
        return self.picked(self.dist.draw(rng, self.data.shape))

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        if self.joint:
            return super().draw_unconstrained(rng, shape)
        return self.picked(self.dist.draw_unconstrained(rng, self.data.shape))
