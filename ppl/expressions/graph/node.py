"""The expression graph: one interned node type, its leaves, and iterative walks over it."""

import functools
import math
import threading
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from ppl.native.memory import Array, aligned_copy

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = Literal["float", "int", "bool"]
"""What a node's values mean. All are held as float64, a condition as 0 or 1."""


class Op:
    """What a node computes. Subclasses are hashable, and equal when they compute the same."""

    differentiable = True
    bilinear = False
    """Whether each element is a sum of products of an element of each of its two arguments."""
    python = False
    """Whether computing it calls a Python function of the user's."""

    def evaluate(self, node: "Node", *values: Any) -> Array:
        """The value by NumPy. Each array has a leading batch axis, of length 1 where it is shared."""
        raise NotImplementedError

    def adjoint(self, node: "Node", adjoint: "Node", index: int) -> "Node | None":
        """What the node's adjoint contributes to that of `node.args[index]`, or None for nothing."""
        raise NotImplementedError(f"{self} has no gradient.")

    def cost(self, node: "Node") -> float:
        """Roughly how many multiply-adds of one vector lane it takes. A scalar one counts as 8."""
        return 16.0 * (node.size + sum(arg.size for arg in node.args))

    def rebuild(self, node: "Node", args: Sequence["Node"]) -> "Node":
        """The same operation on other arguments of the same shapes, simplified."""
        return folded(Node(self, args, node.shape, node.dtype))


