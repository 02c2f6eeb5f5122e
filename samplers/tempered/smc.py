"""Adaptive tempered sequential Monte Carlo (Del Moral, Doucet and Jasra, 2006)."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import plugin
from ppl.diagnostics import SamplingWarning
from ppl.plugin import OK, Array, Copies, Handle, Kernel, Record, SamplerSpec, Stream, Target
from ppl.plugin.lowlevel import address, call, copy_bytes
from ppl.plugin.tempering import PathSampler, Rung
from ppl.samplers.settings import require_between, require_count
from ppl.samplers.tempered.population import Population

MOST_BYTES = 2**31


class SMCState(Record):
    position: Array
    refill: Handle
    """The `Population`. Calling it replaces `points` with new, finished particles."""
    rung: Rung
    to_chain: Copies
    points: Array
    divergences: Array
    used: int
    """How many of the particles have been handed out as draws."""
    population: int = -1
    diverging: bool = False


@dataclass(frozen=True)
class SMC(PathSampler):
    """A population that goes from the prior to the posterior by stages: reweight, resample, move.

    Each stage raises beta until the effective sample size is the share `threshold` of the `particles`. `sampler`
    moves them, and is anything that `ppl.sample` takes.
    A chain's draws are its final particles, and then those of a new population.
    """

    sampler: SamplerSpec = None
    particles: int = 1000
    threshold: float = 0.5

    stats = {"diverging": bool, "population": int}

    def __post_init__(self) -> None:
        require_count(self, "particles", 50)
        require_between(self, "threshold", 0, 1)

    def bytes_per_element(self, is_field: bool) -> int:
        return 2 * self.particles * (1 if is_field else 8)  # Resampling copies them.

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> SMCState:
        rung = self.rung(target)
        if fitted := list(rung.path.fitted):
            raise ValueError(
                f"SMC starts from draws of the prior, but that of {fitted[0]!r} is improper or has none. "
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
            to_chain=Copies((target.replica[name], rung.replica[name]) for name in target.names),
            points=population.points,
            divergences=population.divergences,
            used=self.particles,
        )

    def kernel(self, target: Target, state: SMCState) -> Kernel:
        return next_particle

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


def next_particle(state: SMCState, target: Target, rng: Stream) -> int:
    """Make the next finished particle the chain's draw."""
    if state.used == len(state.points):
        if call(state.refill, (0,)) != OK:
            return 0
        if plugin.stopped(target):
            return OK
        state.used, state.population = 0, state.population + 1
    copy_bytes(address(state.rung.point), address(state.points[state.used]), state.rung.point.size)
    plugin.copy_all(state.to_chain)
    state.diverging, state.used = state.divergences[state.used], state.used + 1
    return OK
