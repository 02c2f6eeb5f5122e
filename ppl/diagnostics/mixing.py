"""The compiled core of every diagnostic: variances within and between half chains, and autocorrelation times.

The estimators are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), arXiv:1903.08008.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from ppl.native.helpers import Helper
from ppl.native.jit import entry, jit
from ppl.native.memory import Array

MIN_DRAWS = 4
_DIRECT_LAGS = 256  # Beyond about this many, a Fourier transform is cheaper than a product for each lag.
_SCREEN_LAGS = 64
_SPACED_DRAWS = 2000
_CHUNK = 1 << 16  # Numbers worked on at once, so that they stay in the cache.

_summing = functools.partial(Helper, locals={}, targetoptions={"fastmath": {"reassoc", "contract"}})


@dataclass(frozen=True)
class Mixing:
    """How well each of several series mixes. NaN marks one that is constant or not finite."""

    halves: int
    length: int
    between: Array
    """The variance of the half chains' means, over the mean variance within them."""
    time: Array
    """The integrated autocorrelation time, which disagreement between chains lengthens."""
    time_within: Array
    """The same from each half chain about its own mean."""

    @property
    def rhat(self) -> Array:
        return np.asarray(np.sqrt(self.between + (self.length - 1) / self.length))

    @property
    def ess(self) -> Array:
        size = self.halves * self.length
        return size / np.maximum(self.time, 1 / math.log10(size))

    def between_limit(self, time: Array | float, probability: float) -> Array:
        """What `between` exceeds with this probability, in converged chains of this autocorrelation time."""
        return np.asarray(chi_squared_limit(self.halves - 1, probability) * time / self.length)


def chi_squared_limit(degrees: int, probability: float) -> float:
    """What a chi-squared variable over its degrees of freedom exceeds with this probability.

    Wilson and Hilferty's approximation (1931) spares every run an import of SciPy.
    """
    spread = 2 / (9 * degrees)
    return (1 - spread - NormalDist().inv_cdf(probability) * math.sqrt(spread)) ** 3


def columns(draws: Array) -> Array:
    """(chain, draw, ...) as (chain, draw, column)."""
    return draws.reshape(*draws.shape[:2], math.prod(draws.shape[2:]))


