"""LLVM's vector types in Numba, with Python's operators. LLVM maps them to whatever the processor has."""

import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from ppl.plugin import inline
from ppl.plugin.lowlevel import intrinsic

LANES = 32
_INDEX = ir.IntType(32)


class Lanes(types.Type):  # type: ignore[misc]
    """`count` numbers of one type. Integers are unsigned; a scalar operand takes the type of the lanes."""

    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"Lanes({dtype}, {count})")


@extending.register_model(Lanes)
class _Model(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager[lanes.dtype].get_value_type(), lanes.count))


def _spread(context: Any, builder: Any, value: Any, kind: Any, lanes: Lanes) -> Any:
    if isinstance(kind, Lanes):
        return value
    empty = context.get_value_type(lanes)(ir.Undefined)
    first = builder.insert_element(empty, context.cast(builder, value, kind, lanes.dtype), _INDEX(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(_INDEX, lanes.count)(None))


def _define(function: Callable[..., Any], on_integers: str, on_floats: str, relation: str = "") -> None:
    def result(left: Any, right: Any) -> Any:
        lanes = {kind for kind in (left, right) if isinstance(kind, Lanes)}
        if len(lanes) != 1:
            return None
        return Lanes(types.boolean, lanes.pop().count) if relation else lanes.pop()

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = next(kind for kind in signature.args if isinstance(kind, Lanes))
        operands = [_spread(context, builder, *operand, lanes) for operand in zip(args, signature.args)]
        floats = isinstance(lanes.dtype, types.Float)
        instruction = getattr(builder, on_floats if floats else on_integers)
        if relation:
            return instruction(relation, *operands)
        return instruction(*operands, flags=["contract"] if floats else [])

    extending.type_callable(function)(lambda _: result)
    for pair in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        extending.lower_builtin(function, *pair)(emit)


for _function, _name in ((operator.add, "add"), (operator.sub, "sub"), (operator.mul, "mul")):
    _define(_function, _name, f"f{_name}")
for _function, _name in ((operator.lshift, "shl"), (operator.rshift, "lshr"), (operator.xor, "xor")):
    _define(_function, _name, "")
_define(operator.and_, "and_", "")
_define(operator.or_, "or_", "")
_define(operator.lt, "icmp_unsigned", "fcmp_ordered", "<")
_define(operator.eq, "icmp_unsigned", "fcmp_ordered", "==")


@intrinsic
def load(_: Any, source: Any, dtype: Any, count: Any) -> Any:
    """`count` numbers, a constant, from an address of any alignment."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    lanes = Lanes(dtype.dtype, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], context.get_value_type(lanes).as_pointer()), align=1)

    return lanes(types.int64, dtype, count), emit


@intrinsic
def store(_: Any, destination: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[1], builder.inttoptr(args[0], args[1].type.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(types.int64, lanes), emit


@intrinsic
def prefetch(_: Any, source: Any) -> Any:
    """Ask for the cache line at an address, which need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = builder.inttoptr(args[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [place, _INDEX(0), _INDEX(3), _INDEX(1)])
        return context.get_dummy_value()

    return types.void(types.int64), emit


def _masked(builder: Any, name: str, args: Any, value: Any) -> Any:
    """A masked load or store of those of the 64 bytes from `start` that lie inside the array."""
    base, start, size = args[:3]
    block, flags, word = ir.VectorType(ir.IntType(8), 64), ir.VectorType(ir.IntType(1), 64), start.type
    before, after = builder.neg(start), builder.sub(builder.add(start, word(64)), size)
    before, after = (
        builder.select(builder.icmp_signed(">", k, word(0)), k, word(0)) for k in (before, after)
    )
    mask = builder.bitcast(builder.and_(builder.shl(word(-1), before), builder.lshr(word(-1), after)), flags)
    place = [builder.inttoptr(builder.add(base, start), block.as_pointer()), _INDEX(1), mask]
    operands = [*place, block(None)] if value is None else [builder.bitcast(value, block), *place]
    return _call(builder, f"llvm.masked.{name}.v64i8.p0", block if value is None else ir.VoidType(), operands)


def _call(builder: Any, name: str, result: Any, operands: Any) -> Any:
    prototype = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, prototype, name), operands)


@intrinsic
def _load_part(_: Any, base: Any, start: Any, size: Any) -> Any:
    lanes = Lanes(types.uint16, LANES)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(_masked(builder, "load", args, None), context.get_value_type(lanes))

    return lanes(types.int64, types.int64, types.int64), emit


@intrinsic
def _store_part(_: Any, base: Any, start: Any, size: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _masked(builder, "store", args, args[3])
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, lanes), emit


