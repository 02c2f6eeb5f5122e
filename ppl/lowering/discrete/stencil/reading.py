"""From a field's conditional density to the code that sweeps it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ppl.compiler.program import Program
from ppl.expressions.graph import movement, sums
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import Node, const, placeholder, substitute
from ppl.expressions.graph.sums import WeightedTerm
from ppl.lowering.colouring import colour_by_rows, colour_sites
from ppl.lowering.discrete.count_statistics import with_counts
from ppl.lowering.discrete.pairs import pairwise_terms
from ppl.lowering.discrete.stencil.batches import Batches
from ppl.lowering.discrete.stencil.blocks import BLOCK, LANES, in_blocks
from ppl.lowering.discrete.stencil.deciding import Decider
from ppl.lowering.discrete.stencil.in_sequence import InSequence
from ppl.lowering.discrete.stencil.layers import MOST_LAYERS, Stencil
from ppl.lowering.discrete.stencil.pieces import Irregular, Piece, has_infinity, pieces_of
from ppl.lowering.discrete.stencil.thresholds import Thresholds, digits_of
from ppl.lowering.discrete.stencil.totals import element_of, without_inner_totals
from ppl.lowering.discrete.stencil.weights import MOST_SELECTED, Weights
from ppl.lowering.discrete.terms import Reader, is_total
from ppl.lowering.space import Space
from ppl.modeling.graphs import Graph, Lattice
from ppl.native.memory import Array

if TYPE_CHECKING:
    from ppl.lowering.density import Density

MOST_TOTALS = 12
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
        self._sums: list[Node] = []
        self._totals: dict[tuple[Node, int], Node] = {}
        if len(terms := [term for term in terms if any(map(self._own.moves, term))]) > MOST_LAYERS:
            raise Irregular
        functions: list[Node] = []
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
        self.current_totals = (
            Program(vector=movement.concatenate(with_counts(space, self._sums))) if self.totals else None
        )
        self.blocks = Batches(self.stencil, _colours(self.stencil))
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
        term = self._own.term(without_inner_totals(self._own, weighted))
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
            number = len(self._totals) + 1
            if array.size > MOST_TOTALS or number > MOST_TOTALS:
                raise Irregular
            self._sums.append(movement.reshape(total := element_of(array, k), (1,)))
            for term in sums.weighted_terms([total]):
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
        graph = density.space.model.fields[name].whole_graph
        if (isinstance(graph, Lattice) or graph.n >= BLOCK) and _is_sparse(graph):
            with contextlib.suppress(Irregular):
                return LocalEnergy(density.space, name, density.conditional([name]))
            with contextlib.suppress(Irregular):
                if (found := pairwise_terms(density, name)) and _is_sparse(found[0]):
                    return LocalEnergy(density.space, name, found[1])
        return None

    return density.cached(("local energy", name), build)


def _is_sparse(graph: Lattice | Graph) -> bool:
    return 2 * graph.n_edges <= MOST_LAYERS * graph.n


def _colours(stencil: Stencil) -> Array:
    """Neighbours differ. Each block is visited once for each of its colours, so it should have few."""
    own = [neighbour.links for neighbour in stencil.neighbours if neighbour.field is stencil.field]
    links, offsets = np.array(own, np.uint8).reshape(len(own), stencil.n), np.array(stencil.offsets)
    colours = _apart_in_lanes(colour_sites(links, offsets))
    if colours.max() > 1 and _colours_a_block(colours) > 2.5:
        length = next((int(n) for n in np.cumprod(stencil.field.shape[::-1]) if n >= LANES), stencil.n)
        if (by_rows := colour_by_rows(links, offsets, length)).max() < MOST_LAYERS:
            return min(colours, _apart_in_lanes(by_rows.astype(np.uint8)), key=_colours_a_block)
    return colours


def _apart_in_lanes(colours: Array) -> Array:
    """The two sites of a lane must differ too."""
    even, odd = colours[:-1:2], colours[1::2]
    if (same := even == odd).any():
        odd += same * (colours.max() + np.uint8(1))
    return colours


def _colours_a_block(colours: Array) -> float:
    """The mean, over a sample of the blocks."""
    blocks = in_blocks(colours, colours[-1])
    return 1 + float((np.diff(np.sort(blocks[:: len(blocks) // 997 | 1])) != 0).sum(1).mean())
