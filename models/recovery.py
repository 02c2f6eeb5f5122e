"""What the scripts on simulated data share: a table of estimates beside the truth, and a band of draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes


def print_recovery(idata: Any, truth: Mapping[str, float], group: str = "posterior") -> None:
    print(f"{'':<12}{'true':>8}{'mean':>8}{'95% interval':>20}")
    for name, value in truth.items():
        draws = idata[group][name].values
        low, high = np.quantile(draws, [0.025, 0.975])
        print(f"{name:<12}{value:8.2f}{draws.mean():8.2f}{low:11.2f} to{high:6.2f}")


def band(axes: Axes, x: Any, draws: Any, label: str, colour: str = "C0") -> None:
    """The median and the central 90% of draws whose first two axes are chain and draw."""
    low, middle, high = np.quantile(draws, [0.05, 0.5, 0.95], axis=(0, 1))
    axes.fill_between(x, low, high, color=colour, alpha=0.25, linewidth=0)
    axes.plot(x, middle, color=colour, label=f"{label}, median and 90%")
