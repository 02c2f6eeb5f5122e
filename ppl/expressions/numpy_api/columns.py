"""polars columns on the left of an operator. Unlike NumPy and pandas, polars never lets the right operand answer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ppl.expressions.numpy_api.tensor import Tensor

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OPERATORS = (*_ARITHMETIC, "lt", "le", "gt", "ge", "eq", "ne")


def deferring(argument: Any) -> Any:
    """A polars column as one that leaves operations with a tensor to the tensor. Anything else as it is."""
    kind: type = type(argument)
    return _subclass(kind)(argument) if kind.__module__ == "polars.series.series" else argument


@functools.cache
def _subclass(series: type) -> type:
    def operator(original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, other: NotImplemented if isinstance(other, Tensor) else original(self, other)

    return type("Series", (series,), {f"__{n}__": operator(getattr(series, f"__{n}__")) for n in _OPERATORS})


@contextlib.contextmanager
def explaining_polars() -> Iterator[None]:
    """Say what to write for a column that did not come through `deferring`, such as one of a data frame."""
    try:
        yield
    except TypeError as error:
        if "Python type 'ppl." not in str(error):
            raise
        raise TypeError(
            "A polars column cannot stand on the left of a variable. Write a * column, or ppl.constant(column) * a."
        ) from error
