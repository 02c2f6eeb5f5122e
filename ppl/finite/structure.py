"""What the possible moves alone decide: irreducibility, the states that recur, and the period."""

import numpy as np

from ppl.finite.matrices import Matrix, entries, name_states, transition_matrix
from ppl.native.memory import Array


def is_irreducible(matrix: Matrix) -> bool:
    """Whether every state can reach every other under a transition `matrix`."""
    return not _classes(transition_matrix(matrix)).any()


def period(matrix: Matrix) -> int:
    """The greatest common divisor of the return times of a transition `matrix`'s recurrent states: 1 if aperiodic."""
    from scipy.sparse import csgraph

    chain, _ = recurrent_part(transition_matrix(matrix))
    depth = csgraph.dijkstra(chain, indices=0, unweighted=True).astype(int)
    rows, columns, _ = entries(chain)
    return int(np.gcd.reduce(depth[rows] + 1 - depth[columns]))


def recurrent_part(chain: Matrix) -> tuple[Matrix, Array]:
    """The chain on its one closed class, and that class's states. All others are left for good."""
    labels = _classes(chain)
    rows, columns, _ = entries(chain)
    closed = np.setdiff1d(labels, labels[rows[labels[rows] != labels[columns]]])
    states = np.flatnonzero(labels == closed[0])
    if len(closed) > 1:
        cut_off = np.flatnonzero(np.isin(labels, closed[1:]))
        raise ValueError(
            f"The chain is reducible, with {len(closed)} closed classes and so no unique stationary law: "
            f"from state {states[0]} it cannot reach {name_states(cut_off)}."
        )
    return (chain if len(states) == len(labels) else chain[states][:, states]), states


def _classes(chain: Matrix) -> Array:
    from scipy.sparse import csgraph

    return np.asarray(csgraph.connected_components(chain, connection="strong")[1])
