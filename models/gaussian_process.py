"""Gaussian-process regression, with the function integrated out; and a latent process under counts."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save
from ppl.models.recovery import band, print_recovery

POINTS, NOISE = 40, 0.3


def curve(x: Any) -> Any:
    return np.sin(x) + 0.5 * np.cos(0.4 * x)


def kernel() -> Any:
    size, length = ppl.prior("size", ppl.HalfNormal(1.5)), ppl.prior("length", ppl.InverseGamma(6, 9))
    return size**2 * ppl.gp.ExpQuad(length)


@ppl.model
def regression(x: Any, y: Any, new: Any = None) -> None:
    process = ppl.gp.Marginal(kernel(), x, ppl.prior("noise", ppl.HalfNormal(1)))
    ppl.likelihood("y", process, y)
    if new is not None:
        ppl.likelihood("f", process.conditional(y, new), None)


@ppl.model
def counts(x: Any, y: Any = None) -> None:
    f = ppl.derived("f", ppl.gp.hilbert("weights", kernel(), x, domain=(-1, 12), lengths=(0.7, 5)))
    ppl.likelihood("y", ppl.Poisson(3 * np.exp(f)), y)


def main() -> None:
    rng = np.random.default_rng(1)
    x, grid = np.sort(rng.uniform(0, 10, POINTS)), np.linspace(-1, 12, 80)
    y, events = rng.normal(curve(x), NOISE), rng.poisson(3 * np.exp(curve(x)))
    fit = ppl.predict(regression(x, y, grid), ppl.sample(regression(x, y), seed=1), seed=1)
    print_recovery(fit, {"noise": NOISE})
    latent = ppl.predict(counts(grid), ppl.sample(counts(x, events), seed=1), seed=1)
    f = latent.posterior["f"].values
    error, spread = f.mean((0, 1)) - curve(x), f.std((0, 1))
    print(f"Latent function: rms error {np.sqrt(np.mean(error**2)):.2f}, posterior sd {spread.mean():.2f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    band(left, grid, fit.posterior_predictive["f"].values, "fit")
    band(right, grid, 3 * np.exp(latent.posterior_predictive["f"].values), "fit")
    for axes, data, truth, title in (
        (left, y, curve(grid), "Regression"),
        (right, events, 3 * np.exp(curve(grid)), "Counts"),
    ):
        axes.plot(grid, truth, "k", linewidth=0.8, label="true")
        axes.plot(x, data, "k.")
        axes.set(xlabel="x", ylabel="y", title=title)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    save(figure, "gaussian_process")


if __name__ == "__main__":
    main()
