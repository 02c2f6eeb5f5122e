"""Far tails and extreme parameters against mpmath, and faults that other libraries have shipped."""

import mpmath as mp
import numpy as np
import pytest
from graphs import assert_compiles_faithfully, central_differences, compiled, traced
from scipy import special

import ppl
from ppl.distributions.categorical import choose
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate


def both_routes(function, *values):
    """A summed expression and its gradient: by the evaluator, once compiled code has agreed."""
    node, inputs = traced(lambda *args: np.sum(function(*args)), *values)
    nodes = [node, *gradient(node, list(inputs))]
    assert_compiles_faithfully(nodes, inputs, rtol=1e-9, atol=1e-300)
    return evaluate(nodes, inputs)


def integral(log_density, start, scale):
    """The log of the mass beyond `start`, on the side of `scale`'s sign, for a density that falls quickly."""
    top = log_density(start)
    return top + mp.log(
        abs(scale) * mp.quad(lambda t: mp.exp(log_density(start + scale * t) - top), [0, 8, 80])
    )


def skew(alpha):
    return lambda x: mp.log(2 * mp.npdf(x) * mp.ncdf(alpha * x))


def von_mises(kappa):
    return lambda x: kappa * mp.cos(x) - mp.log(2 * mp.pi * mp.besseli(0, kappa))


def negative_binomial(k, mu, alpha):
    return mp.binomial(k + alpha - 1, k) * (alpha / (alpha + mu)) ** alpha * (mu / (alpha + mu)) ** k


def student(x, nu):
    return mp.log(mp.betainc(nu / 2, 0.5, 0, nu / (nu + x * x), regularized=True) / 2)


def lower_gamma(a, x):
    return mp.log(mp.gammainc(a, 0, x, regularized=True))


def upper_gamma(a, x):
    return mp.log(mp.gammainc(a, x, regularized=True))


def lower_beta(a, b, x):
    return mp.log(mp.betainc(a, b, 0, x, regularized=True))


