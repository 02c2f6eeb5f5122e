"""Random expressions: whichever path each takes, it is the density that was written."""

import numpy as np
import pytest
from lowering.discrete.test_conditionals import assert_changes_are_exact
from lowering.discrete.test_pairwise import assert_same_law
from spellings import enumerated, target_of

import ppl
from ppl.plugin import pairwise


def random_array(rng, x, a, depth):
    """An expression with the field's shape."""

    def inner():
        return random_array(rng, x, a, depth - 1)

    def data():
        return rng.normal(size=x.shape)

    leaves = [
        lambda: x,
        lambda: x,
        lambda: np.roll(x, 1, rng.integers(2)),
        lambda: x[::-1],
        lambda: x[0, 1] + x,
    ]
    branches = [
        lambda: inner() * inner(),
        lambda: inner() * x,
        lambda: inner() - inner(),
        lambda: inner() * data(),
        lambda: inner() * a + data(),
        lambda: inner() / (1 + a**2),
        lambda: (inner() - 1) ** 2 / 4,
        lambda: np.cos(inner()),
        lambda: np.where(inner() > 0.3, inner(), a),
        lambda: np.where(x == np.roll(x, -1, 1), a, data()),
        lambda: np.roll(inner(), 1, rng.integers(2)),
        lambda: inner().mean() + 0 * data(),
        lambda: inner().mean(rng.integers(2), keepdims=True) * x,
        lambda: inner().max(rng.integers(2), keepdims=True) - x,
        lambda: (rng.normal(size=(x.size, x.size)) @ inner().ravel()).reshape(x.shape) / 3,
        lambda: np.concatenate([inner()[:, 1:], inner()[:, :1]], 1),
        lambda: (a * data()).ravel()[(inner() > 0).astype(int) + 2],
    ]
    options = branches if depth else leaves
    return options[rng.integers(len(options))]()


@pytest.mark.parametrize(
    "seed", [*range(60), *(pytest.param(k, marks=pytest.mark.slow) for k in range(60, 700))]
)
def test_random_energies(seed):
    rng = np.random.default_rng(seed)
    shape, values = [((2, 4), (-1, 1)), ((3, 3), (0, 1)), ((3, 2), (0, 1, 2)), ((1, 7), (-1, 0.5, 2))][
        seed % 4
    ]

    @ppl.model
    def model():
        a = ppl.prior("a", ppl.Normal(0, 1))
        x = ppl.field("x", ppl.Lattice(shape, periodic=bool(rng.integers(2))), values=values)
        ppl.factor("f", random_array(rng, x, a, 1 + seed % 3).sum())
        ppl.factor("g", rng.normal() * np.multiply(*x.pairs()))

    target = target_of(model(), a=0.6)
    if (form := pairwise(target)) is not None:
        assert_same_law(form, target)
    assert_changes_are_exact(target)
    states, exact = enumerated(target)
    found = [target.log_density(state) - value for state, value in zip(states[::37], exact[::37])]
    assert np.ptp(found) < 1e-9


def test_the_first_of_a_few_pairs_is_not_taken_for_all():
    @ppl.model
    def model():
        x = ppl.field("x", 4, values=(0, 1))
        ppl.factor("f", np.where(x[1:] == x[:-1], ppl.prior("a", ppl.Normal(0, 1)), [0.3, 1.1, 2.9]))

    target = target_of(model(), a=0.6)
    states, exact = enumerated(target)
    assert np.ptp([target.log_density(state) - value for state, value in zip(states, exact)]) < 1e-9
