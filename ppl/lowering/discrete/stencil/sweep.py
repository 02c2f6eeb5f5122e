"""A sweep of a stencil: the part that is the same for all energies. It fills the tables and breaks ties."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl.compiler.program import Program, invoke
from ppl.expressions.graph import movement
from ppl.expressions.graph.node import value_of
from ppl.lowering.discrete.stencil.blocks import ACTIVE, LARGE, PARTS
from ppl.lowering.discrete.stencil.deciding import (
    BATCH,
    CASES,
    LANES,
    NOISE,
    TIE_STREAM,
    TIES,
    Decider,
)
from ppl.lowering.discrete.stencil.in_sequence import InSequence
from ppl.lowering.discrete.stencil.layers import Layer
from ppl.lowering.discrete.stencil.pieces import Irregular
from ppl.lowering.discrete.stencil.reading import LocalEnergy, local_energy
from ppl.lowering.discrete.stencil.tables import (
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
from ppl.native.random import Stream, random_bits, uniform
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
    stages: (
        Array  # The visit at which each part of each colour begins. The parts of a colour may run at once.
    )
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
            self.decider.lane_elements(layer).ravel()
            if used and layer.elements is not None
            else np.zeros(0, np.int32)
        )
        odds = (self.decider.q - 1) * layer.size * (lanes.size if layer.by_element else used)
        return {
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
            cumulative=aligned((own.cases if own else 0, decider.q - 1)),
            numbers=aligned((1 + len(layers)) * isinstance(decider, Weights), np.float32),
        )
        tables.thresholds[:] = 127  # No noise is above the bytes that fill up a case's last word.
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
    values, totals = aligned(sum(node.size for node in compiled.changing)), aligned(len(energy.totals))
    arrays: dict[Hashable, Array] = {"totals": totals}
    start = 0
    for node in compiled.changing:
        arrays[node], start = values[start : start + node.size].reshape(node.shape), start + node.size
    arrays |= compiled.constants | {
        raw: replica.arrays[raw] for raw in replica.space.raw.values() if raw not in arrays
    }
    tables = compiled.tables(arrays)
    # The parts depend on the size alone, and so do the draws.
    count = PARTS if energy.stencil.n >= LARGE and not isinstance(decider, InSequence) else 1
    schedule = _Schedule(
        code=decider.code,
        addresses=decider.bind(arrays),
        codes=replica[name].reshape(-1),
        visits=blocks.visits,
        patterns=blocks.patterns,
        stages=np.linspace(blocks.bounds[:-1], blocks.bounds[1:], count + 1, axis=1).astype(np.int64, "C"),
        parts=[
            _Part(
                scratch=aligned(decider.scratch_size, np.uint8),
                logs=aligned(decider.q),
                law=aligned(decider.q),
            )
            for _ in range(count)
        ],
        threads=min(threads, count),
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
def _break_ties(schedule: _Schedule, part: _Part, visits: Array, first: int) -> None:
    """Decide the lanes that the vector code left open in 64 visits, from their random bits and further ones."""
    scratch, tables, q = address(part.scratch), schedule.tables, part.logs.size
    codes, patterns = pointer(address(schedule.codes), np.uint8), address(schedule.patterns) + ACTIVE
    rng, step, cumulative = pointer(scratch + TIE_STREAM, np.uint64), tables.step, address(tables.cumulative)
    ties = pointer(scratch + TIES, np.uint32)
    pending = ~simd.bits(simd.load(scratch + TIES + 4 * first, np.uint32, 64) == 0)
    while pending:
        visit = first + np.int64(trailing_zeros(pending))
        lanes = np.int64(ties[visit])
        lane, lanes = np.int64(trailing_zeros(lanes)), lanes & (lanes - 1)
        ties[visit], pending = lanes, pending & (pending - (lanes == 0))
        noise, cases = scratch + NOISE + 2 * LANES * visit, scratch + CASES + 2 * LANES * visit
        pair = (lane & -2) + (lane & 1) * LANES
        active = pointer(patterns + (visits[2 * visit + 1] & -4) + pair, np.uint8)
        if not active[0] | active[1]:
            continue
        site, case = (
            visits[2 * visit] + pair + np.int64(active[1] & 1),
            np.int64(pointer(cases, np.uint8)[lane]),
        )
        if step:
            law = cumulative + 8 * (q - 1) * (
                case if step == 1 else np.int64(pointer(cases, np.uint16)[lane])
            )
            point = pointer(noise, np.int8)[lane] + 128 + uniform(rng)
        else:
            site_law(tables, site, case, part.logs, part.law)
            law, point = address(part.law), (pointer(noise, np.uint16)[lane] + uniform(rng)) * 2.0**-16
        code, value = 0, 0
        while value < q - 1:
            code, value = code + (pointer(law, np.float64)[value] < point), value + 1
        codes[site] = code


def _sweep_parts(job: _Job) -> int:
    """One thread's share of a colour. What it reads of another's bytes either stays the same or is not used."""
    schedule, parts = job.schedule, len(job.schedule.parts)
    for index in range(parts * job.thread // schedule.threads, parts * (job.thread + 1) // schedule.threads):
        part, end = schedule.parts[index], schedule.stages[schedule.stage, index + 1]
        for first in range(schedule.stages[schedule.stage, index], end, BATCH):
            visits, count = address(schedule.visits) + 8 * first, min(end - first, BATCH)
            call(schedule.code, (schedule.addresses, visits, count, part.scratch, first))
            for start in range(0, count, 64):
                _break_ties(schedule, part, pointer(visits, np.int32), start)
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
    for index in range(len(schedule.parts)):
        streams = pointer(address(schedule.parts[index].scratch), np.uint64)
        for word in range(TIE_STREAM // 8 + 4):
            streams[word] = random_bits(rng)
    for stage in range(len(schedule.stages)):
        schedule.stage = stage
        in_parallel(sweep.team, sweep.worker, sweep.jobs, schedule.threads)
