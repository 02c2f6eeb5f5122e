"""A short trial of the declared form, which saves the pilot where coordinates can gain nothing."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from ppl.engine.learning.choice import learnable_part
from ppl.engine.learning.draws import default_sweep, gradients_at, late_draws
from ppl.engine.learning.pilot import FEW_SITES, ROUNDS
from ppl.engine.learning.sites import gaussianity
from ppl.engine.sampler import Assigned
from ppl.expressions.graph.node import value_of
from ppl.lowering.density import Density
from ppl.lowering.space import continuous
from ppl.modeling.joint import Model
from ppl.modeling.rewrites.coordinates import Bent
from ppl.modeling.rewrites.learning import Learnable
from ppl.modeling.rewrites.walls import within_walls
from ppl.native.failure import Control
from ppl.native.memory import Array
from ppl.native.pool import in_threads
from ppl.native.random import generators

ROWS_A_SITE = 8
"""With this many observations for each element of the hierarchical priors, the data may well fix them all."""
LEAST_GAUSSIANITY = 0.75
"""Where an element's `gaussianity` in the trial is below this, learnt coordinates gain more ESS than they cost."""
FEWEST_CHILDREN = 6
"""A scale that fewer elements share has a far from Gaussian posterior, however well the data fix them."""
TRIAL_DEPTH = 4
"""The trial's deepest tree. A posterior that needs deeper ones would fail the trial anyway."""


def declared_suffices(
    density: Density, assigned: Sequence[Assigned], seed: np.random.SeedSequence, given: Mapping[str, Array]
) -> bool:
    """Whether a short trial in the declared form finds the priors and their parents nearly independent Gaussians.

    Then nothing can be gained, and the coordinates are never compiled.
    """
    model = density.space.model
    found = learnable_part(model, assigned)
    if found is None or not (limits := _trial_limits(model, found)):
        return False
    rng, stream = generators(seed)

    def trial(_: int, control: Control) -> bool:
        sweep = default_sweep(density, given, rng, control, max_treedepth=TRIAL_DEPTH)
        points = late_draws(sweep, rng, stream, ROUNDS[0])
        if control.stop:
            return False
        target, positions, gradients = gradients_at(sweep, points)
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
        sizes[name] = own.effect.size
        children.update(dict.fromkeys(parents, own.effect.size))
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
