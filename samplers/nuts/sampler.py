"""The settings and state of NUTS, and the schedule by which its chains pool what they learn."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import Array, Kernel, Sampler, State, Target, aligned, padded
from ppl.samplers.continuous.blas import one_thread
from ppl.samplers.continuous.history import kept_draws, new_history, next_end, open_window
from ppl.samplers.continuous.pooling import Pool, pools, restarts
from ppl.samplers.continuous.settings import require_between
from ppl.samplers.nuts.integrator import GROUP, SCALE
from ppl.samplers.nuts.metric import Metric, fit_metric
from ppl.samplers.nuts.tree import rows_needed
from ppl.samplers.nuts.tuning import LONGEST_STEP, SETTLING, TRAIL, nuts

METRICS = ("auto", "diagonal", "low-rank", "dense")
MOST_DENSE = 4096
EARLY_DEPTH = 5
"""Trees are this shallow until the first pooled metric: long ones would be wasted on a poor metric."""


@dataclass(frozen=True)
class NUTS(Sampler):
    """The No-U-Turn sampler, with a metric learnt from the draws and gradients of all chains.

    A higher `target_accept` takes smaller steps. A trajectory has fewer than `2 ** max_treedepth` steps.
    `metric` is "diagonal", "low-rank", "dense", or "auto" for whichever makes a trajectory cheapest.
    """

    target_accept: float = 0.8
    max_treedepth: int = 10
    metric: str = "auto"

    needs = frozenset({"gradient"})
    stats = {
        "diverging": bool,
        "energy": float,
        "energy_error": float,
        "max_energy_error": float,
        "tree_depth": int,
        "n_steps": int,
        "step_size": float,
        "acceptance_rate": float,
        "reached_max_treedepth": bool,
    }

    def __post_init__(self) -> None:
        require_between(self, "target_accept", 0, 1)
        if isinstance(self.max_treedepth, bool) or self.max_treedepth not in range(1, 31):
            raise ValueError(
                f"NUTS's max_treedepth must be an integer from 1 to 30, not {self.max_treedepth!r}."
            )
        if self.metric not in METRICS:
            raise ValueError(f"NUTS's metric must be one of {', '.join(METRICS)}, not {self.metric!r}.")

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        dim, width, depth = target.dim, padded(target.dim), int(self.max_treedepth)
        if self.metric == "dense" and dim > MOST_DENSE:
            raise ValueError(f"A dense metric takes at most {MOST_DENSE} parameters, not {dim}. Use 'auto'.")
        rows = aligned((rows_needed(depth), width))
        rows[SCALE, :dim] = 1.0
        step_size = 0.5 / max(dim, 1) ** 0.25
        return dict(
            new_history(2, dim, max(256, dim)),
            position=position,
            log_density=0.0,
            rows=rows,
            width=width,
            basis=np.empty((0, width)),
            weights=np.empty(0),
            frequency=0.0,
            kick=0.0,
            drift=0.0,
            max_treedepth=depth,
            tuning_depth=depth,
            target_accept=float(self.target_accept),
            scaling=True,
            trail=np.zeros((TRAIL, 2, dim)),
            moves=0,
            highest=-math.inf,
            patience=0,
            large_errors=0,
            tuned=0,
            log_step=math.log(step_size),
            mean_log_step=math.log(step_size),
            longest_step=2 * LONGEST_STEP,
            final_step=step_size,
        )

    def kernel(self, target: Target, state: State) -> Kernel:
        return nuts

    def warmup(self, target: Target) -> int:
        return 200

    def windows(self, target: Target, length: int) -> list[int]:
        """Windows double in length. What follows the last one tunes the step size alone."""
        ends, end = [], length - max(length // 6, min(length // 2, 50))
        while end >= 15:
            ends.append(end)
            end //= 2
        return ends[::-1]

    def adapt(self, targets: Sequence[Target], states: Sequence[State], done: int, length: int) -> None:
        ends = self.windows(targets[0], length)
        if done == length:
            _fix_step(states)
            return
        if done:
            cost = float(targets[0].function(True).program.cost)
            for pool in pools(targets, states):
                self._refit(pool, cost, last=done == ends[-1])
        span = next_end(ends, done, length) - done
        open_window(states, span, skip=span // 2 if states[0]["scaling"] else span // 8)
        remaining = sum(end > done for end in ends)
        for state in states:
            shallow = EARLY_DEPTH + len(ends) - remaining if remaining > 1 else self.max_treedepth
            state["tuning_depth"] = min(shallow, self.max_treedepth)

    def _refit(self, pool: Pool, gradient_cost: float, last: bool) -> None:
        dim = pool.teachers[0]["position"].size
        steps = 1000 * sum(state["n_steps"] for state in pool.members)
        with one_thread(dim), np.errstate(all="ignore"):
            metric = fit_metric(
                kept_draws(pool.teachers),
                pool.teachers[0]["rows"][SCALE, :dim],
                self.metric,
                gradient_cost,
                steps,
            )
            basis, weights = _laid_out(metric)
        longest = LONGEST_STEP / metric.frequency
        log_step = math.log(min(longest, 1.5 / metric.stiffness))
        for state in pool.members:
            state["rows"][SCALE, :dim] = metric.scale
            for name, value in (
                ("basis", basis),
                ("weights", weights),
                ("frequency", metric.frequency if last else 0.0),
                ("longest_step", longest),
                ("log_step", log_step),
                ("mean_log_step", log_step),
                ("step_size", 0.0),
                ("scaling", False),
                ("tuned", 0),
                ("large_errors", 0),
            ):
                state[name] = value

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> Mapping[str, Any]:
        forms = [
            "low-rank" if state["weights"].size else "dense" if state["basis"].size else "diagonal"
            for state in states
        ]
        return {"metric": ", ".join(dict.fromkeys(forms)), **restarts(states)}


def _laid_out(metric: Metric) -> tuple[Array, Array]:
    """The integrator's `basis` and `weights`. A dense basis is the matrix itself, and has no weights."""
    rank, dim = metric.directions.shape
    rows, weights = metric.directions, metric.stretches - 1
    if metric.form == "dense":
        rows = (rows.T * weights) @ rows
        rows.flat[:: dim + 1] += 1
    basis = aligned((-(-len(rows) // GROUP) * GROUP, padded(dim)))
    basis[: len(rows), :dim] = rows
    return basis, np.empty(0) if metric.form == "dense" else np.append(weights, np.zeros(len(basis) - rank))


def _fix_step(states: Sequence[State]) -> None:
    """Freeze the step size. Chains that share a metric, and roughly agree, share their average."""
    for state in states:
        own = state["mean_log_step"]
        alike = [
            other
            for other in states
            if other is state
            or (other["frequency"] == state["frequency"] != 0 and other["mean_log_step"] < own + math.log(2))
        ]
        step = min(
            math.exp(statistics.fmean(other["mean_log_step"] for other in alike)), state["longest_step"]
        )
        seen = sum(other["large_errors"] for other in alike)
        allowed = RATE * sum(max(other["tuned"] - SETTLING, 0) for other in alike)
        state["final_step"] = step * (max(FLOOR, (allowed / seen) ** POWER) if seen > allowed else 1.0)


RATE, POWER, FLOOR = 0.01, 0.25, 0.5
