"""Padding, sliding windows, convolution and running products, on tensors."""

import functools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ppl.expressions.graph import movement
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api.reductions import SHORT_AXIS, along, unstack
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate, moveaxis, stack
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor, spelt

SHORT_WINDOW = 32
"""A window up to this long is a stack of slices, which loops read faster than a gather."""
_COPYING_MODES = ("edge", "wrap", "reflect", "symmetric")


@spelt("pad")
def pad(array: Operand, pad_width: Any, mode: Any = "constant", *, constant_values: Operand = 0) -> Tensor:
    result = as_tensor(array)
    if mode in _COPYING_MODES:
        return Tensor(movement.gather(result.node, lambda places: np.pad(places, pad_width, mode)))
    if mode != "constant":
        raise ValueError(
            f"np.pad on a model's variables takes the modes {('constant', *_COPYING_MODES)}, not {mode!r}."
        )
    widths = np.broadcast_to(pad_width, (result.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"np.pad's widths must be whole numbers of at least 0, not {pad_width!r}.")
    fills = broadcast_to(constant_values, widths.shape)
    for axis, pair in enumerate(widths.tolist()):
        before, after = (
            broadcast_to(fills[axis, side], (*result.shape[:axis], width, *result.shape[axis + 1 :]))
            for side, width in enumerate(pair)
        )
        result = concatenate([before, result, after], axis)
    return result


@spelt("sliding_window_view")
def sliding_window_view(x: Operand, window_shape: Any, axis: Any = None) -> Tensor:
    result = as_tensor(x)
    windows = functools.partial(
        np.lib.stride_tricks.sliding_window_view, window_shape=window_shape, axis=axis
    )
    lengths = windows(np.broadcast_to(0, result.shape)).shape[result.ndim :]
    if len(lengths) > 1 or not 0 < lengths[0] <= SHORT_WINDOW:
        return Tensor(movement.gather(result.node, windows))
    (at,) = normalize_axis_tuple(axis or 0, result.ndim)
    count = result.shape[at] - lengths[0] + 1
    return stack([result[(*[slice(None)] * at, slice(k, k + count))] for k in range(lengths[0])], -1)


@spelt("convolve")
def convolve(a: Operand, v: Operand, mode: str = "full") -> Tensor:
    kernel, signal = sorted(map(as_tensor, (a, v)), key=lambda x: x.size)
    if max(kernel.ndim, signal.ndim) > 1 or not kernel.size:
        raise ValueError(f"np.convolve takes two vectors, not the shapes {np.shape(a)} and {np.shape(v)}.")
    weights, reach = kernel.reshape(-1)[::-1], kernel.size - 1
    widths = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    if mode not in widths:
        raise ValueError(f"np.convolve's mode must be 'full', 'same' or 'valid', not {mode!r}.")
    padded = pad(signal.reshape(-1), widths[mode])
    if signal.node.constant or kernel.size > SHORT_WINDOW:
        return sliding_window_view(padded, kernel.size) @ weights
    count = padded.size - reach
    return functools.reduce(operator.add, [padded[k : k + count] * weights[k] for k in range(kernel.size)])


@spelt("cumprod")
def cumprod(x: Operand, axis: int | None = None) -> Tensor:
    """By multiplication alone, so zeros and negative numbers keep their gradients."""
    tensor, at = along(x, axis)
    tensor = tensor.astype(int) if tensor.dtype == bool else tensor
    if not tensor.size:
        return tensor
    if tensor.shape[at] <= SHORT_AXIS:
        parts = unstack(tensor, at)
        return stack([functools.reduce(operator.mul, parts[: k + 1]) for k in range(len(parts))], at)
    rows = moveaxis(tensor, at, 0)
    products = scan(lambda product, row: (product * row,) * 2, np.ones(rows.shape[1:], tensor.dtype), rows)[1]
    return moveaxis(products, 0, at)
