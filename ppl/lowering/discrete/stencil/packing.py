"""Joining layers that reach different sites, as the terms on the sublattices of a gauge theory do.

Every layer is computed at every site, so a sweep's cost follows their number.
"""

from dataclasses import replace

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.graph.node import const, value_of
from ppl.lowering.discrete.stencil.blocks import MOST_LOADS, in_blocks
from ppl.lowering.discrete.stencil.layers import Layer, Stencil
from ppl.native.memory import Array

SHORT_TABLE = 16
"""Rows that one shuffle looks up. Joining never makes a table grow beyond that."""


def pack(stencil: Stencil) -> None:
    """Join each layer to the first that has room for it."""
    packed: list[tuple[Layer, Array | None]] = []
    for layer in stencil.layers:
        own = _reached(stencil, layer)
        for k, (other, taken) in enumerate(packed):
            if own is None or taken is None or (own[:4096] & taken[:4096]).any() or (own & taken).any():
                continue
            if both := _joined(stencil, other, layer, taken):
                packed[k] = both, own | taken
                break
        else:
            packed.append((layer, own))
    if len(packed) == len(stencil.layers):
        return
    neighbours, classes = stencil.neighbours, stencil.classes
    stencil.neighbours, stencil.classes = [], []  # Only those that are still in use return.
    stencil.layers = [
        replace(
            layer,
            neighbours=tuple(stencil.neighbour_number(*neighbours[k]) for k in layer.neighbours),
            classes=None if layer.classes is None else stencil.classes_number(classes[layer.classes]),
        )
        for layer, _ in packed
    ]


def _reached(stencil: Stencil, layer: Layer) -> Array | None:
    """The sites to which a layer adds, or gives a neighbour. None if it cannot be joined."""
    if layer.by_element or not layer.table.constant:
        return None
    if layer.weights and layer.elements is not None:
        return np.asarray(layer.elements < layer.weights.size - 1)
    if layer.classes is None:
        return None
    reached = np.zeros(stencil.n, bool)
    for row in np.flatnonzero(value_of(layer.table).any((1, 2))).tolist():
        reached |= stencil.classes[layer.classes] == row
    for k in layer.neighbours:
        reached |= stencil.neighbours[k].links > 0
    return reached


def _joined(stencil: Stencil, a: Layer, b: Layer, in_a: Array) -> Layer | None:
    """One layer that is `a` at some sites and `b` at the rest. None if they differ in form, or it would be slow."""
    forms = [
        (own.total, own.scale, not own.weights, [stencil.neighbours[k].field for k in own.neighbours])
        for own in (a, b)
    ]
    if forms[0] != forms[1]:
        return None
    table, rows = np.unique(
        np.concatenate([value_of(a.table), value_of(b.table)]), axis=0, return_inverse=True
    )
    first, second = (0 if own.classes is None else stencil.classes[own.classes] for own in (a, b))
    rows = rows.ravel()
    used, classes = np.unique(
        np.where(in_a, rows[first], rows[a.table.shape[0] :][second]), return_inverse=True
    )
    if len(used) * table.shape[1] > max(a.size, b.size, SHORT_TABLE):
        return None
    pairs = [(stencil.neighbours[j], stencil.neighbours[k]) for j, k in zip(a.neighbours, b.neighbours)]
    neighbours = [(one.field, one.links + other.links) for one, other in pairs]
    if any(
        np.count_nonzero(np.diff(np.sort(in_blocks(links))), 1).max() >= MOST_LOADS for _, links in neighbours
    ):
        return None
    if a.weights and b.weights and b.elements is not None:
        elements = np.where(in_a, a.elements, b.elements + np.int32(a.weights.size))  # type: ignore[arg-type]
        a = replace(a, elements=elements, weights=movement.concatenate([a.weights, b.weights]))
    return replace(
        a,
        table=const(table[used]),
        neighbours=tuple(stencil.neighbour_number(*neighbour) for neighbour in neighbours),
        classes=stencil.classes_number(classes.astype(np.uint8)) if len(used) > 1 else None,
    )
