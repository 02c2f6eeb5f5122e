"""The sweep for two values on a lattice whose sites feel only a few distinct local fields.

Each site compares 16 random bits with a threshold from a table, and draws more only on a tie: no
probability is rounded.
"""

import math

import numpy as np

from ppl.plugin import OK, Array, Stream, Target, Workspace, inline, jit, uniform
from ppl.plugin.lowlevel import (
    Team,
    address,
    aligned,
    compile_for,
    in_parallel,
    pointer,
    simd,
    xoshiro,
)
from ppl.samplers.discrete.acceptance import probability, random_bytes
from ppl.samplers.discrete.checkerboard import LANES, Checkerboard, load_pairs, store_pairs
from ppl.samplers.discrete.moves import Move, MoveState, Structure

LEVELS = 15  # The table has 16 entries for each value. The last never flips: it is for idle lanes.
BATCH = 64  # Adjacent visits decided before any is stored, since a load that straddles a fresh store stalls.
UNITS, BASES, OWN, HEADER = range(4)  # The first rows of a pattern, and their number.
UNROLLED = 3
LARGE, PARTS = 2**22, 24  # From this many sites, threads repay the cost of starting them.


class _Part(Workspace):
    """What one part of a stage writes, apart from its sites."""

    seeds: Array  # Of eight random streams, whose 64 bits serve four lanes each.
    tie_stream: Array
    places: Array  # Each lane's place in the table, when there is a tie.
    results: Array  # Of one batch.


class _Schedule(Workspace):
    codes: Array
    visits: Array  # These three come from `_rows`.
    rows: Array
    offsets: Array
    batches: Array
    stages: Array  # The batch at which each part of each stage begins. The parts of a stage may run at once.
    parts: list[_Part]
    thresholds: Array  # The probability of a flip, for each value and local field, in 16 bits,
    remainders: Array  # and what those leave out.
    ahead: int  # How far on to prefetch.
    stage: int = 0
    threads: int


class _Job(Workspace):
    schedule: _Schedule
    thread: int


class Thresholds(MoveState, Workspace):
    rule: int
    repeats: int = 1  # Sweeps in a step.
    site: Array
    strengths: Array
    fields: Array  # The local fields that occur.
    # The thresholds were computed for this strength, and these odds of the site term.
    strength: float = math.nan
    bias: float = math.nan
    schedule: _Schedule
    team: Team
    worker: int
    jobs: list[_Job]


def threshold_sweep(block: Structure, rule: int) -> Move | None:
    """None unless every local field is one of LEVELS equally spaced ones."""
    if not block.has_one_table or block.form.q != 2 or len(block.form.site) > 1:
        return None
    form, board = block.form, block.checkerboard
    if board is None or not board.weights.any():
        return None
    if (tables := block.shared(_tables, board, form.tables[0], form.graph.n)) is None:
        return None
    n, (fields, (visits, rows, offsets), (batches, colours)) = form.graph.n, tables
    # The parts depend on the size alone, and so do the draws.
    stages = (
        np.linspace(colours[:-1], colours[1:], PARTS + 1, axis=1) if n >= LARGE else colours[None, [0, -1]]
    )
    parts = [
        _Part(
            seeds=aligned(32, np.uint64),
            tie_stream=aligned(4, np.uint64),
            places=aligned(LANES, np.uint16),
            results=aligned((BATCH, LANES), np.uint16),
        )
        for _ in range(stages.shape[1] - 1)
    ]
    schedule = _Schedule(
        codes=block.position,
        visits=visits,
        rows=rows,
        offsets=offsets,
        batches=batches,
        stages=np.ascontiguousarray(stages, np.int64),
        parts=parts,
        thresholds=aligned(LANES, np.uint16),
        remainders=np.zeros(LANES),
        ahead=n // form.graph.shape[0] + 2048,  # Past the farthest neighbour.
        threads=min(block.target.threads, len(parts)),
    )
    jobs = [_Job(schedule=schedule, thread=k) for k in range(schedule.threads)]
    state = Thresholds(
        position=block.position,
        rule=rule,
        site=form.site,
        strengths=form.strengths,
        fields=fields,
        schedule=schedule,
        team=Team(len(jobs)),
        worker=compile_for(_sweep_parts, jobs[0]),
        jobs=jobs,
    )
    return Move("lattice thresholds", sweep_by_thresholds, state)


