"""An AR(1) series, x[t] = phi x[t - 1] + noise: first its path as a target, then its coefficient inferred.

With unit noise and a stationary start, Cov(x[s], x[t]) = phi^|s - t| / (1 - phi^2).
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save

PHI, LENGTH = 0.9, 200


def log_density(x: Any, phi: Any) -> Any:
    """Of a stationary path, up to a constant. It takes numbers or a model's variables."""
    innovations = x[1:] - phi * x[:-1]
    return (np.log1p(-(phi**2)) - (1 - phi**2) * x[0] ** 2 - (innovations**2).sum()) / 2


@ppl.model
def path(phi: float, length: int) -> None:
    ppl.factor("dynamics", log_density(ppl.prior("x", ppl.Flat(), shape=length), phi))


@ppl.model
def coefficient(x: Any) -> None:
    ppl.factor("dynamics", log_density(x, ppl.prior("phi", ppl.Uniform(-1, 1))))


def covariance(paths: Any, lag: int) -> ppl.Estimate:
    return ppl.expectation(paths, lambda p: (p["x"] * p["x"].shift(x_dim_0=lag)).mean("x_dim_0"))


def main() -> None:
    paths = ppl.sample(path(PHI, LENGTH), seed=1)
    draws = paths.posterior["x"].values
    lags = np.arange(31)
    products = [covariance(paths, lag) for lag in lags.tolist()]
    exact = PHI**lags / (1 - PHI**2)
    print(
        f"A path of {LENGTH} values; least ESS {ppl.diagnostics.ess(draws).min():.0f} of {draws[..., 0].size}"
    )
    for lag in (0, 1, 5, 10, 30):
        print(f"  covariance at lag {lag:2}: {products[lag]}, exact {exact[lag]:.3f}")

    series = draws[0, -1]
    fit = ppl.sample(coefficient(series), draws=4000, seed=2)
    grid = np.linspace(-1, 1, 4001)[1:-1]
    logs = np.array([log_density(series, phi) for phi in grid])
    density = np.exp(logs - logs.max())
    density /= np.trapezoid(density, grid)
    mean = np.trapezoid(grid * density, grid)
    print(f"Posterior mean of phi from one path: {ppl.expectation(fit, 'phi')}, exact {mean:.4f}; true {PHI}")

    figure, axes = plt.subplot_mosaic([["paths"] * 2, ["lags", "phi"]], figsize=(10, 7), layout="constrained")
    axes["paths"].plot(draws[:3, -1].T, linewidth=1)
    axes["paths"].set(title="Three draws of the path", xlabel="t", ylabel="x")
    axes["lags"].errorbar(
        lags, [p.mean for p in products], [2 * p.mcse for p in products], fmt=".", label="draws"
    )
    axes["lags"].plot(lags, exact, "k", linewidth=1, label="exact")
    axes["lags"].set(xlabel="lag", ylabel="covariance")
    axes["phi"].hist(fit.posterior["phi"].values.ravel(), 40, density=True, alpha=0.6, label="draws")
    axes["phi"].plot(grid, density, "k", linewidth=1, label="exact")
    axes["phi"].axvline(PHI, color="black", linestyle="--", label="true")
    axes["phi"].set(xlabel="phi, given the first path", xlim=(0.7, 1), yticks=[])
    axes["lags"].legend()
    axes["phi"].legend()
    save(figure, "autoregression")


if __name__ == "__main__":
    main()
