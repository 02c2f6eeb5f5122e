"""Elementwise operations: each one's NumPy meaning, its derivatives and the identities that simplify it."""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ppl.expressions.graph.movement import broadcast, common_dtype, uniform_value
from ppl.expressions.graph.node import Const, DType, Node, Op, const, folded, is_number, value_of, walk
from ppl.native.memory import Array

Derivative = Callable[..., "Node | float"]
TABLE: dict[str, "Elementwise"] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Elementwise(Op):
    """Calling it builds a node. Each argument of that node has its shape, or is a scalar.

    `derivatives` has, for each argument, a function of (result, *arguments), or None for zero.
    `result` is a dtype, "same" for that of the arguments, or "number" for the same but never bool.
    `scalar` is for an operation with no vector code: the name of a function of the C library, or
    something that returns the address of a C function of doubles.
    """

    name: str
    numpy: Callable[..., Any]
    derivatives: tuple[Derivative | None, ...] = ()
    result: str = "float"
    scalar: str | Callable[[], int] | None = None

    def __post_init__(self) -> None:
        TABLE[self.name] = self

    def __call__(self, *operands: Node | float) -> Node:
        args = [arg if isinstance(arg, Node) else const(arg) for arg in operands]
        shapes = {arg.shape for arg in args if arg.shape}
        try:
            shape = np.broadcast_shapes(*shapes) if len(shapes) > 1 else next(iter(shapes), ())
        except ValueError:
            listed = " and ".join(str(arg.shape) for arg in args if arg.shape)
            raise ValueError(
                f"Cannot {self.name} arrays of shapes {listed}: they do not broadcast."
            ) from None
        args = [(uniform_value(arg) or broadcast(arg, shape)) if arg.shape else arg for arg in args]
        dtype = self._dtype(args)
        node = IDENTITIES[self](*args) if self in IDENTITIES else None
        if node is None or (node.dtype != dtype and dtype == "bool"):
            node = folded(Node(self, args, shape if any(arg.shape for arg in args) else (), dtype))
        elif node.dtype != dtype:
            node = (to_float if dtype == "float" else to_int)(node)
        return broadcast(node, shape)

    def _dtype(self, args: Sequence[Node]) -> DType:
        if self.result not in ("same", "number"):
            return self.result  # type: ignore[return-value]
        dtype = common_dtype(args[1:] if self is where else args)
        return "int" if dtype == "bool" and self.result == "number" else dtype

    def evaluate(self, node: Node, *values: Any) -> Array:
        rank = 1 + len(node.shape)
        result = self.numpy(*[v if v.ndim == rank else v.reshape(-1, *[1] * (rank - 1)) for v in values])
        return np.asarray(result, float)

    def rebuild(self, node: Node, args: Sequence[Node]) -> Node:
        return self(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)

    def __repr__(self) -> str:
        return self.name


def _named(name: str) -> Elementwise:
    return TABLE[name]


def from_scipy(name: str) -> Callable[..., Any]:
    """A function of `scipy.special`, which is imported only when it is first called."""
    return lambda *values: getattr(importlib.import_module("scipy.special"), name)(*values)


def _one(*_: Node) -> float:
    return 1.0


def _minus_one(*_: Node) -> float:
    return -1.0


def _strong_product(a: Array, b: Array) -> Array:
    return np.where(a == 0, 0.0, a * b)


