"""What a model is made of: one record for each declaration."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ppl.distributions.base import Distribution
from ppl.expressions.graph.node import Node, Op, Shape
from ppl.native.memory import Array

Kind = Literal["prior", "likelihood", "field", "energy", "factor", "derived"]


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    kind: Kind
    node: Node
    """An Input on the user's scale for a prior, likelihood or field; the expression for the rest."""
    dims: tuple[str, ...] = ()
    """A name for each axis; `<name>_dim_<k>` where the user gave none."""
    term: Node | None = None
    """What it adds to the log-density, event by event, with observed values still as Inputs (`Model.bind`)."""
    dist: Distribution | None = None
    data: Node | None = None
    """The observed values. Where `missing` is true they are NaN."""
    missing: Array | None = None
    noncentered: bool = False
    graph: Any = None
    values: tuple[float, ...] = ()
    """A field's values: code k stands for `values[k]`."""
    beta: Node | None = None

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def latent(self) -> bool:
        return self.kind == "prior" or (self.kind == "field" and self.data is None)

    @property
    def dtype(self) -> np.dtype[Any]:
        """How results store it. A field takes the smallest integers that hold a product of two of its values."""
        if self.kind == "field" and self.node.dtype == "int":
            return np.min_scalar_type(-(int(max(map(abs, self.values))) ** 2) - 1)
        return np.dtype(float if self.kind == "energy" else self.node.dtype)


@dataclass(frozen=True)
class EdgeEnds(Op):
    """The site at one end of each edge of a graph: data that a lattice need not hold."""

    graph: Any
    side: int

    def evaluate(self, node: Node, *values: Any) -> Array:
        return np.asarray(self.graph.edges[None, :, self.side], float)


@dataclass(frozen=True)
class Normaliser:
    """Fields that share one Z, their energies, and the latent variables on which Z depends."""

    fields: tuple[str, ...]
    energies: tuple[str, ...]
    latents: tuple[str, ...]
