"""Weibull survival times in two arms of a trial, cut short where follow-up ended, and what ignoring that does."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save
from ppl.models.recovery import band, print_recovery

PATIENTS, TIMES = 300, np.linspace(0, 12, 60)
TRUTH = {"shape": 1.5, "scale": 4.0, "effect": 0.5}


@ppl.model
def survival(treated: Any, follow_up: Any, times: Any = None) -> None:
    shape = ppl.prior("shape", ppl.LogNormal(0, 1))
    scale = ppl.prior("scale", ppl.LogNormal(1, 2))
    effect = ppl.prior("effect", ppl.Normal(0, 1))
    lifetime = ppl.Weibull(shape, scale * np.exp(effect * treated))
    ppl.likelihood("times", lifetime if follow_up is None else ppl.Censored(lifetime, upper=follow_up), times)


def alive(values: Any, arm: int) -> Any:
    shape, scale, effect = (np.asarray(values[name])[..., None] for name in TRUTH)
    return np.exp(ppl.Weibull(shape, scale * np.exp(effect * arm)).logsf(TIMES))


def main() -> None:
    treated, follow_up = np.arange(PATIENTS) % 2, np.random.default_rng(1).uniform(2, 8, PATIENTS)
    world = ppl.simulate(survival(treated, follow_up), draws=1, given=TRUTH, seed=1)
    times = world.prior_predictive["times"].values[0, 0]
    print(f"{np.mean(times == follow_up):.0%} of patients outlived their follow-up.")
    idata = ppl.sample(survival(treated, follow_up, times), seed=1)
    print_recovery(idata, TRUTH)
    print("Taking every time for a death:")
    print_recovery(ppl.sample(survival(treated, None, times), seed=1), TRUTH)

    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    for arm, label in enumerate(("control", "treated")):
        band(axes, TIMES, alive(idata.posterior, arm), label, f"C{arm}")
        axes.plot(TIMES, alive(TRUTH, arm), "k", linewidth=0.8, label="true" if arm else None)
    axes.set(xlabel="years", ylabel="share alive", title="Survival")
    axes.legend()
    save(figure, "survival")


if __name__ == "__main__":
    main()
