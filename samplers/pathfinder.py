"""Multi-path Pathfinder (Zhang, Carpenter, Gelman and Vehtari, arXiv:2108.03782): a quick approximate fit."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl import plugin
from ppl.diagnostics import SamplingWarning
from ppl.plugin import OK, Array, Callback, Handle, Kernel, Record, Sampler, Stream, Target
from ppl.plugin.lowlevel import address, call, copy_bytes
from ppl.samplers.adaptation.pathfinder import approximate, evaluate
from ppl.samplers.importance import pareto_smoothed
from ppl.samplers.settings import require_count

FEWEST_PROPOSALS, MOST_PROPOSALS = 50, 1000
OPERATIONS, NUMBERS = 6e8, 2**21
"""Between those limits, a path's proposals take at most this many operations, and hold at most this many numbers."""
PATH_GRADIENTS = 1000
POOR_K = 0.7
LEAST_SHARE = 0.1
"""Weights that are worth less than this share of the proposals are poor too, whatever their k."""


class Proposals(Record):
    """Draws from normal approximations, with the target's log-density and its log ratio to theirs."""

    points: Array
    log_densities: Array
    log_ratios: Array


class PathfinderState(Record):
    position: Array
    log_density: float = 0.0
    fit: Handle
    """Follows this chain's path, and fills `own`."""
    seed: int
    own: Proposals
    fitted: bool = False
    pooled: Proposals
    """Those of all the chains' paths."""
    cumulative: Array
    """The running sum of their importance weights. It is empty until the warm-up ends."""
    drawn: bool = False
    refuse: Handle


@dataclass(frozen=True)
class Pathfinder(Sampler):
    """A quick, approximate fit of a model whose latent variables are all continuous. It is not MCMC.

    Each chain fits a normal on the unconstrained scale, along an optimisation path from its own start, and makes
    `proposals` draws from it: by default 1,000, or as few as 50 where the density is costly. The result's draws
    are resampled from those of all chains, by importance weights. It warns if their Pareto k shows a poor fit.
    """

    proposals: int | None = None

    needs = frozenset({"gradient"})
    provides = frozenset({"log_density", "valid_position"})
    approximate = True

    def __post_init__(self) -> None:
        if self.proposals is not None:
            require_count(self, "proposals", FEWEST_PROPOSALS)

    def bytes_per_element(self, is_field: bool) -> int:
        return 8 * (500 + 4 * (self.proposals or 0))

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> PathfinderState:
        if not target.is_whole:
            _refuse()
        affordable = int(min(OPERATIONS / (1 + target.gradient_cost), NUMBERS / target.dim))
        count = self.proposals or min(max(FEWEST_PROPOSALS, affordable), MOST_PROPOSALS)
        own = _empty(count, target.dim)

        def fit(seed: int) -> int:
            _propose(target, own, seed)
            return OK

        return PathfinderState(
            position=position,
            fit=Callback(fit, 1),
            seed=int(rng.integers(2**63)),
            own=own,
            pooled=_empty(0, target.dim),
            cumulative=np.empty(0),
            refuse=Callback(_refuse, 1),
        )

    def kernel(self, target: Target, state: PathfinderState) -> Kernel:
        return resample

    def warmup(self, target: Target) -> int:
        return 1

    def adapt(
        self, targets: Sequence[Target], states: Sequence[PathfinderState], done: int, length: int
    ) -> None:
        if done < length:
            return
        for target, state in zip(targets, states):
            if not state.fitted:  # The run had no warm-up, in which the paths would have run in parallel.
                _propose(target, state.own, state.seed)
        pooled = {name: np.concatenate([state.own[name] for state in states]) for name in states[0].own}
        if not np.isfinite(pooled["log_ratios"]).any():
            raise ValueError(
                "Pathfinder found no normal approximation with draws of finite log-density. The posterior may be "
                'improper, or zero close to its mode. Give init= values near the mode, or use "nuts".'
            )
        cumulative = np.cumsum(pareto_smoothed(pooled["log_ratios"])[0])
        for state in states:
            state.pooled, state.cumulative, state.fitted = Proposals(**pooled), cumulative, True

    def report(self, targets: Sequence[Target], states: Sequence[PathfinderState]) -> Mapping[str, Any]:
        weights, k = pareto_smoothed(states[0].pooled.log_ratios)
        effective, shares = 1 / float(weights @ weights), weights.reshape(len(states), -1).sum(1)
        # Nearly equal weights have a tail too, and its shape is then noise.
        if (k > POOR_K and effective < weights.size / 2) or effective < LEAST_SHARE * weights.size:
            warnings.warn(
                f"Pathfinder's approximation is poor: its Pareto k is {k:.2f} (above {POOR_K} is unreliable), and "
                f"its {weights.size:,} proposals are worth about {effective:,.0f}. Means may be off, and intervals "
                'too narrow. Use "nuts" for results that you rely on.',
                SamplingWarning,
                stacklevel=2,
            )
        elif _disagree(states):
            warnings.warn(
                "Pathfinder's paths ended in different places, so the posterior may have several modes. The draws "
                'hold those that were found, in shares that are only rough. Use "nuts" or "tempering".',
                SamplingWarning,
                stacklevel=2,
            )
        return {
            "pareto_k": k,
            "proposals": weights.size,
            "effective_proposals": effective,
            "path_weights": shares,
        }


