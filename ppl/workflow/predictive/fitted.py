"""A result's draws, lined up by label with a model that may hold other data."""

import json
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppl.diagnostics.results import dataset
from ppl.expressions.graph.node import Input
from ppl.expressions.numpy_api.labels import ROUNDED, as_labels, canonical_labels, find_labels
from ppl.modeling.joint import Model
from ppl.modeling.variables import Likelihood, Prior, Variable
from ppl.native.memory import Array
from ppl.runner.inputs import PROBE_DIMS
from ppl.workflow.predictive.forward import Extension
from ppl.workflow.predictive.groups import groups_of
from ppl.workflow.predictive.same_data import other_gaps, require_same_categories

if TYPE_CHECKING:
    import xarray


class Alignment(NamedTuple):
    """Where each label of each of a variable's axes is in the result, or -1; and what is new, if anything."""

    positions: list[Array]
    extension: Extension | None


class Fit:
    """`moved` names the latent variables of the run, kept or not, and `fitted` those that this model has too."""

    def __init__(self, model: Model, idata: Any, verb: str, chosen: Collection[str] = ()) -> None:
        self.model, self.verb, self.groups = model, verb, groups_of(idata, model)
        self.posterior = self.groups["posterior"]
        self.data: Any = self.groups.get("fit_observed_data", self.groups.get("observed_data", {}))
        """The data that were fitted."""
        # A result from elsewhere does not say what it left out, so nothing may be taken to be new.
        blocks = json.loads(self.posterior.attrs.get("samplers", "null")) or [{"variables": model.latents}]
        self.moved = dict.fromkeys(name for block in blocks for name in block["variables"])
        self.fitted = [name for name in model.latents if name in self.moved or self.kept(name)]
        require_same_categories(model, self.posterior)
        self.stale = other_gaps(model, self.data, self.fitted)
        """The imputed values that were fitted to other data."""
        self.unmatched: set[str] = set()
        """Those of them whose elements all count as new, whatever their labels."""
        self._alignments: dict[str, Alignment] = {}
        if not self.fitted and not chosen:
            raise ValueError(
                f"{verb} needs a fit of this model, but the result has none of its latent variables. "
                f"It has: {', '.join(map(str, self.posterior.data_vars))}."
                + " Pass the draws of a renamed variable with given=, or name a new one in redraw=."
                * (verb == "predict")
            )

    def kept(self, name: str) -> bool:
        return name in dataset(self.groups, "posterior", name)

    def stored(self, name: str) -> "xarray.DataArray":
        if name in self.model.likelihoods:
            return self.data[name]  # type: ignore[no-any-return]
        if not self.kept(name):
            raise ValueError(
                f"{self.verb} needs {name!r}, which was fitted but is not in the result. Drawing it afresh "
                f"would ignore the data. Sample again with it in keep=.{self._or_redraw(name)}"
            )
        stored = dataset(self.groups, "posterior", name)[name]
        for dim in {"chain", "draw"}.difference(stored.dims):
            raise ValueError(
                f"{name!r} has no dimension {dim!r} in the result. Select with a list: {dim}=[0]."
            )
        return stored

    def _or_redraw(self, name: str) -> str:
        return f" If all of it is new, pass redraw={[name]}." * (self.verb == "predict")

    def positions(self, name: str, stored: "xarray.DataArray") -> list[Array]:
        """Where each label of each of a variable's axes is in an array of the result, or -1."""
        variable = self.model.variables[name]
        dims = tuple(dim for dim in stored.dims if dim not in ("chain", "draw", *PROBE_DIMS))
        if set(dims) != set(variable.dims):
            raise ValueError(
                f"{name!r} was fitted with the dimensions {dims}, but now has {variable.dims}.{self._or_redraw(name)}"
            )
        found = [self._positions(variable, dim, stored) for dim in variable.dims]
        return [np.full_like(found[0], -1), *found[1:]] if name in self.unmatched else found

    def alignment(self, name: str) -> Alignment:
        if name not in self._alignments:
            stored = self.stored(name)
            positions = self.positions(name, stored)
            whole = all((found >= 0).all() for found in positions)
            extension = None if whole else self._extension(self.model.variables[name], positions, stored)
            self._alignments[name] = Alignment(positions, extension)
        return self._alignments[name]

    def is_whole(self, name: str) -> bool:
        """Whether the result has draws of all of a variable's elements."""
        try:
            return not self.alignment(name).extension
        except ValueError:
            return False

    def lists_all(self, name: str) -> bool:
        """Whether the model has as many elements of a variable as were fitted."""
        variable, sizes = self.model.variables[name], self.stored(name).sizes
        return variable.shape == tuple(sizes[dim] for dim in variable.dims)

    def continues(self, variable: Variable) -> bool:
        """Whether a likelihood is a series with steps that the fitted data did not have."""
        if (time := _time(variable)) is None:
            return False
        if (
            not self.data
            and variable.name not in self.model.observed
            and any(self.model.dimensions.axes([time]))
        ):
            warnings.warn(
                f"The result has no observed_data, so {variable.name!r} is drawn from its start and does not continue "
                f"the fitted series. For a forecast pass the whole result; otherwise, redraw={[variable.name]}.",
                stacklevel=4,
            )
        if (stored := self.data.get(variable.name)) is None:
            return False
        if time in stored.dims and time in self.model.dimensions.labels:
            return bool((self._positions(variable, time, stored) < 0).any())
        return bool(self.model.dimensions.sizes[time] > stored.sizes.get(time, np.inf))

    def _positions(self, variable: Variable, dim: str, stored: "xarray.DataArray") -> Array:
        labels, old = self.model.dimensions.labels.get(dim), as_labels(stored[dim].values)
        if labels is None:
            size = self.model.dimensions.sizes[dim]
            time = dim == _time(variable) and not dim.startswith(f"{variable.name}_dim_")
            if size != len(old) and not time:
                raise ValueError(
                    f"{variable.name!r} was fitted with length {len(old)} along {dim!r}, but now has {size}, and "
                    "without labels there is no telling which elements are the same. Declare "
                    f"dims={{name: labels}} in both models.{self._or_redraw(variable.name)}"
                )
            return np.where(np.arange(size) < len(old), np.arange(size), -1)
        found = find_labels(old, labels)
        if (found < 0).any():
            if advice := self.model.dimensions.closed.get(dim):
                raise ValueError(
                    f"{variable.name!r} was fitted with {old[0]}, but now has {labels[0]}. {advice}"
                )
            _require_really_new(dim, old, labels, labels[found < 0])
        labelled = json.loads(self.posterior.attrs.get("labelled", "null"))
        if (
            labelled is not None
            and dim not in labelled
            and not np.array_equal(labels, np.arange(len(labels)))
        ):
            raise ValueError(
                f"Dimension {dim!r} was fitted without labels, so there is no telling which element "
                f"{labels[0]} is. Declare dims={{name: labels}} in both models."
            )
        return found

    def _extension(self, variable: Variable, positions: list[Array], stored: "xarray.DataArray") -> Extension:
        """New elements are drawn given the old. That needs independent events, or a series to continue."""
        rank = len(positions)
        batch = rank - variable.dist.event_ndim if isinstance(variable, Prior | Likelihood) else 0
        new, steps = np.zeros((1,) * rank, bool), 0
        for axis, (dim, found) in enumerate(zip(variable.dims, positions)):
            if (found >= 0).all():
                continue
            refusal = f"{self.verb} cannot extend {variable.name!r} to new labels of {dim!r}"
            if dim == _time(variable):
                steps = stored.sizes[dim]
                if not np.array_equal(found[:steps], np.arange(steps)):
                    raise ValueError(
                        f"{refusal}: list all {steps} fitted steps, in order, and then the new ones."
                    )
            elif axis < batch:
                new = new | (found < 0).reshape(-1, *(1,) * (rank - 1 - axis))
            else:
                raise ValueError(
                    f"{refusal}: its elements are not independent along that dimension, so new ones would have "
                    "to be drawn given the fitted ones. Fit a model that includes the new labels."
                )
        return Extension(new, steps)

    def values(self, names: Iterable[str]) -> tuple[dict[str, Array], dict[str, Array]]:
        """The chains and draws at which all these were kept, and their values there, on one first axis.

        New elements hold a copy of some old one. Observed data have a first axis of length 1.
        """
        stored = {name: self.stored(name) for name in names}
        leading = {dim: np.atleast_1d(self.posterior[dim].values) for dim in ("chain", "draw")}
        for name, array in stored.items():
            if "draw" in array.dims and name not in self.posterior:
                leading["draw"] = np.intersect1d(leading["draw"], array["draw"].values)
        if not leading["chain"].size * leading["draw"].size:
            raise ValueError(
                f"{self.verb} needs draws at which all of {list(stored)} were kept, but has none."
            )
        values = {}
        for name, array in stored.items():
            variable = self.model.variables[name]
            if "draw" in array.dims and array.sizes["draw"] != len(leading["draw"]):
                array = array.sel(draw=leading["draw"])
            own = [dim for dim in leading if dim in array.dims]
            value = array.transpose(*own, *variable.dims).values
            value = value.reshape(-1, *value.shape[len(own) :])
            for axis, found in enumerate(self.alignment(name).positions, 1):
                if not np.array_equal(found, np.arange(value.shape[axis])):
                    value = value.take(found, axis)
            self._require_possible(variable, value)
            values[name] = value
        return leading, values

    def _require_possible(self, variable: Variable, value: Array) -> None:
        """The model's expressions rely on each variable's range, as when it is an index."""
        assert isinstance(variable.node.op, Input)
        low, high = variable.node.op.bounds
        if value.size and variable.name in self.model.recordable:
            for extreme in (value.min(), value.max()):
                slack = 1e-6 * abs(extreme) * (value.dtype.kind == "f")  # Draws may have been rounded.
                if not low - slack <= extreme <= high + slack:
                    raise ValueError(
                        f"The result has {extreme:g} as a draw of {variable.name!r}, which in this model lies from "
                        f"{low:g} to {high:g}. {self.verb} needs a model that allows the fitted values."
                    )


