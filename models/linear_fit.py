"""Fit a straight line to noisy points by a random walk, and check the fit.

The data follow y = a x + b + noise with a = 1, b = 0 and sigma = 1. Given sigma the model is Gaussian, so a
one-dimensional quadrature gives the exact posterior to compare with.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save

TRUTH = {"a": 1.0, "b": 0.0, "sigma": 1.0}
PRIOR_SD = 10.0


@ppl.model
def line(x: Any, y: Any = None) -> None:
    a = ppl.prior("a", ppl.Normal(0, PRIOR_SD))
    b = ppl.prior("b", ppl.Normal(0, PRIOR_SD))
    sigma = ppl.prior("sigma", ppl.HalfNormal(PRIOR_SD))  # A Gaussian truncated at 0.
    ppl.likelihood("y", ppl.Normal(a * x + b, sigma), y)


def exact_posterior(x: Any, y: Any) -> tuple[Any, Any, Any]:
    """The posterior mean, standard deviation and joint mode of (a, b, sigma)."""
    design, sigma = np.column_stack([x, np.ones_like(x)]), np.linspace(0.2, 4, 38_001)
    precision = design.T @ design / sigma[:, None, None] ** 2 + np.eye(2) / PRIOR_SD**2
    covariance = np.linalg.inv(precision)
    best = np.column_stack([covariance @ (design.T @ y) / sigma[:, None] ** 2, sigma])
    squares = ((y - best[:, :2] @ design.T) ** 2).sum(axis=1)
    peak = -len(x) * np.log(sigma) - squares / (2 * sigma**2) - (best**2).sum(axis=1) / (2 * PRIOR_SD**2)
    weights = np.exp(peak - peak.max()) * np.sqrt(np.linalg.det(covariance))
    mean = np.average(best, axis=0, weights=weights)
    variance = (best - mean) ** 2
    variance[:, :2] += np.diagonal(covariance, axis1=1, axis2=2)
    return mean, np.sqrt(np.average(variance, axis=0, weights=weights)), best[np.argmax(peak)]


def main() -> None:
    x = np.linspace(-5, 5, 50)
    y = TRUTH["a"] * x + TRUTH["b"] + np.random.default_rng(1).normal(0, TRUTH["sigma"], len(x))
    slope, intercept = np.polyfit(x, y, 1)
    model = line(x, y)
    idata = ppl.sample(model, ppl.samplers.RandomWalk(target_accept=0.5), draws=10_000, seed=1)
    mode = ppl.optimize(model, seed=1).values
    means, deviations, modes = exact_posterior(x, y)

    print(f"Least squares: a = {slope:.3f}, b = {intercept:.3f}")
    print(f"Acceptance: {float(idata.sample_stats['acceptance_rate'].mean()):.3f}, tuned to 0.5")
    print(f"{'':6}{'true':>5}{'mean':>19}{'exact':>9}{'sd':>8}{'exact':>8}{'mode':>9}{'exact':>9}{'ESS':>7}")
    for name, mean, deviation, peak in zip(TRUTH, means, deviations, modes):
        found = ppl.expectation(idata, name)
        print(
            f"{name:6}{TRUTH[name]:5}{found!s:>19}{mean:9.4f}{float(idata.posterior[name].std()):8.4f}"
            f"{deviation:8.4f}{float(mode[name]):9.4f}{peak:9.4f}{found.ess:7.0f}"
        )

    # Would the model produce data like these? Compare the largest residual, which the fit did not aim at.
    replicas = ppl.predict(model, idata, seed=1).posterior_predictive["y"].values.reshape(-1, len(x))
    fitted = np.outer(idata.posterior["a"], x) + idata.posterior["b"].values.reshape(-1, 1)
    observed, replicated = abs(y - fitted).max(axis=1), abs(replicas - fitted).max(axis=1)
    low, high = np.quantile(replicas, [0.05, 0.95], axis=0)
    print(f"Points inside the 90% predictive band: {np.mean((low < y) & (y < high)):.0%}")
    print(f"P(a replica's largest residual exceeds the data's) = {np.mean(replicated > observed):.2f}")

    figure, axes = plt.subplot_mosaic(
        [["fit", "fit", "check"], list(TRUTH)], figsize=(11, 7), layout="constrained"
    )
    axes["fit"].fill_between(x, low, high, alpha=0.2, label="90% predictive band")
    axes["fit"].plot(x, fitted.mean(axis=0), label="posterior mean")
    axes["fit"].plot(x, slope * x + intercept, "--", label="least squares")
    axes["fit"].plot(x, y, "k.", label="data")
    axes["fit"].set(xlabel="x", ylabel="y")
    axes["check"].hist([replicated, observed], 60, density=True, histtype="step", label=["replicas", "data"])
    axes["check"].set(xlabel="largest residual", yticks=[])
    for name in TRUTH:
        axes[name].hist(idata.posterior[name].values.ravel(), 60, density=True, alpha=0.6)
        axes[name].axvline(TRUTH[name], color="black", linestyle="--", label="true")
        axes[name].axvline(float(mode[name]), color="C3", label="joint mode")
        axes[name].set(xlabel=name, yticks=[])
    for name in ("fit", "check", "sigma"):
        axes[name].legend()
    save(figure, "linear_fit")


if __name__ == "__main__":
    main()
