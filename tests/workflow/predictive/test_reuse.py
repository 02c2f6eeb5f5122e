"""`predict` gives the answer that was meant, or an error that names the choice."""

import warnings

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl
from ppl.diagnostics.results import dataset

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::ppl.SamplingWarning")
RNG = np.random.default_rng(0)
X = RNG.normal(size=20)
Y = 3 * X + RNG.normal(0, 0.3, 20)
CHOICE = r"reuse=\['{0}'\].*redraw=\['{0}'\].*given="


def near(draws, truth):
    """For residuals that are independent from draw to draw."""
    draws = np.ravel(draws)
    return abs(draws.mean() - truth) < 4.5 * draws.std() / np.sqrt(draws.size)


def sample(model, **options):
    return ppl.sample(model, **{"chains": 2, "draws": 400, "warmup": 200, "seed": 1} | options)


def drawn(model, idata, **options):
    return dataset(ppl.predict(model, idata, seed=1, **options), "posterior_predictive")


def slope(idata):
    return idata["posterior"]["b"].values[..., None]


@ppl.model
def measured(x, y=None, name="b"):
    x = ppl.likelihood("x", ppl.Normal(0, 1), x, shape=3 if x is None else None)
    mean = ppl.derived("mean", ppl.prior(name, ppl.Normal(0, 10)) * x)
    ppl.derived("largest", ppl.likelihood("y", ppl.Normal(mean, 0.3), y).max())


@ppl.model
def mediated(x, y=None, **axes):
    m = ppl.prior("m", ppl.Normal(ppl.prior("b", ppl.Normal(0, 10)) * x, 0.2), **axes)
    ppl.likelihood("y", ppl.Normal(m, 0.3), y)


@pytest.fixture(scope="module")
def simple():
    return sample(measured(X, Y))


@pytest.fixture(scope="module")
def mediation():
    return sample(mediated(X, Y))


def test_children_read_the_data_of_a_likelihood(simple):
    x = np.array([-2.0, 0, 2])
    group = drawn(measured(x), simple)
    assert np.allclose(group["mean"], slope(simple) * x) and near((group["y"] - slope(simple) * x) ** 2, 0.09)
    assert near(group["x"] ** 2, 1)
    for model, options in ((measured(x), {"redraw": ["x"]}), (measured(None), {})):
        group = drawn(model, simple, **options)
        assert near((group["y"].values - slope(simple) * group["x"].values) ** 2, 0.09)


def test_a_statistic_is_of_the_replicates_that_are_redrawn(simple):
    assert "largest" not in drawn(measured(X, Y), simple)
    group = drawn(measured(X, Y), simple, redraw="y")
    assert np.array_equal(group["largest"], group["y"].values.max(-1))


def test_changed_inputs_need_a_choice(mediation):
    for x in (np.ones(20), X[::-1], X + 0.01 * (np.arange(20) == 7)):
        with pytest.raises(ValueError, match="prior of 'm' has other inputs.*" + CHOICE.format("m")):
            ppl.predict(mediated(x), mediation)
    with pytest.raises(ValueError, match=r"length 20.*redraw=\['m'\]"):
        ppl.predict(mediated(X[:5]), mediation)
    with pytest.raises(ValueError, match=r"other inputs.*reuse=\['m'\]"):
        ppl.log_likelihood(mediated(X + 1, Y), mediation)
    for x in (np.ones(20), np.zeros(20), X[:5]):
        assert near((drawn(mediated(x), mediation, redraw=["m"])["y"] - slope(mediation) * x) ** 2, 0.13)
    m = mediation["posterior"]["m"].values
    for model, options in ((mediated(X + 1), {"reuse": ["m"]}), (mediated(X.astype(np.float32)), {})):
        assert near((drawn(model, mediation, **options)["y"] - m) ** 2, 0.09)
    scores = ppl.log_likelihood(mediated(X + 1, Y), mediation, reuse=["m"])["log_likelihood"]["y"]
    assert np.allclose(scores, stats.norm(m, 0.3).logpdf(Y))


def test_the_record_outlives_slicing_saving_and_other_predictions(mediation, tmp_path):
    ppl.predict(mediated(X + 1), mediation, redraw="m").sel(draw=slice(7, 30)).to_netcdf(tmp_path / "fit.nc")
    loaded = az.from_netcdf(tmp_path / "fit.nc")
    assert list(drawn(mediated(X), loaded)) == ["y"]
    with pytest.raises(ValueError, match="other inputs"):
        ppl.predict(mediated(X + 1), loaded)


