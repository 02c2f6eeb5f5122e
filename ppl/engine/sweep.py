"""A replica with a sampler on each of its blocks: what a chain steps, and what a sampler of samplers wraps."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from ppl.engine.block import Block, Step
from ppl.engine.kernel import OK
from ppl.engine.sampler import Assigned, Sampler, State
from ppl.engine.target import Target
from ppl.lowering.density import Density
from ppl.lowering.replica import Replica
from ppl.native.failure import Control
from ppl.native.jit import inline
from ppl.native.memory import call
from ppl.native.random import Stream
from ppl.native.record import Record


class Sweep(Record):
    """Set the values of `replica`, then `start`. A kernel can then `advance` it. Variables in no block stay put.

    If `source` is a density, it makes a replica of its own. If it is a replica, it moves that one. `assigned` lists
    the blocks in order, `control` is the run's signal to stop, and one step may use this many `threads`.
    """

    steps: list[Step]

    def __init__(
        self,
        source: Density | Replica,
        assigned: Sequence[Assigned],
        control: Control | None = None,
        threads: int = 1,
    ) -> None:
        super().__init__(steps=[])
        order = [name for names, _ in assigned for name in names]
        self.replica = source if isinstance(source, Replica) else Replica(source, order, control)
        self.replica.threads = max(self.replica.threads, threads)
        self.owns_replica = self.replica is not source
        self.targets = [Target(self.replica, names, sampler, threads) for names, sampler in assigned]
        self.blocks: list[Block] = []

    def start(self, rng: np.random.Generator) -> Self:
        """Make each sampler's first state. Samplers written in Python go on drawing from `rng`."""
        self.blocks = [Block(target, rng) for target in self.targets]
        self.steps = [block.step for block in self.blocks]
        return self

    def warmup(self) -> int:
        """How many iterations of tuning the most demanding sampler wants."""
        return max((target.sampler.warmup(target) for target in self.targets), default=0)

    def windows(self, length: int) -> list[int]:
        """After which iterations of a warm-up stage some block adapts, from 0 to `length`."""
        return sorted({done for target in self.targets for done in _windows(target, length)})


@inline
def advance(sweep: Sweep, rng: Stream, tune: bool, changed: bool) -> int:
    """Step each block once. `changed` says that the values or the density were altered from outside."""
    steps = sweep.steps
    for k in range(len(steps)):
        step, target = steps[k], steps[k].target
        target.tune = tune
        target.changed |= changed or len(steps) > 1
        if call(step.kernel, (step.state, target, rng)) != OK:
            return 0
        target.changed = False
    return OK


@inline
def diverged(sweep: Sweep) -> bool:
    """Whether the last step of any block reported the statistic "diverging"."""
    found = False
    for k in range(len(sweep.steps)):
        found |= sweep.steps[k].diverging[0] != 0
    return found


def _windows(target: Target, length: int) -> set[int]:
    if length not in target.windows:
        target.windows[length] = {
            0,
            length,
            *(k for k in target.sampler.windows(target, length) if 0 < k < length),
        }
    return target.windows[length]


def _across(sweeps: Sequence[Sweep]) -> Iterator[tuple[Sampler, list[Target], list[State]]]:
    for blocks in zip(*(sweep.blocks for sweep in sweeps)):
        yield blocks[0].sampler, [block.target for block in blocks], [block.state for block in blocks]


def adapt(sweeps: Sequence[Sweep], done: int, length: int) -> None:
    """Let each block whose window ends here learn from all these sweeps of one density, in their order.

    `done` of the warm-up's `length` iterations have been made.
    """
    for sampler, targets, states in _across(sweeps):
        if done in _windows(targets[0], length):
            sampler.adapt(targets, states, done, length)


def may_extend(sweeps: Sequence[Sweep], done: int) -> bool:
    """Whether any block's sampler finds a further stage of warm-up worth its cost."""
    return any(sampler.may_extend(targets, states, done) for sampler, targets, states in _across(sweeps))


def reports(sweeps: Sequence[Sweep]) -> list[dict[str, Any]]:
    """Each block's report on the finished run."""
    return [dict(sampler.report(targets, states)) for sampler, targets, states in _across(sweeps)]
