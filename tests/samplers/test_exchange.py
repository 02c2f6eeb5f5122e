"""The posterior of parameters inside an energy, against the one from exact normalisers."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import ppl
from ppl.samplers import Exchange, FieldSampler

QUIET = dict(seed=1, progress=False, chains=2)


def assert_mean(idata, function, exact):
    found = ppl.expectation(idata, function)
    assert abs(found.mean - exact) < 4 * found.mcse, (found, exact)


def assert_moments(idata, name, grid, log_weights):
    weights = special.softmax(log_weights)
    mean = (weights * grid).sum()
    assert_mean(idata, name, mean)
    assert_mean(idata, lambda d: (d[name] - mean) ** 2, (weights * (grid - mean) ** 2).sum())


def spins(lattice):
    return np.array(list(itertools.product((-1, 1), repeat=lattice.n)), np.int8)


def agreement(states, lattice):
    return states[..., lattice.edges].prod(-1).sum(-1)


def log_z(statistics, parameters):
    """From each state's statistics, at each row of natural parameters."""
    values, counts = np.unique(statistics, axis=0, return_counts=True)
    return special.logsumexp(np.dot(parameters, values.T) + np.log(counts), axis=-1)


@ppl.model
def observed(lattice, picture, prior):
    x = ppl.field("x", lattice, observed=picture)
    ppl.energy("H", -np.multiply(*x.pairs()), beta=ppl.prior("beta", prior))


TORUS = ppl.Lattice((4, 4), periodic=True)
PICTURE = np.array([[1, 1, 1, -1], [1, 1, 1, -1], [1, 1, -1, -1], [1, 1, 1, 1]])


def test_beta_of_an_observed_field():
    idata = ppl.sample(observed(TORUS, PICTURE, ppl.Gamma(2, 3)), draws=20000, **QUIET)
    grid = np.linspace(0.001, 2, 2000)
    prior_and_weight = stats.gamma(2, scale=1 / 3).logpdf(grid) + grid * agreement(PICTURE.ravel(), TORUS)
    normaliser = log_z(agreement(spins(TORUS), TORUS)[:, None], grid[:, None])
    assert_moments(idata, "beta", grid, prior_and_weight - normaliser)
    assert "Swendsen-Wang" in idata.attrs["auxiliary_path"]
    with pytest.raises(AssertionError):  # Taking Z as constant is far off.
        assert_moments(idata, "beta", grid, prior_and_weight)


def test_a_discrete_beta():
    @ppl.model
    def model():
        x = ppl.field("x", TORUS, observed=PICTURE)
        ppl.energy("H", -np.multiply(*x.pairs()), beta=0.15 * ppl.prior("k", ppl.Binomial(5, 0.5)))

    k = np.arange(6)
    exact = stats.binom(5, 0.5).logpmf(k) + 0.15 * k * agreement(PICTURE.ravel(), TORUS)
    exact -= log_z(agreement(spins(TORUS), TORUS)[:, None], 0.15 * k[:, None])
    assert_moments(ppl.sample(model(), draws=10000, **QUIET), "k", k, exact)


def test_two_parameters_of_an_energy_that_is_not_pairwise():
    lattice, picture = ppl.Lattice((3, 4), periodic=False), PICTURE[:3]

    def plaquettes(x):
        return x[..., 1:, 1:] * x[..., :-1, 1:] * x[..., 1:, :-1] * x[..., :-1, :-1]

    @ppl.model
    def model():
        x = ppl.field("x", lattice, observed=picture)
        ppl.energy("P", -plaquettes(x), beta=ppl.prior("k", ppl.Normal(0, 0.5)))
        ppl.energy("M", -ppl.prior("h", ppl.Normal(0, 0.5)) * x)

    def statistics(x):
        return np.stack([plaquettes(x).sum((-1, -2)), x.sum((-1, -2))], -1)

    idata = ppl.sample(model(), draws=4000, **QUIET)
    grid = np.stack(np.meshgrid(*[np.linspace(-2.5, 2.5, 81)] * 2), -1).reshape(-1, 2)
    exact = grid @ statistics(picture) - 2 * (grid**2).sum(1)
    exact -= log_z(statistics(spins(lattice).reshape(-1, 3, 4)), grid)
    assert_moments(idata, "k", grid[:, 0], exact)
    assert_moments(idata, "h", grid[:, 1], exact)
    assert idata.attrs["auxiliary_path"] == "stencil thresholds"


