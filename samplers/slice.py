"""Slice sampling along one direction at a time, by doubling and shrinking (Neal, 2003, sections 4.1 to 4.3).

An integer is lifted to a uniform point of its unit cell, moved as a real, and rounded down. So one
procedure serves both kinds, and can follow a ridge through any mixture of them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import plugin
from ppl.plugin import Array, Kernel, Sampler, State, Stream, Target, inline, jit
from ppl.plugin.discrete import conditionals, load_sites, offer, settle
from ppl.samplers.adaptation.directions import displace, new_directions, turn, turning_points
from ppl.samplers.adaptation.history import remember
from ppl.samplers.adaptation.pooling import restarts
from ppl.samplers.settings import require_between

BRACKET = 6.0
"""The first bracket's width, in standard deviations. Too wide costs fewer evaluations than too narrow."""
TYPICAL_MOVE = 0.7
"""The geometric mean of a move's length on a Gaussian, in standard deviations."""
MOST_DOUBLINGS, MOST_SHRINKS = 40, 200
LARGE_GAIN, MOST_REPEATS = 20.0, 100
"""Warm-up repeats a move that gains this much. The slice through a poor start is huge, and a scale left
at a random point of it would let the other variables wander too far to return."""
MOST_JOINT_INTEGERS = 64
"""More integers than this move one at a time, each at the cost of its own terms."""
LARGEST_INTEGER = 2.0**52


