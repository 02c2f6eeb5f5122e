"""What the chains of NUTS do together, between the windows of a warm-up."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from ppl.plugin import State, Target
from ppl.plugin.lowlevel import padded
from ppl.samplers.adaptation.history import kept_draws
from ppl.samplers.adaptation.pooling import Pool
from ppl.samplers.nuts.integrator import SCALE, laid_out
from ppl.samplers.nuts.metric import Budget, fit_metric
from ppl.samplers.nuts.tuning import LONGEST_STEP, SETTLING

GROWTH = 2.5
CANDIDATES = 16
USUAL_DRAWS = 1000
"""The fit's budget assumes this many, since the draws must not depend on how many are asked for."""
HALF_SWING, STEP_OF_SEVEN = 3.0, 0.7
"""In radians of the typical oscillation: a trajectory's least length, and the best step if it takes seven."""
LARGE_ERROR_RATE = 0.01
"""The share of transitions that may have a large energy error, at a `target_accept` of 0.8."""


def window_ends(length: int) -> list[int]:
    """Windows grow geometrically. What follows the last one tunes the step size alone."""
    ends, end = [], length - max(length // 6, min(length // 2, 50))
    while end >= 15:
        ends.append(end)
        end = int(end / GROWTH)
    return ends[::-1]


def untuned(dim: int) -> State:
    """The fields of a chain that is setting out, and knows nothing of the density."""
    log_step = math.log(0.5 / dim**0.25)
    return dict(
        travelling=True,
        basis=np.empty((0, padded(dim))),
        weights=np.empty(0),
        frequency=0.0,
        shortest_time=0.0,
        longest_step=2 * LONGEST_STEP,
        log_step=log_step,
        mean_log_step=log_step,
        moves=0,
        highest=-math.inf,
        tuned=0,
        large_errors=0,
    )


def start_afresh(target: Target, state: State) -> bool:
    """Send a lost chain to the best of some random points: it may find a better mode than the others have."""
    rng = np.random.default_rng([state["seed"], state["restarts"]])
    best = -math.inf
    for _ in range(CANDIDATES):
        point = rng.uniform(-2, 2, target.dim)
        level, gradient = target.log_density_and_gradient(point)
        if level > best and np.isfinite(gradient).all():
            best, state["position"][:] = level, point
    if best > -math.inf:
        _assign(state, untuned(target.dim))
    return best > -math.inf


def _assign(state: State, fields: State) -> None:
    for name, value in fields.items():
        state[name] = value


def refit(pool: Pool, form: str, gradient_cost: float) -> None:
    """Give a pool's chains a new metric, and a step size to start from."""
    first = pool.teachers[0]
    dim, steps = first["position"].size, USUAL_DRAWS * sum(state["n_steps"] for state in pool.members)
    budget = Budget(gradient_cost, steps, len(first["basis"]))
    with np.errstate(all="ignore"):
        metric = fit_metric(kept_draws(pool.teachers), first["rows"][SCALE, :dim], form, budget)
        basis, weights = laid_out(metric.directions, metric.stretches, metric.dense)
        frequency = (float(metric.curvatures.sum()) / dim) ** 0.5
        stiffness = float(metric.curvatures @ metric.curvatures) ** 0.25
    if not 0 < frequency * stiffness < math.inf:
        frequency = stiffness = 1.0
    log_step = math.log(min(LONGEST_STEP / frequency, 1.5 / stiffness))
    changes = dict(
        basis=basis,
        weights=weights,
        frequency=frequency,
        longest_step=LONGEST_STEP / frequency,
        shortest_time=HALF_SWING / frequency,
        log_step=log_step,
        step_size=0.0,
        travelling=False,
        tuned=0,
        large_errors=0,
    )
    for state in pool.members:
        state["rows"][SCALE, :dim] = metric.scale
        _assign(state, changes)


def fix_steps(states: Sequence[State]) -> None:
    """Freeze the step sizes. Chains with one metric average theirs, but none takes up a much longer one."""
    tuned = [(state["frequency"], state["mean_log_step"], state) for state in states]
    for frequency, own, state in tuned:
        alike = [
            s for f, step, s in tuned if s is state or (f == frequency != 0 and step < own + math.log(2))
        ]
        step = min(math.exp(statistics.fmean(s["mean_log_step"] for s in alike)), state["longest_step"])
        step *= _caution(alike)
        # Where three steps fall just short, seven would come all the way round. Shorter ones cost no more.
        state["final_step"] = (
            STEP_OF_SEVEN / frequency if STEP_OF_SEVEN < step * frequency < HALF_SWING / 3 else step
        )


def _caution(states: Sequence[State]) -> float:
    """A factor for the step. Divergences are too rare to count in a window, but large errors foretell them."""
    rate = LARGE_ERROR_RATE * ((1 - states[0]["target_accept"]) / 0.2) ** 3
    allowed = max(1.0, rate * sum(state["tuned"] - SETTLING for state in states))
    seen = sum(state["large_errors"] for state in states)
    return float(max(0.5, (allowed / seen) ** 0.25)) if seen > allowed else 1.0