def test_labelled_elements_are_compared_by_label():
    names = np.array([f"unit {k}" for k in range(20)])
    fit, rows = sample(mediated(X, Y, dims={"unit": names})), [5, 2, 11]
    dims = {"unit": [*names[rows], "new"]}
    m = drawn(mediated(np.append(X[rows], 4), dims=dims), fit)["m"].values
    assert np.array_equal(m[..., :3], fit["posterior"]["m"][..., rows])
    assert near((m[..., 3:] - 4 * slope(fit)) ** 2, 0.04)
    some = mediated(X[rows], Y[rows], dims={"unit": names[rows]})
    assert list(ppl.log_likelihood(some, fit)["log_prior"]) == ["b"]
    with pytest.raises(ValueError, match="for 1 of its 4 elements"):
        ppl.predict(mediated(np.append(X[[5, 2, 12]], 4), dims=dims), fit)
    for spelt in (np.strings.upper(names), np.strings.replace(names, " ", "_"), ["unit 0 ", *names[1:]]):
        with pytest.raises(ValueError, match="only in case, spacing"):
            ppl.predict(mediated(X, dims={"unit": spelt}), fit)


def test_given_is_an_intervention(mediation):
    model, m = mediated(X, Y), mediation["posterior"]["m"]
    group = drawn(model, mediation, given={"b": -1})
    assert (
        (group["b"] == -1).all() and near((group["m"] + X) ** 2, 0.04) and near((group["y"] + X) ** 2, 0.13)
    )
    assert near((drawn(model, mediation, given={"b": -1}, reuse=["m"])["y"] - m.values) ** 2, 0.09)
    for value in (
        -m,
        -m.values,
        -m.values.reshape(800, 20),
        -m.transpose(),
        -m.stack(sample=["chain", "draw"]),
    ):
        assert near((drawn(model, mediation, given={"m": value})["y"] + m.values) ** 2, 0.09)
    group = drawn(model, mediation, redraw=["b"])
    assert near(group["b"] ** 2, 100) and near((group["m"] - group["b"].values[..., None] * X) ** 2, 0.04)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": {"c": 1}}, "not in the model"),
        ({"given": {"m": np.zeros((3, 20))}}, r"one for each draw has \(2, 400, 20\)"),
        ({"given": {"b": np.full((2, 400), np.nan)}}, "nan"),
        ({"redraw": ["m"], "reuse": ["m"]}, "both redraw and reuse"),
        ({"reuse": ["y"]}, "not fitted and has no data"),
    ],
)
def test_bad_choices(options, message, mediation):
    with pytest.raises(ValueError, match=message):
        ppl.predict(mediated(X), mediation, **options)


def test_a_fitted_child_of_a_likelihood_needs_the_same_data():
    @ppl.model
    def model(x):
        x = ppl.likelihood("x", ppl.Normal(0, 1), x, shape=20)
        ppl.likelihood("y", ppl.Normal(ppl.prior("m", ppl.Normal(3 * x, 0.2)), 0.3), Y)

    fit = sample(model(X))
    assert "m" not in drawn(model(X), fit)
    for x in (None, X + 1):
        with pytest.raises(ValueError, match=CHOICE.format("m")):
            ppl.predict(model(x), fit)
    assert near((drawn(model(X), fit, given={"x": 1})["y"] - 3) ** 2, 0.13)


@ppl.model
def overdispersed(rows, predictor=True, labelled=True):
    axes = {"dims": {"row": rows.index}} if labelled else {"shape": len(rows)}
    mean = 0.5 * ppl.prior("e", ppl.Normal(0, 1), **axes)
    mean += ppl.prior("b", ppl.Normal(0, 10)) * (rows.x.to_numpy() if predictor else 1)
    ppl.likelihood("y", ppl.Normal(mean, 0.3), rows.y.to_numpy() if "y" in rows else None)


@pytest.mark.parametrize("predictor", [True, False])
@pytest.mark.parametrize("reset", [True, False])
def test_test_rows_never_take_the_effects_of_training_rows(predictor, reset):
    table = pd.DataFrame({"x": X, "y": Y}).sample(frac=1, random_state=1)
    train, test = (
        table[:14].reset_index(drop=True) if reset else table[:14],
        table[14:].reset_index(drop=True),
    )
    fit = sample(overdispersed(train, predictor))
    for rows in (test, test[["x"]]):
        with pytest.raises(ValueError, match="only numbers them.*" + CHOICE.format("e")):
            ppl.predict(overdispersed(rows, predictor), fit)
    y = drawn(overdispersed(test, predictor), fit, redraw=["e"])["y"]
    assert near((y - slope(fit) * (test.x.to_numpy() if predictor else 1)) ** 2, 0.34)
    assert list(drawn(overdispersed(train[:5], predictor), fit)) == ["y"]
    if not reset:
        assert near(drawn(overdispersed(table[14:], predictor), fit)["e"] ** 2, 1)


