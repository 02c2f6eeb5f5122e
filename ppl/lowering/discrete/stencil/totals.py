"""Spelling a term in totals as a function of plain sums, each of which is a stencil."""

import itertools

from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.movement import Accumulate
from ppl.expressions.graph.node import Node, const, substitute
from ppl.expressions.graph.sums import WeightedTerm
from ppl.lowering.discrete.stencil.pieces import Irregular
from ppl.lowering.discrete.terms import Reader, is_total, summands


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
