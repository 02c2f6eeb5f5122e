"""A site's update under "gibbs" for many local energies, over that of the plain Ising model, with the energy recorded.

Words on the command line pick energies by name, and numbers pick sides: `python benchmarks/stencils.py potts 64`.
"""

import sys
import time
import warnings

import numpy as np

import ppl

SPINS, THREE = (-1, 1), (-1, 0, 1)


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def shifted(x, *steps):
    return np.roll(x, steps, (0, 1))


def bonds(x, function=np.multiply, couplings=lambda size: 1):
    u, v = x.pairs()
    return (couplings(u.size) * function(u, v)).sum()


def stagger(x):
    return (-1.0) ** np.indices(x.shape).sum(0)


def walls(x):
    y = np.pad(x, 1, constant_values=1)
    return -(y[1:, 1:-1] * y[:-1, 1:-1]).sum() - (y[1:-1, 1:] * y[1:-1, :-1]).sum()


def cosines_and_sines(x):
    parts = np.cos(np.pi / 3 * x), np.sin(np.pi / 3 * x)
    return -sum((part * (shifted(part, 1, 0) + shifted(part, 0, 1))).sum() for part in parts)


def ashkin_teller(x):
    s, t = np.multiply(*x.pairs()), np.multiply(*ppl.field("y", x.graph).pairs())
    return -(s + t + 0.4 * s * t).sum() / 2


def cross(x):
    return x + shifted(x, 1, 0) + shifted(x, -1, 0) + shifted(x, 0, 1) + shifted(x, 0, -1)


