"""An iteration of NUTS, and what a chain tunes by itself in warm-up: its step size and, at first, its scales."""

import math

import numpy as np

from ppl.plugin import OK, Stream, Target, inline, jit, random_bits, uniform
from ppl.plugin.lowlevel import address, call, pointer
from ppl.samplers.adaptation.history import remember
from ppl.samplers.adaptation.jumps import confirm, jump
from ppl.samplers.adaptation.metric import REACH
from ppl.samplers.nuts import integrator, quarter, tree
from ppl.samplers.nuts.integrator import GRADIENT, row
from ppl.samplers.nuts.state import NUTSState, Tuning

LONGEST_STEP = 1.2
"""In radians of the typical oscillation. Three such steps pass the U-turn, so longer ones save nothing."""
OVERSHOOT = 0.3
"""How far the tuned log step may pass that limit, so that noise does not pull its average below it."""
LARGE_ERROR = 3.0
"""An energy error that a Gaussian all but never gives: a sign of places too stiff for the step."""
PATIENCE, MOST_REPEATS = 5, 30
"""In the initial transient, an iteration makes transitions until PATIENCE in a row find no higher log-density."""
RECENT = 5
"""How many of its latest points a chain takes its scales from, in the initial transient."""
SETTLING = 8
"""Transitions of a window after which the log step starts to be averaged."""


@jit
def _tune_scales(state: NUTSState, tuning: Tuning, target: Target) -> None:
    """The diagonal Fisher estimate, from the last few moves alone: earlier gradients may be vastly larger."""
    scale, gradient = tuning.scale, pointer(row(state, GRADIENT), np.float64)
    recent, newest = state.recent, state.moves % RECENT
    if state.moves and state.energy_error == 0:  # The chain did not move.
        return
    state.moves += 1
    count = min(state.moves, RECENT)
    for i in range(target.dim):
        moves = changes = 0.0
        recent[newest, 0, i], recent[newest, 1, i] = state.position[i], gradient[i]
        for k in range(count):
            moves += (recent[k, 0, i] - state.position[i]) ** 2
            changes += (recent[k, 1, i] - gradient[i]) ** 2
        if count == 1:
            scale[i] = 1 / math.sqrt(max(abs(gradient[i]), 0.1))
        elif moves > 0 and moves + changes < math.inf:
            scale[i] = min(
                math.sqrt(math.sqrt(moves / changes)), max(scale[i], REACH * math.sqrt(moves / count))
            )


@jit
def _tune_step(state: NUTSState, tuning: Tuning) -> None:
    """Robbins-Monro on the log step, with Polyak's averaging, where Stan has dual averaging."""
    tuning.tuned += 1
    excess = state.acceptance_rate - state.target_accept
    if state.in_transient:
        tuning.log_step += 1.2 * excess
    else:
        tuning.large_errors += tuning.tuned > SETTLING and state.max_energy_error > LARGE_ERROR
        tuning.rejection += (1 - state.acceptance_rate) / state.step_size**2
        tuning.log_step += 1.5 * excess / (tuning.tuned + 1) ** 0.6
    tuning.log_step = max(-200.0, min(tuning.log_step, math.log(tuning.longest_step) + OVERSHOOT))
    tuning.mean_log_step += (tuning.log_step - tuning.mean_log_step) / max(1, tuning.tuned - SETTLING)


@inline
def _still_climbing(state: NUTSState) -> bool:
    state.patience -= 1
    if state.log_density > state.highest + 1:
        state.highest, state.patience = state.log_density, PATIENCE
    return state.patience > 0


@inline
def _refresh(state: NUTSState, target: Target) -> None:
    state.log_density = integrator.evaluate_at(target, address(state.position), row(state, GRADIENT))


def nuts(state: NUTSState, target: Target, rng: Stream) -> int:
    regions, in_transient = state.regions, target.tune and state.in_transient
    if in_transient and state.start_pending:
        state.start_pending = False
        if call(state.starter, (np.int64(random_bits(rng)),)) != OK:
            return 0
        target.changed = True
        in_transient = state.in_transient = not regions.all[0].from_pathfinder
    if target.changed:
        _refresh(state, target)
    if jump(regions, target, rng, state.log_density):
        _refresh(state, target)
    tuning = regions.all[regions.label]
    for _ in range(MOST_REPEATS):
        if in_transient:
            _tune_scales(state, tuning, target)
        step_size = min(math.exp(tuning.log_step), tuning.longest_step) if target.tune else tuning.final_step
        if step_size != state.step_size or len(regions.all) > 1:
            integrator.set_step(state, step_size, tuning.frequency)
        if tuning.tree_share < 1 and not target.tune and uniform(rng) > tuning.tree_share:
            quarter.transition(state, tuning, target, rng)
        else:
            tree.transition(state, tuning, target, rng)
        if target.tune:
            _tune_step(state, tuning)
        if not (in_transient and _still_climbing(state)):
            break
    if not confirm(regions, target, rng):
        _refresh(state, target)
        state.energy, state.energy_error = state.energy - state.energy_error, 0.0
    if target.tune:
        remember(regions.history, state.position, row(state, GRADIENT), state.log_density, regions.label)
    return OK
