"""Reverse-mode differentiation, from graph to graph."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import (
    Accumulate,
    Read,
    accumulate,
    broadcast,
    deposits_of,
    read,
    sum_over,
    uniform_value,
)
from ppl.expressions.graph.node import Node, const, dependents, placeholder, substitute, walk
from ppl.expressions.graph.singular import singular


def gradient(value: Node, variables: Sequence[Node]) -> list[Node]:
    """The derivatives of a scalar with respect to some nodes of its graph."""
    return pull_back({value: const(1.0)}, variables)


def pull_back(
    seeds: Mapping[Node, Node], variables: Sequence[Node], sparse: bool = False, pinned: Iterable[Node] = ()
) -> list[Node]:
    """The variables' adjoints, given those of some results. `sparse` says that these may hold zeros.

    A branch that `where` did not take, or an element that an index left out, has an adjoint of
    zero and may have a derivative of NaN. Below such a node zero times anything is zero.
    `pinned` are inputs that may have elements that no parameter can move; see `singular`.
    """
    order = walk(seeds, set(variables))
    active = dependents(order, variables)
    parts: dict[Node, list[Node]] = defaultdict(list, {node: [seed] for node, seed in seeds.items()})
    masked, guarded = set(seeds) if sparse else set(), singular(order, pinned)
    for node in reversed(order):
        if node in active and node in parts and node.dtype == "float":
            for arg, part in _contributions(
                node, add_all(parts.pop(node)), active, node in masked, node in guarded
            ):
                parts[arg].append(part)
                if node in masked or _masks(node):
                    masked.add(arg)
    return [add_all(parts[v]) if v in parts else broadcast(const(0.0), v.shape) for v in variables]


def push_forward(result: Node, moves: Mapping[Node, Node]) -> Node:
    """The result's directional derivative: the transpose of its pull-back, which is linear in the seed."""
    seed = placeholder("<seed>", result.shape)
    terms: dict[Node, list[Node]] = defaultdict(list)
    for adjoint, move in zip(pull_back({result: seed}, list(moves)), moves.values()):
        terms[adjoint].append(move)
    found = pull_back({adjoint: add_all(parts) for adjoint, parts in terms.items()}, [seed])
    # The seed has cancelled, except in the guards against infinity.
    return substitute(found, {seed: broadcast(const(1.0), seed.shape)})[0]


def add_all(parts: Sequence[Node]) -> Node:
    """The sum of nodes of one shape. Accumulations share one array, so that a thousand slices cost one pass."""
    shape = parts[0].shape
    merged = [part for part in parts if shape and isinstance(part.op, Accumulate)]
    plain = [part for part in parts if not (shape and isinstance(part.op, Accumulate))]
    while len(plain) > 1:  # In pairs: no chain of additions waits on the one before.
        plain = [*map(ops.add, plain[::2], plain[1::2]), *plain[len(plain) // 2 * 2 :]]
    if len(merged) + len(plain) == 1:
        return (merged + plain)[0]
    return accumulate(shape, [deposit for part in plain + merged for deposit in deposits_of(part)])


def _masks(node: Node) -> bool:
    if isinstance(node.op, Read):
        return len(node.args) > 1 or node.size < node.args[0].size
    if isinstance(node.op, ops.Elementwise):
        return node.op in (ops.where, ops.maximum, ops.minimum, ops.strong_multiply)
    return not isinstance(node.op, Accumulate)


def _contributions(
    node: Node, adjoint: Node, active: set[Node], masked: bool, guarded: bool
) -> Iterator[tuple[Node, Node]]:
    if isinstance(node.op, Accumulate):
        for placement, values, key in deposits_of(node):
            if values in active and values.dtype == "float":
                yield values, read(adjoint, placement, values.shape, *key)
        return
    if isinstance(adjoint.op, Accumulate) and sum(arg in active for arg in node.args) > 1:
        # Added up once, here: merged into each argument's, its deposits would multiply along a recurrence.
        adjoint = Node(ops.to_float, (adjoint,), adjoint.shape, "float") if adjoint.shape else adjoint
    for index, arg in enumerate(node.args):
        if arg in active and arg.dtype == "float" and not (isinstance(node.op, Read) and index):
            if isinstance(node.op, ops.Elementwise):
                part = _elementwise(node.op, node, adjoint, index, masked, guarded)
            else:
                part = node.op.adjoint(node, adjoint, index)
            if part is not None:
                yield arg, part


def _elementwise(
    op: ops.Elementwise, node: Node, adjoint: Node, index: int, masked: bool, guarded: bool
) -> Node | None:
    if not op.derivatives:
        raise NotImplementedError(f"{op} has no gradient.")
    if (rule := op.derivatives[index]) is None:
        return None
    local = rule(node, *node.args)
    if isinstance(local, Node) and local.dtype == "bool":
        part = ops.where(local, adjoint, 0.0)
    elif op is ops.strong_multiply and index == 1 and not masked:
        part = ops.strong_multiply(local, adjoint)
    else:
        part = (ops.strong_multiply if masked else ops.multiply)(adjoint, local)
    if guarded and isinstance(local, Node) and local.dtype != "bool":
        part = ops.finite_or_zero(part)
    if node.args[index].shape == node.shape:
        return part
    same = uniform_value(part)
    return ops.multiply(same, float(part.size)) if same else sum_over(part)
