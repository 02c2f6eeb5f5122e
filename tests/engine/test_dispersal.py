"""Fields start dispersed, so that a metastable phase cannot pass for the answer."""

import numpy as np
import pytest

import ppl

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")


@ppl.model
def potts(q, side, beta, as_factor=False):
    u, v = ppl.field("x", ppl.Lattice((side, side), periodic=True), values=range(q)).pairs()
    unequal = ppl.derived("unequal", (u != v).sum() / side**2)
    if as_factor:
        ppl.factor("H", -beta * side**2 * unequal)
    else:
        ppl.energy("H", (u != v).sum(), beta=beta)


@pytest.mark.parametrize("as_factor", [False, True])
def test_both_phases_of_a_first_order_transition_show(as_factor):
    """Baxter's energies at the transition of 20 values are 0.18 and 1.37 unequal pairs a site."""
    model = potts(20, 32, np.log(1 + np.sqrt(20)) + 0.01, as_factor)
    with pytest.warns(ppl.SamplingWarning, match="R-hat"):
        result = ppl.sample(model, warmup=200, draws=200, keep=["unequal"], seed=1)
    means = result.posterior["unequal"].mean("draw").values
    assert means.min() < 0.4 and means.max() > 1.2


def test_order_that_cooling_cannot_reach_shows():
    """A mean-field energy of the fourth power has no pull towards order until the field is nearly there."""

    @ppl.model
    def quartic():
        m = ppl.derived("m", ppl.field("x", 2000).mean())
        ppl.energy("H", -2000 * m**4, beta=1.0)

    means = abs(ppl.sample(quartic(), warmup=20, draws=20, keep=["m"], seed=1).posterior["m"].values).mean(1)
    assert means.max() > 0.95 and means.min() < 0.1


def test_a_quench_starts_from_noise():
    result = ppl.sample(potts(3, 64, 3.0), "gibbs", warmup=0, draws=1, keep=["unequal"], seed=1)
    assert (result.posterior["unequal"] > 0.4).all()


def test_a_given_field_is_left_as_it_is():
    start = np.indices((16, 16)).sum(0) % 2
    result = ppl.sample(potts(2, 16, 1.0), Still(), warmup=5, draws=1, init={"x": start}, seed=1)
    assert (result.posterior["x"].values == start).all()


class Still(ppl.Sampler):
    handles = {"field"}

    def step(self, target, state, rng, tune):
        return state, {}


@pytest.mark.parametrize(("scale", "given"), [(1, False), (1, True), (50, False)])
def test_a_hidden_field_starts_from_its_data(scale, given):
    rings = np.digitize(np.hypot(*np.indices((96, 96)) - 47.5), [18, 34])
    y = scale * (rings + 0.7 * np.random.default_rng(0).normal(size=rings.shape))

    @ppl.model
    def segmentation():
        x = ppl.field("x", ppl.Lattice(y.shape, periodic=False), values=range(3))
        u, v = x.pairs()
        ppl.energy("H", (u != v).sum(), beta=1.3)
        means = ppl.prior("means", ppl.Ordered(ppl.Normal(scale, 3 * scale)), shape=3)
        ppl.likelihood("y", ppl.Normal(means[x], ppl.prior("sigma", ppl.HalfNormal(scale))), y)

    init = {"means": scale * np.arange(3.0)} if given else None
    result = ppl.sample(segmentation(), warmup=100, draws=100, average=["x"], init=init, seed=1)
    wrong = (result.posterior_mean["x"].values.argmax(-1) != rings).mean((1, 2))
    assert wrong.max() < 0.02  # A merged pair of labels gets at least the innermost 11% wrong.


def test_rare_classes_of_a_hidden_field_are_not_merged():
    """They have 5%, 12% and 83% of the sites, so k-means splits the largest and merges the others."""
    i, j = np.indices((48, 48))
    truth = 2 - 2 * (np.hypot(i - 14, j - 14) < 6) - (np.hypot(i - 32, j - 30) < 9.4)
    y = truth + 0.6 * np.random.default_rng(0).normal(size=truth.shape)

    @ppl.model
    def segmentation():
        x = ppl.field("x", ppl.Lattice(y.shape, periodic=False), values=range(3))
        u, v = x.pairs()
        ppl.energy("H", (u != v).sum(), beta=1.3)
        means = ppl.prior("means", ppl.Ordered(ppl.Normal(1, 5)), shape=3)
        ppl.likelihood("y", ppl.Normal(means[x], ppl.prior("sigma", ppl.HalfNormal(2))), y)

    result = ppl.sample(segmentation(), warmup=100, draws=10, chains=12, keep=["means"], seed=1)
    merged = abs(result.posterior["means"].values.mean(1) - [0, 1, 2]).max(1) > 0.3
    assert merged.sum() <= 2  # Without splits, more than half are.
