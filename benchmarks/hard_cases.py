"""Hard posteriors as the textbook writes them, each with the forms that an expert would try by hand.

The forms by hand use only the API of release 0.1, so that `hard.py` can run them there.
"""

import functools
import importlib.util
import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cases
import numpy as np
from scipy.special import expit

import ppl


class Case(NamedTuple):
    """Functions that build a model. Its least ESS is over the variables that all its forms record."""

    textbook: Callable
    by_hand: Sequence[Callable]


def centred_or_not(model, *data, forms=(False, True)):
    """A model that passes its keywords on to its hierarchical priors. `forms` may leave out a hopeless one."""
    build = functools.partial(ppl.model(model), *data)
    return Case(build, [functools.partial(build, noncentered=form) for form in forms])


def schools(errors, **form):
    mu, tau = ppl.prior("mu", ppl.Normal(0, 5)), ppl.prior("tau", ppl.HalfCauchy(5))
    theta = ppl.prior("theta", ppl.Normal(mu, tau), shape=8, **form)
    sd = errors * np.array([15, 10, 16, 11, 9, 11, 10, 18])
    ppl.likelihood("y", ppl.Normal(theta, sd), [28, 8, -3, 7, -1, 1, 18, 12])


def funnel(**form):
    ppl.prior("x", ppl.Normal(0, np.exp(ppl.prior("v", ppl.Normal(0, 3)) / 2)), shape=9, **form)


def unbalanced(**form):
    rng = np.random.default_rng(0)
    sizes = np.maximum(1, rng.lognormal(1.5, 2, 60)).astype(int)
    law = ppl.Normal(ppl.prior("mu", ppl.Normal(0, 2)), ppl.prior("tau", ppl.HalfNormal(1)))
    theta = ppl.prior("theta", law, shape=60, **form)
    ppl.likelihood(
        "y", ppl.Binomial(sizes, logit_p=theta), rng.binomial(sizes, expit(rng.normal(-1, 0.5, 60)))
    )


def sparse_regression(scale, rows, truth, **form):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, len(scale)))
    beta = ppl.prior("beta", ppl.Normal(0, scale), **form)
    y = x[:, :4] @ truth + rng.normal(size=rows)
    ppl.likelihood("y", ppl.Normal(x @ beta, ppl.prior("sigma", ppl.HalfNormal(2))), y)


def horseshoe(**form):
    scale = ppl.prior("tau", ppl.HalfCauchy(0.1)) * ppl.prior("lam", ppl.HalfCauchy(1), shape=60)
    sparse_regression(scale, 200, [3, -2, 1, 0.5], **form)


def spike_and_slab(**form):
    sparse_regression(
        np.where(ppl.prior("z", ppl.Bernoulli(0.5), shape=10), 2, 0.01), 50, [0.5, -0.4, 0.3, 0.2], **form
    )


def varying_slopes(**form):
    rng = np.random.default_rng(0)
    group, x = rng.choice(40, 600, p=rng.dirichlet(np.ones(40))), rng.normal(size=600)
    truth = rng.multivariate_normal([1, 0.5], [[1, 0.1], [0.1, 0.04]], 40)[group]
    sd, corr = ppl.prior("sd", ppl.HalfNormal(1), shape=2), ppl.prior("corr", ppl.LKJCholesky(2, 2))
    law = ppl.MvNormal(ppl.prior("mu", ppl.Normal(0, 5), shape=2), chol=sd[:, None] * corr)
    effects = ppl.prior("effects", law, shape=(40, 2), **form)
    noise = ppl.Normal(effects[group, 0] + effects[group, 1] * x, ppl.prior("sigma", ppl.HalfNormal(1)))
    ppl.likelihood("y", noise, truth[:, 0] + truth[:, 1] * x + rng.normal(size=600))


