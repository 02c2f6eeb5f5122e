"""The models that are validated and timed: cases from posteriordb, and simulated regressions.

A case is a function from a dict of data to a model. `peer_cases` has the same models for Stan and PyMC.
"""

import json
from pathlib import Path

import numpy as np
import series_cases
from scipy.special import expit

import ppl


@ppl.model
def line(data):
    a = ppl.prior("a", ppl.Normal(0, 10))
    b = ppl.prior("b", ppl.Normal(0, 10))
    sigma = ppl.prior("sigma", ppl.HalfNormal(5))
    ppl.likelihood("y", ppl.Normal(a * data["x"] + b, sigma), data["y"])


def regression(coefficients, noise):
    @ppl.model
    def linear(data):
        beta = ppl.prior("beta", coefficients, shape=data["K"])
        sigma = ppl.prior("sigma", noise)
        ppl.likelihood("y", ppl.Normal(data["X"] @ beta, sigma), data["y"])

    return linear


@ppl.model
def autoregression(data):
    alpha = ppl.prior("alpha", ppl.Normal(0, 10))
    beta = ppl.prior("beta", ppl.Normal(0, 10), shape=data["K"])
    sigma = ppl.prior("sigma", ppl.HalfCauchy(2.5))
    ppl.likelihood("y", ppl.Normal(alpha + data["X"] @ beta, sigma), data["y"])


@ppl.model
def diamonds(data):
    b = ppl.prior("b", ppl.Normal(0, 1), shape=data["K"])
    intercept = ppl.prior("Intercept", ppl.StudentT(nu=3, mu=8, sigma=10))
    sigma = ppl.prior("sigma", ppl.HalfStudentT(nu=3, sigma=10))
    ppl.likelihood("y", ppl.Normal(intercept + data["X"] @ b, sigma), data["y"])


@ppl.model
def schools(data, noncentered=None):
    mu = ppl.prior("mu", ppl.Normal(0, 5))
    tau = ppl.prior("tau", ppl.HalfCauchy(5))
    theta = ppl.prior("theta", ppl.Normal(mu, tau), shape=data["J"], noncentered=noncentered)
    ppl.likelihood("y", ppl.Normal(theta, data["sigma"]), data["y"])


@ppl.model
def election(data):
    beta = ppl.prior("beta", ppl.Normal(0, 100), shape=5)
    black, female = data["black"], data["female"]
    eta = (
        beta[0]
        + beta[1] * black
        + beta[2] * female
        + beta[3] * data["v_prev_full"]
        + beta[4] * black * female
    )
    for name, group in zip("abcde", ("age", "edu", "age_edu", "state", "region_full")):
        sigma = ppl.prior(f"sigma_{name}", ppl.Uniform(0, 100))
        eta = eta + ppl.prior(name, ppl.Normal(0, sigma), shape=data[f"n_{group}"])[data[group] - 1]
    ppl.likelihood("y", ppl.Bernoulli(logit_p=eta), data["y"])


@ppl.model
def item_response(data):
    sigma_theta, sigma_a, sigma_b = (ppl.prior(f"sigma_{n}", ppl.HalfCauchy(2)) for n in ("theta", "a", "b"))
    mu_b = ppl.prior("mu_b", ppl.Normal(0, 5))
    theta = ppl.prior("theta", ppl.Normal(0, sigma_theta), shape=data["J"])
    a = ppl.prior("a", ppl.LogNormal(0, sigma_a), shape=data["I"])
    b = ppl.prior("b", ppl.Normal(mu_b, sigma_b), shape=data["I"])
    ppl.likelihood("y", ppl.Bernoulli(logit_p=a[:, None] * (theta - b[:, None])), data["y"])


@ppl.model
def mixture(data):
    mu = ppl.prior("mu", ppl.Ordered(ppl.Normal(0, 2)), shape=2)
    sigma = ppl.prior("sigma", ppl.HalfNormal(2), shape=2)
    theta = ppl.prior("theta", ppl.Beta(5, 5))
    ppl.likelihood("y", ppl.NormalMixture(np.stack([theta, 1 - theta]), mu, sigma), data["y"])


@ppl.model
def radon(data):
    effects = []
    for name in ("alpha", "beta"):
        mu = ppl.prior(f"mu_{name}", ppl.Normal(0, 10))
        sigma = ppl.prior(f"sigma_{name}", ppl.HalfNormal(1))
        effects.append(ppl.prior(name, ppl.Normal(mu, sigma), shape=data["J"]))
    alpha, beta = (effect[data["county_idx"] - 1] for effect in effects)
    sigma_y = ppl.prior("sigma_y", ppl.HalfNormal(1))
    ppl.likelihood("y", ppl.Normal(alpha + beta * data["floor_measure"], sigma_y), data["log_radon"])


@ppl.model
def wells(data):
    alpha = ppl.prior("alpha", ppl.Flat())
    beta = ppl.prior("beta", ppl.Flat(), shape=data["K"])
    ppl.likelihood("y", ppl.Bernoulli(logit_p=alpha + data["X"] @ beta), data["y"])


@ppl.model
def counts(data):
    alpha = ppl.prior("alpha", ppl.Normal(0, 5))
    beta = ppl.prior("beta", ppl.Normal(0, 2), shape=data["K"])
    phi = ppl.prior("phi", ppl.Exponential(0.2))
    ppl.likelihood("y", ppl.NegativeBinomial(np.exp(alpha + data["X"] @ beta), phi), data["y"])


