"""Special functions on tensors, in forms that keep their digits and their gradients in the far tails."""

import ctypes
import functools
import importlib
import math
from collections.abc import Callable

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.node import Node, const, value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import SPELLINGS, Operand, Tensor, as_tensor, lift

LOG_2 = math.log(2)
LOG_SQRT_2PI = math.log(2 * math.pi) / 2


@functools.cache
def _scipy_address(name: str) -> int:
    """SciPy's C function of one double. Cython exports one for each type, told apart by their signatures."""
    signature = b"double (double, int __pyx_skip_dispatch)"
    exported = importlib.import_module("scipy.special.cython_special").__pyx_capi__
    arguments = (ctypes.py_object, ctypes.c_char_p)
    matches = ctypes.PYFUNCTYPE(ctypes.c_int, *arguments)(("PyCapsule_IsValid", ctypes.pythonapi))
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, *arguments)(("PyCapsule_GetPointer", ctypes.pythonapi))
    capsules = (exported.get(prefix + name) for prefix in ("", "__pyx_fuse_0", "__pyx_fuse_1"))
    return next(int(address(capsule, signature)) for capsule in capsules if matches(capsule, signature))


def _from_scipy(name: str, rule: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Tensor]:
    """A function of SciPy's, given its derivative in terms of its result and its argument."""

    def derivative(y: Node, x: Node) -> Node:
        return rule(Tensor(y), Tensor(x)).node

    scalar = functools.partial(_scipy_address, name)
    SPELLINGS[name] = lift(ops.Elementwise(name, ops.from_scipy(name), (derivative,), scalar=scalar))
    return SPELLINGS[name]


def _bell(x: Tensor) -> Tensor:
    return fn.exp(-0.5 * fn.square(x) - LOG_SQRT_2PI)


def _i1e_derivative(y: Tensor, x: Tensor) -> Tensor:
    return fn.where(x == 0, 0.5, i0e(x) - y / x - fn.sign(x) * y)


_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)
erf = _from_scipy("erf", lambda y, x: _TWO_OVER_ROOT_PI * fn.exp(-fn.square(x)))
erfc = _from_scipy("erfc", lambda y, x: -_TWO_OVER_ROOT_PI * fn.exp(-fn.square(x)))
erfcx = _from_scipy("erfcx", lambda y, x: 2 * x * y - _TWO_OVER_ROOT_PI)
erfinv = _from_scipy("erfinv", lambda y, x: fn.exp(fn.square(y)) / _TWO_OVER_ROOT_PI)
ndtri = _from_scipy("ndtri", lambda y, x: 1 / _bell(y))
ndtri_exp = _from_scipy("ndtri_exp", lambda y, x: fn.exp(x + 0.5 * fn.square(y) + LOG_SQRT_2PI))
i0e = _from_scipy("i0e", lambda y, x: i1e(x) - fn.sign(x) * y)
i1e: Callable[..., Tensor] = _from_scipy("i1e", _i1e_derivative)
SPELLINGS.update(i0=lambda x: i0e(x) * fn.exp(abs(x)), i1=lambda x: i1e(x) * fn.exp(abs(x)))

# These have vector code. The inverse Mills ratio is the normal density over its CDF.
INVERSE_MILLS = ops.Elementwise(
    "inverse_mills",
    lambda x: math.sqrt(2 / math.pi) / ops.from_scipy("erfcx")(-math.sqrt(0.5) * x),
    (lambda y, x: ops.negative(ops.multiply(y, ops.add(x, y))),),
)
NDTR = ops.Elementwise("ndtr", ops.from_scipy("ndtr"), (lambda y, x: _bell(Tensor(x)).node,))
LOG_NDTR = ops.Elementwise("log_ndtr", ops.from_scipy("log_ndtr"), (lambda y, x: INVERSE_MILLS(x),))
ndtr, log_ndtr = lift(NDTR), lift(LOG_NDTR)
SPELLINGS.update(ndtr=ndtr, log_ndtr=log_ndtr)


def log1mexp(x: Tensor) -> Tensor:
    """log(1 - exp(x)), for x of at most 0 (Maechler, 2012)."""
    return fn.where(x > -LOG_2, fn.log(-fn.expm1(x)), fn.log1p(-fn.exp(x)))


def logdiffexp(a: Tensor, b: Tensor) -> Tensor:
    """log(exp(a) - exp(b)), and -inf unless a is the larger."""
    return fn.where(a > b, a + log1mexp(b - a), -np.inf)


