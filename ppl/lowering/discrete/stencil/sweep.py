"""A sweep of a stencil: the part that is the same for all energies. It fills the tables and breaks ties."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl.compiler.lanes import WIDENED
from ppl.compiler.program import Program, invoke
from ppl.expressions.graph import movement
from ppl.expressions.graph.node import value_of
from ppl.lowering.discrete.stencil.blocks import IDLE, LANES, SITES
from ppl.lowering.discrete.stencil.deciding import CASES, NOISE, TIE_STREAM, TIES, Decider
from ppl.lowering.discrete.stencil.in_sequence import InSequence
from ppl.lowering.discrete.stencil.layers import Layer
from ppl.lowering.discrete.stencil.pieces import Irregular
from ppl.lowering.discrete.stencil.reading import LocalEnergy, local_energy
from ppl.lowering.discrete.stencil.tables import (
    FURTHER_BITS,
    LayerState,
    Tables,
    fill_thresholds,
    fill_weights,
    round_layer,
    site_law,
)
from ppl.lowering.discrete.stencil.thresholds import Thresholds
from ppl.lowering.discrete.stencil.weights import Weights
from ppl.native import simd
from ppl.native.bits import trailing_zeros
from ppl.native.jit import inline, jit
from ppl.native.memory import Array, address, address_of, aligned, aligned_copy, call, pointer
from ppl.native.random import Stream, U, xoshiro
from ppl.native.record import Handle, Workspace, compile_for
from ppl.native.team import Team, in_parallel

if TYPE_CHECKING:
    from ppl.lowering.replica import Replica


class _Part(Workspace):
    """What one part of a colour writes, apart from its sites."""

    scratch: Array
    logs: Array
    law: Array


class _Schedule(Workspace):
    code: Handle
    addresses: Array
    codes: Array
    visits: Array
    patterns: Array
    bounds: Array  # These two are those of the `Batches`.
    stages: Array
    stage: int = 0
    parts: list[_Part]
    threads: int
    tables: Tables


class _Job(Workspace):
    schedule: _Schedule
    thread: int


class StencilSweep(Workspace):
    """One chain's single-site sweep of a field, for a kernel's state. Run it by `sweep_stencil`.

    `path` names its code. It is `constrained` if some joint values of sites are forbidden, which may trap it.
    """

    schedule: _Schedule
    refresh: Handle | None  # It writes all that follows other blocks to `given`.
    given: Array
    tabulated: Array  # What was given when the tables were filled,
    filled: bool = False  # if they were.
    count_totals: Handle | None
    totals: Array
    team: Team
    worker: int
    jobs: list[_Job]

    def __init__(self, compiled: "_Compiled", **fields: Any) -> None:
        super().__init__(**fields)
        self._compiled = compiled  # It owns the arrays whose addresses the vector code holds.
        self.path, self.constrained = compiled.decider.name, compiled.energy.constrained


class _Compiled:
    """What all replicas share."""

    def __init__(self, energy: LocalEnergy, decider: Decider) -> None:
        self.energy, self.decider, layers = energy, decider, energy.stencil.layers
        own = [node for layer in layers for node in (layer.scale, layer.table, layer.weights) if node]
        nodes = dict.fromkeys([*own, *decider.nodes])
        self.constants = {node: aligned_copy(value_of(node)) for node in nodes if node.constant}
        self.changing = [node for node in nodes if not node.constant]
        self.refresh = (
            Program(vector=movement.concatenate([*map(movement.ravel, self.changing)]))
            if self.changing
            else None
        )
        self._rounded: dict[Layer, dict[str, Array]] = {}

    def layer(self, layer: Layer, arrays: dict[Hashable, Array]) -> LayerState:
        stencil, changes = (
            self.energy.stencil,
            not all(node.constant for node in (layer.table, layer.weights) if node),
        )
        neighbours = [
            (address_of(arrays[stencil.neighbours[k].field]), address_of(stencil.neighbours[k].links), radix)
            for k, radix in zip(layer.neighbours, stencil.radices(layer))
        ]
        state = LayerState(
            scale=arrays[layer.scale].reshape(1),
            table=arrays[layer.table],
            weights=arrays[layer.weights] if layer.weights else np.zeros(0),
            elements=np.zeros(0, np.int32) if layer.elements is None else layer.elements,
            classes=np.zeros(0, np.uint8) if layer.classes is None else stencil.classes[layer.classes],
            by_element=layer.by_element,
            neighbours=np.array(neighbours, np.int64).reshape(-1, 3),
            changes=changes,
            **(rounded := self._rounded.get(layer) or self._room_to_round(layer)),
        )
        if not changes and layer not in self._rounded and isinstance(self.decider, Weights):
            round_layer(state)
            self._rounded[layer] = rounded
        return state

    def _room_to_round(self, layer: Layer) -> dict[str, Any]:
        used = isinstance(self.decider, Weights)
        lanes = (
            self.decider.lane_elements(layer)[:, WIDENED].ravel()
            if used and layer.elements is not None
            else np.zeros(0, np.int32)
        )
        cases = layer.distinct_cases[0] if used else np.zeros(0, np.int64)
        odds = (self.decider.q - 1) * len(cases) * (lanes.size if layer.by_element else layer.table.shape[0])
        return {
            "cases": cases,
            "lane_elements": lanes,
            "odds": aligned(odds + 16, np.float32),
            "lane_weights": aligned(lanes.size if layer.weights else 0, np.float32),
            "largest": np.zeros(1),
        }

    def tables(self, arrays: dict[Hashable, Array]) -> Tables:
        """A replica's tables. Those that the vector code reads are added to its arrays."""
        decider, layers = self.decider, [self.layer(layer, arrays) for layer in self.energy.stencil.layers]
        own = decider if isinstance(decider, Thresholds) else None
        tables = Tables(
            layers=layers,
            offsets=np.array(self.energy.stencil.offsets, np.int64),
            laziness=decider.laziness,
            examples=own.examples if own else np.zeros((0, 0), np.int64),
            places=own.places if own else np.zeros(0, np.int64),
            step=own.step if own else 0,
            thresholds=aligned(own.table_size if own else 0, np.int8),
            cumulative=aligned((own.cases if own else 0, decider.q), np.int64),
            numbers=aligned((1 + len(layers)) * isinstance(decider, Weights), np.float32),
        )
        arrays |= {"thresholds": tables.thresholds, "numbers": tables.numbers}
        for k, layer in enumerate(layers):
            arrays |= {("odds", k): layer.odds, ("weights", k): layer.lane_weights}
        return tables


