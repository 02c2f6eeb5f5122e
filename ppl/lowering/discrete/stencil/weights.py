"""Deciding by each value's weight, for real-valued disorder and for neighbourhoods with many cases.

The weights are computed in float32, and compared with 16 random bits. That rounds no probability, by a device of our
own: a lane is decided here only if its random number is further from every threshold than rounding could have moved
one. The rest, some in 100,000, are ties, which `sweep` decides in float64 from the same bits and further ones.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from ppl.compiler.builder import Loop, Value
from ppl.compiler.lanes import (
    WIDENED,
    gather,
    joined,
    look_up_bytes,
    look_up_floats,
    narrowed,
    reinterpret,
    resized,
    selected,
    widened,
)
from ppl.expressions.graph.node import Node, value_of
from ppl.lowering.discrete.stencil.batches import Batches
from ppl.lowering.discrete.stencil.blocks import LANES
from ppl.lowering.discrete.stencil.cases import LONGEST_TABLE
from ppl.lowering.discrete.stencil.deciding import CASES, NOISE, Decider
from ppl.lowering.discrete.stencil.layers import Layer
from ppl.native.memory import Array

EXP2_ERROR = 1e-5
"""A bound on the relative error of `exp2`."""
_EXP2 = (0.99999926, 0.69312181, 0.24024745, 0.05591786, 0.0095701)  # The minimax polynomial on [-1/2, 1/2].
_ROUNDER = 1.5 * 2.0**23 + 127  # Added to x, it leaves the exponent field of 2**round(x) in the lowest bits.
DOMINANT = 60.0
"""Log-odds, in bits, beside which value 0 has no probability that a float32 could hold."""
MOST_SELECTED = 16
"""Distinct cases of a table by element. Each is one more vector to read."""


def exp2(x: Value) -> Value:
    """2**x for float32 up to 100. Anything below -100 counts as that, and NaN stays."""
    x = (x < -100.0).choose(-100.0, x)
    shifted = x + _ROUNDER
    fraction, power = x - (shifted - _ROUNDER), x.like(_EXP2[-1])
    for coefficient in _EXP2[-2::-1]:
        power = power * fraction + coefficient
    return power * reinterpret(reinterpret(shifted, "i32") << 23, "float")


class Weights(Decider):
    """It reads these float32 arrays. The log-odds of value v are against value 0, and are at index v - 1.

    ("odds", k): layer k's log-odds, as (value, row), or if by element as (visit, value, kind of case, lane).
    ("weights", k): its weights, as (visit, lane). "numbers": the margin of error, then the layers' scales / log 2.
    """

    name = "stencil weights"

    def __init__(self, blocks: Batches, laziness: float) -> None:
        super().__init__(blocks, laziness)
        self.compile()

    def decide(self) -> Value:
        rows, own = self.work(4 * LANES * self.q), self.compact(self.own())
        level = self._write_log_odds(rows, widened(own))
        total = (self._cumulate_moves if self.laziness else self._cumulate)(rows, level, widened(own))
        halves = [reinterpret(self.random_bytes(), "i32") for _ in range(2)]
        noise = joined([part for half in halves for part in (half & 0xFFFF, half >> 16)])
        point = noise.cast("sitofp", "float") * 2.0**-16 + 2.0**-17
        margin = self.address("numbers").load("float").splat(LANES)
        point, margin = (point, margin) if self.laziness else (point * total, margin * total)

        def compare(value: Value, found: list[Value]) -> list[Value]:
            gap = rows.at(value * LANES, "float").load("float", LANES) - point
            if self.laziness:  # The probability that is left over belongs to the current code.
                gap = (widened(own) <= resized(value, "i32").splat(LANES)).choose(gap + (1.0 - total), gap)
            passed, distance = reinterpret(gap, "i32") >> 31, abs(gap)
            return (
                [passed + found[0], (found[1] < distance).choose(found[1], distance)]
                if found
                else [passed, distance]
            )

        # NaN in any weight reaches the last gap, and makes a tie.
        codes, nearest = self._over_values(self.q - 1, compare)
        ties = (nearest > margin) ^ 1

        def keep_for_ties() -> None:
            order = np.argsort(WIDENED).tolist()
            self.entry_of(NOISE, 2 * LANES).store(resized(noise, "i16").shuffle(order))
            self.entry_of(CASES, LANES).store(own)
            self.mark(narrowed(((nearest > margin) ^ 1).cast("zext", "i32")).differs(0))

        some = functools.reduce(operator.or_, ties.parts(8))
        self.builder.branch(reinterpret(some, "i8").differs(0), keep_for_ties, lambda: None)
        return narrowed(codes)

    def _over_values(self, count: int, step: Callable[[Value, list[Value]], list[Value]]) -> list[Value]:
        """A loop whose `step` gets its index, and the results of the step before if there was one."""
        builder = self.builder
        found = step(builder.constant(0, "i64"), [])
        if count > 1:
            loop = Loop(builder)
            carried = [loop.carry(value) for value in found]
            found = [*map(loop.update, carried, step(loop.index + 1, carried))]
            loop.close(builder.constant(count - 1, "i64"))
        return found

    def _log_odds(self) -> Callable[[Value], Value]:
        """A function that writes the code for value v + 1. What all values share is written at once."""
        layers = self.stencil.layers
        neighbours = self.with_neighbours(lambda blocks: [*map(self.compact, blocks)])
        groups: dict[Node, dict[int, Callable[[Value], Value]]] = defaultdict(dict)
        left = dict(enumerate(layers))
        for unit, multiples in _whole_multiples(layers):
            first = min(multiples)
            groups[layers[first].scale][first] = self._in_bytes(unit, multiples, neighbours)
            left = {k: layer for k, layer in left.items() if k not in multiples}
        for k, layer in left.items():
            groups[layer.scale][k] = self._layer(k, layer, neighbours)

        def odds(value: Value) -> Value:
            parts = []
            for group in groups.values():
                first, *others = (lookup(value) for lookup in group.values())
                scale = self.address("numbers").at(1 + min(group), "float").load("float").splat(LANES)
                parts.append(scale * sum(others, first))
            return sum(parts[1:], parts[0])

        return odds

    def _in_bytes(
        self, unit: float, multiples: dict[int, Array], neighbours: list[Value]
    ) -> Callable[[Value], Value]:
        """Some layers' sum, by shuffles that each serve all the lanes."""
        cases = {}
        for k, table in multiples.items():
            self.arrays["multiples", k] = np.pad(table, ((0, 0), (0, -table.shape[1] % 16)))
            cases[k] = self.number(self.lane_digits(self.stencil.layers[k], neighbours), "i8", LANES)
        self.arrays[key := ("unit", min(multiples))] = np.array([unit * 2.0**-24], np.float32)

        def looked_up(value: Value) -> Value:
            parts = []
            for k, case in cases.items():
                length = self.arrays["multiples", k].shape[1]
                row = self.address(("multiples", k)).at(value * length, "i8")
                parts.append(
                    look_up_bytes([row.at(j, "i8").load("i8", 16) for j in range(0, length, 16)], case)
                )
            signed = widened(sum(parts[1:], parts[0]), clean=False) << 24
            return signed.cast("sitofp", "float") * self.address(key).load("float").splat(LANES)

        return looked_up

    def _layer(self, k: int, layer: Layer, neighbours: list[Value]) -> Callable[[Value], Value]:
        size, kind = layer.size, "i8" if layer.size <= 256 else "i32"
        digits = [(resized(digit, kind), radix) for digit, radix in self.lane_digits(layer, neighbours)]
        case = self.number(digits, kind, LANES)
        if layer.by_element:
            examples, kinds = layer.distinct_cases
            size, case = len(examples), self.mapped(kinds, case)
        places = self.work(4 * LANES)
        if size > 4 and not layer.by_element:
            places.store(case)

        def looked_up(value: Value) -> Value:
            if layer.by_element:
                table = self.by_visit(("odds", k), (self.q - 1) * size * LANES, "float").at(
                    value * (size * LANES), "float"
                )
                found = selected(
                    [table.at(LANES * row, "float").load("float", LANES) for row in range(size)],
                    widened(case),
                )
            else:
                table = self.address(("odds", k)).at(value * size, "float")
                found = look_up_floats(table, size, case) or gather(
                    table, "float", places, kind, WIDENED.tolist()
                )
            return (
                found * self.by_visit(("weights", k), LANES, "float").load("float", LANES)
                if layer.weights
                else found
            )

        return looked_up

    def _write_log_odds(self, rows: Value, own: Value) -> Value:
        """Write a row for each value but 0. Returns the largest, or under Metropolis's rule the current code's."""
        odds = self._log_odds()

        def write(index: Value, found: list[Value]) -> list[Value]:
            rows.at((index + 1) * LANES, "float").store(row := odds(index))
            if self.laziness:
                return [_is(own, index + 1).choose(row, found[0] if found else 0.0)]
            return [(row > found[0]).choose(row, found[0]) if found else row]

        return self._over_values(self.q - 1, write)[0]

    def _cumulate(self, rows: Value, largest: Value, own: Value) -> Value:
        """Replace the rows by the heat bath's cumulative weights, and return the total. Value 0 always weighs 1."""
        excess = (largest < DOMINANT).choose(DOMINANT, largest) - DOMINANT
        rows.store(one := largest.like(1.0))

        def add(index: Value, found: list[Value]) -> list[Value]:
            row = (place := rows.at((index + 1) * LANES, "float")).load("float", LANES)
            row = row - excess if self.q > 2 else (row > DOMINANT).choose(DOMINANT, row)
            place.store(total := exp2(row) + (found[0] if found else one))
            return [total]

        return self._over_values(self.q - 1, add)[0]

    def _cumulate_moves(self, rows: Value, current: Value, own: Value) -> Value:
        """Replace the rows by the cumulative probabilities of Metropolis's moves, and return the total."""
        rows.store(current.like(0.0))

        def add(value: Value, found: list[Value]) -> list[Value]:
            change = (place := rows.at(value * LANES, "float")).load("float", LANES) - current
            move = exp2((change > 0.0).choose(0.0, change)) * (self.laziness / (self.q - 1))
            place.store(total := sum(found, _is(own, value).choose(0.0, move)))
            return [total]

        return self._over_values(self.q, add)[0]


