"""The sampler of continuous fields on many energies, against importance sampling by plain NumPy."""

import numpy as np
import pytest

import ppl

LATTICE = ppl.Lattice((3, 3), periodic=True)
_rng = np.random.default_rng(0)
BONDS, TWISTS, SITES = _rng.normal(size=18), _rng.uniform(-3, 3, 18), _rng.normal(size=(3, 3))
MATRIX, WAVES = _rng.normal(size=(3, 3)), _rng.normal(size=(2, 9))


def unit_vectors(n):
    def draw(rng, shape):
        points = rng.normal(size=(*shape, n))
        return points / np.linalg.norm(points, axis=-1, keepdims=True)

    return ppl.Sphere(n), draw


ANGLES = ppl.Circle(), lambda rng, shape: rng.uniform(-np.pi, np.pi, shape)
VON_MISES = ppl.VonMises(2.5, 1.5), lambda rng, shape: rng.vonmises(2.5, 1.5, shape)
NORMAL = ppl.Normal(0.2, 1), lambda rng, shape: rng.normal(0.2, 1, shape)
GAMMA = ppl.Gamma(2, 2), lambda rng, shape: rng.gamma(2, 0.5, shape)
PLANE = (
    ppl.MvNormal(np.zeros(2), cov=np.diag([1, 0.25])),
    lambda rng, shape: rng.normal(0, [1, 0.5], (*shape, 2)),
)
GRID = (-2, -1)


def xy(x, u, v):
    return -np.cos(u - v).sum(-1)


def heisenberg(x, u, v):
    return -(u * v).sum(GRID)


def plaquettes(x):
    right, down = np.roll(x, 1, -1), np.roll(x, 1, -2)
    return x - right + np.roll(right, 1, -2) - down


def flat(x):
    return x.reshape(*x.shape[:-2], 9)


# Each energy takes the field and its pairs, with or without a leading axis of samples.
QUADRATIC = {
    "XY": (ANGLES, xy),
    "cosines and sines": (ANGLES, lambda x, u, v: -(np.cos(u) * np.cos(v) + np.sin(u) * np.sin(v)).sum(-1)),
    "rolls": (ANGLES, lambda x, u, v: -sum(np.cos(x - np.roll(x, 1, axis)) for axis in GRID).sum(GRID)),
    "half angles": (ANGLES, lambda x, u, v: 2 * (np.sin((u - v) / 2) ** 2).sum(-1)),
    "fixed boundary": (
        ANGLES,
        lambda x, u, v: -np.cos(np.diff(np.concatenate([x, np.ones_like(x[..., :1])], -1))).sum(GRID),
    ),
    "random bonds and fields": (
        ANGLES,
        lambda x, u, v: (BONDS * np.cos(u - v)).sum(-1) - np.cos(x - SITES).sum(GRID),
    ),
    "gauge glass": (ANGLES, lambda x, u, v: -np.cos(u - v - TWISTS).sum(-1)),
    "von Mises sites": (VON_MISES, xy),
    "Heisenberg": (unit_vectors(3), heisenberg),
    "squared differences": (
        unit_vectors(3),
        lambda x, u, v: 0.5 * ((u - v) ** 2).sum(GRID) - x[..., 2].sum(GRID),
    ),
    "exchange matrix": (unit_vectors(3), lambda x, u, v: ((u @ MATRIX) * v).sum(GRID)),
    "Dzyaloshinskii-Moriya": (
        unit_vectors(3),
        lambda x, u, v: heisenberg(x, u, v) + (np.cross(u, v) @ MATRIX[0]).sum(-1),
    ),
    "O(5)": (unit_vectors(5), lambda x, u, v: 1.5 * heisenberg(x, u, v)),
    "free field": (NORMAL, lambda x, u, v: 0.4 * ((u - v) ** 2).sum(-1) - (SITES * x).sum(GRID)),
}
GENERAL = {
    "second harmonic": (ANGLES, lambda x, u, v: 0.5 * xy(x, u, v) - np.cos(2 * (u - v) + 0.5).sum(-1)),
    "clock field": (ANGLES, lambda x, u, v: xy(x, u, v) - 2 * np.cos(6 * x).sum(GRID)),
    "raw angles": (ANGLES, lambda x, u, v: 0.4 * abs(u - v).sum(-1) + 0.3 * x.sum(GRID)),
    "hard limit": (ANGLES, lambda x, u, v: xy(x, u, v) + np.where(np.cos(u - v) < -0.95, np.inf, 0).sum(-1)),
    "plaquettes": (ANGLES, lambda x, u, v: 0.5 * xy(x, u, v) - 2 * np.cos(plaquettes(x)).sum(GRID)),
    "totals": (
        ANGLES,
        lambda x, u, v: xy(x, u, v) + 0.4 * (np.cos(x).sum(GRID) - 1) ** 2 + abs(np.sin(x).sum(GRID)),
    ),
    "umbrella": (ANGLES, lambda x, u, v: 0.2 * (xy(x, u, v) + 5) ** 2),
    "projections": (NORMAL, lambda x, u, v: abs(flat(x) @ WAVES.T - 1).sum(-1)),
    "easy axis": (unit_vectors(3), lambda x, u, v: heisenberg(x, u, v) - 3 * (x[..., 2] ** 2).sum(GRID)),
    "nematic": (unit_vectors(3), lambda x, u, v: -3 * ((u * v).sum(-1) ** 2).sum(-1)),
    "phi^4": (NORMAL, lambda x, u, v: -0.7 * (u * v).sum(-1) + ((x**2 - 1) ** 2).sum(GRID)),
    "positive sites": (GAMMA, lambda x, u, v: ((u - v) ** 2).sum(-1)),
    "two components": (PLANE, lambda x, u, v: heisenberg(x, u, v) + 0.3 * ((x**2).sum(-1) ** 2).sum(GRID)),
    "largest site": (NORMAL, lambda x, u, v: 4 * flat(x).max(-1) + 0.2 * ((u - v) ** 2).sum(-1)),
}
CASES = QUADRATIC | GENERAL
QUICK = {
    "XY",
    "random bonds and fields",
    "exchange matrix",
    "second harmonic",
    "plaquettes",
    "totals",
    "phi^4",
}
BETA = 0.35