# An expression in a and b; their values; and the same in mpmath.
TAILS = [
    ("Normal(a, 2).logcdf(b)", (3, -2e4), lambda a, b: mp.log(mp.ncdf(b, a, 2))),
    ("Normal(a, 2).logcdf(b)", (3, 40), lambda a, b: mp.log1p(-mp.ncdf(-b, -a, 2))),
    ("HalfNormal(a).logcdf(b)", (3, 1e-30), lambda a, b: mp.log(mp.erf(b / a / mp.sqrt(2)))),
    ("LogNormal(a, 0.5).logsf(b)", (3, 1e30), lambda a, b: mp.log(mp.ncdf(-mp.log(b), -a, 0.5))),
    ("StudentT(a).logsf(b)", (3.5, 1e120), lambda a, b: student(b, a)),
    ("StudentT(a).logcdf(b)", (900, -70), lambda a, b: student(b, a)),
    ("HalfStudentT(a).logsf(b)", (3.5, 1e-8), lambda a, b: student(b, a) + mp.log(2)),
    ("Cauchy(0, a).logsf(b)", (3, 1e25), lambda a, b: mp.log(mp.atan(a / b) / mp.pi)),
    ("Laplace(a, 2).logcdf(b)", (3, 90), lambda a, b: mp.log1p(-mp.exp((a - b) / 2) / 2)),
    ("Logistic(a, 2).logsf(b)", (3, 5e3), lambda a, b: -mp.log1p(mp.exp((b - a) / 2))),
    ("Gumbel(a, 2).logsf(b)", (3, 5e3), lambda a, b: mp.log(-mp.expm1(-mp.exp((a - b) / 2)))),
    ("Exponential(a).logcdf(b)", (3, 1e-40), lambda a, b: mp.log(-mp.expm1(-a * b))),
    ("Weibull(a, 2).logcdf(b)", (30, 1e-20), lambda a, b: mp.log(-mp.expm1(-((b / 2) ** a)))),
    ("Pareto(a, 2).logsf(b)", (30, 1e20), lambda a, b: a * mp.log(2 / b)),
    ("Gamma(a, 2).logsf(b)", (3, 900), lambda a, b: upper_gamma(a, 2 * b)),
    ("Gamma(a, 2).logcdf(b)", (300.5, 1e-3), lambda a, b: lower_gamma(a, 2 * b)),
    ("Gamma(a, 2).logcdf(b)", (0.01, 1e-200), lambda a, b: lower_gamma(a, 2 * b)),
    ("Gamma(a, 2).logsf(b)", (2000.5, 1010), lambda a, b: upper_gamma(a, 2 * b)),
    ("InverseGamma(a, 2).logcdf(b)", (3.5, 1e-4), lambda a, b: upper_gamma(a, 2 / b)),
    ("Beta(a, b).logcdf(1e-30)", (30.5, 4), lambda a, b: lower_beta(a, b, mp.mpf(1e-30))),
    ("Beta(a, b).logsf(0.75)", (3, 4000.5), lambda a, b: lower_beta(b, a, 0.25)),
    ("Poisson(a).logsf(500)", (1.5,), lambda a: lower_gamma(501, a)),
    ("Poisson(a).logcdf(3)", (2e3,), lambda a: upper_gamma(4, a)),
    ("Poisson(a).logp(2e7)", (2.0003e7,), lambda a: 2e7 * mp.log(a) - a - mp.loggamma(2e7 + 1)),
    ("Binomial(5000, a).logsf(4000)", (0.01,), lambda a: lower_beta(4001, 1000, a)),
    ("Binomial(9, logit_p=a).logcdf(3)", (50,), lambda a: lower_beta(6, 4, 1 / (1 + mp.exp(a)))),
    (
        "Binomial(1e12, a).logp(250001000000)",
        (0.25,),
        lambda a: mp.log(mp.binomial(10**12, 250001000000) * a**250001000000 * (1 - a) ** 749999000000),
    ),
    ("Geometric(a).logcdf(3)", (1e-20,), lambda a: mp.log(1 - (1 - a) ** 3)),
    ("NegativeBinomial(a, b).logsf(3000)", (3, 2.5), lambda a, b: lower_beta(3001, b, a / (a + b))),
    (
        "NegativeBinomial(a, 1e17).logcdf(2)",
        (7,),
        lambda a: mp.log(sum(negative_binomial(k, a, mp.mpf(1e17)) for k in range(3))),
    ),
    ("NegativeBinomial(a, b).logp(7)", (3, 1e5), lambda a, b: mp.log(negative_binomial(7, a, b))),
    (
        "BetaBinomial(a * 1e15, b * 1e15, 9).logp(4)",
        (2, 3),
        lambda a, b: mp.log(126 * mp.beta(a * 1e15 + 4, b * 1e15 + 5) / mp.beta(a * 1e15, b * 1e15)),
    ),
    ("StudentT(1e17, a).logp(b)", (3, 5), lambda a, b: mp.log(mp.npdf(b, a))),
    (
        "OrderedLogistic(a, np.stack([b, 2])).logp(1)",
        (-800, 0.5),
        lambda a, b: mp.log(1 / (1 + mp.exp(b - a)) - 1 / (1 + mp.exp(2 - a))),
    ),
    ("HurdlePoisson(0.5, a).logp(2)", (1e-20,), lambda a: mp.log(a**2 / 4 / mp.expm1(a))),
    (
        "Truncated(Gamma(a, 2), b, 901).logp(900.5)",
        (3.5, 900),
        lambda a, b: mp.log(
            2 * 1801 ** (a - 1) * mp.exp(-1801) / (mp.gammainc(a, 2 * b) - mp.gammainc(a, 1802))
        ),
    ),
]


