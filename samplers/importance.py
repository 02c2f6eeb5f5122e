"""Pareto smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, arXiv:1507.02646)."""

import math

import numpy as np

from ppl.plugin import Array

FEWEST_IN_TAIL = 5


def pareto_smoothed(log_ratios: Array) -> tuple[Array, float]:
    """Weights that sum to 1, and the shape k of their tail. Above 0.7, estimates from them are unreliable.

    The largest ratios are replaced by the quantiles of a generalised Pareto distribution that is fitted to them.
    k is infinite if there are too few to fit. Some ratio must be finite.
    """
    weights, order = np.exp(log_ratios - log_ratios.max()), np.argsort(log_ratios)
    count = math.ceil(min(weights.size / 5, 3 * math.sqrt(weights.size)))
    cutoff = max(weights[order[-count - 1]], np.finfo(float).tiny)
    tail = order[weights[order] > cutoff]
    k = -math.inf if cutoff == 1 else math.inf
    if tail.size >= FEWEST_IN_TAIL:
        k, scale = _fit_pareto(weights[tail] - cutoff)
        levels = (np.arange(tail.size) + 0.5) / tail.size
        with np.errstate(over="ignore"):
            weights[tail] = np.fmin(cutoff + scale * np.expm1(-k * np.log1p(-levels)) / k, 1.0)
    return weights / weights.sum(), k


@np.errstate(all="ignore")
def _fit_pareto(excesses: Array) -> tuple[float, float]:
    """The shape and scale for sorted values, by Zhang and Stephens (2009), with the paper's weak prior on the shape."""
    count = excesses.size
    points = 30 + int(math.sqrt(count))
    spread = 1 - np.sqrt(points / (np.arange(points) + 0.5))
    thetas = 1 / excesses[-1] + spread / (3 * excesses[int(count / 4 + 0.5) - 1])
    shapes = np.log1p(-thetas[:, None] * excesses).mean(1)
    profile = np.nan_to_num(count * (np.log(-thetas / shapes) - shapes - 1), nan=-math.inf)
    theta = np.average(thetas, weights=np.exp(profile - profile.max()))
    shape = np.log1p(-theta * excesses).mean()
    return float((count * shape + 5) / (count + 10)), float(-shape / theta)
