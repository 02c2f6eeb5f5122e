"""Single-site Metropolis: each site in turn is offered one of its other values."""

from dataclasses import dataclass

from ppl.plugin import Pairwise, Sampler
from ppl.samplers.discrete.chances import METROPOLIS
from ppl.samplers.discrete.conditionals import Conditionals
from ppl.samplers.discrete.local import local_move, require_free_total
from ppl.samplers.discrete.moves import Move, PairwiseSampler


@dataclass(frozen=True)
class SingleSite(PairwiseSampler):
    """One sweep an iteration. No move is ever certain, which keeps a sweep in fixed order ergodic."""

    handles = frozenset({"field", "finite"})

    def moves(self, form: Pairwise) -> list[Move]:
        require_free_total(form)
        return [local_move(form, METROPOLIS)]

    def general(self) -> Sampler:
        return Conditionals(metropolis=True)
