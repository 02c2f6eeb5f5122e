"""Running a round of each chain as a task of an Executor.

A task carries the chain's snapshot, so any worker can run it, and a lost one can be run again.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from concurrent import futures
from typing import Any

from ppl.native.blas import one_blas_thread
from ppl.native.memory import Array
from ppl.runner.executors.workers import Cancelled, Workers
from ppl.runner.job import Job
from ppl.runner.layout import Layout
from ppl.runner.recording import Recorder, Round, Tape


class Remote:
    """The caller keeps a copy of each chain, brought up to date after each round, to tune them together."""

    def __init__(self, executor: futures.Executor, threads: int) -> None:
        self._executor, self._threads = executor, threads
        self._job: Job | None = None

    def run(self, tape: Tape, tick: Callable[[], None]) -> float:
        """Take every chain to the end of the round. Returns the seconds that the slowest one worked."""
        if tape.layout.job is not self._job:
            self._job, self._workers = tape.layout.job, Workers(self._executor, _Workshop(tape.layout.job))
        chains = {f"a task of chain {index}": index for index in range(len(tape.recorders))}
        tasks = {
            label: functools.partial(
                _advance, index, self._threads, tape.span, tape.recorders[index].snapshot()
            )
            for label, index in chains.items()
        }
        seconds = 0.0
        try:
            with contextlib.closing(self._workers.run(tasks, tick)) as finished:
                for label, (state, raw, worked) in finished:
                    index = chains[label]
                    tape.recorders[index].restore(state)
                    for key, rows in raw.items():
                        tape.raw[key][index] = rows[0]
                    tape.recorders[index].chain.iterations = tape.span.end - tape.span.start
                    seconds = max(seconds, worked)
        except Cancelled as error:
            advice = "With checkpoint=, the same call goes on from the last commit on another executor."
            raise RuntimeError(f"{error} {advice}") from None
        return seconds

    def close(self) -> None:
        """The executor is the caller's to shut down."""


class _Workshop:
    """A job, and what a worker has made for it: the layout, and each chain that is idle."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.idle: dict[int, Recorder] = {}

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.job)


def _advance(
    index: int, threads: int, span: Round, state: Any, shop: _Workshop
) -> tuple[Any, dict[str, Array], float]:
    with one_blas_thread():
        layout = shop.layout
        recorder = shop.idle.pop(index, None) or Recorder(
            layout, shop.job.chain(layout.density, index, threads, restored=True)
        )
        recorder.restore(state)
        tape, started = Tape([recorder], span), time.perf_counter()
        with one_blas_thread():  # Compiling the model may have loaded another BLAS.
            tape.advance(0)
    result = recorder.snapshot(), tape.raw, time.perf_counter() - started
    shop.idle[index] = recorder
    return result
