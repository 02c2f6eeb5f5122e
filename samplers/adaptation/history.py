"""The draws of one warm-up window: kept by the kernel, and read between windows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl.plugin import Array, State, inline
from ppl.plugin.lowlevel import address, copy_bytes

MOST_NUMBERS = 2**20
"""A chain keeps about this many numbers of each kind, but never fewer than FEWEST_ROWS draws."""
FEWEST_ROWS = 24


def new_history(kinds: int, dim: int, rows: int) -> State:
    """Fields of a state, with room for `kinds` vectors a draw. Nothing is kept until `open_window`."""
    rows = min(rows, max(FEWEST_ROWS, MOST_NUMBERS // max(dim, 1)))
    return dict(
        history=np.zeros((kinds, rows, dim)), levels=np.zeros(rows), kept=0, stride=1, wait=0, restarts=0
    )


def open_window(states: Sequence[State], span: int, skip: int = 0) -> None:
    """Forget all, and keep evenly spaced draws from the next `span` iterations but for the first `skip`."""
    stride = max(1, math.ceil((span - skip) / len(states[0]["levels"])))
    for state in states:
        state["kept"], state["stride"], state["wait"] = 0, stride, skip + stride


@inline
def remember(state: Any, gradient: int) -> None:
    """Count an iteration, and keep its draw if due. `gradient` is an address, or 0 for none."""
    state.wait -= 1
    if state.wait == 0 and state.kept < state.levels.size:
        size = 8 * state.position.size
        row = address(state.history) + state.kept * size
        copy_bytes(row, address(state.position), size)
        if gradient:
            copy_bytes(row + state.levels.size * size, gradient, size)
        state.levels[state.kept] = state.log_density
        state.kept += 1
        state.wait = state.stride


def kept_draws(states: Sequence[State]) -> Array:
    """A copy of the window, with axes (kind, draw, chain, element)."""
    count = min(state["kept"] for state in states)
    kinds, _, dim = states[0]["history"].shape
    draws = np.empty((kinds, count, len(states), dim))
    for chain, state in enumerate(states):
        draws[:, :, chain] = state["history"][:, :count]
    return draws


def next_end(ends: Sequence[int], done: int, length: int) -> int:
    return min((end for end in ends if end > done), default=length)
