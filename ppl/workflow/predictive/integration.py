"""Many small integrals at once, by importance sampling about the mode of each (Pinheiro and Bates, 1995).

Newton's method finds each integrand's mode and curvature, and so a Gaussian that approximates it. The points are
randomly shifted Sobol points, spread as Student's t about that Gaussian. The sum of their weights is divided by the
sum that they give to the Gaussian itself, whose integral is known. So a Gaussian integrand has no error at all.

Derivatives are finite differences on the scale of the current Gaussian, which needs no gradient and smooths kinks.
A mode against a wall of zero density has no derivatives. The Gaussian is then fitted to weighted points instead.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from ppl.native.memory import Array

LogIntegrand: TypeAlias = Callable[[Array, Array, Array, Array], Array]
"""From some draws' indices, `centre` (draw, unit, d), `scale` (draw, unit, d, d) and `points` (draw, point, d), the
values (draw, unit, point) at centre + scale @ point."""

POINTS = (8, 32, 128, 512)
"""The sizes that are tried in turn for each of two independent sets of points. Their difference gives the error."""
_NEWTON_STEPS = 40
_SPACING = 0.5  # Of the finite differences, in standard deviations.
# The curvatures that finite differences on the current scale can be trusted for.
_FLATTEST, _SHARPEST = 1e-4, 1e6
_MATCHING_STEPS = 20
_MOST_MATCHED = 6  # In more dimensions, a few points cannot tell the moments.
_STARTS = np.array([0.0, 1, -1, 4, -4, 30, -30])
_STEPS = np.array([0.0, 1, 4, 1 / 4, 1 / 16, 1 / 256])
_BITS = 12


def numbers_held(d: int) -> int:
    """About how many numbers an integral in d dimensions needs at once."""
    return max(2 * POINTS[2], 4 * d * d)


def log_integrals(
    function: LogIntegrand, shape: tuple[int, int, int], tolerance: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The log of each integral (draw, unit) over d dimensions, and its error: infinite where no mode was found.

    Points are added until each unit's root mean square error over the draws is within the `tolerance`.
    """
    draws, _, d = shape
    with np.errstate(all="ignore"):
        centre, scale, found = _gaussians(function, shape)
        if d <= _MOST_MATCHED and (active := np.flatnonzero(~found.all(1))).size:
            matched, lost = _matched(function, active, centre[active], rng), ~found[active]
            centre[~found], scale[~found], found = matched[0][lost], matched[1][lost], np.ones_like(found)
        for count in POINTS:
            points, log_proposal = _points(d, draws, count, rng)
            values = function(np.arange(draws), centre, scale, points)
            values -= log_proposal[:, None]
            gaussian = (-0.5 * np.square(points).sum(-1) - log_proposal)[:, None]
            own, known = (log_mean_exp(x.reshape(draws, -1, 2, count), -1) for x in (values, gaussian))
            errors = np.where(found, abs(np.diff(own - known)[..., 0]) / 2, 0)
            if np.square(errors).mean(0).max() <= tolerance**2:
                break
        volume = np.log(np.diagonal(scale, 0, -2, -1)).sum(-1) + d / 2 * math.log(2 * math.pi)
        logs = log_mean_exp(own, -1) - log_mean_exp(known, -1) + volume
    return logs, np.where(found & np.isfinite(errors), errors, np.inf)


def log_mean_exp(logs: Array, axis: int) -> Array:
    top = np.nan_to_num(logs.max(axis, keepdims=True), neginf=0)
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(np.exp(logs - top).mean(axis)) + top.squeeze(axis))


def _gaussians(function: LogIntegrand, shape: tuple[int, int, int]) -> tuple[Array, Array, Array]:
    """Each integrand's mode, a triangular square root of its covariance there, and whether they were found."""
    draws, units, d = shape
    active, identity = np.arange(draws), np.eye(d)
    centre = _searched(function, active, np.zeros(shape), np.ones(shape), _STARTS)
    scale, found = np.tile(identity, (draws, units, 1, 1)), np.zeros((draws, units), bool)
    for _ in range(_NEWTON_STEPS):
        start = centre[active]
        gradient, precision = _derivatives(function, active, start, scale[active])
        usable = (abs(precision) < _SHARPEST).all((-2, -1))
        gradient[~usable], precision[~usable] = 0, _SHARPEST**0.5 * identity  # Look again, closer in.
        factor = _whitening(precision)
        scale[active] = own = scale[active] @ factor
        gradient = np.einsum("...ij,...i->...j", factor, gradient)
        step = np.einsum("...ij,...j->...i", own, gradient)
        scaled = (abs(np.log(np.diagonal(factor, 0, -2, -1))) < 0.3).all(-1)
        close = scaled & (abs(gradient) < 0.3).all(-1)
        end = start + step if close.all() else _searched(function, active, start, step, _STEPS)
        centre[active] = np.where(close[..., None], start + step, end)
        found[active] = close | (scaled & (end == start).all(-1))
        if not (active := active[~found[active].all(1)]).size:
            break
    return centre, scale, found


