"""Estimates from correlated draws, with Monte Carlo errors and intervals."""

import contextlib
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl.diagnostics.convergence import ess
from ppl.diagnostics.mixing import MIN_DRAWS, chunks, columns
from ppl.diagnostics.results import Quantity, dataset, draws_of, variables
from ppl.diagnostics.reweighting import MOST_JOINED, Reweighting
from ppl.native.memory import Array

if TYPE_CHECKING:
    import xarray

_BLOCKS, _REWEIGHTED_BLOCKS = 128, 63
_FEW_VISITS = 8
_CLEAR_DIRECTION = 4  # Standard errors in the length of the mean unit vector.


@dataclass(frozen=True)
class Estimate:
    """A Monte Carlo estimate. Each field is a float, or an array of the quantity's shape."""

    mean: Any
    """The estimate."""
    mcse: Any
    """The standard error of `mean`, allowing for autocorrelation."""
    ess: Any
    """How many independent draws, or blocks for `estimate`, would give that error."""
    _degrees: Any = field(repr=False)
    _slope: Any = field(repr=False)  # How fast a draw's variance grows with its mean.
    _bounds: tuple[float, float] = field(default=(-np.inf, np.inf), repr=False)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """A confidence interval for the exact value: about the Monte Carlo error, not the posterior's spread.

        A skewed quantity has its smallest error estimates just when its mean comes out too small. So, as in
        Wilson's interval for a proportion, each end uses the variance that would hold if it were the truth.
        """
        from scipy.special import stdtrit

        if not 0 < level < 1:
            raise ValueError(f"The level of an interval lies between 0 and 1, such as 0.95; got {level}.")
        quantile = stdtrit(self._degrees, (1 + level) / 2)
        shift, ends = np.nan_to_num(quantile**2 * self._slope / (2 * self.ess)), []
        for side in (-1, 1):
            # Visits to the long tail vary in length. If exponentially, the skew is half as large again.
            lean = np.where(side * shift > 0, 1.5 * shift, shift)
            ends.append(
                np.clip(self.mean + lean + side * np.hypot(lean, quantile * self.mcse), *self._bounds)
            )
        return ends[0], ends[1]

    def __str__(self) -> str:
        if np.ndim(self.mean) or not 0 < self.mcse < np.inf:
            return f"{self.mean} ± {self.mcse}"
        places = max(0, 1 - int(np.floor(np.log10(self.mcse))))
        return f"{self.mean:.{places}f} ± {self.mcse:.{places}f}"


def expectation(
    idata: Any, g: Quantity, *, group: str = "posterior", beta: Any = None, energy: str | None = None
) -> Estimate:
    """The estimate of E[g]. `g` is a variable's name, or a function of the group's Dataset.

    For a probability, return booleans: `expectation(idata, lambda p: p["x"] > 2)`.
    With `beta`, a number or an array whose axes come first in the result, the draws are reweighted to that inverse
    temperature of the model's energy. `energy` names it if there are several. A beta out of the run's reach is refused.
    For the name of an angle it is the mean direction, which does not depend on the branch cut.
    """
    is_angle = isinstance(g, str) and g in json.loads(dataset(idata, group, g).attrs.get("angles", "[]"))
    if beta is not None or energy is not None:
        if is_angle:
            raise ValueError(
                f"{g!r} holds angles, whose plain mean depends on the branch cut. Reweight a function of them, "
                f"such as lambda p: np.cos(p[{g!r}])."
            )
        return _reweighted_mean(_reweighting(idata, group, beta, energy, g), g)
    data = dataset(idata, group, g)
    return _mean_direction(draws_of(data, g)) if is_angle else estimate_mean(draws_of(data, g), data)