E: TypeAlias = Elementwise
add = E("add", np.add, (_one, _one), "number")
subtract = E("subtract", np.subtract, (_one, _minus_one), "number")
negative = E("negative", np.negative, (_minus_one,), "number")
multiply = E("multiply", np.multiply, (lambda y, a, b: b, lambda y, a, b: a), "same")
# Zero times anything is zero: for 0 * log(0), and for the adjoint of a branch that was not taken.
strong_multiply = E("strong_multiply", _strong_product, multiply.derivatives, "number")
divide: E = E("divide", np.divide, (lambda y, a, b: divide(1.0, b), lambda y, a, b: _over(negative(y), b)))
square = E("square", np.square, (lambda y, x: add(x, x),), "number")
sqrt = E("sqrt", np.sqrt, (lambda y, x: divide(0.5, y),))
power: E = E(
    "power",
    np.power,
    (
        lambda y, a, b: strong_multiply(b, power(a, subtract(b, 1.0))),
        lambda y, a, b: strong_multiply(y, log(a)),
    ),
    scalar="pow",
)
exp = E("exp", np.exp, (lambda y, x: y,))
expm1 = E("expm1", np.expm1, (lambda y, x: exp(x),))
log: E = E("log", np.log, (lambda y, x: divide(1.0, x),))
log1p = E("log1p", np.log1p, (lambda y, x: divide(1.0, add(x, 1.0)),))
softplus = E("softplus", lambda x: np.logaddexp(0, x), (lambda y, x: expit(x),))
expit: E = E("expit", from_scipy("expit"), (lambda y, x: multiply(y, expit(negative(x))),))
tanh = E("tanh", np.tanh, (lambda y, x: multiply(4.0, multiply(expit(add(x, x)), expit(multiply(-2.0, x)))),))
gammaln = E("gammaln", from_scipy("gammaln"), (lambda y, x: digamma(x),))
digamma: E = E("digamma", from_scipy("digamma"), (lambda y, x: trigamma(x),))
trigamma: E = E("trigamma", lambda x: from_scipy("polygamma")(1, x))
sin = E("sin", np.sin, (lambda y, x: cos(x),), scalar="sin")
cos: E = E("cos", np.cos, (lambda y, x: negative(sin(x)),), scalar="cos")
arctan2 = E(
    "arctan2",
    np.arctan2,
    (
        lambda y, a, b: divide(b, add(square(a), square(b))),
        lambda y, a, b: divide(negative(a), add(square(a), square(b))),
    ),
    scalar="atan2",
)
absolute = E("absolute", np.absolute, (lambda y, x: sign(x),), "number")
sign: E = E("sign", np.sign, (None,), "number")
floor = E("floor", np.floor, (None,), "number")
rint = E("rint", np.rint, (None,), "number")
remainder = E("remainder", np.remainder, (_one, lambda y, a, b: negative(floor(divide(a, b)))), "number")
maximum = E("maximum", np.maximum, (lambda y, a, b: less_equal(b, a), lambda y, a, b: less(a, b)), "same")
minimum = E("minimum", np.minimum, (lambda y, a, b: less_equal(a, b), lambda y, a, b: less(b, a)), "same")
where = E("where", np.where, (None, lambda y, c, a, b: c, lambda y, c, a, b: logical_not(c)), "same")
less: E = E("less", np.less, result="bool")
less_equal: E = E("less_equal", np.less_equal, result="bool")
equal = E("equal", np.equal, result="bool")
not_equal = E("not_equal", np.not_equal, result="bool")
logical_and = E("logical_and", np.logical_and, result="bool")
logical_or = E("logical_or", np.logical_or, result="bool")
logical_not: E = E("logical_not", np.logical_not, result="bool")
to_float = E("to_float", np.positive, (_one,))
to_int = E("to_int", np.trunc, result="int")
stop_gradient = E("stop_gradient", np.positive, (None,), "same")


def finite_or_zero(x: Node) -> Node:
    return where(less(absolute(x), np.inf), x, 0.0)


def _over(a: Node, b: Node) -> Node:
    return multiply(a, divide(1.0, b))


def _if(condition: object, node: Callable[[], Node]) -> Node | None:
    return node() if condition else None


def _known(node: Node) -> bool | None:
    """A condition's value, if it is one constant."""
    return bool(node.op.value) if isinstance(node.op, Const) and not node.shape else None


def _product(a: Node, b: Node) -> Node | None:
    for factor, other in ((a, b), (b, a)):
        if is_number(factor, 1):
            return other
        if is_number(factor, -1):
            return negative(other)
    return square(a) if a is b and a.dtype != "bool" else None


def _strong(a: Node, b: Node) -> Node | None:
    if is_number(a, 0):
        return a
    safe = (a.constant and value_of(a).all()) or (b.constant and np.isfinite(value_of(b)).all())
    return _if(safe, lambda: multiply(a, b))


