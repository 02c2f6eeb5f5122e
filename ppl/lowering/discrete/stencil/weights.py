"""Deciding by each value's weight, for real-valued disorder and for neighbourhoods with many cases.

The weights are computed in float32, and compared with 16 random bits. That rounds no probability, by a device of our
own: a lane is decided here only if its random number is further from every threshold than rounding could have moved
one. The rest, some in 100,000, are ties, which `sweep` decides in float64 from the same bits and further ones.
"""

import math
from collections import defaultdict
from collections.abc import Callable

from ppl.compiler.builder import Loop, Value
from ppl.compiler.lanes import gather, joined, look_up_floats, reinterpret, resized, selected
from ppl.expressions.graph.node import Node
from ppl.lowering.discrete.stencil.blocks import Blocks
from ppl.lowering.discrete.stencil.deciding import CASES, LANES, NOISE, Decider
from ppl.lowering.discrete.stencil.layers import Layer

EXP2_ERROR = 1e-5
"""A bound on the relative error of `exp2`."""
_EXP2 = (0.99999926, 0.69312181, 0.24024745, 0.05591786, 0.0095701)  # The minimax polynomial on [-1/2, 1/2].
_ROUNDER = 1.5 * 2.0**23
MOST_SELECTED = 16
"""Cases of a table by element. Each is one more vector to read."""


def exp2(x: Value) -> Value:
    """2**x for float32 up to 100. Anything below -100 counts as that, and NaN stays."""
    x = (x < -100.0).choose(-100.0, x)
    shifted = x + _ROUNDER
    fraction, power = x - (shifted - _ROUNDER), x.like(_EXP2[-1])
    for coefficient in _EXP2[-2::-1]:
        power = power * fraction + coefficient
    return power * reinterpret((reinterpret(shifted, "i32") + 127) << 23, "float")


class Weights(Decider):
    """It reads these float32 arrays. The log-odds of value v are against value 0, and are at index v - 1.

    ("odds", k): layer k's log-odds, as (value, row), or if by element as (visit, value, case, lane).
    ("weights", k): its weights, as (visit, lane). "numbers": the margin of error, then the layers' scales / log 2.
    """

    name = "stencil weights"

    def __init__(self, blocks: Blocks, laziness: float) -> None:
        super().__init__(blocks, laziness)
        self.compile()

    def decide(self) -> tuple[Value, Value]:
        odds = self._log_odds()
        noise = reinterpret(joined([self.random_bytes(), self.random_bytes()]), "i16")
        self.entry_of(NOISE, 2 * LANES).store(noise)
        point = resized(noise, "i32").cast("sitofp", "float") * 2.0**-16 + 2.0**-17
        margin = self.address("numbers").load("float").splat(LANES)
        if self.q == 2 and not self.laziness:
            odds_of_one = odds(self.builder.constant(0, "i64"))
            total = exp2((odds_of_one > 100.0).choose(100.0, odds_of_one)) + 1.0
            gap = point * total - 1.0
            return (gap > 0.0).cast("zext", "i8"), (abs(gap) > margin * total) ^ 1
        return self._draw(odds, point, margin)

    def _log_odds(self) -> Callable[[Value], Value]:
        """A function that writes the code for value v + 1. What all values share is written at once."""
        layers = self.stencil.layers
        neighbours = self.with_neighbours(lambda blocks: [*map(self.compact, blocks)])
        groups: dict[Node, dict[int, Callable[[Value], Value]]] = defaultdict(dict)
        for k, layer in enumerate(layers):
            groups[layer.scale][k] = self._layer(k, layer, neighbours)

        def odds(value: Value) -> Value:
            parts = []
            for group in groups.values():
                first, *others = (lookup(value) for lookup in group.values())
                scale = self.address("numbers").at(1 + min(group), "float").load("float").splat(LANES)
                parts.append(scale * sum(others, first))
            return sum(parts[1:], parts[0])

        return odds

    def _layer(self, k: int, layer: Layer, neighbours: list[Value]) -> Callable[[Value], Value]:
        size, kind = layer.size, "i8" if layer.size <= 256 else "i32"
        digits = [(resized(digit, kind), radix) for digit, radix in self.lane_digits(layer, neighbours)]
        case = self.number(digits, kind, LANES)
        wide, places = resized(case, "i32"), self.work(4 * LANES)
        if size > 4 and not layer.by_element:
            places.store(case)

        def looked_up(value: Value) -> Value:
            if layer.by_element:
                table = self.by_visit(("odds", k), (self.q - 1) * size * LANES, "float").at(
                    value * (size * LANES), "float"
                )
                found = selected(
                    [table.at(LANES * row, "float").load("float", LANES) for row in range(size)], wide
                )
            else:
                table = self.address(("odds", k)).at(value * size, "float")
                found = look_up_floats(table, size, wide) or gather(table, "float", places, kind, LANES)
            return (
                found * self.by_visit(("weights", k), LANES, "float").load("float", LANES)
                if layer.weights
                else found
            )

        return looked_up

    def _draw(self, odds: Callable[[Value], Value], point: Value, margin: Value) -> tuple[Value, Value]:
        """By the cumulative weights: of the heat bath, or of Metropolis's moves with the rest at the current code."""
        builder, q, zero = self.builder, self.q, point.like(0.0)
        rows, own = self.work(4 * LANES * q), resized(self.compact(self.own()), "i32")

        self.entry_of(CASES, 2 * LANES).store(resized(own, "i8"))  # Metropolis's rule needs it on a tie.

        def is_own(value: Value) -> Value:
            return own.equals(resized(value, "i32").splat(LANES))

        rows.store(zero)
        loop = Loop(builder)
        level = loop.carry(
            zero
        )  # Weights are relative to the largest, or under Metropolis's rule to the current one.
        rows.at((loop.index + 1) * LANES, "float").store(row := odds(loop.index))
        level = loop.update(
            level, (is_own(loop.index + 1) if self.laziness else row > level).choose(row, level)
        )
        loop.close(builder.constant(q - 1, "i64"))

        loop = Loop(builder)
        total, place = loop.carry(zero), rows.at(loop.index * LANES, "float")
        row = place.load("float", LANES) - level
        if self.laziness:
            row = is_own(loop.index).choose(
                0.0, exp2((row > 0.0).choose(0.0, row)) * (self.laziness / (q - 1))
            )
        total = loop.update(total, total + (row if self.laziness else exp2(row)))
        place.store(total)
        loop.close(builder.constant(q, "i64"))

        point, margin = (point, margin) if self.laziness else (point * total, margin * total)
        loop = Loop(builder)
        codes, nearest = loop.carry(own.like(0)), loop.carry(point.like(math.inf))
        gap = point - rows.at(loop.index * LANES, "float").load("float", LANES)
        if self.laziness:
            gap = (own <= resized(loop.index, "i32").splat(LANES)).choose(gap - (1.0 - total), gap)
        codes = loop.update(codes, codes + (gap > 0.0).cast("zext", "i32"))
        nearest = loop.update(nearest, (abs(gap) < nearest).choose(abs(gap), nearest))
        loop.close(builder.constant(q - 1, "i64"))
        return resized(codes, "i8"), ((nearest > margin) & total.equals(total)) ^ 1
