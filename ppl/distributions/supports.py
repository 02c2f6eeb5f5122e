"""Where a distribution lives. The support picks the transform from the real numbers."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.data import first
from ppl.expressions.graph.node import Shape, is_number, value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate, diff, stack
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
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

    def fault(self, bad: Array, data: Array) -> str:
        """What is wrong with the data, to follow "but"."""
        return f"is {first(bad, data)}"

    def bounds(self) -> tuple[float, float]:
        """Numbers between which every element lies, whatever the latent variables are."""
        return -math.inf, math.inf

    def free_shape(self, shape: Shape) -> Shape:
        """The shape of the unconstrained value."""
        return shape

    def is_surface(self, shape: Shape) -> bool:
        """Whether the set has fewer dimensions than its values have elements, as a simplex does."""
        return math.prod(self.free_shape(shape)) < math.prod(shape)

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """A value in the set, and an array that sums to the log-determinant of the map's Jacobian."""
        raise NotImplementedError

    def unconstrain(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def unconstrain_draw(self, x: Tensor, rng: Random) -> Tensor:
        """A draw on the unconstrained scale, from one on the user's. Extra coordinates are drawn afresh."""
        return self.unconstrain(x)

    def stable_forms(self, x: Tensor, free: Tensor) -> dict[Tensor, Operand]:
        """Expressions in x, each with an equal one in `free` that stays accurate where x rounds to an edge."""
        return {}


@dataclass(frozen=True, eq=False)
class Interval(Support):
    """The numbers from `lower` to `upper`. A bound is None, data (infinite in places) or an expression."""

    lower: Operand = None
    upper: Operand = None
    closed: bool | tuple[bool, bool] = True  # Whether the bounds belong to it, or each of them.

    def _closed(self, side: int) -> bool:
        return self.closed[side] if isinstance(self.closed, tuple) else self.closed

    def sides(self) -> list[tuple[int, Tensor]]:
        """Each bound that binds anywhere, with 0 for the lower and 1 for the upper."""
        given = [
            (k, as_tensor(bound)) for k, bound in enumerate((self.lower, self.upper)) if bound is not None
        ]
        return [(k, b) for k, b in given if not (b.node.constant and np.isinf(value_of(b.node)).all())]

    def _inside(self, side: int, bound: Operand, x: Operand) -> Operand:
        small, large = (x, bound) if side else (bound, x)
        return small <= large if self._closed(side) else small < large

    def contains(self, x: Tensor) -> Tensor:
        conditions = [self._inside(side, bound, x) for side, bound in self.sides()]
        if self.discrete and x.node.dtype == "float":
            conditions.append(fn.floor(x) == x)
        return functools.reduce(Tensor.__and__, conditions) if conditions else as_tensor(True)

    def violations(self, data: Array) -> Array:
        outside = np.floor(data) != data if self.discrete else np.zeros(data.shape, bool)
        for side, bound in self.sides():
            limit = value_of(bound.node) if bound.node.constant else bounds(bound.node)[side]
            outside = outside | ~self._inside(side, limit, data)
        return np.asarray(outside)

    def bounds(self) -> tuple[float, float]:
        limits = [-math.inf, math.inf]
        for side, bound in self.sides():
            limits[side] = bounds(bound.node)[side]
        return limits[0], limits[1]

    def limits(self) -> tuple[Tensor | None, Tensor | None]:
        """The lower and the upper bound, or None for one that binds nowhere."""
        sides = dict(self.sides())
        return sides.get(0), sides.get(1)

    def narrowed(self, lower: Tensor | None, upper: Tensor | None) -> "Interval":
        """The part from `lower` to `upper`, both included. An end that a latent bound may move is closed."""
        ends, closed = list(self.limits()), [self._closed(0), self._closed(1)]
        for side, (new, inner) in enumerate(((lower, fn.maximum), (upper, fn.minimum))):
            if new is None:
                continue
            if (own := ends[side]) is not None:
                small, large = (bounds(end.node) for end in ((new, own) if side else (own, new)))
                if large[1] <= small[0]:
                    continue
                new = new if small[1] <= large[0] else inner(own, new)
            ends[side], closed[side] = new, True
        return (Integers if self.discrete else Interval)(ends[0], ends[1], (closed[0], closed[1]))

    def _cases(self) -> list[tuple[Operand, Operand, Operand]]:
        """(where, lower, upper) for each combination of finite bounds that occurs."""
        sides = dict(self.sides())
        finite = [
            np.isfinite(value_of(sides[k].node))
            if k in sides and sides[k].node.constant
            else np.bool_(k in sides)
            for k in (0, 1)
        ]
        cases = []
        for wanted in ((True, True), (True, False), (False, True), (False, False)):
            if (mask := (finite[0] == wanted[0]) & (finite[1] == wanted[1])).any() or not mask.size:
                lower, upper = (fn.where(finite[k], sides[k], k) if wanted[k] else None for k in (0, 1))
                cases.append((mask, lower, upper))
        return cases

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value, log_jacobian = free, as_tensor(0.0)
        for mask, lower, upper in self._cases():
            if lower is not None and upper is not None:
                inside = lower + (upper - lower) * fn.expit(free)
                inside = inside if inside.node.op is fn.expit(free).node.op else fn.minimum(inside, upper)
                log_derivative = fn.log(upper - lower) - fn.softplus(free) - fn.softplus(-free)
            elif lower is not None or upper is not None:
                inside, log_derivative = upper - fn.exp(free) if lower is None else lower + fn.exp(free), free
            else:
                continue
            value, log_jacobian = fn.where(mask, inside, value), fn.where(mask, log_derivative, log_jacobian)
        return value, log_jacobian

    def unconstrain(self, x: Tensor) -> Tensor:
        free = x
        for mask, lower, upper in self._cases():
            gaps = ((x, lower), (upper, x))
            logs = [fn.log(large - small) for large, small in gaps if large is not None and small is not None]
            if logs:
                free = fn.where(mask, logs[0] - logs[1] if len(logs) == 2 else logs[0], free)
        return free

    def free_location_and_scale(self, mean: Tensor, sd: Tensor) -> tuple[Tensor, Tensor]:
        """Roughly those of a Gaussian that is cut to the interval. With one bound, this is Laplace's approximation."""
        location, scale = mean, sd
        for mask, lower, upper in self._cases():
            if lower is not None and upper is not None:
                # However wide the Gaussian is, what is left of it is no wider than the interval.
                share = 1 / (1 + fn.square(2 * sd / (upper - lower)))
                centre, width = share * mean + (1 - share) * (lower + upper) / 2, sd * fn.sqrt(share)
            else:
                centre, width = mean, sd
            gaps = [a - b for a, b in ((centre, lower), (upper, centre)) if a is not None and b is not None]
            # The log of the mode's distance from each bound, in units of the width.
            if logs := [fn.SPELLINGS["arcsinh"](gap / (2 * width)) for gap in gaps]:
                mode = logs[0] - logs[1] if len(logs) == 2 else logs[0] + fn.log(width)
                slope = functools.reduce(fn.add, [fn.exp(-own) for own in logs])
                location = fn.where(mask, mode, location)
                scale = fn.where(mask, slope / fn.sqrt(1 + fn.square(slope)), scale)
        return location, scale

    def stable_forms(self, x: Tensor, free: Tensor) -> dict[Tensor, Operand]:
        # The graph's own identities already simplify log(exp(free)) and the logs of expit(free).
        if type(self) is not Interval or len(cases := self._cases()) > 1:
            return {}
        (_, lower, upper), forms = cases[0], dict[Tensor, Operand]()
        if lower is not None and upper is not None:
            if is_number(lower.node, 0):
                forms |= {fn.log(x): fn.log(upper) - fn.softplus(-free), x > 0: True}
            if is_number(upper.node, 1):
                forms |= {fn.log1p(-x): fn.log1p(-lower) - fn.softplus(free), x < 1: True}
        elif lower is not None and bounds(lower.node)[0] > 0:
            forms[fn.log(x)] = fn.logaddexp(fn.log(lower), free)
        return forms

    def __str__(self) -> str:
        words = ("at least" if self._closed(0) else "above", "at most" if self._closed(1) else "below")
        limits = [
            f"{words[side]} {float(bound):g}"
            if bound.node.constant and not bound.shape
            else f"{words[side]} its {('lower', 'upper')[side]} bound"
            for side, bound in self.sides()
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


class WithAtoms(Interval):
    """An interval with point masses, as censoring gives. It can hold data, but no latent variable."""

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        raise ValueError(
            "A censored or hurdle distribution has both point masses and a density, so no sampler can move a "
            "prior that has it. Make the underlying variable the prior, and apply np.clip or np.where."
        )


def principal(angles: Array) -> Array:
    """The same angles, as numbers from -pi to pi."""
    return np.where(abs(angles) <= math.pi, angles, (angles + math.pi) % math.tau - math.pi)


def wrapped(angle: Tensor) -> Tensor:
    """The same angle, from -pi to pi."""
    return fn.clip(angle - math.tau * fn.stop_gradient(fn.rint(angle / math.tau)), -math.pi, math.pi)


def radial_log_density(square: Tensor, n: int, a: float) -> Tensor:
    """Per unit of volume in n dimensions and of the direction's density, if the squared radius is Gamma(a, a)."""
    radial = (a - n / 2) * fn.log(square) - a * square + (a * math.log(a) - math.lgamma(a))
    return radial + math.log(2)  # d(r^2) d(area) is 2 r^(2 - n) d(volume).


class Circle(Interval):
    """Angles from -pi to pi, each held as the direction of a point in the plane, along a new last axis.

    One real coordinate would not do: any map from the line has a seam, or turns of unequal weight, and a chain
    is then right only if it crosses between them. The point's squared radius is Gamma(SHAPE, SHAPE) and
    independent of its angle, so the angle keeps its law.
    """

    SHAPE = 6.0
    """A larger one gives a thin ring, which needs more steps; a smaller one a funnel, which diverges."""

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape, 2)

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        x, y = reductions.unstack(free)
        return fn.arctan2(y, x), radial_log_density(fn.square(x) + fn.square(y), 2, self.SHAPE)

    def unconstrain(self, x: Tensor) -> Tensor:
        return stack([fn.cos(x), fn.sin(x)], -1)

    def unconstrain_draw(self, x: Tensor, rng: Random) -> Tensor:
        return self.unconstrain(x) * fn.sqrt(rng.gamma(self.SHAPE, (*x.shape, 1)) / self.SHAPE)


def sums_from_right(x: Tensor) -> Tensor:
    return reductions.cumsum(x[..., ::-1], -1)[..., ::-1]


def _log_cumsum(logs: Tensor) -> Tensor:
    """log(cumsum(exp(logs))) along the last axis, by a prefix sum that doubles its reach at each pass."""
    reach = 1
    while reach < logs.shape[-1]:
        logs = concatenate([logs[..., :reach], fn.logaddexp(logs[..., reach:], logs[..., :-reach])], -1)
        reach *= 2
    return logs


def logits_of(p: Tensor) -> Tensor | None:
    """What p is the softmax of, along its last axis, if the graph shows that it is one."""
    if p.ndim and p.node.op is ops.exp and p.node.args[0].op is ops.subtract:
        logits = Tensor(p.node.args[0].args[0])
        if logits.shape == p.shape and reductions.softmax(logits).node is p.node:
            return logits
    return None


class Simplex(Support):
    """Probabilities along the last axis. Stick-breaking makes a Dirichlet's free coordinates independent."""

    event_ndim = 1
    tolerance = 1e-6  # Wide enough for data that were once float32.

    def contains(self, x: Tensor) -> Tensor:
        if logits_of(x) is not None:
            return as_tensor(True)
        return reductions.all(x >= 0, -1) & (abs(reductions.sum(x, -1) - 1) <= self.tolerance)

    def violations(self, data: Array) -> Array:
        return data < 0 if (data < 0).any() else super().violations(data)

    def fault(self, bad: Array, data: Array) -> str:
        if (data[bad] >= 0).all():
            return f"sums to {first(bad.any(-1), data.sum(-1))}"
        return super().fault(bad, data)

    def bounds(self) -> tuple[float, float]:
        return 0.0, 1.0

    def free_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] - 1)

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        zero = np.zeros((*free.shape[:-1], 1))
        logits = free - np.log(np.arange(free.shape[-1], 0, -1))  # Zero maps to the centre.
        left_over = concatenate([zero, reductions.cumsum(-fn.softplus(logits), -1)], -1)
        logs = left_over + concatenate([-fn.softplus(-logits), zero], -1)
        return fn.exp(logs), logs

    def unconstrain(self, x: Tensor) -> Tensor:
        logits = fn.log(x)[..., :-1] - fn.log(sums_from_right(x[..., 1:]))
        return logits + np.log(np.arange(x.shape[-1] - 1, 0, -1))

    def __str__(self) -> str:
        return "at least 0, with a sum of 1 along the last axis"


