"""Jumps between modes: that they are exact for any regions, that warm-up finds good ones, and what the user is told."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.diagnostics import ess, mcse
from ppl.runner.run import Run
from ppl.samplers import NUTS, SMC, RandomWalk, Slice, Tempering

DRAWS = {"nuts": 2000, "slice": 2000, "random-walk": 20_000}
each_sampler = pytest.mark.parametrize("sampler", DRAWS)


def run(model, sampler=None, starts=None, **options):
    """The posterior, and the text of the warnings."""
    options = {"draws": DRAWS.get(str(sampler), 2000), "seed": 1, **options}
    if starts is not None:
        options.update(init=[{"x": start} for start in starts], chains=len(starts))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ppl.SamplingWarning)
        idata = ppl.sample(model, sampler, progress=False, **options)
    return idata["posterior"], " ".join(str(warning.message) for warning in caught)


def z_score(values, truth):
    values = np.asarray(values, float)
    assert np.min(ess(values)) > 100  # Or the errors would excuse anything.
    return np.abs((values.mean(axis=(0, 1)) - truth) / mcse(values)).max()


@ppl.model
def single(dist, shape=None):
    ppl.prior("x", dist, shape=shape)


@ppl.model
def balls(weights, means, scales, dim):
    x = ppl.prior("x", ppl.Flat(), shape=dim)
    terms = [
        np.log(w) + ppl.Normal(mean, scale).logp(x).sum() for w, mean, scale in zip(weights, means, scales)
    ]
    ppl.factor("modes", np.logaddexp(terms[0], np.logaddexp(*terms[1:]) if terms[2:] else terms[1]))


def planted(base, fault=None):
    """A sampler with three fixed regions that overlap, fit nothing, and have very different tunings."""

    class Planted(base):
        def init(self, target, position, rng):
            state = super().init(target, position, rng)
            first, regions = state.regions.all[0], []
            for centre, scale, angle in [(-0.5, 0.4, 0.3), (0.7, 1.5, 1.2), (2.0, 0.8, 2.0)]:
                region = first.replace(
                    centre=np.full(2, centre),
                    axes=np.array([[np.cos(angle), np.sin(angle)]]),
                    stretches=np.array([1 + angle]),
                    log_volume=0.0 if fault == "determinant" else np.log(scale**2 * (1 + angle)),
                )
                if base is NUTS:
                    region.scale[:2], region.final_step = scale, scale / 2
                    state.in_transient = False  # Or it would tune the scales.
                else:
                    region.scale, region.spreads = np.full(2, scale), np.full(2, scale**2)
                regions.append(region)
            state.regions.arrange(regions, 0)
            if fault == "selection":
                state.regions.confirm_code = 0
            return state

        def adapt(self, targets, states, done, length):
            pass

    return Planted()


def skewed_error(sampler, **options):
    logs = np.log(run(single(ppl.Gamma(2, 1), 2), sampler, **{"draws": 30_000, **options})[0]["x"].values)
    exact = stats.loggamma(2)
    return max(z_score(logs, exact.mean()), z_score(logs**2, exact.moment(2)))


@pytest.mark.parametrize("base", [NUTS, Slice, RandomWalk])
def test_overlapping_regions_leave_the_draws_exact(base):
    assert skewed_error(planted(base), warmup=0) < 4


@pytest.mark.parametrize("fault", ["determinant", "selection"])
def test_a_ratio_that_lacks_a_factor_is_caught(fault):
    assert skewed_error(planted(RandomWalk, fault), warmup=0) > 4


def test_jumps_of_integers_are_exact():
    draws = run(single(ppl.Poisson(1.5), 2), planted(Slice), warmup=0, draws=20_000)[0]["x"].values
    assert z_score(draws, 1.5) < 4 and z_score(draws == 0, np.exp(-1.5)) < 4


@ppl.model
def switched():
    x = ppl.prior("x", ppl.Normal(ppl.prior("z", ppl.Bernoulli(0.3)), 1), shape=2)
    ppl.likelihood("y", ppl.Normal(x[0], 1), 2.0)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda blocks: blocks,
        pytest.param(lambda blocks: Tempering(blocks, rungs=3), marks=pytest.mark.slow),
        pytest.param(SMC, marks=pytest.mark.slow),
    ],
    ids=["blocks", "tempering", "smc"],
)
def test_jumps_are_exact_when_others_move_the_chain(wrap):
    posterior, _ = run(switched(), wrap({"x": planted(NUTS), "z": "slice"}), draws=10_000)
    odds = 0.3 / 0.7 * np.exp((4 - 1) / 4)
    z = odds / (1 + odds)
    assert z_score(posterior["z"], z) < 4 and z_score(posterior["x"], [1 + z / 2, z]) < 4


def test_modes_beside_a_discrete_block_get_their_weights():
    @ppl.model
    def squared():
        x, z = ppl.prior("x", ppl.Normal(0.5, 1)), ppl.prior("z", ppl.Bernoulli(0.5))
        ppl.likelihood("y", ppl.Normal(x**2 + 0.5 * z, 0.2), 2.5)

    grid = np.linspace(-4, 4, 8001)
    density = stats.norm.pdf(grid, 0.5) * sum(stats.norm.pdf(2.5, grid**2 + 0.5 * z, 0.2) for z in (0, 1))
    posterior, said = run(squared(), None, [1.5, -1.5, -1.5, -1.5])
    assert z_score(posterior["x"] > 0, density[grid > 0].sum() / density.sum()) < 4
    assert "2 separate modes" in said


FAR = np.array([30.0, -30.0, *[0.0] * 8])


@ppl.model
def ridge_and_ball():
    """The ridge has 1% of the mass, but a far higher density and wider marginals."""
    x = ppl.prior("x", ppl.Flat(), shape=10)
    ridge = ppl.MvNormal(np.zeros(10), cov=1e-4 * np.eye(10) + (10 - 1e-4) / 10)
    ppl.factor(
        "modes", np.logaddexp(np.log(0.99) + ppl.Normal(FAR, 1).logp(x).sum(), np.log(0.01) + ridge.logp(x))
    )


@pytest.mark.parametrize(
    ("sampler", "seed"), [*(("nuts", k) for k in range(5)), ("slice", 1), ("random-walk", 1)]
)
def test_a_high_ridge_gets_its_small_weight(sampler, seed):
    posterior, said = run(ridge_and_ball(), sampler, [FAR, FAR, FAR, 0 * FAR], seed=seed)
    on_ridge = posterior["x"].values[..., 0] < 15
    assert z_score(on_ridge, 0.01) < 4
    np.testing.assert_allclose(posterior.attrs["mode_weights"], [1 - on_ridge.mean(), on_ridge.mean()])
    assert "2 separate modes" in said and "estimate their weights" in said and "Ordered" not in said


@each_sampler
@pytest.mark.parametrize("dim", [1, 4])
def test_three_modes_of_very_unequal_scales(sampler, dim):
    weights, means, scales = [0.6, 0.3, 0.1], [0, 1e4, -1e3], [1e-4, 10, 0.1]
    starts = [np.full(dim, mean) for mean in (*means, means[2])]
    posterior, said = run(balls(weights, means, scales, dim), sampler, starts)
    for weight, mean, scale in zip(weights, means, scales):
        z = (posterior["x"].values - mean) / scale
        assert z_score(abs(z) < 9, weight) < 4 and z_score(z**2 * (abs(z) < 9), weight) < 4
    assert "3 separate modes" in said


@each_sampler
@pytest.mark.parametrize("trapped", [1, 3])
def test_chains_leave_a_negligible_mode_and_say_so_if_most_were_in_it(sampler, trapped):
    starts = [np.full(4, 1000 * (chain < trapped)) for chain in range(4)]
    posterior, said = run(balls([1, 1e-30], [0, 1000], [2, 0.01], 4), sampler, starts)
    assert z_score(posterior["x"], 0) < 4 and z_score(posterior["x"] ** 2, 4) < 4
    assert "mode_weights" not in posterior.attrs and posterior.attrs["trapped_chains"] == trapped
    assert "3 of 4 chains settled in minor modes" in said if trapped == 3 else not said


@each_sampler
def test_agreement_on_an_alias_that_one_chain_found_is_not_silent(sampler):
    """The frequencies 1.1 + 2 pi k fit alike, and the one that a chain starts at has a small share of the mass."""

    @ppl.model
    def wave(t):
        x = ppl.prior("x", ppl.LogNormal(1.3, 1))
        ppl.likelihood("y", ppl.Normal(np.sin(x * t), 0.1), np.sin(1.1 * t))

    posterior, said = run(wave(np.arange(8.0)), sampler, [13.67, 10.84, 4.56, 14.7], draws=500)
    assert (abs(posterior["x"] - 1.1) < 1).any() or "modes that no chain found" in said


def test_chains_that_split_between_labellings_agree_and_say_so():
    @ppl.model
    def mixture(y):
        x, sigma = ppl.prior("x", ppl.Normal(0, 5), shape=2), ppl.prior("sigma", ppl.HalfNormal(2), shape=2)
        ppl.likelihood("y", ppl.NormalMixture(ppl.prior("w", ppl.Dirichlet([2, 2])), x, sigma), y)

    y = np.random.default_rng(0).normal(np.repeat([-3, 3], [60, 140]), np.repeat([0.5, 1], [60, 140]))
    posterior, said = run(mixture(y), "nuts", [[-3, 3], [-3, 3], [-3, 3], [3, -3]])
    assert posterior.attrs["warmup"] <= 600
    assert z_score(posterior["x"].values[..., 0] < 0, 0.5) < 4
    assert "ppl.Ordered" in said


@ppl.model
def bananas_and_ball(count):
    """Of equal mass. No affine map takes a ball to a product of thin bananas."""
    x = ppl.prior("x", ppl.Flat(), shape=2 * count)
    curved = ppl.Normal(0, 1).logp(x[:count]).sum() + ppl.Normal(x[:count] ** 2, 0.3).logp(x[count:]).sum()
    ppl.factor("modes", np.logaddexp(curved, ppl.Normal(-50, 1).logp(x).sum()))


def test_chains_that_cannot_jump_are_seen_to_disagree():
    posterior, said = run(
        bananas_and_ball(15), "nuts", [np.zeros(30), np.full(30, -50)], warmup=300, draws=300
    )
    assert (posterior["x"][0] > -25).all() and (posterior["x"][1] < -25).all()
    assert "R-hat" in said and "not their weights" in said


@ppl.model
def banana():
    ppl.prior("y", ppl.Normal(ppl.prior("x", ppl.Normal(0, 2)) ** 2, 0.3))


@ppl.model
def funnel():
    ppl.prior("x", ppl.Normal(0, np.exp(ppl.prior("v", ppl.Normal(0, 3)) / 2)), shape=9, noncentered=False)


@ppl.model
def ring():
    ppl.factor("radius", ppl.Normal(5, 0.05).logp(np.sqrt((ppl.prior("x", ppl.Flat(), shape=2) ** 2).sum())))


@pytest.mark.slow
@each_sampler
@pytest.mark.parametrize("model", [banana, funnel, ring, lambda: single(ppl.Cauchy(0, 1), 5)])
def test_one_awkward_mode_is_not_called_several(sampler, model):
    assert not any("separate modes" in run(model(), sampler, seed=seed)[1] for seed in range(10))


@each_sampler
def test_regions_survive_executors_and_checkpoints(sampler, tmp_path, monkeypatch):
    model, starts = balls([0.7, 0.3], [0, 1000], [1, 0.1], 4), [np.zeros(4), np.full(4, 1000)]
    whole, _ = run(model, sampler, starts, draws=200)
    monkeypatch.setattr(Run, "_longest_round", lambda self, tune: 97)
    with ThreadPoolExecutor(1) as executor:
        run(model, sampler, starts, draws=100, checkpoint=tmp_path, executor=executor)
    resumed, _ = run(model, sampler, starts, draws=200, checkpoint=tmp_path)
    np.testing.assert_array_equal(resumed["x"], whole["x"])
    np.testing.assert_array_equal(resumed.attrs["mode_jumps"], whole.attrs["mode_jumps"])


@pytest.mark.slow
@pytest.mark.parametrize("count", [6, 8])
def test_jumps_do_not_empty_a_mode_that_a_random_walk_explores_slowly(count):
    model, starts = bananas_and_ball(count), [np.zeros(2 * count), *[np.full(2 * count, -50)] * 3]
    for seed in range(60):
        posterior, said = run(model, "random-walk", starts, warmup=3000, draws=1000, seed=seed)
        assert "R-hat is high" in said or abs((posterior["x"] > -25).mean() - 0.5) < 0.25


@pytest.mark.parametrize(("sampler", "warmup"), [("slice", 500), ("random-walk", 3000)])
def test_a_half_explored_mode_is_not_abandoned(sampler, warmup):
    """Its region is far too small, so its chain could jump out, and no chain would come back."""
    starts = [np.zeros(20), *[np.full(20, -50)] * 3]
    for seed in range(3):
        posterior, said = run(bananas_and_ball(10), sampler, starts, warmup=warmup, draws=500, seed=seed)
        assert (posterior["x"] > -25).any() and "2 separate" in said
