"""Single-site sweeps on general conditionals: for finite priors, and for fields that are not pairwise."""

import math
import warnings
from collections.abc import Sequence

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.plugin import OK, Array, Stream, Target, below, inline, jit, stopped, uniform
from ppl.plugin.discrete import (
    Sites,
    commit_if,
    conditionals,
    current_choice,
    is_coupled,
    load_sites,
    own_change,
    propose,
    store_sites,
)
from ppl.samplers.discrete.acceptance import HEAT_BATH, METROPOLIS, draw_value, probability
from ppl.samplers.discrete.moves import Move, MoveState, Structure


class _Conditionals(MoveState):
    rule: int
    sites: Sites
    changed: (
        Array  # The memory of the whole sampler's `target.changed`, which ignores what its other moves did.
    )
    logs: Array  # One site's conditional log-density at each value.
    sums: Array
    blocked: bool = False  # Whether a hard constraint on several sites has forbidden a change.
    free: Array
    paired: bool = False  # Whether pairs of sites are proposed too.
    first: bool = True


def conditional_sweep(block: Structure, rule: int) -> Move:
    """For any block. If a hard constraint forbids some changes of one site, it changes several at once as well."""
    x, sites = block.position, conditionals(block.target)
    logs, sums = np.zeros((2, sites.choices.max()))
    state = _Conditionals(
        position=x,
        rule=rule,
        sites=sites,
        changed=block.target.cell("changed").reshape(1),
        logs=logs,
        sums=sums,
        free=np.zeros(sites.n, bool),
    )
    return Move("general conditionals", sweep_sites, state, _summary)


def _summary(targets: Sequence[Target], states: Sequence[_Conditionals]) -> dict[str, str]:
    if name := next(filter(None, map(_locked, targets, states)), None):
        warnings.warn(
            f"A constraint forbade every change of one or two elements of {name!r}, so the chains may have "
            "missed most of its states, even if they agree. Write the variables so that the constraint "
            'holds by construction, or make it a finite penalty and use the sampler "tempering".',
            SamplingWarning,
            stacklevel=2,
        )
    whole = "" if states[0].sites.local else ", with a term that is evaluated whole"
    pairs = " + pairs" * any(state.paired for state in states)
    return {"path": f"general conditionals{pairs}{whole}"}


def _locked(target: Target, state: _Conditionals) -> str | None:
    """A variable that a constraint has held still. One or two elements alone are offered all their values."""
    spans = [(part.name, part.slice) for part in target.parts] + [(target.names[0], slice(None))]
    for name, span in spans if state["blocked"] else ():
        if (state["sites"]["choices"][span] > 1).sum() > 2 and not state["free"][span].any():
            return name
    return None


@inline
def _propose(state: _Conditionals, i: int, choice: int) -> float:
    change = propose(state.sites, i, choice)
    if change > -math.inf:
        state.free[i] = True
    elif state.sites.tabled > -math.inf:
        state.blocked = True
    return change


@inline
def _try_another(state: _Conditionals, i: int, rng: Stream) -> float:
    """Propose one of a site's other values. With two values and Barker's rule, that is the heat bath."""
    sites, count = state.sites, state.sites.choices[i]
    other = 0 if count == 2 else below(rng, count - 1)
    change = _propose(state, i, other + (other >= current_choice(sites, i)))
    accepted = uniform(rng) < probability(state.rule, change)
    commit_if(sites, accepted)
    return change if accepted else 0.0


@inline
def _heat_bath(state: _Conditionals, i: int, rng: Stream) -> float:
    sites, logs = state.sites, state.logs
    count, current, coupled = sites.choices[i], current_choice(sites, i), is_coupled(sites, i)
    state.free[i] |= not coupled
    for choice in range(count):
        if choice == current:
            logs[choice] = 0.0
        elif coupled:
            logs[choice] = _propose(state, i, choice)
            commit_if(sites, False)
        else:
            logs[choice] = own_change(sites, i, choice)
    chosen = draw_value(logs, state.sums, count, rng)
    if chosen != current:
        propose(sites, i, chosen)
        commit_if(sites, True)
    return float(logs[chosen])


@jit
def _try_pairs(state: _Conditionals, rng: Stream) -> float:
    """Exchange two sites' choices, or draw both anew; one time in three, go on with another two.

    Each step is symmetric, and so is a run of them. A run can reach any state, through forbidden ones.
    """
    sites, change, steps = state.sites, -math.inf, 0
    while steps == 0 or below(rng, 3) == 0:
        steps += 1
        i, j = below(rng, sites.n), below(rng, sites.n)
        a, b = current_choice(sites, j), current_choice(sites, i)
        if sites.choices[i] != sites.choices[j] or below(rng, 2):
            a, b = below(rng, sites.choices[i]), below(rng, sites.choices[j])
        changed = i != j and a != current_choice(sites, i), i != j and b != current_choice(sites, j)
        if changed[0] or changed[1]:
            propose(sites, i, a)
            change = propose(sites, j, b)
            if steps == 1 and change > -math.inf:
                state.free[i] |= changed[0]
                state.free[j] |= changed[1]
    accepted = uniform(rng) < probability(METROPOLIS, change)
    commit_if(sites, accepted)
    return change if accepted else 0.0


def sweep_sites(state: _Conditionals, target: Target, rng: Stream) -> int:
    sites, change, stale = state.sites, 0.0, state.changed[0] != 0
    for i in range(sites.n if target.changed and not stale else 0):
        stale |= sites.numbers[i] != state.position[i]
    if stale:
        load_sites(sites, state.position)
    for i in range(sites.n):
        if stopped(target):
            return OK
        if sites.choices[i] > 2 and state.rule == HEAT_BATH:
            change += _heat_bath(state, i, rng)
        elif sites.choices[i] > 1:
            change += _try_another(state, i, rng)
    for _ in range(sites.n * state.paired):
        if stopped(target):
            return OK
        change += _try_pairs(state, rng)
    if target.tune or state.first:  # Later, which moves are made must not depend on the states met.
        state.paired, state.first = state.blocked and sites.n > 1, False
    store_sites(sites, state.position)
    state.log_density_change = change
    return OK
