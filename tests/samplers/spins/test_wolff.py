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
