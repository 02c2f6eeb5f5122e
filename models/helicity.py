"""The helicity modulus of the XY model in two dimensions, across the Berezinskii-Kosterlitz-Thouless transition.

It is the stiffness of the free energy against a twist of the boundary. On an infinite lattice it jumps to zero
from 2T / pi (Nelson and Kosterlitz, 1977). Finite lattices cross that line at temperatures that fall towards the
transition as 1 / log(side)^2.
"""

from typing import Any

import numpy as np

import ppl
from ppl.models.figures import save

SIDES = (8, 16, 32)
TEMPERATURES = np.linspace(0.6, 1.4, 17)
CRITICAL = 0.893


@ppl.model
def xy(side: int, beta: float) -> None:
    x = ppl.field("x", ppl.Lattice((side, side), periodic=True), values=ppl.Circle())
    u, v = x.pairs()
    ppl.energy("H", -np.cos(u - v).sum(), beta=beta)
    currents = np.sin(u - v).reshape(2, -1).sum(1)  # The edges are listed axis by axis.
    ppl.derived("current2", (currents**2).mean())


def measure(side: int, temperatures: np.ndarray, draws: int) -> list[Any]:
    """The modulus at each temperature, averaged over the two axes, from one tempered run."""
    ladder = ppl.samplers.Tempering(betas=1 / TEMPERATURES)
    model = xy(side, 1 / TEMPERATURES[0])
    idata = ppl.sample(model, ladder, keep=["H", "current2"], chains=2, draws=draws, warmup=200, seed=side)

    def modulus(beta: float) -> ppl.Estimate:
        return ppl.expectation(idata, lambda p: (-p["H"] / 2 - beta * p["current2"]) / side**2, beta=beta)

    return [modulus(beta) for beta in 1 / temperatures]


def main(draws: int = 2000) -> None:
    import matplotlib.pyplot as plt

    figure, axis = plt.subplots(figsize=(5.2, 4), layout="constrained", dpi=200)
    fine = np.linspace(TEMPERATURES[0], TEMPERATURES[-1], 3 * len(TEMPERATURES) - 2)
    print("side   temperature at which the modulus is 2T / pi")
    for side, marker in zip(SIDES, "os^"):
        found = measure(side, fine, draws)
        means, errors = np.array([[one.mean, one.mcse] for one in found]).T
        (line,) = axis.plot(fine, means, linewidth=1)
        colour, label = line.get_color(), f"$L = {side}$"
        axis.errorbar(
            fine[::3], means[::3], errors[::3], fmt=marker, markersize=3.5, color=colour, label=label
        )
        print(f"{side:4}   {np.interp(0, 2 * fine / np.pi - means, fine):.3f}")
    axis.plot(fine, 2 * fine / np.pi, "k--", linewidth=1, label=r"$2T/\pi$")
    axis.axvline(CRITICAL, color="grey", linestyle=":", linewidth=1, label=r"$T_\mathrm{BKT}$")
    axis.set(xlabel="temperature $T/J$", ylabel=r"helicity modulus $\Upsilon/J$", ylim=(-0.04, 0.92))
    axis.legend(loc="lower left", frameon=False)
    save(figure, "helicity")


if __name__ == "__main__":
    main()
