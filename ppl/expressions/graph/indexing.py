"""NumPy's indexing on nodes, with every index checked: data at once, a latent one over its whole support."""

import operator
from typing import Any

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.data import as_array, first
from ppl.expressions.graph.movement import broadcast, contiguous, take, view
from ppl.expressions.graph.node import Node, Shape, const, value_of
from ppl.native.memory import Array


def index(source: Node, key: tuple[Any, ...], name: str = "an array") -> Node:
    """`source[key]`. An entry of the key is what NumPy takes, or a node."""
    entries = _expand(key, source, name)
    if all(entry is None or isinstance(entry, int | slice) for entry, _ in entries):
        return view(source, lambda array: array[(*(entry for entry, _ in entries), ...)])
    # The flat position is a sum over the axes. NumPy itself lays out each axis's share, so its rules hold.
    strides = contiguous(source.shape).strides
    plain = [np.zeros(entry.shape, int) if isinstance(entry, Node) else entry for entry, _ in entries]

    def laid_out(at: int, coordinates: Array, entry: Any) -> Array:
        axis = entries[at][1]
        shape = (*source.shape[:axis], len(coordinates), *source.shape[axis + 1 :])
        grid = np.broadcast_to(coordinates.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)
        return np.asarray(grid[(*plain[:at], entry, *plain[at + 1 :])])

    fixed: Any = 0
    latent = const(0)
    for at, (entry, axis) in enumerate(entries):
        if isinstance(entry, Node):
            elements = np.arange(entry.size)
            share = take(entry, const(laid_out(at, elements, elements.reshape(entry.shape))))
            latent = ops.add(latent, ops.multiply(share, strides[axis]))
        elif entry is not None:
            fixed = fixed + laid_out(at, np.arange(source.shape[axis]) * strides[axis], entry)
    if not np.any(fixed):
        return take(source, broadcast(latent, np.broadcast_shapes(latent.shape, np.shape(fixed))))
    return take(source, ops.add(latent, const(fixed)))


def take_along(source: Node, positions: Node, axis: int) -> Node:
    """`np.take_along_axis`, for positions that are known to be in range."""
    strides = contiguous(source.shape).strides
    grids = np.indices(tuple(1 if k == axis else n for k, n in enumerate(source.shape)), sparse=True)
    starts = sum((grid * stride for grid, stride in zip(grids, strides)), np.zeros((), int))
    return take(source, ops.add(ops.multiply(positions, strides[axis]), const(starts)))


def _expand(key: tuple[Any, ...], source: Node, name: str) -> list[tuple[Any, int]]:
    """Each entry, checked, with the axis that it indexes. Masks become positions, and `...` slices."""
    items = [_entry(item, name) for item in key]
    widths = [0 if item is None or item is ... else item.ndim if _is_mask(item) else 1 for item in items]
    spare = len(source.shape) - sum(widths)
    if spare < 0 or sum(item is ... for item in items) > 1:
        raise IndexError(f"Too many indices for {name}, which has shape {source.shape}.")
    if not any(item is ... for item in items):
        items.append(...)
    entries: list[tuple[Any, int]] = []
    axis = 0
    for item in items:
        parts = [slice(None)] * spare if item is ... else [item]
        if _is_mask(item):
            if item.ndim == 0 or item.shape != source.shape[axis : axis + item.ndim]:
                raise IndexError(
                    f"A mask of shape {item.shape} does not fit {name}, of shape {source.shape}."
                )
            parts = list(np.nonzero(item))
        elif _may_be_mask(item, source.shape[axis:]):
            raise IndexError(
                f"The index into {name} has only 0.0 and 1.0, and the shape of a mask. "
                "Say which it is, with .astype(bool) or .astype(int)."
            )
        for part in parts:
            entries.append((part if part is None else check_index(part, source.shape[axis], name), axis))
            axis += part is not None
    return entries


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool


def _may_be_mask(item: Any, shape: Shape) -> bool:
    """Floats are taken as indices, but a mask too becomes floats when a data frame has had a gap in it."""
    floats = isinstance(item, np.ndarray) and item.dtype.kind == "f" and item.ndim > 0
    return floats and shape[0] > 2 and item.shape == shape[: item.ndim] and bool(np.isin(item, (0, 1)).all())


def _entry(item: Any, name: str) -> Any:
    if isinstance(item, Node):
        return value_of(item).astype(item.dtype) if item.constant else item
    if item is None or item is ... or isinstance(item, slice):
        return item
    if isinstance(item, int | np.integer) and not isinstance(item, bool):
        return operator.index(item)
    array = as_array(item, f"index into {name}")
    if array.dtype != bool and (isinstance(item, list) or np.asarray(item).dtype == object):
        entries = np.asarray(item, object)
        if not {bool, np.bool_}.isdisjoint(map(type, entries.flat)):
            bad = np.reshape([not isinstance(entry, bool | np.bool_) for entry in entries.flat], array.shape)
            raise IndexError(
                f"The mask for {name} has {first(bad, array)}, among its True and False. "
                "Say what that means, as mask.fillna(False).astype(bool) does."
            )
    return array


def check_index(entry: Any, length: int, name: str) -> Any:
    """One axis's index, with an array made integer."""
    allowed = f"{name} takes indices from 0 to {length - 1}"
    if isinstance(entry, Node):
        if entry.dtype != "int":
            raise TypeError(
                f"A latent index into {name} must be an integer, not a {entry.dtype}. "
                "Use .astype(int), or np.where(condition, a, b) for a condition."
            )
        low, high = bounds(entry)
        if low < 0 or high >= length:
            raise IndexError(
                f"A latent index can be anything from {low:g} to {high:g}, but {allowed}. "
                "Give it values from 0 up, as in field(..., values=(0, 1)), or map it into range."
            )
    elif isinstance(entry, int) and not -length <= entry < length:
        raise IndexError(f"Index {entry} is out of range: {allowed}.")
    elif isinstance(entry, np.ndarray):
        if (bad := ~((entry >= 0) & (entry < length) & (entry == np.floor(entry)))).any():
            hint = " A missing category is often coded as -1." if (entry == -1).any() else ""
            hint += " Indices count from 0." if entry.min() >= 1 and entry.max() == length else ""
            raise IndexError(f"The index has {first(bad, entry)}, but {allowed}.{hint}")
        return entry.astype(np.intp)
    return entry
