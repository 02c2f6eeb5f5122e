"""A graph as code: gives each node that needs memory its place, and writes the schedule's steps in order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ppl.compiler.builder import Loop, Value
from ppl.compiler.frame import FAILURES, STATUS, STOP, Buffer, Frame
from ppl.compiler.loops import PassWriter
from ppl.compiler.machine import WIDTH
from ppl.compiler.schedule import Pass, schedule, storage
from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Read, Strided, deposits_of, is_concatenation
from ppl.expressions.graph.node import Input, Node, is_coded, value_of
from ppl.expressions.graph.routines import Routine

CUSTOM: dict[type, Callable[["Emitter", Node], None]] = {}
"""For operations that write code of their own. Their arguments are in memory, and they fill `locate(node)`."""


class Emitter:
    """Writes one graph. A loop's body is another graph, with an emitter of its own on the same frame."""

    def __init__(self, frame: Frame, given: Mapping[Node, Buffer]) -> None:
        self.frame = frame
        self.given = set(given)
        self.buffers = dict(given)
        self.zeroed: set[Node] = set()

    def run(self, results: Sequence[tuple[Node, Buffer]], between: Callable[[], None] = lambda: None) -> None:
        """Write code that leaves each node in its buffer, none of which may be read. `between` follows each step."""
        roots = []
        for node, buffer in results:
            while node in self.buffers or not node.args:  # It has a place already, so it is copied.
                node = Node(ops.stop_gradient, (node,), node.shape, node.dtype)
            self.buffers[node] = buffer
            roots.append(node)
        steps = schedule(roots, self.given)
        passes = [step for step in steps if isinstance(step, Pass)]
        targets = dict.fromkeys(target for work in passes for target, _ in work.deposits)
        for target in targets:
            if not _written_once(target):
                self.zeroed.add(target)
                self._clear(target)
                between()
        for step in steps:
            if isinstance(step, Node):
                CUSTOM.get(type(step.op), Emitter._call)(self, step)
            elif 0 not in step.shape:
                PassWriter(self, step).write()
            between()

    def locate(self, node: Node) -> Buffer:
        """The node's own memory."""
        if node.constant and not node.args and not node.shape:
            return self.frame.scalar(float(value_of(node)))
        if node not in self.buffers:
            if isinstance(node.op, Input):
                raise ValueError(f"No place was given for {node.op.name!r}.")
            if not node.args:
                self.buffers[node] = self.frame.data(value_of(node).astype(float, "C", copy=False))
            else:
                self.buffers[node] = self.frame.scratch(node.size) if node.shape else self.frame.scalar()
        return self.buffers[node]

    def address(self, node: Node, offset: int = 0) -> Value:
        """A pointer to an element of a node that is in memory, or is a plain slice of one."""
        while node is not storage(node):
            op = node.op
            assert isinstance(op, Read)
            node, offset = node.args[0], offset + op.placement.offset
        kind = "i8" if is_coded(node) else "double"
        return self.moved(self.frame.pointer(self.locate(node)), offset, kind)

    def moved(self, pointer: Value, offset: int, kind: str = "double") -> Value:
        """Small offsets, as into a vector of parameters, are part of the code; others follow the data."""
        return pointer.at(offset if offset <= 16 else self.frame.integer(offset), kind) if offset else pointer

    def _clear(self, node: Node) -> None:
        builder, start = self.frame.builder, self.frame.pointer(self.locate(node))
        if node.size == 1:
            start.store(builder.constant(0.0))
            return
        count = self.frame.integer(node.size)
        loop = Loop(builder)
        mask = builder.iota(WIDTH) < (count - loop.index).splat(WIDTH)
        start.at(loop.index).store(builder.constant(0.0, "double", WIDTH), mask)
        loop.close(count, WIDTH)

    def _call(self, node: Node) -> None:
        op, frame = node.op, self.frame
        if not isinstance(op, Routine):
            raise NotImplementedError(f"{op} cannot be compiled.")
        frame.owners.append(op)
        arguments = [frame.pointer(self.locate(node)), *map(self.address, node.args)]
        arguments += [frame.integer(size) for size in op.sizes(node)]
        if op.workspace(node):
            arguments.append(frame.pointer(frame.scratch(op.workspace(node))))
        self.note(frame.builder.call(frame.function(op.address(node)), "i64", 1, *arguments))

    def note(self, status: Value) -> None:
        """Take note of a routine's status: a fatal one stops the run, and a failure is counted."""

        def record() -> Any:
            failures, stop = (self.frame.word(word).load("ptr") for word in (FAILURES, STOP))
            cell, worst = (status > 0).choose(failures, stop), self.frame.word(STATUS)
            cell.store(cell.load("i64") + 1)
            worst.store(worst.load("i64") | status)
            return status

        self.frame.builder.rarely(status.differs(0), record, status)


def _written_once(node: Node) -> bool:
    """Whether an accumulation can store its values, with no zeros to add them to."""
    first, *others = deposits_of(node)
    one_loop = isinstance(first.placement, Strided) and len(first.values.shape) == 1
    return is_concatenation(node) or (node.size == 1 and one_loop and not others)
