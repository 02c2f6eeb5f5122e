"""Effects that add up in one predictor get coordinates in which their ridges are gone."""

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.diagnostics import mcse
from ppl.engine.assignment import assign
from ppl.engine.learning.choice import learning_space
from ppl.engine.learning.pilot import learn_sites
from ppl.engine.sweep import Sweep
from ppl.lowering.density import density_of
from ppl.modeling.rewrites.crossed import Leader

RNG = np.random.default_rng(0)
ROW, COLUMN, SUBJECT = (RNG.permutation(np.arange(120) % count) for count in (3, 4, 40))
X = np.column_stack([np.ones(120), RNG.normal(2, 1, 120)])
Y = (
    X @ [1, 0.5]
    + np.array([-0.5, 0, 0.6])[ROW]
    + np.array([0.1, 0, 0, -0.1])[COLUMN]
    + RNG.normal(0, 0.3, 120)
)
QUIET = dict(seed=1, cores=1, progress=False)


def effect(name, index, law=ppl.HalfNormal(1), mean=0):  # noqa: B008
    return ppl.prior(name, ppl.Normal(mean, ppl.prior(f"sd_{name}", law)), shape=index.max() + 1)[index]


def by_hand(name, index):
    scale = ppl.prior(f"sd_{name}", ppl.HalfNormal(1))
    return scale * ppl.prior(name, ppl.Normal(0, 2), shape=index.max() + 1)[index]


def regression():
    return X @ ppl.prior("beta", ppl.Normal([1, 0], [10, 3]))


def intercept():
    return ppl.prior("mu", ppl.Normal(0, 3))


def slopes():
    law = ppl.MvNormal(0, chol=ppl.prior("sd", ppl.HalfNormal(1)) * np.array([[1, 0], [0.5, 1]]))
    return (ppl.prior("slopes", law, shape=(40, 2))[SUBJECT] * X).sum(1)


@ppl.model
def observed(mean):
    ppl.likelihood("y", ppl.Normal(mean(), 0.3), Y)


CROSSED = {
    "two": (lambda: regression() + effect("a", ROW) + effect("b", COLUMN), ["a", "b", "beta"]),
    "many levels": (lambda: effect("s", SUBJECT) + intercept() + effect("a", ROW), ["a", "mu", "s"]),
    "one": (lambda: regression() + effect("a", ROW), ["a", "beta"]),
    "by hand": (lambda: by_hand("b", COLUMN) - by_hand("a", ROW) + intercept(), ["a", "b", "mu"]),
    "latent mean": (lambda: effect("a", ROW, mean=intercept()) + effect("b", COLUMN), ["b", "mu", "a"]),
    "uniform intercept": (
        lambda: ppl.prior("mu", ppl.Uniform(-100, 100)) + effect("a", ROW) + effect("s", SUBJECT),
        ["a", "mu", "s"],
    ),
    "same groups": (
        lambda: regression() + effect("s", SUBJECT) + effect("t", SUBJECT) * X[:, 1],
        ["beta", "t", "s"],
    ),
    "slopes": (lambda: regression() + slopes() + effect("a", ROW), ["a", "beta", "slopes"]),
}
PLAIN = {
    "an intercept": lambda: intercept() + effect("a", ROW),
    "nested": lambda: effect("s", SUBJECT, mean=effect("a", np.arange(40) % 3, mean=intercept())),
    "an effect for each row": lambda: regression() + effect("e", np.arange(120)),
    "discriminations": lambda: (
        ppl.prior("d", ppl.LogNormal(0, 1), shape=4)[COLUMN] * (effect("s", SUBJECT) - effect("b", COLUMN))
    ),
}


def sweep_of(model):
    assigned = assign(model, None)
    return Sweep(density_of(learning_space(model, assigned)), assigned)


def crossed(model):
    return [
        name for name, own in learning_space(model, assign(model, None)).coordinates.items() if own.is_crossed
    ]


def derivatives(function, point):
    return np.array([(function(point + d) - function(point - d)) / 2e-5 for d in 1e-5 * np.eye(point.size)])