def crossed(**form):
    rng, logits, truth = np.random.default_rng(0), ppl.prior("intercept", ppl.Normal(0, 2)), 0.5
    for name, count, sd in (("subject", 60, 1.0), ("item", 25, 0.15)):
        level, law = rng.integers(count, size=1500), ppl.Normal(0, ppl.prior(f"sd_{name}", ppl.HalfNormal(1)))
        logits = logits + ppl.prior(name, law, shape=count, **form)[level]
        truth = truth + rng.normal(0, sd, count)[level]
    ppl.likelihood("y", ppl.Bernoulli(logit_p=logits), rng.binomial(1, expit(truth)))


def latent_series(counts, **form):
    rng, truth = np.random.default_rng(0), np.zeros(500)
    for t in range(1, 500):
        truth[t] = 0.97 * truth[t - 1] + 0.15 * rng.normal()
    mu, rho = ppl.prior("mu", ppl.Normal(0, 3)), ppl.prior("rho", ppl.Uniform(0, 1))
    law = ppl.AR(np.stack([rho]), ppl.prior("sigma", ppl.HalfNormal(1)), init_dist=ppl.Normal(0, 1))
    x = mu + ppl.prior("x", law, shape=500, **form)
    if counts:
        ppl.likelihood("y", ppl.Poisson(np.exp(x)), rng.poisson(np.exp(1 + truth)))
    else:
        ppl.likelihood("y", ppl.Normal(0, np.exp(x / 2)), np.exp(truth / 2) * rng.normal(size=500))


def local_level(**form):
    rng = np.random.default_rng(0)
    law = ppl.GaussianRandomWalk(0, ppl.prior("drift", ppl.HalfNormal(1)), init_dist=ppl.Normal(0, 5))
    noise = ppl.Normal(ppl.prior("level", law, shape=200, **form), ppl.prior("sigma", ppl.HalfNormal(1)))
    ppl.likelihood("y", noise, rng.normal(0, 0.1, 200).cumsum() + rng.normal(0, 0.5, 200))


def gaussian_process(**form):
    rng, x = np.random.default_rng(0), np.linspace(0, 10, 30)
    sd, length = ppl.prior("sd", ppl.HalfNormal(2)), ppl.prior("length", ppl.LogNormal(0.5, 0.5))
    cov = sd**2 * np.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + 1e-4 * np.eye(30)
    f = ppl.prior("f", ppl.MvNormal(0, cov), **form)
    ppl.likelihood("y", ppl.Poisson(np.exp(3 + f)), rng.poisson(np.exp(3 + np.sin(x))))


def disease_map(**form):
    rng, (i, j) = np.random.default_rng(0), np.indices((12, 12))
    law = ppl.ICAR(ppl.Lattice((12, 12), periodic=False), ppl.prior("sigma", ppl.HalfNormal(1)))
    rate = np.exp(ppl.prior("intercept", ppl.Normal(0, 5)) + ppl.prior("phi", law, **form))
    ppl.likelihood("y", ppl.Poisson(rate), rng.poisson(np.exp(2 + 0.3 * np.sin(i / 3) * np.cos(j / 4))))


def radon(data, **form):
    def effect(name):
        mu, sd = ppl.prior(f"mu_{name}", ppl.Normal(0, 10)), ppl.prior(f"sd_{name}", ppl.HalfNormal(1))
        return ppl.prior(name, ppl.Normal(mu, sd), shape=int(data["J"]), **form)[data["county_idx"] - 1]

    mean = effect("a") + effect("b") * data["floor_measure"]
    ppl.likelihood("y", ppl.Normal(mean, ppl.prior("sigma", ppl.HalfNormal(1))), data["log_radon"])


def election(data, **form):
    black, female = data["black"], data["female"]
    x = np.column_stack([np.ones(len(black)), black, female, data["v_prev_full"], black * female])
    logits = x @ ppl.prior("beta", ppl.Normal(0, 100), shape=5)
    for name in ("age", "edu", "age_edu", "state", "region_full"):
        law = ppl.Normal(0, ppl.prior(f"sd_{name}", ppl.HalfNormal(1)))
        logits = logits + ppl.prior(name, law, shape=int(data[f"n_{name}"]), **form)[data[name] - 1]
    ppl.likelihood("y", ppl.Bernoulli(logit_p=logits), data["y"])


