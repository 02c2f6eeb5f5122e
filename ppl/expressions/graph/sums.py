"""A sum taken apart into its terms, and put together again with less inside its loops."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.movement import Accumulate, Matrix, Read, Strided, uniform_value
from ppl.expressions.graph.node import Node, const, is_number, value_of, walk


class WeightedTerm(NamedTuple):
    """`scale * values.sum()`, for a scalar scale."""

    scale: Node
    values: Node


def weighted_terms(roots: Iterable[Node]) -> list[WeightedTerm]:
    """Terms that add up to the sum of all elements of the roots, none a sum or a scalar multiple itself.

    `where(valid, a, -inf)` becomes `a` and `where(valid, 0, -inf)`. So where the sum is -inf, the
    terms may add up to NaN instead, which whoever evaluates them must take as -inf.
    """
    roots = list(roots)
    scales: dict[Node, list[Node]] = defaultdict(list)
    for root in roots:
        scales[root].append(_ONE)
    found: dict[Node, list[Node]] = defaultdict(list)
    order = walk(roots)
    known = set(order)
    for node in reversed(order):  # Users first, so that a shared term is taken apart once.
        pending = [(add_all(scales.pop(node)), node)] if node in scales else []
        while pending:
            scale, values = pending.pop()
            parts = None if values.constant else _parts(values)
            if parts is None:
                found[values].append(scale)
            for factor, part in parts or ():
                if part in known:
                    scales[part].append(ops.multiply(scale, factor))
                else:
                    pending.append((ops.multiply(scale, factor), part))
        known.discard(node)
    return [
        WeightedTerm(add_all(parts), values) for values, parts in found.items() if not is_number(values, 0)
    ]


_ONE = const(1)


def _parts(node: Node) -> list[tuple[Node | float, Node]] | None:
    """The node's sum as a weighted sum of others' sums."""
    op, args = node.op, node.args

    def term(sign: int, arg: Node) -> tuple[int, Node]:
        return sign * (1 if arg.shape else node.size), arg

    if op in (ops.add, ops.subtract) and not any(map(_is_large_data, args)):
        return [term(1, args[0]), term(1 if op is ops.add else -1, args[1])]
    if op in (ops.negative, ops.to_float) or (op is ops.to_int and args[0].dtype == "bool"):
        return [term(-1 if op is ops.negative else 1, args[0])]
    if op is ops.multiply:
        # Of two scalars the one to open is the one that holds a sum.
        for factor, other in sorted((args, args[::-1]), key=lambda pair: _openness(pair[1]), reverse=True):
            if not factor.shape and _openness(other) and (other.shape or _is_finite_scale(factor, other)):
                return [(factor, other)]
    if op is ops.divide and not args[1].shape and (node.shape or args[1].constant):
        return [(ops.divide(1.0, args[1]), args[0])]
    if op is ops.square and node.shape and args[0].op in (ops.divide, ops.multiply):
        a, b = args[0].args
        if not b.shape:
            return [(ops.square(ops.divide(1.0, b) if args[0].op is ops.divide else b), ops.square(a))]
    if op is ops.where and is_number(args[2], -np.inf) and not is_number(args[1], 0):
        return [term(1, args[1]), (1, ops.where(args[0], 0.0, -np.inf))]
    if isinstance(op, Accumulate) and not any(isinstance(p, Matrix) for p in op.placements):
        return [(1, part.values) for part in movement.deposits_of(node)]
    if isinstance(op, Read) and isinstance(op.placement, Strided):
        return _repeated(node, op.placement)
    return None


def _is_large_data(node: Node) -> bool:
    """Data such as time stamps must cancel row by row. Summed apart, they would lose the difference's digits."""
    if not (node.shape and node.constant):
        return False
    return bool(max(LARGEST_HOISTED, 1e4 * node.size) < np.abs(value_of(node)).sum() < np.inf)


def _openness(node: Node) -> int:
    if node.constant:
        return 0
    return 3 if node.shape or isinstance(node.op, Accumulate) else 2 if node.op in _LINEAR else 1


_LINEAR = (ops.add, ops.subtract, ops.negative, ops.multiply, ops.divide, ops.to_float)


def _is_finite_scale(factor: Node, other: Node) -> bool:
    """Whether to multiply a scalar out. A latent factor over a difference would lose digits to cancellation."""
    return factor.constant or _holds_sum(other)


def _holds_sum(node: Node) -> bool:
    pending, budget = [node], 64
    while pending and (budget := budget - 1):
        node = pending.pop()
        if isinstance(node.op, Accumulate):
            return True
        pending.extend(node.args if node.op in _LINEAR else ())
    return False


def _repeated(node: Node, placement: Strided) -> list[tuple[Node | float, Node]] | None:
    """A broadcast or rearranged array sums as its source does."""
    source = node.args[0]
    shape = tuple(n if stride else 1 for n, stride in zip(node.shape, placement.strides))
    once = movement.read(source, placement, shape)
    once = source if once.size == source.size else once
    return None if once is node else [(node.size // once.size, once)]


def total(terms: Iterable[WeightedTerm]) -> Node:
    """The sum of terms, as a scalar. Arrays of one shape and scale share one accumulator."""
    groups: dict[tuple[Node, tuple[int, ...]], list[Node]] = defaultdict(list)
    for scale, values in _hoisted(terms):
        if scale.constant and values.shape:
            scale, values = _ONE, ops.multiply(scale, values)
        groups[scale, values.shape].append(values)
    sums = [ops.multiply(scale, movement.sum_over(_add(parts))) for (scale, _), parts in groups.items()]
    return ops.to_float(add_all(sums)) if sums else const(0.0)


def _add(parts: list[Node]) -> Node:
    return add_all(parts) if len(parts) > 1 else parts[0]


LARGEST_HOISTED = 1e7
"""A constant term beyond this (log k! of huge counts) stays in the loop, to cancel row by row."""


def _hoisted(terms: Iterable[WeightedTerm]) -> Iterator[WeightedTerm]:
    offset = 0.0
    for scale, values in terms:
        if values.shape and (same := uniform_value(values)):
            scale, values = ops.multiply(scale, values.size), same
        if values.constant and values.shape and abs(amount := value_of(values).sum()) < LARGEST_HOISTED:
            values = const(amount)
        if values.constant and scale.constant and not values.shape:
            offset += float(value_of(scale)) * float(value_of(values))
        else:
            yield WeightedTerm(scale, values)
    yield WeightedTerm(_ONE, const(offset))


def defined(value: Node) -> Node:
    """-inf for NaN and +inf: a sampler rejects a point where the density is undefined or has overflowed."""
    return ops.where(ops.less(value, np.inf), value, -np.inf)