def quick(*names):
    return [name if name in names else pytest.param(name, marks=pytest.mark.slow) for name in CROSSED]


def test_the_order_is_seen_in_the_graph():
    for mean, order in CROSSED.values():
        assert crossed(observed(mean)) == order
    for mean in PLAIN.values():
        assert crossed(observed(mean)) == []


@pytest.mark.parametrize("name", quick("latent mean"))
def test_any_sites_give_a_change_of_variables(name):
    model, rng = observed(CROSSED[name][0]), np.random.default_rng(1)
    sweep = sweep_of(model)
    for own in (own for own in sweep.replica.space.coordinates.values() if own.is_crossed):
        h, *others = sweep.replica.sites()[own.name]
        h[...] = rng.exponential(size=h.shape)
        h[...] = h if h.shape == others[0].shape else h @ h.swapaxes(-1, -2)
        for array in others:
            array[...] = rng.normal(size=array.shape) / 4
        if isinstance(own, Leader):
            others[-1][...] = np.linalg.qr(others[-1])[0]
    (target,) = sweep.targets
    point = rng.normal(size=target.dim) / 2
    jacobian = derivatives(lambda x: np.concatenate([v.ravel() for v in target.constrain(x).values()]), point)
    values, (value, gradient) = target.constrain(point), target.log_density_and_gradient(point)
    assert value == pytest.approx(model.log_density(values) + np.linalg.slogdet(jacobian)[1], abs=1e-5)
    numeric = derivatives(lambda x: target.log_density_and_gradient(x)[0], point)
    assert gradient == pytest.approx(numeric, rel=1e-5, abs=1e-4)
    assert target.unconstrain(values) == pytest.approx(point)


@pytest.mark.parametrize("name", quick("same groups"))
def test_the_effects_are_nearly_independent_and_standard_in_learnt_coordinates(name):
    """At typical scales. In declared or non-centred coordinates, these curvatures span a factor of 1,000 or more."""
    model = observed(CROSSED[name][0])
    posterior, sweep = ppl.sample(model, **QUIET)["posterior"], sweep_of(model)
    sweep.replica.set_sites(learn_sites(sweep.replica.density, np.random.SeedSequence(0), {}).sites)
    (target,) = sweep.targets
    own = np.r_[tuple(part.slice for part in target.parts if part.name in CROSSED[name][1])]
    centre = target.unconstrain({n: np.median(posterior[n].values, (0, 1)) for n in model.latents})
    curvatures = -derivatives(lambda x: target.log_density_and_gradient(x)[1], centre)[np.ix_(own, own)]
    least, *_, most = np.linalg.eigvalsh(curvatures)
    assert 1 / 4 < least < most < 4


@pytest.mark.filterwarnings("error::ppl.diagnostics.SamplingWarning")
def test_few_levels_under_wide_uniform_priors_agree_with_quadrature():
    wide = ppl.Uniform(0, 100)
    idata = ppl.sample(
        observed(lambda: regression() + effect("a", ROW, wide) + effect("b", COLUMN, wide)), **QUIET
    )
    assert ppl.diagnostics.ess(idata["posterior"]["beta"].values[..., 0], "tail") > 1000

    # Given the two scales the model is Gaussian. So integrate over their logs, on a grid.
    design = np.hstack([X, np.eye(3)[ROW], np.eye(4)[COLUMN]]) / 0.3
    edges = np.linspace(-9, np.log(100), 161)
    logs = np.stack(np.meshgrid(*[(edges[1:] + edges[:-1]) / 2] * 2), -1).reshape(-1, 2)
    sds = np.hstack([np.tile([10, 3], (len(logs), 1)), np.exp(logs).repeat([3, 4], 1)])
    precisions = design.T @ design + np.eye(9) / sds[:, None] ** 2
    pull = design.T @ (Y - 1) / 0.3
    means = np.linalg.solve(precisions, pull[:, None])[..., 0]
    evidence = means @ pull / 2 - np.linalg.slogdet(precisions)[1] / 2 - np.log(sds).sum(1) + logs.sum(1)
    weights = np.exp(evidence - evidence.max())
    weights /= weights.sum()

    def check(draws, truth):
        assert abs(np.mean(draws) - truth) < 4 * mcse(np.asarray(draws, float))

    for k, name in enumerate(("sd_a", "sd_b")):
        draws = np.log(idata["posterior"][name].values)
        check(draws, mean := weights @ logs[:, k])
        check((draws - mean) ** 2, weights @ (logs[:, k] - mean) ** 2)
    below = stats.norm(1 + means[:, 0], np.linalg.inv(precisions)[:, 0, 0] ** 0.5).cdf(-1)
    check(idata["posterior"]["beta"].values[..., 0] < -1, weights @ below)
    check(idata["posterior"]["beta"].values[..., 1], weights @ means[:, 1])


