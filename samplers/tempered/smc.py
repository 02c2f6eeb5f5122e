"""Adaptive tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006)."""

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
    Handle,
    Kernel,
    Record,
    SamplerSpec,
    Stream,
    Target,
    copy_all,
    stopped,
)
from ppl.plugin.chains import Chain, Plan, plan
from ppl.plugin.lowlevel import address, call, copy_bytes, new_stream
from ppl.plugin.tempering import PathSampler, Rung, next_step

MOST_MOVES = 1024
MOST_BYTES = 2**31
FEWEST_SURVIVORS = 10
WATCHED = 32
"""How many of the coordinates, besides the log-ratio, decide whether the particles have moved enough."""


class SMCState(Record):
    position: Array
    refill: Handle
    rung: Rung
    hand_over: Copies
    points: Array
    divergences: Array
    used: int
    """How many of the particles have been handed out as draws."""
    population: int = -1
    diverging: bool = False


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

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> SMCState:
        rung = self.rung(target)
        for name in rung.path.fitted:
            raise ValueError(
                f"SMC starts from draws of the prior, but that of {name!r} is improper or has none. "
                "Give it another prior, or use 'tempering', which fits a reference."
            )
        if (size := self.particles * rung.point.size) > MOST_BYTES:
            raise MemoryError(
                f"SMC's {self.particles} particles would take {size / 1e9:.1f} GB a chain. Use fewer."
            )
        rung.start(target.replica, rng)
        population = Population(rung, self.particles, self.threshold, rng)
        return SMCState(
            position=position,
            refill=population,
            rung=rung,
            hand_over=Copies((target.replica[name], rung.replica[name]) for name in target.names),
            points=population.points,
            divergences=population.divergences,
            used=self.particles,
        )

    def kernel(self, target: Target, state: SMCState) -> Kernel:
        return hand_out

    def warmup(self, target: Target) -> int:
        return 0

    def report(self, targets: Sequence[Target], states: Sequence[SMCState]) -> dict[str, Any]:
        estimates = [estimate for state in states for estimate in state["refill"].estimates]
        if not (count := len(estimates)):
            return {}
        logs, variances = np.transpose(estimates)
        # The stages' own variances assume perfect moves. The spread between populations assumes nothing.
        variance = max(variances.mean(), logs.var(ddof=1) if count > 1 else 0.0) / count
        log_z = float(np.logaddexp.reduce(logs)) - math.log(count)
        stages = zip(("ladder", "effective_shares", "moves"), np.transpose(states[0]["refill"].stages))
        constants = states[0].rung.path.constants(log_z, math.sqrt(variance))
        return {"populations": count, **dict(stages), **constants}


def hand_out(state: SMCState, target: Target, rng: Stream) -> int:
    if state.used == len(state.points):
        if call(state.refill, (0,)) != OK:
            return 0
        if stopped(target):
            return OK
        state.used, state.population = 0, state.population + 1
    copy_bytes(address(state.rung.point), address(state.points[state.used]), state.rung.point.size)
    copy_all(state.hand_over)
    state.diverging, state.used = state.divergences[state.used], state.used + 1
    return OK


