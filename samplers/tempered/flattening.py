"""Multicanonical weights, how they are learnt, and the histogram of energies that they are learnt from."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl.plugin import Array, Record, inline
from ppl.plugin.chains import Chain, Plan, plan
from ppl.plugin.tempering import SEGMENTS, Rung
from ppl.samplers.tempered.batches import LogSums, log_add

STATIONS, SWEEPS_AT_A_STATION, STATIONS_AT_AN_END = 16, 64, 4
MOST_LEVELS, BINS = 16384, 256
"""Evenly spaced energies get a bin each, up to this many. Any others get this number of bins over their range."""
NEARLY_ZERO = 1e-200
"""Stands for beta = 0, at which an infinite energy would no longer be ruled out."""
WIDEST_GAP = 4
"""Knots this far apart count as neighbours if none between was visited, as where a spectrum lacks some levels."""


def survey(rung: Rung, stream: Array, low: float, high: float) -> Array:
    """Energies (direction, station, sweep) at evenly spaced betas, first cooling and then warming.

    Each direction starts beyond the range, so that both phases of a first-order transition within it are seen.
    """
    chain, own, betas = Chain(rung.sweep, stream), float(rung.beta), np.linspace(low, high, STATIONS)
    log_ratios = np.zeros((2, STATIONS, SWEEPS_AT_A_STATION))

    def stay(beta: float, row: Array) -> None:
        loading = plan.load(rung.beta).at(np.array([beta or NEARLY_ZERO]))
        chain.warm_up(len(row), Plan([loading], [plan.value(rung.log_ratio).along(row)]))

    for rows, ordered, beyond in (
        (log_ratios[0], betas, min(2 * low, 0)),
        (log_ratios[1, ::-1], betas[::-1], max(2 * high, 0)),
    ):
        for beta in np.linspace(beyond, ordered[0], STATIONS_AT_AN_END):
            stay(beta, np.zeros(2 * SWEEPS_AT_A_STATION))
        for beta, row in zip(ordered, rows):
            stay(beta, row)
    rung.beta[...] = own
    return -log_ratios[..., SWEEPS_AT_A_STATION // 4 :]


class Spectrum(NamedTuple):
    """What the surveys say of the energies."""

    ends: tuple[float, float]
    """The typical energy at the highest beta and at the lowest. A round trip joins them."""
    knots: Array
    """Evenly spaced energies, between which the histogram is to be flat."""
    slopes: Array
    """A first guess at the derivative of the entropy, between neighbouring knots."""
    bins: Array
    """Evenly spaced energies, well beyond the knots."""
    discrete: bool
    spread: float
    """The typical standard deviation of the energy at one beta."""


def spectrum_of(surveys: Array, low: float, high: float) -> Spectrum:
    """From several chains' surveys, whose first two axes are joined."""
    ends = np.median(surveys[:, -1], axis=1).min(), np.median(surveys[:, 0], axis=1).max()
    bottom, top = np.quantile(surveys[:, -1], 0.05, method="lower"), np.quantile(surveys[:, 0], 0.95)
    bottom, top = min(bottom, np.quantile(surveys, 0.005, method="lower"), ends[0]), max(top, ends[1])
    span, unit = float(np.ptp(surveys)) or 1.0, _level_spacing(surveys)
    width = unit or span / BINS
    bottom = surveys.min() + width * math.floor((bottom - surveys.min()) / width + 1e-6)
    spacing = width * max(1, math.ceil((top - bottom) / width / SEGMENTS - 1e-6))
    knots = bottom + spacing * np.arange(max(1, math.ceil((top - bottom) / spacing - 1e-6)) + 1)
    # The entropy's derivative is the beta at which an energy is typical.
    means = np.sort(surveys.mean((0, 2)))
    slopes = np.interp(knots[1:] - spacing / 2, means, np.linspace(high, low, STATIONS))
    margin = math.ceil(span / width)
    bins = bottom + width * np.arange(-margin, 2 * margin + 1)
    return Spectrum(ends, knots, slopes, bins, bool(unit), float(surveys.std(2).mean()) or span)


