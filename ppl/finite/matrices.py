"""Checking transition matrices, and building the one of Metropolis and Hastings."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ppl.native.memory import Array

Matrix = Any  # Dense or sparse on the way in, a scipy.sparse.csr_array on the way out.
_ROW_TOLERANCE = 1e-6  # Lets single precision through.


def transition_matrix(matrix: Matrix) -> Matrix:
    """A checked copy of a `matrix` whose rows sum to 1, as a `csr_array` with no stored zeros."""
    from scipy import sparse

    matrix = matrix if sparse.issparse(matrix) else np.asarray(matrix, float)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise ValueError(f"A transition matrix must be square and not empty; its shape is {matrix.shape}.")
    result = sparse.csr_array(matrix, dtype=float, copy=True)
    result.sum_duplicates()
    result.eliminate_zeros()
    rows, columns, probabilities = entries(result)
    for bad in np.flatnonzero(~((probabilities > 0) & np.isfinite(probabilities)))[:1]:
        raise ValueError(
            f"The transition matrix has {probabilities[bad]} in row {rows[bad]}, column {columns[bad]}, "
            "which is not a probability."
        )
    sums = result.sum(axis=1)
    for bad in np.flatnonzero(abs(sums - 1) > _ROW_TOLERANCE)[:1]:
        hint = " Its columns do: transpose it." if np.allclose(result.sum(axis=0), 1) else ""
        raise ValueError(f"Row {bad} of the transition matrix sums to {sums[bad]:.9g}, not to 1.{hint}")
    result.data /= sums[rows]
    return result


def metropolis_matrix(weights: ArrayLike, proposal: Matrix, *, log: bool = False) -> Matrix:
    """The transition matrix of Metropolis-Hastings, for a target in proportion to `weights` w and a `proposal` Q.

    A move from i to j is proposed with probability Q[i, j] and accepted with min(1, w[j] Q[j, i] / w[i] Q[i, j]).
    With `log`, the weights are logarithms. A state of weight zero accepts any move. It is an error if the
    chain cannot reach every state of positive weight from every other.
    """
    from scipy import sparse

    proposal = transition_matrix(proposal)
    logs = log_weights(weights, proposal.shape[0], log=log)
    require_connected(proposal, logs > -np.inf)
    rows, columns, forward = entries(proposal)
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = logs[columns] - logs[rows] + np.log(reverse_entries(proposal) / forward)
    ratio[np.isneginf(logs[rows])] = 0.0
    ratio = np.minimum(ratio, 0.0)
    accepted, rejected = forward * np.exp(ratio), -forward * np.expm1(ratio)
    places = np.tile(rows, 2), np.concatenate([columns, rows])
    result = sparse.csr_array((np.concatenate([accepted, rejected]), places), proposal.shape)
    result.eliminate_zeros()
    return result


def require_connected(proposal: Matrix, positive: Array, first: int = 0) -> None:
    """Refuse a proposal whose two-way moves do not join all positive states. Row 0 is state `first`."""
    from scipy.sparse import csgraph

    states = np.flatnonzero(positive)
    moves = (proposal > 0)[states][:, states]
    _, labels = csgraph.connected_components(moves.multiply(moves.T), directed=False)
    if labels.any():
        raise ValueError(
            f"The chain is reducible: from state {first + states[0]} it cannot reach "
            f"{name_states(first + states[labels != labels[0]])}, of positive weight. A move is accepted "
            "only if the proposal can also reverse it, and never into a state of weight zero. Add moves in "
            "both directions that join these states to the rest."
        )


def transition_counts(draws: ArrayLike, states: int) -> Matrix:
    """How often each state, from 0 to `states` - 1, followed each other in `draws` (chain, draw), as a `csr_array`."""
    from scipy import sparse

    path = np.atleast_2d(np.asarray(draws))
    if path.ndim != 2 or not np.isin(path, np.arange(states)).all():
        raise ValueError(f"The draws must have shape (chain, draw) and be states from 0 to {states - 1}.")
    before, after = path[:, :-1].astype(int).ravel(), path[:, 1:].astype(int).ravel()
    return sparse.csr_array((np.ones(len(before), int), (before, after)), (states, states))


def log_weights(weights: ArrayLike, states: int, *, log: bool = False) -> Array:
    """The checked logarithms of one weight for each state."""
    given = per_state(weights, states, "weights")
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = given if log else np.log(given)
    for bad in np.flatnonzero(~(logs < np.inf))[:1]:
        raise ValueError(f"State {bad} has {'log ' * log}weight {given[bad]}, which no probability can be.")
    if np.isneginf(logs).all():
        raise ValueError("At least one state needs a positive weight.")
    return logs


def law(weights: ArrayLike, states: int) -> Array:
    """Checked weights, scaled to sum to 1."""
    logs = log_weights(weights, states)
    scaled = np.exp(logs - logs.max())
    return np.asarray(scaled / scaled.sum())


def per_state(values: ArrayLike, states: int, what: str) -> Array:
    array = np.asarray(values, float)
    if array.shape != (states,):
        raise ValueError(f"The matrix has {states} states, but the {what} have shape {array.shape}.")
    return array


def entries(matrix: Matrix) -> tuple[Array, Array, Array]:
    """The row, column and value of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr)), matrix.indices, matrix.data


def reverse_entries(matrix: Matrix) -> Array:
    """For each stored entry (i, j), the value at (j, i)."""
    rows, columns, _ = entries(matrix)
    return np.asarray(matrix[columns, rows]).ravel()


def name_states(states: Array) -> str:
    more = f" and {len(states) - 10} more" if len(states) > 10 else ""
    return f"state{'s' * (len(states) > 1)} {', '.join(map(str, states[:10]))}{more}"
