"""Scalars that a Python loop declared one by one, rolled back into arrays: less code, and in vectors."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Accumulate, Deposit, Indexed, Read, Strided
from ppl.expressions.graph.node import Const, Input, Node, const, value_of, walk
from ppl.expressions.graph.sums import WeightedTerm

FEWEST = 16
DEEPEST = 40
"""A deeper expression is a recurrence, whose steps cannot run side by side."""
SLOW_DEPTH = 1500
"""A chain of this many operations takes seconds to compile."""


def warn_of_long_recurrence(roots: Iterable[Node]) -> None:
    depths: dict[Node, int] = {}
    for node in walk(roots):
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    if (depth := max(depths.values(), default=0)) > SLOW_DEPTH:
        warnings.warn(
            f"The model has a chain of {depth:,} operations, as a long Python loop makes, and will be slow to "
            "compile. Write the loop with ppl.scan, whose compile time does not depend on its length.",
            stacklevel=2,
        )


def rolled_terms(weighted_terms: Iterable[WeightedTerm]) -> list[WeightedTerm]:
    """The same sum, with many scalar terms of one form as one array."""
    weighted_terms = list(weighted_terms)
    scalars = [term for term in weighted_terms if not term.values.shape and not term.values.constant]
    if len(scalars) < FEWEST:
        return weighted_terms
    result = [term for term in weighted_terms if term.values.shape or term.values.constant]
    terms = [ops.multiply(*term) for term in scalars]
    for members in _alike(terms):
        if len(members) < FEWEST:
            result += [scalars[k] for k in members]
        else:
            result.append(WeightedTerm(const(1), _array([terms[k] for k in members])))
    return result


def rolled(node: Node) -> Node:
    """A rule for `substitute`: many scalar deposits of one form, as from `np.stack`, become one."""
    if not isinstance(node.op, Accumulate) or len(node.args) < FEWEST:
        return node
    parts = movement.deposits_of(node)
    scalars = [part for part in parts if part.placement == Strided(part.placement.offset, ())]
    result = [part for part in parts if part.placement != Strided(part.placement.offset, ())]
    for members in _alike([part.values for part in scalars]):
        if len(members) < FEWEST or isinstance(scalars[members[0]].values.op, Input):
            result += [scalars[k] for k in members]
            continue
        values = _array([scalars[k].values for k in members])
        places = [scalars[k].placement.offset for k in members]
        if places == list(range(places[0], places[0] + len(places))):
            result.append(Deposit(Strided(places[0], (1,)), values))
        else:
            result.append(Deposit(Indexed(), values, (const(places),)))
    return movement.accumulate(node.shape, result, node.dtype) if len(result) < len(parts) else node


def _alike(scalars: Sequence[Node]) -> Iterable[list[int]]:
    """The positions of the scalars, grouped by form: the same operations on any numbers and variables."""
    numbers: dict[Hashable, int] = {}
    forms: dict[Node, tuple[int, int]] = {}  # A number for the form, and its depth.
    for node in walk(scalars, _Arrays()):
        key: Hashable = node
        depth = 0
        if isinstance(node.op, Const | Input):
            key = (isinstance(node.op, Const), node.dtype)
        elif isinstance(node.op, Read) and isinstance(node.op.placement, Strided):
            key = (Read, node.args[0])
        elif (
            isinstance(node.op, ops.Elementwise)
            and (deepest := max(forms[a][1] for a in node.args)) < DEEPEST
        ):
            key, depth = (node.op, *(forms[arg][0] for arg in node.args)), deepest + 1
        forms[node] = numbers.setdefault(key, len(numbers)), depth
    groups = defaultdict(list)
    for position, node in enumerate(scalars):
        groups[forms[node][0]].append(position)
    return groups.values()


class _Arrays:
    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and bool(node.shape)


def _array(scalars: Sequence[Node]) -> Node:
    """Scalars of one form, as a vector."""

    @functools.cache
    def join(nodes: tuple[Node, ...]) -> Node:
        first = nodes[0]
        if all(node is first for node in nodes):
            return first
        if isinstance(first.op, Const):
            return const([value_of(node) for node in nodes], first.dtype)
        if isinstance(first.op, Read):
            offsets = [node.op.placement.offset for node in nodes if isinstance(node.op, Read)]
            return movement.take(first.args[0], const(offsets))
        if isinstance(first.op, Input):
            deposits = [Deposit(Strided(k, ()), node) for k, node in enumerate(nodes)]
            return movement.accumulate((len(nodes),), deposits, first.dtype)
        return first.op.rebuild(first, [join(args) for args in zip(*(node.args for node in nodes))])

    return movement.broadcast(join(tuple(scalars)), (len(scalars),))
