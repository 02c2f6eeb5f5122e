"""The heat bath on a lattice for any number of values, couplings and site terms, 32 sites at a time."""

import numpy as np

from ppl.plugin import OK, Array, Stream, Target, Workspace, inline
from ppl.plugin.lowlevel import address, aligned, aligned_copy, exp_in_range, pointer, simd, xoshiro
from ppl.samplers.discrete.acceptance import HEAT_BATH, random_bytes
from ppl.samplers.discrete.checkerboard import LANES, load_pairs, store_pairs
from ppl.samplers.discrete.moves import Move, MoveState, Structure

ROW = 8 * LANES  # The bytes of a float64, or of a uint64, in every lane.


class _Vectors(MoveState, Workspace):
    site: Array
    strengths: Array
    starts: Array  # These six are the `Checkerboard`'s.
    patterns: Array
    first: Array
    offsets: Array
    weights: Array
    units: Array
    columns: Array  # The table of pair terms in compressed columns, one for each value of a neighbour.
    rows: Array
    terms: Array
    odds: Array  # The log-odds of each value, in each lane.
    neighbours: Array
    zeros: Array
    seeds: Array  # A random stream for each lane, as four rows,
    words: Array  # and its latest 64 bits.


def vector_sweep(block: Structure, rule: int) -> Move | None:
    if rule != HEAT_BATH or (board := block.checkerboard) is None:
        return None
    form = block.form
    # A constant added to a neighbour's column changes no odds. This one leaves a Potts table diagonal.
    table = form.tables[0] - np.sort(form.tables[0], axis=0)[(form.q - 1) // 2]
    theirs, own = np.nonzero(table.T)
    state = _Vectors(
        position=block.position,
        site=form.site,
        strengths=form.strengths,
        **{name: getattr(board, name) for name in ("starts", "patterns", "first", "offsets")},
        weights=aligned_copy(board.weights),
        units=aligned_copy(board.units, np.uint16),
        columns=np.searchsorted(theirs, np.arange(form.q + 1)),
        rows=np.ascontiguousarray(own),
        terms=table[own, theirs],
        odds=aligned((form.q, LANES)),
        neighbours=aligned((np.diff(board.first).max(), LANES), np.uint16),
        zeros=aligned(LANES),
        seeds=aligned(4 * LANES, np.uint64),
        words=aligned(LANES, np.uint64),
    )
    return Move("lattice vectors", sweep_by_vectors, state)


@inline
def _site_terms(state: _Vectors, start: int, pattern: int) -> None:
    """Start `state.odds` from the terms of a visit's own sites."""
    site, odds, q = pointer(address(state.site), np.float64), address(state.odds), state.site.shape[1]
    if len(state.site) == 1:
        for value in range(q):
            simd.store(odds + ROW * value, simd.load(address(state.zeros), np.float64, LANES) + site[value])
        return
    units, last = pointer(address(state.units) + 64 * pattern, np.uint16), state.position.size - 1
    for value in range(q):
        for lane in range(LANES):
            i = min(start + 2 * lane + int(np.int64(units[lane] >> 8)), last)
            pointer(odds, np.float64)[LANES * value + lane] = site[i * q + value]


@inline
def _edge_terms(state: _Vectors, codes: int, start: int, pattern: int, units: simd.Vector) -> None:
    """Add the edges' terms to `state.odds`, from the total weight of the neighbours with each value."""
    first, count = state.first[pattern], state.first[pattern + 1] - state.first[pattern]
    offsets = pointer(address(state.offsets) + 8 * first, np.int64)
    weights, n = address(state.weights) + ROW * first, state.position.size
    odds, neighbours, strength = address(state.odds), address(state.neighbours), state.strengths[0]
    columns, rows, terms = pointer(address(state.columns), np.int64), state.rows, state.terms
    for entry in range(count):
        pairs = load_pairs(codes, start + offsets[entry], n, True)
        simd.store(neighbours + 64 * entry, pairs & units * 255)
    for theirs in range(state.site.shape[1]):
        weight = simd.load(address(state.zeros), np.float64, LANES)
        for entry in range(count if columns[theirs] < columns[theirs + 1] else 0):
            matches = simd.load(neighbours + 64 * entry, np.uint16, LANES) == units * theirs
            weight = simd.where(matches, weight + simd.load(weights + ROW * entry, np.float64, LANES), weight)
        for term in range(np.uint64(columns[theirs]), np.uint64(columns[theirs + 1])):
            row = odds + ROW * rows[term]
            simd.store(row, simd.load(row, np.float64, LANES) + weight * (strength * terms[term]))


@inline
def _draw(odds: int, q: int, words: int, zeros: int) -> simd.Vector:
    """A value in each lane, by the log-odds at an address."""
    top = simd.load(odds, np.float64, LANES)
    for value in range(1, q):
        row = simd.load(odds + ROW * value, np.float64, LANES)
        top = simd.where(top < row, row, top)
    total = simd.load(zeros, np.float64, LANES)
    for value in range(q):
        relative = simd.load(odds + ROW * value, np.float64, LANES) - top
        total += exp_in_range(simd.where(-700.0 < relative, relative, -700.0))  # noqa: SIM300
        simd.store(odds + ROW * value, total)
    bits = simd.load(words, np.uint64, LANES)
    point = (simd.reinterpret((bits >> 12) | 0x3FF0000000000000, np.float64) - (1 - 2.0**-53)) * total
    drawn = simd.load(zeros, np.uint16, LANES)
    for value in range(q - 1):
        drawn = drawn + simd.ones(simd.load(odds + ROW * value, np.float64, LANES) < point)
    return drawn


@inline
def _step_streams(seeds: int, words: int) -> None:
    """Eight lanes at a time, since all 32 would not fit in the registers."""
    for lanes in range(0, ROW, 64):
        at = seeds + lanes
        a, b = simd.load(at, np.uint64, 8), simd.load(at + ROW, np.uint64, 8)
        stepped = xoshiro(a, b, simd.load(at + 2 * ROW, np.uint64, 8), simd.load(at + 3 * ROW, np.uint64, 8))
        simd.store(words + lanes, stepped[0])
        for k in range(4):
            simd.store(at + k * ROW, stepped[1 + k])


def sweep_by_vectors(state: _Vectors, target: Target, rng: Stream) -> int:
    n, codes, seeds = target.dim, address(state.position), address(random_bytes(state.seeds, rng))
    for visit in range(state.starts.size):
        start, pattern = state.starts[visit], state.patterns[visit]
        units = simd.load(address(state.units) + 64 * pattern, np.uint16, LANES)
        _step_streams(seeds, address(state.words))
        _site_terms(state, start, pattern)
        _edge_terms(state, codes, start, pattern, units)
        drawn = _draw(address(state.odds), state.site.shape[1], address(state.words), address(state.zeros))
        pairs = load_pairs(codes, start, n, True)
        store_pairs(codes, start, n, (pairs ^ pairs & units * 255) + drawn * units)
    return OK
