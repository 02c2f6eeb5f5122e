"""A line for each group, with correlated intercepts and slopes, compared by LOO with one shared slope."""

from typing import Any

import arviz as az
import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save
from ppl.models.recovery import print_recovery

GROUPS, ROWS = 40, 20
TRUTH = {"intercept": 1.0, "slope": 0.5, "correlation": -0.6, "sigma": 0.7}
SPREADS = np.array([1.0, 0.5])


@ppl.model
def lines(group: Any, x: Any, y: Any = None, vary_slopes: bool = True) -> None:
    mean = [ppl.prior("intercept", ppl.Normal(0, 5)), ppl.prior("slope", ppl.Normal(0, 5))]
    if vary_slopes:
        spreads = ppl.prior("spreads", ppl.HalfNormal(2), dims={"effect": ["intercept", "slope"]})
        factor = ppl.prior("factor", ppl.LKJCholesky(2, eta=2))
        ppl.derived("correlation", factor[1, 0])
        law = ppl.MvNormal(mean, chol=spreads[:, None] * factor)
        effects = ppl.prior("effects", law, dims={"group": GROUPS, "effect": None})
        line = effects[group, 0] + effects[group, 1] * x
    else:
        levels = ppl.prior(
            "levels", ppl.Normal(mean[0], ppl.prior("spread", ppl.HalfNormal(2))), shape=GROUPS
        )
        line = levels[group] + mean[1] * x
    ppl.likelihood("y", ppl.Normal(line, ppl.prior("sigma", ppl.HalfNormal(2))), y)


def main() -> None:
    rng, r = np.random.default_rng(1), TRUTH["correlation"]
    cov = np.outer(SPREADS, SPREADS) * [[1, r], [r, 1]]
    effects = ppl.MvNormal([TRUTH["intercept"], TRUTH["slope"]], cov).sample(rng, GROUPS)
    group, x = np.repeat(np.arange(GROUPS), ROWS), rng.uniform(-2, 2, GROUPS * ROWS)
    y = rng.normal(effects[group, 0] + effects[group, 1] * x, TRUTH["sigma"])
    models = {"varying slopes": lines(group, x, y), "one slope": lines(group, x, y, vary_slopes=False)}
    fits = {name: ppl.log_likelihood(model, ppl.sample(model, seed=1)) for name, model in models.items()}
    print_recovery(fits["varying slopes"], TRUTH)
    print(az.compare(fits).iloc[:, :6].to_string())

    found = fits["varying slopes"].posterior["effects"].values
    figure, axes = plt.subplots(figsize=(6, 5), layout="constrained")
    means = found.mean((0, 1))
    axes.plot(*np.stack([effects.T, means.T], 1), color="0.7", linewidth=0.8)
    axes.plot(*effects.T, "k.", label="true")
    axes.plot(*means.T, "o", label="posterior mean")
    axes.set(xlabel="intercept", ylabel="slope", title="Each group's line")
    axes.legend()
    save(figure, "varying_slopes")


if __name__ == "__main__":
    main()
