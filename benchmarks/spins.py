"""XY and Heisenberg models near their transitions: ESS a second of the squared magnetisation, over a Wolff loop's.

python benchmarks/spins.py [words]
"""

import math
import sys
import time
import warnings

import numba
import numpy as np

import ppl

CASES = {
    "XY 32x32": (2, (32, 32), 1.12),
    "XY 96x96": (2, (96, 96), 1.12),
    "XY 16x16x16": (2, (16, 16, 16), 0.4542),
    "Heisenberg 12x12x12": (3, (12, 12, 12), 0.693),
    "Heisenberg 20x20x20": (3, (20, 20, 20), 0.693),
}
SITE_UPDATES = 2e7


def wolff_loop(n):
    """Wolff's algorithm as one would write it with care: unit vectors, a table of neighbours, no needless exp."""

    @numba.njit(fastmath=True)
    def run(spins, neighbours, beta, clusters, squares, rng):
        stack, mirror = np.empty(len(spins), np.int64), np.empty(n)
        heights, flipped = np.empty(len(spins)), 0
        for draw in range(len(squares)):
            for _ in range(clusters):
                length = 0.0
                for a in range(n):
                    mirror[a] = rng.standard_normal()
                    length += mirror[a] ** 2
                mirror /= math.sqrt(length)
                site, height = int(rng.random() * len(spins)), 0.0
                for a in range(n):
                    height += spins[site, a] * mirror[a]
                for a in range(n):
                    spins[site, a] -= 2 * height * mirror[a]
                stack[0], heights[0], size = site, height, 1
                while size:
                    size -= 1
                    flipped += 1
                    site, own = stack[size], 2 * beta * heights[size]
                    for k in range(neighbours.shape[1]):
                        other, height = neighbours[site, k], 0.0
                        for a in range(n):
                            height += spins[other, a] * mirror[a]
                        # A member has been flipped, so its height has the wrong sign, and it needs no mark.
                        if own * height > 0 and rng.standard_exponential() < own * height:
                            for a in range(n):
                                spins[other, a] -= 2 * height * mirror[a]
                            stack[size], heights[size] = other, height
                            size += 1
            for a in range(n):
                squares[draw] += spins[:, a].mean() ** 2
        return flipped

    return run


def peer(n, shape, beta, draws):
    """It measures once for each set of clusters that covers half the lattice on average."""
    sites, rng, run = np.arange(math.prod(shape)).reshape(shape), np.random.default_rng(1), wolff_loop(n)
    table = np.stack([np.roll(sites, way, axis).ravel() for axis in range(len(shape)) for way in (1, -1)], 1)
    spins = np.tile(np.eye(n)[0], (sites.size, 1))
    run(spins, table, beta, 20, np.zeros(100), rng)
    clusters = max(1, round(sites.size / 2 * 1000 / run(spins, table, beta, 10, np.zeros(100), rng)))
    squares, start = np.zeros(2 * draws), time.process_time()
    run(spins, table, beta, clusters, squares, rng)
    return time.process_time() - start, squares[None]


@ppl.model
def spin_model(n, shape, beta):
    x = ppl.field("x", ppl.Lattice(shape, periodic=True), values=ppl.Circle() if n == 2 else ppl.Sphere(n))
    u, v = x.pairs()
    ppl.energy("H", -(np.cos(u - v) if n == 2 else u * v).sum(), beta=beta)
    ppl.derived("m2", (x.components().mean(tuple(range(len(shape)))) ** 2).sum())


def ours(n, shape, beta, draws):
    """The whole call, with its warm-up and checks, once the model is compiled."""
    model, options = (
        spin_model(n, shape, beta),
        {"keep": ["H", "m2"], "chains": 1, "cores": 1, "seed": 1, "progress": False},
    )
    ppl.sample(model, draws=100, **options)
    start = time.process_time()
    idata = ppl.sample(model, draws=draws, **options)
    return time.process_time() - start, idata["posterior"]["m2"].values


def main(words):
    warnings.simplefilter("ignore", ppl.SamplingWarning)
    print(f"{'':22}{'ppl':>10}{'Wolff':>10}{'ratio':>8}   <m2> of each")
    for name, case in CASES.items():
        if all(word in name for word in words):
            runs = [engine(*case, int(SITE_UPDATES / math.prod(case[1]))) for engine in (ours, peer)]
            own, other = (ppl.diagnostics.ess(squares, "mean") / seconds for seconds, squares in runs)
            means = ", ".join(f"{x.mean():.4f} ± {ppl.diagnostics.mcse(x):.4f}" for _, x in runs)
            print(f"{name:22}{own:10.0f}{other:10.0f}{own / other:8.2f}   {means}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
