"""A long sum in shards that several threads can work on. The size of the problem alone decides the cut."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ppl.compiler.cost import operation_count
from ppl.compiler.program import Context, Program
from ppl.compiler.rows import reduced
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Accumulate, Matrix, Read, Strided
from ppl.expressions.graph.node import Const, Input, Node, walk
from ppl.expressions.graph.sums import Piece
from ppl.native.failure import Callback
from ppl.native.memory import address_of, aligned

SHARD_COST = 1.2e7
"""The least operation count of a shard's value: enough to outweigh waking a thread."""
MOST_SHARDS = 16
FEWEST_COLUMNS = 256
_PLAIN = (Const, Input, ops.Elementwise, Read, Accumulate)  # A routine would be repeated in each shard.


def shards(pieces: Sequence[Piece], cheapest: Sequence[Piece]) -> list[list[Piece]]:
    """Sums of about equal cost that add up to the pieces, or none if that would not pay.

    `cheapest` is `reduced(pieces)`. Where that cannot be cut, the plain rows are, and each shard is reduced.
    """
    whole = _cost(cheapest)
    if whole < 2 * SHARD_COST or not all(isinstance(n.op, _PLAIN) for n in walk(p.values for p in pieces)):
        return []
    count = min(MOST_SHARDS, 2 ** int(math.log2(whole / SHARD_COST)))
    parts = _split(cheapest, count)
    if max(map(_cost, parts)) > 1.2 * whole / count:
        parts = [reduced(part) for part in _split(pieces, count)]
    return parts if max(map(_cost, parts)) <= 1.2 * whole / count else []


def _cost(pieces: Sequence[Piece]) -> float:
    return operation_count([node for piece in pieces for node in piece])


def _split(pieces: Sequence[Piece], count: int) -> list[list[Piece]]:
    parts: list[list[Piece]] = [[] for _ in range(count)]
    for scale, values in pieces:
        if values.constant or not values.shape or values.shape[-1] < FEWEST_COLUMNS * count:
            parts[0].append(Piece(scale, values))
            continue
        ends = [values.shape[-1] * k // count // 32 * 32 for k in range(count)] + [values.shape[-1]]
        for part, start, stop in zip(parts, ends, ends[1:]):
            part.append(Piece(scale, ops.pushed(values, functools.partial(_cut, slice(start, stop)))))
    return parts


def _cut(columns: slice, leaf: Node) -> Node:
    shape = (*leaf.shape[:-1], columns.stop - columns.start)
    if isinstance(leaf.op, Const):
        return _part(leaf, (..., columns))
    if isinstance(leaf.op, Read) and not isinstance(leaf.op.placement, Strided):
        source, key = leaf.args
        by_rows = isinstance(leaf.op.placement, Matrix)
        return movement.read(
            source, leaf.op.placement, shape, _part(key, columns) if by_rows else _cut(columns, key)
        )
    return movement.view(leaf, lambda array: array[..., columns])


def _part(data: Node, index: object) -> Node:
    assert isinstance(data.op, Const)
    part = data.op.value[index]  # type: ignore[call-overload]
    return Node(Const(part, copy=not part.flags.c_contiguous), (), part.shape, data.dtype)


class Sharded:
    """Programs of one argument whose values, and vectors of `size` numbers, are to be added."""

    def __init__(self, programs: Sequence[Program], size: int) -> None:
        self.programs, self.size = programs, size
        self.cost = sum(program.cost for program in programs)


class ShardedContext:
    """What a `Context` is to a `Program`. The shards are added in order, whichever thread ran them."""

    def __init__(
        self, program: Sharded, bind: Callable[[Program], Context], threads: Callable[[], int]
    ) -> None:
        self.program, self._threads = program, threads
        self._contexts = [bind(shard) for shard in program.programs]
        self._values, self._vectors = (
            [0.0] * len(self._contexts),
            [aligned(program.size) for _ in self._contexts],
        )
        self._pool = ThreadPoolExecutor(len(self._contexts) - 1, "ppl-shard")
        self._callback = Callback(self._entry, 5)
        self._words = np.array([self._callback.address, 0], np.int64)
        self.address = address_of(self._words)

    def __call__(self, argument: int, vector: int = 0) -> float:
        queue = iter(range(len(self._contexts)))

        def work() -> None:
            for k in queue:
                self._values[k] = self._contexts[k](argument, address_of(self._vectors[k]))

        helpers = [self._pool.submit(work) for _ in range(min(self._threads(), len(self._contexts)) - 1)]
        try:
            work()
        finally:
            for helper in helpers:
                helper.result()
        if self.program.size:
            with np.errstate(all="ignore"):
                out = np.frombuffer((ctypes.c_double * self.program.size).from_address(vector))
                out[:] = functools.reduce(np.add, self._vectors)
        return sum(self._values)

    def _entry(self, _: int, argument: int, vector: int, value: int, context: int) -> int:
        result = ctypes.c_double.from_address(value)
        result.value = -math.inf  # In case it raises.
        result.value = self(argument, vector)
        return int(not math.isfinite(result.value))
