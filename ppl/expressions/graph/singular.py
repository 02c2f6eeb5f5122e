"""Where a derivative may be infinite at an element that no parameter can move.

A dose of zero stays zero whatever multiplies it, so its square root does not change, although the chain rule
gives infinity times zero. This finds the operations at which that may happen, so that only they pay for a guard.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Accumulate, Indexed, Matrix, Read, deposits_of
from ppl.expressions.graph.node import Node, dependents, value_of

_ROOTS = (ops.sqrt, ops.power, ops.arctan2)
"""These are finite where their slope is not. They are always guarded: that is cheap beside their own cost, and
the zeros under them, such as a point's distance from itself, need not show in the graph."""

_POLES = {"divide", "power", "log", "log1p", "gammaln", "digamma", "ndtri", "ndtri_exp", "erfinv"}
_POSITIVE = (ops.exp, ops.expit, ops.softplus)
_PRODUCTS = (ops.multiply, ops.strong_multiply, ops.divide, ops.power)


def pinned_nodes(order: Iterable[Node], inputs: Iterable[Node] = ()) -> set[Node]:
    """The nodes of a walk that may have elements that cannot move, given those of its inputs that may."""
    pinned = set(inputs)
    for node in order:
        if node.args and not node.constant and _is_pinned(node, pinned):
            pinned.add(node)
    return pinned


def singular(order: Sequence[Node], pinned_inputs: Iterable[Node] = ()) -> set[Node]:
    """The nodes of a walk that may have an infinite value, argument or slope at an element that cannot move."""
    pinned = pinned_nodes(order, pinned_inputs)
    infinite = dependents(order, [node for node in order if _has_pole(node, pinned)])
    return infinite | {node for node in order if node.op in _ROOTS}


def absorbs(node: Node) -> bool:
    """Whether it is data with a zero or an infinity, which no finite factor can change."""
    return node.constant and not (np.isfinite(data := value_of(node)).all() and data.all())


def _is_pinned(node: Node, pinned: set[Node]) -> bool:
    op, args = node.op, node.args
    if node.dtype != "float":
        return True
    if op in (ops.where, ops.maximum, ops.minimum):
        return any(arg.constant or arg in pinned for arg in args[-2:])
    if isinstance(op, ops.Elementwise) and op not in _PRODUCTS:
        return all(arg.constant or arg in pinned for arg in args)
    if isinstance(op, Read):
        return args[0] in pinned or (isinstance(op.placement, Matrix) and not value_of(args[1]).any(1).all())
    if isinstance(op, Accumulate):  # An index may leave some elements empty.
        parts = deposits_of(node)
        return any(isinstance(p.placement, Indexed) or p.values.constant or p.values in pinned for p in parts)
    return any(arg in pinned or absorbs(arg) for arg in args)


def _has_pole(node: Node, pinned: set[Node]) -> bool:
    if not isinstance(node.op, ops.Elementwise) or node.op.name not in _POLES:
        return False
    x = node.args[1 if node.op is ops.divide else 0]
    return x.op not in _POSITIVE and (x in pinned or absorbs(x))
