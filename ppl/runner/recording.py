"""Telling the driver what to store in one round of iterations, and where."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl.compiler.program import Program
from ppl.compiler.rolling import rolled_pieces
from ppl.engine.chain import Chain
from ppl.engine.driver import ADD, CLEAR, COPY, COUNT, FAILURES, GATHER, ITERATIONS, PAUSE, ROW, RUN
from ppl.engine.snapshot import restore, snapshot
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.node import placeholder
from ppl.lowering.density import Density
from ppl.lowering.discrete.tallies import tallied
from ppl.modeling.variables import Variable
from ppl.native.memory import Array, address_of, aligned
from ppl.runner.layout import LP, Layout, size_of

WATCH = "watch"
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


class Order(NamedTuple):
    """One thing for the driver to do. With no `cursor`, it writes the next row of its track."""

    action: int
    source: int
    size: int = 0
    cursor: int = 0


class Recorder:
    """A chain, with the orders that fill each track from it, and its running `sums`."""

    def __init__(self, layout: Layout, chain: Chain) -> None:
        self.layout, self.chain = layout, chain
        self._owners: list[Any] = []
        self._contexts: dict[tuple[str, ...], int] = {}
        self.orders = {key: [Order(RUN, self._context(names))] for key, names in layout.programs.items()}
        for key, name in layout.fields.items():
            self.orders[key] = [Order(COPY, address_of(chain.replica[name]), chain.replica[name].size)]
        if "stats" in layout.tracks:
            self.orders["stats"] = self._stat_orders()
        if layout.judged and (layout.job.warmup is None or layout.unkept):
            self.orders[WATCH] = self._watch_orders()
        self.sums: dict[str, Array] = {}
        self.averaging = [self._average(layout.job.model.variables[name]) for name in layout.job.average]

    def _context(self, names: tuple[str, ...]) -> int:
        """The handle of a program that writes the named values one after another."""
        if names not in self._contexts:
            density, (block, *others) = self.layout.density, self.chain.sweep.blocks
            cached = not others and block.compiled and isinstance(block.state.get("log_density"), float)
            program = density.cached(("recording", names, cached), lambda: _program(density, names, cached))
            extra = {_CACHED: block.state.cell("log_density")} if cached else None
            self._owners.append(self.chain.replica.bind(program, extra))
            self._contexts[names] = self._owners[-1].address
        return self._contexts[names]

    def _gather(self, cells: Sequence[int]) -> Order:
        self._owners.append(np.array(cells, np.int64))
        return Order(GATHER, address_of(self._owners[-1]), len(cells))

    def _stat_orders(self) -> list[Order]:
        blocks, failures = self.chain.sweep.blocks, address_of(self.chain.control) + 8 * FAILURES
        cells = [address_of(block.stats.cell(key)) for block in blocks for key in block.sampler.stats]
        if self.layout.density.fallible:
            return [self._gather([*cells, failures]), Order(CLEAR, failures)]
        return [self._gather(cells)]

    def _watch_orders(self) -> list[Order]:
        names = self.layout.watch_program
        self._owners.append(aligned(sum(size_of(self.layout.job.model, name) for name in names)))
        scratch = address_of(self._owners[-1])
        cells = [scratch + 8 * k for span in self.layout.watched.values() for k in span]
        return [Order(RUN, self._context(names), cursor=scratch), self._gather(cells)]

    def _average(self, variable: Variable) -> Order:
        name, size = variable.name, variable.node.size
        if variable.kind == "field":
            self.sums[name] = aligned((len(variable.values), size))
            return Order(COUNT, address_of(self.chain.replica[name]), size, address_of(self.sums[name]))
        with_scratch = aligned(2 * size)
        self.sums[name] = with_scratch[:size]
        return Order(ADD, self._context((name,)), size, address_of(with_scratch))

    def _arrays(self) -> list[Array]:
        return [self.chain.stream, self.chain.control[FAILURES : FAILURES + 1], *self.sums.values()]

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
        self._rows: list[list[tuple[int, ...]]] = [[] for _ in recorders]
        job = layout.job
        for key, track in layout.tracks.items() if job.save_warmup or not span.tune else ():
            field = layout.fields.get(key)
            self._add(key, size_of(job.model, field) if field else track.width, track.every * job.thin)
        if span.watch_every and span.end > span.watch_from:
            self._add(WATCH, 8 * sum(map(len, layout.watched.values())), span.watch_every, span.watch_from)
        for rows, recorder in zip(self._rows, recorders):
            recorder.chain.control[ITERATIONS] = 0
            for order in () if span.tune else recorder.averaging:
                rows.append((*order, 0, job.thin, job.thin - span.start % job.thin, 0))
        self._plans = aligned((len(recorders), len(self._rows[0]), ROW), np.int64)
        if self._plans.size:
            self._plans[...] = self._rows

    def _add(self, key: str, width: int, every: int, origin: int = 0) -> None:
        """A row at each multiple of `every` iterations after the origin."""
        before = max(0, self.span.start - origin) // every
        count = (self.span.end - origin) // every - before
        raw = self.raw[key] = np.empty((len(self.recorders), count, width), np.uint8)
        wait, first = origin + (before + 1) * every - self.span.start, address_of(raw)
        for k, (rows, recorder) in enumerate(zip(self._rows, self.recorders)) if count else ():
            for action, source, size, cursor in recorder.orders[key]:
                place = (cursor, 0) if cursor else (first + k * count * width, width)
                rows.append((action, source, size, *place, every, wait, 0))

    def counts(self) -> list[int]:
        """How many iterations of the round each chain has made."""
        return [int(recorder.chain.control[ITERATIONS]) for recorder in self.recorders]

    def advance(self, index: int) -> bool:
        """Run one chain until it is paused or stopped, or reaches the end of the round. True at the end."""
        chain, count = self.recorders[index].chain, self.span.end - self.span.start
        chain.control[PAUSE] = 0
        chain.advance(count - int(chain.control[ITERATIONS]), self.span.tune, self._plans[index])
        return bool(chain.control[ITERATIONS] == count)

    def finish(self, end: int) -> dict[str, Array]:
        """Each track's rows up to this iteration, in their columns' types. It works in place, once."""
        layout, finished = self.layout, {}
        for key, track in layout.tracks.items():
            if key not in self.raw:
                continue
            every = track.every * layout.job.thin
            rows = self.raw[key][:, : end // every - self.span.start // every]
            if key in layout.fields:
                rows = _decoded(rows, layout.job.model.variables[layout.fields[key]])
            elif key in layout.programs and any(c.dtype != "float64" for c in track.columns):
                for column, values in track.split(rows):
                    if column.dtype != "float64":
                        values[...] = values.view(np.float64)
            finished[key] = rows
        return finished


def _decoded(codes: Array, field: Variable) -> Array:
    """A field's values from its codes, as bytes."""
    levels = np.array(field.values, field.dtype)
    steps = np.diff(levels.view(np.uint8))
    if levels.itemsize == 1 and (steps == steps[:1]).all():  # Many times faster than looking each one up.
        if steps.size and steps[0] != 1:
            codes *= steps[0]
        if levels[0] != 0:
            codes += levels.view(np.uint8)[0]
        return codes
    values = codes.view(levels.dtype) if levels.itemsize == 1 else np.empty(codes.shape, levels.dtype)
    step = max(1, _DECODED_AT_ONCE // field.node.size)
    for own, out in zip(codes, values):
        for start in range(0, len(own), step):
            out[start : start + step] = levels.take(own[start : start + step])
    return values.view(np.uint8)


def _program(density: Density, names: Sequence[str], cached: bool) -> Program:
    space = density.space
    nodes = tallied(space, [space.recorded(name) for name in names if name != LP])
    if LP in names:  # Always the last.
        total = _CACHED if cached else density.summed(density.pieces)
        nodes = [*nodes, ops.add(total, sums.total(rolled_pieces(sums.pieces(space.corrections()))))]
    return Program(vector=movement.concatenate([movement.reshape(n, (n.size,)) for n in nodes]))
