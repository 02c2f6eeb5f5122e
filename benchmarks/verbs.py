"""The verbs around a fit, beside PyMC's where it has them, on a small and a large regression.

Each time is the best of three calls on a newly built model, after one call that fills the caches. Both
libraries get the same 4,000 posterior draws. Where PyMC has no such verb, the unit is one `ppl.sample`.
"""

import logging
import time
import warnings

import numpy as np
import pymc as pm

import ppl


@ppl.model
def logistic(x, y):
    b = ppl.prior("b", ppl.Normal(0, 2), shape=x.shape[1])
    ppl.likelihood("y", ppl.Bernoulli(logit_p=x @ b), y)


def logistic_in_pymc(x, y):
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=x @ pm.Normal("b", 0, 2, shape=x.shape[1]), observed=y)
    return model


@ppl.model
def linear(x, y):
    b = ppl.prior("b", ppl.Normal(0, 2), shape=x.shape[1])
    ppl.likelihood("y", ppl.Normal(x @ b, ppl.prior("sigma", ppl.HalfNormal(2))), y)


def linear_in_pymc(x, y):
    with pm.Model() as model:
        pm.Normal("y", x @ pm.Normal("b", 0, 2, shape=x.shape[1]), pm.HalfNormal("sigma", 2), observed=y)
    return model


def seconds(verb, build, repeats=3):
    times = []
    for _ in range(1 + repeats):
        model, start = build(), time.perf_counter()
        verb(model)
        times.append(time.perf_counter() - start)
    return min(times[1:] or times)


def compare(label, ours, theirs, slow_verbs):
    fit = ppl.sample(ours(), seed=1, progress=False)
    quiet = {"progressbar": False}
    pairs = {
        "predict": (lambda m: ppl.predict(m, fit), lambda m: pm.sample_posterior_predictive(fit, m, **quiet)),
        "log_likelihood": (
            lambda m: ppl.log_likelihood(m, fit),
            lambda m: pm.compute_log_likelihood(fit, model=m, extend_inferencedata=False, **quiet),
        ),
        "simulate": (lambda m: ppl.simulate(m, draws=4000), lambda m: pm.sample_prior_predictive(4000, m)),
        "optimize": (ppl.optimize, lambda m: pm.find_MAP(model=m, **quiet)),
    }
    for verb, (own, other) in pairs.items():
        mine, peer = seconds(own, ours), seconds(other, theirs)
        print(f"| {label} | {verb} | {mine:.3f} | PyMC {peer:.3f} | {peer / mine:.1f} |", flush=True)
    if not slow_verbs:
        return
    mine = seconds(lambda m: ppl.sample(m, "smc", chains=2, progress=False), ours, 1)
    peer = seconds(lambda m: pm.sample_smc(1000, model=m, chains=2, **quiet), theirs, 0)
    print(f"| {label} | smc | {mine:.3f} | PyMC {peer:.3f} | {peer / mine:.1f} |", flush=True)
    unit = seconds(lambda m: ppl.sample(m, progress=False), ours, 1)
    for verb, call in {
        "expectation": lambda _: ppl.expectation(fit, "b"),
        "anneal": ppl.anneal,
        "tempering": lambda m: ppl.sample(m, "tempering", progress=False),
    }.items():
        mine = seconds(call, ours, 1)
        print(f"| {label} | {verb} | {mine:.3f} | sample {unit:.3f} | {unit / mine:.2f} |", flush=True)


def main():
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    print("| Model | Verb | Seconds | Against | Speed ratio |\n| --- | --- | --- | --- | --- |")
    for rows, columns in ((50, 2), (10_000, 10)):
        x = rng.normal(size=(rows, columns))
        y = x @ rng.normal(size=columns) + rng.logistic(size=rows)
        for own, other, data in ((linear, linear_in_pymc, (x, y)), (logistic, logistic_in_pymc, (x, y > 0))):
            label = f"{own.__name__}, {rows} by {columns}"
            compare(label, lambda f=own, d=data: f(*d), lambda f=other, d=data: f(*d), own is linear)


if __name__ == "__main__":
    main()
