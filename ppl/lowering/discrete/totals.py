"""The pairwise form's term in one global statistic, a total over the sites: a square, or a cardinality potential."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.gradient import add_all, gradient
from ppl.expressions.graph.movement import Accumulate
from ppl.expressions.graph.node import Node, const, dependents, placeholder, substitute, value_of, walk
from ppl.expressions.graph.sums import WeightedTerm
from ppl.lowering.discrete.products import Expansion, site_table
from ppl.lowering.discrete.terms import Term
from ppl.native.memory import Array

LONGEST_PENALTY = 2**20
"""Entries in the table of a function of a total, beyond the number of sites times values."""
_POLYNOMIAL = (ops.add, ops.subtract, ops.negative, ops.multiply, ops.strong_multiply, ops.square, ops.divide)


class _Total(NamedTuple):
    """`start`, plus `ratio` times the sum of the sites' scores, each of which is 0 at code 0."""

    scores: Array
    start: float
    ratio: float = 1.0


def take_total(
    expansion: Expansion, raw: Node, weighted_terms: Sequence[WeightedTerm]
) -> tuple[dict[str, Any], Sequence[WeightedTerm]]:
    """The form's fields for a total, if some terms are functions of one; and the terms that are left."""
    scored = functools.cache(lambda node: _scored(expansion, raw, node))
    base: tuple[Node, _Total] | None = None
    totals: dict[Node, _Total] = {}
    terms, left = [], []
    for weighted in weighted_terms:
        term = expansion.reader.term(expansion.reader.whole(weighted))
        own = {slot.source: scored(slot.source) for slot in term.moving}
        found = {node: total for node, total in own.items() if total}
        if own and len(found) == len(own):
            base = base or next(iter(found.items()))
            found = {node: like for node, total in found.items() if (like := _in_terms_of(base[1], total))}
        if own and len(found) == len(own):
            totals |= found
            terms.append(term)
        else:
            left.append(weighted)
    if base is None or not terms:
        return {}, weighted_terms
    node, (scores, *_) = base
    if square := _quadratic(terms, totals):
        derivative, curvature = square
        penalty = movement.reshape(ops.multiply(curvature, 0.5), (1,))
        return {"scores": scores, "penalty": penalty}, [
            *left,
            *sums.weighted_terms([ops.multiply(derivative, node)]),
        ]
    counted = _counted(terms, totals, scores, raw.size)
    return (counted, left) if counted else ({}, weighted_terms)


def _scored(expansion: Expansion, raw: Node, node: Node) -> _Total | None:
    if node.shape or not isinstance(node.op, Accumulate):
        return None
    parts = []
    for weighted in sums.weighted_terms([node]):
        if (products := expansion.products(weighted)) is None:
            return None
        if any(p.scale or not p.term.fixed or len(p.term.ends or ()) > 1 for p in products):
            return None
        parts += [product.site_part() for product in products]
    start = substitute([node], {raw: movement.broadcast(const(0), raw.shape)})[0]
    scores = value_of(site_table(parts, raw)).T
    if not start.constant or not np.isfinite(scores).all() or not np.ptp(scores, axis=1).any():
        return None
    return _Total(np.ascontiguousarray(scores - scores[:, :1]), float(value_of(start)))


def _in_terms_of(base: _Total, total: _Total) -> _Total | None:
    if total.scores.shape != base.scores.shape:
        return None
    at = np.abs(base.scores).argmax()
    ratio = float(total.scores.flat[at] / base.scores.flat[at])
    return total._replace(ratio=ratio) if np.array_equal(base.scores * ratio, total.scores) else None


def _function(terms: Sequence[Term], totals: Mapping[Node, _Total], t: Node) -> Node:
    """The sum of the terms at each of some sums of the scores."""
    parts = []
    for term in terms:
        grid, values = movement.reshape(t, (t.size, *[1] * len(term.shape))), {}
        for slot in term.moving:
            values[slot] = ops.add(ops.multiply(grid, totals[slot.source].ratio), totals[slot.source].start)
        full = movement.broadcast(term.at(values), (t.size, *term.shape))
        parts.append(movement.reshape(movement.sum_over(full, range(1, len(full.shape))), t.shape))
    return add_all(parts)


def _quadratic(terms: Sequence[Term], totals: Mapping[Node, _Total]) -> tuple[Node, Node] | None:
    """The first and second derivatives at zero, if the terms are a polynomial of degree two."""
    for term in terms:
        degrees = {name: int(slot in term.moving) for name, slot in term.slots.items()}
        order = walk([term.formula])
        moving = dependents(order, [name for name, degree in degrees.items() if degree])
        for node in (node for node in order if node.args and node in moving):
            own = [degrees.get(arg, 0) for arg in node.args]
            degrees[node] = (
                max(own) if node.op in _POLYNOMIAL[:3] else sum(own) * (1 + (node.op is ops.square))
            )
            polynomial = node.op in (*_POLYNOMIAL, ops.to_float) and not (node.op is ops.divide and own[1])
            if not polynomial or degrees[node] > 2:
                return None
    t = placeholder("/total")
    derivative = gradient(_function(terms, totals, t), [t])[0]
    derivative, curvature = substitute([derivative, gradient(derivative, [t])[0]], {t: const(0.0)})
    return derivative, curvature


def _counted(
    terms: Sequence[Term], totals: Mapping[Node, _Total], scores: Array, sites: int
) -> dict[str, Any] | None:
    unit = next((2.0**-k for k in range(11) if not (scores * 2**k % 1).any()), None)
    if unit is None or np.abs(scores).max() > 2**40:
        return None
    unit *= int(np.gcd.reduce((scores / unit).astype(np.int64), axis=None))
    lowest, times = scores.min(1, keepdims=True), sites // len(scores)
    whole = (scores - lowest) / unit
    length = int(whole.max(1).sum()) * times + 1
    if length * max(term.size for term in terms) > LONGEST_PENALTY + sites * scores.shape[1]:
        return None
    grid = const(lowest.sum() * times + unit * np.arange(length))
    return {"scores": whole, "penalty": sums.defined(_function(terms, totals, grid)), "counted": True}
