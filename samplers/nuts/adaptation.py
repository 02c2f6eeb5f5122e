"""What the chains of NUTS do together, between the windows of a warm-up."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl.plugin import Array
from ppl.plugin.lowlevel import aligned, padded
from ppl.samplers.adaptation.metric import Budget, fit_metric, whitened_widths
from ppl.samplers.adaptation.pooling import Pool
from ppl.samplers.nuts import quarter
from ppl.samplers.nuts.integrator import laid_out
from ppl.samplers.nuts.state import Tuning
from ppl.samplers.nuts.tuning import LONGEST_STEP, SETTLING

GROWTH = 2.5
USUAL_DRAWS = 1000
"""The fit's budget assumes this many, since the draws must not depend on how many are asked for."""
HALF_PERIOD = 3.0
"""Just under pi: how far, in radians of the typical oscillation, a trajectory goes before it may stop."""
STEP_OF_SEVEN = 0.7
"""The best step, in those radians, for a trajectory of seven steps."""
CAUTIOUS_STEP = 0.5
"""In those radians. Seven such steps pass the U-turn, and the leapfrog stays stable in a mode a third as wide."""
LARGE_ERROR_RATE = 0.01
"""The share of transitions that may have a large energy error, at a `target_accept` of 0.8."""
TOLERANCE, LEAST_TOLERANCE = 12.0, 1.0
"""An energy change over this many times the rejection rate is rare in a Gaussian, and makes a step subdivide."""


def window_ends(length: int) -> list[int]:
    """Windows grow geometrically. What follows the last one tunes the step size alone."""
    ends, end = [], length - max(length // 6, min(length // 2, 50))
    while end >= 15:
        ends.append(end)
        end = int(end / GROWTH)
    return ends[::-1]


def untuned(dim: int) -> Tuning:
    """For a chain that knows nothing of the density yet."""
    log_step = math.log(0.5 / dim**0.25)
    return Tuning(
        scale=_padded(np.ones(dim)),
        basis=np.empty((0, padded(dim))),
        weights=np.empty(0),
        longest_step=2 * LONGEST_STEP,
        log_step=log_step,
        mean_log_step=log_step,
        final_step=math.exp(log_step),
    )


def _padded(vector: Array) -> Array:
    row = aligned(padded(vector.size))
    row[: vector.size] = vector
    return row


@np.errstate(all="ignore")
def refit(
    pool: Pool, with_shape: bool, form: str, gradient_cost: float, n_steps: int, last: bool
) -> dict[str, Any]:
    """A new metric, and a step size to start from. `n_steps` is the total of the chains' latest trajectories.

    Only the `last` metric of a warm-up is measured for trajectories of a quarter period.
    """
    dim = pool.draws.shape[-1]
    budget = Budget(gradient_cost, USUAL_DRAWS * n_steps, len(pool.region.basis))
    metric = fit_metric(pool.draws, pool.region.scale[:dim], form, budget)
    width, misfit = whitened_widths(pool.draws.reshape(2, -1, dim), metric) if last else (1.0, math.inf)
    frequency = (float(metric.curvatures.sum()) / dim) ** 0.5
    stiffness = float(metric.curvatures @ metric.curvatures) ** 0.25
    if not 0 < frequency * stiffness < math.inf:
        frequency = stiffness = 1.0
    shape = (
        dict(axes=np.ascontiguousarray(metric.directions), stretches=metric.stretches) if with_shape else {}
    )
    fields = metric_fields(*metric[:3], metric.dense, frequency, stiffness)
    return dict(shape, **fields, width=width, misfit=misfit, from_pathfinder=False)


def metric_fields(
    scale: Array, directions: Array, stretches: Array, dense: bool, frequency: float, stiffness: float
) -> dict[str, Any]:
    """The fields of a `Tuning` that takes up a metric. The step's tuning begins afresh, at 1.5 / `stiffness`."""
    basis, weights = laid_out(directions, stretches, dense)
    return dict(
        scale=_padded(scale),
        basis=basis,
        weights=weights,
        frequency=frequency,
        longest_step=LONGEST_STEP / frequency,
        shortest_time=HALF_PERIOD / frequency,
        log_step=math.log(min(LONGEST_STEP / frequency, 1.5 / stiffness)),
        tuned=0,
        large_errors=0,
        rejection=0.0,
    )


def fix_steps(tunings: Sequence[Tuning], target_accept: float, most_steps: int, step_cost: float) -> None:
    """Freeze each chain's step size in one region. Chains with one metric average theirs.

    None takes up a step over twice its own. One that was hardly in the region takes the shortest of the others'.
    """
    most = max(tuning.tuned for tuning in tunings)
    informed = [tuning for tuning in tunings if tuning.tuned > SETTLING or tuning.tuned == most]
    log_steps = [tuning.mean_log_step if most else tuning.log_step for tuning in informed]
    for tuning, own in zip(informed, log_steps):
        frequency = tuning.frequency
        alike = {
            other: log_step
            for other, log_step in zip(informed, log_steps)
            if other is tuning or (other.frequency == frequency != 0 and log_step < own + math.log(2))
        }
        step = min(math.exp(statistics.fmean(alike.values())), tuning.longest_step)
        step *= _caution(list(alike), target_accept)
        tuning.tree_share = quarter.tree_share(tuning.misfit) if tuning.tuned > SETTLING else 1.0
        rejection = sum(other.rejection for other in alike) / max(1, sum(other.tuned for other in alike))
        tuning.tolerance = max(LEAST_TOLERANCE, TOLERANCE * rejection * step**2)
        if tuning.tree_share < 1:
            tuning.quarter_steps, tuning.final_step = quarter.steps(
                tuning, step, rejection, target_accept, step_cost
            )
            if tuning.quarter_steps <= most_steps:
                continue
            tuning.tree_share = 1.0
        # Trees have 3, 7, 15, ... steps. If 3 are just short of half a period, 7 make nearly a whole
        # one and end near the start. A shorter step then costs the same 7 gradients, and goes further.
        resonant = STEP_OF_SEVEN < step * frequency < HALF_PERIOD / 3
        tuning.final_step = STEP_OF_SEVEN / frequency if resonant else step
    for tuning in set(tunings) - set(informed):
        tuning.final_step, tuning.tree_share = min(other.final_step for other in informed), 1.0


def allow_for_other_modes(tunings: Sequence[Tuning]) -> None:
    """Shorten the frozen steps. In a mode that is narrower than the one they were fitted to, every move would fail."""
    for tuning in tunings:
        tuning.tree_share = 1.0
        if tuning.frequency:
            tuning.final_step = min(tuning.final_step, CAUTIOUS_STEP / tuning.frequency)


def _caution(tunings: Sequence[Tuning], target_accept: float) -> float:
    """A factor for the step. Divergences are too rare to count in a window, but large errors foretell them."""
    rate = LARGE_ERROR_RATE * ((1 - target_accept) / 0.2) ** 3
    allowed = max(1.0, rate * sum(tuning.tuned - SETTLING for tuning in tunings))
    seen = sum(tuning.large_errors for tuning in tunings)
    return float(max(0.5, (allowed / seen) ** 0.25)) if seen > allowed else 1.0