def test_a_hidden_field_by_the_default_samplers():
    lattice = ppl.Lattice((3, 3), periodic=False)
    image = np.array([[0.1, -0.3, 1.4], [0.2, 0.9, 1.8], [-0.5, 1.1, 1.6]])

    @ppl.model
    def model():
        mu = ppl.prior("mu", ppl.HalfNormal(2))
        x = ppl.field("x", lattice, values=(0, 1))
        ppl.energy("H", np.not_equal(*x.pairs()), beta=ppl.prior("beta", ppl.Uniform(0, 2)))
        ppl.likelihood("y", ppl.Normal(np.stack([0, mu])[x], 0.6), image)

    idata = ppl.sample(model(), draws=10000, keep=["beta", "mu", "x"], average="x", **QUIET)
    states, beta, mu = (spins(lattice) + 1) // 2, np.linspace(0.01, 1.99, 100), np.linspace(0.02, 5.98, 150)
    unequal = (lattice.n_edges - agreement(2 * states - 1, lattice)) / 2
    own_law = special.log_softmax(-beta[:, None] * unequal, axis=1)
    fit = stats.norm(mu[:, None, None] * states, 0.6).logpdf(image.ravel()).sum(-1) - mu[:, None] ** 2 / 8
    joint = special.softmax(own_law[:, None] + fit)
    assert_moments(idata, "beta", beta, np.log(joint.sum((1, 2))))
    assert_moments(idata, "mu", mu, np.log(joint.sum((0, 2))))
    assert_mean(idata, lambda d: d["x"][..., 1, 1], joint.sum((0, 1)) @ states[:, 4])
    np.testing.assert_allclose(idata.posterior_mean["x"][..., 1], idata.posterior["x"].mean("draw"))
    assert all(name in idata.attrs["samplers"] for name in ("NUTS", "FieldSampler", "Exchange"))


def kaufman(beta, side):
    """log Z of the Ising model on a square torus (Kaufman, 1949)."""
    angles = np.pi * np.arange(2 * side) / side
    gamma = np.arccosh(np.cosh(2 * beta) / np.tanh(2 * beta) - np.cos(angles))
    gamma[0] = 2 * beta + np.log(np.tanh(beta))
    factors = [2 * f(side * gamma[start::2] / 2) for start in (0, 1) for f in (np.cosh, np.sinh)]
    logs, signs = np.log(np.abs(factors)).sum(1), np.sign(factors).prod(1)
    return side**2 / 2 * np.log(2 * np.sinh(2 * beta)) - np.log(2) + special.logsumexp(logs, b=signs)


@pytest.mark.slow
def test_beta_at_the_critical_point():
    assert kaufman(0.45, 4) == pytest.approx(log_z(agreement(spins(TORUS), TORUS)[:, None], [0.45]))
    lattice = ppl.Lattice((32, 32), periodic=True)
    critical = ppl.model(lambda: ppl.energy("H", -np.multiply(*ppl.field("x", lattice).pairs()), beta=0.44))
    picture = ppl.sample(critical(), draws=1, warmup=500, **QUIET).posterior["x"].values[0, 0]
    idata = ppl.sample(observed(lattice, picture, ppl.Uniform(0, 1)), draws=40000, **QUIET)
    grid = np.linspace(0.3, 0.6, 1200)
    exact = grid * agreement(picture.ravel(), lattice) - [kaufman(beta, 32) for beta in grid]
    assert_moments(idata, "beta", grid, exact)


def test_a_law_that_nothing_mixes_is_refused():
    lattice = ppl.Lattice((12, 12), periodic=True)
    couplings = np.random.default_rng(0).normal(size=lattice.n_edges)

    @ppl.model
    def glass():
        u, v = ppl.field("x", lattice, observed=np.ones((12, 12))).pairs()
        ppl.energy("H", couplings * u * v, beta=ppl.prior("beta", ppl.Uniform(6, 7)))

    with pytest.raises(ValueError, match=r"at beta = 6.*'x' alone does not forget its start within 1000"):
        ppl.sample(glass(), warmup=40, **QUIET)


