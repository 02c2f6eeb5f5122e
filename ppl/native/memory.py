"""Raw addresses: aligned arrays on the Python side, loads and calls on the compiled side."""

import ctypes
import math
from typing import Annotated, Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import DTypeLike, NDArray

from ppl.native.jit import intrinsic

Array = NDArray[Any]
CACHE_LINE = 64
Floats: TypeAlias = Annotated[Any, types.CPointer(types.float64)]
"""A pointer, in the annotations of a C function."""


def address_of(array: Array) -> int:
    """The address of an array's first element."""
    if array.size and array.flags.carray:  # Several times faster than `.ctypes`.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type, unused-ignore]
    return int(array.ctypes.data)


def aligned(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    """Zeros that start on a cache line and share none with another array, which avoids false sharing."""
    size = (math.prod(shape) if isinstance(shape, tuple) else shape) * np.dtype(dtype).itemsize
    block = np.zeros(size + 2 * CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % CACHE_LINE)


def aligned_copy(array: Array, dtype: DTypeLike | None = None) -> Array:
    """A C-ordered copy whose address suits vector loads."""
    copy = aligned(array.shape, dtype or array.dtype)
    copy[...] = array
    return copy


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """`pointer(address, np.float64)[i]` reads or writes the i-th number at an address."""
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


def _word(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.Array):
        value = context.make_array(kind)(context, builder, value).data
    if isinstance(value.type, ir.PointerType):
        return builder.ptrtoint(value, ir.IntType(64))
    return context.cast(builder, value, kind, types.int64)


@intrinsic
def address(_: Any, value: Any) -> Any:
    """The address of an array, a pointer, a record or a handle, in compiled code."""
    return types.int64(value), lambda context, builder, _, args: _word(context, builder, value, args[0])


@intrinsic
def call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address. Its arguments, in a tuple, are integers or pointers."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        words = [_word(context, builder, kind, value) for kind, value in zip(arguments, values)]
        prototype = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * len(words))
        return builder.call(builder.inttoptr(args[0], prototype.as_pointer()), words)

    return types.int64(types.int64, arguments), emit


@intrinsic
def call_fortran(_: Any, function: Any, arguments: Any) -> Any:
    """Call LAPACK or BLAS, which take numbers by reference. A last argument `info` is added, and returned."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [*cgutils.unpack_tuple(builder, args[1]), ir.IntType(64)(0)]
        cells = [
            v if isinstance(v.type, ir.PointerType) else cgutils.alloca_once_value(builder, v) for v in values
        ]
        prototype = ir.FunctionType(ir.VoidType(), [cell.type for cell in cells])
        builder.call(builder.inttoptr(args[0], prototype.as_pointer()), cells)
        return builder.load(cells[-1])

    return types.int64(types.int64, arguments), emit


@intrinsic
def copy_bytes(_: Any, destination: Any, source: Any, count: Any) -> Any:
    """`memcpy` between two addresses."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, start = (builder.inttoptr(word, cgutils.voidptr_t) for word in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), emit
