"""Which loops to run, in what order.

An elementwise operation or a read lives in a register of a loop over its shape. A loop takes all
the work of that shape that can be done, and smaller shapes go first, so that by the time the loop
over the data runs it has all that it needs: value and gradient then share one pass.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from math import prod

from ppl.expressions.graph.movement import Accumulate, Deposit, Read, Strided, deposits_of, is_contiguous
from ppl.expressions.graph.node import Node, Shape, is_coded, walk
from ppl.expressions.graph.ops import Elementwise

LONGEST_BODY = 300
"""Nodes in one loop. LLVM's time on a block grows faster than its length."""


@dataclass
class Pass:
    """One loop over a shape: compute `nodes` in order, keep `stores`, and add `deposits` to their arrays."""

    shape: Shape
    nodes: list[Node]
    stores: list[Node] = field(default_factory=list)
    deposits: list[tuple[Node, Deposit]] = field(default_factory=list)


def in_register(node: Node) -> bool:
    return isinstance(node.op, Elementwise | Read)


def storage(node: Node) -> Node:
    """The node whose memory holds this one's elements in order: itself, or what it is a plain slice of."""
    if isinstance(node.op, Read) and is_contiguous(node.op.placement, node.shape):
        source = node.args[0]
        return node if is_coded(source) else storage(source)
    return node


def _needs(node: Node) -> tuple[Sequence[Node], Sequence[Node]]:
    """What a node takes element by element, and what it needs whole in memory first."""
    if isinstance(node.op, Read):
        return [key for key in node.args[1:] if not key.constant], [storage(node.args[0])]
    if isinstance(node.op, Elementwise):
        alike = [arg for arg in node.args if arg.shape == node.shape]
        return alike, [storage(arg) for arg in node.args if arg.shape != node.shape]
    return (), [storage(arg) for arg in node.args]


def schedule(roots: Sequence[Node], given: Container[Node]) -> list[Pass | Node]:
    """Passes, and the nodes of routines, that leave the roots in memory. `given` nodes are there already."""
    return _Scheduler(roots, given).run()


Task = tuple[str, Node, int]  # "ready" in a register, "stored" in memory, or a "deposit" by its number.


class _Scheduler:
    def __init__(self, roots: Sequence[Node], given: Container[Node]) -> None:
        self.given = given
        self.waiting: dict[Task, int] = {}
        self.followers: dict[Task, list[Task]] = defaultdict(list)
        self.deposits: dict[Node, list[Deposit]] = {}
        self.runnable: dict[Shape | None, list[Task]] = defaultdict(list)
        self.home: dict[Node, Pass] = {}
        self.steps: list[Pass | Node] = []
        pending: list[Task] = [("stored", root, 0) for root in roots]
        while pending:
            if (task := pending.pop()) not in self.waiting:
                needs = list(dict.fromkeys(self._prerequisites(task)))
                self.waiting[task] = len(needs)
                for need in needs:
                    self.followers[need].append(task)
                pending += needs

    def _elements(self, node: Node) -> Task:
        return ("ready" if self._computed(node) else "stored", node, 0)

    def _computed(self, node: Node) -> bool:
        return in_register(node) and node not in self.given

    def _prerequisites(self, task: Task) -> list[Task]:
        kind, node, number = task
        if kind == "deposit":
            return [self._elements(operand) for operand in _operands(self.deposits[node][number])]
        if node in self.given:
            return []
        if kind == "stored" and in_register(node):
            return [("ready", node, 0)]
        if isinstance(node.op, Accumulate):
            self.deposits[node] = deposits_of(node)
            return [("deposit", node, k) for k in range(len(self.deposits[node]))]
        streamed, whole = _needs(node)
        return [*map(self._elements, streamed), *(("stored", arg, 0) for arg in whole)]

    def _release(self, unblocked: list[Task], done: list[Task]) -> None:
        """Queue the tasks that take code to do; finish at once those that only wait for others."""
        while unblocked or done:
            if done:
                for follower in self.followers[done.pop()]:
                    self.waiting[follower] -= 1
                    if not self.waiting[follower]:
                        unblocked.append(follower)
                continue
            kind, node, number = task = unblocked.pop()
            if kind == "deposit":
                self.runnable[self.deposits[node][number].values.shape].append(task)
            elif kind == "ready" or node in self.given or not node.args or isinstance(node.op, Accumulate):
                done.append(task)
            else:
                self.runnable[node.shape if in_register(node) else None].append(task)

    def run(self) -> list[Pass | Node]:
        self._release([task for task, count in self.waiting.items() if not count], [])
        while self.runnable:
            shape = min(
                self.runnable, key=lambda shape: (0, 1) if shape is None else (shape != (), prod(shape))
            )
            tasks = self.runnable.pop(shape)
            if shape is None:
                self.steps += [node for _, node, _ in tasks]
            else:
                self._add_passes(shape, tasks)
            self._release([], tasks)
        return [step for step in self.steps if isinstance(step, Node) or step.stores or step.deposits]

    def _add_passes(self, shape: Shape, tasks: list[Task]) -> None:
        current = self._new_pass(shape)
        for kind, node, number in tasks:
            deposit = self.deposits[node][number] if kind == "deposit" else None
            wanted = _operands(deposit) if deposit else [node]
            for new in walk(wanted, _Outside(self, shape)):
                if len(current.nodes) >= LONGEST_BODY:
                    current = self._new_pass(shape)
                self._use(_needs(new)[0], current)
                current.nodes.append(new)
                self.home[new] = current
            self._use(wanted, current)
            if deposit:
                current.deposits.append((node, deposit))
            elif node in self.home:
                self.home[node].stores.append(node)
            else:
                current.stores.append(node)
            if len(current.deposits) + len(current.stores) >= LONGEST_BODY:
                current = self._new_pass(shape)

    def _new_pass(self, shape: Shape) -> Pass:
        self.steps.append(new := Pass(shape, []))
        return new

    def _use(self, nodes: Sequence[Node], user: Pass) -> None:
        for node in nodes:
            if self.home.get(node, user) is not user:
                self.home[node].stores.append(node)


def is_strided_read(node: Node) -> bool:
    """Such a read is as cheap to repeat as to keep, so it belongs to no one pass."""
    return isinstance(node.op, Read) and isinstance(node.op.placement, Strided)


def _operands(deposit: Deposit) -> list[Node]:
    return [deposit.values, *(key for key in deposit.key if not key.constant)]


@dataclass
class _Outside:
    """The nodes that a new pass finds in memory. Whatever it reads whole was stored before it could run."""

    scheduler: _Scheduler
    shape: Shape

    def __contains__(self, node: object) -> bool:
        assert isinstance(node, Node)
        computed = self.scheduler._computed(node) and not is_strided_read(node)
        return not computed or node.shape != self.shape or node in self.scheduler.home