class Node:
    """An operation on earlier nodes. Equal expressions are one object, so nodes compare by identity."""

    __slots__ = ("__weakref__", "args", "constant", "dtype", "op", "shape", "size")
    op: Op
    args: tuple["Node", ...]
    shape: Shape
    size: int
    dtype: DType
    constant: bool  # Whether it depends on no Input.

    def __new__(cls, op: Op, args: Sequence["Node"], shape: Shape, dtype: DType) -> "Node":
        key = (op, tuple(args), shape, dtype)
        with _interning:
            node = _interned.get(key)
            if node is None:
                node = _interned[key] = super().__new__(cls)
                node.op, node.args, node.shape, node.dtype = key
                node.size = math.prod(shape)
                node.constant = not isinstance(op, Input) and all(arg.constant for arg in args)
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle `walk(nodes)` ahead of the nodes themselves, and pickle's recursion stays shallow."""
        return Node, (self.op, self.args, self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"Node({self.op}, {len(self.args)} args, {self.shape}, {self.dtype})"


_interned: "weakref.WeakValueDictionary[Any, Node]" = weakref.WeakValueDictionary()
_interning = threading.RLock()


@dataclass(frozen=True)
class Input(Op):
    """A value given from outside: a variable of the model, a temperature, a loop's carry."""

    name: str
    bounds: tuple[float, float] = (-math.inf, math.inf)
    codes: bool = False  # Whether compiled code finds it as bytes, not as float64.
    raw: bool = False  # Whether it is a variable as samplers hold it, not as the user declared it.


class Const(Op):
    """Data, compared by their bits. Holds its own read-only copy."""

    def __init__(self, value: Array, copy: bool = True) -> None:
        if copy:
            value = aligned_copy(value, np.float64) if value.size > 8 else np.array(value, float, order="C")
        self.value = value
        self.value.flags.writeable = False
        self._hash = zlib.crc32(self.value.data)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Const) or self._hash != other._hash:
            return False
        if self.value.size <= 8:
            return self.value.tobytes() == other.value.tobytes()
        return bool(np.array_equal(self.value.view(np.int64), other.value.view(np.int64)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Const, (self.value,)

    def __repr__(self) -> str:
        return f"Const({self.value if self.value.size == 1 else self.value.shape})"

    def evaluate(self, node: Node, *values: Any) -> Array:
        return self.value[None]


def const(value: Any, dtype: DType | None = None) -> Node:
    """A node for numbers that are known to be clean; `tensor.as_node` takes the user's."""
    if type(value) in (float, int):
        return _number(value, math.copysign(1.0, value), dtype)
    array = np.asarray(value)
    kinds: dict[str, DType] = {"b": "bool", "i": "int", "u": "int"}
    return Node(Const(array), (), array.shape, dtype or kinds.get(array.dtype.kind, "float"))


@functools.lru_cache(maxsize=256, typed=True)
def _number(value: float, _sign: float, dtype: DType | None) -> Node:
    """A few numbers make up most constants of any graph. The sign keeps -0.0 apart from 0.0."""
    return const(np.asarray(value), dtype)


def placeholder(
    name: str,
    shape: Shape = (),
    dtype: DType = "float",
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> Node:
    return Node(Input(name, bounds), (), shape, dtype)


def value_of(node: Node) -> Array:
    """The value of a constant node."""
    return node.op.value if isinstance(node.op, Const) else evaluate([node], {})[0]


def is_number(node: Node, number: float) -> bool:
    """Whether the node is this scalar constant."""
    return isinstance(node.op, Const) and not node.shape and float(node.op.value) == number


def is_coded(node: Node) -> bool:
    """Whether the node is an Input that is held as bytes."""
    return isinstance(node.op, Input) and node.op.codes


def folded(node: Node) -> Node:
    """The node, or its value where that is known: whatever depends only on data is computed once.

    So is an array with no elements, and no operation needs a case for one.
    """
    if not node.size:
        return const(np.zeros(node.shape), node.dtype)
    if not (node.constant and node.args):
        return node
    with np.errstate(all="ignore"):
        return const(node.op.evaluate(node, *[value_of(arg)[None] for arg in node.args])[0, ...], node.dtype)


def walk(roots: Iterable[Node], stop: Container[Node] = ()) -> list[Node]:
    """Every node that the roots depend on, arguments first. Nodes in `stop` are neither listed nor entered."""
    order: list[Node] = []
    seen: set[Node] = set()
    parents: list[Node] = []
    pending = [iter(list(roots))]  # The roots that are left, and then each parent's arguments.
    while pending:
        for node in pending[-1]:
            if node not in seen and node not in stop:
                seen.add(node)
                if node.args:
                    parents.append(node)
                    pending.append(iter(node.args))
                    break
                order.append(node)
        else:
            pending.pop()
            if parents:
                order.append(parents.pop())
    return order


def inputs_of(roots: Iterable[Node]) -> list[Node]:
    return [node for node in walk(roots) if isinstance(node.op, Input)]


def calls_python(roots: Iterable[Node]) -> bool:
    return any(node.op.python for node in walk(roots))


def input_names(roots: Iterable[Node]) -> list[str]:
    return [node.op.name for node in walk(roots) if isinstance(node.op, Input)]


def dependents(order: Iterable[Node], sources: Iterable[Node]) -> set[Node]:
    """The sources, and those nodes of a walk that depend on them."""
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def substitute(
    roots: Sequence[Node], replacements: Mapping[Node, Node], rule: Callable[[Node], Node] | None = None
) -> list[Node]:
    """The roots with some nodes replaced by others of the same shape, and `rule` applied to all the rest."""
    new: dict[Node, Node] = {}
    for node in walk(roots, replacements):
        args = tuple([new.get(arg) or replacements[arg] for arg in node.args])
        rebuilt = node if args == node.args else node.op.rebuild(node, args)
        new[node] = rule(rebuilt) if rule else rebuilt
    return [new.get(root) or replacements[root] for root in roots]


def evaluate(roots: Sequence[Node], inputs: Mapping[Node, Any], batched: bool = False) -> list[Array]:
    """The roots' values by plain NumPy: the oracle for compiled code.

    If `batched`, each input and result has a leading axis, whose length is the batch's or 1.
    """
    order = walk(roots, inputs)
    used = {*roots, *(arg for node in order for arg in node.args)}
    values = {node: inputs[node] for node in used if node in inputs}
    if not batched:
        values = {node: np.asarray(value, float)[None] for node, value in values.items()}
    last_use: dict[Node, Node | None] = {arg: node for node in order for arg in node.args}
    last_use.update(dict.fromkeys(roots))
    with np.errstate(all="ignore"):
        for node in order:
            if isinstance(node.op, Input):
                raise ValueError(f"No value was given for {node.op.name!r}.")
            values[node] = node.op.evaluate(node, *[values[arg] for arg in node.args])
            for arg in node.args:
                if last_use[arg] is node:
                    values.pop(arg, None)
    return [values[root] if batched else values[root][0, ...] for root in roots]
