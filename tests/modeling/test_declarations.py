"""Declaring a model: what it means, which data it takes, and what it refuses."""

import math
import pickle

import arviz as az
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from scipy import stats

import ppl
from ppl import Normal, derived, energy, factor, field, likelihood, prior

X, Y = np.array([0.0, 1, 1, 0, 1]), np.array([1.0, 0, 1, 1, 0])
POINT = {"a": 0.3, "b": -0.2, "sigma": 1.7}


@ppl.model
def line(x, y=None):
    a, b = prior("a", Normal(0, 10)), prior("b", Normal(1, 3))
    sigma = prior("sigma", ppl.HalfNormal(5))
    likelihood("y", Normal(a * x + b, sigma), y)


def a():
    return prior("a", Normal(0, 2))


def three():
    return prior("e", Normal(0, 2), shape=3)


def spins(**options):
    return field("s", ppl.Lattice((2, 3), periodic=False), **options)


def test_log_density_and_gradient():
    expected = (
        stats.norm(0, 10).logpdf(0.3) + stats.norm(1, 3).logpdf(-0.2) + stats.halfnorm(0, 5).logpdf(1.7)
    )
    expected += stats.norm(0.3 * X - 0.2, 1.7).logpdf(Y).sum()
    model = line(X, Y)
    assert model.log_density(POINT) == pytest.approx(expected, rel=1e-13)
    for name, slope in model.gradient(POINT).items():
        up, down = (model.log_density({**POINT, name: POINT[name] + step}) for step in (1e-6, -1e-6))
        assert slope == pytest.approx((up - down) / 2e-6, rel=1e-6)
    assert model.log_density({**POINT, "sigma": -1}) == -np.inf
    assert pickle.loads(pickle.dumps(model)).log_density(POINT) == model.log_density(POINT)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


HOLDERS = {
    "list": np.ndarray.tolist,
    "tuple": tuple,
    "bool": lambda x: x.astype(bool),
    "uint8": lambda x: x.astype(np.uint8),
    "float32": lambda x: x.astype(np.float32),
    "big-endian": lambda x: x.astype(">f8"),
    "object": lambda x: x.astype(object),
    "read-only": read_only,
    "strided": lambda x: np.repeat(x[::-1], 2)[::-2],
    "pandas": lambda x: pd.Series(x, index=range(len(x), 0, -1)),
    "nullable": lambda x: pd.Series(x).astype("Int64"),
    "categorical": lambda x: pd.Series(x).astype("category"),
    "polars": pl.Series,
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_data_as_users_hold_it(holder):
    @ppl.model
    def model(x, y):
        e = three()
        likelihood("y", ppl.Bernoulli(logit_p=e[2] * x + e[0]), y)
        likelihood("z", Normal(x * e[1], 2), y)

    hold, point = HOLDERS[holder], {"e": [0.3, -1, 2]}
    assert model(hold(X), hold(Y)).log_density(point) == model(X, Y).log_density(point)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, scipy.sparse.csr_array])
def test_matrices_as_users_hold_them(frame):
    design = np.arange(15.0).reshape(5, 3) % 4
    model = ppl.model(lambda m: likelihood("y", Normal(m @ three(), 2), Y))
    expected = model(design).log_density({"e": [1, 2, 3]})
    assert model(ppl.constant(frame(design))).log_density({"e": [1, 2, 3]}) == pytest.approx(expected)


def test_later_changes_to_data_do_not_reach_the_model():
    x, y = np.tile(X, 9), np.tile(Y, 9)
    expected, model = line(x.copy(), y.copy()).log_density(POINT), line(x, y)
    x[:], y[:] = 7, 8
    assert model.log_density(POINT) == expected


@pytest.mark.parametrize("data", [np.ma.masked_equal([1, 9, 3], 9), [1, np.nan, 3], pl.Series([1, None, 3])])
def test_missing_observations_on_request(data):
    missing = "error" if np.ma.isMA(data) else "omit"
    model = ppl.model(lambda: likelihood("y", Normal(0, 1), data, missing=missing))()
    assert model.log_density({}) == pytest.approx(-6.837877066409)


def test_labels():
    towns = pd.Series(["b", "c", "a", "b"])

    @ppl.model
    def model(column):
        effect = prior("effect", Normal(0, 2), dims={"town": ["c", "a", "b"], "year": [2020, 2021]})
        factor("f", effect.sel(town=column, year=[2021, 2020, 2020, 2021]) @ [1, 10, 100, 1000])
        derived("first", effect.sel(year=2020), dims="town")

    values = {"effect": np.arange(6.0).reshape(3, 2)}
    expected = stats.norm(0, 2).logpdf(values["effect"]).sum() + 5 + 0 + 200 + 5000
    for column in (towns, towns.astype("category"), pl.Series(list(towns)), list(towns)):
        assert model(column).log_density(values) == pytest.approx(expected)
    assert "effect[town: 3, year: 2] ~ Normal(mu=0, sigma=2)" in repr(model(towns))


