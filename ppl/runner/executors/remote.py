"""Running a round of each chain as a task of an Executor.

A task carries the job and the chain's snapshot, so any worker can run it, and a lost one can be run again.
"""

import functools
import time
import uuid
from collections.abc import Callable
from concurrent import futures
from typing import Any

from ppl.native.blas import one_blas_thread
from ppl.native.memory import Array
from ppl.native.pool import TICK
from ppl.runner.job import Job
from ppl.runner.layout import Layout
from ppl.runner.recording import Recorder, Round, Tape


class Remote:
    """The caller keeps a copy of each chain, brought up to date after each round, to tune them together."""

    def __init__(self, executor: futures.Executor, threads: int) -> None:
        self._executor, self._threads = executor, threads
        self._token = uuid.uuid4().hex

    def run(self, tape: Tape, tick: Callable[[], None]) -> float:
        """Take every chain to the end of the round. Returns the seconds that the slowest one worked."""
        pending, seconds = {}, 0.0
        try:
            for index, recorder in enumerate(tape.recorders):
                task = _Task(
                    self._token, tape.layout.job, index, self._threads, tape.span, recorder.snapshot()
                )
                pending[self._executor.submit(_perform, task)] = index
            while pending:
                futures.wait(pending, TICK, futures.FIRST_EXCEPTION)
                # `wait` never reports a future that was cancelled before a worker took it.
                for future in [future for future in pending if future.done()]:
                    index = pending.pop(future)
                    if future.cancelled():
                        raise RuntimeError(
                            f"The executor cancelled a task of chain {index}, as it does when it is shut down. "
                            "With checkpoint=, the same call goes on from the last commit on another executor."
                        )
                    state, raw, worked = future.result()
                    tape.recorders[index].restore(state)
                    for key, rows in raw.items():
                        tape.raw[key][index] = rows[0]
                    tape.recorders[index].chain.iterations = tape.span.end - tape.span.start
                    seconds = max(seconds, worked)
                tick()
        finally:
            for future in pending:
                future.cancel()
        return seconds

    def close(self) -> None:
        """The executor is the caller's to shut down."""


class _Task:
    """A plain object, because Dask looks inside tuples and dataclasses for tasks of its own."""

    def __init__(self, token: str, job: Job, index: int, threads: int, span: Round, state: Any) -> None:
        self.token, self.job, self.index = token, job, index
        self.threads, self.span, self.state = threads, span, state


@functools.lru_cache(maxsize=2)
def _built(_token: str) -> dict[int | None, Any]:
    """What a worker has made for a run: the layout under None, and each idle chain under its index."""
    return {}


def _perform(task: _Task) -> tuple[Any, dict[str, Array], float]:
    built = _built(task.token)
    with one_blas_thread():
        layout = built.get(None) or built.setdefault(None, Layout(task.job, task.job.density))
        recorder = built.pop(task.index, None) or Recorder(
            layout, layout.job.chain(layout.density, task.index, task.threads)
        )
        recorder.restore(task.state)
        tape, started = Tape([recorder], task.span), time.perf_counter()
        with one_blas_thread():  # Compiling the model may have loaded another BLAS.
            tape.advance(0)
    result = recorder.snapshot(), tape.raw, time.perf_counter() - started
    built[task.index] = recorder
    return result
