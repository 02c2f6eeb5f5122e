"""One sampler on one case: running it as users do, and stepping it by hand."""

import copy
import functools
import warnings
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.engine.assignment import assign, space_for
from ppl.engine.block import BrokenSampler
from ppl.engine.chain import Chain
from ppl.engine.initialize import find_start, start_chain
from ppl.engine.registry import find_sampler
from ppl.engine.sampler import Assigned, Sampler
from ppl.engine.sweep import Sweep
from ppl.lowering.density import density_of
from ppl.native.memory import Array
from ppl.plugin import Wrapper
from ppl.runner import sample
from ppl.runner.job import Job, checked_seed
from ppl.runner.layout import Layout
from ppl.runner.review import groups_of
from ppl.runner.run import Run
from ppl.testing.cases import Case, Values

SHORT_WARMUP = 60
"""For the checks that compare runs exactly, which need no good tuning."""


class Fault(Exception):
    """What a check found wrong, as a sentence."""


@dataclass(frozen=True)
class Trial:
    sampler: Sampler
    case: Case
    seed: int
    draws: int
    level: float
    """The probability with which the statistical check may fail a correct sampler."""

    @functools.cached_property
    def _assigned(self) -> list[Assigned]:
        """The sampler on trial comes last, so that its state is up to date after an iteration."""
        # The engine checks the position after every step of a sampler that does not vouch for it.
        guarded, own = copy.copy(self.sampler), self.case.own
        vars(guarded)["provides"] = self.sampler.provides - {"valid_position"}
        others = {name: choice for name, choice in self.case.others.items() if choice is not None}
        blocks = assign(self.case.model, {**others, own: guarded})
        return sorted(blocks, key=lambda block: block.sampler is guarded)

    def declines(self, error: Exception) -> bool:
        """Whether it refused on purpose: with a ValueError that has its name, or for a sampler that it wraps."""
        signs, sampler = [type(self.sampler).__name__, " cannot move ", " can move "], self.sampler
        while isinstance(sampler, Wrapper):
            sampler = find_sampler(sampler.sampler)
            signs.append(type(sampler).__name__)
        deliberate = isinstance(error, ValueError) and not isinstance(error, BrokenSampler)
        return deliberate and any(sign in str(error) for sign in signs)

    def starts(self, count: int, stream: int = 0) -> list[Values]:
        """Independent, exact draws."""
        draws = self.case.draw(np.random.default_rng([self.seed, stream]), count)
        return [{name: values[k] for name, values in draws.items()} for k in range(count)]

    @functools.cached_property
    def start(self) -> Values:
        return self.starts(1)[0]

    def sample(self, stream: int = 0, **options: Any) -> Any:
        """By default, a short run of two chains from one point."""
        seed = np.random.SeedSequence([self.seed, stream, 1])
        defaults: dict[str, Any] = dict(chains=2, draws=40, warmup=SHORT_WARMUP, init=self.start)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SamplingWarning)
            return sample(
                self.case.model, dict(self._assigned), seed=seed, progress=False, **defaults | options
            )

    def values(self, stream: int = 0, **options: Any) -> dict[str, Array]:
        posterior = self.sample(stream, **options).posterior
        return {name: posterior[name].values for name in self.case.model.latents}

    def values_after_reset(self, stream: int, starts: list[Values], warmup: int) -> dict[str, Array]:
        """As `values`, but the tuned chains are put back at new exact draws, and discard `warmup` more steps."""
        model, rng = self.case.model, np.random.default_rng([self.seed, stream, 3])
        inits, keep = [model.given(start, "init") for start in starts], dict.fromkeys(model.latents, 1)
        job = Job(model, self._assigned, len(starts), checked_seed(rng), inits, warmup, 1, keep, (), False)
        with closing(Run(Layout(job), warmup + self.draws, None, None, None, False)) as run:
            run.warm_up()
            for chain, start in zip(run.chains, self.starts(len(starts), stream + 1)):
                find_start(chain.replica, model.given(start, "init"), rng, lambda: 0.0)
                for target in chain.sweep.targets:
                    target.changed = True
            run.draw(warmup + self.draws)
        return {name: x[:, warmup:] for name, x in groups_of(run, warmup + self.draws)["posterior"].items()}

    def _blocks(self) -> tuple[Any, Any]:
        return density_of(space_for(self.case.model, self._assigned)), self._assigned

    def warmup(self) -> int:
        """As long as the sampler asks for."""
        target = Sweep(*self._blocks()).targets[-1]
        return target.sampler.warmup(target)

    def chain(self) -> Chain:
        """One chain at the end of a short warm-up."""
        start = self.case.model.given(self.start, "init")
        chain = start_chain(*self._blocks(), np.random.SeedSequence(self.seed), start)
        chain.warm_up(SHORT_WARMUP)
        return chain
