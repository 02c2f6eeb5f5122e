"""Sweeps over any graph, a site at a time."""

import math
from typing import Any

import numpy as np

from ppl.plugin import OK, Pairwise, Stream, below, inline, uniform
from ppl.plugin.lowlevel import address, pointer
from ppl.samplers.discrete.chances import HEAT_BATH, METROPOLIS, byte_buffer, happens, random_bytes
from ppl.samplers.discrete.neighbours import (
    adjacency,
    local_terms,
    penalty,
    row,
    scale_tables,
    score,
    total_score,
)

REBUILD = 1024  # Sweeps between fresh sums of the local fields, which gather rounding errors.


def binary_work(form: Pairwise, rule: int) -> dict[str, Any]:
    """For two values and one layer. A site's log-odds of 1 are its own plus strength times its field."""
    graph, n = adjacency(form), form.graph.n
    tables, weights = graph["tables"][graph["sides"]], graph["weights"]
    lean = tables[:, 1, 0] - tables[:, 0, 0]
    owners = np.repeat(np.arange(n), np.diff(graph["first"]).astype(np.intp))
    return {name: graph[name] for name in ("n", "first", "others")} | {
        "site": form.site,
        "strengths": form.strengths,
        "rule": rule,
        "couplings": weights * (tables[:, 1, 1] - tables[:, 0, 1] - lean),
        "fields_at_zero": np.bincount(owners, weights * lean, n).astype(np.float64),
        "fields": np.zeros(n),
        "seen": np.zeros(n, np.uint8),
        "age": 0,
        "bytes": byte_buffer(n),
    }


@inline
def _flip(work: Any, i: int, sign: float) -> None:
    fields, others, couplings = work.fields, work.others, work.couplings
    for edge in range(work.first[np.uint64(i)], work.first[np.uint64(i + 1)]):
        fields[others[edge]] += sign * couplings[edge]
    work.seen[np.uint64(i)] ^= 1


@inline
def _catch_up(work: Any, x: Any) -> None:
    """Make the fields those of `x`, which something else may have moved."""
    n, seen = work.n, pointer(address(work.seen), np.uint8)
    if work.age % REBUILD == 0:
        for i in range(n):
            work.fields[i], seen[i] = work.fields_at_zero[i], 0
    work.age += 1
    differ = np.uint8(0)
    for i in range(n):
        differ = np.uint8(differ | x[i] ^ seen[i])
    for i in range(n if differ else 0):
        if x[i] != seen[i]:
            _flip(work, i, 2.0 * x[i] - 1)


def sweep_binary(work: Any, x: Any, chain: Any, rng: Stream) -> int:
    """With the local fields kept, a site that stays as it is costs the same at any degree."""
    _catch_up(work, x)
    noise, fields = random_bytes(work.bytes, rng), pointer(address(work.fields), np.float64)
    site, strength, rule, gained = work.site, work.strengths[0], work.rule, 0.0
    for i in range(work.n):
        own, sign = row(site, i), _SIGNS[x[i]]
        gain = sign * (own[1] - own[0] + strength * fields[i])
        if happens(rule, gain, noise[i], rng):
            x[i] ^= 1
            _flip(work, i, sign)
            gained += gain
    chain.gain += gained
    return OK


_SIGNS = np.array([1.0, -1.0])


def general_work(form: Pairwise, rule: int) -> dict[str, Any]:
    return adjacency(form) | {"rule": rule, "odds": np.zeros((2, form.q)), "bytes": byte_buffer(form.graph.n)}


@inline
def _log_density(work: Any, x: Any, i: int, value: int, rest: float) -> Any:
    return local_terms(work, x, i, value, -1) + penalty(work.form, rest + score(work.form, i, value))


def sweep_general(work: Any, x: Any, chain: Any, rng: Stream) -> int:
    """Any number of values and layers, forbidden pairs, and a term in a total."""
    scale_tables(work)
    q, total, noise = work.odds.shape[1], total_score(work, x), random_bytes(work.bytes, rng)
    logs, sums = row(work.odds, 0), row(work.odds, 1)
    for i in range(work.n):
        old: Any = np.int64(x[i])
        new = old
        rest = total - score(work.form, i, old)
        if work.rule == HEAT_BATH:
            top, mass = -math.inf, 0.0
            for value in range(q):
                logs[value] = _log_density(work, x, i, value, rest)
                top = max(top, logs[value])
            for value in range(q):
                mass += math.exp(logs[value] - top)
                sums[value] = mass
            point, new = uniform(rng) * mass, 0
            for value in range(q - 1):
                new += sums[value] < point
        elif q > 1:
            other: Any = below(rng, q - 1)
            other += other >= old
            for value in (old, other):
                logs[value] = _log_density(work, x, i, value, rest)
            if happens(METROPOLIS, logs[other] - logs[old], noise[i], rng):
                new = other
        if new != old:
            chain.gain += logs[new] - logs[old]
            x[i], total = new, rest + score(work.form, i, new)
    return OK