def _empty(count: int, dim: int) -> Proposals:
    return Proposals(points=np.zeros((count, dim)), log_densities=np.zeros(count), log_ratios=np.zeros(count))


def _refuse(*_: int) -> int:
    raise ValueError(
        "Pathfinder fits the whole of one posterior, so every latent variable must be continuous and in its block, "
        'and it cannot run inside another sampler. Sum any discrete variable out, as ppl.Mixture does, or use "nuts".'
    )


@np.errstate(all="ignore")
def _propose(target: Target, own: Proposals, seed: int) -> None:
    rng, count = np.random.default_rng(seed), len(own.points)
    found = approximate(target, target.position.copy(), rng, PATH_GRADIENTS, count // 5)
    own.log_ratios[:] = -math.inf
    if found:
        noise = rng.standard_normal(own.points.shape)
        own.points[:] = found.normal.points(noise)
        own.log_densities[:] = evaluate(target, own.points)[0]
        own.log_ratios[:] = own.log_densities - found.normal.log_densities(noise)


def _disagree(states: Sequence[PathfinderState]) -> bool:
    """Whether, in some element, the middle nine tenths of two paths' proposals do not overlap."""
    found = [state.own.points for state in states if np.isfinite(state.own.log_ratios).any()]
    low, high = np.stack([np.quantile(points, (0.05, 0.95), axis=0) for points in found], axis=1)
    return bool((low.max(0) > high.min(0)).any())


def resample(state: PathfinderState, target: Target, rng: Stream) -> int:
    """In warm-up, follow the path once. Afterwards, take one of the pooled proposals by its weight."""
    if state.drawn and target.changed:
        call(state.refuse, (0,))
        return 0
    state.drawn, source, chosen = True, state.own, 0
    if not state.fitted:
        if call(state.fit, (state.seed,)) != OK:
            return 0
        state.fitted = True
    if state.cumulative.size:
        source, last = state.pooled, state.cumulative.size - 1
        level = plugin.uniform(rng) * state.cumulative[last]
        while chosen < last:  # Bisection, for the first sum that reaches the level.
            middle = (chosen + last) // 2
            chosen, last = (middle + 1, last) if state.cumulative[middle] < level else (chosen, middle)
    if source.log_ratios[chosen] > -math.inf:
        copy_bytes(address(state.position), address(source.points) + 8 * target.dim * chosen, 8 * target.dim)
        state.log_density = source.log_densities[chosen]
    return OK
