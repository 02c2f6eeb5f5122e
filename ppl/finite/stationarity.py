"""The stationary law of a chain, and detailed balance."""

import numpy as np
from numpy.typing import ArrayLike

from ppl.finite.equations import laplacian, solve, solve_singular
from ppl.finite.matrices import Matrix, entries, log_weights, reverse_entries, transition_matrix
from ppl.finite.structure import recurrent_part
from ppl.native.memory import Array

DENSE_STATES = 600
_BALANCE_TOLERANCE = 1e-9  # On the logarithm of the ratio of opposite flows.


def stationary(matrix: Matrix) -> Array:
    """The probabilities that a transition `matrix` preserves. It is an error if they are not unique."""
    chain = transition_matrix(matrix)
    part, states = recurrent_part(chain)
    if (logs := balancing_logs(part)) is not None:
        weights = np.exp(logs - logs.max())
    else:
        weights = _eliminate(part.toarray()) if len(states) <= DENSE_STATES else _solve_balance(part)
    result = np.zeros(chain.shape[0])
    result[states] = weights / weights.sum()
    return result


def is_reversible(matrix: Matrix, weights: ArrayLike | None = None) -> bool:
    """Whether a transition `matrix` has detailed balance, w[i] P[i, j] = w[j] P[j, i].

    w is `weights`, by default the stationary law.
    """
    chain = transition_matrix(matrix)
    if weights is None:
        return balancing_logs(recurrent_part(chain)[0]) is not None
    return _is_balanced(chain, log_weights(weights, chain.shape[0]))


def balancing_logs(chain: Matrix) -> Array | None:
    """The log weights for which an irreducible chain has detailed balance, if there are any.

    Ratios along a spanning tree fix them, with no cancellation however rarely the chain crosses a barrier.
    """
    from scipy.sparse import csgraph

    if not reverse_entries(chain).all():
        return None
    _, parents = csgraph.breadth_first_order(chain, 0)
    parents[0], states = 0, np.arange(len(parents))
    logs = np.zeros(len(parents))
    if len(parents) > 1:
        logs[1:] = np.log(chain[parents[1:], states[1:]]) - np.log(chain[states[1:], parents[1:]])
    while parents.any():  # Each pass doubles the length of the paths that have been summed.
        logs, parents = logs + logs[parents], parents[parents]
    return logs if _is_balanced(chain, logs) else None


def _is_balanced(chain: Matrix, logs: Array) -> bool:
    rows, columns, forward = entries(chain)
    with np.errstate(divide="ignore"):
        there, back = logs[rows] + np.log(forward), logs[columns] + np.log(reverse_entries(chain))
    return bool(np.allclose(there, back, rtol=1e-14, atol=_BALANCE_TOLERANCE))


def _eliminate(chain: Array) -> Array:
    """Grassmann, Taksar and Heyman's elimination (1985). It never subtracts, so it loses no digits."""
    for last in range(len(chain) - 1, 0, -1):
        chain[:last, last] /= chain[last, :last].sum()
        chain[:last, :last] += np.outer(chain[:last, last], chain[last, :last])
    weights = np.ones(len(chain))
    for state in range(1, len(chain)):
        weights[state] = weights[:state] @ chain[:state, state]
        weights[: state + 1] /= max(1.0, weights[state])
    return weights


def _solve_balance(chain: Matrix) -> Array:
    from scipy import sparse

    flows, size = laplacian(chain).T.tocsr(), chain.shape[0]
    # Weights are found relative to one state's, which must not be tiny: take the state in which the chain
    # spends most of its first 10,000 steps.
    pinned = int(np.argmax(solve(flows + 1e-4 * sparse.eye_array(size), np.ones(size))))
    weights = solve_singular(flows, -flows[:, [pinned]].toarray().ravel(), pinned)
    weights[pinned] = 1.0
    return np.maximum(weights, 0.0)
