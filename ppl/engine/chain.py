"""One Markov chain, and the compiled loop that runs it. Every verb that samples goes through here."""

import itertools
from collections.abc import Callable, Sequence

from ppl.engine.kernel import OK
from ppl.engine.plan import NO_PLAN, Plan, perform
from ppl.engine.sweep import Sweep, adapt, advance
from ppl.native.failure import Control, raise_failure
from ppl.native.jit import entry
from ppl.native.memory import Array
from ppl.native.record import Flag, Record


class Chain(Record):
    """A started sweep, with the random stream that its kernels draw from."""

    sweep: Sweep
    stream: Array
    control: Control
    iterations: int = 0
    """How many it has finished. Its owner may reset this."""
    pause: Flag = False
    """Ends `run` after the iteration under way. The control's `stop` abandons that iteration."""

    def __init__(self, sweep: Sweep, stream: Array) -> None:
        super().__init__(sweep=sweep, stream=stream, control=sweep.replica.control)
        self.replica = sweep.replica

    def run(self, count: int, plan: Plan = NO_PLAN, *, tune: bool = False, changed: bool = False) -> None:
        """Make `count` iterations. `changed` says that the caller has altered the values or the density."""
        completed = _run(self, count, plan, tune, changed)
        raise_failure()
        if not completed:
            names = ", ".join(dict.fromkeys(block.name for block in self.sweep.blocks))
            raise RuntimeError(f"A compiled step ({names}) raised the exception above, or did not return OK.")

    def warm_up(self, length: int, plan: Plan = NO_PLAN) -> None:
        """Tune this chain alone, for `length` iterations."""
        warm_up([self], length, lambda start, end: self.run(end - start, plan, tune=True))


def warm_up(chains: Sequence[Chain], length: int, run: Callable[[int, int], None], done: int = 0) -> None:
    """A warm-up of `length` iterations, of which `done` are over. The chains adapt together after each window.

    `run(start, end)` must take every chain from the one iteration to the other, with tuning on.
    """
    sweeps = [chain.sweep for chain in chains]
    if not done:
        adapt(sweeps, 0, length)
    for start, end in itertools.pairwise(sweeps[0].windows(length)):
        if end > done:
            run(max(start, done), end)
            if any(chain.control.stop for chain in chains):
                return
            adapt(sweeps, end, length)


@entry
def _run(chain: Chain, count: int, plan: Plan, tune: bool, changed: bool) -> bool:
    """False if a step failed."""
    for _ in range(count):
        if advance(chain.sweep, chain.stream, tune, perform(plan.before) or changed) != OK:
            return False
        if chain.control.stop:
            break
        perform(plan.after)
        chain.iterations, changed = chain.iterations + 1, False
        if chain.pause:
            break
    return True
