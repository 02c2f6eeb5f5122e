"""Hard constraints and frozen states: a default run is right, or says that it may not be."""

import math

import numpy as np
import pytest

import ppl

QUIET = dict(seed=1, progress=False)


def assert_mean(idata, function, exact):
    found = ppl.expectation(idata, function)
    assert np.all(abs(found.mean - exact) < 4.5 * found.mcse), (found, exact)


@pytest.mark.parametrize("as_field", [True, False])
def test_a_total_that_changes_in_threes(as_field):
    @ppl.model
    def model():
        x = ppl.field("x", 7, values=(0, 1)) if as_field else ppl.prior("x", ppl.Bernoulli(0.5), shape=7)
        ppl.factor("threes", np.where(x.sum() % 3 == 0, 0.3 * x.sum(), -np.inf))
        ppl.derived("total", x.sum())

    totals = np.array([0, 3, 6])
    weights = np.exp(0.3 * totals) * [math.comb(7, total) for total in totals]
    idata = ppl.sample(model(), init={"x": 0}, draws=30000, **QUIET)
    assert_mean(idata, "total", weights @ totals / weights.sum())


def test_a_weighted_total_with_far_apart_solutions():
    @ppl.model
    def model():  # 12 = 3 + 4 + 5 and nothing else.
        x = ppl.field("x", 4, values=(0, 1))
        ppl.energy("H", np.where(np.array([12, 3, 4, 5]) @ x == 12, 0.4 * x.sum(), np.inf))

    with pytest.warns(ppl.SamplingWarning, match="every change of one or two elements of 'x'"):
        idata = ppl.sample(model(), init={"x": [1, 0, 0, 0]}, draws=30000, **QUIET)
    assert_mean(idata, lambda d: d["x"][..., 0], 1 / (1 + math.exp(-0.8)))


def test_ice_that_cannot_leave_its_start_is_reported():
    @ppl.model
    def ice():
        arrows = ppl.prior("arrows", ppl.Bernoulli(0.5), shape=(2, 6, 6))
        ppl.prior("other", ppl.Bernoulli(0.5))
        flow = arrows[0] - np.roll(arrows[0], 1, 0) + arrows[1] - np.roll(arrows[1], 1, 1)
        ppl.factor("rule", np.where(flow == 0, 0, -np.inf))

    with pytest.warns(ppl.SamplingWarning, match="every change of one or two elements of 'arrows'"):
        ppl.sample(ice(), init={"arrows": 0}, draws=100, **QUIET)


@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
def test_a_frozen_colouring_is_reported():
    @ppl.model
    def colouring():
        u, v = ppl.field("x", ppl.Lattice((6, 6), periodic=True), values=range(3)).pairs()
        ppl.energy("H", np.where(u == v, np.inf, 0))

    with pytest.warns(ppl.SamplingWarning, match="every change of one or two elements of 'x'"):
        ppl.sample(colouring(), init={"x": np.indices((6, 6)).sum(0) % 3}, draws=100, **QUIET)


@pytest.mark.filterwarnings("error::ppl.SamplingWarning")
def test_labels_that_the_data_force_are_no_trap():
    @ppl.model
    def occupancy():
        z = ppl.prior("z", ppl.Bernoulli(0.6), shape=5)
        ppl.likelihood("y", ppl.Binomial(2, 0.4 * z), [1, 2, 1, 0, 1])

    idata = ppl.sample(occupancy(), **QUIET)
    assert_mean(idata, lambda d: d["z"][..., 3], 0.6 * 0.36 / (0.6 * 0.36 + 0.4))


@pytest.mark.parametrize("pairwise", [True, False])
def test_phases_that_differ_by_a_rotation_of_the_values(pairwise):
    @ppl.model
    def chiral():
        x = ppl.field("x", ppl.Lattice((5,), periodic=True), values=range(5))
        u, v = x.pairs()
        misfit = (v - u) % 5 != 1
        ppl.energy("H", misfit if pairwise else misfit | np.roll(misfit, 1), beta=40)

    idata = ppl.sample(chiral(), init={"x": np.arange(5)}, **QUIET)
    assert_mean(idata, lambda d: d["x"][..., 0] == 0, 0.2)


def test_tempering_names_its_path():
    @ppl.model
    def ring():
        ppl.energy("H", np.multiply(*ppl.field("x", ppl.Lattice((6,), periodic=True)).pairs()), beta=0.4)

    assert ppl.sample(ring(), ppl.samplers.Tempering("gibbs"), **QUIET).attrs["path"] == "lattice thresholds"
