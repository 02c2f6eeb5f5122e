"""Sums over a field's sites and edges, from counts of its values."""

from collections.abc import Sequence

from ppl.expressions.node import Node
from ppl.plugin.space import Space


def tallied(space: Space, nodes: Sequence[Node]) -> list[Node]:
    return list(nodes)
