"""The kit's own targets. Each can show a mistake that the earlier ones cannot."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from ppl import distributions as dist
from ppl.distributions.directions import Circle
from ppl.distributions.supports import principal
from ppl.expressions.graph.node import placeholder
from ppl.expressions.numpy_api.functions import cos, where
from ppl.expressions.numpy_api.tensor import Tensor, as_tensor
from ppl.modeling import Graph, Lattice, Model, energy, factor, field, likelihood, model, prior
from ppl.modeling.variables import Prior
from ppl.testing.cases import Case, Draw, Values, enumerated, forward

_MEANS, _SCALES, _DATA = np.linspace(-1, 2, 19), np.linspace(1.5, 0.8, 19), np.cos(np.arange(19))
"""Nineteen elements are more than a whole number of vectors of any width."""
_EDGES = [(0, 1), (2, 1), (2, 0), (3, 2), (3, 4), (5, 4), (1, 5), (6, 3), (0, 3), (1, 0)]
"""They face both ways and make odd cycles. One is listed twice, and site 7 has none."""
_PICTURE = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0]])


@functools.cache
def targets() -> list[Case]:
    def case(name: str, declare: Callable[[], object], exact: Callable[[Model], Draw], *others: str) -> Case:
        declared = model(declare)()
        return Case(name, declared, exact(declared), dict.fromkeys(others))

    return [
        case("skewed", lambda: prior("x", dist.Gamma(np.array([1.5, 4.0]), 1)), forward),
        case("bounded", lambda: prior("x", dist.Beta(np.array([2.0, 1.0]), 3)), forward),
        case("correlated", lambda: prior("x", dist.Normal(2 * prior("w", dist.Normal(0, 1)), 1)), forward),
        case("19-dimensional", _conjugate, lambda _: _draw_conjugate),
        case("hierarchical", _hierarchical, forward),
        case("truncated", _truncated, lambda _: _draw_truncated),
        case("finite", lambda: prior("x", dist.Categorical(p=[0.15, 0.4, 0.15, 0.3])), forward),
        case("finite vector", _finite_vector, enumerated),
        case("integer", lambda: prior("x", dist.Poisson(2.5)), forward),
        case("integer vector", _integer_vector, forward),
        case("composition", lambda: prior("x", dist.Multinomial(6, p=[0.2, 0.5, 0.3])), forward),
        case("mixed", lambda: prior("x", dist.Normal(prior("k", dist.Binomial(3, 0.4)), 1)), forward),
        case("Ising", lambda: _potts((3, 3), (-1, 1), 0.6, 0.15), enumerated),
        case("Potts", lambda: _potts((2, 3), (0, 1, 2), 0.8, 0.0), enumerated),
        case("spin glass", _spin_glass, enumerated),
        case("asymmetric", _asymmetric, enumerated),
        case("layered", _layered, enumerated),
        case("hard-core", _hard_core, enumerated),
        case("squared total", lambda: _with_total(lambda t: 0.2 * (t - 2) ** 2, 0.3), enumerated),
        case("counted total", lambda: _with_total(lambda t: 0.7 * abs(t - 3), 0), enumerated),
        case("XY chain", _xy_chain, lambda _: _draw_xy_chain),
        case("Gaussian field", _gaussian_field, lambda _: _draw_gaussian_field),
        case("changing coupling", _changing_coupling, enumerated, "k"),
        case("unknown normaliser", _unknown_normaliser, lambda _: _draw_unknown_normaliser),
    ]


def with_second_block(case: Case) -> Case:
    """A noisy copy of x leaves the law of x as it was, but changes its conditional at every iteration."""
    x = case.model.variables["x"]
    node, law = placeholder("echo", x.shape, "float"), dist.Normal(Tensor(x.node), 1)
    echo = Prior("echo", node, x.dims, law, law.term(Tensor(node)).node)

    def draw(rng: np.random.Generator, count: int) -> Values:
        values = case.draw(rng, count)
        return {**values, "echo": rng.normal(values["x"])}

    both = Model(case.model.name, {**case.model.variables, "echo": echo}, case.model.dimensions)
    return Case(f"two-block {case.name}", both, draw, {**case.others, "echo": "slice"})


def _conjugate() -> None:
    likelihood("y", dist.Normal(prior("x", dist.Normal(_MEANS, _SCALES)), 2), _DATA)


def _draw_conjugate(rng: np.random.Generator, count: int) -> Values:
    variance = 1 / (_SCALES**-2 + 1 / 4)
    return {"x": rng.normal(variance * (_MEANS / _SCALES**2 + _DATA / 4), variance**0.5, (count, 19))}


def _hierarchical() -> None:
    """The bounds of x, and so its Jacobian, depend on another variable of the block."""
    prior("x", dist.Uniform(0, prior("width", dist.LogNormal(0, 0.5))), shape=2)


def _truncated() -> None:
    """No transform removes this boundary, so some proposals have zero density."""
    factor("boundary", where(prior("x", dist.Normal(0, 1), shape=2).sum() > 0, 0, -np.inf))


def _draw_truncated(rng: np.random.Generator, count: int) -> Values:
    x = rng.normal(size=(count, 2))
    return {"x": x * np.sign(x.sum(1, keepdims=True))}


def _finite_vector() -> None:
    """Coupled elements with unlike ranges, one of which does not start at zero."""
    x = prior("x", dist.Binomial(3, np.array([0.3, 0.5, 0.6, 0.4, 0.7])))
    shift = prior("shift", dist.DiscreteUniform(-2, 2))
    factor("coupling", -0.4 * ((x[1:] - x[:-1]) ** 2).sum() - 0.5 * (x[0] - 2 - shift) ** 2)


def _integer_vector() -> None:
    prior("x", dist.Poisson(np.array([0.5, 1.0, 2.0]) * (1 + prior("n", dist.Poisson(2.0)))))


def _potts(shape: tuple[int, int], values: tuple[int, ...], beta: float, pull: float) -> None:
    x = field("x", Lattice(shape, periodic=False), values=values)
    u, v = x.pairs()
    energy("H", beta * (u != v).sum() - pull * x.sum())


def _spin_glass() -> None:
    """A weight for each edge, of either sign, and a term for each site."""
    x = field("x", Graph(8, _EDGES))
    u, v = x.pairs()
    energy("H", -(0.7 * np.cos(2.0 * np.arange(len(_EDGES))) * u * v).sum() - (0.5 * _DATA[:8] * x).sum())


def _asymmetric() -> None:
    u, v = field("x", Graph(8, _EDGES), values=range(3)).pairs()
    energy("H", as_tensor(np.array([[0, 1.2, 0.1], [-0.3, 0.2, 0.9], [0.8, -0.2, 0.4]]))[u, v].sum())


def _layered() -> None:
    """Two tables, with weights that cannot be merged, on a lattice that wraps round."""
    u, v = field("x", Lattice((3, 3), periodic=True), values=(-1, 0, 1)).pairs()
    weights = np.linspace(0, 0.5, 18)
    energy("H", (weights * (u != v)).sum() + (weights[::-1] * (u * v) ** 2).sum())


def _hard_core() -> None:
    """Neighbours cannot both be occupied, so the table holds -inf."""
    x = field("x", Lattice((2, 4), periodic=False), values=(0, 1))
    u, v = x.pairs()
    energy("H", where(u * v == 1, np.inf, 0).sum() - 0.4 * x.sum())


def _with_total(potential: Callable[[Tensor], Tensor], spread: float) -> None:
    x = field("x", Lattice((2, 4), periodic=False), values=(0, 1))
    u, v = x.pairs()
    energy("H", 0.4 * (u != v).sum() + potential((x * (1 + spread * _DATA[:8].reshape(2, 4))).sum()))


def _changing_coupling() -> None:
    """Another block sets the strength of the pair term."""
    u, v = field("x", Lattice((2, 3), periodic=False)).pairs()
    k = prior("k", dist.Bernoulli(0.5))
    factor("coupling", 0.6 * (k - 0.5) * (u * v).sum())


def _xy_chain() -> None:
    """A field on its first site makes that angle von Mises, as each difference is."""
    x = field("x", Lattice(5, periodic=False), values=Circle())
    u, v = x.pairs()
    energy("H", -1.5 * (cos(u - v).sum() + cos(x[0])))


def _draw_xy_chain(rng: np.random.Generator, count: int) -> Values:
    return {"x": principal(rng.vonmises(0, 1.5, (count, 5)).cumsum(1))}


def _gaussian_field() -> None:
    u, v = field("x", Graph(8, _EDGES), values=dist.Normal(0, 1)).pairs()
    energy("H", ((u - v) ** 2).sum() / 2)


def _draw_gaussian_field(rng: np.random.Generator, count: int) -> Values:
    incidence = np.diff(np.eye(8)[_EDGES], axis=1)[:, 0]
    return {
        "x": rng.multivariate_normal(np.zeros(8), np.linalg.inv(np.eye(8) + incidence.T @ incidence), count)
    }


def _unknown_normaliser() -> None:
    u, v = field("seen", Lattice((3, 3), periodic=False), values=(0, 1), observed=_PICTURE).pairs()
    energy("H", (u != v).sum(), beta=prior("x", dist.Uniform(0, 2)))


def _draw_unknown_normaliser(rng: np.random.Generator, count: int) -> Values:
    """By inversion on a fine grid, at each point of which Z is summed over all states."""
    states = np.reshape([_PICTURE.ravel(), *itertools.product((0, 1), repeat=9)], (-1, 3, 3))
    unlike = sum((np.diff(states, axis=axis) != 0).sum((1, 2)) for axis in (1, 2))
    seen, *every = np.asarray(unlike)
    grid = np.linspace(0, 2, 2001)
    density = 1 / np.exp(np.outer((grid[1:] + grid[:-1]) / 2, seen - every)).sum(1)
    return {"x": np.interp(rng.random(count), np.append(0, density.cumsum() / density.sum()), grid)}
