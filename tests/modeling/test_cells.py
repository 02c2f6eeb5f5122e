"""Lattices with a unit cell, further neighbours, and two-point functions."""

import itertools
import pickle

import numpy as np
import pytest

import ppl


def adjacency(lattice):
    matrix = np.zeros((lattice.n, lattice.n))
    np.add.at(matrix, tuple(lattice.edges.T), 1)
    return matrix + matrix.T


# Closed walks of 2, 3 and 4 steps from a site, on average: the moments of each lattice's density of states.
@pytest.mark.parametrize(
    ("kind", "ndim", "walks"),
    [
        ("kagome", 2, (4, 4, 28)),
        ("lieb", 2, (8 / 3, 0, 40 / 3)),
        ("bcc", 3, (8, 0, 216)),
        ("fcc", 3, (12, 48, 540)),
        ("diamond", 3, (4, 0, 28)),
        ("pyrochlore", 3, (6, 12, 78)),
    ],
)
def test_named_cells_have_their_closed_walks(kind, ndim, walks):
    lattice = ppl.Lattice((5,) * ndim, periodic=True, kind=kind)
    spectrum = np.linalg.eigvalsh(adjacency(lattice))
    np.testing.assert_allclose([(spectrum**k).mean() for k in (2, 3, 4)], walks, atol=1e-8)
    assert lattice.n_edges == len(lattice.edges)
    assert pickle.loads(pickle.dumps(lattice)) == lattice == eval(repr(lattice), vars(ppl))


@pytest.mark.parametrize("periodic", [(True, False), (False, False), (True, True)])
def test_bonds_join_the_sites_that_they_name(periodic):
    bonds, sides = [(0, 1, (0, 0)), (1, 2, (0, 0)), (2, 0, (-2, 1)), (1, 1, (1, -1)), (0, 2, (0, 5))], (3, 4)
    lattice = ppl.Lattice(sides, periodic=periodic, bonds=bonds)
    sites, expected = np.arange(36).reshape(3, 4, 3), []
    for (a, b, offset), cell in itertools.product(bonds, np.ndindex(sides)):
        other = np.add(cell, offset)
        if ((other % sides == other) | periodic).all():
            expected.append([sites[cell][a], sites[tuple(other % sides)][b]])
    assert sorted(lattice.edges.tolist()) == sorted(expected)


@pytest.mark.parametrize(
    ("kind", "offsets", "message"),
    [
        ("square", (1, 1), "2 integers"),
        ("square", [(0.5, 1)], "2 integers"),
        ("square", [(0, 0)], "itself"),
        ("square", [(4, 0)], "all the way round"),
        ("square", [(1, 1), (-1, -1)], "twice"),
        ("square", [], "list of bonds"),
        ("kagome", [(1, 0)], "does not say which"),
        ("kagome", [(0, 3, (1, 0))], "sites 0 to 2"),
    ],
)
def test_bad_offsets_are_refused(kind, offsets, message):
    with pytest.raises(ValueError, match=message):
        ppl.Lattice((4, 4), periodic=True, kind=kind).with_bonds(offsets)


@pytest.mark.parametrize(
    ("kind", "sides", "offsets"),
    [("kagome", (2, 2), [(0, 1, (1, 1))]), ("square", (3, 4), [(1, -1), (0, 2)])],
)
def test_further_neighbours_follow_enumeration(kind, sides, offsets):
    lattice = ppl.Lattice(sides, periodic=(True, False), kind=kind)

    @ppl.model
    def model():
        x = ppl.field("x", lattice)
        (u, v), (a, b) = x.pairs(), x.pairs(offsets=offsets)
        ppl.energy("H", -(u * v).sum() + 0.7 * (a * b).sum(), beta=0.4)
        ppl.derived("S", ppl.structure_factor(x))

    states = np.array(list(itertools.product((-1, 1), repeat=12)))
    near, far = (states[:, g.edges].prod(2).sum(1) for g in (lattice, lattice.with_bonds(offsets)))
    energies = 0.7 * far - near
    idata = ppl.sample(model(), chains=2, cores=1, seed=1)
    found = ppl.expectation(idata, "H")
    assert abs(found.mean - np.average(energies, weights=np.exp(-0.4 * energies))) < 4 * found.mcse
    np.testing.assert_allclose(idata["posterior"]["S"].values.mean((2, 3)), 1)  # Parseval's identity.


@pytest.mark.parametrize("periodic", [True, (False, True)])
def test_two_point_functions_equal_their_sums(periodic):
    lattice = ppl.Lattice((3, 4), periodic=periodic, kind="kagome")
    x = np.random.default_rng(0).normal(size=(3, 4, 3, 2))
    correlation, spectrum = ppl.correlation(x, lattice), ppl.structure_factor(x, lattice)
    for i, j in np.ndindex(3, 4):
        products = (x * np.roll(x, (-i, -j), (0, 1))).sum(-1)
        assert correlation[i, j] == pytest.approx(products[: 3 if periodic is True else 3 - i].mean())
        wave = np.exp(-2j * np.pi * np.add.outer(i * np.arange(3) / 3, j * np.arange(4) / 4))
        assert spectrum[i, j] == pytest.approx((abs(np.tensordot(wave, x)) ** 2).sum() / 36)


@pytest.mark.parametrize("values", [ppl.Normal(0, 1), ppl.Sphere(3)])
@pytest.mark.parametrize("periodic", [True, False, (True, False)])
@pytest.mark.parametrize(
    ("kind", "offsets"),
    [("triangular", None), ("honeycomb", None), ("kagome", None), ("square", [(-1, 2), (0, 7), (3, -1)])],
)
def test_pairs_of_continuous_spins_follow_the_edges(values, periodic, kind, offsets):
    lattice = ppl.Lattice((4, 6), periodic=periodic, kind=kind)
    model = ppl.model(
        lambda: ppl.derived("ends", np.stack(ppl.field("x", lattice, values=values).pairs(offsets), 1))
    )
    prior = ppl.simulate(model(), draws=1, seed=1)["prior"]
    edges = (lattice.with_bonds(offsets) if offsets else lattice).edges
    np.testing.assert_array_equal(
        prior["ends"][0, 0], prior["x"].values.reshape(lattice.n, *values.shape)[edges]
    )
