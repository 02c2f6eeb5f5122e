"""Every compiled move, driven on random pairwise forms, against enumeration."""

import functools
import itertools
from unittest import mock

import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl import Graph, Lattice
from ppl.engine import plan
from ppl.engine.initialize import start_chain
from ppl.lowering.density import density_of
from ppl.lowering.space import space_of
from ppl.plugin import Assigned, Pairwise, reports
from ppl.samplers import FieldSampler, Gibbs, SingleSite, Swap, SwendsenWang, Wolff
from ppl.samplers.discrete import acceptance

ISING = np.array([[[1.0, -1], [-1, 1]]])


@functools.cache
def flat_density(n, q):
    return density_of(space_of(ppl.model(lambda: ppl.field("x", n, values=range(q)))()))


@ppl.model
def written_out(form):
    x = ppl.field("x", form.graph, values=range(form.q))
    u, v = x.pairs()
    rows = np.arange(len(form.site)).reshape(x.shape) if len(form.site) > 1 else 0
    allowed = np.isfinite(form.site)
    own = ppl.constant(np.where(allowed, form.site, 0))[rows, x]
    ppl.factor("sites", own if allowed.all() else np.where(ppl.constant(allowed)[rows, x], own, -np.inf))
    ppl.factor("pairs", form.strengths[0] * form.weights[0] * ppl.constant(form.tables[0])[u, v])


class Chain:
    """A chain on a field of the right size, whose sampler is handed the form. A `stencil` needs it written out."""

    def __init__(self, sampler, form, start, seed=0, threads=1, stencil=False):
        density, seed = flat_density(form.graph.n, max(form.q, 2)), np.random.SeedSequence(seed)
        if stencil:
            density, start = density_of(space_of(written_out(form))), np.reshape(start, form.graph.shape)
        with mock.patch("ppl.plugin.pairwise", return_value=form):
            self.chain = start_chain(
                density, [Assigned(("x",), sampler)], seed, {"x": np.array(start)}, threads
            )
        self.x, self.state = self.chain.replica["x"].ravel(), self.chain.sweep.blocks[0].state
        self.path = reports([self.chain.sweep])[0]["path"]

    def run(self, sweeps, tune=False):
        draws = np.empty((sweeps, len(self.x)), np.uint8)
        self.chain.iterations = 0
        self.chain.run(sweeps, plan.Plan([], [plan.copy(self.x).along(draws)]), tune=tune, changed=True)
        return draws


def enumerate_form(form):
    n = form.graph.n
    x = np.array(list(itertools.product(range(form.q), repeat=n)))
    sites, (u, v) = np.arange(n), form.graph.edges.T
    logs = form.site[sites % len(form.site), x].sum(axis=1)
    for strength, weights, table in zip(form.strengths, form.weights, form.tables):
        logs += (strength * weights * table[x[:, u], x[:, v]]).sum(axis=1)
    if form.has_total:
        totals = form.scores[sites % len(form.scores), x].sum(axis=1)
        logs += form.penalty[totals.astype(int)] if form.counted else form.penalty[0] * totals**2
    return x, logs


