"""Wolff's clusters on complete graphs, whose exact law is one integral; and their random numbers."""

import itertools

import numba
import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl.plugin.lowlevel import new_stream
from ppl.samplers.spins.exponentials import exponential_buffer, write_exponentials


def exact_square(sites, n, beta):
    """The mean of |M|^2 under exp(beta |M|^2 / 2), by the Hubbard-Stratonovich transformation."""
    field = np.linspace(0, beta * sites + 12, 20_000)[1:]
    one_site = special.iv(n / 2 - 1, field) / field ** (n / 2 - 1)
    weights = field ** (n - 1) * np.exp(-(field**2) / (2 * beta)) * one_site**sites
    return (np.average(field**2, weights=weights) - n * beta) / beta**2


# Degrees 4 and 6 have loops of their own. At the lowest temperature the clusters fill the graph, and do not lead.
@pytest.mark.parametrize(("sites", "n", "coupling"), [(5, 2, 2), (7, 3, 3), (24, 2, 2.2), (7, 2, 12)])
def test_the_magnetisation_of_a_complete_graph(sites, n, coupling):
    @ppl.model
    def model():
        graph = ppl.Graph(sites, list(itertools.combinations(range(sites), 2)))
        x = ppl.field("x", graph, values=ppl.Sphere(n))
        u, v = x.pairs()
        ppl.energy("H", -(u * v).sum(), beta=coupling / sites)
        ppl.derived("squares", x.sum(0) ** 2)

    idata = ppl.sample(model(), keep=["squares"], chains=1, draws=50_000, cores=1, seed=1)
    squares, exact = idata["posterior"]["squares"].values, exact_square(sites, n, coupling / sites)
    for draws, mean in ((squares, exact / n), (squares.sum(-1), exact)):
        assert (abs(draws.mean((0, 1)) - mean) < 4.5 * ppl.diagnostics.mcse(draws)).all()
    assert ppl.diagnostics.ess(squares).min() > 10_000  # The direction of M does not stick.


@pytest.mark.parametrize(("parts", "as_copies"), [(2, True), (2, False), (3, False)])
def test_ordered_parts_turn_independently(parts, as_copies):
    edges = np.array(list(itertools.combinations(range(20), 2)))

    @ppl.model
    def model():
        if as_copies:
            x = ppl.field("x", ppl.Graph(20, edges), values=ppl.Circle(), copies=parts)
        else:
            graph = ppl.Graph(20 * parts, np.vstack([edges + 20 * k for k in range(parts)]))
            x = ppl.field("x", graph, values=ppl.Circle())
        u, v = x.pairs()
        ppl.energy("H", -np.cos(u - v).sum(-1), beta=200)
        angles = x.reshape(parts, 20)
        ppl.derived("overlap", np.cos(angles[0] - angles[1]).mean())

    posterior = ppl.sample(model(), keep=["overlap", "H"], cores=1, seed=1)["posterior"]
    overlap = posterior["overlap"].values
    assert ppl.diagnostics.ess(overlap) > 1000
    assert np.min(ppl.diagnostics.ess(posterior["H"].values)) > 400  # Clusters alone hardly change it.
    for draws, mean in ((overlap, 0), (overlap**2, 0.5)):
        assert abs(draws.mean() - mean) < 4.5 * ppl.diagnostics.mcse(draws)


def test_the_sign_of_a_stiff_real_field_does_not_alternate():
    @ppl.model
    def model():
        x = ppl.field("x", ppl.Lattice((6, 6), periodic=True), values=ppl.Normal(0, 1))
        u, v = x.pairs()
        ppl.energy("H", ((u - v) ** 2).sum(), beta=1e6)
        ppl.derived("m", x.mean())

    idata = ppl.sample(model(), keep=["m"], chains=1, thin=2, init={"x": 0.2}, cores=1, seed=1)
    assert abs((idata["posterior"]["m"].values > 0).mean() - 0.5) < 4.5 * 0.5 / np.sqrt(1000)


def test_the_variates_are_exponential_and_independent():
    count = 400_001
    buffer = exponential_buffer(count)
    numba.njit(lambda *args: write_exponentials(*args)[0])(
        buffer, count, new_stream(np.random.SeedSequence(1))
    )
    values = buffer[0, :count]
    assert stats.kstest(values, "expon").pvalue > 1e-3
    assert all(abs(np.corrcoef(values[lag:], values[:-lag])[0, 1]) < 4.5 / count**0.5 for lag in range(1, 9))
    uniforms = np.exp(-values) * 2.0**52  # Odd whole numbers, if the logarithm is right to rounding.
    assert abs(uniforms[values > 5] % 2 - 1).max() < 0.2
