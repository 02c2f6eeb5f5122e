"""Named dimensions, their labels, and indexing by label."""

import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ppl.expressions.graph.data import position
from ppl.expressions.graph.node import Node, Shape
from ppl.expressions.numpy_api.axes import Axes, Axis
from ppl.expressions.numpy_api.labels import as_labels, canonical_labels, find_labels
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.native.memory import Array

__all__ = ["Dimensions", "Dims", "Named", "as_shape", "canonical_labels", "check_name"]

Dims: TypeAlias = str | Sequence[str] | Mapping[str, Any] | None
_UNNAMED = re.compile(r"._dim_\d+$")
RESERVED = ("chain", "draw", "sample", "__sample__")


def check_name(name: object, what: str) -> str:
    """Refuse a name that ArviZ or netCDF could not hold."""
    if not isinstance(name, str):
        raise TypeError(f"The name of a {what} comes first and must be a string, not {name!r}.")
    if name in RESERVED:
        raise ValueError(f"{name!r} is reserved for an axis of the results. Give the {what} another name.")
    if not name.strip(".") or "/" in name or not name.isprintable() or name != name.strip():
        raise ValueError(
            f"{name!r} cannot name a {what}: results could not be saved. Use printable text with no '/', "
            "and no space at either end."
        )
    return str(name)


def as_shape(shape: Any) -> Shape:
    try:
        lengths = tuple(map(operator.index, shape)) if np.ndim(shape) else (operator.index(shape),)
    except TypeError:
        raise TypeError(f"A shape is a whole number or a tuple of them, not {shape!r}.") from None
    if any(length < 0 for length in lengths):
        raise ValueError(f"The shape {lengths} has a negative length.")
    return lengths


def _present(values: Any, name: str) -> Array:
    """Labels of a dimension, of which none may be missing."""
    import pandas as pd

    values = list(values) if isinstance(values, Iterator) else values
    labels = as_labels(values)
    missing = np.asarray(pd.isna(np.array(values, object) if labels.dtype.kind == "U" else labels))
    for at in np.argwhere(missing | np.ma.getmask(values))[:1]:
        raise ValueError(
            f"The label{position(tuple(at[: labels.ndim]))} of dimension {name!r} is missing. Leave out the "
            "rows that have no label, or give them one, as column.fillna('unknown') does."
        )
    return labels


class Dimensions:
    """A model's named axes: `sizes` of all, and `labels` of those that have any."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.labels: dict[str, Array] = {}

    def declare(self, dims: Dims) -> list[str]:
        """The names in a `dims` argument, taking note of the labels or lengths that come with them."""
        if isinstance(dims, set):
            raise TypeError(f"dims is the set {dims}, which has no order. Give a tuple, or a dict of labels.")
        given = [dims] if isinstance(dims, str) else () if dims is None else dims
        names = [check_name(name, "dimension") for name in given]
        if len(set(names)) < len(names):
            raise ValueError(f"Each axis needs a dimension of its own, but dims is {tuple(names)}.")
        for name, labels in dims.items() if isinstance(dims, Mapping) else ():
            if isinstance(labels, int | np.integer):
                self.resize(name, as_shape(labels)[0])
            elif labels is not None:
                self._label(name, labels)
        return names

    def resize(self, name: str, size: int) -> None:
        if self.sizes.setdefault(name, size) != size:
            raise ValueError(f"Dimension {name!r} has length {self.sizes[name]}, but this axis has {size}.")

    def _label(self, name: str, values: Any) -> None:
        import pandas as pd

        labels = _present(values, name)
        if labels.ndim != 1:
            raise ValueError(f"The labels of dimension {name!r} must be a list, or its length.")
        tuples = labels.dtype.kind == "U" and np.strings.startswith(labels, "(").any()  # Their text can vary.
        distinct = pd.Index(canonical_labels(labels) if tuples else labels, tupleize_cols=False)
        for row in np.flatnonzero(distinct.duplicated())[:1]:
            raise ValueError(
                f"Label {_shown(labels[row])} at row {row} of dimension {name!r} repeats. "
                "Give each label once, as np.unique(column) does."
            )
        self.resize(name, len(labels))
        known = self.labels.setdefault(name, labels)
        if known is not labels and (find_labels(known, labels) != np.arange(len(labels))).any():
            raise ValueError(
                f"Dimension {name!r} was declared before with other labels, or in another order."
            )
        labels.flags.writeable = False

    def axes(self, dims: Sequence[str]) -> Axes:
        """A variable's axes, to check labelled data against. One that the user did not name is unknown."""
        return tuple(None if _UNNAMED.search(d) else Axis(d, self.labels.get(d), declared=True) for d in dims)

    def locate(self, name: str, wanted: Any) -> Array:
        """The positions of labels along a dimension."""
        known = self.labels.get(name, np.arange(self.sizes[name]))
        if isinstance(wanted, tuple) and (found := find_labels(known, np.array(str(wanted)))) >= 0:
            return found  # One label that is a tuple, and not a tuple of labels.
        labels = _present(wanted, name)
        found = find_labels(known, labels)
        for at in map(tuple, np.argwhere(found < 0)[:1]):
            some = ", ".join(map(_shown, known[:5])) + (", ..." if len(known) > 5 else "")
            kind = canonical_labels(labels[at])[0].kind
            other = all(label.kind != kind for label in canonical_labels(known))
            raise KeyError(
                f"{_shown(labels[at])}{position(at)} is not a label of {name!r}, which has {some}."
                + f" Its labels are not {kind}." * other
            )
        return found


def _shown(label: Any) -> str:
    return repr(np.asarray(label).item()) if isinstance(label, str | bytes) else str(label)


class Named(Tensor):
    """A declared variable, which knows its dimensions."""

    __slots__ = ("_dimensions", "dims")

    def __init__(self, node: Node, dims: tuple[str, ...], dimensions: Dimensions, axes: Axes = ()) -> None:
        super().__init__(node, axes or dimensions.axes(dims))
        self.dims, self._dimensions = dims, dimensions

    def sel(self, labels: Mapping[str, Any] | None = None, /, **named: Any) -> Tensor:
        """Index by label, as in `a.sel(county=df.county)`. Several columns pick one element for each row."""
        wanted = {**(labels or {}), **named}
        for name in wanted:
            if name not in self.dims:
                raise KeyError(f"{self._name()} has no dimension {name!r}; it has {self.dims}.")
        found = {name: self._dimensions.locate(name, values) for name, values in wanted.items()}
        key = [
            (found[d] if found[d].ndim else int(found[d])) if d in found else slice(None) for d in self.dims
        ]
        return self[tuple(key)]
