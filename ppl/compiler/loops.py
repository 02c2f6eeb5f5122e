"""One pass as a nest of loops, the innermost in vectors. A mask covers the last, partial vector."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ppl.compiler import vector_math
from ppl.compiler.builder import Loop, Value
from ppl.compiler.cost import COSTLY
from ppl.compiler.frame import Buffer
from ppl.compiler.machine import WIDTH
from ppl.compiler.schedule import Pass, is_strided_read
from ppl.expressions.graph.movement import Deposit, Indexed, Matrix, Read, Strided, contiguous
from ppl.expressions.graph.node import Node, Shape, is_coded, value_of
from ppl.expressions.graph.ops import Elementwise
from ppl.native.memory import Array, aligned

if TYPE_CHECKING:
    from ppl.compiler.emitter import Emitter

MOST_VECTORS = 4
"""Vectors of rows that a pass takes at once if it is over a matrix, so that they share each load of a
coefficient; or if it is long and has functions such as exp, so that their long chains of steps overlap."""
LONG = 96
OTHER_WORK = 40
"""With this many nodes for each such function, a pass has enough to overlap, and more vectors only slow its compile."""


def plan_axes(shape: Shape, accesses: list[Shape]) -> list[tuple[int, int]]:
    """(length, axis whose strides apply) for each loop, outermost first. Axes merge where all accesses allow."""
    loops: list[tuple[int, int]] = []
    for axis, length in enumerate(shape):
        if length > 1:
            merges = loops and all(strides[loops[-1][1]] == strides[axis] * length for strides in accesses)
            loops.append((length * loops.pop()[0], axis) if merges else (length, axis))

    def cost(loop: tuple[int, int]) -> float:
        scattered = sum(strides[loop[1]] not in (0, 1) for strides in accesses)
        return (2 + math.ceil(loop[0] / WIDTH) * (1 + 2 * scattered)) / loop[0]

    if loops:
        loops.append(loops.pop(loops.index(min(reversed(loops), key=cost))))
    return loops


class PassWriter:
    def __init__(self, emitter: "Emitter", work: Pass) -> None:
        self.emitter, self.work = emitter, work
        self.frame, self.builder = emitter.frame, emitter.frame.builder
        self.values: dict[Node, Value] = {}
        self.endings: list[Callable[[], None]] = []  # To run after the innermost loop.
        operands = [arg for node in work.nodes for arg in node.args if arg.shape == work.shape]
        operands += [*work.nodes, *work.stores, *(deposit.values for _, deposit in work.deposits)]
        placements = [node.op.placement for node in operands if isinstance(node.op, Read)]
        placements += [contiguous(work.shape), *(deposit.placement for _, deposit in work.deposits)]
        self.axes = plan_axes(work.shape, [p.strides for p in placements if isinstance(p, Strided)])
        over_matrix = any(isinstance(placement, Matrix) for placement in placements)
        costly = sum(node.op in COSTLY for node in work.nodes)
        long = self.axes and self.axes[-1][0] >= LONG and costly * OTHER_WORK > len(work.nodes)
        self.lanes = WIDTH * MOST_VECTORS if over_matrix or long else WIDTH if self.axes else 1
        self.axes = self.axes or [(1, 0)] * over_matrix
        self.mask: Value | None = None
        self.remaining: Value | None = None

    def write(self) -> None:
        builder, work = self.builder, self.work
        self.start = builder.block
        counts = [self.frame.integer(length) for length, _ in self.axes]
        self.loops = [Loop(builder) for _ in self.axes]
        if self.loops:
            inner = self.loops[-1]
            with builder.inside(inner.before):
                left = inner.carry(counts[-1].splat(self.lanes) - builder.iota(self.lanes))
            inner.update(left, left - self.lanes)
            self.mask, self.remaining = left > 0, counts[-1] - inner.index
        for node in work.nodes:
            self.values[node] = self._compute(node)
        for node in dict.fromkeys(work.stores):
            self._write(self.emitter.locate(node), contiguous(work.shape), self._number(node), add=False)
        for target, deposit in work.deposits:
            self._deposit(target, deposit)
        for depth, (loop, count) in enumerate(zip(self.loops[::-1], counts[::-1])):
            loop.close(count, 1 if depth else self.lanes)
            if depth == 0:
                for ending in self.endings:
                    ending()

    def _hoisted(self, make: Callable[[], Value]) -> Value:
        """Something that is the same throughout, computed ahead of the loops."""
        if not self.loops:
            return make()
        with self.builder.inside(self.start):
            return make()

    def _once_a_row(self, make: Callable[[], Value]) -> Value:
        if not self.loops:
            return make()
        with self.builder.inside(self.loops[-1].before):
            return make()

    def _value(self, node: Node) -> Value:
        if node.shape != self.work.shape or (node.constant and not node.args and not node.shape):
            # Each use of a constant has a word of its own, so that which ones are equal does not shape the code.
            return self._hoisted(lambda: self.emitter.address(node).load().splat(self.lanes))
        if node not in self.values:
            if is_strided_read(node) and node not in self.emitter.given:
                self.values[node] = self._read(node.args[0], node.op.placement)  # type: ignore[attr-defined]
            else:
                self.values[node] = self._read(node, contiguous(node.shape))
        return self.values[node]

    def _number(self, node: Node) -> Value:
        value = self._value(node)
        return value.choose(1.0, 0.0) if value.kind == "i1" else value

    def _condition(self, node: Node) -> Value:
        value = self._value(node)
        return value if value.kind == "i1" else value.differs(0.0)

    def _compute(self, node: Node) -> Value:
        op = node.op
        if isinstance(op, Read):
            source, key = node.args
            if isinstance(op.placement, Matrix):
                return self._matrix_times(self._base(source, op.placement.offset), key)
            base, kind = self._base(source, 0), _kind(source)
            picked = [
                base.at(i, kind).load(kind) for i in self._indices(key, op.placement.offset, source.size)
            ]
            return _as_double(self.builder.pack(picked, self.lanes))
        assert isinstance(op, Elementwise)
        conditions = vector_math.CONDITIONS.get(op, 0)
        args = [*map(self._condition, node.args[:conditions]), *map(self._number, node.args[conditions:])]
        if op.scalar is None:
            return vector_math.RULES[op](*args)
        scalar = op.scalar
        function = scalar if isinstance(scalar, str) else self._hoisted(lambda: self.frame.function(scalar()))
        return self.builder.by_lane(function, args, self.remaining)

    def _base(self, node: Node, offset: int) -> Value:
        return self._hoisted(lambda: self.emitter.address(node, offset))

    def _cursor(self, base: Value, placement: Strided, kind: str = "double") -> tuple[Value, int]:
        """Pointers to the current elements (one, if they are consecutive or the same), and their stride."""
        if not self.loops:
            return base, 1
        strides = [placement.strides[axis] for _, axis in self.axes]
        for loop, stride in zip(self.loops[:-1], strides):
            if stride:
                step = self._hoisted(functools.partial(self.frame.integer, stride))
                with self.builder.inside(self.loops[-1].before):
                    base = base.at(loop.index * step, kind)
        index = self.loops[-1].index
        if strides[-1] in (0, 1):
            return (base.at(index, kind), 1) if strides[-1] else (base, 0)
        step = self._hoisted(lambda: self.frame.integer(strides[-1]))
        spread = self._hoisted(lambda: step.splat(self.lanes) * self.builder.iota(self.lanes))
        return base.at(index * step, kind).at(spread, kind), strides[-1]

    def _read(self, source: Node, placement: Strided) -> Value:
        kind = _kind(source)
        cursor, stride = self._cursor(self._base(source, placement.offset), placement, kind)
        if stride == 0:
            return self._once_a_row(lambda: _as_double(cursor.load(kind)).splat(self.lanes))
        return _as_double(cursor.load(kind, self.lanes, self.mask))

    def _write(self, buffer: Buffer, placement: Strided, value: Value, add: bool) -> None:
        base = self._hoisted(lambda: self.emitter.moved(self.frame.pointer(buffer), placement.offset))
        cursor, stride = self._cursor(base, placement)
        if stride:
            cursor.store(cursor.load("double", self.lanes, self.mask) + value if add else value, self.mask)
            return
        assert self.mask is not None
        running = self.loops[-1].carry(value.like(0.0))
        total = self.loops[-1].update(running, self.mask.choose(running + value, running))
        self.endings.append(lambda: cursor.store(cursor.load() + total.total() if add else total.total()))

    def _deposit(self, target: Node, deposit: Deposit) -> None:
        placement, value = deposit.placement, self._number(deposit.values)
        if isinstance(placement, Strided):
            self._write(self.emitter.locate(target), placement, value, add=target in self.emitter.zeroed)
            return
        value = value if self.mask is None else self.mask.choose(value, 0.0)
        if isinstance(placement, Indexed):
            base = self._base(target, 0)
            for lane, index in enumerate(self._indices(deposit.key[0], placement.offset, target.size)):
                base.at(index).store(base.at(index).load() + value.lane(lane))
        else:
            self._times_matrix(self._base(target, placement.offset), deposit.key[0], value)

    def _indices(self, key: Node, offset: int, size: int) -> list[Value]:
        """Each lane's position in an array. All are in range, those of masked lanes too."""
        own = contiguous(key.shape)
        if key.constant and size < 2**31 and self.loops and own.strides[self.axes[-1][1]] == 1:
            shared = self.frame.shared
            if (key, offset) not in shared:
                padded = np.pad(value_of(key).ravel(), (0, WIDTH * MOST_VECTORS), "edge").astype(np.int32)
                shared[key, offset] = self.frame.data(padded + offset)
            cursor, _ = self._cursor(
                self._hoisted(lambda: self.frame.pointer(shared[key, offset])), own, "i32"
            )
            return [cursor.at(lane, "i32").load("i32") for lane in range(self.lanes)]
        last, start = (self._hoisted(functools.partial(self._splat, n)) for n in (size - 1, offset))
        position = self._number(key) + start
        position = (position > 0.0).choose(position, 0.0)
        whole = (position < last).choose(position, last).cast("fptosi", "i64")
        return [whole.lane(lane) for lane in range(self.lanes)]

    def _splat(self, number: float) -> Value:
        return self.frame.pointer(self.frame.scalar(number)).load().splat(self.lanes)

    def _rows(self, matrix: Node) -> tuple[Value, Value]:
        """This iteration's rows, stored column by column, and the number of columns."""
        count = self._hoisted(lambda: self.frame.integer(matrix.shape[1]))
        base = self._hoisted(lambda: self.frame.pointer(self.frame.data(_in_blocks(matrix))))
        return base.at(self.loops[-1].index * count), count

    def _matrix_times(self, vector: Value, matrix: Node) -> Value:
        rows, columns = self._rows(matrix)
        loop = Loop(self.builder)
        running = loop.carry(self.builder.constant(0.0, "double", self.lanes))
        column = rows.at(loop.index * self.lanes).load("double", self.lanes)
        total = loop.update(running, running + column * vector.at(loop.index).load().splat(self.lanes))
        loop.close(columns)
        return total

    def _times_matrix(self, out: Value, matrix: Node, weights: Value) -> None:
        """Each column keeps a vector of partial sums, which are added up, and cleared, after the last row."""
        rows, columns = self._rows(matrix)
        partial = self._hoisted(lambda: self.frame.pointer(self.frame.scratch(matrix.shape[1] * WIDTH)))
        parts = weights.parts(WIDTH)
        loop = Loop(self.builder)
        cell = partial.at(loop.index * WIDTH)
        total = cell.load("double", WIDTH)
        for k, part in enumerate(parts):
            total = total + rows.at(loop.index * self.lanes + k * WIDTH).load("double", WIDTH) * part
        cell.store(total)
        loop.close(columns)

        def finish() -> None:
            loop = Loop(self.builder)
            cell, result = partial.at(loop.index * WIDTH), out.at(loop.index)
            result.store(result.load() + cell.load("double", WIDTH).total())
            cell.store(total.like(0.0))
            loop.close(columns)

        self.endings.append(finish)


_blocked: weakref.WeakKeyDictionary[Node, Array] = weakref.WeakKeyDictionary()


def _in_blocks(matrix: Node) -> Array:
    """The matrix as (block, column, row of the block), one copy for all programs."""
    if matrix not in _blocked:
        height = WIDTH * MOST_VECTORS
        full, rest = divmod(matrix.shape[0], height)
        blocks, rows = aligned((full + 1, matrix.shape[1], height)), value_of(matrix)
        blocks[:full] = rows[: full * height].reshape(full, height, matrix.shape[1]).transpose(0, 2, 1)
        blocks[full, :, :rest] = rows[full * height :].T
        _blocked[matrix] = blocks
    return _blocked[matrix]


def _kind(node: Node) -> str:
    return "i8" if is_coded(node) else "double"


def _as_double(value: Value) -> Value:
    return value.cast("uitofp", "double") if value.kind == "i8" else value
