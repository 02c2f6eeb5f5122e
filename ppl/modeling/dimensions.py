"""Named dimensions, their labels, and indexing by label."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ppl.expressions.graph.data import position
from ppl.expressions.graph.node import Node, Shape
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.native.memory import Array

Dims: TypeAlias = str | Sequence[str] | Mapping[str, Any] | None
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


def _tuples_as_text(values: Any) -> Any:
    """netCDF holds no tuples, which name the nodes of a networkx grid."""
    listed = isinstance(values, list | tuple) and any(isinstance(label, tuple) for label in values)
    return [str(label) for label in values] if listed else values


def as_labels(values: Any) -> Array:
    """Labels as numbers, dates or text, whatever held them."""
    labels = np.array(_tuples_as_text(values))
    if labels.dtype.kind in "OT":
        import pandas as pd

        inferred = pd.Index(labels.ravel().tolist(), tupleize_cols=False)
        plain = isinstance(inferred.dtype, np.dtype) and inferred.dtype.kind != "O"
        labels = np.array(inferred if plain else [str(label) for label in labels.flat]).reshape(labels.shape)
    return labels


class Dimensions:
    """A model's named axes: `sizes` of all, and `labels` of those that have any."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.labels: dict[str, Array] = {}

    def declare(self, dims: Dims) -> list[str]:
        """The names in a `dims` argument, taking note of the labels or lengths that come with them."""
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

        values = _tuples_as_text(values)
        if np.ndim(values) != 1:
            raise ValueError(f"The labels of dimension {name!r} must be a list, or its length.")
        labels = as_labels(values)
        for problem, bad in (
            ("is missing", pd.isna(np.array(values))),
            ("repeats", pd.Index(labels).duplicated()),
        ):
            if bad.any():
                row = int(np.argmax(bad))
                raise ValueError(
                    f"Label {labels[row].item()!r} at row {row} of dimension {name!r} {problem}. "
                    "Give each label once, as np.unique(column) does."
                )
        self.resize(name, len(labels))
        if not np.array_equal(self.labels.setdefault(name, labels), labels):
            raise ValueError(
                f"Dimension {name!r} was declared before with other labels, or in another order."
            )
        labels.flags.writeable = False

    def locate(self, name: str, wanted: Any) -> Array:
        """The positions of labels along a dimension."""
        import pandas as pd

        labels = as_labels(wanted)
        known = self.labels.get(name, np.arange(self.sizes[name]))
        found = np.asarray(pd.Index(known).get_indexer(labels.ravel())).reshape(labels.shape)
        if (found < 0).any():
            at = tuple(map(int, np.unravel_index(np.argmin(found), found.shape)))
            some = ", ".join(map(repr, known[:5].tolist())) + (", ..." if len(known) > 5 else "")
            raise KeyError(
                f"{labels[at].item()!r}{position(at)} is not a label of {name!r}, which has {some}."
            )
        return found


class Named(Tensor):
    """A declared variable, which knows its dimensions."""

    __slots__ = ("_dimensions", "dims")

    def __init__(self, node: Node, dims: tuple[str, ...], dimensions: Dimensions) -> None:
        super().__init__(node)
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