@ppl.model
def decay(data):
    height = ppl.prior("height", ppl.Normal(0, 10))
    floor = ppl.prior("base", ppl.Normal(0, 10))
    rate = ppl.prior("rate", ppl.LogNormal(0, 1))
    sigma = ppl.prior("sigma", ppl.HalfNormal(2))
    nu = ppl.prior("nu", ppl.Gamma(2, 0.1))
    curve = floor + height * np.exp(-rate * data["x"])
    ppl.likelihood("y", ppl.StudentT(nu=nu, mu=curve, sigma=sigma), data["y"])


@ppl.model
def groups(data):
    mu = ppl.prior("mu", ppl.Normal(0, 2))
    tau = ppl.prior("tau", ppl.HalfNormal(1))
    effect = ppl.prior("effect", ppl.Normal(mu, tau), shape=data["J"])
    beta = ppl.prior("beta", ppl.Normal(0, 2), shape=data["K"])
    ppl.likelihood("y", ppl.Bernoulli(logit_p=effect[data["group"] - 1] + data["X"] @ beta), data["y"])


RADON = "radon_all-radon_variable_intercept_slope_noncentered"
CENTRED = "eight_schools-eight_schools_centered"
MODELS = {
    "line": line,
    "counts": counts,
    "heavy-tailed": decay,
    "many-groups": groups,
    "wide": regression(ppl.Normal(0, 10), ppl.HalfNormal(10)),
    "arK-arK": autoregression,
    "diamonds-diamonds": diamonds,
    "earnings-earn_height": regression(ppl.Flat(), ppl.HalfFlat()),
    CENTRED: schools,
    "eight_schools-eight_schools_noncentered": lambda data: schools(data, noncentered=True),
    "election88-election88_full": election,
    "irt_2pl-irt_2pl": item_response,
    "kidiq-kidscore_interaction": regression(ppl.Flat(), ppl.HalfCauchy(2.5)),
    "low_dim_gauss_mix-low_dim_gauss_mix": mixture,
    "mesquite-logmesquite": regression(ppl.Flat(), ppl.HalfFlat()),
    RADON: radon,
    "sblrc-blr": regression(ppl.Normal(0, 10), ppl.HalfNormal(10)),
    "wells_data-wells_dist100ars_model": wells,
    **series_cases.MODELS,
}


def design(y, *columns):
    X = np.column_stack([np.broadcast_to(c, len(y)) if np.ndim(c) == 0 else c for c in columns]).astype(float)
    return {"N": len(y), "K": X.shape[1], "X": X, "y": y}


def predictors(rng, rows, columns, correlation):
    """Neighbouring columns have this correlation."""
    lags = np.abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
    return rng.normal(size=(rows, columns)) @ np.linalg.cholesky(correlation**lags).T


def simulate_line(rng):
    x = np.linspace(0, 10, 50)
    return {"N": 50, "x": x, "y": x + rng.normal(size=50)}


def simulate_counts(rng):
    X = predictors(rng, 2000, 10, 0.5)
    mean = np.exp(1 + X @ rng.normal(0, 0.2, 10))
    return design(rng.negative_binomial(3, 3 / (3 + mean)), X)


def simulate_decay(rng):
    x = rng.uniform(0, 5, 1000)
    return {"N": 1000, "x": x, "y": 1 + 4 * np.exp(-0.8 * x) + 0.3 * rng.standard_t(3, 1000)}


def simulate_groups(rng):
    X, group = predictors(rng, 10_000, 3, 0.3), rng.integers(1000, size=10_000)
    chance = expit(rng.normal(-0.5, 0.8, 1000)[group] + X @ [0.5, -1.0, 0.2])
    return {**design(rng.binomial(1, chance), X), "J": 1000, "group": group + 1}


def simulate_wide(rng):
    X = predictors(rng, 1000, 200, 0.7)
    return design(X @ rng.normal(size=200) + rng.normal(size=1000), X)


SIMULATED = {
    "line": simulate_line,
    "counts": simulate_counts,
    "heavy-tailed": simulate_decay,
    "many-groups": simulate_groups,
    "wide": simulate_wide,
}
SIZES = ("diam1", "diam2", "canopy_height", "total_height", "density")
TRANSFORMS = {
    "arK": lambda d: design(d["y"][d["K"] :], *(d["y"][d["K"] - k : -k] for k in range(1, d["K"] + 1))),
    "diamonds": lambda d: design(d["Y"], d["X"][:, 1:] - d["X"][:, 1:].mean(axis=0)),
    "earnings": lambda d: design(d["earn"], 1, d["height"]),
    "kidiq": lambda d: design(d["kid_score"], 1, d["mom_hs"], d["mom_iq"], d["mom_hs"] * d["mom_iq"]),
    "mesquite": lambda d: design(np.log(d["weight"]), 1, *(np.log(d[n]) for n in SIZES), d["group"]),
    "sblrc": lambda d: design(d["y"], d["X"]),
    "wells_data": lambda d: design(d["switched"], d["dist"] / 100, d["arsenic"]),
}


def load(name, folder):
    """A case's data, as every engine takes them."""
    if name in SIMULATED:
        return SIMULATED[name](np.random.default_rng(0))
    raw = json.loads((Path(folder) / name / "data.json").read_text())
    data = {key: np.array(value) if isinstance(value, list) else value for key, value in raw.items()}
    return TRANSFORMS.get(name.partition("-")[0], dict)(data)


def find_folder(folder):
    """The folder of posteriordb cases, given it or its parent."""
    inner = Path(folder) / "posteriordb"
    return inner if inner.is_dir() else Path(folder)


def available(folder, patterns=()):
    """The cases that have data, and whose names hold one of the patterns if any is given."""
    names = [name for name in MODELS if name in SIMULATED or (Path(folder) / name / "data.json").exists()]
    return [name for name in names if not patterns or any(pattern in name for pattern in patterns)]
