"""What a run was asked to do: the arguments of `sample` that decide its draws, checked."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ppl.engine.assignment import assign, space_for, without_summed
from ppl.engine.chain import Chain
from ppl.engine.initialize import start_chain
from ppl.engine.learning.choice import learning_space
from ppl.engine.learning.pilot import Learnt, approach, learn_sites
from ppl.engine.learning.trial import declared_suffices
from ppl.engine.sampler import Assigned, SamplerSpec
from ppl.lowering.density import Density, density_of
from ppl.modeling.joint import Model
from ppl.modeling.rewrites.summing.marginal import Marginal, summed_out
from ppl.native.memory import Array
from ppl.native.random import child

T = TypeVar("T")
MAX_COUNT = 2**62  # A chain counts in 64 bits.
SHORTEST_STAGE = 140
"""Iterations that suffice to tune on nearly independent Gaussians."""
SETTLING = 50
"""Iterations in which the other variables settle to the `init` of those that are summed out."""


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """All that another process needs to make any chain of the run."""

    model: Model
    assigned: Sequence[Assigned]
    chains: int
    seed: int
    inits: Sequence[Mapping[str, Array]]
    """One for all chains, or one for each."""
    warmup: int | None
    thin: int
    keep: Mapping[str, int]
    """Each stored name, with its further thinning."""
    average: tuple[str, ...]
    save_warmup: bool
    learnt: Learnt | None = None
    """What the pilot chain has found of the coordinates."""

    @property
    def base(self) -> int:
        """The least further thinning: that of the posterior group and of the statistics."""
        return min(self.keep.values(), default=1)

    @functools.cached_property
    def summed(self) -> frozenset[str]:
        """The latent variables that are in no block: they are summed out, and drawn afresh for each kept draw."""
        return frozenset(self.model.latents).difference(*(names for names, _ in self.assigned))

    @property
    def marginal(self) -> Marginal:
        """The model caches it. The job must not, since it is pickled for executors."""
        return summed_out(self.model, self.summed)

    @property
    def approximate(self) -> bool:
        return any(sampler.approximate for _, sampler in self.assigned)

    @property
    def declared(self) -> Density:
        """With no learnt coordinates."""
        return density_of(space_for(self.marginal.model, self.assigned))

    @property
    def density(self) -> Density:
        """With no warm-up, nothing is learnt. A trial may also have found that the declared form suffices."""
        if self.warmup == 0 or (self.learnt is not None and not self.learnt.sites):
            return self.declared
        return density_of(learning_space(self.marginal.model, self.assigned))

    def learn(self) -> Learnt | None:
        """None if there is nothing to learn. The seed is no chain's own, and is the same for any number of chains."""
        seed, init = np.random.SeedSequence(self.seed, spawn_key=(MAX_COUNT,)), self.inits[0]
        if self.warmup != 0 and self._started(
            lambda given: declared_suffices(self.declared, self.assigned, seed, given), seed, init
        ):
            return Learnt({}, needs_approach=False, is_easy=True)
        if not self.density.space.effect_gradients:
            return None
        return self._started(lambda given: learn_sites(self.density, seed, given), seed, init)

    def first_stage(self, asked: int) -> int:
        """The length of the first stage of a warm-up that the run chooses, given what the samplers ask for.

        A pilot that found the posterior easy counts towards it, if it was made with the run's own samplers.
        """
        if self.learnt and self.learnt.is_easy and [*self.assigned] == [*assign(self.marginal.model, None)]:
            return max(asked // 2, min(asked, SHORTEST_STAGE))
        return asked

    def chain(self, density: Density, index: int, threads: int = 1, restored: bool = False) -> Chain:
        """A chain at its start. If a stored state is about to be `restored` into it, any start will do."""
        seed = np.random.SeedSequence(self.seed, spawn_key=(index,))
        # With no warm-up (a quench), every field starts as noise.
        turn = None if restored or self.warmup == 0 else index
        given, sites = self.inits[index % len(self.inits)], self.learnt.sites if self.learnt else None

        def start(values: Mapping[str, Array]) -> Chain:
            return start_chain(density, self.assigned, seed, values, threads, turn, sites)

        if self.learnt and self.learnt.needs_approach and not given:
            with contextlib.suppress(
                ValueError
            ):  # A value may have been rounded onto the edge of its support.
                return start(approach(density, child(seed, 4)))
        return self._started(start, seed, given)

    def _started(
        self,
        start: Callable[[Mapping[str, Array]], T],
        seed: np.random.SeedSequence,
        given: Mapping[str, Array],
    ) -> T:
        """`start` of some given values, none of which is of a variable that is summed out."""
        if self.summed.isdisjoint(given):
            try:
                return start(given)
            except ValueError:
                if not self.summed:
                    raise
        return start(self._unsummed_start(seed, given))

    def _unsummed_start(self, seed: np.random.SeedSequence, given: Mapping[str, Array]) -> dict[str, Array]:
        """Values of the other variables that suit the summed ones' `init`. An error names the user's own terms."""
        joint = density_of(space_for(self.model, self.assigned))
        chain = start_chain(joint, self.assigned, child(seed, 3), given)
        if len(given) < len(self.model.latents):
            chain.warm_up(SETTLING)
        values = chain.replica.user_values() | dict(given)
        return {name: value for name, value in values.items() if name not in self.summed}


def checked_job(
    model: Model,
    sampler: SamplerSpec,
    chains: Any,
    seed: Any,
    warmup: Any,
    keep: Any,
    init: Any = None,
    thin: Any = 1,
    average: Any = None,
    save_warmup: Any = False,
) -> Job:
    """The job for these arguments of `sample`. Every verb that fits a model makes its jobs here."""
    chains = checked_count(chains, "chains")
    return Job(
        model,
        without_summed(model, sampler, assign(model, sampler)),
        chains,
        checked_seed(seed),
        checked_inits(model, init, chains),
        None if warmup is None else checked_count(warmup, "warmup", 0),
        checked_count(thin, "thin"),
        *checked_selection(model, keep, average),
        checked_flag(save_warmup, "save_warmup"),
    )


def require_model(model: Any, verb: str) -> Model:
    if isinstance(model, Model):
        return model
    if callable(model):
        name = getattr(model, "__name__", "model")
        advice = "Call it" if hasattr(model, "builds_model") else "Mark it with @ppl.model, and call it"
        raise TypeError(
            f"{verb} takes a model, but {name} is a function. {advice} with its data: ppl.{verb}({name}(...))."
        )
    raise TypeError(f"{verb} takes what a @ppl.model function returns, not {type(model).__name__}.")


def checked_model(given: Any, verb: str = "sample") -> Model:
    """A model with its data, and with something to infer."""
    model = require_model(given, verb)
    model.require_data(verb)
    if not model.latents:
        raise ValueError(
            f"The model {model.name} has no latent variable to {verb}. Declare a ppl.prior or a ppl.field."
        )
    return model


def checked_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        hint = f" Write {int(value):_}." if isinstance(value, float) and value.is_integer() else ""
        raise TypeError(f"{name} must be a whole number, not {value!r}.{hint}")
    if not least <= value < MAX_COUNT:
        rule = f"at least {least}" if value < least else "below 2**62"
        raise ValueError(f"{name} must be {rule}, not {value}.")
    return int(value)


def checked_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_executor(executor: Any) -> None:
    if executor is not None and not isinstance(executor, futures.Executor):
        hint = " Pass client.get_executor()." if hasattr(executor, "get_executor") else ""
        raise TypeError(f"executor must be a concurrent.futures.Executor, not {executor!r}.{hint}")


def checked_seed(seed: Any) -> int:
    """The whole number that a seed stands for: a fresh one for None, and the next from a Generator."""
    if isinstance(seed, np.random.SeedSequence) or seed is None:
        seed = np.random.default_rng(seed)
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(2**63))
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer):
        raise TypeError(
            f"seed must be one whole number, a Generator or None, not {seed!r}. It serves all the chains."
        )
    if seed < 0:
        raise ValueError(f"seed must not be negative, but is {seed}.")
    return int(seed)