@ppl.model
def spins(case, beta=BETA):
    (measure, _), energy = CASES[case]
    x = ppl.field("x", LATTICE, values=measure)
    ppl.energy("H", energy(x, *x.pairs()), beta=beta)


def statistics(x, energies):
    """Of draws along the first axis: the energy, one site, and products of near and distant sites."""
    sites = x.reshape(len(x), 9, -1)
    products = [np.cos(sites[:, 0] - sites[:, k]).sum(-1) for k in (1, 4)]
    return np.stack([energies, np.sin(sites[:, 0, -1]), np.cos(sites[:, 4, 0]), *products], -1)


def errors(case, sampler, draws, samples, beta=BETA):
    """The sampler's means less the importance sampler's, in their joint standard errors; and its path."""
    (_, draw), energy = CASES[case]
    x = draw(np.random.default_rng(1), (samples, 3, 3))
    energies = energy(x, *(x.reshape(samples, 9, *x.shape[3:])[:, ends] for ends in LATTICE.edges.T))
    weights = np.exp(-BETA * energies)
    values, weights = statistics(x, np.where(weights > 0, energies, 0)), weights / weights.sum()
    exact = weights @ values
    idata = ppl.sample(spins(case, beta), sampler, chains=2, draws=draws, warmup=100, cores=1, seed=1)
    drawn = idata["posterior"]["x"].values
    found = statistics(drawn.reshape(-1, *x.shape[1:]), idata["posterior"]["H"].values.ravel()).reshape(
        2, draws, -1
    )
    variance = weights**2 @ (values - exact) ** 2 + ppl.diagnostics.mcse(found) ** 2
    return (found.mean((0, 1)) - exact) / np.sqrt(variance), idata.attrs.get("path", "")


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in CASES]
)
def test_draws_follow_the_energy(case):
    found, path = errors(case, "spins", 10_000, 100_000)
    assert abs(found).max() < 4.5
    assert path.startswith("quadratic" if case in QUADRATIC else "general")


def test_a_wrong_temperature_is_noticed():
    assert abs(errors("XY", "spins", 10_000, 100_000, beta=1.15 * BETA)[0]).max() > 4.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler", ["nuts", "tempering", ppl.samplers.Spins(cluster=False, overrelaxations=0)]
)
@pytest.mark.parametrize("case", ["random bonds and fields", "easy axis", "phi^4"])
def test_other_samplers_agree(case, sampler):
    assert abs(errors(case, sampler, 4000, 100_000)[0]).max() < 4.5
