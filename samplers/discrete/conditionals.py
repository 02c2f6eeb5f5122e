"""Single-site sweeps on general conditionals: for finite priors, and for fields that are not pairwise."""

import math
import warnings
from collections.abc import Sequence

import numpy as np

from ppl.diagnostics import SamplingWarning
from ppl.plugin import OK, Array, Stream, Target, below, inline, jit, stopped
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
from ppl.samplers.discrete.acceptance import HEAT_BATH, METROPOLIS, accepts, draw_value
from ppl.samplers.discrete.constraints import BARRIER, seems_connected
from ppl.samplers.discrete.moves import Move, MoveState, Structure


class Conditionals(MoveState):
    rule: int
    sites: Sites
    changed: Array  # The whole sampler's `target.changed`, which leaves out what its other moves did.
    logs: Array  # One site's conditional log-density at each value.
    sums: Array
    copies: int  # A pair of sites lies within one of so many equal stretches, which are independent.
    steepest: float = 0.0  # The most negative change of log-density proposed, without the sites' own terms.
    paired: bool = False  # Whether pairs of sites are proposed too.
    first: bool = True  # Whether no sweep has been made.


def conditional_sweep(block: Structure, rule: int) -> Move:
    """For any block. If a hard constraint forbids some changes of one site, it changes several at once as well."""
    x, sites = block.position, conditionals(block.target)
    logs, sums = np.zeros((2, sites.choices.max()))
    state = Conditionals(
        position=x,
        rule=rule,
        sites=sites,
        changed=block.target.cell("changed").reshape(1),
        logs=logs,
        sums=sums,
        copies=block.copies if len(block.target.names) == 1 else 1,
    )
    return Move("general conditionals", sweep_sites, state, _summary)


def _summary(targets: Sequence[Target], states: Sequence[Conditionals]) -> dict[str, str]:
    pairs = any(state.paired for state in states)
    target, steepest = targets[0], min(state.steepest for state in states)
    # Random starts show up finite barriers as chains that disagree, and tempering crosses them.
    doubtful = steepest < -BARRIER and target.has_init and not target.replica.density.parameters
    tests = [True] * (steepest == -math.inf) + [False] * doubtful
    if states[0].sites.interacting and not all(seems_connected(target, pairs, hard) for hard in tests):
        warnings.warn(
            f"Constraints or strong couplings seem to split the states of {', '.join(map(repr, target.names))} into "
            "classes that the sampler cannot cross, so the chains may have missed most of them, even if they agree. "
            "Write the variables so that constraints hold by construction, or use finite terms and 'tempering'.",
            SamplingWarning,
            stacklevel=2,
        )
    whole = "" if states[0].sites.local else ", with a term that is evaluated whole"
    return {"path": f"general conditionals{' + pairs' * pairs}{whole}"}


@inline
def _propose(state: Conditionals, i: int, choice: int) -> float:
    change = propose(state.sites, i, choice)
    if state.sites.tabled > -math.inf:
        state.steepest = min(state.steepest, change - state.sites.tabled)
    return change


@inline
def _try_another(state: Conditionals, i: int, rng: Stream) -> float:
    """Propose one of a site's other values. With two values and Barker's rule, that is the heat bath."""
    sites, count = state.sites, state.sites.choices[i]
    other = 0 if count == 2 else below(rng, count - 1)
    change = _propose(state, i, other + (other >= current_choice(sites, i)))
    accepted = accepts(state.rule, change, below(rng, 256), rng)
    commit_if(sites, accepted)
    return change if accepted else 0.0


@inline
def _heat_bath(state: Conditionals, i: int, rng: Stream) -> float:
    sites, logs, top = state.sites, state.logs, 0.0
    count, current, coupled = sites.choices[i], current_choice(sites, i), is_coupled(sites, i)
    for choice in range(count):
        if choice == current:
            logs[choice] = 0.0
        elif coupled:
            logs[choice] = _propose(state, i, choice)
            commit_if(sites, False)
        else:
            logs[choice] = own_change(sites, i, choice)
        top = max(top, logs[choice])
    chosen = draw_value(logs, state.sums, count, top, rng)
    if chosen != current:
        propose(sites, i, chosen)
        commit_if(sites, True)
    return float(logs[chosen])


@jit
def _try_pairs(state: Conditionals, rng: Stream) -> float:
    """Our move: swap two sites' values, or draw both anew; one time in three, go on with another two.

    Each step is symmetric, and so is a run of them. A run can reach any state, through forbidden ones.
    """
    sites, change, steps = state.sites, -math.inf, 0
    size = sites.n // state.copies
    first = size * below(rng, state.copies) if state.copies > 1 else 0
    while steps == 0 or below(rng, 3) == 0:
        steps += 1
        i, j = first + below(rng, size), first + below(rng, size)
        a, b = current_choice(sites, j), current_choice(sites, i)
        if sites.choices[i] != sites.choices[j] or below(rng, 2):
            a, b = below(rng, sites.choices[i]), below(rng, sites.choices[j])
        if i != j and (a != current_choice(sites, i) or b != current_choice(sites, j)):
            propose(sites, i, a)
            change = propose(sites, j, b)
    accepted = accepts(METROPOLIS, change, below(rng, 256), rng)
    commit_if(sites, accepted)
    return change if accepted else 0.0


def sweep_sites(state: Conditionals, target: Target, rng: Stream) -> int:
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
        state.paired, state.first = sites.interacting and state.steepest == -math.inf, False
    store_sites(sites, state.position)
    state.log_density_change = change
    return OK
