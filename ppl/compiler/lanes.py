"""Vectors of bytes and of float32 for a `Builder`: rearranging them, and looking them up in small tables.

LLVM has no portable name for a shuffle by variable indices, so `look_up_bytes` and `look_up_floats` name each
processor's own. Every other processor gets plain loads, with the same results.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ppl.compiler import machine
from ppl.compiler.builder import Builder, Value, vector_type

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64}
_BYTE_SHUFFLES = (
    ("+avx512bw", 64, "llvm.x86.avx512.pshuf.b.512"),
    ("+avx2", 32, "llvm.x86.avx2.pshuf.b"),
    ("+ssse3", 16, "llvm.x86.ssse3.pshuf.b.128"),
)
PAIRS = np.arange(0, 64, 2).reshape(2, 2, 8).swapaxes(0, 1).ravel()
"""The first bytes of the 32 pairs in 64 bytes, in the order in which x86 and Arm narrow two vectors to one."""
WIDENED = np.arange(32).reshape(8, 4).T.ravel()
"""The order in which 32 bytes are `widened`: the first byte of each 32-bit word, then the second, and so on."""


def _has(feature: str) -> bool:
    return feature in machine.FEATURES.split(",")


def reinterpret(vector: Value, kind: str) -> Value:
    """The same bits as lanes of another kind."""
    lanes = vector.lanes * _BITS[vector.kind] // _BITS[kind]
    return vector.builder.emit(kind, lanes, f"bitcast {vector} to {vector_type(kind, lanes)}")


def resized(vector: Value, kind: str) -> Value:
    """Unsigned integers as wider or narrower ones."""
    if vector.kind == kind:
        return vector
    return vector.cast("zext" if _BITS[kind] > _BITS[vector.kind] else "trunc", kind)


def widened(vector: Value, clean: bool = True) -> Value:
    """32 bytes as int32, by shifts, which are cheaper than shuffles. Unless `clean`, higher bits are left in."""
    words = reinterpret(vector, "i32").shuffle((WIDENED // 4).tolist()) >> _byte_shifts(vector.builder)
    return words & 255 if clean else words


def narrowed(vector: Value) -> Value:
    """The inverse of `widened`."""
    return reinterpret(
        functools.reduce(operator.or_, (vector << _byte_shifts(vector.builder)).parts(8)), "i8"
    )


def _byte_shifts(builder: Builder) -> Value:
    return Value(builder, "i32", 32, f"<{', '.join(f'i32 {8 * (byte % 4)}' for byte in WIDENED)}>")


def joined(parts: Sequence[Value]) -> Value:
    """Vectors of one length, end to end. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    a, b = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    order = ", ".join(f"i32 {lane}" for lane in range(2 * a.lanes))
    return a.builder.emit(a.kind, 2 * a.lanes, f"shufflevector {a}, {b}, <{2 * a.lanes} x i32> <{order}>")


def byte_constants(builder: Builder, numbers: Sequence[int]) -> list[Value]:
    """A table for `look_up_bytes`, as part of the code."""
    padded = [*numbers, *[0] * (-len(numbers) % 16)]
    rows = (", ".join(f"i8 {number}" for number in padded[k : k + 16]) for k in range(0, len(padded), 16))
    return [Value(builder, "i8", 16, f"<{row}>") for row in rows]


def look_up_bytes(table: Sequence[Value], index: Value) -> Value:
    """`table[index]` in each lane, for a table in rows of 16 bytes. An index past its end gives any number."""
    low = index & 15 if len(table) > 1 else index
    found = _shuffled(table[0], low)
    for k, row in enumerate(table[1:], 1):
        beyond = index > 16 * k - 1 if len(table) <= 8 else (index ^ 128) > 16 * k - 129
        found = beyond.choose(_shuffled(row, low), found)
    return found


