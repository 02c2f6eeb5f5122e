import numpy as np
import pytest
from scipy import sparse

from ppl import finite


def random_chain(size, seed=0):
    matrix = np.random.default_rng(seed).random((size, size)) ** 4
    return matrix / matrix.sum(axis=1, keepdims=True)


def ring(size, right, left):
    shift = sparse.eye_array(size, k=1) + sparse.eye_array(size, k=1 - size)
    return right * shift + left * shift.T + (1 - right - left) * sparse.eye_array(size)


def hypercube(bits):
    """Redraw one of the bits."""
    states = np.repeat(np.arange(2**bits), bits)
    flipped = states ^ np.tile(1 << np.arange(bits), 2**bits)
    return (
        sparse.coo_array((np.full(len(states), 0.5 / bits), (states, flipped)))
        + sparse.eye_array(2**bits) / 2
    )


def test_two_states_in_closed_form():
    a, b = 0.3, 0.1
    chain = [[1 - a, a], [b, 1 - b]]
    np.testing.assert_allclose(finite.stationary(chain), [0.25, 0.75])
    assert finite.spectral_gap(chain) == pytest.approx(a + b)
    np.testing.assert_allclose(finite.distance(chain, [5, 0, 1], 1), 0.25 * 0.6 ** np.array([5, 0, 1]))
    assert finite.distance(chain, 3) == pytest.approx(0.75 * 0.6**3)
    assert finite.distance(chain, 10**18) < 1e-14
    assert finite.asymptotic_variance(chain, [0, 1]) == pytest.approx(a * b * (2 - a - b) / (a + b) ** 3)


def test_metropolis_matrix_follows_its_definition():
    proposal, weights = random_chain(6), np.array([3, 0.5, 2, 7, 0, 4])
    chain = finite.metropolis_matrix(weights, proposal)
    for i in np.flatnonzero(weights):
        for j in set(range(6)) - {i}:
            assert chain[i, j] == pytest.approx(min(proposal[i, j], weights[j] * proposal[j, i] / weights[i]))
    np.testing.assert_allclose(finite.stationary(chain), weights / weights.sum())
    assert finite.is_reversible(chain)
    assert finite.is_reversible(chain, weights)
    assert not finite.is_reversible(chain, weights + 1)
    assert not finite.is_irreducible(chain)  # Nothing returns to the state of weight zero.
    assert finite.is_irreducible(proposal)


def test_a_general_chain_against_dense_algebra():
    chain, values = random_chain(7), np.arange(7.0) ** 2
    law = np.linalg.matrix_power(chain, 500)[0]
    np.testing.assert_allclose(finite.stationary(chain), law)
    assert not finite.is_reversible(chain)
    assert finite.spectral_gap(chain) == pytest.approx(1 - np.sort(abs(np.linalg.eigvals(chain)))[-2])
    centred = values - law @ values
    lags = [law @ (centred * (np.linalg.matrix_power(chain, lag) @ centred)) for lag in range(200)]
    assert finite.asymptotic_variance(chain, values) == pytest.approx(2 * sum(lags) - lags[0])


def test_periods():
    assert [finite.period(ring(size, 0.5, 0.5)) for size in (6, 7)] == [2, 1]
    assert finite.period(ring(5, 1, 0)) == 5
    assert finite.spectral_gap(ring(6, 0.5, 0.5)) == 0
    assert finite.spectral_gap(ring(6, 0.5, 0.5), absolute=False) == pytest.approx(0.5)
    assert finite.asymptotic_variance(ring(5, 1, 0), range(5)) == pytest.approx(0, abs=1e-12)
    assert finite.period(finite.metropolis_matrix(np.ones(6), ring(6, 0.5, 0.5))) == 2


def test_one_state():
    assert (finite.period([[1]]), finite.spectral_gap([[1]]), finite.stationary([[1]])) == (1, 1, [1])
    assert finite.asymptotic_variance(finite.metropolis_matrix([2], [[1]]), [3]) == 0


