"""A user's Metropolis-Hastings proposal, checked against its block and made ready for a kernel.

The block is on the user's scale. The Hastings ratio always comes from the proposal's own density.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ppl.compiler.program import Context, Program, invoke
from ppl.distributions.base import Distribution
from ppl.distributions.supports import Compositions, Interval, Support, WithAtoms
from ppl.engine.target import Target
from ppl.expressions.graph import sums
from ppl.expressions.graph.node import Node, Shape, evaluate, inputs_of, placeholder, substitute, value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import concatenate
from ppl.expressions.numpy_api.tensor import Tensor
from ppl.expressions.random import STREAM, Random
from ppl.finite.matrices import entries, require_connected, reverse_entries, transition_matrix
from ppl.native.jit import inline
from ppl.native.memory import Array
from ppl.native.random import Stream
from ppl.native.record import Handle, Workspace

__all__ = [
    "Proposal",
    "ProposalTable",
    "checked_proposal",
    "compile_proposal",
    "proposal_kinds",
    "proposal_table",
    "propose",
]

Proposal: TypeAlias = Distribution | Callable[[Any], Distribution] | Any
"""A displacement's distribution, a function from the current value to a distribution, or a matrix."""

_DISCRETE = frozenset({"finite", "integer"})
_MAX_TABULATED = 1000  # States over which a distribution's moves are listed, to see that they connect.


def checked_proposal(proposal: Proposal) -> Proposal:
    """A distribution or a function as it is; a matrix as a sparse copy."""
    if isinstance(proposal, Distribution):
        proposal.check()
        low, high = _range(proposal.support, proposal.shape)
        if (low >= 0).any() or (high <= 0).any():
            raise ValueError(
                f"A displacement from {proposal!r} has only one sign, so no move could be reversed and all "
                "would be rejected. To draw the new value itself from it, pass `lambda x: distribution`. "
                "For a field, the sampler 'single-site' proposes a new value at each site."
            )
        return proposal
    if callable(proposal) and not isinstance(proposal, type):
        return proposal
    if np.ndim(proposal) != 2:
        raise TypeError(
            "A proposal is a distribution of displacements, such as ppl.Normal(0, 1); a function from the "
            f"current value to a distribution; or a transition matrix. Got {proposal!r}."
        )
    return transition_matrix(proposal)


def proposal_kinds(proposal: Proposal) -> frozenset[str]:
    """The kinds of variable that it may be able to move."""
    if isinstance(proposal, Distribution):
        return _DISCRETE if proposal.support.discrete else frozenset({"continuous"})
    return _DISCRETE | {"continuous", "composition"} if callable(proposal) else _DISCRETE


@inline
def propose(function: Handle, rng: Stream, out: Array) -> float:
    """Draw a move from the block's current value into `out`, by the handle from `compile_proposal`.

    Returns log q(current | new) - log q(new | current), or -inf for a move to reject.
    """
    ratio = invoke(function, rng, out)
    return ratio if ratio < np.inf else -np.inf


def compile_proposal(target: Target, proposal: Proposal) -> Context:
    """A handle for `propose`. A block of several variables is, to the proposal, one flat vector."""
    raws = [Tensor(target.replica.space.raw[name]) for name in target.names]
    current = raws[0] if len(raws) == 1 else concatenate([raw.ravel() for raw in raws])
    low, high = _bounds(target, current.shape)
    origin = Tensor(
        placeholder("the current value", current.shape, current.node.dtype, (low.min(), high.max()))
    )
    displacing = isinstance(proposal, Distribution)
    dist = proposal if isinstance(proposal, Distribution) else proposal(origin)
    _check(target, dist, current.shape, displacing)
    draw = dist.draw(Random("proposal"), current.shape)
    draw = origin + draw if displacing else draw

    def build() -> Program:
        end = Tensor(placeholder("the proposed value", current.shape, current.node.dtype))
        density = dist.term(end - origin if displacing else end).sum().node
        if _is_tabulated(target):
            _require_reach(target, _possible_moves(target, density, origin.node, end.node))
        new = Tensor(substitute([draw.node], {origin.node: current.node})[0])
        # The model's code may index by the block, and trusts its bounds.
        inside = (new >= low) & (new <= high) & (abs(new) < np.inf)
        new = fn.where(inside, new, current)
        forward, back = (
            Tensor(substitute([density], {origin.node: a.node, end.node: b.node})[0])
            for a, b in ((current, new), (new, current))
        )
        ratio = fn.where(inside.all(), back - forward, -np.inf)
        return Program(argument=STREAM, value=ratio.node, vector=new.ravel().node)

    # Keyed on the graph, since a function may read a variable that has changed since the last run.
    return target.replica.bind(target.replica.density.cached(("proposal", target.names, draw.node), build))


class ProposalTable(Workspace):
    """A transition matrix as compressed sparse rows. Row i stands for the variable's value `lowest + i`."""

    lowest: float
    starts: Array
    """Entries `starts[i]` to `starts[i + 1]` of the arrays below are the moves from row i."""
    ends: Array
    cumulative: Array
    """The running sum of each row's probabilities."""
    log_ratios: Array
    """log q(start | end) - log q(end | start)."""


