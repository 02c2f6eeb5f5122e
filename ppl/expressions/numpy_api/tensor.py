"""What users hold: a thin wrapper that gives a node NumPy's operators and dispatch protocols."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.data import as_array
from ppl.expressions.graph.indexing import index
from ppl.expressions.graph.node import Input, Node, Shape, const, input_names, value_of

F = TypeVar("F", bound=Callable[..., Any])
Operand: TypeAlias = Any
"""A Tensor, a number, or data that NumPy can make an array of."""

SPELLINGS: dict[str, Callable[..., Any]] = {}
"""What each NumPy or SciPy function does on tensors, by its name."""


def _forward(name: str) -> Callable[..., "Tensor"]:
    return lambda *args, **options: SPELLINGS[name](*args, **options)


def _reflected(name: str) -> Callable[..., "Tensor"]:
    return lambda self, other: SPELLINGS[name](other, self)


class Tensor:
    """An array whose value depends on the model's variables."""

    __slots__ = ("node",)
    __array_priority__ = 1000
    __pandas_priority__ = 5000

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def size(self) -> int:
        return self.node.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.node.dtype)

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _forward("power"), _reflected("power")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflected("matmul")
    __and__, __rand__ = _forward("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _forward("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _forward("bitwise_xor"), _reflected("bitwise_xor")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __eq__, __ne__ = _forward("equal"), _forward("not_equal")  # type: ignore[assignment]
    __neg__, __pos__ = _forward("negative"), _forward("positive")
    __abs__, __invert__ = _forward("absolute"), _forward("invert")
    __hash__ = object.__hash__
    sum, mean, prod = _forward("sum"), _forward("mean"), _forward("prod")
    var, std, cumsum = _forward("var"), _forward("std"), _forward("cumsum")
    max, min, argmax, argmin = _forward("max"), _forward("min"), _forward("argmax"), _forward("argmin")
    any, all, clip, dot = _forward("any"), _forward("all"), _forward("clip"), _forward("dot")
    ravel, flatten, squeeze = _forward("ravel"), _forward("ravel"), _forward("squeeze")
    swapaxes, repeat, take = _forward("swapaxes"), _forward("repeat"), _forward("take")
    diagonal, trace, astype = _forward("diagonal"), _forward("trace"), _forward("astype")

    def reshape(self, *shape: Any) -> "Tensor":
        return _forward("reshape")(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> "Tensor":
        return _forward("transpose")(self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, key: Any) -> "Tensor":
        items = [as_node(k) if _holds_tensor(k) else k for k in (key if isinstance(key, tuple) else (key,))]
        return Tensor(index(self.node, tuple(items), self._name()))

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError(
            "A model's arrays cannot be changed. Build one with np.where, np.stack or np.concatenate."
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._name()} is a scalar, so it has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if "out" in options:
            raise TypeError("A NumPy array cannot hold a model's variables: write a = a + b, not a += b.")
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _spelling(name)(*args, **options)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        return _spelling(function.__name__)(*args, **options)

    def _known(self, advice: str) -> Any:
        if not self.node.constant:
            raise TypeError(f"{self!r} has no value while the model is declared. {advice}")
        return value_of(self.node).astype(self.dtype)

    def __bool__(self) -> bool:
        advice = "Write np.where(condition, a, b) for `if`, & | ~ for `and or not`, and np.maximum for max."
        return bool(self._known(advice))

    def __float__(self) -> float:
        advice = "Write np.exp for math.exp, and likewise for the rest of `math`."
        return float(self._known(advice))

    def __index__(self) -> int:
        value = self._known(
            "To index data by it, write ppl.constant(data)[index]; to round it, .astype(int)."
        )
        return int(value.__index__())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        advice = (
            "Write np.stack([a, b]) for np.array([a, b]); ppl.constant(data) for a data frame, a sparse matrix "
            "or data indexed by a variable; ppl.logsumexp and ppl.softmax for SciPy's. "
            "A masked array cannot be an operand, since its mask would be lost."
        )
        return np.asarray(self._known(advice), dtype)

    def _name(self) -> str:
        return repr(self.node.op.name) if isinstance(self.node.op, Input) else "an array"

    def sources(self) -> str:
        """The first few variables that it depends on."""
        names = input_names([self.node])
        return ", ".join(names[:6] + ["..."] * (len(names) > 6))

    def __repr__(self) -> str:
        return f"Tensor(of {self.sources() or 'data'}, shape {self.shape})"


def _spelling(name: str) -> Callable[..., Any]:
    if name not in SPELLINGS:
        raise TypeError(
            f"{name} is not available on a model's variables. ppl's docs list the functions that are."
        )
    return SPELLINGS[name]


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor)


def as_node(value: Operand, what: str = "operand") -> Node:
    """The node for a tensor, a list of tensors, or a copy of the user's data."""
    if isinstance(value, Tensor):
        return value.node
    if isinstance(value, Node):
        return value
    if _holds_tensor(value):
        return as_node(SPELLINGS["stack"](value))
    return const(as_array(value, what))


def as_tensor(value: Operand, what: str = "operand") -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(as_node(value, what))


def lift(op: ops.Elementwise) -> Callable[..., Tensor]:
    """An elementwise operation as a function of tensors and data."""
    return lambda *operands: Tensor(op(*map(as_node, operands)))


def spelt(*names: str) -> Callable[[F], F]:
    """Register a function under NumPy's or SciPy's names for it."""

    def register(function: F) -> F:
        SPELLINGS.update(dict.fromkeys(names, function))
        return function

    return register
