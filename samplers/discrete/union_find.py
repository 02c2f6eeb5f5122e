"""A union-find forest, held as the parent of each site."""

from ppl.plugin import Array, inline


@inline
def _find(parents: Array, site: int) -> int:
    root: int = parents[parents[parents[site]]]  # Nearly always far enough, so the loop is well predicted.
    while parents[root] != root:
        parents[root] = parents[parents[root]]
        root = parents[root]
    return root


@inline
def union(parents: Array, u: int, v: int) -> None:
    """Merge two sites' clusters. A parent never comes after its child."""
    first, second = _find(parents, u), _find(parents, v)
    parents[max(first, second)] = parents[u] = parents[v] = min(first, second)


@inline
def gather(parents: Array, amounts: Array) -> None:
    """Add up each cluster's amounts at its root."""
    for i in range(parents.size - 1, 0, -1):
        if parents[i] != i:
            amounts[parents[i]] += amounts[i]
