"""Running jobs on threads, while the caller's own thread shows progress and hears Ctrl-C."""

import os
from collections.abc import Callable, Iterable
from concurrent import futures
from contextlib import closing
from typing import TypeVar

from ppl.native.blas import one_blas_thread
from ppl.native.failure import Control

T = TypeVar("T")
TICK = 0.1
"""Seconds between looks at the jobs."""
_GRACE = 0.4  # How long to wait for a stopped job. One that takes longer is left to end by itself.


def available_cores() -> int:
    """Those that this process may run on, which under a job scheduler are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Pool:
    """Threads that are kept from one `map` to the next."""

    def __init__(self, workers: int | None = None) -> None:
        self._threads = futures.ThreadPoolExecutor(workers or available_cores(), "ppl")
        self._abandoned = False

    def map(
        self,
        job: Callable[[int], T],
        count: int,
        controls: Iterable[Control],
        tick: Callable[[], None] = lambda: None,
        brief: bool = False,
    ) -> list[T]:
        """`job(k)` for each k below `count`. An error or Ctrl-C sets `stop` on the controls, and is raised.

        If the jobs are `brief`, the caller's own thread does the first, and meanwhile may not hear Ctrl-C.
        """
        jobs: list[futures.Future[T]] = []
        try:
            with one_blas_thread():
                jobs.extend(self._threads.submit(one_blas_thread()(job), k) for k in range(brief, count))
                own = [job(0)] if brief else []
                pending = set(jobs)
                while True:
                    done, pending = futures.wait(pending, TICK, futures.FIRST_EXCEPTION)
                    for finished in done:
                        finished.result()
                    if not pending:
                        return own + [finished.result() for finished in jobs]
                    tick()
        except BaseException:
            for control in controls:
                control.stop = True
            self._abandoned = True
            futures.wait([running for running in jobs if not running.cancel()], _GRACE)
            raise

    def close(self) -> None:
        self._threads.shutdown(wait=not self._abandoned)


def in_threads(job: Callable[[int, Control], T], count: int, cores: int | None = None) -> list[T]:
    """`job(k, control)` for each k, on a pool of its own. Each job has a control, whose `stop` it should watch."""
    controls = [Control() for _ in range(count)]
    with closing(Pool(cores)) as pool:
        return pool.map(lambda k: job(k, controls[k]), count, controls)
