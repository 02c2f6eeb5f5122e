"""Directions along which a density is nearly uncorrelated, learnt without gradients.

A kernel moves along one direction at a time and tunes its `spreads`, the standard deviation along each
given the others. That copes with any scales. Between windows the directions turn to the principal axes
of the draws, so each window reaches further along a ridge than the one before (Tibbits et al., 2014).
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from ppl.plugin import Array, Target, inline
from ppl.samplers.adaptation.history import new_history, next_end, open_window
from ppl.samplers.adaptation.jumps import Region, Regions
from ppl.samplers.adaptation.pooling import MOST_DENSE, Pool, learn


class Directions(Region):
    directions: Array
    """One in each row, or no rows to mean the axes."""
    spreads: Array
    sweeps: int = 0
    """Through all directions, since they last turned."""


D = TypeVar("D", bound=Directions)


def new_directions(kind: type[D], target: Target, turning: bool = True) -> Regions[D]:
    """One region, with the axes as its directions. They stay so in a large block, or if not `turning`."""
    dim, learning = target.dim, turning and target.dim <= MOST_DENSE
    first = kind(directions=np.eye(dim if learning and dim > 1 else 0, dim), spreads=np.ones(dim))
    return Regions(target, first, new_history(1, max(256, 8 * dim) if learning else 0, dim))


@inline
def displace(region: Directions, start: Array, direction: int, distance: float, out: Array) -> None:
    """Write `start`, moved along a direction, to `out`. Along an axis, only that element is written."""
    if region.directions.size == 0:
        out[direction] = start[direction] + distance
    else:
        for i in range(out.size):
            out[i] = start[i] + distance * region.directions[direction, i]


@functools.cache
def turning_points(length: int) -> tuple[int, ...]:
    """Many short windows to find the shape, then longer ones to measure it. The last ends at `length`."""
    ends, end = [], length
    while end >= 10:
        ends.append(end)
        end -= max(10, end // 3 if end > length // 3 else end // 6)
    return tuple(reversed(ends))


def turn(chains: Sequence[Regions[D]], ends: Sequence[int], done: int, jumping: bool = False) -> None:
    """Learn from the window that ends here, and open the next."""
    if not chains[0].history.labels.size:
        return
    # Early on, the differences between chains show a long ridge sooner than any one chain does.
    between_chains = done < ends[-1] // 3 and not jumping
    if done and (jumping or chains[0].all[0].directions.size):
        learn(chains, lambda pool, with_shape: _fit(pool, between_chains, with_shape), jumping)
    for own in chains:
        open_window(own.history, next_end(ends, done, done) - done)


@np.errstate(all="ignore")
def _fit(pool: Pool, between_chains: bool, with_shape: bool) -> dict[str, Any]:
    draws, dim = pool.draws[0], pool.draws.shape[-1]
    if dim == 1:
        return {}
    draws -= draws.mean(axis=(0, 1) if between_chains else 0, keepdims=True)
    old = pool.region.spreads[:, None] * pool.region.directions
    try:
        white = np.linalg.solve(old.T, draws.reshape(-1, dim).T)
        # The old shape counts as some draws, so that a short window cannot flatten any direction.
        prior = 2 * dim + 4
        variances, axes = np.linalg.eigh((white @ white.T + prior * np.eye(dim)) / (white.shape[1] + prior))
        new = np.sqrt(variances)[:, None] * (axes.T @ old)
        if not math.isfinite(new.sum()):
            return {}
        fields = dict(directions=new, spreads=np.ones(dim), sweeps=0)
        if with_shape:
            # The symmetric root of the correlations, so that a jump turns a point as little as it can.
            scale = np.linalg.norm(new, axis=0)
            _, stretches, axes = np.linalg.svd(new / scale)
            fields.update(scale=scale, axes=np.ascontiguousarray(axes), stretches=stretches)
    except np.linalg.LinAlgError:  # An improper density has carried the chains out of range.
        return {}
    return fields
