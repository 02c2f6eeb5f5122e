"""Whether a sampler leaves a known law as it is.

Chains start at independent exact draws, so a correct sampler's averages are unbiased however slowly it
mixes, and their spread between chains is an honest standard error. A suspicious first run is only a
reason for a larger, independent one.
"""

from typing import NamedTuple

import numpy as np

from ppl.testing.trial import Fault, Trial

STAGES = ((32, 0.02), (96, 0.0003))
"""Each run's chains, and its chance of a false alarm. Their product, times 13 targets, is under 1 in 10,000."""


class Deviation(NamedTuple):
    errors: float
    quantity: str
    found: float
    exact: float


def invariance(trial: Trial) -> None:
    from scipy.special import stdtrit

    warmup = trial.warmup()
    for stage, (chains, chance) in enumerate(STAGES, 1):
        starts = trial.starts(chains, stage)
        draws = trial.values(stage, chains=chains, draws=trial.draws, warmup=warmup, init=starts)
        if (draws["x"] == draws["x"][:, :1]).all():
            raise Fault("No chain moved after the warm-up.")
        deviations = []
        for quantity, (values, exact) in trial.case.quantities(draws).items():
            means = values.mean(1)
            error = max(means.std(ddof=1) / np.sqrt(chains), 1e-12)
            deviations.append(Deviation(abs(means.mean() - exact) / error, quantity, means.mean(), exact))
        worst = max(deviations)
        if worst.errors < -stdtrit(chains - 1, chance / 2 / len(deviations)):  # Student, with Bonferroni.
            return
    advice = (
        "Another block changes this one's density between steps. Whatever the state keeps from earlier ones, "
        "such as a cached density or gradient, is stale when target.changed is true."
        if trial.case.others
        else "Check the acceptance rule: a move that can lower the density must sometimes be rejected, and a "
        "proposal that is not symmetric needs its Hastings term."
    )
    raise Fault(
        f"Its draws do not follow the target: {worst.quantity} is {worst.found:.4f} and should be "
        f"{worst.exact:.4f}, which is {min(worst.errors, 999):.0f} standard errors off. {advice}"
    )
