"""The terms that are not quadratic, as one array of elements that each depend on a few sites.

An element adds either to the log-density or to a total, such as the magnetisation, of which the log-density is
any function. Sites that share no element can be changed together, and one evaluation of the array then gives
the change that each of them made.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ppl.compiler.program import Program
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.movement import Accumulate, Matrix, Read
from ppl.expressions.graph.node import Node, const, dependents, placeholder, substitute, walk
from ppl.expressions.graph.sums import WeightedTerm
from ppl.lowering.spins.quadratic import (
    Irregular,
    Sparse,
    moved_parts,
    placement_matrix,
    product_entries,
    spread,
)
from ppl.native.memory import Array

DIRECT = -1
"""In place of a total's number, for an element that adds to the log-density."""
MOST_SITES = 64
"""An element that depends on more is taken to depend on all."""
MOST_TOTALS, FEWEST_SUMMANDS = 64, 8
_TOTALS = placeholder("/totals", (MOST_TOTALS,))


class _Elements(NamedTuple):
    values: Node  # Flat.
    sites: Sparse  # A row for each element, with an entry for each site that it depends on.
    totals: Array  # What each element adds to.


class Remainder:
    """`program` writes the elements. `outer`, if there are totals, is the log-density as a function of them."""

    def __init__(self, terms: Sequence[WeightedTerm], spins: Node, radii: Node) -> None:
        count, width = spins.shape
        each = sparse.eye_array(count, format="csr")
        self._sites = {spins: each[np.repeat(np.arange(count), width)], radii: each}
        self._sources, self._count = [spins, radii], count
        self._parts: dict[tuple[bytes, ...], _Elements] = {}
        self._totals: dict[Node, Node] = {}
        self._outer: list[Node] = []
        self.is_local = True
        """Whether no element depends on all the sites."""
        for term in terms:
            self._add(ops.multiply(*term))
        parts = list(self._parts.values())
        self.sites = sparse.vstack([each[:0], *(part.sites for part in parts)], format="csr")
        self.totals = np.concatenate([np.zeros(0, np.int64), *(part.totals for part in parts)])
        self._values = [part.values for part in parts]

    def programs(self) -> tuple[Program | None, Program | None]:
        """One that writes the elements, and one whose argument is the totals and whose value is their terms."""
        outer = sums.defined(sums.total(sums.weighted_terms(self._outer)))
        return (
            Program(vector=movement.concatenate(self._values)) if self._values else None,
            Program(argument=_TOTALS, value=outer) if self._outer else None,
        )

    def _add(self, term: Node) -> None:
        with contextlib.suppress(Irregular):
            return self._add_function_of_totals(term)
        with contextlib.suppress(Irregular):
            return self._include(self._elements(term, np.full(term.size, DIRECT)))
        everywhere = sparse.csr_array(np.ones((1, self._count)))
        self._include(_Elements(movement.ravel(movement.sum_over(term)), everywhere, np.full(1, DIRECT)))
        self.is_local = False

    def _add_function_of_totals(self, term: Node) -> None:
        order = walk([term])
        moving = dependents(order, self._sources)
        wide = {node for node in order if node in moving and _is_total(node)}
        outside = walk([term], wide)
        if not set(self._sources).isdisjoint(outside):
            raise Irregular
        totals, parts = dict(self._totals), list[_Elements]()
        for node in (term, *(arg for user in outside for arg in user.args)):
            if node in wide and node not in totals:
                start = sum(total.size for total in totals)
                if start + node.size > MOST_TOTALS:
                    raise Irregular
                totals[node] = movement.read(_TOTALS, movement.contiguous(node.shape, start), node.shape)
                parts += [self._elements(values, start + places) for values, places in _summands(node)]
        self._totals = totals
        self._outer += substitute([term], totals)
        for part in parts:
            self._include(part)

    def _include(self, new: _Elements) -> None:
        """Arrays with the same sites and totals, such as all the terms in one site, are added up."""
        key = new.sites.indptr.tobytes(), new.sites.indices.tobytes(), new.totals.tobytes()
        old = self._parts.get(key)
        self._parts[key] = new._replace(values=ops.add(old.values, new.values)) if old else new

    def _elements(self, values: Node, totals: Array) -> _Elements:
        order = walk([values])
        moving = dependents(order, self._sources)
        nowhere = sparse.csr_array((values.size, self._count))
        for node in (node for node in order if node in moving and node not in self._sites):
            self._sites[node] = self._sites_of(node, moving)
        return _Elements(movement.ravel(values), self._sites.get(values, nowhere), totals)

    def _sites_of(self, node: Node, moving: set[Node]) -> Sparse:
        if isinstance(node.op, ops.Elementwise):
            parts = [(spread(arg, node), arg) for arg in node.args if arg in moving]
        elif isinstance(node.op, Read) and node.args[0] not in moving:  # A table, looked up by the spins.
            parts = [(spread(node.args[1], node), node.args[1])]
        elif isinstance(node.op, Read | Accumulate):
            parts = [(abs(matrix), arg) for matrix, arg in moved_parts(node) if arg in moving]
        elif node.size * self._count <= MOST_SITES**2:
            parts = [
                (sparse.csr_array(np.ones((node.size, arg.size))), arg) for arg in node.args if arg in moving
            ]
        else:
            raise Irregular
        total = sparse.csr_array((node.size, self._count))
        for matrix, arg in parts:
            if product_entries(matrix, self._sites[arg]) > MOST_SITES * max(matrix.nnz, self._count):
                raise Irregular
            total = total + matrix @ self._sites[arg]
        if np.diff(total.indptr).max() > MOST_SITES:
            raise Irregular
        total.data[:] = 1
        return total.sorted_indices()


def _is_total(node: Node) -> bool:
    sums_up = isinstance(node.op, Accumulate) or (
        isinstance(node.op, Read) and isinstance(node.op.placement, Matrix)
    )
    return (
        sums_up
        and node.size <= MOST_TOTALS
        and max(arg.size for arg in node.args) >= FEWEST_SUMMANDS * node.size
    )


def _summands(total: Node) -> Iterator[tuple[Node, Array]]:
    """Arrays, each with the element of the total that each of its own elements adds to."""
    if isinstance(total.op, Read):
        source, matrix = total.args
        row = movement.take(source, const(total.op.placement.offset + np.arange(matrix.shape[1])))
        yield ops.multiply(matrix, row), np.repeat(np.arange(total.size), row.size)
    elif total.size == 1:
        yield from (
            (ops.multiply(*term), np.zeros(term.values.size, int)) for term in sums.weighted_terms([total])
        )
    else:
        for placement, values, key in movement.deposits_of(total):
            if isinstance(placement, Matrix):
                raise Irregular
            yield values, placement_matrix(placement, key, values.shape, total.size).indices.astype(int)
