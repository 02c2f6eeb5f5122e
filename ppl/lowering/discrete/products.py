"""Multiplying a sum out until each of its terms involves one site or two."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.node import Node, Shape, const, value_of, walk
from ppl.expressions.graph.sums import WeightedTerm
from ppl.expressions.linalg.matrix_ops import Product as MatrixProduct
from ppl.lowering.discrete.terms import (
    LARGEST_PRODUCT,
    Reader,
    Slot,
    Term,
    levels_of,
    step_of,
    step_to,
    summands,
)
from ppl.native.memory import Array

LARGEST_EXPANSION = 2**21
"""Elements, past which a product is multiplied out only if it is no larger than the user's own arrays."""

Scale = frozenset[tuple[Node, int]]
"""A product of scalars that follow other blocks or a temperature, each with its power."""
SitePart = tuple[Node, Slot, Shape]
"""A table of (values, elements or 1), the elements' sites, and the shape of the term that it came from."""


class Product(NamedTuple):
    """The sum of the elements of `scale * weights * term`. The weights are data: one, or one each."""

    scale: Scale
    weights: Array
    term: Term

    def site_part(self) -> SitePart:
        """Without its scale, for a term with one end."""
        return ops.multiply(const(self.weights), self.term.table()), self.term.moving[0], self.term.shape


