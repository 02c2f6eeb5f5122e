"""What a sampler is: settings in a frozen dataclass, state in plain data, and a step between states."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from ppl.native.memory import Array

if TYPE_CHECKING:
    from ppl.engine.target import Target
    from ppl.lowering.replica import Replica
    from ppl.modeling.joint import Model

State: TypeAlias = Any
"""A dict, or an instance of the sampler's own subclass of `Record`."""
Kernel: TypeAlias = Callable[[Any, Any, Any], int]
SamplerSpec: TypeAlias = "str | Sampler | Mapping[Any, str | Sampler] | None"

KINDS = frozenset({"continuous", "finite", "integer", "composition", "field", "spin"})
"""A discrete prior is "finite" with few values, "integer" with more, and a "composition" if it is a vector event.
A "field" is discrete. A continuous field is of both the kinds "continuous" and "spin", and either will do."""
NEEDS = frozenset({"log_density", "gradient", "log_likelihood", "user_scale", "normaliser"})
PROVIDES = frozenset({"log_density", "log_density_change", "valid_position"})


class Companions(NamedTuple):
    """Further replicas of the model that a sampler moves, whose kept energies and derived quantities are stored."""

    group: str
    """The group of the result that holds them."""
    axis: Mapping[str, Array]
    """The name of the dimension that runs over the replicas, with its labels. Empty for a single replica."""
    energy: str
    """The energy in which their densities differ from the model's. It is stored whether it is kept or not."""


class Sampler:
    """The base of every sampler. Write `init`, and either `step` in Python or `kernel` for Numba.

    One object serves all chains at once, so it holds settings only; whatever changes is in the state.
    """

    handles: Set[str] = frozenset({"continuous"})
    """The kinds of variable that it can move, from KINDS."""

    needs: Set[str] = frozenset({"log_density"})
    """From NEEDS. "log_density", "gradient" and "log_likelihood" are compiled for a kernel only if named here.
    "user_scale" leaves the block untransformed: the density is -inf outside the support.
    "normaliser" promises to account for a field's Z where that depends on the block."""

    provides: Set[str] = frozenset()
    """From PROVIDES: promises of a kernel, each of which saves the engine some work after every step.
    "log_density": the state's float of that name is the target's log-density at the position.
    "log_density_change": the state's float of that name is what the step added to it, or NaN if unknown.
    "valid_position": the position is finite, and a discrete variable's is one of its values."""

    stats: Mapping[str, type] = {}
    """What each step reports, as float, int or bool. A kernel reports by setting these fields of its state."""

    joint: bool = True
    """Whether a field may share a block with other variables. If not, each field gets a block of its own."""

    tempers: bool = False
    """Whether it also moves hotter copies of the model, in which the data count for less."""

    carries: Set[str] = frozenset()
    """State entries besides the position that belong to the chain (a momentum, an ensemble), not to its tuning."""

    approximate: bool = False
    """Whether its draws are from an approximation, and no Markov chain. The result then says so, and nothing is judged
    by R-hat or ESS: the sampler's `report` must warn of a poor fit."""

    def bytes_per_element(self, is_field: bool) -> int:
        """About how much memory one chain's state takes for each element of a variable, for the check before a run."""
        return 0

    def init(self, target: "Target", position: Array, rng: np.random.Generator) -> State:
        """One chain's first state. Its "position" is the block's current value."""
        return {"position": position}

    def step(
        self, target: "Target", state: State, rng: np.random.Generator, tune: bool
    ) -> tuple[State, Mapping[str, Any]]:
        """The next state and its statistics. `tune` is False from the first kept draw on.

        Whatever the state caches about the density is stale when `target.changed` is true.
        """
        raise NotImplementedError(f"{type(self).__name__} must define step or kernel.")

    def kernel(self, target: "Target", state: State) -> Kernel | None:
        """A function `(state, target, rng)` for Numba to compile in place of `step`. It returns OK.

        It changes `state` in place, as attributes. `state.position` is the model's own memory.
        """
        return None

    def warmup(self, target: "Target") -> int:
        """How many iterations its tuning wants, when the run may choose."""
        return 500

    def windows(self, target: "Target", length: int) -> Iterable[int]:
        """After which iterations of a warm-up stage of this length `adapt` is called, besides 0 and the last."""
        return ()

    def adapt(self, targets: Sequence["Target"], states: Sequence[State], done: int, length: int) -> None:
        """Retune the states of all chains in place, after `done` of a warm-up stage's `length` iterations.

        If the chains do not agree by the end of a stage, another follows, from `done = 0`.
        """

    def may_extend(self, targets: Sequence["Target"], states: Sequence[State], done: int) -> bool:
        """Whether a further stage of warm-up is worth its cost, when the chains disagree after `done` iterations."""
        return True

    def report(self, targets: Sequence["Target"], states: Sequence[State]) -> Mapping[str, Any]:
        """Numbers, strings or 1-D arrays about the finished run, for the result's attributes.

        An xarray Dataset becomes a group of the result instead.
        """
        return {}

    def companions(self, model: "Model") -> Companions | None:
        """What to store of its other replicas at each draw, if anything."""
        return None

    def companion_replicas(self, target: "Target", state: State) -> Sequence["Replica"]:
        """One chain's replicas that `companions` describes. They must stay the same objects throughout the run."""
        return ()

    def companion_energies(self, target: "Target", state: State) -> Array | None:
        """The memory (replica, element) in which each step leaves their energies, to save working those out again."""
        return None

    def borrowed_stats(self, target: "Target") -> Mapping[str, Array]:
        """The memory of those of its `stats` that a wrapped sampler reports for it."""
        return {}

    def untransformed(self, names: Sequence[str]) -> Iterable[str]:
        """Which of its variables stay on the user's scale. A sampler that wraps others asks them."""
        return names if "user_scale" in self.needs else ()


class Assigned(NamedTuple):
    """The `names` of a block of variables, and the `sampler` that moves it."""

    names: tuple[str, ...]
    sampler: Sampler
