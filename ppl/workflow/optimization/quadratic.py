"""dimod's binary quadratic models, as models. dimod itself is never imported."""

from typing import Any

import numpy as np

from ppl import modeling
from ppl.modeling.joint import Model


@modeling.model
def binary_quadratic(bqm: Any) -> None:
    """The field `x` has a site for each of `bqm.variables`, in their order, and `H` is the energy with its offset."""
    linear, (rows, columns, couplings), offset = bqm.to_numpy_vectors(variable_order=list(bqm.variables))
    graph = modeling.Graph(len(linear), np.column_stack([rows, columns]))
    x = modeling.field("x", graph, values=sorted(bqm.vartype.value))
    u, v = x.pairs()
    biases = x @ linear.astype(float) if linear.any() or not len(couplings) else 0.0
    modeling.energy("H", (couplings.astype(float) * u * v).sum() + biases + float(offset))


def from_dimod(given: Any) -> Model | Any:
    """The model of a `BinaryQuadraticModel`. What does not come from dimod is returned as it is."""
    families = {kind.__name__ for kind in type(given).__mro__ if kind.__module__.startswith("dimod.")}
    if not families:
        return given
    if "BinaryQuadraticModel" not in families:
        raise TypeError(
            f"anneal takes dimod's BinaryQuadraticModel, not a {type(given).__name__}. Convert it first, as "
            "dimod.cqm_to_bqm does for a model with constraints."
        )
    if not len(given.variables):
        raise ValueError("The BinaryQuadraticModel has no variables.")
    return binary_quadratic(given)
