"""Small fields with an energy in many spellings, and their exact laws."""

import itertools

import numpy as np
from scipy import sparse

import ppl
from ppl.engine.target import Target
from ppl.expressions.graph.node import evaluate
from ppl.lowering.density import density_of
from ppl.lowering.replica import Replica
from ppl.lowering.space import space_of

TORUS = ppl.Lattice((3, 3), periodic=True)
FREE = ppl.Lattice((2, 4), periodic=False)
RING = ppl.Graph(7, [(k, (k + 1) % 7) for k in range(7)] + [(4, 0), (0, 1)])
THREE = (-1, 0, 1)


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def on_pairs(function):
    return lambda x, a: function(*x.pairs(), a)


def rolls(x):
    return [np.roll(x, shift, axis) for shift in (1, -1) for axis in (0, 1)]


# name: (graph, values, the energy from the field and a latent scalar, the form's layers or None, own graph)
SPELLINGS = {
    "product": (TORUS, (-1, 1), on_pairs(lambda u, v, a: -u * v), 1, True),
    "unequal": (FREE, (0, 1, 2), on_pairs(lambda u, v, a: u != v), 1, True),
    "squared difference": (FREE, (0.5, 1, 3), on_pairs(lambda u, v, a: a * (u - v) ** 2 / 4), 1, True),
    "clock": (RING, range(3), on_pairs(lambda u, v, a: -np.cos(2 * np.pi * (u - v) / 3)), 1, True),
    "chiral": (RING, range(3), on_pairs(lambda u, v, a: np.cos(v - u - 0.4)), 1, True),
    "blume-capel": (FREE, THREE, lambda x, a: a * (x**2).sum() - np.multiply(*x.pairs()).sum(), 1, True),
    "biquadratic": (FREE, THREE, on_pairs(lambda u, v, a: u * v - 0.3 * u**2 * v**2), 1, True),
    "two couplings": (FREE, THREE, on_pairs(lambda u, v, a: u * v + a * (u == v)), 2, True),
    "glass": (TORUS, (-1, 1), on_pairs(lambda u, v, a: noise(18) * u * v * a), 1, True),
    "data inside": (TORUS, (0, 1), on_pairs(lambda u, v, a: np.cos(u - 2 * v - noise(18))), 1, True),
    "bond kinds": (RING, range(3), on_pairs(lambda u, v, a: np.where(noise(9) > 0, u == v, u < v)), 2, True),
    "latent branch": (RING, range(3), on_pairs(lambda u, v, a: np.where(u == v, a, 0.0)), 1, True),
    "centred": (RING, (0, 1), on_pairs(lambda u, v, a: (u - a) * (v - a)), 1, True),
    "table": (RING, range(3), on_pairs(lambda u, v, a: ppl.constant(noise(3, 3))[u, v]), 1, True),
    "hard core": (TORUS, (0, 1), on_pairs(lambda u, v, a: np.where(u + v > 1, np.inf, -0.2 * u)), 1, True),
    "roll": (TORUS, (-1, 1), lambda x, a: -x * (np.roll(x, 1, 0) + np.roll(x, -1, 1)), 1, True),
    "four rolls": (TORUS, (0, 1), lambda x, a: a * x * sum(rolls(x)) / 2, 1, True),
    "roll off the graph": (FREE, range(3), lambda x, a: x > np.roll(x, 1, 1), 2, False),
    "slices": (FREE, range(3), lambda x, a: (x[1:] != x[:-1]).sum() + (np.diff(x) != 0).sum(), 1, True),
    "joined": (TORUS, (-1, 1), lambda x, a: x != np.concatenate([x[:, 1:], x[:, :1]], 1), 1, True),
    "scalars": (5, (-1, 1), lambda x, a: sum(x[k] * x[k - 2] * k / 3 + a * x[k] for k in range(5)), 1, False),
    "dense": (8, (0, 1), lambda x, a: x @ noise(8, 8) @ x, 1, False),
    "short dense": (4, THREE, lambda x, a: x @ (noise(4, 4) @ x) / 2, 1, False),
    "sparse": (
        8,
        (-1, 1),
        lambda x, a: x @ (ppl.constant(sparse.csr_array(noise(8, 8).round())) @ x),
        1,
        False,
    ),
    "residuals": (8, (0, 1), lambda x, a: (noise(3, 8) @ x - a) ** 2 / 5, 1, False),
    "one-hot": (TORUS, (0, 1), lambda x, a: (x.sum(0) - 1) ** 2 + (x.sum(1) - 1) ** 2, 1, True),
    "squared total": (8, (-1, 1), lambda x, a: a * (x.mean() - 0.3) ** 2, 0, True),
    "partition": (8, (-1, 1), lambda x, a: (noise(8) @ x - a) ** 2 / 4, 0, True),
    "function of a total": (
        FREE,
        THREE,
        lambda x, a: abs(x.sum() - a) + np.not_equal(*x.pairs()).sum(),
        1,
        True,
    ),
    "two totals": (7, THREE, lambda x, a: x.sum() ** 2 / 4 + (x @ noise(7)) ** 2 / 4, 1, False),
    "site terms": (FREE, range(3), lambda x, a: np.log1p((noise(2, 4) - a * x) ** 2), 0, True),
    "one site, many times": (7, range(3), lambda x, a: np.sin(x[0] * noise(7)), 0, True),
    "some sites": (RING, range(3), lambda x, a: np.exp(a * x[[0, 0, 5]]) * noise(3), 0, True),
    "plaquettes": (
        TORUS,
        (-1, 1),
        lambda x, a: x * rolls(x)[0] * rolls(x)[1] * rolls(rolls(x)[0])[1],
        None,
        0,
    ),
    "latent table": (RING, range(3), on_pairs(lambda u, v, a: np.cos(u - v - a)), None, 0),
    "function of an energy": (RING, (-1, 1), on_pairs(lambda u, v, a: (u * v).sum() ** 2 / 9), None, 0),
    "function of rows": (
        TORUS,
        (0, 1),
        lambda x, a: np.sqrt(x.sum(0)) + np.cos(noise(3, 9) @ x.ravel()),
        None,
        0,
    ),
    "class sizes": (7, range(3), lambda x, a: np.sqrt(np.bincount(x, minlength=3)), None, 0),
    "running sum": (8, (-1, 1), lambda x, a: abs(np.cumsum(x)) / 3, None, 0),
    "pointers": (4, range(4), lambda x, a: x[x] * noise(4), None, 0),
    "spread": (7, THREE, lambda x, a: 3 * x.std(), None, 0),
}


