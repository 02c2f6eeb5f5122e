"""A sum over a few values that are written out one by one, and a draw among them."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Tensor


class Choice(NamedTuple):
    """The log of a sum of weights, the number of a value drawn in proportion to them, and its log-probability."""

    log_total: Tensor
    state: Tensor
    log_probability: Tensor


def defined(logs: Tensor) -> Tensor:
    """-inf for NaN. A value of weight zero then adds nothing to the gradient, whatever its derivative is."""
    return fn.where(logs > -np.inf, logs, -np.inf)


def largest(logs: Sequence[Tensor]) -> Tensor:
    """What to subtract from log-weights so that none overflows."""
    top = functools.reduce(fn.maximum, logs)
    return fn.stop_gradient(fn.where(top > -np.inf, top, 0.0))


def log_total(logs: Sequence[Tensor]) -> Tensor:
    if len(logs) <= 2:
        return functools.reduce(fn.logaddexp, logs)
    shift = largest(logs)
    return shift + fn.log(functools.reduce(fn.add, [fn.exp(log - shift) for log in logs]))


def chosen(options: Sequence[Tensor], index: Tensor) -> Tensor:
    result = options[0]
    for k, option in enumerate(options[1:], 1):
        result = fn.where(index == k, option, result)
    return result


def summed_choice(logs: Sequence[Tensor], u: Tensor) -> Choice:
    """For these log-weights, where u is uniform."""
    logs = [defined(log) for log in logs]
    total, shift = log_total(logs), largest(logs)
    *below, whole = itertools.accumulate(fn.exp(log - shift) for log in logs)
    index = sum((fn.astype(part < u * whole, int) for part in below), broadcast_to(0, u.shape))
    return Choice(total, index, chosen(logs, index) - shift - fn.log(whole))
