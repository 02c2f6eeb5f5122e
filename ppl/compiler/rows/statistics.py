"""Sufficient statistics: sums of linear and squared linear terms, at a cost that does not grow with the rows.

A row is linear if it is a sum of data times factors, where a factor is the same for all rows, or for all
rows of a group. Squares are reduced by orthogonal steps on the data, which centre them. Raw moments would cancel.
"""

import functools
from typing import Any, TypeAlias

import numpy as np

from ppl.compiler.rows.table import Table, group_by
from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.movement import Read
from ppl.expressions.graph.node import Node, const, value_of
from ppl.expressions.graph.sums import LARGEST_HOISTED, WeightedTerm
from ppl.expressions.numpy_api.products import matmul
from ppl.expressions.numpy_api.reductions import SHORT_AXIS
from ppl.native.memory import Array

Term: TypeAlias = tuple[Node, Node | None]  # A factor, and a matrix product that it multiplies, if any.
Linear: TypeAlias = dict[Term, Any]  # The data of each term: a column, or a number.

ONE = const(1.0)
MOST_GROUP_TERMS = 8
CHUNK = 1 << 16  # Numbers of a design matrix that are held at once.


def sufficient(weighted: WeightedTerm) -> list[WeightedTerm]:
    """The term over its statistics, if it has any that are fewer than its rows."""
    squared = weighted.values.op is ops.square
    root = weighted.values.args[0] if squared else weighted.values
    table = Table([root])
    with np.errstate(all="ignore"):
        linear = _linear(table, root) if table.complete else None
    if linear is None or not all(np.isfinite(column).all() for column in linear.values()):
        return [weighted]
    parts = _squares(table, linear) if squared else _sum(table, linear)
    return [weighted] if parts is None else [WeightedTerm(weighted.scale, part) for part in parts]


def linear_by_group(values: Node, groups: Array, count: int) -> Node | None:
    """The sum of each of `count` groups of rows from its statistics, if the rows are linear. Group -1 is left out."""
    table, rows = Table([values]), np.flatnonzero(groups >= 0)
    if not table.complete or table.products:
        return None
    first = np.full(count, rows[0])
    first[groups[rows]] = rows
    if any((key[rows] != key[first[groups[rows]]]).any() for _, key in table.lookups.values()):
        return None
    with np.errstate(all="ignore"):
        linear = _linear(table, values, branches=True)
    if linear is None:
        return None
    at_groups, parts = table.at(first), []
    for (factor, _), data in linear.items():
        column = np.broadcast_to(data, table.size)[rows]
        if not np.abs(column).sum() <= max(LARGEST_HOISTED, 100 * table.size):
            return None
        parts.append(ops.strong_multiply(const(np.bincount(groups[rows], column, count)), at_groups(factor)))
    return functools.reduce(ops.add, parts)


def _linear(table: Table, root: Node, branches: bool = False) -> Linear | None:
    """With `branches`, a `where` on data is linear too. A factor may then be infinite where its data are zero."""
    varying = table.depending_on([*table.data, *table.products])
    forms: dict[Node, Linear | None] = {}

    def form(node: Node) -> Linear | None:
        if node.constant:
            return {(ONE, None): table.data[node] if node.shape else float(value_of(node))}
        if node in table.products:
            return {(ONE, node): 1.0}
        return forms[node] if node in varying else {(node, None): 1.0}

    for node in table.nodes:
        if node in varying:
            args = [known for arg in node.args if (known := form(arg)) is not None]
            if branches and node.op is ops.where and node.args[0] in table.data and len(args) == 3:
                taken = table.data[node.args[0]] != 0
                sides = zip((taken, ~taken), args[1:])
                forms[node] = _combine(ops.add, [{t: np.where(c, x[t], 0) for t in x} for c, x in sides])
            else:
                forms[node] = _combine(node.op, args) if len(args) == len(node.args) else None
            if forms[node] is None:
                return None
    return form(root)


def _combine(op: object, args: list[Linear]) -> Linear | None:
    if op in (ops.to_float, ops.negative):
        return args[0] if op is ops.to_float else {term: -data for term, data in args[0].items()}
    if op in (ops.add, ops.subtract):
        result = dict(args[0])
        for term, data in args[1].items():
            signed = data if op is ops.add else -data
            result[term] = result[term] + signed if term in result else signed
        return result
    if op in (ops.multiply, ops.strong_multiply, ops.divide):
        for whole, single in (args, args[::-1])[: 1 if op is ops.divide else 2]:
            (factor, product), data = next(iter(single.items()))
            if len(single) == 1 and product is None:
                on_nodes, on_data = (
                    (ops.divide, np.divide) if op is ops.divide else (ops.multiply, np.multiply)
                )
                result = {(on_nodes(f, factor), p): on_data(d, data) for (f, p), d in whole.items()}
                return result if len(result) == len(whole) else None
    return None


