"""`np.interp` on tensors, as a differential equation needs for an input that was measured at some times."""

import numpy as np

from ppl.expressions.graph.node import value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor, spelt


@spelt("interp")
def interp(x: Operand, xp: Operand, fp: Operand) -> Tensor:
    at, knots, levels = as_tensor(x), as_tensor(xp, "xp of interp"), as_tensor(fp, "fp of interp")
    if knots.ndim != 1 or not knots.size or levels.shape != knots.shape:
        raise ValueError(
            f"interp needs xp and fp of one length, not shapes {knots.shape} and {levels.shape}."
        )
    if not knots.node.constant or not (np.diff(value_of(knots.node)) > 0).all():
        raise ValueError("interp's xp must be data that increase.")
    if knots.size == 1:
        return broadcast_to(levels[0], at.shape)
    last, left = knots.size - 2, as_tensor(0)
    for bit in reversed(range(last.bit_length())):  # A binary search for the segment.
        further = fn.minimum(left + 2**bit, last)
        left = fn.where(knots[further] <= at, further, left)
    share = fn.clip((at - knots[left]) / (knots[left + 1] - knots[left]), 0.0, 1.0)
    return levels[left] * (1 - share) + levels[left + 1] * share
