import _thread
import threading
import time

import numpy as np
import pytest

import ppl


def one(dist, **options):
    return ppl.model(lambda: ppl.prior("x", dist, **options))()


@pytest.mark.parametrize(
    ("dist", "mode"),
    [
        (ppl.Gamma(3, 2), 1.0),
        (ppl.Beta(2, 5), 0.2),
        (ppl.Dirichlet([2, 3, 4]), np.array([1, 2, 3]) / 6),
        (ppl.Exponential(3), 0.0),
        (ppl.VonMises(3, 2), 3.0),
    ],
    ids=repr,
)
def test_the_mode_is_on_the_users_scale(dist, mode):
    model = one(dist)
    found = ppl.optimize(model, seed=1)
    assert np.allclose(found.values["x"], mode, atol=1e-6) and found.converged and len(found.restarts) == 4
    assert found.log_density == pytest.approx(model.log_density(found.values))


def test_a_badly_scaled_regression_reaches_least_squares():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(50), 1e6 * rng.normal(size=50), 2000 + rng.normal(size=50)])
    y = x @ [5e3, 1e-5, 3] + rng.normal(size=50)

    @ppl.model
    def model():
        b, sigma = ppl.prior("b", ppl.Flat(), shape=3), ppl.prior("sigma", ppl.HalfFlat())
        ppl.likelihood("y", ppl.Normal(x @ b, sigma), y)
        ppl.derived("variance", sigma**2)

    exact, squares, *_ = np.linalg.lstsq(x, y, rcond=1e-15)
    values = ppl.optimize(model(), seed=1).values
    assert np.allclose(values["b"], exact, 1e-4, 0) and values["variance"] == pytest.approx(
        squares[0] / 50, 1e-5
    )


def test_init_chooses_the_hill():
    model = one(ppl.Mixture([0.3, 0.7], [ppl.Normal(-20, 2), ppl.Normal(20, 2)]))
    assert ppl.optimize(model, init={"x": -15}).values["x"] == pytest.approx(-20)
    both = ppl.optimize(model, init=[{"x": -15}, {"x": 15}])
    assert both.values["x"] == pytest.approx(20) and both.restarts[0].values["x"] == pytest.approx(-20)


@pytest.mark.parametrize("noncentered", [False, True])
def test_a_density_without_a_maximum_draws_a_warning(noncentered):
    @ppl.model
    def funnel():
        mu, tau = ppl.prior("mu", ppl.Normal(0, 5)), ppl.prior("tau", ppl.HalfCauchy(5))
        theta = ppl.prior("theta", ppl.Normal(mu, tau), shape=4, noncentered=noncentered)
        ppl.likelihood("y", ppl.Normal(theta, 10), [28, 8, -3, 7])

    with pytest.warns(ppl.SamplingWarning, match="no maximum"):
        assert not ppl.optimize(funnel(), seed=1).converged


@ppl.model
def glass(couplings, shape=(4, 4), beta=1.0, balanced=False):
    x = ppl.field("x", ppl.Lattice(shape, periodic=True))
    u, v = x.pairs()
    ppl.energy(
        "H", -(couplings * u * v).sum(), beta=ppl.prior("beta", ppl.Gamma(2, 2)) if beta is None else beta
    )
    ppl.derived("m", x.mean())
    if balanced:
        ppl.factor("balance", np.where(x.sum() == 0, 0, -np.inf))


COUPLINGS = np.random.default_rng(1).normal(size=32)


@pytest.mark.parametrize(("scale", "balanced"), [(1e-4, False), (1e4, False), (2, True)])
def test_anneal_finds_the_ground_state_at_any_scale(scale, balanced):
    model = glass(scale * COUPLINGS, balanced=balanced)
    states = ppl.enumerate_states(glass(scale * COUPLINGS))
    lowest = states.values("H")[(states.values("m") == 0) | (not balanced)].min()
    found = ppl.anneal(model, seed=1)
    assert found.values["H"] == pytest.approx(lowest)
    assert found.log_density == pytest.approx(model.log_density(found.values))
    assert sum(restart.values["H"] == pytest.approx(lowest) for restart in found.restarts) >= 6


