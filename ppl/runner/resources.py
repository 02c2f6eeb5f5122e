"""What a run may use of the machine: cores, memory, and the threads of BLAS."""

import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from threadpoolctl import ThreadpoolController

USABLE_SHARE = 0.8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_cores() -> int:
    """Those that this process may run on, which under a job scheduler are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def total_memory() -> float:
    """The machine's bytes, or the container's. Where neither is known, allocation itself will refuse."""
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    ]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(Path(file).read_text()))
    return min(limits)


def require_memory(sizes: Mapping[str, int]) -> None:
    """Refuse to store these bytes, listed by what they are of, if they will not fit."""
    if (needed := sum(sizes.values())) > USABLE_SHARE * total_memory():
        raise MemoryError(
            f"The run would take {needed / 1e9:,.1f} GB, mostly for {max(sizes, key=sizes.__getitem__)}, and "
            f"this machine has {total_memory() / 1e9:,.1f} GB. Take fewer draws with a larger thin=, store "
            "less with keep=[names] or keep={name: every}, store means with average=, or stream the draws to "
            "disk with checkpoint=."
        )


@functools.lru_cache(maxsize=1)
def _blas_libraries(_modules: int) -> list[Any]:
    """Looking for them takes milliseconds, and only an import loads another."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(library: Any, count: int) -> None:
    library.set_num_threads(count)
    if hasattr(
        library, "clear_controlling_thread"
    ):  # Else threadpoolctl 3.8 heeds no other thread from now on.
        library.clear_controlling_thread()


class _BlasLimit:
    """The first to enter sets the limit, and the last to leave lifts it, since it may be the whole process's.

    It may also be one thread's, as with MKL, so each thread that runs a chain enters too.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._runs = 0
        self._before: dict[str, tuple[Any, int]] = {}

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            with self._lock:
                self._runs += 1
                for library in _blas_libraries(len(sys.modules)):
                    if (threads := library.get_num_threads()) != 1:
                        self._before.setdefault(library.filepath, (library, threads))
                        _set_threads(library, 1)
            yield
        finally:
            with self._lock:
                self._runs -= 1
                while self._before and not self._runs:
                    _set_threads(*self._before.popitem()[1])


one_blas_thread = _BlasLimit()
"""BLAS's own threads would fight the chains for the cores, and their number would change sums' rounding."""
