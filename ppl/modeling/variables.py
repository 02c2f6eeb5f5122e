"""What a model is made of: a class for each kind of declaration."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.directions import UnitVectors
from ppl.distributions.supports import Circle, Support
from ppl.expressions.graph.node import Node, Op, Shape
from ppl.modeling.graphs import Graph, Lattice, repeated
from ppl.native.memory import Array


@dataclass(frozen=True, eq=False)
class Variable:
    name: str
    node: Node
    """An Input on the user's scale for a `RandomVariable`; the expression for the rest."""
    dims: tuple[str, ...]
    """A name for each axis; `<name>_dim_<k>` where the user gave none."""

    @property
    def noun(self) -> str:
        """The declaration that made it, for messages."""
        return type(self).__name__.lower()

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """How results store it."""
        return np.dtype(self.node.dtype)


class ValidRange(NamedTuple):
    """The values of a scalar expression for which an approximation holds, and what to do about others."""

    value: Node
    low: float
    high: float
    noun: str
    advice: str

    def excludes(self, values: Array) -> Array:
        return (values < self.low) | (values > self.high)


@dataclass(frozen=True, eq=False)
class Prior(Variable):
    dist: Distribution
    term: Node
    """What it adds to the log-density, event by event. Observed values are still Inputs here: see `Model.bind`."""
    noncentered: bool | None = None
    """True or False fixes the form that samplers move. With None they learn one."""
    valid_ranges: tuple[ValidRange, ...] = ()
    """Where the approximation holds that this variable is part of. `sample` warns of draws outside them."""


@dataclass(frozen=True, eq=False)
class Likelihood(Variable):
    dist: Distribution
    term: Node
    """What it adds to the log-density, event by event, with the weights."""
    unweighted: Node
    """The log-probability of what was observed of each event, counted once. It is 0 for one that is missing."""
    data: Node | None
    """The observed values. They are NaN where they are `missing`, or known only to lie in an `interval`."""
    missing: Array | None
    weights: Array | None = None
    """How many times each event counts."""
    interval: tuple[Array, Array] | None = None
    """The lower and upper ends of censored data. They are equal where a value is exact."""
    imputed: str | None = None
    """The name of the prior that stands for the NaN of the data, if there is one."""

    @property
    def row_ndim(self) -> int:
        """How many first axes run over its rows. A row is an event, or a step of a series."""
        return len(self.shape) - self.dist.event_ndim + self.dist.is_series

    @property
    def incomplete(self) -> bool:
        """Whether the data have NaN."""
        return self.missing is not None or self.interval is not None

    @property
    def repeats(self) -> bool:
        """Whether its data have weights that are all whole numbers, and so stand for copies of the rows."""
        return self.data is not None and self.weights is not None and not (self.weights % 1).any()


@dataclass(frozen=True)
class Levels:
    """The support of a discrete field. Samplers hold a byte for each site: code k stands for `values[k]`."""

    values: tuple[float, ...]

    def __len__(self) -> int:
        return len(self.values)

    def __str__(self) -> str:
        return f"in {list(self.values)}"

    def violations(self, array: Array) -> Array:
        return ~np.isin(array, self.values)

    def encode(self, array: Array) -> Array:
        codes = np.zeros(array.shape, np.uint8)
        for code, value in enumerate(self.values):
            codes[array == value] = code
        return codes


@dataclass(frozen=True, eq=False, kw_only=True)
class Field(Variable):
    """A value on each site of a `graph`. Its subclass says what the values are, and a `Space` how they are held."""

    graph: Lattice | Graph
    data: Node | None = None
    copies: Shape = ()
    """The lengths of its leading axes, along which lie independent copies of the graph."""

    @property
    def n_sites(self) -> int:
        """In all copies."""
        return math.prod(self.copies) * self.graph.n

    @functools.cached_property
    def whole_graph(self) -> Lattice | Graph:
        """The sites of all copies, as samplers see them."""
        return repeated(self.graph, math.prod(self.copies)) if self.copies else self.graph


@dataclass(frozen=True, eq=False)
class ContinuousField(Field, Prior):
    """Its `dist` is the measure on each site. Unless it is observed, it is also one of the model's priors."""

    @property
    def noun(self) -> str:
        return "field"

    @property
    def support(self) -> Support:
        return self.dist.support

    @property
    def has_angles(self) -> bool:
        return isinstance(self.support, Circle)

    @property
    def has_directions(self) -> bool:
        """Whether its values are angles or unit vectors."""
        return isinstance(self.support, Circle | UnitVectors)


@dataclass(frozen=True, eq=False)
class DiscreteField(Field):
    support: Levels

    @property
    def noun(self) -> str:
        return "field"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The smallest integers that hold a product of two of its values, if those are whole."""
        if self.node.dtype != "int":
            return np.dtype(float)
        return np.min_scalar_type(-(int(max(map(abs, self.support.values))) ** 2) - 1)

    @property
    def values(self) -> Array:
        """The value that each code stands for."""
        return np.array(self.support.values, self.dtype)


@dataclass(frozen=True, eq=False)
class Energy(Variable):
    beta: Node
    term: Node

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(float)


@dataclass(frozen=True, eq=False)
class Factor(Variable):
    @property
    def term(self) -> Node:
        return self.node


@dataclass(frozen=True, eq=False)
class Derived(Variable):
    pass


RandomVariable = Prior | Likelihood | Field
Term = Prior | Likelihood | Energy | Factor
"""The declarations that add a `term` to the log-density."""


@dataclass(frozen=True)
class EdgeEnds(Op):
    """The site at one end of each edge of a graph: data that a lattice need not hold."""

    graph: Any
    side: int

    def evaluate(self, node: Node, *values: Any) -> Array:
        return np.asarray(self.graph.edges[:, self.side], float).reshape(1, *node.shape)


@dataclass(frozen=True)
class Normaliser:
    """Fields that share one Z, their energies, and the latent variables on which Z depends."""

    fields: tuple[str, ...]
    energies: tuple[str, ...]
    latents: tuple[str, ...]
