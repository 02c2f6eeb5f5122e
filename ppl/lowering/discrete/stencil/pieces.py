"""A term of the log-density, multiplied out into pieces: each a table over the values at a few sites."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import Const, Node, const, inputs_of, is_coded, substitute, value_of, walk
from ppl.lowering.discrete.terms import Lookup, Slot, Term, levels_of
from ppl.modeling.graphs import Lattice
from ppl.native.memory import Array

MOST_CLASSES = 8
"""Data with this few values, as in a ±J glass or a staggered field, sort the elements of a term into classes."""
MOST_PRODUCTS = 256
LARGEST_TABLE, LARGEST_BY_ELEMENT = 2**20, 2**26


class Irregular(Exception):
    """The energy is not a stencil, or too large a one."""


@dataclass(frozen=True, eq=False)
class Piece:
    """Element e adds `scale * weights[e] * table[row, a, b, ...]`, where a, b, ... are the codes at its ends.

    The row is e if the table is `by_element`, and otherwise `classes[e]`, or 0 if there are none.
    """

    scale: tuple[Node, ...]  # Scalars that follow other blocks or a temperature, to be multiplied together.
    ends: tuple[Slot, ...]
    sites: list[Array] | None
    """Each end's site in each element, or -1 where the table ignores it. None if the ends are whole fields or
    the ends of a lattice's edges, and all elements are alike: a large lattice then needs no list."""
    table: Node
    classes: Array | None = None
    by_element: bool = False
    weights: Node | None = None


class _Product(NamedTuple):
    coefficient: float
    factors: tuple[Node, ...]


def pieces_of(scale: Node, term: Term) -> list[Piece]:
    """Pieces that add up to `scale` times the term. Some may have no ends."""
    if not all(is_coded(slot.source) for slot in term.moving):
        raise Irregular
    return list(_Splitter(term).pieces(scale))


def has_infinity(node: Node) -> bool:
    return any(isinstance(n.op, Const) and not np.isfinite(n.op.value).all() for n in walk([node]))


