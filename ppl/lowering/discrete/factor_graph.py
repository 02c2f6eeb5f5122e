"""Any discrete block's density as a factor graph, so that a change of one site costs only the factors that it reaches.

A factor is one element of a term: a scalar formula that adds either to the log-density or to a total, which other
factors read. All numbers lie in one array: the sites' values and the totals (together, the cells), each factor's
latest result, data, and what depends on the other blocks.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl.compiler.program import Program
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.movement import Indexed
from ppl.expressions.graph.node import Input, Node, const, placeholder, substitute, value_of, walk
from ppl.expressions.graph.sums import WeightedTerm
from ppl.lowering.discrete.products import SitePart, site_table
from ppl.lowering.discrete.terms import (
    Bundle,
    Lookup,
    Reader,
    Slot,
    Step,
    Term,
    is_total,
    levels_of,
    step_of,
    step_to,
    summands,
)
from ppl.lowering.space import MAX_FINITE
from ppl.native.memory import Array

if TYPE_CHECKING:
    from ppl.lowering.density import Density

TABULATED = range(64, 2**25)
"""Entries (elements times values) for which a term in one site goes in a table, which vector code fills."""


class FactorGraph:
    """What all replicas share. `arrays` holds the fixed fields of `conditionals.Sites`."""

    def __init__(self, density: "Density", names: Sequence[str]) -> None:
        self._raws = [density.space.raw[name] for name in names]
        self._reader = reader = Reader(self._raws)
        self._starts: dict[Node, int] = {}
        self._size = 0
        for raw in self._raws:
            self._place(raw)
        self.sites = self._size
        self._feeders: dict[Node, list[Term] | None] = {}
        tabulated: dict[Node, list[SitePart]] = defaultdict(list)
        terms, rest = [], []
        for weighted in density.conditional(names):
            if not reader.moves(whole := reader.whole(weighted)):
                continue
            term = reader.term(whole)
            source = term.moving[0].source if term.moving else whole
            if len(term.ends or ()) == 1 and term.size * _choices(source) in TABULATED:
                tabulated[source].append((term.table(), term.moving[0], term.shape))
            elif self._is_readable(term):
                terms.append(term)
            else:
                rest.append(weighted)
        self.has_rest = bool(rest)
        self.interacting = self.has_rest or any(len(term.ends or ()) != 1 for term in terms)
        self._lay_out(terms, rest, {raw: site_table(parts, raw) for raw, parts in tabulated.items()})
        del self._reader, self._feeders

    def _place(self, node: Node) -> int:
        if node not in self._starts:
            self._starts[node] = self._size
            self._size += node.size
        return self._starts[node]

    def _is_readable(self, term: Term) -> bool:
        """Whether all that moves in it is a site, or a total of such terms."""
        pending, found = [term], dict[Node, list[Term]]()
        while pending:
            for source in (slot.source for slot in pending.pop().moving):
                if source not in self._starts and source not in found:
                    if not is_total(source):
                        return False
                    found[source] = [self._reader.term(bundle) for bundle in _deposits(source)]
                    pending += found[source]
        for source, feeders in found.items():
            self._place(source)
            self._feeders[source] = feeders
        return True

    def _lay_out(self, terms: Sequence[Term], rest: Sequence[WeightedTerm], tables: dict[Node, Node]) -> None:
        cells = self._size
        factors = [(term, self._starts[total]) for total, own in self._feeders.items() for term in own or ()]
        feeders = sum(term.size for term, _ in factors)
        factors += [(term, -1) for term in terms]
        count = sum(term.size for term, _ in factors) + bool(rest)
        # After the cells: the totals' rounding errors, the factors' results, and the total that each fed.
        results = 2 * cells - self.sites
        self._size = results + count + feeders
        tables = {raw: sums.defined(table) for raw, table in tables.items()}
        given = [_stripped(slot).source for term, _ in factors for slot in term.slots.values()]
        given += [table for term, _ in factors for table in term.tables]
        given = [node for node in dict.fromkeys([*given, *tables.values()]) if node not in self._starts]
        changing = [node for node in given if not node.constant]
        first_changing = self._size
        for node in [*changing, *given]:
            self._place(node)
        rows = [self._arguments(term, start) for term, start in factors]
        if self._size >= 2**31:
            raise MemoryError("The terms of this discrete block have more than 2**31 elements.")
        self.store = placeholder("/factors", (self._size,))
        self.constants = {at: value_of(node).ravel() for node, at in self._starts.items() if node.constant}
        written = [movement.ravel(node) for node in changing]
        self.refresh = Program(vector=movement.concatenate(written)) if changing else None
        numbers: dict[tuple[Node, Node], int] = {}
        formulas = [numbers.setdefault(self._formula(term), len(numbers)) for term, _ in factors]
        self.programs = [Program(argument=argument, vector=vector) for argument, vector in numbers]
        watched = [row[:, : len(term.moving)] for row, (term, _) in zip(rows, factors)]
        if rest:
            formulas.append(len(self.programs))
            rows.append(np.zeros((1, 0), np.int32))
            watched.append(self._add_rest(rest))
        lengths = [len(row) for row in rows]
        widths = np.repeat([row.shape[1] for row in rows], lengths).astype(np.int64)
        self.widest = int(widths.max(initial=0))
        self.arrays: dict[str, Any] = {
            "n": self.sites,
            "cells": cells,
            "feeders": feeders,
            "results": results,
            "first_changing": first_changing,
            "formulas": np.repeat(formulas, lengths).astype(np.int32),
            "first_argument": np.concatenate([[0], np.cumsum(widths)]),
            "arguments": _joined(rows),
            **_readers(watched, cells),
            **self._site_arrays(tables),
        }

    def _arguments(self, term: Term, total: int) -> Array:
        """Where each element's arguments lie: the moving slots, the others, and the starts of arrays."""
        slots = [*term.moving, *(_stripped(slot) for slot in term.slots.values() if slot not in term.moving)]
        columns: list[Any] = [self._starts[slot.source] + slot.positions(term.shape) for slot in slots]
        starts = [self._starts[table] for table in term.tables] + [total] * (total >= 0)
        columns += [np.full(term.size, self._place(const(start))) for start in starts]
        return np.stack(columns, axis=1, dtype=np.int32)

    def _formula(self, term: Term) -> tuple[Node, Node]:
        """The argument and the result of a function that all terms of the same outline share."""
        names = sorted(term.slots, key=lambda name: term.slots[name] not in term.moving)
        feeds = isinstance(term.formula.op, Bundle)
        argument = placeholder("/arguments", (len(names) + len(term.tables) + feeds,))
        elements = [movement.read(argument, movement.Strided(k, ()), ()) for k in range(argument.size)]
        new = dict(zip(names, elements))
        starts = dict(zip(term.tables, elements[len(names) :]))
        for node in walk([term.formula], {*new, *starts}):
            args = [new.get(arg, arg) for arg in node.args]
            if isinstance(node.op, Lookup):
                position = ops.add(starts[node.args[0]], args[1])
                new[node] = movement.read(self.store, Indexed(node.op.offset), (), position)
            elif not isinstance(node.op, Bundle):
                new[node] = node.op.rebuild(node, args) if args else node
        if not feeds:
            return argument, sums.defined(new[term.formula])
        value, key = (new[arg] for arg in term.formula.args)
        both = (value, ops.add(key, elements[-1]))
        return argument, movement.concatenate([movement.reshape(node, (1,)) for node in both])

    def _add_rest(self, weighted_terms: Sequence[WeightedTerm]) -> Array:
        """One function for all that has no formula. Returns the sites that it reads."""
        total = sums.total(weighted_terms)
        nodes = set(walk([total]))
        used = {raw: self._starts[raw] for raw in self._raws if raw in nodes}
        own = {
            raw: movement.read(self.store, movement.contiguous(raw.shape, start), raw.shape)
            for raw, start in used.items()
        }
        self.programs.append(Program(vector=sums.defined(substitute([total], own)[0])))
        return np.concatenate([start + np.arange(raw.size) for raw, start in used.items()])[None]

    def _site_arrays(self, tables: dict[Node, Node]) -> dict[str, Array]:
        """Each site's least value, its number of values, and the start and stride of its column of a table."""
        lowest, (choices, column, stride) = np.zeros(self.sites), np.zeros((3, self.sites), np.int32)
        for raw in filter(_choices, self._raws):
            own = slice(self._starts[raw], self._starts[raw] + raw.size)
            lowest[own], choices[own] = levels_of(raw)[0], _choices(raw)
            if raw in tables:
                stride[own] = width = tables[raw].shape[1]
                column[own] = self._starts[tables[raw]] + np.arange(raw.size) % width
        return {"lowest": lowest, "choices": choices, "column": column, "stride": stride}