def seasonal_level(data, **form):
    sigma, y = ppl.prior("sigma", ppl.Ordered(ppl.HalfStudentT(4, 1)), shape=3), np.array(data["y"])
    walk = ppl.GaussianRandomWalk(0, sigma[1], init_dist=ppl.Normal(y.mean(), 1))
    pattern = ppl.AR(-np.ones(11), sigma[0], init_dist=ppl.Normal(0, 1))
    mean = ppl.prior("level", walk, shape=len(y)) + ppl.prior("seasonal", pattern, shape=len(y), **form)
    slopes = ppl.prior("slopes", ppl.Flat(), shape=2)
    ppl.likelihood("y", ppl.Normal(mean + np.column_stack([data["x"], data["w"]]) @ slopes, sigma[2]), y)


def declared_or_summed(model):
    """A model that declares its discrete variables, unless it is told to sum them out by hand."""
    build = ppl.model(model)
    return Case(build, [build, functools.partial(build, summed=True)])


def occupancy(summed=False):
    rng = np.random.default_rng(0)
    forest, wind = rng.normal(size=300), rng.normal(size=(300, 4))
    y = rng.binomial(1, rng.binomial(1, expit(forest))[:, None] * expit(-0.7 - 0.5 * wind))
    a, b = ppl.prior("a", ppl.Normal(0, 2), shape=2), ppl.prior("b", ppl.Normal(0, 2), shape=2)
    presence, detection = ppl.Bernoulli(logit_p=a[0] + a[1] * forest), b[0] + b[1] * wind
    if summed:
        present = presence.logp(1) + ppl.Bernoulli(logit_p=detection).logp(y).sum(1)
        ppl.factor("y", np.where(y.any(1), present, np.logaddexp(present, presence.logp(0))))
    else:
        ppl.likelihood("y", ppl.Bernoulli(ppl.prior("z", presence)[:, None] * expit(detection)), y)


def mixture(summed=False):
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-3, 0, 3.5], 500, p=[0.3, 0.4, 0.3]))
    w, mu = (
        ppl.prior("w", ppl.Dirichlet(np.full(3, 4))),
        ppl.prior("mu", ppl.Ordered(ppl.Normal(0, 5)), shape=3),
    )
    sigma = ppl.prior("sigma", ppl.LogNormal(0, 0.5), shape=3)
    if summed:
        ppl.likelihood("y", ppl.Mixture(w, ppl.Normal(mu, sigma)), y)
    else:
        z = ppl.prior("z", ppl.Categorical(w), shape=len(y))
        ppl.likelihood("y", ppl.Normal(mu[z], sigma[z]), y)


def change_point(summed=False):
    years = np.arange(200)
    y = np.random.default_rng(0).poisson(np.where(years < 80, 3, 1.8))
    early, late = ppl.prior("early", ppl.Exponential(0.5)), ppl.prior("late", ppl.Exponential(0.5))
    if summed:
        events, before = np.cumsum(y) - y, years
        logs = (
            events * np.log(early)
            - before * early
            + (y.sum() - events) * np.log(late)
            - (200 - before) * late
        )
        ppl.factor("y", ppl.logsumexp(logs))
    else:
        change = ppl.prior("change", ppl.DiscreteUniform(0, 199))
        ppl.likelihood("y", ppl.Poisson(np.where(years < change, early, late)), y)


def regimes(summed=False):
    rng = np.random.default_rng(0)
    y = rng.normal(2 * (np.cumsum(rng.random(400) < 0.08) % 2))
    moves = ppl.prior("moves", ppl.Dirichlet(np.ones((2, 2))))
    mu = ppl.prior("mu", ppl.Ordered(ppl.Normal(0, 5)), shape=2)
    if summed:
        ppl.likelihood("y", ppl.HiddenMarkov(moves, ppl.Normal(mu, 1)), y)
    else:
        z = ppl.prior("z", ppl.Bernoulli(0.5), shape=len(y))
        ppl.factor("steps", np.log(moves)[z[:-1], z[1:]])
        ppl.likelihood("y", ppl.Normal(mu[z], 1), y)