def stencil_sweep_of(
    replica: "Replica", name: str, metropolis: bool, laziness: float, threads: int
) -> StencilSweep | None:
    """None unless the field's conditional density is a stencil."""

    def build() -> _Compiled | None:
        try:
            energy = local_energy(replica.density, name)
            return _Compiled(energy, energy.decider(laziness * metropolis, laziness)) if energy else None
        except Irregular:
            return None

    if not (compiled := replica.density.cached(("stencil", name, metropolis, laziness), build)):
        return None
    energy, decider, blocks = compiled.energy, compiled.decider, compiled.energy.blocks
    values, totals = aligned(sum(node.size for node in compiled.changing)), aligned(energy.starts[-1])
    arrays: dict[Hashable, Array] = {"totals": totals}
    start = 0
    for node in compiled.changing:
        arrays[node], start = values[start : start + node.size].reshape(node.shape), start + node.size
    arrays |= compiled.constants | {
        raw: replica.arrays[raw] for raw in replica.space.raw.values() if raw not in arrays
    }
    tables = compiled.tables(arrays)
    count = blocks.stages.shape[1] - 1
    schedule = _Schedule(
        code=decider.code,
        addresses=decider.bind(arrays),
        codes=replica[name].reshape(-1),
        visits=blocks.visits,
        patterns=blocks.patterns,
        bounds=blocks.bounds,
        stages=blocks.stages,
        parts=[
            _Part(
                scratch=aligned(decider.scratch_size, np.uint8),
                logs=aligned(decider.q),
                law=aligned(decider.q),
            )
            for _ in range(count)
        ],
        threads=1 if isinstance(decider, InSequence) else min(threads, count),
        tables=tables,
    )
    jobs = [_Job(schedule=schedule, thread=k) for k in range(schedule.threads)]
    return StencilSweep(
        compiled,
        schedule=schedule,
        refresh=compiled.refresh and replica.bind(compiled.refresh),
        given=values,
        tabulated=np.zeros_like(values),
        count_totals=energy.current_totals and replica.bind(energy.current_totals),
        totals=totals,
        team=Team(len(jobs)),
        worker=compile_for(_sweep_parts, jobs[0]),
        jobs=jobs,
    )


