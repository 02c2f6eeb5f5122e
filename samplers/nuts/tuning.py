"""What a chain tunes by itself after each warm-up transition: its step size and, at first, its scales."""

import math
from typing import Any

import numpy as np

from ppl.plugin import OK, Stream, inline, jit
from ppl.plugin.lowlevel import address, pointer
from ppl.samplers.adaptation.history import remember
from ppl.samplers.nuts import integrator
from ppl.samplers.nuts.integrator import GRADIENT, SCALE, row
from ppl.samplers.nuts.tree import transition

LONGEST_STEP = 1.2
"""In radians of the typical oscillation. Three such steps pass the U-turn, and longer ones gain nothing."""
OVERSHOOT = 0.3
"""How far the tuned log step may pass that limit, so that noise does not pull its average below it."""
LARGE_ERROR = 3.0
"""An energy error that a Gaussian all but never gives: a sign of regions too stiff for the step."""
PATIENCE, MOST_REPEATS = 5, 30
"""A travelling chain repeats its transition until this many bring no gain, or for this many in all."""
REACH = 2.0
"""A scale grows to at most this times the distance covered: a straight tail says nothing of where it ends."""
TRAIL = 5
"""How many of its latest points a travelling chain takes its scales from."""
SETTLING = 8
"""Iterations of a window after which the log step starts to be averaged."""


@jit
def _tune_scales(state: Any, target: Any) -> None:
    """The diagonal Fisher estimate, from the last few moves alone: earlier gradients may be vastly larger."""
    scale, gradient = pointer(row(state, SCALE), np.float64), pointer(row(state, GRADIENT), np.float64)
    trail, newest = state.trail, state.moves % TRAIL
    if state.moves and state.energy_error == 0:  # The chain did not move.
        return
    state.moves += 1
    count = min(state.moves, TRAIL)
    for i in range(target.dim):
        moves = changes = 0.0
        trail[newest, 0, i], trail[newest, 1, i] = state.position[i], gradient[i]
        for k in range(count):
            moves += (trail[k, 0, i] - state.position[i]) ** 2
            changes += (trail[k, 1, i] - gradient[i]) ** 2
        if count == 1:
            scale[i] = 1 / math.sqrt(max(abs(gradient[i]), 0.1))
        elif moves > 0 and moves + changes < math.inf:
            scale[i] = min(
                math.sqrt(math.sqrt(moves / changes)), max(scale[i], REACH * math.sqrt(moves / count))
            )


@jit
def _tune_step(state: Any) -> None:
    """Stochastic approximation on the log step, with Polyak's averaging."""
    state.tuned += 1
    miss = state.acceptance_rate - state.target_accept
    if state.travelling:
        state.log_step += 1.2 * miss
    else:
        state.large_errors += state.tuned > SETTLING and state.max_energy_error > LARGE_ERROR
        state.log_step += 1.5 * miss / (state.tuned + 1) ** 0.6
    state.log_step = max(-200.0, min(state.log_step, math.log(state.longest_step) + OVERSHOOT))
    state.mean_log_step += (state.log_step - state.mean_log_step) / max(1, state.tuned - SETTLING)


@inline
def _still_climbing(state: Any) -> bool:
    state.patience -= 1
    if state.log_density > state.highest + 1:
        state.highest, state.patience = state.log_density, PATIENCE
    return state.patience > 0  # type: ignore[no-any-return]


def nuts(state: Any, target: Any, rng: Stream) -> int:
    if target.changed:
        state.log_density = integrator.evaluate_at(target, address(state.position), row(state, GRADIENT))
    travelling = target.tune and state.travelling
    for _ in range(MOST_REPEATS):
        if travelling:
            _tune_scales(state, target)
        step_size = min(math.exp(state.log_step), state.longest_step) if target.tune else state.final_step
        if step_size != state.step_size:
            integrator.set_step(state, step_size)
        transition(state, target, rng)
        if not target.tune:
            return OK
        _tune_step(state)
        if not (travelling and _still_climbing(state)):
            break
    remember(state, row(state, GRADIENT))
    return OK
