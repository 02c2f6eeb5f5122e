"""Sweeps of stencils against the model's own density, as NumPy evaluates it."""

import itertools
from unittest import mock

import llvmlite.binding as llvm
import numpy as np
import pytest
from scipy import special, stats
from spellings import enumerated, noise, target_of
from stencils import STENCILS, bonds, declared

import ppl
from ppl.compiler import lanes, machine
from ppl.compiler.builder import Builder, Value
from ppl.expressions.graph.node import evaluate
from ppl.expressions.numpy_api import reductions
from ppl.lowering.discrete.stencil import batches, blocks, deciding, reading, thresholds, totals, weights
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
    target, sweep, rows = swept(name, lattice, metropolis, 100_000)
    states, exact = enumerated(target)
    law, rows = special.softmax(exact), rows[1000:]
    visited = rows @ q ** np.arange(lattice.n)[::-1]
    assert np.isfinite(exact[visited]).all()
    rng = np.random.default_rng(0)
    for function in [np.where(law > 0, exact, 0), *np.cos(rng.normal(size=(4, lattice.n)) @ states.T / 2)]:
        means = function[visited].reshape(50, -1).mean(1)
        assert abs(means.mean() - law @ function) < 5 * stats.sem(means)
    return sweep


def check_one_site_laws(name, lattice, metropolis, sweeps=60):
    """Replay the sweeps a colour at a time. Each new code must follow the law that the whole density gives it."""
    target, sweep, rows = swept(name, lattice, metropolis, sweeps + 1)
    assert sweep.path == f"stencil {STENCILS[name][2]}" or not STENCILS[name][2] or metropolis
    q, sites = len(STENCILS[name][0]), sites_of(sweep)
    order = sites[sites >= 0]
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


