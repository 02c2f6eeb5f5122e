"""Code for operations that have a body: a sequential loop, with the body's own code inside it."""

from collections.abc import Sequence

from ppl.compiler.builder import Loop, Value
from ppl.compiler.emitter import CUSTOM, Emitter
from ppl.compiler.frame import Buffer, Frame
from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import broadcast
from ppl.expressions.graph.node import Node, Shape, const, placeholder
from ppl.expressions.linalg.functions import Shortcut
from ppl.expressions.loops.recurrence import Scan


def memory_at(frame: Frame, pointer: Value) -> Buffer:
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
    return memory_at(frame, pointer) if shape else _holding(frame, pointer.load())


def copy(frame: Frame, source: Value, target: Value, size: int) -> None:
    cell = placeholder("<copied>", (size,) * (size > 1))
    Emitter(frame, {cell: memory_at(frame, source)}).run([(cell, memory_at(frame, target))])


def fill(frame: Frame, target: Value, size: int, number: float) -> None:
    Emitter(frame, {}).run([(broadcast(const(number), (size,) * (size > 1)), memory_at(frame, target))])


def fixed_inputs(emitter: Emitter, inputs: Sequence[Node], args: Sequence[Node]) -> dict[Node, Buffer]:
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

    given = fixed_inputs(emitter, inputs, node.args[moving:])
    length = frame.integer(op.length)
    bases = [emitter.address(node, start) for start, _ in op.layout]
    sequences = [emitter.address(arg) for arg in node.args[op.carries : moving]]
    firsts = {}
    for k, (carry, first) in enumerate(zip(inputs[: op.carries], node.args)):
        copy(
            frame,
            emitter.address(first),
            row(bases[k], length, carry) if op.reverse else bases[k],
            carry.size,
        )
        if not carry.shape:
            firsts[k] = emitter.address(first).load()
    sums = []
    for k, term in enumerate(results[stacked:], stacked):
        fill(frame, bases[k], term.size, 0.0)
        total = placeholder(f"<sum {k}>", term.shape)
        given[total] = memory_at(frame, bases[k])
        sums.append((Node(ops.add, (total, term), term.shape, "float"), given[total]))

    loop = Loop(frame.builder)
    step = length - 1 - loop.index if op.reverse else loop.index
    before, after = (step + 1, step) if op.reverse else (step, step + 1)
    places = [row(bases[k], after if k < op.carries else step, results[k]) for k in range(stacked)]
    buffers = [
        memory_at(frame, place) if result.shape else frame.scalar() for place, result in zip(places, results)
    ]
    for x, base in zip(inputs[op.carries : moving], sequences):
        given[x] = _view(frame, row(base, step, x), x.shape)
    registers = {k: loop.carry(first) for k, first in firsts.items()}
    for k, x in enumerate(inputs[: op.carries]):
        given[x] = (
            _holding(frame, registers[k]) if k in registers else memory_at(frame, row(bases[k], before, x))
        )
    Emitter(frame, given).run([*zip(results, buffers), *sums])
    scalars = {k: frame.pointer(buffer).load() for k, buffer in enumerate(buffers) if buffer.direct}
    for k, value in scalars.items():
        places[k].store(value)
        if k in registers:
            loop.update(registers[k], value)
    loop.close(length)


def _shortcut(emitter: Emitter, node: Node) -> None:
    copy(emitter.frame, emitter.address(node.args[0]), emitter.address(node), node.size)


CUSTOM[Scan] = _scan
CUSTOM.update(dict.fromkeys(Shortcut.__subclasses__(), _shortcut))