def _level_spacing(energies: Array) -> float:
    """The greatest number of which all differences are multiples, or 0 if there is none of a useful size."""
    span, gaps = np.ptp(energies), np.diff(np.unique(energies))
    gaps = gaps[gaps > 1e-9 * span]
    for unit in gaps.min() / np.arange(1, 21) if gaps.size else ():
        if span / unit <= MOST_LEVELS and np.abs(gaps / unit - np.rint(gaps / unit)).max() < 1e-6:
            return float(span / round(span / unit))
    return 0.0


class Weights(Record):
    """The log-weight of an energy: linear between `knots`, and canonical beyond them.

    `grid` and `lines` are the walker's own parameters, as in `Path.piecewise`.
    """

    grid: Array
    lines: Array
    knots: Array
    slopes: Array
    """Minus the log-weight's derivative: below the knots, between neighbours, and above them."""
    evidence: Array
    """How many visits each slope between knots rests on."""

    def place(self, knots: Array, slopes: Array) -> None:
        self.knots, self.slopes = knots.copy(), slopes.copy()
        self.grid[:] = knots[0], knots[1] - knots[0]
        values = -np.append(0, np.cumsum(slopes[1:-1] * np.diff(knots)))
        used = np.minimum(np.arange(self.lines.shape[1]), len(knots))
        below = np.maximum(used - 1, 0)
        self.lines[:] = values[below] + slopes[used] * knots[below], slopes[used]


@inline
def log_weight(weights: Weights, energy: float) -> float:
    place = int(min(max((energy - weights.grid[0]) / weights.grid[1] + 1, 0.0), SEGMENTS + 1))
    return float(weights.lines[0, place] - weights.lines[1, place] * energy)


class Histogram(Record):
    """One chain's energies after every sweep, since its weights last changed. The outer bins take all beyond."""

    centres: Array
    visits: Array
    offsets: Array
    """For each bin, the sum of the energies' distances from its centre."""
    sums: LogSums
    """Of the reciprocal weights in each bin; and last, of the ratios of the model's weight to the walker's."""

    def __init__(self, centres: Array) -> None:
        visits, offsets = np.zeros((2, len(centres)))
        super().__init__(
            centres=centres.copy(), visits=visits, offsets=offsets, sums=LogSums(len(centres) + 1)
        )


@inline
def count(histogram: Histogram, batch: int, energy: float, weight: float, beta: float) -> None:
    """Add an energy that has this log-weight. `beta` is the model's."""
    centres, logs = histogram.centres, histogram.sums.logs
    last = len(centres) - 1
    k = int(min(max((energy - centres[0]) / (centres[1] - centres[0]) + 0.5, 0.0), last))
    histogram.visits[k] += 1
    histogram.offsets[k] += energy - centres[k]
    logs[batch, k] = log_add(logs[batch, k], -weight)
    logs[batch, last + 1] = log_add(logs[batch, last + 1], -weight - beta * energy)


def flatten(weights: Sequence[Weights], histograms: Sequence[Histogram]) -> None:
    """Berg's recursion (J. Stat. Phys. 82, 323, 1996), on all chains' visits.

    The ratio of the visits to two neighbouring knots corrects the slope between them, in proportion to its share of
    all the evidence so far. It needs no round trip, only that the walkers are in equilibrium locally.
    """
    knots, slopes, evidence = weights[0].knots, weights[0].slopes.copy(), weights[0].evidence.copy()
    spacing, centres = knots[1] - knots[0], histograms[0].centres
    visits = np.sum([histogram.visits for histogram in histograms], 0)
    # A bin's visits are shared between the two knots around it, so that a knot's count is centred on it.
    places = (centres - knots[0]) / spacing + 1
    inside = (places > 0) & (places < len(knots) + 1)
    below, share = np.divmod(np.round(places[inside], 6), 1)
    counts = sum(
        np.bincount(below.astype(int) + up, visits[inside] * part, len(knots) + 3)
        for up, part in enumerate((1 - share, share))
    )[1 : len(knots) + 1]  # type: ignore[index]
    visited = np.flatnonzero(counts)
    for a, b in itertools.pairwise(visited):
        if b - a <= WIDEST_GAP:
            new = counts[a] * counts[b] / (counts[a] + counts[b])
            evidence[a:b] += new
            slopes[1 + a : 1 + b] += (
                new / evidence[a:b] * math.log(counts[b] / counts[a]) / ((b - a) * spacing)
            )
    for own in weights:
        own.place(knots, slopes)
        own.evidence = evidence.copy()