def checked_inits(model: Model, init: Any, chains: int) -> list[dict[str, Array]]:
    if init is None or isinstance(init, Mapping):
        return [model.given(init or {}, "init")]
    if not isinstance(init, list | tuple):
        raise TypeError(
            f"init must be a dict from names to values, or a list with one for each chain, not {init!r}."
        )
    if len(init) != chains:
        raise ValueError(f"init has {len(init)} entries for {chains} chains. Give one dict, or one for each.")
    return [model.given({} if own is None else own, f"init[{k}]") for k, own in enumerate(init)]


def checked_selection(model: Model, keep: Any, average: Any) -> tuple[dict[str, int], tuple[str, ...]]:
    """The names to keep, with their further thinning, and those to average, in the model's order."""
    recorded = model.recordable
    if isinstance(average, Mapping):
        raise TypeError("average takes a list of names. Only keep takes a dict, of thinnings.")
    averaged = {model.lookup(name, recorded, "average").name for name in _names(average, "average")}
    wanted = {name: 1 for name in recorded if name not in averaged} if keep is None else {}
    for name in _names(keep, "keep"):
        model.lookup(name, recorded, "keep")
        wanted[name] = checked_count(keep[name], f"keep[{name!r}]") if isinstance(keep, Mapping) else 1
    return {n: wanted[n] for n in recorded if n in wanted}, tuple(n for n in recorded if n in averaged)


def _names(names: Any, where: str) -> list[str]:
    if names is None:
        return []
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in listed:
        if not isinstance(name, str):
            raise TypeError(f"{where} takes the names of variables, as text, not {name!r}.")
    return listed
