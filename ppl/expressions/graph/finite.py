"""Finding NaN and infinity among the data of an expression."""

import weakref
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.data import first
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
    """The nodes not yet in `seen`, which gains them. Raises on data that are not finite."""
    pending = list(roots)
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        yield node
        lenient = node in _operands or node.op in _TAKES_INFINITY
        for arg in operands_of(node):
            pending.append(arg)
            if isinstance(arg.op, Const) and not np.isfinite(data := arg.op.value).all():
                bad = np.isnan(data) if lenient else ~np.isfinite(data)
                if bad.any():
                    raise ValueError(
                        f"Its expression uses data with {first(bad, data)}. Drop or fill such rows."
                    )