def spaced(draws: Array) -> Array:
    """The columns of a long run at a few thousand evenly spaced draws, which are enough to see a fault.

    The step is odd, or a chain that alternates between two states would be seen in one of them only.
    """
    return columns(draws[:, :: max(0, draws.shape[1] // _SPACED_DRAWS - 1) | 1])


def chunks(*draws: Array) -> Iterator[Array]:
    """The columns of like arrays (chain, draw, column), a few at a time, as new float arrays (column, chain, draw)."""
    chains, length, _ = draws[0].shape
    width, left = max(8, _CHUNK // max(1, chains * length)), sum(array.shape[2] for array in draws)
    chunk, filled = np.empty((min(width, left), chains, length)), 0
    for array in draws:
        while array.shape[2]:
            if filled == len(chunk):
                yield chunk
                left -= filled
                chunk, filled = np.empty((min(width, left), chains, length)), 0
            count = min(len(chunk) - filled, array.shape[2])
            chunk[filled : filled + count] = array[:, :, :count].transpose(2, 0, 1)
            array, filled = array[:, :, count:], filled + count
    yield chunk


def split(series: Array) -> Array:
    """(column, chain, draw) as (column, half chain, draw), without the middle draw of an odd number."""
    count, chains, length = series.shape
    if length % 2:
        series = np.delete(series, length // 2, axis=2)
    return series.reshape(count, 2 * chains, length // 2)


def measure(halves: Array, *, every_lag: bool = True) -> Mixing:
    """The mixing of (column, half chain, draw), a float array that is centred in place.

    Without `every_lag`, a very long autocorrelation time is reported as infinite.
    """
    count, chains, length = halves.shape
    halves, out = np.ascontiguousarray(halves), np.empty((3, count))
    _measure(halves, np.empty(chains), np.empty(_DIRECT_LAGS if every_lag else _SCREEN_LAGS), out)
    for column in np.flatnonzero(np.isinf(out[1])) if every_lag else ():
        power = np.abs(np.fft.rfft(halves[column], 1 << (2 * length - 1).bit_length())) ** 2
        covariance = np.fft.irfft(power.mean(axis=0))[:length] / length
        out[1:, column] = _times_from(covariance, out[0, column])
    return Mixing(chains, length, *out)


def screen(*draws: Array) -> Mixing:
    """A quick stand-in for rank normalisation. Arrays are (2, column): for location, then for spread.

    Each column is squashed into (-1, 1) about a rough median, which tames heavy tails as ranks do, at a
    small part of the cost of sorting.
    """
    parts = []
    for halves in map(split, chunks(*draws)):
        count, chains, length = halves.shape
        flat, both = halves.reshape(count, chains * length), np.empty((2, count, chains * length))
        ordered = flat[:, :: chains * length // 64 | 1].copy()
        ordered.sort()
        _squash(flat, ordered, both)
        parts.append(out := np.empty((3, 2, count)))
        _measure(
            both.reshape(-1, chains, length), np.empty(chains), np.empty(_SCREEN_LAGS), out.reshape(3, -1)
        )
    return Mixing(chains, length, *np.concatenate(parts, axis=2))


@entry
def _squash(values: Array, ordered: Array, out: Array) -> None:
    size = ordered.shape[1]
    for column in range(len(values)):
        centre = ordered[column, size // 2]
        scale = ordered[column, size - 1 - size // 8] - ordered[column, size // 8] + 1e-300
        for i in range(values.shape[1]):
            offset = values[column, i] - centre
            squashed = offset / (scale + abs(offset))
            out[0, column, i], out[1, column, i] = squashed, abs(squashed)


@_summing
def _centre(values: Array) -> float:
    """Subtract the mean and return it. Shifting by the first value makes a constant exactly zero."""
    first, total = values[0], 0.0
    for i in range(len(values)):
        values[i] -= first
    for i in range(len(values)):
        total += values[i]
    for i in range(len(values)):
        values[i] -= total / len(values)
    return float(first + total / len(values))


@_summing
def _covariance(centred: Array, lag: int) -> float:
    total = 0.0
    for chain in range(len(centred)):
        early, late = centred[chain], centred[chain, lag:]
        for i in range(len(late)):
            total += early[i] * late[i]
    return total / centred.size


@entry
def _measure(halves: Array, means: Array, covariance: Array, out: Array) -> None:
    count, chains, length = halves.shape
    for column in range(count):
        centred = halves[column]
        for chain in range(chains):
            means[chain] = _centre(centred[chain])
        _centre(means)
        spread = 0.0
        for chain in range(chains):
            spread += means[chain] ** 2 / (chains - 1)
        covariance[0] = _covariance(centred, np.int64(0))  # Numba would compile it again for a literal.
        within = covariance[0] * length / (length - 1)
        known, time = 1, math.inf
        while math.isinf(time) and known < min(length, len(covariance)):
            wanted = min(known // 8 * 2 + known // 2 * 2 + 2, length, len(covariance))  # A quarter more.
            for lag in range(known, wanted):
                covariance[lag] = _covariance(centred, lag)
            known = wanted
            time = _time(covariance[:known], length, spread / within)
        out[0, column], out[1, column] = spread / within, time
        out[2, column] = _time(covariance[:known], length, 0.0)


@entry
def _times_from(covariance: Array, between: float) -> tuple[float, float]:
    return _time(covariance, len(covariance), between), _time(covariance, len(covariance), 0.0)


@jit
def _time(covariance: Array, length: int, between: float) -> float:
    """Geyer's initial monotone sequence estimate, or infinity if it needs more lags than it is given."""
    if math.isnan(between):
        return math.nan
    if math.isinf(between):  # Each half chain stands still, so all correlations are 1.
        return 4.0 * max(0, (length - 3) // 2)
    within = covariance[0] * length / (length - 1)
    variance = covariance[0] + between * within
    total, previous = -1.0, math.inf
    for lag in range(0, len(covariance) - 1, 2):
        even = 1 - (within - covariance[lag]) / variance if lag else 1.0
        pair = even + 1 - (within - covariance[lag + 1]) / variance
        if not pair > 0 or lag >= length - 4:
            return float(total + (even if even > 0 or pair >= 0 else 0.0))
        previous = min(previous, pair)
        total += 2 * previous
    return math.inf
