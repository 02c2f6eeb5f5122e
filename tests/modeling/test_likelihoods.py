"""Weights, intervals, imputation and categories: their log-densities, against SciPy and against plain spellings."""

import pickle

import mpmath as mp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl
from ppl.compiler.rows import reduced
from ppl.expressions.graph.node import walk
from ppl.expressions.graph.sums import weighted_terms

INF, NAN = np.inf, np.nan


def observed(dist, data, **options):
    """A model whose log-density is the likelihood's, as a function of the variable "a"."""
    return ppl.model(lambda: ppl.likelihood("y", dist(ppl.prior("a", ppl.Flat())), data, **options))()


def assert_slope(model, a):
    slope = (model.log_density({"a": a + 1e-6}) - model.log_density({"a": a - 1e-6})) / 2e-6
    assert model.gradient({"a": a})["a"] == pytest.approx(slope, rel=1e-5, abs=1e-7)


@ppl.model
def regression(family, x, group, y, weights=None):
    level = ppl.prior("level", ppl.Normal(0, 1), shape=3)
    mean = level[group] + x @ ppl.prior("beta", ppl.Normal(0, 1), shape=2)
    ppl.likelihood("y", family(mean, ppl.prior("s", ppl.HalfNormal(1))), y, weights=weights, missing="omit")


def table(rows):
    rng = np.random.default_rng(0)
    y = np.where(np.arange(rows) == 3, NAN, rng.poisson(2, rows))
    return rng.normal(size=(rows, 2)), rng.integers(3, size=rows), y, rng.integers(5, size=rows)


@pytest.mark.parametrize("family", [ppl.Normal, lambda m, s: ppl.NegativeBinomial(np.exp(m), s)])
def test_weights_repeat_rows(family):
    *columns, weights = table(60)
    short = pickle.loads(pickle.dumps(regression(family, *columns, weights)))
    long = regression(family, *(np.repeat(column, weights, 0) for column in columns))
    point = {"level": [0.1, 0.5, 1], "beta": [0.3, -0.2], "s": 1.3}
    assert short.log_density(point) == pytest.approx(long.log_density(point), rel=1e-12)
    for name, slope in long.gradient(point).items():
        assert short.gradient(point)[name] == pytest.approx(slope, rel=1e-10)


def test_weighted_rows_keep_their_sufficient_statistics():
    terms = reduced(weighted_terms([regression(ppl.Normal, *table(5000)).terms["y"]]))
    assert max(node.size for node in walk(t.values for t in terms if not t.values.constant)) < 20


def test_weights_of_vectors_and_of_impossible_rows():
    y = np.array([[0.0, 1], [2, NAN], [1, 1]])
    model = observed(
        lambda a: ppl.MvNormal(a * np.ones(2), np.eye(2)), y, weights=[2, 0.5, 0], missing="omit"
    )
    assert model.log_density({"a": 0}) == pytest.approx(stats.norm.logpdf([0, 1, 2]) @ [2, 2, 0.5])
    bounded = observed(lambda a: ppl.Uniform(0, a), [1, 5], weights=[3, 0])
    assert bounded.log_density({"a": 2}) == pytest.approx(-3 * np.log(2))


@pytest.mark.parametrize(
    ("dist", "law", "lower", "upper"),
    [
        (lambda a: ppl.Normal(a, 2), stats.norm(1.5, 2), [1, -INF, 0, 2, -INF], [1, 0, 3, INF, INF]),
        (lambda a: ppl.Weibull(a, 2), stats.weibull_min(1.5, 0, 2), [0, 1, 2, -1, 0], [1, 1, INF, 3, INF]),
        (lambda a: ppl.Gamma(a, 1), stats.gamma(1.5), [0, 1, 2], [1, 4, INF]),
        (ppl.Poisson, stats.poisson(1.5), [0, 2, 3, 0.5, -INF, 0], [1, 2, INF, 2.5, 4, INF]),
    ],
)
def test_intervals(dist, law, lower, upper):
    lower, upper, discrete = np.array(lower), np.array(upper), hasattr(law, "pmf")
    mass = law.cdf(upper) - law.cdf(np.ceil(lower) - 1 if discrete else lower)
    each = np.log(mass if discrete else np.where(lower == upper, law.pdf(lower), mass))
    weights = 1 + np.arange(len(lower))
    model = observed(dist, ppl.between(lower, upper), weights=weights)
    assert model.log_density({"a": 1.5}) == pytest.approx(each @ weights, rel=1e-12)
    assert_slope(model, 1.5)


