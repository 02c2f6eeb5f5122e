"""`cross_validate` against the exact predictive densities of Gaussian models, and against quadrature."""

import multiprocessing
import os
import signal
import threading
import time
from concurrent import futures

import arviz as az
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ppl
from ppl.compiler.machine import machine_code
from ppl.workflow.checking.folds import Folds
from ppl.workflow.checking.refits import Fitter

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
QUICK = {"draws": 500, "chains": 2, "cores": 1, "seed": 1}
RNG = np.random.default_rng(0)
X = RNG.normal(size=24)
Y = RNG.normal(1 + X)


def exact(covariance, y, held, trained=None):
    """log p(y[held] | y[trained]) for a Gaussian vector with mean 0."""
    trained = ~held if trained is None else trained
    both, alone = (
        stats.multivariate_normal(None, covariance[np.ix_(rows, rows)]).logpdf(y[rows])
        for rows in (held | trained, trained)
    )
    return both - alone


def assert_exact(result, expected):
    """The errors come from 20 batches, so they are in units of Student's t with 19 degrees of freedom."""
    assert (abs(result["elpd_i"].values - expected) < 5 * result["mcse_i"].values).all()
    assert abs(result["elpd"] - np.sum(expected)) < 4.5 * result["mcse"] < 2


@ppl.model
def line(x, y, **options):
    b = ppl.prior("b", ppl.Normal(0, 2), shape=2)
    ppl.likelihood("y", ppl.Normal(b[0] + b[1] * x, 1), y, missing="omit", **options)


LINE = 4 + 4 * np.outer(X, X) + np.eye(24)


def test_folds_of_rows_with_gaps():
    rows, folds = np.arange(24), pd.Series(list("abc") * 8)
    seen = rows != 5
    result = ppl.cross_validate(line(X, np.where(seen, Y, np.nan)), folds=folds, **QUICK)
    assert_exact(result, [exact(LINE, Y, rows == i, seen & (rows % 3 != i % 3)) for i in rows[seen]])
    assert list(result["elpd_i"]["y_dim_0"]) == list(rows[seen])
    gain = np.linalg.solve(LINE[seen][:, seen], LINE[seen][:, seen] - np.eye(23))
    in_sample = stats.norm(gain @ Y[seen], np.sqrt(1 + gain.diagonal())).logpdf(Y[seen]).sum()
    assert abs(result["p"] + result["elpd"] - in_sample) < 4 * np.sqrt(
        2 / 200
    )  # Two parameters, an ESS of 200.
    assert result["se"] == pytest.approx(np.sqrt(23) * result["elpd_i"].std())


def test_arviz_compares_results_and_cores_change_nothing():
    good, poor = (ppl.cross_validate(line(x, Y), folds=3, **QUICK) for x in (X, X[::-1]))
    table = az.compare({"poor": poor, "good": good})
    assert list(table.index) == ["good", "poor"] and "elpd" in str(good)
    assert abs(table["elpd_diff"]["poor"]) == pytest.approx(good["elpd"] - poor["elpd"], rel=0.2)
    before = machine_code.cache_info().misses
    assert ppl.cross_validate(line(X, Y), folds=3, **QUICK | {"cores": 3})["elpd"] == good["elpd"]
    with futures.ThreadPoolExecutor(2) as pool:
        assert ppl.cross_validate(line(X, Y), folds=3, executor=pool, **QUICK)["elpd"] == good["elpd"]
    assert machine_code.cache_info().misses == before


@ppl.model
def slopes(group, design, y, form):
    count, width = group.max() + 1, design.shape[1]
    mean, factor = (
        ppl.prior("mean", ppl.Normal(0, 1), shape=width),
        np.linalg.cholesky(0.7 * np.eye(width) + 0.3),
    )
    if form == "centred":
        effects = ppl.prior("effects", ppl.MvNormal(mean, chol=factor), shape=(count, width))
    else:
        effects = mean + (factor @ ppl.prior("z", ppl.Normal(), shape=(width, count))).T
    ppl.likelihood("y", ppl.Normal((effects[group] * design).sum(-1), 0.3), y)


@pytest.mark.parametrize(
    ("form", "width"), [("centred", 5), ("by hand", 2), pytest.param("by hand", 8, marks=pytest.mark.slow)]
)
def test_large_informative_groups_with_several_effects(form, width):
    rng, group = np.random.default_rng(1), np.repeat(np.arange(8), 50)
    design = rng.normal(size=(400, width))
    own = design @ (0.7 * np.eye(width) + 0.3) @ design.T
    covariance = design @ design.T + own * (group[:, None] == group) + 0.09 * np.eye(400)
    y = rng.multivariate_normal(np.zeros(400), covariance)
    labels = np.array(list("abcdefgh"))[group]
    result = ppl.cross_validate(slopes(group, design, y, form), groups=labels, folds=group % 4, **QUICK)
    assert_exact(result, [exact(covariance, y, group == g, group % 4 != g % 4) for g in range(8)])
    assert list(result["elpd_i"]["group"]) == list("abcdefgh")


