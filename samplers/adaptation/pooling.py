"""Which chains learn together in warm-up, and what becomes of one that is left behind."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ppl.plugin import State, Target
from ppl.samplers.adaptation.history import kept_draws

FEWEST_DRAWS = 4
NEGLIGIBLE = 15.0
"""The log of a ratio of masses beyond which no run could see the smaller."""
Retry = Callable[[Target, State], bool]


class Pool(NamedTuple):
    teachers: list[State]  # Their draws are learnt from.
    members: list[State]  # They take the result.


def pools(
    targets: Sequence[Target], states: Sequence[State], restart: bool = True, retry: Retry | None = None
) -> list[Pool]:
    """The chains at the level of the highest log-density, together; then each of the others alone.

    A chain that is far out, or in another mode, sees another shape and would spoil the estimate. With
    `restart`, one whose region has negligible mass leaves it: by `retry` if that succeeds, else for a
    leader's position. There is no pool if the window was too short to learn from.
    """
    count, dim = min(state["kept"] for state in states), targets[0].dim
    if count < FEWEST_DRAWS:
        return []
    levels = [state["levels"][count // 2 : count].tolist() for state in states]
    best = max(levels, key=max)
    # The log-density of a Gaussian's draws has the standard deviation sqrt(dim / 2).
    floor = min(best) - 5 - 3 * math.sqrt(dim)
    leaders = [state for state, own in zip(states, levels) if max(own) >= floor]
    found = [Pool(leaders, list(leaders))]
    for chain, (target, state, own) in enumerate(zip(targets, states, levels)):
        if max(own) >= floor:
            continue
        leader = leaders[chain % len(leaders)]
        # Beside other blocks, the levels are of different conditionals and say nothing of mass.
        shortfall = _log_mass(leader) - _log_mass(state)
        if restart and target.is_whole and shortfall > NEGLIGIBLE + math.sqrt(dim) + dim / 10:
            state["restarts"] += 1
            target.changed = True
            if not (retry and retry(target, state)):
                state["position"][:] = leader["position"]
                found[0].members.append(state)
        else:
            found.append(Pool([state], [state]))
    return found


def restarts(states: Sequence[State]) -> dict[str, int]:
    """An entry for a sampler's report."""
    return {"warmup_restarts": sum(state["restarts"] for state in states)}


def _log_mass(state: State) -> float:
    """Roughly, of the region that a chain roams. Its volume keeps a broad mode from losing to a high one."""
    half = state["kept"] // 2
    with np.errstate(all="ignore"):
        volume = np.log(kept_draws([state])[0, half:, 0].std(axis=0) + 1e-300).sum()
        return float(state["levels"][half : state["kept"]].mean() + volume)
