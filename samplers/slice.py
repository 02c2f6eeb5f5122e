"""Slice sampling along one direction at a time, by doubling and shrinking (Neal, 2003, sections 4.1 to 4.3).

An integer is lifted to a uniform point of its unit cell, moved as a real, and rounded down. So one
procedure serves both kinds, and can follow a ridge through any mixture of them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import plugin
from ppl.plugin import Array, Kernel, Record, Sampler, Stream, Target, inline, jit
from ppl.plugin.discrete import commit_if, conditionals, load_sites, propose
from ppl.samplers.adaptation.directions import Directions, displace, new_directions, turn, turning_points
from ppl.samplers.adaptation.history import remember
from ppl.samplers.adaptation.jumps import LARGEST_INTEGER, Regions, confirm, integer_limits, jump
from ppl.samplers.adaptation.modes import report_modes
from ppl.samplers.adaptation.pooling import drop_unreachable, jumps_begun
from ppl.samplers.settings import require_between

BRACKET = 6.0
"""The first bracket's width, in standard deviations. Too wide costs fewer evaluations than too narrow."""
TYPICAL_MOVE = 0.7
"""The geometric mean of a move's length on a Gaussian, in standard deviations."""
MOST_DOUBLINGS, MOST_SHRINKS = 40, 200
LARGE_RISE, MOST_REPEATS = 20.0, 100
"""Warm-up repeats a move that raises the log-density this much. The slice through a poor start is huge. If a scale
parameter were left at a random point of it, the other variables would wander too far to return."""
MOST_JOINT_INTEGERS = 64
"""More integers than this move one at a time, each at the cost of its own terms."""


class SliceState(Record):
    position: Array
    log_density: float = 0.0
    regions: Regions[Directions]
    is_integer: Array
    limits: Array
    lifted: Array
    """The position, with each integer lifted to a real."""
    moved: Array
    """That, moved along a direction."""
    trial: Array
    """That, rounded down again."""
    n_evaluations: int = 0


