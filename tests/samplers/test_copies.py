"""Copies of a field under every sampler, against the enumeration of small glasses and other exact results."""

import itertools
import json

import numpy as np
import pytest
from scipy.special import i0, i1, logsumexp

import ppl
from ppl.samplers import Multicanonical, Swap, Tempering

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
LATTICE = ppl.Lattice((3, 3), periodic=True)
STATES = np.array(list(itertools.product((-1, 1), repeat=9)))
BONDS = STATES[:, LATTICE.edges].prod(2)
OVERLAPS, LEVELS = STATES @ STATES.T, np.arange(-9, 10, 2)
RUN = {"chains": 2, "cores": 1, "seed": 1, "warmup": 200, "progress": False}


@ppl.model
def glass(couplings, beta, graph=LATTICE, h=0.0, pull=0.0):
    x = ppl.field("x", graph, copies={"disorder": len(couplings), "replica": 2})
    (u, v), sites = x.pairs(), tuple(range(2, x.ndim))
    ppl.energy("H", -(couplings[:, None] * u * v).sum(-1) - h * x.sum(sites), beta=beta)
    q = ppl.derived("q", (x[:, 0] * x[:, 1]).sum(tuple(range(1, x.ndim - 1))))
    ppl.derived("m", x.sum(sites))
    if pull:
        ppl.factor("pull", pull * q)


def disorder(count, signs=False, edges=18):
    couplings = np.random.default_rng(5).normal(size=(count, edges))
    return np.sign(couplings) if signs else couplings


def exact(couplings, beta, h=0.0, pull=0.0):
    """For each sample of disorder: the mean energy, the law of the overlap, and log Z of the two replicas."""
    rows = []
    for energies in -couplings @ BONDS.T - h * STATES.sum(1):
        logs = pull * OVERLAPS - beta * (energies[:, None] + energies)
        weights = np.exp(logs - (log_z := logsumexp(logs)))
        rows.append(
            [weights.sum(1) @ energies, *np.bincount(OVERLAPS.ravel() // 2 + 5, weights.ravel()), log_z]
        )
    rows = np.array(rows)
    return rows[:, :1], rows[:, 1:-1], rows[:, -1]


def overlap_law(draws):
    import xarray

    return draws["q"] == xarray.DataArray(LEVELS, dims="level")


def agrees(estimate, truth, where=True):
    """No element is off by five standard errors, and together they are no further off than they should be."""
    errors = np.broadcast_to(
        (estimate.mean - truth) / np.maximum(estimate.mcse, 1e-12), np.shape(estimate.mean)
    )
    errors = errors[np.broadcast_to(where, errors.shape)]
    return np.abs(errors).max() < 5 and np.mean(errors**2) < 1.2 + 5 * np.sqrt(2 / errors.size)


def check(idata, couplings, at, reweight=False, **terms):
    energy, law, _ = exact(couplings, at, **terms)
    options = {"beta": at} if reweight else {}
    assert agrees(ppl.expectation(idata, "H", **options), energy)
    assert agrees(ppl.expectation(idata, overlap_law, **options), law, law > 0.02)


@pytest.mark.parametrize("signs", [False, True], ids=["normal", "signs"])
@pytest.mark.parametrize(
    "sampler", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("gibbs", "wolff"))]
)
def test_small_glasses(sampler, signs):
    couplings = disorder(16, signs)
    idata = ppl.sample(glass(couplings, 0.4, h=0.3), sampler, draws=2000, **RUN)
    check(idata, couplings, 0.4, h=0.3)
    with pytest.raises(AssertionError):
        check(idata, couplings, 0.45, h=0.3)


@pytest.mark.parametrize("betas", [None, [0.0, 0.2, 0.4, 0.7, 1.1]], ids=["adaptive", "scan"])
def test_copies_swap_one_by_one(betas):
    couplings = disorder(24)
    idata = ppl.sample(glass(couplings, 1.5), Tempering("gibbs", betas=betas), draws=3000, **RUN)
    check(idata, couplings, 1.5)
    assert len(idata.attrs["ladder"]) < 10 and idata.attrs["swap_rates"].min() > 0.35  # As for one copy.
    assert idata.attrs["round_trips"] == idata.attrs["copy_round_trips"].min() > 50
    assert abs(idata.attrs["log_z"] - exact(couplings, 1.5)[2].sum()) < 5 * idata.attrs["log_z_error"] < 5