@pytest.mark.parametrize("ends", [(50, 51), (-301, -300), (40, INF), (0.5, 0.5 + 1e-13), (30, 30 + 1e-9)])
def test_intervals_far_out_and_narrow(ends):
    near, far = sorted(map(abs, ends))
    with mp.workdps(50):
        exact = float(mp.log(mp.ncdf(-near) - mp.ncdf(-far)))
    model = observed(ppl.Normal, ppl.between(*ends))
    assert model.log_density({"a": 0}) == pytest.approx(exact, rel=1e-11)
    assert_slope(model, 0.0)


def test_an_interval_includes_a_point_mass_at_its_end():
    model = observed(lambda a: ppl.HurdleGamma(0.7, 2, a), ppl.between([0], [1]))
    assert model.log_density({"a": 1}) == pytest.approx(np.log(0.3 + 0.7 * stats.gamma(2).cdf(1)))


COV = np.array([[1, 0.6], [0.6, 2]])


@pytest.mark.parametrize(
    ("dist", "whole", "gaps"),
    [
        (lambda a: ppl.Normal(a * np.arange(4), 1), [1.0, 2, 0, 3], [1, 3]),
        (lambda a: ppl.Uniform(0, a + np.arange(3)), [1.0, 2.2, 3], [1, 2]),
        (lambda a: ppl.Binomial([3, 9, 4], a / 2), [1.0, 7, 0], [1]),
        (lambda a: ppl.Gamma(a, 1), [[1.0, 2], [3, 4]], ([0, 1], [1, 0])),
        (lambda a: ppl.Dirichlet(a * np.ones(2)), [[0.2, 0.8], [0.6, 0.4]], [1]),
        (lambda a: ppl.Multinomial([3, 5], logit_p=a * np.arange(2)), [[1.0, 2], [4, 1]], [1]),
        (lambda a: ppl.MvNormal(a * np.ones(2), COV), [[1.0, 2], [0, 3], [2, 2]], ([0, 2, 2], [1, 0, 1])),
        (lambda a: ppl.GaussianRandomWalk(0, a, init_dist=ppl.Normal()), [1.0, 2, 0, 3], [1, 2]),
    ],
)
def test_imputed_values_complete_the_density(dist, whole, gaps):
    whole, data = np.array(whole), np.array(whole)
    data[gaps] = NAN
    model = observed(dist, data, missing="impute")
    found = model.log_density({"a": 1.5, "y_missing": whole[gaps]})
    assert found == pytest.approx(observed(dist, whole).log_density({"a": 1.5}))
    drawn = ppl.simulate(model, draws=5, given={"a": 1.5}, seed=0)
    for missing, replicate in zip(drawn.prior["y_missing"].values[0], drawn.prior_predictive["y"].values[0]):
        assert np.array_equal(missing, replicate[gaps])


def ordinal(a):
    return ppl.OrderedLogistic(a, [-1, 1])


