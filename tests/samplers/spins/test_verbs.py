"""Continuous fields in every verb, against exact results for chains and against quadrature."""

import pickle
import warnings

import numpy as np
import pytest
from scipy import special

import ppl

SITES = 12
MEASURES = {"XY": ppl.Circle(), "Heisenberg": ppl.Sphere(3)}


@ppl.model
def chain(kind, beta, observed=None, sites=SITES):
    x = ppl.field("x", ppl.Lattice(sites, periodic=False), values=MEASURES[kind], observed=observed)
    u, v = x.pairs()
    beta = ppl.prior("beta", beta) if isinstance(beta, ppl.Distribution) else beta
    ppl.energy("H", -(np.cos(u - v) if kind == "XY" else u * v).sum(), beta=beta)


def bond(kind, beta):
    """The mean product of neighbours on an open chain, and the log of each bond's factor in Z."""
    if kind == "XY":
        return special.i1(beta) / special.i0(beta), np.log(special.i0(beta))
    return 1 / np.tanh(beta) - 1 / beta, np.log(np.sinh(beta) / beta)


def assert_close(draws, exact):
    draws = np.asarray(draws)
    assert (abs(draws.mean((0, 1)) - exact) <= 4.5 * ppl.diagnostics.mcse(draws) + 1e-12).all()


@pytest.mark.parametrize("kind", MEASURES)
def test_correlations_decay_geometrically(kind):
    @ppl.model
    def model():
        x = ppl.field("x", ppl.Lattice(SITES, periodic=False), values=MEASURES[kind])
        s = x.components()
        ppl.energy("H", -(s[1:] * s[:-1]).sum(), beta=2.0)
        ppl.derived("C", ppl.correlation(x))

    idata = ppl.sample(model(), keep=["C"], chains=2, cores=1, seed=1)
    assert_close(idata["posterior"]["C"], bond(kind, 2.0)[0] ** np.arange(SITES))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["tempering", "smc"])
@pytest.mark.parametrize("kind", MEASURES)
def test_log_z_is_relative_to_the_measure(kind, sampler):
    attrs = ppl.sample(chain(kind, 2.0), sampler, cores=1, seed=1).attrs
    assert abs(attrs["log_z"] - (SITES - 1) * bond(kind, 2.0)[1]) < 4.5 * attrs["log_z_error"]


@pytest.mark.parametrize("kind", MEASURES)
def test_simulate_follows_each_drawn_temperature(kind):
    prior = ppl.simulate(chain(kind, ppl.Uniform(0.5, 3)), draws=300, seed=1)["prior"]
    assert_close(prior["H"] + (SITES - 1) * bond(kind, prior["beta"].values)[0], 0)


