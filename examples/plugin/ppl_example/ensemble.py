"""emcee's ensemble moves (Foreman-Mackey, Hogg, Lang and Goodman, 2013). Each chain is a whole ensemble."""

from dataclasses import dataclass

import emcee
import numpy as np
from emcee.model import Model

import ppl


@dataclass(frozen=True)
class Emcee(ppl.Sampler):
    """An iteration offers every walker a stretch move. The draw is the first walker.

    Walkers are not independent, so handing out all of them would mislead R-hat and the error bars.
    """

    walkers: int | None = None
    """By default, 4 more than twice the dimension."""

    stats = {"acceptance_rate": float}
    carries = {"walkers", "log_densities"}

    def init(self, target, position, rng):
        count = 2 * target.dim + 4 if self.walkers is None else self.walkers
        if count < (fewest := max(4, 2 * target.dim)):
            raise ValueError(f"Emcee needs at least {fewest} walkers for this model, not {count}.")
        walkers = [position, *(_near(target, position, rng) for _ in range(count - 1))]
        return {
            "position": position,
            "walkers": np.array(walkers),
            "log_densities": np.array([target.log_density(walker) for walker in walkers]),
            "started": False,
        }

    def step(self, target, state, rng, tune):
        if target.changed and state["started"]:
            raise ValueError(
                "Emcee must move all the variables, and cannot be wrapped in another sampler: the other "
                "walkers would not follow a change of the density."
            )

        def densities(points):
            return np.array([target.log_density(point) for point in points]), None

        # emcee wants NumPy's older interface. This one draws from the chain's own generator.
        model = Model(target.log_density, densities, map, np.random.RandomState(rng.bit_generator))
        ensemble = emcee.State(state["walkers"], state["log_densities"])
        ensemble, accepted = emcee.moves.StretchMove().propose(model, ensemble)
        state.update(walkers=ensemble.coords, log_densities=ensemble.log_prob, started=True)
        state["position"] = ensemble.coords[0]
        return state, {"acceptance_rate": accepted.mean()}

    def warmup(self, target):
        return 200 + 50 * target.dim


def _near(target, position, rng):
    for scale in 0.5 ** np.arange(1, 40):
        walker = position + scale * rng.normal(size=target.dim)
        if np.isfinite(target.log_density(walker)):
            return walker
    raise ValueError("Emcee found no room for its walkers near the starting point. Give another init.")