@inline
def _break_ties(schedule: _Schedule, part: _Part, visits: int, q: int, step: int) -> None:
    """Decide the lanes that the vector code left open, from their random bits and further ones."""
    scratch, codes = address(part.scratch), pointer(address(schedule.codes), np.uint8)
    ties, rng = pointer(scratch + TIES, np.int64), pointer(scratch + TIE_STREAM, np.uint64)
    sites, laws = address(schedule.patterns) + SITES, address(schedule.tables.cumulative)
    a, b, c, d = rng[0], rng[1], rng[2], rng[3]
    pending = ~simd.bits(simd.load(scratch + TIES, np.uint64, 64) == 0)  # A bit for each word of ties.
    while pending:  # A round takes one tie from each word, so that no branch depends on how many a word has.
        words, pending = pending, 0
        while words:
            word, words = trailing_zeros(words), words & (words - 1)
            lanes = ties[word]
            lane, rest = 64 * word + trailing_zeros(lanes), lanes & (lanes - 1)
            ties[word], pending = rest, pending | np.int64(rest != 0) << word
            visit = pointer(visits + 8 * (lane // LANES), np.int32)
            within = pointer(sites + (visit[1] & -4), np.uint8)[lane % LANES]
            if within == IDLE:
                continue
            bits, a, b, c, d = xoshiro(a, b, c, d)
            site, further = visit[0] + np.int64(within), np.int64(bits >> U(64 - FURTHER_BITS)) | 1
            cases = scratch + CASES
            case = np.int64(pointer(cases, np.uint16)[lane] if step > 1 else pointer(cases, np.uint8)[lane])
            if step:  # The random byte equalled the first threshold that it did not pass.
                law = pointer(laws + 8 * q * case, np.int64)
                codes[site] = _passed(law, q, law[codes[site] if q > 2 else 0] & -(2**FURTHER_BITS) | further)
            else:
                site_law(schedule.tables, site, case, part.logs, part.law)
                noise = pointer(scratch + NOISE, np.uint16)[lane]
                codes[site] = _passed(part.law, q, (noise + further * 2.0**-FURTHER_BITS) * 2.0**-16)
    rng[0], rng[1], rng[2], rng[3] = a, b, c, d


@inline
def _passed(cumulative: Any, q: int, point: Any) -> int:
    count = 0
    for value in range(q - 1):
        count += cumulative[value] < point
    return count


@inline
def _break_binary_ties(schedule: _Schedule, part: _Part, visits: int) -> None:
    """A copy of the loop for the fastest sweeps, whose ties are a tenth of their time."""
    _break_ties(schedule, part, visits, 2, 1)


def _sweep_parts(job: _Job) -> int:
    """One thread's share of a stage. What it reads of another's bytes either stays the same or is not used."""
    schedule, parts = job.schedule, len(job.schedule.parts)
    q, step = schedule.parts[0].law.size, schedule.tables.step
    for index in range(parts * job.thread // schedule.threads, parts * (job.thread + 1) // schedule.threads):
        part = schedule.parts[index]
        for batch in range(
            schedule.stages[schedule.stage, index], schedule.stages[schedule.stage, index + 1]
        ):
            first, end = schedule.bounds[batch], schedule.bounds[batch + 1]
            visits = address(schedule.visits) + 8 * first
            call(schedule.code, (schedule.addresses, visits, end - first, part.scratch, first))
            if step == 1 and q == 2:
                _break_binary_ties(schedule, part, visits)
            else:
                _break_ties(schedule, part, visits, q, step)
    return 0


@inline
def _refresh(sweep: StencilSweep) -> None:
    tables, part, stale = sweep.schedule.tables, sweep.schedule.parts[0], not sweep.filled
    if address(sweep.refresh):
        invoke(sweep.refresh, 0, sweep.given)
    if tables.step:  # Its tables cost far more than this comparison.
        for k in range(sweep.given.size):
            stale |= sweep.given[k] != sweep.tabulated[k]
            sweep.tabulated[k] = sweep.given[k]
        if stale:
            fill_thresholds(tables, part.logs, part.law)
    elif tables.numbers.size:
        fill_weights(tables, part.logs.size)
    sweep.filled = True


@jit
def sweep_stencil(sweep: StencilSweep, changed: bool, rng: Stream) -> None:
    """Update each site once. `changed` says whether other blocks, or a temperature, may have changed."""
    schedule = sweep.schedule
    if changed or not sweep.filled:
        _refresh(sweep)
    if address(sweep.count_totals):
        invoke(sweep.count_totals, 0, sweep.totals)
    a, b, c, d = rng[0], rng[1], rng[2], rng[3]
    for index in range(len(schedule.parts)):
        streams = pointer(address(schedule.parts[index].scratch), np.uint64)
        for word in range(TIE_STREAM // 8 + 4):
            streams[word], a, b, c, d = xoshiro(a, b, c, d)
    rng[0], rng[1], rng[2], rng[3] = a, b, c, d
    for stage in range(len(schedule.stages)):
        schedule.stage = stage
        in_parallel(sweep.team, sweep.worker, sweep.jobs, schedule.threads)
