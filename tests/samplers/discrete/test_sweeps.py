"""Discrete variables through `ppl.sample`, against enumeration and closed forms."""

import time

import numpy as np
import pytest
from scipy import special, stats
from spellings import SPELLINGS, enumerated, noise, target_of

import ppl

QUIET = dict(seed=1, progress=False, chains=2)


def assert_mean(idata, function, exact):
    found = ppl.expectation(idata, function)
    assert np.all(abs(found.mean - exact) < 4.5 * found.mcse), (found, exact)


def assert_matches_enumeration(model, sampler):
    idata = ppl.sample(model, sampler, draws=6000, **QUIET)
    states, exact = enumerated(target_of(model))
    chances, values = special.softmax(exact), np.array(model.variables["x"].values)[states]
    assert_mean(idata, lambda d: d["x"].stack(site=d["x"].dims[2:]), chances @ values)
    lp = idata.sample_stats["lp"].values
    assert abs(lp.mean() - chances @ np.where(chances > 0, exact, 0)) < 4.5 * ppl.diagnostics.mcse(lp)
    return idata.attrs["path"]


@pytest.mark.parametrize("sampler", [None, "gibbs", "single-site"])
@pytest.mark.parametrize(
    "name", ["plaquettes", "latent table", "class sizes", "running sum", "dense", "roll"]
)
def test_spellings(name, sampler):
    graph, values, energy, layers, _ = SPELLINGS[name]

    @ppl.model
    def model():
        x = ppl.field("x", graph, values=values)
        ppl.energy("H", energy(x, 0.6), beta=0.3)
        ppl.energy("lean", x * noise(*x.shape) + x, beta=0.2)

    path = assert_matches_enumeration(model(), sampler)
    assert ("general conditionals" in path) == (layers is None and name not in ("latent table", "plaquettes"))