def blocks(x):
    return x.reshape(len(x) // 2, 2, -1, 2).sum((1, 3))


def gauge_theory(x):
    planes = [(0, 1), (0, 2), (1, 2)]
    return -sum((x[a] * np.roll(x[b], -1, a) * np.roll(x[a], -1, b) * x[b]).sum() for a, b in planes)


def multicanonical(x):
    counts = np.arange(2 * x.size + 1)
    return ppl.constant(3.55 * counts + (counts - x.size) ** 2 / x.size)[bonds(x, np.not_equal)]


# For each target, as a multiple of plain Ising's time: name: (values, energy[, the shape that has about side² sites])
ENERGIES = {
    1: {"ising": (SPINS, lambda x: -bonds(x))},
    5: {
        "anisotropic": (SPINS, lambda x: -(x * (shifted(x, 1, 0) + 0.37 * shifted(x, 0, 1))).sum()),
        "staggered field": (SPINS, lambda x: -bonds(x) - 0.4 * (stagger(x) * x).sum()),
        "j1-j2": (SPINS, lambda x: -bonds(x) + 0.3 * (x * (shifted(x, 1, 1) + shifted(x, 1, -1))).sum()),
        "annni": (SPINS, lambda x: -bonds(x) + 0.6 * (x * shifted(x, 0, 2)).sum()),
        "plaquettes": (SPINS, lambda x: -(x * shifted(x, 1, 0) * shifted(x, 0, 1) * shifted(x, 1, 1)).sum()),
        "baxter-wu": (SPINS, lambda x: -(x * shifted(x, 1, 1) * (shifted(x, 1, 0) + shifted(x, 0, 1))).sum()),
        "fixed boundary": (SPINS, walls),
        "±j glass": (SPINS, lambda x: bonds(x, couplings=lambda n: np.sign(noise(n)))),
        "ashkin-teller": (SPINS, ashkin_teller),
        "cubic": (SPINS, lambda x: -bonds(x), lambda side: (2 * round(side ** (2 / 3) / 2),) * 3),
        "z2 gauge theory": (SPINS, gauge_theory, lambda side: (3, *(2 * round(side ** (2 / 3) / 3),) * 3)),
        "block sums": (SPINS, lambda x: -bonds(x) + 0.2 * abs(blocks(x)).sum()),
        "blume-capel": (THREE, lambda x: -bonds(x) + 0.5 * (x**2).sum()),
        "potts 3": (range(3), lambda x: 2.5 * bonds(x, np.not_equal)),
        "potts 4": (range(4), lambda x: 2.5 * bonds(x, np.not_equal)),
    },
    10: {
        "random field": (SPINS, lambda x: -bonds(x) - (noise(*x.shape) * x).sum()),
        "gaussian glass": (SPINS, lambda x: bonds(x, couplings=noise)),
        "potts 3 glass": (range(3), lambda x: bonds(x, np.equal, noise)),
        "gauge glass 4": (
            range(4),
            lambda x: bonds(x, lambda u, v: np.cos(np.pi / 2 * (u - v) - noise(u.size))),
        ),
        "random-bond potts 8": (range(8), lambda x: -bonds(x, np.equal, lambda n: 1 + 2 * (noise(n) > 0))),
        "segmentation": (range(4), lambda x: 2 * bonds(x, np.not_equal) + ((noise(*x.shape) - x) ** 2).sum()),
        "noise inside tanh": (SPINS, lambda x: -np.tanh(cross(x) + noise(*x.shape)).sum()),
        "biquadratic": (THREE, lambda x: -bonds(x) + 0.7 * bonds(x, lambda u, v: (u * v) ** 2)),
        "clock 6": (range(6), lambda x: -bonds(x, lambda u, v: np.cos(np.pi / 3 * (u - v)))),
        "clock 6 by cosines and sines": (range(6), cosines_and_sines),
        "clock 8": (range(8), lambda x: -bonds(x, lambda u, v: np.cos(np.pi / 4 * (u - v)))),
        "potts 10": (range(10), lambda x: 3.5 * bonds(x, np.not_equal)),
    },
    30: {
        "squared total": (SPINS, lambda x: -bonds(x) + x.sum() ** 2 / x.size),
        "two totals": (SPINS, lambda x: -bonds(x) + (x.sum() ** 2 + (stagger(x) * x).sum() ** 2) / x.size),
        "row totals": (SPINS, lambda x: -bonds(x) + (x.sum(1) ** 2).sum() / len(x)),
        "umbrella": (SPINS, lambda x: -bonds(x) + (bonds(x) - x.size) ** 2 / x.size),
        "multicanonical potts 10": (range(10), multicanonical),
    },
}


@ppl.model
def declared(side, values, energy, shape=lambda side: (side, side)):
    ppl.energy("H", energy(ppl.field("x", ppl.Lattice(shape(side), periodic=True), values=values)), beta=0.4)


def measure(model):
    """The first call's seconds, the nanoseconds for each update in a run of half a second, and the path."""
    options = dict(warmup=0, chains=1, cores=1, keep=["H"], seed=1, progress=False)
    sites, draws, times = sum(field.node.size for field in model.fields.values()), 1, []
    while len(times) < 3 or times[-1] < 0.25:
        draws = int(draws * min(0.4 / times[-1], 200)) + 1 if len(times) > 1 else 1
        start = time.process_time()
        idata = ppl.sample(model, "gibbs", draws=draws, **options)
        times.append(time.process_time() - start)
    return times[0], times[-1] / draws / sites * 1e9, idata.attrs.get("path", idata.attrs.get("x_path"))


def main():
    warnings.simplefilter("ignore")
    words = [word for word in sys.argv[1:] if not word.isdigit()]
    for side in [int(word) for word in sys.argv[1:] if word.isdigit()] or (64, 250):
        plain = measure(declared(side, *ENERGIES[1]["ising"]))[1]
        print(
            f"\n| {side} x {side} | Path | First call, s | ns a site | Over Ising | Target |\n{'| --- ' * 6}|"
        )
        for target, energies in ENERGIES.items():
            for name in (name for name in energies if not words or any(word in name for word in words)):
                first, each, path = measure(declared(side, *energies[name]))
                print(
                    f"| {name} | {path} | {first:.2f} | {each:.2f} | {each / plain:.1f} | {target} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
