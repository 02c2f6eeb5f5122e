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
