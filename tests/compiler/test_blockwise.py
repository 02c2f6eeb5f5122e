"""Sums made block by block have the values of the plain ones."""

import numpy as np
import pytest

import ppl
from ppl.compiler.blockwise import summed_by_blocks
from ppl.expressions.graph.movement import Accumulate
from ppl.expressions.graph.node import evaluate, walk


@pytest.mark.parametrize("shape", [(17, 19), (7, 6, 9), (300,)])
@pytest.mark.parametrize("periodic", [True, False])
def test_a_sum_over_pairs_copies_none_of_them(shape, periodic):
    rng, lattice = np.random.default_rng(0), ppl.Lattice(shape, periodic=periodic)
    couplings, values = rng.normal(size=lattice.n_edges), rng.normal(size=shape)

    @ppl.model
    def spins():
        x = ppl.field("x", lattice, values=ppl.Normal(0, 1))
        u, v = x.pairs()
        ppl.energy("H", (couplings * np.sin(u - 2 * v) * x.mean()).sum())

    variables = spins().variables
    (total,) = summed_by_blocks([variables["H"].node])
    u, v = values.ravel()[np.transpose(lattice.edges)]
    expected = (couplings * np.sin(u - 2 * v) * values.mean()).sum()
    assert evaluate([total], {variables["x"].node: values})[0] == pytest.approx(expected, rel=1e-10)
    assert not any(isinstance(node.op, Accumulate) and node.size == len(u) for node in walk([total]))


@pytest.mark.parametrize("axes", [(0, 1), (0,), (0, 2), (1, 2)])
def test_stacked_arrays_are_summed_one_by_one(axes):
    values = np.random.default_rng(0).normal(size=(2, 150))

    @ppl.model
    def spins():
        x = ppl.field("x", ppl.Lattice(values.shape, periodic=True), values=ppl.Circle())
        ppl.derived("M", x.components().sum(axes))

    variables = spins().variables
    (total,) = summed_by_blocks([variables["M"].node])
    expected = np.stack([np.cos(values), np.sin(values)], -1).sum(axes)
    np.testing.assert_allclose(evaluate([total], {variables["x"].node: values})[0], expected, atol=1e-10)
    assert any(node.size == 2 * values.size for node in walk([total])) == (axes != (0, 1))