def test_barriers_lose_no_digits():
    weights = np.array([1, 1e-40, 3, 1e-60, 2, 1e-50])
    chain = finite.metropolis_matrix(weights, ring(6, 0.3, 0.6))
    np.testing.assert_allclose(finite.stationary(chain), weights / 6, rtol=1e-12)
    one_way = [[1, 1e-30, 0], [0, 1, 2e-30], [4e-30, 0, 1]]
    np.testing.assert_allclose(finite.stationary(one_way), np.array([4, 2, 1]) / 7)
    np.testing.assert_allclose(
        finite.metropolis_matrix(np.log(weights) - 5000, ring(6, 0.3, 0.6), log=True).toarray(),
        chain.toarray(),
    )


@pytest.mark.parametrize(("size", "step"), [(20_001, 0.25), (2001, 0.5)])
def test_a_long_ring(size, step):
    second = 1 - 2 * step * (1 - np.cos(2 * np.pi / size))
    lowest = 1 - 2 * step * (1 + np.cos(np.pi / size))
    chain = ring(size, step, step)
    assert finite.spectral_gap(chain) == pytest.approx(1 - max(second, -lowest), rel=1e-5)
    wave = np.cos(2 * np.pi * np.arange(size) / size)
    assert finite.asymptotic_variance(chain, wave) == pytest.approx((1 + second) / (1 - second) / 2, rel=1e-5)


def test_a_hypercube():
    chain = hypercube(14)
    assert finite.spectral_gap(chain) == pytest.approx(1 / 14)
    assert finite.asymptotic_variance(chain, np.arange(2**14) % 2) == pytest.approx(27 / 4)
    assert finite.distance(chain, 1, 0) == pytest.approx(1 - 15 / 2**14)


def test_large_chains_that_are_not_reversible():
    size = 5000
    climb = 0.9 * sparse.eye_array(size, k=1).tolil()
    climb[:, 0] = 0.1
    climb[size - 1, 0] = 1
    np.testing.assert_allclose(finite.stationary(climb)[:200], 0.1 * 0.9 ** np.arange(200))
    rng, rows = np.random.default_rng(0), np.repeat(np.arange(size), 10)
    tangle = sparse.coo_array((np.full(len(rows), 0.1), (rows, rng.integers(size, size=len(rows)))))
    law = finite.stationary(tangle)
    np.testing.assert_allclose(law @ tangle, law, atol=1e-12)
    expected = 1 - abs(0.3 + 0.5 * np.exp(2j * np.pi / 700) + 0.2 * np.exp(-2j * np.pi / 700))
    assert finite.spectral_gap(ring(700, 0.5, 0.2)) == pytest.approx(expected)


def test_transition_counts_do_not_join_chains():
    assert finite.transition_counts([[0, 1, 1], [0, 1, 0]], 2).toarray().tolist() == [[0, 2], [1, 1]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: finite.metropolis_matrix([1, 2, 3], ring(3, 1, 0)), "cannot reach states 1, 2,"),
        (lambda: finite.metropolis_matrix([1, 0, 3, 0], ring(4, 0.5, 0.5)), "cannot reach state 2,"),
        (lambda: finite.stationary(np.eye(30)), "30 closed classes.* and 19 more"),
        (lambda: finite.period([[0.5, 0.1], [0.5, 0.9]]), "Row 0 .* 0.6.*transpose"),
        (lambda: finite.period([[1.5, -0.5], [0, 1]]), "-0.5 in row 0, column 1"),
        (lambda: finite.period([[np.nan, 1], [0, 1]]), "nan in row 0, column 0"),
        (lambda: finite.period([[0.5, 0.5]]), "square"),
        (lambda: finite.metropolis_matrix([1, -2], random_chain(2)), "State 1 has weight -2"),
        (lambda: finite.metropolis_matrix([0, 0], random_chain(2)), "positive weight"),
        (lambda: finite.metropolis_matrix([1], random_chain(2)), "2 states"),
        (lambda: finite.distance(random_chain(2), -1), "whole number"),
        (lambda: finite.distance(random_chain(2), 1, 2), "from 0 to 1"),
        (lambda: finite.distance(ring(10_000, 0.2, 0.2), 1), "Give a start"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
