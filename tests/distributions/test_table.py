"""Every distribution of single numbers against SciPy: one row buys density, tails, gradients and draws."""

from typing import NamedTuple

import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl.compiler.program import Program
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate, placeholder
from ppl.expressions.random import STREAM, Random, evaluate_draws
from ppl.native.memory import aligned_copy
from ppl.native.random import new_stream


class Law(NamedTuple):
    """A reference in plain probabilities."""

    pdf: object
    cdf: object


def law(frozen):
    return frozen if isinstance(frozen, Law) else Law(getattr(frozen, "pmf", None) or frozen.pdf, frozen.cdf)


def table(p):
    return stats.rv_discrete(values=(np.arange(len(p)), p))


def truncated(frozen, lower, upper):
    start = frozen.cdf(lower - hasattr(frozen, "pmf"))
    mass = frozen.cdf(upper) - start
    return Law(lambda x: law(frozen).pdf(x) / mass, lambda x: np.clip((frozen.cdf(x) - start) / mass, 0, 1))


def censored(frozen, lower, upper):
    def pdf(x):
        ends = [frozen.cdf(lower), frozen.sf(upper - hasattr(frozen, "pmf"))]
        return np.select([x == lower, x == upper], ends, law(frozen).pdf(x))

    return Law(pdf, lambda x: np.select([x < lower, x >= upper], [0, 1], frozen.cdf(x)))


def mixed(weights, *parts):
    parts = [law(part) for part in parts]
    return Law(*(lambda x, k=k: sum(w * p[k](x) for w, p in zip(weights, parts)) for k in (0, 1)))


def hurdle(psi, part):
    return Law(
        lambda x: np.where(x == 0, 1 - psi, psi * law(part).pdf(x)), mixed([1 - psi, psi], ZERO, part).cdf
    )


def circular(mu, kappa):
    frozen = stats.vonmises(kappa, mu)
    return Law(frozen.pdf, lambda x: frozen.cdf(x) - frozen.cdf(-np.pi))


class Kumaraswamy(ppl.Distribution):
    """A user's own. Its draws come from its tails."""

    support = ppl.supports.unit_interval

    def __init__(self, a, b):
        self.a = self.parameter("a", a, ppl.supports.positive)
        self.b = self.parameter("b", b, ppl.supports.positive)

    def log_density(self, x):
        return np.log(self.a * self.b) + (self.a - 1) * np.log(x) + (self.b - 1) * np.log1p(-(x**self.a))

    def tails(self, x):
        upper = self.b * np.log1p(-(x**self.a))
        return np.log(-np.expm1(upper)), upper


ZERO = table([1.0])
TEN = np.arange(10.0)
INF = np.inf