def sites_of(sweep):
    """The sites in the order of their updates, as (visit, lane). An idle lane has -1."""
    (starts, places), patterns = sweep.schedule.visits.T, sweep.schedule.patterns
    within = patterns[places // patterns.shape[1], blocks.SITES : blocks.OFFSETS]
    return np.where(within == blocks.IDLE, -1, starts[:, None] + within)


@pytest.mark.parametrize("name", [*STENCILS][::2])
def test_against_enumeration(name):
    index = list(STENCILS).index(name)
    check_against_enumeration(name, periodic=index % 4 == 0, metropolis=index % 3 == 0)


@pytest.mark.parametrize("metropolis", [False, True])
@pytest.mark.parametrize(
    "name", ["short sums", "banded matrix", "rows and columns", "two totals of each row"]
)
def test_many_totals_against_enumeration(name, metropolis, monkeypatch):
    """A lattice that can be enumerated has so few totals that they would be kept one by one."""
    monkeypatch.setattr(reading, "MOST_UNROLLED", 1)
    monkeypatch.setattr(reductions, "SHORT_AXIS", 0)
    if by_region := "row" in name:
        monkeypatch.setattr(totals, "LONGEST_SHORT_SUM", 0)
    sweep = check_against_enumeration(name, by_region, metropolis)
    assert (sweep.path == "stencil in sequence") == by_region


def test_a_site_in_two_regions_is_no_stencil():
    @ppl.model
    def model():
        x = ppl.field("x", ppl.Lattice((20, 40), periodic=True))
        ppl.energy("H", np.cos((x * np.roll(x, 1, 0)).sum(1)).sum())

    assert stencil(target_of(model()), False, 7 / 8) is None


def test_copies_with_a_term_in_their_own_total():
    ring, fields = ppl.Lattice(30, periodic=True), np.linspace(-0.3, 0.3, 20)

    @ppl.model
    def model():
        x = ppl.field("x", ring, values=(0, 1), copies=len(fields))
        count = ppl.derived("count", x.sum(-1))
        ppl.energy("H", abs(count - 12) / 2 + fields * count)

    idata = ppl.sample(
        model(), "gibbs", keep=["count"], draws=4000, chains=2, cores=1, seed=1, progress=False
    )
    counts, found = np.arange(31), ppl.expectation(idata, "count")
    law = special.softmax(
        np.log(special.comb(30, counts)) - abs(counts - 12) / 2 - np.outer(fields, counts), 1
    )
    assert idata.attrs["path"] == "stencil in sequence"
    assert (abs(found.mean - law @ counts) < 4.5 * found.mcse).all()


def test_a_gauge_theory_fills_its_layers_and_lanes():
    @ppl.model
    def model():
        x = ppl.field("x", ppl.Lattice((3, 8, 8, 8), periodic=True))
        loops = (
            x[a] * np.roll(x[b], -1, a) * np.roll(x[a], -1, b) * x[b] for a in range(3) for b in range(a)
        )
        ppl.energy("H", -sum(loop.sum() for loop in loops))

    sweep = stencil(target_of(model()), False, 7 / 8)
    assert len(sweep.schedule.tables.layers) == 4 and (sites_of(sweep) >= 0).all()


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


@pytest.mark.parametrize("metropolis", [False, True])
def test_the_loop_for_runs_gives_the_same_draws(metropolis, monkeypatch):
    lattice = ppl.Lattice((90, 200), periodic=True)
    _, sweep, by_runs = swept("ising", lattice, metropolis, 20)
    assert 0.5 < sweep._compiled.decider.blocks.runs.sum() / len(sweep.schedule.visits) < 0.9
    monkeypatch.setattr(
        thresholds.Thresholds, "compile", lambda self, by_runs: deciding.Decider.compile(self)
    )
    _, other, plainly = swept("ising", lattice, metropolis, 20)
    assert other._compiled.decider.code is not sweep._compiled.decider.code
    assert np.array_equal(by_runs, plainly)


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


@pytest.mark.parametrize(
    "lattice", [ppl.Lattice((101, 301), periodic=True), ppl.Lattice((40, 20, 24), periodic=False)]
)
def test_parts_that_run_at_once_share_no_bond_and_no_block(lattice, monkeypatch):
    monkeypatch.setattr(batches, "LARGE", 1)
    monkeypatch.setattr(batches, "PARTS", 3)
    sweep = stencil(target_of(declared("ising", lattice)), False, 7 / 8)
    schedule, sites = sweep.schedule, sites_of(sweep)
    assert np.array_equal(np.sort(sites[sites >= 0]), np.arange(lattice.n))
    assert len(schedule.stages) > 2 and np.diff(schedule.bounds).max() <= blocks.STRETCH

    def labels(bounds):
        found = np.full(lattice.n + 1, -1)
        for label, (first, end) in enumerate(itertools.pairwise(bounds)):
            found[sites[first:end]] = label
        return found[:-1]

    ends = np.asarray(lattice.edges).T
    assert np.diff(labels(schedule.bounds)[ends], axis=0).all()
    for stage in schedule.stages:
        parts = labels(schedule.bounds[stage])
        u, v = parts[ends]
        assert ((u == v) | (u < 0) | (v < 0)).all()
        by_block = np.ma.masked_less(blocks.in_blocks(parts, -1), 0)
        assert (by_block.min(1) == by_block.max(1)).all()


@pytest.mark.parametrize(
    ("q", "disorder", "path"),
    [(2, 0, "thresholds"), (3, 0, "thresholds"), (9, 0, "thresholds"), (3, 1, "weights")],
)
def test_values_so_rare_that_only_ties_give_them(q, disorder, path):
    side, rare = 500, 3e-6 if disorder else 5e-4
    law = np.append(np.full(q - 1, rare), 1 - (q - 1) * rare)[np.roll(range(q), q // 2 * (q > 2))]

    @ppl.model
    def model():
        x = ppl.field("x", ppl.Lattice((side, side), periodic=True), values=range(q))
        # The bonds are too weak to matter, but they choose the code.
        weak = bonds(x, np.equal, noise) if disorder else bonds(x, np.equal)
        ppl.factor("H", ppl.constant(np.log(law))[x].sum() + 1e-6 * weak)

    target = target_of(model())
    sweep, rows = stencil(target, False, 7 / 8), np.empty((200 if disorder else 20, side**2), np.uint8)
    record(sweep, target.position, rows, new_stream(np.random.SeedSequence(1)))
    assert sweep.path == f"stencil {path}"
    counts = np.array([np.count_nonzero(rows == value) for value in range(q)])
    assert (abs(counts - rows.size * law) < 4.5 * np.sqrt(rows.size * law * (1 - law))).all()


def test_the_generator_is_numpys_sfc64():
    builder, generator = Builder(), np.random.SFC64(1)
    places = [Value(builder, "ptr", 1, "%words").at(k, "i64") for k in range(4)]
    bits, *state = deciding.sfc64(*(place.load("i64") for place in places))
    for place, word in zip(places, state):
        place.store(word)
    builder.finish("i64 @entry(ptr %words)", f"ret {bits}")
    code, words = machine.machine_code(builder.text()), generator.state["state"]["state"].copy()
    found = [code.call(words.ctypes.data, None, None, None, None) for _ in range(100)]
    np.testing.assert_array_equal(np.array(found).view(np.uint64), generator.random_raw(100))


EACH_LOOK_UP = ["potts 4", "clock", "potts glass", "potts 6 glass", "tabulated energy", "heights in a field"]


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


def test_a_small_tour_is_left_to_the_graph():
    @ppl.model
    def tour():
        x = ppl.field("x", ppl.Lattice((8, 8), periodic=False), values=(0, 1))
        penalty = ((x.sum(0) - 1) ** 2).sum() + ((x.sum(1) - 1) ** 2).sum()
        ppl.energy("H", ((x @ noise(8, 8)) * np.roll(x, 1, 0)).sum() + penalty)

    assert stencil(target_of(tour()), False, 7 / 8) is None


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
