"""Random-walk Metropolis with Gaussian moves.

Most of the warm-up moves along one direction at a time, to learn the covariance. The rest makes the
joint moves that the draws will use, and tunes their length (Roberts and Rosenthal, 2001).
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import plugin
from ppl.plugin import Array, Kernel, Record, Sampler, Stream, Target, jit
from ppl.samplers.adaptation.directions import Directions, displace, new_directions, turn, turning_points
from ppl.samplers.adaptation.history import remember
from ppl.samplers.adaptation.jumps import Regions, confirm, jump
from ppl.samplers.adaptation.modes import report_modes
from ppl.samplers.adaptation.pooling import drop_unreachable, jumps_begun
from ppl.samplers.settings import require_between

BEST_STEP, BEST_RATE = 2.38, 0.44
"""For one Gaussian dimension: the best step, in standard deviations, and how often it is accepted."""
MOST_PROBES = 64
"""Directions tried in one warm-up iteration."""


class Walk(Directions):
    step: float = 1.0
    """A joint move's standard deviation along each direction, in spreads."""
    moves: int = 0
    """Joint moves that have tuned the step."""


class WalkState(Record):
    position: Array
    proposal: Array
    log_density: float = 0.0
    regions: Regions[Walk]
    tunes: bool
    target_accept: float
    probing: bool = False
    """Whether warm-up still moves along one direction at a time. `cursor` is the next."""
    cursor: int = 0
    accepted: bool = False
    acceptance_rate: float = 0.0


@dataclass(frozen=True)
class RandomWalk(Sampler):
    """Gaussian moves whose covariance is learnt in warm-up and then frozen.

    `scale` fixes their standard deviation instead, on the variables' own scale: one number, or a dict
    from each variable's name to a number or an array. `target_accept` is the acceptance rate to tune
    for; by default it falls from 0.44 in one dimension to 0.234 in many.
    """

    scale: float | Mapping[str, Any] | None = None
    target_accept: float | None = None

    provides = frozenset({"log_density", "valid_position"})
    stats = {"accepted": bool, "acceptance_rate": float}

    def __post_init__(self) -> None:
        if self.scale is not None and self.target_accept is not None:
            raise ValueError("RandomWalk takes a fixed scale or a target_accept to tune for, not both.")
        if self.target_accept is not None:
            require_between(self, "target_accept", 0, 1)
        if self.scale is not None and not isinstance(self.scale, Mapping):
            require_between(self, "scale", 0)

    def untransformed(self, names: Sequence[str]) -> Iterable[str]:
        return () if self.scale is None else names

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> WalkState:
        dim, tunes = max(target.dim, 1), self.scale is None
        regions = new_directions(Walk, target, turning=tunes)
        if tunes:
            regions.all[0].step = BEST_STEP / math.sqrt(dim)
        else:
            regions.all[0].spreads = self._fixed_scales(target)
        return WalkState(
            position=position,
            proposal=position.copy(),
            regions=regions,
            tunes=tunes,
            target_accept=float(self.target_accept or 0.234 + (BEST_RATE - 0.234) / dim),
        )

    def _fixed_scales(self, target: Target) -> Array:
        given = self.scale if isinstance(self.scale, Mapping) else dict.fromkeys(target.names, self.scale)
        if set(given) != set(target.names):
            raise ValueError(f"RandomWalk's scale names {list(given)}, but it moves {list(target.names)}.")
        scales = np.empty(target.dim)
        for part in target.parts:
            if part.on_surface:
                raise ValueError(
                    f"A move of a fixed scale would always break the constraint on {part.name!r}. "
                    "Leave RandomWalk's scale out."
                )
            try:
                own = np.broadcast_to(np.asarray(given[part.name], float), part.shape)
            except (TypeError, ValueError):
                own = np.array(math.nan)
            if not ((own > 0) & (own < math.inf)).all():
                raise ValueError(
                    f"RandomWalk's scale for {part.name!r} must be a positive number, or an array of them "
                    f"of shape {part.shape}, not {given[part.name]!r}."
                )
            scales[part.slice] = own.ravel()
        return scales

    def kernel(self, target: Target, state: WalkState) -> Kernel:
        return random_walk

    def warmup(self, target: Target) -> int:
        return 1000 + 100 * min(target.dim, 40)

    def windows(self, target: Target, length: int) -> Sequence[int]:
        return turning_points(length * 3 // 4) if self.scale is None else ()

    def adapt(self, targets: Sequence[Target], states: Sequence[WalkState], done: int, length: int) -> None:
        chains, ends = [state.regions for state in states], self.windows(targets[0], length)
        if done == length:
            drop_unreachable(chains)
        elif ends:
            turn(chains, ends, done, jumps_begun(ends, done, length))
            for state in states:
                state.probing = done < ends[-1]
                for walk in state.regions.all:
                    walk.moves = 0

    def report(self, targets: Sequence[Target], states: Sequence[WalkState]) -> Mapping[str, Any]:
        return report_modes([state.regions for state in states])


@jit
def _accept_or_reject(state: WalkState, target: Target, rng: Stream) -> None:
    proposed = plugin.log_density(target, state.proposal)
    state.accepted, state.acceptance_rate = plugin.metropolis(proposed - state.log_density, rng)
    if state.accepted:
        state.log_density = proposed
        for i in range(target.dim):
            state.position[i] = state.proposal[i]


@jit
def _probe(state: WalkState, walk: Walk, target: Target, rng: Stream) -> None:
    """Move along some directions in turn, and tune the spread of each by Robbins-Monro."""
    for _ in range(min(target.dim, MOST_PROBES)):
        direction = state.cursor
        for i in range(target.dim):
            state.proposal[i] = state.position[i]
        distance = BEST_STEP * walk.spreads[direction] * plugin.normal(rng)
        displace(walk, state.position, direction, distance, state.proposal)
        _accept_or_reject(state, target, rng)
        learning_rate = 1 / math.sqrt(1 + walk.sweeps / 4)
        walk.spreads[direction] *= math.exp(learning_rate * (state.acceptance_rate - BEST_RATE))
        state.cursor = (direction + 1) % target.dim
        walk.sweeps += state.cursor == 0


def random_walk(state: WalkState, target: Target, rng: Stream) -> int:
    regions = state.regions
    if target.changed:
        state.log_density = plugin.log_density(target, state.position)
    if jump(regions, target, rng, state.log_density):
        state.log_density = plugin.log_density(target, state.position)
    walk, before = regions.all[regions.label], state.log_density
    if target.tune and state.probing:
        _probe(state, walk, target, rng)
        remember(regions.history, state.position, 0, state.log_density, regions.label)
        return plugin.OK
    for direction in range(target.dim):
        distance = walk.step * walk.spreads[direction] * plugin.normal(rng)
        start = state.position if direction == 0 or walk.directions.size == 0 else state.proposal
        displace(walk, start, direction, distance, state.proposal)
    _accept_or_reject(state, target, rng)
    if state.accepted and not confirm(regions, target, rng):
        state.accepted, state.log_density = False, before
    if target.tune and state.tunes:
        walk.moves += 1
        learning_rate = max(3 / (walk.moves + 5), 0.003)
        walk.step *= math.exp(learning_rate * (state.acceptance_rate - state.target_accept))
    return plugin.OK
