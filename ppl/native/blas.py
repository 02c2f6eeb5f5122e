"""Keeping BLAS to one thread while chains run."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from typing import Any

from threadpoolctl import ThreadpoolController


@functools.lru_cache(maxsize=1)
def _blas_libraries(_modules: int) -> list[Any]:
    """Looking for them takes milliseconds. The key is the number of imported modules, since only an import adds one."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_threads(library: Any, count: int) -> None:
    library.set_num_threads(count)
    # Without this, threadpoolctl 3.8 ignores later calls from any other thread.
    if hasattr(library, "clear_controlling_thread"):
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
