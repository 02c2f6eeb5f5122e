"""Reweighting, on correlated draws of an energy whose law is known: normal, with mean -beta * VARIANCE."""

import json

import numpy as np
import pytest
import xarray as xr
from scipy import signal, stats

import ppl

VARIANCE = 100.0


def run(seed, betas, draws=1000, variances=VARIANCE):
    """The rungs share some of their noise, as swaps make them do. `y` is the energy plus noise."""
    rng, shape = np.random.default_rng(seed), (2, draws + 50, len(betas), *np.shape(variances))
    noise = 0.8 * rng.normal(size=shape) + 0.6 * rng.normal(size=shape)[:, :, :1]
    noise = signal.lfilter([0.8], [1, -0.6], noise, axis=1)[:, 50:]
    energy = np.sqrt(variances) * noise - np.multiply.outer(betas, variances)
    dims = ("chain", "draw", "beta", "disorder")[: energy.ndim]
    data = xr.Dataset(
        {"H": (dims, energy), "y": (dims, energy + rng.normal(size=energy.shape))},
        {"chain": [0, 1], "draw": np.arange(draws), "beta": betas},
        {"energy_betas": json.dumps({"H": betas[0]})},
    )
    plain = {"posterior": data.isel(beta=0, drop=True)}
    return plain if len(betas) == 1 else plain | {"tempered": data.assign_attrs(varied_energy="H")}


def calibrated(estimates, truth):
    """Whether the errors, in their own standard errors, have mean square 1, to within 4 standard errors."""
    squares = np.square([(found.mean - truth) / found.mcse for found in estimates])
    return np.all(abs(squares.mean(0) - 1) < 4 * np.sqrt(2 / len(squares)))


@pytest.mark.parametrize(("betas", "beta"), [([0.0], 0.08), ([0.0, 0.35, 0.7], 0.18)])
def test_errors_of_means_are_honest(betas, beta):
    runs = [run(seed, betas) for seed in range(150)]
    assert calibrated([ppl.expectation(idata, "y", beta=beta) for idata in runs], -beta * VARIANCE)


@pytest.mark.slow
@pytest.mark.parametrize(("betas", "beta"), [([0.0], 0.08), ([0.0, 0.35, 0.7], 0.18)])
def test_errors_of_statistics_are_honest(betas, beta):
    def moments(p):
        return [p["y"].values.mean(), p["H"].values.var()]

    estimates = [ppl.estimate(run(seed, betas), moments, beta=beta) for seed in range(200)]
    assert calibrated(estimates, [-beta * VARIANCE, VARIANCE])


def test_a_statistic_that_is_a_mean_gets_the_error_of_the_mean():
    """With little overlap, most of this error is that of the free energies."""
    idata = run(0, [0.0, 0.45], draws=20_000)
    mean = ppl.expectation(idata, "H", beta=0.225)
    statistic = ppl.estimate(idata, lambda p: p["H"].mean(), beta=0.225)
    assert statistic.mean == pytest.approx(mean.mean, abs=mean.mcse / 10)
    assert statistic.mcse == pytest.approx(mean.mcse, rel=0.4)  # Four standard errors of one from 62 blocks.


def test_a_plain_run_at_its_own_beta_is_unchanged():
    idata = run(0, [0.3])
    plain, same = ppl.expectation(idata, "y"), ppl.expectation(idata, "y", beta=0.3)
    assert (same.mean, same.mcse, *same.interval()) == pytest.approx(
        (plain.mean, plain.mcse, *plain.interval())
    )


def test_probabilities():
    found = ppl.expectation(run(1, [0.0, 0.2]), lambda p: p["H"] > 0, beta=[0.05, 0.15])
    assert np.all(abs(found.mean - stats.norm.sf([0.5, 1.5])) < 4 * found.mcse)


def test_each_copy_has_its_own_weights():
    variances, betas = np.array([30.0, 100.0, 60.0]), np.array([0.05, 0.15])
    idata = run(2, [0.0, 0.1, 0.2], variances=variances)
    found = ppl.expectation(idata, "y", beta=betas)
    assert np.all(abs(found.mean + np.outer(betas, variances)) < 4 * found.mcse)
    alone = {name: group.isel(disorder=1) for name, group in idata.items()}
    assert ppl.expectation(alone, "y", beta=betas).mean == pytest.approx(found.mean[:, 1])
    joint = ppl.expectation(idata, lambda p: p["y"].prod("disorder"), beta=0.15)
    assert abs(joint.mean - np.prod(-0.15 * variances)) < 4 * joint.mcse
    spread = ppl.estimate(idata, lambda p: p["H"].var(["chain", "draw"]).mean("disorder"), beta=0.15)
    assert abs(spread.mean - variances.mean()) < 4 * spread.mcse < 10


@pytest.mark.parametrize(
    ("betas", "beta", "message"),
    [
        ([0.0], 0.5, "cannot reach beta=0.5: its weight falls"),
        ([0.0, 0.1], -0.4, "cannot reach"),
        ([0.0, 0.1, 1.5], 0.8, "at 0.1 and 1.5 do not overlap"),
        ([0.0], "hot", "finite number"),
    ],
)
def test_refusals(betas, beta, message):
    with pytest.raises(ValueError, match=message):
        ppl.expectation(run(0, betas), "y", beta=beta)
    with pytest.raises(ValueError, match=message):
        ppl.estimate(run(0, betas), lambda p: p["y"].var(), beta=beta)