def _shuffled(row: Value, index: Value) -> Value:
    builder = row.builder
    for feature, width, name in _BYTE_SHUFFLES:
        if _has(feature) and width <= index.lanes:
            repeated = row.shuffle([*range(16)] * (width // 16))
            return joined([builder.call(name, "i8", width, repeated, part) for part in index.parts(width)])
    if machine.ARM:
        name = "llvm.aarch64.neon.tbl1.v16i8"
        return joined([builder.call(name, "i8", 16, row, part) for part in index.parts(16)])
    places = resized(index & 15, "i32")
    picked = [builder.emit("i8", 1, f"extractelement {row}, {places.lane(k)}") for k in range(index.lanes)]
    return builder.pack(picked, index.lanes)


def one_of_each_pair(vector: Value, chosen: Value) -> Value:
    """From each of the `PAIRS`, the byte at which `chosen` is 1 rather than 0. If there is none, 0."""
    builder = vector.builder
    if _has("+avx2"):
        halves = zip(vector.parts(32), chosen.parts(32))
        wide = (builder.call("llvm.x86.avx2.pmadd.ub.sw", "i16", 16, *half) for half in halves)
        return builder.call("llvm.x86.avx2.packuswb", "i8", 32, *wide)
    products = vector * chosen
    return products.shuffle(PAIRS.tolist()) + products.shuffle((PAIRS + 1).tolist())


def byte_sums(vector: Value) -> Value:
    """Four int64 that add up to the sum of a multiple of 32 unsigned bytes."""
    builder = vector.builder
    if _has("+avx2"):
        first, *others = (
            builder.call("llvm.x86.avx2.psad.bw", "i64", 4, part, part.like(0)) for part in vector.parts(32)
        )
        return sum(others, first)
    wide = resized(vector, "i32")
    total = resized(builder.call(f"llvm.vector.reduce.add.{wide.suffix}", "i32", 1, wide), "i64")
    return builder.pack([total, *[total.like(0)] * 3], 4)


def look_up_floats(table: Value, size: int, index: Value) -> Value | None:
    """`table[widened(index)]` for `size` float32 at a pointer, with 16 there to read. None if a `gather` is better."""
    builder = table.builder

    def permuted(name: str, row: Value) -> Value:
        parts = widened(index, clean=False).parts(row.lanes)  # These instructions read only the lowest bits.
        return joined([builder.call(name, "float", row.lanes, row, part) for part in parts])

    if 2 <= size <= 16 and _has("+avx512f"):
        return permuted("llvm.x86.avx512.permvar.sf.512", table.load("float", 16))
    if 2 <= size <= 4 and _has("+avx2"):
        return permuted("llvm.x86.avx.vpermilvar.ps.256", table.load("float", 4).shuffle([0, 1, 2, 3] * 2))
    if 2 <= size <= 16 and _has("+avx2"):
        rows = (table.at(k, "float").load("float", 8) for k in range(0, size, 8))
        low, *high = (permuted("llvm.x86.avx2.permps", row) for row in rows)
        return (widened(index) > 7).choose(high[0], low) if high else low
    if size <= 4:
        return selected([table.at(k, "float").load("float").splat(32) for k in range(size)], widened(index))
    return None


def selected(options: Sequence[Value], index: Value) -> Value:
    """`options[index]` in each lane, by comparisons."""
    return functools.reduce(
        lambda found, k: index.equals(k).choose(options[k], found), range(1, len(options)), options[0]
    )


def gather(table: Value, kind: str, places: Value, place_kind: str, lanes: Sequence[int]) -> Value:
    """`table[places[k]]` for each k in `lanes`."""
    picked = [
        table.at(resized(_load_alone(places, lane, place_kind), "i64"), kind).load(kind) for lane in lanes
    ]
    return table.builder.pack(picked, len(lanes))


def gather_bytes(table: Value, step: int, places: Value, count: int) -> list[Value]:
    """For each k below `count`, `table[step * places[lane] + k]` in 32 lanes. The places are uint16.

    Each lane loads 16 bytes, and four rounds of interleaving transpose them.
    """
    starts = (resized(_load_alone(places, lane, "i16"), "i64") * step for lane in range(32))
    rows = [table.at(start, "i8").load("i8", 16) for start in starts]
    groups = [[joined([rows[lane], rows[lane + 16]]) for lane in range(16)]]
    for kind in ("i8", "i16", "i32", "i64"):
        groups = [
            [interleaved(a, b, kind, half) for a, b in zip(group[::2], group[1::2])]
            for group in groups
            for half in (0, 1)
        ]
    return [vector for (vector,) in groups[:count]]


def interleaved(a: Value, b: Value, kind: str, half: int) -> Value:
    """Two vectors of bytes, merged: each 16 bytes take numbers of some kind in turn from one `half` of their 16."""
    both = joined([reinterpret(a, kind), reinterpret(b, kind)])
    order = np.arange(both.lanes).reshape(2, a.lanes // 16, 2, -1)[:, :, half].transpose(1, 2, 0)
    return reinterpret(both.shuffle(order.ravel().tolist()), "i8")


def _load_alone(array: Value, index: int, kind: str) -> Value:
    """To read an index from memory is faster than to take it out of the vector that was stored there."""
    return array.builder.emit(kind, 1, f"load volatile {kind}, {array.at(index, kind)}")


def first_of(
    cases: Sequence[tuple[Value | None, Callable[[], list[Value]]]], builder: Builder
) -> list[Value]:
    """The results of the first case whose condition holds. The last has no condition."""
    results, ends = [], []
    for condition, write in cases:
        start = builder.block
        if condition is not None:
            head = builder.block = builder.new_block()
        results.append(write())
        ends.append(builder.block)
        builder.block = builder.new_block()
        if condition is not None:
            start.end = f"br {condition}, label %{head.label}, label %{builder.block.label}"
    for end in ends:
        end.end = f"br label %{builder.block.label}"
    merged = []
    for values in zip(*results):
        sources = ", ".join(f"[{value.name}, %{end.label}]" for value, end in zip(values, ends))
        merged.append(builder.emit(values[0].kind, values[0].lanes, f"phi {values[0].type} {sources}"))
    return merged
