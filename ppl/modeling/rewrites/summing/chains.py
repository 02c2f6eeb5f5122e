"""Elements that form Markov chains along one axis: the forward algorithm, and backward sampling."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from ppl.expressions.graph import movement, ops
from ppl.expressions.graph.node import Node, const, evaluate
from ppl.expressions.loops.scan import scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import concatenate
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.random import Random
from ppl.expressions.selection import selected
from ppl.modeling.rewrites.summing.choices import Choice, chosen, defined, largest, log_total, summed_choice
from ppl.modeling.rewrites.summing.scopes import Scope
from ppl.modeling.rewrites.summing.tables import NotSummable, Rows, given, totals
from ppl.native.memory import Array

Links: TypeAlias = dict[tuple[int, int], Tensor]
"""The weight of state a before state b, or its log: a scalar if it never changes, or else an array (step, chain)."""
WIDEST_LINKS = 100.0
"""If the links' logs differ by less than this, a state whose weight underflows is refilled at the next step."""


def summed_chain(
    variable: Node,
    values: Array,
    singles: Sequence[Tensor],
    pairs: Sequence[tuple[Node, Scope]],
    probe: Mapping[Node, Array],
    rng: Random,
) -> Choice:
    """`singles` are each value's table over the elements, and `pairs` the terms that read two elements."""
    grid = _by_step(variable, [scope for _, scope in pairs])
    logs = [defined(Tensor(selected(table.node, grid))) for table in singles]
    links = _links(variable, values, grid, pairs)
    tried = np.broadcast_arrays(*evaluate([link.node for link in links.values()], probe))
    dense = np.isfinite(tried).all() and np.ptp(tried, axis=0).max() < WIDEST_LINKS
    total, filtered = (_forward if dense else _forward_in_logs)(logs, links)
    path, log_probability = _backward(filtered, links, rng.uniform(grid.shape))
    return Choice(total, Tensor(movement.take(path.node, const(np.argsort(grid, None)))), log_probability)


def _by_step(variable: Node, found: Sequence[Scope]) -> Array:
    """The variable's flat positions as (step, chain), such that each pair is of neighbours in one chain."""
    first, last = (np.concatenate([s[end][s.first < s.last] for s in found]) for end in (0, 1))
    stride = int(last[0] - first[0])
    if (last - first != stride).any() or variable.size % stride:
        raise NotSummable
    # The chains are as short as they can be, since many side by side fill the vectors.
    whole = variable.size // stride
    lengths = (n for n in range(2, whole + 1) if whole % n == 0 and (last // stride % n).all())
    length = next(lengths)
    grid = np.arange(variable.size).reshape(-1, length, stride).swapaxes(0, 1).reshape(length, -1)
    return grid[:, 0] if grid.shape[1] == 1 else grid


def _links(variable: Node, values: Array, grid: Array, pairs: Sequence[tuple[Node, Scope]]) -> Links:
    """With a at every other step and b between, the terms give the links from a to b at half of the steps."""
    step, chain = np.divmod(np.argsort(grid, None), grid[0].size)
    shape, halves = (len(grid) - 1, *grid.shape[1:]), dict[tuple[int, int], list[Node]]()
    places = np.arange(math.prod(shape)).reshape(shape)
    parities = range(min(2, len(places)))
    for parity, (a, b) in itertools.product(parities, np.ndindex(len(values), len(values))):
        pattern = np.where(step % 2 == parity, values[a], values[b]).reshape(variable.shape)
        rows = []
        for term, (_, scope) in zip(given([term for term, _ in pairs], variable, pattern), pairs):
            first = np.minimum(scope.first, variable.size - 1)
            own = (scope.first < scope.last) & (step[first] % 2 == parity)
            rows.append(Rows(term, np.where(own, step[first] // 2 * grid[0].size + chain[first], -1)))
        halves.setdefault((a, b), []).append(totals(rows, places[parity::2].size))
    links = {}
    for key, parts in halves.items():
        same, *others = map(movement.uniform_value, parts)
        if same is None or any(other is not same for other in others):
            placed = (
                movement.scatter(movement.reshape(part, places[k::2].shape), places[k::2], shape)
                for k, part in enumerate(parts)
            )
            same = functools.reduce(ops.add, placed)
        links[key] = defined(Tensor(same))
    return links


def _varying(links: Links) -> Links:
    """Those that a scan takes a step at a time."""
    return {key: link for key, link in links.items() if link.ndim}


def _forward(logs: Sequence[Tensor], links: Links) -> tuple[Tensor, list[Tensor]]:
    """Each chain's log-sum, and the log-weight of each state at each step, given the steps up to there.

    The scalings that keep the weights in range cancel, so the gradient takes them as constants.
    """
    states, shift, link_shift = range(len(logs)), largest(logs), largest(list(links.values()))
    weights = [fn.exp(log - shift) for log in logs]
    moves = {key: fn.exp(link - link_shift) for key, link in links.items()}

    def step(before: tuple[Tensor, ...], x: Any) -> Any:
        move = moves | x[1]
        after = [x[0][b] * functools.reduce(fn.add, [before[a] * move[a, b] for a in states]) for b in states]
        total = fn.stop_gradient(functools.reduce(fn.add, after))
        scaled = tuple(weight * (1 / total) for weight in after)
        return scaled, (scaled, total)

    start = tuple(weight[0] for weight in weights)
    last, (filtered, scales) = scan(step, start, (tuple(w[1:] for w in weights), _varying(moves)))
    constant = fn.stop_gradient((fn.log(scales) + link_shift).sum(0) + shift.sum(0))
    total = fn.log(functools.reduce(fn.add, last)) + constant
    return total, [fn.log(concatenate([first[None], rest])) for first, rest in zip(start, filtered)]


def _forward_in_logs(logs: Sequence[Tensor], links: Links) -> tuple[Tensor, list[Tensor]]:
    """The same where some moves are impossible, so that a state whose weight underflows would be lost for good."""
    states = range(len(logs))
    possible = {key for key, link in links.items() if not link.node.constant or (link > -np.inf).any()}

    def step(before: tuple[Tensor, ...], x: Any) -> Any:
        link, after = links | x[1], []
        for b in states:
            sources = [a for a in states if (a, b) in possible] or [0]
            after.append(x[0][b] + log_total([defined(before[a] + link[a, b]) for a in sources]))
        return tuple(after), tuple(after)

    start = tuple(log[0] for log in logs)
    last, filtered = scan(step, start, (tuple(log[1:] for log in logs), _varying(links)))
    total = log_total([defined(log) for log in last])
    return total, [concatenate([first[None], rest]) for first, rest in zip(start, filtered)]


def _backward(filtered: Sequence[Tensor], links: Links, u: Tensor) -> tuple[Tensor, Tensor]:
    """The states as (step, chain), each drawn given the next, and the log-probability of each chain's path.

    Each step is drawn for every state that could follow it, in vector code. The scan then only picks among those.
    """
    states = range(len(filtered))
    end = summed_choice([log[-1] for log in filtered], u[-1])
    draws = [summed_choice([filtered[a][:-1] + links[a, b] for a in states], u[:-1]) for b in states]

    def step(following: Tensor, options: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        state = chosen(options, following)
        return state, state

    earlier = scan(step, end.state, tuple(draw.state for draw in draws), reverse=True)[1]
    path = concatenate([earlier, end.state[None]])
    return path, chosen([draw.log_probability for draw in draws], path[1:]).sum(0) + end.log_probability
