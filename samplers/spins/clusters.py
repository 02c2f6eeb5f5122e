"""Embedded clusters (Wolff, Phys. Rev. Lett. 62, 361, 1989; Brower and Tamayo, Phys. Rev. Lett. 62, 1087, 1989).

Take a mirror through the origin. Whether each spin is mirrored is an Ising variable, and a term in two sites is
exactly a coupling of those and a field on each. One Swendsen-Wang sweep then moves the Ising variables. No symmetry
is assumed: what the mirror changes goes into the fields, which decide whether a cluster moves.
"""

import math

import numpy as np

from ppl.plugin import Array, Stream, Workspace, below, inline, jit, metropolis
from ppl.plugin.lowlevel import address, copy_bytes, invoke, pointer
from ppl.plugin.spins import DIRECT, SpinDensity, SpinForm
from ppl.samplers.discrete.acceptance import BOND, HEAT_BATH, accepts, byte_buffer, random_bytes
from ppl.samplers.discrete.union_find import gather, union
from ppl.samplers.spins.system import Remainder, System, dot, floats, local_field, neighbourhood, outer_at
from ppl.samplers.spins.wolff import choose_mirror

MIRRORS = 32
MOST_TESTED = 4
"""Up to this many components, the axes are tested for mirror symmetry."""


class Clusters(Workspace):
    is_pairwise: bool  # If not, all sites of a copy of the field are one cluster.
    copy_changes: Array  # What mirroring each copy then adds to the log-density.
    element_copies: Array  # The copy that each of the remainder's elements lies in,
    total_copies: Array  # and each of its totals.
    edges: Array  # Rows (site, other site, entry of the coupling).
    singles: Array  # The remainder's elements in one site: rows (element, site).
    pairs: Array  # Those in two: rows (element, edge, the element's entry at each end).
    alone: Array  # For each entry of the remainder, its element when only that site is mirrored.
    normal: Array  # The mirror's.
    heights: Array  # Each spin's component along the normal.
    costs: Array  # For each edge, the fall in log-density if only one end is mirrored.
    bonded: Array
    parents: Array
    labels: Array
    noise: Array


def _tables(form: SpinForm) -> dict[str, Array]:
    owners, sites = form.owners, form.remainder.sites
    entries = np.flatnonzero(owners < form.others)
    sizes = np.diff(sites.indptr) * form.is_pairwise
    singles, pairs = np.flatnonzero(sizes == 1), np.flatnonzero(sizes == 2)
    ends = sites.indptr[pairs] + np.arange(2)[:, None]
    places = np.argsort(np.argsort(sites.indices, kind="stable"))  # Of the entries, when sorted by site.
    columns = {
        "edges": [owners[entries], form.others[entries], entries],
        "singles": [singles, sites.indices[sites.indptr[singles]]],
        "pairs": [pairs, np.searchsorted(entries, form.entries(*sites.indices[ends])), *places[ends]],
    }
    return {name: np.ascontiguousarray(np.transpose(own), np.uint32) for name, own in columns.items()}


