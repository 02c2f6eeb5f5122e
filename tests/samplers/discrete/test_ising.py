"""The field samplers through `ppl.sample`, against exact results for the Ising model."""

import itertools

import numpy as np
import pytest
from scipy import special

import ppl
from ppl.models.phase_transition import exact_torus
from ppl.samplers.discrete.swap import Swap
from ppl.samplers.discrete.wolff import Wolff

# Local sweeps are slow to reverse the magnetisation, and are rightly warned of it.
pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")

SAMPLERS = ["gibbs", "single-site", "swendsen-wang", "wolff", None]
CRITICAL = np.arcsinh(1) / 2


@ppl.model
def ising(graph, beta):
    x = ppl.field("x", graph)
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(), beta=beta)
    ppl.derived("m", x.mean())


def torus(side):
    return ppl.Lattice((side, side), periodic=True)


def run(model, sampler, draws=5000, keep=("H", "m"), **options):
    return ppl.sample(model, sampler, draws=draws, keep=list(keep), seed=1, progress=False, **options)


def assert_near(estimate, exact, within):
    """Within 4 standard errors, which are small enough to show the fault."""
    assert abs(estimate.mean - exact) < 4 * estimate.mcse < within


def enumerated_energy(graph, beta):
    spins = np.array(list(itertools.product([-1, 1], repeat=graph.n)))
    energies = -spins[:, graph.edges].prod(axis=2).sum(axis=1)
    law = special.softmax(-beta * energies)
    return law @ energies, law @ energies**2 - (law @ energies) ** 2


@pytest.mark.parametrize("side", [2, 3, 4])
@pytest.mark.parametrize("beta", [0.2, CRITICAL, 0.7])
def test_kaufmans_formula_agrees_with_enumeration(side, beta):
    mean, variance = enumerated_energy(torus(side), beta)
    assert exact_torus(side, beta) == pytest.approx((mean / side**2, beta**2 * variance / side**2), rel=1e-6)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(
    ("graph", "beta", "per_site"),
    [
        (torus(3), 0.435, -1.5925),  # Not bipartite; and Wolff must not stop by the sites that it flipped.
        (torus(2), 0.435, -1.6850),  # Doubled edges.
        (ppl.Lattice(4, periodic=True), 0.5, -2.145374415963 / 4),  # Rings trap a fixed-order Metropolis.
        (ppl.Lattice(8, periodic=True), 1.0, -0.818),
        (ppl.Graph(8, [(i, (i + 1) % 8) for i in range(8)]), 1.0, -0.818),
    ],
    ids=repr,
)
def test_small_graphs(sampler, graph, beta, per_site):
    exact = enumerated_energy(graph, beta)[0]
    assert exact / graph.n == pytest.approx(per_site, abs=5e-4)
    assert_near(ppl.expectation(run(ising(graph, beta), sampler), "H"), exact, 0.05 * graph.n)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_fair_bits_are_not_periodic(sampler):
    idata = run(ising(ppl.Lattice(4, periodic=True), 0.0), sampler, chains=1, draws=20_000)
    for ones, ways in enumerate([1, 4, 6, 4, 1]):
        assert_near(ppl.expectation(idata, lambda p, k=ones: p["m"] == k / 2 - 1), ways / 16, 0.04)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize(("side", "beta"), [(16, CRITICAL), (33, 0.35)])
def test_energy_and_specific_heat(sampler, side, beta):
    idata = run(ising(torus(side), beta), sampler, draws=20_000 if side == 16 else 3000)
    energy, heat = exact_torus(side, beta)
    assert_near(ppl.expectation(idata, "H"), energy * side**2, 0.025 * side**2)
    assert_near(ppl.estimate(idata, lambda p: beta**2 * p["H"].var() / side**2), heat, 0.15)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_no_small_bias_at_the_critical_point(sampler):
    idata = run(ising(torus(16), CRITICAL), sampler, draws=1_000_000, keep=["H"])
    assert_near(ppl.expectation(idata, "H"), -1.4530648528 * 256, 0.002 * 256)
    assert_near(ppl.estimate(idata, lambda p: CRITICAL**2 * p["H"].var() / 256), 1.4987049594, 0.015)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_chains_are_independent_and_repeat_on_any_cores(sampler):
    one, two = (
        run(ising(torus(16), 0.3), sampler, 500, ["x"], cores=cores, init={"x": 1}) for cores in (1, 2)
    )
    x = one["posterior"]["x"].values
    np.testing.assert_array_equal(x, two["posterior"]["x"].values)
    for first, second in itertools.combinations(x, 2):
        assert abs((first * second).mean()) < 0.05


