"""Eight float64 as one value in compiled code, for loops too short for LLVM's own vectoriser to pay.

Vectors add, subtract and multiply, with each other and with floats. The width is the same on every
processor; LLVM splits it where registers are narrower. Rows are addresses of memory padded to `padded`.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import imputils
from numba.core.typing import templates

from ppl.native.jit import intrinsic

VECTOR_WIDTH = 8
_IR = ir.VectorType(ir.DoubleType(), VECTOR_WIDTH)
_INDICES = ir.VectorType(ir.IntType(32), VECTOR_WIDTH)


def padded(length: int) -> int:
    """The length rounded up to whole vectors."""
    return -(-length // VECTOR_WIDTH) * VECTOR_WIDTH


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("float64x8")
extending.register_model(_VectorType)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, _IR)
)


def _broadcast(builder: Any, value: Any) -> Any:
    if value.type == _IR:
        return value
    first = builder.insert_element(_IR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _INDICES(None))


def _place(builder: Any, row: Any, index: Any) -> Any:
    start = builder.inttoptr(row, ir.DoubleType().as_pointer())
    return builder.bitcast(builder.gep(start, [index]), _IR.as_pointer())


@intrinsic
def load_vector(_: Any, row: Any, index: Any) -> Any:
    """The numbers `index` to `index + 7` of the row at an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_place(builder, *args), align=8)

    return _VECTOR(types.int64, types.int64), emit


@intrinsic
def store_vector(_: Any, row: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _place(builder, *args[:2]), align=8)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, _VECTOR), emit


@intrinsic
def zero_vector(_: Any) -> Any:
    return _VECTOR(), lambda *_: _IR(None)


@intrinsic
def sum_vector(_: Any, vector: Any) -> Any:
    """The sum of the eight numbers, by halves."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        for half in (4, 2, 1):
            order = _INDICES([lane ^ half for lane in range(VECTOR_WIDTH)])
            value = builder.fadd(value, builder.shuffle_vector(value, value, order))
        return builder.extract_element(value, ir.IntType(32)(0))

    return types.float64(_VECTOR), emit


def _define(function: Any, instruction: str) -> None:
    pairs = [(_VECTOR, _VECTOR), (types.float64, _VECTOR), (_VECTOR, types.float64)]

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: Any, _: Any) -> Any:
            return _VECTOR(*args) if tuple(args) in pairs else None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*(_broadcast(builder, x) for x in args), flags=("contract",))

    templates.infer_global(function)(Template)
    for pair in pairs:
        imputils.lower_builtin(function, *pair)(emit)


for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), f"f{_name}")
    _define(getattr(operator, f"i{_name}"), f"f{_name}")
