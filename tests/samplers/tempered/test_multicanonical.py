"""Multicanonical sampling, against the exact density of states and enumeration."""

import itertools
from concurrent import futures

import arviz as az
import numpy as np
import pytest
from exact_ising import density_of_states, exact, ising
from scipy import special

import ppl
from ppl.samplers import Multicanonical

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
QUICK = dict(chains=2, cores=1, warmup=300, seed=1, progress=False)


def close(found, truth):
    return np.all(abs(found.mean - truth) < 4.5 * found.mcse)


def agrees(table, log_g):
    """In the bins with enough visits for an error bar."""
    often = (table["visits"] > 100).values
    errors = (abs(table["log_g"] - log_g) / table["log_g_error"]).values[often]
    return often.sum() > 5 and errors.max() < 4.5


def test_the_ising_density_of_states(tmp_path):
    sampler = Multicanonical(betas=(0, 1))
    ppl.sample(ising(6, 0.4), sampler, draws=3000, **QUICK).to_netcdf(tmp_path / "run.nc")
    idata = az.from_netcdf(tmp_path / "run.nc")
    table, attrs, counts = idata["density_of_states"], idata["posterior"].attrs, dict(density_of_states(6).T)
    assert agrees(table, [counts[energy] for energy in table["energy"].values]) and table["energy"][0] == -72
    visits = table["visits"].sel(energy=slice(-60, 0))
    assert visits.max() < 3 * visits.min() and attrs["round_trips"] > 100
    log_z, mean, variance = exact(6, [0.4, 0.1, 0.8])
    assert abs(attrs["log_z"] - log_z[0]) < 4.5 * attrs["log_z_error"] < 0.5
    assert close(ppl.expectation(idata, "H"), mean[0])
    assert close(ppl.estimate(idata, lambda p: p["H"].var()), variance[0])
    assert close(ppl.expectation(idata, "H", beta=[0.4, 0.1, 0.8]), mean)
    assert close(ppl.estimate(idata, lambda p: p["H"].var(), beta=0.1), variance[1])


@ppl.model
def glass(couplings, pull):
    x = ppl.field("x", ppl.Lattice((3, 3), periodic=True), values=(-1, 0, 1))
    ppl.energy("H", (couplings * x * np.roll(x, 1, 0)).sum() + 0.7 * (x * np.roll(x, 1, 1)).sum(), beta=1.2)
    if pull:
        ppl.factor("pull", pull * x.sum())


@pytest.mark.parametrize("pull", [0, 0.3])
def test_real_energies_are_binned(pull):
    couplings = np.random.default_rng(0).normal(size=(3, 3))
    x = np.array(list(itertools.product((-1, 0, 1), repeat=9))).reshape(-1, 3, 3)
    energies = (couplings * x * np.roll(x, 1, 1) + 0.7 * x * np.roll(x, 1, 2)).sum((1, 2))
    rest = pull * x.sum((1, 2))
    idata = ppl.sample(glass(couplings, pull), Multicanonical(sweeps=8), draws=3000, **QUICK)
    table = idata["density_of_states"]
    assert not table.attrs["discrete"] and table.attrs["absolute"] == (not pull) == ("log_z" in idata.attrs)
    inside = abs(energies - table["energy"].values[:, None]) < table.attrs["bin_width"] / 2
    log_z = special.logsumexp(rest - 1.2 * energies)
    assert agrees(table, np.log(inside @ np.exp(rest)) - bool(pull) * log_z)
    assert close(ppl.expectation(idata, "x"), np.tensordot(np.exp(rest - 1.2 * energies - log_z), x, 1))
    assert close(ppl.expectation(idata, "H", beta=0.5), special.softmax(rest - 0.5 * energies) @ energies)