def _power(base: Node, exponent: Node) -> Node | None:
    if base.constant and not exponent.constant and (value_of(base) > 0).all():
        return exp(multiply(exponent, log(base)))
    if base.op is exp:
        return exp(multiply(exponent, base.args[0]))
    if base.constant or not exponent.constant or exponent.shape:
        return None
    n = float(value_of(exponent))
    if n in (0, 0.5, 1):
        return const(1) if n == 0 else sqrt(base) if n == 0.5 else base
    if n == -0.5 or (n.is_integer() and -32 <= n < 0):
        return divide(1.0, power(base, -n))
    if n.is_integer() and 0 < n <= 32:
        lower = _power(base, const(n - 1 if n % 2 else n / 2)) or base
        return multiply(base, lower) if n % 2 else square(lower)
    return None


def _above_one(x: Node) -> Node | None:
    """t, if x is 1 + t."""
    pairs = (x.args, x.args[::-1]) if x.op is add else ()
    return next((other for one, other in pairs if is_number(one, 1)), None)


def _quotient(a: Node, b: Node) -> Node | None:
    """A logistic function that is written out would round to 0 or 1, and its logarithm to -inf."""
    if (excess := _above_one(b)) and excess.op is exp and (a is excess or is_number(a, 1)):
        return expit(excess.args[0] if a is excess else negative(excess.args[0]))
    return a if is_number(b, 1) else None


def _log(x: Node) -> Node | None:
    if (excess := _above_one(x)) and excess.op is exp:
        return softplus(excess.args[0])
    if x.op is exp:
        return x.args[0]
    if x.op is sqrt:
        return multiply(0.5, log(x.args[0]))
    if x.op is expit:
        return negative(softplus(negative(x.args[0])))
    return _if(x.op is subtract and is_number(x.args[0], 1), lambda: log1p(negative(x.args[1])))


def _log1p(x: Node) -> Node | None:
    if x.op is negative and x.args[0].op is expit:
        return negative(softplus(x.args[0].args[0]))
    return _if(x.op is exp, lambda: softplus(x.args[0]))


def _order(a: Node, b: Node) -> Node | None:
    """Decide 0 < exp(x) and expit(x) < 1 as in exact arithmetic, where rounding could reach the bound."""
    positive = is_number(a, 0) and b.op in (exp, expit, softplus)
    return _if(positive or (a.op is expit and is_number(b, 1)), lambda: const(True))


def _junction(absorbing: bool) -> Callable[[Node, Node], Node | None]:
    def rule(a: Node, b: Node) -> Node | None:
        for one, other in ((a, b), (b, a)):
            if _known(one) is not None:
                return const(absorbing) if _known(one) == absorbing else other
        return None

    return rule


def _where(condition: Node, a: Node, b: Node) -> Node | None:
    if _known(condition) is not None:
        return a if _known(condition) else b
    return a if a is b else None


IDENTITIES: dict[Elementwise, Callable[..., Node | None]] = {
    add: lambda a, b: b if is_number(a, 0) else a if is_number(b, 0) else None,
    subtract: lambda a, b: a if is_number(b, 0) else _if(is_number(a, 0), lambda: negative(b)),
    negative: lambda x: x.args[0] if x.op is negative else None,
    multiply: _product,
    strong_multiply: _strong,
    divide: _quotient,
    power: _power,
    log: _log,
    log1p: _log1p,
    less: _order,
    less_equal: _order,
    logical_and: _junction(False),
    logical_or: _junction(True),
    where: _where,
    to_float: lambda x: x if x.dtype == "float" else None,
    to_int: lambda x: x if x.dtype == "int" else None,
}


def pushed(root: Node, move: Callable[[Node], Node], limit: int | None = None) -> Node:
    """`move(root)`, for a move that picks or rearranges elements, applied under the elementwise operations.

    Only what is picked is then computed, in the loop that uses it. Past `limit` operations, it is applied on top.
    """
    order = walk([root], BOUNDARY)
    if not order or (limit is not None and len(order) > limit):
        return move(root)
    moved: dict[Node, Node] = {}
    for node in order:
        for arg in node.args:
            if arg not in moved:
                moved[arg] = move(arg) if arg.shape else arg
        moved[node] = node.op.rebuild(node, [moved[arg] for arg in node.args])
    return moved[root]


class _Boundary:
    """The nodes at which an array's elementwise computation starts."""

    def __contains__(self, node: Any) -> bool:
        return not (node.shape and isinstance(node.op, Elementwise))


BOUNDARY = _Boundary()
