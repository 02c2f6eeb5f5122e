"""Moving elements about. Two operations, each the other's transpose, cover indexing, sums and products.

A placement is a linear map from the elements of a flat, C-ordered array. `Read` applies it;
`Accumulate` adds the transposes of several into zeros. A broadcast is a read with a stride of zero,
and a sum is an accumulation with one.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ppl.expressions.graph.node import Const, DType, Node, Op, Shape, const, folded, value_of
from ppl.native.memory import Array


@dataclass(frozen=True)
class Strided:
    """Element (i, j, ...) is at offset + i * strides[0] + j * strides[1] + ..."""

    offset: int
    strides: Shape

    def window(self, flat: Array, shape: Shape) -> Array:
        steps = (flat.strides[0], *(stride * flat.strides[1] for stride in self.strides))
        return as_strided(flat[:, self.offset :], (len(flat), *shape), steps)

    def read(self, flat: Array, shape: Shape) -> Array:
        return self.window(flat, shape)

    def add(self, flat: Array, values: Array) -> None:
        summed = tuple(axis for axis, stride in enumerate(self.strides, 1) if stride == 0)
        values = values.sum(summed, keepdims=True) if summed else values
        self.window(flat, values.shape[1:])[...] += values


@dataclass(frozen=True)
class Indexed:
    """Element i is at offset + key[i], where the key is a further argument."""

    offset: int = 0

    def read(self, flat: Array, shape: Shape, key: Array) -> Array:
        index = self._index(flat, key)
        taken = flat.take(index[0], axis=1) if len(key) == 1 else np.take_along_axis(flat, index, 1)
        return taken.reshape(len(taken), *shape)

    def add(self, flat: Array, values: Array, key: Array) -> None:
        index = self._index(flat, key) + flat.shape[1] * np.arange(len(flat))[:, None]
        weights = np.broadcast_to(values.reshape(len(values), -1), index.shape)
        flat += np.bincount(index.ravel(), weights.ravel(), flat.size).reshape(flat.shape)

    def _index(self, flat: Array, key: Array) -> Array:
        # A sampler may try a latent index outside its support, where the density is -inf whatever is read.
        return np.clip(key.reshape(len(key), -1).astype(np.intp) + self.offset, 0, flat.shape[1] - 1)


@dataclass(frozen=True)
class Matrix:
    """Element i is row i of the key, a constant matrix, times the elements from offset on."""

    offset: int = 0

    def read(self, flat: Array, shape: Shape, key: Array) -> Array:
        return np.asarray(flat[:, self.offset : self.offset + key.shape[2]] @ key[0].T)

    def add(self, flat: Array, values: Array, key: Array) -> None:
        flat[:, self.offset : self.offset + key.shape[2]] += values @ key[0]


Placement = Strided | Indexed | Matrix


class Deposit(NamedTuple):
    """Values to add into an array, and where."""

    placement: Placement
    values: Node
    key: tuple[Node, ...] = ()


@dataclass(frozen=True)
class Read(Op):
    """Arguments: the source, then the placement's key if it has one."""

    placement: Placement

    def evaluate(self, node: Node, *values: Any) -> Array:
        source, *key = values
        return self.placement.read(source.reshape(len(source), node.args[0].size), node.shape, *key)

    def adjoint(self, node: Node, adjoint: Node, index: int) -> Node | None:
        return accumulate(node.args[0].shape, [Deposit(self.placement, adjoint, node.args[1:])])

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return read(args[0], self.placement, node.shape, *args[1:])


@dataclass(frozen=True)
class Accumulate(Op):
    """Arguments: each deposit's values, each followed by its key if it has one."""

    placements: tuple[Placement, ...]

    def split(self, args: Iterable[Any]) -> list[Deposit]:
        rest = iter(args)
        return [
            Deposit(placement, next(rest), () if isinstance(placement, Strided) else (next(rest),))
            for placement in self.placements
        ]

    def evaluate(self, node: Node, *values: Any) -> Array:
        flat = np.zeros((max(map(len, values)), node.size))
        part: Any
        for part in self.split(values):
            part.placement.add(flat, part.values, *part.key)
        return flat.reshape(len(flat), *node.shape)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return accumulate(node.shape, self.split(args), node.dtype)


def deposits_of(node: Node) -> list[Deposit]:
    """The node as deposits into zeros of its own shape."""
    if isinstance(node.op, Accumulate):
        return node.op.split(node.args)
    return [Deposit(contiguous(node.shape), node)]


def contiguous(shape: Shape, offset: int = 0) -> Strided:
    return Strided(offset, tuple(0 if n == 1 else math.prod(shape[k + 1 :]) for k, n in enumerate(shape)))


def is_contiguous(placement: Placement, shape: Shape) -> bool:
    return placement == contiguous(shape, placement.offset)


