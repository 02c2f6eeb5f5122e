"""Learning a space's coordinates: a pilot chain, and the Gaussian sites that its draws and gradients suggest."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ppl.compiler.cost import operation_count
from ppl.engine import plan
from ppl.engine.assignment import assign, space_for
from ppl.engine.chain import Chain
from ppl.engine.initialize import current_log_density, find_start
from ppl.engine.plan import Plan
from ppl.engine.sampler import Assigned
from ppl.engine.sites import Fit, fit_bend, fit_site, misfit
from ppl.engine.sweep import Sweep
from ppl.engine.target import Target
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import Node, evaluate, placeholder, walk
from ppl.lowering.density import Density, density_of
from ppl.lowering.replica import Replica
from ppl.lowering.space import Sites, Space, continuous, space_of
from ppl.modeling.joint import Model
from ppl.modeling.rewrites import rewrite
from ppl.modeling.rewrites.coordinates import Bent
from ppl.modeling.rewrites.learning import learnable
from ppl.native.failure import Control
from ppl.native.memory import Array
from ppl.native.pool import in_threads
from ppl.native.random import generators

ROUNDS = (40, 120, 120, 240)
"""The iterations of each round of the pilot, if it is needed. The sites are fitted to the later three quarters."""
FEW_SITES = 256
"""With no more, a chain soon leaves a poor start even in centred coordinates."""
APPROACH = 14
"""The iterations of `approach`: too few for a metric to be fitted, which would take longer than they do."""
SETTLED = 0.3
"""The pilot ends after a later round that changes the sites by less than this, relative to the effects' precision."""
ROUNDING = 1e-9
"""A gradient that is this small beside those it is the difference of has no digits left."""
SITE_COST = 200
"""About the most operations that one site adds to a gradient."""
STEP_COST = 100
"""The operations for each element that a run spends on all else, for each gradient."""
MILD = 2.5
"""The largest misfit with which the declared form may be kept. A funnel has a far larger one."""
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
    """The space for a run, with learnt coordinates wherever they apply.

    A sampler that works on the user's scale, or that tells its prior from its likelihood, sees the declared form.
    Hotter copies share the coordinates, and would lose by them where the user has non-centred a prior by hand.
    """
    plain = space_for(model, assigned)
    aware = (names for names, sampler in assigned if {"user_scale", "log_likelihood"} & set(sampler.needs))
    fixed = plain.untransformed.union(*aware)

    tempered = any(sampler.tempers for _, sampler in assigned)

    def build() -> Space:
        if model.fields:
            return plain
        left_open = (
            name for name, prior in model.priors.items() if prior.noncentered is None and name not in fixed
        )
        preferring = {name for name in left_open if model.priors[name].dist.prefers_noncentred}
        rewritten = rewrite(plain.model, plain.untransformed | preferring)
        found = learnable(rewritten.model, fixed, see_through=not tempered)
        if (found.rewritten.model is rewritten.model and not found.coordinates) or not _has_gradient(model):
            return plain
        return Space(
            plain.model, plain.untransformed, found._replace(rewritten=rewritten.then(found.rewritten))
        )

    return model.cached(("learning space", plain, fixed, tempered), build)


def _has_gradient(model: Model) -> bool:
    """Whether the default samplers move all continuous variables together, by their gradient."""
    try:
        blocks = assign(model, None)
    except ValueError:  # Some variable has no default sampler.
        return False
    return any("gradient" in sampler.needs and names == continuous(model) for names, sampler in blocks)


