"""Chains that are held in different states of equal energy are reported."""

import warnings

import numpy as np
import pytest
from run_models import ising

import ppl


def test_a_pattern_that_only_flips_whole():
    @ppl.model
    def plaquettes():
        x = ppl.field("x", ppl.Lattice((3, 3), periodic=True))
        rows = x * np.roll(x, 1, 0)
        ppl.energy("H", -rows * np.roll(rows, 1, 1), beta=4)

    with pytest.warns(ppl.SamplingWarning) as caught:
        ppl.sample(plaquettes(), seed=1, progress=False)
    assert any("] == x[0, 0])" in str(warning.message) for warning in caught)


def messages(*args, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ppl.sample(*args, seed=1, progress=False, **options)
    return " ".join(str(warning.message) for warning in caught)


@ppl.model
def frozen_pair(n=200):
    """Free spins, but for two that are bound too tightly to flip."""
    graph = ppl.Graph(n, [(101, 102)], nodes=[f"town {k}" for k in range(n)])
    x = ppl.field("x", graph)
    u, v = x.pairs()
    ppl.energy("H", -30 * (u * v).sum() - 0.1 * x.sum())


@pytest.mark.parametrize("options", [{}, {"average": ["x"]}])
def test_two_frozen_sites_among_many_are_named_by_their_labels(options):
    init = [{"x": 1}, {"x": -1}] * 2
    assert "x[town 10" in messages(frozen_pair(), "gibbs", init=init, **options)


@pytest.mark.parametrize("options", [{}, {"average": ["x"]}])
def test_a_field_frozen_in_a_shared_start_is_reported_and_a_healthy_one_is_not(options):
    assert "x never changed in chains 0, 1" in messages(ising(5.0), "gibbs", init={"x": 1}, **options)
    assert messages(ising(0.3, 32), **options) == ""


def test_an_average_is_checked_although_the_energy_is_kept():
    options = dict(init=[{"x": 1}, {"x": -1}] * 2, keep=["H"], average=["m"])
    assert "R-hat is high for m" in messages(ising(0.7, 16), "gibbs", **options)


def test_a_quench_is_not_told_to_drop_its_draws():
    found = messages(ising(0.8, 64), "gibbs", warmup=0, draws=100)
    assert "relaxation" in found and "Do not use" not in found and "ESS" not in found


def test_the_watched_elements_meet_every_column():
    @ppl.model
    def table():
        x = ppl.prior("x", ppl.Normal(np.zeros((1000, 2)), 1))
        ppl.factor("wells", np.logaddexp(30 * x[:, 1], -30 * x[:, 1]))

    assert ", 1] (" in messages(table(), keep=[], warmup=150, draws=100)


def test_whole_numbers_that_cannot_be_stored_are_reported():
    @ppl.model
    def doubling():
        ppl.derived("cells", ppl.prior("k", ppl.DiscreteUniform(0, 15)) * 2**30 * 2**30)

    assert "cells is a whole number, but" in messages(doubling())
