"""The exact law of a small discrete model, from its density at every state."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ppl.expressions.graph import sums
from ppl.expressions.graph.node import Input, Node, evaluate, walk
from ppl.lowering.density import density_of
from ppl.lowering.space import Space, kind_of, space_of
from ppl.modeling.joint import Model
from ppl.native.memory import Array
from ppl.runner.job import require_model

MAX_STATES = 2**25
MAX_OPERATIONS = 2e10
_CHUNK = 2**21  # Operations on one batch of states, whose arrays then stay in the cache.


def enumerate_states(model: Model) -> "Enumeration":
    """Sum over every state of a model whose latent variables are fields or bounded integers.

    The limits are 2^25 states, and 2e10 for the states times the operations in one log-density.
    """
    require_model(model, "enumerate_states").require_data("enumerate_states")
    model.require_constant_normaliser("enumerate_states")
    return Enumeration(space_of(model))


class Enumeration:
    """What `enumerate_states` returns: every state of a finite model, with its probability.

    States are in C order over the elements of the latent variables: the last changes fastest.
    """

    log_z: float
    """The log of the sum of the density: a field's log Z, or the log evidence of a model of priors."""
    probabilities: Array
    """Of each state."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._ranges = {raw: _range(space, name) for name, raw in space.raw.items()}
        bits = sum(raw.size * math.log2(len(values)) for raw, values in self._ranges.items())
        if bits > math.log2(MAX_STATES):
            raise ValueError(
                f"The model has 2^{bits:.4g} states, and enumerate_states takes at most "
                f"2^{math.log2(MAX_STATES):g}. Use ppl.sample, or a smaller version of the model."
            )
        self._count = math.prod(len(values) ** raw.size for raw, values in self._ranges.items())
        density = sums.defined(sums.total(density_of(space).weighted_terms))
        if (operations := self._count * _operations([density])) > MAX_OPERATIONS:
            raise ValueError(
                f"The model's {self._count:,} states would take {operations:.1e} operations, and "
                f"enumerate_states takes at most {MAX_OPERATIONS:.0e}. Use ppl.sample, or less data."
            )
        logs = np.empty(self._count)
        for states in self._batches([density]):
            logs[states.which] = states.evaluate(density)
        logs[np.isnan(logs)] = -np.inf
        if not np.isfinite(peak := logs.max()):
            fault = "zero at every state" if peak < 0 else "infinite at some state"
            raise ValueError(f"The model's density is {fault}. Check its factors and its data.")
        logs -= peak
        self.probabilities = np.exp(logs, out=logs)
        self.log_z = float(peak + math.log(total := self.probabilities.sum()))
        self.probabilities /= total

    def values(self, name: str) -> Array:
        """A latent variable, an energy or a derived quantity at each state, along a new first axis."""
        variable = _lookup(self._space, name)
        result = np.empty((self._count, *variable.shape), variable.dtype)
        for states in self._batches([self._space.recorded(name)]):
            result[states.which] = states[name]
        return result

    def expectation(self, g: str | Callable[[Mapping[str, Array]], Any]) -> Any:
        """E[g]. `g` is a name, or a function of a dict of arrays whose first axis runs over some states."""
        total = 0.0
        for weights, values in self._weighted(g):
            total = total + np.tensordot(weights, values, 1)
        return np.asarray(total)[()]

    def marginal(self, g: str | Callable[[Mapping[str, Array]], Any]) -> dict[Any, float]:
        """The probability of each value of a quantity that is one number. `g` is as for `expectation`."""
        found: dict[Any, float] = {}
        for weights, values in self._weighted(g):
            if values.ndim != 1:
                raise ValueError(
                    f"A marginal is of one number, not of shape {values.shape[1:]}. "
                    "Pick an element, as in lambda s: s['x'][:, 0]."
                )
            levels, places = np.unique(values, return_inverse=True)
            for level, weight in zip(levels.tolist(), np.bincount(places, weights).tolist()):
                found[level] = found.get(level, 0.0) + weight
        return dict(sorted(found.items()))

    def _weighted(self, g: Any) -> Iterator[tuple[Array, Array]]:
        """Batches of probabilities and values, without the impossible states, where `g` may be undefined."""
        names = [_lookup(self._space, g).name] if isinstance(g, str) else self._space.model.recordable
        for states in self._batches([self._space.recorded(name) for name in names]):
            weights = self.probabilities[states.which]
            values = np.asarray(states[g] if isinstance(g, str) else g(states))
            if values.shape[:1] != weights.shape:
                raise ValueError(
                    f"g must give a value for each state, along the first axis; it gave shape {values.shape} "
                    f"for {len(weights)} states."
                )
            yield weights[weights > 0], values[weights > 0]

    def _batches(self, nodes: list[Node]) -> Iterator["_States"]:
        size = max(1, _CHUNK // (_operations(nodes) + sum(raw.size for raw in self._ranges)))
        for start in range(0, self._count, size):
            yield _States(self._space, self._ranges, slice(start, min(start + size, self._count)))

    def __repr__(self) -> str:
        return f"Enumeration({self._space.model.name}: {self._count:,} states, log_z={self.log_z:.10g})"


class _States(Mapping[str, Array]):
    """Consecutive states. A quantity is computed when it is asked for."""

    def __init__(self, space: Space, ranges: Mapping[Node, range], which: slice) -> None:
        self.which, self._space, self._inputs = which, space, {}
        rest = np.arange(which.start, which.stop, dtype=np.uint32)
        self._count = len(rest)
        for raw, values in reversed(list(ranges.items())):
            digits = np.zeros((raw.size, self._count))
            for element in reversed(range(raw.size if len(values) > 1 else 0)):
                higher = rest // len(values)
                digits[element], rest = rest - higher * len(values), higher
            self._inputs[raw] = (digits + values.start).T.reshape(self._count, *raw.shape)

    def evaluate(self, node: Node) -> Array:
        return np.broadcast_to(evaluate([node], self._inputs, batched=True)[0], (self._count, *node.shape))

    def __getitem__(self, name: str) -> Array:
        dtype = _lookup(self._space, name).node.dtype
        return self.evaluate(self._space.recorded(name)).astype(dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._space.model.recordable)

    def __len__(self) -> int:
        return len(self._space.model.recordable)


def _lookup(space: Space, name: str) -> Any:
    return space.model.lookup(name, space.model.recordable, "The enumeration")


def _range(space: Space, name: str) -> range:
    op = space.raw[name].op
    assert isinstance(op, Input)
    if (continuous := kind_of(space.model.variables[name]) == "continuous") or np.isinf(op.bounds).any():
        raise ValueError(
            f"enumerate_states needs variables with finitely many values, but {name!r} is "
            + ("continuous." if continuous else "unbounded. Bound it with ppl.Truncated.")
        )
    return range(math.ceil(op.bounds[0]), math.floor(op.bounds[1]) + 1)


def _operations(nodes: list[Node]) -> int:
    return 1 + sum(
        max([node.size, *(a.size for a in node.args)]) for node in walk(nodes) if not node.constant
    )
