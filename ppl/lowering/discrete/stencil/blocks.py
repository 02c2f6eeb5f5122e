"""A field's bytes as blocks of 64 sites, and the code that loads each neighbour of a whole block at once.

Inside a lattice, a neighbour is one load at a fixed offset. At a boundary it is a blend of several. A block's pattern
holds those offsets, each with a mask of the sites that use it, and a few patterns serve the whole lattice. Code is
written for up to three `variants`, which blend more and more loads, and each pattern names the first that is enough.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from ppl.compiler.builder import Builder, Loop, Value
from ppl.compiler.lanes import byte_constants, first_of, look_up_bytes
from ppl.compiler.machine import MachineCode, machine_code
from ppl.lowering.discrete.stencil.layers import Layer, Stencil
from ppl.lowering.discrete.stencil.pieces import Irregular
from ppl.native.memory import Array, address_of, aligned, aligned_copy

BLOCK = 64
MOST_LOADS = 12
"""For one neighbour of one block. A graph that needs more is not a lattice."""
ACTIVE, MULTIPLIERS, OFFSETS = 0, BLOCK, 2 * BLOCK
"""Where a pattern has its mask of the sites to update, the factors that `compact` them, and its int32 offsets."""


def in_blocks(array: Array, fill: int = 0) -> Array:
    """An array over the sites, as rows of BLOCK."""
    if array.size % BLOCK:
        array = np.concatenate([array, np.full(-array.size % BLOCK, fill, array.dtype)])
    return array.reshape(-1, BLOCK)


def _distinct(arrays: Sequence[Array]) -> tuple[Array, Array]:
    """An example of each distinct block of some arrays of bytes, and each block's kind. Hashes only guess."""
    words = [array.view(np.uint64) for array in arrays]
    factors = np.random.default_rng(0).integers(2**63, size=(len(words), BLOCK // 8), dtype=np.uint64) * 2 + 1
    # The two halves of a word are swapped too, since a product forgets the high bits of its factors.
    hashes = sum(
        word @ row + (array.view(np.uint32)[:, 1::2] @ row[::-1])
        for array, word, row in zip(arrays, words, factors)
    )
    _, examples, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    if all(np.array_equal(word[examples].take(kinds, 0), word) for word in words):
        return examples, kinds
    return np.arange(len(kinds)), np.arange(len(kinds))


class Blocks:
    """`visits` has a row for each block of each colour: its first site, and its pattern's place plus its variant.

    Those of colour c are `bounds[c]` to `bounds[c + 1]`. The classes of block b lie at `class_places[b]`.
    """

    def __init__(self, stencil: Stencil, colours: Array) -> None:
        self.stencil, shades = stencil, in_blocks(colours, 255)
        links = [in_blocks(neighbour.links) for neighbour in stencil.neighbours]
        examples, kinds = _distinct([shades, *links])
        # The blocks whose loads may pass an end of the field have patterns of their own.
        starts, reach = np.arange(len(kinds)) * BLOCK, np.array(stencil.offsets)
        lowest, highest = (
            functools.reduce(
                extreme, (extreme.reduce(reach[own[examples]], 1) for own in links), np.zeros(len(examples))
            )
            for extreme in (np.minimum, np.maximum)
        )
        outer = np.flatnonzero((starts + lowest[kinds] < 0) | (starts + highest[kinds] + BLOCK > stencil.n))
        kinds[outer] = len(examples) + np.arange(len(outer))
        is_outer, examples = (
            np.arange(len(examples) + len(outer)) >= len(examples),
            np.append(examples, outer),
        )
        members = shades[examples] == np.arange(int(colours.max()) + 1)[:, None, None]
        colour, kind = np.nonzero(members.any(2))
        active, numbers = members[colour, kind], np.full(members.shape[:2], -1, np.int32)
        numbers[colour, kind] = np.arange(len(kind))
        patterns = numbers.take(kinds, 1)
        visited = patterns >= 0
        self.bounds = np.append(0, np.cumsum(visited.sum(1)))
        patterns = patterns[visited]
        loads = [_loads(own[examples[kind]] * active, reach) for own in links]
        variant = self._choose_variants(loads, np.bincount(patterns, minlength=len(kind)), is_outer[kind])
        self.patterns = self._patterns(active, loads)
        if self.patterns.size >= 2**31:
            raise Irregular
        self.visits = np.empty((len(patterns), 2), np.int32)
        self.visits[:, 0] = np.broadcast_to(starts, visited.shape)[visited]
        self.visits[:, 1] = (np.arange(len(kind)) * self.patterns.shape[1] + variant)[patterns]
        self.class_blocks = self.class_places = np.zeros(0, np.int64)
        if classes := [in_blocks(own) for own in stencil.classes]:
            examples, kinds = _distinct(classes)
            self.class_blocks = aligned_copy(np.stack([own[examples] for own in classes], 1))
            self.class_places = kinds * len(classes) * BLOCK

    def _choose_variants(self, loads: Sequence[tuple[Array, Array]], uses: Array, is_outer: Array) -> Array:
        """Set how many loads each variant blends for each neighbour, and return each pattern's variant."""
        needs = (
            np.array([masks.any(2).sum(1).clip(1) for _, masks in loads], int)
            .reshape(len(loads), len(uses))
            .T
        )
        chosen, self.variants = np.full(len(uses), -1), []
        for share in (0.1, 0.6):
            left = uses * (chosen < 0) * ~is_outer
            options = np.unique(needs[left > 0], axis=0) if loads else needs[:1]
            for option in sorted(options, key=sum):
                covered = (needs <= option).all(1) & (left > 0)
                if left[covered].sum() >= max(share * left.sum(), uses.sum() / 16):
                    chosen[covered] = len(self.variants)
                    self.variants.append(option.tolist())
                    break
        self.variants.append(needs.max(0).tolist())
        return np.where(chosen < 0, len(self.variants) - 1, chosen)

    def _patterns(self, active: Array, loads: Sequence[tuple[Array, Array]]) -> Array:
        count = sum(self.variants[-1])
        self.masks_at = OFFSETS + -(-4 * count // BLOCK) * BLOCK
        patterns = aligned((len(active), self.masks_at + BLOCK * count), np.uint8)
        patterns[:, ACTIVE:MULTIPLIERS] = active * 255
        patterns[:, MULTIPLIERS:OFFSETS] = (
            (256 * active[:, ::2] + active[:, 1::2]).astype(np.uint16).view(np.uint8)
        )
        if loads:
            offsets, masks = (np.concatenate(part, 1) for part in zip(*loads))
            patterns[:, OFFSETS : OFFSETS + 4 * count] = offsets.view(np.uint8)
            patterns[:, self.masks_at :] = masks.reshape(len(active), -1) * np.uint8(255)
        return patterns


def _loads(links: Array, reach: Array) -> tuple[Array, Array]:
    """For one neighbour, each pattern's offsets and their masks. Those that it does not need are zero."""
    offsets, masks = [], []
    for _ in range(MOST_LOADS):
        link = links.max(1, keepdims=True)
        masks.append((links == link) & (link > 0))
        offsets.append(reach[link[:, 0]].astype(np.int32))
        if not (links := links * ~masks[-1]).any():
            return np.stack(offsets, 1), np.stack(masks, 1)
    raise Irregular


class BlockCode:
    """A function that loops over some visits. Its first argument holds the addresses that it asks for by `address`."""

    def __init__(self, blocks: Blocks) -> None:
        self.blocks, self.stencil, self.builder = blocks, blocks.stencil, Builder()
        self.entry = self.builder.block
        self.arrays: dict[Hashable, Array] = {
            "patterns": blocks.patterns,
            "class blocks": blocks.class_blocks,
            "class places": blocks.class_places,
        }
        """The arrays that all replicas share. The rest are given to `bind`."""
        self._addresses: dict[Hashable, Value] = {}

    def argument(self, name: str, kind: str = "ptr") -> Value:
        return Value(self.builder, kind, 1, f"%{name}")

    def address(self, key: Hashable) -> Value:
        """Of an array: a field, by its node, or any other."""
        if key not in self._addresses:
            with self.builder.inside(self.entry):
                self._addresses[key] = self.argument("addresses").at(len(self._addresses), "ptr").load("ptr")
        return self._addresses[key]

    def bind(self, arrays: Mapping[Hashable, Array]) -> Array:
        """The first argument. The caller keeps the arrays alive."""
        found = {**self.arrays, **arrays}
        return np.array([address_of(found[key]) for key in self._addresses], np.int64)

    def begin(self) -> Loop:
        """Open the loop over the visits, and find the current one's `start` and `pattern`."""
        loop = Loop(self.builder)
        start, place = (
            self.argument("visits").at(loop.index * 2 + k, "i32").load("i32").cast("zext", "i64")
            for k in (0, 1)
        )
        self.start, self._variant = start, place & 3
        self.pattern = self.address("patterns").at(place & -4, "i8")
        return loop

    def finish(self, header: str, result: Value) -> MachineCode:
        self.builder.finish(f"i64 @entry({header})", f"ret {result}")
        del self.entry
        return machine_code(self.builder.text())

    def window(self, field: Hashable, start: Value, outer: bool) -> Value:
        """64 bytes of a field. If `outer`, some may lie beyond its ends."""
        return self.address(field).at(start, "i8").load("i8", BLOCK)

    def with_neighbours(self, reduce: Callable[[list[Value]], list[Value]]) -> list[Value]:
        """`reduce` of each neighbour's codes. A site that has no such neighbour gets some valid code."""
        variants = self.blocks.variants

        def written(variant: int) -> list[Value]:
            return reduce([self._neighbour(k, variant) for k in range(len(self.stencil.neighbours))])

        conditions = [*(self._variant.equals(k) for k in range(len(variants) - 1)), None]
        return first_of([(c, functools.partial(written, k)) for k, c in enumerate(conditions)], self.builder)

    def _neighbour(self, k: int, variant: int) -> Value:
        variants, field = self.blocks.variants, self.stencil.neighbours[k].field
        first, outer = sum(variants[-1][:k]), variant == len(variants) - 1
        found = self.builder.constant(0, "i8", BLOCK)
        for load in range(first, first + variants[variant][k]):
            offset = self.pattern.at(OFFSETS + 4 * load, "i8").load("i32").cast("sext", "i64")
            codes = self.window(field, self.start + offset, outer)
            if load > first or outer:
                mask = self.pattern.at(self.blocks.masks_at + BLOCK * load, "i8").load("i8", BLOCK)
                codes = (mask < 0).choose(codes, found)
            found = codes
        return found

    def classes(self, k: int) -> Value:
        place = self.address("class places").at(self.start >> 6, "i64").load("i64")
        return self.address("class blocks").at(place + BLOCK * k, "i8").load("i8", BLOCK)

    def digits(self, layer: Layer, neighbours: Sequence[Value]) -> list[tuple[Value, int]]:
        """A layer's class and its neighbours' codes, each with its radix."""
        own = [] if layer.classes is None else [(self.classes(layer.classes), layer.table.shape[0])]
        return [*own, *zip((neighbours[k] for k in layer.neighbours), self.stencil.radices(layer))]

    def number(self, digits: Sequence[tuple[Value, int]], kind: str = "i8", lanes: int = BLOCK) -> Value:
        found = digits[0][0] if digits else self.builder.constant(0, kind, lanes)
        for digit, radix in digits[1:]:
            found = found * radix + digit
        return found

    def mapped(self, table: Array, index: Value) -> Value:
        """`table[index]` as bytes, for a table that is part of the code."""
        if np.array_equal(table, np.arange(len(table))):
            return index
        return look_up_bytes(byte_constants(self.builder, (table % 256).tolist()), index)
