"""R-hat, effective sample size and Monte Carlo standard error of arrays (chain, draw, ...).

The definitions are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021), arXiv:1903.08008.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from ppl.diagnostics.mixing import MIN_DRAWS, chunks, columns, measure, split
from ppl.native.jit import entry
from ppl.native.memory import Array


def rhat(draws: ArrayLike) -> Any:
    """The rank-normalised split R-hat of each element of `draws`, an array (chain, draw, ...).

    It is NaN for a constant, and defined for one chain too.
    """
    return _each_column(_rhat, draws)


def ess(draws: ArrayLike, method: Literal["bulk", "tail", "mean"] = "bulk") -> Any:
    """The effective sample size of each element of `draws`, an array (chain, draw, ...).

    The `method` "bulk" is for its ranks, "tail" for its 5% and 95% quantiles, and "mean" for its mean.
    It is NaN for a constant, which may as well be a chain that never moved.
    """
    if method not in _ESS:
        raise ValueError(f"The method of ess is 'bulk', 'tail' or 'mean', not {method!r}.")
    return _each_column(_ESS[method], draws)


def mcse(draws: ArrayLike) -> Any:
    """The Monte Carlo standard error of each element's mean in `draws` (chain, draw, ...). Zero for a constant."""
    return _each_column(_mcse, draws)


def _each_column(function: Callable[[Array], Array], draws: ArrayLike) -> Any:
    array = np.asarray(draws)
    if array.ndim < 2 or array.dtype.kind not in "biuf":
        raise ValueError(
            f"Draws must be numbers of shape (chain, draw, ...), not {array.dtype} of shape {array.shape}. "
            "For a single chain x, pass x[None]."
        )
    if array.shape[1] < MIN_DRAWS or array.size == 0:
        return np.full(array.shape[2:], np.nan)[()]
    with np.errstate(invalid="ignore", over="ignore"):
        values = [
            np.where(np.isnan(series).any(axis=(1, 2)), np.nan, function(series))
            for series in chunks(columns(array))
        ]
    return np.concatenate(values).reshape(array.shape[2:])[()]


def rhat_and_least_ess(draws: Array) -> tuple[float, float]:
    """`rhat`, and the lesser of the bulk and tail `ess`, of one element's draws (chain, draw). They share the ranks."""
    series = np.array(draws[None], np.float64, order="C")
    if np.isnan(series).any():
        return math.nan, math.nan
    with np.errstate(invalid="ignore", over="ignore"):
        bulk = measure(_normal_scores(halves := split(series)))
        return np.fmax(bulk.rhat, _tail_rhat(halves))[0], np.fmin(bulk.ess, _tail_ess(series))[0]


def _rhat(series: Array) -> Array:
    halves = split(series)
    return np.asarray(np.fmax(measure(_normal_scores(halves), every_lag=False).rhat, _tail_rhat(halves)))


def _tail_rhat(halves: Array) -> Array:
    ordered = np.sort(halves.reshape(len(halves), -1))  # Several times faster than `np.median`.
    middle = ordered.shape[1] // 2
    median = (ordered[:, middle - 1] + ordered[:, middle]) / 2
    return measure(_normal_scores(np.abs(halves - median[:, None, None])), every_lag=False).rhat


def _tail_ess(series: Array) -> Array:
    # A quantile that is interpolated between two draws has the same draws below it as the lower of the two.
    ordered = np.sort(series.reshape(len(series), -1))
    quantiles = (ordered[:, int(share * (ordered.shape[1] - 1)), None, None] for share in (0.05, 0.95))
    low, high = (measure(split(series <= quantile).astype(float)).ess for quantile in quantiles)
    return np.asarray(np.fmin(low, high))


def _mean_ess(series: Array) -> Array:
    return measure(split(series)).ess


def _mcse(series: Array) -> Array:
    deviation = (series - series[:, :1, :1]).std(axis=(1, 2), ddof=1)
    return np.where(deviation == 0, 0.0, deviation / np.sqrt(_mean_ess(series)))


_ESS: dict[str, Callable[[Array], Array]] = {
    "bulk": lambda series: measure(_normal_scores(split(series))).ess,
    "tail": _tail_ess,
    "mean": _mean_ess,
}


def _normal_scores(halves: Array) -> Array:
    flat = halves.reshape(len(halves), -1)
    scores = np.empty(flat.shape)
    _score(flat, np.argsort(flat), _score_table(flat.shape[1]), scores)
    return scores.reshape(halves.shape)


@functools.lru_cache(maxsize=1)
def _score_table(size: int) -> Array:
    """Blom's normal score for each rank 1, 1.5, 2, ..., size. Ties share the mean of their ranks."""
    from scipy.special import ndtri

    return np.asarray(ndtri((np.arange(2, 2 * size + 1) / 2 - 3 / 8) / (size + 1 / 4)))


@entry
def _score(values: Array, order: Array, table: Array, out: Array) -> None:
    for column in range(len(values)):
        row, ranked, first = values[column], order[column], 0
        for last in range(len(row)):
            if last == len(row) - 1 or row[ranked[last + 1]] != row[ranked[last]]:
                for tied in range(first, last + 1):
                    out[column, ranked[tied]] = table[first + last]
                first = last + 1
