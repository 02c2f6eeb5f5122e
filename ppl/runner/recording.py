"""What each chain stores in one round of iterations, and where.

A `Recorder` lives as long as its chain and knows how to make a row of each track. A `Tape` lives for one round: it
holds the room for the rows, and the plan by which compiled code fills them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl.compiler.blockwise import summed_by_blocks
from ppl.compiler.program import Context, Program
from ppl.compiler.rolling import rolled_terms
from ppl.engine import plan
from ppl.engine.chain import Chain
from ppl.engine.plan import NO_PLAN, Action, Plan
from ppl.engine.snapshot import restore, snapshot
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.node import Node, placeholder
from ppl.expressions.graph.sums import WeightedTerm
from ppl.lowering.density import Density
from ppl.lowering.discrete.count_statistics import with_counts
from ppl.lowering.discrete.stencil.shared_sums import with_shared_sums
from ppl.native.memory import Array, aligned
from ppl.runner.job import Job
from ppl.runner.layout import LP, MARGINAL_LP, Layout, size_of
from ppl.runner.restoring import LOG_PROBABILITY, Restorer

WATCH = "watch"
NOT_AN_INTEGER = -(2**63)
"""What is stored for a whole number that overflowed or is NaN."""
_CACHED = placeholder("/cached log-density")
_DECODED_AT_ONCE = 2**18


class Round(NamedTuple):
    """The iterations after `start`, up to `end`, counted from the start of the warm-up or of the draws."""

    tune: bool
    start: int
    end: int
    watch_from: int = 0
    watch_every: int = 0
    """Zero if nothing is watched."""


class Source(NamedTuple):
    """The actions that make one row of a track. The `writer` is the one that needs to know where it goes."""

    actions: list[Action]
    writer: Action


class Recorder:
    """A chain, with the `sources` of each track, and its running `sums`."""

    def __init__(self, layout: Layout, chain: Chain) -> None:
        self.layout, self.chain = layout, chain
        self.restorer = Restorer(layout.job, chain) if layout.job.summed else None
        self._programs: dict[tuple[str, ...], Context] = {}
        self._plans: dict[tuple[Action, ...], Plan] = {(): NO_PLAN}
        writers = {key: plan.evaluate(self._program(names)) for key, names in layout.programs.items()}
        writers |= {key: plan.copy(chain.replica[name]) for key, name in layout.fields.items()}
        self.sources = {key: Source([writer], writer) for key, writer in writers.items()}
        self.sources |= {key: self._companions(key) for key in layout.companions}
        if "stats" in layout.tracks:
            self.sources["stats"] = self._statistics()
        if layout.judged and (layout.job.warmup is None or layout.unkept):
            self.sources[WATCH] = self._watched()
        self.sums: list[Array] = []
        self.averaging = [action for name in layout.job.average for action in self._average(name)]

    def plan(self, *actions: Action) -> Plan:
        if actions not in self._plans:
            self._plans[actions] = Plan(after=actions)
        return self._plans[actions]

    def _program(self, names: tuple[str, ...]) -> Context:
        if names not in self._programs:
            restored = self.restorer.arrays if self.restorer else {}
            self._programs[names] = _bound_program(self.layout.job, self.chain, restored, names)
        return self._programs[names]

    def _statistics(self) -> Source:
        cells = [block.cells[key] for block in self.chain.sweep.blocks for key in block.sampler.stats]
        failures = [self.chain.control.cell("failures")] * self.layout.job.declared.fallible
        writer = plan.gather(cells + failures)
        return Source([writer, *map(plan.clear, failures)], writer)

    def _companions(self, key: str) -> Source:
        """Each replica writes all its values in one piece, and the row then gathers them name by name."""
        (index, declared), job, density = (
            self.layout.companions[key],
            self.layout.job,
            self.chain.replica.density,
        )
        block, columns = self.chain.sweep.blocks[index], self.layout.tracks[key].columns
        replicas = block.sampler.companion_replicas(block.target, block.state)
        energies = block.sampler.companion_energies(block.target, block.state)
        known = [] if energies is None else [declared.energy]
        names = tuple(column.name for column in columns if column.name not in known)
        ends = np.cumsum([0, *(size_of(job.model, name) for name in names)])
        scratch = aligned(len(replicas) * ends[-1] + (0 if energies is None else energies.size))
        rows = np.arange(len(replicas) * ends[-1]).reshape(len(replicas), ends[-1])
        places: dict[str, Array] = dict(zip(names, np.split(rows, ends[1:], axis=1)))
        places.setdefault(declared.energy, np.arange(rows.size, scratch.size))
        writer = plan.pick(scratch, np.concatenate([places[column.name] for column in columns], axis=None))
        actions = [] if energies is None else [plan.copy(energies).at(scratch[rows.size :])]
        if names:
            program = density.cached(
                ("recording", names, False), lambda: _program(job, density, names, False)
            )
            actions += [
                plan.evaluate(own.bind(program)).at(scratch[k * ends[-1] :]) for k, own in enumerate(replicas)
            ]
        return Source([*actions, writer], writer)

    def _watched(self) -> Source:
        names = self.layout.watch_program
        scratch = aligned(sum(size_of(self.layout.job.model, name) for name in names))
        writer = plan.pick(scratch, np.array([k for span in self.layout.watched.values() for k in span]))
        return Source([plan.evaluate(self._program(names)).at(scratch), writer], writer)

    def _average(self, name: str) -> list[Action]:
        variable, levels = self.layout.job.model.variables[name], self.chain.replica.space.levels
        if name in levels:
            self.sums.append(counts := aligned((len(levels[name]), variable.node.size)))
            return [plan.count(self.chain.replica[name]).at(counts)]
        field = self.layout.job.model.continuous_fields.get(name)
        if field and field.has_angles:
            program, size = (
                self.chain.replica.bind(_unit_vectors(self.layout.density, name)),
                2 * field.node.size,
            )
        else:
            program, size = self._program((name,)), variable.node.size
        sums, scratch = aligned(size), aligned(size)
        self.sums.append(sums)
        return [plan.evaluate(program).at(scratch), plan.add(scratch).at(sums)]

    def _arrays(self) -> list[Array]:
        restoring = [*self.restorer.streams, self.restorer.buffer] if self.restorer else []
        return [self.chain.stream, self.chain.control.cell("failures").reshape(1), *self.sums, *restoring]

    def user_values(self) -> dict[str, Array]:
        """A copy of each latent variable on the user's scale."""
        return self.chain.replica.user_values() | (self.restorer.values() if self.restorer else {})

    def snapshot(self) -> Any:
        """All that the chain needs to go on from here."""
        return {"sweep": snapshot(self.chain.sweep), "arrays": [array.copy() for array in self._arrays()]}

    def restore(self, saved: Any) -> None:
        restore(self.chain.sweep, saved["sweep"])
        for array, values in zip(self._arrays(), saved["arrays"], strict=True):
            array[...] = values