@pytest.mark.parametrize(
    "verb", [ppl.optimize, lambda model, seed: ppl.anneal(model, sweeps=100, restarts=2, seed=seed)]
)
def test_the_triangular_antiferromagnet_orders_at_120_degrees(verb):
    @ppl.model
    def model():
        u, v = ppl.field(
            "x", ppl.Lattice((3, 3), periodic=True, kind="triangular"), values=ppl.Circle()
        ).pairs()
        ppl.energy("H", np.cos(u - v).sum())

    assert verb(model(), seed=1).values["H"] == pytest.approx(-27 / 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", MEASURES)
def test_a_temperature_is_inferred_with_its_normaliser(kind):
    prior = ppl.simulate(chain(kind, 1.5, sites=40), draws=1, seed=1)["prior"]
    model = chain(kind, ppl.Uniform(0.1, 4), prior["x"].values[0, 0], 40)
    grid = np.linspace(0.1, 4, 2000)
    weights = np.exp(-grid * prior["H"].item() - 39 * bond(kind, grid)[1])
    assert_close(
        ppl.sample(model, chains=2, cores=1, seed=1)["posterior"]["beta"], np.average(grid, weights=weights)
    )


@pytest.mark.slow
def test_a_latent_scale_of_the_measure_is_inside_the_normaliser():
    seen, lattice = np.array([0.3, 0.9, 1.4, 0.2, -0.5, -1.1]), ppl.Lattice(6, periodic=True)

    @ppl.model
    def model():
        x = ppl.field("x", lattice, values=ppl.Normal(0, ppl.prior("s", ppl.Uniform(0.3, 3))), observed=seen)
        ppl.energy("H", ((x - np.roll(x, 1)) ** 2).sum() / 2)

    grid, spectrum = np.linspace(0.3, 3, 2000), 2 - 2 * np.cos(np.arange(6) * np.pi / 3)
    weights = np.sqrt((grid[:, None] ** -2 + spectrum).prod(1)) * np.exp(-(seen @ seen) / 2 / grid**2)
    assert_close(
        ppl.sample(model(), chains=2, cores=1, seed=1)["posterior"]["s"], np.average(grid, weights=weights)
    )


def test_a_hidden_gaussian_field_beside_priors():
    graph = ppl.Graph(5, [(0, 1), (1, 2), (2, 0), (2, 3), (3, 4)])
    y = np.array([1.2, 2.5, 0.7, 3.1, 2.2])

    @ppl.model
    def model():
        x = ppl.field("x", graph, values=ppl.Normal(0, 1))
        u, v = x.pairs()
        ppl.energy("H", ((u - v) ** 2).sum() / 2)
        mean, noise = ppl.prior("mean", ppl.Normal(0, 2)), ppl.prior("noise", ppl.Uniform(0.3, 2))
        ppl.likelihood("y", ppl.Normal(mean + x, noise), y)

    incidence = np.eye(5)[graph.edges[:, 0]] - np.eye(5)[graph.edges[:, 1]]
    prior, grid = np.linalg.inv(np.eye(5) + incidence.T @ incidence), np.linspace(0.3, 2, 1000)
    covariances = prior + 4 + grid[:, None, None] ** 2 * np.eye(5)
    solved = np.linalg.inv(covariances) @ y
    weights = np.exp(-solved @ y / 2) / np.sqrt(np.linalg.det(covariances))
    posterior = ppl.sample(model(), chains=2, draws=2000, cores=1, seed=1)["posterior"]
    assert_close(posterior["noise"], np.average(grid, weights=weights))
    assert_close(posterior["x"], np.average(solved @ prior, axis=0, weights=weights))


@ppl.model
def pointing(direction):
    x = ppl.field("x", 3, values=ppl.Circle())
    ppl.energy("H", -np.cos(x - direction).sum(), beta=4.0)


def test_angles_are_averaged_as_unit_vectors_and_resume(tmp_path):
    options = {"keep": ["x"], "average": ["x"], "chains": 2, "cores": 1, "seed": 1}
    whole = ppl.sample(pointing(np.pi), draws=1000, **options)
    angles = whole["posterior"]["x"].values
    vectors = np.stack([np.cos(angles), np.sin(angles)], -1)
    np.testing.assert_allclose(whole["posterior_mean"]["x"], vectors.mean(1), atol=1e-12)
    assert_close(vectors, [-bond("XY", 4.0)[0], 0])
    with warnings.catch_warnings(action="ignore", category=ppl.SamplingWarning):
        ppl.sample(pointing(np.pi), draws=300, checkpoint=tmp_path / "run", **options)
    resumed = ppl.sample(
        pickle.loads(pickle.dumps(pointing(np.pi))), draws=1000, checkpoint=tmp_path / "run", **options
    )
    np.testing.assert_array_equal(resumed["posterior"]["x"], angles)
    np.testing.assert_array_equal(
        ppl.read_checkpoint(tmp_path / "run")["posterior_mean"]["x"], whole["posterior_mean"]["x"]
    )


def test_chains_that_sit_at_opposite_angles_are_reported():
    @ppl.model
    def model():
        x = ppl.field("x", 2, values=ppl.Circle())
        ppl.energy("H", -np.cos(2 * x).sum(), beta=1e5)

    local, starts = ppl.samplers.Spins(cluster=False), [{"x": 0.0}, {"x": 3 * np.pi}]
    with pytest.warns(ppl.SamplingWarning, match=r"x\[\d\]"):
        ppl.sample(model(), local, init=starts, warmup=200, chains=2, cores=1, seed=1)


def test_a_term_in_all_sites_goes_to_nuts():
    @ppl.model
    def model():
        x = ppl.field("x", 100, values=ppl.Normal(0, 1))
        ppl.energy("H", ((x - x.mean()) ** 2).sum() / 2)

    idata = ppl.sample(model(), keep=["H"], chains=2, cores=1, seed=1)
    assert "diverging" in idata["sample_stats"]
    assert_close(idata["posterior"]["H"], 99 / 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"values": ppl.Circle}, "Call it"),
        ({"values": ppl.Poisson(2)}, "List the values"),
        ({"values": ppl.Normal(np.zeros(3), 1)}, r"shape is \(2,\)"),
        ({"values": ppl.Sphere(3), "observed": np.ones((2, 3))}, "unit vector"),
        ({"values": ppl.Circle(), "observed": [0, np.nan]}, "nan"),
    ],
)
def test_bad_declarations_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ppl.model(lambda: ppl.field("x", 2, **options))()


def test_a_discrete_sampler_is_refused_with_advice():
    with pytest.raises(ValueError, match=r"continuous field\. Use 'spins'"):
        ppl.sample(chain("XY", 1.0), "wolff")


def test_a_latent_temperature_leaves_the_couplings_isotropic():
    @ppl.model
    def model():
        u, v = ppl.field("x", ppl.Lattice(SITES, periodic=False), values=ppl.Circle()).pairs()
        ppl.factor("bonds", ppl.prior("beta", ppl.Uniform(0.5, 1)) * np.cos(u - v).sum())

    with warnings.catch_warnings(action="ignore", category=ppl.SamplingWarning):
        idata = ppl.sample(model(), chains=1, draws=10, warmup=10, cores=1, seed=1)
    assert "Wolff" in str(idata.attrs)
