"""The usual energies, as a user writes them, under every field sampler, against enumeration."""

import numpy as np
import pytest

import ppl
from ppl.workflow.enumeration import enumerate_states

RNG = np.random.default_rng(0)
GRID, TORUS = ppl.Lattice((3, 4), periodic=False), ppl.Lattice((3, 3), periodic=True)
TRIANGLES = ppl.Lattice((2, 3), periodic=False, kind="triangular")
GRAPH = ppl.Graph(8, [RNG.choice(8, 2, replace=False) for _ in range(14)], weights=RNG.normal(size=14))
SIGNS, Q = RNG.choice([-1.0, 1.0], GRID.n_edges), RNG.normal(size=(8, 8))

# Each has its graph, its values, its energy, and the path that the heat bath should take.
ENERGIES = {
    "field": (GRID, (-1, 1), lambda x, u, v: -(u * v).sum() - 0.3 * x.sum(), "stencil thresholds"),
    "lattice gas": (GRID, (0, 1), lambda x, u, v: -3 * (u * v).sum() + 4 * x.sum(), "stencil thresholds"),
    "glass": (GRID, (-1, 1), lambda x, u, v: -(SIGNS * u * v).sum(), "stencil thresholds"),
    "potts": (TORUS, range(3), lambda x, u, v: 2 * (u != v).sum(), "stencil"),
    "clock": (TRIANGLES, range(5), lambda x, u, v: -np.cos(0.4 * np.pi * (u - v)).sum(), "stencil"),
    "blume-capel": (TORUS, (-1, 0, 1), lambda x, u, v: (x**2).sum() - (u * v).sum(), "stencil"),
    "qubo": (8, (0, 1), lambda x, u, v: x @ Q @ x, "binary graph"),
    "graph potts": (GRAPH, range(3), lambda x, u, v: (GRAPH.weights * (u == v)).sum(), "pairwise graph"),
}


@ppl.model
def declared(graph, values, energy):
    x = ppl.field("x", graph, values=values)
    u, v = (None, None) if isinstance(graph, int) else x.pairs()
    ppl.energy("H", energy(x, u, v), beta=0.4)
    ppl.derived("m", x.mean())


def check(model, sampler, **options):
    idata = ppl.sample(model, sampler, draws=3000, seed=2, progress=False, **options)
    exact = enumerate_states(model)
    for name in ("H", "m"):
        estimate = ppl.expectation(idata, name)
        assert abs(estimate.mean - exact.expectation(name)) <= 4.5 * estimate.mcse + 1e-12
    return str(idata.attrs)


@pytest.mark.parametrize("sampler", ["gibbs", "single-site", "swendsen-wang", "wolff", None])
@pytest.mark.parametrize("name", ENERGIES)
def test_pairwise_energies(name, sampler):
    *arguments, path = ENERGIES[name]
    settings = check(declared(*arguments), sampler)
    assert sampler != "gibbs" or path in settings


@pytest.mark.parametrize("sampler", ["gibbs", "swap", None])
def test_penalised_total(sampler):
    check(declared(GRAPH, (-1, 1), lambda x, u, v: (u != v).sum() + 0.5 * (x.sum() - 1) ** 2), sampler)


@pytest.mark.parametrize("sampler", ["swap", None])
def test_fixed_total(sampler):
    @ppl.model
    def balanced():
        x = ppl.field("x", GRID)
        u, v = x.pairs()
        ppl.energy("H", -(u * v).sum(), beta=0.4)
        ppl.factor("fixed", np.where(x.sum() == 2, 0, -np.inf))
        ppl.derived("m", x[0].mean())

    check(balanced(), sampler)
    with pytest.raises(ValueError, match="swap"):
        ppl.sample(balanced(), "gibbs")


@pytest.mark.parametrize("sampler", ["gibbs", "single-site", None])
def test_plaquettes(sampler):
    def energy(x, u, v):
        return -(x[1:, 1:] * x[1:, :-1] * x[:-1, 1:] * x[:-1, :-1]).sum() - 0.5 * x.sum()

    assert "stencil thresholds" in check(declared(GRID, (-1, 1), energy), sampler)


def test_an_energy_that_ignores_edge_weights_is_pointed_out(recwarn):
    @ppl.model
    def magnet(graph, couplings):
        u, v = ppl.field("x", graph).pairs()
        ppl.energy("H", -(couplings * u * v).sum())

    graph = ppl.Graph(3, [(0, 1), (1, 2)], weights=[1, -2])
    assert magnet(graph, graph.weights).log_density({"x": 1}) == -1
    assert magnet(ppl.Graph(graph.n, graph.edges), 1).log_density({"x": 1}) == 2
    assert not recwarn
    with pytest.warns(UserWarning, match="energy 'H' does not use them"):
        magnet(graph, 1)