@pytest.mark.parametrize(("source", "values", "exact"), TAILS, ids=[row[0] for row in TAILS])
def test_far_tails(source, values, exact):
    def function(*args):
        return eval(source, {**vars(ppl), **globals(), **dict(zip("ab", args))})

    values = [float(value) for value in values]
    value, *slopes = both_routes(function, *values)
    with mp.workdps(60):
        at = list(map(mp.mpf, values))
        for computed in (value, function(*values)):
            assert computed == pytest.approx(float(exact(*at)), rel=1e-11, abs=0)
        for k, slope in enumerate(slopes):
            step = at[k] * 1e-15
            up, down = (exact(*at[:k], at[k] + h, *at[k + 1 :]) for h in (step, -step))
            noise = 1e-14 * abs(value / values[k])  # A slope far below this is a difference of larger ones.
            assert slope == pytest.approx(float((up - down) / (2 * step)), rel=1e-8, abs=noise)


def test_far_tails_by_quadrature():
    with mp.workdps(20):
        for value, exact in [
            (ppl.SkewNormal(5).logcdf(-9), integral(skew(5), -9, -1 / 234)),
            (ppl.SkewNormal(-300).logsf(0.01), integral(skew(-300), 0.01, 1e-3)),
            (ppl.SkewNormal(5).logsf(50), mp.log(2 * mp.ncdf(-50))),
            (ppl.VonMises(0, 3000).logsf(1), integral(von_mises(3000), 1, 4e-4)),
        ]:
            assert value == pytest.approx(float(exact), rel=1e-11)