@ppl.model
def mean_field(n, prior):
    """Half the sites are occupied. Near beta = 1 there is a first-order transition, to nearly all of them."""
    x = ppl.field("x", ppl.Graph(n), values=(0, 1), observed=np.arange(n) % 2)
    ppl.energy("H", -reward(x.sum(), n), beta=ppl.prior("beta", prior()))


def reward(total, n):
    return np.maximum(total - 0.7 * n, 0) ** 2 * 7.5 / n


@pytest.mark.parametrize("seed", range(3))
def test_a_posterior_whose_tail_crosses_a_transition(seed):
    """Most draws are where a few sweeps are enough, and so are the chains at the end of most warm-ups."""
    model, totals, grid = mean_field(14, lambda: ppl.Uniform(0, 2)), np.arange(15), np.linspace(0, 2, 1001)
    exact = -special.logsumexp(stats.binom(14, 0.5).logpmf(totals) + np.outer(grid, reward(totals, 14)), 1)
    assert_moments(ppl.sample(model, draws=2500, **QUIET | {"seed": seed}), "beta", grid, exact)
    with pytest.raises(AssertionError):
        assert_moments(ppl.sample(model, Exchange(sweeps=8), draws=2500, **QUIET), "beta", grid, exact)


@pytest.mark.parametrize("seed", range(3))
def test_a_tail_across_a_strong_transition_is_refused(seed):
    with pytest.raises(ValueError, match=r"at beta = (0\.9|1\.).*does not forget its start"):
        ppl.sample(mean_field(60, lambda: ppl.Uniform(0, 1.2)), **QUIET | {"seed": seed})


def test_slower_values_that_are_first_reached_after_warm_up_are_reported():
    model = mean_field(60, lambda: ppl.Normal(ppl.prior("centre", ppl.Uniform(0, 1.3)), 0.02))
    with pytest.warns(ppl.SamplingWarning) as heard:
        ppl.sample(model, warmup=40, draws=10000, init={"centre": 0.1, "beta": 0.1}, **QUIET)
    assert any("beyond those of the warm-up" in str(warning.message) for warning in heard)


def fail_later(state, target, rng):
    for i in range(target.dim):
        state.position[i] = ppl.plugin.below(rng, 2)
    state.left -= 1
    return ppl.plugin.OK if state.left > 0 else 0


@pytest.mark.parametrize(
    ("survives", "culprit"), [(0, "Exchange"), (500, "FieldSampler")], ids=["step", "pilot"]
)
def test_an_auxiliary_kernel_that_fails_is_an_error(survives, culprit, monkeypatch):
    """Ten iterations take 480 sweeps at most, and then the first pilot runs."""
    monkeypatch.setattr(FieldSampler, "provides", frozenset())
    monkeypatch.setattr(FieldSampler, "init", lambda _, target, x, rng: {"position": x, "left": survives})
    monkeypatch.setattr(FieldSampler, "kernel", lambda *_: fail_later)
    with pytest.raises(RuntimeError, match=f"{culprit}.*did not return OK"):
        ppl.sample(observed(TORUS, PICTURE, ppl.Gamma(2, 3)), warmup=20, **QUIET)


def test_a_field_without_data_is_refused():
    @ppl.model
    def unseen():
        x = ppl.field("x", TORUS)
        ppl.energy("H", -np.multiply(*x.pairs()), beta=ppl.prior("beta", ppl.Gamma(2, 3)))
        ppl.factor("fit", x * PICTURE)

    with pytest.raises(ValueError, match="nothing is observed of that field"):
        ppl.sample(unseen(), **QUIET)


def test_misuse():
    model = observed(TORUS, PICTURE, ppl.Gamma(2, 3))
    with pytest.raises(ValueError, match="cannot account for Z"):
        ppl.sample(model, "nuts", **QUIET)
    with pytest.raises(ValueError, match="warm-up of at least"):
        ppl.sample(model, warmup=0, **QUIET)
    with pytest.raises(ValueError, match="whole number"):
        Exchange(sweeps=0)
    with pytest.raises(ValueError, match="'a' is in none"):
        ppl.sample(ppl.model(lambda: ppl.prior("a", ppl.Normal(0, 2)))(), "exchange", **QUIET)
    assert ppl.sample(model, Exchange(sweeps=5), warmup=0, draws=3, **QUIET).attrs["auxiliary_sweeps"] == 5
