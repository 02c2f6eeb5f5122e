"""The Ising transition from one temperature scan a size: Binder crossing, susceptibility and data collapse."""

from typing import Any

import numpy as np

import ppl
from ppl.models.figures import save
from ppl.samplers import Tempering

CRITICAL = np.arcsinh(1) / 2
NU, GAMMA = 1.0, 7 / 4
SIDES = (8, 16, 32, 64)
DRAWS = 2500
SCALED = np.array([-0.9, -0.6, -0.3, 0, 0.25, 0.5])
"""The ladder, as (beta - CRITICAL) * side, so that neighbours overlap alike at every size."""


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


def observables(beta: Any, side: int, m1: Any, m2: Any, m4: Any) -> list[Any]:
    """The Binder cumulant and the susceptibility, from moments of |m|."""
    return [1 - m4 / (3 * m2**2), beta * side**2 * (m2 - m1**2)]


def measure(side: int) -> tuple[Any, Any, Any, ppl.Estimate]:
    """Reweighted curves on a fine grid; and at the rungs, the two observables and the specific heat with errors."""
    ladder = CRITICAL + SCALED / side
    sampler = Tempering(betas=ladder)
    idata = ppl.sample(
        ising(side, CRITICAL), sampler, draws=DRAWS, keep=["H", "m"], seed=side, progress=False
    )
    fine = np.linspace(ladder[0], ladder[-1], 57)
    moments = ppl.expectation(idata, lambda p: p["m"].values[..., None] ** [1, 2, 4], beta=fine).mean

    def statistic(p: Any) -> list[Any]:
        beta, m = float(p["beta"]), p["m"].values
        heat = beta**2 * p["H"].values.var() / side**2
        return [*observables(beta, side, m.mean(), (m**2).mean(), ((m**2) ** 2).mean()), heat]

    return fine, observables(fine, side, *moments.T), ladder, ppl.estimate(idata, statistic, beta=ladder)


def main() -> None:
    import matplotlib.pyplot as plt

    figure, ((binder, peak), (collapse, heat)) = plt.subplots(
        2, 2, figsize=(9, 7), dpi=150, layout="constrained"
    )
    crossing = binder.inset_axes((0.68, 0.12, 0.29, 0.45), xlim=(0.436, 0.445), ylim=(0.585, 0.635))
    cumulants: list[Any] = []
    print("At the critical point:\nside   specific heat   exact   Binder cumulant")
    for side, marker in zip(SIDES, "osD^"):
        fine, curves, ladder, found = measure(side)
        style = {"color": f"C{len(cumulants)}", "linewidth": 1}
        scaled = (fine / CRITICAL - 1) * side ** (1 / NU), (ladder / CRITICAL - 1) * side ** (1 / NU)
        exact = [exact_torus(side, beta)[1] for beta in fine]
        for axis, (dense, sparse), curve, k, unit in (
            (binder, (fine, ladder), curves[0], 0, 1),
            (crossing, (fine, ladder), curves[0], 0, 1),
            (peak, (fine, ladder), curves[1], 1, 1),
            (collapse, scaled, curves[1], 1, side ** (GAMMA / NU)),
            (heat, (fine, ladder), np.array(exact), 2, 1),
        ):
            axis.plot(dense, curve / unit, **style)
            mean, error = found.mean[:, k] / unit, found.mcse[:, k] / unit
            axis.errorbar(sparse, mean, error, fmt=marker, markersize=3, label=f"$L = {side}$", **style)
        cumulants.append((fine, curves[0]))
        mean, error = found.mean[ladder == CRITICAL][0], found.mcse[ladder == CRITICAL][0]
        print(
            f"{side:4}   {mean[2]:.3f} ± {error[2]:.3f}   {exact_torus(side, CRITICAL)[1]:.3f}"
            f"   {mean[0]:.4f} ± {error[0]:.4f}"
        )
    fine, largest = cumulants[-1]
    near = abs(fine - CRITICAL) < 0.3 / SIDES[-1]  # Here the difference between the curves rises steadily.
    meeting = np.interp(0, (largest - np.interp(fine, *cumulants[-2]))[near], fine[near])
    print(f"The two largest sizes cross at beta = {meeting:.4f}; exactly, beta_c = {CRITICAL:.4f}.")

    for axis in (binder, crossing, peak, heat):
        axis.axvline(CRITICAL, color="grey", linestyle=":", linewidth=1)
    crossing.tick_params(labelsize=7)
    crossing.set_xticks([0.438, 0.443])
    binder.set(xlim=(0.32, 0.54), xticks=[0.35, 0.4, 0.45, 0.5])
    for axes in (peak, heat):
        axes.set_xticks([0.35, 0.4, 0.45, 0.5])
    binder.set(
        xlabel=r"$\beta$", ylabel=r"Binder cumulant $1 - \langle m^4 \rangle / 3 \langle m^2 \rangle^2$"
    )
    peak.set(xlabel=r"$\beta$", ylabel=r"susceptibility $\chi$", yscale="log")
    collapse.set(xlabel=r"$(\beta / \beta_c - 1) L^{1 / \nu}$", ylabel=r"$\chi L^{-\gamma / \nu}$")
    heat.set(xlabel=r"$\beta$", ylabel="specific heat (lines: exact)")
    peak.legend(frameon=False)
    save(figure, "phase_transition")


if __name__ == "__main__":
    main()
