"""The first-order transition of the 10-state Potts model, crossed by multicanonical sampling."""

import numpy as np

import ppl
from ppl.models.figures import save
from ppl.samplers import Multicanonical

Q, SIDE = 10, 32
CRITICAL = np.log(1 + np.sqrt(Q))
COEXISTING = (-1.6643, -0.9682)
"""The energies a site of the two phases of the infinite lattice (Baxter, J. Phys. C 6, L445, 1973)."""


@ppl.model
def potts(side: int, beta: float) -> None:
    u, v = ppl.field("x", ppl.Lattice((side, side), periodic=True), values=range(Q)).pairs()
    ppl.energy("H", -(u == v).sum(), beta=beta)


def main() -> None:
    import matplotlib.pyplot as plt

    sampler = Multicanonical(betas=(0.995 * CRITICAL, CRITICAL), sweeps=1000)
    idata = ppl.sample(
        potts(SIDE, CRITICAL), sampler, chains=2, warmup=400, until=ppl.Precision(ess=200), keep=["H"], seed=1
    )
    states, sites = idata["density_of_states"], SIDE**2
    levels, log_g = states["energy"].values, states["log_g"].values
    ordered = levels < np.mean(COEXISTING) * sites

    def log_probabilities(beta: float) -> np.ndarray:
        return np.asarray(log_g - beta * levels - np.logaddexp.reduce(log_g - beta * levels))

    def imbalance(beta: float) -> float:
        logs = np.where(states["visits"] > 100, log_probabilities(beta), -np.inf)
        return float(abs(logs[ordered].max() - logs[~ordered].max()))

    balanced = min(np.linspace(0.98 * CRITICAL, CRITICAL, 1001), key=imbalance)
    share = ppl.expectation(idata, lambda p: p["H"] < np.mean(COEXISTING) * sites)
    print(f"Round trips: {idata.attrs['round_trips']}")
    print(f"The peaks are equally high at beta = {balanced:.4f}; the infinite lattice's is {CRITICAL:.4f}.")
    print(
        f"At the latter the ordered phase has probability {share}, which tends to Q / (Q + 1) = {Q / (Q + 1):.3f}."
    )

    figure, (peaks, walk) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    density = sites * np.exp(log_probabilities(balanced))
    flat = sites * states["visits"].values / states["visits"].values.sum()
    peaks.plot(levels / sites, flat, color="grey", linewidth=0.8, label="multicanonical, as sampled")
    peaks.plot(levels / sites, density, linewidth=1, label=rf"canonical at $\beta = {balanced:.4f}$")
    peaks.set(xlabel="energy per site", ylabel="probability density", yscale="log", ylim=(1e-3, 10))
    peaks.set_xlim(-1.92, -0.72)
    peaks.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False)
    energies = idata["multicanonical"]["H"][0].values / sites
    walk.plot(np.arange(len(energies)) * idata.attrs["sweeps"] / 1e6, energies, linewidth=0.5)
    walk.set(xlabel="millions of sweeps", ylabel="energy per site of one walker")
    for energy in COEXISTING:
        peaks.axvline(energy, color="k", linestyle=":", linewidth=1)
        line = walk.axhline(energy, color="k", linestyle=":", linewidth=1)
    label = "the infinite lattice's two phases"
    walk.legend([line], [label], loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
    save(figure, "first_order")


if __name__ == "__main__":
    main()
