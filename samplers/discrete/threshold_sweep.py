"""The sweep for two values on a lattice whose sites feel only a few distinct local fields.

Each site compares 16 random bits with a threshold from a table, and draws more only on a tie: no
probability is rounded.
"""

import math
from typing import Any

import numpy as np
from numba import types

from ppl.plugin import OK, Array, Pairwise, Record, Stream, inline, jit, random_bits, uniform
from ppl.plugin.lowlevel import RecordType, Team, address, aligned, c_function, in_parallel, pointer
from ppl.samplers.discrete.chances import chance
from ppl.samplers.discrete.lanes import (
    LANES,
    bits,
    load,
    load_pairs,
    load_streams,
    look_up,
    next_bits,
    prefetch,
    reinterpret,
    store,
    store_pairs,
    where,
)
from ppl.samplers.discrete.stencil import Stencil

LEVELS = 15  # The table has 16 entries for each value. The last never flips: it is for idle lanes.
BATCH = 64  # Adjacent visits decided before any is stored, since a load that straddles a fresh store stalls.
HEADER, UNROLLED = 3, 3
LARGE, PARTS = 2**22, 24  # From this many sites, threads repay the cost of starting them.


def threshold_work(form: Pairwise, stencil: Stencil, rule: int) -> dict[str, Any] | None:
    """The work of `sweep_by_thresholds`, if every local field is one of LEVELS equally spaced ones."""
    if form.q != 2 or len(form.site) > 1 or not stencil.weights.any():
        return None
    (low, mixed), (_, high) = form.tables[0]
    # The log-odds of a 1 are the sum over neighbours j of weight * (lean + coupling * x[j]).
    lean, coupling, active = mixed - low, high + low - 2 * mixed, stencil.units != 0
    smallest = np.abs(stencil.weights[stencil.weights != 0]).min()
    lowest = stencil.sums(lean * stencil.weights + np.minimum(coupling * stencil.weights, 0))[active].min()
    for step in abs(coupling) * smallest / np.array([1, 2]) if coupling else ():
        weights = stencil.weights * (coupling / step)
        bases = np.where(active, (lean * stencil.sums(stencil.weights) - lowest) / step, LEVELS)
        top = (bases + stencil.sums(np.maximum(weights, 0)))[active].max()
        if top < LEVELS - 0.5 and all(np.abs(part - part.round()).max() < 1e-12 for part in (weights, bases)):
            break
    else:
        return None
    n, batches, colours = form.graph.n, *_batches(stencil)
    # The parts of a stage may run at once. They depend on the size alone, and so do the draws.
    stages = (
        np.linspace(colours[:-1], colours[1:], PARTS + 1, axis=1) if n >= LARGE else colours[None, [0, -1]]
    )
    parts = stages.shape[1] - 1
    plan = Record(
        _rows(stencil, bases.round(), weights.round(), n)
        | {
            "n": n,
            "batches": batches,
            "stages": np.ascontiguousarray(stages, np.int64),
            "thresholds": aligned(LANES, np.uint16),
            "remainders": np.zeros(LANES),
            "seeds": aligned((parts, 40), np.uint64),
            "ahead": n // form.graph.shape[0] + 2048,  # Past the farthest neighbour.
            "codes": 0,
            "stage": 0,
            "threads": 1,
        }
    )
    jobs = [
        Record({"plan": plan, "index": k, "results": aligned((BATCH, LANES), np.uint16)})
        for k in range(parts)
    ]
    return {
        "plan": plan,
        "jobs": jobs,
        "worker": c_function(_sweep_parts, types.int64(RecordType(jobs[0].layout))),
        "team": Team(1),
        "site": form.site,
        "strengths": form.strengths,
        "rule": rule,
        "fields": lowest + step * np.arange(round(top) + 1),
        "strength": math.nan,
        "bias": math.nan,
    }


def _batches(stencil: Stencil) -> tuple[Array, Array]:
    """Rows (first visit, visits, first site), and the row at which each colour begins."""
    breaks = np.append(np.diff(stencil.starts, prepend=0) != 2 * LANES, True)
    breaks[::BATCH] = breaks[stencil.colours] = True
    firsts = np.flatnonzero(breaks)
    rows = np.stack([firsts[:-1], np.diff(firsts), stencil.starts[firsts[:-1]]], axis=1)
    return rows, np.searchsorted(firsts, stencil.colours)


def _rows(stencil: Stencil, bases: Array, weights: Array, n: int) -> dict[str, Array]:
    """Each pattern as rows of factors, whose sum of products leaves the table's index in a lane's high byte.

    The rows are its units, its bases, the factor of the lane's own two bytes, then UNROLLED or more for
    neighbours, which an offset of zero ends. The low byte starts at 128: it never carries or borrows.
    """
    units, lifts = stencil.units[stencil.owners], 256 * (stencil.units == 1) + (stencil.units == 256)
    # A neighbour in the same lane comes with the site's own load.
    inside = stencil.offsets[:, None] == np.where(units == 1, 1, -1)
    own, weights = 16 * lifts + stencil.sums(weights * inside) * stencil.units, weights * ~inside
    needed = weights.any(axis=1)
    owners = stencil.owners[needed]
    counts = np.bincount(owners, minlength=len(own))
    ends = np.append(0, np.cumsum(HEADER + np.maximum(counts, UNROLLED)))
    heads, rows, offsets = ends[:-1], aligned((ends[-1], LANES), np.int16), np.zeros(ends[-1] + 1, np.int64)
    rows[heads], rows[heads + 1], rows[heads + 2] = stencil.units, 256 * bases + 128, own
    places = heads[owners] + HEADER + np.arange(len(owners)) - np.searchsorted(owners, owners)
    rows[places], offsets[places] = weights[needed] * lifts[owners], stencil.offsets[needed]
    visits = 2 * heads[stencil.patterns] + stencil.reaches_outside(n)
    return {"visits": visits.astype(np.uint32), "rows": rows, "offsets": offsets}


