"""Elementwise functions on tensors, under NumPy's and SciPy's names. Most are composed from a few primitives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.numpy_api.tensor import SPELLINGS, Operand, Tensor, as_node, as_tensor, lift, spelt

SPELLINGS.update({name: lift(op) for name, op in ops.TABLE.items()})
exp, expm1, log, log1p, sqrt = map(lift, (ops.exp, ops.expm1, ops.log, ops.log1p, ops.sqrt))
expit, softplus, tanh = map(lift, (ops.expit, ops.softplus, ops.tanh))
gammaln, digamma, sin, cos, arctan2 = map(lift, (ops.gammaln, ops.digamma, ops.sin, ops.cos, ops.arctan2))
floor, rint, sign, maximum, minimum = map(lift, (ops.floor, ops.rint, ops.sign, ops.maximum, ops.minimum))
square, strong_multiply, stop_gradient = map(lift, (ops.square, ops.strong_multiply, ops.stop_gradient))


@spelt("add")
def add(a: Operand, b: Operand) -> Tensor:
    nodes = as_node(a), as_node(b)
    if all(node.dtype == "bool" and not node.constant for node in nodes):
        raise TypeError(
            "In NumPy the sum of two conditions means `or`. Write a | b for that, or a.astype(int) + b to count."
        )
    return Tensor(ops.add(*nodes))


@spelt("where")
def where(condition: Operand, a: Operand, b: Operand) -> Tensor:
    return Tensor(ops.where(astype(condition, bool).node, as_node(a), as_node(b)))


@spelt("astype")
def astype(x: Operand, dtype: Any) -> Tensor:
    node, kind = as_node(x), np.dtype(dtype).kind
    if kind == "b":
        return Tensor(node if node.dtype == "bool" else ops.not_equal(node, 0))
    return Tensor((ops.to_int if kind in "iu" else ops.to_float)(node))


@spelt("power", "float_power")
def power(base: Operand, exponent: Operand) -> Tensor:
    a, b = as_node(base), as_node(exponent)
    whole = "float" not in (a.dtype, b.dtype) and bounds(b)[0] >= 0
    result = ops.power(a, b)
    if whole and result.op is ops.to_float:
        result = result.args[0]
    elif whole:  # Exact, but an integer only where it cannot outgrow one.
        result = ops.rint(result)
        largest = max(*map(abs, bounds(a)), 1)
        result = ops.to_int(result) if largest == 1 or bounds(b)[1] * math.log2(largest) < 53 else result
    return Tensor(result)


@spelt("floor_divide")
def floor_divide(a: Operand, b: Operand) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    quotient = floor(a / b)
    return quotient if "float" in (a.node.dtype, b.node.dtype) else astype(quotient, int)


@spelt("round")
def rounded(x: Operand, decimals: int = 0) -> Tensor:
    return rint(as_tensor(x) * 10.0**decimals) / 10.0**decimals if decimals else rint(x)


@spelt("clip")
def clip(x: Operand, min: Operand = None, max: Operand = None) -> Tensor:
    x = as_tensor(x) if min is None else maximum(x, min)
    return as_tensor(x) if max is None else minimum(x, max)


@spelt("logaddexp")
def logaddexp(a: Operand, b: Operand) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    # The larger is picked by `where`, so that at a tie each gets half the gradient.
    first = a >= b
    larger, smaller = where(first, a, b), where(first, b, a)
    return larger + softplus(where(isinf(larger), -np.inf, smaller - larger))


@spelt("xlogy")
def xlogy(x: Operand, y: Operand) -> Tensor:
    """x * log(y), and 0 where x is."""
    return strong_multiply(x, log(y))


@spelt("xlog1py")
def xlog1py(x: Operand, y: Operand) -> Tensor:
    return strong_multiply(x, log1p(y))


@spelt("isinf")
def isinf(x: Operand) -> Tensor:
    return abs(as_tensor(x)) == np.inf


def _bitwise(op: ops.Elementwise) -> Callable[..., Tensor]:
    def apply(*operands: Operand) -> Tensor:
        nodes = [as_node(operand) for operand in operands]
        for node in nodes:
            low, high = (0, 1) if node.dtype == "bool" else bounds(node)
            if node.dtype != "bool" and (
                op is ops.logical_not or node.dtype == "float" or low < 0 or high > 1
            ):
                raise TypeError(
                    "& | ^ and ~ take conditions. Bracket each comparison, as in (a > 0) & (a < 1)."
                )
        result = op(*nodes)
        return Tensor(result if all(node.dtype == "bool" for node in nodes) else ops.to_int(result))

    return apply


def _odd(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """An odd function, from its form for arguments of at least zero."""

    def apply(x: Tensor) -> Tensor:
        side = where(x < 0, -1.0, 1.0)
        return side * function(side * x)

    return apply


_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "positive": lambda x: x,
    "copy": lambda x: x,
    "greater": lambda a, b: SPELLINGS["less"](b, a),
    "greater_equal": lambda a, b: SPELLINGS["less_equal"](b, a),
    "logical_xor": lambda a, b: astype(a, bool) != astype(b, bool),
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x) < np.inf,
    "fabs": lambda x: astype(abs(x), float),
    "reciprocal": lambda x: 1 / x,
    "ceil": lambda x: -floor(-x),
    "trunc": lambda x: sign(x) * floor(abs(x)),
    "hypot": lambda a, b: sqrt(square(a) + square(b)),
    "cbrt": lambda x: sign(x) * abs(x) ** (1 / 3),
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "tan": lambda x: sin(x) / cos(x),
    "arctan": lambda x: arctan2(x, 1.0),
    "arcsin": lambda x: arctan2(x, sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: arctan2(sqrt((1 - x) * (1 + x)), x),
    "sinh": lambda x: (expm1(x) - expm1(-x)) / 2,
    "cosh": lambda x: (exp(x) + exp(-x)) / 2,
    "arcsinh": _odd(lambda x: log1p(x + square(x) / (1 + sqrt(1 + square(x))))),
    "arccosh": lambda x: log1p(x - 1 + sqrt((x - 1) * (x + 1))),
    "arctanh": lambda x: (log1p(x) - log1p(-x)) / 2,
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "logit": lambda p: log(p) - log1p(-p),
    "log_expit": lambda x: -softplus(-x),
    "psi": digamma,
    "betaln": lambda a, b: gammaln(a) + gammaln(b) - gammaln(a + b),
}


def _on_tensors(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *operands: function(*map(as_tensor, operands))


SPELLINGS.update({name: _on_tensors(function) for name, function in _COMPOSED.items()})
SPELLINGS.update(
    bitwise_and=_bitwise(ops.logical_and),
    bitwise_or=_bitwise(ops.logical_or),
    bitwise_xor=_bitwise(ops.not_equal),
    invert=_bitwise(ops.logical_not),
)
