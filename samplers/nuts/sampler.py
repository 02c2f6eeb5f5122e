"""The settings of NUTS, and the schedule of its warm-up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import Array, Kernel, Sampler, Target
from ppl.plugin.lowlevel import aligned, padded
from ppl.samplers.adaptation.history import new_history, next_end, open_window
from ppl.samplers.adaptation.jumps import Regions
from ppl.samplers.adaptation.metric import leapfrog_cost
from ppl.samplers.adaptation.modes import report_modes
from ppl.samplers.adaptation.pooling import Pool, drop_unreachable, jumps_begun, learn
from ppl.samplers.nuts.adaptation import (
    USUAL_DRAWS,
    allow_for_other_modes,
    fix_steps,
    refit,
    untuned,
    window_ends,
)
from ppl.samplers.nuts.start import starter
from ppl.samplers.nuts.state import NUTSState
from ppl.samplers.nuts.tree import rows_needed
from ppl.samplers.nuts.tuning import RECENT, nuts
from ppl.samplers.settings import require_between

METRICS = ("auto", "diagonal", "low-rank", "dense")
MOST_DENSE = 4096
CHEAP_STAGE = 2e9
"""A warm-up that is already longer than the usual draws goes on only if a chain's next stage takes fewer operations."""
EARLY_DEPTH = 5
"""Trees are this shallow until the first pooled metric: long ones would be wasted on a poor metric."""


@dataclass(frozen=True)
class NUTS(Sampler):
    """The No-U-Turn sampler, with a metric learnt from the draws and gradients of all chains.

    On a nearly Gaussian posterior most trajectories last a quarter period, which gives nearly independent draws.
    A higher `target_accept` takes smaller steps. A trajectory has fewer than `2 ** max_treedepth` steps.
    `metric` is "diagonal", "low-rank", "dense", or "auto" for whichever makes a trajectory cheapest.
    """

    target_accept: float = 0.8
    max_treedepth: int = 10
    metric: str = "auto"

    needs = frozenset({"gradient"})
    provides = frozenset({"log_density", "valid_position"})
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

    def bytes_per_element(self, is_field: bool) -> int:
        return 900

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> NUTSState:
        dim, width, depth = target.dim, padded(target.dim), int(self.max_treedepth)
        if self.metric == "dense" and dim > MOST_DENSE:
            raise ValueError(f"A dense metric takes at most {MOST_DENSE} parameters, not {dim}. Use 'auto'.")
        tuning = untuned(dim)
        start = starter(target, tuning, self.metric)
        return NUTSState(
            starter=start,
            start_pending=start is not None,
            position=position,
            regions=Regions(target, tuning, new_history(2, max(256, dim), dim)),
            rows=aligned((rows_needed(depth), width)),
            width=width,
            max_treedepth=depth,
            tuning_depth=depth,
            target_accept=float(self.target_accept),
            recent=np.zeros((RECENT, 2, dim)),
        )

    def kernel(self, target: Target, state: NUTSState) -> Kernel:
        return nuts

    def warmup(self, target: Target) -> int:
        return 200 + min(target.dim, 300) // 20 * 10

    def windows(self, target: Target, length: int) -> list[int]:
        return window_ends(length)

    def adapt(self, targets: Sequence[Target], states: Sequence[NUTSState], done: int, length: int) -> None:
        chains, ends = [state.regions for state in states], window_ends(length)

        pool_sizes: list[int] = []

        def fit(pool: Pool, with_shape: bool) -> dict[str, Any]:
            n_steps = sum(states[chain].n_steps for chain in pool.chains)
            pool_sizes.append(len(pool.chains))
            if (
                not with_shape
                and done < ends[-1]
                and all(chains[k].all[0].from_pathfinder for k in pool.chains)
            ):
                return {}  # The few draws of an early window would give a worse one.
            for chain in pool.chains:
                states[chain].in_transient = False
            return refit(pool, with_shape, self.metric, targets[0].gradient_cost, n_steps, done >= ends[-1])

        for state in states:
            state.step_size = 0.0  # So that the kernel works out its kick and drift again.
        if done == length:
            drop_unreachable(chains)
            step_cost = leapfrog_cost(targets[0].gradient_cost, targets[0].dim)
            for tunings in zip(*(own.all for own in chains)):
                fix_steps(tunings, self.target_accept, 2**self.max_treedepth - 1, step_cost)
                if targets[0].takes_swaps:
                    allow_for_other_modes(tunings)
            return
        if done:
            learn(chains, fit, jumps_begun(ends, done, length))
        span, remaining = next_end(ends, done, length) - done, sum(end > done for end in ends)
        depth = EARLY_DEPTH + len(ends) - remaining if remaining > 1 else self.max_treedepth
        together = pool_sizes == [len(states)]
        for state in states:
            open_window(state.regions.history, span, skip=span // 8 if done else span // 2)
            state.tuning_depth = min(
                EARLY_DEPTH if remaining and state.in_transient else depth, self.max_treedepth
            )
            # Far from the mode the plain leapfrog loses energy, and so is accepted, where the fitted one gains energy
            # and would hold a late chain back. So that waits for the last metric, or the one before if none is late.
            for tuning in state.regions.all if remaining > together else ():
                tuning.frequency *= tuning.from_pathfinder

    def may_extend(self, targets: Sequence[Target], states: Sequence[NUTSState], done: int) -> bool:
        # The latest trajectories stand for all. The next stage is about as long as those so far together.
        steps = done * sum(state.n_steps for state in states) / len(states)
        work = steps * leapfrog_cost(targets[0].gradient_cost, targets[0].dim)
        return done < USUAL_DRAWS or work < CHEAP_STAGE

    def report(self, targets: Sequence[Target], states: Sequence[NUTSState]) -> Mapping[str, Any]:
        tunings = [tuning for state in states for tuning in state.regions.all]
        forms = ["low-rank" if t.weights.size else "dense" if t.basis.size else "diagonal" for t in tunings]
        return {
            "metric": ", ".join(dict.fromkeys(forms)),
            **report_modes([state.regions for state in states]),
        }
