"""Tempering and SMC, against closed forms and enumeration."""

import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl.samplers import SMC, Tempering

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")
BOTH = pytest.mark.parametrize("kind", [Tempering, SMC])


def near(idata, g, truth):
    found = ppl.expectation(idata, g)
    return np.all(abs(found.mean - truth) < 4.5 * found.mcse)


def matches(idata, name, truth, largest=0.1):
    error = idata.attrs[f"{name}_error"]
    return abs(idata.attrs[name] - truth) < 4.5 * error and error < largest


@ppl.model
def skewed():
    ppl.likelihood("y", ppl.Normal(ppl.prior("m", ppl.Exponential(1)), 0.5), 3.0)


@ppl.model
def separated(where):
    modes = ppl.Mixture([0.3, 0.7], [ppl.Normal(-20, 0.5), ppl.Normal(20, 1.5)])
    if where == "prior":
        ppl.prior("x", modes)
    else:
        ppl.factor(
            "modes", modes.logp(ppl.prior("x", ppl.Flat() if where == "flat" else ppl.Uniform(-40, 40)))
        )


@ppl.model
def ising(beta, shape=(4, 4), image=None):
    x = ppl.field("x", ppl.Lattice(shape, periodic=True))
    u, v = x.pairs()
    ppl.energy(
        "H",
        -(u * v).sum() - 0.03 * x.sum(),
        beta=ppl.prior("beta", ppl.Gamma(2, 2)) if beta is None else beta,
    )
    ppl.derived("m", x.mean())
    if image is not None:
        ppl.likelihood("y", ppl.Normal(x, 2), image)


@BOTH
@pytest.mark.parametrize("inner", [None, "slice"])
def test_evidence_of_a_skewed_model(kind, inner):
    idata = ppl.sample(skewed(), kind(inner), seed=1)
    assert matches(idata, "log_evidence", -2.87500001899) and near(idata, "m", 2.75)
    assert near(idata, lambda d: (d.m - 2.75) ** 2, 0.25)
    assert idata["sample_stats"]["lp"][1, 7] == pytest.approx(
        skewed().log_density({"m": idata["posterior"]["m"][1, 7]})
    )


@BOTH
def test_evidence_under_a_vague_hierarchy(kind):
    y = np.array([3.0, -1.0, 4.5])

    @ppl.model
    def model():
        mu = ppl.prior("mu", ppl.Normal(0, 300))
        ppl.likelihood("y", ppl.Normal(ppl.prior("z", ppl.Normal(mu, 2), shape=3, noncentered=True), 0.7), y)
        ppl.likelihood("k", ppl.Multinomial(9, ppl.prior("p", ppl.Dirichlet([2, 3, 0.5]))), [1, 2, 6])

    exact = stats.multivariate_normal(cov=300**2 + 4.49 * np.eye(3)).logpdf(y)
    exact += stats.dirichlet_multinomial([2, 3, 0.5], 9).logpmf([1, 2, 6])
    assert matches(ppl.sample(model(), kind(), seed=2, chains=2), "log_evidence", exact, 0.2)


@pytest.mark.parametrize(
    ("sampler", "where", "log_z"),
    [
        (Tempering(), "prior", 0),
        (Tempering(), "flat", 0),
        (Tempering("random-walk"), "factor", -np.log(80)),
        (Tempering(reference="fitted"), "prior", 0),
        (SMC(), "factor", -np.log(80)),
    ],
)
def test_weights_of_separated_modes(sampler, where, log_z):
    idata = ppl.sample(separated(where), sampler, init={"x": -20}, draws=3000, seed=3)
    assert near(idata, lambda d: d.x > 0, 0.7) and ppl.expectation(idata, lambda d: d.x > 0).mcse < 0.04
    assert idata.attrs["log_z"] == pytest.approx(log_z, abs=4.5 * idata.attrs["log_z_error"] + 1e-9)
    assert "log_evidence" not in idata.attrs


@BOTH
@pytest.mark.parametrize("image", [None, np.linspace(-1, 1.5, 16).reshape(4, 4)])
def test_a_cold_field_against_enumeration(kind, image):
    model = ising(1.0, image=image)
    exact, idata = ppl.enumerate_states(model), ppl.sample(model, kind("gibbs"), init={"x": -1}, seed=4)
    assert near(idata, "m", exact.expectation("m")) and matches(idata, "log_z", exact.log_z)
    assert "log_evidence" not in idata.attrs  # The field's own Z is not known.


@BOTH
def test_blocks_a_field_and_a_wall(kind):
    @ppl.model
    def model():
        s = ppl.field("s", 1, values=(0, 1))
        z = ppl.prior("z", ppl.Bernoulli(0.3))
        x = ppl.prior("x", ppl.Normal(2 * z + s[0], 1))
        ppl.factor("wall", np.where(x < 1, -np.inf, 0))

    masses = np.array([[0.7], [0.3]]) * special.ndtr(np.array([[0, 1], [2, 3]]) - 1)
    idata = ppl.sample(model(), kind({"x": "slice"}), seed=5)
    assert near(idata, "z", masses[1].sum() / masses.sum()) and near(
        idata, "s", masses[:, 1].sum() / masses.sum()
    )
    assert matches(idata, "log_z", np.log(masses.sum()))


