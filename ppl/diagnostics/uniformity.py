"""Whether independent values are uniform on (0, 1), by three exact tests that share the level equally.

One is by simultaneous bands for the empirical CDF (Säilynoja, Bürkner and Vehtari, 2022, arXiv:2103.10522). At each
point of a grid, the number of values below it is binomial, and the statistic is the least tail probability of those
counts. That sees any shape. The mean and the mean square of the normal scores see a shift or a wrong spread sooner.
"""

import bisect
import functools

import numpy as np

from ppl.native.memory import Array

GRID = np.linspace(0, 1, 41)
TESTS = 3


def worst_element(values: Array) -> tuple[int, float]:
    """Of values (run, ...), the flat index of the least uniform element, and its p-value by Bonferroni's rule."""
    tails, moments = least_tail(counts_below(values), len(values)), moment_p_values(values)
    by_band = p_value(tails.min(), len(values))
    worst = tails.argmin() if by_band < moments.min() else moments.argmin()
    return int(worst), min(1.0, TESTS * len(tails) * min(by_band, float(moments.min())))


def moment_p_values(values: Array) -> Array:
    """For each element, the lesser p-value of the sum of its normal scores and of the sum of their squares."""
    from scipy.special import chdtr, chdtrc, ndtr, ndtri

    runs, scores = len(values), ndtri(values.reshape(len(values), -1))
    shift, squares = abs(scores.sum(0)) / runs**0.5, np.square(scores).sum(0)
    return np.asarray(2 * np.min([ndtr(-shift), chdtr(runs, squares), chdtrc(runs, squares)], 0))


def counts_below(values: Array) -> Array:
    """For values (run, ...), how many runs of each element lie below each point of the grid: (element, point)."""
    flat = values.reshape(len(values), -1)
    return np.stack([(flat < point).sum(0) for point in GRID], -1)


@functools.lru_cache(maxsize=2)
def _tails(runs: int) -> Array:
    """The two-sided tail probability of each count at each point: (point, count)."""
    from scipy.special import bdtr

    counts, points = np.arange(runs + 1), GRID[:, None]
    return np.asarray(2 * np.minimum(bdtr(counts, runs, points), bdtr(runs - counts, runs, points[::-1])))


def least_tail(counts: Array, runs: int) -> Array:
    """The statistic of each element, from `counts_below`."""
    return np.asarray(_tails(runs)[np.arange(len(GRID)), counts].min(-1))


def p_value(statistic: float, runs: int) -> float:
    """The exact probability that uniform values have a statistic as small as this.

    The counts are those of a Poisson process, given its total. So the probability of each count among the paths that
    are still inside the band follows by convolution, and we add up what leaves it at each point.
    """
    from scipy.special import gammaln, xlogy

    def poisson(mean: float) -> Array:
        counts = np.arange(runs + 1)
        return np.asarray(np.exp(xlogy(counts, mean) - mean - gammaln(counts + 1)))

    step, inside, left = poisson(runs * GRID[1]), poisson(0), 0.0
    for point, tails in zip(GRID[1:-1], _tails(runs)[1:-1]):
        inside, outside = np.convolve(inside, step)[: runs + 1], tails <= statistic
        left += inside[outside] @ poisson(runs * (1 - point))[::-1][outside]
        inside[outside] = 0
    return min(1.0, float(left / poisson(runs)[-1]))


def band(runs: int, alpha: float) -> tuple[Array, Array]:
    """The least and the greatest count at each point, between which the p-value is at least `alpha`."""
    tails = _tails(runs)
    candidates = np.unique(tails)
    inside = tails >= candidates[bisect.bisect_left(candidates, alpha, key=lambda x: p_value(x, runs))]
    return inside.argmax(1), runs - inside[:, ::-1].argmax(1)