@inline
def _tabulate(work: Any) -> None:
    """The chance to flip, for each value and local field, as 16 bits and what they leave."""
    strength, bias = work.strengths[0], work.site[0, 1] - work.site[0, 0]
    if strength == work.strength and bias == work.bias:
        return
    work.strength, work.bias = strength, bias
    for level in range(work.fields.size):
        for value in range(2):
            scaled = 65536 * chance(work.rule, (1 - 2 * value) * (bias + strength * work.fields[level]))
            whole = int(min(scaled, 65535.0)) if scaled > 0 else 0
            work.plan.thresholds[16 * value + level] = whole
            work.plan.remainders[16 * value + level] = scaled - whole


@inline
def _table_index(codes: int, start: int, n: int, rows: int, offsets: Any, careful: bool) -> tuple[Any, Any]:
    """A visit's bytes, and each lane's place in the table."""
    own = load_pairs(codes, start, n, careful)
    total = _factors(rows, 1) + own * _factors(rows, 2)
    for row in range(HEADER, HEADER + UNROLLED):
        total = total + load_pairs(codes, start + offsets[row], n, careful) * _factors(rows, row)
    row = HEADER + UNROLLED
    while offsets[row]:
        total = total + load_pairs(codes, start + offsets[row], n, careful) * _factors(rows, row)
        row += 1
    return own, total >> 8


@inline
def _factors(rows: int, row: int) -> Any:
    return load(rows + 2 * LANES * row, np.uint16, LANES)


@jit
def _settle_ties(plan: Any, ties: int, seeds: int, units: int, result: int) -> None:
    """The lanes' places are at `seeds`, in front of the stream for ties."""
    places, rng = pointer(seeds, np.uint16), pointer(seeds + 256, np.uint64)
    for lane in range(LANES):
        if ties >> lane & 1 and uniform(rng) < plan.remainders[places[lane]]:
            pointer(result, np.uint16)[lane] ^= pointer(units, np.uint16)[lane]


@inline
def _sweep_part(plan: Any, part: int, results: int) -> None:
    n, codes, all_rows, all_offsets = plan.n, plan.codes, address(plan.rows), address(plan.offsets)
    table, seeds = load(address(plan.thresholds), np.uint16, LANES), address(plan.seeds) + 320 * part
    streams, batches = load_streams(seeds, 8), pointer(address(plan.batches), np.int64)
    ahead = plan.ahead
    for batch in range(plan.stages[plan.stage, part], plan.stages[plan.stage, part + 1]):
        first, count, begin = batches[3 * batch], batches[3 * batch + 1], batches[3 * batch + 2]
        visits = pointer(address(plan.visits) + 4 * first, np.uint32)
        for visit in range(count):
            start, head = begin + 64 * visit, np.int64(visits[visit]) >> 1
            rows, offsets = all_rows + 64 * head, pointer(all_offsets + 8 * head, np.int64)
            if visits[visit] & 1:  # It reaches outside the array. The other branch compiles with no checks.
                own, place = _table_index(codes, start, n, rows, offsets, True)
            else:
                own, place = _table_index(codes, start, n, rows, offsets, False)
            prefetch(codes + start + ahead)
            words, streams = next_bits(streams)
            noise, threshold = reinterpret(words, np.uint16), look_up(table, place)
            store(results + 64 * visit, where(noise < threshold, own ^ _factors(rows, 0), own))
            ties = bits(noise == threshold)
            if ties:
                store(seeds, place)
                _settle_ties(plan, ties, seeds, rows, results + 64 * visit)
        for visit in range(count):
            store_pairs(codes, begin + 64 * visit, n, load(results + 64 * visit, np.uint16, LANES))


def _sweep_parts(job: Any) -> int:
    """One thread's share of a stage. What it reads of another's bytes either stays the same or is not used."""
    plan, parts = job.plan, len(job.plan.seeds)
    for part in range(parts * job.index // plan.threads, parts * (job.index + 1) // plan.threads):
        _sweep_part(plan, part, address(job.results))
    return OK


def sweep_by_thresholds(work: Any, x: Any, chain: Any, rng: Stream) -> int:
    _tabulate(work)
    plan = work.plan
    plan.codes, plan.threads = address(x), min(chain.threads, len(plan.seeds))
    for stage in range(len(plan.stages)):
        plan.stage = stage
        for part in range(len(plan.seeds)):
            for word in range(36):
                plan.seeds[part, word] = random_bits(rng)
        in_parallel(work.team, work.worker, work.jobs, plan.threads)
    return OK
