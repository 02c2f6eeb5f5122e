"""Transforms, vector-valued distributions, and what is said about bad input."""

import pickle

import numpy as np
import pytest
from graphs import assert_compiles_faithfully, central_differences, traced
from scipy import special, stats

import ppl
from ppl.distributions.supports import Increasing, Interval, circle, simplex
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate, placeholder
from ppl.expressions.random import Random, evaluate_draws

INF = np.inf


def assert_mean(values, expected):
    error = values.std(0) / np.sqrt(len(values))
    assert (abs(values.mean(0) - expected) <= 4.5 * error).all()


@pytest.mark.parametrize("length", [1, 2, 4, 9])
@pytest.mark.parametrize(
    "make",
    [
        lambda n: Interval(),
        lambda n: Interval(2),
        lambda n: Interval(None, -3),
        lambda n: Interval(2, 5),
        lambda n: Interval(np.resize([-INF, 1, -INF, 2], n), np.resize([INF, INF, 3, 4], n)),
        lambda n: simplex,
        lambda n: Increasing(),
        lambda n: Increasing(Interval(2)),
        lambda n: Increasing(Interval(None, -3)),
        lambda n: Increasing(Interval([[2], [-1]], 5)),
        lambda n: Increasing(Interval(np.resize([-INF, 1, 0], n), np.resize([INF, 9, 7], n))),
    ],
)
def test_transforms_invert_and_have_the_right_jacobian(make, length):
    support, shape = make(length), (2, length)
    start = np.random.default_rng(length).normal(size=support.free_shape(shape)) - 1
    free = placeholder("free", start.shape)
    value, log_jacobian = support.constrain(ppl.Tensor(free))
    back = support.unconstrain(value)
    x, logs, returned = evaluate([value.node, log_jacobian.node, back.node], {free: start})
    assert x.shape == shape and not support.violations(x).any()
    np.testing.assert_allclose(returned, start, atol=1e-9)
    rows = [gradient(value[index].node, [free])[0] for index in np.ndindex(start.shape)]
    jacobian = np.reshape(evaluate(rows, {free: start}), (start.size, start.size))
    assert logs.sum() == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-9)
    if length == 9:
        assert_compiles_faithfully([value.node, back.node, rows[-1]], {free: start}, 1e-9, 1e-9)


def test_the_plane_gives_every_angle_the_same_weight():
    radii = np.linspace(0.01, 5, 2000)
    for angle in (-3.1, 0, 2.5):
        points = radii[:, None] * np.asarray(circle.unconstrain(ppl.constant(angle)))
        value, weight = map(np.asarray, circle.constrain(ppl.constant(points)))
        np.testing.assert_allclose(value, angle)
        assert np.trapezoid(np.exp(weight) * radii, radii) == pytest.approx(1, rel=1e-9)


@pytest.mark.parametrize(
    "dist",
    [
        *(kind(0.7, 2.3) for kind in (ppl.Normal, ppl.Cauchy, ppl.Laplace, ppl.Logistic, ppl.Gumbel)),
        *(kind(0.7, 2.3) for kind in (ppl.LogNormal, ppl.Uniform, ppl.HalfStudentT)),
        *(kind(3.5, 0.7, 2.3) for kind in (ppl.StudentT, ppl.SkewNormal)),
        *(kind(2.3) for kind in (ppl.HalfNormal, ppl.HalfCauchy, ppl.Exponential)),
    ],
    ids=repr,
)
def test_the_standardised_form_is_the_same_law(dist):
    standard, to_value, to_standard = dist.standardized()
    x = placeholder("x")
    z = to_standard(ppl.Tensor(x))
    changed = standard.logp(z) + np.log(ppl.Tensor(gradient(z.node, [x])[0]))
    np.testing.assert_allclose(evaluate([changed.node, to_value(z).node], {x: 1.9}), [dist.logp(1.9), 1.9])


def test_a_latent_parameter_out_of_range_has_no_density():
    for law in (
        lambda a: ppl.Normal(0, a),
        lambda a: ppl.Normal(0, a).standardized().standard,
        lambda a: ppl.LogNormal(0, a).standardized().standard,
        lambda a: ppl.Gamma(mu=2, sigma=a),
        lambda a: ppl.Bernoulli(a),
        lambda a: ppl.Truncated(ppl.Normal(0, tau=a), 0),
        lambda a: ppl.Mixture([0.5, 0.5], [ppl.Normal(), ppl.Gamma(mu=2, sigma=a)]),
        lambda a: ppl.Categorical(np.stack([a, 1 - a])),
    ):
        node, inputs = traced(lambda a, law=law: law(a).logp(1), -0.5)
        assert evaluate([node], inputs)[0] == -INF


