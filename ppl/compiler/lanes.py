"""Vectors of bytes and of float32 for a `Builder`: rearranging them, and looking them up in small tables.

LLVM has no portable name for a shuffle by variable indices, so `look_up_bytes` and `look_up_floats` name each
processor's own. Every other processor gets plain loads, with the same results.
"""

import functools
from collections.abc import Callable, Sequence

from ppl.compiler import machine
from ppl.compiler.builder import Builder, Value, vector_type

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "float": 32, "double": 64}
_BYTE_SHUFFLES = (
    ("+avx512bw", 64, "llvm.x86.avx512.pshuf.b.512"),
    ("+avx2", 32, "llvm.x86.avx2.pshuf.b"),
    ("+ssse3", 16, "llvm.x86.ssse3.pshuf.b.128"),
)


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
    """`table[index]` for `size` float32 at a pointer, with 16 there to read. None if a `gather` is better."""
    builder = table.builder

    def permuted(name: str, row: Value) -> Value:
        return joined([builder.call(name, "float", row.lanes, row, part) for part in index.parts(row.lanes)])

    if 2 <= size <= 16 and _has("+avx512f"):
        return permuted("llvm.x86.avx512.permvar.sf.512", table.load("float", 16))
    if 2 <= size <= 4 and _has("+avx2"):
        return permuted("llvm.x86.avx.vpermilvar.ps.256", table.load("float", 4).shuffle([0, 1, 2, 3] * 2))
    if 2 <= size <= 16 and _has("+avx2"):
        rows = (table.at(k, "float").load("float", 8) for k in range(0, size, 8))
        low, *high = (permuted("llvm.x86.avx2.permps", row) for row in rows)
        return (index > 7).choose(high[0], low) if high else low
    if size <= 4:
        return selected([table.at(k, "float").load("float").splat(index.lanes) for k in range(size)], index)
    return None


def selected(options: Sequence[Value], index: Value) -> Value:
    """`options[index]` in each lane, by comparisons."""
    return functools.reduce(
        lambda found, k: index.equals(k).choose(options[k], found), range(1, len(options)), options[0]
    )


def gather(table: Value, kind: str, places: Value, place_kind: str, lanes: int) -> Value:
    """`table[places[k]]` in lane k. To read each index from memory is faster than to take it out of a vector."""
    builder, picked = table.builder, []
    for lane in range(lanes):
        place = builder.emit(place_kind, 1, f"load volatile {place_kind}, {places.at(lane, place_kind)}")
        picked.append(table.at(resized(place, "i64"), kind).load(kind))
    return builder.pack(picked, lanes)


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
