"""An array that depends on a discrete block, as one scalar formula and the slots that feed it.

Slices, rolls and gathers move down to the leaves, so the formula is the same however they were spelt.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.movement import Accumulate, Indexed, Matrix, Placement, Read, Strided
from ppl.expressions.graph.node import Input, Node, Op, Shape, const, placeholder, substitute, value_of, walk
from ppl.expressions.graph.routines import ArgMax
from ppl.expressions.graph.sums import WeightedTerm
from ppl.expressions.linalg.matrix_ops import Product
from ppl.modeling.variables import EdgeEnds
from ppl.native.memory import Array

LONGEST_UNROLLED = 64
LARGEST_PRODUCT = 2**24
"""Multiplications in a product with a matrix of data, up to which it is read as sums."""


class Step(NamedTuple):
    """A read at fixed positions."""

    placement: Placement
    shape: Shape
    key: tuple[Node, ...] = ()

    def __call__(self, source: Node) -> Node:
        return movement.read(source, self.placement, self.shape, *self.key)


def step_of(node: Node) -> Step | None:
    op = node.op
    fixed = isinstance(op, Read) and all(key.constant for key in node.args[1:])
    if isinstance(op, Read) and fixed and not isinstance(op.placement, Matrix):
        return Step(op.placement, node.shape, node.args[1:])
    return None


def step_to(positions: Array) -> Step:
    return Step(Indexed(), positions.shape, (const(positions),))


class Slot(NamedTuple):
    """The elements of `source` that some steps lead to."""

    source: Node
    steps: tuple[Step, ...] = ()

    def node(self) -> Node:
        moved = functools.reduce(lambda node, step: step(node), self.steps, self.source)
        return movement.uniform_value(moved) or moved

    def positions(self, shape: Shape) -> Array:
        """Flat positions in the source, one for each element of a term of this shape."""
        found: Array = np.arange(self.source.size, dtype=np.int32).reshape(self.source.shape)
        for placement, moved, key in self.steps:
            if isinstance(placement, Strided):
                found = placement.read(found.reshape(1, -1), moved)[0]
            else:
                found = found.ravel()[placement.offset :][value_of(key[0]).astype(np.int32)].reshape(moved)
        return np.broadcast_to(found, shape).ravel()

    def is_whole(self, shape: Shape) -> bool:
        """Whether a term of this shape meets each element of the source once, in order."""
        plain = all(step.placement == movement.contiguous(step.shape) for step in self.steps)
        return plain and {self.source.size, *(math.prod(step.shape) for step in self.steps)} == {
            math.prod(shape)
        }

    @property
    def edge_ends(self) -> EdgeEnds | None:
        """Which end of a graph's edges these are, if the user said so: the list need not then be built."""
        keys = self.steps[0].key if len(self.steps) == 1 and not self.steps[0].placement.offset else ()
        return keys[0].op if keys and isinstance(keys[0].op, EdgeEnds) else None


@dataclass(frozen=True)
class Lookup(Op):
    """In a formula, the element of a table (the first argument) at a position that the block decides."""

    offset: int

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return movement.read(args[0], Indexed(self.offset), args[1].shape, args[1])


@dataclass(frozen=True)
class Bundle(Op):
    """Arrays of one shape, to be read as one term whose formula has several results."""


