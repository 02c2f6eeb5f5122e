"""Deciding under a function of some totals, such as an umbrella or multicanonical weights.

The sites of one colour are then not independent. But what a change at one of them adds to each total does not depend
on the others, so those amounts are computed in vectors. The proposals are then accepted in sequence, each against the
running totals. Everything is in float64.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ppl.compiler import vector_math
from ppl.compiler.builder import Loop, Value
from ppl.compiler.lanes import first_of, gather, joined, reinterpret, resized
from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Indexed, Read
from ppl.expressions.graph.node import Node, dependents, value_of, walk
from ppl.lowering.discrete.stencil.batches import Batches
from ppl.lowering.discrete.stencil.blocks import ACTIVE, BLOCK, LANES
from ppl.lowering.discrete.stencil.cases import coordinates_of
from ppl.lowering.discrete.stencil.deciding import TIE_STREAM, Decider, sfc64
from ppl.lowering.discrete.stencil.layers import Layer
from ppl.lowering.discrete.stencil.pieces import Irregular
from ppl.lowering.discrete.stencil.totals import Regions
from ppl.lowering.discrete.stencil.weights import exp2


class InSequence(Decider):
    """The log-density has the further term `function`, of scalar Inputs, and the terms in `regions`.

    `totals` has each Input's place in the array "totals". That of a region is followed by the other regions'.
    Each site proposes one other value. With two values and no laziness, Barker's rule makes that the heat bath.
    """

    name = "stencil in sequence"

    def __init__(
        self,
        blocks: Batches,
        laziness: float,
        function: Node,
        totals: Mapping[Node, int],
        regions: Sequence[Regions],
    ) -> None:
        super().__init__(blocks, laziness)
        self.function, self.places, self.regions = function, totals, regions
        self.totals = [total for total in totals if not any(total in own.totals for own in regions)]
        """Those over the whole field, which stay in registers."""
        with np.errstate(divide="ignore"):  # The changes at which the probability reaches 0, 1/256, ..., 1.
            u = np.arange(257) / 256
            self.arrays["quantiles"] = (
                np.where(u < laziness, np.log(u / laziness), np.inf) if laziness else np.log(u / (1 - u))
            )
        self.compile()

    def decide(self) -> Value:
        neighbours = self.with_neighbours(lambda blocks: [*map(self.compact, blocks)])
        old = self.compact(self.own())
        new = self._proposal(old)
        local, *amounts = self._changes(neighbours, old, new)
        active = self.compact(self.mask(ACTIVE)) < 0
        self._amounts = {total: self.work(8 * LANES) for total in self.places}
        for place, amount in zip(self._amounts.values(), amounts):
            place.store(amount)
        accepted = self._accept(active.choose(local, -math.inf), self.random_bytes())
        return accepted.choose(new, old)

    def _accept(self, local: Value, noise: Value) -> Value:
        """Each decision is guessed first, and the loop over the lanes branches only where a guess proves wrong.

        So the processor runs ahead, and no lane waits for the last one's function. Guesses never alter a decision.
        """
        builder, cells = (
            self.builder,
            [self.address("totals").at(self.places[total]) for total in self.totals],
        )
        first = [cell.load() for cell in cells]
        guesses = self._guesses(first, local, noise)
        # A guess of yes must pass the upper quantile of its byte, and a guess of no must fail the lower one.
        vectors = [resized(noise, "i16") + guesses.cast("zext", "i16"), guesses.choose(1.0, -1.0), local]
        stored = [self.work(8 * LANES) for _ in vectors]
        for place, vector in zip(stored, vectors):
            place.store(vector)
        first += [self._evaluated(first), reinterpret(guesses, "i32")]

        loop = Loop(builder)
        *kept, accepted = carried = [loop.carry(value) for value in first]
        rank, sign, local = (p.at(loop.index, v.kind).load(v.kind) for p, v in zip(stored, vectors))
        moved = [
            value + self._amounts[total].at(loop.index).load() for total, value in zip(self.totals, kept)
        ]
        moved.append(self._evaluated(moved))
        local, touched = self._in_regions(local, loop.index)
        change, rank = moved[-1] + (local - kept[-1]), resized(rank, "i64")
        kept, moved = [*kept, *(old for _, old, _ in touched)], [*moved, *(new for _, _, new in touched)]

        def as_guessed() -> list[Value]:
            # In the first lanes of vectors, since LLVM turns a choice between scalars into a branch.
            no = stored[1].at(loop.index).load("i64", 2) < 0
            pairs = ([builder.pack([value], 2) for value in pair] for pair in zip(kept, moved))
            return [*(no.choose(*pair).lane(0) for pair in pairs), accepted]

        def exactly() -> list[Value]:
            accept = self._accepts(change, rank - (sign > 0.0).cast("zext", "i64"))
            wrong = (accept ^ (sign > 0.0)).cast("zext", "i32") << resized(loop.index, "i32")
            return [*(accept.choose(a, b) for a, b in zip(moved, kept)), accepted ^ wrong]

        right = (change - self.address("quantiles").at(rank).load()) * sign > 0.0
        *last, accepted = first_of([(right, as_guessed), (None, exactly)], builder)
        for cell, _, _ in reversed(touched):
            cell.store(last.pop())
        last.append(accepted)
        for before, value in zip(carried, last):
            loop.update(before, value)
        loop.close(builder.constant(LANES, "i64"))
        for cell, total in zip(cells, last):
            cell.store(total)
        return reinterpret(last[-1], "i1")

    def _in_regions(self, change: Value, lane: Value) -> tuple[Value, list[tuple[Value, Value, Value]]]:
        """A lane's change plus that of its regions' terms; and each of their totals' cell, old value and new."""
        touched: list[tuple[Value, Value, Value]] = []
        for k, own in enumerate(self.regions):
            self.arrays["regions", k] = own.of_sites.take(self.lane_sites, mode="clip")
            region = resized(self.by_visit(("regions", k), LANES, "i32").at(lane, "i32").load("i32"), "i64")
            cells = [self.address("totals").at(self.places[total]).at(region) for total in own.totals]
            old = [cell.load() for cell in cells]
            new = [value + self._amounts[total].at(lane).load() for total, value in zip(own.totals, old)]
            inputs, number = [own.region, *own.totals], region.cast("sitofp", "double")
            after, before = (
                self._scalar(own.function, dict(zip(inputs, [number, *at]))) for at in (new, old)
            )
            change += after - before
            touched += zip(cells, old, new)
        return change, touched

    def _guesses(self, totals: list[Value], change: Value, noise: Value) -> Value:
        """The decisions if the function were linear, and no two lanes shared a region.

        The function's slopes are those of the last visit, so as not to wait.
        """
        if self.regions:
            (changes := self.work(8 * LANES)).store(change)
            loop = Loop(self.builder)
            changes.at(loop.index).store(self._in_regions(changes.at(loop.index).load(), loop.index)[0])
            loop.close(self.builder.constant(LANES, "i64"))
            change = changes.load("double", LANES)
        for k, total in enumerate(self.totals):
            number, amounts = 1 + list(self.places).index(total), self._amounts[total].load("double", LANES)
            tables = [
                layer.table for layer in self.stencil.layers if layer.total == number and layer.table.constant
            ]
            self.arrays["step", k] = np.array([sum(np.ptp(value_of(table)) for table in tables) / 2 or 1.0])
            step = self.address(("step", k)).load()
            above, below = (
                [*totals[:k], at, *totals[k + 1 :]] for at in (totals[k] + step, totals[k] - step)
            )
            change += amounts * (slope := self.work(BLOCK)).load().splat(LANES)
            slope.store((self._evaluated(above) - self._evaluated(below)) / (step + step))
        loss = change.cast("fptrunc", "float") * -math.log2(math.e)
        odds, uniform = (
            exp2((loss < 100.0).choose(loss, 100.0)),
            resized(noise, "i32").cast("sitofp", "float") + 0.5,
        )
        if self.laziness:
            return uniform * (odds > 1.0).choose(odds, 1.0) < 256 * self.laziness
        return uniform * (odds + 1.0) < 256.0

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
        parts: list[list[Value]] = [[] for _ in range(1 + len(self.places))]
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
                        range(LANES),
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
            entries.append(gather(self.value(layer.table), "double", places, "i32", range(LANES)))
        return entries[0] - entries[1]

    def _accepts(self, change: Value, byte: Value) -> Value:
        low, high = (self.address("quantiles").at(byte + k).load() for k in (0, 1))
        tie = (change > low) ^ (change > high)
        cases = [(tie, lambda: [self._breaks_tie(change, byte)]), (None, lambda: [change > high])]
        return first_of(cases, self.builder)[0]

    def _breaks_tie(self, change: Value, byte: Value) -> Value:
        """Whether to accept, by the further bits of a uniform whose first byte does not decide it."""
        places = [self.scratch.at(TIE_STREAM + 8 * k, "i8") for k in range(4)]
        bits, *words = sfc64(*(place.load("i64") for place in places))
        for place, word in zip(places, words):
            place.store(word)
        uniform: Value = (
            byte.cast("sitofp", "double") + (bits >> 11 | 1).cast("sitofp", "double") * 2.0**-53
        ) * 2.0**-8
        if self.laziness:
            return uniform < vector_math.exp((change > 0.0).choose(0.0, change)) * self.laziness
        return uniform * (vector_math.exp(-change) + 1.0) < 1.0

    def _evaluated(self, totals: Sequence[Value]) -> Value:
        return self._scalar(self.function, dict(zip(self.totals, totals)))

    def _scalar(self, function: Node, found: dict[Node, Value]) -> Value:
        """A function in scalar code. `found` has the values of its Inputs."""
        order = walk([function])
        moving = dependents(order, list(found))

        def number(node: Node) -> Value:
            if node not in moving:
                with self.builder.inside(self.entry):
                    return self.value(node).load()
            return found[node].cast("uitofp", "double") if found[node].kind == "i1" else found[node]

        def condition(node: Node) -> Value:
            return found[node] if node in moving and found[node].kind == "i1" else number(node).differs(0.0)

        for node in (node for node in order if node in moving and node not in found):
            op, args = node.op, node.args
            if node.shape:
                raise Irregular
            if (
                op in (ops.maximum, ops.minimum) and args[1].constant
            ):  # One instruction, where the rule has four.
                x, limit = map(number, args)
                found[node] = (x < limit if op is ops.maximum else x > limit).choose(limit, x)
            elif isinstance(op, ops.Elementwise):
                count = vector_math.CONDITIONS.get(op, 0)
                found[node] = self._applied(op, [*map(condition, args[:count]), *map(number, args[count:])])
            elif isinstance(op, Read) and isinstance(op.placement, Indexed) and args[0] not in moving:
                key = number(args[1].args[0] if args[1].op is ops.to_int else args[1])
                place = (
                    self.builder.emit("i64", 1, f"freeze {key.cast('fptosi', 'i64')}") + op.placement.offset
                )
                found[node] = self.value(args[0]).at(place.intrinsic("umin", args[0].size - 1)).load()
            else:
                raise Irregular
        return number(function)

    def _applied(self, op: ops.Elementwise, values: list[Value]) -> Value:
        if op.scalar is None:
            return vector_math.RULES[op](*values)
        if isinstance(op.scalar, str):
            return self.builder.by_lane(op.scalar, values)
        self.arrays[op] = np.array([op.scalar()])
        return self.builder.by_lane(self.address(op).load("ptr"), values)