def _tables(
    board: Checkerboard, table: Array, n: int
) -> tuple[Array, tuple[Array, ...], tuple[Array, ...]] | None:
    """The local fields that occur, the `_rows` and the `_batches`."""
    (low, mixed), (_, high) = table
    # The log-odds of a 1 are the sum over neighbours j of weight * (odds_at_zero + coupling * x[j]).
    odds_at_zero, coupling, active = mixed - low, high + low - 2 * mixed, board.units != 0
    smallest = np.abs(board.weights[board.weights != 0]).min()
    lowest = board.sums(odds_at_zero * board.weights + np.minimum(coupling * board.weights, 0))[active].min()
    for step in abs(coupling) * smallest / np.array([1, 2]) if coupling else ():
        weights = board.weights * (coupling / step)
        bases = np.where(active, (odds_at_zero * board.sums(board.weights) - lowest) / step, LEVELS)
        top = (bases + board.sums(np.maximum(weights, 0)))[active].max()
        if top < LEVELS - 0.5 and all(np.abs(part - part.round()).max() < 1e-12 for part in (weights, bases)):
            break
    else:
        return None
    fields = lowest + step * np.arange(round(top) + 1)
    return fields, _rows(board, bases.round(), weights.round(), n), _batches(board)


def _batches(board: Checkerboard) -> tuple[Array, Array]:
    """Rows (first visit, visits, first site), and the row at which each colour begins."""
    breaks = np.append(np.diff(board.starts, prepend=0) != 2 * LANES, True)
    breaks[::BATCH] = breaks[board.colours] = True
    firsts = np.flatnonzero(breaks)
    rows = np.stack([firsts[:-1], np.diff(firsts), board.starts[firsts[:-1]]], axis=1)
    return rows, np.searchsorted(firsts, board.colours)


def _rows(board: Checkerboard, bases: Array, weights: Array, n: int) -> tuple[Array, Array, Array]:
    """Each pattern as rows of factors, whose sum of products leaves the table's index in a lane's high byte.

    The rows are its units, its bases, the factor of the lane's own two bytes, then UNROLLED or more for
    neighbours, which an offset of zero ends. The low byte starts at 128: it never carries or borrows.
    Returns the visits (twice the pattern's first row, plus 1 if it reaches outside), the rows and their offsets.
    """
    units, lifts = board.units[board.owners], 256 * (board.units == 1) + (board.units == 256)
    # A neighbour in the same lane comes with the site's own load.
    inside = board.offsets[:, None] == np.where(units == 1, 1, -1)
    own, weights = 16 * lifts + board.sums(weights * inside) * board.units, weights * ~inside
    needed = weights.any(axis=1)
    owners = board.owners[needed]
    counts = np.bincount(owners, minlength=len(own))
    ends = np.append(0, np.cumsum(HEADER + np.maximum(counts, UNROLLED)))
    heads, rows, offsets = ends[:-1], aligned((ends[-1], LANES), np.int16), np.zeros(ends[-1] + 1, np.int64)
    rows[heads + UNITS], rows[heads + BASES], rows[heads + OWN] = board.units, 256 * bases + 128, own
    places = heads[owners] + HEADER + np.arange(len(owners)) - np.searchsorted(owners, owners)
    rows[places], offsets[places] = weights[needed] * lifts[owners], board.offsets[needed]
    visits = 2 * heads[board.patterns] + board.reaches_outside(n)
    return visits.astype(np.uint32), rows, offsets


@inline
def _tabulate(state: Thresholds) -> None:
    strength, bias = state.strengths[0], state.site[0, 1] - state.site[0, 0]
    if strength == state.strength and bias == state.bias:
        return
    state.strength, state.bias = strength, bias
    for level in range(state.fields.size):
        for value in range(2):
            scaled = 65536 * probability(
                state.rule, (1 - 2 * value) * (bias + strength * state.fields[level])
            )
            whole = int(min(scaled, 65535.0)) if scaled > 0 else 0
            state.schedule.thresholds[16 * value + level] = whole
            state.schedule.remainders[16 * value + level] = scaled - whole


