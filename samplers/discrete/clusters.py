"""What the cluster moves share: the Ising model embedded in any pairwise form.

Take a reflection of the values, a -> (shift - a) mod q. Whether each site is reflected is a spin, and an
edge's four cases are exactly a coupling of two spins and a field on each. Bonds form where the coupling
favours moving together, whatever its sign; the fields and the site terms decide whether a cluster moves.
This is Wolff's embedding, with no symmetry assumed.
"""

import numpy as np

from ppl.plugin import Array, Stream, below, inline
from ppl.samplers.discrete.moves import Structure, Unsuitable


def obstacle_to_clusters(block: Structure) -> str | None:
    if not block.is_pairwise:
        return "its log-density is not a sum over sites and pairs. Use 'gibbs'."
    if block.form.has_total:
        return "a term in its total ties every site to every other. Use 'gibbs', or 'swap' if it is fixed."
    if not np.isfinite(block.form.tables).all():
        return "some pairs of values are forbidden. Use 'gibbs'."
    return None


def require_clusters(block: Structure) -> None:
    if obstacle := obstacle_to_clusters(block):
        raise Unsuitable(obstacle)


@inline
def embed_edge(tables: Array, side: int, a: int, b: int, reflection: Array) -> tuple[float, float]:
    """An edge with values a and b as an Ising coupling and a field on a's spin, each times four.

    Reflecting a's end alone adds (field - coupling) / 2 of these results to the log-density.
    """
    neither, both = tables[side, a, b], tables[side, reflection[a], reflection[b]]
    own, other = tables[side, reflection[a], b], tables[side, a, reflection[b]]
    return (neither - own) + (both - other), (both - neither) + (own - other)


@inline
def choose_reflection(reflection: Array, q: int, rng: Stream) -> None:
    shift = 1 if q == 2 else below(rng, q)
    for value in range(q):
        reflection[value] = (shift - value) % q
