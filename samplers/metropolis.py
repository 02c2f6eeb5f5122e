"""Metropolis-Hastings with the user's own proposal (Hastings, 1970)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import plugin
from ppl.plugin import Array, Handle, Kernel, Record, Sampler, Stream, Target
from ppl.plugin.lowlevel import aligned
from ppl.plugin.proposals import (
    Proposal,
    ProposalTable,
    checked_proposal,
    compile_proposal,
    proposal_kinds,
    proposal_table,
    propose,
)


class MetropolisState(Record):
    position: Array
    candidate: Array
    log_density: float = 0.0
    accepted: bool = False
    acceptance_rate: float = 0.0


class DistributionState(MetropolisState):
    proposal: Handle


class TableState(MetropolisState):
    table: ProposalTable


@dataclass(frozen=True, eq=False, repr=False)
class Metropolis(Sampler):
    """Moves its block on the user's scale, rejects what falls outside the support, and tunes nothing.

    `proposal` is one of:

    - a distribution of displacements, symmetric or not: `ppl.Uniform(-1, 1)`;
    - a function from the current value to the next one's law: `lambda x: ppl.LogNormal(np.log(x), 1)`;
    - a transition matrix, dense or sparse, over the values of one discrete number.
    """

    proposal: Proposal

    needs = frozenset({"log_density", "user_scale"})
    provides = frozenset({"log_density", "valid_position"})
    stats = {"accepted": bool, "acceptance_rate": float}

    def __post_init__(self) -> None:
        object.__setattr__(self, "proposal", checked_proposal(self.proposal))
        object.__setattr__(self, "handles", proposal_kinds(self.proposal))

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> MetropolisState:
        candidate = aligned(target.dim)
        if hasattr(self.proposal, "indptr"):
            table = proposal_table(target, self.proposal)
            return TableState(position=position, candidate=candidate, table=table)
        proposal = compile_proposal(target, self.proposal)
        return DistributionState(position=position, candidate=candidate, proposal=proposal)

    def kernel(self, target: Target, state: MetropolisState) -> Kernel:
        return _step_by_table if isinstance(state, TableState) else _step

    def __repr__(self) -> str:
        proposal: Any = self.proposal
        if hasattr(proposal, "indptr"):
            return f"Metropolis(a matrix on {proposal.shape[0]} states)"
        return f"Metropolis({getattr(proposal, '__name__', proposal)})"


def _step(state: DistributionState, target: Target, rng: Stream) -> int:
    return _accept_or_reject(state, target, rng, propose(state.proposal, rng, state.candidate))


def _step_by_table(state: TableState, target: Target, rng: Stream) -> int:
    table = state.table
    row, quantile = int(state.position[0] - table.lowest), plugin.uniform(rng)
    first, last = table.starts[row], table.starts[row + 1] - 1
    while first < last:  # Bisection. The row's last move is also taken if its sum was rounded below 1.
        middle = (first + last) // 2
        first, last = (first, middle) if quantile < table.cumulative[middle] else (middle + 1, last)
    state.candidate[0] = table.lowest + table.ends[first]
    return _accept_or_reject(state, target, rng, table.log_ratios[first])


@plugin.inline
def _accept_or_reject(state: MetropolisState, target: Target, rng: Stream, log_hastings: float) -> int:
    if target.changed:
        state.log_density = plugin.log_density(target, state.position)
    log_density = plugin.log_density(target, state.candidate) if log_hastings > -math.inf else -math.inf
    # A pole of the density has no mass, and a chain that rounded onto it would never leave.
    log_ratio = log_density - state.log_density + log_hastings if log_density < math.inf else -math.inf
    state.accepted, state.acceptance_rate = plugin.metropolis(log_ratio, rng)
    if state.accepted:
        state.log_density = log_density
        for i in range(target.dim):
            state.position[i] = state.candidate[i]
    return plugin.OK
