"""What warm-up learns, what it freezes, and the settings and statistics of the continuous samplers."""

import tracemalloc
import warnings

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import ppl
from ppl.diagnostics import ess, mcse
from ppl.samplers import NUTS, RandomWalk, Slice
from ppl.samplers.adaptation.metric import fisher_axes

pytestmark = pytest.mark.filterwarnings("ignore::ppl.diagnostics.SamplingWarning")


def run(model, sampler=None, **options):
    return ppl.sample(model, sampler, **{"seed": 1, **options}, progress=False)


@ppl.model
def independent(scales):
    ppl.prior("x", ppl.Normal(0, scales))


@ppl.model
def gaussian(root):
    """Its precision is root.T @ root."""
    x = ppl.prior("x", ppl.Flat(), shape=root.shape[1])
    ppl.factor("density", -((root @ x) ** 2).sum() / 2)


def rotated(dim):
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(dim, dim)))[0]
    return np.geomspace(0.03, 30, dim)[:, None] * rotation


def spiked(dim):
    """Independent but for a very narrow sum."""
    return np.vstack([np.eye(dim), np.full(dim, 3.0)])


@ppl.model
def schools(noncentered):
    mu, tau = ppl.prior("mu", ppl.Normal(0, 5)), ppl.prior("tau", ppl.HalfCauchy(5))
    theta = ppl.prior("theta", ppl.Normal(mu, tau), shape=6, noncentered=noncentered)
    ppl.likelihood("y", ppl.Normal(theta, 12), [20, 5, -4, 9, 0, 14])


def test_fisher_estimate_is_exact_for_a_gaussian():
    rng = np.random.default_rng(0)
    root, points = rng.normal(size=(3, 3)), rng.normal(size=(6, 3))
    points -= points.mean(axis=0)
    covariance = root @ root.T
    variances, axes = fisher_axes(np.stack([points, -points @ np.linalg.inv(covariance)]), ridge=0)
    np.testing.assert_allclose((axes.T * variances) @ axes, covariance, rtol=1e-9)


@pytest.mark.parametrize(
    ("root", "form"),
    [(np.diag(np.geomspace(1e-4, 1e4, 150)), "diagonal"), (spiked(500), "low-rank"), (rotated(41), "dense")],
    ids=["diagonal", "low-rank", "dense"],
)
def test_nuts_chooses_the_metric_that_fits(root, form):
    idata = run(gaussian(root), draws=500)
    assert idata["posterior"].attrs["metric"] == form
    assert idata["sample_stats"]["n_steps"].mean() < 16
    white = idata["posterior"]["x"].values @ np.linalg.cholesky(root.T @ root)
    assert ess(white).min() > 500
    squares = (white**2).mean(axis=-1)
    assert abs(squares.mean() - 1) < 4 * mcse(squares)


@pytest.mark.parametrize("form", ["diagonal", "low-rank", "dense"])
def test_nuts_uses_the_metric_that_is_asked_for(form):
    root = spiked(11)
    posterior = run(gaussian(root), NUTS(metric=form))["posterior"]
    assert posterior.attrs["metric"] == form
    squares = ((posterior["x"].values @ root.T) ** 2).sum(axis=-1)
    assert abs(squares.mean() - 11) < 4 * mcse(squares)


def test_nuts_statistics():
    scales = np.array([0.5, 2.0, 30.0])
    idata = run(independent(scales), NUTS(target_accept=0.999, max_treedepth=3), save_warmup=True)
    stats = {name: values.values for name, values in idata["sample_stats"].items()}
    assert stats["diverging"].dtype == stats["reached_max_treedepth"].dtype == bool
    assert (stats["step_size"] == stats["step_size"][:, :1]).all()
    assert idata["warmup_sample_stats"]["step_size"].std("draw").min() > 0
    assert (stats["n_steps"] >= 2 ** stats["tree_depth"] - 1).all() and stats["n_steps"].max() <= 7
    assert (stats["tree_depth"][stats["reached_max_treedepth"]] == 3).all()
    assert (np.abs(stats["energy_error"]) <= np.abs(stats["max_energy_error"])).all()
    kinetic = stats["energy"] + stats["lp"]
    assert kinetic.min() > 0 and abs(kinetic.mean() - 1.5) < 4 * mcse(kinetic)


def test_nuts_reports_saturated_trees():
    stats = run(gaussian(rotated(11)), NUTS(metric="diagonal", max_treedepth=2))["sample_stats"]
    assert stats["reached_max_treedepth"].mean() > 0.5


def test_a_centred_funnel_draws_a_warning_and_the_other_form_hardly_ever():
    def warns(form, seed):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run(schools(form), seed=seed)
        return any(own.category is ppl.SamplingWarning for own in caught)

    centred, noncentred = (np.mean([warns(form, seed) for seed in range(10)]) for form in (False, True))
    assert centred > 0.7 and noncentred < 0.3


