"""Sums, extremes and other functions along an axis, on tensors."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.indexing import take_along
from ppl.expressions.graph.routines import AlongAxis, ArgMax, ArgSort, CumulativeSum
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import concatenate, moveaxis, reshape, stack
from ppl.expressions.numpy_api.tensor import SPELLINGS, Operand, Tensor, as_tensor, spelt

Axes = int | tuple[int, ...] | None
SHORT_AXIS = 6
"""An axis up to this long is unrolled, which leaves one fused loop over the others."""


def unstack(x: Operand, axis: int = -1) -> list[Tensor]:
    """The slices along a short axis, each computed on its own."""
    node = as_tensor(x).node
    before: Any = (slice(None),) * normalize_axis_index(axis, len(node.shape))

    def part(k: int) -> Tensor:
        return Tensor(ops.pushed(node, lambda n: movement.view(n, lambda a: a[(*before, k, ...)]), limit=200))

    return [part(k) for k in range(node.shape[axis])]


def _reduction(
    short: Callable[[list[Tensor]], Tensor], long: Callable[[Tensor], Tensor]
) -> Callable[..., Tensor]:
    """A reduction with NumPy's arguments, from its forms for a list of slices and for the last axis."""

    def reduce(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        tensor = as_tensor(x)
        axes = _axes(tensor, axis)
        if len(axes) == 1 and 0 < tensor.shape[axes[0]] <= SHORT_AXIS:
            result = short(unstack(tensor, axes[0]))
        else:
            last = moveaxis(tensor, axes, tuple(range(-len(axes), 0)))
            rest = last.shape[: last.ndim - len(axes)]
            result = long(reshape(last, (*rest, math.prod(last.shape[len(rest) :]))))
        return reshape(result, _reduced_shape(tensor, axes, keepdims))

    return reduce


def _axes(x: Tensor, axis: Axes) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def _reduced_shape(x: Tensor, axes: tuple[int, ...], keepdims: bool) -> tuple[int, ...]:
    return tuple(1 if k in axes else n for k, n in enumerate(x.shape) if keepdims or k not in axes)


@spelt("sum")
def sum(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    tensor = as_tensor(x)
    tensor = tensor.astype(int) if tensor.node.dtype == "bool" and tensor.size == 1 else tensor
    axes = _axes(tensor, axis)
    if len(axes) == tensor.ndim:
        result = Tensor(movement.sum_over(tensor.node))
    elif len(axes) == 1 and 0 < tensor.shape[axes[0]] <= SHORT_AXIS:
        result = Tensor(functools.reduce(ops.add, [part.node for part in unstack(tensor, axes[0])], _ZERO))
    else:
        result = Tensor(movement.sum_over(tensor.node, axes))
    return reshape(result, _reduced_shape(tensor, axes, keepdims))


_ZERO = as_tensor(0).node


def sum_whole(x: Tensor) -> Tensor:
    """The sum along the last axis, never unrolled: slicing inside log(x) would hide that x is an exponential."""
    return reshape(movement.sum_over(x.node, (x.ndim - 1,)), x.shape[:-1])


@spelt("mean")
def mean(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    tensor = as_tensor(x)
    return sum(tensor, axis, keepdims=keepdims) / math.prod(tensor.shape[k] for k in _axes(tensor, axis))


@spelt("average")
def average(x: Operand, axis: Axes = None, weights: Operand = None, *, keepdims: bool = False) -> Tensor:
    if weights is None:
        return mean(x, axis, keepdims=keepdims)
    tensor, shares = as_tensor(x), as_tensor(weights)
    if shares.shape != tensor.shape:
        axes = _axes(tensor, axis)
        if shares.shape != tuple(tensor.shape[k] for k in axes):
            raise ValueError(
                f"np.average has weights of shape {shares.shape} for an array of {tensor.shape}, with axis={axis}."
            )
        shares = moveaxis(shares[(..., *[None] * (tensor.ndim - len(axes)))], range(len(axes)), axes)
    return sum(tensor * shares, axis, keepdims=keepdims) / sum(shares, axis, keepdims=keepdims)


@spelt("var")
def var(x: Operand, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    tensor = as_tensor(x)
    count = math.prod(tensor.shape[k] for k in _axes(tensor, axis))
    return sum(fn.square(tensor - mean(tensor, axis, keepdims=True)), axis, keepdims=keepdims) / (
        count - ddof
    )


def _largest(x: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        raise ValueError("An empty array has no largest or smallest element.")
    return Tensor(take_along(x.node, ArgMax(x.ndim - 1)(x.node), x.ndim - 1))


def _product(x: Tensor) -> Tensor:
    while x.shape[-1] != 1:  # By halves, so the gradient never divides by an element.
        if x.shape[-1] % 2 or x.shape[-1] == 0:
            x = concatenate([x, np.ones((*x.shape[:-1], 1), int)], -1)
        else:
            x = x[..., : x.shape[-1] // 2] * x[..., x.shape[-1] // 2 :]
    return x


def _shift(largest: Tensor) -> Tensor:
    return fn.stop_gradient(fn.where(fn.isinf(largest), 0.0, largest))


def _short_logsumexp(parts: list[Tensor]) -> Tensor:
    if len(parts) == 2:
        return fn.logaddexp(*parts)
    shift = _shift(functools.reduce(fn.maximum, parts))
    return shift + fn.log(functools.reduce(fn.add, [fn.exp(part - shift) for part in parts]))


def _long_logsumexp(x: Tensor) -> Tensor:
    shift = _shift(_largest(x))
    return shift + fn.log(sum(fn.exp(x - shift), -1, keepdims=True))


max = spelt("max", "amax")(_reduction(lambda parts: functools.reduce(fn.maximum, parts), _largest))
prod = spelt("prod")(_reduction(lambda parts: functools.reduce(Tensor.__mul__, parts), _product))
_logsumexp = _reduction(_short_logsumexp, _long_logsumexp)


def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow. `axis` and `keepdims` are as for `np.sum`."""
    return _logsumexp(x, axis, keepdims=keepdims)


def softmax(x: Operand, axis: Axes = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along an axis."""
    return fn.exp(as_tensor(x) - logsumexp(x, axis, keepdims=True))


def along(x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """The array and the axis that NumPy means: with no axis, the flattened array."""
    tensor = reshape(x, -1) if axis is None else as_tensor(x)
    return tensor, normalize_axis_index(axis or 0, tensor.ndim)


def _apply(routine: type[AlongAxis], x: Operand, axis: int | None) -> Tensor:
    tensor, at = along(x, axis)
    return Tensor(routine(at)(tensor.node)) if tensor.size else tensor


@spelt("cumsum")
def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    tensor, at = along(x, axis)
    if 0 < tensor.shape[at] <= SHORT_AXIS and tensor.node.dtype != "bool":
        parts = unstack(tensor, at)
        return stack([functools.reduce(fn.add, parts[: k + 1]) for k in range(len(parts))], at)
    return _apply(CumulativeSum, tensor, at)


@spelt("argmax")
def argmax(x: Operand, axis: int | None = None) -> Tensor:
    return _apply(ArgMax, x, axis).squeeze(axis)


@spelt("sort")
def sort(x: Operand, axis: int | None = -1) -> Tensor:
    tensor, at = along(x, axis)
    return Tensor(take_along(tensor.node, _apply(ArgSort, tensor, at).node, at))


@spelt("min", "amin")
def min(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return -max(-as_tensor(x), axis, keepdims=keepdims)


@spelt("count_nonzero")
def count_nonzero(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return sum(fn.astype(x, bool), axis, keepdims=keepdims)


@spelt("all")
def all(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return count_nonzero(~fn.astype(x, bool), axis, keepdims=keepdims) == 0


def _norm(x: Any, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return fn.sqrt(sum(fn.square(x), axis, keepdims=keepdims))


SPELLINGS.update(
    std=lambda x, axis=None, **options: fn.sqrt(var(x, axis, **options)),
    any=lambda x, axis=None, *, keepdims=False: count_nonzero(x, axis, keepdims=keepdims) > 0,
    argmin=lambda x, axis=None: argmax(-x, axis),
    argsort=lambda x, axis=-1: _apply(ArgSort, x, axis),
    trace=lambda x: sum(x.diagonal(), -1),
    norm=lambda x, *, axis=None, keepdims=False: _norm(x, axis, keepdims),
)
