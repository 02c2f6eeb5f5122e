"""Gaussian-process regression, with the function integrated out; and a latent process under counts.

Both predict at new inputs by listing them after the fitted ones.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save
from ppl.models.recovery import band, print_recovery

POINTS, NOISE = 40, 0.3


def curve(x: Any) -> Any:
    return np.sin(x) + 0.5 * np.cos(0.4 * x)


def kernel(x: Any, noise: Any) -> Any:
    size, length = ppl.prior("size", ppl.HalfNormal(1.5)), ppl.prior("length", ppl.InverseGamma(6, 9))
    return size**2 * np.exp(-0.5 * (x[:, None] - x) ** 2 / length**2) + noise**2 * np.eye(len(x))


@ppl.model
def regression(x: Any, y: Any = None) -> None:
    cov = kernel(x, ppl.prior("noise", ppl.HalfNormal(1)))
    ppl.likelihood("y", ppl.MvNormal(0, cov), y, dims={"x": x})


@ppl.model
def counts(x: Any, y: Any = None) -> None:
    f = ppl.prior("f", ppl.MvNormal(0, kernel(x, 1e-3)), dims={"x": x}, noncentered=True)
    ppl.likelihood("y", ppl.Poisson(3 * np.exp(f)), y, dims="x")


def main() -> None:
    rng = np.random.default_rng(1)
    x, grid = np.sort(rng.uniform(0, 10, POINTS)), np.linspace(-1, 12, 80)
    y, events = rng.normal(curve(x), NOISE), rng.poisson(3 * np.exp(curve(x)))
    both = np.concatenate([x, grid])
    fit = ppl.predict(regression(both), ppl.sample(regression(x, y), seed=1), seed=1)
    print_recovery(fit, {"noise": NOISE})
    careful = ppl.samplers.NUTS(target_accept=0.95)
    latent = ppl.predict(counts(both), ppl.sample(counts(x, events), careful, seed=1), seed=1)
    f = latent.posterior_predictive["f"].values
    error, spread = f.mean((0, 1))[:POINTS] - curve(x), f.std((0, 1))[:POINTS]
    print(f"Latent function: rms error {np.sqrt(np.mean(error**2)):.2f}, posterior sd {spread.mean():.2f}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    band(left, grid, fit.posterior_predictive["y"].values[..., POINTS:], "a new observation")
    band(right, grid, 3 * np.exp(f[..., POINTS:]), "the rate")
    for axes, data, truth, title in (
        (left, y, curve(grid), "Regression"),
        (right, events, 3 * np.exp(curve(grid)), "Counts"),
    ):
        axes.plot(grid, truth, "k", linewidth=0.8, label="true")
        axes.plot(x, data, "k.")
        axes.set(xlabel="x", title=title)
        axes.legend()
    save(figure, "gaussian_process")


if __name__ == "__main__":
    main()
