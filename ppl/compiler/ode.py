"""Code for the differential equation solver. The implicit method is compiled only when a solve first needs it."""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ppl.compiler.builder import Loop, Value
from ppl.compiler.emitter import CUSTOM, Emitter
from ppl.compiler.frame import VALUE, Buffer
from ppl.compiler.program import Context, Program
from ppl.compiler.recursion import copy, fill, fixed_inputs, memory_at
from ppl.expressions.graph.node import Node, Op, placeholder
from ppl.expressions.loops.bodies import Body
from ppl.expressions.ode.control import FEEDBACK, LATE, OUTPUTS, STATE, STIFF, STIFFNESS, VERDICT
from ppl.expressions.ode.solve import Solution, SolutionAdjoint, Stepping
from ppl.native.failure import Callback
from ppl.native.memory import Array, aligned


@dataclass(frozen=True)
class _Pointed(Op):
    """The array whose address is at this index of the argument."""

    index: int


def _pointed(emitter: Emitter, node: Node) -> None:
    assert isinstance(node.op, _Pointed)
    source = emitter.address(node.args[0], node.op.index).load("ptr")
    copy(emitter.frame, source, emitter.address(node), node.size)


class _Deferred:
    """A body that is built and compiled at its first call.

    A caller has a table of words: the addresses of the body's inputs, then of the function to call and of its
    context. The function is at first `stub`, which compiles the body, puts it in the table, and runs it.
    """

    def __init__(self, build: Callable[[], Body], arity: int) -> None:
        contexts: list[Context] = []

        @functools.cache
        def program() -> Program:
            body, table = build(), placeholder("<addresses>", (arity,))
            inputs = [Node(_Pointed(k), (table,), x.shape, x.dtype) for k, x in enumerate(body.inputs)]
            return Program(argument=table, vector=body.at(inputs)[0])

        def stub(dim: int, table: int, vector: int, value: int, _: int) -> int:
            context = program().bind({})
            contexts.append(context)
            words = (ctypes.c_int64 * 2).from_address(table + 8 * arity)
            words[0], words[1] = context.program.code.address, context.address
            context(table, vector)
            return 0

        self.stub = Callback(stub, 5)


def _step(emitter: Emitter, op: Stepping, given: Mapping[Node, Buffer], start: Value, result: Value) -> Value:
    """Run the body of the method that the row at `start` asks for. Returns whether no fatal error has occurred."""
    frame, inputs = emitter.frame, op.body.inputs
    deferred = _Deferred(op.stiff_body, len(inputs))
    frame.owners.append(deferred)
    table = frame.reserve(*[0] * len(inputs), deferred.stub.address, 0, 0)
    function, context, status = (frame.word(table + len(inputs) + k) for k in range(3))

    def implicit() -> None:
        for k, x in enumerate(inputs):
            frame.word(table + k).store(frame.pointer(given[x]))
        callee, zero = context.load("ptr"), frame.builder.constant(0, "i64")
        args = zero, frame.word(table), result, callee.at(VALUE), callee
        # A singular matrix leaves NaN, which only rejects the step. So none but fatal errors count.
        fatal = frame.builder.call(function.load("ptr"), "i64", 1, *args).intrinsic("smin", 0)
        status.store(fatal)
        emitter.note(fatal)

    def explicit() -> None:
        Emitter(frame, given).run([(op.body.results[0], memory_at(frame, result))])

    status.store(frame.builder.constant(0, "i64"))
    frame.builder.branch(start.at(STIFFNESS).load() >= STIFF, implicit, explicit)
    return status.load("i64").equals(0)


def _repeat_while(loop: Loop, condition: Value) -> None:
    loop.close(condition.choose(loop.index + 2, 0))


