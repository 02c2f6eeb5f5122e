"""One transition of multinomial NUTS (Hoffman and Gelman, 2014; Betancourt, 2017), without recursion.

The trajectory doubles until it turns. The leaves of each new half are numbered from 0, and a leaf whose
number ends in k binary ones completes k subtrees, which are then checked. Each momentum is written
straight to a row that is not reused until the last check that needs it.
"""

import math

import numpy as np

from ppl import plugin
from ppl.plugin import Stream, Target, inline, jit
from ppl.plugin.lowlevel import VECTOR_WIDTH, address, copy_bytes, sum_vector, trailing_zeros, zero_vector
from ppl.plugin.lowlevel import load_vector as load
from ppl.plugin.lowlevel import store_vector as store
from ppl.samplers.nuts import integrator, subdivision
from ppl.samplers.nuts.integrator import GRADIENT, Point, copy_row, row
from ppl.samplers.nuts.state import NUTSState, Tuning

DIVERGENCE = 1000.0
"""An energy error above this is a divergence."""
GROWING, TURNING, DIVERGING = range(3)

# Each end of the trajectory has a position, a momentum, and the momentum half a step further on.
POSITIONS, MOMENTA, AHEAD = (subdivision.FIRST_FREE + 2 * k for k in range(3))
# Steps alternate between an end's rows and the spare ones, so that the last can be made again.
SPARE_POSITION, SPARE_AHEAD = AHEAD + 2, AHEAD + 3
TOTAL, LEAF_GRADIENT, CANDIDATE, CANDIDATE_GRADIENT, LEVELS = range(AHEAD + 4, AHEAD + 9)
# Each level of the waiting subtrees has a first momentum, a last one, and their sum over all leaves.
FIRST, LAST, SUM = range(3)


def rows_needed(max_treedepth: int) -> int:
    return LEVELS + 3 * max_treedepth


@inline
def _level_row(state: NUTSState, level: int, which: int) -> int:
    return row(state, LEVELS + 3 * level + which)


@inline
def _momentum_row(state: NUTSState, leaf: int, depth: int) -> int:
    """An even leaf begins subtrees, and an odd one ends them. Its level is that of the largest."""
    odd = leaf & 1
    return _level_row(state, trailing_zeros((leaf + odd) | (1 << depth)), odd)


@inline
def end_point(state: NUTSState, side: int) -> Point:
    return row(state, POSITIONS + side), row(state, MOMENTA + side), row(state, AHEAD + side)


@inline
def _may_turn(state: NUTSState, tuning: Tuning, leaves: int) -> bool:
    """Whether a subtree is long enough to be checked for a U-turn. Skipping the others is our own rule.

    In few dimensions a short stretch often turns by accident, at the far end of an oscillation. The rule is
    exact because it reads only the subtree's size, which is the same from whichever leaf the tree was built.
    """
    return (leaves - 1) * state.step_size >= tuning.shortest_time


@jit
def _join(
    width: int, older: tuple[int, int, int], newer: tuple[int, int, int], out: int, check: bool
) -> bool:
    """Sum the momenta of two adjacent subtrees. Whether they turn: together, or either with one leaf more."""
    if not check:
        for i in range(0, width, VECTOR_WIDTH):
            store(out, i, load(older[SUM], i) + load(newer[SUM], i))
        return False
    a = b = c = d = e = f = zero_vector()
    for i in range(0, width, VECTOR_WIDTH):
        start, before, old = load(older[FIRST], i), load(older[LAST], i), load(older[SUM], i)
        after, end, new = load(newer[FIRST], i), load(newer[LAST], i), load(newer[SUM], i)
        whole, left, right = old + new, old + after, before + new
        store(out, i, whole)
        a, b = a + whole * start, b + whole * end
        c, d = c + left * start, d + left * after
        e, f = e + right * before, f + right * end
    together = min(sum_vector(a), sum_vector(b))
    return bool(min(together, sum_vector(c), sum_vector(d), sum_vector(e), sum_vector(f)) <= 0)


@inline
def larger_error(worst: float, error: float) -> float:
    """The energy error that is larger in size. NaN counts as infinite."""
    return worst if abs(error) <= abs(worst) else error if error == error else math.inf


@inline
def diverged(target: Target, error: float) -> bool:
    return not -math.inf < error < DIVERGENCE or plugin.stopped(target)


