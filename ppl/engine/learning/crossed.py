"""The sites of crossed effects, from the curvature at the centre of a pilot chain's draws.

The ridges have too many directions to be measured from so few draws, so differences of gradients are used.
`ppl.modeling.rewrites.crossed` explains leaders and followers.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ppl.engine.learning.draws import centre_of
from ppl.engine.learning.sites import Seen, fit_site, regress
from ppl.lowering.replica import Replica
from ppl.modeling.rewrites.coordinates import Coordinates
from ppl.modeling.rewrites.crossed import Leader
from ppl.native.memory import Array

FLAT = 1e-8
"""A curvature below this, in units of steps of about one sd, is taken to be rounding error."""
LOOSE = 30.0
"""Draws with this many times the variance that their curvature allows lie on a ridge with some other variable."""


@np.errstate(all="ignore")
def fit_crossed(
    replica: Replica, points: Array, seen: Mapping[str, Seen], look: Callable[[Array], Mapping[str, Seen]]
) -> float:
    """Set the sites of the leaders and their followers. Returns how far off the old ones were, as `Fit.distance` does.

    `points` are the pilot's copies of the replica's reals, and `seen` is what `look` finds at them.
    """
    from scipy.linalg import block_diag

    arrays, crossed = replica.arrays, [own for own in replica.space.coordinates.values() if own.is_crossed]
    leaders = [own for own in crossed if isinstance(own, Leader)]
    places = np.r_[tuple(replica.slices[own.name] for own in leaders)]
    distance = float(np.sqrt(np.mean(points[:, places].mean(0) ** 2 + np.log(points[:, places].std(0)) ** 2)))

    def joined(found: Mapping[str, Seen], part: str) -> Array:
        return np.hstack([getattr(found[own.name], part) for own in leaders])

    def axes() -> Array:
        return np.asarray(block_diag(*(arrays[own.axes.node] for own in leaders)))

    # Make the leaders non-centred and uncouple the followers, so that one coordinate moves one element of an effect.
    # `centre` is re-expressed so that it stays the same point.
    draws, followers = joined(seen, "effect") @ axes().T, crossed[len(leaders) :]
    mean, centre = draws.mean(0), centre_of(replica, points)
    for own in followers:
        _, b, coupling, *_ = replica.sites()[own.name]
        b -= (coupling @ (mean @ axes())).reshape(b.shape)
        coupling[...] = 0
    for node, first in (item for own in leaders for item in own.parameters().items()):
        arrays[node][...] = first
    centre[places] = 1
    (scales,) = joined(look(centre[None]), "effect")
    centre[places] = mean / scales

    def stepped(steps: Array) -> Mapping[str, Seen]:
        """At the centre, and then one step from it along each element of the leaders' effects."""
        moved = np.tile(centre, (1 + len(places), 1))
        moved[1 + np.arange(len(places)), places] += steps / scales
        return look(moved)

    def curvatures(rest: Array, steps: Array) -> Array:
        slopes = (rest[0] - rest[1:]).reshape(len(steps), -1).T / steps
        return np.where(np.isfinite(slopes), slopes, 0)

    def principal(found: Mapping[str, Seen]) -> tuple[Array, Array]:
        """The leaders' axes, as columns in units of steps, and their curvatures.

        Finite differences are inexact, so the matrix is not symmetric. But the gradient along a ridge is zero after
        any step, so the left singular vectors, which belong to the gradients, still find the ridges exactly.
        """
        return np.linalg.svd(curvatures(joined(found, "rest"), steps) * np.outer(steps, steps))[:2]

    steps = np.fmax(draws.std(0), 1e-6 * scales)
    steps = np.fmin(steps, np.diag(curvatures(joined(stepped(steps), "rest"), steps)) ** -0.5)
    couplings = {}
    for own in reversed(followers):
        left, singular = principal(found := stepped(steps))
        felt = left[:, singular > FLAT]  # A follower must not follow a move that changes no prediction.
        couplings[own] = (curvatures(found[own.name].rest, steps) * steps) @ felt @ felt.T / steps
        distance = max(distance, _follow(replica, own, seen, couplings[own], draws))
        centre[replica.slices[own.name]] = 0
    # The followers now follow, so these gradients are those with them integrated out.
    left, singular = principal(found := stepped(steps))
    precision, gradient = (left * singular) @ left.T / np.outer(steps, steps), joined(found, "rest")[0]
    if not np.isfinite(precision + gradient).all():
        return np.inf
    # Nor must a follower follow a move that some other variable cancels, as cutpoints cancel that of an intercept.
    if (cancelled := _cancelled(draws - mean, (left * np.sqrt(singular)) / steps[:, None])).any():
        for own, coupling in couplings.items():
            _follow(replica, own, seen, coupling - coupling @ cancelled, draws)
    _eliminate(replica, leaders, precision, gradient + precision @ mean, scales)
    for own in crossed[1:]:
        coupling = arrays[own.coupling.node]
        coupling[...] = coupling @ axes()[: coupling.shape[1], : coupling.shape[1]]
    return distance


def _cancelled(moves: Array, root: Array) -> Array:
    """The projection on the directions in which the leaders' draws spread much further than their precision allows.

    `moves` are the draws less their mean, and the precision is `root @ root.T`.
    """
    scores, spreads, directions = np.linalg.svd(moves @ root, full_matrices=False)
    loose = spreads**2 > LOOSE * len(moves)
    return np.asarray(moves.T @ scores[:, loose] @ (directions[loose] / spreads[loose, None]) @ root.T)


def _follow(
    replica: Replica, own: Coordinates, seen: Mapping[str, Seen], coupling: Array, leaders: Array
) -> float:
    """Set a follower's site, from what is left of its gradients when the draws of the `leaders` are allowed for."""
    (h, b, own_coupling, *slopes), (effect, rest, usable) = replica.sites()[own.name], seen[own.name]
    own_coupling[...], mean = coupling, leaders.mean(0)
    rest = rest + ((leaders - mean) @ coupling.T).reshape(rest.shape)
    shift = (coupling @ mean).reshape(b.shape)
    if own.partners:
        partners = [seen[other.name].effect for other in own.partners]
        for slope, new, partner in zip(slopes, regress(rest, [*partners, effect]), partners):
            b -= slope * partner.mean(0)
            slope[...] = -new
            rest, shift = rest + slope * (partner - partner.mean(0)), shift + slope * partner.mean(0)
    fit = fit_site(effect, rest, usable, h.shape != b.shape)
    distance = fit.distance(h, b)
    h[...], b[...] = fit.h, fit.b + shift
    return distance


def _eliminate(
    replica: Replica, leaders: Sequence[Leader], precision: Array, b: Array, scales: Array
) -> None:
    """From the last leader back, give each its part of the site exp(b y - y' precision y / 2), and integrate it out."""
    starts = [0, *itertools.accumulate(own.h.size for own in leaders)]
    for own, start in reversed([*zip(leaders, starts)]):
        h, axes = np.linalg.eigh(precision[start:, start:])
        h, own_b, coupling = np.maximum(h, 0), b[start:] @ axes, axes.T @ precision[start:, :start]
        for tensor, value in ((own.h, h), (own.intercept, own_b), (own.coupling, coupling), (own.axes, axes)):
            if tensor.size:
                replica.arrays[tensor.node][...] = value
        gain = coupling.T / (h + scales[start] ** -2)
        precision, b = precision[:start, :start] - gain @ coupling, b[:start] - gain @ own_b