def _solution(emitter: Emitter, node: Node) -> None:
    """Each attempt writes the row after the last accepted one, so those remain, as a tape for the gradient."""
    op, frame = node.op, emitter.frame
    assert isinstance(op, Solution)
    (count, n), row = node.shape, op.body.inputs[0]
    given = fixed_inputs(emitter, op.body.inputs, node.args[1:])
    tape, end = frame.scratch(row.size * (op.attempts + 1)), Buffer(frame.reserve(0))
    frame.shared[node, "tape"], frame.shared[node, "end"] = tape, end
    start, out = frame.pointer(tape), emitter.address(node)
    copy(frame, emitter.address(node.args[0]), start, row.size)

    loop = Loop(frame.builder)
    old = loop.carry(start)
    new = old.at(frame.integer(row.size))
    old.at(LATE).store((loop.index > frame.integer(op.attempts // 2)).cast("uitofp", "double"))
    alive = _step(emitter, op, {**given, row: memory_at(frame, old)}, old, new)
    copy(frame, new.at(STATE), out.at(old.at(OUTPUTS).load().cast("fptosi", "i64") * frame.integer(n)), n)
    verdict = alive.choose(new.at(VERDICT).load(), -1.0)
    for cell in FEEDBACK:
        old.at(cell).store(new.at(cell).load())
    last = loop.update(old, (verdict > 0).choose(new, old))
    unfinished = last.at(OUTPUTS).load().cast("fptosi", "i64") < frame.integer(count)
    _repeat_while(loop, unfinished & (verdict >= 0) & (loop.index + 1 < frame.integer(op.attempts)))

    frame.word(end.word).store(unfinished.choose(start.at(frame.integer(row.size)), last))

    def spoil() -> Value:
        fill(frame, out, node.size, math.nan)
        return unfinished

    frame.builder.rarely(unfinished, spoil, unfinished)
    emitter.note(unfinished.cast("zext", "i64"))


def _solution_adjoint(emitter: Emitter, node: Node) -> None:
    op, frame = node.op, emitter.frame
    assert isinstance(op, SolutionAdjoint)
    solution, adjoint, row, *_ = node.args
    given = fixed_inputs(emitter, op.body.inputs, [adjoint, *node.args[4 : 2 + len(op.slope.inputs)]])
    start, end = (frame.pointer(frame.shared[solution, name]) for name in ("tape", "end"))
    totals, spare = emitter.address(node), frame.pointer(frame.scratch(node.size))
    fill(frame, totals, node.size, 0.0)

    loop = Loop(frame.builder)
    new, before, after = loop.carry(end), loop.carry(totals), loop.carry(spare)
    old = loop.update(new, new.at(frame.integer(-row.size)))
    given.update({x: memory_at(frame, pointer) for x, pointer in zip(op.body.inputs, (before, old, new))})
    alive = _step(emitter, op, given, old, after)
    loop.update(before, after)
    loop.update(after, before)
    _repeat_while(loop, alive & old.differs(start))
    copy(frame, after, totals, node.size)


_programs: weakref.WeakKeyDictionary[Node, tuple[Program, list[Node]]] = weakref.WeakKeyDictionary()


def _evaluate(node: Node, values: Sequence[Array]) -> Array:
    """A solution or its adjoint for each member of a batch."""
    if node not in _programs:
        inputs = [placeholder(f"<argument {k}>", x.shape, x.dtype) for k, x in enumerate(node.args)]
        args = list(inputs)
        if isinstance(node.op, SolutionAdjoint):  # It needs the tape, so it solves again.
            args[0] = Node(node.args[0].op, inputs[2:], inputs[0].shape, "float")
        _programs[node] = Program(outputs=[Node(node.op, args, node.shape, "float")]), inputs
    program, inputs = _programs[node]
    cells = {x: aligned(x.shape) for x in inputs}
    context, results = program.bind(cells), np.empty((max(map(len, values)), *node.shape))
    for k, result in enumerate(results):
        for cell, value in zip(cells.values(), values):
            cell[...] = value[k % len(value)]
        result[...] = context.outputs[0] if context() == 0 else np.nan
    return results


CUSTOM.update({Solution: _solution, SolutionAdjoint: _solution_adjoint, _Pointed: _pointed})
Stepping.evaluate_compiled = _evaluate
