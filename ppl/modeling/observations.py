"""A likelihood's data as users hold them: with gaps, as intervals, as categories, with weights."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.categorical import Categorical
from ppl.distributions.discrete import Bernoulli
from ppl.expressions.graph.data import as_array, first, position
from ppl.expressions.graph.movement import broadcasts_to
from ppl.expressions.graph.node import Shape, value_of
from ppl.expressions.numpy_api.axes import Axes, axes_of, joined
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.dimensions import category_names
from ppl.native.memory import Array


@dataclass(frozen=True, eq=False)
class Between:
    lower: Any
    upper: Any

    @property
    def labelled_axes(self) -> Axes:
        return joined(axes_of(self.lower), axes_of(self.upper), "The upper end")


def between(lower: Any, upper: Any) -> Between:
    """Interval-censored data for `likelihood`: each value is known only to lie from `lower` to `upper`.

    Args:
        lower: The least that each value may be, itself included, or -inf.
        upper: The most that it may be, itself included, or inf. Where the two are equal, the value is exact.
    """
    return Between(lower, upper)


class Observations(NamedTuple):
    """Checked data. The fields are those of `Likelihood`."""

    values: Array
    missing: Array | None = None
    interval: tuple[Array, Array] | None = None


def read_observations(data: Any, dist: Distribution, allow_nan: bool) -> Observations:
    if not isinstance(data, Between):
        values, absent = _with_gaps(data, dist, allow_nan)
        if (bad := np.isinf(values)).any():
            raise ValueError(f"The data have {first(bad, values)}.")
        return Observations(values, absent if absent.any() else None)
    dist.interval()
    ends = [_with_gaps(end, dist, allow_nan)[0] for end in (data.lower, data.upper)]
    if len({end.shape for end in ends} - {()}) > 1:
        raise ValueError(f"The lower ends have shape {ends[0].shape}, but the upper ends {ends[1].shape}.")
    lower, upper = np.broadcast_arrays(*ends)
    for bad, fault in (
        (np.isnan(lower) != np.isnan(upper), "has only one end. Give an open end as -np.inf or np.inf"),
        (lower > upper, "has its ends in the wrong order"),
        ((lower == upper) & np.isinf(lower), "holds no number"),
    ):
        require_no_interval(bad, lower, upper, fault)
    absent = np.isnan(lower)
    exact = np.where(lower == upper, lower, np.nan)
    interval = (np.array(lower), np.array(upper)) if (lower < upper).any() else None
    return Observations(exact, absent if absent.any() else None, interval)


def require_no_interval(bad: Array, lower: Array, upper: Array, fault: str) -> None:
    for at in map(tuple, np.argwhere(bad)[:1]):
        raise ValueError(f"The interval from {lower[at]:g} to {upper[at]:g}{position(at)} {fault}.")


def _with_gaps(data: Any, dist: Distribution, allow_nan: bool) -> tuple[Array, Array]:
    """The data with NaN in what is missing, and where that is."""
    if isinstance(data, Tensor) and not data.node.constant:
        raise TypeError(
            "Its data depend on a variable. Write ppl.factor(name, dist.logp(expression)) for that."
        )
    if class_labels(data, dist) is not None:
        codes = np.asarray(getattr(data, "cat", data).codes)
        data = np.where(codes < 0, np.nan, codes)
    masked = isinstance(data, np.ma.MaskedArray)
    values = as_array(data.data if masked else data).astype(float, copy=False)
    absent = np.asarray((np.ma.getmaskarray(data) if masked else False) | (np.isnan(values) & allow_nan))
    if (bad := np.isnan(values) & ~absent).any():
        raise ValueError(
            f"The data have {first(bad, values)}. To leave missing values out, pass missing='omit' or a masked "
            "array; to use them in the model, missing='impute'."
        )
    return np.where(absent, np.nan, values) if absent.any() else values, absent


def class_labels(data: Any, dist: Distribution) -> list[str] | None:
    """The label of each class, if the data are a pandas Categorical that is to be read by its codes."""
    if isinstance(data, Between):
        lower, upper = class_labels(data.lower, dist), class_labels(data.upper, dist)
        if lower and upper and lower != upper:
            raise ValueError(f"The lower ends have the categories {lower}, but the upper ends {upper}.")
        return lower or upper
    dtype: Any = getattr(data, "dtype", None)
    if getattr(dtype, "name", None) != "category":
        return None
    categories, count = dtype.categories, dist.support.bounds()[1] + 1
    ordinal = any("cutpoints" in member.parameters for member in dist.family())
    of_classes = ordinal or any(isinstance(member, Categorical | Bernoulli) for member in dist.family())
    numeric = categories.dtype.kind in "biuf" or categories.inferred_type == "boolean"
    if numeric:
        # Numbers that already name classes keep their meaning, unless they were put in another order.
        are_classes = of_classes and np.isin(categories.to_numpy(float), np.arange(count)).all()
        reordered = ordinal and dtype.ordered and not categories.is_monotonic_increasing
        if not of_classes or (are_classes and not reordered):
            return None
    kind, labels = type(dist).__name__, category_names(categories)
    listed = ", ".join(labels[:8]) + ", ..." * (len(labels) > 8)
    if not dist.support.discrete or dist.support.bounds()[0] != 0 or count == np.inf:
        raise TypeError(f"The data are categories ({listed}), but {kind} is not a distribution of classes.")
    if len(labels) != count:
        raise ValueError(
            f"The data have {len(labels)} categories ({listed}), but {kind} has {count:g} classes"
            + ", one more than its cutpoints" * ordinal
            + ". List every class, observed or not, with pd.Categorical(values, categories=[...])."
        )
    if ordinal and not (dtype.ordered or (numeric and categories.is_monotonic_increasing)):
        raise ValueError(
            f"{kind} needs classes in order, but the categories ({listed}) are unordered. Give their order with "
            "pd.Categorical(values, categories=[...], ordered=True)."
        )
    return labels


def read_weights(weights: Any, events: Shape) -> Array | None:
    """A weight for each event, or None if all are 1."""
    if isinstance(weights, Tensor):
        if not weights.node.constant:
            raise TypeError("Its weights depend on a variable. Write ppl.factor(name, w * dist.logp(data)).")
        weights = value_of(weights.node)
    array = as_array(weights, "array of weights").astype(float)
    if array.ndim not in (0, len(events)) or not broadcasts_to(array.shape, events):
        raise ValueError(f"The weights have shape {array.shape}, but the observations have {events}.")
    if (bad := ~np.isfinite(array) | (array < 0)).any():
        raise ValueError(f"The weights must be finite and at least 0, but have {first(bad, array)}.")
    return None if (array == 1).all() else np.broadcast_to(array, events)
