"""From a field's conditional density to the code that sweeps it."""

from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ppl.compiler.program import Program
from ppl.expressions.graph import movement, sums
from ppl.expressions.graph.gradient import add_all
from ppl.expressions.graph.node import DType, Node, const, placeholder, substitute
from ppl.expressions.graph.sums import WeightedTerm
from ppl.lowering.colouring import colour_by_rows, colour_sites
from ppl.lowering.discrete.count_statistics import with_counts
from ppl.lowering.discrete.pairs import pairwise_terms
from ppl.lowering.discrete.stencil.batches import Batches
from ppl.lowering.discrete.stencil.blocks import BLOCK, LANES, in_blocks
from ppl.lowering.discrete.stencil.deciding import Decider
from ppl.lowering.discrete.stencil.in_sequence import InSequence
from ppl.lowering.discrete.stencil.layers import MOST_LAYERS, Stencil
from ppl.lowering.discrete.stencil.packing import pack
from ppl.lowering.discrete.stencil.pieces import Irregular, Piece, has_infinity, pieces_of
from ppl.lowering.discrete.stencil.thresholds import Thresholds, digits_of
from ppl.lowering.discrete.stencil.totals import (
    Regions,
    element_of,
    sum_of_regions,
    with_short_sums_unrolled,
    without_inner_totals,
)
from ppl.lowering.discrete.stencil.weights import MOST_SELECTED, Weights
from ppl.lowering.discrete.terms import Reader, Term, is_total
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
FEW_NEIGHBOURS, MOST_LOADS_A_SITE = 16, 5


class LocalEnergy:
    """A field's conditional density as a `stencil`, plus a `function` of some `totals` of further layers.

    If `by_region`, it may have terms in `regions` too. Their totals are listed among the others, and the values of
    total k are those from `starts[k]` to `starts[k + 1]` in `current_totals`.
    It is `constrained` if it forbids some joint values of several sites, which may trap changes of one site.
    """

    def __init__(self, space: Space, name: str, terms: Sequence[WeightedTerm], by_region: bool) -> None:
        field = space.raw[name]
        self.stencil, self.constrained = Stencil(field), False
        self._own = Reader([field], padding=True)
        self._all = Reader(
            [space.raw[other] for other in space.levels if space.raw[other].size == field.size], padding=True
        )
        self.regions: list[Regions] = []
        self._by_region = by_region
        self._sums: list[Node] = []
        self._totals: dict[Hashable, Node] = {}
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
        pack(self.stencil)
        self.constrained |= any(map(has_infinity, functions))
        self.function = sums.defined(add_all(functions)) if functions else const(0.0)
        self.totals = list(self._totals.values())
        self.starts = np.cumsum([0, *(node.size for node in self._sums)]).tolist()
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
        if not all(is_total(slot.source) for slot in term.moving):
            raise Irregular
        if self._by_region and term.size > 1 and all(slot.is_whole(term.shape) for slot in term.moving):
            self.regions.append(self._of_regions(term))
            return
        if term.size > MOST_UNROLLED:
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
            if array.size > MOST_TOTALS:
                raise Irregular
            total = element_of(array, k)
            self._add_total((array, k), total, total, array.dtype)
        return self._totals[array, k]

    def _of_regions(self, term: Term) -> Regions:
        region = placeholder(f"/region {len(self.regions)}", (), "int")
        of_sites, values = np.full(self.stencil.n, -1, np.int32), {}
        for name, slot in term.slots.items():
            if slot in term.moving:
                whole = sum_of_regions(self._own, slot.source, of_sites)
                values[name] = self._add_total((region, name), whole, slot.source, name.dtype)
            elif (given := slot.node()).shape:
                values[name] = movement.take(movement.broadcast(given, term.shape), region)
            else:
                values[name] = given
        if has_infinity(function := substitute([term.formula], values)[0]):
            raise Irregular
        totals = [values[name] for name, slot in term.slots.items() if slot in term.moving]
        return Regions(sums.defined(function), region, totals, of_sites.clip(0))

    def _add_total(self, key: Hashable, whole: Node, kept: Node, dtype: DType) -> Node:
        """The Input for a total. A change at a site adds to one element of `kept` what it adds to `whole`."""
        if (number := len(self._totals) + 1) > MOST_TOTALS:
            raise Irregular
        self._sums.append(movement.ravel(kept))
        for term in sums.weighted_terms([whole]):
            if self._own.moves(term.scale):
                raise Irregular
            if self._own.moves(term.values):
                self._add(term, number)
        return self._totals.setdefault(key, placeholder(f"/total {number}", (), dtype))

    @property
    def is_crowded(self) -> bool:
        """Whether so many neighbours are loaded for so few lanes that a binary graph would be faster."""
        stencil, count = self.stencil, len(self.stencil.neighbours)
        many = count > FEW_NEIGHBOURS and count * len(self.blocks.visits) > MOST_LOADS_A_SITE * stencil.n
        return many and stencil.layers[0].table.shape[2] == 2

    def decider(self, laziness: float, any_laziness: float) -> Decider:
        """The fastest code for an acceptance rule. `any_laziness` serves if the heat bath is not to be had."""
        stencil, q = self.stencil, self.stencil.layers[0].table.shape[2]
        if not self.totals and (digits := digits_of(stencil, q, bool(laziness))) is not None:
            return Thresholds(self.blocks, laziness, digits)
        if any(layer.neighbours and has_infinity(layer.table) for layer in stencil.layers):
            raise Irregular
        if self.totals or (laziness and q > MOST_WEIGHED):
            return InSequence(
                self.blocks,
                laziness or any_laziness * (q > 2),
                self.function,
                dict(zip(self.totals, self.starts)),
                self.regions,
            )
        if any(layer.by_element and len(layer.distinct_cases[0]) > MOST_SELECTED for layer in stencil.layers):
            raise Irregular
        return Weights(self.blocks, laziness)


