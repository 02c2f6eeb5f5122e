"""Deciding by a table of thresholds, where a site's neighbourhood falls into few cases.

The case is a sum of small numbers, one from each layer. For each case the table has the first 8 bits of the new
code's cumulative probabilities. A lane compares a random byte with them, and needs more bits only on a tie.
"""

import functools
import math
import operator
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ppl.compiler.builder import Value
from ppl.compiler.lanes import gather_bytes, look_up_bytes, resized
from ppl.expressions.graph.node import Node, value_of
from ppl.lowering.discrete.stencil.batches import Batches
from ppl.lowering.discrete.stencil.blocks import BLOCK, LANES
from ppl.lowering.discrete.stencil.cases import LONGEST_TABLE, coordinates_of
from ppl.lowering.discrete.stencil.deciding import CASES, Decider
from ppl.lowering.discrete.stencil.layers import Layer, Stencil
from ppl.native.memory import Array

MOST_SHUFFLES = 32
"""Thresholds times rows of 16 cases, past which it is faster to load each lane's thresholds by itself."""
MOST_VALUES = 17


class Digit(NamedTuple):
    """One digit of the case: the sum over some layers, by their numbers, of an entry of a table."""

    radix: int
    tables: dict[int, Array]


def digits_of(stencil: Stencil, q: int, by_own_code: bool) -> list[Digit] | None:
    """None unless there are few cases: fewer if the table has to be filled again whenever other blocks move."""
    if q > MOST_VALUES or any(
        layer.elements is not None or layer.size > LONGEST_TABLE for layer in stencil.layers
    ):
        return None
    groups: dict[tuple[Node, int], dict[int, Layer]] = defaultdict(dict)
    for k, layer in enumerate(stencil.layers):
        groups[layer.scale, -1 if layer.table.constant else k][k] = layer
    digits = [digit for group in groups.values() for digit in _group_digits(group, q) if digit.radix > 1]
    cases = math.prod(digit.radix for digit in digits) * (q if by_own_code else 1)
    fixed = all(layer.scale.constant and layer.table.constant for layer in stencil.layers)
    most = min(2**13 + 64 * stencil.n, 2**18) if fixed else 256 + stencil.n // 4
    return digits if cases * q <= most and cases <= 2**16 else None


def _group_digits(layers: dict[int, Layer], q: int) -> list[Digit]:
    """For layers of one scale. Unless their rows add up to few sums, each has a digit of its own."""
    plain = [Digit(layer.size, {k: np.arange(layer.size)}) for k, layer in layers.items()]
    if not all(layer.table.constant for layer in layers.values()):
        return plain
    tables = []
    for layer in layers.values():
        table = value_of(layer.table).reshape(-1, q)
        finite = np.where(table == -np.inf, 0.0, table)
        tables.append(np.hstack([finite - finite[:, :1], table == -np.inf]))
    found = coordinates_of(tables, 16)
    if not found or max(found.radices, default=1) > 256:
        return plain
    shared = [
        Digit(radix, {k: digits[:, place] for k, digits in zip(layers, found.digits)})
        for place, radix in enumerate(found.radices)
    ]
    return min(shared, plain, key=lambda digits: math.prod(digit.radix for digit in digits))


class Thresholds(Decider):
    """Threshold k of case c is byte `places[k] + step * c` of the array "thresholds", less 128.

    Row r of `examples` is a case, then a row of each layer's table that gives it. Under Metropolis's rule the site's
    own code is a further digit, the highest, and there are `count` cases for each.
    """

    name = "stencil thresholds"

    def __init__(self, blocks: Batches, laziness: float, digits: list[Digit]) -> None:
        super().__init__(blocks, laziness)
        layers, q = self.stencil.layers, self.q
        self.count = math.prod(digit.radix for digit in digits)
        self.cases = self.count * (q if laziness else 1)
        # The digits are added up in bytes. Each byte holds as many as fit, the lowest first.
        self._bytes: list[Digit] = []
        for radix, tables in [*digits, *[Digit(q, {-1: np.arange(q)})] * bool(laziness)]:
            below = (
                self._bytes.pop() if self._bytes and self._bytes[-1].radix * radix <= 256 else Digit(1, {})
            )
            added = {k: below.tables.get(k, 0) + below.radix * table for k, table in tables.items()}
            self._bytes.append(Digit(below.radix * radix, below.tables | added))
        self.examples = _examples(digits, layers)
        self.shuffles = self.cases <= 256 and (q - 1) * -(-self.cases // 16) <= MOST_SHUFFLES
        self.step = 1 if self.shuffles else max(2, 2 ** (q - 2).bit_length())
        self.places: Array = np.arange(q - 1) * (256 if self.shuffles else 1)
        self.table_size = 256 * (q - 1) if self.shuffles else self.step * self.cases + 16
        self.compile(by_runs=self.shuffles)

    def decide(self) -> Value:
        kind = "i8" if self.shuffles else "i16"
        parts = [resized(self.compact(part), kind) for part in self.with_neighbours(self._case_bytes)]
        case = self.number(
            [(part, digit.radix) for part, digit in zip(parts, self._bytes)][::-1], kind, LANES
        )
        noise, table = self.random_bytes(), self.address("thresholds")
        cases = self.entry_of(CASES, LANES if self.shuffles else 2 * LANES)
        cases.store(case)
        if self.shuffles:
            starts = range(0, self.cases, 16)
            with self.builder.inside(self.entry):
                rows = [
                    [table.at(int(place) + k, "i8").load("i8", 16) for k in starts] for place in self.places
                ]
            thresholds = [look_up_bytes(row, case) for row in rows]
        else:
            thresholds = gather_bytes(table, self.step, cases, self.q - 1)
        self.mark(functools.reduce(operator.or_, map(noise.equals, thresholds)))
        return functools.reduce(operator.add, ((noise > own).cast("zext", "i8") for own in thresholds))

    def _case_bytes(self, neighbours: list[Value]) -> list[Value]:
        rows = {k: self.digits(layer, neighbours) for k, layer in enumerate(self.stencil.layers)}
        rows[-1] = [(self.own(), self.q)]
        zero = self.builder.constant(0, "i8", BLOCK)
        return [
            sum((self.entry_at(table, rows[k]) for k, table in digit.tables.items() if table.any()), zero)
            for digit in self._bytes
        ]


def _examples(digits: list[Digit], layers: list[Layer]) -> Array:
    shares, unit = [np.zeros(layer.size, np.int64) for layer in layers], 1
    for radix, tables in digits:
        for k, table in tables.items():
            shares[k] += unit * table
        unit *= radix
    found = np.zeros((1, 1), np.int64)
    for share in shares:
        cases, first = np.unique(found[:, :1] + share, return_index=True)
        found = np.column_stack([cases, found[first // len(share), 1:], first % len(share)])
    return np.ascontiguousarray(found)