@BOTH
def test_draws_depend_on_the_seed_alone(kind):
    sampler = SMC(particles=100) if kind is SMC else Tempering()
    short, long = (ppl.sample(skewed(), sampler, draws=n, cores=c, seed=6) for n, c in ((150, 1), (320, 2)))
    assert np.array_equal(short["posterior"]["m"], long["posterior"]["m"][:, :150])


def test_the_ladder_is_tuned_to_equal_swap_rates():
    idata = ppl.sample(ising(0.6, (16, 16)), Tempering("gibbs"), keep=["H"], seed=7)
    ladder, rates = idata.attrs["ladder"], idata.attrs["swap_rates"]
    assert ladder[0] == 0 and ladder[-1] == 1 and (np.diff(ladder) > 0).all() and len(ladder) > 12
    assert 0.35 < rates.min() < rates.max() < 0.7
    assert idata.attrs["round_trips"] == idata["sample_stats"]["trips"][:, -1].sum() > 20


def test_few_round_trips_draw_a_warning():
    with pytest.warns(ppl.SamplingWarning, match="round trips"):
        idata = ppl.sample(ising(0.6, (16, 16)), Tempering("gibbs", rungs=3), warmup=50, draws=50, seed=8)
    assert len(idata.attrs["ladder"]) == 3


def test_each_stage_of_smc_meets_its_target():
    attrs = ppl.sample(skewed(), SMC(threshold=0.8), seed=9, chains=1).attrs
    assert len(attrs["ladder"]) > 2 and attrs["ladder"][-1] == 1
    assert np.allclose(attrs["effective_shares"][:-1], 0.8) and attrs["effective_shares"][-1] >= 0.8


@pytest.mark.parametrize("dist", [ppl.Flat(), ppl.Ordered(ppl.Flat())], ids=repr)
def test_no_evidence_without_a_normalised_prior(dist):
    model = ppl.model(
        lambda: ppl.likelihood("y", ppl.Normal(ppl.prior("x", dist, shape=2), 0.5), [-30, 30])
    )()
    idata = ppl.sample(model, "tempering", seed=1)
    assert "'x'" in idata.attrs["no_evidence"] and not {"log_z", "log_evidence"} & set(idata.attrs)
    with pytest.raises(ValueError, match="improper or has none"):
        ppl.sample(model, "smc")


@BOTH
def test_refusals(kind):
    with pytest.raises(ValueError, match="cannot account for Z"):
        ppl.sample(ising(None, image=np.zeros((4, 4))), kind())
    with pytest.raises(ValueError, match="all the variables"):
        ppl.sample(ppl.model(lambda: [ppl.prior(name, ppl.Normal()) for name in "ab"])(), {"a": kind()})
    with pytest.raises(ValueError, match="whole number"):
        kind(None, 1)


@pytest.mark.slow
@BOTH
def test_the_error_of_the_evidence_is_calibrated(kind):
    model = skewed()
    runs = [ppl.sample(model, kind(), seed=seed).attrs for seed in range(100)]
    scores = np.array([(run["log_evidence"] + 2.87500001899) / run["log_evidence_error"] for run in runs])
    assert abs(scores.mean()) < 0.45 and 0.65 < scores.std() < 1.35


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "prior"), [(SMC(), ppl.Uniform(-20, 20)), (Tempering(), ppl.Flat())], ids=repr
)
def test_the_error_of_a_modes_weight_is_calibrated(sampler, prior):
    @ppl.model
    def model():
        x = ppl.prior("x", prior, shape=5)
        narrow, wide = ppl.Normal(-8, 0.5).logp(x).sum(), ppl.Normal(8, 0.8).logp(x).sum()
        ppl.factor("modes", np.logaddexp(np.log(0.3) + narrow, np.log(0.7) + wide))

    # An error bar needs an adequate ESS. With 1,000 draws, most runs of tempering warn that it is low.
    built, draws = model(), 5000 if isinstance(sampler, Tempering) else 1000
    fits = (ppl.sample(built, sampler, draws=draws, seed=k) for k in range(40))
    found = [ppl.expectation(idata, lambda d: d.x[..., 0] > 0) for idata in fits]
    scores = np.array([(estimate.mean - 0.7) / estimate.mcse for estimate in found])
    assert abs(scores.mean()) < 0.7 and scores.std() < 1.6


@pytest.mark.parametrize("sampler", [Tempering(), SMC(particles=60)], ids=repr)
def test_a_checkpoint_resumes_to_the_same_draws(sampler, tmp_path):
    @ppl.model
    def model():
        x = ppl.prior("x", ppl.Normal(0, 50) if isinstance(sampler, SMC) else ppl.Flat(), shape=3)
        ppl.factor("f", -((x - ppl.field("s", 3)) ** 4))

    options = {"seed": 1, "chains": 2, "warmup": 200}
    ppl.sample(model(), sampler, draws=70, checkpoint=tmp_path / "run", **options)
    resumed = ppl.sample(model(), sampler, draws=150, checkpoint=tmp_path / "run", **options)
    whole = ppl.sample(model(), sampler, draws=150, **options)
    assert np.array_equal(resumed["posterior"]["x"], whole["posterior"]["x"])
    assert resumed.attrs["log_z"] == whole.attrs["log_z"]
