"""Sums from counts and slices equal the sums that the user wrote."""

import numpy as np
import pytest
from spellings import SPELLINGS, enumerated, noise, spelt, target_of

import ppl
from ppl.compiler.program import Program
from ppl.expressions.graph.node import walk
from ppl.lowering.discrete.count_statistics import with_counts
from ppl.lowering.discrete.stencil.sums import StencilSums

GRAPHS = [
    ppl.Lattice((9, 15), periodic=True),
    ppl.Lattice((70, 2), periodic=(False, True)),
    ppl.Lattice((1, 130), periodic=False),
    ppl.Lattice((4, 5, 6), periodic=(True, False, True)),
    ppl.Lattice((11, 13), periodic=True, kind="triangular"),
    ppl.Lattice((12, 14), periodic=(True, False), kind="honeycomb"),
    ppl.Graph(150, [(k, k + 1) for k in range(149)] + [(k, k * k % 7) for k in range(7, 150)] + [(3, 4)]),
]


def assert_tallies_agree(target, nodes):
    replica, rng = target.replica, np.random.default_rng(0)
    cheap = with_counts(replica.space, nodes)
    context = replica.bind(Program(outputs=cheap))
    for _ in range(3):
        target.position[:] = rng.integers(target.parts[0].bounds[1] + 1, size=target.dim)
        context()
        np.testing.assert_allclose(context.outputs, replica.evaluate(nodes), atol=1e-10)
        np.testing.assert_allclose(context.outputs, replica.evaluate(cheap), atol=1e-10)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    target = target_of(spelt(name), a=0.6)
    assert_tallies_agree(target, [ppl.Tensor(target.replica.space.user_terms["H"]).sum().node])
    states, exact = enumerated(target)
    rows = np.argsort(-exact)[[0, 5, 11, 17, 30]]
    found = np.array([target.log_density(states[row]) for row in rows])
    np.testing.assert_allclose(found - found[0], exact[rows] - exact[rows[0]], atol=1e-10)


@pytest.mark.parametrize("values", [(-1, 1), (0, 1, 3)])
@pytest.mark.parametrize("graph", GRAPHS, ids=repr)
def test_graphs(graph, values):
    @ppl.model
    def sums():
        x = ppl.field("x", graph, values=values)
        u, v = x.pairs()
        couplings = noise(graph.n_edges)
        arrays = [x, x == 1, u != v, u * v, v < u, v, couplings * u * v, np.cos(u - 2 * v), x * np.roll(x, 1)]
        arrays += [
            np.sign(couplings) * u * v,
            np.round(np.tanh(couplings)) * (u != v),
            (couplings > 0) * (v < u),
        ]
        for k, array in enumerate(arrays):
            ppl.derived(f"sum{k}", array.sum())

    target = target_of(sums())
    assert_tallies_agree(target, [target.replica.space.recorded(f"sum{k}") for k in range(12)])


def test_recording_shares_two_counts_and_builds_no_list_of_edges():
    """That saves memory on large lattices. A result's record of a small field's inputs does list its edges."""
    lattice = ppl.Lattice((120, 150), periodic=True)

    @ppl.model
    def ising():
        x = ppl.field("x", lattice)
        ppl.energy("H", -np.multiply(*x.pairs()) - 0.1 * x.mean(), beta=0.4)
        ppl.derived("m", x.mean())

    model = ising()
    space = target_of(model).replica.space
    nodes = with_counts(space, [space.recorded("H"), space.recorded("m"), space.user_terms["H"]])
    assert sum(isinstance(node.op, StencilSums) for node in walk(nodes)) == 2
    ppl.sample(model, "gibbs", draws=5, warmup=0, chains=1, progress=False)
    assert "edges" not in vars(lattice)
