"""Whether failed solves cut into the posterior.

Their count cannot tell: a slice sampler or a hot rung tries points far from any that matter. What tells is whether
solves fail next to the draws.
"""

from collections.abc import Mapping

import numpy as np

from ppl.expressions.graph.node import evaluate, placeholder
from ppl.lowering.density import Density
from ppl.lowering.replica import Replica
from ppl.lowering.space import continuous
from ppl.native.memory import Array

PROBES = 500
REACH = 0.3
"""A probe is a draw, moved by this share of the difference between two others: about 0.4 standard deviations."""


def failures_matter(density: Density, posterior: Mapping[str, Array]) -> bool:
    """Whether a solve fails near the draws. True also if some latent variable was not kept, so that none can tell."""
    space, replica, rng = density.space, Replica(density), np.random.default_rng(0)
    model = space.model
    if not all(name in posterior for name in model.latents):
        return True
    chains, draws = posterior[model.latents[0]].shape[:2]
    picked = np.unravel_index(rng.permutation(chains * draws)[:PROBES], (chains, draws))
    raws = {}
    for name, raw in space.raw.items():
        values = posterior[name][picked]
        if name in space.levels:
            raws[raw] = model.discrete_fields[name].support.encode(values)
        else:
            value = placeholder("<draw>", values.shape[1:])
            given = {**raws, value: values.astype(float)}
            raws[raw] = evaluate([space.unconstrain(name, value)], given, batched=True)[0]
    first, second = (rng.permutation(len(picked[0])) for _ in range(2))
    for raw in (space.raw[name] for name in continuous(model)):
        raws[raw] = raws[raw] + REACH * (raws[raw][first] - raws[raw][second])
    log_density = replica.bind(density.total())
    for k in range(len(first)):
        for raw, values in raws.items():
            replica.arrays[raw][...] = values[k]
        if np.isfinite(replica.reals).all():  # A draw may have rounded onto the edge of its support.
            log_density()
    return replica.control.failures > 0
