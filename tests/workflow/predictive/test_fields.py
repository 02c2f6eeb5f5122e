"""Forward draws of fields where chains mix slowly or not at all: they are right, or refused."""

import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl.samplers import FieldSampler
from ppl.workflow.predictive import fields


@ppl.model
def potts(side, q, beta, shift=0):
    beta = beta if isinstance(beta, float) else ppl.prior("beta", beta)
    u, v = ppl.field("x", ppl.Lattice((side, side), periodic=True), values=range(q)).pairs()
    ppl.energy("H", (((u + shift) % q if shift else u) != v).sum(), beta=beta)


def test_a_first_order_transition_between_the_pilots_is_refused(monkeypatch):
    monkeypatch.setattr(fields, "LONGEST_RUN", 2048)
    monkeypatch.setattr(fields, "PILOTS", 1)
    with pytest.raises(ValueError, match=r"no reliable forward draws at beta = 1\.[67]"):
        ppl.simulate(potts(24, 20, ppl.Uniform(0, 2.2)), draws=200, seed=1)


def test_two_phases_get_their_weights_at_draws_that_no_pilot_saw(monkeypatch):
    """A mean-field model with a first-order transition at strength 1, whose law is a sum over totals."""
    n, totals = 30, np.arange(31)
    well = -0.75 * np.maximum(totals - 21, 0) ** 1.5

    @ppl.model
    def model():
        strength = ppl.prior("strength", ppl.Bernoulli(0.2))
        x = ppl.field("x", ppl.Graph(n), values=(0, 1))
        ppl.energy("H", -0.75 * np.maximum(x.sum() - 21, 0) ** 1.5, beta=strength)

    monkeypatch.setattr(fields, "PILOTS", 1)
    prior = ppl.simulate(model(), draws=2000, seed=1)["prior"]
    dense = prior["x"].values[prior["strength"].values == 1].sum(1) > 25
    exact = special.softmax(stats.binom(n, 0.5).logpmf(totals) - well)[26:].sum()
    assert 0.1 < exact < 0.9 and stats.binomtest(dense.sum(), dense.size, exact).pvalue > 1e-4


def test_an_ordered_phase_that_is_not_uniform_is_found():
    """Renaming the values diagonal by diagonal gives the Potts model, with 0.15 unequal pairs a site when
    ordered and 1.3 when not. This beta is above the transition.
    """
    energies = ppl.simulate(potts(20, 20, 1.75, shift=1), draws=8, seed=1)["prior"]["H"].values
    assert (energies / 400 < 0.7).all()


def test_a_constraint_that_varies_between_draws_is_kept():
    @ppl.model
    def model():
        count = ppl.prior("count", ppl.DiscreteUniform(3, 6))
        x = ppl.field("x", ppl.Lattice((3, 3), periodic=True), values=(0, 1))
        ppl.energy("H", 0.5 * np.not_equal(*x.pairs()).sum() + np.where(x.sum() == count, 0, np.inf))

    prior = ppl.simulate(model(), draws=100, seed=1)["prior"]
    np.testing.assert_array_equal(prior["x"].values.sum((2, 3)), prior["count"].values)


def test_a_constraint_that_traps_every_start_is_refused(monkeypatch):
    @ppl.model
    def even_plaquettes():
        x = ppl.field("x", ppl.Lattice((5, 5), periodic=False))
        ppl.energy("H", np.where(x[1:, 1:] * x[1:, :-1] * x[:-1, 1:] * x[:-1, :-1] > 0, 0, np.inf))

    monkeypatch.setattr(fields, "LONGEST_RUN", 2048)
    with pytest.raises(ValueError, match="no reliable forward draws"):
        ppl.simulate(even_plaquettes(), draws=10, seed=1)


def test_a_field_that_is_only_cold_is_drawn():
    assert not ppl.simulate(potts(4, 3, 30.0), draws=10, seed=1)["prior"]["H"].values.any()


@pytest.mark.parametrize("survives", [0, 140], ids=["in a pilot", "after it"])
@pytest.mark.parametrize("beta", [0.1, ppl.Uniform(0, 0.1)], ids=["constant", "varying"])
def test_a_kernel_that_fails_is_an_error(beta, survives, monkeypatch):
    monkeypatch.setattr(fields, "PILOTS", 1)
    monkeypatch.setattr(FieldSampler, "provides", frozenset())
    monkeypatch.setattr(FieldSampler, "init", lambda _, target, x, rng: {"position": x, "left": survives})
    monkeypatch.setattr(FieldSampler, "kernel", lambda *_: fail_later)
    with pytest.raises(RuntimeError, match="did not return OK"):
        ppl.simulate(potts(3, 2, beta), draws=4000, seed=1)


def fail_later(state, target, rng):
    for i in range(target.dim):
        state.position[i] = ppl.plugin.below(rng, 2)
    state.left -= 1
    return ppl.plugin.OK if state.left > 0 else 0