def test_energy_follows_the_edges():
    @ppl.model
    def glass():
        u, v = field("s", ppl.Graph(3, [(2, 0), (0, 1)])).pairs()
        energy("H", (u * v * [5, 7]).sum() + u[0], beta=0.5)

    assert glass().log_density({"s": [1, -1, 1]}) == -0.5 * (5 - 7 + 1)


def test_a_fraction_of_a_count_has_no_density():
    assert ppl.model(lambda: prior("k", ppl.Poisson(2)))().log_density({"k": 1.5}) == -np.inf


def test_a_long_sum_pickles():
    model = ppl.model(lambda: factor("f", -sum([x := a(), *(np.sin(x * k) for k in range(1500))])))()
    assert repr(pickle.loads(pickle.dumps(model))) == repr(model)


def assign():
    three()[0] = 1


REFUSALS = [
    (lambda: line.__wrapped__(X, [1, 2, np.nan, 4, 5]), "likelihood 'y'.* nan at row 2.*missing='omit'"),
    (lambda: line.__wrapped__(X, [1, None, 3, 4, 5]), "likelihood 'y'.* nan at row 1"),
    (lambda: line.__wrapped__(X, [1, 2, 3, -np.inf, 5]), "likelihood 'y'.* -inf at row 3"),
    (lambda: line.__wrapped__([1, 2, 3, np.nan, 5], Y), "likelihood 'y'.* nan at row 3"),
    (lambda: line.__wrapped__([1, np.inf, 3, 4, 5], Y), "likelihood 'y'.* inf at row 1"),
    (lambda: line.__wrapped__(X, ["1", "2", "3", "4", "5"]), "likelihood 'y'.*'1' at row 0"),
    (lambda: line.__wrapped__(X, Y + 1j), "real numbers"),
    (lambda: line.__wrapped__(X, Y[:, None]), r"'y'.*\(5, 1\).*\(5,\).*ravel"),
    (lambda: line.__wrapped__(X[:, None], Y), r"'y'.*\(5,\).*\(5, 1\).*ravel"),
    (lambda: line.__wrapped__(X[:4], Y), r"'y'.*\(5,\).*\(4,\)"),
    (lambda: line.__wrapped__(np.ma.masked_equal(X, 0), Y), "mask would be lost"),
    (lambda: np.ma.masked_equal(X, 0) * a(), "mask would be lost"),
    (
        lambda: likelihood("y", Normal(np.full((2, 9), np.nan) @ prior("b", Normal(), shape=9)), [1, 2]),
        "row 0, col",
    ),
    (lambda: likelihood("y", Normal(a()), [1, 2], shape=5), r"\(5,\).*\(2,\)"),
    (lambda: likelihood("y", Normal(a()), [[1, 2], [3]]), "rows differ"),
    (lambda: likelihood("y", Normal(0, [1, -2]), [1, 2]), "'y'.*sigma must be above 0.* -2 at row 1"),
    (lambda: likelihood("y", ppl.Poisson(2), [2.0, 2.9]), "'y'.*whole number.* 2.9 at row 1"),
    (lambda: likelihood("y", ppl.Exponential(np.exp(a())), [2, -1]), "'y'.* -1 at row 1"),
    (lambda: likelihood("y", ppl.Bernoulli(logit_p=a()), [0, 2]), "'y'.* 2 at row 1"),
    (lambda: likelihood("y", ppl.Categorical([0.2, 0.3, 0.5]), [0, 3]), "'y'.* 3 at row 1"),
    (lambda: three()[[0, 3]], "3 at row 1.*'e' takes indices from 0 to 2"),
    (lambda: three()[np.array([0, -1])], "-1 at row 1.*missing category"),
    (lambda: three()[np.array([0, 1.5])], "1.5 at row 1"),
    (lambda: three()[3], "out of range"),
    (lambda: three()[spins()], "from -1 to 1"),
    (lambda: three()[prior("k", ppl.Poisson(2))], "from 0 to inf"),
    (lambda: three()[a()], "must be an integer"),
    (lambda: X[prior("k", ppl.Bernoulli(0.5))], r"ppl.constant\(data\)"),
    (lambda: (a(), a()), "'a' is declared twice"),
    (lambda: prior("chain", Normal()), "reserved"),
    (lambda: prior("a/b", Normal()), "could not be saved"),
    (lambda: prior(Normal(), "a"), "name .* comes first"),
    (lambda: prior("a", Normal), "Expected a distribution"),
    (lambda: prior("a", Normal([1, 2]), shape=3), r"\(3,\).*\(2,\)"),
    (lambda: prior("a", Normal(), dims={"a": [1, 2]}), "both a variable and a dimension"),
    (lambda: prior("a", Normal(), dims={"g": ["x", "y", "x"]}), "'x' at row 2 .* repeats"),
    (lambda: prior("a", Normal(), dims={"g": ["x", None]}), "row 1 .* is missing"),
    (lambda: prior("a", Normal(), dims="g"), "give a new dimension its labels"),
    (lambda: prior("a", Normal(), dims={"g": ["x"]}).sel(g=["x", "z"]), "'z' at row 1 is not a label of 'g'"),
    (lambda: prior("a", ppl.Poisson(2), noncentered=True), "location-scale"),
    (lambda: 1 if a() > 0 else 0, "np.where"),
    (lambda: math.exp(a()), "np.exp"),
    (lambda: np.array([a(), 1]), "np.stack"),
    (lambda: np.fft.fft(three()), "fft is not available"),
    (lambda: (three() > 0) + (a() > 0), "astype"),
    (lambda: np.zeros(3).__setitem__(slice(3), three()), r"\.at\[i\]\.set"),
    (lambda: three().at[:2].set([1, 2, 3]), r"picks shape \(2,\)"),
    (lambda: three().at[3].set(1), "Index 3 is out of range"),
    (lambda: np.pad(three(), 1, "median"), "takes the modes"),
    (lambda: (three() + 1).sel(g=[0]), "no single dimension 'g'"),
    (assign, r"x\.at\[i\]\.set"),
    (lambda: factor("f", a() > 0), "np.where"),
    (lambda: energy("H", a() ** 2), "no field"),
    (lambda: energy("H", spins().sum(), beta=np.nan), "'H'.*nan"),
    (lambda: spins(values=(1, 1)), "different finite numbers"),
    (lambda: spins(observed=[[1, 1, 1], [1, 0, 1]]), "'s'.* 0 at row 1, column 1"),
    (lambda: derived("d", 2 * likelihood("y", Normal(a()), [1, np.nan], missing="omit")), "missing values"),
    (lambda: line(X, Y), "inside another"),
]


