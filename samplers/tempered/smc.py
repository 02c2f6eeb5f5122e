"""Adaptive tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006)."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import (
    OK,
    Array,
    Callback,
    Copies,
    Kernel,
    SamplerSpec,
    State,
    Stream,
    Target,
    adapt,
    copy_all,
    stopped,
)
from ppl.plugin.lowlevel import address, call, entry, new_stream
from ppl.plugin.tempering import (
    PathSampler,
    Rung,
    advance_rung,
    diverged,
    gap_at,
    load_point,
    next_step,
    path_of,
    require_completed,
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
    anything that `ppl.sample` takes. A chain's draws are its final particles, and then those of a new population.
    """

    sampler: SamplerSpec = None
    particles: int = 1000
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
        population = Population(rung, self.particles, self.threshold, rng)
        return {
            "position": position,
            "refill": population,
            "rung": rung,
            "hand_over": Copies((target.replica[name], rung.replica[name]) for name in target.names),
            "points": population.points,
            "divergences": population.divergences,
            "used": self.particles,
            "population": -1,
        }

    def kernel(self, target: Target, state: State) -> Kernel:
        return hand_out

    def warmup(self, target: Target) -> int:
        return 0

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> dict[str, Any]:
        estimates = [estimate for state in states for estimate in state["refill"].estimates]
        if not (count := len(estimates)):
            return {}
        logs, variances = np.transpose(estimates)
        # The stages' own variances assume perfect moves. The spread between populations assumes nothing.
        variance = max(variances.mean(), logs.var(ddof=1) if count > 1 else 0.0) / count
        log_z = float(np.logaddexp.reduce(logs)) - math.log(count)
        stages = zip(("ladder", "effective_shares", "moves"), np.transpose(states[0]["refill"].stages))
        constants = states[0]["rung"].path.constants(log_z, math.sqrt(variance))
        return {"populations": count, **dict(stages), **constants}


def hand_out(state: Any, target: Any, rng: Stream) -> int:
    if state.used == len(state.points):
        if call(state.refill, (0,)) != OK:
            return 0
        if stopped(target):
            return OK
        state.used, state.population = 0, state.population + 1
    load_point(state.rung, address(state.points[state.used]))
    copy_all(state.hand_over)
    state.diverging, state.used = state.divergences[state.used], state.used + 1
    return OK


class Population:
    """One chain's particles. As a handle, a C function that fills `points` with a new, finished population."""

    def __init__(self, rung: Rung, count: int, threshold: float, rng: np.random.Generator) -> None:
        self.rung, self.sweeps, self.threshold, self.rng = rung, [rung.sweep], threshold, rng
        self.points, self.divergences = np.zeros((count, rung.point_size), np.uint8), np.zeros(count, bool)
        self.estimates: list[tuple[float, float]] = []
        """Each population's log Z, and the variance of that."""
        self.stages: list[tuple[float, float, int]] = []
        """The last population's coldness, effective share and number of moves at each stage."""
        self._callback = Callback(self._fill, 1)
        self.address = self._callback.address

    def snapshot(self) -> Any:
        return self.estimates, self.stages

    def restore(self, data: Any) -> None:
        self.estimates, self.stages = data

    @property
    def _stopped(self) -> bool:
        return bool(self.rung.replica.control[0])

    def _fill(self, _: int) -> int:
        points, count, rng = self.points, len(self.points), self.rng
        stream = new_stream(np.random.SeedSequence(rng.integers(2**63, size=4)))
        gaps = self.rung.draw(stream, count, points)
        if (survivors := np.isfinite(gaps).sum()) < FEWEST_SURVIVORS and not self._stopped:
            raise ValueError(
                f"The model rules out all but {survivors} of SMC's {count} draws from the prior. Use more "
                "particles, or priors that keep to the region of finite density."
            )
        coldness, log_z, variance, stages = 0.0, 0.0, 0.0, []
        while coldness < 1 and not self._stopped:
            step = next_step(gaps, self.threshold, 1 - coldness)
            coldness = 1.0 if step == 1 - coldness else coldness + step
            weights = np.exp(step * (gaps - gaps.max()))
            effective = weights.sum() ** 2 / (weights @ weights)
            log_z += step * gaps.max() + math.log(weights.mean())
            variance += 1 / effective - 1 / count
            ends, marks = np.cumsum(weights), (np.arange(count) + 1 - rng.random()) / count
            chosen = ends.searchsorted(marks * ends[-1])  # Systematic resampling.
            points[:], gaps = points[chosen], gaps[chosen]
            self.rung.coldness[...] = coldness
            self._tune(stream)
            stages.append((coldness, effective / count, self._rejuvenate(stream, gaps)))
        # Relatives stay next to each other, so that the error they share shows as autocorrelation, and error
        # bars allow for it. A random first particle makes every draw's law the population's.
        shift = rng.integers(count)
        points[:], self.divergences[:] = np.roll(points, shift, 0), np.roll(self.divergences, shift)
        if not self._stopped:
            self.estimates, self.stages = [*self.estimates, (log_z, variance)], stages
        return OK

    def _tune(self, stream: Array) -> None:
        """A warm-up of the wrapped sampler that takes each step from another particle, and moves none."""
        length = min(self.rung.sweep.warmup(), len(self.points))
        copies = self.rng.choice(self.points, length, replace=False)
        adapt(self.sweeps, 0, length)
        for start, end in itertools.pairwise(self.rung.sweep.windows(length)):
            self._move(stream, copies[start:end], np.zeros(end - start), 1, tune=True)
            if not self._stopped:
                adapt(self.sweeps, end, length)

    def _rejuvenate(self, stream: Array, gaps: Array) -> int:
        """Double the moves until each watched number has forgotten its start, or has stopped leaving it.

        Diffusion doubles the squared distance with the moves. Particles held in separate modes do not.
        """
        reals = self.points[:, : self.rung.replica.reals.nbytes].view(float)
        watched = reals[:, :: max(1, -(-reals.shape[1] // WATCHED))]
        ordered = np.sort(np.vstack([gaps, watched.T]))

        def ranks() -> Array:
            return np.array([row.searchsorted(now) for row, now in zip(ordered, (gaps, *watched.T))], float)

        first, moves, before = ranks(), 0, np.zeros(len(ordered))
        while moves < MOST_MOVES and not self._stopped:
            self._move(stream, self.points, gaps, max(moves, 1), tune=False)
            moves = max(2 * moves, 1)
            distance = np.mean((ranks() - first) ** 2, 1)
            if ((distance >= 0.85 * 2 * first.var(1)) | (distance <= 1.15 * before)).all():
                break
            before = distance
        return moves

    def _move(self, stream: Array, points: Array, gaps: Array, moves: int, tune: bool) -> None:
        rung, control = self.rung.address, self.rung.replica.control
        require_completed(_move_each(rung, stream, control, points, gaps, self.divergences, moves, tune))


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
