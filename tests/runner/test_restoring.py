"""`sample` through summing out: the result is that of the model as declared."""

import json
import pickle
from concurrent import futures

import numpy as np
import pytest
from scipy import stats
from scipy.special import gammaln, softmax

import ppl
from ppl import derived, likelihood, prior
from ppl.engine import assignment

DETECTIONS = np.array([0] * 14 + [1] * 7 + [2] * 6 + [3] * 3)
SHORT = {"draws": 60, "warmup": 100, "chains": 2, "cores": 1, "seed": 3}
short_run = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")


@ppl.model
def occupancy():
    psi, p = prior("psi", ppl.Uniform(0, 1)), prior("p", ppl.Uniform(0, 1))
    z = prior("z", ppl.Bernoulli(psi), dims={"site": [f"s{k}" for k in range(30)]})
    derived("occupied", z.sum())
    likelihood("y", ppl.Bernoulli(z[:, None] * p), np.arange(3) < DETECTIONS[:, None])


def summed(idata):
    blocks = json.loads(idata.attrs["samplers"])
    return [name for block in blocks if block["sampler"] == "summed out" for name in block["variables"]]


def assert_mean(idata, g, truth):
    found = ppl.expectation(idata, g)
    assert np.all(abs(found.mean - truth) < 4 * found.mcse + 1e-12)


def test_occupancy_against_quadrature():
    model = occupancy()
    idata = ppl.sample(model, cores=1, seed=1)
    assert summed(idata) == ["z"]
    psi, p = (np.mgrid[:400, :400] + 0.5) / 400
    missed = psi * (1 - p) ** 3
    logs = sum(np.log(psi * p**k * (1 - p) ** (3 - k) + (1 - psi) * (k == 0)) for k in DETECTIONS)
    for name, values in {"psi": psi, "p": p, "occupied": 16 + 14 * missed / (missed + 1 - psi)}.items():
        assert_mean(idata, name, (softmax(logs) * values).sum())
    draws = idata["posterior"]
    assert draws["z"].dtype == np.int64 and draws["z"].dims == ("chain", "draw", "site")
    assert (draws["z"].sum("site") == draws["occupied"]).all()
    for k in range(5):
        point = {name: draws[name].values[1, k] for name in model.latents}
        assert idata["sample_stats"]["lp"].values[1, k] == pytest.approx(model.log_density(point))
    replicates = ppl.predict(model, idata, seed=1)["posterior_predictive"]["y"].values
    assert not replicates[draws["z"].values == 0].any()


def test_a_change_point_against_its_closed_form():
    counts = np.random.default_rng(0).poisson(np.repeat([3, 1.5], [25, 35]))

    @ppl.model
    def change():
        tau, rates = prior("tau", ppl.DiscreteUniform(1, 59)), prior("rates", ppl.Gamma(2, 1), shape=2)
        likelihood("y", ppl.Poisson(np.where(np.arange(60) < tau, rates[0], rates[1])), counts)

    idata, years, events = ppl.sample(change(), cores=1, seed=1), np.arange(1, 60), np.cumsum(counts)
    sides = (events[:-1], years), (events[-1] - events[:-1], 60 - years)
    exact = softmax(sum(gammaln(2 + k) - (2 + k) * np.log(1 + n) for k, n in sides))
    assert summed(idata) == ["tau"]
    assert_mean(idata, "tau", exact @ years)


def test_a_chain_against_the_forward_backward_algorithm():
    moves, y = np.array([[0.9, 0.1], [0.2, 0.8]]), np.random.default_rng(0).normal(np.repeat([0, 1.5, 0], 8))

    @ppl.model
    def regimes():
        z = prior("z", ppl.Bernoulli(0.5), shape=len(y))
        ppl.factor("moves", np.log(ppl.constant(moves))[z[:-1], z[1:]])
        likelihood("y", ppl.Normal(z * prior("gap", ppl.Exponential(1)), 1), y)

    idata, gaps = ppl.sample(regimes(), cores=1, seed=1), np.arange(0.01, 6, 0.02)
    law = ppl.HiddenMarkov(moves, ppl.Normal(gaps[:, None, None] * [0, 1], 1))
    weights = softmax(law.logp(y) + stats.expon.logpdf(gaps))
    assert summed(idata) == ["z"]
    assert_mean(idata, "gap", weights @ gaps)
    exact = weights @ law.state_probabilities(y)[..., 1]
    assert_mean(idata, "z", exact)


@short_run
def test_draws_depend_on_the_seed_alone(tmp_path):
    class Copying(futures.ThreadPoolExecutor):
        def submit(self, function, task):
            return super().submit(function, pickle.loads(pickle.dumps(task)))

    model = occupancy()
    whole = ppl.sample(model, **SHORT)["posterior"]
    ppl.sample(model, **SHORT | {"draws": 25}, checkpoint=tmp_path / "run")
    with Copying(1) as executor:
        for options in ({"checkpoint": tmp_path / "run"}, {"executor": executor}, {"save_warmup": True}):
            assert ppl.sample(model, **SHORT, **options)["posterior"].equals(whole)
    part = ppl.sample(model, **SHORT, keep={"occupied": 1, "p": 1}, average="z")
    assert part["posterior"]["occupied"].equals(whole["occupied"])
    np.testing.assert_allclose(part["posterior_mean"]["z"], whole["z"].mean("draw"))


