"""A long sum in shards that several threads can work on. The size of the problem alone decides the cut."""

import ctypes
import functools
import math
from collections.abc import Callable, Sequence

from ppl.compiler.cost import operation_count
from ppl.compiler.program import Context, Invocable, Program, invoke
from ppl.compiler.rows import reduced
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Accumulate, Matrix, Read, Strided
from ppl.expressions.graph.node import Const, Input, Node, walk
from ppl.expressions.graph.sums import WeightedTerm
from ppl.native.memory import Array, address, aligned, copy_bytes
from ppl.native.record import Handle, Workspace, compile_for
from ppl.native.simd import padded
from ppl.native.team import Team, in_parallel

SHARD_COST = 1.2e7
"""The least operation count of a shard's value: enough to outweigh waking a thread."""
MOST_SHARDS = 16
FEWEST_COLUMNS = 256
_PLAIN = (Const, Input, ops.Elementwise, Read, Accumulate)  # A routine would be repeated in each shard.


def shards(terms: Sequence[WeightedTerm], cheapest: Sequence[WeightedTerm]) -> list[list[WeightedTerm]]:
    """Sums of about equal cost that add up to the terms, or none if that would not pay.

    `cheapest` is `reduced(terms)`. Where that cannot be cut, the plain rows are, and each shard is reduced.
    """
    whole = _cost(cheapest)
    if whole < 2 * SHARD_COST or not all(isinstance(n.op, _PLAIN) for n in walk(p.values for p in terms)):
        return []
    count = min(MOST_SHARDS, 2 ** int(math.log2(whole / SHARD_COST)))
    parts = _split(cheapest, count)
    if max(map(_cost, parts)) > 1.2 * whole / count:
        parts = [reduced(part) for part in _split(terms, count)]
    return parts if max(map(_cost, parts)) <= 1.2 * whole / count else []


def _cost(terms: Sequence[WeightedTerm]) -> float:
    return operation_count([node for term in terms for node in term])


def _split(terms: Sequence[WeightedTerm], count: int) -> list[list[WeightedTerm]]:
    parts: list[list[WeightedTerm]] = [[] for _ in range(count)]
    for scale, values in terms:
        if values.constant or not values.shape or values.shape[-1] < FEWEST_COLUMNS * count:
            parts[0].append(WeightedTerm(scale, values))
            continue
        ends = [values.shape[-1] * k // count // 32 * 32 for k in range(count)] + [values.shape[-1]]
        for part, start, stop in zip(parts, ends, ends[1:]):
            part.append(WeightedTerm(scale, ops.pushed(values, functools.partial(_cut, slice(start, stop)))))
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


class _Share(Workspace):
    """One thread's shards. Each writes a row of `rows`: its vector, and then its value."""

    contexts: list[Handle]
    rows: Array
    size: int
    argument: int = 0


class ShardedContext(Invocable):
    """What a `Context` is to a `Program`. The shards are added in order, whichever thread ran them."""

    team: Team
    worker: int
    shares: list[_Share]
    rows: Array

    def __init__(self, program: Sharded, bind: Callable[[Program], Context], threads: int) -> None:
        self.program, contexts = program, [bind(shard) for shard in program.programs]
        rows, threads = aligned((len(contexts), padded(program.size + 1))), min(threads, len(contexts))
        spans = [slice(len(rows) * k // threads, len(rows) * (k + 1) // threads) for k in range(threads)]
        shares = [_Share(contexts=[*contexts[span]], rows=rows[span], size=program.size) for span in spans]
        worker = compile_for(_run_share, shares[0])
        Workspace.__init__(self, code=0, team=Team(threads), worker=worker, shares=shares, rows=rows)
        self.code = compile_for(_run_shards, int, int, int, int, self)
        self._call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6)(self.code)

    def __call__(self, argument: int, vector: int = 0) -> float:
        self._call(0, argument, vector, 0, self.address)
        return self.value


def _run_share(share: _Share) -> int:
    for k in range(len(share.contexts)):
        share.rows[k, share.size] = invoke(share.contexts[k], share.argument, share.rows[k])
    return 0


def _run_shards(_: int, argument: int, vector: int, value: int, sharded: ShardedContext) -> int:
    shares, rows, size = sharded.shares, sharded.rows, sharded.shares[0].size
    for k in range(len(shares)):
        shares[k].argument = argument
    in_parallel(sharded.team, sharded.worker, shares, len(shares))
    for k in range(1, len(rows)):
        for i in range(size + 1):
            rows[0, i] += rows[k, i]
    copy_bytes(vector, address(rows), 8 * size)
    sharded.value = -math.inf if math.isnan(rows[0, size]) else rows[0, size]
    return int(not math.isfinite(sharded.value))