def argument_of(op: ops.Elementwise, y: Tensor) -> Tensor | None:
    """x, if the graph shows that y is op(x). It may lack axes along which y is only repeated."""
    node = movement.uniform_value(y.node) or y.node
    return Tensor(node.args[0]) if node.op is op else None


def log_probabilities(p: Tensor) -> tuple[Tensor, Tensor]:
    """log(p) and log(1 - p), taken from the predictor where p is a link function of one."""
    if (predictor := argument_of(NDTR, p)) is not None:
        return log_ndtr(predictor), log_ndtr(-predictor)
    return fn.log(p), fn.log1p(-p)


def complement(p: Tensor) -> Tensor:
    """1 - p, taken from the predictor where p is a symmetric link function of one."""
    for link in (ops.expit, NDTR):
        if (predictor := argument_of(link, p)) is not None:
            return Tensor(link((-predictor).node))
    return 1 - p


def magnitude(x: Tensor) -> Tensor:
    """abs(x) with slope 1 at zero, for a smooth function that is written by cases on x < 0."""
    return fn.where(x < 0, -x, x)


STIRLING_FROM = 15.0


def _stirling_remainder(x: Tensor) -> Tensor:
    """gammaln(x) - (x - 1/2) log x + x - log sqrt(2 pi), to rounding from `STIRLING_FROM` on."""
    inverse = 1 / x
    t = fn.square(inverse)
    return inverse * (1 / 12 - t * (1 / 360 - t * (1 / 1260 - t * (1 / 1680 - t / 1188))))


def rising_excess(a: Operand, k: Operand) -> Tensor:
    """gammaln(a + k) - gammaln(a) - k log a. It tends to 0 as a grows, where those terms would cancel."""
    a, k = as_tensor(a), as_tensor(k)
    if not a.shape and k.node.constant and k.size > 64:  # Counts repeat, so each is worked out once.
        distinct, position = np.unique(value_of(k.node), return_inverse=True)
        if 2 * distinct.size < k.size:
            return Tensor(movement.take(rising_excess(a, distinct).node, const(position.reshape(k.shape))))
    direct = fn.gammaln(a + k) - fn.gammaln(a) - k * fn.log(a)
    series = (a + k - 0.5) * fn.log1p(k / a) - k + (_stirling_remainder(a + k) - _stirling_remainder(a))
    return fn.where(a < STIRLING_FROM, direct, series)


def log_beta(a: Operand, b: Operand) -> Tensor:
    """The log of the beta function, accurate when one argument is far the larger."""
    first = as_tensor(a) < b
    small, large = fn.where(first, a, b), fn.where(first, b, a)
    return fn.gammaln(small) - small * fn.log(large) - rising_excess(large, small)


def log_poisson(k: Tensor, mu: Tensor) -> Tensor:
    """k log mu - mu - log k!, without the cancellation of those terms when k is large (Loader, 2000)."""
    excess = (mu - k) / k
    logged = fn.where(excess > -0.5, fn.log1p(excess), fn.log(mu) - fn.log(k))
    series = k * (logged - excess) - 0.5 * fn.log(k) - LOG_SQRT_2PI - _stirling_remainder(k)
    return fn.where(k < STIRLING_FROM, fn.xlogy(k, mu) - mu - fn.gammaln(k + 1), series)


@functools.cache
def legendre_rule() -> tuple[Tensor, Tensor]:
    """Points and weights on (0, 1) that integrate to rounding a smooth function that falls by exp(-40)."""
    points, weights = np.polynomial.legendre.leggauss(32)
    return as_tensor((points + 1) / 2), as_tensor(weights / 2)


def reciprocal(x: Tensor) -> Tensor:
    """1 / x, in a form that keeps a log link visible and undoes itself."""
    if (predictor := argument_of(ops.exp, x)) is not None:
        return fn.exp(-predictor)
    if x.node.op is ops.divide:
        return Tensor(ops.divide(*x.node.args[::-1]))
    return 1 / x


def log_factors(x: Tensor) -> Tensor:
    """log(x), split over a product or quotient with an exp in it: exposure * exp(eta) then needs no log."""
    node = x.node
    if node.op in (ops.multiply, ops.divide) and any(arg.op is ops.exp for arg in node.args):
        return Tensor((ops.add if node.op is ops.multiply else ops.subtract)(*map(ops.log, node.args)))
    return fn.log(x)
