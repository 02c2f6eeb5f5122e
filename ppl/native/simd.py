"""LLVM's vector types in Numba, with Python's operators. LLVM maps them to whatever the processor has.

They serve loops that LLVM's own vectoriser misses, or that are too short for it to pay. A vector has the same
number of lanes on every processor. Memory is given by its address, and needs no alignment.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types

from ppl.native.jit import intrinsic

Vector: TypeAlias = Any
"""For annotations: a value of a `VectorType`, which exists only in compiled code."""
VECTOR_WIDTH = 8
"""The float64 lanes of `load_vector` and `zero_vector`."""
_INDEX = ir.IntType(32)


def padded(length: int) -> int:
    """The length rounded up to a multiple of VECTOR_WIDTH."""
    return -(-length // VECTOR_WIDTH) * VECTOR_WIDTH


class VectorType(types.Type):  # type: ignore[misc]
    """`count` numbers of one type. Integers are unsigned; a scalar operand takes the type of the lanes."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"{dtype}x{count}")


@extending.register_model(VectorType)
class _Model(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.dtype].get_value_type(), kind.count))


_FLOATS = VectorType(types.float64, VECTOR_WIDTH)


def _shuffle(builder: Any, left: Any, right: Any, lanes: Iterable[int]) -> Any:
    chosen = list(lanes)
    return builder.shuffle_vector(left, right, ir.VectorType(_INDEX, len(chosen))(chosen))


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, wanted: VectorType) -> Any:
    if isinstance(kind, VectorType):
        return value
    empty = context.get_value_type(wanted)(ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, kind, wanted.dtype), _INDEX(0))
    return _shuffle(builder, first, empty, [0] * wanted.count)


def _define(function: Callable[..., Any], on_integers: str, on_floats: str, relation: str = "") -> None:
    def result(left: Any, right: Any) -> Any:
        kinds = {kind for kind in (left, right) if isinstance(kind, VectorType)}
        if len(kinds) != 1:
            return None
        return VectorType(types.boolean, kinds.pop().count) if relation else kinds.pop()

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = next(kind for kind in signature.args if isinstance(kind, VectorType))
        operands = [_broadcast(context, builder, *operand, kind) for operand in zip(args, signature.args)]
        floats = isinstance(kind.dtype, types.Float)
        instruction = getattr(builder, on_floats if floats else on_integers)
        if relation:
            return instruction(relation, *operands)
        return instruction(*operands, flags=["contract"] if floats else [])

    extending.type_callable(function)(lambda _: result)
    for pair in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        extending.lower_builtin(function, *pair)(emit)


for _name in ("add", "sub", "mul"):
    _define(getattr(operator, _name), _name, f"f{_name}")
    _define(getattr(operator, f"i{_name}"), _name, f"f{_name}")
for _name, _instruction in dict(lshift="shl", rshift="lshr", xor="xor", and_="and_", or_="or_").items():
    _define(getattr(operator, _name), _instruction, "")
_define(operator.lt, "icmp_unsigned", "fcmp_ordered", "<")
_define(operator.eq, "icmp_unsigned", "fcmp_ordered", "==")


def _place(builder: Any, vector_type: Any, start: Any, index: Any = None) -> Any:
    first = builder.inttoptr(start, vector_type.element.as_pointer())
    return builder.bitcast(first if index is None else builder.gep(first, [index]), vector_type.as_pointer())


def _emit_store(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    builder.store(args[-1], _place(builder, args[-1].type, *args[:-1]), align=1)
    return context.get_dummy_value()


@intrinsic
def load(_: Any, source: Any, dtype: Any, count: Any) -> Any:
    """`count` numbers, a constant, from an address."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    kind = VectorType(dtype.dtype, count.literal_value)
    return kind(types.int64, dtype, count), lambda context, builder, _, args: builder.load(
        _place(builder, context.get_value_type(kind), args[0]), align=1
    )


@intrinsic
def store(_: Any, destination: Any, vector: Any) -> Any:
    return types.void(types.int64, vector), _emit_store


@intrinsic
def load_vector(_: Any, row: Any, index: Any) -> Any:
    """The float64 numbers `index` to `index + 7` of the row at an address."""
    return _FLOATS(types.int64, types.int64), lambda context, builder, _, args: builder.load(
        _place(builder, context.get_value_type(_FLOATS), *args), align=1
    )


@intrinsic
def store_vector(_: Any, row: Any, index: Any, vector: Any) -> Any:
    """Write a vector where `load_vector` would read it."""
    return types.void(types.int64, types.int64, vector), _emit_store


@intrinsic
def zero_vector(_: Any) -> Any:
    """A vector of `VECTOR_WIDTH` zeros."""
    return _FLOATS(), lambda context, *_: context.get_value_type(_FLOATS)(None)


@intrinsic
def sum_vector(_: Any, vector: Any) -> Any:
    """The sum of eight float64 lanes, by halves."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = args[0]
        for half in (4, 2, 1):
            value = builder.fadd(value, _shuffle(builder, value, value, (k ^ half for k in range(8))))
        return builder.extract_element(value, _INDEX(0))

    return types.float64(_FLOATS), emit


@intrinsic
def bits(_: Any, mask: Any) -> Any:
    """A comparison as an integer, with bit k for lane k."""
    return types.int64(mask), lambda _, builder, __, args: builder.zext(
        builder.bitcast(args[0], ir.IntType(mask.count)), ir.IntType(64)
    )


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])
