"""NumPy's functions that rearrange or join arrays, on tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.indexing import check_index, take_along
from ppl.expressions.graph.node import const, value_of
from ppl.expressions.numpy_api.functions import where
from ppl.expressions.numpy_api.tensor import SPELLINGS, Operand, Tensor, as_node, as_tensor, spelt


def _by_numpy(move: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Tensor]:
    """NumPy works out where each element goes."""
    return lambda x, *args, **options: Tensor(move(as_node(x), lambda a: function(a, *args, **options)))


_VIEWS: tuple[Any, ...] = (
    *(np.transpose, np.swapaxes, np.moveaxis, np.matrix_transpose, np.expand_dims, np.squeeze, np.diagonal),
    *(np.flip, np.fliplr, np.flipud, np.broadcast_to, np.atleast_1d, np.atleast_2d),
)
_COPIES: tuple[Any, ...] = (np.roll, np.repeat, np.tile, np.delete)
SPELLINGS.update({function.__name__: _by_numpy(movement.view, function) for function in _VIEWS})
SPELLINGS.update({function.__name__: _by_numpy(movement.gather, function) for function in _COPIES})

broadcast_to: Callable[..., Tensor] = SPELLINGS["broadcast_to"]
moveaxis: Callable[..., Tensor] = SPELLINGS["moveaxis"]


@spelt("reshape")
def reshape(x: Operand, shape: Any) -> Tensor:
    node = as_node(x)
    return Tensor(movement.reshape(node, np.broadcast_to(0, node.shape).reshape(shape).shape))


@spelt("concatenate")
def concatenate(parts: Sequence[Operand], axis: int | None = 0) -> Tensor:
    nodes = [as_node(part if axis is not None else reshape(part, -1)) for part in parts]
    at = normalize_axis_index(axis or 0, len(nodes[0].shape))
    if len({(len(node.shape), node.shape[:at], node.shape[at + 1 :]) for node in nodes}) > 1:
        shapes = ", ".join(dict.fromkeys(str(node.shape) for node in nodes))
        raise ValueError(f"Cannot join arrays of shapes {shapes} along axis {at}.")
    return Tensor(movement.concatenate(nodes, at))


@spelt("stack")
def stack(parts: Sequence[Operand], axis: int = 0) -> Tensor:
    tensors = [as_tensor(part) for part in parts]
    at = normalize_axis_index(axis, tensors[0].ndim + 1)
    return concatenate([reshape(t, (*t.shape[:at], 1, *t.shape[at:])) for t in tensors], at)


@spelt("hstack")
def hstack(parts: Sequence[Operand]) -> Tensor:
    tensors = [SPELLINGS["atleast_1d"](part) for part in parts]
    return concatenate(tensors, int(tensors[0].ndim > 1))


@spelt("block")
def block(blocks: Any) -> Tensor:
    """Nested lists are joined along the last axes, the innermost along the very last."""

    def depth(item: Any) -> int:
        return 1 + max(map(depth, item)) if isinstance(item, list) else 0

    def rank(item: Any) -> int:
        return max(map(rank, item)) if isinstance(item, list) else np.ndim(item)

    def assembled(item: Any) -> Tensor:
        if not isinstance(item, list):
            return reshape(item, (1,) * (ndim - np.ndim(item)) + np.shape(item))
        if len(set(map(depth, item))) > 1:
            raise ValueError("np.block needs all its blocks at the same depth of lists.")
        return concatenate([assembled(part) for part in item], -depth(item))

    ndim = max(depth(blocks), rank(blocks))
    return assembled(blocks)


@spelt("split")
def split(x: Operand, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    return [take(x, rows, axis) for rows in np.split(np.arange(np.shape(x)[axis]), indices_or_sections)]


@spelt("append")
def append(x: Operand, values: Operand, axis: int | None = None) -> Tensor:
    return concatenate([x, values], axis)


@spelt("take")
def take(x: Operand, indices: Operand, axis: int | None = None) -> Tensor:
    source = reshape(x, -1) if axis is None else as_tensor(x)
    if as_node(indices).dtype == "bool":
        raise TypeError("np.take reads a mask as the indices 0 and 1. Write x[mask], or mask.astype(int).")
    return source[(*[slice(None)] * normalize_axis_index(axis or 0, source.ndim), indices)]


@spelt("take_along_axis")
def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    source, positions = as_node(x), as_node(indices)
    at = normalize_axis_index(axis, len(source.shape))
    check_index(value_of(positions) if positions.constant else positions, source.shape[at], "an array")
    return Tensor(take_along(source, ops.to_int(positions), at))


@spelt("diag")
def diag(x: Operand) -> Tensor:
    node = as_node(x)
    if len(node.shape) != 1:
        return as_tensor(x).diagonal()
    deposit = movement.Deposit(movement.Strided(0, (node.size + 1,)), node)
    return Tensor(movement.accumulate((node.size, node.size), [deposit], node.dtype))


@spelt("diff")
def diff(x: Operand, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None) -> Tensor:
    result = moveaxis(x, axis, -1)
    if n and (prepend is not None or append is not None):
        parts = [as_tensor(part) for part in (prepend, x, append) if part is not None]
        end = (*result.shape[:-1], 1)
        result = concatenate([moveaxis(p, axis, -1) if p.ndim else broadcast_to(p, end) for p in parts], -1)
    for _ in range(n):
        later, earlier = result[..., 1:], result[..., :-1]
        result = later != earlier if result.dtype == bool else later - earlier
    return moveaxis(result, -1, axis)


@spelt("bincount")
def bincount(x: Operand, weights: Operand = None, minlength: int = 0) -> Tensor:
    """Sums by group. A latent `x` must lie below `minlength`."""
    groups = as_node(x)
    length = max(minlength, int(value_of(groups).max()) + 1) if groups.constant else minlength
    check_index(value_of(groups) if groups.constant else groups, length, f"bincount(minlength={length})")
    values = broadcast_to(const(1) if weights is None else weights, groups.shape).node
    return Tensor(movement.add_at(values, groups, (length,), "int" if weights is None else "float"))


SPELLINGS.update(
    shape=lambda x: x.shape,
    ndim=lambda x: x.ndim,
    size=lambda x, axis=None: x.size if axis is None else x.shape[axis],
    zeros_like=lambda x: broadcast_to(0.0, x.shape),
    ones_like=lambda x: broadcast_to(1.0, x.shape),
    full_like=lambda x, fill_value: broadcast_to(fill_value, x.shape),
    ravel=lambda x: reshape(x, -1),
    tril=lambda x, k=0: where(np.tril(np.ones(x.shape[-2:], bool), k), x, 0),
    triu=lambda x, k=0: where(np.triu(np.ones(x.shape[-2:], bool), k), x, 0),
    vstack=lambda parts: concatenate([SPELLINGS["atleast_2d"](part) for part in parts]),
    column_stack=lambda parts: concatenate([reshape(part, (len(part), -1)) for part in parts], 1),
)
