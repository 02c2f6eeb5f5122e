"""The settings and state of NUTS."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import Array, Kernel, Sampler, State, Target
from ppl.plugin.lowlevel import aligned, padded
from ppl.samplers.adaptation.history import new_history, next_end, open_window
from ppl.samplers.adaptation.pooling import pools, restarts
from ppl.samplers.nuts.adaptation import fix_steps, refit, start_afresh, untuned, window_ends
from ppl.samplers.nuts.integrator import SCALE
from ppl.samplers.nuts.tree import rows_needed
from ppl.samplers.nuts.tuning import TRAIL, nuts
from ppl.samplers.settings import require_between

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

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        dim, width, depth = target.dim, padded(target.dim), int(self.max_treedepth)
        if self.metric == "dense" and dim > MOST_DENSE:
            raise ValueError(f"A dense metric takes at most {MOST_DENSE} parameters, not {dim}. Use 'auto'.")
        rows = aligned((rows_needed(depth), width))
        rows[SCALE, :dim] = 1.0
        fresh = untuned(dim)
        return dict(
            new_history(2, dim, max(256, dim)),
            **fresh,
            position=position,
            log_density=0.0,
            rows=rows,
            width=width,
            kick=0.0,
            drift=0.0,
            max_treedepth=depth,
            tuning_depth=depth,
            target_accept=float(self.target_accept),
            trail=np.zeros((TRAIL, 2, dim)),
            patience=0,
            final_step=math.exp(fresh["log_step"]),
            seed=int(rng.random() * 2**53),
        )

    def kernel(self, target: Target, state: State) -> Kernel:
        return nuts

    def warmup(self, target: Target) -> int:
        return 200 + min(target.dim, 300) // 20 * 10

    def windows(self, target: Target, length: int) -> list[int]:
        return window_ends(length)

    def adapt(self, targets: Sequence[Target], states: Sequence[State], done: int, length: int) -> None:
        if done == length:
            fix_steps(states)
            return
        ends = window_ends(length)
        remaining = sum(end > done for end in ends)
        # Only after the first of several windows has a lost chain time to set out again.
        retry = start_afresh if remaining == len(ends) - 1 > 0 else None
        for pool in pools(targets, states, retry=retry) if done else ():
            refit(pool, self.metric, targets[0].gradient_cost)
        span = next_end(ends, done, length) - done
        open_window(states, span, skip=span // 8 if done else span // 2)
        depth = EARLY_DEPTH + len(ends) - remaining if remaining > 1 else self.max_treedepth
        for state in states:
            state["tuning_depth"] = min(
                EARLY_DEPTH if remaining and state["travelling"] else depth, self.max_treedepth
            )
            if remaining:
                # Steps fitted to a frequency gain energy on a long way down, which holds back a late chain.
                state["frequency"] = state["step_size"] = 0.0

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> Mapping[str, Any]:
        forms = [
            "low-rank" if s["weights"].size else "dense" if s["basis"].size else "diagonal" for s in states
        ]
        return {"metric": ", ".join(dict.fromkeys(forms)), **restarts(states)}