@pytest.mark.parametrize("classes", [3, 9])
def test_dirichlet_multinomial_and_categorical(classes):
    rng = np.random.default_rng(classes)
    a, n = rng.uniform(0.3, 4, (2, classes)), np.array([5, 40])
    p = a / a.sum(-1, keepdims=True)
    draws = ppl.Dirichlet(a).sample(rng, (20_000, 2))
    assert_mean(draws, p)
    assert_mean((draws - p) ** 2, p * (1 - p) / (a.sum(-1, keepdims=True) + 1))
    expected = [stats.dirichlet(row).logpdf(x) for row, x in zip(a, draws[0])]
    np.testing.assert_allclose(ppl.Dirichlet(a).logp(draws[0]), expected)
    assert (ppl.Dirichlet(a).logp(draws[0] * 1.01) == -INF).all()

    draws = ppl.Multinomial(n, p).sample(rng, (20_000, 2))
    assert_mean(draws, n[:, None] * p)
    assert_mean((draws - n[:, None] * p) ** 2, n[:, None] * p * (1 - p))
    for dist in (ppl.Multinomial(n, p), ppl.Multinomial(n, logit_p=np.log(a))):
        np.testing.assert_allclose(dist.logp(draws[0]), stats.multinomial(n, p).logpmf(draws[0]))
        assert (dist.logp(draws[0] + 1) == -INF).all()

    assert_mean(ppl.Categorical(p).sample(rng, (20_000, 2))[..., None] == np.arange(classes), p)
    k = np.array([[2, 0], [1, classes - 1], [-1, classes]])
    for law in (
        lambda a: ppl.Categorical(logit_p=np.log(a)),
        lambda a: ppl.Categorical(a / a.sum(-1)[:, None]),
    ):
        node, inputs = traced(lambda a, k, law=law: law(a).logp(k), a, k)
        assert_compiles_faithfully([node], inputs)
        np.testing.assert_allclose(evaluate([node], inputs)[0], [*np.log(p[[0, 1], k[:2]]), [-INF, -INF]])


def test_a_mixture_of_vectors():
    a, w, x = np.array([[1, 2, 3.0], [6, 2, 0.5]]), np.array([0.3, 0.7]), [0.2, 0.3, 0.5]
    expected = special.logsumexp([stats.dirichlet(row).logpdf(x) for row in a], b=w)
    for dist in (ppl.Mixture(w, ppl.Dirichlet(a)), ppl.Mixture(w, [*map(ppl.Dirichlet, a)])):
        assert dist.logp(x) == pytest.approx(expected)
        assert_mean(dist.sample(0, 20_000), w @ (a / a.sum(1, keepdims=True)))


def test_a_mixture_of_count_vectors():
    p, x = [[0.2, 0.8], [0.6, 0.4]], [[1, 3], [4, 0], [-1, 5]]
    expected = np.log(stats.binom(4, [0.2, 0.6]).pmf([[1], [4]]) @ [0.3, 0.7])
    np.testing.assert_allclose(ppl.Mixture([0.3, 0.7], ppl.Multinomial(4, p)).logp(x), [*expected, -INF])


@pytest.mark.parametrize("wrapper", [ppl.Truncated, ppl.Censored])
@pytest.mark.parametrize("kind", [ppl.Normal, ppl.Gamma, ppl.Weibull, ppl.StudentT, ppl.NegativeBinomial])
def test_bounds_that_are_infinite_in_places(wrapper, kind):
    lower, upper, y = [-INF, 2, -INF, 1, 2], [INF, INF, 3, 4, 6], [2, 2, 3, 2, 6]

    def by_row(a):
        ends = [[None if np.isinf(end) else end for end in pair] for pair in zip(lower, upper)]
        return sum(wrapper(kind(a[k], a[k] + 1), *ends[k]).logp(y[k]) for k in range(5))

    @ppl.model
    def model():
        a = ppl.prior("a", ppl.Flat(), shape=5)
        ppl.likelihood("y", wrapper(kind(a, a + 1), lower, upper), y)

    a = np.linspace(1.5, 3, 5)
    assert model().log_density({"a": a}) == pytest.approx(by_row(a), rel=1e-12)
    np.testing.assert_allclose(model().gradient({"a": a})["a"], central_differences(by_row, a), atol=1e-7)


def test_a_factor_takes_a_density_with_infinities_inside_but_not_bad_data():
    @ppl.model
    def model(x):
        mu = ppl.prior("m", ppl.Flat()) * np.array(x)
        ppl.factor("f", ppl.Mixture([0.9, 0.1], [ppl.Normal(mu), ppl.Uniform(0, 1)]).logp([0.5, 3]))
        ppl.factor("g", ppl.Normal(mu).logcdf([0.5, INF]))

    expected = np.log(0.9 * stats.norm.pdf([0.5, 3], 2) + [0.1, 0]).sum() + stats.norm.logcdf(0.5, 2)
    assert model([1, 1]).log_density({"m": 2}) == pytest.approx(expected)
    with pytest.raises(ValueError, match="nan at row 1"):
        model([1, np.nan])


