"""Plots that ArviZ lacks, on matplotlib axes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from ppl.diagnostics.estimates import estimate_mean
from ppl.diagnostics.mixing import MIN_DRAWS
from ppl.diagnostics.results import Quantity, dataset, draws_of
from ppl.diagnostics.uniformity import GRID, TESTS, band, counts_below, least_tail, moment_p_values

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["calibration", "running_estimate", "snapshots"]

_POINTS = 40
_MAX_PANELS = 100
_MAX_CURVES = 40
_MAX_KEYED = 12


def running_estimate(
    idata: Any,
    g: Quantity,
    *,
    exact: float | None = None,
    level: float = 0.95,
    group: str = "posterior",
    ax: "Axes | None" = None,
) -> "Axes":
    """The estimate of E[g] from the first n draws of all chains, against n, in the band of its interval.

    `g` is as for `ppl.expectation`, with one number a draw. `exact` adds a line to compare with.
    The draws are those of this `group` of `idata`, the band has this `level`, and `ax` is where to draw.
    """
    import matplotlib.pyplot as plt

    data = dataset(idata, group, g)
    draws = draws_of(data, g)
    if draws.ndim != 2:
        raise ValueError(
            f"A running estimate needs one number a draw, not shape {draws.shape[2:]}. "
            "Pick an element, as in lambda p: p['x'][..., 0]."
        )
    length = draws.shape[1]
    first = min(length, max(5 * MIN_DRAWS, length // 1000))
    counts = np.unique(np.geomspace(first, length, _POINTS).round().astype(int))
    found = [estimate_mean(draws[:, :count], data.isel(draw=slice(count))) for count in counts]
    low, high = np.transpose([each.interval(level) for each in found])
    ax = ax or plt.subplots(layout="constrained")[1]
    (line,) = ax.plot(counts, [each.mean for each in found], label=f"estimate: {found[-1]}")
    ax.fill_between(
        counts, low, high, color=line.get_color(), alpha=0.25, lw=0, label=f"{100 * level:g}% interval"
    )
    if exact is not None:
        ax.axhline(exact, color="black", linestyle="--", linewidth=1, label="exact")
    ax.set(xscale="log", xlabel="draws in each chain")
    ax.set_ylabel(f"mean of {g}" if isinstance(g, str) else "estimate", parse_math=False)
    ax.legend()
    return ax


def snapshots(
    source: Any,
    name: str | None = None,
    *,
    chain: int = 0,
    draws: Sequence[int] | None = None,
    titles: Sequence[str] | None = None,
    columns: int = 4,
    cmap: str | None = None,
    key: bool = True,
    group: str = "posterior",
    axes: ArrayLike | None = None,
) -> Any:
    """Pictures of a two-dimensional field on one colour scale. Returns the axes, one for each.

    `source` is a result, with the field's `name`, or an array (picture, row, column). `draws` are positions
    among the stored draws; by default all of them, or 12 evenly spaced if there are more. They are of one `chain`
    of this `group`. The panels have `titles`, and fill your `axes` or a new figure of so many `columns`. `cmap` names
    the colours, and `key` adds a bar that says what they stand for.
    """
    if name is None:
        if not isinstance(source, np.ndarray | Sequence):
            raise ValueError("Name the field to draw, as in snapshots(idata, 'x').")
        pictures = np.asarray(source)
        labels = np.arange(len(pictures))
    else:
        data = dataset(source, group, name)
        pictures = draws_of(data, name)[chain]
        labels = data["draw"].values
    if pictures.ndim != 3:
        raise ValueError(f"A snapshot needs a field of two dimensions, not of shape {pictures.shape[1:]}.")
    spread = np.linspace(0, len(pictures) - 1, min(12, len(pictures))).round().astype(int)
    chosen = spread if draws is None else np.asarray(draws, int)
    if not 0 < len(chosen) <= _MAX_PANELS:
        raise ValueError(f"Choose from 1 to {_MAX_PANELS} draws to show, not {len(chosen)}.")
    titles = [f"draw {label}" for label in labels[chosen]] if titles is None else titles
    panels = _panels(axes, len(chosen), columns, (2.4, 2.6))
    if len(panels) < len(chosen) or len(titles) != len(chosen):
        raise ValueError(
            f"{len(chosen)} pictures need as many axes and titles; got {len(panels)} and {len(titles)}."
        )
    shown = pictures[chosen]
    values = np.unique(shown)
    cmap = cmap or ("gray" if len(values) <= 2 else "viridis")
    for ax, picture, title in zip(panels, shown, titles):
        image = ax.imshow(
            picture, cmap=cmap, vmin=pictures.min(), vmax=pictures.max(), interpolation="nearest"
        )
        ax.set(xticks=[], yticks=[])
        ax.set_title(title, fontsize="medium")
    if key:
        _add_key(image, panels[: len(chosen)], values.astype(float), name or "value")
    return panels[: len(chosen)]


def _add_key(image: Any, panels: Any, values: Any, label: str) -> None:
    """A colour bar, with a block for each value if there are few."""
    steps = {}
    if 1 < len(values) <= _MAX_KEYED:
        middles = (values[1:] + values[:-1]) / 2
        edges = np.r_[2 * values[0] - middles[0], middles, 2 * values[-1] - middles[-1]]
        steps = {"boundaries": edges, "values": values, "ticks": values}
    bar = image.figure.colorbar(image, ax=list(panels), shrink=0.4, aspect=8, **steps)
    bar.set_label(label, parse_math=False)


def calibration(
    result: Any, names: str | Sequence[str] | None = None, *, columns: int = 3, axes: ArrayLike | None = None
) -> Any:
    """The ranks in a `result` of `ppl.calibrate`: their empirical CDF less the uniform one. Returns the axes.

    Each element is a curve, which is red if it fails: by leaving the band, or by its mean or spread. Of a large
    variable the 40 worst are drawn. An arch means that the draws are too high, and a bowl too low. A curve above zero
    and then below means that they are too narrow, and the reverse too wide. By default all `names` are shown, or the
    12 worst if there are more. They fill your `axes`, or a new figure of so many `columns`.
    """
    if not hasattr(result, "ranks"):
        raise TypeError(f"calibration takes what ppl.calibrate returns, not {type(result).__name__}.")
    known = result.p_values
    worst = sorted(known, key=known.get)[:12]
    chosen = (
        [n for n in known if n in worst] if names is None else [names] if isinstance(names, str) else names
    )
    if not chosen or any(name not in known for name in chosen):
        raise ValueError(f"names is {names!r}, but the result has ranks of {', '.join(map(repr, known))}.")
    panels = _panels(axes, len(chosen), columns, (3.2, 2.6))
    if len(panels) < len(chosen):
        raise ValueError(f"{len(chosen)} variables need as many axes; got {len(panels)}.")
    for ax, name in zip(panels, chosen):
        ranks = result.ranks[name].values
        runs, counts = len(ranks), counts_below(ranks)
        level, moments = result.alpha / (len(known) * len(counts) * TESTS), moment_p_values(ranks)
        low, high = band(runs, level)
        ax.fill_between(GRID, low / runs - GRID, high / runs - GRID, color="0.87", linewidth=0)
        failed = ((counts < low) | (counts > high)).any(1) | (moments < level)
        shown = np.lexsort([np.minimum(least_tail(counts, runs), moments), ~failed])[:_MAX_CURVES][::-1]
        for curve, fails in zip(counts[shown], failed[shown]):
            colour, faint = "C3" if fails else "C0", len(counts) > 1 and not fails
            ax.plot(GRID, curve / runs - GRID, color=colour, linewidth=1, alpha=0.5 if faint else 1)
        ax.set(xlim=(0, 1), xlabel="rank of the true value", ylabel="ECDF less uniform")
        ax.set_title(f"{name} (p = {known[name]:.2g})", fontsize="medium", parse_math=False)
    return panels[: len(chosen)]


def _panels(axes: ArrayLike | None, count: int, columns: int, inches: tuple[float, float]) -> Any:
    """The user's axes as a flat array, or those of a new figure with panels of this size."""
    import matplotlib.pyplot as plt

    if axes is not None:
        return np.ravel(np.asarray(axes, object))
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    figure = plt.figure(figsize=(inches[0] * columns, inches[1] * rows), layout="constrained")
    return np.array([figure.add_subplot(rows, columns, 1 + place) for place in range(count)], object)
