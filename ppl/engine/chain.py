"""One chain: its sweep, its random numbers, and its control words."""

from collections.abc import Mapping, Sequence

import numpy as np

from ppl.engine.assignment import Assigned
from ppl.engine.driver import ROW, drive
from ppl.engine.initialize import find_start
from ppl.engine.sweep import Sweep
from ppl.lowering.density import Density
from ppl.native.failure import raise_failure
from ppl.native.memory import Array, address_of, aligned
from ppl.native.random import new_stream

NO_PLAN = np.zeros((0, ROW), np.int64)


class Chain:
    """A chain at its starting point. `threads` is how many cores one of its steps may use."""

    def __init__(
        self,
        density: Density,
        assigned: Sequence[Assigned],
        seed: np.random.SeedSequence,
        init: Mapping[str, Array],
        threads: int = 1,
    ) -> None:
        for_python, for_kernels = seed.spawn(2)
        self.rng, self.stream = np.random.default_rng(for_python), new_stream(for_kernels)
        self.control = aligned(4, np.int64)
        self.sweep = Sweep(density, assigned, self.control)
        self.replica = self.sweep.replica
        find_start(self.replica, init, self.rng, self.log_density)
        for target in self.sweep.targets:
            target.threads = threads
        self.sweep.start(self.rng)

    def log_density(self) -> float:
        """By the sampler's own function if that is the whole density, so that nothing more is compiled."""
        target, *others = self.sweep.targets
        needs = target.sampler.needs
        if others or self.replica.codes.size or needs.isdisjoint({"log_density", "gradient"}):
            return self.replica.bind(self.replica.density.total())()
        if "gradient" not in needs:
            return target.function()(address_of(target.position))
        value, gradient = target.log_density_and_gradient(target.position)
        return value if np.isfinite(gradient).all() else -np.inf

    def advance(self, count: int, tune: bool, plan: Array = NO_PLAN) -> None:
        """Run `count` iterations, or fewer if another thread stops or pauses the chain."""
        completed = drive(self.sweep.address, self.stream, self.control, count, tune, plan)
        raise_failure()
        if not completed:
            names = ", ".join(dict.fromkeys(block.name for block in self.sweep.blocks))
            raise RuntimeError(f"A compiled step ({names}) raised the exception above, or did not return OK.")