def _whole_multiples(layers: Sequence[Layer]) -> list[tuple[float, dict[int, Array]]]:
    """Groups of layers of one scale, whose log-odds are multiples of a unit that add up within a signed byte.

    Each is the unit, and for each layer's number its multiples as (value, row).
    """
    groups: list[tuple[float, dict[int, Array]]] = []
    for k, layer in enumerate(layers):
        if layer.elements is not None or not layer.table.constant or layer.size > LONGEST_TABLE:
            continue
        table = value_of(layer.table).reshape(layer.size, -1).astype(float)
        if not np.isfinite(table).all():
            continue
        odds = np.ascontiguousarray((table[:, 1:] - table[:, :1]).T)
        largest, steps = np.abs(odds).max(), np.diff(np.unique(np.append(odds, 0)))
        if not 1e-9 < largest < 1e9:
            continue
        alike = [group for group in groups if layers[min(group[1])].scale is layer.scale]
        for unit, members in [*alike, (steps[steps > 1e-9 * largest].min(), {})]:
            multiples = np.rint(odds / unit)
            reach = sum(int(np.abs(own).max()) for own in (multiples, *members.values()))
            if reach < 128 and np.abs(odds - unit * multiples).max() < 2.0**-40 * largest:
                groups += [] if members else [(unit, members)]
                members[k] = multiples.astype(np.int8)
                break
    return [group for group in groups if len(group[1]) > 1 or layers[min(group[1])].size > 4]


def _is(codes: Value, value: Value) -> Value:
    return codes.equals(resized(value, "i32").splat(LANES))
