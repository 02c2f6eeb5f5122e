"""Declaring copies of a field, and finding what joins them."""

import pickle

import numpy as np
import pytest

import ppl
from ppl.lowering.copies import independent_shape
from ppl.lowering.density import density_of
from ppl.lowering.space import space_of

SQUARE = ppl.Lattice((3, 4), periodic=(True, False))
COPIES = {"disorder": ["a", "b", "c"], "replica": 2}


def declared(body, graph=SQUARE, copies=COPIES, **options):
    @ppl.model
    def model():
        body(ppl.field("x", graph, copies=copies, **options))

    return model()


@pytest.mark.parametrize(
    "values", [(-1, 1), ppl.Normal(0, 1), ppl.Sphere(3)], ids=["discrete", "real", "vector"]
)
@pytest.mark.parametrize(
    "graph",
    [SQUARE, ppl.Lattice((2, 2), periodic=True, kind="kagome"), ppl.Graph(4, [(0, 2), (3, 1), (1, 2)])],
    ids=str,
)
def test_each_copy_has_the_energy_that_it_would_have_alone(graph, values):
    rng = np.random.default_rng(0)
    couplings = rng.normal(size=(3, 1, graph.n_edges))

    def body(x):
        u, v = x.pairs()
        products = (u * v).sum(-1) if u.ndim == 4 else u * v
        ppl.energy("H", (couplings * products).sum(-1), beta=2)

    model = declared(body, graph, values=values)
    x = rng.normal(size=model.fields["x"].shape)
    x = x / np.linalg.norm(x, axis=-1, keepdims=True) if isinstance(values, ppl.Sphere) else np.sign(x)
    u, v = x.reshape(3, 2, graph.n, -1)[:, :, graph.edges.T].transpose(2, 0, 1, 3, 4)
    assert model.energies["H"].dims == model.fields["x"].dims[:2] == ("disorder", "replica")
    for own in (model, pickle.loads(pickle.dumps(model))):
        assert own.log_density_terms({"x": x})["H"] == pytest.approx(-2 * (couplings * (u * v).sum(-1)).sum())


@pytest.mark.parametrize(
    ("energy", "message"),
    [
        (lambda x: x.sum(), r"needs the shape \(3, 2\), but it has \(\)"),
        (lambda x: x.pairs()[0], r"needs the shape \(3, 2\), but it has \(3, 2, 21\)"),
        (lambda x: x.sum((2, 3)) - x.sum(), r"copy \[0, 0\] depends on other copies of 'x'"),
        (lambda x: (x * x[:, ::-1]).sum((2, 3)), "use a ppl.factor"),
        (lambda x: x.sum((2, 3)) * ppl.field("y", 2, copies=3).sum(1)[:, None], "different copies"),
    ],
)
def test_an_energy_has_one_number_for_each_copy(energy, message):
    with pytest.raises(ValueError, match=message):
        declared(lambda x: ppl.energy("H", energy(x)))


@pytest.mark.parametrize(
    "copies", [0, -1, 2.5, True, (2, 3), "replica", {"replica": 0}, {"replica": None}, 2**30]
)
def test_bad_copies_are_refused(copies):
    with pytest.raises(ValueError, match="copies"):
        declared(lambda x: None, copies=copies)


def test_observed_stacks_must_fit():
    with pytest.raises(ValueError, match="give copies="):
        declared(lambda x: None, copies=None, observed=np.ones((5, 3, 4)))
    with pytest.raises(ValueError, match=r"with its copies has shape \(4, 3, 4\)"):
        declared(lambda x: None, copies=4, observed=np.ones((5, 3, 4)))


@pytest.mark.parametrize(
    ("term", "shape"),
    [
        (lambda x: x.sum((2, 3)) ** 2, (3, 2)),
        (lambda x: np.tanh(x.reshape(6, 12) @ np.ones((12, 5))), (3, 2)),
        (lambda x: np.cumsum(x, 3) ** 2 + np.pad(x, ((0, 0), (0, 0), (1, 0), (0, 0)))[:, :, :3], (3, 2)),
        (lambda x: x[:, 0] * x[:, 1], (3,)),
        (lambda x: x * np.roll(x, 1, 0), ()),
        (lambda x: x.sum() ** 2, ()),
        (lambda x: x * x[0, 0, 0, 0], ()),
        (lambda x: x * ppl.prior("h", ppl.Normal(0, 1)), ()),
        (lambda x: ppl.external(np.sum)(x), ()),
    ],
)
def test_what_joins_copies_is_found(term, shape):
    model = declared(lambda x: ppl.factor("f", term(x)))
    assert independent_shape(density_of(space_of(model)), model.latents) == shape


def test_derived_quantities_keep_the_dimensions_of_their_own_copies():
    def body(x):
        ppl.derived("m", x.mean((2, 3)))
        ppl.derived("q", (x[:, 0] * x[:, 1]).mean((1, 2)))
        ppl.derived("both", (x * x[:, ::-1]).mean((2, 3)))
        ppl.derived("row", x.mean((0, 1, 3)))
        ppl.derived("C", ppl.correlation(x))
        ppl.derived("S", ppl.structure_factor(x[:, 0] * x[:, 1], SQUARE))

    idata = ppl.simulate(declared(body), draws=2, seed=0)
    found = {name: draws.dims[2:4] for name, draws in idata.prior.data_vars.items()}
    assert found["m"] == found["C"] == ("disorder", "replica")
    assert (found["q"], found["both"], found["row"]) == (
        ("disorder",),
        ("disorder", "both_dim_0"),
        ("row_dim_0",),
    )
    assert list(idata.prior["disorder"]) == ["a", "b", "c"]
    x = idata.prior["x"].values[0, 1]
    np.testing.assert_allclose(idata.prior["C"][0, 1, 2, 1], ppl.correlation(x[2, 1], SQUARE))
    np.testing.assert_allclose(idata.prior["C"][0, 1], ppl.correlation(x, SQUARE, copy_axes=2))
    np.testing.assert_allclose(idata.prior["S"][0, 1, 2], ppl.structure_factor(x[2, 0] * x[2, 1]), atol=1e-12)