def test_each_sample_of_disorder_is_reweighted_by_itself():
    couplings = disorder(8)
    model = glass(couplings, 1.2, h=0.2)
    idata = ppl.sample(model, Tempering(betas=[0.3, 0.55, 0.85]), draws=1500, keep=["H", "q", "m"], **RUN)
    assert idata.tempered["q"].dims == ("chain", "draw", "beta", "disorder")
    np.testing.assert_allclose(idata.tempered["H"].sel(beta=1.2), idata.posterior["H"], atol=1e-12)
    check(idata, couplings, 0.7, reweight=True, h=0.2)
    energies = -couplings @ BONDS.T - 0.2 * STATES.sum(1)
    weights = np.exp(-0.7 * energies - logsumexp(-0.7 * energies, 1, keepdims=True))
    # A function that mixes the replicas needs the weights of both, although it keeps their dimension.
    product = ppl.expectation(idata, lambda p: p["H"] * p["H"].roll(replica=1), beta=0.7)
    assert agrees(product, (weights * energies).sum(1, keepdims=True) ** 2)
    square = ppl.estimate(idata, lambda p: (p["q"] ** 2).mean(), beta=0.7)
    assert agrees(square, (exact(couplings, 0.7, h=0.2)[1] @ LEVELS**2).mean())
    # The resamples of different copies are independent, so their variances add up.
    spread = ppl.estimate(idata, lambda p: p["H"].sum(["disorder", "replica"]).var(), beta=0.7)
    assert agrees(spread, 2 * ((weights * energies**2).sum(1) - (weights * energies).sum(1) ** 2).sum())


def test_replicas_that_a_factor_joins_swap_and_are_reweighted_together():
    couplings = disorder(8)
    idata = ppl.sample(glass(couplings, 1.0, pull=0.1), Tempering(betas=[0.4, 0.6, 0.8]), draws=2000, **RUN)
    assert len(idata.attrs["copy_round_trips"]) == 8
    assert json.loads(idata.attrs["independent_dims"])["H"] == ["disorder"]
    check(idata, couplings, 1.0, pull=0.1)
    check(idata, couplings, 0.5, reweight=True, pull=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["smc", Multicanonical(betas=(0.2, 0.8))], ids=["smc", "multicanonical"])
def test_samplers_that_take_all_copies_as_one(sampler):
    couplings = disorder(2)
    idata = ppl.sample(glass(couplings, 0.6), sampler, draws=4000, **RUN | {"warmup": None})
    check(idata, couplings, 0.6)
    check(idata, couplings, 0.5, reweight=True)


@pytest.mark.parametrize("side", [4, 5, 6])
def test_recorded_sums_where_copies_share_a_block_of_sites(side):
    graph = ppl.Lattice((side,) * 3, periodic=(True, True, False))
    couplings = disorder(3, side == 6, graph.n_edges)
    draws = ppl.sample(
        glass(couplings, 0.3, graph, h=0.1), "gibbs", draws=8, keep=["x", "H", "q", "m"], **RUN
    ).posterior
    x = draws["x"].values.reshape(2, 8, 3, 2, -1).astype(int)
    energies = -(couplings[:, None] * x[..., graph.edges].prod(-1)).sum(-1) - 0.1 * x.sum(-1)
    np.testing.assert_allclose(draws["H"], energies, atol=1e-10)
    np.testing.assert_array_equal(draws["q"], x.prod(3).sum(-1))
    np.testing.assert_array_equal(draws["m"], x.sum(-1))


@ppl.model
def ordered(values, term):
    """So cold that only a move of all its sites turns a copy's spins over."""
    x = ppl.field("x", ppl.Lattice((4, 4), periodic=True), values=values, copies=40)
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(-1) - term(x) + (x**4).sum((1, 2)), beta=3)
    ppl.derived("up", x[:, 0, 0] > 0)


def plaquettes(x):
    return 0.1 * (x * np.roll(x, 1, 1) * np.roll(x, 1, 2) * np.roll(x, (1, 1), (1, 2))).sum((1, 2))


