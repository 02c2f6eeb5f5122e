"""What a row of each likelihood costs: compiled value and gradient, against SciPy's value alone."""

import time

import numpy as np
from scipy import special, stats

import ppl

ROWS = 20_000

# A likelihood with a predictor `eta` for each row and a shared positive `s`, here and in SciPy.
CASES = {
    "Normal": (ppl.Normal, stats.norm.logpdf),
    "StudentT": (
        lambda eta, s: ppl.StudentT(s + 2, eta, s),
        lambda y, eta, s: stats.t.logpdf(y, s + 2, eta, s),
    ),
    "SkewNormal": (
        lambda eta, s: ppl.SkewNormal(s, eta, s),
        lambda y, eta, s: stats.skewnorm.logpdf(y, s, eta, s),
    ),
    "Gamma": (
        lambda eta, s: ppl.Gamma(s, s / np.exp(eta)),
        lambda y, eta, s: stats.gamma.logpdf(y, s, 0, np.exp(eta) / s),
    ),
    "Weibull": (
        lambda eta, s: ppl.Weibull(s, np.exp(eta)),
        lambda y, eta, s: stats.weibull_min.logpdf(y, s, 0, np.exp(eta)),
    ),
    "Beta": (
        lambda eta, s: ppl.Beta(mu=special.expit(eta), nu=10 * s),
        lambda y, eta, s: stats.beta.logpdf(y, 10 * s * special.expit(eta), 10 * s * special.expit(-eta)),
    ),
    "VonMises": (ppl.VonMises, lambda y, eta, s: stats.vonmises.logpdf(y, s, eta)),
    "Bernoulli, logit": (
        lambda eta, s: ppl.Bernoulli(logit_p=eta),
        lambda y, eta, s: stats.bernoulli.logpmf(y, special.expit(eta)),
    ),
    "Bernoulli, probit": (
        lambda eta, s: ppl.Bernoulli(special.ndtr(eta)),
        lambda y, eta, s: stats.bernoulli.logpmf(y, special.ndtr(eta)),
    ),
    "Binomial": (
        lambda eta, s: ppl.Binomial(20, logit_p=eta),
        lambda y, eta, s: stats.binom.logpmf(y, 20, special.expit(eta)),
    ),
    "BetaBinomial": (
        lambda eta, s: ppl.BetaBinomial(s * special.expit(eta), s * special.expit(-eta), 20),
        lambda y, eta, s: stats.betabinom.logpmf(y, 20, s * special.expit(eta), s * special.expit(-eta)),
    ),
    "Poisson": (
        lambda eta, s: ppl.Poisson(np.exp(eta)),
        lambda y, eta, s: stats.poisson.logpmf(y, np.exp(eta)),
    ),
    "NegativeBinomial": (
        lambda eta, s: ppl.NegativeBinomial(np.exp(eta), s),
        lambda y, eta, s: stats.nbinom.logpmf(y, s, s / (s + np.exp(eta))),
    ),
    "ZeroInflatedPoisson": (
        lambda eta, s: ppl.ZeroInflatedPoisson(1 / s, np.exp(eta)),
        lambda y, eta, s: np.log((y == 0) * (1 - 1 / s) + stats.poisson.pmf(y, np.exp(eta)) / s),
    ),
    "OrderedLogistic": (
        lambda eta, s: ppl.OrderedLogistic(eta, s * np.arange(-1, 2)),
        lambda y, eta, s: np.log(
            np.diff(special.expit(s * np.array([-np.inf, -1, 0, 1, np.inf])[[y, y + 1]] - eta), axis=0)
        ),
    ),
    "Truncated Normal": (
        lambda eta, s: ppl.TruncatedNormal(eta, s, lower=0),
        lambda y, eta, s: stats.norm.logpdf(y, eta, s) - stats.norm.logsf(0, eta, s),
    ),
    "Censored Gamma": (
        lambda eta, s: ppl.Censored(ppl.Gamma(s, np.exp(eta)), None, 4),
        lambda y, eta, s: np.where(
            y < 4, stats.gamma.logpdf(y, s, 0, np.exp(-eta)), stats.gamma.logsf(4, s, 0, np.exp(-eta))
        ),
    ),
    "Mixture of 2 normals": (
        lambda eta, s: ppl.Mixture([0.3, 0.7], [ppl.Normal(eta, s), ppl.Normal(-eta, 1)]),
        lambda y, eta, s: np.log(0.3 * stats.norm.pdf(y, eta, s) + 0.7 * stats.norm.pdf(y, -eta)),
    ),
}


@ppl.model
def regression(law, x, y):
    b, s = ppl.prior("b", ppl.Flat()), ppl.prior("s", ppl.Flat())
    ppl.likelihood("y", law(b * x, s), y)


def nanoseconds_a_row(function, *args):
    times = []
    for _ in range(15):
        start = time.thread_time()
        function(*args)
        times.append(time.thread_time() - start)
    return min(times) / ROWS * 1e9


def main():
    x, at = np.random.default_rng(0).normal(size=ROWS), {"b": 0.5, "s": 1.7}
    print("| Likelihood | Value and gradient, ns a row | SciPy's value, ns a row | Ratio | A draw, ns |")
    print("| --- | --- | --- | --- | --- |")
    for name, (law, reference) in CASES.items():
        dist = law(at["b"] * x, at["s"])
        y = dist.sample(1)
        model = regression(law, x, y)
        np.testing.assert_allclose(
            model.log_density(at), reference(y, at["b"] * x, at["s"]).sum(), rtol=1e-10
        )
        ours, theirs = (
            nanoseconds_a_row(model.gradient, at),
            nanoseconds_a_row(reference, y, at["b"] * x, at["s"]),
        )
        draw = nanoseconds_a_row(dist.sample, 1)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} | {draw:.0f} |")


if __name__ == "__main__":
    main()
