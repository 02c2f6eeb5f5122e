"""A program's operation count, for choices that must not depend on the clock."""

from collections.abc import Container, Sequence

from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Accumulate, Matrix, Placement, Read, Strided, deposits_of
from ppl.expressions.graph.node import Node, walk

VECTOR = 8  # Lanes, taken as the same on every processor. A scalar operation costs as much as a vector one.
_WEIGHTS = {ops.divide: 8, ops.sqrt: 10, ops.gammaln: 100, ops.digamma: 70, ops.trigamma: 90}
_WEIGHTS.update(dict.fromkeys((ops.exp, ops.expm1, ops.expit, ops.log, ops.log1p, ops.tanh), 28))
_WEIGHTS[ops.softplus] = 45
COSTLY = frozenset(op for op, weight in _WEIGHTS.items() if weight > 20)


def operation_count(roots: Sequence[Node], stop: Container[Node] = ()) -> float:
    """In multiply-adds of one vector lane: a product with a dense n by n matrix is n * n."""
    return float(sum(_count(node) for node in walk(roots, stop) if node.args))


def _count(node: Node) -> float:
    op = node.op
    if isinstance(op, ops.Elementwise):
        return max(node.size, VECTOR) * (400 if op.scalar else _WEIGHTS.get(op, 1))
    if isinstance(op, Read):
        return _moving(op.placement, node, node.args[1:])
    if isinstance(op, Accumulate):
        return sum(4 * VECTOR + _moving(*part) for part in deposits_of(node))
    return op.cost(node)


def _moving(placement: Placement, values: Node, key: Sequence[Node]) -> float:
    if isinstance(placement, Matrix):
        return 2 * key[0].size
    return max(values.size, VECTOR) * (1 if isinstance(placement, Strided) else 16)
