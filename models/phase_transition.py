"""The Ising model's phase transition: magnetisation, specific heat and Binder cumulant, and exact curves."""

from typing import Any

import numpy as np

import ppl
from ppl.models.figures import save

CRITICAL = np.arcsinh(1) / 2
SIDES, BETAS = (8, 16, 32), CRITICAL + 0.02 * np.arange(-5, 6)


@ppl.model
def ising(side: int, beta: float) -> None:
    x = ppl.field("x", ppl.Lattice((side, side), periodic=True))
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(), beta=beta)
    ppl.derived("m", abs(x.mean()))


def exact_log_z(side: int, beta: float) -> float:
    """The log partition function of the torus (Kaufman, Phys. Rev. 76, 1232, 1949)."""
    angles = np.pi * np.arange(1, 2 * side) / side
    gammas = np.arccosh(np.cosh(2 * beta) / np.tanh(2 * beta) - np.cos(angles))
    halves = side / 2 * np.append(2 * beta + np.log(np.tanh(beta)), gammas).reshape(side, 2)
    logs = np.logaddexp(halves, -halves).sum(axis=0)
    products = np.exp(logs - logs.max()) @ (1 + np.tanh(halves).prod(axis=0))
    return float(side**2 / 2 * np.log(2 * np.sinh(2 * beta)) + logs.max() + np.log(products / 2))


def exact_torus(side: int, beta: float) -> tuple[float, float]:
    """The energy and the specific heat, for each site."""
    step = 1e-4
    below, at, above = (exact_log_z(side, beta + shift) / side**2 for shift in (-step, 0, step))
    return (below - above) / (2 * step), beta**2 * (below - 2 * at + above) / step**2


def measure(side: int, beta: float, seed: int) -> list[Any]:
    idata = ppl.sample(ising(side, beta), draws=2500, keep=["H", "m"], seed=seed, progress=False)
    return [
        ppl.expectation(idata, "m"),
        ppl.estimate(idata, lambda p: beta**2 * p["H"].var() / side**2),
        ppl.estimate(idata, lambda p: 1 - (p["m"] ** 4).mean() / (3 * (p["m"] ** 2).mean() ** 2)),
    ]


def main() -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
    fine = np.linspace(BETAS[0], BETAS[-1], 401)
    print("At the critical point:\nside    |m|   specific heat   exact   Binder cumulant")
    for side in SIDES:
        rows = [measure(side, beta, seed=100 * side + index) for index, beta in enumerate(BETAS)]
        for axis, column in zip(axes, zip(*rows)):
            means, errors = [one.mean for one in column], [one.mcse for one in column]
            bars = axis.errorbar(BETAS, means, errors, fmt="o", markersize=3, label=f"{side} x {side}")
        axes[1].plot(fine, [exact_torus(side, beta)[1] for beta in fine], color=bars[0].get_color())
        (m, heat, binder), exact = rows[len(rows) // 2], exact_torus(side, CRITICAL)[1]
        print(
            f"{side:4}  {m.mean:.3f}   {heat.mean:.3f} ± {heat.mcse:.3f}   {exact:.3f}"
            f"   {binder.mean:.4f} ± {binder.mcse:.4f}"
        )
    axes[0].plot(fine, np.maximum(1 - np.sinh(2 * fine) ** -4.0, 0) ** (1 / 8), "k", label="infinite, exact")
    for axis, name in zip(axes, ["magnetisation |m|", "specific heat (lines: exact)", "Binder cumulant"]):
        axis.axvline(CRITICAL, color="grey", linestyle=":")
        axis.set(xlabel="beta", title=name)
    axes[0].legend()
    save(figure, "phase_transition")


if __name__ == "__main__":
    main()
