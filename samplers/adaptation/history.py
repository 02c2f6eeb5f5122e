"""The draws of one warm-up window: kept by the kernel, and read between windows."""

import math
from collections.abc import Sequence

import numpy as np

from ppl.plugin import Array, Record, inline
from ppl.plugin.lowlevel import address, copy_bytes

MOST_NUMBERS = 2**20
"""A chain keeps about this many numbers of each kind, but never fewer than FEWEST_ROWS draws."""
FEWEST_ROWS = 24


class History(Record):
    """Nothing is kept until `open_window`."""

    draws: Array
    """With axes (kind, draw, element). The kinds are positions and, for NUTS, gradients."""
    log_densities: Array
    labels: Array
    """The region that each draw was made in."""
    kept: int = 0
    stride: int = 1
    wait: int = 0
    """Iterations until the next draw is kept."""


def new_history(kinds: int, rows: int, dim: int) -> History:
    rows = min(rows, max(FEWEST_ROWS, MOST_NUMBERS // max(dim, 1)))
    return History(
        draws=np.zeros((kinds, rows, dim)), log_densities=np.zeros(rows), labels=np.zeros(rows, int)
    )


def open_window(history: History, span: int, skip: int = 0) -> None:
    """Forget all, and keep evenly spaced draws from the next `span` iterations but for the first `skip`."""
    stride = max(1, math.ceil((span - skip) / len(history.labels)))
    history.kept, history.stride, history.wait = 0, stride, skip + stride


@inline
def remember(history: History, position: Array, gradient: int, log_density: float, label: int) -> None:
    """Count an iteration, and keep its draw if due. `gradient` is an address, or 0 for none."""
    history.wait -= 1
    if history.wait == 0 and history.kept < history.labels.size:
        size = 8 * position.size
        row = address(history.draws) + history.kept * size
        copy_bytes(row, address(position), size)
        if gradient:
            copy_bytes(row + history.labels.size * size, gradient, size)
        history.log_densities[history.kept], history.labels[history.kept] = log_density, label
        history.kept += 1
        history.wait = history.stride


def next_end(ends: Sequence[int], done: int, length: int) -> int:
    return min((end for end in ends if end > done), default=length)
