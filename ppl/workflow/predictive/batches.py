"""Expressions evaluated at every draw: compiled once, run in bounded chunks, on all cores."""

from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any, TypeVar

import numpy as np

from ppl.compiler.program import Program
from ppl.expressions.graph.node import Node
from ppl.expressions.random import STREAM
from ppl.native.failure import raise_failure
from ppl.native.jit import entry
from ppl.native.memory import Array, address_of, aligned, aligned_copy, call, copy_bytes, pointer, poll
from ppl.native.random import new_stream
from ppl.runner.resources import USABLE_SHARE, available_cores, one_blas_thread, total_memory

T = TypeVar("T")
CHUNK_NUMBERS = 2**18
CHUNK_OPERATIONS = 2**26


def in_threads(job: Callable[[int, Array], T], count: int, cores: int | None = None) -> list[T]:
    """`job(k, control)` for each k. An error or Ctrl-C raises `control[0]`, which long jobs poll."""
    control = aligned(2, np.int64)
    with one_blas_thread(), futures.ThreadPoolExecutor(cores or available_cores(), "ppl") as pool:
        try:
            jobs = [pool.submit(one_blas_thread()(job), k, control) for k in range(count)]
            for own in jobs:
                while not own.done():
                    futures.wait([own], 0.1)  # A wait with no end would not hear every kind of Ctrl-C.
                own.result()
            return [own.result() for own in jobs]
        except BaseException:
            control[0] = 1
            pool.shutdown(cancel_futures=True)
            raise


def child(seed: np.random.SeedSequence, k: int) -> np.random.SeedSequence:
    """The k-th of `seed.spawn`, whichever thread asks and in whatever order."""
    return np.random.SeedSequence(seed.entropy, spawn_key=(*seed.spawn_key, k))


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

    def run(chunk: int, control: Array) -> None:
        rows = slice(chunk * length, min(count, (chunk + 1) * length))
        cells = {node: aligned(node.shape) for node in varying}
        context = program.bind({**shared, **cells, STREAM: new_stream(child(seed, chunk))}, control)
        sources = [np.ascontiguousarray(used[node][rows], float) for node in varying]
        loads = _table(sources, list(cells.values()))
        stores = _table([result[rows] for result in results], context.outputs)
        _run_rows(context.address, loads, stores, rows.stop - rows.start, address_of(control))
        raise_failure()

    in_threads(run, -(-count // length))
    return results


def _table(arrays: Sequence[Array], cells: Sequence[Array]) -> Array:
    rows = [(address_of(array), address_of(cell), cell.nbytes) for array, cell in zip(arrays, cells)]
    return np.array(rows, np.int64).reshape(-1, 3)


@entry
def _run_rows(context: int, loads: Array, stores: Array, count: int, control: int) -> None:
    for row in range(count):
        if poll(control) != 0:
            return
        for k in range(len(loads)):
            copy_bytes(loads[k, 1], loads[k, 0] + row * loads[k, 2], loads[k, 2])
        call(pointer(context, np.int64)[0], (0, 0, 0, context + 8, context))
        for k in range(len(stores)):
            copy_bytes(stores[k, 0] + row * stores[k, 2], stores[k, 1], stores[k, 2])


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