def spelt(name):
    """The model. Its latent scalar is in a factor, so no normaliser depends on it."""
    graph, values, energy, *_ = SPELLINGS[name]

    @ppl.model
    def model():
        a = ppl.prior("a", ppl.Normal(0, 1))
        x = ppl.field("x", graph, values=values)
        ppl.factor("H", -0.7 * energy(x, a))

    return model()


def target_of(model, names=("x",), **values):
    replica = Replica(density_of(space_of(model)), names)
    for name, value in values.items():
        replica[name][...] = value
    return Target(replica, tuple(names), ppl.Sampler())


def enumerated(target):
    """Every position of a discrete block, and its log-density by NumPy, on the model as it was written."""
    ranges = [
        range(int(p.bounds[0]), int(p.bounds[1]) + 1) for p in target.parts for _ in np.ndindex(p.shape)
    ]
    states = np.array(list(itertools.product(*ranges)))
    space = target.replica.space
    inputs = {node: np.asarray(array, float)[None] for node, array in target.replica.arrays.items()}
    inputs |= {space.raw[p.name]: states[:, p.slice].reshape(-1, *p.shape) * 1.0 for p in target.parts}
    terms = evaluate(target.replica.density.terms, inputs, batched=True)
    return states, sum(term.reshape(len(term), -1).sum(1) for term in terms) + np.zeros(len(states))
