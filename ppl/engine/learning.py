"""Learning a space's coordinates: a pilot chain, and the Gaussian sites that its draws and gradients suggest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl.engine import plan
from ppl.engine.assignment import assign, space_for
from ppl.engine.chain import Chain
from ppl.engine.crossed import centre_of, fit_crossed
from ppl.engine.initialize import current_log_density, find_start
from ppl.engine.plan import Plan
from ppl.engine.sampler import Assigned
from ppl.engine.sites import FAR_BELOW, Seen, fit_bend, fit_site, gaussianity, misfit
from ppl.engine.sweep import Sweep
from ppl.engine.target import Target
from ppl.expressions.graph.node import Node, evaluate, value_of, walk
from ppl.lowering.density import Density
from ppl.lowering.replica import Replica
from ppl.lowering.space import Sites, Space, continuous
from ppl.modeling.joint import Model
from ppl.modeling.rewrites import rewrite
from ppl.modeling.rewrites.coordinates import Bent
from ppl.modeling.rewrites.learning import Learnable, learnable
from ppl.modeling.rewrites.walls import within_walls
from ppl.native.failure import Control
from ppl.native.memory import Array
from ppl.native.pool import in_threads
from ppl.native.random import generators

ROUNDS = (40, 120, 120, 240)
"""The iterations of each round of the pilot, if it is needed. The sites are fitted to the later three quarters."""
FEW_SITES = 256
"""With at most this many sites, a chain soon leaves a poor start even in centred coordinates."""
APPROACH = 14
"""The iterations of `approach`: too few for a metric to be fitted, which would take longer than they do."""
SETTLED = 0.3
"""The pilot ends after a later round that changes the sites by less than this, relative to the effects' precision."""
ROUNDING = 1e-9
"""A gradient that is this small beside those it is the difference of has no digits left."""
ROWS_A_SITE = 8
"""With this many observations for each element of the hierarchical priors, the data may well fix them all."""
LEAST_GAUSSIANITY = 0.75
"""Where an element's `gaussianity` in the trial is below this, learnt coordinates gain more ESS than they cost."""
FEWEST_CHILDREN = 6
"""A scale that fewer elements share has a far from Gaussian posterior, however well the data fix them."""
TRIAL_DEPTH = 4
"""The trial's deepest tree. A posterior that needs deeper ones would fail the trial anyway."""
EASY = 2.0
"""The largest misfit with which the pilot counts towards the warm-up."""
MOST_HELD, FEWEST_HELD = 2**22, 16
"""A large model's draws are thinned to about this many numbers, but not to fewer draws than this."""


class Learnt(NamedTuple):
    sites: Sites
    """Empty if the declared form is the quicker to sample."""
    needs_approach: bool
    """Whether the sites are many, and hold only where the posterior lies."""
    is_easy: bool
    """Whether the pilot's last draws were nearly independent Gaussians, so that little is left to tune."""


def learning_space(model: Model, assigned: Sequence[Assigned]) -> Space:
    """The space for a run, with learnt coordinates wherever they apply."""
    plain, found = space_for(model, assigned), _learnable(model, assigned)
    if found is None:
        return plain
    return model.cached(("learning space", id(found)), lambda: Space(plain.model, plain.untransformed, found))


def _learnable(model: Model, assigned: Sequence[Assigned]) -> Learnable | None:
    """A sampler that works on the user's scale, or that tells its prior from its likelihood, sees the declared form.

    Hotter copies share the coordinates, and would lose by them where the user has non-centred a prior by hand.
    """
    plain = space_for(model, assigned)
    aware = (names for names, sampler in assigned if {"user_scale", "log_likelihood"} & set(sampler.needs))
    fixed = plain.untransformed.union(*aware)
    tempered = any(sampler.tempers for _, sampler in assigned)

    def build() -> Learnable | None:
        left_open = (
            name for name, prior in model.priors.items() if prior.noncentered is None and name not in fixed
        )
        preferring = {name for name in left_open if model.priors[name].dist.prefers_noncentred}
        declared = rewrite(plain.model, plain.untransformed | preferring)
        rewritten = declared if tempered else declared.then(within_walls(declared.model, fixed))
        forced = (
            n for prior in model.priors.values() if prior.noncentered for n in prior.dist.parameter_nodes()
        )
        found = learnable(rewritten.model, fixed, model.depends_on(forced), see_through=not tempered)
        if (found.rewritten.model is declared.model and not found.coordinates) or not _has_gradient(model):
            return None
        return found._replace(rewritten=rewritten.then(found.rewritten))

    return None if model.fields else model.cached(("learnable", plain, fixed, tempered), build)


def _has_gradient(model: Model) -> bool:
    """Whether the default samplers move all continuous variables together, by their gradient."""
    try:
        blocks = assign(model, None)
    except ValueError:  # Some variable has no default sampler.
        return False
    return any("gradient" in sampler.needs and names == continuous(model) for names, sampler in blocks)