class Population:
    """One chain's particles. As a handle, a C function that fills `points` with a new, finished population."""

    def __init__(self, rung: Rung, count: int, threshold: float, rng: np.random.Generator) -> None:
        self.rung, self.threshold, self.rng = rung, threshold, rng
        self.points, self.divergences = np.zeros((count, rung.point.size), np.uint8), np.zeros(count, bool)
        self.estimates: list[tuple[float, float]] = []
        """Each population's log Z, and the variance of that."""
        self.stages: list[tuple[float, float, int]] = []
        """The last population's beta, effective share and number of moves at each stage."""
        self._callback = Callback(self._fill, 1)
        self.address = self._callback.address

    def snapshot(self) -> Any:
        return self.estimates, self.stages

    def restore(self, data: Any) -> None:
        self.estimates, self.stages = data

    @property
    def _stopped(self) -> bool:
        return self.rung.replica.control.stop

    def _fill(self, _: int) -> int:
        points, count, rng = self.points, len(self.points), self.rng
        stream = new_stream(np.random.SeedSequence(rng.integers(2**63, size=4)))
        chain, log_ratios = Chain(self.rung.sweep, stream), self.rung.draw(stream, count, points)
        if (survivors := np.isfinite(log_ratios).sum()) < FEWEST_SURVIVORS and not self._stopped:
            raise ValueError(
                f"The model rules out all but {survivors} of SMC's {count} draws from the prior. Use more "
                "particles, or priors that keep to the region of finite density."
            )
        beta, log_z, variance, stages = 0.0, 0.0, 0.0, []
        while beta < 1 and not self._stopped:
            step = next_step(log_ratios, self.threshold, 1 - beta)
            beta = 1.0 if step == 1 - beta else beta + step
            weights = np.exp(step * (log_ratios - log_ratios.max()))
            effective = weights.sum() ** 2 / (weights @ weights)
            log_z += step * log_ratios.max() + math.log(weights.mean())
            variance += 1 / effective - 1 / count
            ends, marks = np.cumsum(weights), (np.arange(count) + 1 - rng.random()) / count
            chosen = ends.searchsorted(marks * ends[-1])  # Systematic resampling.
            points[:], log_ratios = points[chosen], log_ratios[chosen]
            self.rung.beta[...] = beta
            self._tune(chain)
            stages.append((beta, effective / count, self._rejuvenate(chain, log_ratios)))
        # Relatives stay next to each other, so that the error they share shows as autocorrelation, and error
        # bars allow for it. A random first particle makes every draw's law the population's.
        shift = rng.integers(count)
        points[:], self.divergences[:] = np.roll(points, shift, 0), np.roll(self.divergences, shift)
        if not self._stopped:
            self.estimates, self.stages = [*self.estimates, (log_z, variance)], stages
        return OK

    def _tune(self, chain: Chain) -> None:
        """A warm-up of the wrapped sampler that takes each step from another particle, and moves none."""
        length = min(self.rung.sweep.warmup(), len(self.points))
        copies = self.rng.choice(self.points, length, replace=False)
        chain.warm_up(length, Plan(before=[plan.load(self.rung.point).along(copies)]))

    def _rejuvenate(self, chain: Chain, log_ratios: Array) -> int:
        """Double the moves until each watched number has forgotten its start, or has stopped leaving it.

        Diffusion doubles the squared distance with the moves. Particles held in separate modes do not.
        """
        reals = self.points[:, : self.rung.replica.reals.nbytes].view(float)
        watched = reals[:, :: max(1, -(-reals.shape[1] // WATCHED))]
        ordered = np.sort(np.vstack([log_ratios, watched.T]))

        def ranks() -> Array:
            return np.array(
                [row.searchsorted(now) for row, now in zip(ordered, (log_ratios, *watched.T))], float
            )

        first, moves, before = ranks(), 0, np.zeros(len(ordered))
        while moves < MOST_MOVES and not self._stopped:
            self._move(chain, log_ratios, max(moves, 1))
            moves = max(2 * moves, 1)
            distance = np.mean((ranks() - first) ** 2, 1)
            if ((distance >= 0.85 * 2 * first.var(1)) | (distance <= 1.15 * before)).all():
                break
            before = distance
        return moves

    def _move(self, chain: Chain, log_ratios: Array, moves: int) -> None:
        """Load each particle in turn, take some steps, and store it again."""
        rung = self.rung
        flags = np.zeros((len(self.points), len(rung.sweep.steps)), np.int64)
        stores = [
            plan.copy(rung.point).along(self.points),
            plan.value(rung.log_ratio).along(log_ratios),
            plan.gather([step.diverging for step in rung.sweep.steps]).along(flags),
        ]
        load = plan.load(rung.point).along(self.points).timed(moves, wait=1)
        chain.run(moves * len(self.points), Plan([load], [store.timed(moves) for store in stores]))
        self.divergences[:] = flags.any(1)