def classes_of(arrays: Sequence[Array], most: int) -> tuple[Array, list[int]] | None:
    """The class of each element, by its values in all the arrays, and one element of each. None if too many."""
    if any(len(np.unique(array[:: array.size // 199 + 1])) > most for array in arrays):
        return None
    classes, left, examples = np.zeros(arrays[0].size, np.uint8), np.ones(arrays[0].size, bool), list[int]()
    while left[example := int(left.argmax())]:
        if len(examples) == most:
            return None
        classes += left.view(np.uint8) if examples else 0
        left &= functools.reduce(np.logical_or, (array != array[example] for array in arrays))
        examples.append(example)
    return classes, examples


def _with_scalars(formula: Node, values: dict[Node, Node]) -> Node:
    """As `substitute`, but the result is still a formula: a lookup stays one, and so can take arrays later."""
    new = dict(values)
    for node in walk([formula], values):
        args = tuple(new[arg] for arg in node.args)
        if isinstance(node.op, Lookup) and not args[1].constant:
            new[node] = Node(node.op, args, (), node.dtype)
        else:
            new[node] = node if args == node.args else node.op.rebuild(node, args)
    return new[formula]


def _is_finite_entry(node: Node) -> bool:
    return isinstance(node.op, Lookup) and node.args[0].constant and not has_infinity(node.args[0])


def _flattened(node: Node) -> _Product:
    coefficient, factors, pending = 1.0, [], [node]
    while pending:
        node = pending.pop()
        if node.constant:
            coefficient *= float(value_of(node))
        elif node.op in (ops.multiply, ops.to_float) or (
            node.op is ops.strong_multiply and _is_finite_entry(node.args[1])
        ):
            pending += node.args
        elif node.op is ops.negative:
            pending += [const(-1), *node.args]
        elif node.op is ops.divide and not node.args[0].constant:
            pending += [node.args[0], ops.divide(1.0, node.args[1])]
        else:
            factors.append(node)
    return _Product(coefficient, tuple(factors))


class _Splitter:
    """Works on the term's scalar formula, whose Inputs name its slots."""

    def __init__(self, term: Term) -> None:
        self.term = term
        self.ends = {name: slot for name, slot in term.slots.items() if slot in term.moving}
        self.given = {name: slot.node() for name, slot in term.slots.items() if name not in self.ends}
        self.arrays = {name for name, node in self.given.items() if node.shape}
        data = {
            name: value_of(node).ravel() for name, node in self.given.items() if node.constant and node.shape
        }
        self.few = {name: values for name, values in data.items() if classes_of([values], MOST_CLASSES)}
        known = {name: node for name, node in self.given.items() if node.constant and not node.shape}
        self.positions = functools.cache(lambda name: self.ends[name].positions(term.shape))
        self.uses = functools.cache(lambda node: frozenset(inputs_of([node])))
        self.formula = _with_scalars(term.formula, known)

    def pieces(self, scale: Node) -> Iterator[Piece]:
        outer = _flattened(scale)
        groups: dict[tuple[frozenset[Node], tuple[Node, ...], tuple[Node, ...]], list[Node]] = defaultdict(
            list
        )
        # Multiplied out, a forbidden value would meet zeros.
        whole = [_Product(1.0, (self.formula,))]
        for coefficient, factors in whole if has_infinity(self.formula) else self._expanded(self.formula, 2):
            inside, scalars, weights = [const(1.0)], [*outer.factors], []
            for factor in factors:
                if self._ends_of(factor) or self._is_plain(factor):
                    inside.append(factor)
                elif self.uses(factor) & self.arrays:
                    weights.append(factor)
                else:
                    latent = _flattened(substitute([factor], self.given)[0])
                    inside.append(const(latent.coefficient))
                    scalars += latent.factors
            # At a beta of zero, a forbidden value is allowed.
            formula = ops.strong_multiply(
                coefficient * outer.coefficient, functools.reduce(ops.multiply, inside)
            )
            groups[self._ends_of(formula), tuple(scalars), tuple(weights)].append(formula)
        for (_, own_scale, own_weights), formulas in groups.items():
            yield self._piece(add_all(formulas), own_scale, own_weights)

    def _ends_of(self, node: Node) -> frozenset[Node]:
        return self.uses(node).intersection(self.ends)

    def _is_plain(self, node: Node) -> bool:
        """Whether it depends only on sites, and on data with few values."""
        return all(name in self.ends or name in self.few for name in self.uses(node))

    def _expanded(self, node: Node, most_ends: int) -> list[_Product]:
        """The node as a sum of products. A plain sum stays whole if it has at most so many ends."""
        coefficient, factors = _flattened(node)
        count, whole = len(self._ends_of(node)), [_Product(coefficient, factors)]
        if count <= 1 or (count <= most_ends and self._is_plain(node)):
            return whole
        sums = []
        for factor in factors:
            parts, args = [_Product(1.0, (factor,))], factor.args
            if len(self._ends_of(factor)) > 1 and factor.op in (ops.add, ops.subtract):
                second = args[1] if factor.op is ops.add else ops.negative(args[1])
                limit = most_ends if self._ends_of(factor) == self._ends_of(node) else 1
                parts = self._expanded(args[0], limit) + self._expanded(second, limit)
            elif len(self._ends_of(factor)) > 2 and factor.op is ops.square:
                sums.append(parts := self._expanded(args[0], 1))
            elif len(self._ends_of(factor)) > 1 and not self._is_plain(factor):
                parts = self._separated(factor) or parts
            sums.append(parts)
        if math.prod(map(len, sums)) > MOST_PRODUCTS:
            return whole
        return [
            _Product(
                coefficient * math.prod(p.coefficient for p in chosen), sum((p.factors for p in chosen), ())
            )
            for chosen in itertools.product(*sums)
        ]

    def _separated(self, node: Node) -> list[_Product]:
        """A function of sites and real data as products of a function of each, which need no table for each element."""
        if node.op is ops.where and self._is_plain(node.args[0]) and all(map(self._is_data, node.args[1:])):
            condition, chosen, other = node.args
            pairs = [(ops.where(condition, 1.0, 0.0), chosen), (ops.where(condition, 0.0, 1.0), other)]
        elif node.op is ops.cos and node.args[0].op in (ops.add, ops.subtract):
            phase, angle = sorted(node.args[0].args, key=self._is_plain)
            if not (self._is_data(phase) and self._is_plain(angle)):
                return []
            sine = ops.sin(phase) if node.args[0].op is ops.subtract else ops.negative(ops.sin(phase))
            pairs = [(ops.cos(angle), ops.cos(phase)), (ops.sin(angle), sine)]
        else:
            return []
        return [product for pair in pairs if (product := _flattened(ops.multiply(*pair))).coefficient]

    def _is_data(self, node: Node) -> bool:
        """Whether it is finite, and depends on no variable."""
        if self._ends_of(node):
            return False
        (values,) = substitute([node], self.given)
        return values.constant and bool(np.isfinite(value_of(values)).all())

    def _piece(self, formula: Node, scale: tuple[Node, ...], factors: tuple[Node, ...]) -> Piece:
        term, weights = self.term, None
        if factors:
            product = substitute([functools.reduce(ops.multiply, factors)], self.given)[0]
            weights = movement.ravel(movement.broadcast(product, term.shape))
        names = [name for name in self.ends if name in self.uses(formula)]
        arrays = [name for name in self.given if name in self.arrays and name in self.uses(formula)]
        if not arrays and not factors and _needs_no_list([self.ends[name] for name in names], term):
            table = self._table(formula, names, np.arange(len(names))[None], {})
            return Piece(scale, tuple(self.ends[name] for name in names), None, table)
        formula, names = self._without_repeats(formula, names)
        sites, stand_ins = self._sites(formula, names, [name for name in arrays if name in self.few])
        labels = [self.few[name] for name in arrays if name in self.few] + [
            row for row in stand_ins if np.ptp(row)
        ]
        found = None
        if all(name in self.few for name in arrays):
            found = classes_of(labels, 4 * MOST_CLASSES) if labels else (None, [0])
        classes, rows = found or (None, slice(None))
        data = {name: movement.ravel(self.given[name]) for name in arrays}
        if found:
            data = {name: const(self.few[name][rows], node.dtype) for name, node in data.items()}
        table = self._table(formula, names, stand_ins.T[rows], data)
        return Piece(
            scale, tuple(self.ends[name] for name in names), sites, table, classes, not found, weights
        )

    def _without_repeats(self, formula: Node, names: list[Node]) -> tuple[Node, list[Node]]:
        """With one name for slots that read the same sites."""
        same: dict[Node, Node] = {}
        for a, b in itertools.combinations(names, 2):
            if self.ends[a].source is self.ends[b].source and np.array_equal(
                self.positions(a), self.positions(b)
            ):
                same.setdefault(b, a)
        return _with_scalars(formula, same), [name for name in names if name not in same]

    def _sites(self, formula: Node, names: list[Node], few: list[Node]) -> tuple[list[Array], Array]:
        """Each end's sites; and for each end and element, the first end that lies on the same site."""
        sites = [self.positions(name) for name in names]
        for mask, value in itertools.product((name for name in few if name.dtype == "bool"), (False, True)):
            used = self.uses(_with_scalars(formula, {mask: const(value)}))
            for k in (k for k, name in enumerate(names) if name not in used):  # As at a fixed boundary.
                sites[k] = np.where(self.few[mask] == value, np.int32(-1), sites[k])
        stand_ins = np.repeat(np.arange(len(names), dtype=np.uint8)[:, None], self.term.size, 1)
        for a, b in itertools.combinations(range(len(names)), 2):
            one_field = self.ends[names[a]].source is self.ends[names[b]].source
            if one_field and (same := (sites[a] == sites[b]) & (sites[a] >= 0)).any():
                stand_ins[b, same], sites[b] = a, np.where(same, np.int32(-1), sites[b])
        return sites, stand_ins

    def _table(self, formula: Node, names: list[Node], stand_ins: Array, data: dict[Node, Node]) -> Node:
        """The formula at each row of the data and each code of each end."""
        sides = [len(levels_of(self.ends[name].source)) for name in names]
        shape = (len(stand_ins), *sides)
        if math.prod(sides) > LARGEST_TABLE or math.prod(shape) > LARGEST_BY_ELEMENT:
            raise Irregular
        grids = np.indices(sides)
        if (stand_ins == stand_ins[0]).all():
            stand_ins = stand_ins[:1]
        values = {name: const(grids[stand_ins[:, k]]) for k, name in enumerate(names)}
        values |= {
            name: movement.reshape(node, (node.size, *[1] * len(sides))) for name, node in data.items()
        }
        return movement.broadcast(substitute([formula], {**self.given, **values})[0], shape)


def _needs_no_list(ends: Sequence[Slot], term: Term) -> bool:
    if all(end.is_whole(term.shape) for end in ends):
        return len({end.source for end in ends}) == len(ends)
    graphs = {end.edge_ends.graph if end.edge_ends else None for end in ends}
    graph = graphs.pop()
    return not graphs and isinstance(graph, Lattice) and all(end.source.size == graph.n for end in ends)