def _mean_direction(angles: Array) -> Estimate:
    """Of (chain, draw, ...), by the delta method. The error is infinite if the draws show no preferred direction."""
    direction = np.arctan2(np.sin(angles).mean((0, 1)), np.cos(angles).mean((0, 1)))
    along, across = _of_mean(np.cos(angles - direction)), _of_mean(np.sin(angles - direction))
    is_clear = along.mean > _CLEAR_DIRECTION * np.maximum(along.mcse, across.mcse)
    error = np.where(is_clear, across.mcse / np.where(is_clear, along.mean, 1), np.inf)[()]
    return Estimate(direction, error, across.ess, across._degrees, np.zeros_like(error))


def _reweighting(idata: Any, group: str, beta: Any, energy: str | None, g: object = None) -> Reweighting:
    if group not in ("posterior", "tempered", "multicanonical"):
        raise ValueError(f"beta= reweights a run's own draws, and cannot be combined with group={group!r}.")
    dataset(idata, group)
    source = Reweighting(idata, beta, energy, g)
    _require_draws(source.length)
    return source


def _reweighted_mean(source: Reweighting, g: Quantity) -> Estimate:
    value = source.values_of(g)
    if source.mixed_copies(g, value) > MOST_JOINED:  # A resample gives each copy its own weights.
        return _reweighted_statistic(source, lambda data: draws_of(data, g).mean((0, 1)))
    is_event = bool(((value == 0) | (value == 1)).all())

    def summarize(series: Array, variance: Array, draws: float) -> Array:
        own = _of_mean(series)
        with np.errstate(divide="ignore", invalid="ignore"):
            size = np.where(own.mcse > 0, variance / own.mcse**2, draws)
        slope = 1 - 2 * own.mean if is_event else own._slope * size / own.ess
        return np.array([own.mean, own.mcse, size, own._degrees, slope])

    mean, error, size, degrees, slope = source.means(g, value, summarize)
    return Estimate(mean, error, size, degrees, slope, (0.0, 1.0) if is_event else (-np.inf, np.inf))


