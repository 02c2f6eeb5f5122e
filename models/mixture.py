"""Sample 0.3 N(-20, 10) + 0.7 N(20, 10) with steps that are too small, about right and too large.

Small steps are nearly all accepted but go nowhere; large ones are nearly all rejected. The exact acceptance
and effective sample size come from the same chain on a fine grid.
"""

import warnings
from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save

STEPS = (1, 8, 500)
CHAINS, DRAWS = 4, 10_000
TARGET = ppl.Mixture([0.3, 0.7], [ppl.Normal(-20, 10), ppl.Normal(20, 10)])
GRID = np.linspace(-80, 80, 801)


@ppl.model
def mixture() -> None:
    ppl.prior("x", TARGET)


def exact_chain(step: float) -> tuple[Any, Any]:
    """The acceptance rate, and the effective sample size of the mean for each draw."""
    jumps = np.exp(ppl.Normal(GRID[:, None], step).logp(GRID[None, :])) * (GRID[1] - GRID[0])
    off_grid = np.maximum(0, 1 - jumps.sum(axis=1))  # Such proposals are rejected.
    chain = ppl.finite.metropolis_matrix(TARGET.logp(GRID), jumps + np.diag(off_grid), log=True)
    law = ppl.finite.stationary(chain)
    variance = law @ (GRID - law @ GRID) ** 2
    return law @ (1 - chain.diagonal() + jumps.diagonal()), variance / ppl.finite.asymptotic_variance(
        chain, GRID
    )


def run(step: float) -> tuple[Any, list[str]]:
    """The result, and what the health check says of it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ppl.SamplingWarning)
        walk = ppl.samplers.Metropolis(ppl.Normal(0, step))
        idata = ppl.sample(mixture(), walk, chains=CHAINS, draws=DRAWS, warmup=1000, seed=1)
    return idata, [str(warning.message) for warning in caught]


def main() -> None:
    figure, axes = plt.subplots(3, 2, figsize=(11, 8), width_ratios=(2, 1), sharey=True, layout="constrained")
    print(f"{'step':>5}{'accepted':>10}{'exact':>7}{'ESS':>7}{'exact':>7}{'mean':>14}{'exact':>7}")
    for step, (trace, histogram) in zip(STEPS, axes):
        idata, messages = run(step)
        found, draws = ppl.expectation(idata, "x"), idata.posterior["x"].values
        acceptance, efficiency = exact_chain(step)
        print(
            f"{step:5}{float(idata.sample_stats['accepted'].mean()):10.3f}{acceptance:7.3f}"
            f"{found.ess:7.0f}{efficiency * draws.size:7.0f}{found!s:>14}{8:7}"
        )
        for message in messages:
            print(f"      warning: {message}")
        trace.plot(draws[0, :2000], linewidth=0.7)
        trace.set(title=f"Steps of sd {step}: the first 2,000 draws of one chain", ylabel="x", ylim=(-60, 60))
        histogram.hist(
            draws.ravel(), 60, density=True, orientation="horizontal", alpha=0.6, label="all draws"
        )
        histogram.plot(np.exp(TARGET.logp(GRID)), GRID, "k", label="exact")
    axes[0, 1].legend()
    save(figure, "mixture")


if __name__ == "__main__":
    main()
