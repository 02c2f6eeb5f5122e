"""`likelihood`: observed data, and their term of the log-density."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.gaps import Gaps, partly_missing
from ppl.distributions.restricted import Truncated, log_probability_between
from ppl.distributions.supports import WithAtoms
from ppl.expressions.graph.data import first, position
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import Node, const, placeholder, value_of
from ppl.expressions.graph.rowwise import weighted
from ppl.expressions.numpy_api.axes import axes_of, joined
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.modeling.dimensions import Dims, Named
from ppl.modeling.draft import Draft, as_distribution, declaring
from ppl.modeling.observations import (
    Observations,
    class_labels,
    read_observations,
    read_weights,
    require_no_interval,
)
from ppl.modeling.variables import Likelihood, Prior, Variable
from ppl.native.memory import Array


def likelihood(
    name: str,
    dist: Distribution,
    data: Any,
    *,
    shape: Any = None,
    dims: Dims = None,
    missing: Literal["error", "omit", "impute"] = "error",
    weights: Any = None,
) -> Named:
    """Declare observed data, and return them for use in the rest of the model.

    Args:
        name: What results call it.
        dist: The distribution of the data, such as `ppl.Normal(mu, sigma)`.
        data: Numbers, a pandas Categorical, `ppl.between(lower, upper)`, or None to simulate or predict them.
        shape: Its shape, if there are no data and the distribution's is too small.
        dims: The names of its axes, as for `prior`.
        missing: What NaN and null mean. "omit" leaves them out, as masked entries are by default. "impute" makes
            them the latent variable `<name>_missing`, and the array that is returned is complete.
        weights: Frequency weights: how many times each observation counts.
    """
    with declaring("likelihood", name) as draft:
        if missing not in ("error", "omit", "impute"):
            raise ValueError(f"missing must be 'error', 'omit' or 'impute', not {missing!r}.")
        own = as_distribution(dist).shape
        found = None if data is None else read_observations(data, dist, missing != "error")
        full, names = draft.shape(dims, shape, own if found is None else found.values.shape)
        if found is not None and found.values.shape != full:
            raise ValueError(f"The declared shape is {full}, but the data's is {found.values.shape}.")
        node = draft.random(name, dist, full, "The declared" if found is None else "The data's")
        axes = draft.aligned(names, data, "The observed array")
        dist.require_aligned(axes)
        if weights is not None:
            joined(axes[: len(axes) - dist.event_ndim], axes_of(weights), "The array of weights")
            weights = read_weights(weights, full[: len(full) - dist.event_ndim])
        if found is not None:
            _require_possible(dist, found)
        if labels := class_labels(data, dist):
            draft.dimensions.categories[name] = labels
            draft.dimensions.coded.add(name)
        variable = draft.add(name, Likelihood, node, names, dist=dist, **_fields(dist, node, found, weights))
        if missing == "impute" and found is not None and np.isnan(found.values).any():
            node = _impute(draft, name)
    return Named(node, variable.dims, draft.dimensions)


def _require_possible(dist: Distribution, found: Observations) -> None:
    values, _, interval = found
    if (bad := dist.support.violations(values) & ~np.isnan(values)).any():
        raise ValueError(f"{type(dist).__name__} data must be {dist.support}, but have {first(bad, values)}.")
    if interval is not None:
        # With the parameters unknown, only the support can show that an interval has no probability.
        (lower, upper), support = interval, dist.interval()
        low, high = (
            value_of(limit.node) if limit is not None and limit.node.constant else widest
            for limit, widest in zip(support.limits(), support.bounds())
        )
        start, end = np.maximum(lower, low), np.minimum(upper, high)
        if support.discrete:
            empty = np.ceil(start) > np.floor(end)
        else:
            empty = start > end if isinstance(support, WithAtoms) else start >= end
        fault = f"has no probability: {type(dist).__name__} data must be {support}"
        require_no_interval(empty & (lower < upper), lower, upper, fault)


def _fields(
    dist: Distribution, node: Node, found: Observations | None, weights: Array | None
) -> dict[str, Any]:
    """The fields of a `Likelihood` that follow from its data."""
    if found is None:
        term = dist.term(Tensor(node)).node
        return {"term": term, "unweighted": term, "data": None, "missing": None, "weights": weights}
    data = const(found.values, node.dtype)
    parts = _by_kind_of_row(dist, data, found)
    unweighted = add_all([weighted(term, np.broadcast_to(rows, term.shape)) for rows, term in parts])
    term = unweighted if weights is None else add_all([weighted(t, rows * weights) for rows, t in parts])
    fields = {"term": term, "unweighted": unweighted, "data": data, "weights": weights}
    return fields | {"missing": found.missing, "interval": found.interval}


def _by_kind_of_row(dist: Distribution, data: Node, found: Observations) -> list[tuple[Array, Node]]:
    """Masks of events, each with log-probabilities that hold there: of exact values, and of each kind of interval."""
    values, everywhere = found.values, np.array(True)
    if not (absent := np.isnan(values)).any():
        return [(everywhere, dist.term(Tensor(data)).node)]
    if (partly := partly_missing(absent, dist.event_ndim)).any():
        if marginal := getattr(dist, "term_with_gaps", None):
            return [(everywhere, marginal(Tensor(data)).node)]
        gap = np.argwhere(absent & partly.reshape(partly.shape + (1,) * dist.event_ndim))[0]
        raise ValueError(
            f"{type(dist).__name__} cannot leave out part of an event, and the data have a gap"
            f"{position(tuple(gap))}. Leave out the whole event, or declare its missing elements as a prior."
        )

    def filled(array: Array, rows: Array) -> Array:
        """The other rows are copies of one that counts, so that they give no NaN."""
        return np.where(rows.reshape(rows.shape + (1,) * dist.event_ndim), array, array[rows][0])

    parts, exact = [], np.asarray(~absent.all(tuple(range(-dist.event_ndim, 0))))
    if exact.any():
        parts.append((exact, dist.term(Tensor(const(filled(values, exact), data.dtype))).node))
    if found.interval is not None:
        lower, upper = found.interval
        for bounded in ((True, True), (True, False), (False, True)):
            rows = np.asarray((lower < upper) & (np.isfinite(lower) == bounded[0]))
            if (rows := np.asarray(rows & (np.isfinite(upper) == bounded[1]))).any():
                ends = (filled(end, rows) if used else None for end, used in zip((lower, upper), bounded))
                parts.append((rows, broadcast_to(log_probability_between(dist, *ends), rows.shape).node))
    return parts or [(everywhere, const(np.zeros(exact.shape)))]


def given_interval(observed: Likelihood) -> Distribution:
    """A likelihood's distribution, given that each censored value lies in its interval."""
    if observed.interval is None:
        return observed.dist
    (lower, upper), whole = observed.interval, observed.dist.support.discrete
    lower, upper = np.where(lower < upper, lower, -np.inf), np.where(lower < upper, upper, np.inf)
    return Truncated(observed.dist, np.ceil(lower) if whole else lower, np.floor(upper) if whole else upper)


