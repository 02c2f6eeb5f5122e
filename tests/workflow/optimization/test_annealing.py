"""Annealing's default schedule on penalty models, `stop_at`, traces, and dimod's models."""

import itertools

import numpy as np
import pytest

import ppl


@ppl.model
def assignment(costs, penalty):
    x = ppl.field("x", costs.size, values=(0, 1)).reshape(costs.shape)
    broken = ((x.sum(0) - 1) ** 2).sum() + ((x.sum(1) - 1) ** 2).sum()
    ppl.energy("H", (costs * x).sum() + penalty * broken)


@ppl.model
def glass(beta=1.0, field=0.0):
    x = ppl.field("x", ppl.Lattice((8, 8), periodic=True))
    u, v = x.pairs()
    ppl.energy("H", (np.random.default_rng(0).normal(size=128) * u * v).sum(), beta=beta)
    if field:
        ppl.factor("pull", field * x.sum())


def test_the_schedule_follows_the_penalty_and_not_the_size():
    """A valid assignment cannot change without paying twice the penalty, so it freezes at a beta of a few."""
    best = ppl.anneal(assignment(np.random.default_rng(0).random((16, 16)), 1.0), restarts=2, cores=1, seed=1)
    x = best.values["x"].reshape(16, 16)
    assert (x.sum(0) == 1).all() and (x.sum(1) == 1).all()
    assert np.mean((best.schedule > 1.5) & (best.schedule < 10)) > 0.6


@ppl.model
def knapsack(worths, weights, capacity, as_matrix):
    """Slack bits fill what the items leave of a capacity that is one less than a power of two."""
    slack = 2 ** np.arange(capacity.bit_length())
    sizes, worths = np.append(weights, slack), np.append(worths, 0 * slack)
    x = ppl.field("x", len(sizes), values=(0, 1))
    square = x @ np.outer(sizes, sizes) @ x - 2 * capacity * (sizes @ x) + capacity**2
    ppl.energy("H", 30 * (square if as_matrix else (sizes @ x - capacity) ** 2) - worths @ x)


