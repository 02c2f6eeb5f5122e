"""A field's bytes as blocks of 64 sites, and the code that loads each neighbour of a whole block at once.

Inside a lattice, a neighbour is one load at a fixed offset. At a boundary it is a blend of several. A block's pattern
holds those offsets, each with a mask of the sites that use it, and a few patterns serve the whole lattice. Code is
written for up to four variants, which blend more and more loads, and each pattern names the first that is enough.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from ppl.compiler.builder import Builder, Value
from ppl.compiler.lanes import PAIRS, byte_constants, first_of, look_up_bytes
from ppl.compiler.machine import MachineCode, machine_code
from ppl.lowering.discrete.stencil.layers import Layer, Stencil
from ppl.lowering.discrete.stencil.pieces import Irregular
from ppl.native.memory import Array, address_of, aligned, aligned_copy

BLOCK, LANES = 64, 32
LARGE, PARTS = 2**22, 24
"""From this many sites, threads repay the cost of waking them. A pass is then cut into so many parts."""
STRETCH = 128
"""Blocks that stay in the first-level cache while all their colours are updated. Their ties fill 64 words."""
UNCACHED = 2**17
MOST_LOADS = 12
"""For one neighbour of one block. A graph that needs more is not a lattice."""
ACTIVE, MULTIPLIERS, SITES, OFFSETS = 0, BLOCK, 2 * BLOCK, 2 * BLOCK + LANES
"""Where a pattern has its mask of the sites to update, the same as 0 and 1, each lane's site, and int32 offsets."""
IDLE = 255
"""The site of a lane that has none to update."""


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

    The visits have the `colours`. Block b's first and last neighbours lie in the two blocks `reach[b]`, and its
    classes lie at `class_places[b]`.
    Variant 0 loads each neighbour once, at the offset in `usual`. Variant k + 1 blends `variants[k]` loads of each.
    """

    def __init__(self, stencil: Stencil, colours: Array) -> None:
        self.stencil, shades, reach = stencil, in_blocks(colours, 255), np.array(stencil.offsets)
        links = [in_blocks(neighbour.links) for neighbour in stencil.neighbours]
        examples, kinds = _distinct([shades, *links])
        starts = np.arange(len(kinds), dtype=np.int32) * BLOCK
        # The blocks whose loads may pass an end of the field have patterns of their own.
        spans = np.hstack([np.zeros((len(examples), 1), int), *(reach[own[examples]] for own in links)])
        low, high = starts + spans.min(1)[kinds], starts + spans.max(1)[kinds] + BLOCK - 1
        self.reach, outer = np.stack([low, high], 1) // BLOCK, np.flatnonzero((low < 0) | (high >= stencil.n))
        kinds[outer], inner = len(examples) + np.arange(len(outer)), len(examples)
        examples = np.append(examples, outer)
        members = shades[examples] == np.arange(int(colours.max()) + 1)[:, None, None]
        colour, kind = np.nonzero(members.any(2))
        active, numbers = members[colour, kind], np.full(members.shape[:2], -1, np.int32)
        numbers[colour, kind] = np.arange(len(kind))
        loads = [_loads(own[examples[kind]] * active, reach) for own in links]
        variant = self._choose_variants(
            loads, np.bincount(kinds, minlength=len(examples))[kind], kind < inner
        )
        self.patterns = self._patterns(active, loads)
        if self.patterns.size >= 2**31:
            raise Irregular
        places = (np.arange(len(kind)) * self.patterns.shape[1] + variant).astype(np.int32)
        self.colours, visited = np.nonzero((numbers >= 0).take(kinds, 1))
        self.visits = np.stack([starts[visited], places[numbers[self.colours, kinds[visited]]]], 1)
        self.class_blocks = self.class_places = np.zeros(0, np.int64)
        if classes := [in_blocks(own) for own in stencil.classes]:
            examples, kinds = _distinct(classes)
            self.class_blocks = aligned_copy(np.stack([own[examples] for own in classes], 1))
            self.class_places = kinds * len(classes) * BLOCK

    def _choose_variants(self, loads: Sequence[tuple[Array, Array]], uses: Array, is_inner: Array) -> Array:
        """Set `usual` and `variants`, and return each pattern's variant."""
        needs, firsts = np.ones((2, len(uses), len(loads)), int)
        for k, (offsets, masks) in enumerate(loads):
            needs[:, k], firsts[:, k] = masks.any(2).sum(1).clip(1), offsets[:, 0]
        simple, chosen, self.variants = is_inner & (needs == 1).all(1), np.full(len(uses), -1), []
        options, numbers = np.unique(firsts, axis=0, return_inverse=True)
        shares = np.bincount(numbers.ravel(), uses * simple)
        self.usual = options[shares.argmax()] if 8 * shares.max() > uses.sum() else None
        if self.usual is not None:
            chosen[simple & (firsts == self.usual).all(1)] = 0
        for share in (0.5, 0.8):  # Of the visits that are left, a variant serves at least this many.
            left = uses * (chosen < 0) * is_inner
            options = np.unique(needs[left > 0], axis=0)
            for option in sorted([*options, needs[left > 0].max(0, initial=1)], key=sum):
                covered = (needs <= option).all(1) & (left > 0)
                if left[covered].sum() >= max(share * left.sum(), uses.sum() / 16):
                    self.variants.append(option.tolist())
                    chosen[covered] = len(self.variants)
                    break
        self.variants.append(needs.max(0).tolist())
        return np.where(chosen < 0, len(self.variants), chosen)

    def _patterns(self, active: Array, loads: Sequence[tuple[Array, Array]]) -> Array:
        count = sum(self.variants[-1])
        self.masks_at = -(-(OFFSETS + 4 * count) // BLOCK) * BLOCK
        patterns = aligned((len(active), self.masks_at + BLOCK * count), np.uint8)
        patterns[:, ACTIVE:MULTIPLIERS] = active * 255
        patterns[:, MULTIPLIERS:SITES] = active
        patterns[:, SITES:OFFSETS] = np.where(
            active[:, PAIRS + 1], PAIRS + 1, np.where(active[:, PAIRS], PAIRS, IDLE)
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
        """The place for code that runs once, before the loop that is being written."""
        self.arrays: dict[Hashable, Array] = {
            "patterns": blocks.patterns,
            "class blocks": blocks.class_blocks,
            "class places": blocks.class_places,
        }
        """The arrays that all replicas share. The rest are given to `bind`."""
        self.is_outer = False
        """Whether the variant that is being written is the last, which serves the ends of the field."""
        self.is_usual = False
        """Whether all the visits of the loop that is being written have variant 0."""
        self._places: dict[Hashable, int] = {}
        self._loaded: dict[str, dict[Hashable, Value]] = defaultdict(dict)  # By each loop's `entry`.

    def argument(self, name: str, kind: str = "ptr") -> Value:
        return Value(self.builder, kind, 1, f"%{name}")

    def address(self, key: Hashable) -> Value:
        """Of an array: a field, by its node, or any other."""
        place, loaded = self._places.setdefault(key, len(self._places)), self._loaded[self.entry.label]
        if key not in loaded:
            with self.builder.inside(self.entry):
                loaded[key] = self.argument("addresses").at(place, "ptr").load("ptr")
        return loaded[key]

    def bind(self, arrays: Mapping[Hashable, Array]) -> Array:
        """The first argument. The caller keeps the arrays alive."""
        found = {**self.arrays, **arrays}
        return np.array([address_of(found[key]) for key in self._places], np.int64)

    def visit_at(self, index: Value) -> list[Value]:
        """A row of the visits."""
        row = self.argument("visits").at(index * 2, "i32")
        return [row.at(k, "i32").load("i32").cast("zext", "i64") for k in (0, 1)]

    def enter(self, start: Value, place: Value) -> None:
        """Make a visit the current one."""
        self.start, self._variant = start, place & 3
        self.pattern = self.address("patterns").at(place & -4, "i8")

    def prefetch(self, site: Callable[[], Value]) -> None:
        """Fetch the bytes that lie a stretch past a site. The processor's own prefetcher cannot follow the visits."""
        if self.stencil.n > UNCACHED:
            farthest = 0 if self.blocks.usual is None else self.blocks.usual.max(initial=0)
            self.arrays["ahead"] = np.array([STRETCH * BLOCK + farthest])
            with self.builder.inside(self.entry):
                ahead = self.field(self.stencil.field).at(self.address("ahead").load("i64"), "i8")
            read_and_keep_data = (self.builder.constant(number, "i32") for number in (0, 3, 1))
            self.builder.call("llvm.prefetch.p0", "void", 1, ahead.at(site(), "i8"), *read_and_keep_data)

    def finish(self, header: str, result: Value) -> MachineCode:
        self.builder.finish(f"i64 @entry({header})", f"ret {result}")
        del self.entry
        return machine_code(self.builder.text())

    def field(self, field: Hashable) -> Value:
        return self.address(field)

    def window(self, field: Hashable, offset: Value) -> Value:
        """64 bytes of a field, at an offset from the block. If the block `is_outer`, some may lie beyond its ends."""
        return self.field(field).at(self.start, "i8").at(offset, "i8").load("i8", BLOCK)

    def with_neighbours(self, reduce: Callable[[list[Value]], list[Value]]) -> list[Value]:
        """`reduce` of each neighbour's codes. A site that has no such neighbour gets some valid code."""
        blocks, neighbours = self.blocks, self.stencil.neighbours

        def usually() -> list[Value]:
            self.arrays["usual"] = np.asarray(blocks.usual, np.int64)
            with self.builder.inside(self.entry):
                offsets = [self.address("usual").at(k, "i64").load("i64") for k in range(len(neighbours))]
                firsts = [self.field(own.field).at(offset, "i8") for own, offset in zip(neighbours, offsets)]
            return reduce([first.at(self.start, "i8").load("i8", BLOCK) for first in firsts])

        def blended(variant: int) -> list[Value]:
            self.is_outer = variant == len(blocks.variants) - 1
            return reduce([self._neighbour(k, variant) for k in range(len(neighbours))])

        if self.is_usual:
            return usually()
        cases: list[tuple[Value | None, Callable[[], list[Value]]]] = []
        if blocks.usual is not None:
            cases.append((self._variant.equals(0), usually))
        for k in range(len(blocks.variants)):
            last = k == len(blocks.variants) - 1
            cases.append((None if last else self._variant.equals(k + 1), functools.partial(blended, k)))
        return first_of(cases, self.builder)

    def _neighbour(self, k: int, variant: int) -> Value:
        variants, field = self.blocks.variants, self.stencil.neighbours[k].field
        first = sum(variants[-1][:k])
        found = self.builder.constant(0, "i8", BLOCK)
        for load in range(first, first + variants[variant][k]):
            offset = self.pattern.at(OFFSETS + 4 * load, "i8").load("i32").cast("sext", "i64")
            codes = self.window(field, offset)
            if load > first or self.is_outer:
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

    def entry_at(self, table: Array, digits: Sequence[tuple[Value, int]]) -> Value:
        """The `mapped` entry at the `number` of some digits.

        A product of signs, as in a ±J glass, needs no table. A function of a difference needs a short one.
        """
        if len(digits) > 1 and all(radix == 2 for _, radix in digits):
            parities = np.bitwise_count(np.arange(len(table))) & 1
            if table[0] in (0, 1) and np.array_equal(table, parities ^ int(table[0])):
                return functools.reduce(operator.xor, (digit for digit, _ in digits)) ^ int(table[0])
        if len(digits) == 2 and len(table) > 16:
            (first, _), (second, radix) = digits
            square = table.reshape(-1, radix)
            if np.array_equal(square[1:, 1:], square[:-1, :-1]):
                return self.mapped(np.append(square[0, :0:-1], square[:, 0]), first - second + (radix - 1))
        return self.mapped(table, self.number(digits))

    def mapped(self, table: Array, index: Value) -> Value:
        """`table[index]` as bytes, for a table that is part of the code."""
        if np.array_equal(table, np.arange(len(table))):
            return index
        return look_up_bytes(byte_constants(self.builder, (table % 256).tolist()), index)
