"""Running a round of all chains on threads, while the caller's thread shows progress and hears Ctrl-C."""

import math
import time
from collections import deque
from collections.abc import Callable

from ppl.engine.chain import Chain
from ppl.expressions.graph.node import calls_python
from ppl.native.pool import TICK, Pool
from ppl.runner.recording import Tape

_BRIEF = TICK / 10
_NOT_WORTH_A_THREAD = 6e-4  # Seconds of work, about twice what it costs to hand a round over and back.


def holds_gil(chain: Chain) -> bool:
    """Whether a step calls Python, in a sampler or in the model. Threads then only slow each other down."""
    density = chain.replica.density
    return chain.control.steps_in_python or density.cached(
        "calls Python", lambda: calls_python(density.terms)
    )


class Threads:
    """The caller's own thread works on a round that earlier ones show to be brief, and meanwhile hears no Ctrl-C.

    It must be `compiled`, with no call to Python, where a KeyboardInterrupt could get lost in a callback.
    """

    def __init__(self, count: int, compiled: bool) -> None:
        self._count, self._compiled = count, compiled
        self._pool = Pool(count)
        self._pace: dict[bool, float] = {}  # Seconds for an iteration of all chains, with and without tuning.

    def run(self, tape: Tape, tick: Callable[[], None]) -> float:
        """Take every chain to the end of the round. Returns the seconds that its iterations took."""
        waiting, span = deque(range(len(tape.recorders))), tape.span
        iterations, chains = span.end - span.start, [recorder.chain for recorder in tape.recorders]

        def look() -> None:
            for chain in chains if waiting else ():  # Chains that outnumber the cores take turns.
                chain.pause = True
            tick()

        expected = self._pace.get(span.tune, self._pace.get(True, math.inf)) * iterations
        brief = self._compiled and expected < _BRIEF * self._count
        if brief and (self._count == 1 or expected < _NOT_WORTH_A_THREAD):
            seconds = [_work(tape, waiting)]
        else:
            controls = [chain.control for chain in chains]
            seconds = self._pool.map(lambda _: _work(tape, waiting), self._count, controls, look, brief)
        self._pace[span.tune] = sum(seconds) / iterations
        return max(seconds)

    def close(self) -> None:
        self._pool.close()


def _work(tape: Tape, waiting: deque[int]) -> float:
    started = time.perf_counter()
    while True:
        try:
            index = waiting.popleft()
        except IndexError:
            break
        if not tape.recorders[index].chain.control.stop and not tape.advance(index):
            waiting.append(index)
    return time.perf_counter() - started