def _reweighted_statistic(source: Reweighting, statistic: Callable[["xarray.Dataset"], Any]) -> Estimate:
    blocks = min(source.length, max(MIN_DRAWS, _REWEIGHTED_BLOCKS // source.chains))
    whole, replicated = source.statistics(functools.partial(_reduced, statistic), blocks)
    return replace(_of_mean(replicated, most=source.chains * blocks), mean=whole[()])


def estimate_mean(draws: Array, data: "xarray.Dataset") -> Estimate:
    """The mean of (chain, draw, ...), which is a function of the variables in `data`."""
    result = _of_mean(draws)
    return _as_probability(result, data, draws) if ((draws == 0) | (draws == 1)).all() else result


def _as_probability(result: Estimate, data: "xarray.Dataset", draws: Array) -> Estimate:
    """A few visits to a rare event, or none, cannot show how long visits last, and mostly understate it.

    So the fewer there were, the more the effective sample size leans on the slowest variable's.
    """
    total = draws.shape[0] * draws.shape[1]
    size, error = np.nan_to_num(result.ess, nan=total), result.mcse
    visits = size * result.mean * (1 - result.mean)
    if np.any(visits < _FEW_VISITS):
        sizes = [ess(columns(array)[:, :, :64], "mean") for array in variables(data).values()]
        slowest = np.fmin.reduce(np.concatenate([*sizes, [total]]))
        shrink = np.minimum(slowest / size, 1) ** (np.maximum(0, 1 - visits / _FEW_VISITS) ** 2)
        size, error = size * shrink, error / np.sqrt(shrink)
    return Estimate(result.mean, error, size, _degrees(size, len(draws)), 1 - 2 * result.mean, (0.0, 1.0))


def estimate(
    idata: Any,
    statistic: Callable[["xarray.Dataset"], Any],
    *,
    group: str = "posterior",
    beta: Any = None,
    energy: str | None = None,
) -> Estimate:
    """A smooth function of averages, such as a specific heat, with its block-jackknife error.

    `statistic` gets the group's Dataset with the chains joined into one, and reduces over chain and draw:
    `estimate(idata, lambda p: p["H"].var())`. Any correlation that is left between blocks is allowed for.
    `beta` and `energy` are as in `expectation`. The statistic then gets a resample, with that beta as `p.beta`.
    """
    import xarray

    if beta is not None or energy is not None:
        return _reweighted_statistic(_reweighting(idata, group, beta, energy), statistic)
    data = dataset(idata, group)
    chains, length = data.sizes["chain"], data.sizes["draw"]
    _require_draws(length)
    labels = {name: x for name, x in data.coords.items() if not {"chain", "draw"} & set(x.dims)}
    joined = xarray.Dataset(
        {
            name: (
                data[name].transpose("chain", "draw", ...).dims,
                x.reshape(1, chains * length, *x.shape[2:]),
            )
            for name, x in variables(data).items()
        },
        labels,
    )
    whole, every = _reduced(statistic, joined), np.arange(chains * length)
    joined = _without_spare_arrays(joined, statistic, whole)
    blocks = min(length, max(MIN_DRAWS, _BLOCKS // chains))
    pseudovalues = [
        (len(every) / len(block) - 1)
        * (whole - np.asarray(statistic(joined.isel(draw=np.delete(every, block)))))
        for chain in every.reshape(chains, length)
        for block in np.array_split(chain, blocks)
    ]
    result = _of_mean(np.reshape(pseudovalues, (chains, blocks, *whole.shape)), most=chains * blocks)
    return replace(result, mean=whole[()])


def _reduced(statistic: Callable[["xarray.Dataset"], Any], data: "xarray.Dataset") -> Array:
    try:
        value = statistic(data)
    except (KeyError, AttributeError) as error:
        error.add_note(f"A statistic sees the variables kept at every draw: {', '.join(map(str, data))}.")
        raise
    if "draw" in getattr(value, "dims", ()) or np.shape(value)[:2] == (1, data.sizes.get("draw")):
        raise ValueError(
            "The statistic must reduce over chain and draw, as p['H'].var() does. For the mean of a value "
            "at each draw, use ppl.expectation."
        )
    return np.asarray(value, float)


def _without_spare_arrays(
    data: "xarray.Dataset", statistic: Callable[["xarray.Dataset"], Any], value: Array
) -> "xarray.Dataset":
    """Each block copies the data, so drop fields and vectors if the statistic is the same without them."""
    scalars = data.drop_vars([name for name, variable in data.data_vars.items() if variable.ndim > 2])
    with contextlib.suppress(Exception):  # Whatever it raises, it needed one of them.
        if np.array_equal(statistic(scalars), value):
            return scalars
    return data


def _of_mean(draws: Array, most: float = np.inf) -> Estimate:
    """The mean of (chain, draw, ...), with an effective sample size of at most `most`."""
    size = np.minimum(ess(draws, "mean"), most)
    _require_draws(draws.shape[1])
    moments = np.hstack([_moments(series) for series in chunks(columns(draws))])
    mean, variance, third = moments.reshape(3, *draws.shape[2:])
    with np.errstate(invalid="ignore"):
        error = np.where(variance == 0, 0.0, np.sqrt(variance / size))[()]
        return Estimate(mean, error, size, _degrees(size, len(draws)), third / variance)


def _moments(series: Array) -> Array:
    first = np.nan_to_num(series[:, :1, :1], posinf=0, neginf=0)  # Shifted by this, a constant is exactly 0.
    series -= first
    mean = series.mean(axis=(1, 2), keepdims=True)
    series -= mean
    squares = series * series
    variance = squares.sum(axis=(1, 2)) / (series.shape[1] * series.shape[2] - 1)
    return np.array([(first + mean).ravel(), variance, (squares * series).mean(axis=(1, 2))])


def _degrees(size: Any, chains: int) -> Any:
    """Student's degrees of freedom: summing lags over a few autocorrelation times leaves this many."""
    return np.fmax(size / 4, max(chains - 1, 1))


def _require_draws(length: int) -> None:
    if length < MIN_DRAWS:
        raise ValueError(f"An error bar needs at least {MIN_DRAWS} draws a chain; there are {length}.")
