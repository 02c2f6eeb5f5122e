"""Rewrites of a sum over many rows of data. Each keeps its value, up to rounding, and lowers its cost."""

from collections import defaultdict
from collections.abc import Iterable

from ppl.compiler.rolling import rolled_pieces, warn_of_long_recurrence
from ppl.compiler.rows.layout import rearranged
from ppl.compiler.rows.statistics import sufficient
from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Matrix
from ppl.expressions.graph.node import walk
from ppl.expressions.graph.sums import Piece

FEWEST_ROWS = 16


def reduced(pieces: Iterable[Piece]) -> list[Piece]:
    """Pieces with the same sum, by sufficient statistics, merged rows and rows laid out by group."""
    done: list[Piece] = []
    tables: dict[object, list[Piece]] = defaultdict(list)
    pieces = rolled_pieces(pieces)
    warn_of_long_recurrence(piece.values for piece in pieces)
    for piece in pieces:
        if piece.values.size < FEWEST_ROWS or piece.values.constant:
            done.append(piece)
        elif (parts := sufficient(piece)) != [piece]:
            done += parts
        else:
            tables[piece.values.shape, _uses_data(piece)].append(piece)
    return done + [piece for alike in tables.values() for piece in rearranged(alike)]


def _uses_data(piece: Piece) -> bool:
    """A piece that uses only its groups' parameters merges into one row a group, whatever the others do."""
    leaves = [piece.values, *(arg for node in walk([piece.values], ops.BOUNDARY) for arg in node.args)]
    return any(
        leaf.shape and (leaf.constant or isinstance(getattr(leaf.op, "placement", None), Matrix))
        for leaf in leaves
    )