def _matched(
    function: LogIntegrand, active: Array, centre: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Each integrand's mean and diagonal scale, by moving a proposal repeatedly to its weighted moments."""
    d, widths = centre.shape[-1], np.ones(centre.shape)
    for _ in range(_MATCHING_STEPS):
        points, log_proposal = _points(d, len(active), POINTS[1 + (d > 2)], rng)
        logs = function(active, centre, widths[..., None] * np.eye(d), points) - log_proposal[:, None]
        weights = np.nan_to_num(np.exp(logs - log_mean_exp(logs, -1)[..., None])) / logs.shape[-1]
        mean = weights @ points
        centre = centre + widths * mean
        # A weight that rests on one point says only that the proposal is too wide, and not by how much.
        widths = widths * np.sqrt(np.maximum(weights @ np.square(points) - np.square(mean), 0.25))
    return centre, widths[..., None] * np.eye(d)


def _searched(function: LogIntegrand, active: Array, start: Array, direction: Array, steps: Array) -> Array:
    """The highest of some points along a line."""
    first = np.eye(start.shape[-1])[0]
    points = np.tile(steps[:, None] * first, (len(active), 1, 1))
    best = function(active, start, direction[..., None] * first, points).argmax(-1)
    return np.asarray(start + steps[best][..., None] * direction)


def _derivatives(function: LogIntegrand, active: Array, centre: Array, scale: Array) -> tuple[Array, Array]:
    """The gradient and minus the Hessian, in the coordinates of `scale`."""
    d = centre.shape[-1]
    axes, (i, j) = np.eye(d), np.triu_indices(d, 1)
    stencil = _SPACING * np.concatenate([np.zeros((1, d)), axes, -axes, axes[i] + axes[j]])
    values = function(active, centre, scale, np.broadcast_to(stencil, (len(active), *stencil.shape)))
    up, down, across = np.split(values[..., 1:] - values[..., :1], [d, 2 * d], -1)
    precision = np.empty(scale.shape)
    precision[..., range(d), range(d)] = -(up + down)
    precision[..., i, j] = precision[..., j, i] = up[..., i] + up[..., j] - across
    return (up - down) / (2 * _SPACING), precision / _SPACING**2


def _whitening(precision: Array) -> Array:
    """The upper triangular B with B' P B = I. Pivots are raised where P is not positive definite, as in Gill and
    Murray's modified Cholesky factorisation."""
    d, rest = precision.shape[-1], precision.copy()
    factor = np.broadcast_to(np.eye(d), rest.shape).copy()
    largest = np.maximum(abs(precision).max((-2, -1)), _FLATTEST)
    for k in range(d):
        row = rest[..., k, k + 1 :]
        least = np.maximum(np.square(row).max(-1, initial=0) / largest, _FLATTEST)
        pivot = np.maximum(abs(rest[..., k, k]), least)[..., None]
        factor[..., k + 1 :] -= factor[..., k, None] * (row / pivot)[..., None, :]
        rest[..., k + 1 :, k + 1 :] -= row[..., None] * (row / pivot)[..., None, :]
        factor[..., k] /= np.sqrt(pivot)
    return factor


def _points(d: int, draws: int, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Two sets of points for each draw, (draw, 2 * count, d), and their log-density but for a constant."""
    cells, quantiles, log_densities = _tables(d)
    shifted = (cells[:count] ^ rng.integers(2**_BITS, size=(draws, 2, 1, d))).reshape(draws, -1, d)
    return quantiles[shifted], log_densities[shifted].sum(-1)


@functools.lru_cache(maxsize=16)
def _tables(d: int) -> tuple[Array, Array, Array]:
    """Sobol points as cells of (0, 1), and the quantile and log-density of Student's t in each cell.

    Its tails are lighter in more dimensions, where heavy ones would waste most of the points.
    """
    from scipy.special import stdtrit
    from scipy.stats import qmc

    cells = (qmc.Sobol(d, scramble=False).random(max(POINTS)) * 2**_BITS).astype(int)
    degrees = 2 + d
    quantiles = stdtrit(degrees, (np.arange(2**_BITS) + 0.5) / 2**_BITS)
    return cells, quantiles, -(degrees + 1) / 2 * np.log1p(quantiles**2 / degrees)
