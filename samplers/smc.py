"""Adaptive tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006)."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import (
    OK,
    Array,
    PathSampler,
    Rung,
    SamplerSpec,
    State,
    Target,
    adapt,
    address,
    advance_rung,
    diverged,
    entry,
    gap_at,
    load_point,
    new_stream,
    next_step,
    path_of,
    raise_failure,
    save_point,
)

MOST_MOVES = 1024
MOST_BYTES = 2**31
FEWEST_SURVIVORS = 10
WATCHED = 32
"""How many of the coordinates, besides the gap, decide whether the particles have moved enough."""


@dataclass(frozen=True)
class SMC(PathSampler):
    """A population that goes from the prior to the posterior by stages: reweight, resample, move.

    Each stage goes as far as leaves an effective share `threshold` of the `particles`. `sampler` moves them, and is
    anything that `ppl.sample` takes. A chain's draws are its final particles in random order, and then those
    of a new population.
    """

    sampler: SamplerSpec = None
    particles: int = 2000
    threshold: float = 0.5

    stats = {"diverging": bool, "population": int}

    def __post_init__(self) -> None:
        if not isinstance(self.particles, int | np.integer) or self.particles < 50:
            raise ValueError(
                f"SMC's particles must be a whole number of at least 50, not {self.particles!r}."
            )
        if not isinstance(self.threshold, float | np.floating) or not 0 < self.threshold < 1:
            raise ValueError(f"SMC's threshold must be between 0 and 1, not {self.threshold!r}.")

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        assigned, path = self.inner(target), path_of(target.replica.space)
        for name in path.fitted:
            raise ValueError(
                f"SMC starts from draws of the prior, but that of {name!r} is improper or has none. "
                "Give it another prior, or use 'tempering', which fits a reference."
            )
        rung = Rung(path, assigned, target.replica.control)
        if (size := self.particles * rung.point_size) > MOST_BYTES:
            raise MemoryError(
                f"SMC's {self.particles} particles would take {size / 1e9:.1f} GB a chain. Use fewer."
            )
        rung.start(target.replica, rng)
        return {
            "position": position,
            "rung": rung,
            "stream": new_stream(np.random.SeedSequence(rng.integers(2**63, size=4))),
            "points": np.zeros((self.particles, rung.point_size), np.uint8),
            "divergences": np.zeros(self.particles, bool),
            "used": self.particles,
            "estimates": np.zeros((0, 2)),  # For each population, log Z and its variance.
            "stages": np.zeros(
                (0, 3)
            ),  # For each stage of the last one: coldness, effective share and moves.
        }

    def warmup(self, target: Target) -> int:
        return 0

    def step(
        self, target: Target, state: State, rng: np.random.Generator, tune: bool
    ) -> tuple[State, Mapping[str, Any]]:
        if state["used"] == self.particles:
            self._populate(target, state, rng)
        rung, row = state["rung"], state["used"] % self.particles
        rung.load(state["points"][row])
        target.replica.copy_from(rung.replica)
        state["position"], state["used"] = target.position.copy(), row + 1
        return state, {"diverging": state["divergences"][row], "population": len(state["estimates"]) - 1}

    def _populate(self, target: Target, state: State, rng: np.random.Generator) -> None:
        rung, points, count = state["rung"], state["points"], self.particles
        gaps = rung.draw(state["stream"], count, points)
        if (survivors := np.isfinite(gaps).sum()) < FEWEST_SURVIVORS and not target.stopped:
            raise ValueError(
                f"The model rules out all but {survivors} of SMC's {count} draws from the prior. Use more "
                "particles, or priors that keep to the region of finite density."
            )
        coldness, log_z, variance, stages = 0.0, 0.0, 0.0, []
        while coldness < 1 and not target.stopped:
            step = next_step(gaps, self.threshold, 1 - coldness)
            coldness = 1.0 if step == 1 - coldness else coldness + step
            weights = np.exp(step * (gaps - gaps.max()))
            effective = weights.sum() ** 2 / (weights @ weights)
            log_z += step * gaps.max() + math.log(weights.mean())
            variance += 1 / effective - 1 / count
            ends = np.cumsum(weights)
            chosen = rng.permutation(
                ends.searchsorted((np.arange(count) + 1 - rng.random()) / count * ends[-1])
            )
            points[:], gaps = points[chosen], gaps[chosen]
            rung.coldness[...] = coldness
            _tune(state)
            stages.append((coldness, effective / count, _rejuvenate(state, gaps)))
        if not target.stopped:
            state["estimates"] = np.vstack([state["estimates"], (log_z, variance)])
            state["stages"] = np.array(stages)

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> dict[str, Any]:
        logs, variances = np.concatenate([state["estimates"] for state in states]).T
        if not (count := len(logs)):
            return {}
        # The stages' own variances assume perfect moves. The spread between populations assumes nothing.
        variance = max(variances.mean(), logs.var(ddof=1) if count > 1 else 0.0) / count
        constants = states[0]["rung"].path.constants(
            float(np.logaddexp.reduce(logs)) - math.log(count), math.sqrt(variance)
        )
        stages = dict(zip(("ladder", "effective_shares", "moves"), states[0]["stages"].T.copy()))
        return {"populations": count, **stages, **constants}


def _tune(state: State) -> None:
    """A warm-up of the wrapped sampler that takes each step from another particle, and moves none."""
    rung, points = state["rung"], state["points"]
    length = min(rung.sweep.warmup(), len(points))
    adapt([rung.sweep], 0, length)
    for start, end in itertools.pairwise(rung.sweep.windows(length)):
        _move(state, points[start:end].copy(), np.zeros(end - start), 1, tune=True)
        if not rung.replica.control[0]:
            adapt([rung.sweep], end, length)


def _rejuvenate(state: State, gaps: Array) -> int:
    """Double the moves until each watched number has forgotten its start, or has stopped drifting from it.

    Diffusion doubles the squared distance with the moves. Particles that are held in separate modes do not.
    """
    reals = state["points"][:, : state["rung"].replica.reals.nbytes].view(float)
    watched = reals[:, :: max(1, -(-reals.shape[1] // WATCHED))]
    start = np.vstack([gaps, watched.T])
    ordered = np.sort(start)

    def ranks() -> Array:
        return np.array([row.searchsorted(now) for row, now in zip(ordered, (gaps, *watched.T))], float)

    first, moves, before = ranks(), 0, np.zeros(len(start))
    while moves < MOST_MOVES and not state["rung"].replica.control[0]:
        _move(state, state["points"], gaps, max(moves, 1), tune=False)
        moves = max(2 * moves, 1)
        distance = np.mean((ranks() - first) ** 2, 1)
        if ((distance >= 0.85 * 2 * first.var(1)) | (distance <= 1.15 * before)).all():
            break
        before = distance
    return moves


def _move(state: State, points: Array, gaps: Array, moves: int, tune: bool) -> None:
    rung = state["rung"]
    control = rung.replica.control
    completed = _move_each(
        rung.address, state["stream"], control, points, gaps, state["divergences"], moves, tune
    )
    raise_failure()
    if not completed:
        raise RuntimeError("A compiled step inside SMC raised the exception above, or did not return OK.")


@entry
def _move_each(
    rung: int,
    rng: Array,
    control: Array,
    points: Array,
    gaps: Array,
    divergences: Array,
    moves: int,
    tune: bool,
) -> bool:
    for k in range(len(points)):
        if control[0] != 0:
            break
        load_point(rung, address(points[k]))
        for move in range(moves):
            if advance_rung(rung, rng, tune, move == 0) != OK:
                return False
        save_point(rung, address(points[k]))
        gaps[k], divergences[k] = gap_at(rung), diverged(rung)
    return True