@short_run
@pytest.mark.parametrize(("sampler", "names"), [("nuts", ["z"]), ({"z": "gibbs"}, []), ({"p": "slice"}, [])])
def test_a_chosen_sampler_is_respected(sampler, names):
    assert summed(ppl.sample(occupancy(), sampler, **SHORT)) == names


def test_init_of_labels_picks_the_mode_and_chains_that_disagree_are_reported():
    y = np.random.default_rng(0).normal(np.repeat([-4, 4], 30))

    @ppl.model
    def unordered():
        z, mu = prior("z", ppl.Bernoulli(0.5), shape=60), prior("mu", ppl.Normal(0, 5), shape=2)
        derived("ones", z.sum())
        likelihood("y", ppl.Normal(mu[z], 1), y)

    starts = [{"z": y > 0}, {"z": y < 0}] * 2
    with pytest.warns(ppl.SamplingWarning, match="R-hat"):
        idata = ppl.sample(unordered(), init=starts, keep=["ones"], average="mu", warmup=0, cores=1, seed=1)
    assert np.sign(idata["posterior_mean"]["mu"].values[:, 1]).tolist() == [1, -1, 1, -1]
    with pytest.raises(ValueError, match="init gives 'z' the value 2"):
        ppl.sample(unordered(), init={"z": 2}, cores=1)


def test_impossible_data_are_blamed_on_their_likelihood():
    @ppl.model
    def impossible():
        n = prior("n", ppl.DiscreteUniform(0, 3))
        likelihood("y", ppl.Uniform(0, n + prior("p", ppl.Beta(1, 1))), 9.0)

    with pytest.raises(ValueError, match="likelihood 'y'"):
        ppl.sample(impossible(), cores=1)


@pytest.mark.parametrize("stacked", [True, False])
def test_a_mixture_gives_its_labels(stacked):
    y = np.ma.masked_invalid([-1.0, 0.2, 2.5, np.nan])

    @ppl.model
    def mixed():
        mu = prior("mu", ppl.Normal(0, 1))
        parts = ppl.Normal(mu * np.arange(2), 1) if stacked else [ppl.Normal(0, 1), ppl.Normal(mu, 1)]
        mixture = ppl.Mixture([0.3, 0.7], parts)
        likelihood("y", mixture, y)
        prior("z", mixture.labels(y))
        derived("second", mixture.label_probabilities(y)[:, 1])

    idata, mu = ppl.sample(mixed(), cores=1, seed=1), np.linspace(-6, 6, 601)[:, None]
    first, second = 0.3 * stats.norm.pdf(y.data[:3]), 0.7 * stats.norm.pdf(y.data[:3], mu)
    weights = softmax(np.log(first + second).sum(1) - mu[:, 0] ** 2 / 2)
    exact = np.append(weights @ (second / (first + second)), 0.7)
    assert summed(idata) == ["z"]
    assert_mean(idata, "z", exact)
    assert_mean(idata, "second", exact)


@short_run
def test_a_checkpoint_that_sampled_the_labels_goes_on_with_them_summed_out(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(assignment, "worth_summing", lambda *_: [])
        first = ppl.sample(occupancy(), **SHORT | {"draws": 25}, average="z", checkpoint=tmp_path / "run")
    with pytest.warns(ppl.SamplingWarning, match="went on from the stored values"):
        later = ppl.sample(occupancy(), **SHORT, average="z", checkpoint=tmp_path / "run")
    assert (summed(first), summed(later)) == ([], ["z"])
    assert later["posterior"].isel(draw=slice(25)).equals(first["posterior"])
    np.testing.assert_allclose(
        later["posterior_mean"]["z"].sum("site"), later["posterior"]["occupied"].mean("draw")
    )


def mixture():
    w, mu = prior("w", ppl.Dirichlet([2, 2, 2])), prior("mu", ppl.Normal([-2, 0, 2], 0.5))
    likelihood("y", ppl.Normal(mu[prior("z", ppl.Categorical(w), shape=8)], 1), None)


def visits():
    z = prior("z", ppl.Bernoulli(prior("psi", ppl.Beta(2, 2))), shape=6)
    used = prior("used", ppl.Bernoulli(0.7 * z[np.repeat(np.arange(6), [1, 3, 2, 2, 4, 1])]))
    likelihood("y", ppl.Binomial(3, used * prior("p", ppl.Beta(2, 2))), None)


def change():
    tau, rates = prior("tau", ppl.DiscreteUniform(0, 29)), prior("rates", ppl.Gamma(4, 2), shape=2)
    likelihood("y", ppl.Poisson(np.where(np.arange(30) < tau, rates[0], rates[1])), None)


def seasons():
    stay, states = prior("stay", ppl.Beta(2, 2)), []
    for t in range(4):
        states.append(prior(f"z{t}", ppl.Bernoulli(states[-1] * stay if t else 0.8), shape=3))
    likelihood("y", ppl.Bernoulli(np.stack(states) * prior("p", ppl.Beta(2, 2))), None)


@pytest.mark.slow
@pytest.mark.parametrize("declare", [mixture, visits, change, seasons])
def test_calibration_through_the_sum(declare, monkeypatch):
    found, original = [], assignment.worth_summing
    monkeypatch.setattr(assignment, "worth_summing", lambda *a: found.append(original(*a)) or found[-1])
    assert ppl.calibrate(ppl.model(declare)(), runs=100, seed=1, cores=1, progress=False).passed
    assert len(found) >= 100 and all(found)