@dataclass(frozen=True)
class Term:
    """Element e is `formula`, with element e of each slot in place of that slot's scalar Input."""

    shape: Shape
    formula: Node
    slots: Mapping[Node, Slot]
    moving: tuple[Slot, ...]
    """The slots that depend on the block: its variables, or what no formula expresses, such as totals."""
    tables: tuple[Node, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def ends(self) -> list[list[Slot]] | None:
        """The moving slots, grouped by the sites that they read. None unless one or two groups of sites."""
        groups: list[list[Slot]] = []
        for slot in self.moving:
            group = next((group for group in groups if self._same(group[0], slot)), None)
            if not isinstance(slot.source.op, Input) or (group is None and len(groups) == 2):
                return None
            if group is None:
                groups.append(group := [])
            group.append(slot)
        return groups or None

    def _same(self, a: Slot, b: Slot) -> bool:
        if a.source is not b.source or (a.edge_ends and b.edge_ends):
            return a == b
        return np.array_equal(a.positions(self.shape), b.positions(self.shape))

    @property
    def fixed(self) -> bool:
        """Whether it depends on nothing but the block and data."""
        given = [slot.source for slot in self.slots.values() if slot not in self.moving]
        return all(node.constant for node in (*given, *self.tables))

    def at(self, values: Mapping[Slot, Node]) -> Node:
        """The array with other values in some slots. They broadcast."""
        filled = {name: values.get(slot) or slot.node() for name, slot in self.slots.items()}
        return substitute([self.formula], filled)[0]

    def table(self) -> Node:
        """Its value at every value of each end, as (values, [values,] elements), or 1 if those are alike."""
        assert self.ends
        grids, sides = {}, []
        for axis, group in enumerate(self.ends):
            levels = levels_of(group[0].source)
            sides.append(len(levels))
            grid = const(levels.reshape(-1, *[1] * (len(self.ends) - axis - 1 + len(self.shape))))
            grids.update(dict.fromkeys(group, grid))
        result = self.at(grids)
        alike = math.prod(result.shape[max(len(result.shape) - len(self.shape), 0) :]) == 1
        full = movement.broadcast(result, (*sides, *((1,) * len(self.shape) if alike else self.shape)))
        return movement.reshape(full, (*sides, 1 if alike else self.size))


def levels_of(raw: Node) -> Array:
    """The values that samplers may give a discrete variable's elements."""
    assert isinstance(raw.op, Input)
    return np.arange(int(raw.op.bounds[0]), int(raw.op.bounds[1]) + 1)


class _Pick(NamedTuple):
    """A read at a position that the block decides, but which stays between two fixed ones."""

    key: Node
    first: Node
    last: Node


class _Place(NamedTuple):
    node: Node
    steps: tuple[Step, ...] = ()
    pick: _Pick | None = None

    def below(self, node: Node, *steps: Step) -> "_Place":
        return _Place(node, (*steps, *self.steps), self.pick) if node.shape else _Place(node)


class _Opaque(Exception):
    pass


class Reader:
    """Reads arrays as terms in the given raw variables.

    With `padding`, an array that is joined to others that do not move is read as a choice between the two.
    """

    def __init__(self, raws: Sequence[Node], padding: bool = False) -> None:
        self.padding = padding
        self._moves = dict.fromkeys(raws, True)
        self._terms: dict[Node, Term] = {}

    def moves(self, node: Node) -> bool:
        """Whether a node depends on the block."""
        if node not in self._moves:
            for new in walk([node], self._moves):
                self._moves[new] = any(self._moves[arg] for arg in new.args)
        return self._moves[node]

    def whole(self, term: WeightedTerm) -> Node:
        """An array that sums to the term. A scale that depends on the block multiplies the sum, not each element."""
        shared = self.moves(term.scale)
        return ops.strong_multiply(term.scale, movement.sum_over(term.values) if shared else term.values)

    def term(self, node: Node) -> Term:
        if node not in self._terms:
            try:
                self._terms[node] = _Reading(self, node).term()
            except _Opaque:
                name = placeholder("/0", (), node.dtype)
                self._terms[node] = Term(node.shape, name, {name: Slot(node)}, (Slot(node),), ())
        return self._terms[node]


class _Reading:
    def __init__(self, reader: Reader, root: Node) -> None:
        self.moves, self.padding, self.root = reader.moves, reader.padding, root
        self.names: dict[Slot, Node] = {}
        self.tables: dict[Node, None] = {}

    def term(self) -> Term:
        # Each visit is a generator that yields the places it needs, so a long sum cannot overflow the stack.
        done: dict[_Place, Node] = {}
        nodes, reply = {self.root}, None
        stack = [(_Place(self.root), self._visit(_Place(self.root)))]
        while stack:
            try:
                wanted = stack[-1][1].send(reply)
            except StopIteration as stop:
                reply = done[stack.pop()[0]] = stop.value
                continue
            if (reply := done.get(wanted)) is None:
                stack.append((wanted, self._visit(wanted)))
                nodes.add(wanted.node)
                if len(done) > 2000 + 100 * len(nodes):  # Stencils of stencils multiply their paths.
                    raise _Opaque
        moving = tuple(slot for slot in self.names if self.moves(slot.source))
        slots = {name: slot for slot, name in self.names.items()}
        return Term(self.root.shape, done[_Place(self.root)], slots, moving, tuple(self.tables))

    def _visit(self, place: _Place) -> Any:
        node, op = place.node, place.node.op
        if not self.moves(node) and not isinstance(op, Bundle):
            return self._leaf(place)
        if isinstance(op, ops.Elementwise | Bundle):
            args = []
            for arg in node.args:
                args.append((yield place.below(arg)))
            return Node(op, args, (), "float") if isinstance(op, Bundle) else op(*args)
        if step := step_of(node):
            return (yield place.below(node.args[0], step))
        if isinstance(op, Read) and isinstance(op.placement, Indexed):
            source, key = node.args
            if not self.moves(source):
                return self._lookup(source, (yield place.below(key)), op.placement.offset)
            if place.pick is None and not isinstance(source.op, Input):
                position = ops.add((yield place.below(key)), op.placement.offset)
                limits = (Slot(end, place.steps).node() for end in _limits(key, op.placement.offset))
                return (yield _Place(source, (), _Pick(position, *limits)))
        if plainer := _respelt(node) or (self.padding and _unpadded(node, self.moves)):
            return (yield place.below(plainer))
        return self._leaf(place)

    def _lookup(self, table: Node, key: Node, offset: int = 0) -> Node:
        self.tables[table] = None
        return Node(Lookup(offset), (table, key), (), table.dtype)

    def _leaf(self, place: _Place) -> Node:
        slot, pick = Slot(place.node, place.steps), place.pick
        if pick and not self.moves(place.node):
            return self._lookup(slot.node(), pick.key)
        if pick:  # Whatever is picked must be the same element here.
            found = slot.positions(place.steps[-1].shape if place.steps else place.node.shape)
            runs = np.cumsum(np.diff(found, prepend=0) != 0)
            first, last = (value_of(end).clip(0, len(found) - 1).astype(int) for end in pick[1:])
            if (runs[first] != runs[last]).any():
                raise _Opaque
            slot = Slot(place.node, (step_to(np.asarray(found[first])),))
        return self.names.setdefault(slot, placeholder(f"/{len(self.names)}", (), place.node.dtype))


def _limits(key: Node, offset: int) -> Iterator[Node]:
    """The least and the greatest value of each element of an index."""
    start = const(offset)
    while step_of(key) and key.size == key.args[0].size == 1:
        key = key.args[0]
    if key.op is ops.add and key.args[1].constant:
        key, start = key.args[0], ops.add(start, key.args[1])
    return (ops.add(start, limit) for limit in bounds(key))


def _respelt(node: Node) -> Node | None:
    """A short argmax as comparisons, and slices of one array that are joined together as a gather."""
    if isinstance(node.op, ArgMax) and node.args[0].shape[node.op.axis] <= LONGEST_UNROLLED:
        before, source = (slice(None),) * node.op.axis, node.args[0]
        keys = [(*before, slice(k, k + 1)) for k in range(source.shape[node.op.axis])]
        largest, *others = (movement.view(source, lambda array, key=key: array[key]) for key in keys)  # type: ignore[misc]
        best = movement.broadcast(const(0), node.shape)
        for index, other in enumerate(others, 1):
            best, largest = ops.where(ops.less(largest, other), index, best), ops.maximum(largest, other)
        return best
    if not isinstance(node.op, Accumulate) or sum(arg.size for arg in node.args) != node.size:
        return None
    found, sources = np.zeros((2, node.size)), set()
    for placement, values, _ in movement.deposits_of(node):
        step = step_of(values)
        slot = Slot(values.args[0], (step,)) if step else Slot(values)
        sources.add(slot.source)
        if len(sources) > 1 or not isinstance(placement, Strided):
            return None
        positions = slot.positions(values.shape).reshape(values.shape)
        placement.add(found, np.stack([positions, np.ones(values.shape)]))
    once = (found[1] == 1).all()
    return movement.take(sources.pop(), const(found[0].reshape(node.shape), "int")) if once else None


def _unpadded(node: Node, moves: Callable[[Node], bool]) -> Node | None:
    """A concatenation, as `np.pad` makes, as `where(inside, a gather of what moves, the rest)`."""
    if not isinstance(node.op, Accumulate) or sum(arg.size for arg in node.args) != node.size:
        return None
    parts: list[Any] = movement.deposits_of(node)
    if not all(isinstance(part.placement, Strided) for part in parts):
        return None
    found: dict[Node, Array] = {}  # For each source, its positions and whether it fills each element.
    for placement, values, _ in (part for part in parts if moves(part.values)):
        step = step_of(values)
        slot = Slot(values.args[0], (step,)) if step else Slot(values)
        positions = slot.positions(values.shape).reshape(values.shape)
        own = found.setdefault(slot.source, np.zeros((2, node.size)))
        placement.add(own, np.stack([positions, np.ones(values.shape)]))
    fixed = [part for part in parts if not moves(part.values)]
    filled = sum((own[1] for own in found.values()), np.zeros((1, node.size)))
    for placement, values, _ in fixed:
        placement.add(filled, np.ones((1, *values.shape)))
    if len(found) > 4 or (filled != 1).any():
        return None
    result = movement.accumulate(node.shape, fixed, node.dtype)
    for source, (positions, inside) in found.items():
        taken = movement.take(source, const(positions.reshape(node.shape), "int"))
        result = ops.where(const(inside.reshape(node.shape) == 1), taken, result)
    return result


def summands(node: Node) -> list[tuple[Node, Any]] | None:
    """A sum, join or matrix product at fixed positions, as arrays, each with the sparse matrix that multiplies it."""
    if not is_total(node) or any(not key.constant for key in _keys(node)):
        return None
    from scipy import sparse

    if isinstance(node.op, Product):
        a, b = (
            movement.view(x, np.transpose) if flip else x
            for x, flip in zip(node.args, (node.op.flip_left, node.op.flip_right))
        )
        factors = (
            (value_of(a), sparse.eye(b.shape[1])) if a.constant else (sparse.eye(a.shape[0]), value_of(b).T)
        )
        return [(b if a.constant else a, sparse.csr_array(sparse.kron(*map(sparse.coo_array, factors))))]
    if isinstance(node.op, Read):
        source, matrix = node.args
        part = movement.read(source, Strided(node.op.placement.offset, (1,)), matrix.shape[1:])
        return [(part, sparse.csr_array(value_of(matrix)))]
    parts = []
    for placement, values, key in movement.deposits_of(node):
        targets = Slot(node, (Step(placement, values.shape, key),)).positions(values.shape)
        entries = (np.ones(values.size), (targets, np.arange(values.size)))
        parts.append((values, sparse.csr_array(entries, (node.size, values.size))))
    return parts


def is_total(node: Node) -> bool:
    if isinstance(node.op, Product) and len(node.shape) == 2:
        sides = zip(node.args, node.shape[::-1])
        return any(
            x.constant and np.count_nonzero(value_of(x)) * copies <= LARGEST_PRODUCT for x, copies in sides
        )
    if isinstance(node.op, Accumulate):
        return not any(isinstance(placement, Matrix) for placement in node.op.placements)
    return isinstance(node.op, Read) and isinstance(node.op.placement, Matrix)


def _keys(total: Node) -> list[Node]:
    return [key for part in movement.deposits_of(total) for key in part.key]
