"""Trajectories of a quarter period, which NUTS mixes into its transitions on a nearly Gaussian posterior.

A quarter of an oscillation turns the momentum into the position, so on a whitened Gaussian it gives an independent
draw. NUTS integrates for half a period or more and picks a point at random. That costs twice the gradients, and leaves
the squares of successive draws correlated by a half. The trajectory here is plain Hamiltonian Monte Carlo (Duane,
Kennedy, Pendleton and Roweth, 1987) with a fixed number of steps, so it is exact for any density. So is a random choice
between it and NUTS. The rule for when to use it is our own.
"""

import math

from ppl import plugin
from ppl.plugin import Stream, Target, inline
from ppl.plugin.lowlevel import address, copy_bytes
from ppl.samplers.nuts import integrator, tree
from ppl.samplers.nuts.integrator import GRADIENT, copy_row, row
from ppl.samplers.nuts.state import NUTSState, Tuning

LEAST_TREE_SHARE = 1 / 16
"""Some transitions always build a tree, and so cross long tails that the warm-up did not see."""
NEARLY_GAUSSIAN, FAR_FROM_GAUSSIAN = 1.1, 2.0
"""Between these values of `Tuning.misfit`, the share of trees rises from the least to all."""
LONGEST = 1.2
"""A trajectory is lengthened for the widest element by at most this factor, since the others then overshoot."""
LOSS = 5.0
"""The least ESS falls about as exp(-LOSS * rejection rate). Rejections gather in the tails, so they cost much."""
WARM_UP_STEPS, DRAW_COST = 2.0, 25_000.0
"""What a draw costs besides its own steps: its share of the warm-up's, and in operations, of a run's fixed work."""


def tree_share(misfit: float) -> float:
    share = (misfit - NEARLY_GAUSSIAN) / (FAR_FROM_GAUSSIAN - NEARLY_GAUSSIAN)
    return max(share, LEAST_TREE_SHARE) if share < 1 else 1.0


def steps(
    tuning: Tuning, longest_step: float, rejection: float, target_accept: float, step_cost: float
) -> tuple[int, float]:
    """The number and size of the steps that give the most ESS for the work.

    A step of size h is rejected at the rate `rejection * h**2`. None falls short of `target_accept`, or exceeds
    the `longest_step` that the warm-up found safe, unless the posterior is so nearly Gaussian that one step will do.
    """
    time = math.pi / 2 * tuning.width * min(tuning.misfit, LONGEST)
    single = longest_step == tuning.longest_step and rejection * time**2 < (1 - target_accept) / 8
    fewest = (
        1 if single else math.ceil(time * max(1 / longest_step, (rejection / (1 - target_accept)) ** 0.5))
    )

    def efficiency(count: int) -> float:
        cost = (count * (1 + tuning.tree_share) + WARM_UP_STEPS) * step_cost + DRAW_COST
        return math.exp(-LOSS * (1 - tuning.tree_share) ** 2 * rejection * (time / count) ** 2) / cost

    best = max(range(fewest, fewest + 4), key=efficiency)
    return best, time / best


@inline
def transition(state: NUTSState, tuning: Tuning, target: Target, rng: Stream) -> None:
    """Take `tuning.quarter_steps` steps, and accept the end by Metropolis. Sets the same statistics as a tree."""
    state.energy = initial = tree.begin(state, tuning, target, rng)
    end, gradient = tree.end_point(state, 1), row(state, tree.LEAF_GRADIENT)
    density = energy = worst = 0.0
    state.tree_depth, state.diverging, state.reached_max_treedepth = 0, False, False
    while state.n_steps < tuning.quarter_steps and not state.diverging:
        density, energy = integrator.leapfrog(state, tuning, target, 1.0, end, end, gradient)
        worst = tree.larger_error(worst, energy - initial)
        state.diverging = tree.diverged(target, energy - initial)
        state.tree_depth += state.n_steps & (state.n_steps + 1) == 0  # That of a tree with as many steps.
    state.acceptance_rate = 0.0 if state.diverging else math.exp(min(initial - energy, 0.0))
    if plugin.uniform(rng) < state.acceptance_rate:
        copy_bytes(address(state.position), end[0], 8 * target.dim)
        copy_row(state, row(state, GRADIENT), gradient)
        state.log_density, state.energy = density, energy
    state.energy_error, state.max_energy_error = state.energy - initial, worst
