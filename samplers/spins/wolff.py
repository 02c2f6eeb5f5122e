"""Wolff's single clusters (Phys. Rev. Lett. 62, 361, 1989), for an isotropic quadratic form.

A cluster grows from a random site, so large ones are chosen more often, and each has a mirror of its own. Near a
critical point that is worth several sweeps over all clusters. An external field decides whether the cluster moves.
"""

import math
from typing import Any

import numpy as np

from ppl.plugin import Array, Record, Stream, Workspace, below, inline, metropolis, normal, random_bits
from ppl.plugin.lowlevel import address, pointer
from ppl.samplers.discrete.acceptance import BOND, accepts
from ppl.samplers.spins.system import System, dot, floats, neighbourhood

MEMORY = 200  # Sets of clusters. It is bounded so that the mean size can follow an annealing run.
SEED_COST = 3
"""Starting a cluster takes about as long as adding this many sites to one."""


class _Growth(Workspace):
    members: Array
    heights: Array  # Of the members, along the mirror's normal.
    outside: Array  # 1 for each site that is not in the cluster.
    normal: Array


class Wolff(Record):
    """Warm-up fixes the number of clusters. To stop when they have covered the field would favour large ones."""

    growth: _Growth
    has_field: bool
    mean_size: float
    tuned: int = 0


def wolff_of(sites: int, width: int, has_field: bool) -> Wolff:
    growth = _Growth(
        members=np.zeros(sites + 1, np.uint32),
        heights=np.zeros(sites + 1),
        outside=np.ones(sites, np.uint8),
        normal=np.zeros(width),
    )
    return Wolff(growth=growth, has_field=has_field, mean_size=float(sites))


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
def flip_clusters(
    system: System, wolff: Wolff, axes: Array, n: int, cover: float, tune: bool, rng: Stream
) -> None:
    """Flip as many as hold this share of the sites, on average."""
    budget, visited, count = cover * system.changes.size, 0, 0
    wanted = int(budget / (wolff.mean_size + SEED_COST) + 0.5)
    while count == 0 or (visited + SEED_COST * count < budget if tune else count < wanted):
        choose_mirror(floats(wolff.growth.normal), axes, n, rng)
        visited += _flip_cluster(system, wolff, n, rng)
        count += 1
    if tune:  # An average over the latest clusters, which soon forgets the start.
        wolff.tuned += count
        wolff.mean_size += (visited / count - wolff.mean_size) * min(
            1.0, 4 * count / min(wolff.tuned + 3, MEMORY * count)
        )


@inline
def _flip_cluster(system: System, wolff: Wolff, n: int, rng: Stream) -> int:
    """Grow one without a branch on any bond, and return its size."""
    first, others, couplings, linear, spins = neighbourhood(system)
    growth = wolff.growth
    members, outside = pointer(address(growth.members), np.uint32), pointer(address(growth.outside), np.uint8)
    heights, mirror = floats(growth.heights), floats(growth.normal)
    seed = below(rng, growth.outside.size)
    members[0], heights[0], outside[seed] = seed, dot(spins, seed * n, mirror, 0, n), 0
    done, size = 0, 1
    noise: Any = np.uint64(0)
    while done < size:
        i, own = members[done], 2 * heights[done]
        begin, done = first[i], done + 1
        for entry in range(begin, first[i + 1]):
            noise = noise >> np.uint64(8) if (entry - begin) & 7 else random_bits(rng)
            other = others[entry]
            height = dot(spins, other * n, mirror, 0, n)
            joins = accepts(BOND, couplings[entry] * own * height, int(np.uint8(noise)), rng) & outside[other]
            members[size], heights[size] = other, height
            outside[other] ^= joins
            size += joins
    change = 0.0
    for k in range(size if wolff.has_field else 0):
        change -= 2 * heights[k] * dot(linear, members[k] * n, mirror, 0, n)
    factor = 2.0 if change >= 0 or metropolis(change, rng)[0] else 0.0
    for k in range(size):
        i, shift = members[k], factor * heights[k]
        outside[i] = 1
        for a in range(n):
            spins[i * n + a] -= shift * mirror[a]
    return size