@pytest.mark.parametrize(
    ("values", "term"),
    [
        ((-1, 1), lambda x: 0),
        ((-1, 1), plaquettes),
        pytest.param((-1, 1), lambda x: x.mean((1, 2)) ** 2, marks=pytest.mark.slow),
        pytest.param(ppl.Normal(0, 1), lambda x: 0, marks=pytest.mark.slow),
        pytest.param(ppl.Normal(0, 1), plaquettes, marks=pytest.mark.slow),
        pytest.param(ppl.Normal(0, 1), lambda x: x.mean((1, 2)) ** 2, marks=pytest.mark.slow),
    ],
)
def test_global_moves_turn_each_copy_by_itself(values, term):
    up = ppl.sample(ordered(values, term), draws=1000, **RUN).posterior["up"].values.astype(bool)
    turns = (up[:, 1:] != up[:, :-1]).reshape(-1, 40)
    assert turns.mean(0).min() > 0.3
    assert np.abs(np.corrcoef(turns.T) - np.eye(40)).max() < 5 / np.sqrt(len(turns))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampler", [None, Tempering(betas=[0.3, 0.6]), "tempering"], ids=["spins", "scan", "tempering"]
)
def test_xy_chains(sampler):
    couplings = disorder(12, edges=5)

    @ppl.model
    def chains():
        u, v = ppl.field("x", ppl.Lattice(6, periodic=False), values=ppl.Circle(), copies=12).pairs()
        ppl.energy("H", -(couplings * np.cos(u - v)).sum(-1))

    idata = ppl.sample(chains(), sampler, draws=2000, **RUN)
    assert agrees(ppl.expectation(idata, "H"), -(couplings * i1(couplings) / i0(couplings)).sum(1))
    if sampler == "tempering":
        assert abs(idata.attrs["log_z"] - np.log(i0(couplings)).sum()) < 5 * idata.attrs["log_z_error"]


@pytest.mark.slow
@pytest.mark.parametrize("neighbours", [False, True])
def test_swaps_keep_the_counts_of_each_copy(neighbours):
    start = np.where(np.arange(9) < np.arange(1, 7)[:, None], 1, -1).reshape(3, 2, 3, 3)
    idata = ppl.sample(glass(disorder(3), 0.3), Swap(neighbours), init={"x": start}, draws=2000, **RUN)
    assert (idata.posterior["m"] == start.sum((2, 3))).all()
    energies = (-disorder(3) @ BONDS.T)[:, None]
    weights = np.exp(-0.3 * energies) * (STATES.sum(1) == start.sum((2, 3))[..., None])
    assert agrees(ppl.expectation(idata, "H"), (weights * energies).sum(2) / weights.sum(2))


@pytest.mark.slow
def test_each_copy_starts_and_moves_within_its_own_hard_constraint():
    @ppl.model
    def fixed(couplings):
        x = ppl.field("x", LATTICE, copies=len(couplings))
        u, v = x.pairs()
        ppl.energy("H", -(couplings * u * v).sum(-1), beta=0.3)
        ppl.factor("total", np.where(x.sum((1, 2)) == 1, 0, -np.inf))

    found = ppl.expectation(ppl.sample(fixed(disorder(40)), draws=2000, **RUN), "H")
    energies = -disorder(40) @ BONDS[STATES.sum(1) == 1].T
    assert agrees(found, np.average(energies, 1, np.exp(-0.3 * energies))) and found.ess.min() > 200


def test_annealing_finds_the_ground_state_of_every_copy():
    couplings = disorder(60)
    best = ppl.anneal(glass(couplings, 1.0), sweeps=30, cores=1, seed=1)
    lowest = (-couplings @ BONDS.T).min(1, keepdims=True)
    np.testing.assert_allclose(best.values["H"], lowest.repeat(2, 1))
    assert best.log_density == pytest.approx(-2 * lowest.sum())
    with pytest.raises(ValueError, match="one for each copy"):
        ppl.anneal(glass(couplings, 1.0), stop_at=-10)


def test_simulate_and_average():
    couplings = disorder(6)
    model = glass(couplings, 0.5, h=0.4)
    energy, law, _ = exact(couplings, 0.5, h=0.4)
    drawn = ppl.simulate(model, draws=1000, seed=1)
    assert agrees(ppl.expectation(drawn, "H", group="prior"), energy)
    assert agrees(ppl.expectation(drawn, overlap_law, group="prior"), law, law > 0.02)
    idata = ppl.sample(model, draws=50, keep=["x", "H"], average=["x", "q"], **RUN)
    np.testing.assert_allclose(idata.posterior_mean["x"][..., 1], (idata.posterior["x"] == 1).mean("draw"))