def test_the_default_leaves_a_symmetric_phase():
    assert_near(ppl.expectation(run(ising(torus(32), 0.6), None, 1000, init={"x": -1}), "m"), 0, 0.1)


def test_the_default_mixes_at_the_critical_point():
    idata = run(ising(torus(64), CRITICAL), None, 1000)
    assert ppl.expectation(idata, lambda p: abs(p["m"])).ess > 400


def test_swap_conserves_the_magnetisation():
    start = np.where(np.arange(64).reshape(8, 8) < 16, 1, -1)
    posterior = run(ising(torus(8), 0.3), Swap(neighbours=True), 500, init={"x": start})["posterior"]
    assert (posterior["m"] == -0.5).all()
    assert posterior["H"].std() > 0


def test_swap_without_a_start_follows_the_model():
    idata = run(ising(torus(3), 0.3), "swap", chains=1)
    assert_near(ppl.expectation(idata, "H"), enumerated_energy(torus(3), 0.3)[0], 1)


@pytest.mark.parametrize(
    ("graph", "sampler", "init", "message"),
    [
        (torus(3), Swap(conserve=True), None, "need an init"),
        (ppl.Graph(4, [(0, 1), (2, 3)]), Swap(neighbours=True), {"x": [1, 1, 1, -1]}, "do not join"),
    ],
)
def test_swap_refuses_counts_that_nobody_chose(graph, sampler, init, message):
    with pytest.raises(ValueError, match=message):
        run(ising(graph, 0.3), sampler, init=init)


@ppl.model
def pinned_path(site, penalty, total):
    x = ppl.field("x", ppl.Lattice((7,), periodic=False), values=(0, 1))
    u, v = x.pairs()
    ppl.energy("H", (u != v).sum(), beta=0.3)
    ppl.factor("pin", np.where(x[site] == 1, 0, -penalty))
    if total:
        ppl.factor("total", np.where(x.sum() == 3, 0, -np.inf))


@pytest.mark.parametrize(("penalty", "total"), [(np.inf, True), (np.inf, False), (100, False)])
def test_swaps_of_neighbours_refuse_a_pinned_site_only_if_it_bars_the_way(penalty, total):
    options = {"init": {"x": [1, 1, 0, 1, 0, 0, 0]}, "keep": ["x"]}
    with pytest.raises(ValueError, match="pinned"):
        run(pinned_path(3, penalty, total), Swap(neighbours=True), **options)
    idata = run(pinned_path(0, penalty, total), Swap(neighbours=True), **options)
    states = np.array([x for x in itertools.product((0, 1), repeat=7) if x[0] and sum(x) == 3])
    weights = special.softmax(-0.3 * abs(np.diff(states)).sum(1))
    last = ppl.expectation(idata, lambda p: p["x"][..., -1])
    assert abs(last.mean - weights @ states[:, -1]) < 4 * last.mcse


def test_swaps_at_fixed_counts_warn_of_hard_constraints():
    @ppl.model
    def single_file():
        """A 1 and a 2 may not touch, so they never pass each other."""
        u, v = ppl.field("x", ppl.Lattice((6,), periodic=False), values=(0, 1, 2)).pairs()
        ppl.factor("apart", np.where(u * v == 2, -np.inf, 0).sum())

    with pytest.warns(ppl.SamplingWarning, match="keep swaps from reaching"):
        run(single_file(), Swap(neighbours=True), 100, keep=["x"], init={"x": [1, 0, 0, 0, 0, 2]})


@pytest.mark.parametrize("proposal", [ppl.Bernoulli(0.5), lambda x: ppl.Bernoulli(0.5)])
def test_metropolis_on_a_field_points_to_single_site(proposal):
    with pytest.raises(ValueError, match="single-site"):
        run(ising(torus(3), 0.3), ppl.samplers.Metropolis(proposal))


def test_clusters_refuse_what_is_not_pairwise():
    @ppl.model
    def plaquettes():
        x = ppl.field("x", torus(4))
        ppl.energy("H", (x * np.roll(x, 1, 0) * np.roll(x, 1, 1) * np.roll(x, (1, 1), (0, 1))).sum())

    for sampler in ("wolff", "swendsen-wang"):
        with pytest.raises(ValueError, match=r"cannot move 'x'.*gibbs"):
            ppl.sample(plaquettes(), sampler)
    with pytest.raises(ValueError, match="whole number of at least 1"):
        Wolff(clusters=0)