def _choices(raw: Node) -> int:
    """How many values an element has, or 0 if they are too many to list."""
    assert isinstance(raw.op, Input)
    low, high = raw.op.bounds
    return int(high - low) + 1 if high - low < MAX_FINITE else 0


def _stripped(slot: Slot) -> Slot:
    """The same elements, from the array that they were first read from."""
    source, steps = slot
    while step := step_of(source):
        source, steps = source.args[0], (step, *steps)
    return Slot(source, steps)


def _deposits(total: Node) -> Iterator[Node]:
    """What a total adds up: values, each with the position that it goes to."""
    pairs = []
    if (parts := summands(total)) is not None:
        for values, matrix in parts:
            if (entries := matrix.tocoo()).nnz:
                weights = const(entries.data if np.ptp(entries.data) else entries.data[0])
                pairs.append((ops.multiply(weights, step_to(entries.col)(values)), const(entries.row)))
    for placement, values, key in movement.deposits_of(total) if parts is None else ():
        if key and not key[0].constant:
            pairs.append(
                (values, ops.minimum(ops.maximum(ops.add(key[0], placement.offset), 0), total.size - 1))
            )
        else:
            targets = Slot(total, (Step(placement, values.shape, key),)).positions(values.shape)
            pairs.append((values, const(targets.reshape(values.shape))))
    return (Node(Bundle(), pair, pair[0].shape, "float") for pair in pairs)


def _joined(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int32), *(array.ravel() for array in arrays)], dtype=np.int32)


def _readers(watched: Sequence[Array], cells: int) -> dict[str, Array]:
    """The factors that read each cell, given the cells that each factor reads."""
    read = _joined(watched)
    widths = np.repeat([rows.shape[1] for rows in watched], [len(rows) for rows in watched]).astype(np.intp)
    factors = np.repeat(np.arange(len(widths), dtype=np.int32), widths)
    return {
        "first_reader": np.concatenate([[0], np.cumsum(np.bincount(read, minlength=cells))]),
        "readers": factors[np.argsort(read, kind="stable")],
    }