@pytest.mark.parametrize(
    ("dist", "data", "codes"),
    [
        (ordinal, pd.Series(pd.Categorical(["hi", None, "lo"], ["lo", "mid", "hi"], True)), [2, 0]),
        (ordinal, pd.Categorical([1, 3, 3], [1, 2, 3], True), [0, 2, 2]),
        (ordinal, pd.Categorical([0, 0], [2, 1, 0], True), [2, 2]),
        (ordinal, pd.Categorical([0, 2]), [0, 2]),
        (lambda a: ppl.Categorical(logit_p=a * np.arange(3)), pd.Categorical([*"cabc"]), [2, 0, 1, 2]),
        (lambda a: ppl.Bernoulli(logit_p=a), pd.Categorical(["yes", "no", "yes"]), [1, 0, 1]),
        (ppl.Poisson, pd.Categorical([5, 7]), [5, 7]),
    ],
)
def test_categories(dist, data, codes):
    assert observed(dist, data, missing="omit").log_density({"a": 0.4}) == pytest.approx(
        dist(0.4).logp(codes).sum()
    )


@pytest.mark.parametrize(
    ("dist", "data", "options", "message"),
    [
        (ppl.Normal, [1, 2], {"weights": [1, -1]}, "at least 0, but have -1 at row 1"),
        (ppl.Normal, [1, 2], {"weights": [[1], [2]]}, r"weights have shape \(2, 1\)"),
        (ppl.Normal, pd.Series([1, 2], [*"ab"]), {"weights": pd.Series([1, 2], [*"ba"])}, "same order"),
        (ppl.Normal, [1, NAN], {"weights": [1, 2], "missing": "impute"}, "weight 2 at row 1"),
        (ppl.Normal, ppl.between([0, 3], [1, 2]), {}, "from 3 to 2 at row 1 has its ends in the wrong order"),
        (ppl.Normal, ppl.between([0, 3], [1, NAN]), {"missing": "omit"}, "row 1 has only one end"),
        (ppl.Exponential, ppl.between([-2], [0]), {}, "has no probability"),
        (ppl.Poisson, ppl.between([1.2], [1.8]), {}, "has no probability"),
        (lambda a: ppl.HurdleGamma(0.5, a, 1), [1, NAN], {"missing": "impute"}, "point masses"),
        (ordinal, pd.Categorical(["lo", "mid", "hi"]), {}, "unordered"),
        (ordinal, pd.Categorical(["lo", "hi"], ordered=True), {}, "2 categories .* 3 classes"),
        (ppl.Normal, pd.Categorical(["lo", "hi"]), {}, "not a distribution of classes"),
    ],
)
def test_bad_data_are_refused(dist, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        observed(dist, data, **options)


@pytest.mark.parametrize("family", [ppl.Poisson, lambda mu: ppl.NegativeBinomial(mu, 2)])
def test_rows_with_no_exposure_say_nothing(family):
    offset, y, x = np.tile([-INF, 0, 1], 8), np.tile([0, 1, 3], 8), np.linspace(0, 1, 24)
    whole, exposed = (
        observed(lambda a, k=k: family(np.exp(a + offset[k] - a * x[k])), y[k])
        for k in (x >= 0, offset > -INF)
    )
    assert whole.log_density({"a": 0.3}) == pytest.approx(exposed.log_density({"a": 0.3}))
    assert whole.gradient({"a": 0.3}) == pytest.approx(exposed.gradient({"a": 0.3}))
    for wrong in (lambda a: ppl.Normal(a + offset, np.exp(a + offset)), lambda a: family(np.exp(a - offset))):
        with pytest.raises(ValueError, match="-inf at row 0"):
            observed(wrong, y)


@pytest.mark.parametrize(
    ("mean", "dims"),
    [(0, ("site", {"year": [2020, 2021]})), (0, {"site": None, "year": 2}), (np.zeros(2), ("site", "year"))],
)
def test_dims_mix_a_new_dimension_with_a_known_one(mean, dims):
    @ppl.model
    def mixed():
        ppl.prior("a", ppl.Normal(), dims={"site": [*"abc"]})
        ppl.likelihood("y", ppl.Normal(mean), None, dims=dims)

    assert mixed().variables["y"].shape == (3, 2) and mixed().variables["y"].dims == ("site", "year")
