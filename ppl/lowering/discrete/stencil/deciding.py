"""What the three ways to decide a block's new codes have in common: lanes, random bits and scratch memory.

A lane is two neighbouring bytes of a block, at most one of which has the colour that is being updated. The compiled
function makes a batch of visits, and marks the ties: lanes that it could not decide. Those hold some valid
code until `sweep` decides them.
"""

import functools
from collections.abc import Hashable

import numpy as np

from ppl.compiler.builder import Loop, Value
from ppl.compiler.lanes import PAIRS, first_of, one_of_each_pair, reinterpret, resized
from ppl.compiler.machine import MachineCode
from ppl.expressions.graph.node import Node
from ppl.lowering.discrete.stencil.batches import Batches
from ppl.lowering.discrete.stencil.blocks import ACTIVE, BLOCK, LANES, MULTIPLIERS, SITES, STRETCH, BlockCode
from ppl.lowering.discrete.stencil.layers import Layer
from ppl.lowering.discrete.terms import levels_of
from ppl.native.memory import Array

# Where these lie in the scratch memory, in bytes. From NOISE on there is an entry for each visit of a batch.
STREAMS, TIE_STREAM, NOISE = 0, 128, 192
CASES = NOISE + 2 * LANES * STRETCH
TIES = CASES + 2 * LANES * STRETCH  # A bit for each lane.
WORK = TIES + 4 * STRETCH


def sfc64(a: Value, b: Value, c: Value, counter: Value) -> list[Value]:
    """64 random bits and the next state of Doty-Humphrey's generator, which is NumPy's `SFC64`, in each lane.

    It takes 9 vector instructions, where xoshiro256++ takes 15.
    """
    bits = a + b + counter
    return [bits, b ^ b >> 11, c + (c << 3), (c << 24 | c >> 40) + bits, counter + 1]


class Decider(BlockCode):
    """`laziness` is 0 for the heat bath. Otherwise another value is proposed, and accepted with that multiple of
    Metropolis's probability. A subclass writes `decide`, and calls `compile`.
    """

    name: str
    blocks: Batches
    code: MachineCode

    def __init__(self, blocks: Batches, laziness: float) -> None:
        super().__init__(blocks)
        self.laziness, self.q = laziness, len(levels_of(blocks.stencil.field))
        self.scratch, self.scratch_size = self.argument("scratch"), WORK
        self.arrays |= {"runs": blocks.runs, "in order": blocks.in_order}
        self.nodes: dict[Node, None] = {}
        """Whose values it reads, by `value`."""

    def decide(self) -> Value:
        """Each lane's new code. Ties are passed to `mark`."""
        raise NotImplementedError

    def mark(self, ties: Value) -> None:
        self.entry_of(TIES, 4).store(reinterpret(ties, "i32"))

    def compile(self, by_runs: bool = False) -> None:
        """`by_runs` adds a loop for the `Batches.runs`, with their masks in registers. It repays a short `decide`."""
        builder, count = self.builder, self.argument("count", "i64")
        if by_runs and self.blocks.runs.any():
            outer = Loop(builder)
            self.visit = outer.index
            run = resized(self.by_visit("runs", 1, "i8").load("i8"), "i64")
            length = (run > 0).choose(run, count - outer.index)
            loop = functools.partial(self._loop, outer.index, length)
            first_of([(run > 0, lambda: loop(True)), (None, lambda: loop(False))], builder)
            outer.close(count, length)
        else:
            self._loop(builder.constant(0, "i64"), count, False)
        header = "ptr %addresses, ptr %visits, i64 %count, ptr %scratch, i64 %first"
        self.code = self.finish(header, builder.constant(0, "i64"))

    def _loop(self, first: Value, count: Value, is_run: bool) -> list[Value]:
        """A loop over some visits. It reads each one iteration early, since all its other loads wait for that."""
        self.is_usual, self.entry = is_run, self.builder.block
        cells = [self.scratch.at(STREAMS + 32 * k, "i8") for k in range(4)]
        initial = [*self.visit_at(first), *(cell.load("i64", 4) for cell in cells)]
        if is_run:
            self.enter(*initial[:2])
            self._masks = {k: self.pattern.at(k, "i8").load("i8", BLOCK) for k in (ACTIVE, MULTIPLIERS)}
        loop = Loop(self.builder)
        start, place, *self._streams = carried = [*map(loop.carry, initial)]
        self.visit = loop.index + first
        following = self.visit_at(self.visit + 1)
        self.enter(start, place)
        self.prefetch(lambda: resized(self.by_visit("in order", 1, "i32").load("i32"), "i64"))
        self._store(self.decide())
        for old, new in zip(carried, [*following, *self._streams]):
            loop.update(old, new)
        loop.close(count)
        for cell, words in zip(cells, self._streams):
            cell.store(words)
        return []

    def mask(self, place: int) -> Value:
        """The current pattern's ACTIVE or MULTIPLIERS."""
        return self._masks[place] if self.is_usual else self.pattern.at(place, "i8").load("i8", BLOCK)

    def _store(self, codes: Value) -> None:
        """The other bytes of the block are written too, as they were."""
        both = codes.shuffle(np.argsort(PAIRS).repeat(2).tolist())
        active = self.mask(ACTIVE) < 0
        self.address(self.stencil.field).at(self.start, "i8").store(active.choose(both, self.own()))

    def entry_of(self, start: int, size: int) -> Value:
        """The current visit's part of some scratch memory."""
        return self.scratch.at(self.visit * size + start, "i8")

    def work(self, size: int) -> Value:
        """A pointer to further bytes of scratch memory."""
        self.scratch_size += size
        return self.scratch.at(self.scratch_size - size, "i8")

    def value(self, node: Node) -> Value:
        """A pointer to the current value of an expression that does not depend on the field."""
        self.nodes[node] = None
        return self.address(node)

    def by_visit(self, key: Hashable, size: int, kind: str) -> Value:
        """The current visit's part of an array that has so many numbers for each visit of a sweep."""
        return self.address(key).at((self.argument("first", "i64") + self.visit) * size, kind)

    def random_bytes(self) -> Value:
        """One for each lane, from four streams."""
        bits, *self._streams = sfc64(*self._streams)
        return reinterpret(bits, "i8")

    def compact(self, block: Value) -> Value:
        """A byte for each lane, or 0 if it is idle."""
        return one_of_each_pair(block, self.mask(MULTIPLIERS))

    def own(self) -> Value:
        """The block's own codes."""
        return self.address(self.stencil.field).at(self.start, "i8").load("i8", BLOCK)

    def lane_digits(self, layer: Layer, neighbours: list[Value]) -> list[tuple[Value, int]]:
        """As `digits`, from neighbours that are already compact."""
        digits = self.digits(layer, neighbours)
        return [(self.compact(digit) if digit.lanes == BLOCK else digit, radix) for digit, radix in digits]

    def lane_elements(self, layer: Layer) -> Array:
        """Each lane's element of a layer, as (visit, lane). An idle lane has some element."""
        assert layer.elements is not None
        return layer.elements.take(self.lane_sites, mode="clip")

    @functools.cached_property
    def lane_sites(self) -> Array:
        """As (visit, lane). That of an idle lane means nothing, and may lie beyond the field."""
        (starts, places), patterns = self.blocks.visits.T, self.blocks.patterns
        sites: Array = starts[:, None] + patterns[:, SITES : SITES + LANES][places // patterns.shape[1]]
        return sites
