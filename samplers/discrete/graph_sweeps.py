"""Sweeps of a pairwise form over any graph, a site at a time."""

import numpy as np

from ppl.plugin import OK, Array, Stream, Target, Workspace, below, inline
from ppl.plugin.lowlevel import address, pointer
from ppl.samplers.discrete.acceptance import (
    HEAT_BATH,
    METROPOLIS,
    accepts,
    byte_buffer,
    draw_value,
    random_bytes,
)
from ppl.samplers.discrete.constraints import may_trap
from ppl.samplers.discrete.moves import Move, MoveState, Structure
from ppl.samplers.discrete.neighbours import (
    Adjacency,
    local_terms,
    penalty,
    row,
    scale_tables,
    score,
    total_score,
)

REBUILD = 1024  # Sweeps between fresh sums of the local fields, which gather rounding errors.
_SIGNS = np.array([1.0, -1.0])


class _Binary(MoveState, Workspace):
    """A site's log-odds of 1 are those of its own term, plus the strength times its local field."""

    rule: int
    site: Array
    strengths: Array
    first: Array  # As in `Adjacency`.
    others: Array
    couplings: Array  # What a 1 at one end of an edge adds to the local field at the other.
    fields_at_zero: Array
    fields: Array
    seen: Array  # The position to which `fields` belong.
    age: int = 0
    noise: Array


def _binary_couplings(graph: Adjacency) -> tuple[Array, Array]:
    """The `couplings` and `fields_at_zero` of a `_Binary`."""
    tables, n = graph.tables[graph.sides], len(graph.first) - 1
    odds_at_zero = tables[:, 1, 0] - tables[:, 0, 0]
    owners = np.repeat(np.arange(n), np.diff(graph.first).astype(np.intp))
    couplings = graph.weights * (tables[:, 1, 1] - tables[:, 0, 1] - odds_at_zero)
    return couplings, np.bincount(owners, graph.weights * odds_at_zero, n).astype(np.float64)


def binary_sweep(block: Structure, rule: int) -> Move | None:
    """For two values and one table. With the local fields kept, only a flip costs the site's degree."""
    if not block.has_one_table or block.form.q != 2:
        return None
    graph, n = block.adjacency, block.position.size
    couplings, fields_at_zero = block.shared(_binary_couplings, graph)
    state = _Binary(
        position=block.position,
        rule=rule,
        site=block.form.site,
        strengths=block.form.strengths,
        first=graph.first,
        others=graph.others,
        couplings=couplings,
        fields_at_zero=fields_at_zero,
        fields=np.zeros(n),
        seen=np.zeros(n, np.uint8),
        noise=byte_buffer(n),
    )
    return Move("binary graph", sweep_binary, state)


@inline
def _flip(state: _Binary, i: int, sign: float) -> None:
    fields, others, couplings = state.fields, state.others, state.couplings
    for edge in range(state.first[np.uint64(i)], state.first[np.uint64(i + 1)]):
        fields[others[edge]] += sign * couplings[edge]
    state.seen[np.uint64(i)] ^= 1


@inline
def _catch_up(state: _Binary, x: Array, n: int) -> None:
    """Make the fields those of `x`, which something else may have moved."""
    seen = pointer(address(state.seen), np.uint8)
    if state.age % REBUILD == 0:
        for i in range(n):
            state.fields[i], seen[i] = state.fields_at_zero[i], 0
    state.age += 1
    differ = np.uint8(0)
    for i in range(n):
        differ = np.uint8(differ | x[i] ^ seen[i])
    for i in range(n if differ else 0):
        if x[i] != seen[i]:
            _flip(state, i, 2.0 * x[i] - 1)


def sweep_binary(state: _Binary, target: Target, rng: Stream) -> int:
    x = pointer(address(state.position), np.uint8)
    _catch_up(state, x, target.dim)
    noise, fields = random_bytes(state.noise, rng), pointer(address(state.fields), np.float64)
    site, strength, rule, added = state.site, state.strengths[0], state.rule, 0.0
    for i in range(target.dim):
        own, sign = row(site, i), _SIGNS[x[i]]
        change = sign * (own[1] - own[0] + strength * fields[i])
        if accepts(rule, change, noise[i], rng):
            x[i] ^= 1
            _flip(state, i, sign)
            added += change
    state.log_density_change = added
    return OK


class _Pairwise(MoveState, Workspace):
    rule: int
    graph: Adjacency
    logs: Array  # One site's conditional log-density at each value.
    sums: Array
    noise: Array


def pairwise_sweep(block: Structure, rule: int) -> Move | None:
    """For any number of values and layers, forbidden pairs, and a term in a total."""
    if not block.is_pairwise or may_trap(block.form):
        return None
    x, (logs, sums) = block.position, np.zeros((2, block.form.q))
    state = _Pairwise(
        position=x, rule=rule, graph=block.adjacency, logs=logs, sums=sums, noise=byte_buffer(x.size)
    )
    return Move("pairwise graph", sweep_pairwise, state)


@inline
def _log_density(graph: Adjacency, x: Array, i: int, value: int, rest: float) -> float:
    return local_terms(graph, x, i, value, -1) + penalty(graph.form, rest + score(graph.form, i, value))


def sweep_pairwise(state: _Pairwise, target: Target, rng: Stream) -> int:
    x, graph, q = pointer(address(state.position), np.uint8), state.graph, state.logs.size
    logs, sums = pointer(address(state.logs), np.float64), pointer(address(state.sums), np.float64)
    scale_tables(graph)
    total, noise, added = total_score(graph.form, x, target.dim), random_bytes(state.noise, rng), 0.0
    for i in range(target.dim):
        old = new = int(np.int64(x[i]))
        rest = total - score(graph.form, i, old)
        if state.rule == HEAT_BATH:
            top = -np.inf
            for value in range(q):
                logs[value] = _log_density(graph, x, i, value, rest)
                top = max(top, logs[value])
            new = draw_value(logs, sums, q, top, rng)
        elif q > 1:
            other = below(rng, q - 1)
            other += other >= old
            for value in (old, other):
                logs[value] = _log_density(graph, x, i, value, rest)
            if accepts(METROPOLIS, logs[other] - logs[old], noise[i], rng):
                new = other
        if new != old:
            added += logs[new] - logs[old]
            x[i], total = new, rest + score(graph.form, i, new)
    state.log_density_change = added
    return OK
