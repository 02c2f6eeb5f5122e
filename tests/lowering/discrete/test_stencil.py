"""Sweeps of stencils against the model's own density, as NumPy evaluates it."""

from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest
from scipy import special, stats
from spellings import enumerated, noise, target_of
from stencils import STENCILS, declared

import ppl
from ppl.compiler import lanes, machine
from ppl.expressions.graph.node import evaluate
from ppl.lowering.discrete.stencil import blocks, weights
from ppl.native.jit import entry
from ppl.native.random import new_stream
from ppl.plugin.discrete import pairwise, stencil, sweep_stencil


@entry
def record(sweep, position, rows, rng):
    for row in range(len(rows)):
        sweep_stencil(sweep, False, rng)
        for i in range(position.size):
            rows[row, i] = position[i]


def swept(name, lattice, metropolis, count):
    target = target_of(declared(name, lattice), a=0.6)
    sweep = stencil(target, metropolis, 7 / 8)
    assert sweep is not None
    rows = np.empty((count, target.dim), np.uint8)
    record(sweep, target.position, rows, new_stream(np.random.SeedSequence(1)))
    return target, sweep, rows


def log_densities(target, states):
    replica = target.replica
    inputs = {node: np.asarray(array, float)[None] for node, array in replica.arrays.items()}
    inputs[replica.space.raw["x"]] = states.reshape(-1, *replica["x"].shape).astype(float)
    return sum(
        term.reshape(len(term), -1).sum(1) for term in evaluate(replica.density.terms, inputs, batched=True)
    )


def check_against_enumeration(name, periodic, metropolis):
    q = len(STENCILS[name][0])
    lattice = ppl.Lattice({2: (3, 4), 3: (3, 3), 4: (2, 3)}.get(q, (2, 2)), periodic=periodic)
    target, _, rows = swept(name, lattice, metropolis, 100_000)
    states, exact = enumerated(target)
    law, rows = special.softmax(exact), rows[1000:]
    visited = rows @ q ** np.arange(lattice.n)[::-1]
    assert np.isfinite(exact[visited]).all()
    rng = np.random.default_rng(0)
    for function in [np.where(law > 0, exact, 0), *np.cos(rng.normal(size=(4, lattice.n)) @ states.T / 2)]:
        means = function[visited].reshape(50, -1).mean(1)
        assert abs(means.mean() - law @ function) < 5 * stats.sem(means)


def check_one_site_laws(name, lattice, metropolis, sweeps=60):
    """Replay the sweeps a colour at a time. Each new code must follow the law that the whole density gives it."""
    target, sweep, rows = swept(name, lattice, metropolis, sweeps + 1)
    assert sweep.path == f"stencil {STENCILS[name][2]}" or not STENCILS[name][2] or metropolis
    q, order = len(STENCILS[name][0]), order_of(sweep)
    assert sorted(order) == list(range(lattice.n))
    rank, rng = np.argsort(order), np.random.default_rng(0)
    sweep_of, site = rng.integers(sweeps, size=1500), rng.integers(lattice.n, size=1500)
    before = np.where(rank < rank[site, None], rows[sweep_of + 1], rows[sweep_of])
    options = np.repeat(before[:, None], q, 1)
    options[np.arange(len(site)), :, site] = np.arange(q)
    logs = log_densities(target, options).reshape(-1, q)
    old, new = np.eye(q, dtype=bool)[rows[sweep_of, site]], np.eye(q, dtype=bool)[rows[sweep_of + 1, site]]
    law = special.softmax(logs, 1)
    if metropolis or (q > 2 and "sequence" in sweep.path):
        law = ~old * np.exp(np.minimum(logs - logs[old][:, None], 0)) * 7 / 8 / (q - 1)
        law[old] = 1 - law.sum(1)
    assert (law[new] > 0).all()
    scores = np.log(np.maximum(law, 1e-300))
    mean = (law * scores).sum(1)
    assert abs((scores[new] - mean).sum()) < 5 * np.sqrt((law * (scores - mean[:, None]) ** 2).sum())


