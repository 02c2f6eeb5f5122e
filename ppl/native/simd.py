"""LLVM's vector types in Numba, with Python's operators. LLVM maps them to whatever the processor has.

They serve loops that LLVM's own vectoriser misses, or that are too short for it to pay. A vector has the same
number of lanes on every processor. Memory is given by its address, and needs no alignment.
"""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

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


def _call(builder: Any, name: str, result: Any, operands: Any) -> Any:
    prototype = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), operands)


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
    return types.void(types.int64, types.int64, vector), _emit_store


@intrinsic
def zero_vector(_: Any) -> Any:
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
def prefetch(_: Any, source: Any) -> Any:
    """Ask for the cache line at an address, which need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = builder.inttoptr(args[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [place, _INDEX(0), _INDEX(3), _INDEX(1)])
        return context.get_dummy_value()

    return types.void(types.int64), emit


_BYTES = ir.VectorType(ir.IntType(8), 64)


def _masked_place(builder: Any, base: Any, start: Any, size: Any) -> list[Any]:
    """The address, alignment and mask for those of the 64 bytes from `start` that lie inside the array."""
    word = start.type
    before, after = (
        builder.select(builder.icmp_signed(">", excess, word(0)), excess, word(0))
        for excess in (builder.neg(start), builder.sub(builder.add(start, word(64)), size))
    )
    inside = builder.and_(builder.shl(word(-1), before), builder.lshr(word(-1), after))
    mask = builder.bitcast(inside, ir.VectorType(ir.IntType(1), 64))
    return [_place(builder, _BYTES, base, start), _INDEX(1), mask]


@intrinsic
def load_masked(_: Any, base: Any, start: Any, size: Any) -> Any:
    """64 bytes from `start` of an array of `size` bytes. One at least must be inside; the rest read as zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [*_masked_place(builder, *args), _BYTES(None)]
        return _call(builder, "llvm.masked.load.v64i8.p0", _BYTES, operands)

    return VectorType(types.uint8, 64)(types.int64, types.int64, types.int64), emit


@intrinsic
def store_masked(_: Any, base: Any, start: Any, size: Any, vector: Any) -> Any:
    """Store those of a vector's 64 bytes that fall inside the array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = [builder.bitcast(args[3], _BYTES), *_masked_place(builder, *args[:3])]
        _call(builder, "llvm.masked.store.v64i8.p0", ir.VoidType(), operands)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, vector), emit


def _emit_cast(instruction: str) -> Callable[..., Any]:
    return lambda context, builder, signature, args: getattr(builder, instruction)(
        args[0], context.get_value_type(signature.return_type)
    )


@intrinsic
def reinterpret(_: Any, vector: Any, dtype: Any) -> Any:
    """The same bits as another type."""
    count = vector.count * vector.dtype.bitwidth // dtype.dtype.bitwidth
    return VectorType(dtype.dtype, count)(vector, dtype), _emit_cast("bitcast")


@intrinsic
def ones(_: Any, mask: Any) -> Any:
    """1 where a comparison holds and 0 elsewhere, as uint16."""
    return VectorType(types.uint16, mask.count)(mask), _emit_cast("zext")


@intrinsic
def bits(_: Any, mask: Any) -> Any:
    """A comparison as an integer, with bit k for lane k."""
    return types.int64(mask), lambda _, builder, __, args: builder.zext(
        builder.bitcast(args[0], ir.IntType(mask.count)), ir.IntType(64)
    )


@intrinsic
def count_ones(_: Any, word: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def where(_: Any, mask: Any, vector: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(*args[:2], _broadcast(context, builder, args[2], signature.args[2], vector))

    return vector(mask, vector, otherwise), emit


@intrinsic
def look_up(_: Any, table: Any, index: Any) -> Any:
    """`table[index]` in each of 32 lanes of 16 bits. LLVM has no portable name for this."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        features = context.codegen().magic_tuple()[2].split(",")
        if "+avx512bw" in features:
            return _call(builder, "llvm.x86.avx512.permvar.hi.512", args[0].type, args)
        if "+avx2" in features:
            return _look_up_by_bytes(builder, *args)
        result = args[0]
        for lane in map(_INDEX, range(table.count)):
            found = builder.extract_element(args[0], builder.extract_element(args[1], lane))
            result = builder.insert_element(result, found, lane)
        return result

    return table(table, index), emit


def _look_up_by_bytes(builder: Any, table: Any, index: Any) -> Any:
    """AVX2 looks 32 bytes up in a table of 16, and gives zero for an index from 128: try each quarter."""
    half = ir.VectorType(ir.IntType(8), 32)
    places = builder.add(builder.mul(index, index.type(0x0202)), index.type(0x0100))
    table, places, halves = builder.bitcast(table, _BYTES), builder.bitcast(places, _BYTES), [half(0)] * 2
    for side, start in itertools.product(range(2), range(0, 64, 16)):
        wanted = builder.xor(_shuffle(builder, places, places, range(32 * side, 32 * side + 32)), half(start))
        quarter = _shuffle(builder, table, table, [*range(start, start + 16)] * 2)
        found = _call(builder, "llvm.x86.avx2.pshuf.b", half, [quarter, builder.add(wanted, half(0x70))])
        halves[side] = builder.or_(halves[side], found)
    return builder.bitcast(_shuffle(builder, halves[0], halves[1], range(64)), index.type)
