"""A sequential loop as one node, with as little as possible left inside it.

What does not depend on the carried values is computed before the loop, for all steps at once, and what
no later step needs is computed after it, from their history. The gradient is another such loop, run the
other way, and so gets the same treatment: only a linear recurrence stays sequential.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.finite import vouch_for
from ppl.expressions.graph.gradient import add_all, pull_back
from ppl.expressions.graph.movement import Deposit, Indexed, Read, Strided, broadcast
from ppl.expressions.graph.node import Node, Shape, const, dependents, folded, substitute, value_of, walk
from ppl.expressions.graph.singular import absorbs, pinned_nodes
from ppl.expressions.loops.bodies import (
    Body,
    Looping,
    Unrolled,
    cast,
    is_short,
    is_worth_unrolling,
    part_of,
    tracer,
)
from ppl.native.memory import Array


@dataclass(frozen=True)
class Scan(Looping):
    """Arguments, like the body's inputs: each carry's first value, the sequences, then what never changes.

    The body's results are each carry's next value, the outputs, then terms to sum over the steps. The node
    is flat: each carry's history, the first value included, then each output's values, then the sums.
    """

    length: int
    reverse: bool
    carries: int
    sequences: int
    outputs: int

    @functools.cached_property
    def layout(self) -> list[tuple[int, Shape]]:
        """Where each result's values start in the node, and their shape."""
        rows = [(self.length + 1,)] * self.carries + [(self.length,)] * self.outputs
        shapes = [
            (*(rows[k] if k < len(rows) else ()), *result.shape) for k, result in enumerate(self.body.results)
        ]
        return list(zip(itertools.accumulate(map(math.prod, shapes), initial=0), shapes))

    def steps(self, flat: Node, k: int, before: bool = False) -> Node:
        """Result k at each step, or for a carry its value `before` each step."""
        start, shape = self.layout[k]
        if k < self.carries:
            start += self.body.results[k].size * (before == self.reverse)
            shape = (self.length, *shape[1:])
        return part_of(flat, start, shape)

    def end(self, flat: Node, k: int, first: bool = False) -> Node:
        """A carry's last or first value."""
        carry = self.body.results[k]
        return part_of(
            flat, self.layout[k][0] + carry.size * self.length * (first == self.reverse), carry.shape
        )

    def evaluate(self, node: Node, *values: Any) -> Array:
        moving, stacked = self.carries + self.sequences, self.carries + self.outputs
        state = values[: self.carries]
        kept: list[list[Any]] = [[value] for value in state] + [[] for _ in range(self.outputs)]
        sums: list[Any] = [0.0] * (len(self.layout) - stacked)
        order = slice(None, None, -1 if self.reverse else 1)
        for step in range(self.length)[order]:
            rows = [sequence[:, step] for sequence in values[self.carries : moving]]
            results = self.body.evaluate(*state, *rows, *values[moving:])
            state = tuple(results[: self.carries])
            for history, result in zip(kept, results):
                history.append(result)
            sums = [total + term for total, term in zip(sums, results[stacked:])]
        parts = [row for history in kept for row in history[order]] + sums
        batch = max(map(len, parts))
        return np.hstack([np.broadcast_to(p.reshape(len(p), -1), (batch, p[0].size)) for p in parts])

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        return _adjoints(node, adjoint).get(index)


class Carry(NamedTuple):
    current: Node  # A tracer.
    first: Node
    following: Node


class Results(NamedTuple):
    lasts: list[Node]
    outputs: list[Node]
    sums: list[Node]


