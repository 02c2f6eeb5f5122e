"""Expressions evaluated at every draw: compiled once, run in bounded chunks, on all cores."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl.compiler.program import Program
from ppl.engine import plan
from ppl.expressions.graph.node import Node
from ppl.expressions.random import STREAM
from ppl.native.failure import Control, raise_failure
from ppl.native.jit import entry
from ppl.native.memory import Array, aligned, aligned_copy
from ppl.native.pool import in_threads
from ppl.native.random import child, new_stream
from ppl.runner.resources import USABLE_SHARE, total_memory

CHUNK_NUMBERS = 2**18
CHUNK_OPERATIONS = 2**26


def require_room(count: int, bytes_each: int) -> None:
    if count * bytes_each > USABLE_SHARE * total_memory():
        raise MemoryError(
            f"The result would take {count * bytes_each / 1e9:,.1f} GB for {count:,} draws, and this machine has "
            f"{total_memory() / 1e9:,.1f} GB. Use fewer draws, as in idata.sel(draw=slice(None, None, 10)), "
            "or fewer rows at a time."
        )


class Batched:
    """Compiled expressions, to be evaluated at many draws on this many threads."""

    def __init__(self, nodes: Sequence[Node], cores: int | None = None) -> None:
        self.nodes, self._cores = nodes, cores
        self._program = Program(outputs=nodes)

    def __call__(
        self,
        inputs: Mapping[Node, Array],
        count: int,
        seed: np.random.SeedSequence | None = None,
        points: Mapping[Node, Array] | None = None,
    ) -> list[Array]:
        """Each node's value at `count` draws, on a new first axis. Inputs have that axis too, or one of length 1.

        `points` are inputs (draw, point, ...) with several values a draw. The results then have both axes.
        """
        nodes, program = self.nodes, self._program
        inner = next(iter(points.values())).shape[1:2] if points else ()
        each, points = math.prod(inner), points or {}
        require_room(count, 8 * each * sum(node.size for node in nodes))
        given = {**inputs, **points}
        used = {node: given[node] for node in program.inputs if node is not STREAM}
        shared = {n: aligned_copy(x, float) for n, x in used.items() if len(x) == 1 and n not in points}
        varying = [node for node in used if node not in shared]
        results = [np.empty((count, *inner, *node.shape)) for node in nodes]
        # The length of a chunk fixes which stream serves a draw, so it depends on the expressions alone.
        width = 1 + sum(node.size for node in used) + each * sum(node.size for node in nodes)
        length = max(1, min(CHUNK_NUMBERS // width, int(CHUNK_OPERATIONS / (1 + each * program.cost))))

        def run(chunk: int, control: Control) -> None:
            rows = slice(chunk * length, min(count, (chunk + 1) * length))
            cells = {node: aligned(node.shape) for node in varying}
            stream = {STREAM: new_stream(child(seed, chunk))} if seed else {}
            context = program.bind({**shared, **cells, **stream}, control)
            loads = {n: plan.load(cells[n]).along(_stacked(used[n][rows], n)) for n in varying}
            stores = [
                plan.copy(out).along(_stacked(result[rows], node))
                for node, out, result in zip(nodes, context.outputs, results)
            ]
            per_draw = plan.Plan(after=[loads[n] for n in varying if n not in points])
            at_points = [loads[n] for n in varying if n in points]
            per_point = plan.Plan(after=[*at_points, plan.evaluate(context), *stores])
            _repeat(per_draw, per_point, rows.stop - rows.start, each, control)
            raise_failure()

        in_threads(run, -(-count // length), self._cores)
        return results


def _stacked(values: Array, node: Node) -> Array:
    """Values of a node along one first axis."""
    leading = math.prod(values.shape[: values.ndim - len(node.shape)])
    return np.ascontiguousarray(values, float).reshape(leading, *node.shape)


@entry
def _repeat(per_draw: plan.Plan, per_point: plan.Plan, draws: int, points: int, control: Control) -> None:
    for _ in range(draws):
        plan.perform(per_draw.after)
        for _ in range(points):
            if not control.stop:
                plan.perform(per_point.after)


def typed(values: Array, dtype: np.dtype[Any]) -> Array:
    """Results with their variable's type, in the same memory if possible. Counts past int64 stay floats."""
    if dtype != np.int64 or not values.size:
        return values.astype(dtype, copy=False)
    if not -(2.0**63) < values.min() <= values.max() < 2.0**63:
        return values
    flat = values.reshape(-1)
    for start in range(0, flat.size, CHUNK_NUMBERS // 8):
        part = flat[start : start + CHUNK_NUMBERS // 8]
        part.view(dtype)[:] = part
    return values.view(dtype)
