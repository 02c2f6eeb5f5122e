"""The heat bath on a lattice for any number of values, couplings and site terms, 32 sites at a time."""

from typing import Any

import numpy as np

from ppl.plugin import OK, Pairwise, Stream, inline
from ppl.plugin.lowlevel import address, aligned, aligned_copy, pointer
from ppl.samplers.discrete.chances import random_bytes
from ppl.samplers.discrete.lanes import (
    LANES,
    exp_of_negative,
    load,
    load_pairs,
    load_streams,
    next_bits,
    ones,
    reinterpret,
    store,
    store_pairs,
    where,
)
from ppl.samplers.discrete.stencil import Stencil

ROW = 8 * LANES  # The bytes of a float64 in every lane.


def vector_work(form: Pairwise, stencil: Stencil) -> dict[str, Any]:
    # A constant added to a neighbour's column changes no odds. This one leaves a Potts table diagonal.
    table = form.tables[0] - np.sort(form.tables[0], axis=0)[(form.q - 1) // 2]
    theirs, own = np.nonzero(table.T)
    return {name: getattr(stencil, name) for name in ("starts", "patterns", "first", "offsets")} | {
        "n": form.graph.n,
        "site": form.site,
        "strengths": form.strengths,
        "weights": aligned_copy(stencil.weights),
        "units": aligned_copy(stencil.units, np.uint16),
        "columns": np.searchsorted(theirs, np.arange(form.q + 1)),
        "rows": np.ascontiguousarray(own),
        "terms": table[own, theirs],
        "odds": aligned((form.q, LANES)),
        "neighbours": aligned((np.diff(stencil.first).max(), LANES), np.uint16),
        "zeros": aligned(LANES),
        "scratch": aligned(4 * LANES, np.uint64),
    }


@inline
def _site_terms(work: Any, start: Any, pattern: Any) -> None:
    """Start `work.odds` from the terms of a visit's own sites."""
    site, odds, q = pointer(address(work.site), np.float64), address(work.odds), work.site.shape[1]
    if len(work.site) == 1:
        for value in range(q):
            store(odds + ROW * value, load(address(work.zeros), np.float64, LANES) + site[value])
        return
    units, last = pointer(address(work.units) + 64 * pattern, np.uint16), work.n - 1
    for value in range(q):
        for lane in range(LANES):
            i = min(start + 2 * lane + np.int64(units[lane] >> 8), last)
            pointer(odds, np.float64)[LANES * value + lane] = site[i * q + value]


@inline
def _edge_terms(work: Any, codes: int, start: Any, pattern: Any, units: Any) -> None:
    """Add the edges' terms to `work.odds`, from the total weight of the neighbours with each value."""
    first, count = work.first[pattern], work.first[pattern + 1] - work.first[pattern]
    offsets, weights = (
        pointer(address(work.offsets) + 8 * first, np.int64),
        address(work.weights) + ROW * first,
    )
    odds, neighbours, strength = address(work.odds), address(work.neighbours), work.strengths[0]
    columns, rows, terms = pointer(address(work.columns), np.int64), work.rows, work.terms
    for entry in range(count):
        store(neighbours + 64 * entry, load_pairs(codes, start + offsets[entry], work.n, True) & units * 255)
    for theirs in range(work.site.shape[1]):
        weight = load(address(work.zeros), np.float64, LANES)
        for entry in range(count if columns[theirs] < columns[theirs + 1] else 0):
            matches = load(neighbours + 64 * entry, np.uint16, LANES) == units * theirs
            weight = where(matches, weight + load(weights + ROW * entry, np.float64, LANES), weight)
        for term in range(np.uint64(columns[theirs]), np.uint64(columns[theirs + 1])):
            row = odds + ROW * rows[term]
            store(row, load(row, np.float64, LANES) + weight * (strength * terms[term]))


@inline
def _draw(odds: int, q: int, words: Any, zeros: int) -> Any:
    """A value in each lane, by the log-odds at an address."""
    top = load(odds, np.float64, LANES)
    for value in range(1, q):
        row = load(odds + ROW * value, np.float64, LANES)
        top = where(top < row, row, top)
    total = load(zeros, np.float64, LANES)
    for value in range(q):
        total = total + exp_of_negative(load(odds + ROW * value, np.float64, LANES) - top)
        store(odds + ROW * value, total)
    point = (reinterpret((words >> 12) | 0x3FF0000000000000, np.float64) - (1 - 2.0**-53)) * total
    drawn = load(zeros, np.uint16, LANES)
    for value in range(q - 1):
        drawn = drawn + ones(load(odds + ROW * value, np.float64, LANES) < point)
    return drawn


def sweep_by_vectors(work: Any, x: Any, chain: Any, rng: Stream) -> int:
    random_bytes(work.scratch, rng)
    n, codes, streams = work.n, address(x), load_streams(address(work.scratch), LANES)
    for visit in range(work.starts.size):
        start, pattern = np.int64(work.starts[visit]), np.int64(work.patterns[visit])
        units = load(address(work.units) + 64 * pattern, np.uint16, LANES)
        _site_terms(work, start, pattern)
        _edge_terms(work, codes, start, pattern, units)
        words, streams = next_bits(streams)
        drawn = _draw(address(work.odds), work.site.shape[1], words, address(work.zeros))
        pairs = load_pairs(codes, start, n, True)
        store_pairs(codes, start, n, (pairs ^ pairs & units * 255) + drawn * units)
    return OK