def worst_error(sampler, form, sweeps=20_000, allowed=None, path=""):
    """The largest error, in standard errors, among the probabilities of values at pairs of sites."""
    states, logs = enumerate_form(form)
    logs = logs if allowed is None else np.where(allowed(states), logs, -np.inf)
    chain = Chain(sampler, form, states[logs.argmax()], stencil="stencil" in path)
    assert path in chain.path
    chain.run(200, tune=True)
    draws, law = chain.run(sweeps), special.softmax(logs)
    assert np.isfinite(logs[draws @ form.q ** np.arange(form.graph.n)[::-1]]).all()
    all_states = np.eye(form.q)[states].reshape(len(states), -1)
    exact = (all_states.T * law) @ all_states
    batches = np.eye(form.q)[draws].reshape(100, sweeps // 100, -1)
    means = batches.transpose(0, 2, 1) @ batches / batches.shape[1]
    # A rare event's batches can all be empty, so take at least the error of independent draws.
    variance = np.maximum(means.var(axis=0, ddof=1) / 100, (exact * (1 - exact) + 1 / sweeps) / sweeps)
    return np.max(np.abs(means.mean(axis=0) - exact) / np.sqrt(variance))


LIMIT = stats.t.isf(1e-3 / 2 / 30_000, 99)  # One false alarm in 1,000, over all the comparisons below.


def random_form(seed, q, layers, **total):
    rng = np.random.default_rng(seed)
    n = {2: 8, 3: 6, 4: 5}[q]
    graph = Graph(n, [rng.choice(n, 2, replace=False) for _ in range(2 * n)])
    site, tables = rng.normal(0, 0.5, (n, q)), rng.normal(0, 0.7, (layers, q, q))
    return Pairwise(
        graph, site, rng.uniform(0.4, 0.8, layers), rng.normal(size=(layers, 2 * n)), tables, **total
    )


SAMPLERS = [Gibbs(), SingleSite(), SwendsenWang(), Wolff(), FieldSampler(), Swap(conserve=False)]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize(("q", "layers"), [(2, 1), (2, 2), (3, 1), (4, 2)])
def test_random_graphs(sampler, q, layers):
    assert worst_error(sampler, random_form(10 * q + layers, q, layers)) < LIMIT


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
@pytest.mark.parametrize(
    ("graph", "q", "layers"),
    [
        (Graph(1), 2, 0),
        (Graph(3), 3, 1),
        (Lattice(1, periodic=True), 2, 1),
        (Lattice(3, periodic=True), 2, 0),
        (Lattice(3, periodic=True), 1, 1),
    ],
    ids=repr,
)
def test_degenerate_forms(sampler, graph, q, layers):
    form = Pairwise(
        graph,
        np.arange(q)[None] / 2,
        np.ones(layers),
        np.ones((layers, 1)),
        np.eye(q) * np.ones((layers, 1, 1)),
    )
    assert worst_error(sampler, form, 3000) < LIMIT


@pytest.mark.parametrize("sampler", SAMPLERS, ids=repr)
def test_256_values(sampler):
    angles = 2 * np.pi * np.arange(256) / 256
    tables = np.cos(angles[:, None] - angles)[None]
    form = Pairwise(Lattice(2, periodic=False), np.sin(angles)[None], np.ones(1), np.ones((1, 1)), tables)
    states, logs = enumerate_form(form)
    batches = Chain(sampler, form, [0, 255]).run(2000).reshape(100, -1).mean(axis=1)
    assert abs(batches.mean() - special.softmax(logs) @ states[:, 0]) < 4 * stats.sem(batches) < 15


def test_a_wrong_temperature_is_noticed():
    form = random_form(21, 2, 1)

    class Hot(Gibbs):
        def moves(self, block):
            form.strengths[:] *= 0.9
            return super().moves(block)

    assert worst_error(Hot(), form) > LIMIT


@pytest.mark.parametrize("sampler", [SwendsenWang(), Wolff(), FieldSampler()], ids=repr)
@pytest.mark.parametrize("strength", [0.9, -0.9])
def test_potts_clusters(sampler, strength):
    lattice = Lattice((2, 3), periodic=(False, True))
    form = Pairwise(lattice, np.zeros((1, 3)), np.array([strength]), np.ones((1, 1)), np.eye(3)[None])
    assert worst_error(sampler, form) < LIMIT


LATTICES = [
    Lattice((3, 3), periodic=True),
    Lattice((2, 5), periodic=True),
    Lattice((3, 4), periodic=False),
    Lattice((2, 2, 3), periodic=(True, False, True)),
    Lattice((3, 4), periodic=True, kind="triangular"),
    Lattice((3, 4), periodic=(False, True), kind="honeycomb"),
]


@pytest.mark.parametrize("lattice", LATTICES, ids=repr)
@pytest.mark.parametrize("sampler", [Gibbs(), SingleSite()], ids=repr)
def test_thresholds(lattice, sampler):
    signs = np.random.default_rng(1).choice([-1.0, 1.0], (1, lattice.n_edges))
    for weights, tables in [
        (np.ones((1, 1)), ISING),
        (signs, ISING),
        (signs, np.array([[[0.0, 0], [0, 3]]])),
    ]:
        form = Pairwise(lattice, np.array([[0.0, 0.2]]), np.array([0.2]), weights, tables)
        assert worst_error(sampler, form, 10_000, path="stencil thresholds") < LIMIT


@pytest.mark.parametrize("lattice", LATTICES[:2], ids=repr)
@pytest.mark.parametrize("q", [2, 3])
def test_weights(lattice, q):
    rng = np.random.default_rng(q)
    site, table = rng.normal(0, 0.5, (lattice.n, q)), rng.normal(size=(q, q))
    site[1, 0] = site[2, -1] = -np.inf
    form = Pairwise(
        lattice, site, np.array([0.2]), rng.normal(size=(1, lattice.n_edges)), (table + table.T)[None]
    )
    assert worst_error(Gibbs(), form, path="stencil weights") < LIMIT


@pytest.mark.parametrize("shape", [(7, 19), (64, 3), (5, 128), (131,), (4, 5, 9)])
@pytest.mark.parametrize("q", [2, 3])
def test_each_site_of_a_large_lattice_sees_its_own_neighbours(shape, q):
    """Frozen, and with ties broken by the site term, a sweep has fixed points only at local optima."""
    rng = np.random.default_rng(0)
    kinds = ["square", "triangular"][: 1 + (len(shape) == 2)]
    for periodic, kind, alike in itertools.product([False, True], kinds, [False, True]):
        lattice = Lattice(shape, periodic=periodic, kind=kind)
        weights = np.ones((1, 1)) if alike else rng.choice([-1.0, 1.0], (1, lattice.n_edges))
        form = Pairwise(lattice, 100.0 * np.arange(q)[None], np.array([1e3]), weights, np.eye(q)[None])
        x = Chain(Gibbs(), form, rng.integers(q, size=lattice.n), stencil=True).run(300)[-1]
        odds = np.tile(form.site, (lattice.n, 1))
        for own, other in (lattice.edges.T, lattice.edges.T[::-1]):
            np.add.at(odds, (own, x[other]), 1e3 * weights[0])
        np.testing.assert_array_equal(x, odds.argmax(axis=1))


def test_threads_share_a_large_lattice_and_change_nothing():
    lattice = Lattice((2049, 2049), periodic=True)
    form = Pairwise(lattice, np.zeros((1, 2)), np.array([0.2]), np.ones((1, 1)), ISING)
    one, five = (
        Chain(Gibbs(), form, np.zeros(lattice.n), threads=threads, stencil=True).run(30)[-1]
        for threads in (1, 5)
    )
    np.testing.assert_array_equal(one, five)
    picture = 2 * one.reshape(lattice.shape).astype(np.int8) - 1
    onsager = 0.2141144  # The correlation of neighbours.
    assert abs((picture * np.roll(picture, 1, 0)).mean() - onsager) < 5 / np.sqrt(lattice.n)


@pytest.mark.parametrize("disorder", [0, 1e-9])
def test_probabilities_below_sixteen_bits_are_not_rounded(disorder):
    lattice, p, sweeps = Lattice((250, 400), periodic=True), 0.4 / 65536, 1000
    weights = disorder * np.random.default_rng(0).normal(size=(1, lattice.n_edges if disorder else 1))
    form = Pairwise(lattice, np.array([[0, special.logit(p)]]), np.ones(1), weights, ISING)
    chain = Chain(Gibbs(), form, np.zeros(lattice.n), stencil=True)
    assert chain.path == ("stencil weights" if disorder else "stencil thresholds")
    count, expected = sum(np.count_nonzero(chain.run(1)) for _ in range(sweeps)), p * lattice.n * sweeps
    assert abs(count - expected) < 4 * np.sqrt(expected)


@pytest.mark.parametrize("rule", [acceptance.HEAT_BATH, acceptance.METROPOLIS, acceptance.BOND])
def test_quantiles_invert_the_probabilities(rule):
    for byte in np.flatnonzero(np.isfinite(acceptance._QUANTILES[rule])):
        assert acceptance.probability.py_func(rule, acceptance._QUANTILES[rule, byte]) == pytest.approx(
            byte / 256, abs=1e-15
        )


@pytest.mark.parametrize("sampler", [Gibbs(), SingleSite(), FieldSampler(), Swap()], ids=repr)
def test_squared_total(sampler):
    scores = np.random.default_rng(0).normal(size=(6, 3))
    assert worst_error(sampler, random_form(1, 3, 1, scores=scores, penalty=np.array([-0.3]))) < LIMIT


@pytest.mark.parametrize("q", [2, 3])
def test_fixed_total(q):
    penalty = np.where(np.arange(20) == 5, 0, -np.inf)
    form = random_form(2, q, 1, scores=np.arange(q, dtype=float)[None], penalty=penalty, counted=True)
    for sampler in (Swap(), FieldSampler()):
        assert worst_error(sampler, form) < LIMIT
    for sampler in (Gibbs(), SingleSite(), Wolff(), SwendsenWang()):
        with pytest.raises(ValueError, match="swap"):
            Chain(sampler, form, np.zeros(form.graph.n))


@pytest.mark.parametrize("neighbours", [False, True])
def test_swaps_keep_the_counts_of_the_start(neighbours):
    form = Pairwise(LATTICES[0], np.zeros((1, 2)), np.array([0.4]), np.ones((1, 1)), ISING)
    assert worst_error(Swap(neighbours), form, allowed=lambda x: x.sum(axis=1) == 4) < LIMIT


@pytest.mark.parametrize("sampler", [Gibbs(), SingleSite(), FieldSampler(), Swap(conserve=False)], ids=repr)
def test_forbidden_pairs(sampler):
    tables = np.array([[[0, 0], [0, -np.inf]]])
    form = Pairwise(LATTICES[0], np.array([[0, 0.5]]), np.ones(1), np.ones((1, 1)), tables)
    assert worst_error(sampler, form) < LIMIT


@pytest.mark.parametrize("sampler", [SingleSite(), Gibbs(), Swap()], ids=repr)
@pytest.mark.parametrize("q", [2, 3])
def test_the_reported_change_follows_outside_changes(sampler, q):
    form, rng = random_form(3, q, 1), np.random.default_rng(0)
    chain = Chain(sampler, form, np.arange(form.graph.n) % q)
    for _ in range(20):
        chain.x[:], form.strengths[:] = rng.integers(q, size=form.graph.n), rng.normal()
        before = form.log_density(chain.x)
        chain.run(1)
        assert chain.state["log_density_change"] == pytest.approx(
            form.log_density(chain.x) - before, abs=1e-12
        )
