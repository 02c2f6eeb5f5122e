"""From a field's conditional density to the code that sweeps it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ppl.compiler.program import Program
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import Node, const, placeholder, substitute
from ppl.expressions.graph.sums import WeightedTerm
from ppl.lowering.colouring import colour_sites
from ppl.lowering.discrete.count_statistics import with_counts
from ppl.lowering.discrete.pairs import pairwise_terms
from ppl.lowering.discrete.stencil.blocks import BLOCK, Blocks
from ppl.lowering.discrete.stencil.deciding import LANES, Decider
from ppl.lowering.discrete.stencil.in_sequence import InSequence
from ppl.lowering.discrete.stencil.layers import MOST_LAYERS, Stencil
from ppl.lowering.discrete.stencil.pieces import Irregular, Piece, has_infinity, pieces_of
from ppl.lowering.discrete.stencil.thresholds import Thresholds, digits_of
from ppl.lowering.discrete.stencil.weights import MOST_SELECTED, Weights
from ppl.lowering.discrete.terms import Reader, is_total, summands
from ppl.lowering.space import Space
from ppl.modeling.graphs import Graph, Lattice
from ppl.native.memory import Array

if TYPE_CHECKING:
    from ppl.lowering.density import Density

MOST_TOTALS = 8
MOST_UNROLLED = 16
"""Elements of an array that is a function of totals."""
MOST_WEIGHED = 8
"""Values, past which Metropolis's rule weighs only the one that it proposes."""
FEWEST_LANES = 3
"""On average, in a visit. With fewer, one site at a time is faster."""


class LocalEnergy:
    """A field's conditional density as a `stencil`, plus a `function` of some `totals` of further layers.

    It is `constrained` if it forbids some joint values of several sites, which may trap changes of one site.
    """

    def __init__(self, space: Space, name: str, terms: Sequence[WeightedTerm]) -> None:
        field = space.raw[name]
        self.stencil, self.constrained = Stencil(field), False
        self._own = Reader([field], padding=True)
        self._all = Reader(
            [space.raw[other] for other in space.levels if space.raw[other].size == field.size], padding=True
        )
        self._totals: dict[tuple[Node, int], Node] = {}
        if len(terms := [term for term in terms if any(map(self._own.moves, term))]) > MOST_LAYERS:
            raise Irregular
        functions = []
        for term in terms:
            if self._own.moves(term.scale) or any(
                is_total(slot.source) for slot in self._own.term(term.values).moving
            ):
                functions += self._of_totals(term)
            else:
                self._add(term, 0)
        if not self.stencil.layers:
            raise Irregular
        self.constrained |= any(map(has_infinity, functions))
        self.function = sums.defined(add_all(functions)) if functions else const(0.0)
        self.totals = list(self._totals.values())
        current = [movement.read(total, movement.Strided(k, ()), ()) for total, k in self._totals]
        current = [movement.reshape(total, (1,)) for total in with_counts(space, current)]
        self.current_totals = Program(vector=movement.concatenate(current)) if current else None
        self.blocks = Blocks(self.stencil, _colours(self.stencil))
        if len(self.blocks.visits) * FEWEST_LANES > field.size + 2 * LANES:
            raise Irregular
        del self._own, self._all

    def _add(self, term: WeightedTerm, total: int) -> None:
        pieces: list[Piece]
        try:
            pieces = pieces_of(term.scale, self._all.term(term.values))
        except Irregular:  # Other fields may enter in any way, as long as they stay put.
            pieces = pieces_of(term.scale, self._own.term(term.values))
        for piece in pieces:
            if has_infinity(piece.table):
                if total:
                    raise Irregular
                self.constrained |= len(piece.ends) > 1
            self.stencil.add_conditionals(piece, total)

    def _of_totals(self, weighted: WeightedTerm) -> Iterator[Node]:
        """The elements of a term, each as a function of Inputs that stand for totals."""
        term = self._own.term(self._own.whole(weighted))
        if term.size > MOST_UNROLLED or not all(is_total(slot.source) for slot in term.moving):
            raise Irregular
        positions = {slot: slot.positions(term.shape) for slot in term.slots.values()}
        for element in range(term.size):
            values = {}
            for name, slot in term.slots.items():
                k = int(positions[slot][element])
                moves = slot in term.moving
                values[name] = (
                    self._total(slot.source, k)
                    if moves
                    else movement.read(slot.source, movement.Strided(k, ()), ())
                )
            yield substitute([term.formula], values)[0]

    def _total(self, array: Node, k: int) -> Node:
        if (array, k) not in self._totals:
            number, parts = len(self._totals) + 1, [array]
            if array.size > MOST_TOTALS or number > MOST_TOTALS:
                raise Irregular
            if array.size > 1:
                if (found := summands(array)) is None:
                    raise Irregular
                parts = [
                    ops.multiply(const(matrix[[k]].toarray().reshape(values.shape)), values)
                    for values, matrix in found
                ]
            for term in sums.weighted_terms(parts):
                if self._own.moves(term.scale):
                    raise Irregular
                if self._own.moves(term.values):
                    self._add(term, number)
            self._totals[array, k] = placeholder(f"/total {number}", (), array.dtype)
        return self._totals[array, k]

    def decider(self, laziness: float, any_laziness: float) -> Decider:
        """The fastest code for an acceptance rule. `any_laziness` serves if the heat bath is not to be had."""
        stencil, q = self.stencil, self.stencil.layers[0].table.shape[2]
        if not self.totals and (digits := digits_of(stencil, q, bool(laziness))) is not None:
            return Thresholds(self.blocks, laziness, digits)
        if any(layer.neighbours and has_infinity(layer.table) for layer in stencil.layers):
            raise Irregular
        if self.totals or (laziness and q > MOST_WEIGHED):
            return InSequence(self.blocks, laziness or any_laziness * (q > 2), self.function, self.totals)
        if any(layer.by_element and layer.size > MOST_SELECTED for layer in stencil.layers):
            raise Irregular
        return Weights(self.blocks, laziness)


def local_energy(density: "Density", name: str) -> LocalEnergy | None:
    """From the terms as they were written, or else from their pairwise form, which sees through sums and matrices."""

    def build() -> LocalEnergy | None:
        if _may_be_regular(density.space.model.fields[name].graph):
            with contextlib.suppress(Irregular):
                return LocalEnergy(density.space, name, density.conditional([name]))
            with contextlib.suppress(Irregular):
                if (found := pairwise_terms(density, name)) and _may_be_regular(found[0]):
                    return LocalEnergy(density.space, name, found[1])
        return None

    return density.cached(("local energy", name), build)


def _may_be_regular(graph: Lattice | Graph) -> bool:
    return isinstance(graph, Lattice) or (graph.n >= BLOCK and graph.n_edges <= MOST_LAYERS // 4 * graph.n)


def _colours(stencil: Stencil) -> Array:
    """Neighbours differ, and so do the two sites of a lane."""
    links = [neighbour.links for neighbour in stencil.neighbours if neighbour.field is stencil.field]
    colours = colour_sites(
        np.array(links, np.uint8).reshape(len(links), stencil.n), np.array(stencil.offsets)
    )
    even, odd = colours[:-1:2], colours[1::2]
    if (same := even == odd).any():
        odd += same * (colours.max() + np.uint8(1))
    return colours
