"""The independence sampler (Tierney, 1994), with the prior as its proposal."""

import math
from dataclasses import dataclass

import numpy as np

from ppl.plugin import (
    OK,
    Array,
    Handle,
    Kernel,
    Record,
    Sampler,
    Stream,
    Target,
    inline,
    log_likelihood,
    metropolis,
)
from ppl.plugin.lowlevel import invoke

MOST_PROPOSALS = 32
"""In one iteration, since each evaluates the likelihood. The next iteration goes on with the other events."""


class IndependenceState(Record):
    position: Array
    draw: Handle
    proposal: Array
    events: int
    cursor: int = 0
    prior_acceptance_rate: float = 0.0


@dataclass(frozen=True)
class Independence(Sampler):
    """Proposes each event of a variable anew from its prior, and accepts by the ratio of the likelihoods.

    It crosses any gap between the modes of a prior, but is slow where the data say much. So by default it joins
    another sampler, on each prior that is a mixture. A block of several variables is proposed as a whole.
    """

    handles = frozenset({"continuous", "finite", "integer", "composition"})
    needs = frozenset({"log_likelihood"})
    provides = frozenset({"valid_position"})
    stats = {"prior_acceptance_rate": float}

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> IndependenceState:
        try:
            draw = target.function("prior_draw")
        except ValueError as error:
            raise ValueError(f"Independence needs draws of the prior of {target.names}. {error}") from None
        events = target.parts[0].events if len(target.parts) == 1 else 1
        return IndependenceState(position=position, draw=draw, proposal=position.copy(), events=events)

    def kernel(self, target: Target, state: IndependenceState) -> Kernel:
        return propose_from_prior


def propose_from_prior(state: IndependenceState, target: Target, rng: Stream) -> int:
    position, proposal, size = state.position, state.proposal, target.dim // state.events
    invoke(state.draw, rng, proposal)
    current, count, total = log_likelihood(target, position), min(state.events, MOST_PROPOSALS), 0.0
    for _ in range(count):
        start, state.cursor = state.cursor * size, (state.cursor + 1) % state.events
        finite = _swap(position, proposal, start, size)
        proposed = log_likelihood(target, position) if finite else -math.inf
        accepted, probability = metropolis(proposed - current, rng)
        total += probability
        if accepted:
            current = proposed
        else:
            _swap(position, proposal, start, size)
    state.prior_acceptance_rate = total / count
    return OK


@inline
def _swap(position: Array, proposal: Array, start: int, size: int) -> bool:
    """Returns whether the position's new numbers are finite: a draw can overflow."""
    finite = True
    for i in range(start, start + size):
        position[i], proposal[i] = proposal[i], position[i]
        finite &= math.isfinite(position[i])
    return finite
