"""Which draws of a warm-up window are learnt from together, and so which regions there are to jump between.

These rules are our own. They choose a tuning and the proposals of `jumps`, and never move a chain, so a
poor choice costs time but leaves the draws exact.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ppl.plugin import Array, Target
from ppl.samplers.adaptation.jumps import Region, Regions, integer_limits

FEWEST_DRAWS = 4
VALLEY = 2.0
"""The least dip of the log-density between two modes."""
FRACTIONS = np.array([0, 1 / 16, 1 / 4, 1 / 2, 3 / 4, 15 / 16, 1])
"""Where on a line the dip is sought. Between a narrow mode and a broad one it lies near the narrow one."""
SEPARATION = 2.5
"""The least distance between two modes, over the sum of their standard deviations. A uniform's halves have 1.73."""
SPREADING = {4: 0.4, 16: 0.6}
"""Draws still diffuse if the means of this many batches explain this share of their variance. For a diffusion the
shares are about 0.7 and 0.9, and for n independent draws 3 / n and 15 / n. Sixteen batches miss it less often."""
MOST_DENSE = 256
"""In a larger block, covariance matrices are not formed."""
LIKELY_WEIGHT = 0.02
"""A mode whose height and width suggest this share of another's mass is reported, even if no draw is in it."""
UNREACHABLE = -15.0
"""A region with no chain in it is dropped if no jump into it had a log Metropolis-Hastings ratio above this."""


class Group(NamedTuple):
    """Draws with one label: those of a chain that kept it, or those of all the chains that came and went."""

    draws: Array  # With axes (kind, draw, element).
    log_densities: list[float]  # Of the second half.
    label: int
    chains: list[int]
    stayed: bool


class Pool(NamedTuple):
    """Groups that are learnt from together."""

    draws: Array  # A copy, with axes (kind, draw, group, element).
    region: Any  # The first group's, as it was tuned so far.
    chains: list[int]


Fit: TypeAlias = Callable[[Pool, bool], dict[str, Any]]
"""New values for the fields of a pool's region. If the flag is set, they should include its shape, A."""