def proposal_table(target: Target, matrix: Any) -> ProposalTable:
    """A matrix from `checked_proposal`, as a table for a kernel to draw from."""
    part = target.parts[0]
    if target.dim != 1:
        raise ValueError(
            f"A proposal matrix moves one number, but the block {_name(target)} has {target.dim}. Give each "
            "scalar its own sampler, or use a function: lambda x: ppl.Categorical(ppl.constant(Q)[x])."
        )
    if part.bounds[1] - part.bounds[0] + 1 != matrix.shape[0]:
        raise ValueError(
            f"The proposal matrix has {matrix.shape[0]} states, but {part.name!r} takes the values from "
            f"{part.bounds[0]:g} to {part.bounds[1]:g}."
        )

    def build() -> ProposalTable:
        _require_reach(target, matrix)
        _, ends, probabilities = entries(matrix)
        steps = probabilities.copy()
        steps[matrix.indptr[1:-1]] -= 1  # Each row sums to 1, so the running sum starts again from 0.
        with np.errstate(divide="ignore"):
            log_ratios = np.log(reverse_entries(matrix)) - np.log(probabilities)
        return ProposalTable(
            lowest=float(part.bounds[0]),
            starts=matrix.indptr.astype(np.int64),
            ends=ends.astype(np.int64),
            cumulative=np.cumsum(steps),
            log_ratios=log_ratios,
        )

    return target.replica.density.cached(("proposal", target.names, target.sampler), build)


def _name(target: Target) -> str:
    return ", ".join(map(repr, target.names[:6])) + ", ..." * (len(target.names) > 6)


def _bounds(target: Target, shape: Shape) -> Array:
    sizes = [part.slice.stop - part.slice.start for part in target.parts]
    return np.repeat([part.bounds for part in target.parts], sizes, axis=0).T.reshape(2, *shape)


def _surface(support: Support, shape: Shape) -> type | None:
    """The kind of support, if it has fewer dimensions than its values have elements."""
    return type(support) if isinstance(support, Compositions) or support.is_surface(shape) else None


def _check(target: Target, dist: Any, shape: Shape, displacing: bool) -> None:
    if not isinstance(dist, Distribution):
        raise TypeError(
            f"The proposal function must return a distribution, such as ppl.Normal(x, 1), not {dist!r}."
        )
    dist.check()
    fits = len(dist.shape) <= len(shape) and all(n in (1, m) for n, m in zip(dist.shape[::-1], shape[::-1]))
    if (
        not fits
        or dist.event_ndim > len(shape)
        or dist.event_shape != shape[len(shape) - len(dist.event_shape) :]
    ):
        raise ValueError(f"The proposal has shape {dist.shape}, but the block {_name(target)} has {shape}.")
    if isinstance(dist.support, WithAtoms):
        raise ValueError(f"The proposal {dist!r} has point masses as well as a density. Use ppl.Truncated.")
    reach = _range(dist.support, shape)
    for part in target.parts:
        prior = target.replica.space.model.priors[part.name].dist
        if prior.support.discrete != dist.support.discrete:
            kinds = ("continuous", "discrete")
            raise ValueError(
                f"The proposal {dist!r} is {kinds[dist.support.discrete]}, but {part.name!r} is "
                f"{kinds[prior.support.discrete]}. Name the variables to move: {{'x': Metropolis(...)}}."
            )
        surface = _surface(prior.support, part.shape)
        if surface != _surface(dist.support, shape) or (surface and (displacing or part.shape != shape)):
            raise ValueError(
                f"{part.name!r} must be {prior.support}, and a draw of {dist!r} is {dist.support}. If one "
                "is confined to a surface the other must be too: give the variable a block of its own, and a "
                "function that returns a distribution with its support."
            )
        if displacing or _is_tabulated(target):
            continue
        (least, most), (low, high) = reach[:, part.slice], _range(prior.support, part.shape)
        for i in np.flatnonzero((least > low) | (most < high))[:1]:
            raise ValueError(
                f"The proposal {dist!r} only reaches from {least[i]:g} to {most[i]:g}, but {part.name!r} "
                f"runs from {low[i]:g} to {high[i]:g}. Widen the proposal, or bound the prior."
            )


def _range(support: Support, shape: Shape) -> Array:
    """The least and the greatest value of each element, as two flat rows."""
    ends: list[Any] = [*support.bounds()]
    for side, bound in support.sides() if isinstance(support, Interval) else ():
        if bound.node.constant:
            ends[side] = value_of(bound.node)
    return np.array([np.broadcast_to(end, shape).ravel() for end in ends], float)


def _is_tabulated(target: Target) -> bool:
    """Whether the block has so few states that all moves between them are listed and checked."""
    part = target.parts[0]
    return target.dim == 1 and part.kind == "finite" and part.bounds[1] - part.bounds[0] < _MAX_TABULATED


def _states(target: Target) -> Array:
    """Each value of a block of one number, along a batch axis."""
    part = target.parts[0]
    return np.arange(part.bounds[0], part.bounds[1] + 1, dtype=float).reshape(-1, *part.shape)


def _possible_moves(target: Target, density: Node, origin: Node, end: Node) -> Any:
    from scipy import sparse

    states = _states(target)
    rows = [evaluate([density], {origin: state[None], end: states}, batched=True)[0] for state in states]
    return sparse.csr_array([np.broadcast_to(row, len(states)) > -np.inf for row in rows], dtype=float)


def _require_reach(target: Target, moves: Any) -> None:
    """Refuse moves that do not connect the states. Terms that involve other variables may allow any state."""
    raw, states = target.replica.space.raw[target.names[0]], _states(target)
    own = [term for term in target.replica.density.conditional(target.names) if inputs_of(term) == [raw]]
    (logs,) = evaluate([sums.total(own)], {raw: states}, batched=True)
    try:
        require_connected(moves, np.broadcast_to(logs > -np.inf, len(states)), int(states.min()))
    except ValueError as error:
        raise ValueError(f"The proposal cannot sample {_name(target)}. {error}") from None
