"""Spelling totals as stencils: a long one as plain sums, and many short ones as additions of neighbours."""

import itertools
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.movement import Accumulate
from ppl.expressions.graph.node import Node, const, is_coded, substitute, value_of
from ppl.expressions.graph.sums import WeightedTerm
from ppl.expressions.linalg.matrix_ops import Product
from ppl.lowering.discrete.stencil.layers import MOST_LAYERS
from ppl.lowering.discrete.stencil.pieces import Irregular
from ppl.lowering.discrete.terms import Reader, is_total, summands
from ppl.native.memory import Array

LONGEST_SHORT_SUM = 27


class Regions(NamedTuple):
    """A term in the totals of many regions that share no site, such as rows or copies.

    Site i lies in region `of_sites[i]`. That adds `function` of the Inputs `region`, its number, and `totals`.
    """

    function: Node
    region: Node
    totals: list[Node]
    of_sites: Array


def _count_summands(totals: Node) -> int:
    """In all the elements of an array of totals, without listing them."""
    if isinstance(totals.op, Accumulate):
        return sum(part.values.size for part in movement.deposits_of(totals))
    repeats = totals.shape[::-1] if isinstance(totals.op, Product) else (1, 1)
    return sum(int(np.count_nonzero(value_of(x))) * n for x, n in zip(totals.args, repeats) if x.constant)


def sum_of_regions(reader: Reader, totals: Node, of_sites: Array) -> Node:
    """The sum of an array of totals. Each site that an element reads is entered in `of_sites`, in place of -1."""
    if _count_summands(totals) > MOST_LAYERS * len(of_sites) or (found := summands(totals)) is None:
        raise Irregular
    parts = []
    for values, matrix in found:
        columns = matrix.tocsc()
        if np.diff(columns.indptr).max() > 1:
            raise Irregular
        for slot in reader.term(values).moving:
            if not is_coded(slot.source):
                raise Irregular
            sites = slot.positions(values.shape)[np.diff(columns.indptr) > 0]
            of_sites[sites] = np.where(of_sites[sites] < 0, columns.indices, of_sites[sites])
            if (of_sites[sites] != columns.indices).any():
                raise Irregular
        weights = columns.sum(0).reshape(values.shape)
        parts.append(
            movement.sum_over(values if (weights == 1).all() else ops.multiply(const(weights), values))
        )
    return add_all(parts)


def with_short_sums_unrolled(reader: Reader, array: Node) -> Node:
    """Sums of a few sites each, as over blocks, a table of neighbours or a sparse matrix, as gathers that are added."""

    def unrolled(node: Node) -> Node:
        if node.size == 1 or not reader.moves(node) or not is_total(node):
            return node
        count = _count_summands(node)
        if count > LONGEST_SHORT_SUM * node.size or (count == node.size and isinstance(node.op, Accumulate)):
            return node  # The sums are long, or the node only joins arrays.
        found = summands(node) or []
        if not 0 < sum(np.diff(matrix.indptr).max() for _, matrix in found) <= LONGEST_SHORT_SUM:
            return node
        parts = []
        for values, matrix in found:
            starts, ends = (row.reshape(node.shape) for row in (matrix.indptr[:-1], matrix.indptr[1:]))
            for k in range((ends - starts).max()):
                columns, weights = (
                    own.take(starts + k, mode="clip") for own in (matrix.indices, matrix.data)
                )
                taken, present = movement.take(values, const(columns, "int")), starts + k < ends
                taken = taken if present.all() else ops.where(const(present), taken, 0)
                parts.append(ops.multiply(const(weights, node.dtype), taken))
        return add_all(parts)

    return substitute([array], {}, unrolled)[0]


def element_of(totals: Node, k: int) -> Node:
    """One element of a short array of totals, such as `np.bincount` makes, as a sum of its own."""
    if totals.size == 1:
        return movement.reshape(totals, ())
    if (found := summands(totals)) is not None:
        parts = [
            ops.multiply(const(matrix[[k]].toarray().reshape(values.shape)), values)
            for values, matrix in found
        ]
    elif all(deposit.key for deposit in movement.deposits_of(totals)):
        parts = [
            ops.multiply(ops.equal(key, k - at.offset), values)
            for at, values, (key,) in movement.deposits_of(totals)
        ]
    else:
        raise Irregular
    return add_all([*map(movement.sum_over, parts)])


def without_inner_totals(reader: Reader, weighted: WeightedTerm) -> Node:
    """An array that sums to the term. A total inside a sum over sites, as in a variance, is multiplied out."""

    def is_mixed(node: Node) -> bool:
        """Whether each element reads both a site and a total over many."""
        kinds = {is_total(slot.source) and slot.source.size == 1 for slot in reader.term(node).moving}
        return bool(node.shape) and len(kinds) == 2

    def products(node: Node) -> list[tuple[Node, Node]]:
        """The node as a sum of scalars times arrays."""
        op, args = node.op, node.args
        if not is_mixed(node):
            return [(const(1), node) if node.shape else (node, const(1))]
        if op in (ops.add, ops.subtract):
            return products(args[0]) + [
                (b if op is ops.add else ops.negative(b), y) for b, y in products(args[1])
            ]
        if op in (ops.multiply, ops.square):
            pairs = itertools.product(products(args[0]), products(args[-1]))
            return [(ops.multiply(a, b), ops.multiply(x, y)) for (a, x), (b, y) in pairs]
        if op is ops.to_float:
            return products(args[0])
        raise Irregular

    def summed(term: WeightedTerm) -> Node:
        parts = [
            ops.multiply(a, movement.sum_over(movement.broadcast(x, term.values.shape)))
            for a, x in products(term.values)
        ]
        return ops.multiply(term.scale, add_all(parts))

    def rewritten(node: Node) -> Node:
        terms = sums.weighted_terms([node]) if isinstance(node.op, Accumulate) and node.size == 1 else []
        if not any(is_mixed(term.values) for term in terms):
            return node
        return movement.reshape(add_all([*map(summed, terms)]), node.shape)

    return substitute(
        [summed(weighted) if is_mixed(weighted.values) else reader.whole(weighted)], {}, rewritten
    )[0]