class Expansion:
    """Multiplies out terms of one density."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.order: dict[Node, int] = {}

    def scale(self, scale: Scale) -> Node:
        # In the order first met, so that rounding does not depend on where the nodes lie in memory.
        ranked = sorted(scale, key=lambda item: self.order[item[0]])
        return _product([node for node, power in ranked for _ in range(power)])

    def products(self, weighted: WeightedTerm, constants: list[Node] | None = None) -> list[Product] | None:
        """The term as products of one end, or of two with only data inside; None if it is not a sum of such.

        The arrays that remain, which do not depend on the block, are appended to `constants`.
        """
        graph = walk(weighted)
        largest = max(LARGEST_EXPANSION, *(node.size for node in graph))
        largest = max(largest, LARGEST_PRODUCT * any(isinstance(node.op, MatrixProduct) for node in graph))
        pending, found = [(weighted.values.shape, list(weighted))], list[Product]()
        for _ in range(2000 + 20 * len(graph)):
            if not pending:
                return found
            shape, factors = pending.pop()
            if not any(map(self.reader.moves, factors)):
                if constants is not None and factors:
                    constants.append(movement.broadcast(_product(factors), shape))
                continue
            if product := self._finished(shape, factors := list(self._flattened(factors))):
                found.append(product)
                continue
            for index, factor in enumerate(factors):
                if parts := self._opened(factor, shape, factors[:index] + factors[index + 1 :], largest):
                    pending += parts
                    break
            else:
                return None
        return None

    def _flattened(self, factors: Iterable[Node]) -> Iterator[Node]:
        pending = list(factors)
        while pending:
            node = pending.pop()
            node = movement.uniform_value(node) or node
            op, args = node.op, node.args
            scaling = op is ops.strong_multiply and not args[0].shape and not self.reader.moves(args[0])
            if op in (ops.multiply, ops.to_float) or scaling:
                pending += args
            elif op is ops.negative:
                pending += [const(-1), args[0]]
            elif op is ops.divide and not args[0].constant and not self.reader.moves(args[1]):
                pending += [args[0], ops.divide(1.0, args[1])]
            else:
                yield node

    def _finished(self, shape: Shape, factors: list[Node]) -> Product | None:
        data = [node for node in factors if node.constant]
        scalars = [node for node in factors if not (node.constant or node.shape or self.reader.moves(node))]
        inside = [node for node in factors if node not in data and node not in scalars]
        term = self.reader.term(movement.broadcast(_product(inside), shape))
        if not term.ends or (len(term.ends) == 2 and not (term.fixed and _is_small(term))):
            return None
        for node in scalars:
            self.order.setdefault(node, len(self.order))
        weights = functools.reduce(np.multiply, map(value_of, data), np.ones(())).ravel()
        weights = weights[:1] if (weights == weights[0]).all() else weights
        return Product(frozenset((node, scalars.count(node)) for node in scalars), weights, term)

    def _opened(
        self, node: Node, shape: Shape, others: list[Node], largest: int
    ) -> list[tuple[Shape, list[Node]]] | None:
        """The product as a sum of simpler ones, by what one factor is made of."""
        op, args, moves = node.op, node.args, self.reader.moves
        if node.constant or not (node.shape or moves(node)):
            return None
        if moves(node) and (term := self.reader.term(node)).fixed and len(term.ends or ()) == 1:
            return None
        step = step_of(node)
        parts: list[list[Node]] = []
        if op in (ops.add, ops.subtract):
            parts = [[args[0]], [args[1], const(1 if op is ops.add else -1)]]
        elif op is ops.square:
            parts = [[args[0], args[0]]]
        elif op is ops.where and all(not moves(arg) and _is_finite(arg) for arg in args[1:]):
            parts = [[args[0], args[1]], [ops.logical_not(args[0]), args[2]]]
        elif step and isinstance(inner := args[0].op, ops.Elementwise):
            parts = [[inner(*[step(arg) if arg.shape else arg for arg in args[0].args])]]
        elif moves(node):
            return _summed_out(Slot(args[0], (step,)) if step else Slot(node), shape, others, largest)
        return [(shape, [*others, *part]) for part in parts]


def _summed_out(
    total: Slot, shape: Shape, others: list[Node], largest: int
) -> list[tuple[Shape, list[Node]]] | None:
    """A product with a total in it, as products with an element for each thing that the total adds up."""
    rows, parts = total.positions(shape), list[tuple[Shape, list[Node]]]()
    for values, matrix in summands(total.source) or ():
        if np.diff(matrix.indptr)[rows].sum() > largest:
            return None
        entries = matrix[rows].tocoo()
        spread = step_to(entries.row)
        factors = [spread(node) if node.shape else node for node in others]
        factors += [step_to(entries.col)(values), const(entries.data)]
        parts.append(((entries.nnz,), factors if entries.nnz else []))
    return parts


def _product(factors: list[Node]) -> Node:
    return functools.reduce(ops.multiply, factors) if factors else const(1.0)


def _is_finite(node: Node) -> bool:
    return not node.constant or bool(np.isfinite(value_of(node)).all())


def _is_small(term: Term) -> bool:
    """Whether its table can be built: it has one for each element if it has arrays of data."""
    varied = any(slot.source.size > 1 for slot in term.slots.values() if slot not in term.moving)
    entries = math.prod(len(levels_of(end[0].source)) for end in term.ends or ())
    return not varied or entries == 4 or entries * term.size <= 16 * LARGEST_EXPANSION


def site_table(parts: Iterable[SitePart], raw: Node) -> Node:
    """Tables of (values, elements or 1) added up by site, as (values, sites), or 1 if those are alike."""
    q = len(levels_of(raw))
    total, deposits = movement.broadcast(const(0.0), (q, 1)), []
    for table, slot, shape in parts:
        if slot.is_whole(shape):
            total = ops.add(total, table)
            continue
        sites = slot.positions(shape)
        if table.shape[1] == 1:
            times = np.bincount(sites, minlength=raw.size)
            total = ops.add(
                total, ops.strong_multiply(const(times[: 1 if np.ptp(times) == 0 else None]), table)
            )
        elif np.ptp(sites) == 0:
            deposits.append(movement.Deposit(movement.Strided(int(sites[0]), (raw.size, 0)), table))
        else:
            key = const(np.arange(q)[:, None] * raw.size + sites)
            deposits.append(movement.Deposit(movement.Indexed(), table, (key,)))
    total = ops.add(total, movement.accumulate((q, raw.size), deposits)) if deposits else total
    if total.constant and ((values := value_of(total)) == values[:, :1]).all():
        return const(values[:, :1])
    return total
