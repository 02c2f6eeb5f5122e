"""Whether codes and imputed values mean in a model's data what they meant in the fit's."""

import json
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from ppl.expressions.graph.node import value_of
from ppl.modeling.dimensions import category_names
from ppl.modeling.joint import Model
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array


def require_same_categories(model: Model, posterior: Any) -> None:
    """Refuse a pandas Categorical whose codes stand for other categories than they did in the fit."""
    dimensions = model.dimensions
    for name, then in json.loads(posterior.attrs.get("categories", "{}")).items():
        if _agree(then, now := dimensions.categories.get(name, then)):
            continue
        if name not in model.likelihoods:
            # A predictor that is matched by the labels of a dimension may have any categories.
            was_labelled = _among(then, (index.values for index in posterior.indexes.values()))
            if _among(now, dimensions.labels.values()) or (was_labelled and name not in dimensions.coded):
                continue
        code = next(code for code, (old, new) in enumerate(zip(then, now)) if old != new)
        raise ValueError(
            f"The categories of {name!r} are not those of the fit: code {code} stood for {then[code]!r}, and now "
            f"stands for {now[code]!r}. Give the new data the fitted dtype, as new.astype(old.dtype) does."
        )


def _agree(first: list[str], second: list[str]) -> bool:
    return all(a == b for a, b in zip(first, second))


def _among(categories: list[str], dimensions: Iterable[Any]) -> bool:
    return any(_agree(categories, category_names(labels[: len(categories)])) for labels in dimensions)


def other_gaps(model: Model, data: Any, fitted: Collection[str]) -> list[str]:
    """The fitted imputations whose likelihood now has other data, in rows that have no labels to match them by."""
    found = []
    for name, own in model.likelihoods.items():
        if own.imputed is None or own.imputed not in fitted or name not in data:
            continue
        if has_numbered_rows(model, own) and not np.array_equal(
            data[name].values, value_of(model.observed[name]), equal_nan=True
        ):
            found.append(own.imputed)
    return found


def has_numbered_rows(model: Model, likelihood: Likelihood) -> bool:
    """Whether its rows have no labels that would tell them from the rows of other data."""
    labels = model.dimensions.labels.get(likelihood.dims[0]) if likelihood.dims else None
    return labels is None or are_row_numbers(labels)


def are_row_numbers(labels: Array) -> bool:
    return labels.dtype.kind in "iu" and labels[0] in (0, 1) and bool((np.diff(labels) == 1).all())
