"""Discrete updates through `ppl.sample` on one core: how they scale, and what a spelling or a record costs."""

import time
import warnings

import numpy as np

import ppl

RNG = np.random.default_rng(1)


@ppl.model
def labels(n, term):
    z = ppl.prior("z", ppl.Categorical([0.2, 0.3, 0.5]), shape=n)
    ppl.likelihood("y", ppl.Normal(z, 1), RNG.normal(1, 1, n))
    ppl.factor("more", term(z))


@ppl.model
def spins(side, energy):
    x = ppl.field("x", ppl.Lattice((side, side), periodic=True))
    ppl.energy("H", energy(x), beta=0.4)
    ppl.derived("m", x.mean())


TERMS = {
    "mixture labels": lambda z: 0,
    "Markov chain": lambda z: ppl.constant(RNG.normal(size=(3, 3)))[z[:-1], z[1:]],
    "function of class sizes": lambda z: np.sqrt(np.bincount(z, minlength=3)),
}
ENERGIES = {
    "u * v": lambda x: -np.multiply(*x.pairs()),
    "u != v": lambda x: 2 * np.not_equal(*x.pairs()),
    "(u - v) ** 2": lambda x: np.subtract(*x.pairs()) ** 2 / 2,
    "np.roll": lambda x: -x * (np.roll(x, 1, 0) + np.roll(x, 1, 1)),
    "plaquettes": lambda x: -x * np.roll(x, 1, 0) * np.roll(x, 1, 1) * np.roll(x, (1, 1), (0, 1)),
}


def nanoseconds(model, sites, keep=(), thin=1):
    """For each update, in a run of at least half a second."""
    options = dict(warmup=0, chains=1, cores=1, keep=list(keep), thin=thin, seed=1, progress=False)
    ppl.sample(model, "gibbs", draws=1, **options)
    for draws in 2 ** np.arange(30):
        start = time.process_time()
        ppl.sample(model, "gibbs", draws=int(draws), **options)
        if (seconds := time.process_time() - start) > 0.5:
            return seconds / (draws * thin * sites) * 1e9


def main():
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    nanoseconds(labels(1000, TERMS["Markov chain"]), 1000)  # Long runs load code that short ones do not.
    print("| Discrete prior | ns an update, N = 1,000 | N = 100,000 | Ratio |\n| --- | --- | --- | --- |")
    for name, term in TERMS.items():
        small, large = (nanoseconds(labels(n, term), n) for n in (1000, 100_000))
        print(f"| {name} | {small:.0f} | {large:.0f} | {large / small:.2f} |")
    print("\n| Energy, 256 x 256 | ns an update | Recording H and m | Ratio |\n| --- | --- | --- | --- |")
    for name, energy in ENERGIES.items():
        model = spins(256, energy)
        bare, recorded = nanoseconds(model, 256**2, thin=100), nanoseconds(model, 256**2, ["H", "m"])
        print(f"| `{name}` | {bare:.2f} | {recorded:.2f} | {recorded / bare:.2f} |")


if __name__ == "__main__":
    main()
