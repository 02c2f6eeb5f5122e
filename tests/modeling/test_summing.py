"""Summing out: the marginal density and its gradient against enumeration, and the draws against the conditional."""

import itertools

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logsumexp

import ppl
from ppl import factor, likelihood, prior
from ppl.compiler.cost import operation_count
from ppl.expressions.graph.node import evaluate
from ppl.expressions.random import evaluate_draws
from ppl.modeling.rewrites.summing.marginal import summed_out, worth_summing

RNG = np.random.default_rng(0)
Y, COUNTS = RNG.normal(size=40), RNG.poisson(2, 40)
SEEN = np.array([[0, 0, 0], [1, 0, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0]])
SITE = np.array([3, 0, 0, 1, 3, 3, 3, 3, 3, 1, 4])


def reals(size=()):
    return prior("a", ppl.Normal(0, 1), shape=size)


def probability(name):
    return prior(name, ppl.Beta(2, 2))


def labels(count=3, size=4):
    z = prior("z", ppl.Categorical(ppl.softmax(reals(count))), shape=size)
    mu, sigma = prior("mu", ppl.Normal(0, 1), shape=count), prior("sigma", ppl.HalfNormal(1), shape=count)
    likelihood("y", ppl.Normal(mu[z], sigma[z]), Y[:size])


def many_labels():
    labels(14, 2)


def vector_labels():
    z = prior("z", ppl.Bernoulli(0.3), shape=4)
    likelihood("y", ppl.MvNormal(reals((2, 2))[z], [[1, 0.5], [0.5, 1]]), Y[:8].reshape(4, 2))


def regressions():
    z = prior("z", ppl.Bernoulli(0.3), shape=4)
    likelihood("y", ppl.Normal((reals((2, 7))[z] * Y[:28].reshape(4, 7)).sum(-1), 1), Y[:4])


def occupancy():
    z = prior("z", ppl.Bernoulli(probability("psi")), shape=5)
    likelihood("y", ppl.Bernoulli(z[:, None] * probability("p")), SEEN)


def heterogeneous_capture():
    z = prior("z", ppl.Bernoulli(probability("psi")), shape=5)
    likelihood("y", ppl.Bernoulli((z * expit(reals(5)))[:, None]), SEEN)


def binomial_occupancy():
    z = prior("z", ppl.Bernoulli(probability("psi")), shape=5)
    likelihood("y", ppl.Binomial(3, z * probability("p")), SEEN.sum(1))


def visits_with_gaps():
    z = prior("z", ppl.Bernoulli(probability("psi")), shape=5)
    p = expit(reals() * Y[:15].reshape(5, 3))
    likelihood("y", ppl.Bernoulli(z[:, None] * p), np.where(np.eye(5, 3), np.nan, SEEN), missing="omit")


def uneven_visits():
    z = prior("z", ppl.Bernoulli(logit_p=prior("b", ppl.Normal(0, 1)) * Y[:5]))
    likelihood(
        "y", ppl.Bernoulli(z[SITE] * expit(RNG.normal(size=(11, 8)) @ reals(8))), SITE % 2 * (Y[:11] > 0)
    )


def nested_occupancy():
    z = prior("z", ppl.Bernoulli(probability("psi")), shape=3)
    w = prior("w", ppl.Bernoulli(z[:, None] * probability("theta")), shape=(3, 2))
    likelihood("y", ppl.Binomial(2, w * probability("p")), [[0, 0], [1, 0], [2, 1]])


def two_labels():
    z, w = prior("z", ppl.Bernoulli(0.4), shape=3), prior("w", ppl.DiscreteUniform(0, 2), shape=3)
    likelihood("y", ppl.Normal(reals((2, 3))[z, w], 1), Y[:3])


def abundance():
    n = prior("n", ppl.Binomial(15, probability("share")), shape=2)
    likelihood("y", ppl.Binomial(n[:, None], probability("p")), [[3, 5, 4], [0, 1, 0]])


def change(before, low=0, high=39):
    def declare():
        tau = prior("tau", ppl.DiscreteUniform(low, high))
        rates = prior("rates", ppl.Gamma(2, 1), shape=2)
        counts = np.where(np.arange(40) % 7, COUNTS, np.nan)
        likelihood("y", ppl.Poisson(before(tau, np.arange(40), rates)), counts, missing="omit")

    return declare


def two_changes():
    first, second = prior("first", ppl.DiscreteUniform(0, 13)), prior("second", ppl.DiscreteUniform(5, 19))
    t, a = np.arange(20), reals(3)
    likelihood("y", ppl.Normal(np.where(t < first, a[0], np.where(t < second, a[1], a[2])), 1), Y[:20])