@dataclass(frozen=True)
class Slice(Sampler):
    """A sampler of reals and integers that needs neither gradients nor settings.

    One iteration moves along every direction once. Warm-up learns the directions and the width of the
    bracket along each, starting from `width`.
    """

    width: float = 4.0

    handles = frozenset({"continuous", "integer", "finite"})
    provides = frozenset({"log_density", "valid_position"})
    stats = {"n_evaluations": int}

    def __post_init__(self) -> None:
        require_between(self, "width", 0)

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        whole, limits = np.zeros(target.dim, bool), np.zeros((target.dim, 2))
        for part in target.parts:
            whole[part.slice] = part.kind != "continuous"
            limits[part.slice] = np.clip(part.bounds, -LARGEST_INTEGER, LARGEST_INTEGER)
        sites = conditionals(target) if whole.all() and target.dim > MOST_JOINT_INTEGERS else None
        by_site = sites is not None and sites["local"]
        state = new_directions(target.dim, turning=not by_site)
        if by_site:
            state["sites"] = sites
        state["spreads"][:] = self.width / BRACKET
        return dict(
            state,
            position=position,
            log_density=0.0,
            whole=whole,
            limits=limits,
            lifted=position.copy(),
            moved=position.copy(),
            trial=position.copy(),
        )

    def kernel(self, target: Target, state: State) -> Kernel:
        return slice_by_site if "sites" in state else slice_sweep

    def warmup(self, target: Target) -> int:
        return 500

    def windows(self, target: Target, length: int) -> list[int]:
        return turning_points(length * 9 // 10)

    def adapt(self, targets: Sequence[Target], states: Sequence[State], done: int, length: int) -> None:
        ends = self.windows(targets[0], length)
        if ends and done <= ends[-1]:
            turn(targets, states, ends, done)

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> Mapping[str, Any]:
        return restarts(states)


@inline
def _changing(state: Any, direction: int) -> range:
    """The elements that a move along a direction changes."""
    along_axis = state.directions.size == 0
    return range(direction if along_axis else 0, direction + 1 if along_axis else state.position.size)


@jit
def _place(state: Any, direction: int, distance: float) -> bool:
    """Set `trial` to the point this far along a direction, rounded. Whether it is within the limits."""
    displace(state, state.lifted, direction, distance, state.moved)
    for i in _changing(state, direction):
        value = state.moved[i]
        if state.whole[i]:
            value = np.floor(value)
            if not state.limits[i, 0] <= value <= state.limits[i, 1]:  # It may be used as an index.
                return False
        elif not math.isfinite(value):
            return False
        state.trial[i] = value
    state.n_evaluations += 1
    return True


@jit
def _whole_height(state: Any, target: Any, direction: int, distance: float) -> float:
    return plugin.log_density(target, state.trial) if _place(state, direction, distance) else -math.inf


@jit
def _whole_refresh(state: Any, target: Any) -> None:
    state.log_density = plugin.log_density(target, state.position)


@inline
def _whole_keep(state: Any, direction: int) -> None:
    pass


@jit
def _site_height(state: Any, target: Any, site: int, distance: float) -> float:
    """As `_whole_height`, from the terms that one integer reaches."""
    if not _place(state, site, distance):
        return -math.inf
    gain = offer(state.sites, site, int(state.trial[site] - state.sites.lowest[site]))
    settle(state.sites, False)
    return state.log_density + gain  # type: ignore[no-any-return]


@jit
def _site_refresh(state: Any, target: Any) -> None:
    _whole_refresh(state, target)
    load_sites(state.sites, state.position)


@jit
def _site_keep(state: Any, site: int) -> None:
    offer(state.sites, site, int(state.position[site] - state.sites.lowest[site]))
    settle(state.sites, True)


def _sweep(refresh: Any, height: Any, keep: Any) -> Kernel:
    """A sweep, given how to find the density afresh and along a direction, and how to commit a move."""

    @jit
    def reachable(
        state: Any,
        target: Any,
        direction: int,
        level: float,
        bracket: tuple[float, float],
        doublings: int,
        to: float,
    ) -> bool:
        """Whether doubling from the new point could have found the same bracket, as reversibility demands."""
        left, right = bracket
        parted = False
        for _ in range(doublings):
            middle = (left + right) / 2
            parted |= (middle > 0) != (middle > to)
            left, right = (left, middle) if to < middle else (middle, right)
            if parted and height(state, target, direction, left) <= level:  # noqa: SIM102
                if height(state, target, direction, right) <= level:
                    return False
        return True

    @jit
    def move(state: Any, target: Any, rng: Stream, direction: int) -> float:
        """Update the position along one direction. Returns the distance moved."""
        level, width = state.log_density - plugin.exponential(rng), BRACKET * state.spreads[direction]
        left = -width * plugin.uniform(rng)
        right, doublings = left + width, 0
        open_left = height(state, target, direction, left) > level
        open_right = height(state, target, direction, right) > level
        while (open_left or open_right) and doublings < MOST_DOUBLINGS:
            doublings += 1
            if plugin.uniform(rng) < 0.5:
                left -= right - left
                open_left = height(state, target, direction, left) > level
            else:
                right += right - left
                open_right = height(state, target, direction, right) > level
        bracket = (left, right)
        for _ in range(MOST_SHRINKS):
            distance = left + (right - left) * plugin.uniform(rng)
            found = height(state, target, direction, distance)
            if found > level and reachable(state, target, direction, level, bracket, doublings, distance):
                displace(state, state.lifted, direction, distance, state.lifted)
                for i in _changing(state, direction):
                    state.position[i] = np.floor(state.lifted[i]) if state.whole[i] else state.lifted[i]
                keep(state, direction)
                state.log_density = found
                return float(distance)
            left, right = (distance, right) if distance < 0 else (left, distance)
        return 0.0

    @jit
    def sweep(state: Any, target: Any, rng: Stream) -> int:
        if target.changed:
            refresh(state, target)
        state.n_evaluations = 0
        for i in range(target.dim):
            state.trial[i] = state.lifted[i] = value = state.position[i]
            if state.whole[i]:  # The sum must not round up into the next cell.
                state.lifted[i] = min(value + plugin.uniform(rng), np.nextafter(value + 1, value))
        for direction in range(target.dim):
            if plugin.stopped(target):
                return plugin.OK
            distance = 0.0
            for _ in range(MOST_REPEATS):
                before = state.log_density
                distance += move(state, target, rng, direction)
                for i in _changing(state, direction):
                    state.trial[i] = state.position[i]
                if not (target.tune and state.log_density > before + LARGE_GAIN):
                    break
            if target.tune and distance != 0:
                ratio = abs(distance) / (TYPICAL_MOVE * state.spreads[direction])
                state.spreads[direction] *= ratio ** max(1 / (2 + state.sweeps / 2), 0.02)
        if target.tune:
            state.sweeps += 1
            remember(state, 0)
        return plugin.OK

    return sweep


_whole_sweep = _sweep(_whole_refresh, _whole_height, _whole_keep)
_site_sweep = _sweep(_site_refresh, _site_height, _site_keep)


# Numba cannot cache an entry point that is itself a closure over compiled functions.
def slice_sweep(state: Any, target: Any, rng: Stream) -> int:
    return _whole_sweep(state, target, rng)


def slice_by_site(state: Any, target: Any, rng: Stream) -> int:
    return _site_sweep(state, target, rng)
