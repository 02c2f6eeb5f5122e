"""Directions along which a density is nearly uncorrelated, learnt without gradients.

A kernel moves along one direction at a time and tunes its `spreads`, the standard deviation along each
given the others. That copes with any scales. Between windows the directions turn to the principal axes
of the draws, so each window reaches further along a ridge than the one before (Tibbits et al., 2014).
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl.plugin import State, Target, inline
from ppl.samplers.adaptation.history import kept_draws, new_history, next_end, open_window
from ppl.samplers.adaptation.pooling import Pool, pools

MOST_DENSE = 256
"""In a larger block the directions stay the axes, and memory stays linear."""


def new_directions(dim: int, turning: bool = True) -> State:
    """Fields of a state. `directions` has one in each row, or no rows to mean the axes."""
    dense = dim if turning and 1 < dim <= MOST_DENSE else 0
    history = new_history(1, dim, max(256, 8 * dim) if dense else 0)
    return dict(directions=np.eye(dense, dim), spreads=np.ones(dim), sweeps=0, **history)


@inline
def displace(state: Any, start: Any, direction: int, distance: float, out: Any) -> None:
    """Write `start`, moved along a direction, to `out`. Along an axis, only that element is written."""
    if state.directions.size == 0:
        out[direction] = start[direction] + distance
    else:
        for i in range(out.size):
            out[i] = start[i] + distance * state.directions[direction, i]


def turning_points(length: int) -> list[int]:
    """Many short windows to find the shape, then longer ones to measure it. The last ends at `length`."""
    ends, end = [], length
    while end >= 10:
        ends.append(end)
        end -= max(10, end // 3 if end > length // 3 else end // 6)
    return ends[::-1]


def turn(targets: Sequence[Target], states: Sequence[State], ends: Sequence[int], done: int) -> None:
    """Learn from the window that ends here, and open the next."""
    if not states[0]["directions"].size:
        return
    early = done < ends[-1] // 3
    for pool in pools(targets, states, restart=not early) if done else ():
        # Early on, the differences between chains show a long ridge sooner than any one chain does.
        _turn_pool(pool, between_chains=early)
    open_window(states, next_end(ends, done, done) - done)


def _turn_pool(pool: Pool, between_chains: bool) -> None:
    draws = kept_draws(pool.teachers)[0]
    draws -= draws.mean(axis=(0, 1) if between_chains else 0, keepdims=True)
    dim = draws.shape[-1]
    old = pool.teachers[0]["spreads"][:, None] * pool.teachers[0]["directions"]
    with np.errstate(all="ignore"):
        try:
            white = np.linalg.solve(old.T, draws.reshape(-1, dim).T)
            # The old shape counts as some draws, so that a short window cannot flatten any direction.
            prior = 2 * dim + 4
            covariance = (white @ white.T + prior * np.eye(dim)) / (white.shape[1] + prior)
            variances, axes = np.linalg.eigh(covariance)
        except np.linalg.LinAlgError:  # An improper density has carried the chains out of range.
            return
        new = np.sqrt(variances)[:, None] * (axes.T @ old)
    if math.isfinite(new.sum()):
        for state in pool.members:
            state["directions"][:], state["spreads"][:], state["sweeps"] = new, 1.0, 0
