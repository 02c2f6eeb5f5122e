"""The heat bath: each site in turn is drawn from its law given all the others."""

from dataclasses import dataclass

from ppl.plugin import Pairwise, Sampler
from ppl.samplers.discrete.chances import HEAT_BATH
from ppl.samplers.discrete.conditionals import Conditionals
from ppl.samplers.discrete.local import local_move, require_free_total
from ppl.samplers.discrete.moves import Move, PairwiseSampler


@dataclass(frozen=True)
class Gibbs(PairwiseSampler):
    """One sweep an iteration, over a field or a prior with finitely many values (Geman and Geman, 1984)."""

    handles = frozenset({"field", "finite"})

    def moves(self, form: Pairwise) -> list[Move]:
        require_free_total(form)
        return [local_move(form, HEAT_BATH)]

    def general(self) -> Sampler:
        return Conditionals()
