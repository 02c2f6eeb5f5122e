"""Local energies in many spellings, for any lattice, each with the code that should sweep it."""

import numpy as np
from spellings import noise

import ppl

SPINS, THREE = (-1, 1), (-1, 0, 1)
CROSS = [(0, 0), (0, 1), (0, -1), (1, 0), (-1, 0)]


def shifted(x, *steps):
    return np.roll(x, steps, tuple(range(len(steps))))


def bonds(x, function=np.multiply, couplings=lambda size: 1):
    u, v = x.pairs()
    return (couplings(u.size) * function(u, v)).sum()


def padded(x, value, function=np.multiply, **options):
    y = np.pad(x, 1, **(options or {"constant_values": value}))
    return function(y[1:, 1:-1], y[:-1, 1:-1]).sum() + function(y[1:-1, 1:], y[1:-1, :-1]).sum()


def stagger(x):
    return (-1.0) ** np.indices(x.shape).sum(0)


def clock(q):
    return lambda u, v: -np.cos(2 * np.pi * (u - v) / q)


def by_vectors(x, a):
    angles = 2 * np.pi * np.arange(3) / 3
    spins = ppl.constant(np.stack([np.cos(angles), np.sin(angles)], 1))[x]
    return -(spins * (shifted(spins, 1) + shifted(spins, 0, 1))).sum()


def diluted(x, a):
    y = x * (noise(*x.shape) > -0.5)
    return -(y * (shifted(y, 1) + shifted(y, 0, 1))).sum()


def tabulated(x, a):
    count = bonds(x, np.not_equal)
    return ppl.constant(np.sin(np.arange(x.graph.n_edges + 1.0)))[count] * a


def by_columns(x, function, couplings=np.ones):
    """A term for the even columns and one for the odd, as an energy is written for several sublattices."""
    right, below = shifted(x, 0, -1), shifted(x, -1)
    parts = [function(x[:, k::2], right[:, k::2], below[:, k::2]) for k in (0, 1)]
    return sum(((-1) ** k * couplings(part.shape) * part).sum() for k, part in enumerate(parts))


def hexagons(x):
    """For each site, the sum over it and six neighbours, from a table of sites."""
    sites = np.arange(x.size).reshape(x.shape)
    return x.ravel()[np.stack([shifted(sites, *step) for step in [*CROSS, (1, 1), (-1, -1)]], -1)].sum(-1)


def banded(n):
    return 0.7 * np.eye(n, k=1) - np.eye(n, k=-1)