def declared_suffices(
    density: Density, assigned: Sequence[Assigned], seed: np.random.SeedSequence, given: Mapping[str, Array]
) -> bool:
    """Whether a short trial in the declared form finds the priors and their parents nearly independent Gaussians.

    Then nothing can be gained, and the coordinates are never compiled.
    """
    model = density.space.model
    found = _learnable(model, assigned)
    if found is None or not (limits := _trial_limits(model, found)):
        return False
    rng, stream = generators(seed)

    def trial(_: int, control: Control) -> bool:
        sweep = _default_sweep(density, given, rng, control, max_treedepth=TRIAL_DEPTH)
        points = _draws(sweep, rng, stream, ROUNDS[0])
        if control.stop:
            return False
        target, positions, gradients = _gradients(sweep, points)
        fits = gaussianity(positions, gradients)
        return all(
            (fits[part.slice] > limits[part.name]).all() for part in target.parts if part.name in limits
        )

    return in_threads(trial, 1, 1)[0]


def _trial_limits(model: Model, found: Learnable) -> dict[str, float]:
    """The least `gaussianity` of each variable that matters, or nothing if a trial is not worth its compile.

    It is worth it where the data may fix every element, or where there are many sites to save. But it would fail for
    a prior that is non-centred by hand, or that forms a ridge with an intercept.
    """
    working = found.rewritten.model
    unused = (
        n
        for n in model.priors.keys() - found.coordinates
        if working.priors[n].node is not model.priors[n].node
    )
    # A trial could pass where the declared form is poor: at a wall, or in the funnel of a prior that nothing uses.
    if within_walls(model, ()).model is not model or any(
        not model.priors[name].noncentered for name in unused
    ):
        return {}
    sizes, children, sources = {}, Counter[str](), working.depends_on
    for name, own in found.coordinates.items():
        scales = {*sources(scale.node for scale in own.scales())}
        if isinstance(own, Bent) or (own.is_crossed and not scales):
            continue
        parents = sources(found.rewritten.back(model.priors[name].dist.parameter_nodes()))
        shifts = {*sources([own.outer.offset.node])} - scales
        if not parents or not shifts.issubset(parents) or (own.is_crossed and scales.issuperset(parents)):
            return {}
        sizes[name] = own.b.size
        children.update(dict.fromkeys(parents, own.b.size))
    count, rows = sum(sizes.values()), 0.0
    for observed in model.likelihoods.values():
        if observed.data is not None:  # A count of n is about as informative as n rows.
            data = value_of(observed.data)
            rows += np.fmax(data, 1).sum() if observed.dist.support.discrete else data.size
    promising = count > FEW_SITES or rows >= ROWS_A_SITE * count
    if (
        not promising
        or continuous(model) != model.latents
        or min(children.values(), default=0) < FEWEST_CHILDREN
    ):
        return {}
    # The fewer elements share a scale, the likelier is a funnel that so short a chain has not met.
    return dict.fromkeys(sizes, LEAST_GAUSSIANITY) | {
        n: LEAST_GAUSSIANITY + 1 / k for n, k in children.items()
    }


def learn_sites(density: Density, seed: np.random.SeedSequence, given: Mapping[str, Array]) -> Learnt:
    """By one chain of the default samplers, whichever samplers the run itself has."""
    rng, stream = generators(seed)

    def pilot(_: int, control: Control) -> Learnt:
        sweep = _default_sweep(density, given, rng, control)
        replica, exact = sweep.replica, False
        bent = [name for name, own in density.space.coordinates.items() if isinstance(own, Bent)]
        crossed = [name for name, own in density.space.coordinates.items() if own.is_crossed]

        def look(points: Array) -> dict[str, Seen]:
            target, _, gradients = _gradients(sweep, points)
            return _effects(replica, target, points, gradients)

        for length in ROUNDS:
            late = _draws(sweep, rng, stream, length)
            if control.stop:
                return Learnt(replica.sites(), False, False)
            target, positions, gradients = _gradients(sweep, late)
            own_misfit = misfit(positions, gradients)
            seen, old = _effects(replica, target, late, gradients), replica.sites()
            fits = {
                name: fit_site(*seen[name], old[name][0].shape != old[name][1].shape)
                for name in seen
                if name not in crossed
            }
            exact = not crossed and all(fit.is_exact for fit in fits.values())
            enough = SETTLED if length > ROUNDS[0] else 0.0
            done = all(fit.is_exact or fit.distance(*old[name]) <= enough for name, fit in fits.items())
            if crossed:
                last = replica.reals.copy()
                done &= fit_crossed(replica, late, seen, look) <= enough
                replica.reals[:] = last
            replica.set_sites(old | {name: (fit.h, fit.b) for name, fit in fits.items()})
            if done:
                break
        logs = _at_each([density.space.effects[name] for name in bent], _raws(replica, late), replica.arrays)
        replica.reals[:] = centre_of(replica, late)
        bends = {name: fit_bend(own, _falls(replica, target, name)) for name, own in zip(bent, logs)}
        many = sum(own.effect[0].size for own in seen.values()) > FEW_SITES
        return Learnt(replica.sites() | bends, many and not exact, own_misfit < EASY)

    return in_threads(pilot, 1, 1)[0]  # On a thread, so that the caller hears Ctrl-C.