def read(source: Node, placement: Placement, shape: Shape, *key: Node) -> Node:
    """`Read`, simplified: reads of reads are merged, and regular indices become strides."""
    if 0 in shape:
        return const(np.zeros(shape), source.dtype)
    if isinstance(placement, Indexed) and isinstance(key[0].op, Const):
        regular = _as_strided(key[0].op.value, placement.offset)
        placement, key = (regular, ()) if regular else (placement, key)
    if isinstance(placement, Strided):
        strides = tuple(0 if n == 1 else stride for n, stride in zip(shape, placement.strides))
        placement = Strided(placement.offset, strides)
        if shape == source.shape and placement == contiguous(shape):
            return source
    if isinstance(source.op, Read) and isinstance(inner := source.op.placement, Strided):
        if isinstance(placement, Strided):
            if merged := _compose(inner, source.shape, placement, shape):
                return read(source.args[0], merged, shape)
        elif is_contiguous(inner, source.shape) and key[0].constant:
            source, placement = source.args[0], replace(placement, offset=placement.offset + inner.offset)
    if isinstance(source.op, Accumulate) and (part := _stacked_part(source, placement, shape)):
        return part
    dtype: DType = "float" if isinstance(placement, Matrix) else source.dtype
    node = Node(Read(placement), (source, *key), shape, dtype)
    # A broadcast constant stays small.
    return node if isinstance(placement, Strided) and node.size > source.size else folded(node)


def accumulate(shape: Shape, deposits: Iterable[Deposit], dtype: DType = "float") -> Node:
    """`Accumulate`, simplified: an accumulation that is only copied here deposits here directly."""
    parts = []
    for placement, values, key in deposits:
        if isinstance(placement, Strided):
            strides = tuple(0 if n == 1 else stride for n, stride in zip(values.shape, placement.strides))
            placement = Strided(placement.offset, strides)
        if values.shape and isinstance(values.op, Accumulate) and is_contiguous(placement, values.shape):
            inner = deposits_of(values)
            if all(k.constant for part in inner for k in part.key):
                parts += [Deposit(replace(p, offset=p.offset + placement.offset), v, k) for p, v, k in inner]
                continue
        if values.size:
            parts.append(Deposit(placement, values, key))
    if not parts:
        return broadcast(const(0, dtype), shape)
    only = parts[0].values
    if len(parts) == 1 and parts[0].placement == contiguous(only.shape) and only.size == math.prod(shape):
        return reshape(only, shape)
    args = [node for part in parts for node in (part.values, *part.key)]
    return folded(Node(Accumulate(tuple(part.placement for part in parts)), args, shape, dtype))


def is_concatenation(node: Node) -> bool:
    """Whether an accumulation's deposits tile it, so that each element is written exactly once."""
    parts = sorted(deposits_of(node), key=lambda part: part.placement.offset)
    ends = [0, *itertools.accumulate(part.values.size for part in parts)]
    tiled = all(part.placement == contiguous(part.values.shape, at) for part, at in zip(parts, ends))
    return tiled and ends[-1] == node.size


def _stacked_part(source: Node, placement: Placement, shape: Shape) -> Node | None:
    """The deposit that a read takes back out of a short `np.stack`, along the first axis or the last."""
    if not isinstance(placement, Strided) or len(source.args) > 32:
        return None
    parts = deposits_of(source)
    columns = tuple(stride * len(parts) for stride in contiguous(shape).strides)
    interleaved = all(
        p.placement == Strided(k, columns) and p.values.shape == shape for k, p in enumerate(parts)
    )
    if interleaved or is_concatenation(source):
        return next((p.values for p in parts if (p.placement, p.values.shape) == (placement, shape)), None)
    return None


def _as_strided(index: Array, offset: int) -> Strided | None:
    """The strides that an index array follows, if it follows any without overlap."""
    first = int(index.flat[0])
    steps = contiguous(index.shape).strides
    strides = tuple(int(index.flat[step]) - first for step in steps)
    reach = 0
    for stride, n in sorted((abs(stride), n) for stride, n in zip(strides, index.shape) if stride):
        if stride <= reach:
            return None
        reach += stride * (n - 1)
    if index.flat[-1] != first + sum(stride * (n - 1) for stride, n in zip(strides, index.shape)):
        return None
    axes: Iterable[Array] = np.indices(index.shape, sparse=True)
    grid = first + sum(stride * axis for stride, axis in zip(strides, axes))
    return Strided(offset + first, strides) if np.array_equal(index, grid) else None


def _compose(inner: Strided, middle: Shape, outer: Strided, shape: Shape) -> Strided | None:
    """Two strided reads as one, unless a step of the outer carries from one axis of `middle` to the next."""
    if is_contiguous(inner, middle):
        return Strided(inner.offset + outer.offset, outer.strides)
    start = np.array(np.unravel_index(outer.offset, middle))
    moves = np.array([np.unravel_index(outer.offset + s, middle) for s in outer.strides], int)
    moves = moves.reshape(len(shape), len(middle)) - start
    spans = moves * (np.array(shape, int)[:, None] - 1)
    if (start + spans.clip(max=0).sum(0) < 0).any() or (start + spans.clip(min=0).sum(0) >= middle).any():
        return None
    return Strided(inner.offset + int(start @ inner.strides), tuple((moves @ inner.strides).tolist()))


