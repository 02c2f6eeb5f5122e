"""Which continuous variables make the density jump, as the time of a change point does.

A gradient says nothing of a jump, so such variables need methods that use none. The graph shows where a jump is
possible: at a comparison, a rounding or an argmax. Whether there is one, and not only a kink as in a Huber loss, is
then measured, by bisecting to the place and comparing the two sides. Samplers are exact whatever the verdict.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ppl.compiler.program import Program
from ppl.distributions import Recursive
from ppl.expressions.graph import ops
from ppl.expressions.graph.finite import operands_of
from ppl.expressions.graph.movement import Read, contiguous, read
from ppl.expressions.graph.node import Input, Node, dependents, is_coded, is_number, walk
from ppl.expressions.graph.routines import ArgMax, ArgSort
from ppl.expressions.loops.bodies import cast
from ppl.expressions.loops.recurrence import Scan
from ppl.lowering.space import Space, continuous
from ppl.modeling.variables import Term
from ppl.native.memory import Array, aligned

_STEPS = (ops.less, ops.less_equal, ops.sign, ops.floor, ops.rint, ops.to_int)
DISTANCES = 2.0 ** np.arange(-2, 36)
"""How far from the origin a switch is looked for, on the unconstrained scale."""
MOST_SWITCHES = 32
"""How many are tried for one variable, along one line."""


def jumping(space: Space) -> frozenset[str]:
    """The continuous variables at some value of which the density has a finite jump."""
    return space.model.cached(("jumping", space), lambda: frozenset(_jumping(space)))


def _written(variable: Term) -> list[Node]:
    """The expressions in a term that the user wrote. Our distributions are continuous in their parameters."""
    dist = getattr(variable, "dist", None)
    members = list(dist.family()) if dist else []
    ours = all(type(m).__module__.startswith("ppl.") and not isinstance(m, Recursive) for m in members)
    return dist.parameter_nodes() if dist and ours else [variable.term]


def _switches(roots: Sequence[Node]) -> list[Node]:
    """Piecewise constant functions of continuous values, among the nodes under some roots."""
    seen: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in seen and not node.constant:
            seen[node] = None
            pending += _operands(node)
    # Reading an array at its own argmax or argsort gives its maximum or its sorted values, which do not jump.
    indexed = {node.args[0] for node in seen if isinstance(node.op, Read) and len(node.args) > 1}
    found = []
    for node in (node for node in seen if any(arg.dtype == "float" for arg in node.args)):
        if node.op in _STEPS or (isinstance(node.op, ArgMax | ArgSort) and node.args[0] not in indexed):
            found.append(node)
        elif node.op is ops.remainder:
            found.append(ops.floor(ops.divide(*node.args)))
    return found


def _operands(node: Node) -> Sequence[Node]:
    op = node.op
    if op is ops.where and operands_of(node) is node.args:
        condition, *branches = node.args
        if any(is_number(branch, -np.inf) for branch in branches) or set(branches) == set(condition.args):
            return branches  # A hard constraint, or a maximum or minimum written out.
    if isinstance(op, Scan):  # Only the switches of its middle step are tried.
        moving = op.carries + op.sequences
        arrays = [
            *(op.steps(node, k, before=True) for k in range(op.carries)),
            *node.args[op.carries : moving],
        ]
        rows = [
            cast(read(array, contiguous(x.shape, op.length // 2 * x.size), x.shape), x.dtype)
            for array, x in zip(arrays, op.body.inputs)
        ]
        return [*node.args, *op.body.at([*rows, *node.args[moving:]])]
    return operands_of(node)


def _jumping(space: Space) -> Iterator[str]:
    variables = space.model.variables.values()
    switches = space.express(_switches([x for v in variables if isinstance(v, Term) for x in _written(v)]))
    order = walk(switches)
    reached = {name: dependents(order, [space.raw[name]]) for name in continuous(space.model) if switches}
    suspects = {
        name: [k for k, node in enumerate(switches) if node in nodes] for name, nodes in reached.items()
    }
    if not any(suspects.values()):
        return
    terms = list(space.user_terms.values())
    moved = dependents(walk(terms), [space.raw[name] for name in suspects if suspects[name]])
    arrays = {raw: aligned(raw.shape, np.uint8 if is_coded(raw) else float) for raw in space.raw.values()}
    context = Program(outputs=[*switches, *(term for term in terms if term in moved)]).bind(arrays)
    rng = np.random.default_rng(0)

    def outputs(cell: Array, start: Array, direction: Array, distance: float) -> list[Array]:
        cell[...] = start + distance * direction
        context()
        return [output.copy() for output in context.outputs]

    for _ in range(2):
        for raw, array in arrays.items():
            assert isinstance(raw.op, Input)
            values = rng.uniform(-1, 1, raw.shape)
            array[...] = values if raw.dtype == "float" else np.clip(np.rint(2 * values), *raw.op.bounds)
        for name, own in list(suspects.items()):
            cell = arrays[space.raw[name]]
            start, spread = cell.copy(), own[:: len(own) // MOST_SWITCHES + 1]
            line = functools.partial(outputs, cell, start, rng.normal(size=cell.shape))
            if any(_jumps(line, *found, len(switches)) for found in _changes(line, spread)):
                del suspects[name]
                yield name
            cell[...] = start


Line = Callable[[float], list[Array]]


def _changes(line: Line, switches: list[int]) -> Iterator[tuple[int, float, float]]:
    """For each switch that changes along the line, two distances between which it does."""
    origin = line(0.0) if switches else []
    for distance in np.outer(DISTANCES, [1, -1]).flat:
        if not switches:
            return
        outputs = line(distance)
        changed = [k for k in switches if (outputs[k] != origin[k]).any()]
        switches = [k for k in switches if k not in changed]
        yield from ((k, 0.0, distance) for k in changed)


def _jumps(line: Line, switch: int, near: float, far: float, first_term: int) -> bool:
    """Whether a term changes far more across a switch than over equal distances on either side of it."""
    branch = line(near)[switch]
    for _ in range(36):
        middle = (near + far) / 2
        near, far = (middle, far) if (line(middle)[switch] == branch).all() else (near, middle)
    points = [line(near + k * (far - near))[first_term:] for k in (-1, 0, 1, 2)]
    with np.errstate(all="ignore"):
        for values in zip(*points):
            before, across, after = abs(np.diff(values, axis=0))
            if (across > 100 * (before + after) + 1e-9 * (1 + abs(values[1]))).any():
                return True
    return False