def test_checkpoints_and_executors_change_nothing(tmp_path):
    def run(draws, **options):
        return ppl.sample(ising(4, 0.4), "multicanonical", draws=draws, **QUICK, **options)

    whole = run(300)
    run(70, checkpoint=tmp_path)
    with futures.ThreadPoolExecutor(1) as pool:
        resumed, remote = run(300, checkpoint=tmp_path), run(300, executor=pool)
    for other, group in itertools.product(
        (resumed, remote), ("posterior", "multicanonical", "density_of_states")
    ):
        assert other[group].equals(whole[group])
    stored = ppl.read_checkpoint(tmp_path)
    assert stored["density_of_states"].identical(whole["density_of_states"])
    assert stored.attrs["log_z"] == whole.attrs["log_z"]
    assert ppl.expectation(stored, "H", beta=0.25).mean == ppl.expectation(whole, "H", beta=0.25).mean


def test_few_round_trips_draw_a_warning():
    with pytest.warns(ppl.SamplingWarning, match=r"only \d+ round trips"):
        ppl.sample(ising(6, 0.6), Multicanonical(sweeps=1), draws=50, **QUICK)


def test_what_has_no_range_of_energies_is_refused():
    with pytest.raises(ValueError, match="needs a range of betas"):
        ppl.sample(ising(4, 0.0), "multicanonical")
    with pytest.raises(ValueError, match="but the model has none"):
        ppl.sample(ppl.model(lambda: ppl.prior("x", ppl.Normal(0, 1)))(), "multicanonical")


@pytest.mark.slow
def test_the_errors_of_a_real_run_are_honest():
    scores, (log_z, mean, _) = [], exact(4, [0.5, 0.25])
    for seed in range(100):
        options = QUICK | dict(seed=seed, keep=["H"], warmup=100)
        flat = ppl.sample(ising(4, 0.5), "multicanonical", draws=2000, **options)
        scan = ppl.sample(ising(4, 0.5), ppl.samplers.Tempering("gibbs", betas=[0.1, 0.35]), **options)
        found = [ppl.expectation(idata, "H", beta=0.25) for idata in (flat, scan)]
        scores.append([(one.mean - mean[1]) / one.mcse for one in found])
        scores[-1].append((flat.attrs["log_z"] - log_z[0]) / flat.attrs["log_z_error"])
    assert np.all(abs(np.square(scores).mean(0) - 1) < 4 * np.sqrt(2 / 100))


def test_infinite_energies_have_no_weight():
    @ppl.model
    def hard_core():
        x = ppl.field("x", ppl.Lattice((8,), periodic=True), values=(0, 1))
        u, v = x.pairs()
        ppl.energy("H", np.where(u * v > 0, np.inf, 0).sum() - x.sum())

    weights = np.array([1, 8, 20, 16, 2]) * np.exp(
        0.5 * np.arange(5)
    )  # The independent sets of a ring, by size.
    flat = ppl.sample(hard_core(), "multicanonical", **QUICK)
    scan = ppl.sample(hard_core(), ppl.samplers.Tempering(betas=[0, 0.3]), **QUICK)
    assert "log_z" not in flat.attrs
    for idata in (flat, scan):
        assert close(ppl.expectation(idata, "H", beta=0.5), -np.arange(5) @ weights / weights.sum())


@pytest.mark.slow
def test_continuous_spins():
    @ppl.model
    def chain():
        u, v = ppl.field("x", ppl.Lattice((9,), periodic=False), values=ppl.Circle()).pairs()
        ppl.energy("H", -np.cos(u - v).sum(), beta=2)

    betas = np.array([0.3, 1.0, 2.0])
    for sampler in ("multicanonical", ppl.samplers.Tempering(betas=[0, 0.7, 1.4])):
        idata = ppl.sample(chain(), sampler, draws=2000, **QUICK)
        assert close(ppl.expectation(idata, "H", beta=betas), -8 * special.i1(betas) / special.i0(betas))
        assert abs(idata.attrs["log_z"] - 8 * np.log(special.i0(2))) < 4.5 * idata.attrs["log_z_error"]
