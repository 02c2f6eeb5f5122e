"""Domains growing in a 200 x 200 Ising model just above its critical temperature, from a uniform start."""

import warnings

import numpy as np

import ppl
from ppl.models.figures import save

BETA = 0.87  # On the count of unequal neighbours. The critical value is log(1 + sqrt(2)) = 0.881.
EARLY, LATE = range(0, 1001, 200), range(5000, 30_001, 5000)


@ppl.model
def ising(beta: float, n: int = 200) -> None:
    x = ppl.field("x", ppl.Lattice((n, n), periodic=False), values=(0, 1))
    u, v = x.pairs()
    ppl.energy("H", (u != v).sum(), beta=beta)
    ppl.derived("m", x.mean())


def unequal_share(beta: float) -> float:
    """The share of neighbours that differ on the infinite lattice (Onsager, 1944)."""
    from scipy.special import ellipk

    modulus = 2 * np.sinh(beta) / np.cosh(beta) ** 2
    correlation = (1 + 2 / np.pi * (2 * np.tanh(beta) ** 2 - 1) * ellipk(modulus**2)) / (2 * np.tanh(beta))
    return float(1 - correlation) / 2


def main() -> None:
    import matplotlib.pyplot as plt

    model, keep = ising(BETA), {"H": 1, "m": 1, "x": EARLY.step}
    with warnings.catch_warnings():  # The slow approach to equilibrium is what the pictures are to show.
        warnings.simplefilter("ignore", ppl.SamplingWarning)
        idata = ppl.sample(
            model, "gibbs", draws=LATE[-1], warmup=0, chains=1, init={"x": 0}, keep=keep, seed=1
        )
    posterior = idata["posterior"]
    # The start is not a draw: the first picture kept is the one after 200 sweeps.
    pictures = np.concatenate(
        [np.zeros((1, 200, 200)), idata[f"posterior_every_{EARLY.step}"]["x"].values[0]]
    )
    for name, sweeps in (("early", EARLY), ("late", LATE)):
        chosen, titles = pictures[np.array(sweeps) // EARLY.step], [f"{sweep:,} sweeps" for sweep in sweeps]
        figure = ppl.plots.snapshots(chosen, titles=titles, columns=3)[0].figure
        figure.suptitle(rf"Ising model, 200 x 200, at $\beta$ = {BETA} (critical: 0.881)")
        save(figure, f"ising_{name}")

    pairs = 2 * 200 * 199
    shares = posterior["H"].values[0] / pairs
    figure, (top, bottom) = plt.subplots(2, sharex=True, layout="constrained")
    top.plot(shares, linewidth=0.5)
    bottom.plot(posterior["m"].values[0], linewidth=0.5)
    top.set(ylabel="share of unequal neighbours")
    bottom.set(xlabel="sweep", ylabel="share of ones")
    save(figure, "ising_trace")

    settled = ppl.expectation(ppl.sample(model, keep=["H"], seed=1), "H")
    print("Share of neighbours that differ")
    print(f"  by the heat bath, after {LATE[0]:,} sweeps:     {shares[LATE[0] :].mean():.4f}")
    print(
        f"  by the default sampler, with clusters:    {settled.mean / pairs:.4f} ± {settled.mcse / pairs:.4f}"
    )
    print(f"  exact, on the infinite lattice (no edge): {unequal_share(BETA):.4f}")


if __name__ == "__main__":
    main()
