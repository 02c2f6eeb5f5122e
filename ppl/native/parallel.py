"""Sharing one step among threads, from compiled code. Starting one takes tens of microseconds."""

import ctypes
from typing import Any

import numpy as np

from ppl.native.jit import inline
from ppl.native.memory import address, call, pointer


def new_team(size: int) -> dict[str, Any]:
    """What `in_parallel` needs for up to `size` jobs. It holds addresses, so it is not plain data."""
    system = ctypes.CDLL(None)
    create, join = (
        ctypes.cast(f, ctypes.c_void_p).value for f in (system.pthread_create, system.pthread_join)
    )
    return {"create": create, "join": join, "threads": np.zeros(size, np.int64)}


@inline
def in_parallel(team: Any, function: int, jobs: Any, count: int) -> None:
    """Call the C function on each of the first `count` addresses in `jobs` at once, and wait for all."""
    threads = pointer(address(team.threads), np.int64)
    for job in range(1, count):
        if call(team.create, (address(threads) + 8 * job, 0, function, jobs[job])) & 0xFFFFFFFF:
            threads[job] = 0  # The system has no thread to spare.
            call(function, (jobs[job],))
    call(function, (jobs[0],))
    for job in range(1, count):
        if threads[job]:
            call(team.join, (threads[job], 0))