@jit
def begin(state: NUTSState, tuning: Tuning, target: Target, rng: Stream) -> float:
    """Make the trajectory of one point. Returns its energy."""
    total, state.n_steps = row(state, TOTAL), 0
    energy = integrator.draw_momentum(state, target, rng, total) - state.log_density
    force = integrator.whitened_force(state, tuning, row(state, GRADIENT))
    for side in range(2):
        copy_bytes(row(state, POSITIONS + side), address(state.position), 8 * target.dim)
        momentum, ahead, kick = (
            row(state, MOMENTA + side),
            row(state, AHEAD + side),
            (2 * side - 1) * state.kick,
        )
        for i in range(0, state.width, VECTOR_WIDTH):
            store(momentum, i, load(total, i))
            store(ahead, i, load(total, i) + kick * load(force, i))
    return energy


@inline
def _close_subtrees(state: NUTSState, tuning: Tuning, leaf: int, depth: int) -> bool:
    """Check the subtrees that this leaf completes. Whether one of them turns."""
    levels = trailing_zeros(leaf + 1)
    first = last = total = _momentum_row(state, leaf, depth)
    for level in range(levels):
        size = 1 << level
        start = _momentum_row(state, leaf + 1 - 2 * size, depth)
        waiting = (
            start,
            _momentum_row(state, leaf - size, depth),
            _level_row(state, level, SUM) if level else start,
        )
        out = _level_row(state, levels, SUM)
        if _join(state.width, waiting, (first, last, total), out, _may_turn(state, tuning, 2 * size)):
            return True
        first, total = start, out
    return False


@jit
def transition(state: NUTSState, tuning: Tuning, target: Target, rng: Stream) -> None:
    """Move the position, with its log-density and gradient, and set the statistics."""
    state.energy = initial = begin(state, tuning, target, rng)
    gradient, candidate, candidate_gradient = (
        row(state, LEAF_GRADIENT),
        row(state, CANDIDATE),
        row(state, CANDIDATE_GRADIENT),
    )
    limit = state.tuning_depth if target.tune else state.max_treedepth
    sides = np.int64(plugin.random_bits(rng))
    weight, acceptance, worst, leaves, depth, outcome = 1.0, 0.0, 0.0, 0, 0, GROWING
    left_energy = right_energy = initial
    while outcome == GROWING and depth < limit:
        side = int(sides >> depth) & 1
        sign, here, energy = 2.0 * side - 1, end_point(state, side), right_energy if side else left_energy
        position, ahead = row(state, SPARE_POSITION), row(state, SPARE_AHEAD)
        new_weight = candidate_density = candidate_energy = 0.0
        for leaf in range(1 << depth):
            last, last_energy, reversible = here, energy, True
            here = position, _momentum_row(state, leaf, depth), ahead
            position, _, ahead = last
            density, energy = integrator.leapfrog(state, tuning, target, sign, last, here, gradient)
            if subdivision.is_too_coarse(tuning, energy - last_energy) and not target.tune:
                density, energy, reversible = subdivision.subdivided(
                    state, tuning, target, sign, last, here, gradient, last_energy
                )
            error = energy - initial
            leaves, worst = leaves + 1, larger_error(worst, error)
            if diverged(target, error):
                outcome = DIVERGING
                break
            if not reversible:
                outcome = TURNING
                break
            own = math.exp(min(-error, 600.0))
            acceptance += min(own, 1.0)
            new_weight += own
            if plugin.uniform(rng) * new_weight <= own:
                copy_row(state, candidate, here[0])
                copy_row(state, candidate_gradient, gradient)
                candidate_density, candidate_energy = density, energy
            if leaf & 1 and _close_subtrees(state, tuning, leaf, depth):
                outcome = TURNING
                break
        if outcome != GROWING:
            break
        if plugin.uniform(rng) * weight < new_weight:  # Biased progressive sampling: it favours the new half.
            copy_bytes(address(state.position), candidate, 8 * target.dim)
            copy_row(state, row(state, GRADIENT), candidate_gradient)
            state.log_density, state.energy = candidate_density, candidate_energy
        weight, momentum = weight + new_weight, here[1]
        left_energy, right_energy = (left_energy, energy) if side else (energy, right_energy)
        if depth == 0:  # Only a single step ends in the spare rows.
            copy_row(state, position, here[0])
            copy_row(state, ahead, here[2])
        near, total = row(state, MOMENTA + side), row(state, TOTAL)
        half = (
            _level_row(state, depth, FIRST),
            momentum,
            _level_row(state, depth, SUM) if depth else momentum,
        )
        if _join(
            state.width,
            (row(state, MOMENTA + 1 - side), near, total),
            half,
            total,
            _may_turn(state, tuning, 2 << depth),
        ):
            outcome = TURNING
        copy_row(state, near, momentum)
        depth += 1
    state.diverging, state.reached_max_treedepth = outcome == DIVERGING, outcome == GROWING
    state.tree_depth, state.acceptance_rate = depth, acceptance / leaves
    state.energy_error, state.max_energy_error = state.energy - initial, worst
