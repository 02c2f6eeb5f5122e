"""A continuous field's log-density, given all other variables, in the form that its sampler reads.

With a spin s_i of `width` numbers on each site, it is

    sum over edges of s_i' J_ij s_j  +  sum over sites of (b_i . s_i - d_i |s_i|^2 / 2)  +  remainder.

A spin is the site's raw value or, for angles and unit vectors, the direction of that. Each coupling J_ij is one
number if the form is isotropic, and a matrix otherwise.
"""

import functools
import itertools

import numpy as np
from scipy import sparse

from ppl.compiler.program import Program
from ppl.distributions.directions import components, direction
from ppl.expressions.graph import movement, ops, sums
from ppl.expressions.graph.node import Node, const, dependents, placeholder, substitute, walk
from ppl.expressions.graph.sums import WeightedTerm
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.lowering.colouring import greedy_colouring
from ppl.lowering.density import Density
from ppl.lowering.spins.quadratic import ONE, Irregular, Polynomials, Scaled, Sparse
from ppl.lowering.spins.remainder import DIRECT, Remainder
from ppl.native.memory import Array


def spin_form(density: Density, name: str) -> "SpinForm":
    return density.cached(("spins", name), lambda: SpinForm(density, name))


class SpinForm:
    """Site i's neighbours are `others[first[i]:first[i + 1]]`; each edge has an entry at both of its ends.

    `scales @ layers` is the couplings of those entries, then b, then d. `terms` are the whole density.
    """

    def __init__(self, density: Density, name: str) -> None:
        field, raw = density.space.model.continuous_fields[name], density.space.raw[name]
        self.count, self.width = field.n_sites, raw.size // field.n_sites
        self.is_unit = field.has_directions
        self.spins = placeholder(f"/{name}/spins", (self.count, self.width))
        self.radii = placeholder(f"/{name}/radii", (self.count, 1))
        self.terms = self._in_spins(density, name)
        matrices, rest = self._split()
        blocks = {scale: self._blocks(matrix) for scale, matrix in matrices.items()}
        rest += [term for scale, (_, own, _) in blocks.items() for term in self._anisotropy(scale, own)]
        self.remainder = Remainder(rest, self.spins, self.radii)
        self._connect([pairs for pairs, _, _ in blocks.values()])
        self._tabulate(blocks)

    def _in_spins(self, density: Density, name: str) -> list[WeightedTerm]:
        """The terms that change with the spins. The radii of directions are held, so their own law is left out."""
        raw = density.space.raw[name]
        spins = movement.reshape(self.spins, raw.shape)
        known, radial = {raw: spins}, set[Node]()
        if self.is_unit:
            points = movement.reshape(ops.multiply(self.spins, self.radii), raw.shape)
            known = {direction(Tensor(raw)).node: spins, raw: points}
            columns = (column.node for column in components(Tensor(raw)))
            known |= {own: Tensor(spins)[..., k].node for k, own in enumerate(columns)}
            radial = {term.values for term in sums.weighted_terms(density.space.terms[name][1:])}
        terms = [term for term in density.conditional([name]) if term.values not in radial]
        nodes = substitute([node for term in terms for node in term], known)
        moving = dependents(walk(nodes), [self.spins])
        return [term for term in map(WeightedTerm, nodes[::2], nodes[1::2]) if not moving.isdisjoint(term)]

    def _split(self) -> tuple[Scaled, list[WeightedTerm]]:
        polynomials, rest = Polynomials(self.spins, [self.radii]), []
        matrices = {ONE: sparse.csr_array((self.spins.size + 1,) * 2)}
        for term in self.terms:
            try:
                found = polynomials.quadratic(term)
                if not all(np.isfinite(matrix.data).all() for matrix in found.values()):
                    raise Irregular
            except Irregular:
                rest.append(term)
            else:
                matrices |= {scale: matrix + matrices.get(scale, 0) for scale, matrix in found.items()}
        return matrices, rest

    def _blocks(self, matrix: Sparse) -> tuple[Sparse, Array, Array]:
        """From M in z' M z: the couplings between sites, each site's own block of the Hessian, and b."""
        hessian, n = sparse.csr_array(matrix + matrix.T), self.width
        entries, linear = hessian[:-1, :-1].tocoo(), hessian[[-1], :-1].toarray().ravel()
        rows, columns = entries.coords
        apart, own = rows // n != columns // n, np.zeros((self.spins.size, n))
        own[rows[~apart], columns[~apart] % n] = entries.data[~apart]
        pairs = sparse.coo_array((entries.data[apart], (rows[apart], columns[apart])), entries.shape)
        return pairs, own.reshape(-1, n, n), linear

    def _anisotropy(self, scale: Node, own: Array) -> list[WeightedTerm]:
        """What the sites' own blocks hold besides a multiple of the identity, as terms for the remainder."""
        excess = own - own[:, :1, :1] * np.eye(self.width)
        columns = Tensor(self.spins).T
        return [
            WeightedTerm(scale, (Tensor(const(excess[:, a, b] / 2)) * columns[a] * columns[b]).node)
            for a, b in itertools.product(range(self.width), repeat=2)
            if excess[:, a, b].any()
        ]

    def _connect(self, layers: list[Sparse]) -> None:
        """Find the neighbours, and colour the sites so that those of one colour share no term."""
        shape, sites = (self.count,) * 2, self.remainder.sites
        direct, sizes = self.remainder.totals == DIRECT, np.diff(sites.indptr)
        self.is_pairwise = bool(direct.all() and sizes.max(initial=0) <= 2)
        """Whether every term has at most two sites, as cluster moves need."""
        graph = sparse.csr_array(shape)
        for pairs in layers:
            graph += sparse.csr_array(
                (np.ones(pairs.nnz), tuple(k // self.width for k in pairs.coords)), shape
            )
        if self.remainder.is_local:
            shared = sparse.triu(sites.T @ sites, 1)
            conflicts = sparse.csr_array(graph + shared + shared.T)
            colours = greedy_colouring(conflicts.indptr, conflicts.indices)
            graph = conflicts if self.is_pairwise else graph
        else:
            colours = np.arange(self.count)
        graph.sort_indices()
        self.first, self.others = graph.indptr.astype(np.int64), graph.indices.astype(np.uint32)
        self.order = np.argsort(colours, kind="stable").astype(np.uint32)
        """The sites, by colour. Colour k has those from `colours[k]` to `colours[k + 1]`."""
        self.colours = np.append(0, np.cumsum(np.bincount(colours)))

    @property
    def owners(self) -> Array:
        """The site that each entry of `others` belongs to."""
        return np.repeat(np.arange(self.count), np.diff(self.first))

    def entries(self, sites: Array, others: Array) -> Array:
        """Where in `others` these edges lie."""
        return np.asarray(
            np.searchsorted(self.owners * self.count + self.others, sites.astype(int) * self.count + others)
        )

    def _tabulate(self, blocks: dict[Node, tuple[Sparse, Array, Array]]) -> None:
        n, couplings = self.width, []
        for pairs, _, _ in blocks.values():
            (rows, columns), matrices = pairs.coords, np.zeros((len(self.others), n, n))
            matrices[self.entries(rows // n, columns // n), rows % n, columns % n] = pairs.data
            couplings.append(matrices)
        self.is_isotropic = all(np.array_equal(own, own[:, :1, :1] * np.eye(n)) for own in couplings)
        self.layers = np.stack(
            [
                np.concatenate(
                    [(matrices[:, 0, 0] if self.is_isotropic else matrices).ravel(), linear, -own[:, 0, 0]]
                )
                for matrices, (_, own, linear) in zip(couplings, blocks.values())
            ]
        )
        self.is_plain = self.is_isotropic and not len(self.remainder.totals)
        """Whether it is an isotropic quadratic form and no more."""
        self.has_couplings = any(own.any() for own in couplings)
        self.has_field = any(linear.any() for _, _, linear in blocks.values())
        self._scales = list(blocks)

    @functools.cached_property
    def programs(self) -> tuple[Program, Program | None, Program | None]:
        """One that writes the scales, and the remainder's two."""
        scales = movement.concatenate([movement.ravel(scale) for scale in self._scales])
        return Program(vector=scales), *self.remainder.programs()
