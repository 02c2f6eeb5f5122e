"""Running a round of all chains on threads, while the caller's thread shows progress and hears Ctrl-C."""

import time
from collections import deque
from collections.abc import Callable
from concurrent import futures

from ppl.engine.chain import Chain
from ppl.engine.driver import PAUSE, STOP
from ppl.engine.snapshot import blocks_in
from ppl.expressions.graph.node import walk
from ppl.runner.recording import Tape
from ppl.runner.resources import one_blas_thread

TICK = 0.1
"""Seconds between looks at the chains. If they outnumber the cores, they take turns of this length."""
_GRACE = 0.4  # How long to wait for a stopped step. One that takes longer is left to end by itself.
_NOT_WORTH_A_THREAD = 4e-4  # Seconds of work, about twice what it costs to hand a round over and back.


def holds_gil(chain: Chain) -> bool:
    """Whether a step calls Python, in a sampler or in the model. Threads then only slow each other down."""
    density = chain.replica.density
    return any(not block.compiled for block in blocks_in(chain.sweep)) or density.cached(
        "calls Python", lambda: any(getattr(node.op, "python", False) for node in walk(density.terms))
    )


class Threads:
    """A round that is known to be short runs on the caller's own thread, which meanwhile hears no Ctrl-C.

    It must be `compiled`, with no call to Python, where a KeyboardInterrupt could get lost in a callback.
    """

    def __init__(self, count: int, compiled: bool) -> None:
        self._count, self._compiled = count, compiled
        self._pool = futures.ThreadPoolExecutor(count, "ppl")
        self._pace: dict[bool, float] = {}  # Seconds for an iteration of all chains, with and without tuning.
        self._abandoned = False

    def run(self, tape: Tape, tick: Callable[[], None]) -> float:
        """Take every chain to the end of the round. Returns the seconds that its iterations took."""
        waiting, span = deque(range(len(tape.recorders))), tape.span
        iterations = span.end - span.start
        short = _NOT_WORTH_A_THREAD if self._count > 1 else TICK / 10
        if self._compiled and self._pace.get(span.tune, 1.0) * iterations < short:
            seconds = [_work(tape, waiting)]
        else:
            seconds = self._share(tape, waiting, tick)
        self._pace[span.tune] = sum(seconds) / iterations
        return max(seconds)

    def _share(self, tape: Tape, waiting: deque[int], tick: Callable[[], None]) -> list[float]:
        controls = [recorder.chain.control for recorder in tape.recorders]
        workers: list[futures.Future[float]] = []
        try:
            workers.extend(self._pool.submit(_work, tape, waiting) for _ in range(self._count))
            while True:
                done, pending = futures.wait(workers, TICK, futures.FIRST_EXCEPTION)
                seconds = [worker.result() for worker in done]
                if not pending:
                    return seconds
                for control in controls if waiting else ():
                    control[PAUSE] = 1
                tick()
        except BaseException:
            for control in controls:
                control[STOP] = 1
            self._abandoned = True
            futures.wait(workers, _GRACE)
            raise

    def close(self) -> None:
        self._pool.shutdown(wait=not self._abandoned)


@one_blas_thread()
def _work(tape: Tape, waiting: deque[int]) -> float:
    started = time.perf_counter()
    while True:
        try:
            index = waiting.popleft()
        except IndexError:
            break
        control = tape.recorders[index].chain.control
        if not control[STOP] and not tape.advance(index):
            waiting.append(index)
    return time.perf_counter() - started