def learn_sites(density: Density, seed: np.random.SeedSequence, given: Mapping[str, Array]) -> Learnt:
    """By one chain of the default samplers, whichever samplers the run itself has."""
    rng, stream = generators(seed)

    def pilot(_: int, control: Control) -> Learnt:
        sweep = _default_sweep(density, given, rng, control)
        replica, exact = sweep.replica, False
        bent = [name for name, own in density.space.coordinates.items() if isinstance(own, Bent)]
        dear = _sites_are_dear(sweep)
        for length in ROUNDS:
            every = max(1, length // max(FEWEST_HELD, MOST_HELD // replica.reals.size))
            points = np.empty((length // every, replica.reals.size))
            for target in sweep.targets:
                target.changed = True
            recording = Plan(after=[plan.copy(replica.reals).along(points).timed(every)])
            Chain(sweep.start(rng), stream).warm_up(length, recording)
            if control.stop:
                return Learnt(replica.sites(), False, False)
            late = points[len(points) // 4 :]
            target, positions, gradients = _gradients(sweep, late)
            own_misfit = misfit(positions, gradients)
            fits, old = _fit_sites(replica, target, late, gradients), replica.sites()
            exact = all(fit.is_exact for fit in fits.values())
            enough = SETTLED if length > ROUNDS[0] else 0.0
            done = all(fit.is_exact or fit.distance(*old[name]) <= enough for name, fit in fits.items())
            if done and dear:
                # The first round's coordinates were not yet learnt, so its draws may have mixed too poorly to judge by.
                done = length > ROUNDS[0]
                if done and _declared_is_quicker(replica, target, late, own_misfit):
                    return Learnt({}, False, own_misfit < EASY)
            replica.set_sites(old | {name: (fit.h, fit.b) for name, fit in fits.items()})
            if done:
                break
        logs = _at_each([density.space.effects[name] for name in bent], _raws(replica, late), replica.arrays)
        sites = replica.sites() | dict(zip(bent, map(fit_bend, logs)))
        many = sum(fit.b.size for fit in fits.values()) > FEW_SITES
        return Learnt(sites, many and not exact, own_misfit < EASY)

    return in_threads(pilot, 1, 1)[0]  # On a thread, so that the caller hears Ctrl-C.


def _sites_are_dear(sweep: Sweep) -> bool:
    """Whether they may be most of a gradient's cost, and no discrete variable relies on them."""
    model, count = sweep.replica.space.model, sum(b.size for _, b in sweep.replica.sites().values())
    all_continuous = continuous(model) == model.latents
    return all_continuous and count > FEW_SITES and sweep.targets[0].gradient_cost < 2 * SITE_COST * count


def _declared_is_quicker(replica: Replica, target: Target, points: Array, own_misfit: float) -> bool:
    """Judged at the pilot's draws, with no compile. The gradients that a draw needs grow as the misfit squared."""
    space = replica.space
    declared = density_of(plain := space_of(space.model, space.untransformed))

    def differentiate() -> tuple[list[Node], float]:
        total = declared.summed(declared.weighted_terms)
        nodes = gradient(total, list(plain.raw.values()))
        return nodes, operation_count([total, *nodes])

    nodes, cost = declared.cached("gradients", differentiate)
    saving = (target.gradient_cost + STEP_COST * target.dim) / (cost + STEP_COST * target.dim)
    values = _at_each(list(space.values.values()), _raws(replica, points), replica.arrays)
    draws: dict[Node, Array] = {}
    for name, value in zip(space.values, values):
        given = placeholder("/given", value.shape[1:])
        (draws[plain.raw[name]],) = _at_each([plain.unconstrain(name, given)], {**draws, given: value}, {})
    limit = min(MILD, own_misfit * saving**0.5)
    return all(misfit(x, g) < limit for x, g in zip(draws.values(), _at_each(nodes, draws, {})))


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
    density: Density, given: Mapping[str, Array], rng: np.random.Generator, control: Control
) -> Sweep:
    sweep = Sweep(density, density.cached("defaults", lambda: assign(density.space.model, None)), control)
    find_start(sweep.replica, given, rng, lambda: current_log_density(sweep))
    return sweep


def _gradients(sweep: Sweep, points: Array) -> tuple[Target, Array, Array]:
    """The continuous block, and its position and gradient at each point, by the sampler's own program."""
    replica, space = sweep.replica, sweep.replica.space
    target = next(target for target in sweep.targets if space.coordinates.keys() <= {*target.names})
    positions, gradients = np.empty((2, len(points), target.dim))
    for k, point in enumerate(points):
        replica.reals[:] = point
        positions[k], gradients[k] = target.position, target.log_density_and_gradient(target.position)[1]
    return target, positions, gradients


def _fit_sites(replica: Replica, target: Target, points: Array, gradients: Array) -> dict[str, Fit]:
    space = replica.space
    draws, nodes = _raws(replica, points), list[Node]()
    for part in (part for part in target.parts if part.name in space.effect_gradients):
        seed, *found = space.effect_gradients[part.name]
        draws[seed] = gradients[:, part.slice].reshape(-1, *part.shape)
        nodes += found
    values, fits = iter(_at_each(nodes, draws, replica.arrays)), {}
    for name in (name for name in target.names if name in space.effect_gradients):
        effect, whole, own = np.broadcast_arrays(next(values), next(values), next(values))
        with np.errstate(all="ignore"):
            rest, (h_shape, b_shape) = whole - own, space.coordinates[name].site_shapes
            usable = (abs(rest) > ROUNDING * (abs(whole) + abs(own))) & np.isfinite(rest + effect)
            fits[name] = fit_site(effect, rest, usable, h_shape != b_shape)
    return fits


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