def test_anneal_keeps_the_best_state_seen_whatever_the_cores():
    model = glass(np.random.default_rng(2).normal(size=512), (16, 16))
    runs = [ppl.anneal(model, sweeps=50, restarts=7, cores=cores, seed=3) for cores in (1, 2)]
    energies = [[restart.values["H"] for restart in run.restarts] for run in runs]
    assert (
        energies[0] == energies[1] and len(set(energies[0])) == 7 and runs[0].values["H"] == min(energies[0])
    )
    melted = ppl.anneal(model, schedule=(3, 1e-3), sweeps=200, seed=3)
    assert melted.values["H"] < 0.9 * runs[0].values["H"]
    kept = ppl.anneal(model, "gibbs", schedule=[1e-3] * 5, init={"x": runs[0].values["x"]}, seed=3)
    assert np.array_equal(kept.values["x"], runs[0].values["x"])


def test_anneal_crosses_the_hills_of_a_continuous_density():
    @ppl.model
    def ripples():
        x = ppl.prior("x", ppl.Uniform(-10, 30), shape=2)
        ppl.factor("ripples", 10 * np.cos(2 * np.pi * x) - (x - 7) ** 2)

    assert np.allclose(ppl.anneal(ripples(), seed=1).values["x"], 7, atol=1e-6)


def test_anneal_takes_a_mixed_model():
    y = np.array([3, 1, 2, 2, 9, 7, 12, 8, 10])

    @ppl.model
    def change():
        at = ppl.prior("at", ppl.DiscreteUniform(1, 8))
        rates = ppl.prior("rates", ppl.Gamma(2, 0.5), shape=2)
        ppl.likelihood("y", ppl.Poisson(np.where(np.arange(9) < at, rates[0], rates[1])), y)

    values = ppl.anneal(change(), sweeps=300, seed=1).values
    assert values["at"] == 4 and np.allclose(values["rates"], [9 / 4.5, 47 / 5.5])


def test_refusals():
    for verb, model, options, message in [
        (ppl.optimize, glass(1), {}, "ppl.anneal"),
        (ppl.optimize, one(ppl.Gamma(2, 2)), {"init": {"x": -5}}, "must be"),
        (ppl.optimize, glass(1, beta=None), {}, "Z"),
        (ppl.anneal, glass(1, beta=None), {}, "Z"),
        (ppl.anneal, glass(1), {"schedule": [0, 1]}, "positive"),
        (ppl.anneal, glass(1), {"sweeps": 0}, "sweeps"),
        (ppl.anneal, glass(1), {"restarts": -1}, "restarts"),
    ]:
        with pytest.raises(ValueError, match=message):
            verb(model, **options)


def test_a_peak_against_a_wall_is_found_with_a_warning():
    model = ppl.model(
        lambda: ppl.factor("wall", np.where(ppl.prior("x", ppl.Normal(), shape=2) < 1, -np.inf, 0))
    )()
    with pytest.warns(ppl.SamplingWarning, match="boundary"):
        assert np.allclose(ppl.optimize(model, seed=1).values["x"], 1, atol=1e-3)


def test_the_schedule_reaches_the_weak_part_of_an_energy():
    @ppl.model
    def two_scales():
        for name, scale in (("strong", 1e5), ("weak", 1)):
            u, v = ppl.field(name, ppl.Lattice((4, 4), periodic=True)).pairs()
            ppl.energy(f"H_{name}", -(scale * COUPLINGS * u * v).sum())

    lowest = ppl.enumerate_states(glass(COUPLINGS)).values("H").min()
    assert ppl.anneal(two_scales(), seed=1).values["H_weak"] == pytest.approx(lowest)


def test_ctrl_c_stops_a_long_anneal():
    model = glass(1, (64, 64))
    ppl.anneal(model, sweeps=2)
    threading.Timer(0.3, _thread.interrupt_main).start()
    started = time.perf_counter()
    with pytest.raises(KeyboardInterrupt):
        ppl.anneal(model, sweeps=2 * 10**6, restarts=100)
    assert time.perf_counter() - started < 20


def test_an_outside_function_needs_no_gradient_and_its_error_arrives():
    def model(function):
        @ppl.model
        def build():
            ppl.factor("outside", ppl.external(function)(ppl.prior("x", ppl.Normal(0, 3), shape=2)))

        return build()

    def fragile(x):
        if abs(x[0] - 2.5) < 0.5:
            raise ZeroDivisionError("mine")
        return bowl(x)

    def bowl(x):
        return -((x - 2.5) ** 2).sum()

    assert np.allclose(ppl.optimize(model(bowl), seed=1).values["x"], 45 / 19, atol=1e-5)
    for verb, arguments in (
        (ppl.optimize, ()),
        (ppl.anneal, ()),
        (ppl.sample, ("smc",)),
        (ppl.sample, ("tempering",)),
    ):
        with pytest.raises(ZeroDivisionError, match="mine"):
            verb(model(fragile), *arguments, seed=1)
