"""Single-site sweeps on general conditionals: for finite priors, and for fields that are not pairwise."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.plugin import (
    OK,
    Array,
    Sampler,
    State,
    Stream,
    Target,
    below,
    inline,
    jit,
    log_density,
    stopped,
    uniform,
)
from ppl.plugin.discrete import (
    conditionals,
    current_choice,
    is_coupled,
    load_sites,
    offer,
    own_gain,
    settle,
    store_sites,
)
from ppl.samplers.discrete.chances import HEAT_BATH, METROPOLIS, chance
from ppl.samplers.discrete.clusters import choose_names


@dataclass(frozen=True)
class Conditionals(Sampler):
    """Each element in turn is drawn from its conditional law or, by `metropolis`, offered another value.

    Where a constraint forbids some changes of one element, pairs of elements are offered new values too, and
    now and then several pairs at once. With `relabel`, a field's sweep ends by offering to permute the values
    everywhere. The state's "log_density_change" is what the last step added to the log-density.
    """

    metropolis: bool = False
    relabel: bool = False
    handles = frozenset({"field", "finite"})
    needs = frozenset[str]()

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> State:
        sites = conditionals(target)
        relabel = self.relabel and len(target.parts) == 1 and target.parts[0].kind == "field"
        if relabel:
            target.density = target.function()
        return {
            "position": position,
            "sites": sites,
            "metropolis": bool(self.metropolis),
            "relabelled": np.zeros(position.size * relabel, position.dtype),
            "names": np.zeros(sites["choices"].max() * relabel, np.uint8),
            "gains": np.zeros(sites["choices"].max()),
            "weights": np.zeros(sites["choices"].max()),
            "log_density_change": 0.0,
            "blocked": False,  # Whether a change was forbidden by a term in several sites.
            "free": np.zeros(position.size, bool),  # Which were ever allowed a change, alone or in a pair.
            "paired": False,
            "first": True,
        }

    def kernel(self, target: Target, state: State) -> Callable[..., int]:
        return sweep_sites

    def warmup(self, target: Target) -> int:
        return 200

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> dict[str, Any]:
        if name := next(filter(None, map(_locked, targets, states)), None):
            warnings.warn(
                f"A constraint forbade every change of one or two elements of {name!r}, so the chains may have "
                "missed most of its states, even if they agree. Write the variables so that the constraint "
                'holds by construction, or make it a finite penalty and use the sampler "tempering".',
                SamplingWarning,
                stacklevel=2,
            )
        whole = "" if states[0]["sites"]["local"] else ", with a term that is evaluated whole"
        pairs = " + pairs" * any(state["paired"] for state in states)
        return {"path": f"general conditionals{pairs}{whole}"}


def _locked(target: Target, state: State) -> str | None:
    """A variable that a constraint has held still. One or two elements alone are offered all their values."""
    spans = [(part.name, part.slice) for part in target.parts] + [(target.names[0], slice(None))]
    for name, span in spans if state["blocked"] else ():
        if (state["sites"]["choices"][span] > 1).sum() > 2 and not state["free"][span].any():
            return name
    return None


@inline
def _offer(state: Any, i: int, choice: int) -> float:
    gain = offer(state.sites, i, choice)
    if gain > -math.inf:
        state.free[i] = True
    elif state.sites.tabled > -math.inf:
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
    state.free[i] |= not coupled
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
def _try_pairs(state: Any, rng: Stream) -> float:
    """Exchange two sites' choices, or draw both anew; one time in three, go on with another two.

    Each step is symmetric, and so is a run of them. A run can reach any state, through forbidden ones.
    """
    sites, gain, steps = state.sites, -math.inf, 0
    while steps == 0 or below(rng, 3) == 0:
        steps += 1
        i, j = below(rng, sites.n), below(rng, sites.n)
        a, b = current_choice(sites, j), current_choice(sites, i)
        if sites.choices[i] != sites.choices[j] or below(rng, 2):
            a, b = below(rng, sites.choices[i]), below(rng, sites.choices[j])
        changed = i != j and a != current_choice(sites, i), i != j and b != current_choice(sites, j)
        if changed[0] or changed[1]:
            offer(sites, i, a)
            gain = offer(sites, j, b)
            if steps == 1 and gain > -math.inf:
                state.free[i] |= changed[0]
                state.free[j] |= changed[1]
    accepted = uniform(rng) < chance(METROPOLIS, gain)
    settle(sites, accepted)
    return gain if accepted else 0.0


@jit
def _relabel(state: Any, target: Any, rng: Stream) -> None:
    x, new = state.position, state.relabelled
    choose_names(state.names, rng)
    for i in range(x.size):
        new[i] = state.names[int(x[i])]
    gain = log_density(target, new) - log_density(target, x)
    if uniform(rng) < chance(HEAT_BATH, gain):
        state.log_density_change += gain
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
        gain += _try_pairs(state, rng)
    if target.tune or state.first:  # Later, which moves are made must not depend on the states met.
        state.paired, state.first = state.blocked and sites.n > 1, False
    store_sites(sites, state.position)
    state.log_density_change = gain
    if state.relabelled.size:
        _relabel(state, target, rng)
    return OK
