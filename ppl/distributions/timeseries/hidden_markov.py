"""The hidden Markov model: its states summed out, and recovered afterwards."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl.distributions.base import Distribution, numbers_if_known, throughout
from ppl.distributions.categorical import choose, pick
from ppl.distributions.mixture import Mixture
from ppl.distributions.multivariate.independent import Independent
from ppl.distributions.supports import Integers, logits_of, simplex
from ppl.distributions.timeseries.series import Series
from ppl.expressions.graph import ops
from ppl.expressions.graph.movement import Accumulate, Matrix, Read, deposits_of, is_concatenation
from ppl.expressions.graph.node import Input, Node, Shape, value_of, walk
from ppl.expressions.linalg import functions as linalg
from ppl.expressions.linalg.matrix_ops import transposed
from ppl.expressions.loops.scan import gradient_at, scan
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.axes import Axes, joined
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate, moveaxis, stack
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random

SHORTEST_PLAIN = 3
"""Series of up to this many steps may be the rows of a table."""


class _Moves(NamedTuple):
    """A transition matrix, or one for each step along the axis before its own."""

    transition: Tensor
    time_varying: bool

    def scan(self, step: Callable[..., Any], init: Operand, xs: Any, reverse: bool = False) -> Any:
        """The outputs of a scan whose `step` takes that step's matrix as a third argument."""
        if not self.time_varying:
            return scan(lambda carry, x: step(carry, x, self.transition), init, xs, reverse=reverse)[1]
        matrices = moveaxis(self.transition, -3, 0)
        return scan(lambda carry, x: step(carry, *x), init, (xs, matrices), reverse=reverse)[1]


