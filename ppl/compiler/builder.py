"""Writing LLVM IR as text, which is many times faster than llvmlite's object model."""

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

Operand: TypeAlias = "Value | float"


def _operator(on_floats: str, on_integers: str = "", flipped: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        a, b = (self.like(other), self) if flipped else (self, self.like(other))
        instruction = on_floats if self.kind in ("double", "float") else on_integers
        kind = "i1" if "cmp" in instruction else self.kind
        return self.builder.emit(kind, self.lanes, f"{instruction} {a}, {b.name}")

    return apply


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A register or a constant, of one lane or many. Operators on it write instructions."""

    builder: "Builder"
    kind: str
    lanes: int
    name: str

    @property
    def type(self) -> str:
        return vector_type(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.builder.constant(other, self.kind, self.lanes)

    # `contract` allows fused multiply-adds, and is the only liberty taken with IEEE arithmetic.
    __add__ = __radd__ = _operator("fadd contract", "add")
    __mul__ = __rmul__ = _operator("fmul contract", "mul")
    __sub__, __rsub__ = _operator("fsub contract", "sub"), _operator("fsub contract", "sub", True)
    __truediv__, __rtruediv__ = _operator("fdiv"), _operator("fdiv", flipped=True)
    __lt__, __le__ = _operator("fcmp olt", "icmp slt"), _operator("fcmp ole", "icmp sle")
    __gt__, __ge__ = _operator("fcmp ogt", "icmp sgt"), _operator("fcmp oge", "icmp sge")
    equals, differs = _operator("fcmp oeq", "icmp eq"), _operator("fcmp une", "icmp ne")
    __and__, __or__, __xor__ = _operator("", "and"), _operator("", "or"), _operator("", "xor")
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")

    def __neg__(self) -> "Value":
        return self.builder.emit(self.kind, self.lanes, f"fneg {self}")

    def __abs__(self) -> "Value":
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        return self.builder.call(
            f"llvm.{name}.{self.suffix}", self.kind, self.lanes, self, *map(self.like, others)
        )

    @property
    def suffix(self) -> str:
        kind = {"double": "f64", "float": "f32"}.get(self.kind, self.kind)
        return kind if self.lanes == 1 else f"v{self.lanes}{kind}"

    def cast(self, instruction: str, kind: str) -> "Value":
        return self.builder.emit(kind, self.lanes, f"{instruction} {self} to {vector_type(kind, self.lanes)}")

    def choose(self, a: Operand, b: Operand) -> "Value":
        """`a` where this condition holds, else `b`."""
        model = next(
            (v for v in (a, b) if isinstance(v, Value)), self.builder.constant(0, "double", self.lanes)
        )
        return self.builder.emit(model.kind, model.lanes, f"select {self}, {model.like(a)}, {model.like(b)}")

    def lane(self, index: int) -> "Value":
        return (
            self
            if self.lanes == 1
            else self.builder.emit(self.kind, 1, f"extractelement {self}, i32 {index}")
        )

    def shuffle(self, lanes: Sequence[int]) -> "Value":
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.builder.emit(self.kind, len(lanes), f"shufflevector {self}, {self.type} poison, {order}")

    def splat(self, lanes: int) -> "Value":
        return self if lanes == 1 else self.builder.pack([self], lanes).shuffle([0] * lanes)

    def parts(self, lanes: int) -> list["Value"]:
        """The vector cut into shorter ones."""
        return [self.shuffle(range(k, k + lanes)) for k in range(0, self.lanes, lanes)]

    def total(self) -> "Value":
        """The sum of the lanes, by halves."""
        if self.lanes <= 2:
            return self if self.lanes == 1 else self.lane(0) + self.lane(1)
        low, high = self.parts(self.lanes // 2)
        return (low + high).total()

    def at(self, index: "Value | int", kind: str = "double") -> "Value":
        """This pointer, moved on by some elements."""
        offset = index if isinstance(index, Value) else f"i64 {index}"
        lanes = index.lanes if isinstance(index, Value) else 1
        return self.builder.emit("ptr", lanes, f"getelementptr {kind}, {self}, {offset}")

    def load(self, kind: str = "double", lanes: int = 1, mask: "Value | None" = None) -> "Value":
        """Consecutive elements, or one through each of a vector of pointers. Masked lanes are zero."""
        builder, zero = self.builder, self.builder.constant(0, kind, lanes)
        if mask is None:
            return builder.emit(kind, lanes, f"load {zero.type}, {self}, align {_ALIGNMENT[kind]}")
        name = f"load.{zero.suffix}.p0" if self.lanes == 1 else f"gather.{zero.suffix}.v{lanes}p0"
        return builder.call(f"llvm.masked.{name}", kind, lanes, self, builder.constant(1, "i32"), mask, zero)

    def store(self, value: "Value", mask: "Value | None" = None) -> None:
        if mask is None:
            self.builder.write(f"store {value}, {self}, align {_ALIGNMENT[value.kind]}")
        else:
            name = (
                f"store.{value.suffix}.p0" if self.lanes == 1 else f"scatter.{value.suffix}.v{value.lanes}p0"
            )
            self.builder.call(
                f"llvm.masked.{name}", "void", 1, value, self, self.builder.constant(8, "i32"), mask
            )


_ALIGNMENT = {"double": 8, "i64": 8, "ptr": 8, "float": 4, "i32": 4, "i16": 2, "i8": 1}


def vector_type(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


@dataclass
class Block:
    label: str
    lines: list[str] = field(default_factory=list)
    end: str = ""
    known: dict[str, Value] = field(default_factory=dict)  # Pure instructions already here, to reuse.


class Loop:
    """A loop that runs at least once. `before` is the block for what does not change in it."""

    def __init__(self, builder: "Builder") -> None:
        self.builder, self.before = builder, builder.block
        self.head = builder.block = builder.new_block()
        self.before.end = f"br label %{self.head.label}"
        self._carried: dict[Value, list[Value]] = {}
        self.index = self.carry(builder.constant(0, "i64"))

    def carry(self, start: Value) -> Value:
        """A value that `update` changes from one iteration to the next."""
        value = self.builder.fresh(start.kind, start.lanes)
        self._carried[value] = [start, value]
        return value

    def update(self, carried: Value, new: Value) -> Value:
        self._carried[carried][1] = new
        return new

    def close(self, count: Value, step: Value | int = 1) -> None:
        """End the body. It is repeated while the index is below `count`."""
        builder = self.builder
        again = self.update(self.index, self.index + step) < count
        last, builder.block = builder.block, builder.new_block()
        last.end = f"br {again}, label %{self.head.label}, label %{builder.block.label}"
        self.head.lines[:0] = [
            f"{value.name} = phi {value.type} [{start.name}, %{self.before.label}], [{new.name}, %{last.label}]"
            for value, (start, new) in self._carried.items()
        ]


class Builder:
    """One module's text, a function at a time."""

    def __init__(self) -> None:
        self.functions: list[str] = []
        self.declarations: dict[str, str] = {}
        self.begin()

    def begin(self) -> None:
        self.blocks: list[Block] = []
        self.count = 0
        self.block = self.new_block()

    def finish(self, header: str, ending: str) -> None:
        """Close the function that is being written, and begin another."""
        self.block.end = ending
        body = "\n".join(line for b in self.blocks for line in (f"{b.label}:", *b.lines, b.end))
        self.functions.append(f'define {header} nounwind "min-legal-vector-width"="512" {{\n{body}\n}}')
        self.begin()

    def text(self) -> str:
        rare = '!0 = !{!"branch_weights", i32 1, i32 2000}'
        return "\n".join([*self.declarations.values(), *self.functions, rare])

    def new_block(self) -> Block:
        self.blocks.append(Block(f"b{len(self.blocks)}"))
        return self.blocks[-1]

    @contextlib.contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Add straight-line code to the end of an earlier block."""
        current, self.block = self.block, block
        yield
        self.block = current

    def fresh(self, kind: str, lanes: int) -> Value:
        self.count += 1
        return Value(self, kind, lanes, f"%v{self.count}")

    def write(self, line: str) -> None:
        self.block.lines.append(line)

    def emit(self, kind: str, lanes: int, instruction: str) -> Value:
        value = self.block.known.get(instruction)
        if value is None:
            value = self.fresh(kind, lanes)
            self.write(f"{value.name} = {instruction}")
            if not instruction.startswith(("load", "call")):
                self.block.known[instruction] = value
        return value

    def constant(self, number: float, kind: str = "double", lanes: int = 1) -> Value:
        if kind == "float":  # LLVM wants it written as the double of the same value.
            (number,) = struct.unpack("f", struct.pack("f", number))
        text = "0x" + struct.pack(">d", number).hex() if kind in ("double", "float") else str(int(number))
        return Value(self, kind, lanes, text if lanes == 1 else f"splat ({kind} {text})")

    def iota(self, lanes: int) -> Value:
        return Value(self, "i64", lanes, f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>")

    def pack(self, values: Sequence[Value], lanes: int) -> Value:
        """A vector from its first lanes."""
        vector = values[0] if lanes == 1 else Value(self, values[0].kind, lanes, "poison")
        for lane, value in enumerate(values if lanes > 1 else ()):
            vector = self.emit(value.kind, lanes, f"insertelement {vector}, {value}, i32 {lane}")
        return vector

    def call(self, function: "str | Value", kind: str, lanes: int, *args: Value) -> Value:
        result = vector_type(kind, lanes)
        if isinstance(function, str) and function not in self.declarations:
            self.declarations[function] = f"declare {result} @{function}({', '.join(a.type for a in args)})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        instruction = f"call {result} {callee}({', '.join(map(str, args))})"
        if kind == "void":
            self.write(instruction)
            return self.constant(0)
        value = self.emit(kind, lanes, instruction)
        if callee.startswith("@llvm.") and "masked" not in callee:
            self.block.known[instruction] = value
        return value

    def rarely(self, condition: Value, action: Callable[[], Value], otherwise: Value) -> Value:
        """`action()` in the lanes where a condition holds. It runs only if that holds in any."""
        some = condition
        if condition.lanes > 1:
            some = self.call(f"llvm.vector.reduce.or.{condition.suffix}", "i1", 1, condition)
        start, taken = self.block, self.new_block()
        self.block = taken
        result = condition.choose(action(), otherwise)
        last, self.block = self.block, self.new_block()
        start.end = f"br {some}, label %{taken.label}, label %{self.block.label}, !prof !0"
        last.end = f"br label %{self.block.label}"
        sources = f"[{otherwise.name}, %{start.label}], [{result.name}, %{last.label}]"
        return self.emit(result.kind, result.lanes, f"phi {result.type} {sources}")

    def branch(self, condition: Value, rare: Callable[[], None], usual: Callable[[], None]) -> None:
        """Run `rare` if a condition holds, and else `usual`."""
        start, heads, tails = self.block, [], []
        for write in (rare, usual):
            self.block = self.new_block()
            heads.append(self.block.label)
            write()
            tails.append(self.block)
        self.block = self.new_block()
        start.end = f"br {condition}, label %{heads[0]}, label %{heads[1]}, !prof !0"
        for tail in tails:
            tail.end = f"br label %{self.block.label}"

    def by_lane(self, function: "str | Value", args: Sequence[Value], count: Value | None = None) -> Value:
        """Call a C function of doubles on the first `count` lanes (by default, all) in turn."""
        lanes = args[0].lanes
        if lanes == 1:
            return self.call(function, "double", 1, *args)
        loop = Loop(self)
        results = loop.carry(self.constant(0, "double", lanes))
        picked = [self.emit("double", 1, f"extractelement {arg}, {loop.index}") for arg in args]
        result = self.call(function, "double", 1, *picked)
        filled = loop.update(
            results, self.emit("double", lanes, f"insertelement {results}, {result}, {loop.index}")
        )
        loop.close(self.constant(lanes, "i64") if count is None else count.intrinsic("smin", lanes))
        return filled
