"""Wolff's single clusters (Phys. Rev. Lett. 62, 361, 1989), for an isotropic quadratic form.

A cluster grows from a random site, so large ones are chosen more often, and each has a mirror of its own. Near a
critical point that is worth several sweeps over all clusters. An external field decides whether the cluster moves.
"""

import math

import numpy as np

from ppl.plugin import Array, Record, Stream, Workspace, below, inline, metropolis, normal, random_bits
from ppl.plugin.lowlevel import address, pointer, trailing_zeros
from ppl.plugin.spins import SpinForm
from ppl.samplers.discrete.acceptance import BOND, accepts
from ppl.samplers.spins.system import System, dot, floats, neighbourhood

MEMORY = 200  # Sets of clusters. It is bounded so that the mean size can follow an annealing run.
SEED_COST = 3
"""Starting a cluster takes about as long as adding this many sites to one."""
_LEAST_COSTS = -np.log1p(-np.arange(256) / 256)
"""For each first byte of a uniform, the cost of breaking an edge up to which no bond can form."""


class _Growth(Workspace):
    members: Array
    heights: Array  # Of the members, along the mirror's normal.
    normal: Array
    ends: Array  # The far end of each edge that leaves the newest members.
    costs: Array  # Of breaking those edges.
    noise: Array  # A byte for each of 64 edges.
    stride: int  # Of the couplings. It is zero if all are equal, so that a large lattice stays in the cache.


class Wolff(Record):
    """Warm-up fixes the number of clusters. To stop when they have covered the field would favour large ones."""

    growth: _Growth
    has_field: bool
    mean_size: float
    tuned: int = 0


def wolff_of(form: SpinForm) -> Wolff:
    couplings = form.layers[:, : len(form.others)]
    growth = _Growth(
        members=np.zeros(form.count, np.uint32),
        heights=np.zeros(form.count),
        normal=np.zeros(form.width),
        ends=np.zeros(len(form.others), np.uint32),
        costs=np.zeros(len(form.others) + 8),
        noise=np.zeros(8, np.uint64),
        stride=int((couplings != couplings[:, :1]).any()),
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
    """Grow one breadth first, and return its size.

    A member's spin is set aside and replaced by zero, which no bond can reach. The costs of all
    edges that leave a layer are written before any is decided, so that none waits for another.
    """
    first, others, couplings, linear, spins = neighbourhood(system)
    growth = wolff.growth
    members, ends = pointer(address(growth.members), np.uint32), pointer(address(growth.ends), np.uint32)
    heights, costs, saved = floats(growth.heights), floats(growth.costs), floats(system.saved)
    mirror, noise = floats(growth.normal), pointer(address(growth.noise), np.uint8)
    seed = below(rng, growth.members.size)
    members[0], heights[0] = seed, dot(spins, seed * n, mirror, 0, n)
    _set_aside(spins, seed, saved, 0, n)
    done, size, stride = 0, 1, growth.stride
    while done < size:
        count = 0
        for k in range(done, size):
            entry, stop, own = first[members[k]], first[members[k] + 1], 2 * heights[k]
            while entry < stop:
                other = others[entry]
                cost = couplings[entry * stride] * own * dot(spins, other * n, mirror, 0, n)
                ends[count], costs[count] = other, cost
                entry, count = entry + 1, count + 1
        done = size
        for start in range(0, count, 64):
            likely = _likely_bonds(costs, start, min(64, count - start), growth.noise, rng)
            while likely:
                bit = np.int64(trailing_zeros(likely))
                likely &= likely - 1
                other = ends[start + bit]
                height = dot(spins, other * n, mirror, 0, n)  # Zero if an earlier edge has reached it.
                if height and accepts(BOND, costs[start + bit], noise[bit], rng):
                    members[size], heights[size] = other, height
                    _set_aside(spins, other, saved, size, n)
                    size += 1
    change = 0.0
    for k in range(size if wolff.has_field else 0):
        change -= 2 * heights[k] * dot(linear, members[k] * n, mirror, 0, n)
    factor = 2.0 if change >= 0 or metropolis(change, rng)[0] else 0.0
    for k in range(size):
        i, shift = members[k], factor * heights[k]
        for a in range(n):
            spins[i * n + a] = saved[k * n + a] - shift * mirror[a]
    return size


@inline
def _set_aside(spins: Array, site: int, saved: Array, place: int, n: int) -> None:
    for a in range(n):
        saved[place * n + a], spins[site * n + a] = spins[site * n + a], 0.0


@inline
def _likely_bonds(costs: Array, start: int, count: int, noise: Array, rng: Stream) -> int:
    """Draw a byte for each of up to 64 edges, and set the bit of each edge whose byte does not rule out a bond."""
    least, words, likely = floats(_LEAST_COSTS), pointer(address(noise), np.uint64), 0
    for word in range((count + 7) >> 3):
        bits = words[word] = random_bits(rng)
        eight = 0
        for k in range(8):
            byte = (bits >> np.uint64(8 * k)) & np.uint64(255)
            eight |= int(costs[start + 8 * word + k] > least[byte]) << k
        likely |= eight << (8 * word)
    return likely & ~(-2 << (count - 1))