def hidden_chain(count=3, shape=(5,), axis=0):
    z = prior("z", ppl.DiscreteUniform(0, count - 1), shape=shape)
    moves, steps = ppl.softmax(reals((count, count))), np.moveaxis(z, axis, 0)
    factor("moves", ppl.Categorical(moves[steps[:-1]]).logp(steps[1:]))
    likelihood("y", ppl.Normal(prior("mu", ppl.Normal(0, 1), shape=count)[z], 1), Y[: z.size].reshape(shape))


def varying_chain():
    z = prior("z", ppl.Bernoulli(0.5), shape=6)
    factor("stay", reals() * Y[:5] * (z[1:] == z[:-1]))
    likelihood("y", ppl.Normal(z + 0.3 * np.append(0, z[:-1]), 1), Y[:6])


def survival():
    z = prior("z", ppl.Bernoulli(0.5), shape=(3, 3))
    factor("alive", ppl.Bernoulli(z[:, :-1] * probability("phi")).logp(z[:, 1:]))
    likelihood("y", ppl.Bernoulli(z * probability("p")), SEEN[1:4])


def seasons():
    stay, arrive, states = probability("stay"), probability("arrive"), []
    for t in range(3):
        p = np.where(states[-1], stay, arrive) if t else 0.5
        states.append(prior(f"z{t}", ppl.Bernoulli(p), shape=3))
    likelihood("y", ppl.Bernoulli(np.stack(states, 1) * probability("p")), SEEN[1:4])


def model_choice():
    k = prior("k", ppl.DiscreteUniform(1, 3))
    likelihood("y", ppl.StudentT(k, reals(), 1), Y)


CASES = {
    f.__name__: f
    for f in (
        *(labels, many_labels, vector_labels, regressions, two_labels, abundance, model_choice, two_changes),
        *(
            occupancy,
            heterogeneous_capture,
            binomial_occupancy,
            visits_with_gaps,
            uneven_visits,
            nested_occupancy,
        ),
        *(hidden_chain, varying_chain, survival, seasons),
    )
} | {
    "two steps": lambda: hidden_chain(2, (2,)),
    "many states": lambda: hidden_chain(7, (3,)),
    "chains in columns": lambda: hidden_chain(2, (4, 2)),
    "chains in rows": lambda: hidden_chain(2, (2, 4), 1),
    "change": change(lambda tau, t, r: np.where(t < tau, r[0], r[1])),
    "change by index": change(lambda tau, t, r: r[(t - tau >= 0).astype(int)], -3, 45),
    "change, unsorted": change(
        lambda tau, t, r: r[0] * (tau > 9 * Y + 20) + r[1] * (tau <= 9 * Y + 20), 10, 30
    ),
    "change both ways": change(lambda tau, t, r: r[0] + r[1] * (tau * Y > 5)),
    "hinge": change(lambda tau, t, r: r[0] + r[1] * np.maximum(t - tau, 0)),
    "window": change(lambda tau, t, r: np.where((t >= tau) & (t < tau + 5), r[0], r[1])),
}


def discrete(model):
    return [name for name, own in model.priors.items() if own.dist.support.discrete]


def enumerated(model, point):
    """Every state of the discrete variables, as rows, and the joint log-density of each."""
    priors = [model.priors[name] for name in discrete(model)]
    ranges = [
        range(int(p.node.op.bounds[0]), int(p.node.op.bounds[1]) + 1)
        for p in priors
        for _ in range(p.node.size)
    ]
    states = np.array(list(itertools.product(*ranges)), float)
    parts = np.split(states, np.cumsum([p.node.size for p in priors]), axis=1)
    inputs = {p.node: part.reshape(-1, *p.shape) for p, part in zip(priors, parts)}
    inputs |= {model.priors[name].node: np.asarray(value)[None] for name, value in point.items()}
    terms = evaluate(list(model.terms.values()), inputs, batched=True)
    return states, sum(term.reshape(len(term), -1).sum(1) for term in terms)


