"""The law of one element of a discrete block given everything else, for any model, from a kernel."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl.compiler.program import invoke
from ppl.lowering.discrete.factor_graph import FactorGraph
from ppl.native.jit import inline, jit
from ppl.native.memory import Array, address, aligned
from ppl.native.record import Handle, Record

if TYPE_CHECKING:
    from ppl.lowering.replica import Replica

U = np.uint64  # An unsigned index spares Numba's test for a negative one.


class Sites(Record):
    """A field, or a block of discrete priors, on its factor graph. Keep it in a kernel's state.

    Site i, of `n`, is element i of the position. It has `choices[i]` values from `lowest[i]`, numbered from 0.
    An "integer" has 0 there, and its choice is the value itself, which the caller keeps within its bounds.
    Call `load_sites` when `target.changed`, move by `propose` and `commit_if`, and end with `store_sites`.
    """

    n: int
    choices: Array
    lowest: Array
    local: bool  # Whether no term has to be evaluated whole.
    interacting: bool  # Whether any term has more than one site.
    floor: float = -math.inf  # A factor's least value. A finite one turns hard constraints into penalties.

    numbers: Array  # All the numbers of the `FactorGraph`. The next four fields say which lie where.
    cells: int
    results: int
    feeders: int  # This many factors, the first, add to totals.
    first_changing: int
    column: Array  # Each site's own term is at numbers[column + choice * stride], if its stride is not 0.
    stride: Array
    formulas: Array  # Each factor's index in `functions`.
    functions: list[Handle]
    refresh: list[Handle]  # One or none. It rewrites `numbers` from `first_changing` on.
    first_argument: Array  # Compressed rows: the places in `numbers` that each factor reads,
    arguments: Array
    first_reader: Array  # and the factors that read each cell.
    readers: Array

    argument: Array  # Of the factor that is being evaluated.
    result: Array
    queue: Array  # A ring of the factors to evaluate.
    waiting: Array
    changes: int = 0  # The undo log of the open proposals has this many `places`, with their values `before`.
    places: Array
    before: Array
    altered: Array
    tabled: float = 0.0  # What the open proposals add to the sites' own terms.


def sites_of(replica: "Replica", names: tuple[str, ...]) -> Sites:
    if len({replica[name].dtype for name in names}) > 1:
        raise ValueError(f"A field and a prior cannot share a block, as in {names}.")
    graph = replica.density.cached(("factor graph", names), lambda: FactorGraph(replica.density, names))
    numbers = aligned(graph.store.size)
    for start, data in graph.constants.items():
        numbers[start : start + data.size] = data
    factors = len(graph.arrays["formulas"])
    written = graph.arrays["results"] + factors + graph.arrays["feeders"]
    return Sites(
        **graph.arrays,
        local=not graph.has_rest,
        interacting=graph.interacting,
        numbers=numbers,
        functions=[replica.bind(program, {graph.store: numbers}) for program in graph.programs],
        refresh=[replica.bind(graph.refresh)] if graph.refresh else [],
        argument=aligned(graph.widest),
        result=aligned(2),
        queue=aligned(factors + 1, np.int32),
        waiting=aligned(factors, np.bool_),
        places=aligned(written, np.int32),
        before=aligned(written),
        altered=aligned(written, np.bool_),
    )


@inline
def _write(sites: Sites, place: Any, value: float) -> None:
    place = U(place)
    if not sites.altered[place]:
        sites.altered[place] = True
        sites.places[U(sites.changes)], sites.before[U(sites.changes)] = place, sites.numbers[place]
        sites.changes += 1
    sites.numbers[place] = value


@inline
def _enqueue_readers(sites: Sites, cell: int, end: int) -> int:
    queue, waiting, readers = sites.queue, sites.waiting, sites.readers
    for k in range(sites.first_reader[U(cell)], sites.first_reader[U(cell + 1)]):
        factor = U(readers[U(k)])
        if not waiting[factor]:
            waiting[factor], queue[U(end)] = True, factor
            end = end + 1 if end + 1 < queue.size else 0
    return end


@jit
def _add(sites: Sites, cell: int, amount: float) -> None:
    """Add to a total in twice the precision (Knuth's two-sum), so that what is later taken away leaves no trace."""
    numbers, spare = sites.numbers, cell + sites.cells - sites.n
    total = numbers[cell] + amount
    part = total - numbers[cell]
    error = (numbers[cell] - (total - part)) + (amount - part) + numbers[spare]
    rounded = total + error
    if not math.isfinite(rounded):  # An infinity cannot be taken away again, so all is added up afresh.
        total, results, targets = 0.0, sites.results, sites.results + sites.waiting.size
        for factor in range(sites.feeders):
            total += numbers[results + factor] if numbers[targets + factor] == cell else 0.0
        rounded, error = total, 0.0
    _write(sites, cell, rounded)
    _write(sites, spare, error - (rounded - total) if math.isfinite(rounded) else 0.0)


@jit
def _propagate(sites: Sites, end: int) -> None:
    """Evaluate the factors in the queue, and those that read a total that they change."""
    numbers, queue, arguments = sites.numbers, sites.queue, sites.arguments
    argument, result, start = sites.argument, sites.result, 0
    while start != end:
        factor = np.int64(queue[U(start)])
        start = start + 1 if start + 1 < queue.size else 0
        sites.waiting[U(factor)] = False
        first = sites.first_argument[U(factor)]
        for k in range(sites.first_argument[U(factor + 1)] - first):
            argument[U(k)] = numbers[U(arguments[U(first + k)])]
        invoke(sites.functions[U(sites.formulas[U(factor)])], argument, result)
        place, new = sites.results + factor, result[0]
        if factor >= sites.feeders:
            _write(sites, place, max(new, sites.floor))
            continue
        target = place + sites.waiting.size
        old, source, cell = numbers[place], int(numbers[target]), int(result[1])
        if new == old and cell == source:
            continue
        if old != 0:
            _write(sites, place, 0.0)
            _add(sites, source, -old)
            end = _enqueue_readers(sites, source, end)
        _write(sites, place, new)
        _write(sites, target, result[1])
        _add(sites, cell, new)
        end = _enqueue_readers(sites, cell, end)


@inline
def commit_if(sites: Sites, accepted: bool) -> None:
    """Close the open proposals: commit them if they are accepted, and otherwise roll them back."""
    for k in range(sites.changes):
        place = U(sites.places[U(k)])
        sites.altered[place] = False
        if not accepted:
            sites.numbers[place] = sites.before[U(k)]
    sites.changes, sites.tabled = 0, 0.0


@jit
def load_sites(sites: Sites, position: Array) -> None:
    """Start from a position, and from the other blocks' current values."""
    numbers, factors = sites.numbers, sites.waiting.size
    for function in sites.refresh:
        invoke(function, 0, address(numbers) + 8 * sites.first_changing)
    for i in range(sites.n):
        numbers[i] = position[i]
    for place in range(sites.n, sites.altered.size):
        numbers[place] = 0.0
    for factor in range(factors):
        sites.waiting[factor], sites.queue[factor] = True, factor
    _propagate(sites, factors)
    commit_if(sites, True)


@inline
def store_sites(sites: Sites, position: Array) -> None:
    """Write the elements' values to the position, at the end of a step."""
    for i in range(sites.n):
        position[i] = sites.numbers[i]


@inline
def current_choice(sites: Sites, i: int) -> int:
    """The value of element i, numbered from 0."""
    return int(sites.numbers[U(i)] - sites.lowest[U(i)])


@inline
def own_change(sites: Sites, i: int, choice: int) -> float:
    """What a new value adds to the site's own term. That is the whole change unless `is_coupled`."""
    column, stride = sites.column[U(i)], sites.stride[U(i)]
    if stride == 0:
        return 0.0
    return float(
        sites.numbers[U(column + choice * stride)]
        - sites.numbers[U(column + current_choice(sites, i) * stride)]
    )


@inline
def is_coupled(sites: Sites, i: int) -> bool:
    """Whether element i has terms outside the tables of its own."""
    return bool(sites.first_reader[U(i)] != sites.first_reader[U(i + 1)])


@jit
def propose(sites: Sites, i: int, choice: int) -> float:
    """Give site i a value until `commit_if`. Returns what all open proposals add to the log-density: never NaN."""
    change = sites.tabled = sites.tabled + own_change(sites, i, choice)
    _write(sites, i, sites.lowest[U(i)] + choice)
    if change > -math.inf and is_coupled(sites, i):
        _propagate(sites, _enqueue_readers(sites, i, 0))
    first, last = sites.results + sites.feeders, sites.results + sites.waiting.size
    for k in range(sites.changes):
        if first <= sites.places[U(k)] < last:
            change += sites.numbers[U(sites.places[U(k)])] - sites.before[U(k)]
    return change if change == change else -math.inf
