"""Wolff's clusters (Phys. Rev. Lett. 62, 361, 1989), for an isotropic quadratic form.

Clusters grow from random sites, so the large ones, which matter near a critical point, are chosen most often.
In an external field, the Metropolis rule decides whether each one moves. A spin's height is its component along the
mirror's normal. An edge's cost is the fall in log-density if only one of its ends is mirrored. Clusters "lead" where
they do most of the work and local moves are rare. Three things are our own:

- A mirror has several seeds, and each cluster that they meet is mirrored once. That is Swendsen and Wang's move on
  some of the clusters. It is exact because the choice among them depends on the bonds, but not on the spins.
- A site has an exponential `resistance`, and joins when the costs of its edges to the members add up to more. The
  exponential law has no memory, so each edge bonds with probability 1 - exp(-cost), as if it had its own random
  number. For the same reason, what is left at a site that did not join is as good as a new draw.
- Successive mirrors that are alike partly undo each other. So where the energy allows it, the normals are the axes
  in turn, and the whole field is then turned by about 45 degrees. None of this depends on the spins.
"""

import math

import numpy as np

from ppl.plugin import Array, Record, Stream, Workspace, below, inline, jit, metropolis, normal, uniform
from ppl.plugin.lowlevel import address, pointer
from ppl.plugin.spins import SpinForm
from ppl.samplers.spins.exponentials import exponential_buffer, write_exponentials
from ppl.samplers.spins.system import System, dot, floats, neighbourhood

SEEDS_PER_COPY, SEEDS_PER_CLUSTER, MOST_SEEDS_PER_SITE = 2.5, 0.3, 1 / 3
"""Enough seeds to meet the largest clusters, and about half of the others. To mirror every cluster would only mirror
the whole field."""
LARGE = 0.75
"""A cluster is large if its size exceeds this share of the seeds' spacing, so that a seed is nearly sure to meet it. If
all large clusters moved, two ordered copies or domains would always turn together, and a real field's sign would
alternate. So a large cluster moves only half the time. Where clusters lead, the first in each copy always moves."""
SEED_COST, PASS_COST = 3, 0.05
"""The times to start a cluster and to find a site's height, in units of the time to add a site to a cluster."""
MEMORY = 50
"""Tuning averages over about this many of the latest mirrors, so that it can follow an annealing run."""
PROBES = 4
COVER, LEADING_COVER = 0.5, 2.0
"""The work of an iteration's clusters, in sweeps: beside local moves, and where they lead."""
OVERHEAD = 100
"""Leading clusters do the work of this many more sites, so that an iteration's fixed cost matters little in a small
field."""
JITTER = 0.3  # The most by which a turn differs from an odd multiple of 45 degrees, in radians.


class _Growth(Workspace):
    members: Array
    resistances: Array  # Negative for a member. The sampler's state holds them too, so checkpoints keep them.
    heights: Array  # Of all sites, along the mirror's normal.
    fresh: Array  # The members' next resistances.
    normal: Array
    turns: Array  # A cosine and a sine for each axis and the next.
    degree: int  # Zero, unless all sites have this degree and all edges have one coupling.
    stride: int  # Of the couplings. It is zero if all are equal, so that a large lattice stays in the cache.


class Wolff(Record):
    """Warm-up fixes the number of mirrors. To stop when they have covered the field would favour large clusters."""

    growth: _Growth
    has_field: bool
    mean_size: float  # Of the cluster that a random site lies in.
    mean_work: float = 1.0  # Of a mirror, in sweeps.
    stiffness: float = 0.0  # Minus the edges' energy over the temperature, for each site and component.
    tuned: int = 0
    axis: int = 0  # The next normal.


def wolff_of(form: SpinForm, resistances: Array) -> Wolff:
    couplings, degrees = form.layers[:, : len(form.others)], np.diff(form.first)
    is_uniform = (couplings == couplings[:, :1]).all()
    growth = _Growth(
        members=np.zeros(form.count + 1, np.uint32),
        resistances=resistances,
        heights=np.zeros(form.count),
        fresh=exponential_buffer(form.count),
        normal=np.zeros(form.width),
        turns=np.zeros(2 * form.width),
        degree=degrees[0] if is_uniform and (degrees == degrees[0]).all() else 0,
        stride=not is_uniform,
    )
    return Wolff(growth=growth, has_field=form.has_field, mean_size=float(form.count))


@inline
def choose_mirror(mirror: Array, axes: Array, n: int, rng: Stream) -> None:
    """Write a unit normal, uniform in the span of the axes that a random row of `axes` marks."""
    row = below(rng, len(axes))
    for a in range(n):
        mirror[a] = axes[row, a] * normal(rng)
    inverse = 1 / math.sqrt(dot(mirror, 0, mirror, 0, n))
    for a in range(n):
        mirror[a] *= inverse


@inline
def _next_axis(system: System, wolff: Wolff, n: int, rng: Stream) -> None:
    """Make the next axis the mirror's normal. Before axis 0, turn all spins in the plane of each axis and the next."""
    spins, turns = floats(system.density.spins), floats(wolff.growth.turns)
    for a in range(n - 1 if wolff.axis == 0 else 0):
        angle = math.pi / 2 * (below(rng, 4) + 0.5) + JITTER * (2 * uniform(rng) - 1)
        turns[2 * a], turns[2 * a + 1] = math.cos(angle), math.sin(angle)
    for i in range(system.changes.size if wolff.axis == 0 else 0):
        x = spins[i * n]
        for a in range(n - 1):
            cosine, sine, y = turns[2 * a], turns[2 * a + 1], spins[i * n + a + 1]
            spins[i * n + a], x = cosine * x + sine * y, cosine * y - sine * x
        spins[i * n + n - 1] = x
    for a in range(n):
        wolff.growth.normal[a] = a == wolff.axis
    wolff.axis = (wolff.axis + 1) % n


