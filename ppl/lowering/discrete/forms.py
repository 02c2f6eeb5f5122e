"""The pairwise form: a field's log-density as plain arrays, so that samplers compile once for all models."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ppl.compiler.program import invoke
from ppl.modeling.graphs import Graph, Lattice
from ppl.native.jit import inline
from ppl.native.memory import Array, address
from ppl.native.record import Handle, Record


class FormUpdate(Record):
    """What `refresh_form` needs of a `Pairwise`."""

    refresh: Handle | None
    out: Array


class FormState(FormUpdate):
    """The arrays of a `Pairwise`, for a kernel to read."""

    site: Array
    strengths: Array
    weights: Array
    tables: Array
    scores: Array
    penalty: Array
    counted: bool


@dataclass(frozen=True, eq=False)
class Pairwise:
    """The log-density of the codes x, each 0 to q - 1, given the other blocks. Up to a constant it is::

          the sum over sites i of                       site[i, x[i]]
        + the sum over layers k and edges e = (i, j) of strengths[k] * weights[k, e] * tables[k, x[i], x[j]]
        + a term in the total t, the sum over i of      scores[i, x[i]].

    The total is a global statistic. Its term is the cardinality potential `penalty[t]` if `counted`, when the
    scores are whole numbers from 0, and otherwise `penalty[0] * t**2`.

    An axis over sites or edges has length 1 when all are alike. Every array is
    C-contiguous float64. Only `site`, `tables` and `penalty` may hold -inf; a layer whose table does has
    weights of 0 (no edge) or more, and forbids those pairs at any positive strength.

    `site`, `strengths` and `penalty` belong to one replica, and follow the temperature and the other
    blocks. The rest is fixed, and samplers choose their path from it.
    """

    graph: Lattice | Graph
    site: Array  # (sites or 1, q)
    strengths: Array  # (layers,)
    weights: Array  # (layers, edges or 1)
    tables: Array  # (layers, q, q)
    scores: Array = field(default_factory=lambda: np.zeros((0, 0)))  # (sites or 1, q); no rows if no total
    penalty: Array = field(default_factory=lambda: np.zeros(1))
    counted: bool = False
    refresh: Handle | None = None
    """A handle for `invoke(refresh, position, out)` that rewrites the changing arrays, if there are any."""
    out: Array = field(default_factory=lambda: np.zeros(0))
    """The flat buffer that `refresh` writes. The changing arrays can be views of it."""
    shared: dict[Any, Any] = field(default_factory=dict)
    """One dict for all replicas, in which samplers may keep what they work out from the fixed arrays."""

    @property
    def q(self) -> int:
        return int(self.site.shape[1])

    @property
    def has_total(self) -> bool:
        return len(self.scores) > 0

    def state(self) -> FormState:
        """The arrays by name, for a sampler to keep in its state and its kernel to read."""
        return FormState(
            **{name: value for name, value in vars(self).items() if name not in ("graph", "shared")}
        )

    def log_density(self, codes: Array) -> float:
        """The definition above, in NumPy, from the arrays as they stand."""
        x = codes.ravel()
        sites, (u, v) = np.arange(x.size), x[self.graph.edges.T]
        value = self.site[sites % len(self.site), x].sum()
        for strength, weights, table in zip(self.strengths, self.weights, self.tables):
            couplings = np.broadcast_to(strength * weights, u.shape)
            value += couplings[couplings != 0] @ table[u, v][couplings != 0]
        if self.has_total:
            total = self.scores[sites % len(self.scores), x].sum()
            value += self.penalty[int(total)] if self.counted else self.penalty[0] * total**2
        return float(value)


@inline
def refresh_form(form: FormUpdate, position: Array) -> None:
    """In a kernel, bring the arrays of `Pairwise.state` up to date. Call it when `target.changed`."""
    if address(form.refresh):
        invoke(form.refresh, position, form.out)