def test_ordered_draws_are_sorted_if_the_components_are_identical():
    for dist, size in ((ppl.Normal(0, 1), (50_000, 2)), (ppl.Normal([0, 0], 1), 50_000)):
        assert_mean(ppl.Ordered(dist).sample(0, size), [-0.5641895835, 0.5641895835])


def test_equal_draws_stay_independent():
    rng = Random()
    nodes = [ppl.Normal().draw(rng, ()).node for _ in range(2)]
    first, second = evaluate_draws(nodes, {}, np.random.default_rng(0), 10_000)
    assert_mean(first * second, 0)


def test_distributions_survive_pickling():
    dist = ppl.Mixture([0.3, 0.7], [ppl.Truncated(ppl.Gamma(2, 3), 0.5), ppl.HalfNormal(2)])
    assert pickle.loads(pickle.dumps(dist)).logp(1.5) == dist.logp(1.5)


@ppl.model
def observed(dist, data):
    ppl.likelihood("y", dist, data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ppl.Normal(0, [1, -2]).logp(0), "sigma must be above 0, but is -2 at row 1"),
        (lambda: ppl.Normal(0, 1, tau=2), "takes sigma, or tau, but got sigma and tau"),
        (lambda: ppl.Gamma(2), "takes alpha and beta, or mu and sigma, but got alpha"),
        (lambda: ppl.Normal().logp([1, np.nan]), "nan at row 1"),
        (lambda: ppl.Beta(mu=0.5, sigma=0.6).logp(0.5), "sigma must be above 0 and below 0.5"),
        (lambda: ppl.Binomial(2.5, 0.5).logp(1), "n must be a whole number"),
        (lambda: ppl.Categorical([0.2, 0.3]).logp(1), "sums to 0.5"),
        (lambda: ppl.Categorical(0.5), "p must be a vector"),
        (lambda: ppl.OrderedLogistic(0, [1, 0]).logp(1), "cutpoints must be increasing"),
        (lambda: ppl.Dirichlet([1, 2, 3]).logp([0.5, 0.5]), r"shape \(2,\)"),
        (lambda: ppl.Dirichlet([1, 2]).logcdf([0.5, 0.5]), "no CDF"),
        (lambda: ppl.Truncated(ppl.Normal(), 2, 1).logp(1), "upper must be above 2"),
        (lambda: ppl.Truncated(ppl.Exponential(2), upper=-1).logp(1), "no mass"),
        (lambda: ppl.Truncated(ppl.Normal, 0), "wraps a distribution"),
        (lambda: ppl.Mixture([0.5, 0.5], ppl.Normal([1, 2, 3])), "2 weights, but 3 components"),
        (lambda: ppl.Mixture([0.5, 0.5], [ppl.Normal(), ppl.Poisson(2)]), "all discrete or all continuous"),
        (lambda: ppl.ZeroInflated(0.5, ppl.Gamma(2, 3)), "Use ppl.Hurdle"),
        (lambda: ppl.Ordered(ppl.Normal()).logp(1), "shape"),
        (lambda: ppl.HalfFlat().sample(0), "improper"),
        (lambda: ppl.Truncated(ppl.Flat(), 0).sample(0), "improper"),
        (lambda: ppl.Normal([1, 2]).sample(0, 3), "size is 3"),
        (lambda: observed(ppl.Poisson(2), [2.0, 2.9]), "2.9 at row 1"),
        (lambda: observed(ppl.Binomial([3, 4], 0.5), [3, 5]), "5 at row 1"),
        (lambda: observed(ppl.Gamma(2, 3), [1, 0]), "above 0, but have 0 at row 1"),
        (lambda: observed(ppl.Censored(ppl.Normal(), None, 2), [2, 3]), "3 at row 1"),
        (lambda: observed(ppl.Multinomial(3, [0.5, 0.5]), [[1, 2], [2, 2]]), "sum to n.* row 1"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_repeated_counts_share_their_log_gammas():
    k = np.random.default_rng(0).poisson(4, 500)
    node, inputs = traced(lambda alpha: ppl.NegativeBinomial(6, alpha).logp(k), 2.0)
    np.testing.assert_allclose(evaluate([node], inputs)[0], stats.nbinom(2, 0.25).logpmf(k))


@pytest.mark.parametrize("base", [ppl.Distribution, ppl.Normal])
def test_a_method_called_density_is_not_ignored(base):
    class Old(base):
        def density(self, x):
            return -abs(x)

    with pytest.raises(TypeError, match="Rename Old's method `density` to `log_density`"):
        Old().logp(1.0)