@inline
def flip_clusters(
    system: System, wolff: Wolff, axes: Array, n: int, lead: bool, tune: bool, rng: Stream
) -> None:
    """Use one mirror or more. If the clusters `lead`, every rotation must be a symmetry of the energy."""
    growth, sites, count = wolff.growth, system.changes.size, 0
    spins, mirror, heights = floats(system.density.spins), floats(growth.normal), floats(growth.heights)
    members, resistances = pointer(address(growth.members), np.uint32), floats(growth.resistances)
    cover = LEADING_COVER + OVERHEAD / sites if lead else COVER
    while count == 0 or (count + 0.5) * wolff.mean_work < cover:
        if lead:
            _next_axis(system, wolff, n, rng)
        else:
            choose_mirror(mirror, axes, n, rng)
        for i in range(sites):
            heights[i] = dot(spins, i * n, mirror, 0, n)
        size = _choose_members(system, wolff, lead, tune, rng)
        fresh = write_exponentials(growth.fresh, size, rng)
        for k in range(size):
            i = members[k]
            resistances[i], shift = fresh[k], 2 * heights[i]
            for a in range(n):
                spins[i * n + a] -= shift * mirror[a]
        count += 1


@jit
def _choose_members(system: System, wolff: Wolff, lead: bool, tune: bool, rng: Stream) -> int:
    """Grow the clusters of one mirror, and return how many sites they have. Those that stay get a height of zero."""
    growth, sites, n = wolff.growth, system.changes.size, system.width
    members, resistances = pointer(address(growth.members), np.uint32), floats(growth.resistances)
    heights, mirror, linear = floats(growth.heights), floats(growth.normal), floats(system.linear)
    density = SEEDS_PER_COPY / system.density.copy_size + SEEDS_PER_CLUSTER / wolff.mean_size
    seeds, size, mean_size = max(1, int(min(density, MOST_SEEDS_PER_SITE) * sites)), 0, 0.0
    spacing, last_copy = sites / seeds, -1
    stiffness = _stiffness(system, heights, rng) if tune else 0.0
    for part in range(seeds):  # One in each part of the field.
        seed, start = min(int((part + uniform(rng)) * spacing), sites - 1), size
        if resistances[seed] < 0:
            continue
        members[start], resistances[seed] = seed, -1.0
        if growth.degree == 4:  # The commonest, for which the loop over the edges is unrolled.
            size = _grow(system, wolff, start, 4)
        elif growth.degree == 6:
            size = _grow(system, wolff, start, 6)
        else:
            size = _grow(system, wolff, start, 0)
        # Weight its size by its share of the sites, divided by the rough probability that a seed meets it.
        mean_size += (size - start) * max(size - start, spacing) / sites
        moves = True
        if size - start > LARGE * spacing:
            copy = seed // system.density.copy_size
            moves, last_copy = (lead and copy != last_copy) or below(rng, 2) == 0, copy
        if moves and wolff.has_field:
            change = 0.0
            for k in range(start, size):
                change -= 2 * heights[members[k]] * dot(linear, members[k] * n, mirror, 0, n)
            moves = change >= 0 or metropolis(change, rng)[0]
        if not moves:
            for k in range(start, size):
                heights[members[k]] = 0.0
    if tune:  # Averages over the latest mirrors, which soon forget the start.
        wolff.tuned += 1
        rate = max(1 / MEMORY, 4 / (wolff.tuned + 3))
        wolff.mean_size += rate * (mean_size - wolff.mean_size)
        wolff.stiffness += rate * (stiffness - wolff.stiffness)
        wolff.mean_work += rate * (PASS_COST + (size + SEED_COST * seeds) / sites - wolff.mean_work)
    return size


@inline
def _stiffness(system: System, heights: Array, rng: Stream) -> float:
    """An estimate from one component of the spins, at a few random sites."""
    first, others, couplings, _, _ = neighbourhood(system)
    total = 0.0
    for _ in range(PROBES):
        i = below(rng, system.changes.size)
        for entry in range(first[i], first[i + 1]):
            total += couplings[entry] * heights[i] * heights[others[entry]]
    return total / (2 * PROBES)


@inline
def _grow(system: System, wolff: Wolff, start: int, degree: int) -> int:
    """Grow a cluster breadth first from the member at `start`, and return where its members end.

    Each neighbour is written after the last member, and is kept by counting it, so that no branch is mispredicted.
    """
    first, others, couplings, _, _ = neighbourhood(system)
    members, heights = pointer(address(wolff.growth.members), np.uint32), floats(wolff.growth.heights)
    resistances, stride = floats(wolff.growth.resistances), wolff.growth.stride
    done, size, common = start, start + 1, couplings[0]
    while done < size:
        i = np.int64(members[done])
        entry, stop = (i * degree, i * degree + degree) if degree else (first[i], first[i + 1])
        own, done = 2 * heights[i], done + 1
        for k in range(degree or stop - entry):
            other = others[entry + k]
            cost = (common if degree else couplings[(entry + k) * stride]) * own * heights[other]
            cost, resistance = cost if cost > 0 else 0.0, resistances[other]
            members[size], resistances[other] = other, resistance - cost
            # As unsigned integers, positive floats keep their order, and a member's negative one exceeds them all.
            size += int(np.float64(resistance).view(np.uint64) < np.float64(cost).view(np.uint64))
    return size