class SiteState(SliceState):
    """For integers that move one at a time."""

    sites: Any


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

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> SliceState:
        is_integer, limits = integer_limits(target)
        sites = conditionals(target) if is_integer.all() and target.dim > MOST_JOINT_INTEGERS else None
        by_site = sites is not None and sites["local"]
        regions = new_directions(Directions, target, turning=not by_site)
        regions.all[0].spreads[:] = self.width / BRACKET
        fields: dict[str, Any] = {name: position.copy() for name in ("position", "lifted", "moved", "trial")}
        fields.update(regions=regions, is_integer=is_integer, limits=limits)
        return SiteState(**fields, sites=sites) if by_site else SliceState(**fields)

    def kernel(self, target: Target, state: SliceState) -> Kernel:
        return slice_by_site if isinstance(state, SiteState) else slice_sweep

    def warmup(self, target: Target) -> int:
        return 500

    def windows(self, target: Target, length: int) -> Sequence[int]:
        return turning_points(length * 9 // 10)

    def adapt(self, targets: Sequence[Target], states: Sequence[SliceState], done: int, length: int) -> None:
        chains, ends = [state.regions for state in states], self.windows(targets[0], length)
        if done == length:
            drop_unreachable(chains)
        elif ends:
            turn(chains, ends, done, jumps_begun(ends, done, length))

    def report(self, targets: Sequence[Target], states: Sequence[SliceState]) -> Mapping[str, Any]:
        for part in targets[0].parts:
            largest = max(np.abs(state.position[part.slice]).max(initial=0) for state in states)
            if part.kind != "continuous" and largest > LARGEST_INTEGER / 32:
                raise ValueError(
                    f"{part.name!r} reached {largest:.3g}, too near the largest integer that a result can hold "
                    f"({LARGEST_INTEGER:.3g}), which would cut its tail off. Give it a continuous distribution."
                )
        return report_modes([state.regions for state in states])


@inline
def _changing(state: SliceState, region: Directions, direction: int) -> range:
    """The elements that a move along a direction changes."""
    along_axis = region.directions.size == 0
    return range(direction if along_axis else 0, direction + 1 if along_axis else state.position.size)


@jit
def _place(state: SliceState, region: Directions, direction: int, distance: float) -> bool:
    """Set `trial` to the point this far along a direction, rounded. Whether it is within the limits."""
    displace(region, state.lifted, direction, distance, state.moved)
    for i in _changing(state, region, direction):
        value = state.moved[i]
        if state.is_integer[i]:
            value = np.floor(value)
            if not state.limits[i, 0] <= value <= state.limits[i, 1]:  # It may be used as an index.
                return False
        elif not math.isfinite(value):
            return False
        state.trial[i] = value
    state.n_evaluations += 1
    return True


@jit
def _block_height(
    state: SliceState, region: Directions, target: Target, direction: int, distance: float
) -> float:
    return (
        plugin.log_density(target, state.trial) if _place(state, region, direction, distance) else -math.inf
    )


@jit
def _block_refresh(state: SliceState, target: Target) -> None:
    state.log_density = plugin.log_density(target, state.position)


@inline
def _block_keep(state: SliceState, direction: int) -> None:
    pass


@jit
def _site_height(state: SiteState, region: Directions, target: Target, site: int, distance: float) -> float:
    """As `_block_height`, from the terms that one integer reaches."""
    if not _place(state, region, site, distance):
        return -math.inf
    change = propose(state.sites, site, int(state.trial[site] - state.sites.lowest[site]))
    commit_if(state.sites, False)
    return state.log_density + change


@jit
def _site_refresh(state: SiteState, target: Target) -> None:
    _block_refresh(state, target)
    load_sites(state.sites, state.position)


@jit
def _site_keep(state: SiteState, site: int) -> None:
    propose(state.sites, site, int(state.position[site] - state.sites.lowest[site]))
    commit_if(state.sites, True)


def _sweep(refresh: Callable[..., None], height: Callable[..., float], keep: Callable[..., None]) -> Kernel:
    """A sweep, given how to find the log-density afresh, its height along a direction, and how to commit a move."""

    @jit
    def reachable(
        state: SliceState,
        region: Directions,
        target: Target,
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
            if parted and height(state, region, target, direction, left) <= level:  # noqa: SIM102
                if height(state, region, target, direction, right) <= level:
                    return False
        return True

    @jit
    def move(state: SliceState, region: Directions, target: Target, rng: Stream, direction: int) -> float:
        """Update the position along one direction. Returns the distance moved."""
        level, width = (
            state.log_density - plugin.exponential(rng),
            BRACKET * region.spreads[direction],
        )
        left = -width * plugin.uniform(rng)
        right, doublings = left + width, 0
        open_left = height(state, region, target, direction, left) > level
        open_right = height(state, region, target, direction, right) > level
        while (open_left or open_right) and doublings < MOST_DOUBLINGS:
            doublings += 1
            if plugin.uniform(rng) < 0.5:
                left -= right - left
                open_left = height(state, region, target, direction, left) > level
            else:
                right += right - left
                open_right = height(state, region, target, direction, right) > level
        bracket = (left, right)
        for _ in range(MOST_SHRINKS):
            distance = left + (right - left) * plugin.uniform(rng)
            found = height(state, region, target, direction, distance)
            if found > level and reachable(
                state, region, target, direction, level, bracket, doublings, distance
            ):
                displace(region, state.lifted, direction, distance, state.lifted)
                for i in _changing(state, region, direction):
                    state.position[i] = np.floor(state.lifted[i]) if state.is_integer[i] else state.lifted[i]
                keep(state, direction)
                state.log_density = found
                return float(distance)
            left, right = (distance, right) if distance < 0 else (left, distance)
        if target.tune:  # The slice is narrower still, so the next bracket starts from this one.
            region.spreads[direction] = max(right - left, 1e-300)
        return 0.0

    @jit
    def sweep(state: SliceState, target: Target, rng: Stream) -> int:
        if target.changed:
            refresh(state, target)
        regions, state.n_evaluations = state.regions, 0
        if jump(regions, target, rng, state.log_density):
            refresh(state, target)
        # `confirm` needs a reversible sweep, which one that goes either way with equal probability is.
        region, backwards = regions.all[regions.label], len(regions.all) > 1 and plugin.uniform(rng) < 0.5
        for i in range(target.dim):
            state.trial[i] = state.lifted[i] = value = state.position[i]
            if state.is_integer[i]:  # The sum must not round up into the next cell.
                state.lifted[i] = min(value + plugin.uniform(rng), np.nextafter(value + 1, value))
        for k in range(target.dim):
            direction = target.dim - 1 - k if backwards else k
            if plugin.stopped(target):
                return plugin.OK
            distance = 0.0
            for _ in range(MOST_REPEATS):
                before = state.log_density
                distance += move(state, region, target, rng, direction)
                for i in _changing(state, region, direction):
                    state.trial[i] = state.position[i]
                if not (target.tune and state.log_density > before + LARGE_RISE):
                    break
            if target.tune and distance != 0:
                ratio = abs(distance) / (TYPICAL_MOVE * region.spreads[direction])
                region.spreads[direction] *= ratio ** max(1 / (2 + region.sweeps / 2), 0.02)
        if not confirm(regions, target, rng):
            refresh(state, target)
        if target.tune:
            region.sweeps += 1
            remember(regions.history, state.position, 0, state.log_density, regions.label)
        return plugin.OK

    return sweep


_block_sweep = _sweep(_block_refresh, _block_height, _block_keep)
_site_sweep = _sweep(_site_refresh, _site_height, _site_keep)


# Numba cannot cache an entry point that is itself a closure over compiled functions.
def slice_sweep(state: SliceState, target: Target, rng: Stream) -> int:
    return _block_sweep(state, target, rng)


def slice_by_site(state: SiteState, target: Target, rng: Stream) -> int:
    return _site_sweep(state, target, rng)
