"""One integral three ways, as the number of points n and the dimension d grow.

The integrand is the mean of x_i^2 over the unit cube, whose integral is 1/3 in every dimension. Monte Carlo
errors fall as n^(-1/2) whatever d is. The midpoint rule has order k = 2, so its error falls as n^(-2/d):
it wins below four dimensions and loses above.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save

DIMENSIONS = (1, 2, 4, 8)
SIZES = 4 ** np.arange(4, 9)
REPEATS = 40
EXACT = 1 / 3


def integrand(x: Any) -> Any:
    return (x**2).mean(axis=-1)


@ppl.model
def cube(dimension: int) -> None:
    ppl.derived("f", integrand(ppl.prior("x", ppl.Uniform(0, 1), shape=dimension)))


def monte_carlo_errors(values: Any) -> tuple[Any, Any]:
    """Each size, and the root mean square error of the averages of all runs of that many values."""
    return SIZES, [np.sqrt(np.mean((values.reshape(-1, n).mean(axis=1) - EXACT) ** 2)) for n in SIZES]


def grid_errors(dimension: int) -> tuple[Any, Any]:
    sides = np.unique((SIZES ** (1 / dimension)).round().astype(int))
    grids = (np.indices([side] * dimension).reshape(dimension, -1).T for side in sides)
    return sides**dimension, [
        abs(integrand((grid + 0.5) / side).mean() - EXACT) for grid, side in zip(grids, sides)
    ]


def main() -> None:
    rng = np.random.default_rng(1)
    figure, axes = plt.subplots(1, len(DIMENSIONS), figsize=(13, 4), layout="constrained")
    print(f"{'d':>2}  {'method':18}{f'error at n = {SIZES[-1]}':>19}{'slope':>8}{'exact':>8}")
    for dimension, ax in zip(DIMENSIONS, axes):
        independent = np.array([integrand(rng.random((SIZES[-1], dimension))) for _ in range(REPEATS)])
        walk = ppl.samplers.Metropolis(ppl.Normal(0, 1 / (1 + dimension)))
        idata = ppl.sample(cube(dimension), walk, chains=REPEATS, draws=SIZES[-1], keep=["f"], seed=dimension)
        for method, (sizes, errors), exact in [
            ("independent draws", monte_carlo_errors(independent), -1 / 2),
            ("MCMC", monte_carlo_errors(idata.posterior["f"].values), -1 / 2),
            ("midpoint grid", grid_errors(dimension), -2 / dimension),
        ]:
            slope = np.polyfit(np.log(sizes), np.log(errors), 1)[0]
            print(f"{dimension:2}  {method:18}{errors[-1]:19.1e}{slope:8.2f}{exact:8.2f}")
            ax.loglog(sizes, errors, "o-", label=method)
        ax.set(title=f"d = {dimension}", xlabel="points n")
    axes[0].set(ylabel="error")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    save(figure, "integration")


if __name__ == "__main__":
    main()
