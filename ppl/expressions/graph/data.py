"""Users' data, as they hold it, turned into clean arrays; and the words for pointing at one element."""

import datetime
import decimal
import numbers
from typing import Any

import numpy as np

from ppl.native.memory import Array

_REAL = (numbers.Real, decimal.Decimal, np.bool_)
_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)
_ADVICE: dict[tuple[type, ...], str] = {
    _TIMES: " Count time in a unit, as in (dates - dates.min()) / np.timedelta64(1, 'D').",
    (str, bytes, tuple): " To index by labels, declare dims={...} and use .sel(...).",
}


def as_array(data: Any, what: str = "data") -> Array:
    """Numbers from a list, an array or a data frame's column. Missing entries become NaN."""
    rows = data if isinstance(data, list | tuple) else [data]
    if any(issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, rows))):
        raise TypeError(
            f"The {what} is or holds a masked array, whose mask would be lost here. Only a likelihood's own "
            "data may be masked; elsewhere use .filled(value), or leave the masked rows out."
        )
    if hasattr(data, "tocsr"):
        raise TypeError(
            f"The {what} is a sparse matrix, which only `ppl.constant(A) @ x` takes: use .toarray()."
        )
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"The {what} is not a rectangular array: its rows differ in length.") from error
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "c":
        raise TypeError(f"The {what} must be real numbers, but is complex. Use its .real and .imag apart.")
    kinds = set(map(type, array.flat)) if array.dtype.kind == "O" else {object}
    if kinds and kinds <= {bool, np.bool_}:  # As pandas leaves a mask after fillna.
        return array.astype(bool)
    values = np.empty(array.shape)
    item: Any
    for index, item in np.ndenumerate(array):
        if item is None or type(item).__name__ == "NAType":
            values[index] = np.nan
        elif array.dtype.kind == "O" and issubclass(type(item), _REAL):
            values[index] = item
        else:
            shown = item.item() if isinstance(item, np.str_) else item
            advice = "".join(text for types, text in _ADVICE.items() if isinstance(item, types))
            raise TypeError(f"The {what} must be real numbers, but has {shown!r}{position(index)}.{advice}")
    return values


def position(index: tuple[int, ...]) -> str:
    """For example " at row 3, column 1"; nothing for a scalar."""
    if len(index) > 2:
        return f" at index {tuple(map(int, index))}"
    return "".join(f"{word} {i}" for word, i in zip((" at row", ", column"), index))


def first(bad: Array, values: Array) -> str:
    """The first offending value and where it is, as in "2.9 at row 1 (and 4 more)"."""
    bad, values = np.broadcast_arrays(bad, values)
    index = np.unravel_index(np.argmax(bad), bad.shape)
    others = np.count_nonzero(bad) - 1
    number = repr(float(values[index])).removesuffix(".0")
    return number + position(tuple(map(int, index))) + (f" (and {others} more)" if others else "")
