"""Short chains of the default samplers, and what their draws show."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ppl.engine import plan
from ppl.engine.assignment import assign
from ppl.engine.chain import Chain
from ppl.engine.initialize import current_log_density, find_start
from ppl.engine.learning.sites import Seen
from ppl.engine.plan import Plan
from ppl.engine.sampler import Assigned
from ppl.engine.sweep import Sweep
from ppl.engine.target import Target
from ppl.expressions.graph.node import Node, evaluate, walk
from ppl.lowering.density import Density
from ppl.lowering.replica import Replica
from ppl.native.failure import Control
from ppl.native.memory import Array

ROUNDING = 1e-9
"""A gradient that is this small beside those it is the difference of has no digits left."""
MOST_HELD, FEWEST_HELD = 2**22, 16
"""A large model's draws are thinned to about this many numbers, but not to fewer draws than this."""


def default_sweep(
    density: Density, given: Mapping[str, Array], rng: np.random.Generator, control: Control, **settings: Any
) -> Sweep:
    """At a start. The `settings` are for the sampler that follows the gradient."""
    blocks = [
        Assigned(names, type(sampler)(**settings) if "gradient" in sampler.needs else sampler)
        for names, sampler in density.cached("defaults", lambda: assign(density.space.model, None))
    ]
    sweep = Sweep(density, blocks, control)
    find_start(sweep.replica, given, rng, lambda: current_log_density(sweep))
    return sweep


def late_draws(sweep: Sweep, rng: np.random.Generator, stream: Array, length: int) -> Array:
    """Copies of the replica's reals, from the later three quarters of a warm-up."""
    reals = sweep.replica.reals
    every = max(1, length // max(FEWEST_HELD, MOST_HELD // reals.size))
    points = np.empty((length // every, reals.size))
    for target in sweep.targets:
        target.changed = True
    Chain(sweep.start(rng), stream).warm_up(length, Plan(after=[plan.copy(reals).along(points).timed(every)]))
    return points[len(points) // 4 :]


def gradients_at(sweep: Sweep, points: Array) -> tuple[Target, Array, Array]:
    """The continuous block, and its position and gradient at each point, by the sampler's own program."""
    replica = sweep.replica
    target = next(target for target in sweep.targets if "gradient" in target.sampler.needs)
    positions, gradients = np.empty((2, len(points), target.dim))
    for k, point in enumerate(points):
        replica.reals[:] = point
        positions[k], gradients[k] = target.position, target.log_density_and_gradient(target.position)[1]
    return target, positions, gradients


def effects_at(replica: Replica, target: Target, points: Array, gradients: Array) -> dict[str, Seen]:
    space = replica.space
    draws, nodes = raw_values(replica, points), list[Node]()
    for part in (part for part in target.parts if part.name in space.effect_gradients):
        seed, *found = space.effect_gradients[part.name]
        draws[seed] = gradients[:, part.slice].reshape(-1, *part.shape)
        nodes += found
    values, seen = iter(at_each(nodes, draws, replica.arrays)), {}
    for name in (name for name in target.names if name in space.effect_gradients):
        effect, whole, own = np.broadcast_arrays(next(values), next(values), next(values))
        with np.errstate(all="ignore"):
            rest = whole - own
            usable = (abs(rest) > ROUNDING * (abs(whole) + abs(own))) & np.isfinite(rest + effect)
        seen[name] = Seen(effect, rest, usable)
    return seen


def centre_of(replica: Replica, points: Array) -> Array:
    """The mean of some copies of a replica's reals, but for discrete variables, which have their last values."""
    centre = points.mean(0)
    for name in (name for name, raw in replica.space.raw.items() if raw.dtype != "float"):
        centre[replica.slices[name]] = points[-1, replica.slices[name]]
    return np.asarray(centre)


def raw_values(replica: Replica, points: Array) -> dict[Node, Array]:
    """Each variable's raw value in some copies of a replica's reals."""
    raws = replica.space.raw.items()
    return {raw: points[:, replica.slices[name]].reshape(-1, *raw.shape) for name, raw in raws}


def at_each(nodes: Sequence[Node], draws: Mapping[Node, Array], shared: Mapping[Node, Array]) -> list[Array]:
    """Some expressions at each draw: a few draws at a time, if there is a large matrix to compute for each."""
    count = max(map(len, draws.values()))
    largest = max((node.size for node in walk(nodes) if not node.constant), default=1)
    step = max(1, MOST_HELD // 4 // largest)
    results = [np.empty((count, *node.shape)) for node in nodes]
    for start in range(0, count, step):
        inputs = {node: array[None] for node, array in shared.items()}
        inputs |= {node: array[start : start + step] for node, array in draws.items()}
        for result, value in zip(results, evaluate(nodes, inputs, batched=True)):
            result[start : start + step] = value
    return results
