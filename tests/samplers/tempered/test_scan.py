"""A temperature scan, against the exact density of states and enumeration."""

from concurrent import futures

import arviz as az
import numpy as np
import pytest
from exact_ising import exact, ising

import ppl
from ppl.samplers import Tempering

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
BETAS = [0.0, 0.1, 0.2, 0.3, 0.5, 0.6]
QUICK = dict(chains=2, cores=1, warmup=100, seed=1, progress=False)


def close(found, truth):
    return np.all(abs(found.mean - truth) < 4.5 * found.mcse)


def test_every_rung_is_stored_and_follows_its_own_law(tmp_path):
    idata = ppl.sample(ising(6, 0.4), Tempering("gibbs", betas=BETAS), draws=4000, keep=["m"], **QUICK)
    tempered, betas = idata["tempered"], sorted([*BETAS, 0.4])
    assert tempered["H"].dims == ("chain", "draw", "beta") and list(tempered["beta"].values) == betas
    np.testing.assert_array_equal(tempered["m"].sel(beta=0.4), idata["posterior"]["m"])
    log_z, mean, _ = exact(6, betas)
    assert close(ppl.expectation(idata, "H", group="tempered"), mean)
    assert np.all(abs(idata.attrs["ladder_log_z"] - log_z) <= 4.5 * idata.attrs["ladder_log_z_error"] + 1e-9)
    assert idata.attrs["log_z"] == idata.attrs["ladder_log_z"][4]

    idata.to_netcdf(tmp_path / "scan.nc")
    saved, between = az.from_netcdf(tmp_path / "scan.nc"), [0.05, 0.35, 0.44]
    _, mean, variance = exact(6, between)
    assert close(ppl.expectation(saved, "H", beta=between), mean)
    assert close(ppl.estimate(saved, lambda p: p.beta**2 * p["H"].var(), beta=0.44), 0.44**2 * variance[2])


@ppl.model
def in_a_field(beta):
    x = ppl.field("x", ppl.Lattice((3, 3), periodic=True))
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(), beta=beta)
    ppl.energy("Z", -x.sum(), beta=0.2)
    ppl.derived("up", (x > 0).sum(0))


def test_one_energy_alone_is_scaled():
    sampler = Tempering("gibbs", betas=[-0.2, 0, 0.3], energy="H")
    idata = ppl.sample(in_a_field(0.1), sampler, draws=4000, keep={"Z": 1, "up": 2}, **QUICK)
    x = 1 - 2 * (np.arange(512)[:, None] >> np.arange(9) & 1).reshape(-1, 3, 3)
    bonds = (x * (np.roll(x, 1, 1) + np.roll(x, 1, 2))).sum((1, 2))
    weights = np.exp(np.outer([-0.2, 0, 0.1, 0.3, 0.2], bonds) + 0.2 * x.sum((1, 2)))
    up, log_z = weights @ (x > 0).sum(1) / weights.sum(1)[:, None], np.log(weights.sum(1))
    assert idata["tempered_every_2"]["up"].dtype == np.int64
    assert close(ppl.expectation(idata, "up", group="tempered"), up[:4])
    assert close(ppl.expectation(idata, "up", beta=0.2), up[4])
    relative, error = idata.attrs["ladder_log_z"], idata.attrs["ladder_log_z_error"]
    assert "log_z" not in idata.attrs and np.all(abs(relative - log_z[:4] + log_z[2]) <= 4.5 * error + 1e-9)


def test_checkpoints_and_executors_change_nothing(tmp_path):
    def run(draws, **options):
        return ppl.sample(ising(6, 0.4), Tempering("gibbs", betas=BETAS), draws=draws, **QUICK, **options)

    whole = run(200)
    run(70, checkpoint=tmp_path)
    with futures.ThreadPoolExecutor(1) as pool:
        resumed = run(200, checkpoint=tmp_path, executor=pool)
    for other in (resumed, ppl.read_checkpoint(tmp_path)):
        assert other["tempered"]["H"].equals(whole["tempered"]["H"])
        assert ppl.expectation(other, "H", beta=0.25).mean == ppl.expectation(whole, "H", beta=0.25).mean


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(betas=[0.1, np.nan]), "finite numbers"),
        (dict(betas=0.3), "list of finite"),
        (dict(betas=[0.3], rungs=4), "whole ladder"),
        (dict(energy="H"), "give betas"),
        (dict(betas=[0.3]), r"has \['H', 'Z'\]"),
        (dict(betas=[0.3], energy="E"), "'E'"),
        (dict(betas=[0.1], energy="H"), "besides 0.1"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        ppl.sample(in_a_field(0.1), Tempering(**settings))
