"""Single-site samplers, and the table from which every sampler takes its single-site sweep."""

from collections.abc import Callable
from dataclasses import dataclass

from ppl.samplers.discrete.acceptance import HEAT_BATH, METROPOLIS
from ppl.samplers.discrete.conditionals import Conditionals, conditional_sweep
from ppl.samplers.discrete.constraints import require_free_total
from ppl.samplers.discrete.graph_sweeps import binary_sweep, pairwise_sweep
from ppl.samplers.discrete.moves import Move, MoveSampler, Structure
from ppl.samplers.discrete.permutations import permutation
from ppl.samplers.discrete.stencil_sweep import Stencil, stencil_sweep

SWEEPS: tuple[Callable[[Structure, int], Move | None], ...] = (
    stencil_sweep,
    binary_sweep,
    pairwise_sweep,
    conditional_sweep,
)
"""Fastest first. Each takes a block and an acceptance rule, and gives None if it cannot serve them. The last can."""


def local_sweep(block: Structure, rule: int) -> Move:
    return next(filter(None, (sweep(block, rule) for sweep in SWEEPS)))


@dataclass(frozen=True)
class Gibbs(MoveSampler):
    """The heat bath: each site in turn is drawn from its law given all the others (Geman and Geman, 1984).

    Priors whose elements interact also get a Metropolised permutation of their values.
    """

    handles = frozenset({"field", "finite"})
    rule = HEAT_BATH

    def moves(self, block: Structure) -> list[Move]:
        sweep = local_sweep(block, self.rule)
        unconstrained = isinstance(sweep.state, Stencil) and not sweep.state.sweep.constrained
        if not unconstrained and block.is_pairwise:
            require_free_total(block.form)
        of_priors = block.target.parts[0].kind == "finite"
        if of_priors and isinstance(sweep.state, Conditionals) and sweep.state.sites.interacting:
            return [sweep, permutation(block)]
        return [sweep]


@dataclass(frozen=True)
class SingleSite(Gibbs):
    """Metropolis within Gibbs: for each site in turn, one of its other values is proposed."""

    rule = METROPOLIS
