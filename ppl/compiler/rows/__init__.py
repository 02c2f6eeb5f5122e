"""Rewrites of a sum over many rows of data. Each keeps its value, up to rounding, and lowers its cost."""

from collections import defaultdict
from collections.abc import Iterable

from ppl.compiler.rolling import rolled_terms, warn_of_long_recurrence
from ppl.compiler.rows.layout import rearranged
from ppl.compiler.rows.respelling import (
    matrix_product,
    one_branch,
    only_what_is_read,
    respelt,
    sparse_product,
)
from ppl.compiler.rows.statistics import sufficient
from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Matrix
from ppl.expressions.graph.node import walk
from ppl.expressions.graph.sums import WeightedTerm

FEWEST_ROWS = 16


def reduced(terms: Iterable[WeightedTerm]) -> list[WeightedTerm]:
    """Terms with the same sum, by sufficient statistics, merged rows and rows laid out by group."""
    done: list[WeightedTerm] = []
    by_row: list[WeightedTerm] = []
    terms = respelt(only_what_is_read(rolled_terms(terms)), matrix_product, one_branch)
    warn_of_long_recurrence(term.values for term in terms)
    for term in terms:
        if term.values.size < FEWEST_ROWS or term.values.constant:
            done.append(term)
        elif (parts := sufficient(term)) != [term]:
            done += parts
        else:
            by_row.append(term)
    tables: dict[object, list[WeightedTerm]] = defaultdict(list)
    # Products are made sparse only now, since a dense one may have sufficient statistics.
    for term in respelt(by_row, sparse_product):
        tables[term.values.shape, _uses_data(term)].append(term)
    return done + [term for alike in tables.values() for term in rearranged(alike)]


def _uses_data(term: WeightedTerm) -> bool:
    """A term that uses only its groups' parameters merges into one row a group, whatever the others do."""
    leaves = [term.values, *(arg for node in walk([term.values], ops.BOUNDARY) for arg in node.args)]
    return any(
        leaf.shape and (leaf.constant or isinstance(getattr(leaf.op, "placement", None), Matrix))
        for leaf in leaves
    )