class HiddenMarkov(Series):
    """A series whose value at each step comes from the distribution of an unseen state.

    State j is followed by state k with probability `transition[j, k]`. `emission` is as a Mixture's
    `comp_dists`, and may change with time. The first state has probabilities `initial`, by default equal.
    For several values a step, wrap the emission in `Independent`. `steps` confirms the length of short series.
    If `time_varying`, `transition` has time before its last two axes, and its matrix t leads from step t to the next.
    """

    def __init__(
        self,
        transition: Operand,
        emission: Distribution | Sequence[Distribution],
        initial: Operand = None,
        *,
        steps: int | None = None,
        time_varying: bool = False,
    ) -> None:
        self.steps, self.time_varying = steps, bool(time_varying)
        matrix = linalg.square_matrix(transition, "HiddenMarkov's transition")
        self.transition = self.parameter("transition", matrix, simplex, event_ndim=2 + self.time_varying)
        count = matrix.shape[-1]
        equal = np.full(count, 1 / count)
        self.initial = self.parameter("initial", equal if initial is None else initial, simplex)
        if self.initial.shape[-1] != count:
            raise ValueError(f"HiddenMarkov has {count} states, but initial has shape {self.initial.shape}.")
        try:
            self.mixture = Mixture(equal, emission)
        except (TypeError, ValueError) as error:
            error.add_note(
                f"HiddenMarkov's emission is a Mixture's comp_dists, one for each of {count} states."
            )
            raise
        self.emission = emission
        self.support, self.event_shape = self.mixture.support, self.mixture.event_shape
        self.time_axis = -1 - self.mixture.event_ndim

    @property
    def _moves(self) -> _Moves:
        return _Moves(self.transition, self.time_varying)

    def components(self) -> list[Distribution]:
        return self.mixture.parts

    @property
    def batch_shape(self) -> Shape:
        series = self.transition.shape[: -2 - self.time_varying]
        return np.broadcast_shapes(series, self.initial.shape[:-1], self.mixture.batch_shape[:-1])

    @property
    def shape(self) -> Shape:
        steps = self.mixture.batch_shape[-1:] or (1,) * bool(self.batch_shape)
        if self.time_varying:
            steps = self.transition.shape[-3:-2]
        return self.batch_shape + steps + self.event_shape

    def shape_advice(self) -> str:
        several = self.transition.ndim > 2 and not self.time_varying
        return " For a transition matrix at each step, pass time_varying=True." * several

    def length(self, shape: Shape) -> int:
        steps = super().length(shape)
        if self.steps not in (None, steps):
            raise ValueError(f"HiddenMarkov has steps={self.steps}, but the shape is {shape}.")
        if self.time_varying and self.transition.shape[-3] != steps:
            raise ValueError(
                f"HiddenMarkov has {self.transition.shape[-3]} transition matrices for {steps} steps. Give one for "
                "each step; the last is not used."
            )
        # A table with a column for each kind of emission would pass for many short series.
        by_column = steps <= SHORTEST_PLAIN or self.mixture.batch_shape[-1:] == (steps,)
        tall = self.time_axis == -1 and len(shape) > 1 and shape[-2] > steps
        if (
            self.steps is None
            and not self.time_varying
            and tall
            and by_column
            and self.batch_shape[-1:] != shape[-2:-1]
        ):
            raise ValueError(
                f"HiddenMarkov reads the shape {shape} as {shape[-2]} series of {steps} steps. If so, pass "
                f"steps={steps}. If each row is a step with {steps} values, use ppl.Independent(emission), with the "
                "states on the axis before the values."
            )
        return steps

    def parameter_axes(self) -> Iterator[tuple[str, Axes]]:
        states = self.parameters["initial"].axes[-1:]
        for axis in self.parameters["transition"].axes[-2:]:
            states = joined(states, (axis,), "HiddenMarkov's transition")
        yield from super().parameter_axes()
        yield from self.mixture.parameter_axes()

    def conditions(self) -> Iterator[Tensor]:
        yield from super().conditions()
        yield from (throughout(valid, 1) for valid in self.mixture.conditions())

    def _log_emissions(self, x: Tensor, gaps: bool = False) -> Tensor:
        """Each step's log-density in each state, as (time, ..., state). The first includes `initial`.

        With `gaps`, a step that is NaN says nothing.
        """
        event = tuple(range(self.time_axis + 1, 0))
        absent = (x != x).any(event) if gaps else as_tensor(False)
        steps, parts = self.length(x.shape), self.mixture.parts
        law = "log_density_anywhere"
        if gaps and all(isinstance(part, Independent) for part in parts):
            law, absent = "term_with_gaps", as_tensor(False)
        elif gaps:
            if x.node.constant and (absent & (x == x).any(event)).any():
                raise ValueError(
                    "HiddenMarkov can leave out part of a step only if its emission is Independent."
                )
            x = fn.where(x == x, x, 0)
        shape = np.broadcast_shapes((*self.batch_shape, steps), x.shape[: x.ndim + self.time_axis + 1])
        if self.mixture.stacked:
            logs = getattr(parts[0], law)(x[(..., None, *[slice(None)] * self.mixture.event_ndim)])
        else:
            logs = stack([broadcast_to(getattr(part, law)(x), shape) for part in parts], -1)
        first, probabilities = (np.arange(steps) == 0)[:, None], self.initial[..., None, :]
        logs = fn.where(absent[..., None], 0.0, logs)
        logs = logs + fn.where(first, fn.log(fn.where(probabilities > 0, probabilities, 1.0)), 0.0)
        logs = (
            logs if _is_positive(self.initial.node) else fn.where(first & (probabilities == 0), -np.inf, logs)
        )
        return moveaxis(broadcast_to(logs, (*shape, self.initial.shape[-1])), -2, 0)

    def _filter(self, emissions: Tensor) -> tuple[Tensor, Tensor]:
        """The forward algorithm: log-weights of the states given the series so far, and each step's log-density.

        The scalings that keep the weights in range cancel in the sum of those densities, so the gradient treats
        them as constants and flows back from the last step alone. Only the sum's gradient is right.
        """

        def plain(prior: Tensor, likelihood: Tensor, matrix: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            weights = prior * likelihood
            total = weights.sum(-1)
            following = linalg.times(transposed(matrix), weights) * fn.stop_gradient(1 / total)[..., None]
            return following, (fn.log(weights), fn.log(total))

        def in_logs(
            prior: Tensor, log_likelihood: Tensor, matrix: Tensor
        ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            weights = prior + log_likelihood
            total = reductions.logsumexp(weights, -1)
            following = reductions.logsumexp(weights[..., None] + fn.log(matrix), -2)
            return following - fn.stop_gradient(total)[..., None], (weights, total)

        # If every transition is possible, a state whose weight underflows is refilled at the next step. Otherwise
        # it could be lost for good, so the weights are kept as logs.
        if _is_positive(self.transition.node):
            shift = fn.stop_gradient(emissions.max(-1))
            likelihoods = fn.exp(emissions - shift[..., None])
            weights, totals = self._moves.scan(plain, np.ones(emissions.shape[1:]), likelihoods)
        else:
            shift = as_tensor(0.0)
            weights, totals = self._moves.scan(in_logs, np.zeros(emissions.shape[1:]), emissions)
        last = (np.arange(len(totals)) == len(totals) - 1).reshape(-1, *[1] * (totals.ndim - 1))
        densities = fn.where(last, totals, fn.stop_gradient(totals)) + shift
        return weights, fn.where(densities > -np.inf, densities, -np.inf)

    def step_log_densities(self, x: Tensor) -> Tensor:
        return moveaxis(self._filter(self._log_emissions(x))[1], 0, -1)

    def steps_with_gaps(self, x: Tensor) -> Tensor:
        return moveaxis(self._filter(self._log_emissions(x, gaps=True))[1], 0, -1)

    def term_with_gaps(self, x: Tensor) -> Tensor:
        """Each series' log-density, without its steps that are NaN."""
        return self.guarded(self._filter(self._log_emissions(x, gaps=True))[1].sum(0))

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        def step(probabilities: Tensor, u: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
            state = choose(probabilities, u)
            return broadcast_to(pick(transposed(matrix), state[..., None]), probabilities.shape), state

        steps, series = self.length(shape), shape[: self.time_axis]
        first = broadcast_to(self.initial, (*series, self.initial.shape[-1]))
        states = self._moves.scan(step, first, rng.uniform((steps, *series)))
        return self._emitted(rng, moveaxis(states, 0, -1), shape)

    def imputed(self, rng: Random, x: Tensor) -> Tensor:
        states = self._states(self._log_emissions(x, gaps=True))
        return fn.where(x == x, x, self._emitted(rng, states.draw(rng, states.shape), x.shape))

    def _emitted(self, rng: Random, states: Tensor, shape: Shape) -> Tensor:
        certain = fn.astype(states[..., None] == np.arange(self.initial.shape[-1]), float)
        return Mixture(certain, self.emission).draw(rng, shape)

    def _states(self, emissions: Tensor) -> "HiddenStates":
        return HiddenStates(self._moves, moveaxis(self._filter(emissions)[0], 0, -2))

    def _given(self, y: Operand) -> Tensor:
        """`_log_emissions` for a user's series, which may have gaps."""
        series = self.with_gaps(y)
        return self._log_emissions(series, gaps=series.node.constant and bool((series != series).any()))

    def state_probabilities(self, y: Operand) -> Any:
        """Each state's probability at each step, given the whole series: shape (..., time, state)."""
        # They are the derivatives of the log-density in the log-emissions.
        derivatives = gradient_at(lambda emissions: self._filter(emissions)[1].sum(), self._given(y))
        return numbers_if_known(moveaxis(derivatives, 0, -2))

    def likeliest_states(self, y: Operand) -> Any:
        """The most probable path of states given the series, by Viterbi's algorithm."""

        def forward(best: Tensor, logs: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
            return ((best + logs)[..., None] + fn.log(matrix)).max(-2), best + logs

        emissions = self._given(y)
        weights = self._moves.scan(forward, np.zeros(emissions.shape[1:]), emissions)
        path = _backwards(self._moves, weights, lambda logs, _: logs.argmax(-1), None)
        return value_of(path.node).astype(int) if path.node.constant else path

    def states(self, y: Operand) -> "HiddenStates":
        """The distribution of the path of states given the series. `ppl.predict` draws from it."""
        return self._states(self._given(y))


class HiddenStates(Distribution):
    """A path by forward filtering and backward sampling, from the filtered log-weights of the states."""

    def __init__(self, moves: _Moves, log_weights: Tensor) -> None:
        self.time_varying = moves.time_varying
        self.transition = self.parameter("transition", moves.transition, event_ndim=2 + moves.time_varying)
        self.log_weights = self.parameter("log_weights", log_weights, event_ndim=2, infinite=True)
        self.support, self.event_shape = Integers(0, log_weights.shape[-1] - 1), log_weights.shape[-2:-1]

    def log_density_anywhere(self, x: Tensor) -> Tensor:
        return fn.where(self.support.contains(x).all(-1), self.log_density(x), -np.inf)

    def log_density(self, x: Tensor) -> Tensor:
        matrices = self.transition[..., :-1, :, :] if self.time_varying else self.transition[..., None, :, :]
        leads = fn.log(pick(matrices, x[..., 1:, None]))
        logs = self.log_weights + concatenate([leads, np.zeros((*leads.shape[:-2], 1, leads.shape[-1]))], -2)
        chosen = pick(logs, x)
        return fn.where(chosen > -np.inf, chosen - reductions.logsumexp(logs, -1), -np.inf).sum(-1)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        weights = moveaxis(broadcast_to(self.log_weights, (*shape, self.transition.shape[-1])), -2, 0)
        uniforms = rng.uniform(weights.shape[:-1])
        moves = _Moves(self.transition, self.time_varying)
        return _backwards(moves, weights, lambda logs, u: choose(reductions.softmax(logs), u), uniforms)


def _backwards(moves: _Moves, log_weights: Tensor, select: Any, noise: Tensor | None) -> Tensor:
    """A path along the last axis, each state selected by its weight and its probability of leading to the next."""

    def step(leads: Tensor, x: tuple[Tensor, Tensor | None], matrix: Tensor) -> tuple[Tensor, Tensor]:
        state = select(x[0] + fn.log(leads), x[1])
        return broadcast_to(pick(matrix, state[..., None]), leads.shape), state

    if moves.time_varying:  # Each step hands on the matrix that led to it.
        earlier = np.arange(len(log_weights) - 1)
        moves = _Moves(moves.transition[..., np.append(0, earlier), :, :], time_varying=True)
    return moveaxis(
        moves.scan(step, np.ones(log_weights.shape[1:]), (log_weights, noise), reverse=True), 0, -1
    )


def _is_positive(node: Node) -> bool:
    """Whether the graph shows that some probabilities have no zeros among them, but by accident or underflow."""
    if node.constant:
        return bool((value_of(node) > 1e-100).all())
    if isinstance(node.op, Accumulate):
        return is_concatenation(node) and all(_is_positive(part.values) for part in deposits_of(node))
    if isinstance(node.op, Read):
        return not isinstance(node.op.placement, Matrix) and _is_positive(node.args[0])
    if node.op in (ops.add, ops.subtract, ops.multiply, ops.divide):
        return all(map(_is_positive, node.args))
    if (logits := logits_of(Tensor(node))) is not None:
        # A softmax is positive, unless some classes are masked out by a huge negative number.
        return all((value_of(x) > -200).all() for x in walk([logits.node]) if x.constant and not x.args)
    return node.op is ops.expit or (isinstance(node.op, Input) and node.dtype == "float")
