"""Adaptive tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006)."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.plugin import (
    OK,
    Array,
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
from ppl.plugin.lowlevel import address, call, copy_bytes
from ppl.plugin.tempering import PathSampler, Rung
from ppl.samplers.tempered.population import Population

MOST_BYTES = 2**31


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
        logs, variances, biases = np.transpose(estimates)
        if np.isinf(biases).any():
            warnings.warn(
                "SMC's particles never reached a phase in which an annealed start stays, as happens at a "
                "first-order transition. Neither the draws nor log Z can be trusted.",
                SamplingWarning,
                stacklevel=2,
            )
        # The stages' own variances assume perfect moves. The spread between populations assumes nothing.
        variance = max(variances.mean(), logs.var(ddof=1) if count > 1 else 0.0) / count + biases.mean() ** 2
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
