"""Independent values with unlike CDFs, given that they increase: the probability of that order, and draws.

Both need only the components' tails at the edges of one grid of cells. The grid starts from their quantiles, and is
refined where the ordered values lie, which may be far out in the tails. All is in logarithms. The methods are our own.
"""

import itertools
import math

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.categorical import first_above, pick
from ppl.distributions.inversion import REACH
from ppl.distributions.restricted import Truncated, log_mass_between
from ppl.distributions.supports import Interval
from ppl.expressions.graph.node import Shape
from ppl.expressions.graph.routines import LogCumulativeSum
from ppl.expressions.loops.scan import gradient_at, scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate, moveaxis
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special.functions import log_ndtr
from ppl.expressions.special.incomplete import Tails

QUANTILES = 12
"""How many of each component's quantiles the grid starts from."""
REFINEMENTS = 3
HALVINGS = 2
"""How many times each cell is halved after the last refinement, for Romberg's extrapolation."""
LOG_ZERO = -1e15
"""It stands for -inf, so that the difference of two logarithms is never NaN."""
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class OrderGrid:
    """For the components along the last axis of `dist`. Its `edges` follow the parameters, but have no gradient."""

    def __init__(self, dist: Distribution) -> None:
        # Cells are divided on the unconstrained scale, where a density has no pole at a bound.
        self.dist, self.hull = dist, Interval(*dist.support.bounds())
        points = self._quantiles()
        for _ in range(REFINEMENTS):
            points = fn.stop_gradient(self._refined(points))
        cell, part = np.divmod(np.arange((points.shape[-1] - 1) * 2**HALVINGS + 1), 2**HALVINGS)
        start, end = points[..., cell], points[..., np.minimum(cell + 1, points.shape[-1] - 1)]
        self.edges = self.hull.constrain(start + (end - start) * (part / 2**HALVINGS))[0]

    def _quantiles(self) -> Tensor:
        """At normal scores out to 30, closest in the middle. Golden-ratio offsets interleave similar components."""
        shape = self.dist.shape
        places = np.arange(QUANTILES).reshape(-1, *[1] * len(shape)) + np.arange(shape[-1]) * GOLDEN_RATIO % 1
        t = 2 * places / QUANTILES - 1
        scores = as_tensor(np.broadcast_to(12 * t + 18 * t**3, (QUANTILES, *shape)))
        points = self.hull.unconstrain(self.dist.quantile(log_ndtr(scores), log_ndtr(-scores)))
        reach = REACH if self.hull.sides() else 1e300
        return reductions.sort(moveaxis(fn.clip(points, -reach, reach), 0, -1).reshape(*shape[:-1], -1))

    def _refined(self, points: Tensor) -> Tensor:
        """The points and some more, in proportion to the fifth root of the expected number of values in a cell."""
        tails, added = self._tails(self.hull.constrain(points)[0]), 24 + 6 * self.dist.shape[-1]
        starts, ends = points[..., :-1], points[..., 1:]
        expected = gradient_at(lambda tilt: _log_order(tails, tilt).sum(), as_tensor(np.zeros(starts.shape)))
        weights = fn.exp(fn.log(expected) / 5)[..., None, :]
        totals = reductions.cumsum(weights, -1)
        targets = totals[..., -1] * ((np.arange(added) + 0.5) / added)
        cell = first_above(totals, targets)
        start, end = pick(starts[..., None, :], cell), pick(ends[..., None, :], cell)
        new = end - (end - start) * (pick(totals, cell) - targets) / pick(weights, cell)
        return reductions.sort(concatenate([points, new], -1))

    def _tails(self, edges: Tensor) -> Tails:
        """Each is (component, ..., edge)."""
        shape = (edges.shape[-1], *self.dist.shape)
        tails = self.dist.tails_anywhere(moveaxis(edges, -1, 0)[..., None])
        below, above = (_floored(broadcast_to(tail, shape).swapaxes(0, -1)) for tail in tails)
        return below, above

    def log_probability(self) -> Tensor:
        """log P(X[0] < X[1] < ...), extrapolated from ever wider cells."""
        below, above = self._tails(self.edges)
        estimates = [_log_order((below[..., :: 2**k], above[..., :: 2**k])) for k in range(HALVINGS + 1)]
        possible = estimates[0] > LOG_ZERO / 2
        for k in range(1, HALVINGS + 1):
            estimates = [fine + (fine - wide) / (4**k - 1) for fine, wide in itertools.pairwise(estimates)]
        return fn.where(possible, estimates[0], -np.inf)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        """Draws given that their cells are in order. Rejecting those out of order within a cell leaves the exact law.

        The result is NaN if every attempt is rejected.
        """
        attempts = (30 + 2 * shape[-1], *shape[:-1])

        def forward(before: Tensor, mass: Tensor) -> tuple[Tensor, Tensor]:
            totals = _log_cumsum(mass + before)
            return totals, totals

        def backward(following: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            totals, u = row
            cell = first_above(totals, fn.log(u) + pick(totals, following))
            return cell, cell

        masses = _log_masses(self._tails(self.edges))
        rows = scan(forward, np.zeros(masses.shape[1:]), masses)[1], rng.uniform((shape[-1], *attempts))
        cells = moveaxis(
            scan(backward, np.full(attempts, masses.shape[-1] - 1), rows, reverse=True)[1], 0, -1
        )
        lower, upper = (pick(self.edges[..., None, :], cells + side) for side in (0, 1))
        u = rng.uniform(lower.shape)
        values = Truncated(self.dist, lower, upper).quantile(fn.log(u), fn.log1p(-u))
        in_order = reductions.all(values[..., :-1] <= values[..., 1:], -1)
        chosen = pick(moveaxis(values, 0, -1), reductions.argmax(fn.astype(in_order, int), 0)[..., None])
        return fn.where(in_order.any(0)[..., None], chosen, np.nan)


def _log_order(tails: Tails, tilt: Operand = 0.0) -> Tensor:
    """log P(X[0] < X[1] < ...), with each later value's probability in each cell multiplied by exp(tilt).

    Let G(x) be the probability that the values so far are in order and below x. The next G is the integral of G dT,
    where T is the next component's smaller tail. Both are nearly exponential far out, so within a cell we take log G
    to be linear in log T. The gradient is the trapezoid rule's, which stays bounded where T or G falls to zero.
    """

    def step(log_g: Tensor, own: Tails) -> tuple[Tensor, None]:
        below, above = own
        is_left = below[..., 1:] < above[..., :-1]
        start, end = (fn.where(is_left, below[..., at], above[..., at]) for at in (np.s_[:-1], np.s_[1:]))
        first, last = log_g[..., :-1] + start, log_g[..., 1:] + end
        rise = abs(last - first) + 1e-100
        fitted = fn.maximum(first, last) + fn.log(abs(end - start) * -fn.expm1(-rise) / rise)
        trapezoid = _log_masses(own) + fn.logaddexp(log_g[..., :-1], log_g[..., 1:])
        cells = _floored(fn.stop_gradient(fitted) + (trapezoid - fn.stop_gradient(trapezoid)) + tilt)
        return concatenate([np.full((*cells.shape[:-1], 1), LOG_ZERO), _log_cumsum(cells)], -1), None

    return as_tensor(scan(step, tails[0][0], (tails[0][1:], tails[1][1:]))[0][..., -1])


def _log_masses(tails: Tails) -> Tensor:
    below, above = tails
    return _floored(log_mass_between((below[..., :-1], above[..., :-1]), (below[..., 1:], above[..., 1:])))


def _log_cumsum(logs: Tensor) -> Tensor:
    return Tensor(LogCumulativeSum(logs.ndim - 1)(logs.node))


def _floored(logs: Tensor) -> Tensor:
    return fn.where(logs > LOG_ZERO, logs, LOG_ZERO)