@pytest.mark.parametrize("as_matrix", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_a_knapsack_with_slack_bits(seed, as_matrix):
    rng, choices = np.random.default_rng(seed), np.array(list(itertools.product((0, 1), repeat=15)))
    worths, weights = rng.integers(1, 30, 15), rng.integers(1, 20, 15)
    optimum = (choices @ worths)[choices @ weights <= 63].max()
    model = knapsack(worths, weights, 63, as_matrix)
    assert ppl.anneal(model, cores=1, seed=seed).values["H"] == pytest.approx(-optimum)
    stopped = ppl.anneal(model, stop_at=-optimum, cores=1, seed=seed)
    assert stopped.values["H"] == pytest.approx(-optimum) and len(stopped.restarts) < 8


@pytest.mark.parametrize("limit", ["hard", "linear penalty", "squared penalty"])
@pytest.mark.parametrize("most", [1, 2])
def test_a_knapsack_whose_limit_is_an_inequality(limit, most):
    rng = np.random.default_rng(0)
    weights = rng.integers(10, 100, 20)
    worths, capacity = weights + rng.integers(0, 30, 20), weights.sum() // 2
    optima = np.zeros(capacity + 1)  # For each capacity, by dynamic programming.
    for weight, worth in zip(weights.repeat(most), worths.repeat(most)):
        optima[weight:] = np.maximum(optima[weight:], optima[:-weight] + worth)

    @ppl.model
    def packing():
        x = ppl.field("x", len(weights), values=range(most + 1))
        ppl.energy("H", -(x @ worths))
        excess = np.maximum(x @ weights - capacity, 0)
        if limit == "hard":
            ppl.factor("limit", np.where(excess > 0, -np.inf, 0))
        else:
            ppl.factor("limit", -100 * (excess if limit == "linear penalty" else excess**2))

    worth = -ppl.anneal(packing(), cores=1, seed=1).values["H"]
    assert 0.995 * optima[-1] <= worth <= optima[-1]  # Single changes alone end about 2% short.


def test_numbers_are_shared_equally_among_three():
    parts = np.random.default_rng(0).integers(1, 1000, (3, 8))
    numbers = np.append(parts, 8000 - parts.sum(1))

    @ppl.model
    def partition():
        x = ppl.field("x", len(numbers), values=range(3))
        ppl.energy("H", sum((numbers @ (x == k) - 8000) ** 2 for k in range(3)))

    assert ppl.anneal(partition(), cores=1, seed=1).values["H"] == 0


def test_each_restart_has_its_trace():
    best = ppl.anneal(glass(2.0), sweeps=300, restarts=3, cores=1, seed=1)
    assert best.path and all(restart.path == best.path for restart in best.restarts)
    for restart in best.restarts:
        assert restart.trace.shape == restart.schedule.shape == (300,)
        assert restart.trace.max() == pytest.approx(-2 * restart.values["H"])
    long = ppl.anneal(glass(), schedule=(0.1, 4), sweeps=2500, restarts=1, cores=1, seed=1)
    assert len(long.trace) == 833 and long.schedule[-1] == pytest.approx(4, rel=0.01)


@pytest.mark.parametrize("model", [glass(2.0), glass(field=0.01)], ids=["alone", "with a factor"])
def test_stop_at_ends_the_search_at_the_first_success(model):
    options = dict(sweeps=30, restarts=200, seed=1)
    every = ppl.anneal(model, cores=1, **options)
    energies = np.array([restart.values["H"] for restart in every.restarts])
    goal = np.quantile(energies, 0.05, method="lower")
    for cores in (1, 2):
        stopped = ppl.anneal(model, stop_at=goal, cores=cores, **options)
        found = [restart.values["H"] for restart in stopped.restarts]
        assert found[:-1] == list(energies[: np.argmax(energies <= goal)]) and found[-1] <= goal + 1e-9
        assert stopped.values["H"] == found[-1] and len(stopped.trace) < 30
    assert len(ppl.anneal(model, stop_at=1e3, cores=1, **options).trace) == 0
    assert len(ppl.anneal(model, stop_at=-1e3, cores=1, **options).restarts) == 200


def test_stop_at_needs_one_energy_to_lower():
    with pytest.raises(ValueError, match="positive number"):
        ppl.anneal(glass(-1.0), stop_at=0)
    with pytest.raises(ValueError, match="finite number"):
        ppl.anneal(glass(), stop_at="low")
    with pytest.raises(ValueError, match="it has none"):
        ppl.anneal(ppl.model(lambda: ppl.prior("x", ppl.Normal(0, 1)))(), stop_at=0)


@pytest.mark.parametrize("vartype", ["SPIN", "BINARY"])
def test_a_dimod_model(vartype):
    dimod, rng, labels = pytest.importorskip("dimod"), np.random.default_rng(0), ["b", 3, ("a", 1), 0, "z", 1]
    couplings = {pair: rng.normal() for pair in itertools.combinations(labels, 2)}
    bqm = dimod.BQM({label: rng.normal() for label in labels}, couplings, 2.5, vartype)
    best = ppl.anneal(bqm, sweeps=100, cores=1, seed=1)
    assert best.values["H"] == pytest.approx(dimod.ExactSolver().sample(bqm).first.energy)
    assert best.values["H"] == pytest.approx(bqm.energy(dict(zip(bqm.variables, best.values["x"]))))
    uncoupled = ppl.anneal(dimod.BQM({"a": 1, "b": -1}, {}, 0, vartype), sweeps=20, cores=1, seed=1)
    assert uncoupled.values["x"].tolist() == [min(bqm.vartype.value), 1]
    with pytest.raises(TypeError, match="cqm_to_bqm"):
        ppl.anneal(dimod.ConstrainedQuadraticModel())


@pytest.mark.parametrize("couplings", [{}, {("a", "b"): 0}])
@pytest.mark.parametrize("offset", [0, 2.5])
def test_a_dimod_model_without_biases(couplings, offset):
    bqm = pytest.importorskip("dimod").BQM({"a": 0, "b": 0}, couplings, offset, "BINARY")
    assert ppl.anneal(bqm, sweeps=20, cores=1, seed=1).values["H"] == offset
