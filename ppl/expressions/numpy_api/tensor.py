"""What users hold: a thin wrapper that gives a node NumPy's operators and dispatch protocols."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.data import as_array
from ppl.expressions.graph.indexing import index
from ppl.expressions.graph.node import Input, Node, Shape, const, input_names, value_of
from ppl.expressions.numpy_api.axes import Axes, axes_of, indexed, joined, multiplied
from ppl.expressions.numpy_api.labels import locate_labels

F = TypeVar("F", bound=Callable[..., Any])
Operand: TypeAlias = Any
"""A Tensor, a number, or data that NumPy can make an array of."""

SPELLINGS: dict[str, Callable[..., Any]] = {}
"""What each NumPy or SciPy function does on tensors, by its name."""
FILLING = "For x[i] = value in a NumPy array, write x = ppl.constant(x).at[i].set(value)."
_KEEP_AXES = (np.where, np.clip, np.astype, np.round, np.copy)


def _apply(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """One of NumPy's functions on tensors. Labelled axes are checked, and follow where it keeps them in place."""
    axes: Axes = ()
    if function in _KEEP_AXES or (isinstance(function, np.ufunc) and function.signature is None):
        axes = functools.reduce(joined, map(axes_of, (*args, *options.values())))
    elif function in (np.matmul, np.dot) and any(map(axes_of, args)) and {*map(np.ndim, args)} <= {1, 2}:
        axes = multiplied(*map(_all_axes, args))
    elif function is np.transpose and not any(order is not None for order in (*args[1:], *options.values())):
        axes = _all_axes(args[0])[::-1]
    result = _spelling(function.__name__)(*args, **options)
    return Tensor(result.node, axes) if any(axes) else result


def _all_axes(value: Operand) -> Axes:
    known = axes_of(value)
    return (None,) * (np.ndim(value) - len(known)) + known


def _forward(function: Any) -> Callable[..., "Tensor"]:
    return lambda *args, **options: _apply(function, args, options)


def _operator(function: Any) -> Callable[..., "Tensor"]:
    """As with NumPy's arrays, an operand whose `__array_ufunc__` is None, such as a kernel, answers for itself."""
    return lambda a, b: (
        NotImplemented if getattr(b, "__array_ufunc__", True) is None else _apply(function, (a, b), {})
    )


def _reflected(function: Any) -> Callable[..., "Tensor"]:
    return lambda self, other: _apply(function, (other, self), {})