@pytest.mark.parametrize("seed", range(9))
def test_random_hypergraphs(seed):
    rng = np.random.default_rng(seed)
    n, q = rng.integers(4, 7), 2 + seed % 3
    triples = np.array([rng.choice(n, 3, replace=False) for _ in range(n)])

    @ppl.model
    def model():
        x = ppl.field("x", int(n), values=range(q))
        ppl.energy(
            "H", rng.normal(size=n) * ppl.constant(rng.normal(size=(q, q, q)))[tuple(x[k] for k in triples.T)]
        )

    assert (
        assert_matches_enumeration(model(), [None, "gibbs", "single-site"][seed // 3])
        == "general conditionals"
    )


@pytest.mark.parametrize("sampler", ["gibbs", "single-site"])
def test_fair_bits_are_not_periodic(sampler):
    model = ppl.model(lambda: ppl.prior("z", ppl.Bernoulli(0.5), shape=4))()
    idata = ppl.sample(model, sampler, draws=5000, **QUIET)
    for total, times in enumerate([1, 4, 6, 4, 1]):
        assert_mean(idata, lambda d, total=total: d["z"].sum("z_dim_0") == total, times / 16)


def test_nothing_is_stale_between_blocks():
    model = ppl.model(lambda: ppl.prior("x", ppl.Normal(2 * ppl.prior("z", ppl.Bernoulli(0.3)), 1)))()
    idata = ppl.sample(model, draws=10000, **QUIET)
    assert_mean(idata, "z", 0.3)
    assert_mean(idata, "x", 0.6)
    assert_mean(idata, lambda d: (d["x"] - 0.6) ** 2, 1.84)
    for draw in range(20):
        values = {name: idata.posterior[name].values[0, draw] for name in ("x", "z")}
        assert idata.sample_stats["lp"].values[0, draw] == pytest.approx(model.log_density(values))


@pytest.mark.parametrize("sampler", [None, {"x": ppl.samplers.RandomWalk(scale=0.7)}])
def test_a_bound_that_depends_on_the_block(sampler):
    model = ppl.model(lambda: ppl.prior("x", ppl.Uniform(0, 1 + ppl.prior("z", ppl.Bernoulli(0.5)))))()
    idata = ppl.sample(model, sampler, draws=10000, **QUIET)
    assert_mean(idata, "z", 0.5)
    assert_mean(idata, "x", 0.75)


def test_the_most_values_that_are_listed():
    @ppl.model
    def model():
        ppl.likelihood("y", ppl.Binomial(ppl.prior("n", ppl.DiscreteUniform(1, 2048)), 0.02), 30)

    idata, n = ppl.sample(model(), **QUIET), np.arange(1, 2049)
    assert_mean(idata, "n", np.average(n, weights=stats.binom(n, 0.02).pmf(30)))
    assert "Gibbs" in idata.attrs["samplers"]


def test_the_default_crosses_between_the_phases_of_any_field():
    @ppl.model
    def model():
        x = ppl.field("x", ppl.Lattice((8, 8), periodic=True))
        ppl.energy("H", -abs(x + np.roll(x, 1, 0) + np.roll(x, 1, 1)), beta=2)
        ppl.derived("m", x.mean())

    idata = ppl.sample(model(), init={"x": -1}, keep=["m"], **QUIET)
    assert idata.attrs["path"] == "stencil thresholds"
    assert_mean(idata, "m", 0)


STEPS = np.array([[0.8, 0.1, 0.1], [0.3, 0.5, 0.2], [0.1, 0.3, 0.6]])


@ppl.model
def labels(y, penalty=0.0):
    z = ppl.prior("z", ppl.DiscreteUniform(0, 2), shape=len(y))
    ppl.factor("steps", ppl.Categorical(ppl.constant(STEPS)[z[:-1]]).logp(z[1:]))
    ppl.factor("sizes", penalty * np.sqrt(np.bincount(z, minlength=3)))
    ppl.likelihood("y", ppl.Normal(z, 0.7), y)


def test_a_hidden_markov_chain_against_the_forward_backward_recursion():
    y = 1 + noise(40)
    fits = stats.norm(np.arange(3), 0.7).pdf(y[:, None])
    forward, backward = fits.copy(), np.ones_like(fits)
    for t in range(1, len(y)):
        forward[t] *= forward[t - 1] @ STEPS
        backward[-1 - t] = STEPS @ (fits[-t] * backward[-t])
    joint = forward * backward
    assert_mean(ppl.sample(labels(y), draws=5000, **QUIET), "z", joint @ np.arange(3) / joint.sum(1))


def test_a_sweep_over_labels_is_linear_in_their_number():
    def seconds_per_label(n, draws):
        model, start = labels(1 + noise(n), penalty=0.5), time.process_time()
        ppl.sample(model, draws=draws, warmup=0, keep=[], seed=1, progress=False, chains=1)
        return (time.process_time() - start) / n / draws

    seconds_per_label(50, 1)
    assert seconds_per_label(30000, 5) < 10 * seconds_per_label(100, 1500)  # Quadratic would be 300 times.


@pytest.mark.parametrize("sampler", ["gibbs", "single-site"])
def test_priors_with_a_fixed_sum_still_move(sampler):
    @ppl.model
    def model():
        z = ppl.prior("z", ppl.Binomial(2, special.expit(noise(6))), shape=6)
        ppl.factor("fixed", np.where(z.sum() == 6, 0, -np.inf))

    idata = ppl.sample(model(), sampler, init={"z": 1}, draws=5000, **QUIET)
    states, exact = enumerated(target_of(model(), ["z"]))
    assert_mean(idata, "z", special.softmax(exact) @ states)
    assert idata.attrs["path"] == "general conditionals + pairs"


def test_two_fields_in_one_energy():
    @ppl.model
    def model():
        lattice = ppl.Lattice((2, 3), periodic=False)
        x, y = ppl.field("x", lattice), ppl.field("y", lattice, values=(0, 1, 2))
        ppl.energy("H", np.multiply(*x.pairs()) * np.equal(*y.pairs()), beta=0.6)
        ppl.energy("G", x * y, beta=0.4)

    idata, exact = ppl.sample(model(), draws=5000, **QUIET), ppl.enumerate_states(model())
    assert_mean(idata, "H", exact.expectation("H"))
    assert_mean(idata, "G", exact.expectation("G"))