SIMULATED = {
    "schools": centred_or_not(schools, 1),
    "schools_between": centred_or_not(schools, 0.5),
    "schools_strong": centred_or_not(schools, 0.1),
    "funnel": centred_or_not(funnel),
    "unbalanced": centred_or_not(unbalanced),
    "horseshoe": centred_or_not(horseshoe, forms=[True]),
    "spike_and_slab": centred_or_not(spike_and_slab, forms=[True]),
    "varying_slopes": centred_or_not(varying_slopes, forms=[True]),
    "crossed": centred_or_not(crossed),
    "volatility": centred_or_not(latent_series, False, forms=[True]),
    "counts": centred_or_not(latent_series, True),
    "local_level": centred_or_not(local_level, forms=[True]),
    "gaussian_process": centred_or_not(gaussian_process, forms=[True]),
    "disease_map": centred_or_not(disease_map),
    "occupancy": declared_or_summed(occupancy),
    "mixture": declared_or_summed(mixture),
    "change_point": declared_or_summed(change_point),
    "regimes": declared_or_summed(regimes),
}


@ppl.model
def well_measured(groups, rows, counts=False):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(groups), rows)
    law = ppl.Normal(ppl.prior("mu", ppl.Normal(0, 5)), ppl.prior("tau", ppl.HalfNormal(2)))
    means, truth = ppl.prior("means", law, shape=groups)[group], rng.normal(2, 1, groups)[group]
    if counts:
        ppl.likelihood("y", ppl.Poisson(np.exp(means)), rng.poisson(np.exp(truth)))
    else:
        ppl.likelihood("y", ppl.Normal(means, ppl.prior("sigma", ppl.HalfNormal(1))), rng.normal(truth, 0.5))


@ppl.model
def well_measured_slopes():
    rng, group = np.random.default_rng(0), np.repeat(np.arange(40), 50)
    x, truth = rng.normal(size=len(group)), rng.normal(size=(40, 2))[group]
    sd, corr = ppl.prior("sd", ppl.HalfNormal(1), shape=2), ppl.prior("corr", ppl.LKJCholesky(2, 2))
    law = ppl.MvNormal(ppl.prior("mu", ppl.Normal(0, 5), shape=2), chol=sd[:, None] * corr)
    effects = ppl.prior("effects", law, shape=(40, 2))
    noise = ppl.Normal(effects[group, 0] + effects[group, 1] * x, ppl.prior("sigma", ppl.HalfNormal(1)))
    ppl.likelihood("y", noise, rng.normal(truth[:, 0] + truth[:, 1] * x, 0.5))


NO_GAIN = {
    "line": functools.partial(cases.line, cases.load("line", None)),
    "30 groups of 50": functools.partial(well_measured, 30, 50),
    "20 groups of 20 counts": functools.partial(well_measured, 20, 20, counts=True),
    "50 groups of 8": functools.partial(well_measured, 50, 8),
    "500 groups of 5": functools.partial(well_measured, 500, 5),
    "40 slopes": well_measured_slopes,
}
"""Models whose declared form is as good as any."""


def stored(folder):
    """The cases whose data are in a folder: in `posteriordb`, and in `hard` with their models in `cases.py`."""
    found, posteriordb = {}, folder / "posteriordb"
    if posteriordb.exists():
        found["radon"] = centred_or_not(radon, cases.load(cases.RADON, posteriordb))
        found["election"] = centred_or_not(election, cases.load("election88-election88_full", posteriordb))
    for path in sorted(folder.glob("hard/*.json")):
        spec = importlib.util.spec_from_file_location("stored_cases", path.with_name("cases.py"))
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        build = functools.partial(module.load, path.stem)
        found[path.stem] = Case(build, [build])
        if path.stem == "state_space":  # Its Stan program writes the level as a factor.
            found["seasonal_level"] = centred_or_not(seasonal_level, json.loads(path.read_text()))
    return found
