"""The Gaussian site exp(b x - h x^2 / 2) whose gradient, b - h x, is like that of a density at some draws.

h is sd(g) / sd(x), for draws x and gradients g. The slope of g on x would be too small where other variables make up
for a change in x, as they do on a ridge.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl.native.memory import Array

FEWEST_DRAWS = 4
EXACT = 0.999
"""Where x and g are this correlated, the site is the density itself."""
FAR_BELOW, NEGLIGIBLE = 4.0, 20.0
"""A scale cannot be near zero if lowering its log by FAR_BELOW lowers the log-density by more than NEGLIGIBLE."""


class Seen(NamedTuple):
    """A prior's effect at some draws, along the first axis."""

    effect: Array
    rest: Array
    """The gradient in it of all but its own prior."""
    usable: Array
    """Where that has any digits left."""


class Fit(NamedTuple):
    h: Array
    b: Array
    mean: Array
    sd: Array
    """These two are of the draws."""
    is_exact: bool
    is_unseen: bool
    """Whether switches kept the whole effect at zero."""

    def distance(self, h: Array, b: Array) -> float:
        """How far the gradient of another site is from this one's over the draws, relative to their precision."""
        if self.is_unseen:
            return np.inf
        change = self.b - b - _times(self.h - h, self.mean)
        own, other = (
            _times(a * np.eye(a.shape[-1]) if a.ndim > b.ndim else a, self.sd**2) for a in (self.h, h)
        )
        relative = (abs(own - other) + abs(change) * self.sd) / (1 + np.maximum(own, other))
        return float(np.sqrt(np.mean(relative**2)))


@np.errstate(all="ignore")
def fit_site(x: Array, g: Array, usable: Array, blocks: bool) -> Fit:
    """From the `usable` draws along the first axis. With `blocks`, h is a matrix for each vector along the last."""
    count = np.maximum(usable.sum(0), 1)
    means = [np.where(usable, a, 0).sum(0) / count for a in (x, g)]
    dx, dg = (np.where(usable, a - mean, 0) / np.sqrt(count) for a, mean in zip((x, g), means))
    sd_x, sd_g = np.sqrt((dx * dx).sum(0)), np.sqrt((dg * dg).sum(0))
    ratio, correlation = sd_g / sd_x, -(dx * dg).sum(0) / (sd_x * sd_g)
    # If x hardly moved, g is noise from other variables, and the ratio is far too large. Such a site would bar
    # the way to larger x. So unless g follows x, h is held to twice var(g), of which the curvature is an upper bound.
    share = np.clip(np.maximum((correlation - 0.3) / 0.4, 2 * sd_x * sd_g), 0, 1)
    known = (count >= FEWEST_DRAWS) & np.isfinite(ratio * share)
    h, mean_x, mean_g, sd = (np.where(known, a, 0) for a in (ratio * share, *means, sd_x))
    switched_off = ~known & (x == 0).any(0)
    if not blocks and known.any():  # Such a coefficient is taken to be like the others.
        h = np.where(switched_off, np.median(h[known]), h)
    if blocks:
        scaled = (np.where(known, a, 0) for a in (dx * np.sqrt(ratio), dg / np.sqrt(ratio)))
        h = _geometric_mean(*scaled) * np.sqrt(h[..., None] * h[..., None, :])
    is_exact = bool(known.any() and (correlation[known] > EXACT).all())
    return Fit(
        h, mean_g + _times(h, mean_x), mean_x, sd, is_exact, bool(switched_off.any() and not known.any())
    )


@np.errstate(all="ignore")
def regress(y: Array, predictors: Sequence[Array]) -> Array:
    """Each element's least-squares slope on each predictor, from draws along the first axis. 0 where there is none."""
    x = np.stack(predictors, -1)
    sd = x.std(0)
    x = np.nan_to_num((x - x.mean(0)) / sd, posinf=0, neginf=0)
    gram = np.einsum("d...i,d...j->...ij", x, x) + 1e-6 * np.eye(len(predictors))
    slopes = np.linalg.solve(gram, np.einsum("d...i,d...->...i", x, y)[..., None])[..., 0] / sd
    return np.moveaxis(np.where(np.isfinite(slopes), slopes, 0), -1, 0)


def fit_bend(logs: Array, falls: Array) -> tuple[Array, Array]:
    """The h and b of `Bent` coordinates, from draws of a log-scale. The bend is where the scale is one sd from 0.

    `falls` is how much the log-density drops towards zero scale. A bend would make a steep drop steeper, so there it
    is put far below the draws.
    """
    low, middle, high = np.quantile(logs, [0.15, 0.5, 0.85], axis=0)
    spread = np.maximum(np.exp(high - middle) - np.exp(low - middle), 1e-3) / 2
    bend = middle + np.where(falls > NEGLIGIBLE, -FAR_BELOW, np.log(spread))
    return np.asarray(np.clip(high - middle, 0.3, 1)), np.asarray(bend)


@np.errstate(all="ignore")
def misfit(x: Array, g: Array) -> float:
    """The largest sd(x) sd(g) of an element, from draws along the first axis. It is 1 for independent Gaussians.

    The covariance of the two is -1 at equilibrium, and using that for the draws' own removes most of the noise.
    """
    dx, dg = x - x.mean(0), g - g.mean(0)
    return float(np.sqrt(1 + (dx.var(0) * dg.var(0) - (dx * dg).mean(0) ** 2).max(initial=0)))


@np.errstate(all="ignore")
def gaussianity(x: Array, g: Array) -> Array:
    """Each element's correlation with minus its gradient. It is 1 for independent Gaussians, and NaN if x is stuck."""
    dx, dg = x - x.mean(0), g - g.mean(0)
    return np.asarray(-(dx * dg).mean(0) / (dx.std(0) * dg.std(0)))


def _times(h: Array, x: Array) -> Array:
    return np.asarray((h @ x[..., None])[..., 0] if h.ndim > x.ndim else h * x)


def _geometric_mean(x: Array, g: Array) -> Array:
    """The positive H with H cov(x) H = cov(g): the matrix form of sd(g) / sd(x)."""
    cov_x, cov_g = (np.einsum("d...i,d...j->...ij", a, a) for a in (x, g))
    ridge = np.eye(x.shape[-1]) * (1e-6 * cov_x + 1e-12)
    cov_x, cov_g = cov_x + ridge, cov_g + ridge
    root, inverse_root = _power(cov_x, 0.5), _power(cov_x, -0.5)
    return np.asarray(inverse_root @ _power(root @ cov_g @ root, 0.5) @ inverse_root)


def _power(matrices: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrices)
    return np.asarray((vectors * abs(values[..., None, :]) ** exponent) @ vectors.swapaxes(-1, -2))
