"""Which rows each refit of `cross_validate` leaves out, and which of them are scored together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppl.expressions.graph import ops
from ppl.expressions.graph.data import position
from ppl.expressions.graph.node import Node, const, value_of
from ppl.expressions.graph.rowwise import weighted
from ppl.expressions.numpy_api.axes import axes_of, joined
from ppl.expressions.numpy_api.tensor import Tensor, as_node, as_tensor
from ppl.modeling.joint import Model
from ppl.modeling.likelihoods import reweighted
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array
from ppl.runner.job import checked_count
from ppl.workflow.checking.times import default_times, sortable
from ppl.workflow.predictive.held_out import Rows
from ppl.workflow.predictive.rows import row_terms, row_weights

FOLDS = 10


@dataclass(frozen=True, eq=False)
class _Table:
    """The rows of one likelihood, flat. Those that are missing have a weight of 0.

    Row i covers the stretch from `starts[i]` to `ends[i]` of a line whose unit cells go to the folds in turn. So a
    row whose weight counts several observations can be shared among folds. Any other row covers one cell.
    """

    name: str
    weights: Array
    starts: Array
    ends: Array
    points: Array
    """The score to which each row contributes: its own, or its group's."""


class Folds:
    """`cross_validate`'s arguments, checked. There are `count` folds, with their `labels`, and `points` scores."""

    def __init__(self, model: Model, names: Sequence[str], folds: Any, groups: Any, time: Any) -> None:
        self.model, self._likelihoods = model, [model.likelihoods[name] for name in names]
        self._weights = {
            own.name: 1.0 * ~np.isnan(_data(own)) if _is_vector(own) else row_weights(own)
            for own in self._likelihoods
        }
        labelled = folds is not None and (isinstance(folds, Mapping | str) or np.ndim(folds) > 0)
        count = None if labelled or folds is None else checked_count(folds, "folds", 2)
        if time is False:
            time = None
            series = [own.name for own in self._likelihoods if own.dist.is_series]
            if series and groups is None and not labelled:
                raise ValueError(
                    f"time cannot be False: each step of {series[0]!r} depends on the earlier ones."
                )
        elif time is None and groups is None and not labelled:
            time = default_times(model, self._weights)
        if time is not None and (labelled or groups is not None):
            raise ValueError("time= leaves out the future, so it cannot go with groups= or a list of folds.")
        self.ordered, self.groups, members = time is not None, None, None
        if groups is not None:
            members, self.groups = self._codes(groups, "groups")
        ends = None
        if labelled:
            starts, labels = self._codes(folds, "folds")
            _require_whole_groups(starts, members, self._weights)
        elif time is not None:
            times, distinct = self._codes(time, "time")
            count = _at_most(count, FOLDS, len(distinct) - 1, "times after the first")
            starts = {name: own * (count + 1) // len(distinct) - 1 for name, own in times.items()}
        elif members is not None and self.groups is not None:
            count = _at_most(count, len(self.groups), len(self.groups), "groups")
            dealt = np.arange(count) if count == len(self.groups) else _shuffled(len(self.groups))
            starts = {name: dealt[own] for name, own in members.items()}
        else:
            rows = sum(copies(weights)[weights > 0].sum() for weights in self._weights.values())
            count = _at_most(count, FOLDS, int(rows), "rows")
            starts, ends = self._dealt(count)
        if not labelled:
            assert count is not None
            labels = (
                self.groups if self.groups is not None and count == len(self.groups) else np.arange(count)
            )
        self.labels, self.count = labels, len(labels)
        if self.count < 2 - self.ordered:
            raise ValueError(
                "cross_validate needs at least two rows, groups or times, to fit some and score the others."
            )
        self._tables, self.points = [], 0
        for name, weights in self._weights.items():
            points = self.points + np.arange(weights.size) if members is None else members[name]
            start, end = starts[name].ravel(), (starts[name] + 1 if ends is None else ends[name]).ravel()
            self._tables.append(_Table(name, weights.ravel(), start, end, points.ravel()))
            self.points = self.points + weights.size if self.groups is None else len(self.groups)

    def _codes(self, given: Any, argument: str) -> tuple[dict[str, Array], Array]:
        """The place of each row's label among the sorted labels of the rows that are present, and those labels."""
        import pandas as pd

        if isinstance(given, Mapping) and given.keys() != self._weights.keys():
            raise ValueError(
                f"{argument} has the likelihoods {list(given)}, but {list(self._weights)} are scored. "
                "To score only some, name them in var_names=."
            )
        if argument == "time":
            given = sortable(given)
        columns = {
            own.name: self._column(own, given[own.name] if isinstance(given, Mapping) else given, argument)
            for own in self._likelihoods
        }
        present = {name: weights > 0 for name, weights in self._weights.items()}
        flat, labels = pd.factorize(np.concatenate([x[present[n]] for n, x in columns.items()]), sort=True)
        codes = {name: np.zeros(mask.shape, int) for name, mask in present.items()}
        for own in self._likelihoods:
            mask = present[own.name]
            codes[own.name][mask], flat = np.split(flat, [mask.sum()])
            for at in np.argwhere(codes[own.name] < 0)[:1]:
                raise ValueError(f"{argument} has no label{position(tuple(at))} of {own.name!r}.")
            if own.dist.is_series:
                _require_no_leak(own.name, codes[own.name], mask, argument)
        if isinstance(given, str) and argument != "time" and given in self.model.dimensions.labels:
            labels = self.model.dimensions.labels[given][labels]
        return codes, np.asarray(labels)

    def _column(self, likelihood: Likelihood, given: Any, argument: str) -> Array:
        """A label for each row, from one for each place on its first axes, or from the name of a dimension."""
        shape = self._weights[likelihood.name].shape
        if isinstance(given, str):
            if given not in (dims := likelihood.dims[: len(shape)]):
                raise ValueError(
                    f"{argument} is {given!r}, but the rows of {likelihood.name!r} lie along {dims}. Give one of "
                    f"those, or a label for each row, as in {argument}=table[{given!r}]."
                )
            places, labels = np.indices(shape)[dims.index(given)], self.model.dimensions.labels.get(given)
            dated = argument == "time" and labels is not None and labels.dtype.kind in "iufM"
            return np.asarray(labels[places] if dated and labels is not None else places)
        column = np.asarray(given, object if isinstance(given, list) and _has_gaps(given) else None)
        if column.shape != shape[: column.ndim] or (shape and not column.ndim and argument == "time"):
            raise ValueError(
                f"{argument} has shape {column.shape}, but the rows of {likelihood.name!r} have {shape}. Give a "
                "label for each row, and for several likelihoods a dict from their names to the labels."
            )
        joined(self.model.dimensions.axes(likelihood.dims[: column.ndim]), axes_of(given), argument)
        return np.broadcast_to(column.reshape(column.shape + (1,) * (len(shape) - column.ndim)), shape)

    def _dealt(self, count: int) -> tuple[dict[str, Array], dict[str, Array]]:
        """Rows in a fixed shuffled order. Likelihoods with equally many rows, as of one table, are dealt alike."""
        starts, ends, small = {}, {}, 0
        for name, weights in self._weights.items():
            counts, order = copies(weights).ravel(), _shuffled(weights.size)
            ends[name] = np.empty(weights.size, int)
            ends[name][order] = counts[order].cumsum()
            if counts.sum() < count:  # Else all such likelihoods would go to the first folds.
                ends[name], small = ends[name] + small, small + counts.sum()
            starts[name] = ends[name] - counts
        return starts, ends

    def _held(self, table: _Table, fold: int | None) -> Array:
        """The weight of each row that a fold scores. For None, that all folds do."""
        if fold is None:
            return np.asarray(table.weights * (table.starts >= 0))
        before, after = ((at + self.count - 1 - fold) // self.count for at in (table.starts, table.ends))
        return np.asarray(
            table.weights / (table.ends - table.starts) * (after - before) * (table.starts >= 0)
        )

    def _trained(self, table: _Table, fold: int) -> Array:
        if self.ordered:
            return table.weights * (table.starts < fold)
        return table.weights - self._held(table, fold)

    def weights(self, fold: int | None) -> Array:
        """How many times a fold counts each point's score: a row by its weight, and a group once."""
        held = sum(np.bincount(t.points, self._held(t, fold), self.points) for t in self._tables)
        return np.asarray(held if self.groups is None else held > 0, float)

    def training(self, fold: int | None) -> Model:
        """The model without the rows that a fold leaves out. Their terms are never computed."""
        if fold is None:
            return self.model
        variables = dict(self.model.variables)
        for table in self._tables:
            likelihood, weights = self.model.likelihoods[table.name], self._trained(table, fold)
            weights = weights.reshape(self._weights[table.name].shape)
            if likelihood.dist.is_series:
                steps = Tensor(weighted(row_terms(self.model, likelihood), weights))
                variables[table.name] = replace(likelihood, term=steps.sum(-1).node)
            elif _is_vector(likelihood):
                variables[table.name] = replace(likelihood, term=_marginal(likelihood, weights > 0))
            else:
                variables[table.name] = reweighted(likelihood, weights)
        return Model(self.model.name, variables, self.model.dimensions)

    def scored(self, fold: int | None) -> tuple[Array, list[Rows]]:
        """The points that a fold scores, and their rows. A row's unit is the place of its point among those."""
        points, found = np.flatnonzero(self.weights(fold)), list[Rows]()
        for table in self._tables:
            if _is_vector(self.model.likelihoods[table.name]):
                for own in range(self.count) if fold is None else [fold]:
                    found += self._conditionals(table, own, points)
                continue
            term = row_terms(self.model, self.model.likelihoods[table.name])
            if self.groups is not None and self.model.likelihoods[table.name].weights is not None:
                term = weighted(term, self._weights[table.name])
            if (rows := np.flatnonzero(self._held(table, fold))).size:
                found.append(Rows(term, rows, np.searchsorted(points, table.points[rows])))
        return points, found

    def _conditionals(self, table: _Table, fold: int, points: Array) -> Iterator[Rows]:
        """The elements of a vector that a fold leaves out, given those that it keeps: one by one, or by group."""
        likelihood: Any = self.model.likelihoods[table.name]
        kept, rows = self._trained(table, fold) > 0, np.flatnonzero(self._held(table, fold))
        units = np.searchsorted(points, table.points[rows])
        if self.groups is None:
            term = likelihood.dist.term_given(as_tensor(likelihood.data), _with_gaps(likelihood, kept)).node
            yield Rows(self.model.bind([term])[0], rows, units)
            return
        for unit in np.unique(units):
            joint = _marginal(likelihood, kept | ((table.points == points[unit]) & (table.weights > 0)))
            term = ops.subtract(joint, _marginal(likelihood, kept))
            yield Rows(self.model.bind([term])[0], np.array([0]), np.array([unit]))

    def labelled(self, values: Array, points: Array) -> Any:
        """Values of some points as a DataArray."""
        import xarray as xr

        if self.groups is not None:
            return xr.DataArray(values, {"group": self.groups[points]}, "group")
        first = self._likelihoods[0]
        if len(self._tables) == 1 and self._weights[first.name].ndim == 1:
            labels = self.model.dimensions.labels.get(first.dims[0])
            return xr.DataArray(
                values, {first.dims[0]: points if labels is None else labels[points]}, first.dims[0]
            )
        names = np.repeat(list(self._weights), [weights.size for weights in self._weights.values()])
        places = np.concatenate([np.arange(weights.size) for weights in self._weights.values()])
        return xr.DataArray(
            values, {"likelihood": ("row", names[points]), "position": ("row", places[points])}, "row"
        )


def _is_vector(likelihood: Likelihood) -> bool:
    """Whether it is one vector of dependent elements, as from a Gaussian process. Each element is then a row."""
    return (
        len(likelihood.shape) == 1 and hasattr(likelihood.dist, "term_given") and likelihood.weights is None
    )


def _data(likelihood: Likelihood) -> Array:
    assert likelihood.data is not None
    return value_of(likelihood.data)


def _with_gaps(likelihood: Likelihood, kept: Array) -> Tensor:
    return Tensor(const(np.where(kept, _data(likelihood), np.nan)))


def _marginal(likelihood: Likelihood, kept: Array) -> Node:
    """The log-density of some elements of a vector."""
    dist: Any = likelihood.dist
    return as_node(dist.term_with_gaps(_with_gaps(likelihood, kept)))


def _has_gaps(labels: list[Any]) -> bool:
    """NumPy would turn a NaN among text into the label "nan"."""
    return any(isinstance(label, float) and label != label for label in labels)


def copies(weights: Array) -> Array:
    """Among how many folds each row may be shared: its weight, if all weights are counts."""
    return np.maximum(weights, 1).astype(int) if (weights % 1 == 0).all() else np.ones(weights.shape, int)


def _shuffled(count: int) -> Array:
    """A permutation that depends on its length alone. NumPy keeps the stream of RandomState fixed for ever."""
    return np.random.RandomState(0).permutation(count)


def _at_most(asked: int | None, default: int, available: int, noun: str) -> int:
    if asked is not None and asked > available:
        raise ValueError(f"folds is {asked:,}, but the number of {noun} is only {available:,}.")
    return max(0, min(asked or default, available))


def _require_no_leak(name: str, codes: Array, present: Array, argument: str) -> None:
    """A step of a series is scored given the earlier ones, so no fitted step may follow one that is left out."""
    latest = np.maximum.accumulate(np.where(present, codes, -1), -1)
    if argument == "time" and (present & (codes < latest)).any():
        raise ValueError(f"time must not decrease along the series {name!r}.")
    if argument != "time" and (present & (codes != latest[..., -1:])).any():
        raise ValueError(
            f"{argument} changes along the series {name!r}, whose steps depend on earlier ones. Give each series "
            f"one label, or leave {argument} out, so that the future is left out."
        )


def _require_whole_groups(
    folds: Mapping[str, Array], groups: Mapping[str, Array] | None, weights: Mapping[str, Array]
) -> None:
    if groups is not None:
        pairs = np.concatenate([np.stack([groups[n][w > 0], folds[n][w > 0]]) for n, w in weights.items()], 1)
        if np.unique(pairs, axis=1).shape[1] > len(np.unique(pairs[0])):
            raise ValueError("A group is scored jointly, so all its rows must have the same label in folds.")
