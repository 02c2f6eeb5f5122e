"""How fast a chain forgets its start, and how precise its averages are."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ppl.finite.equations import has_small_bandwidth, laplacian, solve_singular
from ppl.finite.matrices import Matrix, law, per_state, transition_matrix
from ppl.finite.stationarity import DENSE_STATES, balancing_logs, stationary
from ppl.finite.structure import period, recurrent_part
from ppl.native.memory import Array

_MAX_DENSE_STATES = 3000


def spectral_gap(matrix: Matrix, *, absolute: bool = True) -> float:
    """1 less the second largest modulus of an eigenvalue of a transition `matrix`, over the recurrent states.

    The distance from the target shrinks by about this share at each step, so it is 0 for a periodic chain.
    Without `absolute`, the second largest real part is used. The absolute error is about 1e-14.
    """
    chain, states = recurrent_part(transition_matrix(matrix))
    if len(states) == 1:
        return 1.0
    if absolute and period(chain) > 1:
        return 0.0
    if balancing_logs(chain) is not None:
        # Similar to the chain, and symmetric: its eigenvalues are real and well conditioned.
        values = _symmetric_extremes(chain.sqrt().multiply(chain.T.sqrt()).tocsr(), absolute)
    elif len(states) <= DENSE_STATES:
        values = np.linalg.eigvals(chain.toarray())
    else:
        values = _general_extremes(chain, absolute)
    others = np.delete(values, np.argmin(abs(values - 1)))
    return max(0.0, 1 - float(np.max(abs(others) if absolute else others.real)))


def _symmetric_extremes(matrix: Matrix, lowest: bool) -> Array:
    """The two largest eigenvalues at least, and the smallest if asked."""
    from scipy.sparse import linalg

    if matrix.shape[0] <= DENSE_STATES:
        return np.linalg.eigvalsh(matrix.toarray())
    banded = has_small_bandwidth(matrix)
    ends: list[Array] = []
    for count, sign, which in [(2, 1, "LA"), (1, -1, "SA")][: 1 + lowest]:
        # Gershgorin: an eigenvalue below -λ₂ needs a state whose holding probability is below (1 - λ₂) / 2.
        if ends and 1 - 2 * matrix.diagonal().min() <= ends[0].min():
            break
        # A banded chain's eigenvalues crowd at the ends, and inversion spreads them out.
        method = {"sigma": sign * (1 + 1e-12)} if banded else {"which": which}
        ends.append(linalg.eigsh(matrix, count, v0=_start(matrix), return_eigenvectors=False, **method))
    return np.concatenate(ends)


def _general_extremes(chain: Matrix, absolute: bool) -> Array:
    from scipy.sparse import linalg

    try:
        which = "LM" if absolute else "LR"
        return np.asarray(linalg.eigs(chain, 5, which=which, v0=_start(chain), ncv=60, maxiter=200)[0])
    except linalg.ArpackNoConvergence:
        if chain.shape[0] > _MAX_DENSE_STATES:
            raise ValueError(
                f"The spectral gap of a chain that is neither reversible nor fast to mix is limited to "
                f"{_MAX_DENSE_STATES} states; this one has {chain.shape[0]}. Use finite.distance."
            ) from None
        return np.asarray(np.linalg.eigvals(chain.toarray()))


def _start(matrix: Matrix) -> Array:
    return np.asarray(np.random.default_rng(0).normal(size=matrix.shape[0]))


def distance(
    matrix: Matrix, steps: ArrayLike, start: ArrayLike | None = None, *, target: ArrayLike | None = None
) -> Any:
    """The total variation distance from the target after some `steps` of a transition `matrix`, or each of several.

    `start` is a state or a law; by default, whichever state is worst at each step. `target` holds weights,
    and is by default the stationary law.
    """
    chain, counts = transition_matrix(matrix), np.asarray(steps)
    size = chain.shape[0]
    if counts.dtype.kind not in "iu" or (counts < 0).any():
        raise ValueError(f"The number of steps must be a whole number, 0 or more; got {steps!r}.")
    laws = _first_laws(start, size)
    goal = stationary(chain) if target is None else law(target, size)
    stops, places = np.unique(counts, return_inverse=True)
    found = np.empty(len(stops))
    for index, count in enumerate(np.diff(stops.astype(int), prepend=0)):
        laws = _advance(laws, chain, int(count))
        found[index] = abs(laws - goal).sum(axis=1).max() / 2
    return found[places].reshape(counts.shape)[()]


def _first_laws(start: ArrayLike | None, size: int) -> Array:
    if start is None:
        if size > _MAX_DENSE_STATES:
            raise ValueError(
                f"The worst start is found for up to {_MAX_DENSE_STATES} states, not {size}. Give a start."
            )
        return np.eye(size)
    if np.ndim(start):
        return law(start, size)[None]
    chosen = np.arange(size) == start
    if not chosen.any():
        raise ValueError(f"The start must be a state from 0 to {size - 1}, or a law; got {start!r}.")
    return np.asarray(chosen[None], float)


def _advance(laws: Array, chain: Matrix, count: int) -> Array:
    """Step by step, or by squaring where that takes fewer operations."""
    size = chain.shape[0]
    if (
        size > _MAX_DENSE_STATES
        or count * (len(laws) * chain.nnz + 10_000) < count.bit_length() * size**3 / 20
    ):
        backward, columns = chain.T.tocsr(), laws.T
        for _ in range(count):
            columns = backward @ columns
        return columns.T
    power = chain.toarray()
    while count:
        laws = laws @ power if count % 2 else laws
        power, count = power @ power, count // 2
        power /= power.sum(axis=1, keepdims=True)  # Else rounding doubles with each squaring.
    return laws


def asymptotic_variance(matrix: Matrix, values: ArrayLike) -> float:
    """The limit of n times the variance of the average of `values[state]` over n steps of a transition `matrix`.

    Its ratio to the variance under the target is the autocorrelation time.
    """
    chain = transition_matrix(matrix)
    given = per_state(values, chain.shape[0], "values")
    for bad in np.flatnonzero(~np.isfinite(given))[:1]:
        raise ValueError(f"The value of state {bad} is {given[bad]}; it must be finite.")
    chain, states = recurrent_part(chain)
    weights = stationary(chain)
    centred = given[states] - weights @ given[states]
    # Poisson's equation: the sum of all future deviations from each state, up to a constant.
    future = solve_singular(laplacian(chain), centred, int(np.argmax(weights)))
    return max(0.0, float(weights @ (centred * (2 * future - centred))))