# name: (values, the energy from the field and a latent scalar, the path)
STENCILS = {
    "ising": (SPINS, lambda x, a: -bonds(x), "thresholds"),
    "latent": (SPINS, lambda x, a: -a * bonds(x) + np.sin(a) * x.sum(), "thresholds"),
    "anisotropic": (SPINS, lambda x, a: -(x * (shifted(x, 1) + 0.37 * shifted(x, 0, 1))).sum(), "thresholds"),
    "staggered": (SPINS, lambda x, a: -bonds(x) - 0.4 * (stagger(x) * x).sum(), "thresholds"),
    "j1-j2": (
        SPINS,
        lambda x, a: -bonds(x) + 0.3 * (x * (shifted(x, 1, 1) + shifted(x, 1, -1))).sum(),
        "thresholds",
    ),
    "third neighbours": (
        SPINS,
        lambda x, a: -bonds(x) + (x * (shifted(x, 2) - shifted(x, 0, 2) + shifted(x, 1, 1))).sum() / 3,
        "thresholds",
    ),
    "annni": (SPINS, lambda x, a: -bonds(x) + 0.6 * (x * shifted(x, 0, 2)).sum(), "thresholds"),
    "plaquettes": (
        SPINS,
        lambda x, a: -(x * shifted(x, 1) * shifted(x, 0, 1) * shifted(x, 1, 1)).sum(),
        "thresholds",
    ),
    "open triples": (
        SPINS,
        lambda x, a: (x[1:, 1:] * x[:-1, :-1] * (x[1:, :-1] + x[:-1, 1:])).sum(),
        "thresholds",
    ),
    "majority": ((0, 1), lambda x, a: abs(x + shifted(x, 1) + shifted(x, 0, 1) - 1.3).sum(), "thresholds"),
    "±j": (SPINS, lambda x, a: bonds(x, couplings=lambda n: np.sign(noise(n))), "thresholds"),
    "diluted": (SPINS, diluted, "thresholds"),
    "fixed boundary": (SPINS, lambda x, a: -padded(x, 1), "thresholds"),
    "two walls": (range(3), lambda x, a: padded(x, ((0, 2), (1, 1)), np.not_equal), None),
    "copied boundary": (SPINS, lambda x, a: -padded(x, 0, mode="edge"), "thresholds"),
    "stacked": (
        SPINS,
        lambda x, a: (x * np.stack([shifted(x, 1), shifted(x, 0, 1)] * 5).mean(0)).sum(),
        "thresholds",
    ),
    "hard squares": (
        (0, 1),
        lambda x, a: bonds(x, lambda u, v: np.where(u + v > 1, np.inf, 0)) - x.sum(),
        "thresholds",
    ),
    "potts": (range(3), lambda x, a: bonds(x, np.not_equal), None),
    "potts 4": (range(4), lambda x, a: bonds(x, np.not_equal), None),
    "blume-capel": (THREE, lambda x, a: -bonds(x) + 0.5 * (x**2).sum(), "thresholds"),
    "biquadratic": (THREE, lambda x, a: -bonds(x) + 0.7 * bonds(x, lambda u, v: (u * v) ** 2), None),
    "clock": (range(6), lambda x, a: bonds(x, clock(6)), None),
    "clock by vectors": (range(3), by_vectors, None),
    "chiral": (range(3), lambda x, a: bonds(x, lambda u, v: np.cos(2 * (u - v) - a)), None),
    "gaussian glass": (SPINS, lambda x, a: bonds(x, couplings=noise), "weights"),
    "random field": (SPINS, lambda x, a: -bonds(x) - (noise(*x.shape) * x).sum(), "weights"),
    "potts glass": (range(3), lambda x, a: bonds(x, np.equal, noise), "weights"),
    "potts 6 glass": (range(6), lambda x, a: bonds(x, np.equal, noise), "weights"),
    "gauge glass": (range(3), lambda x, a: bonds(x, lambda u, v: np.cos(u - v - noise(u.size))), "weights"),
    "image": (
        range(3),
        lambda x, a: bonds(x, np.not_equal) + ((noise(*x.shape) - a * x) ** 2).sum(),
        "weights",
    ),
    "fixed image": (
        range(4),
        lambda x, a: bonds(x, np.not_equal) + abs(noise(*x.shape) - x).sum(),
        "weights",
    ),
    "noisy bonds": (SPINS, lambda x, a: bonds(x, lambda u, v: np.tanh(u - 2 * v + noise(u.size))), "weights"),
    "latent couplings": (SPINS, lambda x, a: bonds(x, couplings=lambda n: np.tanh(a + noise(n))), "weights"),
    "squared total": (SPINS, lambda x, a: -bonds(x) + a * x.sum() ** 2 / x.size, "in sequence"),
    "two totals": (
        SPINS,
        lambda x, a: -bonds(x) + (x.sum() ** 2 + (stagger(x) * x).sum() ** 2) / x.size,
        "in sequence",
    ),
    "weighted total": (
        THREE,
        lambda x, a: bonds(x, couplings=noise) + np.cos((noise(*x.shape) * x).sum()),
        "in sequence",
    ),
    "umbrella": (SPINS, lambda x, a: -bonds(x) + (bonds(x) - x.size) ** 2 / x.size / 4, "in sequence"),
    "spread": (THREE, lambda x, a: -bonds(x) + x.size * (x.std() + a * x.var()), "in sequence"),
    "class sizes": (
        range(3),
        lambda x, a: np.sqrt(np.bincount(x.ravel(), minlength=3)).sum() + x.sum(),
        "in sequence",
    ),
    "tabulated energy": (range(3), tabulated, "in sequence"),
    "twisted": (
        range(4),
        lambda x, a: bonds(x, lambda u, v: np.cos(noise(u.size) + np.pi / 2 * (u - v))),
        None,
    ),
    "branches": (range(3), lambda x, a: bonds(x, lambda u, v: np.where(u < v, noise(u.size), 0.4)), None),
    "biased": (range(3), lambda x, a: bonds(x, lambda u, v: np.tanh(u - v + noise(u.size))), "weights"),
    "strong field": (range(3), lambda x, a: bonds(x, np.equal, noise) + 500 * (x == 0).sum(), "weights"),
    "sublattices": (SPINS, lambda x, a: by_columns(x, lambda u, v, w: u * v * w), "thresholds"),
    "short sums": (SPINS, lambda x, a: abs(hexagons(x) - 0.4).sum(), None),
    "disordered sublattices": (
        THREE,
        lambda x, a: by_columns(x, lambda u, v, w: u * (v == w), lambda shape: a * noise(*shape)),
        "weights",
    ),
    "banded matrix": (SPINS, lambda x, a: (x * np.tanh(x @ banded(x.shape[1]) + 0.3)).sum(), None),
    "rows and columns": (
        SPINS,
        lambda x, a: (
            -bonds(x) + a * abs(x.sum(1) - noise(len(x))).sum() + np.cos(x.sum(0)).sum() + abs(x.sum())
        ),
        "in sequence",
    ),
    "two totals of each row": (
        THREE,
        lambda x, a: (
            bonds(x) + np.hypot((x * shifted(x, 0, 1)).sum(1), (noise(*x.shape) * x).sum(1) + a).sum()
        ),
        "in sequence",
    ),
    "noisy sums": (
        SPINS,
        lambda x, a: np.tanh(sum(shifted(x, *step) for step in CROSS) + noise(*x.shape)).sum(),
        "weights",
    ),
    "five noisy sites": (
        THREE,
        lambda x, a: np.sin(sum(shifted(x, *step) for step in CROSS) + noise(*x.shape)).sum(),
        "weights",
    ),
    "heights in a field": (
        range(18),
        lambda x, a: (
            (bonds(x, lambda u, v: abs(u - v)) + bonds(x, np.equal) + (noise(*x.shape) * x).sum()) / 3
        ),
        "weights",
    ),
}


@ppl.model
def declared(name, lattice, latent=True):
    values, energy, _ = STENCILS[name]
    a = ppl.prior("a", ppl.Normal(0, 1)) if latent else 0.6
    ppl.factor("H", -0.5 * energy(ppl.field("x", lattice, values=values), a))
