"""One sampler on one case: running it as users do, and stepping it by hand."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.engine.assignment import assign, space_for
from ppl.engine.block import BrokenSampler
from ppl.engine.chain import Chain
from ppl.engine.initialize import start_chain
from ppl.engine.registry import builtin
from ppl.engine.sampler import Sampler
from ppl.engine.sweep import Sweep
from ppl.lowering.density import density_of
from ppl.native.memory import Array
from ppl.runner import sample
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

    @property
    def _spec(self) -> dict[Any, Sampler]:
        """The sampler on trial comes last, so that its state is up to date after an iteration."""
        own = tuple(name for name in self.case.model.latents if name not in self.case.others)
        return {**{name: builtin("slice") for name in self.case.others}, own: self.sampler}

    def declines(self, error: Exception) -> bool:
        """Whether it refused on purpose: with a ValueError that has its name, or for a sampler that it wraps."""
        deliberate = isinstance(error, ValueError) and not isinstance(error, BrokenSampler)
        return deliberate and any(
            text in str(error) for text in (type(self.sampler).__name__, " cannot move ")
        )

    def starts(self, count: int, stream: int = 0) -> list[Values]:
        """Independent, exact draws."""
        rng = np.random.default_rng([self.seed, stream])
        return [self.case.draw(rng) for _ in range(count)]

    def sample(self, stream: int = 0, **options: Any) -> Any:
        """By default, a short run of two chains from one point."""
        seed = np.random.SeedSequence([self.seed, stream, 1])
        defaults: dict[str, Any] = dict(chains=2, draws=40, warmup=SHORT_WARMUP, init=self.starts(1)[0])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SamplingWarning)
            return sample(self.case.model, self._spec, seed=seed, progress=False, **defaults | options)

    def values(self, stream: int = 0, **options: Any) -> dict[str, Array]:
        posterior = self.sample(stream, **options).posterior
        return {name: posterior[name].values for name in self.case.model.latents}

    def _blocks(self) -> tuple[Any, Any]:
        assigned = assign(self.case.model, self._spec)
        return density_of(space_for(self.case.model, assigned)), assigned

    def warmup(self) -> int:
        """As long as the sampler asks for."""
        target = Sweep(*self._blocks()).targets[-1]
        return self.sampler.warmup(target)

    def chain(self) -> Chain:
        """One chain at the end of a short warm-up."""
        start = self.case.model.given(self.starts(1)[0], "init")
        chain = start_chain(*self._blocks(), np.random.SeedSequence(self.seed), start)
        chain.warm_up(SHORT_WARMUP)
        return chain
