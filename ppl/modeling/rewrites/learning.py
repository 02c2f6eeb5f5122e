"""Which priors get learnt `Coordinates`, and of which form.

A prior whose location or scale is latent is first non-centred. It is then like one that the user non-centred by
hand, and both are followed to their effects.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ppl.compiler.cost import operation_count
from ppl.distributions import AR, ICAR, Flat, LogNormal, Uniform
from ppl.distributions.base import Distribution
from ppl.distributions.continuous import Folded, LocationScale
from ppl.distributions.multivariate.contrasts import Scaled
from ppl.distributions.multivariate.correlated import Elliptical
from ppl.distributions.supports import Interval, real
from ppl.expressions.graph.node import Node, Shape, is_number, value_of, walk
from ppl.expressions.linalg import functions as linalg
from ppl.expressions.linalg.matrix_ops import Cholesky, transposed
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.modeling.joint import Model
from ppl.modeling.rewrites.coordinates import Affine, Bent, Coordinates, Correlated, Elementwise, Spectral
from ppl.modeling.rewrites.crossed import MOST_PRIORS, addends, cross
from ppl.modeling.rewrites.effects import Stretch, Uses
from ppl.modeling.rewrites.rewritten import Rewritten, change_variables
from ppl.modeling.rewrites.series_coordinates import Autoregressive, BoundedStart
from ppl.modeling.variables import Prior
from ppl.native.blas import one_blas_thread

LONGEST_CHAIN = 32
"""A longer one is a series from a Python loop. Its coordinates would take time in the square of its length."""
MOST_LAGS, MOST_SEASONAL_LAGS = 4, 12
"""The filter's cost grows as their square. The second is for known weights, as of a seasonal pattern, whose noise is
often near zero."""
MOST_SPECTRAL = 400
"""Sites of an ICAR prior, beyond which a dense product in each gradient costs more than it saves."""
MOST_BENT = 8
"""More scales than this are local ones, as in a horseshoe, whose right tails are long too."""
DEAREST = 20
"""The factorisations for one prior may cost this many times the operations of the density."""
VAGUE = 1e3
"""The scale that stands in for that of a flat prior."""


class Learnable(NamedTuple):
    rewritten: Rewritten
    coordinates: dict[str, Coordinates]
    parents: dict[str, list[str]]
    """For each latent variable, those that its density or its coordinates use."""


def learnable(
    model: Model, fixed: Collection[str], scales: Collection[str] = (), see_through: bool = True
) -> Learnable:
    """The variables in `fixed` stay as they are, and no other value comes to depend on them.

    Without `see_through`, so do the priors that are non-centred by hand. `scales` may be bent, like those found here.
    """
    open_priors = [
        prior
        for name, prior in model.priors.items()
        if prior.noncentered is None and name not in fixed and not prior.dist.support.discrete
    ]
    declared = _without_long_chains(model, [p for p in open_priors if _is_hierarchical(model, p, fixed)])
    by_hand = {p for p in open_priors if see_through and p.node.size > 1 and _is_standard(p.dist)}
    noncentred = [
        p for p in open_priors if p.dist.prefers_noncentred or (p in declared and _is_affine(p.dist))
    ]
    rewritten = change_variables(model, {prior.name: prior.dist.standardized() for prior in noncentred})
    if not (declared or by_hand or scales):
        return Learnable(rewritten, {}, {name: [] for name in model.latents})
    finder = _Finder(rewritten.model, fixed)
    for prior in declared:
        finder.uses.parents[prior.name] |= finder.uses.sources(
            *map(Tensor, rewritten.back(prior.dist.parameter_nodes()))
        )
    # The first effect to reach a sum takes the others in as offsets, which suits the innermost level best.
    chosen = [prior for prior in reversed(model.priors.values()) if prior in declared or prior in by_hand]
    if see_through and len(open_priors) <= MOST_PRIORS:
        finder.add_crossed(open_priors, declared, chosen)
    for prior in sorted(chosen, key=lambda prior: prior.dist.event_ndim):
        if prior.name not in finder.found:
            finder.add(prior, prior in declared)
    scales = set(scales).union(
        *(finder.uses.sources(own.prior.scale, *own.scales()) for own in finder.found.values())
    )
    for prior in (prior for prior in open_priors if prior.name in scales and prior not in declared):
        if prior.node.size <= MOST_BENT and (bent := _bent(prior)):
            finder.found[prior.name] = bent
    parents = {
        name: sorted(finder.uses.parents.get(name, ())) if finder.found else [] for name in model.latents
    }
    return Learnable(rewritten, finder.found, parents)


def _bent(prior: Prior) -> Bent | None:
    """Coordinates for a scale whose prior is flat near zero. Under a uniform prior, chains start at scales near 1."""
    dist = prior.dist
    if isinstance(dist, Uniform) and is_number(dist.lower.node, 0) and dist.upper.node.constant:
        is_wide = (value_of(dist.upper.node) > 1).all()  # Or it is more likely a correlation or a share.
        return Bent(prior.name, prior.shape, Affine(-fn.log(dist.upper)), Affine(), 0.0) if is_wide else None
    if not isinstance(dist, Folded):
        return None
    first = float(np.log(value_of(dist.scale.node)).mean()) if dist.scale.node.constant else 0.0
    return Bent(prior.name, prior.shape, Affine(), Affine(), first)


def _without_long_chains(model: Model, priors: list[Prior]) -> dict[Prior, None]:
    """An ordered set of the priors that are in no long chain, in which each is a parent of the next."""
    names = {prior.name for prior in priors}
    parents = {p.name: names.intersection(model.depends_on(p.dist.parameter_nodes())) for p in priors}
    above, below = Counter[str](), Counter[str]()
    for name, own in parents.items():
        above[name] = max((above[parent] + 1 for parent in own), default=0)
    for name, own in reversed(parents.items()):
        for parent in own:
            below[parent] = max(below[parent], below[name] + 1)
    return dict.fromkeys(p for p in priors if above[p.name] + below[p.name] < LONGEST_CHAIN)


def _is_standard(dist: Distribution) -> bool:
    known = all(node.constant for node in dist.parameter_nodes())
    return known and isinstance(dist, LocationScale) and dist.support is real


def _is_flat(dist: Distribution) -> bool:
    """A uniform prior around zero counts: it is usually so wide that its transform is linear over the posterior."""
    if isinstance(dist, Uniform) and all(node.constant for node in dist.parameter_nodes()):
        return bool((value_of(dist.lower.node) < 0).all() and (value_of(dist.upper.node) > 0).all())
    return isinstance(dist, Flat)


def _is_affine(dist: Distribution) -> bool:
    """Whether to non-centre it first. A user's subclass might have a density that its `standardized` does not know."""
    families = isinstance(dist, LogNormal | Elliptical | AR | Scaled)
    return type(dist).__module__.startswith("ppl.") and (
        families or (isinstance(dist, LocationScale) and dist.support is real)
    )


