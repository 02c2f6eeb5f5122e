"""The layers' current numbers in kernels: a site's exact law, and the tables that the vector code reads."""

import math
from typing import Any

import numpy as np

from ppl.lowering.discrete.stencil.blocks import LANES
from ppl.lowering.discrete.stencil.weights import EXP2_ERROR
from ppl.native.jit import entry, inline, jit
from ppl.native.memory import Array, pointer
from ppl.native.record import Workspace

FURTHER_BITS = 53
"""Those of a cumulative probability that follow the 8 of its threshold."""
CERTAIN = 2 ** (8 + FURTHER_BITS) - 1


class LayerState(Workspace):
    """The arrays of a `Layer`. One that it does not have is empty."""

    scale: Array
    table: Array
    weights: Array
    elements: Array
    classes: Array
    by_element: bool
    neighbours: Array  # Rows: the addresses of the field and of the links, and the number of values.
    changes: bool  # Whether the table or the weights follow other blocks.
    # The rest are for `Weights`.
    cases: Array  # Those that have odds.
    lane_elements: Array
    odds: Array
    lane_weights: Array
    largest: Array  # One number: a bound on the size of a weight times finite log-odds.


class Tables(Workspace):
    layers: list[LayerState]
    offsets: Array
    laziness: float
    # These five are for `Thresholds`, which has the meanings of the first four.
    examples: Array
    places: Array
    step: int
    thresholds: Array
    cumulative: Array  # (case, value): the probabilities, as whole numbers up to CERTAIN.
    numbers: Array  # For `Weights`.


@inline
def _add_row(logs: Array, layer: LayerState, row: Any, case: Any, weight: float) -> None:
    for value in range(logs.size if layer.scale[0] != 0 else 0):
        term = layer.scale[0] * (weight * layer.table[row, case, value])
        logs[value] += term if term < math.inf else -math.inf


@jit
def _cumulate(logs: Array, own: int, laziness: float, out: Array) -> None:
    """The cumulative probabilities of a site's next code, from the log-density at each."""
    q, top, total = logs.size, logs[0], 0.0
    for value in range(q):
        top = max(top, logs[value])
    level = logs[own] if laziness else top
    for value in range(q):
        weight = 1.0 if logs[value] >= level else math.exp(logs[value] - level)
        total += 0.0 if laziness and value == own else weight
        out[value] = total
    for value in range(q):
        if laziness:
            out[value] = (
                1 - (total - out[value]) * laziness / (q - 1)
                if value >= own
                else out[value] * laziness / (q - 1)
            )
        else:
            out[value] /= total


@jit
def site_law(tables: Tables, site: int, own: Any, logs: Array, out: Array) -> None:
    """Write the cumulative probabilities of a site's next code. `logs` is scratch."""
    for value in range(logs.size):
        logs[value] = 0.0
    for k in range(len(tables.layers)):
        layer, case = tables.layers[k], 0
        for j in range(len(layer.neighbours)):
            offset = tables.offsets[pointer(layer.neighbours[j, 1], np.uint8)[site]]
            case = case * layer.neighbours[j, 2] + np.int64(
                pointer(layer.neighbours[j, 0], np.uint8)[site + offset]
            )
        element = np.int64(layer.elements[site]) if layer.elements.size else 0
        row = element if layer.by_element else np.int64(layer.classes[site]) if layer.classes.size else 0
        _add_row(logs, layer, row, case, layer.weights[element] if layer.weights.size else 1.0)
    _cumulate(logs, own, tables.laziness, out)


@jit
def fill_thresholds(tables: Tables, logs: Array, out: Array) -> None:
    owns = logs.size if tables.laziness else 1
    for example in range(len(tables.examples)):
        for value in range(logs.size):
            logs[value] = 0.0
        for k in range(len(tables.layers)):
            row, case = divmod(tables.examples[example, k + 1], tables.layers[k].table.shape[1])
            _add_row(logs, tables.layers[k], row, case, 1.0)
        for own in range(owns):
            case = tables.examples[example, 0] + own * (len(tables.cumulative) // owns)
            _cumulate(logs, own, tables.laziness, out)
            tables.cumulative[case, logs.size - 1] = CERTAIN
            for value in range(logs.size - 1):
                tables.cumulative[case, value] = whole = min(int(out[value] * (CERTAIN + 1)), CERTAIN)
                tables.thresholds[tables.places[value] + tables.step * case] = (whole >> FURTHER_BITS) - 128


@inline
def _single(number: float) -> Any:
    """NaN unless it is far from overflow. That makes a tie of any lane that it reaches."""
    return np.float32(number if abs(number) < 1e12 else math.nan)


@jit
def _round_layer(layer: LayerState) -> None:
    table, odds, lanes = layer.table, layer.odds, layer.lane_elements
    rows, cases, q = len(table), len(layer.cases), table.shape[2]
    largest, heaviest = np.float32(0), np.float32(layer.weights.size == 0)
    # The odds are (visit, value, case, lane) if the table is by element, and otherwise (value, row, case).
    for row in range(lanes.size if layer.by_element else rows):
        source = lanes[row] if layer.by_element else row
        first = row // LANES * (q - 1) * cases * LANES + row % LANES if layer.by_element else row * cases
        by_value, by_case = (cases * LANES, LANES) if layer.by_element else (rows * cases, 1)
        for case in range(cases):
            for value in range(1, q):
                single = _single(
                    table[source, layer.cases[case], value] - table[source, layer.cases[case], 0]
                )
                odds[first + (value - 1) * by_value + case * by_case] = single
                largest = abs(single) if abs(single) > largest else largest
    for lane in range(layer.lane_weights.size):
        layer.lane_weights[lane] = single = _single(layer.weights[lanes[lane]])
        heaviest = abs(single) if abs(single) > heaviest else heaviest
    layer.largest[0] = largest * heaviest


@entry
def round_layer(layer: LayerState) -> None:
    """Write a layer's numbers as float32."""
    _round_layer(layer)


@jit
def fill_weights(tables: Tables, q: int) -> None:
    size = 0.0
    for k in range(len(tables.layers)):
        layer = tables.layers[k]
        if layer.changes:
            _round_layer(layer)
        tables.numbers[1 + k] = _single(layer.scale[0] / math.log(2))
        size += abs(layer.scale[0]) * layer.largest[0]
    # A log-weight is a sum over the layers of products of three rounded numbers, less another such sum. An error
    # in all log-weights moves a cumulative probability by less than itself. The random number is the middle of its bin.
    error = 2 * (len(tables.layers) + 8) * 2.0**-24 * size
    # Under the heat bath, a cumulative probability is a logistic function, whose slope is at most a quarter.
    slope = 1.0 if tables.laziness else 0.25
    margin = 2.0**-17 + 2 * slope * (error + EXP2_ERROR) + q * 2.0**-22
    tables.numbers[0] = margin if margin < 0.1 else 2.0