@pytest.mark.slow
def test_nested_and_crossed_effects_and_one_for_each_row():
    school, room, rater = np.arange(24) // 8, np.arange(24) // 4, np.arange(24) % 3

    @ppl.model
    def nested(y):
        schools = ppl.prior("schools", ppl.Normal(0, 1), shape=3)
        rooms = ppl.prior("rooms", ppl.Normal(schools[np.arange(6) // 2], 1))
        raters = np.eye(3)[rater] @ ppl.prior("raters", ppl.Normal(), shape=3)
        ppl.likelihood(
            "y", ppl.Normal(rooms[room] + raters + ppl.prior("own", ppl.Normal(), shape=24), 0.3), y
        )

    covariance = sum(1.0 * (g[:, None] == g) for g in (school, room, rater)) + 1.09 * np.eye(24)
    by_school = ppl.cross_validate(nested(Y), groups=school, **QUICK)
    assert_exact(by_school, [exact(covariance, Y, school == g) for g in range(3)])
    # The two rooms of a fold share their school's effect, and each integrates over it.
    by_room = ppl.cross_validate(nested(Y), groups=room, folds=school, **QUICK)
    assert_exact(by_room, [exact(covariance, Y, room == g, school != g // 2) for g in range(6)])


def test_a_series_leaves_out_its_future():
    @ppl.model
    def walk(y):
        drift = ppl.prior("drift", ppl.Normal(0, 1))
        ppl.likelihood("y", ppl.GaussianRandomWalk(drift, 1, init_dist=ppl.Normal(0, 1)), y)

    y, steps = np.cumsum(Y), np.arange(24)
    increments = np.eye(24) + np.outer(steps > 0, steps > 0)
    result = ppl.cross_validate(walk(y), folds=3, **QUICK)
    assert_exact(result, [exact(increments, Y, steps == t, steps < t // 6 * 6) for t in steps[6:]])
    with pytest.raises(ValueError, match="changes along the series 'y'"):
        ppl.cross_validate(walk(y), groups=steps % 2)
    dates = pd.date_range("2020-01-01", periods=24)[::-1]
    backwards = ppl.cross_validate(line(X, Y), folds=3, time=dates, **QUICK)
    assert_exact(backwards, [exact(LINE, Y, steps == t, steps >= t // 6 * 6 + 6) for t in steps[:18]])


@pytest.mark.slow
@ppl.model
def drifting(when, y, form):
    walk = ppl.GaussianRandomWalk(0, 0.3, init_dist=ppl.Normal(0, 0.3))
    level = ppl.prior("level", walk, dims={"step": 12})
    if form == "through a prior":
        level = ppl.prior("noisy", ppl.Normal(level, 1), shape=12)
    ppl.likelihood("y", ppl.Normal((level - level.mean() if form == "centred" else level)[when], 1), y)


WHEN = np.random.default_rng(1).permutation(24) // 2


def test_a_latent_series_leaves_out_its_future():
    covariance = 0.09 * (1 + np.minimum.outer(WHEN, WHEN)) + np.eye(24)
    result = ppl.cross_validate(drifting(WHEN, Y, "plain"), folds=2, **QUICK)
    rows = np.arange(24)
    assert_exact(result, [exact(covariance, Y, rows == i, WHEN[i] // 4 > WHEN // 4) for i in rows[WHEN >= 4]])
    indirect = Folds(drifting(WHEN, Y, "through a prior"), ["y"], 2, None, None)
    assert np.array_equal(indirect.weights(1), WHEN >= 8)
    centred = drifting(WHEN, Y, "centred")
    with pytest.raises(ValueError, match=r"'level'.*time=False"):
        ppl.cross_validate(centred)
    assert Folds(centred, ["y"], 2, None, False).weights(None).all()


def test_times_are_in_their_own_order():
    months, late = ["Jan", "Feb", "Mar", "Apr"], np.arange(24) >= 18
    for times in (
        pd.Series(pd.Categorical(np.repeat(months, 6), months, ordered=True)),
        np.repeat(["2019-11", "2019-12", "2020-01", "2020-02"], 6),
    ):
        assert np.array_equal(Folds(line(X, Y), ["y"], None, None, times).weights(2), late)
    newest_first = line(X, Y, dims={"year": 2030 - np.arange(24)})
    assert np.array_equal(Folds(newest_first, ["y"], 3, None, "year").weights(2), late[::-1])
    with pytest.raises(ValueError, match="alphabetical"):
        ppl.cross_validate(line(X, Y), time=np.repeat(months, 6))


def test_labels_in_another_order_than_the_rows_are_refused():
    groups = pd.Series(np.arange(24) // 6, [f"row {i}" for i in range(24)])
    with pytest.raises(ValueError, match="groups has the label"):
        ppl.cross_validate(line(X, Y, dims={"row": groups.index}), groups=groups[::-1])


def test_an_effect_whose_mode_is_against_a_wall():
    group = np.arange(3).repeat(30)
    y = np.random.default_rng(0).uniform(0, np.array([0.5, 2, 9])[group])

    @ppl.model
    def bounded():
        top = ppl.prior("top", ppl.LogNormal(0, 0.7), shape=3)
        ppl.likelihood("y", ppl.Uniform(0, top[group]), y)

    result = ppl.cross_validate(bounded(), groups=group, warmup=100, **QUICK)
    largest = np.log(y.reshape(3, 30).max(1))
    assert_exact(result, (30 * 0.7) ** 2 / 2 + stats.norm(-30 * 0.7**2, 0.7).logsf(largest))


def test_several_likelihoods_lose_the_same_rows():
    @ppl.model
    def twice():
        mean = ppl.prior("own", ppl.Normal(), shape=12) + ppl.prior("mu", ppl.Normal())
        ppl.likelihood("first", ppl.Normal(mean, 1), Y[:12])
        ppl.likelihood("second", ppl.Normal(mean, 1), Y[12:])

    rows, pair = np.arange(24), np.arange(24) % 12
    covariance = 1 + (pair[:, None] == pair) + np.eye(24)
    both = ppl.cross_validate(twice(), folds=12, **QUICK)
    assert_exact(both, [exact(covariance, Y, rows == i, pair != pair[i]) for i in rows])
    one = ppl.cross_validate(twice(), folds=pair[:12] % 2, var_names="first", **QUICK)
    assert_exact(one, [exact(covariance, Y, rows == i, (rows > 11) | (rows % 2 != i % 2)) for i in rows[:12]])


def test_the_elements_of_one_vector_are_rows():
    kernel, rows = np.exp(-np.square(X[:, None] - X)) + 0.5 * np.eye(24), np.arange(24)
    seen, folds = rows != 5, rows % 2

    @ppl.model
    def process():
        law = ppl.MvNormal(ppl.prior("mu", ppl.Normal()), kernel)
        ppl.likelihood("y", law, np.where(seen, Y, np.nan), missing="omit")

    by_row = ppl.cross_validate(process(), folds=folds, **QUICK)
    assert_exact(by_row, [exact(kernel + 1, Y, rows == i, seen & (folds != folds[i])) for i in rows[seen]])
    by_group = ppl.cross_validate(process(), groups=rows % 4, folds=folds, **QUICK)
    assert_exact(
        by_group, [exact(kernel + 1, Y, seen & (rows % 4 == g), seen & (folds != g % 2)) for g in range(4)]
    )


def test_labels_that_are_summed_out():
    @ppl.model
    def labelled():
        shift = 2 * ppl.prior("z", ppl.Bernoulli(0.3), shape=24)
        ppl.likelihood("y", ppl.Normal(ppl.prior("mu", ppl.Normal()) + shift, 1), Y)

    mu, folds = np.linspace(-4, 4, 401)[:, None], np.arange(24) % 2
    each = 0.7 * stats.norm(mu).pdf(Y) + 0.3 * stats.norm(mu + 2).pdf(Y)
    posteriors = np.stack([stats.norm.pdf(mu[:, 0]) * each[:, folds != k].prod(1) for k in folds], 1)
    result = ppl.cross_validate(labelled(), folds=folds, **QUICK)
    assert_exact(result, np.log(np.average(each, 0, posteriors)))
    # A refit is the very run that `sample` would make.
    draws = Fitter(None, 50, None, 2, 7).fit(labelled())[0]
    direct = ppl.sample(labelled(), draws=50, chains=2, seed=7)["posterior"]
    assert all(np.array_equal(draws[name], direct[name]) for name in ("z", "mu"))


def test_weights_count_as_repeated_rows():
    weights, folds = np.arange(24) % 4, np.arange(24) % 3
    rows = np.repeat(np.arange(24), weights)
    covariance, copies = 4 + 4 * np.outer(X[rows], X[rows]) + np.eye(36), np.arange(36)
    by_label = ppl.cross_validate(line(X, Y, weights=weights), folds=folds, **QUICK)
    assert_exact(
        by_label, [exact(covariance, Y[rows], copies == i, folds[rows] != folds[rows[i]]) for i in copies]
    )
    by_group = ppl.cross_validate(line(X, Y, weights=weights), groups=folds, **QUICK)
    assert_exact(by_group, [exact(covariance, Y[rows], folds[rows] == g) for g in range(3)])

    @ppl.model
    def table():
        ppl.likelihood("y", ppl.Bernoulli(ppl.prior("p", ppl.Beta(1, 1))), [0, 1], weights=[20, 10])

    # Each fold has half of each row's copies.
    assert_exact(
        ppl.cross_validate(table(), folds=2, **QUICK), np.log(np.repeat([11 / 17, 6 / 17], [20, 10]))
    )


@pytest.mark.slow
def test_intervals_and_imputed_predictors():
    @ppl.model
    def censored(lower, upper):
        ppl.likelihood("y", ppl.Exponential(ppl.prior("rate", ppl.Gamma(3, 3))), ppl.between(lower, upper))

    def survival(t, shape, rate):
        return (rate / (rate + t)) ** shape

    result = ppl.cross_validate(
        censored([0.5, 2, 1, 0.2], [0.5, np.inf, np.inf, 0.2]), folds=list("aabb"), **QUICK
    )
    densities = [
        4 / 4.2 * survival(0.5, 5, 4.2),
        survival(2, 4, 4.2),
        survival(1, 4, 5.5),
        4 / 5.5 * survival(0.2, 5, 5.5),
    ]
    assert_exact(result, np.log(densities))

    @ppl.model
    def imputed(x):
        whole = ppl.likelihood("x", ppl.Normal(0, 2), x, missing="impute")
        ppl.likelihood("y", ppl.Normal(ppl.prior("a", ppl.Normal()) + whole, 0.5), Y)

    rows = np.arange(24)
    gaps = rows % 5 == 0
    result = ppl.cross_validate(imputed(np.where(gaps, np.nan, X)), folds=rows % 2, var_names="y", **QUICK)
    covariance, rest = 1 + np.diag(0.25 + 4 * gaps), Y - X * ~gaps
    assert_exact(result, [exact(covariance, rest, rows == i, rows % 2 != i % 2) for i in rows])


def test_unhealthy_fits_and_rough_scores_are_reported():
    with pytest.warns(ppl.SamplingWarning) as heard:
        result = ppl.cross_validate(line(X, Y + 30 * (X > 0)), groups=X > 0, **QUICK | {"draws": 40})
    assert "3 of 3 fits were unhealthy" in str(heard[0].message) and "few draws" in str(heard[1].message)
    assert result["warning"] and list(result["unhealthy"]) == [
        "fold False",
        "fold True",
        "the fit to all rows",
    ]


@pytest.mark.skipif(os.name == "nt", reason="It sends a signal.")
def test_ctrl_c_stops_the_fits():
    ppl.cross_validate(line(X, Y), folds=2, **QUICK)
    threads = threading.active_count()
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        ppl.cross_validate(line(X, Y), folds=2, warmup=10**10, **QUICK)
    deadline = time.monotonic() + 10
    while threading.active_count() > threads and time.monotonic() < deadline:
        time.sleep(0.05)
    assert threading.active_count() <= threads


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 25}, "rows is only 24"),
        ({"folds": 1}, "at least 2"),
        ({"groups": [1, 2]}, r"groups has shape \(2,\)"),
        ({"groups": "county"}, "the rows of 'y' lie along"),
        ({"groups": ["a"] * 23 + [np.nan]}, "no label at row 23"),
        ({"groups": np.zeros(24)}, "at least two"),
        ({"groups": X > 0, "folds": np.arange(24) % 2}, "same label in folds"),
        ({"groups": X > 0, "time": X}, "cannot go with"),
        ({"var_names": "b"}, "which is a prior"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ppl.cross_validate(line(X, Y), **options)


def test_an_improper_effect_is_refused():
    flat = ppl.model(lambda: ppl.likelihood("y", ppl.Normal(ppl.prior("u", ppl.Flat(), shape=24), 1), Y))
    with pytest.raises(ValueError, match="'u', and its prior is improper"):
        ppl.cross_validate(flat(), cores=1)


@pytest.mark.slow
def test_a_process_pool_changes_nothing():
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        remote = ppl.cross_validate(line(X, Y), folds=2, executor=pool, **QUICK)
    assert remote["elpd"] == ppl.cross_validate(line(X, Y), folds=2, **QUICK)["elpd"]
