"""Learning a space's coordinates: a pilot chain, and the Gaussian sites that its draws and gradients suggest."""

from collections.abc import Mapping, Sequence

import numpy as np

from ppl.engine import plan
from ppl.engine.assignment import assign, space_for
from ppl.engine.chain import Chain
from ppl.engine.initialize import current_log_density, find_start
from ppl.engine.plan import Plan
from ppl.engine.sampler import Assigned
from ppl.engine.sweep import Sweep
from ppl.expressions.graph.node import evaluate
from ppl.lowering.density import Density
from ppl.lowering.space import Sites, Space, continuous
from ppl.modeling.joint import Model
from ppl.modeling.rewrites import rewrite
from ppl.modeling.rewrites.learning import learnable
from ppl.native.failure import Control
from ppl.native.memory import Array
from ppl.native.pool import in_threads
from ppl.native.random import generators

ROUNDS = (40, 100)
"""The iterations of each round of the pilot. The sites are learnt from the later three quarters of each."""
ROUNDING = 1e-9
"""A gradient that is this small beside those it is the difference of has no digits left."""
FEWEST_DRAWS = 4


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
        rewritten = rewrite(plain.model, plain.untransformed)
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


def learn_sites(density: Density, seed: np.random.SeedSequence, given: Mapping[str, Array]) -> Sites:
    """By one chain of the default samplers, whichever samplers the run itself has."""
    space, (rng, stream) = density.space, generators(seed)

    def pilot(_: int, control: Control) -> Sites:
        sweep = Sweep(density, assign(space.model, None), control)
        replica = sweep.replica
        find_start(replica, given, rng, lambda: current_log_density(sweep))
        for length in ROUNDS:
            points = np.empty((length, replica.reals.size))
            for target in sweep.targets:
                target.changed = True
            Chain(sweep.start(rng), stream).warm_up(
                length, Plan(after=[plan.copy(replica.reals).along(points)])
            )
            if control.stop:
                break
            sites = _fit_sites(sweep, points[length // 4 :])
            replica.set_sites(sites)
        return replica.sites()

    return in_threads(pilot, 1, 1)[0]


def _fit_sites(sweep: Sweep, points: Array) -> Sites:
    replica, space = sweep.replica, sweep.replica.space
    target = next(target for target in sweep.targets if space.coordinates.keys() <= {*target.names})
    gradients = np.empty((len(points), target.dim))
    for point, gradient in zip(points, gradients):
        replica.reals[:] = point
        gradient[:] = target.log_density_and_gradient(target.position)[1]
    inputs = {node: array[None] for node, array in replica.arrays.items()}
    inputs |= {
        raw: points[:, replica.slices[name]].reshape(-1, *raw.shape) for name, raw in space.raw.items()
    }
    parts = {part.name: part for part in target.parts}
    sites, nodes = {}, []
    for name in space.coordinates:
        seed, *found = space.model.cached((space, name), lambda name=name: space.effect_gradients(name))
        inputs[seed] = gradients[:, parts[name].slice].reshape(-1, *parts[name].shape)
        nodes += found
    values = evaluate(nodes, inputs, batched=True)
    for k, (name, coordinates) in enumerate(space.coordinates.items()):
        effect, whole, own = np.broadcast_arrays(*values[3 * k : 3 * k + 3])
        with np.errstate(all="ignore"):
            rest = whole - own
            usable = (abs(rest) > ROUNDING * (abs(whole) + abs(own))) & np.isfinite(rest + effect)
            sites[name] = fit_site(effect, rest, usable, coordinates.h.ndim > coordinates.b.ndim)
    return sites


def fit_site(x: Array, g: Array, usable: Array, blocks: bool) -> tuple[Array, Array]:
    """The h and b of a site whose gradient b - h x is like g, over the draws along the first axis."""
    count = usable.sum(0)
    means = [np.where(usable, a, 0).sum(0) / np.maximum(count, 1) for a in (x, g)]
    dx, dg = (np.where(usable, a - mean, 0) / np.sqrt(np.maximum(count, 1)) for a, mean in zip((x, g), means))
    sd_x, sd_g = np.sqrt((dx * dx).sum(0)), np.sqrt((dg * dg).sum(0))
    ratio, correlation = sd_g / sd_x, -(dx * dg).sum(0) / (sd_x * sd_g)
    trusted = np.clip((correlation - 0.3) / 0.4, 0, 1)
    share = np.minimum(1, np.maximum(trusted, CAP * sd_x * sd_g))
    known = (count >= FEWEST_DRAWS) & np.isfinite(ratio * share)
    mean_x, mean_g = (np.where(known, mean, 0) for mean in means)
    if not blocks:
        h = np.where(known, ratio * share, 0)
        return h, mean_g + h * mean_x
    unit = np.where(known, np.sqrt(ratio), 1)
    scaled_x, scaled_g = (np.where(known, a / np.sqrt(sd_x * sd_g), 0) for a in (dx * unit, dg / unit))
    weights = np.where(known, unit * np.sqrt(share), 0)
    h = _geometric_mean(scaled_x, scaled_g) * weights[..., None] * weights[..., None, :]
    return h, mean_g + (h @ mean_x[..., None])[..., 0]


CAP = 2.0


def _geometric_mean(x: Array, g: Array) -> Array:
    """The positive H with H cov(x) H = cov(g), for draws of unit variance: the matrix form of sd(g) / sd(x)."""
    cov_x, cov_g = (np.einsum("d...i,d...j->...ij", a, a) + 1e-4 * np.eye(a.shape[-1]) for a in (x, g))
    root, inverse_root = _power(cov_x, 0.5), _power(cov_x, -0.5)
    return inverse_root @ _power(root @ cov_g @ root, 0.5) @ inverse_root


def _power(matrices: Array, exponent: float) -> Array:
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * abs(values[..., None, :]) ** exponent) @ vectors.swapaxes(-1, -2)