@dataclass
class Recurrence:
    """A loop as it was written. `sequences` maps a tracer to the array whose rows it runs through.

    `draws` are nodes that must be computed anew at each step, whatever they depend on.
    """

    length: int
    reverse: bool
    carries: list[Carry]
    sequences: dict[Node, Node]
    outputs: list[Node]
    terms: list[Node] = field(default_factory=list)
    draws: list[Node] = field(default_factory=list)

    def build(self) -> Results:
        """Each carry's last value, each output at all steps, and each term's sum over the steps."""
        roots = [*(carry.following for carry in self.carries), *self.outputs, *self.terms]
        tracers = [*(carry.current for carry in self.carries), *self.sequences]
        if not is_worth_unrolling(roots, tracers):
            return self._scheduled()
        split = {
            node: [tracer((), node.dtype) for _ in range(node.size)] for node in tracers if is_short(node)
        }
        graph = Unrolled(roots, [*tracers, *self.draws], split)

        def elements(node: Node) -> list[Node]:
            return graph.elements(node) if is_short(node) else [graph.whole(node)]

        carries = [
            Carry(*parts)
            for current, first, following in self.carries
            for parts in zip(split.get(current, [current]), elements(first), elements(following))
        ]
        sequences: dict[Node, Node] = {}
        for row, array in self.sequences.items():
            sequences.update(zip(split[row], _columns(array)) if row in split else {row: array})
        outputs, terms = (
            [p for node in nodes for p in elements(node)] for nodes in (self.outputs, self.terms)
        )
        draws = [graph.whole(node) for node in self.draws]
        found = Recurrence(self.length, self.reverse, carries, sequences, outputs, terms, draws)._scheduled()
        return Results(
            _joined(found.lasts, [carry.current for carry in self.carries], ()),
            _joined(found.outputs, self.outputs, (self.length,)),
            _joined(found.sums, self.terms, ()),
        )

    def _scheduled(self) -> Results:
        currents, followings = [c.current for c in self.carries], [c.following for c in self.carries]
        order = walk([*followings, *self.outputs, *self.terms])
        varying = dependents(order, [*currents, *self.sequences, *self.draws])
        movable = {node for node in order if node in varying and _is_movable(node, varying)}
        inside = dependents(order, [*currents, *(varying - movable - set(self.sequences))])

        # After the loop, values come from the histories, or from what the loop must then also write out.
        terms = [term for term in dict.fromkeys(self.terms) if term in inside and term not in movable]
        later = [*self.outputs, *(term for term in self.terms if term not in terms)]
        histories = {*currents, *followings}
        needed = _boundary(later, (inside & movable) - histories)
        outputs = [node for node in needed if node in inside and node not in histories]

        results = [*followings, *outputs, *terms]
        rows = [node for node in _boundary(results, inside) if node in varying]
        body, outside = Body.closing([*currents, *rows], results, self.draws)
        known = dict(self.sequences)
        args = [*(c.first for c in self.carries), *self._across(rows, known, varying), *outside]
        op = Scan(body, self.length, self.reverse, len(currents), len(rows), len(outputs))
        size = sum(math.prod(shape) for _, shape in op.layout)
        flat = folded(Node(op, args, (size,), "float")) if size else const(np.zeros(0))
        if any(c.first.constant and np.isinf(value_of(c.first)).any() for c in self.carries):
            vouch_for(flat, args)  # An infinite start is meant, as for a running maximum or a log of zero.
        stored = {node: op.steps(flat, k) for k, node in enumerate([*followings, *outputs])}
        stored.update({node: op.steps(flat, k, before=True) for k, node in enumerate(currents)})
        known.update({node: cast(steps, node.dtype) for node, steps in stored.items() if node in inside})
        summed = {term: op.steps(flat, k) for k, term in enumerate(terms, len(results) - len(terms))}
        across = dict(zip(later, self._across(later, known, varying)))
        return Results(
            [cast(op.end(flat, k), node.dtype) for k, node in enumerate(currents)],
            [across[node] for node in self.outputs],
            [
                summed.get(t) or movement.reshape(movement.sum_over(across[t], [0]), t.shape)
                for t in self.terms
            ],
        )

    def _across(self, roots: Sequence[Node], known: dict[Node, Node], varying: set[Node]) -> list[Node]:
        """Nodes of the body at all steps at once, on a new first axis. `known` has some, and gains more."""

        def spread(node: Node, shape: Shape) -> Node:
            if node not in varying:
                return broadcast(node, (self.length, *shape))
            column = movement.reshape(known[node], (self.length, *(node.shape or [1] * len(shape))))
            return broadcast(column, (self.length, *shape))

        for node in walk(roots, known):
            if node in varying:
                op, shape = node.op, (self.length, *node.shape)
                if isinstance(op, ops.Elementwise):
                    known[node] = op(*[spread(arg, node.shape) for arg in node.args])
                elif isinstance(op, Read) and isinstance(place := op.placement, Strided):
                    strides = (node.args[0].size, *place.strides)
                    known[node] = movement.read(known[node.args[0]], Strided(place.offset, strides), shape)
                elif isinstance(op, Read):
                    known[node] = movement.read(node.args[0], op.placement, shape, known[node.args[1]])
        return [spread(root, root.shape) for root in roots]


def _is_movable(node: Node, varying: set[Node]) -> bool:
    """Whether to compute it for all steps at once. An array of floats already fills a vector, so it stays.

    A look-up in a fixed table always moves: in the loop, its gradient would fill a whole table at each step.
    """
    if isinstance(node.op, Read) and isinstance(node.op.placement, Indexed):
        return node.args[0] not in varying
    is_view = isinstance(node.op, Read) and isinstance(node.op.placement, Strided)
    if node.dtype == "float":
        return isinstance(node.op, ops.Elementwise) and not node.shape
    return is_view or isinstance(node.op, ops.Elementwise)