def jumps_begun(ends: Sequence[int], done: int, length: int) -> bool:
    """Jumps begin when the last window of the first half of a warm-up ends.

    Before that, a chain that is still climbing might jump away from a better mode than any other has found.
    The second half is judged for agreement, so chains should have left negligible modes by then.
    """
    return done >= max((end for end in ends if end <= length // 2), default=0)


def learn(chains: Sequence[Regions[Any]], fit: Fit, jumping: bool) -> None:
    """Retune from the window that has ended. If `jumping`, every chain gets the region of every pool."""
    several = len(chains[0].all) > 1
    if min(own.history.kept for own in chains) < FEWEST_DRAWS or (several and not jumping):
        return
    groups = list(_groups(chains))
    clusters = _clusters(chains[0].target, groups, jumping)
    if not (several or (jumping and len(clusters) > 1)):
        for pool in (_pool(chains, cluster) for cluster in clusters):
            tunings = [chains[chain].all[0] for chain in pool.chains]
            for (name, value), tuning in itertools.product(fit(pool, False).items(), tunings):
                if name in ("scale", "spreads"):  # Kernels write to these, so chains cannot share them.
                    tuning[name][:] = value
                else:
                    tuning[name] = value
        return
    kept = [label for label in _reachable(chains) if all(group.label != label for group in groups)]
    found = [_new_region(_pool(chains, cluster), cluster, fit) for cluster in clusters]
    regions = found + [chains[0].all[label] for label in kept]
    for region, cluster in zip(found, clusters):
        spreading = all(map(_still_spreading, cluster))
        # The centre of a curved ridge lies off the ridge, below the mean log-density of its draws.
        (height,) = _log_densities(chains[0].target, region.centre[None])
        region.compact = not spreading and height > region.log_mass - region.log_volume
        stayed = all(group.stayed for group in cluster)  # Else closing it might shut every chain out.
        region.closed = spreading and stayed and _is_rivalled(region, regions)
    modes, best = _modes(chains[0].target, regions), int(np.argmax([region.log_mass for region in regions]))
    for region, mode, cluster in zip(found, modes, clusters):
        negligible = region.log_mass < regions[best].log_mass + math.log(LIKELY_WEIGHT)
        if not several and negligible and region.compact and mode != modes[best]:
            for group in cluster:
                chains[group.chains[0]].was_trapped = True
    for own in chains:
        own.arrange([region.replace() for region in found] + [own.all[label] for label in kept], 0)
        for region, mode in zip(own.all, modes):
            region.mode, region.best_log_ratio = mode, -math.inf


def drop_unreachable(chains: Sequence[Regions[Any]]) -> None:
    """At the end of a warm-up, stop proposing jumps to the regions that all chains have left for good."""
    if len(kept := _reachable(chains)) < len(chains[0].all):
        for own in chains:
            own.arrange([own.all[label] for label in kept], kept.index(own.label))


def _reachable(chains: Sequence[Regions[Any]]) -> list[int]:
    """Also kept is a mode that looks large although its chains jumped out, so that the user hears of it."""
    regions = chains[0].all
    occupied = [regions[own.label] for own in chains]
    large = max(region.log_mass for region in occupied) + math.log(LIKELY_WEIGHT)
    return [
        label
        for label, region in enumerate(regions)
        if any(own.label == label or own.all[label].best_log_ratio > UNREACHABLE for own in chains)
        or (
            not region.closed
            and region.log_mass > large
            and all(region.mode != other.mode for other in occupied)
        )
    ]


def _groups(chains: Sequence[Regions[Any]]) -> Iterator[Group]:
    """A chain that kept its label stands alone, since it may have walked to a mode that has no region yet."""
    count, jumped = min(own.history.kept for own in chains), {}
    for chain, history in enumerate(own.history for own in chains):
        labels = history.labels[:count].tolist() if len(chains[0].all) > 1 else [0]
        if len(set(labels)) > 1:
            jumped[chain] = history
        else:
            late = history.log_densities[count // 2 : count].tolist()
            yield Group(history.draws[:, :count], late, labels[0], [chain], True)
    for label, region in enumerate(chains[0].all if jumped else ()):
        rows = [(history, np.flatnonzero(history.labels[:count] == label)) for history in jumped.values()]
        log_densities = [value for history, own in rows for value in history.log_densities[own].tolist()]
        if len(log_densities) >= max(FEWEST_DRAWS, region.fitted_draws / 2):  # Or the old fit is the better.
            draws = np.concatenate([history.draws[:, own] for history, own in rows], axis=1)
            yield Group(draws, log_densities[len(log_densities) // 2 :], label, list(jumped), False)


def _clusters(target: Target, groups: Sequence[Group], jumping: bool) -> list[list[Group]]:
    """A group far below the highest log-density, or in another mode, has another shape and would spoil the fit.

    Before jumps begin, the draws are too few to tell modes apart, and each low group stands alone.
    """
    clusters, left = [], list(range(len(groups)))
    while left:
        best = max(left, key=lambda k: max(groups[k].log_densities))
        # The log-density of a Gaussian's draws has the standard deviation sqrt(dim / 2).
        floor = min(groups[best].log_densities) - 5 - 3 * math.sqrt(target.dim)
        high = [k for k in left if max(groups[k].log_densities) >= floor]
        if not jumping:
            return [[groups[k] for k in high], *([groups[k]] for k in left if k not in high)]
        close = _close_together([groups[k].draws[0] for k in high])
        members = (
            high
            if close
            else connected(
                best, high, lambda a, b: not _apart(target, groups[a].draws[0], groups[b].draws[0])
            )
        )
        clusters.append([groups[k] for k in members])
        left = [k for k in left if k not in members]
    return clusters


@np.errstate(all="ignore")
def _close_together(groups: Sequence[Array]) -> bool:
    """Whether the common mean of some sets of positions is within one standard deviation of each, by its covariance.

    Then no two are `_apart`. In a small model this spares most of the time that the search for modes would take.
    """
    count, dim = groups[0].shape
    if dim > min(MOST_DENSE, count // 3) or any(len(positions) != count for positions in groups):
        return False
    means = (positions := np.array(groups)).sum(1, keepdims=True) / count
    centred, offsets = positions - means, means - means.sum(0) / len(groups)
    try:
        distances = offsets @ np.linalg.solve(
            centred.swapaxes(1, 2) @ centred / count, offsets.swapaxes(1, 2)
        )
    except np.linalg.LinAlgError:  # A chain has not moved.
        return False
    return bool(np.abs(distances).max() < 1)


def connected(first: int, among: Sequence[int], linked: Callable[[int, int], bool]) -> list[int]:
    """The connected component of `first`, in order. `linked` is asked as seldom as possible."""
    members = [first]
    for member in members:  # The list grows meanwhile.
        members += [other for other in among if other not in members and linked(member, other)]
    return sorted(members)


@np.errstate(all="ignore")
def _apart(target: Target, first: Array, second: Array) -> bool:
    """Whether a valley parts two sets of positions, and Fisher's linear discriminant does so widely."""
    means = first.mean(0), second.mean(0)
    if not _has_valley(target, *means):
        return False
    centred = np.concatenate([first - means[0], second - means[1]])
    scale = np.maximum(centred.std(0), 1e-9 * np.abs(means[1] - means[0]) + 1e-300)
    direction, centred = (means[1] - means[0]) / scale, centred / scale
    if target.dim <= min(MOST_DENSE, len(centred) // 2):
        direction = np.linalg.solve(centred.T @ centred / len(centred) + 1e-9 * np.eye(target.dim), direction)
    a, b = first @ (direction / scale), second @ (direction / scale)
    return bool(b.mean() - a.mean() > SEPARATION * (a.std() + b.std()))


def _has_valley(target: Target, start: Array, end: Array) -> bool:
    """Whether the log-density dips on the line between two points. A log-concave density never does."""
    values = _log_densities(target, start + FRACTIONS[:, None] * (end - start))
    ends = min(values[0], values[-1])
    return ends == -math.inf or min(values) < ends - VALLEY


def _log_densities(target: Target, points: Array) -> list[float]:
    """By the function that the sampler has compiled already."""
    if not np.isfinite(points).all():  # An improper density has carried the chains out of range.
        return [math.nan] * len(points)
    if "gradient" in target.sampler.needs:
        return [target.log_density_and_gradient(point)[0] for point in points]
    if any(part.kind != "continuous" for part in target.parts):
        points = np.where(integer_limits(target)[0], np.rint(points), points)
    return [target.log_density(point) for point in points]


def _modes(target: Target, regions: Sequence[Region]) -> list[int]:
    """For each region, the first of those that it reaches without crossing a valley."""
    modes: dict[int, int] = {}
    while left := [k for k in range(len(regions)) if k not in modes]:
        members = connected(
            left[0], left, lambda a, b: not _has_valley(target, regions[a].centre, regions[b].centre)
        )
        modes |= dict.fromkeys(members, left[0])
    return [modes[k] for k in range(len(regions))]


def _pool(chains: Sequence[Regions[Any]], cluster: Sequence[Group]) -> Pool:
    first, parts = cluster[0], [group.draws for group in cluster]
    if len({part.shape for part in parts}) > 1:
        parts = [np.concatenate(parts, axis=1)]
    members = sorted({chain for group in cluster for chain in group.chains})
    return Pool(
        np.concatenate([part[:, :, None] for part in parts], axis=2),
        chains[first.chains[0]].all[first.label],
        members,
    )


@np.errstate(all="ignore")
def _new_region(pool: Pool, cluster: Sequence[Group], fit: Fit) -> Region:
    positions = np.concatenate([group.draws[0] for group in cluster])
    spread = np.nan_to_num(positions.std(0))
    fields: dict[str, Any] = {
        "centre": positions.mean(0),
        "scale": np.where(spread > 0, spread, 1.0),  # This shape stands if the sampler can fit none.
        "axes": np.empty((0, 0)),
        "stretches": np.empty(0),
        "fitted_draws": len(positions),
    } | fit(pool, True)
    log_volume = np.log(fields["scale"][: positions.shape[1]]).sum() + np.log(fields["stretches"]).sum()
    log_mass = np.concatenate([group.log_densities for group in cluster]).mean() + log_volume
    return pool.region.replace(**fields, log_volume=log_volume, log_mass=log_mass)  # type: ignore[no-any-return]


def _is_rivalled(region: Region, regions: Sequence[Region]) -> bool:
    """Whether a poor fit could decide between this region and the largest of the others.

    A chain that has seen little of its mode fits it badly. It could jump out, none would come back, and the
    chains would agree on a wrong answer. The margin below allows each width to be 20 times too small.
    """
    rival = max((other.log_mass for other in regions if other is not region), default=-math.inf)
    return -15 - 3 * region.centre.size < region.log_mass - rival < 10


@np.errstate(all="ignore")
def _still_spreading(group: Group) -> bool:
    """Whether the draws still diffuse: along some element or principal axis, batches of the window differ."""
    positions = group.draws[0] - group.draws[0].mean(0)
    count, dim = positions.shape
    standard = np.nan_to_num(positions / positions.std(0), posinf=0, neginf=0)
    if dim <= min(MOST_DENSE, count // 2):
        standard = np.hstack([standard, standard @ np.linalg.eigh(standard.T @ standard)[1]])
    for batches, share in SPREADING.items():
        if count >= batches * batches // 4:  # Or even independent draws would explain that share.
            means = [batch.mean(0) for batch in np.array_split(standard, batches)]
            if (np.var(means, axis=0) > share * standard.var(0)).any():
                return True
    return False
