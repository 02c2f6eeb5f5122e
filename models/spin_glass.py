"""The overlap of two replicas in the three-dimensional ±J spin glass, averaged over disorder.

The overlap q is the mean product of the spins of two independent copies that have the same couplings. Below the
transition, near T = 1.1, its distribution has two peaks with a plateau between them, and differs from one sample of
disorder to the next. One tempered run for each size holds all samples, both replicas and all temperatures.

A few samples are far harder than the rest, and they set the length of a run. `sample` checks the energy and the overlap
of every sample at every temperature, and would warn if one had not equilibrated.
"""

from typing import Any

import numpy as np

import ppl
from ppl.models.figures import save

RUNS = {4: (400, 2), 6: (160, 6), 8: (64, 28)}
"""For each side: the samples of disorder, and the iterations from one draw to the next."""
TEMPERATURES = np.geomspace(0.95, 1.55, 6)
CRITICAL, BINS = 1.1, 16


@ppl.model
def glass(lattice: ppl.Lattice, couplings: np.ndarray, beta: float) -> None:
    x = ppl.field("x", lattice, copies={"disorder": len(couplings), "replica": 2})
    u, v = x.pairs()
    ppl.energy("H", -(couplings[:, None] * u * v).sum(-1), beta=beta)
    ppl.derived("q", (x[:, 0] * x[:, 1]).mean((1, 2, 3)))


def overlaps(side: int, samples: int, draws: int, thin: int) -> Any:
    """The draws of q, with the dimensions (chain, draw, beta, disorder)."""
    lattice = ppl.Lattice((side,) * 3, periodic=True)
    couplings = np.random.default_rng(side).choice([-1, 1], (samples, lattice.n_edges))
    idata = ppl.sample(
        glass(lattice, couplings, 1 / TEMPERATURES[0]),
        ppl.samplers.Tempering(betas=1 / TEMPERATURES),
        keep=["H", "q"],
        chains=2,
        warmup=draws * thin // 5,
        draws=draws,
        thin=thin,
        seed=side,
    )
    return idata.tempered["q"]


def densities(q: np.ndarray, sites: int) -> tuple[np.ndarray, np.ndarray]:
    """Bins of |q|, and each sample's P(q) in them. Each bin is divided by how many possible overlaps it holds."""
    possible = np.abs(np.arange(-sites, sites + 1, 2)) / sites
    widths, edges = np.histogram(possible, BINS, (0, 1))
    counts = np.array([np.histogram(np.abs(own), edges)[0] for own in q.T])
    return np.histogram(possible, edges, weights=possible)[0] / widths, counts / len(q) / (widths * 2 / sites)


def binder(q: Any) -> tuple[np.ndarray, np.ndarray]:
    """The ratio (3 - [<q^4>] / [<q^2>]^2) / 2 at each beta, and its error by a jackknife over the samples."""
    moments = [(q**power).mean(["chain", "draw"]).values for power in (2, 4)]
    count = q.sizes["disorder"]
    second, fourth = ((own.sum(1, keepdims=True) - own) / (count - 1) for own in moments)
    ratios = (3 - fourth / second**2) / 2
    return ratios.mean(1), ratios.std(1) * np.sqrt(count - 1)


def main(draws: int = 1000, share: float = 1.0) -> None:
    """`share` is how much of each run's disorder to use."""
    import matplotlib.pyplot as plt

    figure, (mean, single, ratio) = plt.subplots(1, 3, figsize=(10.5, 3.4), layout="constrained", dpi=200)
    print(f"side  samples  [<q^2>] at T = {TEMPERATURES[0]}")
    for (side, (samples, thin)), marker in zip(RUNS.items(), "os^"):
        samples = round(share * samples)
        q = overlaps(side, samples, draws, thin)
        coldest = q.isel(beta=-1).values.reshape(-1, samples)
        centres, laws = densities(coldest, side**3)
        # The scatter between samples includes the Monte Carlo error of each, so it is the whole error.
        errors, squares = laws.std(0, ddof=1) / np.sqrt(samples), (coldest**2).mean(0)
        style: dict[str, Any] = {
            "marker": marker,
            "markersize": 3.5,
            "linewidth": 1,
            "label": f"$L = {side}$",
        }
        mean.errorbar(centres, laws.mean(0), errors, **style)
        ratio.errorbar(1 / q["beta"], *binder(q), **style)
        print(f"{side:4}  {samples:7}  {squares.mean():.3f} ± {squares.std(ddof=1) / np.sqrt(samples):.3f}")
    for percent, colour in ((10, "C3"), (50, "C4"), (90, "black")):
        own = laws[np.argsort(squares)[samples * percent // 100]]  # P(q) is symmetric.
        single.plot(
            [*-centres[::-1], *centres],
            [*own[::-1], *own],
            ".-",
            color=colour,
            linewidth=1,
            label=f"{percent}th",
        )
    at = f"$T = {TEMPERATURES[0]}J$"
    mean.set(
        xlabel="overlap $|q|$", ylabel="$[P(q)]$", title=f"Averaged over disorder, {at}", xlim=(0, 1), ylim=0
    )
    single.set(
        xlabel="overlap $q$",
        ylabel="$P_J(q)$",
        title=f"Single samples, $L = {side}$, {at}",
        xlim=(-1, 1),
        ylim=0,
    )
    ratio.axvline(CRITICAL, color="grey", linestyle=":", linewidth=1, label="$T_c$")
    ratio.set(xlabel="temperature $T/J$", ylabel="$g$", title="Binder ratio")
    mean.legend(loc="upper left", frameon=False)
    single.legend(title=r"Percentile of $\langle q^2 \rangle$", loc="upper center", frameon=False)
    ratio.legend(loc="upper right", frameon=False)
    save(figure, "spin_glass")


if __name__ == "__main__":
    main()
