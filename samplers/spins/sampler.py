"""The default for a continuous field: embedded clusters, Metropolis steps and over-relaxation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import OK, Array, Kernel, Record, Sampler, Stream, Target, inline, stopped
from ppl.plugin.spins import SpinDensity
from ppl.samplers.spins.clusters import Clusters, clusters_of, mirror_axes, sweep_clusters
from ppl.samplers.spins.local import decide, displace, reflect, save
from ppl.samplers.spins.system import System, evaluate_remainder, load, refresh, store, system_of

OVERRELAXATIONS = 6
TESTED_OVERRELAXATIONS = 2
"""Where a remainder makes each one a Metropolis proposal, they cost more and gain less."""
FIRST_STEP = 2.4
SLOWEST_LEARNING = 0.1
"""The steps go on adapting at this rate, so that they can follow the temperature of an annealing run."""


class SpinState(Record):
    position: Array
    system: System
    clusters: Clusters
    use_clusters: bool
    overrelaxations: int
    axes: Array  # From `mirror_axes`.
    steps: Array  # For each site.
    tuned: int = 0


@dataclass(frozen=True)
class Spins(Sampler):
    """For a continuous field under any energy: a cluster sweep, a Metropolis sweep, and over-relaxation.

    Args:
        cluster: Whether to make the cluster sweep. Under a term in three sites or more, all sites are one cluster.
        overrelaxations: How many such sweeps an iteration has. The default is 6, or 2 if the energy is not quadratic.
    """

    cluster: bool = True
    overrelaxations: int | None = None

    handles = frozenset({"spin"})
    needs = frozenset[str]()
    provides = frozenset({"valid_position"})
    joint = False

    def __post_init__(self) -> None:
        count = self.overrelaxations
        if count is not None and (
            isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0
        ):
            raise ValueError(f"Spins' overrelaxations must be a whole number from 0, or None: got {count!r}.")

    def bytes_per_element(self, is_field: bool) -> int:
        return 128

    def init(self, target: Target, position: Array, rng: np.random.Generator) -> SpinState:
        density = SpinDensity(target)
        form, count = density.form, self.overrelaxations
        if count is None:
            count = (
                TESTED_OVERRELAXATIONS if density.write_elements else OVERRELAXATIONS
            ) * form.has_couplings
        return SpinState(
            position=position,
            system=system_of(density),
            clusters=clusters_of(density),
            use_clusters=bool(self.cluster),
            overrelaxations=count,
            axes=mirror_axes(density, rng),
            steps=np.full(form.count, FIRST_STEP / np.sqrt(form.width)),
        )

    def kernel(self, target: Target, state: SpinState) -> Kernel:
        return move_spins

    def warmup(self, target: Target) -> int:
        return 200

    def report(self, targets: Sequence[Target], states: Sequence[SpinState]) -> dict[str, Any]:
        state, form = states[0], states[0].system.density.form
        moves = ["embedded clusters" if form.is_pairwise else "global reflection"] * state.use_clusters
        moves += ["Metropolis", *["over-relaxation"] * bool(state.overrelaxations)]
        kind = "general" if state.system.density.write_elements else "quadratic"
        return {"path": f"{kind} spins: {' + '.join(moves)}"}


@inline
def _iterate(state: SpinState, target: Target, n: int, rng: Stream) -> None:
    system, learning_rate = state.system, 0.0
    if target.tune:
        state.tuned += 1
        learning_rate = max(SLOWEST_LEARNING, min(1.0, 20 / state.tuned))
    load(system, state.position, n)
    evaluate_remainder(system)
    if state.use_clusters:
        sweep_clusters(system, state.clusters, state.axes, n, rng)
        evaluate_remainder(system)
    for sweep in range(1 + state.overrelaxations):
        is_tested = sweep == 0 or system.rest.current.size > 0
        for colour in range(system.colours.size - 1):
            if is_tested:
                save(system, colour, n)
            if sweep == 0:
                displace(system, colour, n, state.steps, rng)
            else:
                reflect(system, colour, n)
            if is_tested:
                decide(system, colour, n, state.steps, learning_rate * (sweep == 0), rng)
            if stopped(target):
                return
    store(system, state.position, n)


def move_spins(state: SpinState, target: Target, rng: Stream) -> int:
    refresh(state.system)
    width = (
        state.system.width
    )  # The usual widths are constants, so that loops over the components are unrolled.
    if width == 1:
        _iterate(state, target, 1, rng)
    elif width == 2:
        _iterate(state, target, 2, rng)
    elif width == 3:
        _iterate(state, target, 3, rng)
    else:
        _iterate(state, target, width, rng)
    return OK