def test_a_tempered_run_resumes(tmp_path):
    model, sampler = glass(disorder(4), 1.0), Tempering("gibbs", betas=[0.5, 0.7])
    ppl.sample(model, sampler, draws=40, checkpoint=tmp_path / "run", **RUN)
    resumed = ppl.sample(model, sampler, draws=100, checkpoint=tmp_path / "run", **RUN)
    whole = ppl.sample(model, sampler, draws=100, **RUN | {"cores": 2})
    np.testing.assert_array_equal(resumed.tempered["q"], whole.tempered["q"])
    np.testing.assert_array_equal(resumed.attrs["copy_round_trips"], whole.attrs["copy_round_trips"])


@pytest.mark.slow
def test_couplings_are_inferred_from_many_configurations():
    directions = np.repeat([0, 1], 9)
    totals = np.stack([BONDS[:, :9].sum(1), BONDS[:, 9:].sum(1)], 1)
    weights = np.exp(totals @ [0.3, -0.1])
    seen = np.random.default_rng(2).choice(len(STATES), 200, p=weights / weights.sum())

    @ppl.model
    def inverse(stack):
        couplings = ppl.prior("J", ppl.Uniform(-0.5, 0.5), shape=2)
        u, v = ppl.field("x", LATTICE, copies=len(stack), observed=stack).pairs()
        ppl.energy("H", -(couplings[directions] * u * v).sum(-1))

    idata = ppl.sample(inverse(STATES[seen].reshape(-1, 3, 3)), draws=1000, **RUN | {"warmup": None})
    grid = np.stack(np.meshgrid(*[np.linspace(-0.5, 0.5, 151)] * 2), -1).reshape(-1, 2)
    logs = grid @ totals[seen].sum(0) - 200 * logsumexp(grid @ totals.T, 1)
    posterior = np.exp(logs - logsumexp(logs))
    mean = posterior @ grid
    assert agrees(ppl.expectation(idata, "J"), mean)
    assert agrees(ppl.expectation(idata, lambda p: (p["J"] - mean) ** 2), posterior @ (grid - mean) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [None, Tempering(betas=[0.4, 0.7])], ids=["field", "scan"])
def test_potts_glasses_in_random_fields_on_a_graph(sampler):
    graph, rng = ppl.Graph(5, [(0, 1), (1, 2), (2, 0), (2, 3), (3, 4), (4, 0)]), np.random.default_rng(3)
    couplings, fields = rng.normal(size=(12, 6)), rng.normal(size=(12, 5))

    def energy(x, u, v):
        return (couplings * (u != v) + 0.3 * (u > v)).sum(-1) + (fields * (x == 0)).sum(-1)

    @ppl.model
    def potts():
        x = ppl.field("x", graph, values=range(3), copies=12)
        ppl.energy("H", energy(x, *x.pairs()))

    states = np.array(list(itertools.product(range(3), repeat=5)))[:, None]
    energies = energy(states, *(states[..., ends] for ends in graph.edges.T))
    found = ppl.expectation(ppl.sample(potts(), sampler, draws=3000, **RUN), "H")
    assert agrees(found, np.average(energies, 0, np.exp(-energies)))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [None, "tempering"])
def test_two_fields_with_the_same_copies(sampler):
    ring, couplings = ppl.Lattice(4, periodic=True), disorder(10, edges=4)

    def energy(x, y):
        return -(couplings * x * np.roll(x, 1, -1) + x * y * np.roll(y, 1, -1) + 0.3 * y).sum(-1)

    @ppl.model
    def coupled():
        ppl.energy("H", energy(*(ppl.field(name, ring, copies=10) for name in "xy")), beta=0.7)

    states = np.array(list(itertools.product((-1, 1), repeat=8)))[:, None]
    energies = energy(states[..., :4], states[..., 4:])
    found = ppl.expectation(ppl.sample(coupled(), sampler, draws=3000, **RUN), "H")
    assert agrees(found, np.average(energies, 0, np.exp(-0.7 * energies)))


@pytest.mark.slow
def test_real_spins_under_a_term_in_each_total():
    """The total of 16 standard normals is weighted by a tilted double well, so reflections must weigh the tilt."""
    tilts = np.linspace(-0.1, 0.1, 6)

    def energy(total):
        return (total**2 - 36) ** 2 / 200 - tilts * total

    @ppl.model
    def wells():
        total = ppl.field("x", 16, values=ppl.Normal(0, 1), copies=6).sum(-1)
        ppl.energy("H", energy(ppl.derived("total", total)))

    grid = np.linspace(-15, 15, 3001)[:, None] + 0 * tilts
    found = ppl.expectation(ppl.sample(wells(), draws=3000, **RUN), "total")
    assert agrees(found, np.average(grid, 0, np.exp(-energy(grid) - grid**2 / 32)))
