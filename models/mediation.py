"""Natural direct and indirect effects (Pearl, 2001), by intervening on a mediator with `predict`.

Training raises skill, and both raise the probability of finding work. That outcome is not linear, so the indirect
effect is not a product of coefficients.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from scipy.special import expit

import ppl
from ppl.models.figures import save

PEOPLE = 1000
TRUTH = {
    "training_on_skill": 0.8,
    "spread": 1.0,
    "baseline": -0.7,
    "training_on_work": 0.4,
    "skill_on_work": 1.2,
}


@ppl.model
def employment(trained: Any, skill: Any = None, work: Any = None) -> None:
    a, baseline, b, c = (
        ppl.prior(name, ppl.Normal(0, 2))
        for name in ("training_on_skill", "baseline", "training_on_work", "skill_on_work")
    )
    skill = ppl.likelihood("skill", ppl.Normal(a * trained, ppl.prior("spread", ppl.HalfNormal(2))), skill)
    log_odds = baseline + b * trained + c * skill
    ppl.likelihood("work", ppl.Bernoulli(logit_p=log_odds), work)
    ppl.derived("in_work", expit(log_odds).mean())


def true_share(trained: int, skill_as_if: int) -> float:
    """The share in work, by Gauss-Hermite quadrature over skill."""
    points, weights = np.polynomial.hermite_e.hermegauss(40)
    skill = TRUTH["training_on_skill"] * skill_as_if + TRUTH["spread"] * points
    log_odds = TRUTH["baseline"] + TRUTH["training_on_work"] * trained + TRUTH["skill_on_work"] * skill
    return float(np.average(expit(log_odds), weights=weights))


def main() -> None:
    trained = np.arange(PEOPLE) % 2
    data = ppl.simulate(employment(trained), draws=1, given=TRUTH, seed=1).prior_predictive
    fit = ppl.sample(employment(trained, data["skill"].values[0, 0], data["work"].values[0, 0]), seed=1)

    nobody, everybody = employment(np.zeros(PEOPLE)), employment(np.ones(PEOPLE))
    untrained = ppl.predict(nobody, fit, seed=2).posterior_predictive
    # The same seed gives each person the same luck in both worlds.
    both = ppl.predict(everybody, fit, seed=2).posterior_predictive
    # Everybody is trained, but keeps the skill that they would have had without it.
    crossed = ppl.predict(everybody, fit, given={"skill": untrained["skill"]}, seed=2).posterior_predictive
    share = {(0, 0): untrained["in_work"], (1, 0): crossed["in_work"], (1, 1): both["in_work"]}
    contrasts = {"direct": ((1, 0), (0, 0)), "indirect": ((1, 1), (1, 0)), "total": ((1, 1), (0, 0))}

    figure, axes = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
    print(f"{'':<12}{'true':>8}{'mean':>8}{'95% interval':>20}")
    for index, (name, (after, before)) in enumerate(contrasts.items()):
        draws, true = (share[after] - share[before]).values.ravel(), true_share(*after) - true_share(*before)
        low, high = np.quantile(draws, [0.025, 0.975])
        print(f"{name:<12}{true:8.3f}{draws.mean():8.3f}{low:11.3f} to{high:6.3f}")
        axes.hist(draws, 40, density=True, alpha=0.5, color=f"C{index}", label=name)
        axes.axvline(true, color=f"C{index}", linestyle="--")
    axes.set(xlabel="effect of training on the share in work (dashed: true)", ylabel="posterior density")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    save(figure, "mediation")


if __name__ == "__main__":
    main()