@pytest.mark.parametrize(("body", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_refusals(body, message):
    with pytest.raises((ValueError, TypeError, IndexError, KeyError, RuntimeError), match=message):
        ppl.model(body)()


def test_a_variable_belongs_to_its_model():
    leaked = []
    ppl.model(lambda: leaked.append(a()))()
    with pytest.raises(ValueError, match="another model"):
        ppl.model(lambda: factor("f", leaked[0]))()
    with pytest.raises(RuntimeError, match="belongs inside"):
        a()


@pytest.mark.parametrize(
    ("model", "values", "message"),
    [
        (lambda: line(X), POINT, "needs data"),
        (lambda: line(X, Y), {"a": 1, "b": 2}, "needs a value for 'sigma'"),
        (lambda: line(X, Y), {**POINT, "sigm": 1}, "Did you mean 'sigma'"),
        (lambda: line(X, Y), {**POINT, "a": [1, 2]}, "shape"),
        (ppl.model(lambda: energy("H", spins().sum(), beta=a())), {"a": 1, "s": 1}, "Z depends on it"),
    ],
)
def test_log_density_refusals(model, values, message):
    with pytest.raises(ValueError, match=message):
        model().log_density(values)


@pytest.mark.parametrize("logistic", [lambda t: 1 / (1 + np.exp(-t)), lambda t: np.exp(t) / (np.exp(t) + 1)])
def test_a_logistic_function_written_out_keeps_its_tails(logistic):
    model = ppl.model(lambda: likelihood("y", ppl.Bernoulli(logistic(prior("t", ppl.Flat()))), [0, 1]))()
    assert [model.log_density({"t": t}) for t in (-900, 900)] == [-900, -900]


def test_recorded_conditions_powers_and_empty_energies():
    @ppl.model
    def model():
        k = prior("k", ppl.DiscreteUniform(60, 70))
        derived("power", 2**k)
        derived("large", k > 65)
        u, v = field("s", ppl.Graph(2, []), dims={"node": [(0, 0), (0, 1)]}).pairs()
        energy("H", u * v)

    idata = ppl.sample(model(), seed=1)
    draws = idata["posterior"]
    np.testing.assert_allclose(draws["power"], 2.0 ** draws["k"].values, rtol=1e-14)
    assert az.summary(idata, var_names=["large"]).shape[0] == 1
    assert draws["node"].values.tolist() == ["(0, 0)", "(0, 1)"] and not draws["H"].values.any()


def test_a_model_function_that_was_not_called():
    with pytest.raises(TypeError, match=r"line is a function\. Call it with its data"):
        ppl.sample(line)
    with pytest.raises(TypeError, match=r"Mark it with @ppl\.model"):
        ppl.sample(line.__wrapped__)


@pytest.mark.parametrize("index", [0, slice(2)])
def test_filling_a_numpy_array_gets_the_replacement(index):
    @ppl.model
    def filled():
        np.zeros(3)[index] = ppl.prior("x", ppl.Normal(), shape=3)[index]

    with pytest.raises(TypeError, match=r"ppl.constant\(x\).at\[i\].set"):
        filled()
