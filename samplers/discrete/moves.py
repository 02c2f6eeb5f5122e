"""A discrete sampler is a sweep of moves: ordinary kernels, chosen to suit the structure of its block."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ppl import plugin
from ppl.plugin import Array, Kernel, Pairwise, Record, Sampler, State, Stream, Sweep, Target, Workspace
from ppl.plugin.copies import independent_copies
from ppl.plugin.discrete import FormUpdate
from ppl.samplers.discrete.neighbours import Adjacency, edges_by_site

T = TypeVar("T")


class Unsuitable(ValueError):
    """Why a sampler cannot move a block. The message follows "cannot move 'x':"."""


class Structure:
    """What is known of one chain's block. The costly parts are worked out when a move first asks for them."""

    def __init__(self, target: Target) -> None:
        self.target, self.position = target, target.position

    @functools.cached_property
    def _form(self) -> Pairwise | None:
        return plugin.pairwise(self.target)

    @property
    def copies(self) -> int:
        """How many equal stretches of each variable are independent of one another."""
        return independent_copies(self.target)

    @property
    def is_pairwise(self) -> bool:
        return self._form is not None

    @property
    def has_one_table(self) -> bool:
        """Whether it has site terms, one table of pair terms that forbids nothing, and no more."""
        form = self._form
        return bool(form and len(form.tables) == 1 and not form.has_total and np.isfinite(form.tables).all())

    @property
    def update(self) -> FormUpdate:
        """What keeps the pairwise form up to date, if any move has asked for that."""
        form = vars(self).get("_form")
        return FormUpdate(refresh=form.refresh if form else None, out=form.out if form else np.zeros(0))

    @property
    def form(self) -> Pairwise:
        if self._form is None:
            raise Unsuitable("its log-density is not a sum over sites and pairs. Use 'gibbs'.")
        return self._form

    def shared(self, build: Callable[..., T], *arguments: Any) -> T:
        """`build(*arguments)`, once for all chains. The arguments must follow from the form's fixed arrays."""
        if build not in self.form.shared:
            self.form.shared[build] = build(*arguments)
        return self.form.shared[build]  # type: ignore[no-any-return]

    @functools.cached_property
    def adjacency(self) -> Adjacency:
        fixed = self.shared(edges_by_site, self.form)
        return Adjacency(form=self.form.state(), scaled=np.zeros_like(fixed["tables"]), **fixed)


class MoveState(Record):
    """The state of a move that learns nothing is also a `Workspace`, so that checkpoints leave it out."""

    position: Array
    log_density_change: float = math.nan


class _Discrete(Sampler):
    handles = frozenset({"field"})
    needs = frozenset[str]()
    provides = frozenset({"log_density_change", "valid_position"})
    joint = False


@dataclass(frozen=True)
class Move(_Discrete):
    """A kernel with its first state, for one chain. `summary` makes its part of the report."""

    name: str
    function: Kernel
    state: MoveState
    summary: Callable[[Sequence[Target], Sequence[State]], dict[str, Any]] | None = None
    needs: frozenset[str] = frozenset()

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> MoveState:
        return self.state

    def kernel(self, target: Target, state: State) -> Kernel:
        return self.function

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> dict[str, Any]:
        return {"path": self.name} | (self.summary(targets, states) if self.summary else {})


class _Change(Workspace):
    value: Array  # The memory of one move's `log_density_change`.


class Moves(MoveState):
    sweep: Sweep
    update: FormUpdate
    changes: list[_Change]


class MoveSampler(_Discrete):
    """The base of the samplers of fields and of finite priors. A subclass says which `moves` make an iteration."""

    def moves(self, block: Structure) -> list[Move]:
        raise NotImplementedError

    def sweep(self, block: Structure) -> Sweep:
        return block.target.fork(*self.moves(block))

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> Moves:
        block = Structure(target)
        try:
            sweep = self.sweep(block).start(rng)
        except Unsuitable as error:
            names = ", ".join(map(repr, target.names))
            raise ValueError(f"{type(self).__name__} cannot move {names}: {error}") from None
        changes = [_Change(value=move.state.cell("log_density_change").reshape(1)) for move in sweep.blocks]
        return Moves(position=position, sweep=sweep, update=block.update, changes=changes)

    def kernel(self, target: Target, state: State) -> Kernel:
        return make_moves

    def warmup(self, target: Target) -> int:
        return 200

    def report(self, targets: Sequence[Target], states: Sequence[Moves]) -> dict[str, Any]:
        reports = plugin.reports([state.sweep for state in states])
        merged: dict[str, Any] = {}
        for own, report in zip(states[0].sweep.targets, reports):
            prefix = "" if own.names == targets[0].names else f"{own.names[0]}_"
            merged |= {prefix + key: value for key, value in report.items()}
        return merged | {"path": " + ".join(report["path"] for report in reports if report["path"])}


def make_moves(state: Moves, target: Target, rng: Stream) -> int:
    if target.changed:
        plugin.refresh_form(state.update, state.position)
    status = plugin.advance(state.sweep, rng, target.tune, target.changed)
    state.log_density_change = 0.0
    for k in range(len(state.changes)):
        state.log_density_change += state.changes[k].value[0]
    return status
