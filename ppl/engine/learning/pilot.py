"""The pilot chain, whose draws and gradients give a space's coordinates their Gaussian sites."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ppl.engine.chain import Chain
from ppl.engine.learning.crossed import fit_crossed
from ppl.engine.learning.draws import (
    at_each,
    centre_of,
    default_sweep,
    effects_at,
    gradients_at,
    late_draws,
    raw_values,
)
from ppl.engine.learning.sites import FAR_BELOW, Seen, fit_bend, fit_site, misfit
from ppl.engine.target import Target
from ppl.lowering.density import Density
from ppl.lowering.replica import Replica
from ppl.lowering.space import Sites
from ppl.modeling.rewrites.coordinates import Bent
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
EASY = 2.0
"""The largest misfit with which the pilot counts towards the warm-up."""


class Learnt(NamedTuple):
    sites: Sites
    """Empty if the declared form is the quicker to sample."""
    needs_approach: bool
    """Whether the sites are many, and hold only where the posterior lies."""
    is_easy: bool
    """Whether the pilot's last draws were nearly independent Gaussians, so that little is left to tune."""


def learn_sites(density: Density, seed: np.random.SeedSequence, given: Mapping[str, Array]) -> Learnt:
    """By one chain of the default samplers, whichever samplers the run itself has."""
    rng, stream = generators(seed)

    def pilot(_: int, control: Control) -> Learnt:
        sweep = default_sweep(density, given, rng, control)
        replica, exact = sweep.replica, False
        bent = [name for name, own in density.space.coordinates.items() if isinstance(own, Bent)]
        crossed = [name for name, own in density.space.coordinates.items() if own.is_crossed]

        def look(points: Array) -> dict[str, Seen]:
            target, _, gradients = gradients_at(sweep, points)
            return effects_at(replica, target, points, gradients)

        for length in ROUNDS:
            late = late_draws(sweep, rng, stream, length)
            if control.stop:
                return Learnt(replica.sites(), False, False)
            target, positions, gradients = gradients_at(sweep, late)
            own_misfit = misfit(positions, gradients)
            seen, old = effects_at(replica, target, late, gradients), replica.sites()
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
        logs = at_each(
            [density.space.effects[name] for name in bent], raw_values(replica, late), replica.arrays
        )
        replica.reals[:] = centre_of(replica, late)
        bends = {name: fit_bend(own, _falls(replica, target, name)) for name, own in zip(bent, logs)}
        many = sum(own.effect[0].size for own in seen.values()) > FEW_SITES
        return Learnt(replica.sites() | bends, many and not exact, own_misfit < EASY)

    return in_threads(pilot, 1, 1)[0]  # On a thread, so that the caller hears Ctrl-C.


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
        sweep = default_sweep(density, {}, rng, control)
        Chain(sweep.start(rng), stream).warm_up(APPROACH)
        return sweep.replica.user_values()

    return in_threads(run, 1, 1)[0]