@dataclass(frozen=True, eq=False)
class Compositions(Support):
    """Counts along the last axis that sum to `total`. No move of one element alone stays inside."""

    total: Tensor
    discrete = True
    event_ndim = 1

    def contains(self, x: Tensor) -> Tensor:
        each = broadcast_to(counts.contains(x), x.shape)
        return reductions.all(each, -1) & (reductions.sum(x, -1) == self.total)

    def violations(self, data: Array) -> Array:
        each = counts.violations(data)
        return each if each.any() else super().violations(data)

    def bounds(self) -> tuple[float, float]:
        return 0.0, bounds(self.total.node)[1]

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        return counts.constrain(free)

    def unconstrain(self, x: Tensor) -> Tensor:
        return x

    def __str__(self) -> str:
        return "whole numbers, at least 0, that sum to n along the last axis"


@dataclass(frozen=True, eq=False)
class Increasing(Support):
    """Values that increase along the last axis, each within an interval."""

    within: Interval = Interval()
    event_ndim = 1

    def contains(self, x: Tensor) -> Tensor:
        inside = self.within.contains(x)
        rising = reductions.all(x[..., :-1] <= x[..., 1:], -1)
        return rising & (reductions.all(inside, -1) if inside.ndim else inside)

    def violations(self, data: Array) -> Array:
        return np.asarray(self.within.violations(data) | (np.diff(data, prepend=-np.inf) < 0))

    def bounds(self) -> tuple[float, float]:
        return self.within.bounds()

    def _shared(self) -> bool:
        """Whether all elements of an event have the same bounds, finite or absent."""
        return all(
            bound.shape[-1:] in ((), (1,))
            and not (bound.node.constant and np.isinf(value_of(bound.node)).any())
            for _, bound in self.within.sides()
        )

    def _next(self, shape: Shape, before: list[Tensor]) -> Interval:
        """Where the next element may lie: above the last, and leaving room for those to come."""
        lower, upper = (None if b is None else broadcast_to(b, shape) for b in self.within.limits())
        floors = before[-1:] + ([] if lower is None else [lower[..., len(before)]])
        return Interval(
            functools.reduce(fn.maximum, floors) if floors else None,
            None if upper is None else reductions.min(upper[..., len(before) :], -1),
        )

    def constrain(self, free: Tensor) -> tuple[Tensor, Tensor]:
        lower, upper = self.within.limits()
        if not self._shared():
            values: list[Tensor] = []
            log_derivatives = []
            for part in reductions.unstack(free):
                value, log_derivative = self._next(free.shape, values).constrain(part)
                values.append(value)
                log_derivatives.append(broadcast_to(log_derivative, part.shape))
            return stack(values, -1), stack(log_derivatives, -1)
        if lower is not None and upper is not None:
            gaps, logs = simplex.constrain(free)
            value = lower + (upper - lower) * reductions.cumsum(gaps[..., :-1], -1)
            return fn.minimum(value, upper), logs + fn.log(upper - lower) * (1 - 1 / gaps.shape[-1])
        if upper is not None:
            return upper - sums_from_right(fn.exp(free)), free
        if lower is not None:
            return lower + reductions.cumsum(fn.exp(free), -1), free
        first = np.arange(free.shape[-1]) == 0
        return reductions.cumsum(fn.where(first, free, fn.exp(free)), -1), fn.where(first, 0.0, free)

    def unconstrain(self, x: Tensor) -> Tensor:
        if not self._shared():
            parts = reductions.unstack(x)
            return stack([self._next(x.shape, parts[:k]).unconstrain(p) for k, p in enumerate(parts)], -1)
        end = (*x.shape[:-1], 1)
        lower, upper = ([] if b is None else [broadcast_to(b, end)] for b in self.within.limits())
        gaps = diff(concatenate([*lower, x, *upper], -1))
        if lower and upper:
            return simplex.unconstrain(gaps)
        return fn.log(gaps) if lower or upper else concatenate([x[..., :1], fn.log(gaps)], -1)

    def stable_forms(self, x: Tensor, free: Tensor) -> dict[Tensor, Operand]:
        lower, upper = self.within.limits()
        if lower is None or not is_number(lower.node, 0) or not self._shared():
            return {}
        if upper is None:
            return {fn.log(x): _log_cumsum(free), x > 0: True}
        log_gaps = simplex.constrain(free)[1] + fn.log(upper)
        forms: dict[Tensor, Operand] = {fn.log(x): _log_cumsum(log_gaps[..., :-1]), x > 0: True}
        if is_number(upper.node, 1):
            forms |= {fn.log1p(-x): _log_cumsum(log_gaps[..., :0:-1])[..., ::-1], x < 1: True}
        return forms

    def __str__(self) -> str:
        return "increasing along the last axis" + (f", and {self.within}" if self.within.sides() else "")


real = Interval()
positive = Interval(0, closed=False)
nonnegative = Interval(0)
unit_interval = Interval(0, 1)
circle = Circle(-math.pi, math.pi)
integers = Integers()
counts = Integers(0)
simplex = Simplex()
increasing = Increasing()