@inline
def load_pairs(base: int, start: Any, size: int, careful: bool) -> Any:
    """64 bytes of an array of `size`, two to a lane. One at least must be inside; the rest read as zero."""
    if not careful or 0 <= start <= size - 2 * LANES:
        return load(base + start, np.uint16, LANES)
    return _load_part(base, start, size)


@inline
def store_pairs(base: int, start: Any, size: int, pairs: Any) -> None:
    if start <= size - 2 * LANES:
        store(base + start, pairs)
    else:
        _store_part(base, start, size, pairs)


@intrinsic
def reinterpret(_: Any, lanes: Any, dtype: Any) -> Any:
    """The same bits as another type."""
    result = Lanes(dtype.dtype, lanes.count * lanes.dtype.bitwidth // dtype.dtype.bitwidth)
    return result(lanes, dtype), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


@intrinsic
def ones(_: Any, mask: Any) -> Any:
    """1 where a comparison holds and 0 elsewhere, as uint16."""
    result = Lanes(types.uint16, mask.count)
    return result(mask), lambda context, builder, _, args: builder.zext(
        args[0], context.get_value_type(result)
    )


@intrinsic
def bits(_: Any, mask: Any) -> Any:
    """A comparison as an integer, with bit k for lane k."""
    return types.int64(mask), lambda _, builder, __, args: builder.zext(
        builder.bitcast(args[0], ir.IntType(mask.count)), ir.IntType(64)
    )


@intrinsic
def where(_: Any, mask: Any, lanes: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(args[0], args[1], _spread(context, builder, args[2], signature.args[2], lanes))

    return lanes(mask, lanes, otherwise), emit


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
        for lane in map(_INDEX, range(LANES)):
            found = builder.extract_element(args[0], builder.extract_element(args[1], lane))
            result = builder.insert_element(result, found, lane)
        return result

    return table(table, index), emit


def _look_up_by_bytes(builder: Any, table: Any, index: Any) -> Any:
    """AVX2 looks 32 bytes up in a table of 16, and gives zero for a place from 128: try each quarter."""

    def pick(left: Any, right: Any, places: Iterable[int]) -> Any:
        chosen = list(places)
        return builder.shuffle_vector(left, right, ir.VectorType(_INDEX, len(chosen))(chosen))

    half, whole = ir.VectorType(ir.IntType(8), 32), ir.VectorType(ir.IntType(8), 64)
    places = builder.add(builder.mul(index, index.type(0x0202)), index.type(0x0100))
    table, places, halves = builder.bitcast(table, whole), builder.bitcast(places, whole), [half(0), half(0)]
    for side, start in itertools.product(range(2), range(0, 64, 16)):
        wanted = builder.xor(pick(places, places, range(32 * side, 32 * side + 32)), half(start))
        quarter = pick(table, table, [*range(start, start + 16)] * 2)
        found = _call(builder, "llvm.x86.avx2.pshuf.b", half, [quarter, builder.add(wanted, half(0x70))])
        halves[side] = builder.or_(halves[side], found)
    return builder.bitcast(pick(halves[0], halves[1], range(64)), index.type)


@inline
def exp_of_negative(x: Any) -> Any:
    """exp(x) for x <= 0, to rounding; about 1e-308 for anything below -708."""
    x = where(-708.0 < x, x, -708.0)  # noqa: SIM300
    shifted = x * 1.4426950408889634 + 1.5 * 2.0**52  # The low bits now hold the nearest power of two.
    power = shifted - 1.5 * 2.0**52
    rest = x - power * 0.693145751953125 - power * 1.4286068203094173e-06
    square = rest * rest
    even, odd = square * _TAYLOR[12] + _TAYLOR[10], square * _TAYLOR[11] + _TAYLOR[9]
    for term in range(8, 0, -2):  # Two short chains of dependent steps run faster than one long one.
        even, odd = even * square + _TAYLOR[term], odd * square + _TAYLOR[term - 1]
    series = even * square + odd * rest + 1.0
    return reinterpret(reinterpret(series, np.uint64) + (reinterpret(shifted, np.uint64) << 52), np.float64)


_TAYLOR = 1 / np.cumprod([1.0, *range(1, 13)])


@intrinsic
def load_streams(_: Any, source: Any, count: Any) -> Any:
    """`count` streams, a constant, from four times as many random words."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    streams = types.UniTuple(Lanes(types.uint64, count.literal_value), 4)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], context.get_value_type(streams).as_pointer()), align=8)

    return streams(types.int64, count), emit


@inline
def next_bits(streams: Any) -> tuple[Any, Any]:
    """A step of xoshiro256++ in every lane: the random words, and the streams to use next."""
    a, b, c, d = streams
    total, mixed = a + d, b ^ d
    after = a ^ mixed, a ^ b ^ c, a ^ c ^ (b << 17), (mixed << 45) | (mixed >> 19)
    return ((total << 23) | (total >> 41)) + a, after