def clusters_of(density: SpinDensity) -> Clusters:
    form, tables = density.form, density.shared(_tables)
    rest = form.remainder
    size = density.copy_size if rest.is_local else form.count
    element_copies = np.append(rest.sites.indices, 0)[rest.sites.indptr[:-1]].astype(np.int64) // size
    total_copies, summed = np.zeros(rest.totals.max(initial=DIRECT) + 1, np.int64), rest.totals != DIRECT
    summed &= np.diff(rest.sites.indptr) > 0
    total_copies[rest.totals[summed]] = element_copies[summed]
    return Clusters(
        **tables,
        copy_changes=np.zeros(form.count // size),
        element_copies=element_copies,
        total_copies=total_copies,
        is_pairwise=form.is_pairwise,
        alone=np.zeros(form.remainder.sites.nnz if len(tables["pairs"]) else 0),
        normal=np.zeros(form.width),
        heights=np.zeros(form.count),
        costs=np.zeros(len(tables["edges"])),
        bonded=np.zeros(len(tables["edges"]) + 1, np.uint32),
        parents=np.zeros(form.count, np.uint32),
        labels=byte_buffer(form.count),
        noise=byte_buffer(len(tables["edges"])),
    )


def mirror_axes(density: SpinDensity, rng: np.random.Generator) -> Array:
    """Rows of ones and zeros. A mirror's normal is uniform in the span of the axes that a random row marks.

    A large cluster moves only under a symmetry of the energy. So three rows in four mark axes among which a trial
    mirror left the density of random spins as it was. The choice affects the speed alone.
    """
    form, n = density.form, density.form.width
    if (form.is_plain and not form.has_field) or not 1 < n <= MOST_TESTED:
        return np.ones((MIRRORS, n))
    choices = np.unique(np.vstack([np.ones(n), 1 - np.eye(n), np.eye(n)]), axis=0)
    normals, spins = choices * rng.normal(size=choices.shape), rng.normal(size=(form.count, n))
    normals, spins = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (normals, spins))
    before = density.log_densities(spins[None])
    after = [density.log_densities((spins - 2 * np.outer(spins @ own, own))[None])[0] for own in normals]
    kept = choices[np.isclose(after, before, rtol=1e-10, atol=0)]
    widest = [row for row in kept if (kept >= row).all(1).sum() == 1]
    favoured = np.resize(widest, (3 * MIRRORS // 4 if widest else 0, n))
    return np.vstack([favoured, np.resize(choices, (MIRRORS - len(favoured), n))])


@inline
def sweep_clusters(system: System, clusters: Clusters, axes: Array, n: int, rng: Stream) -> None:
    mirror = floats(clusters.normal)
    choose_mirror(mirror, axes, n, rng)
    _embed_quadratic(system, clusters, n)
    if system.rest.current.size:
        _embed_remainder(system, clusters)
    labels = (
        _choose_clusters(clusters, system.changes, rng)
        if clusters.is_pairwise
        else _choose_all(system, clusters, rng)
    )
    spins, heights = floats(system.density.spins), clusters.heights
    for i in range(heights.size):
        shift = 2 * heights[i] * labels[i]
        for a in range(n):
            spins[i * n + a] -= shift * mirror[a]


@inline
def _embed_quadratic(system: System, clusters: Clusters, n: int) -> None:
    """Write each edge's cost, and in `changes` what mirroring each site adds besides those costs."""
    around, isotropic = neighbourhood(system), system.is_isotropic
    _, _, couplings, linear, spins = around
    mirror, heights, costs = floats(clusters.normal), floats(clusters.heights), floats(clusters.costs)
    edges, changes, field = (
        pointer(address(clusters.edges), np.uint32),
        floats(system.changes),
        floats(system.field),
    )
    for i in range(clusters.heights.size):
        heights[i] = dot(spins, i * n, mirror, 0, n)
        if isotropic:
            changes[i] = -2 * heights[i] * dot(linear, i * n, mirror, 0, n)
        else:
            local_field(around, False, i, n, field)
            changes[i] = -2 * heights[i] * dot(field, 0, mirror, 0, n)
    for edge in range(clusters.costs.size):
        i, j, entry = edges[3 * edge], edges[3 * edge + 1], edges[3 * edge + 2]
        coupling = couplings[entry] if isotropic else 0.0
        for a in range(0 if isotropic else n):
            coupling += mirror[a] * dot(couplings, (entry * n + a) * n, mirror, 0, n)
        cost = costs[edge] = 2 * coupling * heights[i] * heights[j]
        if not isotropic:
            changes[i] += cost
            changes[j] += cost


@jit
def _evaluate_mirrored(system: System, clusters: Clusters, start: int, stop: int) -> None:
    """Write the remainder's trial elements, with these places of the order mirrored."""
    spins, n = system.density.spins, system.width
    for place in range(start, stop):
        i = system.order[place]
        for a in range(n):
            floats(spins)[i * n + a] -= 2 * clusters.heights[i] * floats(clusters.normal)[a]
    invoke(system.density.write_elements, 0, system.rest.trial)
    copy_bytes(address(spins), address(system.saved), 8 * spins.size)


@jit
def _embed_remainder(system: System, clusters: Clusters) -> None:
    """Add its elements to the costs and the changes. Its trial elements are left at all sites mirrored."""
    rest, changes, alone = system.rest, system.changes, clusters.alone
    copy_bytes(address(system.saved), address(system.density.spins), 8 * system.saved.size)
    for colour in range(system.colours.size - 1 if alone.size else 0):
        start, stop = system.colours[colour], system.colours[colour + 1]
        _evaluate_mirrored(system, clusters, start, stop)
        for i in system.order[start:stop]:
            for entry in range(rest.first[i], rest.first[i + 1]):
                alone[entry] = rest.trial[rest.elements[entry]]
    _evaluate_mirrored(system, clusters, 0, changes.size)
    for k in range(len(clusters.singles)):
        element = clusters.singles[k, 0]
        changes[clusters.singles[k, 1]] += rest.trial[element] - rest.current[element]
    for k in range(len(clusters.pairs)):
        element, edge = clusters.pairs[k, 0], clusters.pairs[k, 1]
        neither, both = rest.current[element], rest.trial[element]
        first, second = alone[clusters.pairs[k, 2]], alone[clusters.pairs[k, 3]]
        cost, tilt = (neither + both - first - second) / 2, first - second
        if not math.isfinite(cost):  # One of the four cases is forbidden, so the two ends move only together.
            cost, tilt = math.inf, 0.0
        clusters.costs[edge] += cost
        changes[clusters.edges[edge, 0]] += (both - neither + tilt) / 2
        changes[clusters.edges[edge, 1]] += (both - neither - tilt) / 2


@jit
def _choose_clusters(clusters: Clusters, changes: Array, rng: Stream) -> Array:
    """Bond the edges, and return 1 for each site whose cluster is to be mirrored."""
    noise, costs, count = random_bytes(clusters.noise, rng), floats(clusters.costs), 0
    edges, bonded = pointer(address(clusters.edges), np.uint32), pointer(address(clusters.bonded), np.uint32)
    parents, sites = pointer(address(clusters.parents), np.uint32), clusters.parents.size
    for edge in range(clusters.costs.size):
        bonded[count] = edge
        count += accepts(BOND, costs[edge], noise[edge], rng)
    for i in range(sites):
        parents[i] = i
    for k in range(count):
        union(parents, edges[3 * bonded[k]], edges[3 * bonded[k] + 1])
    labels = random_bytes(clusters.labels, rng)
    gather(clusters.parents, changes)
    for i in range(sites):
        if parents[i] == i:
            labels[i] = accepts(HEAT_BATH, changes[i], labels[i], rng)
        labels[i] = labels[parents[i]] & 1
    return labels


@jit
def _choose_all(system: System, clusters: Clusters, rng: Stream) -> Array:
    """The Metropolis rule for mirroring every spin, in each copy of the field by itself."""
    rest, changes = system.rest, clusters.copy_changes
    size, labels = system.changes.size // changes.size, pointer(address(clusters.labels), np.uint8)
    for copy in range(changes.size):
        changes[copy] = 0.0
        for i in range(copy * size, (copy + 1) * size):
            changes[copy] += system.changes[i]
    for element in range(rest.current.size):
        if rest.adds_to[element] == DIRECT:
            changes[clusters.element_copies[element]] += rest.trial[element] - rest.current[element]
    if system.density.outer:
        outer_at(system, rest.trial, rest.trial_totals)
    for copy in range(changes.size):
        if system.density.outer:
            _exchange_totals(rest, clusters.total_copies, copy)
            changes[copy] += invoke(system.density.outer, rest.totals, 0) - rest.outer
            _exchange_totals(rest, clusters.total_copies, copy)
        # A certain flip would make real spins alternate.
        accepted = below(rng, 2) == 0 and metropolis(changes[copy], rng)[0]
        for i in range(copy * size, (copy + 1) * size):
            labels[i] = accepted
    return labels  # type: ignore[no-any-return]


@inline
def _exchange_totals(rest: Remainder, total_copies: Array, copy: int) -> None:
    """Exchange one copy's current totals with its trial ones."""
    for k in range(total_copies.size):
        if total_copies[k] == copy:
            rest.totals[k], rest.trial_totals[k] = rest.trial_totals[k], rest.totals[k]
