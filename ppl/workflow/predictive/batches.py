"""Expressions evaluated at every draw: compiled once, run in bounded chunks, on all cores."""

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


def over_draws(
    nodes: Sequence[Node], inputs: Mapping[Node, Array], count: int, seed: np.random.SeedSequence
) -> list[Array]:
    """Each node's value at `count` draws, on a new first axis. Inputs have that axis too, or one of length 1."""
    require_room(count, 8 * sum(node.size for node in nodes))
    program = Program(outputs=nodes)
    used = {node: inputs[node] for node in program.inputs if node is not STREAM}
    shared = {node: aligned_copy(array, float) for node, array in used.items() if len(array) == 1}
    varying = [node for node in used if node not in shared]
    results = [np.empty((count, *node.shape)) for node in nodes]
    # The length of a chunk fixes which stream serves a draw, so it depends on the expressions alone.
    width = 1 + sum(node.size for node in (*nodes, *used))
    length = max(1, min(CHUNK_NUMBERS // width, int(CHUNK_OPERATIONS / (1 + program.cost))))

    def run(chunk: int, control: Control) -> None:
        rows = slice(chunk * length, min(count, (chunk + 1) * length))
        cells = {node: aligned(node.shape) for node in varying}
        context = program.bind({**shared, **cells, STREAM: new_stream(child(seed, chunk))}, control)
        loads = [plan.load(cells[n]).along(np.ascontiguousarray(used[n][rows], float)) for n in varying]
        stores = [plan.copy(out).along(result[rows]) for out, result in zip(context.outputs, results)]
        _repeat(plan.Plan(after=[*loads, plan.evaluate(context), *stores]), rows.stop - rows.start, control)
        raise_failure()

    in_threads(run, -(-count // length))
    return results


@entry
def _repeat(steps: plan.Plan, count: int, control: Control) -> None:
    for _ in range(count):
        if not control.stop:
            plan.perform(steps.after)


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
