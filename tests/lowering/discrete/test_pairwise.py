"""The pairwise form equals the density that the user wrote, and is as simple as it can be."""

import numpy as np
import pytest
from spellings import SPELLINGS, enumerated, spelt, target_of

import ppl
from ppl.plugin import pairwise
from ppl.plugin.lowlevel import address_of


def assert_same_law(form, target):
    states, exact = enumerated(target)
    rows = np.r_[np.argsort(-exact)[:20], np.random.default_rng(0).integers(len(states), size=60)]
    found = np.array([form.log_density(states[row]) for row in rows])
    np.testing.assert_allclose(found - found[0], exact[rows] - exact[rows[0]], atol=1e-10)


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    *_, layers, own_graph = SPELLINGS[name]
    model = spelt(name)
    target = target_of(model, a=0.6)
    form = pairwise(target)
    if layers is None:
        assert form is None
        return
    assert_same_law(form, target)
    assert (len(form.tables), form.graph is model.variables["x"].graph) == (layers, own_graph)
    if form.refresh:
        target.replica["a"][...] = -1.3
        form.refresh(0, address_of(form.out))
        assert_same_law(form, target)


@pytest.mark.parametrize("name", ["product", "unequal", "roll", "four rolls", "slices", "blume-capel"])
def test_equal_couplings_and_site_terms_stay_scalar(name):
    form = pairwise(target_of(spelt(name), a=0.6))
    assert form.weights.shape == (1, 1) and len(form.site) == 1


def test_a_likelihood_is_a_site_table_and_the_edges_stay_implicit():
    @ppl.model
    def hidden(image):
        mu, sigma = ppl.prior("mu", ppl.Normal(0, 2), shape=3), ppl.prior("sigma", ppl.HalfNormal(2), shape=3)
        x = ppl.field("x", ppl.Lattice(image.shape, periodic=False), values=range(3))
        ppl.energy("H", np.not_equal(*x.pairs()), beta=ppl.prior("beta", ppl.Exponential(2)))
        ppl.likelihood("y", ppl.Normal(mu[x], sigma[x]), image)

    model = hidden(np.random.default_rng(1).normal(size=(3, 2)))
    target = target_of(model, mu=[-1, 0.2, 2], sigma=[0.3, -0.2, 0.1], beta=-0.5)
    form = pairwise(target)
    assert "edges" not in vars(form.graph) and form.site.shape == (6, 3)
    assert_same_law(form, target)