@inline
def _table_index(
    codes: int, start: int, n: int, rows: int, offsets: Array, careful: bool
) -> tuple[simd.Vector, ...]:
    """A visit's bytes, and each lane's place in the table."""
    own = load_pairs(codes, start, n, careful)
    total = _factors(rows, BASES) + own * _factors(rows, OWN)
    for row in range(HEADER, HEADER + UNROLLED):
        total = total + load_pairs(codes, start + offsets[row], n, careful) * _factors(rows, row)
    row = HEADER + UNROLLED
    while offsets[row]:
        total = total + load_pairs(codes, start + offsets[row], n, careful) * _factors(rows, row)
        row += 1
    return own, total >> 8


@inline
def _factors(rows: int, row: int) -> simd.Vector:
    return simd.load(rows + 2 * LANES * row, np.uint16, LANES)


@jit
def _break_ties(schedule: _Schedule, part: _Part, ties: int, units: int, result: int) -> None:
    rng = pointer(address(part.tie_stream), np.uint64)
    for lane in range(LANES):
        if ties >> lane & 1 and uniform(rng) < schedule.remainders[part.places[lane]]:
            pointer(result, np.uint16)[lane] ^= pointer(units, np.uint16)[lane]


@inline
def _sweep_part(schedule: _Schedule, index: int) -> None:
    n, codes = schedule.codes.size, address(schedule.codes)
    all_rows, all_offsets = address(schedule.rows), address(schedule.offsets)
    part, table = schedule.parts[index], simd.load(address(schedule.thresholds), np.uint16, LANES)
    seeds, results, batches, ahead = (
        address(part.seeds),
        address(part.results),
        schedule.batches,
        schedule.ahead,
    )
    a, b = simd.load(seeds, np.uint64, 8), simd.load(seeds + 64, np.uint64, 8)
    c, d = simd.load(seeds + 128, np.uint64, 8), simd.load(seeds + 192, np.uint64, 8)
    for batch in range(schedule.stages[schedule.stage, index], schedule.stages[schedule.stage, index + 1]):
        first, count, begin = batches[batch, 0], batches[batch, 1], batches[batch, 2]
        visits = pointer(address(schedule.visits) + 4 * first, np.uint32)
        for visit in range(count):
            start, head = begin + 64 * visit, np.int64(visits[visit]) >> 1
            rows, offsets = all_rows + 64 * head, pointer(all_offsets + 8 * head, np.int64)
            if visits[visit] & 1:  # It reaches outside the array. The other branch compiles with no checks.
                own, place = _table_index(codes, start, n, rows, offsets, True)
            else:
                own, place = _table_index(codes, start, n, rows, offsets, False)
            simd.prefetch(codes + start + ahead)
            words, a, b, c, d = xoshiro(a, b, c, d)
            noise, threshold = simd.reinterpret(words, np.uint16), simd.look_up(table, place)
            simd.store(results + 64 * visit, simd.where(noise < threshold, own ^ _factors(rows, UNITS), own))
            ties = simd.bits(noise == threshold)
            if ties:
                simd.store(address(part.places), place)
                _break_ties(schedule, part, ties, rows, results + 64 * visit)
        for visit in range(count):
            store_pairs(codes, begin + 64 * visit, n, simd.load(results + 64 * visit, np.uint16, LANES))


def _sweep_parts(job: _Job) -> int:
    """One thread's share of a stage. What it reads of another's bytes either stays the same or is not used."""
    schedule, parts = job.schedule, len(job.schedule.parts)
    for index in range(parts * job.thread // schedule.threads, parts * (job.thread + 1) // schedule.threads):
        _sweep_part(schedule, index)
    return OK


def sweep_by_thresholds(state: Thresholds, target: Target, rng: Stream) -> int:
    _tabulate(state)
    schedule = state.schedule
    for _ in range(state.repeats):
        for stage in range(len(schedule.stages)):
            schedule.stage = stage
            for index in range(len(schedule.parts)):
                random_bytes(schedule.parts[index].seeds, rng)
                random_bytes(schedule.parts[index].tie_stream, rng)
            in_parallel(state.team, state.worker, state.jobs, schedule.threads)
    return OK
