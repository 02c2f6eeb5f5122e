"""Stochastic volatility: returns whose log-variance is a latent autoregression, fitted and then forecast."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save
from ppl.models.recovery import band, print_recovery

DAYS, AHEAD = 500, 100
TRUTH = {"level": -1.0, "persistence": 0.95, "shock": 0.3}


@ppl.model
def volatility(days: int, returns: Any = None) -> None:
    level = ppl.prior("level", ppl.Normal(0, 2))
    # This prior keeps away from 1, where the level is no longer identified and NUTS diverges.
    persistence = ppl.prior("persistence", ppl.Beta(60, 6))
    shock = ppl.prior("shock", ppl.HalfNormal(0.5))
    stationary = ppl.Normal(0, shock / np.sqrt(1 - persistence**2))
    law = ppl.AR(persistence, shock, init_dist=stationary)
    swing = ppl.prior("swing", law, dims={"day": days})
    sd = ppl.derived("sd", np.exp((level + swing) / 2), dims="day")
    ppl.likelihood("returns", ppl.Normal(0, sd), returns, dims="day")


def main() -> None:
    world = ppl.simulate(volatility(DAYS + AHEAD), draws=1, given=TRUTH, seed=1)
    sd, returns = world.prior["sd"].values[0, 0], world.prior_predictive["returns"].values[0, 0]
    idata = ppl.sample(volatility(DAYS, returns[:DAYS]), seed=1)
    print_recovery(idata, TRUTH)
    draws = ppl.predict(volatility(DAYS + AHEAD), idata, seed=1).posterior_predictive["sd"].values
    low, high = np.quantile(draws, [0.05, 0.95], axis=(0, 1))
    print(f"The 90% band holds the true sd on {np.mean((low < sd) & (sd < high)):.0%} of days.")

    figure, axes = plt.subplots(figsize=(10, 4), layout="constrained")
    axes.plot(abs(returns[:DAYS]), ".", color="0.6", markersize=3, label="size of the return")
    band(axes, np.arange(DAYS), draws[..., :DAYS], "fitted sd")
    band(axes, np.arange(DAYS, DAYS + AHEAD), draws[..., DAYS:], "forecast", "C1")
    axes.plot(sd, "k", linewidth=0.8, label="true sd")
    axes.set(xlabel="day", title="Stochastic volatility")
    axes.legend()
    save(figure, "volatility")


if __name__ == "__main__":
    main()
