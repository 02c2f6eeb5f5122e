"""Where a distribution lives. The support picks the transform from the real numbers."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ppl.expressions import functions as fn
from ppl.expressions.bounds import bounds
from ppl.expressions.node import Shape, value_of
from ppl.expressions.tensor import Operand, Tensor, as_tensor
from ppl.native.memory import Array


class Support:
    """A set of values. Its `str` completes "must be ..."."""

    discrete = False
    event_ndim = 0

    def contains(self, x: Tensor) -> Tensor:
        """Whether each event is in the set. The result broadcasts to x's shape less the event's axes."""
        raise NotImplementedError

    def violations(self, data: Array) -> Array:
        """Which elements of the data are outside the set, whatever the latent variables are."""
        inside = self.contains(as_tensor(data)).node
        outside = value_of(inside) == 0 if inside.constant else np.zeros((), bool)
        return np.broadcast_to(outside.reshape(outside.shape + (1,) * self.event_ndim), data.shape)

    def bounds(self) -> tuple[float, float]:
        """Numbers between which every element lies, whatever the latent variables are."""
        return -math.inf, math.inf

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of the unconstrained value."""
        return shape

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """A value in the set, and an array that sums to the log-determinant of the map's Jacobian."""
        raise NotImplementedError

    def unconstrain(self, x: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Interval(Support):
    """The numbers from `lower` to `upper`. A bound is None, data (infinite in places) or an expression."""

    lower: Operand = None
    upper: Operand = None
    closed: bool = True

    def _sides(self) -> list[tuple[int, Tensor]]:
        """Each bound that binds anywhere, with 0 for the lower and 1 for the upper."""
        given = [
            (k, as_tensor(bound)) for k, bound in enumerate((self.lower, self.upper)) if bound is not None
        ]
        return [(k, b) for k, b in given if not (b.node.constant and np.isinf(value_of(b.node)).all())]

    def _inside(self, side: int, bound: Operand, x: Operand) -> Operand:
        small, large = (x, bound) if side else (bound, x)
        return small <= large if self.closed else small < large

    def contains(self, x: Tensor) -> Tensor:
        conditions = [self._inside(side, bound, x) for side, bound in self._sides()]
        if self.discrete and x.node.dtype == "float":
            conditions.append(fn.floor(x) == x)
        return functools.reduce(Tensor.__and__, conditions) if conditions else as_tensor(True)

    def violations(self, data: Array) -> Array:
        outside = np.floor(data) != data if self.discrete else np.zeros(data.shape, bool)
        for side, bound in self._sides():
            limit = value_of(bound.node) if bound.node.constant else bounds(bound.node)[side]
            outside = outside | ~self._inside(side, limit, data)
        return np.asarray(outside)

    def bounds(self) -> tuple[float, float]:
        limits = [-math.inf, math.inf]
        for side, bound in self._sides():
            limits[side] = bounds(bound.node)[side]
        return limits[0], limits[1]

    def _cases(self) -> list[tuple[Operand, Operand, Operand]]:
        """(where, lower, upper) for each combination of finite bounds that occurs."""
        sides = dict(self._sides())
        finite = [
            np.isfinite(value_of(sides[k].node))
            if k in sides and sides[k].node.constant
            else np.bool_(k in sides)
            for k in (0, 1)
        ]
        cases = []
        for wanted in ((True, True), (True, False), (False, True), (False, False)):
            if (mask := (finite[0] == wanted[0]) & (finite[1] == wanted[1])).any() or not mask.size:
                cases.append(
                    (mask, *(fn.where(finite[k], sides[k], k) if wanted[k] else None for k in (0, 1)))
                )
        return cases

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value, log_jacobian = free, as_tensor(0.0)
        for mask, lower, upper in self._cases():
            if lower is not None and upper is not None:
                inside = lower + (upper - lower) * fn.expit(free)
                inside = inside if inside.node.op is fn.expit(free).node.op else fn.minimum(inside, upper)
                slope = fn.log(upper - lower) - fn.softplus(free) - fn.softplus(-free)
            elif lower is not None or upper is not None:
                inside, slope = upper - fn.exp(free) if lower is None else lower + fn.exp(free), free
            else:
                continue
            value, log_jacobian = fn.where(mask, inside, value), fn.where(mask, slope, log_jacobian)
        return value, log_jacobian

    def unconstrain(self, x: Tensor) -> Tensor:
        free = x
        for mask, lower, upper in self._cases():
            logs = [fn.log(abs(x - bound)) for bound in (lower, upper) if bound is not None]
            if logs:
                free = fn.where(mask, logs[0] - logs[1] if len(logs) == 2 else logs[0], free)
        return free

    def __str__(self) -> str:
        words = ("at least", "at most") if self.closed else ("above", "below")
        limits = [
            f"{words[side]} {float(bound):g}"
            if bound.node.constant and not bound.shape
            else f"{words[side]} its {('lower', 'upper')[side]} bound"
            for side, bound in self._sides()
        ]
        noun = "a whole number" if self.discrete else "" if limits else "a finite number"
        return ", ".join(filter(None, (noun, " and ".join(limits))))


class Integers(Interval):
    """The whole numbers from `lower` to `upper`. Samplers see them as they are."""

    discrete = True

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        return free, as_tensor(0.0)

    def unconstrain(self, x: Tensor) -> Tensor:
        return x


real = Interval()
positive = Interval(0, closed=False)
nonnegative = Interval(0)
unit_interval = Interval(0, 1)
counts = Integers(0)