# The distribution as source with `a`, `b`, `c`; their values; and the reference.
ROWS = [
    ("Normal(a, b)", (0.7, 2.3), stats.norm(0.7, 2.3)),
    ("Normal(a, tau=b)", (0.7, 4.0), stats.norm(0.7, 0.5)),
    ("HalfNormal(a)", (2.3,), stats.halfnorm(0, 2.3)),
    ("HalfNormal(tau=a)", (4.0,), stats.halfnorm(0, 0.5)),
    ("Uniform(a, b)", (2.0, 5.0), stats.uniform(2, 3)),
    ("Exponential(a)", (2.5,), stats.expon(0, 0.4)),
    ("Exponential(scale=a)", (2.5,), stats.expon(0, 2.5)),
    ("StudentT(a, b, c)", (3.5, 0.7, 2.3), stats.t(3.5, 0.7, 2.3)),
    ("StudentT(a, mu=b, lam=c)", (70.0, 0.7, 4.0), stats.t(70, 0.7, 0.5)),
    ("HalfStudentT(a, b)", (3.5, 2.3), truncated(stats.t(3.5, 0, 2.3), 0, INF)),
    ("Cauchy(a, b)", (0.7, 2.3), stats.cauchy(0.7, 2.3)),
    ("HalfCauchy(a)", (2.3,), stats.halfcauchy(0, 2.3)),
    ("Laplace(a, b)", (0.7, 2.3), stats.laplace(0.7, 2.3)),
    ("Logistic(a, b)", (0.7, 2.3), stats.logistic(0.7, 2.3)),
    ("Gumbel(a, b)", (0.7, 2.3), stats.gumbel_r(0.7, 2.3)),
    ("SkewNormal(a, b, c)", (4.0, 0.7, 2.3), stats.skewnorm(4, 0.7, 2.3)),
    ("SkewNormal(a, b, c)", (-0.6, 0.7, 2.3), stats.skewnorm(-0.6, 0.7, 2.3)),
    ("Wald(a, b)", (1.5, 2.3), stats.invgauss(1.5 / 2.3, 0, 2.3)),
    ("Wald(a, phi=b, alpha=c)", (1.5, 400.0, 0.7), stats.invgauss(1 / 400, 0.7, 600)),
    ("Wald(lam=a, phi=b)", (0.3, 0.05), stats.invgauss(20, 0, 0.3)),
    ("ExGaussian(a, b, c)", (0.7, 0.5, 2.3), stats.exponnorm(4.6, 0.7, 0.5)),
    ("ExGaussian(a, b, nu=c)", (0.7, 2.0, 0.1), stats.exponnorm(0.05, 0.7, 2)),
    ("AsymmetricLaplace(a, b, c)", (2.3, 0.7, 4.0), stats.laplace_asymmetric(2.3, 0.7, 0.25)),
    ("AsymmetricLaplace(q=a, mu=b)", (0.2, 0.7), stats.laplace_asymmetric(0.5, 0.7)),
    ("GenExtreme(a, b, c)", (0.7, 2.3, 0.3), stats.genextreme(-0.3, 0.7, 2.3)),
    ("GenExtreme(a, b, c, scipy=True)", (0.7, 2.3, 0.3), stats.genextreme(0.3, 0.7, 2.3)),
    ("GenExtreme(a, b, c)", (0.7, 2.3, 0.0), stats.gumbel_r(0.7, 2.3)),
    ("LogNormal(a, b)", (0.7, 0.6), stats.lognorm(0.6, 0, np.exp(0.7))),
    ("Gamma(a, b)", (3.0, 2.5), stats.gamma(3, 0, 0.4)),
    ("Gamma(a, b)", (0.4, 2.5), stats.gamma(0.4, 0, 0.4)),
    ("Gamma(mu=a, sigma=b)", (12.0, 2.0), stats.gamma(36, 0, 1 / 3)),
    ("ChiSquared(a)", (4.5,), stats.chi2(4.5)),
    ("InverseGamma(a, b)", (3.5, 2.3), stats.invgamma(3.5, 0, 2.3)),
    ("InverseGamma(mu=a, sigma=b)", (3.0, 1.5), stats.invgamma(6, 0, 15)),
    ("Weibull(a, b)", (1.7, 2.3), stats.weibull_min(1.7, 0, 2.3)),
    ("Pareto(a, b)", (3.5, 2.3), stats.pareto(3.5, 0, 2.3)),
    ("Beta(a, b)", (0.7, 4.0), stats.beta(0.7, 4)),
    ("Beta(mu=a, nu=b)", (0.25, 80.0), stats.beta(20, 60)),
    ("Beta(mu=a, sigma=b)", (0.2, 0.1), stats.beta(3, 12)),
    ("VonMises(a, b)", (2.5, 1.7), circular(2.5, 1.7)),
    ("VonMises(a, b)", (0.0, 0.3), circular(0, 0.3)),
    ("VonMises(a, b)", (-9.4, 45.0), circular(-9.4, 45)),
    ("Bernoulli(a)", (0.3,), stats.bernoulli(0.3)),
    ("Bernoulli(logit_p=a)", (0.7,), stats.bernoulli(special.expit(0.7))),
    ("Bernoulli(special.ndtr(a))", (0.7,), stats.bernoulli(special.ndtr(0.7))),
    ("Binomial(12, a)", (0.3,), stats.binom(12, 0.3)),
    ("Binomial(300, logit_p=a)", (0.7,), stats.binom(300, special.expit(0.7))),
    ("Binomial(400_000, a)", (0.3,), stats.binom(400_000, 0.3)),
    ("BetaBinomial(a, b, 12)", (0.7, 2.3), stats.betabinom(12, 0.7, 2.3)),
    ("BetaBinomial(a, b, 12)", (40.0, 23.0), stats.betabinom(12, 40, 23)),
    ("Poisson(a)", (3.5,), stats.poisson(3.5)),
    ("Poisson(2 * np.exp(a))", (5.0,), stats.poisson(2 * np.exp(5))),
    ("NegativeBinomial(a, b)", (6.0, 2.0), stats.nbinom(2, 0.25)),
    ("NegativeBinomial(p=a, n=b)", (0.6, 33.0), stats.nbinom(33, 0.6)),
    ("Geometric(a)", (0.3,), stats.geom(0.3)),
    ("DiscreteUniform(-2, 7)", (), stats.randint(-2, 8)),
    ("Categorical(np.stack([a, b, 1 - a - b], -1))", (0.2, 0.3), table([0.2, 0.3, 0.5])),
    ("Categorical(logit_p=a[..., None] * TEN)", (0.3,), table(special.softmax(0.3 * TEN))),
    (
        "OrderedLogistic(a, np.stack([b, c], -1))",
        (0.4, -0.5, 1.7),
        table(np.diff(special.expit([-INF, -0.9, 1.3, INF]))),
    ),
    (
        "OrderedProbit(a, np.stack([b, b + 1, b + 2.2], -1), c)",
        (0.4, -0.5, 2.0),
        table(np.diff(special.ndtr([-INF, -0.45, 0.05, 0.65, INF]))),
    ),
    ("Truncated(Normal(a, b), c, 4)", (0.7, 2.3, -1.0), truncated(stats.norm(0.7, 2.3), -1, 4)),
    ("TruncatedNormal(a, b, lower=c)", (0.7, 2.3, 3.0), truncated(stats.norm(0.7, 2.3), 3, INF)),
    ("Truncated(StudentT(a, b, c), 0)", (3.5, 0.0, 2.3), truncated(stats.t(3.5, 0, 2.3), 0, INF)),
    ("Truncated(Cauchy(a, b), upper=c)", (0.7, 2.3, -1.0), truncated(stats.cauchy(0.7, 2.3), -INF, -1)),
    ("Truncated(Gamma(a, b), -1, c)", (3.0, 2.5, 1.1), truncated(stats.gamma(3, 0, 0.4), 0, 1.1)),
    ("Truncated(Exponential(a), b, c)", (2.5, 0.2, 1.1), truncated(stats.expon(0, 0.4), 0.2, 1.1)),
    ("Truncated(LogNormal(a, b), c)", (0.0, 0.6, 1.5), truncated(stats.lognorm(0.6), 1.5, INF)),
    ("Truncated(Poisson(a), 2, 6)", (3.5,), truncated(stats.poisson(3.5), 2, 6)),
    ("Truncated(Geometric(a), 3, 9)", (0.3,), truncated(stats.geom(0.3), 3, 9)),
    ("Truncated(Binomial(12, a), upper=4)", (0.3,), truncated(stats.binom(12, 0.3), 0, 4)),
    ("Censored(Normal(a, b), -1, 2)", (0.7, 2.3), censored(stats.norm(0.7, 2.3), -1, 2)),
    ("Censored(Gamma(a, b), None, 1.5)", (3.0, 2.5), censored(stats.gamma(3, 0, 0.4), -INF, 1.5)),
    ("Censored(Poisson(a), 2, 5)", (3.5,), censored(stats.poisson(3.5), 2, 5)),
    (
        "Mixture(np.stack([a, 1 - a], -1), [Normal(b, 2), Exponential(c)])",
        (0.3, -1.0, 2.5),
        mixed([0.3, 0.7], stats.norm(-1, 2), stats.expon(0, 0.4)),
    ),
    (
        "NormalMixture([0.2, 0.3, 0.5], np.stack([a, b, c], -1), [0.5, 2, 1.5])",
        (-2.0, 0.5, 3.0),
        mixed([0.2, 0.3, 0.5], stats.norm(-2, 0.5), stats.norm(0.5, 2), stats.norm(3, 1.5)),
    ),
    (
        "Mixture(ppl.softmax(a[..., None] * TEN), Poisson(b[..., None] + TEN))",
        (0.3, 0.5),
        mixed(special.softmax(0.3 * TEN), *map(stats.poisson, 0.5 + TEN)),
    ),
    ("ZeroInflatedPoisson(a, b)", (0.7, 2.3), mixed([0.3, 0.7], ZERO, stats.poisson(2.3))),
    ("ZeroInflatedBinomial(a, 9, b)", (0.7, 0.2), mixed([0.3, 0.7], ZERO, stats.binom(9, 0.2))),
    (
        "ZeroInflatedNegativeBinomial(a, b, c)",
        (0.7, 6.0, 2.0),
        mixed([0.3, 0.7], ZERO, stats.nbinom(2, 0.25)),
    ),
    ("HurdlePoisson(a, b)", (0.7, 2.3), hurdle(0.7, truncated(stats.poisson(2.3), 1, INF))),
    (
        "HurdleNegativeBinomial(a, b, c)",
        (0.7, 6.0, 2.0),
        hurdle(0.7, truncated(stats.nbinom(2, 0.25), 1, INF)),
    ),
    ("HurdleGamma(a, b, c)", (0.7, 3.0, 2.5), hurdle(0.7, stats.gamma(3, 0, 0.4))),
    (
        "Hurdle(a, Truncated(Gamma(b, c), 1.5, 4))",
        (0.7, 3.0, 2.5),
        hurdle(0.7, truncated(stats.gamma(3, 0, 0.4), 1.5, 4)),
    ),
    (
        "Hurdle(a, Truncated(Poisson(b), upper=4))",
        (0.7, 2.3),
        hurdle(0.7, truncated(stats.poisson(2.3), 1, 4)),
    ),
    ("HurdleLogNormal(a, b, c)", (0.7, 0.0, 0.6), hurdle(0.7, stats.lognorm(0.6))),
    (
        "Kumaraswamy(a, b)",
        (2.0, 3.5),
        Law(lambda x: 7 * x * (1 - x**2) ** 2.5, lambda x: 1 - (1 - x**2) ** 3.5),
    ),
]
each_row = pytest.mark.parametrize(("source", "values", "reference"), ROWS, ids=[row[0] for row in ROWS])
POINTS = 11


