"""Named dimensions and their labels."""

import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ppl.expressions.graph.node import Node, Shape
from ppl.expressions.numpy_api.axes import Axes, Axis
from ppl.expressions.numpy_api.labels import canonical_labels, find_labels, present_labels, shown_label
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.native.memory import Array

Dims: TypeAlias = str | Sequence[str | Mapping[str, Any]] | Mapping[str, Any] | None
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


def category_names(categories: Any) -> list[str]:
    """Categories as text, in which 3 and 3.0 are the same."""
    return [str(label).removesuffix(".0") if isinstance(label, float) else str(label) for label in categories]


class Dimensions:
    """A model's named axes: `sizes` of all, and `labels` of those that have any."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.labels: dict[str, Array] = {}
        self.categories: dict[str, list[str]] = {}
        """What the codes 0, 1, ... stand for, in each likelihood or column that is a pandas Categorical."""
        self.coded: set[str] = set()
        """Those of them whose codes the model uses."""
        self.closed: dict[str, str] = {}
        """Those that a prediction cannot extend to new labels, each with advice."""

    def declare(self, dims: Dims) -> list[str]:
        """The names in a `dims` argument, taking note of the labels or lengths that come with them."""
        if isinstance(dims, set):
            raise TypeError(f"dims is the set {dims}, which has no order. Give a tuple, or a dict of labels.")
        items = [dims] if isinstance(dims, str | Mapping) else () if dims is None else dims
        given = [
            pair for item in items for pair in (item.items() if isinstance(item, Mapping) else [(item, None)])
        ]
        names = [check_name(name, "dimension") for name, _ in given]
        if len(set(names)) < len(names):
            raise ValueError(f"Each axis needs a dimension of its own, but dims is {tuple(names)}.")
        for name, labels in given:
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

        labels = present_labels(values, name)
        if labels.ndim != 1:
            raise ValueError(f"The labels of dimension {name!r} must be a list, or its length.")
        tuples = labels.dtype.kind == "U" and np.strings.startswith(labels, "(").any()  # Their text can vary.
        distinct = pd.Index(canonical_labels(labels) if tuples else labels, tupleize_cols=False)
        for row in np.flatnonzero(distinct.duplicated())[:1]:
            raise ValueError(
                f"Label {shown_label(labels[row])} at row {row} of dimension {name!r} repeats. "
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


class Named(Tensor):
    """A declared variable, which knows its dimensions."""

    __slots__ = ("_dimensions", "dims")

    def __init__(self, node: Node, dims: tuple[str, ...], dimensions: Dimensions, axes: Axes = ()) -> None:
        super().__init__(node, axes or dimensions.axes(dims))
        self.dims, self._dimensions = dims, dimensions

    def _declared_axes(self) -> Axes:
        """Labels may be declared after the variable is, and a default name serves too."""
        return tuple(Axis(dim, self._dimensions.labels.get(dim), declared=True) for dim in self.dims)
