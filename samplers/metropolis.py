"""Metropolis-Hastings with the user's own proposal (Hastings, 1970)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import plugin
from ppl.plugin import Array, Kernel, Sampler, State, Target
from ppl.plugin.lowlevel import aligned
from ppl.plugin.proposals import (
    Proposal,
    checked_proposal,
    compile_proposal,
    proposal_kinds,
    proposal_table,
    propose,
)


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

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        state = {"position": position, "candidate": aligned(target.dim), "log_density": 0.0}
        if hasattr(self.proposal, "indptr"):
            return {**state, **proposal_table(target, self.proposal)}
        return {**state, "proposal": compile_proposal(target, self.proposal)}

    def kernel(self, target: Target, state: State) -> Kernel:
        return _step if "proposal" in state else _step_by_table

    def __repr__(self) -> str:
        proposal: Any = self.proposal
        if hasattr(proposal, "indptr"):
            return f"Metropolis(a matrix on {proposal.shape[0]} states)"
        return f"Metropolis({getattr(proposal, '__name__', proposal)})"


def _step(state: Any, target: Any, rng: Any) -> int:
    return _decide(state, target, rng, propose(state.proposal, rng, state.candidate))


def _step_by_table(state: Any, target: Any, rng: Any) -> int:
    row, chance = int(state.position[0] - state.lowest), plugin.uniform(rng)
    first, last = state.starts[row], state.starts[row + 1] - 1
    while first < last:  # The row's last move also takes what rounding left over.
        middle = (first + last) // 2
        first, last = (first, middle) if chance < state.cumulative[middle] else (middle + 1, last)
    state.candidate[0] = state.lowest + state.ends[first]
    return _decide(state, target, rng, state.ratios[first])


@plugin.inline
def _decide(state: Any, target: Any, rng: Any, log_hastings: float) -> int:
    if target.changed:
        state.log_density = plugin.log_density(target, state.position)
    log_density = plugin.log_density(target, state.candidate) if log_hastings > -math.inf else -math.inf
    log_ratio = log_density - state.log_density + log_hastings
    # A pole of the density has no mass, and a chain that rounded onto it would never leave.
    state.acceptance_rate = math.exp(min(log_ratio, 0.0)) if abs(log_density) < math.inf else 0.0
    state.accepted = plugin.uniform(rng) < state.acceptance_rate
    if state.accepted:
        state.log_density = log_density
        for i in range(target.dim):
            state.position[i] = state.candidate[i]
    return plugin.OK