def _is_hierarchical(model: Model, prior: Prior, fixed: Collection[str]) -> bool:
    dist, parents = prior.dist, model.depends_on(model.bind(prior.dist.parameter_nodes()))
    # Even with known parameters, the transform of a bounded start would bend the ridge that the later values form.
    bounded = isinstance(dist, AR) and dist.support is not real
    if not (parents or bounded) or any(name in fixed for name in parents):
        return False
    if not _is_affine(dist):
        return dist.free_location_and_scale() is not None
    if isinstance(dist, AR):
        most = MOST_SEASONAL_LAGS if all(weight.node.constant for weight in dist.weights) else MOST_LAGS
        return dist.order <= most and (not bounded or type(dist.init_dist.support) is Interval)
    return not isinstance(dist, Elliptical) or _is_affordable(model, dist.factor, prior.shape)


def _is_affordable(model: Model, matrix: Tensor, shape: Shape) -> bool:
    """Each vector takes a Cholesky factorisation, which is no great loss if the model makes one anyway."""
    length = matrix.shape[-1]
    if length <= linalg.TINY:
        return True
    factorised = any(isinstance(node.op, Cholesky) for node in walk([matrix.node]))
    budget = DEAREST * operation_count(list(model.terms.values())) + 2 * factorised * length**3
    return math.prod(shape) * length**2 <= budget