def _boundary(roots: Sequence[Node], region: set[Node]) -> dict[Node, None]:
    """The first nodes outside a region that are met on the way down from the roots."""
    found, seen, pending = [], set(), list(roots)[::-1]
    while pending:
        if (node := pending.pop()) not in region:
            found.append(node)
        elif node not in seen:
            seen.add(node)
            pending += node.args[::-1]
    return dict.fromkeys(found)


def _columns(array: Node) -> list[Node]:
    """Each element of a row, over all the rows. Each is computed on its own, and so lies in one piece."""
    length, width = array.shape[0], array.size // array.shape[0]

    def column(k: int) -> Node:
        return ops.pushed(array, lambda node: movement.read(node, Strided(k, (width,)), (length,)), limit=200)

    return [array] if len(array.shape) == 1 else [column(k) for k in range(width)]


def _joined(elements: Sequence[Node], wholes: Sequence[Node], steps: Shape) -> list[Node]:
    """Put back together the arrays that were split."""
    rest, found = iter(elements), []
    for whole in wholes:
        if is_short(whole) and whole.shape:
            parts = [movement.reshape(next(rest), (*steps, 1)) for _ in range(whole.size)]
            found.append(movement.reshape(movement.concatenate(parts, len(steps)), (*steps, *whole.shape)))
        else:
            found.append(next(rest))
    return found


@functools.lru_cache(maxsize=1)  # The arguments of one node ask in turn.
def _adjoints(node: Node, adjoint: Node) -> Mapping[int, Node]:
    """Each argument's adjoint, by a loop that runs the other way and carries the carries' adjoints."""
    op = node.op
    assert isinstance(op, Scan)
    moving, stacked = op.carries + op.sequences, op.carries + op.outputs
    inputs = [tracer(x.shape, x.dtype) for x in op.body.inputs]
    results = op.body.at(inputs)
    arrays = [cast(op.steps(node, k, before=True), inputs[k].dtype) for k in range(op.carries)]
    sequences = dict(zip(inputs, [*arrays, *node.args[op.carries : moving]]))
    carried = {k: tracer(inputs[k].shape) for k in range(op.carries) if inputs[k].dtype == "float"}
    seeds: dict[Node, list[Node]] = {}
    for k, result in enumerate(results):
        if result.dtype == "float":
            seed = tracer(result.shape) if k < stacked else op.steps(adjoint, k)
            if k < stacked:
                sequences[seed] = op.steps(adjoint, k)
            seeds.setdefault(result, []).extend([seed, *([carried[k]] if k in carried else [])])
    wanted = [
        k for k, x in enumerate(inputs) if x.dtype == "float" and (k in carried or not node.args[k].constant)
    ]
    outer = pinned_nodes(walk(node.args))
    pinned = [x for x, arg in zip(inputs, node.args) if arg in outer or absorbs(arg)]
    totals = {result: add_all(parts) for result, parts in seeds.items()}
    adjoints = pull_back(totals, [inputs[k] for k in wanted], True, pinned)
    adjoint_of = dict(zip(wanted, substitute(adjoints, dict(zip(inputs[moving:], node.args[moving:])))))
    rows, fixed = [k for k in wanted if op.carries <= k < moving], [k for k in wanted if k >= moving]
    carries = [Carry(x, broadcast(const(0.0), x.shape), adjoint_of[k]) for k, x in carried.items()]
    # What a step adds at a varying index of a fixed array is added after the loop, for all steps at once.
    scattered = {k: parts for k in fixed if (parts := _scattered(adjoint_of[k]))}
    fixed = [k for k in fixed if k not in scattered]
    kept = [adjoint_of[k] for k in rows] + [
        x for parts in scattered.values() for p in parts for x in (p.values, *p.key)
    ]
    backwards = Recurrence(
        op.length, not op.reverse, carries, sequences, kept, [adjoint_of[k] for k in fixed]
    )
    lasts, outputs, sums = backwards.build()
    rest = iter(outputs[len(rows) :])
    for k, parts in scattered.items():
        deposits = [Deposit(part.placement, next(rest), (next(rest),)) for part in parts]
        sums.append(movement.accumulate(inputs[k].shape, deposits))
    firsts = [ops.add(last, op.end(adjoint, k, first=True)) for k, last in zip(carried, lasts)]
    return dict(zip([*carried, *rows, *fixed, *scattered], [*firsts, *outputs[: len(rows)], *sums]))


def _scattered(node: Node) -> list[Deposit]:
    """The node's deposits, if each goes to an index that is not data."""
    parts = movement.deposits_of(node)
    return parts if all(isinstance(p.placement, Indexed) and not p.key[0].constant for p in parts) else []
