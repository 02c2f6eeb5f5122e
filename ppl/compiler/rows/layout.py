"""Fewer rows, in a better order: identical rows become one with a weight, and groups become runs."""

from collections.abc import Callable

import numpy as np

from ppl.compiler.cost import operation_count
from ppl.compiler.rows.table import Groups, Table, group_by
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.node import Node, const
from ppl.expressions.graph.sums import WeightedTerm
from ppl.native.memory import Array

LOOKUP_COST = 48
"""Of one element's gather and scatter, in the units of `operation_count`."""


def distinct_rows(table: Table) -> Groups | None:
    """The identical rows, if merging them leaves at most four in five."""
    columns = [*table.data.values(), *(column for matrix in table.products.values() for column in matrix.T)]
    if any(node.op is ops.arctan2 for node in table.nodes):  # It tells -0.0 from 0.0, which compare as equal.
        columns += [np.signbit(column) for column in table.data.values()]
    # A few rows of a continuous column already differ, so the most telling columns go first.
    columns.sort(key=lambda column: -len(set(column[:64].tolist())))
    return group_by([*columns, *(key for _, key in table.lookups.values())], table.size, 0.8 * table.size)


def rearranged(terms: list[WeightedTerm]) -> list[WeightedTerm]:
    """Terms of one shape, with the same sum."""
    table = Table([term.values for term in terms])
    if not table.complete:
        return terms
    merged = distinct_rows(table)
    rows, weights = (merged.first, merged.sizes) if merged else (np.arange(table.size), np.ones(table.size))
    in_runs = _runs(table, rows, weights) if merged or all(map(table.is_gather, table.lookups)) else None
    if in_runs is None and merged is None:
        return terms
    at, weights = in_runs or (table.at(rows), weights)
    weight = const(weights, "float") if (weights != 1).any() else const(1.0)
    return [WeightedTerm(scale, ops.multiply(weight, at(values))) for scale, values in terms]


def _runs(table: Table, rows: Array, weights: Array) -> tuple[Callable[[Node], Node], Array] | None:
    """The rows as a grid whose columns each lie in one group, so that a column looks its group up once.

    A group's last column is filled up with a repeat of one of its rows, at weight zero.
    """
    chosen: list[Node] = []
    groups = None
    for leaf in sorted(table.lookups, key=lambda leaf: table.lookups[leaf].source.size):
        keys = [table.lookups[other].key[rows] for other in (*chosen, leaf)]
        if finer := group_by(keys, len(rows), len(rows) / (12 if chosen else 3)):
            chosen, groups = [*chosen, leaf], finer
    if groups is None:
        return None
    # The gradient costs about as much again as the value.
    per_row = (
        2
        * (operation_count(table.nodes, stop=ops.BOUNDARY) + sum(m.size for m in table.products.values()))
        / table.size
    )
    per_row += LOOKUP_COST * (len(table.lookups) - len(chosen))
    sizes = groups.sizes

    def cost(height: int) -> float:
        columns = max(np.ceil(sizes / height).sum(), 32)  # Fewer would leave vectors empty.
        return float(columns * (height * per_row + LOOKUP_COST * len(chosen)))

    height = min((1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64), key=cost)
    if height == 1:
        return None
    room = -(-sizes // height) * height
    order = np.argsort(groups.of_row, kind="stable")
    places = np.arange(len(rows)) + np.repeat(np.cumsum(room - sizes) - (room - sizes), sizes)
    grid: Array = np.repeat(rows[groups.first], room)
    padded: Array = np.zeros(room.sum())
    grid[places], padded[places] = rows[order], weights[order]
    grid, padded = grid.reshape(-1, height).T, padded.reshape(-1, height).T
    shape = (grid.size,) if table.products else grid.shape  # A matrix product runs over one axis.
    by_column, by_row = table.at(grid[0]), table.at(grid.reshape(shape))
    varying = table.depending_on(
        leaf for leaf in (*table.data, *table.products, *table.lookups) if leaf not in chosen
    )
    moved: dict[Node, Node] = {}

    def at(node: Node) -> Node:
        if node not in moved and node not in varying and node.shape:
            moved[node] = movement.reshape(movement.broadcast(by_column(node), grid.shape), shape)
        return moved.get(node) or by_row(node)

    for node in table.nodes:
        if node in varying:
            moved[node] = node.op.rebuild(node, [at(arg) for arg in node.args])
    return at, padded.reshape(shape)