def build(source, values):
    names = {**vars(ppl), **globals(), **dict(zip("abc", map(ppl.constant, values)))}
    return eval(source, names)


def points(dist):
    """From one tail to the other."""
    return np.sort(dist.sample(0, 500))[np.linspace(0, 499, POINTS).astype(int)].astype(float)


def latent_graph(source, values, shape):
    """The three functions at data, with parameters of some shape as inputs, and the inputs' values."""
    x = points(build(source, values))
    inputs = {placeholder(name, shape): np.full(shape, value) for name, value in zip("abc", values)}
    dist = build(source, map(ppl.Tensor, inputs))
    return [ppl.constant(function(x)) for function in (dist.logp, dist.logcdf, dist.logsf)], inputs


def finite_sum(terms):
    return np.sum(np.where(np.isfinite(terms), terms, 0.0) * np.linspace(1, 2, POINTS)).node


def assert_follows(draws, reference, at):
    """The Dvoretzky-Kiefer-Wolfowitz bound, at a level of 1e-6."""
    observed = np.searchsorted(np.sort(draws), at, side="right") / len(draws)
    assert abs(observed - law(reference).cdf(at)).max() < np.sqrt(np.log(2e6) / (2 * len(draws)))


@each_row
def test_values_and_draws(source, values, reference):
    dist = build(source, values)
    x, (pdf, cdf) = points(dist), law(reference)
    np.testing.assert_allclose(dist.logp(x), np.log(pdf(x)), rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(np.exp(dist.logcdf(x)), cdf(x), rtol=1e-9, atol=1e-12)
    np.testing.assert_allclose(np.exp(dist.logsf(x)), 1 - cdf(x), rtol=1e-9, atol=1e-12)
    assert_follows(dist.sample(1, 20_000), reference, x)

    low, high = dist.support.bounds()
    assert dist.logp([low - 1, high + 1, -INF, INF]).tolist() == [-INF] * 4
    assert dist.logcdf([low - 1, high + 1]).tolist() == dist.logsf([high + 1, low - 1]).tolist() == [-INF, 0]
    if dist.support.discrete:
        assert (dist.logp(x + 0.5) == -INF).all()
        np.testing.assert_allclose(dist.logcdf(x + 0.5), dist.logcdf(x))


@each_row
@pytest.mark.parametrize("shape", [(), (POINTS,)], ids=["shared", "by row"])
def test_gradients(source, values, reference, shape):
    functions, inputs = latent_graph(source, values, shape)
    np.testing.assert_allclose(
        evaluate([functions[0].node], inputs)[0],
        np.log(law(reference).pdf(points(build(source, values)))),
        1e-9,
        1e-12,
    )
    for function in functions:
        total = finite_sum(function)
        for node, slope in zip(inputs, evaluate(gradient(total, list(inputs)), inputs)):
            step = 1e-7 * max(1, abs(inputs[node]).max())
            up, down = (evaluate([total], {**inputs, node: inputs[node] + h})[0] for h in (step, -step))
            assert slope.sum() == pytest.approx((up - down) / (2 * step), rel=2e-5, abs=2e-6)


def run(outputs, inputs):
    context = Program(outputs=outputs).bind({node: aligned_copy(value) for node, value in inputs.items()})
    context()
    return context.outputs


def assert_compiles(source, values, count):
    functions, inputs = latent_graph(source, values, (POINTS,))
    outputs = [f.node for f in functions[:count]]
    outputs += [slope for f in functions[:count] for slope in gradient(finite_sum(f), list(inputs))]
    for compiled, expected in zip(run(outputs, inputs), evaluate(outputs, inputs)):
        np.testing.assert_allclose(compiled, expected, rtol=1e-9, atol=1e-9)


@each_row
def test_compiled_density(source, values, reference):
    assert_compiles(source, values, 1)


@pytest.mark.slow
@each_row
def test_compiled_tails_and_draws(source, values, reference):
    assert_compiles(source, values, 3)
    dist = build(source, values)
    (draws,) = run([dist.draw(Random(), (200_000,)).node], {STREAM: new_stream(np.random.SeedSequence(1))})
    assert_follows(draws, reference, points(dist))


@pytest.mark.parametrize(
    ("source", "reference"),
    [
        ("Normal(1, 2)", stats.norm(1, 2)),
        ("Gamma(0.4, 2)", stats.gamma(0.4, 0, 0.5)),
        ("Gamma(3, 2)", stats.gamma(3, 0, 0.5)),
        ("Poisson(3.5)", stats.poisson(3.5)),
        ("Poisson(27)", stats.poisson(27)),
        ("Poisson(2e9)", stats.poisson(2e9)),
        ("Binomial(12, 0.3)", stats.binom(12, 0.3)),
        ("Binomial(5000, 0.001)", stats.binom(5000, 0.001)),
        ("VonMises(1, 0.3)", circular(1, 0.3)),
        ("VonMises(1, 8)", circular(1, 8)),
        ("Truncated(Poisson(3.5), 7, 11)", truncated(stats.poisson(3.5), 7, 11)),
        ("Truncated(StudentT(3.5), 2)", truncated(stats.t(3.5), 2, INF)),
    ],
)
def test_compiled_draws(source, reference):
    dist = build(source, ())
    size = 10_000 if "Truncated" in source else 100_000
    (draws,) = run([dist.draw(Random(), (size,)).node], {STREAM: new_stream(np.random.SeedSequence(1))})
    assert_follows(draws, reference, points(dist))


@pytest.mark.parametrize(("kind", "frozen"), [(ppl.StudentT, stats.t), (ppl.SkewNormal, stats.skewnorm)])
def test_searched_draws_with_latent_parameters_that_differ_by_row(kind, frozen):
    shape, lower = placeholder("shape", (2,)), [-1.0, 2.0]
    node = ppl.Truncated(kind(ppl.Tensor(shape)), lower).draw(Random(), (2,)).node
    (draws,) = evaluate_draws([node], {shape: np.array([[2.5, 4.0]])}, np.random.default_rng(0), 1500)
    for column, value, bound in zip(draws.T, (2.5, 4.0), lower):
        assert_follows(column, truncated(frozen(value), bound, INF), np.linspace(bound, 4, 20))


def test_every_distribution_has_a_row():
    elsewhere = {"Distribution", "Flat", "HalfFlat", "DiscreteFlat", "ZeroInflated", "Ordered"}
    elsewhere |= {"Dirichlet", "DirichletMultinomial", "Multinomial"}
    modules = ("bounded", "categorical", "continuous", "discrete", "mixture", "restricted", "skewed")
    classes = {name: getattr(ppl, name) for name in ppl.distributions.__all__ if name[0].isupper()}
    names = {name for name, kind in classes.items() if kind.__module__.endswith(modules)}
    assert names - elsewhere == {source.partition("(")[0] for source, _, _ in ROWS} - {"Kumaraswamy"}