def view(source: Node, rearrange: Callable[[Array], Array]) -> Node:
    """Apply a NumPy function that returns a view and reads no element: a slice, a transpose, a flip."""
    base = as_strided(np.zeros(1, np.uint8), source.shape, contiguous(source.shape).strides, writeable=False)
    result = rearrange(base)
    if not source.shape and not result.shape:  # NumPy may hand back a number.
        return source
    return read(source, Strided(result.ctypes.data - base.ctypes.data, result.strides), result.shape)


def take(source: Node, index: Node) -> Node:
    """The elements at flat positions, which the caller has checked."""
    return read(source, Indexed(), index.shape, index)


def add_at(values: Node, index: Node, shape: Shape, dtype: DType = "float") -> Node:
    """The transpose of `take`: zeros, to which each value is added at its flat position."""
    return accumulate(shape, [Deposit(Indexed(), values, (index,))], dtype)


def scatter(values: Node, index: Array, shape: Shape) -> Node:
    """`add_at` for positions that are data. Regular ones become strides, and the values keep their type."""
    dtype: DType = "int" if values.dtype == "bool" and np.bincount(index.ravel()).max() > 1 else values.dtype
    regular = _as_strided(index, 0)
    deposit = Deposit(regular, values) if regular else Deposit(Indexed(), values, (const(index),))
    return accumulate(shape, [deposit], dtype)


def positions(placement: Placement, shape: Shape, key: Sequence[Node]) -> Array | None:
    """The flat position of each element of a read or a deposit, if it is one position and is known."""
    if isinstance(placement, Strided):
        axes: Iterable[Array] = np.indices(shape, sparse=True)
        steps = (stride * axis for stride, axis in zip(placement.strides, axes) if stride)
        return np.broadcast_to(placement.offset + sum(steps), shape)
    if isinstance(placement, Indexed) and key[0].constant:
        return value_of(key[0]).astype(np.intp) + placement.offset
    return None


def gather(source: Node, rearrange: Callable[[Array], Array]) -> Node:
    """Apply any NumPy function that only copies elements."""
    return take(source, const(rearrange(np.arange(source.size).reshape(source.shape))))


def reshape(source: Node, shape: Shape) -> Node:
    return read(source, contiguous(shape), shape)


def ravel(source: Node) -> Node:
    return reshape(source, (source.size,))


def broadcast(source: Node, shape: Shape) -> Node:
    if source.shape == shape:
        return source
    strides = (0,) * (len(shape) - len(source.shape)) + contiguous(source.shape).strides
    return read(source, Strided(0, strides), shape)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(m in (1, n) for m, n in zip(shape[::-1], target[::-1]))


def uniform_value(node: Node) -> Node | None:
    """The scalar that every element equals, if the graph shows that there is one."""
    if isinstance(node.op, Read) and isinstance(place := node.op.placement, Strided):
        return None if any(place.strides) else read(node.args[0], Strided(place.offset, ()), ())
    if node.size == 1:
        return reshape(node, ())
    if isinstance(node.op, Const) and node.dtype == "bool" and node.size and np.ptp(value_of(node)) == 0:
        return const(value_of(node).flat[0], "bool")
    return None


def sum_over(source: Node, axes: Iterable[int] | None = None) -> Node:
    """The sum over some axes, which stay with length 1; or over all, as a scalar."""
    dtype: DType = "float" if source.dtype == "float" else "int"
    if axes is None:
        return accumulate((), [Deposit(Strided(0, (0,) * len(source.shape)), source)], dtype)
    axes = set(axes)
    kept = tuple(1 if axis in axes else n for axis, n in enumerate(source.shape))
    return accumulate(kept, [Deposit(contiguous(kept), source)], dtype)


def concatenate(parts: Sequence[Node], axis: int = 0) -> Node:
    """Parts of equal shape but for `axis`, which the caller has checked."""
    starts = [0, *itertools.accumulate(part.shape[axis] for part in parts)]
    shape = (*parts[0].shape[:axis], starts[-1], *parts[0].shape[axis + 1 :])
    strides = contiguous(shape).strides
    deposits = []
    for part, start in zip(parts, starts):
        # Axes of length 1 are dropped, so that `np.stack` deposits its own arguments.
        kept = [k for k, n in enumerate(part.shape) if n != 1]
        values = reshape(part, tuple(part.shape[k] for k in kept))
        deposits.append(Deposit(Strided(start * strides[axis], tuple(strides[k] for k in kept)), values))
    return accumulate(shape, deposits, common_dtype(parts))


def common_dtype(nodes: Iterable[Node]) -> DType:
    found = {node.dtype for node in nodes}
    return "float" if "float" in found else "int" if "int" in found else "bool"
