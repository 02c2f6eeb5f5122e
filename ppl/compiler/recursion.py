"""Code for operations that have a body: a sequential loop, with the body's own code inside it."""

import math
from collections.abc import Sequence

from ppl.compiler.builder import Loop, Value
from ppl.compiler.emitter import CUSTOM, Emitter
from ppl.compiler.frame import Buffer, Frame
from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import broadcast
from ppl.expressions.graph.node import Node, Shape, const, placeholder
from ppl.expressions.linalg.functions import Shortcut
from ppl.expressions.loops.ode import NEXT_STEP, OUTPUTS, STATE, VERDICT, Solution, SolutionAdjoint
from ppl.expressions.loops.recurrence import Scan


def _at(frame: Frame, pointer: Value) -> Buffer:
    """Memory that starts at a pointer known only at run time."""
    buffer = Buffer(frame.reserve(0))
    frame.word(buffer.word).store(pointer)
    return buffer


def _holding(frame: Frame, value: Value) -> Buffer:
    """A scalar in a word of the context. LLVM sees through a store to a word and a load from it."""
    buffer = frame.scalar()
    frame.pointer(buffer).store(value)
    return buffer


def _view(frame: Frame, pointer: Value, shape: Shape) -> Buffer:
    """Elements at a pointer, for a body to read."""
    return _at(frame, pointer) if shape else _holding(frame, pointer.load())


def _copy(frame: Frame, source: Value, target: Value, size: int) -> None:
    cell = placeholder("<copied>", (size,) * (size > 1))
    Emitter(frame, {cell: _at(frame, source)}).run([(cell, _at(frame, target))])


def _fill(frame: Frame, target: Value, size: int, number: float) -> None:
    Emitter(frame, {}).run([(broadcast(const(number), (size,) * (size > 1)), _at(frame, target))])


def _fixed(emitter: Emitter, inputs: Sequence[Node], args: Sequence[Node]) -> dict[Node, Buffer]:
    """The places of a body's last inputs, which are the same at every step."""
    pairs = zip(inputs[len(inputs) - len(args) :], args)
    return {x: _view(emitter.frame, emitter.address(arg), x.shape) for x, arg in pairs}


def _scan(emitter: Emitter, node: Node) -> None:
    op, frame = node.op, emitter.frame
    assert isinstance(op, Scan)
    inputs, results = op.body.inputs, op.body.results
    moving, stacked = op.carries + op.sequences, op.carries + op.outputs

    def row(base: Value, index: Value, like: Node) -> Value:
        return base.at(index * frame.integer(like.size) if like.shape else index)

    given = _fixed(emitter, inputs, node.args[moving:])
    length = frame.integer(op.length)
    bases = [emitter.address(node, start) for start, _ in op.layout]
    sequences = [emitter.address(arg) for arg in node.args[op.carries : moving]]
    firsts = {}
    for k, (carry, first) in enumerate(zip(inputs[: op.carries], node.args)):
        _copy(
            frame,
            emitter.address(first),
            row(bases[k], length, carry) if op.reverse else bases[k],
            carry.size,
        )
        if not carry.shape:
            firsts[k] = emitter.address(first).load()
    sums = []
    for k, term in enumerate(results[stacked:], stacked):
        _fill(frame, bases[k], term.size, 0.0)
        total = placeholder(f"<sum {k}>", term.shape)
        given[total] = _at(frame, bases[k])
        sums.append((Node(ops.add, (total, term), term.shape, "float"), given[total]))

    loop = Loop(frame.builder)
    step = length - 1 - loop.index if op.reverse else loop.index
    before, after = (step + 1, step) if op.reverse else (step, step + 1)
    places = [row(bases[k], after if k < op.carries else step, results[k]) for k in range(stacked)]
    buffers = [
        _at(frame, place) if result.shape else frame.scalar() for place, result in zip(places, results)
    ]
    for x, base in zip(inputs[op.carries : moving], sequences):
        given[x] = _view(frame, row(base, step, x), x.shape)
    registers = {k: loop.carry(first) for k, first in firsts.items()}
    for k, x in enumerate(inputs[: op.carries]):
        given[x] = _holding(frame, registers[k]) if k in registers else _at(frame, row(bases[k], before, x))
    Emitter(frame, given).run([*zip(results, buffers), *sums])
    scalars = {k: frame.pointer(buffer).load() for k, buffer in enumerate(buffers) if buffer.direct}
    for k, value in scalars.items():
        places[k].store(value)
        if k in registers:
            loop.update(registers[k], value)
    loop.close(length)


