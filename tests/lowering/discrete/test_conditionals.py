"""General conditionals: each change in log-density against NumPy on the whole model."""

import ctypes

import numpy as np
import pytest
from spellings import SPELLINGS, enumerated, noise, spelt, target_of

import ppl
from ppl import plugin
from ppl.plugin.discrete import commit_if, conditionals, load_sites, propose
from ppl.plugin.lowlevel import compile_for


def _walk(work):
    sites = work.sites
    load_sites(sites, work.position)
    for k in range(len(work.moves)):
        work.changes[k] = propose(sites, work.moves[k, 0], work.moves[k, 1])
        commit_if(sites, work.moves[k, 2] == 1 and work.changes[k] > -np.inf)
    return 0


def assert_changes_are_exact(target):
    """Along a random walk of changes, some kept and some undone."""
    states, exact = enumerated(target)
    exact = np.where(np.isnan(exact), -np.inf, exact)
    sites, rng, row = conditionals(target), np.random.default_rng(0), np.argmax(exact)
    where = rng.integers(target.dim, size=300)
    moves = np.stack([where, rng.integers(sites["choices"][where]), rng.integers(2, size=300)], axis=1)
    work = plugin.Record(
        {"sites": sites, "position": states[row] * 1.0, "moves": moves, "changes": np.zeros(300)}
    )
    function = compile_for(_walk, work)
    ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(function)(work.address)
    for (site, choice, keep), change in zip(moves, work["changes"]):
        choices = np.array(np.unravel_index(row, sites["choices"]))
        choices[site] = choice
        new = np.ravel_multi_index(choices, sites["choices"])
        assert change == pytest.approx(exact[new] - exact[row], abs=1e-10)
        row = new if keep and change > -np.inf else row
    return sites["local"]


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    local = assert_changes_are_exact(target_of(spelt(name), a=0.6))
    assert local == (name not in ("running sum", "pointers"))


def chances(*shape):
    return np.random.default_rng(shape).dirichlet(np.ones(shape[-1]), shape[:-1])


def mixture(a):
    z = ppl.prior("z", ppl.Categorical(chances(20)), shape=4)
    ppl.likelihood("y", ppl.Normal((a * noise(20))[z], np.exp(noise(20, 1)[:, 0] * a)[z]), noise(4))


def markov(classes, spelling):
    def declare(a):
        z = ppl.prior("z", ppl.DiscreteUniform(0, classes - 1), shape=4)
        ppl.factor("steps", spelling(a * noise(classes, classes), z))

    return declare


def scalars(a):
    z = 0
    for k in range(6):
        z = ppl.prior(f"z{k}", ppl.Categorical(ppl.constant(chances(3, 3))[z]))
        ppl.likelihood(f"y{k}", ppl.Poisson(np.exp(a * z)), k)


def change_points(a):
    start = ppl.prior("start", ppl.DiscreteUniform(-3, 30))
    end = ppl.prior("end", ppl.DiscreteUniform(10, 40))
    t = np.arange(40)
    ppl.likelihood("y", ppl.Normal(np.where((t > start) & (t < end), a, 0), 2), noise(40))
    ppl.likelihood("w", ppl.Normal(np.where(t > start, a, 0), 2), noise(40))


def bounded(a):
    n = ppl.prior("n", ppl.Binomial(6, 0.4))
    k = ppl.prior("k", ppl.Binomial(n, 0.3), shape=2)
    ppl.likelihood("y", ppl.Uniform(0, 1 + k.sum() * a), 1.7)


def indicators(a):
    z = ppl.prior("z", ppl.Bernoulli(0.3), shape=9)
    rates = (abs(noise(12, 9)) * (noise(12, 9) > 0.3)) @ (z * a)
    ppl.likelihood("y", ppl.Poisson(rates), np.zeros(12))
    ppl.factor("sparse", -np.sqrt(rates))


def infinite_summands(a):
    z = ppl.prior("z", ppl.Binomial(2, 0.5), shape=7)
    ppl.factor("product", np.exp(np.log(z * a).sum()))


def joined_scalars(a):
    z = np.stack([ppl.prior(f"z{k}", ppl.Binomial(1 + k % 2, 0.4)) for k in range(8)])
    ppl.factor("total", -np.sqrt(1 + (a * z[1:] * z[:-1]).sum()) * z.sum())


PRIORS = {
    **{f.__name__: f for f in (mixture, scalars, change_points, bounded, indicators)},
    **{f.__name__: f for f in (infinite_summands, joined_scalars)},
    "markov, indexed": markov(3, lambda t, z: t[z[:-1], z[1:]]),
    **{
        f"markov, {name}, {classes}": markov(classes, spelling)
        for classes in (3, 8)
        for name, spelling in {
            "rows": lambda t, z: ppl.Categorical(ppl.softmax(t)[z[:-1]]).logp(z[1:]),
            "logits": lambda t, z: ppl.Categorical(logit_p=t[z[:-1]]).logp(z[1:]),
        }.items()
    },
}


@pytest.mark.parametrize("name", PRIORS)
def test_priors_cost_only_the_terms_that_they_touch(name):
    model = ppl.model(lambda: PRIORS[name](ppl.prior("a", ppl.Normal(0, 1))))()
    assert assert_changes_are_exact(target_of(model, model.latents[1:], a=0.6))