def test_unlabelled_rows_and_groups():
    table = pd.DataFrame({"x": X, "y": Y})
    with pytest.raises(ValueError, match=CHOICE.format("e")):
        ppl.predict(
            overdispersed(table[10:], labelled=False), sample(overdispersed(table[:10], labelled=False))
        )

    @ppl.model
    def growth(ages, y=None):
        ppl.likelihood("y", ppl.Normal(ppl.prior("b", ppl.Normal(0, 10), shape=4)[:, None] * ages, 0.3), y)

    fit = sample(growth(X[:5], Y.reshape(4, 5)))
    assert near((drawn(growth(X[5:7]), fit)["y"] - slope(fit) * X[5:7]) ** 2, 0.09)


def test_a_renamed_variable(simple, mediation):
    with pytest.raises(ValueError, match=r"none of its latent variables.*given="):
        ppl.predict(measured(X, name="beta"), simple)
    group = drawn(measured(X, name="beta"), simple, given={"beta": simple["posterior"]["b"]})
    assert np.allclose(group["mean"], slope(simple) * X)

    @ppl.model
    def renamed():
        ppl.likelihood(
            "y", ppl.Normal(ppl.prior("b", ppl.Normal(0, 10)) + ppl.prior("k", ppl.Normal()), 1), None
        )

    with pytest.raises(ValueError, match=r"'k' was not in the fit.*'m'.*redraw=\['k'\]"):
        ppl.predict(renamed(), mediation)
    assert near(drawn(renamed(), mediation, redraw=["k"])["k"] ** 2, 1)


@pytest.mark.parametrize(
    "total",
    [
        np.cumsum,
        lambda z: ppl.scan(lambda level, step: (level + step,) * 2, 0.0, z)[1],
        lambda z: np.tri(len(z)) @ z,
    ],
)
def test_an_accumulated_variable_keeps_its_order(total):
    @ppl.model
    def model(days, y=None):
        z = ppl.prior("z", ppl.Normal(0, 1), dims={"day": list(days)})
        ppl.likelihood("y", ppl.Normal(total(z), 0.3), y, dims="day")

    fit = sample(model("abcd", Y[:4]))
    for days in ("badc", "bcd", "abxcd"):
        with pytest.raises(ValueError, match="order.*" + CHOICE.format("z")):
            ppl.predict(model(days), fit)
    last = drawn(model("abcdef"), fit)["y"].values[..., -1]
    assert near((last - fit["posterior"]["z"].values.sum(-1)) ** 2, 2.09)


@pytest.mark.parametrize(
    ("count", "mean"),
    [
        (4, np.diff),
        (4, lambda z: np.tri(4) @ z),
        (20, lambda z: (np.tri(20) @ z)[[0, 3, 3]]),
        (4, lambda z: np.concatenate([z[:1], z[1:] + z[:-1]])),
    ],
)
def test_other_uses_of_order(count, mean):
    @ppl.model
    def model(days):
        level = mean(ppl.prior("z", ppl.Normal(0, 1), dims={"day": days}))
        ppl.likelihood("y", ppl.Normal(level, 0.3), Y[: len(level)])

    days = [f"day {k}" for k in range(count)]
    with pytest.raises(ValueError, match="order.*" + CHOICE.format("z")):
        ppl.predict(model([days[1], days[0], *days[2:]]), sample(model(days)))


def test_labels_may_move_where_their_order_is_not_used():
    @ppl.model
    def model(days, rows, y=None):
        z = ppl.prior("z", ppl.Normal(0, 1), dims={"day": list(days)})
        ppl.likelihood("y", ppl.Normal(np.cumsum(z.sel(day=list("abcd")))[rows], 0.3), y)

    fit = sample(model("abcd", [0, 1, 3], Y[:3]))
    y = drawn(model("badc", [2]), fit)["y"].values[..., 0]
    assert near((y - fit["posterior"]["z"].values[..., :3].sum(-1)) ** 2, 0.09)


