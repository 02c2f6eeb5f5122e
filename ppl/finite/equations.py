"""Linear equations in I - P, by a method that suits the shape of the chain's graph."""

import numpy as np

from ppl.finite.matrices import Matrix, entries
from ppl.native.memory import Array

_SMALL_BANDWIDTH = 1500


def laplacian(chain: Matrix) -> Matrix:
    """I - P, with a diagonal summed from the moves: 1 - P[i, i] would round a rare escape to zero."""
    from scipy import sparse

    moves = chain - sparse.diags_array(chain.diagonal())
    return sparse.csr_array(sparse.diags_array(moves.sum(axis=1)) - moves)


def has_small_bandwidth(matrix: Matrix) -> bool:
    """Whether the graph has narrow cuts, as paths and grids do.

    Such a matrix factorises with little fill. One without them, such as a hypercube's, would fill the
    memory, but its chain tends to mix fast, so that Krylov methods converge.
    """
    from scipy.sparse import csgraph

    links = (abs(matrix) + abs(matrix.T)).tocsr()
    ordinary = np.diff(links.indptr) <= _SMALL_BANDWIDTH  # A hub adds only its own row to the factors.
    if (~ordinary).sum() > _SMALL_BANDWIDTH or not ordinary.any():
        return False
    links = links[ordinary][:, ordinary]
    place = np.argsort(csgraph.reverse_cuthill_mckee(links, symmetric_mode=True))
    rows, columns, _ = entries(links)
    return bool(np.max(place[rows] - place[columns], initial=0) <= _SMALL_BANDWIDTH)


def solve(matrix: Matrix, right: Array) -> Array:
    from scipy import sparse
    from scipy.sparse import linalg

    if has_small_bandwidth(matrix):
        return np.asarray(linalg.spsolve(matrix.tocsc(), right))
    scaling = sparse.diags_array(1 / matrix.diagonal())
    solution, _ = linalg.gcrotmk(matrix, right, rtol=1e-11, M=scaling, maxiter=200)
    if not np.linalg.norm(matrix @ solution - right) <= 1e-8 * np.linalg.norm(right):
        raise ValueError("The chain is too large to factorise, and mixes too slowly to solve by iteration.")
    return np.asarray(solution)


def solve_singular(matrix: Matrix, right: Array, pinned: int) -> Array:
    """The solution that is zero at one state, of consistent equations that leave one degree of freedom."""
    others = np.arange(len(right)) != pinned
    solution = np.zeros(len(right))
    if others.any():
        solution[others] = solve(matrix[others][:, others], right[others])
    return solution