def _time(variable: Variable) -> str | None:
    """The dimension along which its distribution can draw later steps given the earlier."""
    axis: int | None = getattr(getattr(variable, "dist", None), "time_axis", None)
    return None if axis is None else variable.dims[axis]


def _folded(label: str) -> str:
    """Text without its case, spaces, underscores and accents."""
    return re.sub(r"[\s_\u0300-\u036f]", "", unicodedata.normalize("NFKD", label).casefold())


def _require_really_new(dim: str, old: Array, labels: Array, new: Array) -> None:
    """Refuse unmatched labels that may be fitted ones in another form: they would be drawn from the prior."""
    was, now = ({label.kind for label in canonical_labels(side)} for side in (old, labels))
    if was.isdisjoint(now) or any(ROUNDED in kind for kind in was ^ now):
        raise ValueError(
            f"Dimension {dim!r} was fitted with {' and '.join(sorted(was))} as labels, such as {old[0]}, but now "
            f"has {' and '.join(sorted(now))}, such as {new[0]}. Use the same kind in both models."
        )
    if old.dtype.kind == new.dtype.kind == "U":
        absent = {_folded(label): label for label in old[find_labels(labels, old) < 0].tolist()}
        for label in (label for label in new.tolist() if _folded(label) in absent):
            raise ValueError(
                f"Label {label!r} of dimension {dim!r} differs from the fitted {absent[_folded(label)]!r} only in "
                "case, spacing or accents. Spell it as in the fit. If it is another group, list the fitted label too."
            )
    if {old.dtype.kind, new.dtype.kind} in ({"f"}, {"f", "i"}):
        ordered = np.sort(old)
        near = ordered.take(np.searchsorted(ordered, new) - np.array([[1], [0]]), mode="clip")
        gap = abs(near - new)
        for side, row in np.argwhere((gap < 1e-13 * abs(near)) & (gap < 1e-3))[:1]:
            raise ValueError(
                f"Label {new[row]} of dimension {dim!r} differs from the fitted {near[side, row]} only by "
                "rounding. Round the labels in both models, as np.round(labels, 10) does."
            )
