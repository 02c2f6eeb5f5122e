"""Steps that subdivide where the density is too stiff for them.

This is WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu, 2025). A step that changes the energy by more than a tolerance is
made again in 2, 4, ... parts. That is reversible only if the step back would take as many parts. Where it would not,
the trajectory ends as at a U-turn. So every step of a tree is the same from either end, and the draws stay exact.
"""

import math

from ppl.plugin import Target, inline, jit
from ppl.plugin.lowlevel import VECTOR_WIDTH
from ppl.plugin.lowlevel import load_vector as load
from ppl.plugin.lowlevel import store_vector as store
from ppl.samplers.nuts import integrator
from ppl.samplers.nuts.integrator import Point, row
from ppl.samplers.nuts.state import NUTSState, Tuning

MOST_HALVINGS = 6
BACK, BACK_MOMENTUM, BACK_AHEAD, BACK_GRADIENT, FIRST_FREE = (integrator.FIRST_FREE + k for k in range(5))
"""Rows of the state's workspace, for the reverse step that checks reversibility."""


@inline
def is_too_coarse(tuning: Tuning, change: float) -> bool:
    """Whether a change of energy calls for smaller steps. An infinite one, as at a wall, would only recur."""
    return tuning.tolerance < abs(change) < math.inf


@inline
def _scale_kick(state: NUTSState, point: Point, out: int, factor: float) -> None:
    """The momentum ahead of a point, after a kick that is `factor` times as long."""
    _, momentum, ahead = point
    for i in range(0, state.width, VECTOR_WIDTH):
        store(out, i, load(momentum, i) + factor * (load(ahead, i) - load(momentum, i)))


@jit
def _in_parts(
    state: NUTSState,
    tuning: Tuning,
    target: Target,
    sign: float,
    turn: float,
    halvings: int,
    start: Point,
    end: Point,
    gradient: int,
) -> tuple[float, float]:
    """One leapfrog step, made in 2**halvings parts. Returns the log-density and the energy at its end.

    `sign` is the direction in time in which `start` was reached. A `turn` of 1 goes on, and -1 goes back.
    """
    step_size, kick = state.step_size, state.kick
    integrator.set_step(state, step_size / (1 << halvings), tuning.frequency)
    _scale_kick(state, start, end[2], turn * state.kick / kick)
    here, density, energy = (start[0], start[1], end[2]), 0.0, 0.0
    for _ in range(1 << halvings):
        if abs(energy) < math.inf:
            density, energy = integrator.leapfrog(state, tuning, target, turn * sign, here, end, gradient)
            here = end
    _scale_kick(state, end, end[2], kick / state.kick)
    integrator.set_step(state, step_size, tuning.frequency)
    return density, energy


@jit
def subdivided(
    state: NUTSState,
    tuning: Tuning,
    target: Target,
    sign: float,
    start: Point,
    end: Point,
    gradient: int,
    start_energy: float,
) -> tuple[float, float, bool]:
    """Make again a step that was too coarse. Returns the log-density, the energy, and whether it is reversible."""
    halvings, density, energy = 0, 0.0, 0.0
    while halvings == 0 or (halvings < MOST_HALVINGS and is_too_coarse(tuning, energy - start_energy)):
        halvings += 1
        density, energy = _in_parts(state, tuning, target, sign, 1.0, halvings, start, end, gradient)
    back = row(state, BACK), row(state, BACK_MOMENTUM), row(state, BACK_AHEAD)
    for fewer in range(halvings):
        found = _in_parts(state, tuning, target, sign, -1.0, fewer, end, back, row(state, BACK_GRADIENT))
        if not is_too_coarse(tuning, found[1] - energy):
            return density, energy, False
    return density, energy, True
