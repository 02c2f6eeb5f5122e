"""Adding up a local energy over a whole field, 64 sites at a time, as fast as a sweep needs it recorded.

The entries of its tables are multiples of a few numbers. The multiples are added as bytes, or times each element's
weight, and the graph multiplies those sums by the numbers.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppl.compiler.builder import Loop, Value
from ppl.compiler.lanes import byte_sums, interleaved, joined, reinterpret, resized
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.movement import Read
from ppl.expressions.graph.node import Node, const, evaluate, is_coded, value_of
from ppl.expressions.graph.routines import Routine
from ppl.lowering.discrete.stencil.blocks import ACTIVE, BLOCK, STRETCH, BlockCode, Blocks, in_blocks
from ppl.lowering.discrete.stencil.cases import coordinates_of
from ppl.lowering.discrete.stencil.layers import MOST_LAYERS, Layer, Stencil
from ppl.lowering.discrete.stencil.pieces import Irregular, Piece, pieces_of
from ppl.lowering.discrete.terms import Reader
from ppl.lowering.space import Space
from ppl.native.memory import Array, address_of, aligned_copy

FEWEST_SITES = 256
MOST_GENERATORS, MOST_RESULTS = 12, 64
MOST_ENTRIES = 4
"""Of a table for each element. Each is a weight to read for every site."""
WORDS = BLOCK // 4
_WEIGHT_ORDER = np.arange(BLOCK).reshape(4, 2, 2, 4).transpose(3, 1, 0, 2).ravel()
"""The order in which `_add_weighted` meets the sites of a block."""
SCRATCH = 4 * BLOCK  # A field's first and last blocks are copied to the middle of this many bytes.


def stencil_sum(space: Space, values: Node, rows: int = 1) -> Node | None:
    """The sum of an array's elements. None unless it is a stencil whose tables and weights are data.

    With several `rows`, it is a sum for each of so many equal stretches of the array, which must lie on the same
    stretches of the field, as its copies do.
    """
    reader = Reader([space.raw[name] for name in space.levels], padding=True)
    term = reader.term(values)
    fields = list(dict.fromkeys(slot.source for slot in term.moving))
    if not fields or min(term.size, fields[0].size) < FEWEST_SITES or 8 * term.size < fields[0].size:
        return None
    if 2 * term.size > MOST_LAYERS * fields[0].size:  # As on a dense graph, which is slow to rule out.
        return None
    try:
        stencil = Stencil(fields[0])
        pieces = [part for piece in pieces_of(const(1.0), term) for part in _with_weights(piece)]
        for piece in pieces:
            if piece.by_element or not all(node.constant for node in (piece.table, piece.weights) if node):
                return None
            if rows > 1 and not _keeps_to_rows(piece, stencil.n, rows):
                return None
            if piece.ends:
                stencil.add_sum(piece)
        if not stencil.layers:
            return None
        code = _SumCode(Blocks(stencil, np.zeros(stencil.n, np.uint8)), fields, rows)
    except Irregular:
        return None
    sums, shape = StencilSums(code, (0,) * len(fields))(fields), (rows,) * (rows > 1)
    parts = [_siteless(piece, term.size, rows) for piece in pieces]
    for k, (scale, generator) in enumerate(code.generators):
        own = movement.read(sums, movement.contiguous(shape, k * rows), shape)
        parts.append(ops.multiply(ops.multiply(scale, generator), own))
    return add_all([*parts, *code.origins])


def _with_weights(piece: Piece) -> list[Piece]:
    """A short table for each element, as of a likelihood, as its first entry plus weights on the other entries."""
    count = math.prod(shape := piece.table.shape[1:])
    if not piece.by_element or piece.weights or not piece.table.constant or count > MOST_ENTRIES:
        return [piece]
    first, *others = value_of(piece.table).reshape(-1, count).T.astype(float)
    if not np.abs([first, *others]).max() < 1e4:  # A penalty that no site pays would cost the sum its digits.
        return [piece]
    parts = [(np.ones(count), first), *zip(np.eye(count)[1:], (entries - first for entries in others))]
    return [
        replace(piece, table=const(table.reshape(1, *shape)), by_element=False, weights=const(weights))
        for table, weights in parts
    ]


def _keeps_to_rows(piece: Piece, sites: int, rows: int) -> bool:
    if sites % rows:
        return False
    if piece.sites is None:
        return not any(end.edge_ends for end in piece.ends)
    by_row = (own.reshape(rows, -1) for own in piece.sites)
    return all(((own < 0) | (own // (sites // rows) == np.arange(rows)[:, None])).all() for own in by_row)


def _row_sums(values: Array, rows: int) -> Array:
    return np.asarray(values.reshape(rows, -1).sum(1) if rows > 1 else values.sum())


def _siteless(piece: Piece, size: int, rows: int) -> Node:
    """The sum of the elements that read no site, such as bonds within a fixed boundary."""
    if piece.sites is None and piece.ends:
        return const(0.0)
    entries = value_of(piece.table).reshape(piece.table.shape[0], -1)[:, 0]
    elements = np.flatnonzero(
        functools.reduce(np.logical_and, (own < 0 for own in piece.sites or ()), np.ones(size, bool))
    )
    found = entries[elements * 0 if piece.classes is None else piece.classes[elements]]
    found = found * value_of(piece.weights)[elements] if piece.weights else found
    total = np.bincount(elements // (size // rows), found, rows) if rows > 1 else found.sum()
    return functools.reduce(ops.multiply, piece.scale, const(total, "float"))


class _SumCode(BlockCode):
    """The sum is that of `origins`, plus each of its results times a scale and a number from `generators`.

    Each result has a number for each of the field's `rows`.
    """

    def __init__(self, blocks: Blocks, fields: Sequence[Node], rows: int) -> None:
        super().__init__(blocks)
        self.fields, self.rows, self.origins = fields, rows, list[Node]()
        self._inside: Value | None = (
            None  # Which bytes of a block are in the current row, if some may not be.
        )
        if rows == 1 and not any(layer.weights for layer in self.stencil.layers):
            # In each stretch the visits go by variant, so that the branch is predicted. Weights are best read in order.
            starts, places = blocks.visits.T
            blocks.visits = blocks.visits[
                np.argsort(starts // (2 * STRETCH * BLOCK) * 4 + places % 4, kind="stable")
            ]
        if rows > 1:
            self.arrays |= {
                "rows": np.array([rows, self.stencil.n // rows]),
                "lanes": np.arange(BLOCK, dtype=np.uint8),
            }
        self.generators: list[tuple[Node, float]] = []
        self._results: list[tuple[list[tuple[Layer, Array]], Array | None]] = []  # Each: tables, and weights.
        groups: dict[tuple[Node, int], list[Layer]] = defaultdict(list)
        for k, layer in enumerate(self.stencil.layers):
            groups[layer.scale, k if layer.weights else -1].append(layer)
        for (scale, _), layers in groups.items():
            found = coordinates_of(
                [value_of(layer.table).reshape(-1, 1) for layer in layers], MOST_GENERATORS
            )
            if not found or max(found.radices, default=1) > 256:
                raise Irregular
            first = layers[0]
            weights = value_of(first.weights)[first.elements] if first.weights else None
            count = self.stencil.n // rows if weights is None else _row_sums(weights, rows)
            self.origins.append(ops.multiply(scale, const(np.sum(found.origins) * count, "float")))
            weights = None if weights is None else aligned_copy(in_blocks(weights)[:, _WEIGHT_ORDER])
            for k, (generator,) in enumerate(found.generators):
                self.generators.append((scale, float(generator)))
                tables = [
                    (layer, digits[:, k]) for layer, digits in zip(layers, found.digits) if digits[:, k].any()
                ]
                self._results.append((tables, weights))
        if not 0 < len(self._results) <= MOST_RESULTS:
            raise Irregular
        self._compile()
        self.addresses = self.bind({})

    def _compile(self) -> None:
        builder = self.builder
        for field in self.fields:
            for place, start in ((BLOCK, builder.constant(0, "i64")), (2 * BLOCK, self._last())):
                self._ends(field).at(place, "i8").store(self.field(field).at(start, "i8").load("i8", BLOCK))
        if self.rows > 1:
            rows, length = (self.address("rows").at(k, "i64").load("i64") for k in (0, 1))
            by_row = Loop(builder)
            loop, count = self._begin_row(by_row.index * length, length)
        else:
            loop, count = self._begin(), self.argument("count", "i64")
        kinds = [("i64", 4) if weights is None else ("double", WORDS) for _, weights in self._results]
        totals = [loop.carry(builder.constant(0, *kind)) for kind in kinds]
        for k, multiples in enumerate(self.with_neighbours(self._multiples)):
            total, weights = totals[k], self._results[k][1]
            if weights is None:
                total += byte_sums(multiples)
            else:
                total = self._add_weighted(total, k, multiples, weights)
            totals[k] = loop.update(totals[k], total)
        loop.close(count)
        for k, total in enumerate(map(Value.total, totals)):
            self.argument("out").at(rows * k + by_row.index if self.rows > 1 else k).store(
                total if total.kind == "double" else total.cast("sitofp", "double")
            )
        if self.rows > 1:
            by_row.close(rows)
        numbered = range(len(self.fields))
        header = ["ptr %out", *(f"ptr %field{k}" for k in numbered), *(f"i64 %start{k}" for k in numbered)]
        header += ["ptr %addresses", "ptr %visits", "i64 %count", "i64 %last", "ptr %scratch"]
        self.code = self.finish(", ".join(header), builder.constant(0, "i64"))

    def _add_weighted(self, total: Value, k: int, multiples: Value, weights: Array) -> Value:
        """One layer's multiples are below 32, so all but two bytes of their float64 are zero. Those are looked up."""
        count = sum(table.max() for _, table in self._results[k][0]) + 1
        tops = np.arange(count, dtype=float).view(np.int64) >> 48
        low, high = (self.mapped(table, multiples) for table in (tops & 255, tops >> 8))
        self.arrays[k], words = weights, joined([interleaved(low, high, "i8", half) for half in (0, 1)])
        for j in range(4):
            numbers = reinterpret((reinterpret(words, "i64") << (48 - 16 * j)) & -(2**48), "double")
            total += numbers * self.address(k).at(self.start + j * WORDS).load("double", WORDS)
        return total

    def _begin(self, first: Value | None = None) -> Loop:
        """Open the loop over the visits, from the `first` on."""
        loop = Loop(self.builder)
        self.enter(*self.visit_at(loop.index if first is None else loop.index + first))
        self.prefetch(lambda: self.start)
        return loop

    def _begin_row(self, first: Value, length: Value) -> tuple[Loop, Value]:
        """Open the loop over the blocks that hold the sites of one row, and count them."""
        last = first + length - 1
        count, loop = (last >> 6) - (first >> 6) + 1, self._begin(first >> 6)
        if self.stencil.n // self.rows % BLOCK:
            lanes = self.address("lanes").load("i8", BLOCK)
            ends = (first - self.start).intrinsic("smax", 0), (last - self.start).intrinsic("smin", BLOCK - 1)
            low, high = (resized(end, "i8").splat(BLOCK) for end in ends)
            self._inside = (lanes >= low) & (lanes <= high)
        return loop, count

    def _multiples(self, neighbours: list[Value]) -> list[Value]:
        found = []
        for tables, _ in self._results:
            first, *others = (self.entry_at(table, self.digits(layer, neighbours)) for layer, table in tables)
            found.append(sum(others, first))
        if self._inside is not None:
            return [self._inside.choose(own, 0) for own in found]
        if self.is_outer:  # Only there can a block hold bytes that are no sites.
            return [own & self.pattern.at(ACTIVE, "i8").load("i8", BLOCK) for own in found]
        return found

    def _last(self) -> Value:
        """Where the last 64 sites begin."""
        return self.argument("last", "i64")

    def field(self, field: Hashable) -> Value:
        k = self.fields.index(field)
        with self.builder.inside(self.entry):
            return self.argument(f"field{k}").at(self.argument(f"start{k}", "i64"), "i8")

    def _ends(self, field: Hashable) -> Value:
        return self.argument("scratch").at(SCRATCH * self.fields.index(field), "i8")

    def window(self, field: Hashable, offset: Value) -> Value:
        """The argument can be any array, so a load that would pass one of its ends reads a copy of that end."""
        if not self.is_outer:
            return super().window(field, offset)
        start, last = self.start + offset, self._last()
        place = (start < 0).choose(
            self._ends(field).at(start + BLOCK, "i8"), self.field(field).at(start, "i8")
        )
        place = (start > last).choose(self._ends(field).at(start - last + 2 * BLOCK, "i8"), place)
        return place.load("i8", BLOCK)

    def plainly(self, fields: Sequence[Node]) -> Node:
        """The same results from any flat arrays of codes, by gathers."""
        stencil, results = self.stencil, []
        sites, offsets = np.arange(stencil.n), np.array(stencil.offsets)
        for tables, weights in self._results:
            parts = []
            for layer, table in tables:
                row = const(0 if layer.classes is None else stencil.classes[layer.classes])
                for k, radix in zip(layer.neighbours, stencil.radices(layer)):
                    field, links = stencil.neighbours[k]
                    codes = movement.take(fields[self.fields.index(field)], const(sites + offsets[links]))
                    row = ops.add(ops.multiply(row, radix), codes)
                parts.append(movement.take(const(table), row))
            total = ops.multiply(
                add_all(parts),
                const(1.0 if weights is None else weights[:, np.argsort(_WEIGHT_ORDER)].ravel()[: stencil.n]),
            )
            by_row = movement.reshape(total, (self.rows, stencil.n // self.rows))
            results.append(movement.ravel(movement.sum_over(by_row, [1])))
        return movement.concatenate(results)


@dataclass(frozen=True)
class StencilSums(Routine):
    """The results of a `_SumCode`. Each field begins at one of `starts` in its argument."""

    code: _SumCode
    starts: tuple[int, ...]
    reads_codes = True

    def __call__(self, fields: Sequence[Node]) -> Node:
        """Only an Input itself reaches a routine as bytes. For other arrays these are the plain sums."""
        fields, starts = list(fields), list(self.starts)
        for k, field in enumerate(fields):
            if isinstance(field.op, Read) and movement.is_contiguous(field.op.placement, field.shape):
                fields[k], starts[k] = field.args[0], starts[k] + field.op.placement.offset
        moved = replace(self, starts=tuple(starts))
        if all(map(is_coded, fields)):
            return Node(moved, fields, (len(self.code.generators) * self.code.rows,), "float")
        return moved._plainly(fields)

    def _plainly(self, fields: Sequence[Node]) -> Node:
        shape = (self.code.stencil.n,)
        return self.code.plainly(
            [movement.read(f, movement.contiguous(shape, k), shape) for f, k in zip(fields, self.starts)]
        )

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return self(args)

    def evaluate(self, node: Node, *values: Any) -> Array:
        return evaluate([self._plainly(node.args)], dict(zip(node.args, values)), batched=True)[0]

    def cost(self, node: Node) -> float:
        return self.code.stencil.n * len(self.code.stencil.neighbours) / 4

    def address(self, node: Node) -> int:
        return self.code.code.address

    @property
    def arguments(self) -> tuple[int, ...]:
        """Those that follow the fields."""
        code, visits = self.code, self.code.blocks.visits
        return (
            *self.starts,
            address_of(code.addresses),
            address_of(visits),
            len(visits),
            code.stencil.n - BLOCK,
        )

    def sizes(self, node: Node) -> tuple[int, ...]:
        return self.arguments

    def workspace(self, node: Node) -> int:
        return SCRATCH // 8 * len(self.starts)
