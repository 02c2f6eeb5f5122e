"""Finding NaN and infinity among the data of an expression."""

import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.data import first
from ppl.expressions.graph.movement import Matrix, Read
from ppl.expressions.graph.node import Const, Node

# An infinity means something as a bound or as a branch. Anywhere else it is bad data.
_TAKES_INFINITY = (ops.where, ops.maximum, ops.minimum, ops.less, ops.less_equal, ops.equal, ops.not_equal)
_operands: weakref.WeakKeyDictionary[Node, list[Node]] = weakref.WeakKeyDictionary()


def vouch_for(result: Node, operands: Iterable[Node]) -> None:
    """Say that the infinities and NaN inside a result, such as a density, are meant: only its operands count."""
    if result.args and result not in (listed := list(operands)):
        _operands[result] = listed


def operands_of(node: Node) -> Sequence[Node]:
    """A node's arguments, or the operands of a result that was vouched for."""
    return _operands.get(node, node.args)


def checked_nodes(roots: Iterable[Node], seen: set[Node]) -> Iterator[Node]:
    """The nodes not yet in `seen`, which gains them. Raises on data that are not finite.

    A sum inside `exp` may hold log(0), as the offset of a row with no exposure does. Such sums are kept out of
    `seen`, so that any other use of them is still refused.
    """
    pending, exponents, has_log_of_zero = [(root, False) for root in roots], set[Node](), False
    while pending:
        node, in_exponent = pending.pop()
        in_exponent = in_exponent and _keeps_sign(node)
        if node in seen or (in_exponent and node in exponents):
            continue
        (exponents if in_exponent else seen).add(node)
        yield node
        lenient = node in _operands or node.op in _TAKES_INFINITY
        for k, arg in enumerate(operands_of(node)):
            added = in_exponent and (node.op is ops.add or k == 0)
            pending.append((arg, added or node.op is ops.exp))
            if isinstance(arg.op, Const) and not np.isfinite(data := arg.op.value).all():
                bad = np.isnan(data) if lenient else ~(data < np.inf) if added else ~np.isfinite(data)
                has_log_of_zero |= added
                if bad.any():
                    raise ValueError(
                        f"Its expression uses data with {first(bad, data)}. Drop or fill such rows."
                    )
    seen.update(() if has_log_of_zero else exponents)


def _keeps_sign(node: Node) -> bool:
    """Whether -inf in its first argument gives -inf: a sum, a difference or an indexing."""
    indexes = isinstance(node.op, Read) and not isinstance(node.op.placement, Matrix)
    return indexes or node.op in (ops.add, ops.subtract)
