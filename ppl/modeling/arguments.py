"""The arrays that a model function was called with, which results hold as `constant_data`."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ppl.expressions.graph.node import Const, Node
from ppl.modeling.dimensions import Dimensions, category_names
from ppl.native.memory import Array

MOST_COPIED = 2**21
"""How many numbers may be copied in all. Arrays that the model's expressions hold are shared, at any size."""


def numeric_arguments(arguments: Mapping[str, Any], nodes: Iterable[Node]) -> dict[str, Array]:
    """Each array or column of numbers, as it is now. A large one that none of the `nodes` holds is left out."""
    held = [node.op.value for node in nodes if isinstance(node.op, Const) and node.shape]
    found, room = {}, MOST_COPIED
    for name, array in _arrays(arguments):
        shared = (own for own in held if own.shape == array.shape and _same_numbers(own, array))
        if (own := next(shared, None)) is not None:
            found[name] = own
        elif array.size <= room:
            found[name], room = array.copy(), room - array.size
            found[name].flags.writeable = False
    return found


def _same_numbers(first: Array, second: Array) -> bool:
    """The first row is tried alone, since most pairs differ there. Allowing for NaN is slow, and rarely needed."""
    return np.array_equal(first[:1], second[:1], equal_nan=True) and (
        np.array_equal(first, second) or np.array_equal(first, second, equal_nan=True)
    )


def note_categories(arguments: Mapping[str, Any], nodes: Iterable[Node], dimensions: Dimensions) -> None:
    """Record the categories of each pandas Categorical, and whether one of the `nodes` holds its codes."""
    held = [node.op.value for node in nodes if isinstance(node.op, Const) and node.shape]
    for name, column in _columns(arguments):
        if getattr(getattr(column, "dtype", None), "name", None) == "category":
            dimensions.categories.setdefault(name, category_names(column.dtype.categories))
            codes = np.asarray(getattr(column, "cat", column).codes)
            if any(own.shape == codes.shape and _same_numbers(own, codes) for own in held):
                dimensions.coded.add(name)


def _arrays(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Array]]:
    for name, column in _columns(arguments):
        if name.isidentifier() and (array := _numbers(column)) is not None:
            yield name, array


def _columns(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A data frame, a Dataset or a dict gives its columns, under their own names if no argument has them."""
    taken = set(arguments)
    for argument, value in arguments.items():
        keys = value if isinstance(value, Mapping) else getattr(value, "columns", None)
        if keys is None:
            yield argument, value
            continue
        for key in keys:
            name = key if isinstance(key, str) and key not in taken else f"{argument}_{key}"
            taken.add(name)
            yield name, value[key]


def _numbers(value: Any) -> Array | None:
    if not isinstance(value, list | tuple) and not hasattr(value, "__array__"):
        return None
    try:
        array = np.ma.filled(value.astype(float), np.nan) if np.ma.isMaskedArray(value) else np.asarray(value)
    except (TypeError, ValueError):  # Rows of different lengths, or something that is not data.
        return None
    return array if array.ndim and array.size and array.dtype.kind in "biuf" else None
