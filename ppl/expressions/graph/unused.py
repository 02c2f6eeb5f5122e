"""A routine that can fail, such as a solver, must not reject a point at which `where` does not use its result."""

import math
from collections.abc import Sequence

from ppl.expressions.graph import ops
from ppl.expressions.graph.node import Node, const, dependents, is_number, substitute, walk
from ppl.expressions.graph.routines import Routine


def idle_where_unused(roots: Sequence[Node]) -> list[Node]:
    """The roots, with each such routine given a trivial problem while only untaken branches read it."""
    order = walk(roots)
    fallible = {node: node.op for node in order if isinstance(node.op, Routine) and node.op.fallible}
    if not fallible:
        return list(roots)
    downstream = dependents(order, fallible)
    used = dict.fromkeys(roots, const(True))
    for node in reversed(order):
        if node in downstream:
            uses = [used[node]] * len(node.args)
            if _is_choice(node) and (condition := node.args[0]) not in downstream:
                uses[1:] = (ops.logical_and(used[node], c) for c in (condition, ops.logical_not(condition)))
            for arg, use in zip(node.args, uses):
                used[arg] = use if used.get(arg, use) is use else ops.logical_or(used[arg], use)
    guarded: dict[Node, Node] = {}
    for node, op in fallible.items():
        if not is_number(used[node], 1):
            pairs = zip(substitute(node.args, guarded), substitute(op.trivial_arguments(node), guarded))
            args = [ops.where(used[node], arg, ops.stop_gradient(trivial)) for arg, trivial in pairs]
            guarded[node] = op.rebuild(node, args)
    return substitute(roots, guarded)


def _is_choice(node: Node) -> bool:
    """Whether it is a `where` on one condition. A branch of -inf makes it a constraint, which rejects anyway."""
    return node.op is ops.where and not node.args[0].shape and not is_number(node.args[2], -math.inf)