def order_of(sweep):
    """The sites in the order of their updates: by visit, and then by lane."""
    schedule, within = sweep.schedule, np.arange(64).reshape(2, 16, 2).transpose(1, 0, 2).ravel()
    active = schedule.patterns[schedule.visits[:, 1] // schedule.patterns.shape[1]][:, within] > 0
    return (schedule.visits[:, :1] + within)[active]


@pytest.mark.parametrize("name", [*STENCILS][::2])
def test_against_enumeration(name):
    index = list(STENCILS).index(name)
    check_against_enumeration(name, periodic=index % 4 == 0, metropolis=index % 3 == 0)


LATTICES = [
    ppl.Lattice((15, 21), periodic=True),
    ppl.Lattice((6, 70), periodic=(False, True)),
    ppl.Lattice((3, 140), periodic=False, kind="triangular"),
    ppl.Lattice((16, 18), periodic=True, kind="honeycomb"),
]


@pytest.mark.slow
@pytest.mark.parametrize("metropolis", [False, True])
@pytest.mark.parametrize("name", STENCILS)
def test_every_path(name, metropolis):
    index = list(STENCILS).index(name)
    check_against_enumeration(name, (index + metropolis) % 2 == 1, metropolis)
    check_one_site_laws(name, LATTICES[(index + 2 * metropolis) % 4], metropolis)


@pytest.mark.parametrize("name", STENCILS)
def test_sums(name):
    lattice = LATTICES[list(STENCILS).index(name) % len(LATTICES)]
    target = target_of(declared(name, lattice), a=0.6)
    states = np.random.default_rng(0).integers(len(STENCILS[name][0]), size=(3, lattice.n), dtype=np.uint8)
    density, found = target.replica.density, []
    for state in states:
        target.position[:] = state
        found.append(target.replica.bind(density.total())())
    np.testing.assert_allclose(found, log_densities(target, states), rtol=1e-12)
    (by_numpy,) = target.replica.evaluate([density.summed(density.weighted_terms)])
    np.testing.assert_allclose(by_numpy, found[-1], rtol=1e-12)


def test_threads_share_the_sums_over_a_large_field_and_change_nothing():
    @ppl.model
    def model():
        u, v = ppl.field("x", ppl.Lattice((2050, 2050), periodic=False)).pairs()
        ppl.energy("H", -(u * v).sum(), beta=0.3)

    options = dict(draws=2, warmup=0, chains=1, keep=["H", "x"], seed=1, progress=False)
    one, three = (ppl.sample(model(), "gibbs", cores=cores, **options)["posterior"] for cores in (1, 3))
    x = one["x"].values[0]
    exact = -(x[:, 1:] * x[:, :-1]).sum((1, 2)) - (x[:, :, 1:] * x[:, :, :-1]).sum((1, 2))
    assert one.equals(three) and np.array_equal(one["H"].values[0], exact)


EACH_LOOK_UP = ["potts 4", "clock", "potts glass", "potts 6 glass", "tabulated energy"]


@pytest.mark.slow
@pytest.mark.parametrize("name", EACH_LOOK_UP)
def test_portable_code_gives_the_same_draws(name, monkeypatch):
    native = swept(name, LATTICES[0], False, 20)[2]
    monkeypatch.setattr(lanes, "_has", lambda feature: False)
    monkeypatch.setattr(machine, "ARM", False)
    np.testing.assert_array_equal(swept(name, LATTICES[0], False, 20)[2], native)


@pytest.mark.slow
@pytest.mark.parametrize("name", EACH_LOOK_UP)
@pytest.mark.parametrize(
    ("triple", "features"), [("x86_64-linux-gnu", "+avx2,+avx512f,+avx512bw"), ("aarch64-linux-gnu", "+neon")]
)
def test_code_for_other_processors_compiles(name, triple, features, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        other = llvm.Target.from_triple(triple).create_target_machine(features=features)
    except RuntimeError:
        pytest.skip(f"This LLVM cannot compile for {triple}.")
    texts, target = [], target_of(declared(name, LATTICES[0]))
    monkeypatch.setattr(lanes, "_has", lambda feature: feature in features.split(","))
    monkeypatch.setattr(machine, "ARM", "aarch64" in triple)
    monkeypatch.setattr(blocks, "machine_code", lambda text: texts.append(text) or mock.Mock(address=0))
    stencil(target, False, 7 / 8)
    assert texts and all("entry" in other.emit_assembly(llvm.parse_assembly(text)) for text in texts)


def test_the_bound_on_the_error_of_exp2():
    fraction, power = np.linspace(-0.5, 0.5, 10_001, dtype=np.float32), np.float32(0)
    for coefficient in np.float32(weights._EXP2[::-1]):
        power = power * fraction + coefficient
    assert abs(power / np.exp2(fraction.astype(float)) - 1).max() < weights.EXP2_ERROR / 2


def test_a_product_with_a_matrix_is_pairwise():
    distances = noise(9, 9)

    @ppl.model
    def tour():
        x = ppl.field("x", ppl.Lattice((9, 9), periodic=False), values=(0, 1))
        ppl.energy("H", ((x @ distances) * np.roll(x, 1, 0)).sum() + ((distances.T @ x) * x[::-1]).sum())

    target = target_of(tour())
    states = np.random.default_rng(0).integers(2, size=(5, 81))
    found = [pairwise(target).log_density(state) for state in states]
    np.testing.assert_allclose(np.diff(found), np.diff(log_densities(target, states)))
