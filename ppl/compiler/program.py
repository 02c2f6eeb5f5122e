"""A compiled function of a graph, and the contexts that hold what it reads and writes.

Every program is `int64 f(uint64 dim, double *argument, double *vector, double *value, void *context)`.
It returns 0; 1 if the value is not finite; or a negative number after a fatal error. It is
reentrant: all that changes is in the context.
"""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl.compiler.builder import Value
from ppl.compiler.cost import operation_count
from ppl.compiler.emitter import Emitter
from ppl.compiler.frame import ARGUMENT, CODE, FAILURES, STATUS, STOP, VALUE, VECTOR, Buffer, Frame
from ppl.compiler.machine import machine_code
from ppl.compiler.rolling import rolled
from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Matrix, Read
from ppl.expressions.graph.node import Input, Node, const, inputs_of, is_coded, substitute
from ppl.expressions.graph.routines import Routine
from ppl.native.failure import Control, raise_failure
from ppl.native.jit import inline
from ppl.native.memory import Array, address_of, aligned, aligned_copy, call, pointer
from ppl.native.record import Handle, Workspace

LONGEST_FUNCTION = 1500
"""Instructions, after which a new function starts: compile time then grows as the model does."""
_COMPILING = threading.Lock()
"""Threads that fit models of one form would otherwise each compile the same code."""


class Program:
    """Computes a scalar `value` (NaN comes out as -inf), writes `vector`, and leaves `outputs` in the context.

    `argument` is the Input that each call passes. All other Inputs are bound to arrays, once for each context.
    """

    def __init__(
        self,
        *,
        argument: Node | None = None,
        value: Node | None = None,
        vector: Node | None = None,
        outputs: Sequence[Node] = (),
    ) -> None:
        frame = self._frame = Frame()
        self.outputs = tuple(outputs)
        self._outputs = [frame.scratch(node.size) for node in outputs]
        result = frame.scalar()
        results = [(value or const(0.0), result), *zip(outputs, self._outputs)]
        results += [(vector, Buffer(VECTOR))] if vector else []
        roots = substitute([node for node, _ in results], {}, lambda node: _decoding(rolled(node)))
        results = [(root, buffer) for root, (_, buffer) in zip(roots, results)]
        self.cost = operation_count(roots)
        self.inputs = {node: Buffer(frame.reserve(0)) for node in inputs_of(roots) if node is not argument}
        self.ir = _write(
            frame, {**self.inputs, **({argument: Buffer(ARGUMENT)} if argument else {})}, results
        )
        with _COMPILING:
            self.code = machine_code(self.ir)
        frame.words[CODE] = self.code.address
        self._words = np.array(frame.words, np.int64)
        self._scratch_words = np.array(frame.scratch_words, np.intp)
        del frame.builder, frame.context

    def bind(self, inputs: Mapping[Node, Array], control: Control | None = None) -> "Context":
        """A context that reads these arrays, by reference, at each call. Spare entries are ignored."""
        return Context(self, inputs, Control() if control is None else control)


class Context:
    """A program with its own memory, for one thread at a time. To a kernel's `invoke` it is a handle."""

    def __init__(self, program: Program, inputs: Mapping[Node, Array], control: Control) -> None:
        self.program = program
        self._scratch = aligned(program._frame.scratch_size, np.uint8)
        self._words = words = aligned_copy(program._words)
        words[program._scratch_words] += address_of(self._scratch)
        words[STOP], words[FAILURES] = address_of(control.cell("stop")), address_of(control.cell("failures"))
        self._owners: list[Any] = [control]
        for node, buffer in program.inputs.items():
            assert isinstance(node.op, Input)
            array = inputs[node]
            if array.nbytes != node.size * (1 if node.op.codes else 8) or not array.flags.c_contiguous:
                raise ValueError(
                    f"The array for {node.op.name!r} does not have its size, or is not contiguous."
                )
            words[buffer.word] = address_of(array)
            self._owners.append(array)
        self._value = words.view(np.float64)
        self.address = address_of(words)
        self.outputs: list[Array] = [
            np.ndarray(node.shape, np.float64, self._scratch.data, program._frame.words[buffer.word])
            for node, buffer in zip(program.outputs, program._outputs)
        ]

    def __call__(self, argument: int = 0, vector: int = 0) -> float:
        """Run it, given the addresses of the argument and the vector if it has them. Returns the value."""
        if self.program.code.call(0, argument, vector, self.address + 8 * VALUE, self.address) < 0:
            raise_failure()
        return float(self._value[VALUE])


class Invocable(Workspace):
    """The head of a context, for a function with a program's signature that is not a program. Fields may follow."""

    code: Handle | int
    value: float = -math.inf


@inline
def invoke(function: Handle | None, argument: Any, vector: Any) -> float:
    """Call a context from compiled code, and return its value. Pass arrays or addresses, or 0 for none."""
    context: Any = function
    call(pointer(context, np.int64)[CODE], (0, argument, vector, context + 8 * VALUE, context))
    return pointer(context, np.float64)[VALUE]  # type: ignore[no-any-return]


def _decoding(node: Node) -> Node:
    """Give a routine or a matrix product a float64 copy of an Input that is held as bytes."""
    op = node.op
    product = isinstance(op, Read) and isinstance(op.placement, Matrix)
    if not (product or (isinstance(op, Routine) and not op.reads_codes)):
        return node
    coded = [is_coded(arg) for arg in node.args]
    args = [Node(ops.stop_gradient, (a,), a.shape, a.dtype) if c else a for a, c in zip(node.args, coded)]
    return Node(node.op, args, node.shape, node.dtype)


def _write(frame: Frame, given: Mapping[Node, Buffer], results: Sequence[tuple[Node, Buffer]]) -> str:
    builder = frame.builder

    def end_part(always: bool = False) -> None:
        if always or builder.count > LONGEST_FUNCTION:
            builder.finish(f"internal void @part{len(builder.functions)}(ptr %context)", "ret void")

    Emitter(frame, given).run(results, end_part)
    end_part(always=True)
    argument, vector, out = (Value(builder, "ptr", 1, name) for name in ("%argument", "%vector", "%value"))
    frame.word(ARGUMENT).store(argument)
    frame.word(VECTOR).store(vector)
    frame.word(STATUS).store(builder.constant(0, "i64"))
    for part in range(len(builder.functions)):
        builder.write(f"call void @part{part}(ptr %context)")
    value, status = frame.pointer(results[0][1]).load(), frame.word(STATUS).load("i64")
    value = (value.equals(value) & status.equals(0)).choose(value, -math.inf)
    out.store(value)
    status = (status < 0).choose(status, (abs(value) >= math.inf).cast("zext", "i64"))
    builder.finish(
        "i64 @entry(i64 %dim, ptr %argument, ptr %vector, ptr %value, ptr %context)", f"ret {status}"
    )
    return builder.text()
