"""Small models whose laws are known without the library: from SciPy, or by listing every state."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.distributions import Beta, Categorical, Gamma, Normal, Poisson, Uniform
from ppl.modeling import Lattice, energy, field, model, prior
from ppl.modeling.joint import Model
from ppl.native.memory import Array

Values = Mapping[str, Array]
Quantities = dict[str, tuple[Array, float]]
"""By description: a function's value at each draw, and its exact mean."""


@dataclass(frozen=True)
class Case:
    """A model of "x", and perhaps more. `declare` returns x, and `draw` gives one exact draw of everything."""

    name: str
    kind: str
    declare: Callable[[], Any]
    draw: Callable[[np.random.Generator], Values]
    quantities: Callable[[Values], Quantities]
    needs: frozenset[str] = frozenset()
    others: tuple[str, ...] = ()
    """Variables that another sampler moves."""

    @functools.cached_property
    def model(self) -> Model:
        def conformance() -> None:
            self.declare()

        return model(conformance)()


@functools.cache
def cases() -> list[Case]:
    """Each target alone, and then the first of each kind as one of two blocks."""
    from scipy import stats

    alone = [
        _independent("skewed", lambda: Gamma(np.array([1.5, 4.0]), 1), stats.gamma([1.5, 4.0])),
        _independent("bounded", lambda: Beta(np.array([2.0, 1.0]), 3), stats.beta([2.0, 1.0], 3)),
        _correlated(),
        _counts("finite", lambda: Categorical(p=[0.15, 0.4, 0.15, 0.3]), np.array([0.15, 0.4, 0.15, 0.3])),
        _counts("integer", lambda: Poisson(2.5), stats.poisson(2.5).pmf(np.arange(40))),
        _lattice("Ising", (3, 3), (-1, 1), 0.6, 0.15),
        _lattice("Potts", (2, 3), (0, 1, 2), 0.8, 0.0),
        _unknown_normaliser(),
    ]
    first = {(case.kind, case.needs): case for case in reversed(alone)}
    return [*alone, *map(_with_second_block, reversed(first.values()))]


def _uniform(name: str, ranks: Array) -> Quantities:
    """From values of a distribution function, which are uniform, and so make error bars near normal."""
    return {
        f"the mean quantile of {name}": (ranks, 0.5),
        f"the spread of the quantiles of {name}": (abs(2 * ranks - 1), 0.5),
    }


def _normal(name: str, standard: Array) -> Quantities:
    from scipy.special import ndtr

    return _uniform(name, ndtr(standard))


def _independent(name: str, distribution: Callable[[], Any], law: Any) -> Case:
    def quantities(draws: Values) -> Quantities:
        ranks = law.cdf(draws["x"])
        return _uniform("x[0]", ranks[..., 0]) | _uniform("x[1]", ranks[..., 1])

    def draw(rng: np.random.Generator) -> Values:
        return {"x": law.rvs(random_state=rng)}

    return Case(name, "continuous", lambda: prior("x", distribution(), shape=2), draw, quantities)


def _correlated() -> Case:
    def declare() -> Any:
        return prior("x", Normal(2 * prior("w", Normal(0, 1)), 1))

    def draw(rng: np.random.Generator) -> Values:
        w, noise = rng.normal(size=2)
        return {"w": w, "x": 2 * w + noise}

    def quantities(draws: Values) -> Quantities:
        w, x = draws["w"], draws["x"]
        return _normal("w", w) | _normal("x", x / 5**0.5) | _normal("x given w", x - 2 * w)

    return Case("correlated", "continuous", declare, draw, quantities)


def _counts(kind: str, distribution: Callable[[], Any], chances: Array) -> Case:
    def draw(rng: np.random.Generator) -> Values:
        return {"x": np.array(rng.choice(len(chances), p=chances))}

    def quantities(draws: Values) -> Quantities:
        return {f"P(x <= {k})": (draws["x"] <= k, chances[: k + 1].sum()) for k in range(3)}

    return Case(kind, kind, lambda: prior("x", distribution()), draw, quantities)


def _states(shape: tuple[int, int], values: tuple[int, ...]) -> Array:
    return np.reshape(list(itertools.product(values, repeat=shape[0] * shape[1])), (-1, *shape))


def _unlike(x: Array) -> Array:
    """How many neighbours differ, on an open grid."""
    return np.asarray(sum((np.diff(x, axis=axis) != 0).sum((-2, -1)) for axis in (-2, -1)))


def _lattice(name: str, shape: tuple[int, int], values: tuple[int, ...], beta: float, pull: float) -> Case:
    states = _states(shape, values)
    chances = np.exp(-beta * _unlike(states) + pull * states.sum((1, 2)))
    chances /= chances.sum()
    functions: dict[str, Callable[[Array], Array]] = {
        "the mean number of unlike neighbours": _unlike,
        "the mean of x": lambda x: x.mean((-2, -1)),
        "P(a corner is 1)": lambda x: x[..., 0, 0] == 1,
        "P(opposite corners agree)": lambda x: x[..., 0, 0] == x[..., -1, -1],
    }

    def declare() -> Any:
        x = field("x", Lattice(shape, periodic=False), values=values)
        u, v = x.pairs()
        energy("H", beta * (u != v).sum() - pull * x.sum())
        return x

    def quantities(draws: Values) -> Quantities:
        return {label: (f(draws["x"]), chances @ f(states)) for label, f in functions.items()}

    return Case(name, "field", declare, lambda rng: {"x": rng.choice(states, p=chances)}, quantities)


def _unknown_normaliser() -> Case:
    """The coupling x of an observed field, whose Z is summed over all states on a fine grid of x."""
    seen, edges = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0]]), np.linspace(0, 2, 2001)
    middles, counts = (edges[1:] + edges[:-1]) / 2, np.bincount(_unlike(_states((3, 3), (0, 1))))
    density = np.exp(-middles * _unlike(seen)) / (np.exp(-np.outer(middles, range(len(counts)))) @ counts)
    ranks = np.append(0, density.cumsum() / density.sum())

    def declare() -> Any:
        x = prior("x", Uniform(0, 2))
        u, v = field("seen", Lattice((3, 3), periodic=False), values=(0, 1), observed=seen).pairs()
        energy("H", (u != v).sum(), beta=x)
        return x

    return Case(
        "unknown normaliser",
        "continuous",
        declare,
        lambda rng: {"x": np.array(np.interp(rng.random(), ranks, edges))},
        lambda draws: _uniform("x", np.interp(draws["x"], edges, ranks)),
        frozenset({"normaliser"}),
    )


def _with_second_block(case: Case) -> Case:
    """A noisy copy of x leaves the law of x as it was, but changes its conditional at every iteration."""

    def declare() -> Any:
        x = case.declare()
        prior("echo", Normal(x, 1))
        return x

    def draw(rng: np.random.Generator) -> Values:
        values = case.draw(rng)
        return {**values, "echo": rng.normal(values["x"])}

    def quantities(draws: Values) -> Quantities:
        noise = (draws["echo"] - draws["x"]).reshape(*draws["x"].shape[:2], -1)
        return case.quantities(draws) | _normal("the other block given x", noise[..., 0])

    return Case(f"two-block {case.name}", case.kind, declare, draw, quantities, case.needs, ("echo",))