def test_higher_target_accept_takes_shorter_steps():
    low, high = (run(schools(True), NUTS(target_accept=rate))["sample_stats"] for rate in (0.6, 0.99))
    assert low["acceptance_rate"].mean() > 0.55 and high["acceptance_rate"].mean() > 0.98
    assert low["step_size"].mean() > high["step_size"].mean()


@pytest.mark.parametrize("sampler", ["nuts", "slice", "random-walk"])
def test_draws_depend_on_the_seed_alone(sampler):
    model = gaussian(rotated(41))
    with threadpool_limits(1):
        one = run(model, sampler, cores=1, draws=20, warmup=100)["posterior"]["x"].values
    with threadpool_limits(2):
        two = run(model, sampler, cores=2, draws=30, warmup=100)["posterior"]["x"].values
    np.testing.assert_array_equal(one, two[:, :20])
    assert len(np.unique(one[:, -1, 0])) == 4


@pytest.mark.parametrize("sampler", ["nuts", "slice", "random-walk"])
@pytest.mark.parametrize("warmup", [0, 1, 7, 31, 45])
def test_any_short_warmup_with_one_chain(sampler, warmup):
    draws = run(independent(np.array([0.5, 2.0, 1.5])), sampler, warmup=warmup, chains=1)["posterior"]["x"]
    assert (draws.std("draw") > 0.2).all() and np.abs(draws).max() < 12


@pytest.mark.parametrize("sampler", ["nuts", "slice", "random-walk"])
def test_an_improper_density_ends_with_a_warning(sampler):
    with pytest.warns(ppl.diagnostics.SamplingWarning):
        run(gaussian(np.array([[1.0, 0.0]])), sampler, draws=200, warmup=200)


@pytest.mark.parametrize("sampler", ["nuts", "random-walk"])
def test_memory_is_linear_in_the_dimension(sampler):
    dim, model = 20_000, independent(np.geomspace(0.1, 10, 20_000))
    run(model, sampler, chains=1, draws=1, warmup=0)
    tracemalloc.start()
    run(model, sampler, chains=1, draws=4, warmup=60)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * 8 * dim


@pytest.mark.slow
def test_nuts_with_100_000_parameters():
    @ppl.model
    def large(scales):
        x = ppl.prior("x", ppl.Logistic(0, scales))
        ppl.derived("square", ((x / scales) ** 2).mean())

    squares = run(large(np.geomspace(0.01, 100, 100_000)), chains=2, draws=300, keep=["square"])["posterior"][
        "square"
    ]
    assert ess(squares.values) > 50 and abs(squares.mean() - np.pi**2 / 3) < 4 * mcse(squares.values)


@pytest.mark.parametrize("rate", [0.1, 0.6])
def test_random_walk_meets_its_target_accept(rate):
    stats = run(gaussian(rotated(4)), RandomWalk(target_accept=rate), draws=5000)["sample_stats"]
    assert abs(stats["accepted"].mean() - rate) < 0.05


def test_a_fixed_scale_is_on_the_users_own_scale():
    @ppl.model
    def wide():
        ppl.prior("x", ppl.Uniform(0, 1e6), shape=2)
        ppl.prior("y", ppl.Uniform(0, 1e6))

    sampler = RandomWalk(scale={"x": [0.5, 3], "y": 0.01})
    posterior = run(wide(), sampler, init={"x": [5e5, 5e5], "y": 5e5})["posterior"]
    moves = [*np.diff(posterior["x"], axis=1).std(axis=(0, 1)), np.diff(posterior["y"]).std()]
    np.testing.assert_allclose(moves, [0.5, 3, 0.01], rtol=4 / np.sqrt(2 * 4000))


def test_a_fixed_scale_cannot_move_a_simplex():
    @ppl.model
    def shares():
        ppl.prior("w", ppl.Dirichlet([2, 3, 4]))

    with pytest.raises(ValueError, match="'w'"):
        run(shares(), RandomWalk(scale=0.1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: NUTS(target_accept=1), "target_accept must be a number between 0 and 1"),
        (lambda: NUTS(max_treedepth=0), "max_treedepth"),
        (lambda: NUTS(metric="diag"), "diagonal"),
        (lambda: Slice(width=float("nan")), "width"),
        (lambda: RandomWalk(scale=-1), "scale"),
        (lambda: RandomWalk(scale=1, target_accept=0.3), "not both"),
        (lambda: run(independent(np.ones(2)), RandomWalk(scale={"z": 1})), r"names \['z'\]"),
        (lambda: run(independent(np.ones(2)), RandomWalk(scale={"x": [1, 2, 3]})), r"shape \(2,\)"),
        (lambda: run(independent(np.ones(5000)), NUTS(metric="dense")), "at most 4096"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()
