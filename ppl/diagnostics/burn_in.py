"""Whether chains have forgotten where they started, and how long that took."""

import warnings
from typing import Any

import numpy as np

from ppl.diagnostics.health import SamplingWarning
from ppl.diagnostics.mixing import MIN_DRAWS, chunks, columns, screen, spaced
from ppl.diagnostics.results import dataset, variables
from ppl.native.memory import Array

_HARMLESS = 0.1  # Variance between half chains, as a share of that within, that always passes: R-hat 1.05.
_APART = 2.0  # The same share for chains in different places: R-hat 1.7.
_FALSE_ALARMS = 0.002


def agree(draws: Array) -> bool:
    """Whether all half chains of (chain, draw, ...) have the same location and spread in every element.

    They may differ by what their autocorrelation explains, allowing for the number of elements. A drift
    looks like a long autocorrelation, so a half chain is taken to be worth at least four independent
    draws, and more if it is long. Elements that are constant or not finite are passed over.
    """
    if draws.shape[1] < MIN_DRAWS:
        return False
    mixing = screen(spaced(draws))
    # Short chains understate their autocorrelation time, hence the factor.
    time = np.fmin(2 * np.maximum(mixing.time_within, 1), mixing.length / max(4, mixing.length**0.5 / 2))
    limit = mixing.between_limit(time, _FALSE_ALARMS / max(1, mixing.between.size))
    return not np.any(mixing.between > np.maximum(limit, _HARMLESS))


def separated(draws: Array) -> bool:
    """Whether chains (chain, draw, ...) have settled apart, so that more time would leave them as they are.

    Each agrees with itself, and in some element each mixes fast within a range that does not overlap the others'.
    """
    if not all(agree(chain[None]) for chain in draws):
        return False
    mixing = screen(spaced(draws))
    return bool(np.any((mixing.between > _APART) & (mixing.time_within < mixing.length / 10)))


def suggest_burn_in(idata: Any, *, group: str = "posterior") -> int:
    """How many draws to discard from the start of each chain of a finished run `idata`, judged by its `group`.

    It is twice the time that the slowest variable took to reach the middle half of its later values, or
    more if the rest does not yet `agree`. If even the second halves disagree, it warns and returns half.
    """
    arrays = [columns(array) for array in variables(dataset(idata, group)).values()]
    if not arrays or arrays[0].shape[1] < 2 * MIN_DRAWS:
        raise ValueError(f"A burn-in needs a variable with at least {2 * MIN_DRAWS} draws a chain.")
    half = arrays[0].shape[1] // 2
    count = min(half, 2 * max(_arrival(series) for array in arrays for series in chunks(array)))
    while not all(agree(array[:, count:]) for array in arrays):
        if count == half:
            warnings.warn(
                "The chains still disagree in their second halves, so no burn-in is enough. Run them for "
                "longer, or use a sampler that mixes better.",
                SamplingWarning,
                stacklevel=2,
            )
            break
        count = min(half, max(2 * count, half // 16, 1))
    return count


def _arrival(series: Array) -> int:
    """The first draw by which every chain has entered or crossed the quartiles of the second halves."""
    series = series[np.isfinite(series).all(axis=(1, 2))]
    if not series.size:
        return 0
    low, high = np.quantile(series[:, :, series.shape[2] // 2 :], (0.25, 0.75), axis=(1, 2), keepdims=True)
    arrived = (np.maximum.accumulate(series, axis=2) >= low) & (np.minimum.accumulate(series, axis=2) <= high)
    return int((~arrived).sum(axis=2).max())