class Tensor:
    """An array whose value depends on the model's variables: what a declaration returns, and arithmetic on that.

    It has an array's `shape`, `ndim`, `size`, `dtype` and `T`, its operators and indexing, and methods such as `sum`
    and `reshape`. NumPy's functions take it. It has no value until the model is sampled.
    """

    __slots__ = ("labelled_axes", "node")
    __array_priority__ = 1000
    __pandas_priority__ = 5000

    def __init__(self, node: Node, labelled_axes: Axes = ()) -> None:
        self.node, self.labelled_axes = node, labelled_axes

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

    __add__, __radd__ = _operator(np.add), _reflected(np.add)
    __sub__, __rsub__ = _forward(np.subtract), _reflected(np.subtract)
    __mul__, __rmul__ = _operator(np.multiply), _reflected(np.multiply)
    __truediv__, __rtruediv__ = _forward(np.divide), _reflected(np.divide)
    __floordiv__, __rfloordiv__ = _forward(np.floor_divide), _reflected(np.floor_divide)
    __mod__, __rmod__ = _forward(np.remainder), _reflected(np.remainder)
    __pow__, __rpow__ = _forward(np.power), _reflected(np.power)
    __matmul__, __rmatmul__ = _forward(np.matmul), _reflected(np.matmul)
    __and__, __rand__ = _forward(np.bitwise_and), _reflected(np.bitwise_and)
    __or__, __ror__ = _forward(np.bitwise_or), _reflected(np.bitwise_or)
    __xor__, __rxor__ = _forward(np.bitwise_xor), _reflected(np.bitwise_xor)
    __lt__, __le__ = _forward(np.less), _forward(np.less_equal)
    __gt__, __ge__ = _forward(np.greater), _forward(np.greater_equal)
    __eq__, __ne__ = _forward(np.equal), _forward(np.not_equal)  # type: ignore[assignment]
    __neg__, __pos__ = _forward(np.negative), _forward(np.positive)
    __abs__, __invert__ = _forward(np.absolute), _forward(np.invert)
    __hash__ = object.__hash__
    sum, mean, prod = _forward(np.sum), _forward(np.mean), _forward(np.prod)
    var, std, cumsum, cumprod = _forward(np.var), _forward(np.std), _forward(np.cumsum), _forward(np.cumprod)
    max, min, argmax, argmin = _forward(np.max), _forward(np.min), _forward(np.argmax), _forward(np.argmin)
    any, all, clip, dot = _forward(np.any), _forward(np.all), _forward(np.clip), _forward(np.dot)
    ravel, flatten, squeeze = _forward(np.ravel), _forward(np.ravel), _forward(np.squeeze)
    swapaxes, repeat, take = _forward(np.swapaxes), _forward(np.repeat), _forward(np.take)
    diagonal, trace, astype = _forward(np.diagonal), _forward(np.trace), _forward(np.astype)

    def reshape(self, *shape: Any) -> "Tensor":
        return _forward(np.reshape)(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> "Tensor":
        return _forward(np.transpose)(self, axes[0] if len(axes) == 1 else axes or None)

    def __getitem__(self, key: Any) -> "Tensor":
        key = key if isinstance(key, tuple) else (key,)
        items = [as_node(k) if _holds_tensor(k) else k for k in key]
        node = index(self.node, tuple(items), self._name())
        return Tensor(node, indexed(_all_axes(self), key) if any(self.labelled_axes) else ())

    def sel(self, labels: Mapping[str, Any] | None = None, /, **named: Any) -> "Tensor":
        """Index by label, as in `a.sel(county=df.county)`. Several columns pick one element for each row.

        It takes a declared variable, or elementwise arithmetic on such. Give a dict for names with spaces.
        """
        axes, key = self._declared_axes(), list[Any]([slice(None)] * self.ndim)
        names = [axis and axis.name for axis in axes]
        for name, wanted in {**(labels or {}), **named}.items():
            if names.count(name) != 1:
                raise KeyError(
                    f"{self._name()} has no single dimension {name!r}; it has {tuple(names)}. "
                    "To name the axes of an expression, use ppl.derived(name, expression, dims=...)."
                )
            at = names.index(name)
            axis = axes[at]
            known = np.arange(self.shape[at]) if axis is None or axis.labels is None else axis.labels
            found = locate_labels(name, known, wanted)
            key[at] = found if found.ndim else int(found)
        return self[tuple(key)]

    def _declared_axes(self) -> Axes:
        """Those that are a dimension of the model. One of length 1 that was broadcast no longer is."""
        return tuple(
            axis if axis and axis.declared and (axis.labels is None or len(axis.labels) == length) else None
            for axis, length in zip(_all_axes(self), self.shape)
        )

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise TypeError("A model's arrays cannot be changed. Write x = x.at[i].set(value) for x[i] = value.")

    @property
    def at(self) -> Any:
        """For a copy with some elements changed: `x.at[index].set(value)`, or `.add(value)`."""
        return SPELLINGS["Tensor.at"](self)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self._name()} is a scalar, so it has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[i] for i in range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if "out" in options:
            raise TypeError("A NumPy array cannot hold a model's variables: write a = a + b, not a += b.")
        if method != "__call__":
            return _spelling(f"{ufunc.__name__}.{method}")(*args, **options)
        return _apply(ufunc, args, options)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Any:
        if function in (np.linalg.diagonal, np.linalg.trace):  # These use the last two axes.
            args = (np.moveaxis(args[0], (-2, -1), (0, 1)),)
        return _apply(function, args, options)

    def _known(self, advice: str) -> Any:
        if not self.node.constant:
            raise TypeError(f"{self!r} has no value while the model is declared. {advice}")
        return value_of(self.node).astype(self.dtype)

    def __bool__(self) -> bool:
        advice = "Write np.where(condition, a, b) for `if`, & | ~ for `and or not`, and np.maximum for max."
        return bool(self._known(advice))

    def __float__(self) -> float:
        advice = f"Write np.exp for math.exp, and likewise for the rest of `math`. {FILLING}"
        return float(self._known(advice))

    def __index__(self) -> int:
        value = self._known(
            "To index data by it, write ppl.constant(data)[index]; to round it, .astype(int)."
        )
        return int(value.__index__())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        advice = (
            "Write np.stack([a, b]) for np.array([a, b]); np.hstack for np.r_; np.block for block_diag; "
            "ppl.constant(data) for an xarray DataArray or a sparse matrix on the left of a variable, and for "
            "data indexed by one; ppl.logsumexp, ppl.softmax and ppl.expm for SciPy's. A masked array cannot be "
            f"an operand, since its mask would be lost. {FILLING}"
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
    return value if isinstance(value, Tensor) else Tensor(as_node(value, what), axes_of(value))


def lift(op: ops.Elementwise) -> Callable[..., Tensor]:
    """An elementwise operation as a function of tensors and data."""
    return lambda *operands: Tensor(op(*map(as_node, operands)))


def spelt(*names: str) -> Callable[[F], F]:
    """Register a function under NumPy's or SciPy's names for it."""

    def register(function: F) -> F:
        SPELLINGS.update(dict.fromkeys(names, function))
        return function

    return register
