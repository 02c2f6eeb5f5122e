"""What a chain tunes by itself after each warm-up transition: its step size and, at first, its scales."""

import math
from typing import Any

import numpy as np

from ppl.plugin import OK, Stream, address, jit, pointer
from ppl.samplers.continuous.history import remember
from ppl.samplers.nuts import integrator
from ppl.samplers.nuts.integrator import GRADIENT, SCALE, row
from ppl.samplers.nuts.tree import transition

LONGEST_STEP = 1.2
"""In radians of the typical oscillation. Three such steps pass the U-turn, and longer ones gain nothing."""
OVERSHOOT = 0.3
"""How far the tuned log step may pass that limit, so that noise does not pull its average below it."""
DIVERGENCE_PENALTY = 2.0
SETTLING = 8
"""Iterations of a window after which the log step starts to be averaged."""


@jit
def _tune_scales(state: Any, target: Any) -> None:
    """The diagonal Fisher estimate, from moments that forget quickly because the chain is still travelling."""
    scale, gradient = pointer(row(state, SCALE), np.float64), pointer(row(state, GRADIENT), np.float64)
    moments, share = state.moments, max(1 / (state.tuned + 1), 0.25)
    for i in range(target.dim):
        move, change = state.position[i] - moments[0, i], gradient[i] - moments[1, i]
        moments[0, i] += share * move
        moments[1, i] += share * change
        moments[2, i] = (1 - share) * (moments[2, i] + share * move * move)
        moments[3, i] = (1 - share) * (moments[3, i] + share * change * change)
        variance = (
            math.sqrt(moments[2, i] / moments[3, i]) if state.tuned else 1 / max(abs(gradient[i]), 1e-2)
        )
        if 0 < variance < math.inf:
            scale[i] = math.sqrt(variance)


@jit
def _tune_step(state: Any) -> None:
    """Stochastic approximation on the log step, with Polyak's averaging."""
    state.tuned += 1
    miss = state.acceptance_rate - state.target_accept
    if state.scaling:
        state.log_step += 1.2 * miss
    else:
        miss -= DIVERGENCE_PENALTY * (1 - state.target_accept) * state.diverging
        state.log_step += 1.5 * miss / (state.tuned + 1) ** 0.6
    state.log_step = max(-200.0, min(state.log_step, math.log(state.longest_step) + OVERSHOOT))
    state.mean_log_step += (state.log_step - state.mean_log_step) / max(1, state.tuned - SETTLING)


def nuts(state: Any, target: Any, rng: Stream) -> int:
    if target.changed:
        state.log_density = integrator.evaluate_at(target, address(state.position), row(state, GRADIENT))
    if target.tune and state.scaling:
        _tune_scales(state, target)
    step_size = min(math.exp(state.log_step), state.longest_step) if target.tune else state.final_step
    if step_size != state.step_size:
        integrator.set_step(state, step_size)
    transition(state, target, rng)
    if target.tune:
        _tune_step(state)
        remember(state, row(state, GRADIENT))
    return OK
