"""The law of one element of a discrete block given everything else, for any model, from a kernel."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl.compiler.program import invoke
from ppl.lowering.discrete.network import Network
from ppl.native.jit import inline, jit
from ppl.native.memory import Array, address, aligned

if TYPE_CHECKING:
    from ppl.lowering.replica import Replica

U = np.uint64  # An unsigned index spares Numba's test for a negative one.


def sites_of(replica: "Replica", names: tuple[str, ...]) -> dict[str, Any]:
    """The `sites` of a field, or of a block of discrete priors. Keep it in a kernel's state.

    Site i, of `sites.n`, is element i of the position. It has `sites.choices[i]` values, numbered from 0.
    An "integer" has 0 there, and its choice is the value itself, which the caller keeps within its bounds.
    Call `load_sites` when `target.changed`, move by `offer` and `settle`, and end with `store_sites`.
    """
    if len({replica[name].dtype for name in names}) > 1:
        raise ValueError(f"A field and a prior cannot share a block, as in {names}.")
    network = replica.density.cached(("network", names), lambda: Network(replica.density, names))
    values = aligned(network.store.size)
    for start, data in network.constants.items():
        values[start : start + data.size] = data
    entries = len(network.arrays["formulas"])
    written = network.arrays["results"] + entries + network.arrays["feeders"]
    return network.arrays | {
        "local": not network.has_rest,
        "values": values,
        "functions": [replica.bind(program, {network.store: values}) for program in network.programs],
        "refresh": [replica.bind(network.refresh)] if network.refresh else [],
        "buffer": aligned(network.widest + 2),
        "queue": aligned(entries + 1, np.int32),
        "waiting": aligned(entries, np.bool_),
        "altered": aligned(written, np.bool_),  # By the open offers, which list them in:
        "places": aligned(written, np.int32),
        "before": aligned(written),
        "changes": 0,
        "tabled": 0.0,  # The open offers' gain in the tables.
    }


@inline
def _write(sites: Any, place: Any, value: float) -> None:
    place = U(place)
    if not sites.altered[place]:
        sites.altered[place] = True
        sites.places[U(sites.changes)], sites.before[U(sites.changes)] = place, sites.values[place]
        sites.changes += 1
    sites.values[place] = value


@inline
def _enqueue_readers(sites: Any, cell: int, end: int) -> int:
    queue, waiting, readers = sites.queue, sites.waiting, sites.readers
    for k in range(sites.first_reader[U(cell)], sites.first_reader[U(cell + 1)]):
        entry = U(readers[U(k)])
        if not waiting[entry]:
            waiting[entry], queue[U(end)] = True, entry
            end = end + 1 if end + 1 < queue.size else 0
    return end


@jit
def _add(sites: Any, cell: int, amount: float) -> None:
    """Add to a total in twice the precision, so that what is later taken away leaves no trace."""
    values, spare = sites.values, cell + sites.cells - sites.n
    total = values[cell] + amount
    part = total - values[cell]
    error = (values[cell] - (total - part)) + (amount - part) + values[spare]
    rounded = total + error
    if not math.isfinite(rounded):  # An infinity cannot be taken away again, so all is added up afresh.
        total, results, targets = 0.0, sites.results, sites.results + sites.waiting.size
        for entry in range(sites.feeders):
            total += values[results + entry] if values[targets + entry] == cell else 0.0
        rounded, error = total, 0.0
    _write(sites, cell, rounded)
    _write(sites, spare, error - (rounded - total) if math.isfinite(rounded) else 0.0)


@jit
def _propagate(sites: Any, end: int) -> None:
    """Evaluate the entries in the queue, and those that read a total that they change."""
    values, buffer, queue, arguments = sites.values, sites.buffer, sites.queue, sites.arguments
    start = 0
    while start != end:
        entry = np.int64(queue[U(start)])
        start = start + 1 if start + 1 < queue.size else 0
        sites.waiting[U(entry)] = False
        first = sites.first_argument[U(entry)]
        for k in range(sites.first_argument[U(entry + 1)] - first):
            buffer[U(2 + k)] = values[U(arguments[U(first + k)])]
        invoke(sites.functions[U(sites.formulas[U(entry)])], address(buffer) + 16, address(buffer))
        place, new = sites.results + entry, buffer[0]
        if entry >= sites.feeders:
            _write(sites, place, new)
            continue
        target = place + sites.waiting.size
        old, source, cell = values[place], int(values[target]), int(buffer[1])
        if new == old and cell == source:
            continue
        if old != 0:
            _write(sites, place, 0.0)
            _add(sites, source, -old)
            end = _enqueue_readers(sites, source, end)
        _write(sites, place, new)
        _write(sites, target, buffer[1])
        _add(sites, cell, new)
        end = _enqueue_readers(sites, cell, end)


@inline
def settle(sites: Any, keep: bool) -> None:
    """Close the open offers: keep them, or restore what was there."""
    for k in range(sites.changes):
        place = U(sites.places[U(k)])
        sites.altered[place] = False
        if not keep:
            sites.values[place] = sites.before[U(k)]
    sites.changes, sites.tabled = 0, 0.0


@jit
def load_sites(sites: Any, position: Array) -> None:
    """Start from a position, and from the other blocks' current values."""
    values, entries = sites.values, sites.waiting.size
    for function in sites.refresh:
        invoke(function, 0, address(values) + 8 * sites.first_changing)
    for i in range(sites.n):
        values[i] = position[i]
    for place in range(sites.n, sites.altered.size):
        values[place] = 0.0
    for entry in range(entries):
        sites.waiting[entry], sites.queue[entry] = True, entry
    _propagate(sites, entries)
    settle(sites, True)


@inline
def store_sites(sites: Any, position: Array) -> None:
    for i in range(sites.n):
        position[i] = sites.values[i]


@inline
def current_choice(sites: Any, i: int) -> int:
    return int(sites.values[U(i)] - sites.lowest[U(i)])


@inline
def own_gain(sites: Any, i: int, choice: int) -> Any:
    """The part of a change's gain that is in tables. It is all of it unless `is_coupled`."""
    column, stride = sites.column[U(i)], sites.stride[U(i)]
    if stride == 0:
        return 0.0
    return (
        sites.values[U(column + choice * stride)]
        - sites.values[U(column + current_choice(sites, i) * stride)]
    )


@inline
def is_coupled(sites: Any, i: int) -> Any:
    return sites.first_reader[U(i)] != sites.first_reader[U(i + 1)]


@jit
def offer(sites: Any, i: int, choice: int) -> float:
    """Give site i a value until `settle`. Returns what all open offers add to the log-density: never NaN."""
    gain = sites.tabled = sites.tabled + own_gain(sites, i, choice)
    _write(sites, i, sites.lowest[U(i)] + choice)
    if gain > -math.inf and is_coupled(sites, i):
        _propagate(sites, _enqueue_readers(sites, i, 0))
    first, last = sites.results + sites.feeders, sites.results + sites.waiting.size
    for k in range(sites.changes):
        if first <= sites.places[U(k)] < last:
            gain += sites.values[U(sites.places[U(k)])] - sites.before[U(k)]
    return gain if gain == gain else -math.inf