def _vector(product: Node) -> Node:
    assert isinstance(product.op, Read)
    shape = product.args[1].shape[1:]
    return movement.read(product.args[0], movement.contiguous(shape, product.op.placement.offset), shape)


def _sum(table: Table, linear: Linear) -> list[Node] | None:
    parts = []
    for (factor, product), data in linear.items():
        column = np.broadcast_to(data, table.size)
        # Terms this large cancel against others row by row, and would lose their digits apart.
        if np.abs(column).sum() > max(LARGEST_HOISTED, 100 * table.size):
            return None
        if factor in table.lookups and product is None:
            source, key = table.lookups[factor]
            parts.append(
                ops.strong_multiply(
                    const(np.bincount(key, column, source.size).reshape(source.shape)), source
                )
            )
        elif factor.shape:
            return None
        elif product is None:
            parts.append(ops.strong_multiply(column.sum(), factor))
        else:
            parts.append(
                ops.multiply(factor, ops.multiply(const(column @ table.products[product]), _vector(product)))
            )
    return parts


def _squares(table: Table, linear: Linear) -> list[Node] | None:
    grouped = [term for term in linear if term[0].shape]
    shared = sorted((term for term in linear if not term[0].shape), key=lambda term: term == (ONE, None))
    width = sum(1 if product is None else table.products[product].shape[1] for _, product in shared)
    if len(grouped) > MOST_GROUP_TERMS or any(product for _, product in grouped) or 1.5 * width > table.size:
        return None
    groups = group_by(
        (key for _, key in table.lookups.values()), table.size, table.size / max(1, 1.5 * len(grouped))
    )
    if groups is None:
        return None

    def design(rows: slice) -> Array:
        columns = [(np.broadcast_to(linear[term], table.size)[rows, None], term[1]) for term in shared]
        blocks = [
            column if product is None else column * table.products[product][rows]
            for column, product in columns
        ]
        return np.hstack([np.zeros((len(groups.of_row[rows]), 0)), *blocks])

    step = max(CHUNK // max(1, width), 4 * width)
    chunks = [slice(start, start + step) for start in range(0, table.size, step)]
    factors = [f if product is None else ops.multiply(f, _vector(product)) for f, product in shared]
    at_groups, parts = table.at(groups.first), []

    # Gram-Schmidt within each group: its own columns leave one row each, and come out of all later columns.
    own = [np.broadcast_to(linear[term], table.size) for term in grouped]
    removed: list[tuple[Array, Array]] = []

    def remainder(rows: slice) -> Array:
        block = design(rows)
        for column, slopes in removed:
            block -= column[rows, None] * slopes[groups.of_row[rows]]
        return block

    for j, term in enumerate(grouped):
        norms = np.bincount(groups.of_row, own[j] ** 2)
        weights = own[j] / np.where(norms > 0, norms, 1)[groups.of_row]
        row = [at_groups(term[0])]
        for k in range(j + 1, len(grouped)):
            slope = np.bincount(groups.of_row, weights * own[k])
            own[k] = own[k] - own[j] * slope[groups.of_row]
            row.append(ops.multiply(const(slope), at_groups(grouped[k][0])))
        slopes = np.zeros((len(norms), width))
        removed.append((own[j], slopes))
        for _ in range(2):  # The second pass removes the rounding error of the first one's long sums.
            change = np.zeros_like(slopes)
            for rows in chunks:
                np.add.at(change, groups.of_row[rows], weights[rows, None] * remainder(rows))
            slopes += change
        residual = functools.reduce(ops.add, [*row, *_times(slopes, factors)])
        parts.append(ops.multiply(const(norms), ops.square(residual)))

    triangle = np.zeros((0, width))
    if width:
        for rows in chunks:
            triangle = np.linalg.qr(np.vstack([triangle, remainder(rows)]), mode="r")
    if width > SHORT_AXIS:
        return [*parts, ops.square(functools.reduce(ops.add, _times(triangle, factors)))]
    singles = [movement.read(f, movement.Strided(k, ()), ()) for f in factors for k in range(f.size)]
    sums = [
        functools.reduce(ops.add, map(ops.multiply, row[j:], singles[j:])) for j, row in enumerate(triangle)
    ]
    return [*parts, *map(ops.square, sums)]


def _times(matrix: Array, factors: list[Node]) -> list[Node]:
    """Arrays that add up to the matrix times all the factors' elements."""
    if sum(not factor.shape for factor in factors) > SHORT_AXIS:
        factors = [movement.concatenate([movement.ravel(factor) for factor in factors])]
    blocks = np.split(matrix, np.cumsum([factor.size for factor in factors])[:-1], axis=1)
    return [
        matmul(block, f).node if f.shape else ops.multiply(const(block[:, 0]), f)
        for block, f in zip(blocks, factors)
    ]