def local_energy(density: "Density", name: str) -> LocalEnergy | None:
    """From the first spelling of the terms that is a stencil."""

    def attempt(terms: Sequence[WeightedTerm], by_region: bool = False) -> LocalEnergy | None:
        try:
            return LocalEnergy(density.space, name, terms, by_region)
        except Irregular:
            return None

    def build() -> LocalEnergy | None:
        graph, raw = density.space.model.fields[name].whole_graph, density.space.raw[name]
        if not ((isinstance(graph, Lattice) or graph.n >= BLOCK) and _is_sparse(graph)):
            return None
        if energy := attempt(terms := list(density.conditional([name]))):
            return energy
        # The pairwise form sees through sums and matrices, and meets each pair once.
        if pairs := pairwise_terms(density, name):
            if _is_sparse(pairs[0]):
                return attempt(pairs[1])
            # Under the penalties of a QUBO few changes are accepted, and on a graph only those cost time.
            energy = attempt(terms, by_region=True)
            return energy if energy and energy.stencil.neighbours else None
        reader = Reader([raw])
        unrolled = [
            WeightedTerm(*(with_short_sums_unrolled(reader, node) for node in term)) for term in terms
        ]
        return (attempt(unrolled) if unrolled != terms else None) or attempt(terms, by_region=True)

    def unless_slower() -> LocalEnergy | None:
        energy = build()
        return None if energy and energy.is_crowded and pairwise_terms(density, name) else energy

    return density.cached(("local energy", name), unless_slower)


def _is_sparse(graph: Lattice | Graph) -> bool:
    return 2 * graph.n_edges <= MOST_LAYERS * graph.n


def _colours(stencil: Stencil) -> Array:
    """Neighbours differ. Each block is visited once for each of its colours, so it should have few."""
    own = [neighbour.links for neighbour in stencil.neighbours if neighbour.field is stencil.field]
    links, offsets = np.array(own, np.uint8).reshape(len(own), stencil.n), np.array(stencil.offsets)
    colours = _apart_in_lanes(colour_sites(links, offsets))
    if colours.max() <= 1 or _colours_a_block(colours) <= 2.5:
        return colours
    # With the two sites of each lane as neighbours, no colour has to be split afterwards.
    partners = np.zeros((1, stencil.n), np.uint8)
    partners[0, :-1:2], partners[0, 1::2] = len(offsets), len(offsets) + 1
    links, offsets = np.vstack([links, partners]), np.append(offsets, [1, -1])
    length = next((int(n) for n in np.cumprod(stencil.field.shape[::-1]) if n >= LANES), stencil.n)
    others = colour_sites(links, offsets), colour_by_rows(links, offsets, length)
    options = [colours, *(own.astype(np.uint8) for own in others if own.max() < MOST_LAYERS)]
    return min(options, key=_colours_a_block)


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