@pytest.mark.parametrize(
    ("dist", "x", "expected"),
    [
        (ppl.Truncated(ppl.Normal(0, 1), 45, 46), 45.25, -7.474094291252),
        (ppl.Truncated(ppl.Poisson(1.5), 2), 2, -0.5661665112235),
        (ppl.Truncated(ppl.Normal(0, 1), 0), [-1, 0.5, 2], [-np.inf, -0.3507913526447, -2.225791352645]),
        (ppl.NegativeBinomial(3, [2, 1e17]), [7, 7], [-3.32891928843, -3.834875340389]),
        (ppl.Beta(1, 4), 0, 1.38629436112),
        (ppl.Binomial(6, 1), 6, 0),
        (ppl.NegativeBinomial(0, 2), 0, 0),
        (ppl.Binomial(0, 0.3), 0, 0),
        (ppl.Poisson(0), [0, 1], [0, -np.inf]),
        (ppl.Geometric(1), [1, 2], [0, -np.inf]),
        (ppl.Weibull(1, 2), 0, -np.log(2)),
        (ppl.Multinomial(3, [0, 1]), [0, 3], 0),
        (ppl.Uniform(2, 5), 7, -np.inf),
        (ppl.Exponential(3), -1, -np.inf),
        (ppl.Poisson(2e7), 2e7, -9.32455995313),
        (ppl.Categorical([0.2, 0.3, 0.5]), [-1, 3], [-np.inf, -np.inf]),
        (ppl.Ordered(ppl.Normal(0, 1)), [[-1, 1], [1, -1]], [-2.144729885849, -np.inf]),
    ],
    ids=lambda value: repr(value) if isinstance(value, ppl.Distribution) else "",
)
def test_densities_that_others_got_wrong(dist, x, expected):
    np.testing.assert_allclose(dist.logp(x), expected, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize(
    ("law", "at", "data", "value", "slope"),
    [
        (lambda a: ppl.Censored(ppl.Normal(a, 1), None, 50), 0.0, 50, -1254.831361139, 50.01998403191),
        (lambda a: ppl.HurdleGamma(0.7, 2, a), 3.0, [0, 2], -4.670275990369, -4 / 3),
        (
            lambda a: ppl.Mixture(a, [ppl.Normal(0, 1), ppl.Normal(3, 1)]),
            [0.0, 1.0],
            1,
            -2.918938533205,
            [4.481689070338, 1],
        ),
        (lambda a: ppl.OrderedLogistic(0, a), [0.5, 2], [0, 0, 0], -1.42223095254, [1.132622006394, 0]),
        (lambda a: ppl.Bernoulli(logit_p=a), 30.0, 1, -9.35762296884e-14, 9.357622968839e-14),
        (
            lambda a: ppl.Bernoulli(special.expit(a)),
            [30.0, 800],
            [1, 1],
            -9.35762296884e-14,
            [9.357622968839e-14, 0],
        ),
        (
            lambda a: ppl.Binomial(1, logit_p=a),
            [30.0, 800],
            [1, 1],
            -9.35762296884e-14,
            [9.357622968839e-14, 0],
        ),
        (
            lambda a: ppl.NegativeBinomial(3, a),
            [2, 1e17],
            [7, 7],
            -7.163794628819,
            [special.digamma(9) - special.digamma(2) + np.log(0.4) - 0.8, 0],
        ),
        (lambda a: ppl.Bernoulli(special.ndtr(a)), [40.0], [0], -804.6084420137538, -40.02496884720726),
        (lambda a: ppl.Poisson(a), 2e7, 2e7, -9.32455995313, 0),
        (lambda a: ppl.Poisson(a), 0.0, [0, 0], 0, -2),
        (lambda a: ppl.Binomial(6, a), 1.0, 6, 0, 6),
        (lambda a: ppl.ZeroInflatedPoisson(a, 2), 1.0, 0, -2, 1 - np.exp(2)),
    ],
)
def test_gradients_that_others_got_wrong(law, at, data, value, slope):
    @ppl.model
    def model():
        ppl.likelihood("y", law(ppl.prior("a", ppl.Flat(), shape=np.shape(at))), data)

    assert model().log_density({"a": at}) == pytest.approx(value, rel=1e-11, abs=1e-300)
    np.testing.assert_allclose(model().gradient({"a": at})["a"], slope, rtol=1e-10, atol=1e-15 * abs(value))


def test_draws_far_in_a_tail():
    draws = ppl.Truncated(ppl.Normal(0, 1), 45, 46).sample(1, 100_000)
    assert abs(draws.mean() - 45.02220032834) < 4 * draws.std() / np.sqrt(len(draws))
    draws = ppl.Truncated(ppl.Gamma(2, 3), 1000).sample(1, 5000) - 1000  # Exponential, to a part in 3000.
    assert abs(draws.mean() - 1 / 3) < 4 * draws.std() / np.sqrt(len(draws))


def test_a_draw_never_falls_past_the_last_possible_class():
    for weights in ([0.1] * 10, [0.1] * 10 + [0, 0]):
        assert float(choose(ppl.constant(weights), ppl.constant(1 - 2.0**-53))) == 9


SCIPY_NAMES = "erf erfc erfcx erfinv ndtr log_ndtr ndtri i0 i1 i0e i1e gammainc gammaincc betainc betaincc"


@pytest.mark.parametrize("name", SCIPY_NAMES.split())
def test_special_functions_under_scipy_names(name):
    function = getattr(special, name)
    arguments = [np.array([0.03, 0.4, 0.93]) * scale for scale in (7, 3, 1)[-function.nin :]]
    value, *slopes = both_routes(function, *arguments)
    assert value == pytest.approx(function(*arguments).sum(), rel=1e-13)
    for k, slope in enumerate(slopes):
        expected = central_differences(
            lambda x, k=k: function(*arguments[:k], x, *arguments[k + 1 :]).sum(), arguments[k]
        )
        np.testing.assert_allclose(slope, expected, rtol=1e-6, atol=1e-9)


def test_vector_code_for_the_normal_cdf():
    x = np.concatenate([np.linspace(-37, 37, 1001), [-np.inf, -1e150, -1e5, 0, 1e5, np.inf, np.nan]])
    for function in (special.ndtr, special.log_ndtr):
        node, inputs = traced(function, x)
        nodes = [node, *gradient(np.sum(ppl.Tensor(node)).node, list(inputs))]
        for actual, expected in zip(compiled(nodes, inputs), evaluate(nodes, inputs)):
            # Rounding x^2 / 2 alone costs this much at the ends.
            np.testing.assert_allclose(actual, expected, rtol=5e-13)
            np.testing.assert_allclose(actual[460:540], expected[460:540], rtol=1e-14)
