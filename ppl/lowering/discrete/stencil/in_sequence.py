"""Deciding under a function of some totals, such as an umbrella or multicanonical weights.

The sites of one colour are then not independent. But what a change at one of them adds to each total does not depend
on the others, so those amounts are computed in vectors. The proposals are then accepted in sequence, each against the
running totals. Everything is in float64.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ppl.compiler import vector_math
from ppl.compiler.builder import Loop, Value
from ppl.compiler.lanes import first_of, gather, joined, reinterpret, resized
from ppl.expressions.graph.movement import Indexed, Read
from ppl.expressions.graph.node import Node, dependents, value_of, walk
from ppl.expressions.graph.ops import Elementwise
from ppl.lowering.discrete.stencil.blocks import ACTIVE, BLOCK, Blocks
from ppl.lowering.discrete.stencil.cases import coordinates_of
from ppl.lowering.discrete.stencil.deciding import LANES, TIE_STREAM, Decider, step_stream
from ppl.lowering.discrete.stencil.layers import Layer
from ppl.lowering.discrete.stencil.pieces import Irregular


class InSequence(Decider):
    """The log-density has the further term `function`, of the scalar Inputs `totals`, which the array "totals" holds.

    Each site proposes one other value. With two values and no laziness, Barker's rule makes that the heat bath.
    """

    name = "stencil in sequence"

    def __init__(self, blocks: Blocks, laziness: float, function: Node, totals: Sequence[Node]) -> None:
        super().__init__(blocks, laziness)
        self.function, self.totals = function, totals
        with np.errstate(divide="ignore"):  # The changes at which the probability reaches 0, 1/256, ..., 1.
            u = np.arange(257) / 256
            self.arrays["quantiles"] = (
                np.where(u < laziness, np.log(u / laziness), np.inf) if laziness else np.log(u / (1 - u))
            )
        self.compile()

    def decide(self) -> tuple[Value, None]:
        builder, count = self.builder, len(self.totals)
        old, neighbours = (
            self.compact(self.own()),
            self.with_neighbours(lambda blocks: [*map(self.compact, blocks)]),
        )
        new = self._proposal(old)
        local, *amounts = self._changes(neighbours, old, new)
        active = self.compact(self.pattern.at(ACTIVE, "i8").load("i8", BLOCK)) < 0
        vectors = [active.choose(local, -math.inf), *amounts]
        changes, noise = [self.work(8 * LANES) for _ in vectors], self.work(LANES)
        for place, vector in zip([*changes, noise], [*vectors, self.random_bytes()]):
            place.store(vector)
        first = [self.address("totals").at(k).load() for k in range(count)]
        first += [self._evaluated(first), builder.constant(0, "i64")]

        loop = Loop(builder)
        carried = [loop.carry(value) for value in first]
        *totals, level, accepted = carried
        local, *amounts = (place.at(loop.index).load() for place in changes)
        totals = [total + amount for total, amount in zip(totals, amounts)]
        after, byte = self._evaluated(totals), resized(noise.at(loop.index, "i8").load("i8"), "i64")
        change, quantiles = after + (local - level), self.address("quantiles").at(byte)
        moved = [*totals, after, accepted | builder.constant(1, "i64") << loop.index]

        def probably() -> list[Value]:
            def on_a_tie() -> list[Value]:
                accept = self._breaks_tie(change, byte)
                return [accept.choose(a, b) for a, b in zip(moved, carried)]

            return first_of([(change > quantiles.at(1).load(), lambda: moved), (None, on_a_tie)], builder)

        # A branch, and not a choice of values: the next lane's function then need not wait for this one's.
        last = first_of([(change > quantiles.load(), probably), (None, lambda: carried)], builder)
        for before, value in zip(carried, last):
            loop.update(before, value)
        loop.close(builder.constant(LANES, "i64"))
        for k in range(count):
            self.address("totals").at(k).store(last[k])
        return reinterpret(resized(last[-1], "i32"), "i1").choose(new, old), None

    def _proposal(self, old: Value) -> Value:
        """The code moves on by a random step, or back by it: so the proposal is exactly symmetric."""
        if self.q == 2:
            return old ^ 1
        bits = reinterpret(joined([self.random_bytes(), self.random_bytes()]), "i16")
        step = resized(resized(bits | 1, "i32") * (self.q - 1) >> 16, "i16") + 1
        new = resized(old, "i16") + (bits & 1).equals(0).choose(step, self.q - step)
        return resized((new < self.q).choose(new, new - self.q), "i8")

    def _changes(self, neighbours: list[Value], old: Value, new: Value) -> list[Value]:
        """What the proposals add to the local terms, and to each total."""
        groups: dict[tuple[int, Node, int], list[Layer]] = defaultdict(list)
        for k, layer in enumerate(self.stencil.layers):
            groups[
                layer.total, layer.scale, -1 if layer.elements is None and layer.table.constant else k
            ].append(layer)
        parts: list[list[Value]] = [[] for _ in range(1 + len(self.totals))]
        for (total, scale, k), layers in groups.items():
            if layers[0].elements is not None:
                self.arrays["elements", k] = self.lane_elements(layers[0])
            found = self._by_bytes(layers, neighbours, old, new)
            if found is None:
                found = [self._by_loads(k, layer, neighbours, old, new) for layer in layers]
            if found:
                change = sum(found[1:], found[0])
                if weights := layers[0].weights:
                    change *= gather(
                        self.value(weights),
                        "double",
                        self.by_visit(("elements", k), LANES, "i32"),
                        "i32",
                        LANES,
                    )
                parts[total].append(
                    change if scale.constant else change * self.value(scale).load().splat(LANES)
                )
        return [sum(own[1:], own[0]) if own else self.builder.constant(0, "double", LANES) for own in parts]

    def _by_bytes(
        self, layers: list[Layer], neighbours: list[Value], old: Value, new: Value
    ) -> list[Value] | None:
        """The change as multiples of a few numbers, if the tables are made of those."""
        if layers[0].by_element or not layers[0].table.constant:
            return None
        found = coordinates_of([value_of(layer.table).reshape(-1, 1) for layer in layers], 6)
        if not found or max(found.radices, default=1) > 128:
            return None
        changes = []
        for k in range(len(found.generators)):
            multiple = old.like(0)
            for layer, digits in zip(layers, found.digits):
                if digits[:, k].any():
                    after, before = (
                        self.number([*self.lane_digits(layer, neighbours), (code, self.q)])
                        for code in (new, old)
                    )
                    multiple += self.mapped(digits[:, k], after) - self.mapped(digits[:, k], before)
            self.arrays[key := ("generator", len(self.arrays))] = found.generators[k]
            changes.append(multiple.cast("sitofp", "double") * self.address(key).load().splat(LANES))
        return changes

    def _by_loads(self, k: int, layer: Layer, neighbours: list[Value], old: Value, new: Value) -> Value:
        digits = [(resized(digit, "i32"), radix) for digit, radix in self.lane_digits(layer, neighbours)]
        if layer.by_element:
            digits.insert(0, (self.by_visit(("elements", k), LANES, "i32").load("i32", LANES), 0))
        entries = []
        for code in (new, old):
            (places := self.work(4 * LANES)).store(self.number([*digits, (resized(code, "i32"), self.q)]))
            entries.append(gather(self.value(layer.table), "double", places, "i32", LANES))
        return entries[0] - entries[1]

    def _breaks_tie(self, change: Value, byte: Value) -> Value:
        """Whether to accept, by the further bits of a uniform whose first byte does not decide it."""
        places = [self.scratch.at(TIE_STREAM + 8 * k, "i8") for k in range(4)]
        bits, *words = step_stream(*(place.load("i64") for place in places))
        for place, word in zip(places, words):
            place.store(word)
        uniform = (
            byte.cast("sitofp", "double") + (bits >> 11 | 1).cast("sitofp", "double") * 2.0**-53
        ) * 2.0**-8
        if self.laziness:
            return uniform < vector_math.exp((change > 0.0).choose(0.0, change)) * self.laziness
        return uniform * (vector_math.exp(-change) + 1.0) < 1.0

    def _evaluated(self, totals: Sequence[Value]) -> Value:
        """The function, in scalar code."""
        order, found = walk([self.function]), dict(zip(self.totals, totals))
        moving = dependents(order, self.totals)

        def number(node: Node) -> Value:
            if node not in moving:
                with self.builder.inside(self.entry):
                    return self.value(node).load()
            return found[node].cast("uitofp", "double") if found[node].kind == "i1" else found[node]

        def condition(node: Node) -> Value:
            return found[node] if node in moving and found[node].kind == "i1" else number(node).differs(0.0)

        for node in (node for node in order if node in moving and node not in found):
            op, args = node.op, node.args
            if isinstance(op, Elementwise) and not node.shape:
                count = vector_math.CONDITIONS.get(op, 0)
                values = [*map(condition, args[:count]), *map(number, args[count:])]
                if op.scalar is None:
                    found[node] = vector_math.RULES[op](*values)
                elif isinstance(op.scalar, str):
                    found[node] = self.builder.by_lane(op.scalar, values)
                else:
                    self.arrays[op] = np.array([op.scalar()])
                    found[node] = self.builder.by_lane(self.address(op).load("ptr"), values)
            elif (
                isinstance(op, Read)
                and isinstance(op.placement, Indexed)
                and args[0] not in moving
                and not node.shape
            ):
                key, last = number(args[1]), args[0].size - 1.0 - op.placement.offset
                key = (key > -op.placement.offset).choose(key, -op.placement.offset)
                place = (key < last).choose(key, last).cast("fptosi", "i64") + op.placement.offset
                found[node] = self.value(args[0]).at(place).load()
            else:
                raise Irregular
        return number(self.function)
