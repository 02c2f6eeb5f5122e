"""Change points: a scalar that terms read by comparing it with data, summed out in time linear in the rows.

Each row of such a term has one value before some step j and another from there on. With the sums of both for each
j, the table over all values of the scalar is two cumulative sums.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.node import (
    Node,
    const,
    evaluate,
    inputs_of,
    placeholder,
    substitute,
    value_of,
    walk,
)
from ppl.expressions.graph.routines import CumulativeSum
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.rewrites.summing.scopes import scopes
from ppl.modeling.rewrites.summing.tables import Rows, given, totals, with_values
from ppl.native.memory import Array

_MONOTONE = (ops.add, ops.subtract, ops.negative, ops.multiply, ops.to_float, ops.less, ops.less_equal)
WIDEST = 1e3
"""The range of the data over their noise, beyond which multiplying a square out would lose too many digits."""


def stepped_totals(terms: Sequence[Node], variable: Node, values: Array) -> tuple[Node, list[Node]]:
    """The table (value, 1) of those terms that are steps in a scalar variable, and the other terms."""
    count = len(values)
    passed = placeholder(
        "<passed>", (count + 1,), "int", (0, 1)
    )  # Element j: whether it is at least values[j].
    steps = {node: _as_steps(node, variable, values, passed) for node in _comparisons(terms, variable)}
    stepped, others = [], []
    for term, new in zip(terms, substitute(terms, steps)):
        used = inputs_of([new])
        scope = scopes([new], passed)[0] if passed in used and variable not in used else None
        if scope is None or (scope.first < scope.last).any():
            others.append(term)
        else:
            stepped.append(Rows(new, np.maximum(scope.last, 0)))  # Step 0 is always passed.
    if not stepped:
        return const(np.zeros((count, 1))), others
    sides = []
    for is_passed in (False, True):
        known = given([rows.values for rows in stepped], passed, int(is_passed))
        known = substitute(known, {}, _multiplied_out)
        sides.append(_cumulative(totals(with_values(stepped, known), count + 1), ahead=not is_passed))
    return movement.reshape(ops.add(*sides), (count, 1)), others


def _multiplied_out(node: Node) -> Node:
    """The square of a residual from a scalar mean, as data times scalars: those need no sum in each gradient."""
    if node.op is not ops.square or not node.shape:
        return node
    residual, factor = node.args[0], const(1.0)
    if residual.op is ops.multiply:
        factor, residual = sorted(residual.args, key=lambda arg: arg.size)
    if residual.op is not ops.subtract or factor.shape:
        return node
    mean, data = sorted(residual.args, key=lambda arg: arg.size)
    if mean.shape or not data.constant or data.size < 2:
        return node
    values = value_of(data)
    noise = np.median(abs(np.diff(values.ravel())))
    if not np.ptp(values) < WIDEST * noise:
        return node
    centred, shift = (values - values.mean()) / noise, (Tensor(mean) - values.mean()) / noise
    return ((shift * (-2 * centred) + centred**2 + shift * shift) * (Tensor(factor) * noise) ** 2).node


def _cumulative(steps: Node, ahead: bool) -> Node:
    """For each value, the sum over the steps that it has passed, or over those `ahead`.

    Parts that are data times a scalar are summed once and for all.
    """
    done, rest, pending = [], [], [steps]

    def summed(node: Node) -> Node:
        full = movement.broadcast(node, steps.shape)
        return movement.view(CumulativeSum(0, ahead)(full), lambda x: x[1:] if ahead else x[:-1])

    while pending:
        node = pending.pop()
        data = [arg for arg in node.args if arg.constant and arg.shape]
        scalars = [arg for arg in node.args if not arg.shape]
        if node.op is ops.add and node.shape:
            pending += node.args
        elif node.constant:
            done.append(summed(node))
        elif node.op in (ops.multiply, ops.strong_multiply) and data and scalars:
            done.append(ops.strong_multiply(summed(data[0]), scalars[0]))
        else:
            rest.append(movement.broadcast(node, steps.shape))
    return functools.reduce(ops.add, done + ([summed(functools.reduce(ops.add, rest))] if rest else []))


def _comparisons(terms: Sequence[Node], variable: Node) -> list[Node]:
    """The arrays of conditions on the variable and data alone, whose elements each change at most once as it grows."""
    monotone = {variable: None}
    for node in walk(terms):
        moving = [arg for arg in node.args if not arg.constant]
        keeps_order = node.op in _MONOTONE or (node.op is ops.divide and node.args[1].constant)
        if keeps_order and len(moving) == 1 and moving[0] in monotone and moving[0].dtype != "bool":
            monotone[node] = None
    return [node for node in monotone if node.dtype == "bool" and node.shape]


def _as_steps(condition: Node, variable: Node, values: Array, passed: Node) -> Node:
    """The condition in terms of `passed`. Each element's step is found by bisection."""
    trial = placeholder("<trial>", condition.shape, "int")
    (elementwise,) = substitute([condition], {variable: trial})

    def holds(index: Array) -> Array:
        return np.asarray(evaluate([elementwise], {trial: values.take(index, mode="clip")})[0] != 0)

    low, high = np.zeros(condition.shape, int), np.full(condition.shape, len(values))
    at_first = holds(low)
    while (high - low > 1).any():
        middle = (low + high) // 2
        changed = holds(middle) != at_first
        low, high = np.where(changed, low, middle), np.where(changed, middle, high)
    # An element that never changes can be counted as always passed. Then all agree on which way they change.
    never = high == len(values)
    falling = bool(at_first[~never].any())
    flipped = never & (at_first != falling)
    afterwards = np.where(never, not falling, ~at_first)
    return ops.equal(movement.take(passed, const(np.where(flipped, 0, high))), const(afterwards))