def test_dependent_elements():
    @ppl.model
    def model(x, names, law, y=None):
        f = ppl.prior("f", law(x), dims={"place": list(names)})
        ppl.likelihood("y", ppl.Normal(f, 0.3), y)

    def process(x):
        return ppl.MvNormal(0, np.exp(-abs(x[:, None] - x)))

    fit = sample(model(X[:3], "abc", process, Y[:3]))
    assert drawn(model(X[:5], "abcde", process), fit)["f"].shape[-1] == 5
    for x, names in ((X[[2, 0, 1]], "cab"), (X[:2], "ab")):
        assert list(drawn(model(x, names, process), fit)) == ["y"]
    walk = ppl.GaussianRandomWalk(0, 1)
    for new, old in (
        (model(X[1:4], "abc", process), fit),
        (model(X[1:6], "abcde", process), fit),
        (model(None, "bac", lambda _: walk), sample(model(None, "abc", lambda _: walk, Y[:3]))),
    ):
        with pytest.raises(ValueError, match="prior of 'f' has other inputs"):
            ppl.predict(new, old)


def test_a_hidden_field_belongs_to_its_image_and_its_couplings():
    @ppl.model
    def model(image, beta=0.3):
        x = ppl.field("x", ppl.Lattice((4, 5), periodic=True))
        u, v = x.pairs()
        ppl.energy("H", -(u * v).sum(), beta=beta)
        ppl.likelihood("y", ppl.Normal(x, 1), image)

    image = X.reshape(4, 5)
    fit = sample(model(image))
    assert near((drawn(model(image), fit)["y"] - fit["posterior"]["x"].values) ** 2, 1)
    assert near(drawn(model(image), fit, given={"x": 1})["y"], 1)
    for other in (model(-image), model(image, 0.4)):
        with pytest.raises(ValueError, match=CHOICE.format("x")):
            ppl.predict(other, fit)


def test_draws_without_a_result(simple, mediation):
    for draws in (simple["posterior"], az.extract(simple, num_samples=50), az.extract(simple, var_names="b")):
        mean = drawn(measured(X[:3]), draws)["mean"].values
        b = (draws if getattr(draws, "name", "") == "b" else draws["b"]).values
        assert np.allclose(mean.reshape(-1, 3), b.reshape(-1, 1) * X[:3])
    with pytest.warns(UserWarning, match="does not record the inputs that 'm'.*" + CHOICE.format("m")):
        ppl.predict(mediated(X + 1), az.extract(mediation))
    assert drawn(mediated(X + 1), az.extract(mediation), redraw="m")["m"].shape == (1, 800, 20)
    with pytest.warns(UserWarning, match="does not record"):
        ppl.predict(mediated(X + 1), sample(mediated(X, Y), keep=["m"]))


def test_a_forecast_without_the_fitted_series_says_so():
    @ppl.model
    def model(steps, y=None):
        law = ppl.GaussianRandomWalk(0, ppl.prior("s", ppl.HalfNormal(1)))
        ppl.likelihood("y", law, y, dims={"time": steps})

    fit = sample(model(20, Y))
    with pytest.warns(UserWarning, match="no observed_data"):
        ppl.predict(model(22), az.extract(fit))
    after_others = ppl.log_likelihood(model(5, X[:5]), fit)
    assert (drawn(model(22), after_others)["y"].values[..., :20] == Y).all()


@pytest.mark.parametrize("noncentered", [False, True])
def test_a_mode(noncentered):
    names = list("abc")
    mode = ppl.optimize(mediated(X[:3], Y[:3], dims={"unit": names}, noncentered=noncentered), seed=1)
    m = drawn(mediated(X[[2, 0, 5]], dims={"unit": list("caz")}), mode)["m"].values
    assert m.shape == (1, 1, 3) and np.array_equal(m[0, 0, :2], mode.values["m"][[2, 0]])
    with pytest.raises(ValueError, match="other inputs"):
        ppl.predict(mediated(X[1:4], dims={"unit": names}), mode)


def test_factors_are_said_not_to_be_scored(simple):
    @ppl.model
    def model(censored):
        mean = ppl.prior("b", ppl.Normal(0, 10)) * X
        ppl.likelihood("y", ppl.Normal(mean[:15], 0.3), Y[:15])
        if censored:
            ppl.factor("rest", ppl.Normal(mean[15:], 0.3).logsf(Y[15:]))

    with pytest.warns(UserWarning, match="'rest'.*not scored"):
        ppl.log_likelihood(model(True), simple)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert ppl.log_likelihood(model(False), simple)["log_likelihood"]["y"].shape[-1] == 15
