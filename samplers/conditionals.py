"""Single-site sweeps on general conditionals: for finite priors, and for fields that are not pairwise."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import (
    OK,
    Array,
    Sampler,
    State,
    Stream,
    Target,
    below,
    conditionals,
    current_choice,
    inline,
    is_coupled,
    jit,
    load_sites,
    log_density,
    offer,
    own_gain,
    settle,
    stopped,
    store_sites,
    uniform,
)
from ppl.samplers.lattice.chances import HEAT_BATH, METROPOLIS, chance


@dataclass(frozen=True)
class Conditionals(Sampler):
    """Each element in turn is drawn from its conditional law or, by `metropolis`, offered another value.

    Where a constraint forbids some changes of one element, pairs of elements are offered new values too.
    With `relabel`, a field's sweep ends by offering to exchange two values everywhere. The state's "gain"
    is what the last step added to the log-density.
    """

    metropolis: bool = False
    relabel: bool = False
    handles = frozenset({"field", "finite"})
    needs = frozenset[str]()

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        sites = conditionals(target)
        relabel = self.relabel and len(target.parts) == 1 and target.parts[0].kind == "field"
        if relabel:
            target.record["density"] = target.function().address
        return {
            "position": position,
            "sites": sites,
            "metropolis": bool(self.metropolis),
            "relabelled": np.zeros(position.size * relabel, position.dtype),
            "gains": np.zeros(sites["choices"].max()),
            "weights": np.zeros(sites["choices"].max()),
            "gain": 0.0,
            "blocked": False,  # Whether a change was forbidden by a term in several sites.
            "paired": False,
            "first": True,
        }

    def kernel(self, target: Target, state: State) -> Callable[..., int]:
        return sweep_sites

    def warmup(self, target: Target) -> int:
        return 200

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> dict[str, Any]:
        whole = "" if states[0]["sites"]["local"] else ", with a term that is evaluated whole"
        pairs = " + pairs" * any(state["paired"] for state in states)
        return {"path": f"general conditionals{pairs}{whole}"}


@inline
def _offer(state: Any, i: int, choice: int) -> float:
    gain = offer(state.sites, i, choice)
    if gain == -math.inf and state.sites.tabled > -math.inf:
        state.blocked = True
    return gain


@inline
def _try_another(state: Any, i: int, rule: int, rng: Stream) -> float:
    """Offer one of a site's other values. Of two values, that is the heat bath under its own rule."""
    sites, count = state.sites, state.sites.choices[i]
    other = 0 if count == 2 else below(rng, count - 1)
    gain = _offer(state, i, other + (other >= current_choice(sites, i)))
    accepted = uniform(rng) < chance(rule, gain)
    settle(sites, accepted)
    return gain if accepted else 0.0


@inline
def _heat_bath(state: Any, i: int, rng: Stream) -> Any:
    sites, gains, weights = state.sites, state.gains, state.weights
    count, current, coupled = sites.choices[i], current_choice(sites, i), is_coupled(sites, i)
    best = total = 0.0
    for choice in range(count):
        if choice == current:
            gains[choice] = 0.0
        elif coupled:
            gains[choice] = _offer(state, i, choice)
            settle(sites, False)
        else:
            gains[choice] = own_gain(sites, i, choice)
        best = max(best, gains[choice])
    for choice in range(count):
        total += math.exp(gains[choice] - best) if gains[choice] != best else 1.0
        weights[choice] = total
    chosen, point = 0, uniform(rng) * total
    for choice in range(count - 1):
        chosen += weights[choice] < point
    if chosen != current:
        offer(sites, i, chosen)
        settle(sites, True)
    return gains[chosen]


@jit
def _try_pair(sites: Any, rng: Stream) -> float:
    """Exchange two sites' choices, or draw both anew. Either proposal is symmetric."""
    i, j = below(rng, sites.n), below(rng, sites.n)
    a, b = current_choice(sites, j), current_choice(sites, i)
    if sites.choices[i] != sites.choices[j] or below(rng, 2):
        a, b = below(rng, sites.choices[i]), below(rng, sites.choices[j])
    if i == j or a == current_choice(sites, i) or b == current_choice(sites, j):
        return 0.0
    offer(sites, i, a)
    gain = offer(sites, j, b)
    accepted = uniform(rng) < chance(METROPOLIS, gain)
    settle(sites, accepted)
    return gain if accepted else 0.0


@jit
def _relabel(state: Any, target: Any, rng: Stream) -> None:
    x, new, count = state.position, state.relabelled, state.sites.choices[0]
    a, b = below(rng, count), below(rng, count - 1)
    b += b >= a
    for i in range(x.size):
        new[i] = a if x[i] == b else b if x[i] == a else x[i]
    gain = log_density(target, new) - log_density(target, x)
    if uniform(rng) < chance(HEAT_BATH, gain):
        state.gain += gain
        for i in range(x.size):
            x[i] = new[i]


def sweep_sites(state: Any, target: Any, rng: Stream) -> int:
    sites, gain = state.sites, 0.0
    if target.changed or state.relabelled.size:
        load_sites(sites, state.position)
    for i in range(sites.n):
        if stopped(target):
            return OK
        if sites.choices[i] > 2 and not state.metropolis:
            gain += _heat_bath(state, i, rng)
        elif sites.choices[i] > 1:
            gain += _try_another(state, i, METROPOLIS if state.metropolis else HEAT_BATH, rng)
    for _ in range(sites.n * state.paired):
        if stopped(target):
            return OK
        gain += _try_pair(sites, rng)
    if target.tune or state.first:  # Later, which moves are made must not depend on the states met.
        state.paired, state.first = state.blocked and sites.n > 1, False
    store_sites(sites, state.position)
    state.gain = gain
    if state.relabelled.size:
        _relabel(state, target, rng)
    return OK
