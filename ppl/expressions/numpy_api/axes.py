"""The names and labels of axes, which follow an expression so that labelled data are never matched against them.

Arrays combine by position. Where a DataArray, DataFrame or Series says otherwise, it is refused. Reordering it
would not be safe: a plain array beside it may have been in its original order.
"""

import itertools
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ppl.expressions.graph.data import as_array
from ppl.expressions.numpy_api.labels import as_labels, find_labels
from ppl.native.memory import Array


class Axis(NamedTuple):
    name: Any
    labels: Any
    declared: bool = False  # Whether it is a dimension of the model, and not an axis of data.
    strict: bool = False  # Whether it is xarray's, whose labels must be those of a dimension of its name.
    rows: Any = None  # A shuffled frame's row numbers. They are compared with other row numbers only.


Axes: TypeAlias = tuple[Axis | None, ...]
"""An array's last axes, as broadcasting lines them up. None stands for one of which nothing is known."""

_BY_POSITION = "or pass .to_numpy() to take data by position."


def axes_of(value: Any) -> Axes:
    """What a tensor, a graph, or pandas or xarray data, knows of its axes."""
    if (own := getattr(value, "labelled_axes", None)) is not None:
        return tuple(own)
    if hasattr(value, "iloc"):
        return tuple(_axis(index.name, index) if len(index) > 1 else None for index in value.axes)
    if hasattr(value, "dims") and hasattr(value, "indexes"):
        sizes = value.sizes.items()
        return tuple(_axis(dim, value.indexes.get(dim), strict=True) if n > 1 else None for dim, n in sizes)
    return ()


def _axis(name: Any, index: Any, strict: bool = False) -> Axis | None:
    """An unnamed index of the numbers 0 to n - 1 holds row numbers, not labels. xarray names it "index"."""
    if name in (None, "index") and index is not None and index.dtype == int and _is_permutation(index):
        return None if index.is_monotonic_increasing else Axis(None, None, rows=index)
    return Axis(name, index, strict=strict)


def joined(first: Axes, second: Axes, what: str = "An operand") -> Axes:
    """The axes of two arrays that are broadcast together. An error if their names or labels disagree with that."""
    if not any(first):
        return second
    if not any(second):
        return first
    result = []
    for a, b in itertools.zip_longest(first[::-1], second[::-1]):
        if not (a and b):
            result.append(a or b)
            continue
        _require_same_order(Axis(None, a.rows), Axis(None, b.rows), what)
        if not (a.declared and b.declared):
            _require_same_place(a, first, b, second, what)
            _require_same_order(*((b, a) if b.declared else (a, b)), what)
        kept = max(a, b, key=lambda axis: (axis.labels is not None, axis.declared))
        if a.declared and b.declared and a.name != b.name:
            kept = Axis(None, None)
        result.append(kept._replace(rows=b.rows if a.rows is None else a.rows))
    return tuple(result[::-1])


def _require_same_place(a: Axis, first: Axes, b: Axis, second: Axes, what: str) -> None:
    """Refuse an axis that meets one axis of the other array, but has the name or the labels of another."""
    for own, met, others in ((a, b, second), (b, a, first)):
        for other in others:
            if other is None or other is met or (own.name is not None and own.name == met.name):
                continue
            named = own.name is not None and own.name == other.name
            repeated = any(
                axis and axis is not own and axis.name == own.name for axis in (first, second)[own is b]
            )
            if (named and not repeated) or (_same_labels(own, other) and not _same_labels(own, met)):
                raise ValueError(
                    f"{what} pairs the axes {_listed(first)} with {_listed(second)}. Arrays are matched by "
                    f"position, from the last axis: transpose the data or add an axis to them, {_BY_POSITION}"
                )


def _require_same_order(known: Axis, data: Axis, what: str) -> None:
    found = _positions(known, data)
    if found is None or (agree := found == np.arange(len(found))).all():
        return
    if _is_permutation(found) or (known.declared and _conflicts(known, data, found)):
        at = int(np.argmin(agree))
        whose = f"dimension {known.name!r}" if known.declared else "the data that it meets"
        raise ValueError(
            f"{what} has the label {data.labels[at]} at position {at}, but {whose} has {known.labels[at]} "
            f"there. Give both the same order, as .reindex(labels) or .sel(...) does, {_BY_POSITION}"
        )


def _conflicts(dimension: Axis, data: Axis, found: Array) -> bool:
    """Whether data that have only some of a dimension's labels, or none, are misaligned with it."""
    kind, named = as_labels(data.labels).dtype.kind, dimension.name == data.name
    if kind in "iu" and not named:  # The row numbers of a filtered frame can equal labels by chance.
        return False
    shifts = set((found - np.arange(len(found)))[found >= 0].tolist())
    if data.strict:
        return named or bool(shifts)
    # Labels may have been renamed in place, and numbers or dates that all moved equally are a lag.
    return len(shifts | {0} if kind in "US" else shifts) > 1


def _positions(known: Axis, data: Axis) -> Array | None:
    """Where the data's labels are among the known ones, if both axes have as many."""
    import pandas as pd

    if known.labels is None or data.labels is None or len(known.labels) != len(data.labels):
        return None
    if pd.Index(known.labels).equals(pd.Index(data.labels)):
        return np.arange(len(data.labels))
    labels = as_labels(known.labels)
    return find_labels(labels, as_labels(data.labels)) if pd.Index(labels).is_unique else None


def _is_permutation(found: Array) -> bool:
    return np.array_equal(np.sort(found), np.arange(len(found)))


def _same_labels(a: Axis, b: Axis) -> bool:
    return (found := _positions(a, b)) is not None and _is_permutation(found)


def _listed(axes: Axes) -> str:
    def shown(axis: Axis | None) -> str:
        if axis and axis.name is not None:
            return str(axis.name)
        return "any" if axis is None or axis.labels is None else f"[{axis.labels[0]}, ...]"

    return f"({', '.join(map(shown, axes))})"


def indexed(axes: Axes, key: tuple[Any, ...]) -> Axes:
    """All the axes of an array, after indexing. A mask's labels must agree with those of the axes that it covers."""
    masks = [axes_of(item) if any(axes_of(item)) and _is_mask(item) else () for item in key]
    widths = [0 if item is None or item is ... else len(mask) or 1 for item, mask in zip(key, masks)]
    rest, kept, basic = axes, list[Axis | None](), True
    for item, mask, width in zip(key, masks, widths):
        width = len(axes) - sum(widths) if item is ... else width
        covered, rest = rest[:width], rest[width:]
        joined(covered, mask, "The mask")
        if item is ... or (isinstance(item, slice) and item == slice(None)):
            kept += covered
        elif item is None or isinstance(item, slice):
            kept.append(None)
        else:
            basic &= isinstance(item, int | np.integer)
    return (*kept, *rest) if basic else ()


def _is_mask(item: Any) -> bool:
    return bool((item if hasattr(item, "labelled_axes") else as_array(item)).dtype == bool)


def multiplied(left: Axes, right: Axes) -> Axes:
    """All the axes of a product of vectors or matrices, whose inner axes must agree."""
    joined(left, right[:1], "A factor of @")
    joined(left[-1:], right[::-1], "A factor of @")
    return (*left[:-1], *right[1:])