@pytest.mark.parametrize("case", CASES)
def test_the_marginal_and_the_conditional_are_those_of_enumeration(case):
    model, rng = ppl.model(CASES[case])(), np.random.default_rng(1)
    names = discrete(model)
    assert sorted(worth_summing(model, names)) == sorted(names)
    marginal = summed_out(model, names)
    point = {name: rng.uniform(0.2, 0.8, own.shape) for name, own in marginal.model.priors.items()}
    states, logs = enumerated(model, point)
    assert marginal.model.log_density(point) == pytest.approx(logsumexp(logs), abs=1e-9)

    direction = {name: rng.normal(size=np.shape(value)) for name, value in point.items()}
    ahead, behind = (
        logsumexp(enumerated(model, {name: point[name] + h * direction[name] for name in point})[1])
        for h in (1e-6, -1e-6)
    )
    slope = sum(np.sum(part * direction[name]) for name, part in marginal.model.gradient(point).items())
    assert slope == pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-6)

    count, inputs = 4000, {model.priors[name].node: np.asarray(value)[None] for name, value in point.items()}
    *drawn, reported = evaluate_draws(
        [*marginal.draws.values(), marginal.log_probability], inputs, rng, count
    )
    number = {tuple(state): k for k, state in enumerate(states)}
    found = np.array([number[tuple(row)] for row in np.hstack([x.reshape(count, -1) for x in drawn])])
    exact = logs - logsumexp(logs)
    np.testing.assert_allclose(reported, exact[found], atol=1e-9)
    expected, seen = count * np.exp(exact), np.bincount(found, minlength=len(states))
    common = expected > 10
    pooled = [np.append(x[common], x[~common].sum() + 1) for x in (seen, expected)]
    assert stats.chisquare(*pooled).pvalue > 1e-4


def spike_and_slab():
    z = prior("z", ppl.Bernoulli(0.5), shape=4)
    likelihood("y", ppl.Normal(z * reals(4), 0.01), Y[:4])


def switched_scale():
    z = prior("z", ppl.Bernoulli(0.5), shape=4)
    likelihood("y", ppl.Normal(prior("b", ppl.Normal(0, np.where(z, 1, 0.01))), 1), Y[:4])


def coupled(term, size=4):
    return lambda: factor("f", reals() * term(prior("z", ppl.Bernoulli(0.5), shape=size)))


def costly():
    tau = prior("tau", ppl.DiscreteUniform(0, 999))
    likelihood("y", ppl.Normal(reals() * np.maximum(np.arange(1000) - tau, 0), 1), np.zeros(1000))


@pytest.mark.parametrize(
    "declare",
    [
        spike_and_slab,
        switched_scale,
        costly,
        coupled(lambda z: z.sum() ** 2),
        coupled(lambda z: z * np.roll(z, 1)),
        coupled(lambda z: z[:-2] * z[1:-1] * z[2:]),
        coupled(lambda z: np.cumsum(z) ** 2, 9),
        coupled(lambda z: z[z]),
        lambda: prior("z", ppl.Bernoulli(0.5), shape=4),
        lambda: prior("n", ppl.Poisson(np.exp(reals()))),
    ],
)
def test_what_has_no_cheap_sum_is_left_alone(declare):
    model = ppl.model(declare)()
    assert worth_summing(model, discrete(model)) == []


@pytest.mark.parametrize("level, jump", [(0, 1), (1e7, 1), (0, 1e7)])
def test_a_change_in_a_normal_mean_keeps_its_digits(level, jump):
    t = np.arange(60)
    y = np.random.default_rng(0).normal(level + jump * (t >= 25))

    @ppl.model
    def shifted():
        before = t < ppl.prior("tau", ppl.DiscreteUniform(0, 59))
        mu, sd = ppl.prior("mu", ppl.Flat(), shape=2), ppl.prior("sd", ppl.HalfFlat(), shape=2)
        ppl.likelihood("y", ppl.Normal(np.where(before, mu[0], mu[1]), np.where(before, sd[0], sd[1])), y)

    model, point = shifted(), {"mu": [level + 0.1, level + jump], "sd": [0.9, 1.2]}
    truth = np.logaddexp.reduce([model.log_density(point | {"tau": tau}) for tau in t])
    assert summed_out(model, ["tau"]).model.log_density(point) == pytest.approx(truth, abs=1e-7)


def test_a_change_point_takes_linear_time():
    @ppl.model
    def series(n):
        tau, a = prior("tau", ppl.DiscreteUniform(0, n - 1)), reals(2)
        likelihood("y", ppl.StudentT(4, np.where(np.arange(n) < tau, a[0], a[1]), 1), RNG.normal(size=n))

    models = series(1000), series(10_000)
    assert all(worth_summing(model, ["tau"]) for model in models)
    small, large = (operation_count([*summed_out(model, ["tau"]).model.terms.values()]) for model in models)
    assert large < 11 * small