def _repeat_while(loop: Loop, condition: Value) -> None:
    loop.close(condition.choose(loop.index + 2, 0))


def _solution(emitter: Emitter, node: Node) -> None:
    """Each attempt writes the row after the last good one, so the good rows remain, as a tape for the gradient."""
    op, frame = node.op, emitter.frame
    assert isinstance(op, Solution)
    (count, n), (row, *_), (result,) = node.shape, op.body.inputs, op.body.results
    given = _fixed(emitter, op.body.inputs, node.args[1:])
    tape, end = frame.scratch(row.size * (op.attempts + 1)), Buffer(frame.reserve(0))
    frame.shared[node, "tape"], frame.shared[node, "end"] = tape, end
    start, out = frame.pointer(tape), emitter.address(node)
    _copy(frame, emitter.address(node.args[0]), start, row.size)

    loop = Loop(frame.builder)
    old = loop.carry(start)
    new = old.at(frame.integer(row.size))
    Emitter(frame, {**given, row: _at(frame, old)}).run([(result, _at(frame, new))])
    _copy(frame, new.at(STATE), out.at(old.at(OUTPUTS).load().cast("fptosi", "i64") * frame.integer(n)), n)
    verdict = new.at(VERDICT).load()
    old.at(NEXT_STEP).store(new.at(NEXT_STEP).load())
    last = loop.update(old, (verdict > 0).choose(new, old))
    unfinished = last.at(OUTPUTS).load().cast("fptosi", "i64") < frame.integer(count)
    _repeat_while(loop, unfinished & (verdict >= 0) & (loop.index + 1 < frame.integer(op.attempts)))

    frame.word(end.word).store(unfinished.choose(start.at(frame.integer(row.size)), last))

    def spoil() -> Value:
        _fill(frame, out, node.size, math.nan)
        return unfinished

    frame.builder.rarely(unfinished, spoil, unfinished)
    emitter.note(unfinished.cast("zext", "i64"))


def _solution_adjoint(emitter: Emitter, node: Node) -> None:
    op, frame = node.op, emitter.frame
    assert isinstance(op, SolutionAdjoint)
    solution, adjoint, row, _, *parameters = node.args
    given = _fixed(emitter, op.body.inputs, [adjoint, *parameters])
    start, end = (frame.pointer(frame.shared[solution, name]) for name in ("tape", "end"))
    totals, spare = emitter.address(node), frame.pointer(frame.scratch(node.size))
    _fill(frame, totals, node.size, 0.0)

    loop = Loop(frame.builder)
    new, before, after = loop.carry(end), loop.carry(totals), loop.carry(spare)
    old = loop.update(new, new.at(frame.integer(-row.size)))
    given.update({x: _at(frame, pointer) for x, pointer in zip(op.body.inputs, (before, old, new))})
    Emitter(frame, given).run([(op.body.results[0], _at(frame, after))])
    loop.update(before, after)
    loop.update(after, before)
    _repeat_while(loop, old.differs(start))
    _copy(frame, after, totals, node.size)


def _shortcut(emitter: Emitter, node: Node) -> None:
    _copy(emitter.frame, emitter.address(node.args[0]), emitter.address(node), node.size)


CUSTOM.update({Scan: _scan, Solution: _solution, SolutionAdjoint: _solution_adjoint})
CUSTOM.update(dict.fromkeys(Shortcut.__subclasses__(), _shortcut))
