"""A field sampler as a list of moves, each compiled once and called by its address."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import types

from ppl.plugin import OK, Array, Pairwise, Record, Sampler, State, Target, pairwise, refresh_form
from ppl.plugin.lowlevel import Control, RecordType, Team, c_function, call, pointer

CHAIN = {
    "tune": False,
    "threads": 1,
    "control": Control(),
    "gain": 0.0,  # What the moves of this step have added to the log-density.
    "tuned": 0,  # Cluster sweeps made in warm-up, and what they learnt:
    "reach": 0.0,
    "clusters": 1.0,
    "visits": 0.0,
}


class Move:
    """A function `(work, x, chain, rng)` that returns OK, with its `work`: tables and scratch.

    All of `work` can be rebuilt from the form. What a chain learns goes in `chain`, which is plain data.
    """

    def __init__(
        self, name: str, function: Callable[..., int], work: dict[str, Any], counts_gain: bool = False
    ) -> None:
        self.name, self.counts_gain = name, counts_gain
        self.work = Record({"code": 0} | work)
        self.work["code"] = c_function(function, _signature(self.work))
        self.address = self.work.address


def _signature(work: Record) -> Any:
    codes, stream = types.CPointer(types.uint8), types.CPointer(types.uint64)
    return types.int64(RecordType(work.layout), codes, RecordType(Record(CHAIN).layout), stream)


class PairwiseSampler(Sampler):
    """The base of the field samplers. A subclass says which `moves` make a sweep.

    The state's "log_density_change" is what the last step added to the log-density, or NaN if a move does not count it.
    """

    handles = frozenset({"field"})
    needs = frozenset[str]()
    provides = frozenset({"log_density_change", "valid_position"})
    joint = False

    def moves(self, form: Pairwise) -> list[Move]:
        """Raises ValueError, to follow "cannot move x:", if the form does not suit this sampler."""
        raise NotImplementedError

    def general(self) -> Sampler | None:
        """The sampler to use when there is no pairwise form. None refuses."""
        return None

    def suits(self, form: Pairwise) -> bool:
        """False sends even a field that has this form to the `general` sampler."""
        return True

    def start(
        self,
        form: Pairwise,
        position: Array,
        rng: np.random.Generator,
        threads: int = 1,
        control: Control | None = None,
    ) -> State:
        """The first state, from a form and the flat array of codes to update in place."""
        moves = self.moves(form)
        for work in (move.work for move in dict.fromkeys(moves) if "team" in move.work):
            work["team"] = Team(min(threads, len(work["jobs"])))
        return {
            "position": position,
            "moves": moves,
            "form": {name: form.state()[name] for name in ("refresh", "out")},
            "chain": CHAIN | {"threads": threads, "control": control or Control()},
            "counts_gain": all(move.counts_gain for move in moves),
            "log_density_change": math.nan,
        }

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        form = pairwise(target)
        if (form is None or not self.suits(form)) and (general := self.general()) is not None:
            return general.init(target, position, rng)
        try:
            if form is None:
                raise ValueError("its log-density is not a sum over sites and pairs. Use 'gibbs'.")
            return self.start(form, position, rng, target.threads, target.control)
        except ValueError as error:
            names = ", ".join(map(repr, target.names))
            raise ValueError(f"{type(self).__name__} cannot move {names}: {error}") from None

    def kernel(self, target: Any, state: State) -> Callable[..., int] | None:
        general = None if "moves" in state else self.general()
        return make_moves if general is None else general.kernel(target, state)

    def warmup(self, target: Target) -> int:
        return 200

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> dict[str, Any]:
        general = None if "moves" in states[0] else self.general()
        if general is not None:
            return dict(general.report(targets, states))
        return {"path": " + ".join(dict.fromkeys(move.name for move in states[0]["moves"]))}


def make_moves(state: Any, target: Any, rng: Any) -> int:
    chain = state.chain
    if target.changed:
        refresh_form(state.form, state.position)
    chain.tune, chain.gain = target.tune, 0.0
    for move in state.moves:
        if call(pointer(move, np.int64)[0], (move, state.position, chain, rng)) != OK:
            return 0
    state.log_density_change = chain.gain if state.counts_gain else math.nan
    return OK
