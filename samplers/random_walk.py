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
from ppl.plugin import Array, Kernel, Sampler, State, Stream, Target, jit
from ppl.samplers.adaptation.directions import displace, new_directions, turn, turning_points
from ppl.samplers.adaptation.history import remember
from ppl.samplers.adaptation.pooling import restarts
from ppl.samplers.settings import require_between

BEST_STEP, BEST_RATE = 2.38, 0.44
"""For one Gaussian dimension: the best step, in standard deviations, and how often it is accepted."""
MOST_PROBES = 64
"""Directions tried in one warm-up iteration."""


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

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        dim, tuned = target.dim, self.scale is None
        state = dict(
            new_directions(dim, turning=tuned),
            position=position,
            proposal=position.copy(),
            log_density=0.0,
            tuned=tuned,
            probing=False,
            cursor=0,
            step=BEST_STEP / math.sqrt(max(dim, 1)) if tuned else 1.0,
            moves=0,
            target_accept=float(self.target_accept or 0.234 + (BEST_RATE - 0.234) / max(dim, 1)),
        )
        if not tuned:
            state["spreads"] = self._fixed_scales(target)
        return state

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

    def kernel(self, target: Target, state: State) -> Kernel:
        return random_walk

    def warmup(self, target: Target) -> int:
        return 1000 + 100 * min(target.dim, 40)

    def windows(self, target: Target, length: int) -> list[int]:
        return turning_points(length * 3 // 4) if self.scale is None else []

    def adapt(self, targets: Sequence[Target], states: Sequence[State], done: int, length: int) -> None:
        ends = self.windows(targets[0], length)
        if ends and done <= ends[-1]:
            turn(targets, states, ends, done)
            for state in states:
                state["probing"], state["moves"] = done < ends[-1], 0

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> Mapping[str, Any]:
        return restarts(states)


@jit
def _decide(state: Any, target: Any, rng: Stream) -> None:
    proposed = plugin.log_density(target, state.proposal)
    change = proposed - state.log_density
    state.acceptance_rate = 1.0 if change >= 0 else math.exp(change) if change > -700 else 0.0
    state.accepted = plugin.uniform(rng) < state.acceptance_rate
    if state.accepted:
        state.log_density = proposed
        for i in range(target.dim):
            state.position[i] = state.proposal[i]


@jit
def _probe(state: Any, target: Any, rng: Stream) -> None:
    """Move along some directions in turn, and tune the spread of each."""
    for _ in range(min(target.dim, MOST_PROBES)):
        direction = state.cursor
        for i in range(target.dim):
            state.proposal[i] = state.position[i]
        distance = BEST_STEP * state.spreads[direction] * plugin.normal(rng)
        displace(state, state.position, direction, distance, state.proposal)
        _decide(state, target, rng)
        gain = 1 / math.sqrt(1 + state.sweeps / 4)
        state.spreads[direction] *= math.exp(gain * (state.acceptance_rate - BEST_RATE))
        state.cursor = (direction + 1) % target.dim
        state.sweeps += state.cursor == 0
    remember(state, 0)


def random_walk(state: Any, target: Any, rng: Stream) -> int:
    if target.changed:
        state.log_density = plugin.log_density(target, state.position)
    if target.tune and state.probing:
        _probe(state, target, rng)
        return plugin.OK
    for direction in range(target.dim):
        distance = state.step * state.spreads[direction] * plugin.normal(rng)
        from_position = direction == 0 or state.directions.size == 0
        displace(
            state, state.position if from_position else state.proposal, direction, distance, state.proposal
        )
    _decide(state, target, rng)
    if target.tune and state.tuned:
        state.moves += 1
        gain = max(3 / (state.moves + 5), 0.003)
        state.step *= math.exp(gain * (state.acceptance_rate - state.target_accept))
    return plugin.OK