@pytest.mark.filterwarnings("error::ppl.diagnostics.SamplingWarning")
def test_an_effect_does_not_follow_an_intercept_that_cutpoints_cancel():
    """Following it makes a funnel. An effective draw of the scale then takes 70 to 400 gradients, not 10 to 25."""
    rng = np.random.default_rng(1)
    subject, row = rng.integers(40, size=400), rng.integers(6, size=400)
    latent = rng.normal(0, 0.5, 40)[subject] + rng.normal(size=6)[row] + rng.logistic(size=400)

    @ppl.model
    def ratings():
        cutpoints = ppl.prior("cutpoints", ppl.Ordered(ppl.Normal(0, 5)), shape=3)
        law = ppl.OrderedLogistic(intercept() + effect("a", row) + effect("s", subject), cutpoints)
        ppl.likelihood("y", law, np.digitize(latent, [-1, 0, 1.5]))

    idata = ppl.sample(ratings(), **QUIET)
    posterior, gradients = idata["posterior"], idata["sample_stats"]["n_steps"].values.sum()
    assert gradients / ppl.diagnostics.ess(posterior["sd_s"].values, "tail") < 40
    # A common shift of the intercept and the cutpoints changes no prediction, so only the priors constrain it.
    pull = posterior["mu"].values / 3**2 + posterior["cutpoints"].values.sum(-1) / 5**2
    assert abs(pull.mean()) < 4 * mcse(pull)
    assert abs((pull**2).mean() - (1 / 3**2 + 3 / 5**2)) < 4 * mcse(pull**2)


@pytest.mark.filterwarnings("ignore::ppl.diagnostics.SamplingWarning")
def test_init_holds_and_a_checkpoint_changes_no_draw(tmp_path, monkeypatch):
    model, init = observed(CROSSED["latent mean"][0]), {"mu": np.array(2.0), "a": np.array([1.5, 2, 2.5])}
    sweep = sweep_of(model)
    sweep.replica.set_sites(learn_sites(sweep.replica.density, np.random.SeedSequence(0), init).sites)
    values = init | {"b": np.arange(4.0), "sd_a": 0.5, "sd_b": 2.0}
    (target,) = sweep.targets
    for name, value in target.constrain(target.unconstrain(values)).items():
        assert value == pytest.approx(values[name])

    def draws(count, **options):
        return ppl.sample(model, draws=count, chains=2, init=init, **QUIET, **options)["posterior"][
            "a"
        ].values

    whole = draws(60)
    draws(30, checkpoint=tmp_path / "run")
    monkeypatch.delattr("ppl.runner.job.learn_sites")  # The pilot is not run again.
    assert (draws(60, checkpoint=tmp_path / "run") == whole).all()


@pytest.mark.slow
def test_simulation_based_calibration():
    @ppl.model
    def answers():
        logits = intercept() / 3 + effect("s", SUBJECT) + effect("a", ROW) + effect("b", COLUMN)
        ppl.likelihood("y", ppl.Bernoulli(logit_p=logits), Y > 2)

    model = answers()
    assert crossed(model)
    found = ppl.calibrate(model, runs=60, draws=400, warmup=100, chains=1, seed=0, progress=False, cores=1)
    assert found.passed, found