def _contrasts(name: str, shape: Shape, dist: Scaled, outer: Affine) -> Coordinates:
    """The data say most about the smooth components of a map, so a small one is moved in its prior's eigenbasis."""
    if not isinstance(dist, ICAR):
        return Elementwise(name, shape, Affine(), outer)
    if shape[-1] > MOST_SPECTRAL:
        return Elementwise(name, shape, Affine(scale=as_tensor(dist.free_precisions() ** -0.5)), outer)
    # Any processor must find the same axes, so ties between eigenvalues are broken, and so is each axis's sign.
    matrix, irregular = dist.free_precision_matrix(), np.random.RandomState(0).uniform(size=shape[-1])
    with one_blas_thread():
        precisions, axes = np.linalg.eigh(matrix + 1e-3 * np.diag(irregular * matrix.diagonal()))
    axes = axes * np.sign(irregular @ axes)
    return Spectral(name, shape, Affine(scale=as_tensor(precisions**-0.5)), outer, axes)


class _Finder:
    """Makes the coordinates of one prior after another, in a model whose hierarchical priors are non-centred."""

    def __init__(self, model: Model, fixed: Collection[str]) -> None:
        self.model, self.fixed, self.uses = model, fixed, Uses(model)
        self.found: dict[str, Coordinates] = {}
        self._stretches: list[Stretch] = []
        """Those that were followed for the latest prior."""
        self._crossed: Collection[str] = ()
        """The crossed effects. They already make up for each other, so no other prior's site includes them."""

    def add_crossed(self, priors: list[Prior], declared: Collection[Prior], chosen: list[Prior]) -> None:
        """Those of the `priors` that add up in a linear predictor, if some of them have latent scales."""
        real_valued = [
            p.name
            for p in priors
            if p.dist.support is real or _is_flat(p.dist) or (p.dist.event_ndim and p in chosen)
        ]
        if not (names := addends(self.model, real_valued, {prior.name for prior in chosen})):
            return
        largest = max((prior for prior in chosen if prior.name in names), key=lambda prior: prior.node.size)
        followed = self.uses.sources(*self._coordinates(largest, largest in declared).tensors())
        if names <= self.uses.lineage({largest.name, *followed}):
            return  # It takes all the others in as offsets, which is exact and cheaper.
        self._crossed = names
        effects, fixed, groups = {}, {}, {}
        for prior in (prior for prior in priors if prior.name in self._crossed):
            own = self._coordinates(prior, prior in declared) if prior in chosen else None
            if own and self.uses.sources(*own.scales()):
                effects[prior.name] = own
                if isinstance(own, Elementwise) and self._stretches:
                    groups[prior.name] = own.shape, self._stretches[0].index.tobytes()
            elif _is_standard(prior.dist) or _is_flat(prior.dist):
                fixed[prior.name] = Elementwise(prior.name, prior.shape, self._prior(prior.dist), Affine())
        self._crossed = []
        for own in cross(effects, fixed, groups, self.uses):
            self.found[own.name] = own
            self.uses.parents[own.name] |= self.uses.sources(*own.tensors()) | {*self._crossed}
            self._crossed.append(own.name)

    def add(self, prior: Prior, declared: bool) -> None:
        """`prior` is the user's. One that nothing depends on is best non-centred, and has nothing to learn."""
        name, own = prior.name, self.model.priors[prior.name]
        if own is not prior and name not in self.uses.used:
            return
        found = self._coordinates(prior, declared)
        sources = self.uses.sources(*found.tensors())
        scaled = self.uses.sources(*found.scales())
        if (declared or scaled) and name not in self.uses.lineage(sources):
            self.found[name] = found
            self.uses.parents[name] |= sources
            for stretch in self._stretches:
                self.uses.take(name, stretch)

    def _coordinates(self, prior: Prior, declared: bool) -> Coordinates:
        self._stretches.clear()
        if declared:
            return self._declared(prior)
        return self._followed(
            prior.name, self.model.priors[prior.name].node, self._prior(prior.dist), Affine()
        )

    def _bound(self, *tensors: Tensor) -> list[Tensor]:
        return [*map(Tensor, self.model.bind([tensor.node for tensor in tensors]))]

    def _prior(self, dist: Distribution) -> Affine:
        moments = None if dist.event_ndim else dist.free_location_and_scale()
        if moments is None:
            return Affine(scale=as_tensor(VAGUE if isinstance(dist, Flat) else 1.0))
        return Affine(*self._bound(*moments))

    def _follow(self, name: str, start: Node) -> Stretch:
        def usable(names: set[str], is_scale: bool) -> bool:
            # An offset that is discrete would tie its Gibbs step to this prior, for little gain.
            discrete = any(self.model.priors[other].dist.support.discrete for other in names)
            return names.isdisjoint(self.fixed) and (
                is_scale or (not discrete and names.isdisjoint(self._crossed))
            )

        self._stretches.append(self.uses.follow(name, start, usable))
        return self._stretches[-1]

    def _declared(self, prior: Prior) -> Coordinates:
        name, dist, (value,) = prior.name, prior.dist, self.model.bind([prior.node])
        shape = self.model.priors[name].dist.support.free_shape(prior.shape)
        if not _is_affine(dist):
            return Elementwise(name, shape, self._prior(dist), Affine())
        if isinstance(dist, LogNormal):
            return Elementwise(name, shape, Affine(), self._prior(dist))
        if isinstance(dist, Scaled):
            (sigma,) = self._bound(dist.sigma[(..., *[None] * (len(shape) - dist.sigma.ndim))])
            return _contrasts(name, shape, dist, Affine(scale=sigma))
        if isinstance(dist, Elliptical):
            mu, factor = self._bound(dist.mu, dist.factor)
            matrix = transposed(linalg.inv(factor)) if dist.form == "tau" else factor
            outer = self._follow(name, value).affine.after(Affine(mu))
            return Correlated(name, shape, Affine(), outer, Affine(), matrix, -1)
        if isinstance(dist, AR):
            return self._series(name, shape, dist, value)
        return self._followed(name, value, Affine(), self._prior(dist))

    def _series(self, name: str, shape: Shape, dist: AR, value: Node) -> Coordinates:
        first, later = self._prior(dist.init_dist), np.arange(shape[-1]) >= dist.order
        steps, start = np.minimum(np.arange(shape[-1]), dist.order - 1), dist.init_dist.support
        if start is not real:  # The filter needs a Gaussian on the scale of the series.
            centre, log_slope = start.constrain(first.offset)
            first = Affine(*self._bound(centre, first.scale * fn.exp(log_slope)))

        def along_time(x: Tensor) -> Tensor:
            """With one lag, an array of first values is one for each series. With more, its last axis is time."""
            return x[..., None] if dist.order == 1 or not x.ndim else x[..., steps % x.shape[-1]]

        intercept, sigma, *weights = self._bound(dist.intercept, dist.sigma, *dist.weights)
        prior = Affine(*(fn.where(later, rest, along_time(own)) for rest, own in zip(Affine(), first)))
        inner = Affine(fn.where(later, intercept[..., None], 0.0), fn.where(later, sigma[..., None], 1.0))
        fields = name, shape, prior, self._follow(name, value).affine, inner, weights, value
        if start is real or not isinstance(start, Interval):
            return Autoregressive(*fields)
        ends = (end[..., None] if end is not None and dist.order == 1 else end for end in start.limits())
        return BoundedStart(*fields, Interval(next(ends), next(ends)))

    def _followed(self, name: str, start: Node, prior: Affine, before: Affine) -> Coordinates:
        """`before` takes the prior's value to the start."""
        shape, stretch = start.shape, self._follow(name, start)
        inner = stretch.affine.after(before)
        if stretch.rearranged:
            return Elementwise(name, shape, prior, inner)
        if series := self.uses.running_sum(name, stretch.end):
            return Autoregressive(
                name, shape, prior, self._follow(name, series).affine, inner, [as_tensor(1.0)], series
            )
        product = self.uses.product(name, stretch.end)
        if product and not self.uses.sources(product[1]) & {*self.fixed}:
            total, matrix, axis = product
            if _is_affordable(self.model, matrix, shape):
                outer = self._follow(name, total).affine
                return Correlated(name, shape, prior, outer, inner, matrix, axis)
        return Elementwise(name, shape, prior, inner)
