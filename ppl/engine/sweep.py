"""A replica with a sampler on each of its blocks: what a chain steps, and what a sampler of samplers wraps."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ppl.engine.assignment import Assigned
from ppl.engine.block import Block
from ppl.engine.sampler import Sampler, State
from ppl.engine.target import Target
from ppl.lowering.density import Density, Replica
from ppl.native.memory import Array, address_of


class Sweep:
    """Set the values of `replica`, then `start`. To a kernel's `advance` it is then a handle.

    Variables in no block stay as they are.
    """

    def __init__(self, density: Density, assigned: Sequence[Assigned], control: Array | None = None) -> None:
        self.replica = Replica(density, [name for names, _ in assigned for name in names], control)
        self.targets = [Target(self.replica, names, sampler) for names, sampler in assigned]
        self.blocks: list[Block] = []
        self._table = np.zeros(1 + 3 * len(assigned), np.int64)
        self.address = address_of(self._table)

    def start(self, rng: np.random.Generator) -> None:
        """Make each sampler's first state. Samplers written in Python go on drawing from `rng`."""
        self.blocks = [Block(target, rng) for target in self.targets]
        self._table[:] = [len(self.blocks), *(word for block in self.blocks for word in block.words)]

    def warmup(self) -> int:
        return max((target.sampler.warmup(target) for target in self.targets), default=0)

    def windows(self, length: int) -> list[int]:
        """After which iterations of a warm-up stage some block adapts, from 0 to `length`."""
        return sorted({done for target in self.targets for done in _windows(target, length)})


def _windows(target: Target, length: int) -> set[int]:
    return {0, length, *(done for done in target.sampler.windows(target, length) if 0 < done < length)}


def _across(sweeps: Sequence[Sweep]) -> Iterator[tuple[Sampler, list[Target], list[State]]]:
    for blocks in zip(*(sweep.blocks for sweep in sweeps)):
        yield blocks[0].sampler, [block.target for block in blocks], [block.state for block in blocks]


def adapt(sweeps: Sequence[Sweep], done: int, length: int) -> None:
    """Let each block whose window ends here learn from all these sweeps of one density, in their order."""
    for sampler, targets, states in _across(sweeps):
        if done in _windows(targets[0], length):
            sampler.adapt(targets, states, done, length)


def reports(sweeps: Sequence[Sweep]) -> list[dict[str, Any]]:
    """Each block's report on the finished run."""
    return [dict(sampler.report(targets, states)) for sampler, targets, states in _across(sweeps)]