class Tape:
    """Room for what some chains record in one round. `raw` holds bytes (chain, row, width) for each track."""

    def __init__(self, recorders: Sequence[Recorder], span: Round) -> None:
        self.recorders, self.span = recorders, span
        self.layout = layout = recorders[0].layout
        self.raw: dict[str, Array] = {}
        self._actions: list[list[Action]] = [[] for _ in recorders]
        job = layout.job
        for actions, recorder in zip(self._actions, recorders):
            if recorder.restorer and (job.save_warmup or not span.tune):
                restoring = recorder.restorer.actions[span.tune]
                actions.append(restoring.timed(job.thin, job.thin - span.start % job.thin))
        for key, track in layout.tracks.items() if job.save_warmup or not span.tune else ():
            field = layout.fields.get(key)
            self._add(key, size_of(job.model, field) if field else track.width, track.every * job.thin)
        if span.watch_every and span.end > span.watch_from:
            self._add(WATCH, 8 * sum(map(len, layout.watched.values())), span.watch_every, span.watch_from)
        for actions, recorder in zip(self._actions, recorders):
            recorder.chain.iterations = 0
            if not span.tune:
                actions += [
                    own.timed(job.thin, job.thin - span.start % job.thin) for own in recorder.averaging
                ]
        self._plans = [recorder.plan(*actions) for recorder, actions in zip(recorders, self._actions)]

    def _add(self, key: str, width: int, every: int, origin: int = 0) -> None:
        """A row at each multiple of `every` iterations after the origin."""
        before = max(0, self.span.start - origin) // every
        count = (self.span.end - origin) // every - before
        raw = self.raw[key] = np.empty((len(self.recorders), count, width), np.uint8)
        wait = origin + (before + 1) * every - self.span.start
        for rows, actions, recorder in zip(raw, self._actions, self.recorders) if count else ():
            recorder.sources[key].writer.along(rows)
            actions += [action.timed(every, wait) for action in recorder.sources[key].actions]

    def counts(self) -> list[int]:
        """How many iterations of the round each chain has made."""
        return [recorder.chain.iterations for recorder in self.recorders]

    def advance(self, index: int) -> bool:
        """Run one chain until it is paused or stopped, or reaches the end of the round. True at the end."""
        chain, count = self.recorders[index].chain, self.span.end - self.span.start
        chain.pause = False
        chain.run(count - chain.iterations, self._plans[index], tune=self.span.tune)
        return chain.iterations == count

    def finish(self, end: int) -> dict[str, Array]:
        """Each track's rows up to this iteration, in their columns' types. It works in place, once."""
        layout, finished = self.layout, {}
        for key, track in layout.tracks.items():
            if key not in self.raw:
                continue
            every = track.every * layout.job.thin
            rows = self.raw[key][:, : end // every - self.span.start // every]
            if key in layout.fields:
                rows = _decoded(rows, layout.density.space.levels[layout.fields[key]])
            elif key != "stats" and any(c.dtype != "float64" for c in track.columns):
                for column, values in track.split(rows):
                    if column.name in layout.job.summed:  # Never out of range, and often most of the row.
                        values[...] = values.view(np.float64)
                    elif column.dtype != "float64":
                        floats = values.view(np.float64)
                        values[...] = np.where(abs(floats) < 2.0**63, floats, NOT_AN_INTEGER)
            finished[key] = rows
        return finished


def _decoded(codes: Array, levels: Array) -> Array:
    """A field's values from its codes, as bytes."""
    steps = np.diff(levels.view(np.uint8))
    if levels.itemsize == 1 and (steps == steps[:1]).all():  # Many times faster than looking each one up.
        if steps.size and steps[0] != 1:
            codes *= steps[0]
        if levels[0] != 0:
            codes += levels.view(np.uint8)[0]
        return codes
    values = codes.view(levels.dtype) if levels.itemsize == 1 else np.empty(codes.shape, levels.dtype)
    step = max(1, _DECODED_AT_ONCE // codes.shape[-1])
    for own, out in zip(codes, values):
        for start in range(0, len(own), step):
            out[start : start + step] = levels.take(own[start : start + step])
    return values.view(np.uint8)


def _bound_program(job: Job, chain: Chain, restored: dict[Node, Array], names: tuple[str, ...]) -> Context:
    """Writes the named values one after another. It spares the log-density if the sampler has that at hand."""
    density, (block, *others) = chain.replica.density, chain.sweep.blocks
    cell = None if others else block.provided("log_density")
    cached = cell is not None
    program = density.cached(("recording", names, cached), lambda: _program(job, density, names, cached))
    return chain.replica.bind(program, restored if cell is None else {**restored, _CACHED: cell})


def _unit_vectors(density: Density, name: str) -> Program:
    """Writes the cosine and the sine of each angle of a field."""
    space = density.space
    angles = movement.reshape(space.model.variables[name].node, (space.model.variables[name].node.size, 1))
    vectors = movement.ravel(movement.concatenate([ops.cos(angles), ops.sin(angles)], 1))
    return density.cached(("unit vectors", name), lambda: Program(vector=space.express([vectors])[0]))


def _program(job: Job, density: Density, names: Sequence[str], cached: bool) -> Program:
    space, has_spins = density.space, bool(job.model.continuous_fields)
    own = [job.model.variables[name].node for name in names if name not in (LP, MARGINAL_LP)]
    nodes = with_counts(space, space.express(own))
    if len(own) < len(names):  # Always the last.
        terms, corrections = density.weighted_terms, sums.weighted_terms(space.corrections())
        if has_spins and not cached:
            terms, corrections = (
                _without_opposites(terms, corrections),
                _without_opposites(corrections, terms),
            )
        total = _CACHED if cached else density.summed(terms)
        total = ops.add(total, LOG_PROBABILITY) if job.summed and LP in names else total
        nodes = [*nodes, ops.add(total, sums.total(rolled_terms(corrections)))]
    nodes = summed_by_blocks(nodes) if has_spins else nodes
    return Program(vector=movement.concatenate([*map(movement.ravel, with_shared_sums(nodes))]))


def _without_opposites(terms: Sequence[WeightedTerm], others: Sequence[WeightedTerm]) -> list[WeightedTerm]:
    """The terms that none of the others cancels, as a correction cancels the law of each spin's radius."""
    opposites = {(ops.negative(scale), values) for scale, values in others if scale.constant}
    return [term for term in terms if not (term.scale.constant and term in opposites)]