def _draws(sweep: Sweep, rng: np.random.Generator, stream: Array, length: int) -> Array:
    """Copies of the replica's reals, from the later three quarters of a warm-up."""
    reals = sweep.replica.reals
    every = max(1, length // max(FEWEST_HELD, MOST_HELD // reals.size))
    points = np.empty((length // every, reals.size))
    for target in sweep.targets:
        target.changed = True
    Chain(sweep.start(rng), stream).warm_up(length, Plan(after=[plan.copy(reals).along(points).timed(every)]))
    return points[len(points) // 4 :]


def _falls(replica: Replica, target: Target, name: str) -> Array:
    """By how much the log-density falls when each element of a bent log-scale is moved far below its present value."""
    (_, b), here = replica.sites()[name], target.log_density_and_gradient(target.position)[0]
    falls = np.empty(b.shape)
    for element in np.ndindex(b.shape):
        b[element] -= FAR_BELOW  # This shifts the log-scale, and leaves the Jacobian as it is.
        falls[element] = here - target.log_density_and_gradient(target.position)[0]
        b[element] += FAR_BELOW
    return falls


def approach(density: Density, seed: np.random.SeedSequence) -> dict[str, Array]:
    """Values that a few iterations reach from a random start, in the coordinates before anything is learnt.

    Far from the posterior, as at a scale much too large, the learnt ones can hold a chain for a long time.
    """
    rng, stream = generators(seed)

    def run(_: int, control: Control) -> dict[str, Array]:
        sweep = _default_sweep(density, {}, rng, control)
        Chain(sweep.start(rng), stream).warm_up(APPROACH)
        return sweep.replica.user_values()

    return in_threads(run, 1, 1)[0]


def _default_sweep(
    density: Density, given: Mapping[str, Array], rng: np.random.Generator, control: Control, **settings: Any
) -> Sweep:
    """At a start. The `settings` are for the sampler that follows the gradient."""
    blocks = [
        Assigned(names, type(sampler)(**settings) if "gradient" in sampler.needs else sampler)
        for names, sampler in density.cached("defaults", lambda: assign(density.space.model, None))
    ]
    sweep = Sweep(density, blocks, control)
    find_start(sweep.replica, given, rng, lambda: current_log_density(sweep))
    return sweep


def _gradients(sweep: Sweep, points: Array) -> tuple[Target, Array, Array]:
    """The continuous block, and its position and gradient at each point, by the sampler's own program."""
    replica = sweep.replica
    target = next(target for target in sweep.targets if "gradient" in target.sampler.needs)
    positions, gradients = np.empty((2, len(points), target.dim))
    for k, point in enumerate(points):
        replica.reals[:] = point
        positions[k], gradients[k] = target.position, target.log_density_and_gradient(target.position)[1]
    return target, positions, gradients


def _effects(replica: Replica, target: Target, points: Array, gradients: Array) -> dict[str, Seen]:
    space = replica.space
    draws, nodes = _raws(replica, points), list[Node]()
    for part in (part for part in target.parts if part.name in space.effect_gradients):
        seed, *found = space.effect_gradients[part.name]
        draws[seed] = gradients[:, part.slice].reshape(-1, *part.shape)
        nodes += found
    values, seen = iter(_at_each(nodes, draws, replica.arrays)), {}
    for name in (name for name in target.names if name in space.effect_gradients):
        effect, whole, own = np.broadcast_arrays(next(values), next(values), next(values))
        with np.errstate(all="ignore"):
            rest = whole - own
            usable = (abs(rest) > ROUNDING * (abs(whole) + abs(own))) & np.isfinite(rest + effect)
        seen[name] = Seen(effect, rest, usable)
    return seen


def _raws(replica: Replica, points: Array) -> dict[Node, Array]:
    """Each variable's raw value in some copies of a replica's reals."""
    raws = replica.space.raw.items()
    return {raw: points[:, replica.slices[name]].reshape(-1, *raw.shape) for name, raw in raws}


def _at_each(nodes: Sequence[Node], draws: Mapping[Node, Array], shared: Mapping[Node, Array]) -> list[Array]:
    """Some expressions at each draw: a few draws at a time, if there is a large matrix to compute for each."""
    count = max(map(len, draws.values()))
    largest = max((node.size for node in walk(nodes) if not node.constant), default=1)
    step = max(1, MOST_HELD // 4 // largest)
    results = [np.empty((count, *node.shape)) for node in nodes]
    for start in range(0, count, step):
        inputs = {node: array[None] for node, array in shared.items()}
        inputs |= {node: array[start : start + step] for node, array in draws.items()}
        for result, value in zip(results, evaluate(nodes, inputs, batched=True)):
            result[start : start + step] = value
    return results