def _gaps(observed: Likelihood) -> Gaps:
    """The law of the values that are missing, or known only to lie in an interval."""
    assert observed.data is not None
    return Gaps(given_interval(observed), value_of(observed.data), observed.node)


def _impute(draft: Draft, name: str) -> Node:
    """Declare the prior of a likelihood's gaps, and return the completed array."""
    observed, latent, dim = draft.variables[name], f"{name}_missing", f"{name}_gap"
    assert isinstance(observed, Likelihood)
    if latent in draft.variables or dim in draft.dimensions.sizes:
        raise ValueError(f"Its missing values need the names {latent!r} and {dim!r}, and one is taken.")
    gaps = _gaps(observed)
    if (weights := observed.weights) is not None:
        incomplete = gaps.absent.any(tuple(range(weights.ndim, gaps.absent.ndim)))
        if (bad := incomplete & (weights != 1)).any():
            raise ValueError(
                f"A row with a missing value has the weight {first(bad, weights)}, but each of its copies would "
                "need a value of its own. Repeat such rows, each with weight 1."
            )
    # A gap has its row's label, or the labels along each axis.
    places = np.unravel_index(gaps.rows, observed.shape[: gaps.rank] or (1,))
    axes = [draft.dimensions.labels.get(own) for own in observed.dims[: gaps.rank]] or [None]
    labels = [at if known is None else known[at] for known, at in zip(axes, places)]
    draft.dimensions.declare(
        {dim: labels[0] if len(labels) == 1 else [*zip(*map(np.ndarray.tolist, labels))]}
    )
    node = placeholder(latent, gaps.shape, observed.node.dtype, observed.dist.support.bounds())
    term = gaps.term(Tensor(node)).node
    draft.add(latent, Prior, node, [dim, *observed.dims[gaps.rank :]], dist=gaps, term=term)
    draft.variables[name] = replace(observed, imputed=latent)
    return gaps.completed(Tensor(node), Tensor(observed.node)).node


def reweighted(old: Likelihood, weights: Array) -> Likelihood:
    """A likelihood with the same data and other weights."""
    assert old.data is not None
    found = Observations(value_of(old.data), old.missing, old.interval)
    return replace(old, **_fields(old.dist, old.node, found, weights))


def observing(variables: dict[str, Variable], name: str, values: Array) -> dict[str, Variable]:
    """A likelihood, and the prior of its gaps if it has one, with simulated values for data.

    The gaps stay where they are. A censored row records whether its value is below, in or above its interval.
    Each row was drawn once, so it counts once whatever its weight.
    """
    old = variables[name]
    assert isinstance(old, Likelihood)
    values, interval = values if old.missing is None else np.where(old.missing, np.nan, values), None
    if old.interval is not None:
        (lower, upper), step = old.interval, int(old.dist.support.discrete)
        lower, upper = (np.ceil(lower), np.floor(upper)) if step else (lower, upper)
        cases = [~np.less(*old.interval), values < lower, values > upper]
        interval = (
            np.select(cases, [values, -np.inf, upper + step], lower),
            np.select(cases, [values, lower - step, np.inf], upper),
        )
        values = np.where(cases[0], values, np.nan)
        if step:  # An interval of one whole number stays an interval.
            interval = interval[0], interval[1] + np.where(cases[0], 0, 0.5)
    new = replace(old, **_fields(old.dist, old.node, Observations(values, old.missing, interval), None))
    if old.imputed is None:
        return {name: new}
    prior, gaps = variables[old.imputed], _gaps(new)
    assert isinstance(prior, Prior)
    return {name: new, prior.name: replace(prior, dist=gaps, term=gaps.term(Tensor(prior.node)).node)}
