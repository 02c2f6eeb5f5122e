"""`prior`, `factor` and `derived`. Each declaration is checked as it is made."""

from typing import Any

from ppl.distributions.base import Distribution
from ppl.expressions.numpy_api.tensor import Operand, Tensor
from ppl.modeling.dimensions import Dims, Named
from ppl.modeling.draft import as_distribution, declaring
from ppl.modeling.variables import Derived, Factor, Prior


def prior(
    name: str, dist: Distribution, *, shape: Any = None, dims: Dims = None, noncentered: bool | None = None
) -> Named:
    """Declare a latent variable, and return it for use in the rest of the model.

    Args:
        name: What results call it.
        dist: Its distribution, such as `ppl.Normal(mu, sigma)`.
        shape: Its shape, if that is larger than the distribution's.
        dims: The names of its axes. `{"county": labels}` or `{"county": 85}` declares a dimension, and so gives
            the shape. `"county"` reuses one, and a tuple has one of either kind for each axis.
        noncentered: Where its location or scale is latent, `sample` learns the coordinates in which to move it.
            True fixes them as the standardised variable, and False as the variable itself. Results are the same.
    """
    with declaring("prior", name) as draft:
        full, names = draft.shape(dims, shape, as_distribution(dist).shape)
        if 0 in full:
            raise ValueError(f"Its shape {full} has no elements.")
        node = draft.random(name, dist, full, "The declared")
        dist.require_aligned(draft.dimensions.axes(names))
        if noncentered:
            dist.standardized()
        term = dist.term(Tensor(node)).node
        variable = draft.add(name, Prior, node, names, dist=dist, term=term, noncentered=noncentered)
    return Named(node, variable.dims, draft.dimensions)


def factor(name: str, expr: Operand) -> None:
    """Add `expr` to the log-density as it is. An array is summed. `name` is what messages call the term."""
    with declaring("factor", name) as draft:
        node = draft.expression(expr)
        if node.dtype == "bool":
            raise TypeError("It is a condition, not a log-density. Write np.where(condition, 0, -np.inf).")
        draft.add(name, Factor, node, [])


def derived(name: str, expr: Operand, *, dims: Dims = None) -> Named:
    """Record `expr` with each draw as `name`, and return it.

    `dims` names its axes, as for `prior`. Without it, leading axes that run over a field's copies keep their names.
    """
    with declaring("derived", name) as draft:
        node = draft.expression(expr)
        if dims is None and (copies := draft.copy_dims(node)):
            dims = [*copies, *(f"{name}_dim_{axis}" for axis in range(len(node.shape) - len(copies)))]
        names = draft.shape(dims, node.shape, ())[1]
        axes = draft.aligned(names, expr, "The expression")
        variable = draft.add(name, Derived, node, names)
    return Named(node, variable.dims, draft.dimensions, axes)
