"""`likelihood`: observed data, and their term of the log-density."""

from typing import Any, Literal

import numpy as np

from ppl.distributions.base import Distribution
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.data import as_array, first, position
from ppl.expressions.graph.node import (
    Const,
    Node,
    const,
)
from ppl.expressions.numpy_api.tensor import Tensor, as_node
from ppl.modeling.dimensions import Dims, Named
from ppl.modeling.draft import as_distribution, declaring
from ppl.modeling.variables import Likelihood
from ppl.native.memory import Array


def likelihood(
    name: str,
    dist: Distribution,
    data: Any,
    *,
    shape: Any = None,
    dims: Dims = None,
    missing: Literal["error", "omit"] = "error",
) -> Named:
    """Observed data, or None to simulate or predict them.

    Masked entries are left out, and so are NaN and null with `missing="omit"`. `predict` imputes them.
    """
    with declaring("likelihood", name) as draft:
        values, absent = (None, None) if data is None else _observations(data, missing)
        own = as_distribution(dist).shape
        full, names = draft.shape(dims, shape, own if values is None else values.shape)
        if values is not None and values.shape != full:
            raise ValueError(f"The declared shape is {full}, but the data's is {values.shape}.")
        node = draft.random(name, dist, full, "The declared" if values is None else "The data's")
        dist.require_aligned(draft.aligned(names, data, "The observed array"))
        if values is None:
            observed, term = None, dist.term(Tensor(node)).node
        else:
            bad = dist.support.violations(values) & (True if absent is None else ~absent)
            if bad.any():
                raise ValueError(
                    f"{type(dist).__name__} data must be {dist.support}, but have {first(bad, values)}."
                )
            observed = const(values, node.dtype)
            term = dist.term(Tensor(observed)).node if absent is None else _present(dist, observed, absent)
        variable = draft.add(
            name, Likelihood, node, names, dist=dist, term=term, data=observed, missing=absent
        )
    return Named(node, variable.dims, draft.dimensions)


def _observations(data: Any, missing: str) -> tuple[Array, Array | None]:
    """The data with NaN in what is missing, and where that is, if anywhere."""
    if missing not in ("error", "omit"):
        raise ValueError(f"missing must be 'error' or 'omit', not {missing!r}.")
    if isinstance(data, Tensor) and not data.node.constant:
        raise TypeError(
            "Its data depend on a variable. Write ppl.factor(name, dist.logp(expression)) for that."
        )
    masked = isinstance(data, np.ma.MaskedArray)
    values = as_array(data.data if masked else data).astype(float, copy=False)
    absent = np.asarray(
        (np.ma.getmaskarray(data) if masked else False) | (np.isnan(values) & (missing == "omit"))
    )
    if (bad := ~np.isfinite(values) & ~absent).any():
        hint = " To leave missing values out, pass missing='omit' or a masked array." * bool(
            np.isnan(values[bad]).any()
        )
        raise ValueError(f"The data have {first(bad, values)}.{hint}")
    return (np.where(absent, np.nan, values), absent) if absent.any() else (values, None)


def _present(dist: Distribution, data: Node, absent: Array) -> Node:
    """Each event's log-density, and 0 for those that are missing. Those are never computed."""
    event = tuple(range(absent.ndim - dist.event_ndim, absent.ndim))
    if (partly := absent.any(event) & ~absent.all(event)).any():
        gap = np.argwhere(absent & np.expand_dims(partly, event))[0]
        if marginal := getattr(dist, "term_with_gaps", None):
            return as_node(marginal(Tensor(data)))
        raise ValueError(
            f"{type(dist).__name__} cannot leave out part of an event, and the data have a gap"
            f"{position(tuple(gap))}. Leave out the whole event, or declare its missing elements as a prior."
        )
    rows = np.flatnonzero(~absent.all(event))
    assert isinstance(data.op, Const)
    events = data.op.value.reshape(-1, *absent.shape[absent.ndim - dist.event_ndim :])
    if not rows.size:
        return const(np.zeros(absent.all(event).shape))
    filled = const(np.where(absent, events[rows[0]], data.op.value), data.dtype)
    term = dist.term(Tensor(filled)).node
    kept = ops.pushed(term, lambda node: movement.take(node, const(rows)))
    return movement.accumulate(term.shape, [movement.Deposit(movement.Indexed(), kept, (const(rows),))])
