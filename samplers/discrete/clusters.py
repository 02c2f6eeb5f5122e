"""What the cluster moves share: the Ising model embedded in any pairwise form.

Take a reflection of the values, a -> (shift - a) mod q. Whether each site is reflected is a spin, and an
edge's four cases are exactly a coupling of two spins and a field on each. Bonds form where the coupling
favours moving together, whatever its sign; the fields and the site terms decide whether a cluster moves.
This is Wolff's embedding, with no symmetry assumed.
"""

from typing import Any

import numpy as np

from ppl.plugin import Pairwise, Stream, below, inline


def obstacle_to_clusters(form: Pairwise) -> str | None:
    if form.has_total:
        return "a term in its total ties every site to every other. Use 'gibbs', or 'swap' if it is fixed."
    if not np.isfinite(form.tables).all():
        return "some pairs of values are forbidden. Use 'gibbs'."
    return None


def require_clusters(form: Pairwise) -> None:
    if obstacle := obstacle_to_clusters(form):
        raise ValueError(obstacle)


@inline
def split(tables: Any, side: Any, a: Any, b: Any, mirror: Any) -> tuple[Any, Any]:
    """For an edge with values a and b, twice the cost of reflecting one end alone, and twice a's tilt.

    The tilt is what reflecting that end gains, apart from the cost.
    """
    neither, both = tables[side, a, b], tables[side, mirror[a], mirror[b]]
    own, other = tables[side, mirror[a], b], tables[side, a, mirror[b]]
    return (neither - own) + (both - other), (both - neither) + (own - other)


@inline
def choose_mirror(mirror: Any, rng: Stream) -> None:
    q = mirror.size
    shift = 1 if q == 2 else below(rng, q)
    for value in range(q):
        mirror[value] = (shift - value) % q


@inline
def choose_names(names: Any, rng: Stream) -> None:
    """A reflection, a rotation or an exchange of two values. Each is as likely as its inverse."""
    q = names.size
    kind = 0 if q == 2 else below(rng, 3)
    if kind == 0:
        choose_mirror(names, rng)
        return
    a, b = below(rng, q), below(rng, q)
    for value in range(q):
        names[value] = (value + a) % q if kind == 1 else b if value == a else a if value == b else value
