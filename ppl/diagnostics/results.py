"""Reading draws from a result, whichever generation of ArviZ wrapped it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ppl.native.memory import Array

if TYPE_CHECKING:
    import xarray

Quantity: TypeAlias = "str | Callable[[xarray.Dataset], Any]"


def dataset(idata: Any, group: str, quantity: object = None) -> "xarray.Dataset":
    """One group of an InferenceData or a DataTree; or, for a name that `keep` thinned further, its own."""
    try:
        node = idata[group]
    except (KeyError, TypeError, IndexError):
        raise ValueError(f"Expected a result with the group {group!r}, such as ppl.sample returns.") from None
    if isinstance(quantity, str) and quantity not in node:
        thinned = (idata[name] for name in idata if name.startswith(f"{group}_every_"))
        node = next((other for other in thinned if quantity in other), node)
    return node.to_dataset() if hasattr(node, "to_dataset") else node  # type: ignore[no-any-return]


def variables(data: "xarray.Dataset") -> dict[str, Array]:
    """The numeric variables that were kept at every draw, as (chain, draw, ...)."""
    return {
        str(name): variable.transpose("chain", "draw", ...).values
        for name, variable in data.data_vars.items()
        if {"chain", "draw"} <= set(variable.dims) and variable.dtype.kind in "biuf"
    }


def value_in(data: "xarray.Dataset", quantity: Quantity) -> Any:
    """A variable, or a function of the group."""
    if isinstance(quantity, str) and quantity not in data.data_vars:
        raise ValueError(f"The result has no {quantity!r}. It has: {', '.join(map(str, data.data_vars))}.")
    return data[quantity] if isinstance(quantity, str) else quantity(data)


def draws_of(data: "xarray.Dataset", quantity: Quantity) -> Array:
    """The values (chain, draw, ...) of a variable, or of a function of the group."""
    value = value_in(data, quantity)
    dims = getattr(value, "dims", ())
    if {"chain", "draw"} <= set(dims):
        return np.asarray(value.transpose("chain", "draw", ...))
    if dims or np.shape(value)[:2] != (data.sizes.get("chain"), data.sizes.get("draw")):
        raise ValueError(
            f"Expected a value for each chain and draw, but got shape {np.shape(value)}. "
            "For a statistic of all the draws, such as a variance, use ppl.estimate."
        )
    return np.asarray(value)
