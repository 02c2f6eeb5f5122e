"""Hard constraints and frozen states: a default run is right, or says that it may not be."""

import math
import warnings

import numpy as np
import pytest

import ppl

QUIET = dict(seed=1, progress=False)


def assert_mean(idata, function, exact):
    found = ppl.expectation(idata, function)
    assert np.all(abs(found.mean - exact) < 4.5 * found.mcse), (found, exact)


@pytest.mark.parametrize("as_field", [True, False])
@pytest.mark.filterwarnings("ignore:Constraints")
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

    with pytest.warns(ppl.SamplingWarning, match="split the states of 'x'"):
        idata = ppl.sample(model(), init={"x": [1, 0, 0, 0]}, draws=30000, **QUIET)
    assert_mean(idata, lambda d: d["x"][..., 0], 1 / (1 + math.exp(-0.8)))


def test_ice_that_cannot_leave_its_start_is_reported():
    @ppl.model
    def ice():
        arrows = ppl.prior("arrows", ppl.Bernoulli(0.5), shape=(2, 6, 6))
        ppl.prior("other", ppl.Bernoulli(0.5))
        flow = arrows[0] - np.roll(arrows[0], 1, 0) + arrows[1] - np.roll(arrows[1], 1, 1)
        ppl.factor("rule", np.where(flow == 0, 0, -np.inf))

    with pytest.warns(ppl.SamplingWarning, match="split the states of 'arrows'"):
        ppl.sample(ice(), init={"arrows": 0}, draws=100, **QUIET)


@pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
def test_a_frozen_colouring_is_reported():
    @ppl.model
    def colouring():
        u, v = ppl.field("x", ppl.Lattice((6, 6), periodic=True), values=range(3)).pairs()
        ppl.energy("H", np.where(u == v, np.inf, 0))

    with pytest.warns(ppl.SamplingWarning, match="split the states of 'x'"):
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

    assert ppl.sample(ring(), ppl.samplers.Tempering("gibbs"), **QUIET).attrs["path"] == "stencil thresholds"


def reports_classes(model, start, sampler=None):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ppl.sample(model, sampler, init={"x": start}, draws=20, warmup=20, chains=2, **QUIET)
    return any("split the states" in str(warning.message) for warning in caught)


def constrained(allowed, start, q=2):
    def model():
        x = ppl.prior("x", ppl.DiscreteUniform(0, q - 1), shape=np.shape(start))
        ppl.factor("rule", np.where(allowed(x), 0, -np.inf))

    return ppl.model(model)(), start


SPLIT = {
    "a permutation matrix beside free bits": (
        lambda x: (x[:5].sum(0) == 1) & (x[:5].sum(1) == 1),
        np.eye(7, 5),
    ),
    "a winding number": (lambda x: (x - np.roll(x, 1) + 1) % 9 < 3, np.zeros(30), 9),
    "blocks that move as one": (lambda x: x[1:, :2] == x[:-1, :2], np.zeros((6, 4))),
}
JOINED = {
    "a rare fixed count": (lambda x: x.sum() == 7, np.arange(300) < 7),
    "a fixed sum": (lambda x: x.sum() == 50, np.full(25, 2), 5),
    "the dead stay dead": (lambda x: x[:, 1:] <= x[:, :-1], np.ones((100, 8))),
    "regimes in order": (lambda x: (x[1:] >= x[:-1]) & (x[1:] <= x[:-1] + 1), np.arange(60) // 20, 3),
    "a permutation": (lambda x: np.bincount(x, minlength=8) == 1, np.arange(8), 8),
    "a knapsack": (lambda x: np.arange(1, 21) @ x <= 60, np.zeros(20)),
}


@pytest.mark.parametrize("name", [*SPLIT, *JOINED])
def test_classes_are_reported_although_the_chains_move_and_agree(name):
    assert reports_classes(*constrained(*(SPLIT | JOINED)[name])) == (name in SPLIT)


@pytest.mark.parametrize(
    "sampler", [None, "gibbs", "single-site", ppl.samplers.Swap(conserve=False)], ids=repr
)
def test_a_vacancy_that_no_site_may_take_joins_nothing(sampler):
    @ppl.model
    def model():  # Two colourings of the ring, beside two free sites.
        x = ppl.field("x", ppl.Graph(10, [(i, (i + 1) % 8) for i in range(8)]), values=range(3))
        u, v = x.pairs()
        ppl.energy("H", np.where((u == v) & (u > 0), np.inf, 0))
        ppl.energy("G", np.where(x == 0, np.inf, 0))

    assert reports_classes(model(), 1 + np.arange(10) % 2, sampler)


def test_unequal_weights_with_gaps_between_the_allowed_totals():
    @ppl.model
    def model():
        total = np.array([12, 3, 4, 5]) @ ppl.field("x", 4, values=(0, 1))
        ppl.energy("H", np.where((total == 0) | (total == 12), 0, np.inf))

    with pytest.warns(ppl.SamplingWarning, match="split the states"):
        idata = ppl.sample(model(), "gibbs", init={"x": 0}, draws=30000, **QUIET)
    assert_mean(idata, lambda d: d["x"][..., 1], 1 / 3)


@pytest.mark.parametrize(
    ("cut", "sampler", "reported"), [(0, None, True), (1, None, False), (0, "tempering", False)]
)
def test_strong_couplings_that_freeze_two_halves_apart(cut, sampler, reported):
    @ppl.model
    def model():
        x = ppl.prior("x", ppl.Bernoulli(0.5), shape=8)
        ppl.factor("ties", -40.0 * np.array([1, 1, 1, cut, 1, 1, 1]) * (x[1:] != x[:-1]))

    assert reports_classes(model(), 0, sampler) == reported


@pytest.mark.parametrize("as_field", [True, False])
def test_variables_that_flip_only_together(as_field):
    @ppl.model
    def model():
        ring = ppl.Lattice(12, periodic=True)
        x, y = (
            ppl.field(name, ring, values=(0, 1))
            if as_field
            else ppl.prior(name, ppl.Bernoulli(0.5), shape=12)
            for name in "xy"
        )
        unequal = (x != np.roll(x, 1)).sum() + (y != np.roll(y, 1)).sum() + (x != y).sum()
        ppl.factor("ties", -20.0 * unequal + x[0])

    idata = ppl.sample(model(), init={"x": 0, "y": 0}, **QUIET)
    assert_mean(idata, lambda d: d["y"][..., 5], 1 / (1 + math.exp(-1)))


def test_fields_that_a_hard_constraint_ties_together():
    @ppl.model
    def model():
        x, y = ppl.field("x", 3), ppl.field("y", 3)
        ppl.energy("H", np.where(x == y, 0.3 * x, np.inf))

    idata = ppl.sample(model(), init={"x": 1, "y": 1}, draws=4000, **QUIET)
    assert_mean(idata, lambda d: d["y"][..., 0] * d["y"][..., 1], math.tanh(0.3) ** 2)


def test_labels_of_a_prior_swap():
    @ppl.model
    def model():
        z = ppl.prior("z", ppl.DiscreteUniform(1, 3), shape=10)
        ppl.factor("ties", -30.0 * (z[1:] != z[:-1]).sum() + 0.5 * z[0])

    weights = np.exp(0.5 * np.arange(1, 4))
    assert_mean(ppl.sample(model(), init={"z": 1}, **QUIET), "z", weights @ [1, 2, 3] / weights.sum())
