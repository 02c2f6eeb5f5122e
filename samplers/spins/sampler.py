"""The default for a continuous field: embedded clusters, Metropolis steps and over-relaxation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.plugin import OK, Array, Kernel, Record, Sampler, Stream, Target, below, inline, stopped
from ppl.plugin.spins import SpinDensity
from ppl.samplers.spins.clusters import Clusters, clusters_of, mirror_axes, sweep_clusters
from ppl.samplers.spins.local import decide, displace, reflect, save
from ppl.samplers.spins.system import System, evaluate_remainder, load, refresh, store, system_of
from ppl.samplers.spins.wolff import Wolff, flip_clusters, wolff_of

OVERRELAXATIONS, FEW_OVERRELAXATIONS = 6, 2
"""Fewer are made where a remainder makes each a costly Metropolis proposal."""
PERCOLATING, STIFF = 0.7, 5.0
"""Wolff's clusters lead if the spins are unit vectors in no external field, and are not ordered. They count as
ordered if a typical cluster holds the share PERCOLATING of the sites, or if their stiffness is above STIFF, as in a
cold diluted magnet. Clusters then have few borders, and so hardly change the energy."""
RARELY = 32
"""Where clusters lead, local moves are made in only one iteration out of this many."""
FIRST_STEP = 2.4
SLOWEST_LEARNING = 0.1
"""The steps go on adapting at this rate, so that they can follow the temperature of an annealing run."""


class SpinState(Record):
    position: Array
    system: System
    clusters: Clusters
    wolff: Wolff
    resistances: Array  # Wolff's random numbers, which are kept until they are used.
    single_clusters: bool
    all_clusters: bool
    overrelaxations: int
    may_lead: bool
    axes: Array  # From `mirror_axes`.
    steps: Array  # For each site.
    tuned: int = 0


@dataclass(frozen=True)
class Spins(Sampler):
    """For a continuous field under any energy: a cluster sweep, a Metropolis sweep, and over-relaxation.

    Args:
        cluster: Whether to make the cluster sweep. Under a term in three sites or more, all sites are one cluster.
        overrelaxations: How many such sweeps an iteration has. By default 2 to 6, to suit the energy.
    """

    cluster: bool = True
    overrelaxations: int | None = None

    handles = frozenset({"spin"})
    needs = frozenset[str]()
    provides = frozenset({"valid_position"})
    carries = frozenset({"resistances"})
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
            count = (FEW_OVERRELAXATIONS if density.write_elements else OVERRELAXATIONS) * form.has_couplings
        single = bool(self.cluster) and form.is_plain
        resistances = rng.exponential(size=form.count * single)
        return SpinState(
            position=position,
            system=system_of(density),
            clusters=clusters_of(density),
            wolff=wolff_of(form, resistances),
            resistances=resistances,
            single_clusters=single,
            all_clusters=bool(self.cluster) and not form.is_plain,
            overrelaxations=count,
            may_lead=single and form.is_unit and not form.has_field and self.overrelaxations is None,
            axes=mirror_axes(density, rng),
            steps=np.full(form.count, FIRST_STEP / np.sqrt(form.width)),
        )

    def kernel(self, target: Target, state: SpinState) -> Kernel:
        return _kernel(state.system.width if state.system.width <= 3 else 0)

    def warmup(self, target: Target) -> int:
        return 200

    def report(self, targets: Sequence[Target], states: Sequence[SpinState]) -> dict[str, Any]:
        state, form = states[0], states[0].system.density.form
        moves = ["Wolff"] * state.single_clusters
        moves += ["Swendsen-Wang" if form.is_pairwise else "global reflection"] * state.all_clusters
        moves += ["Metropolis", *["over-relaxation"] * bool(state.overrelaxations)]
        kind = "general" if state.system.density.write_elements else "quadratic"
        return {"path": f"{kind} spins: {' + '.join(moves)}"}


@inline
def _sweep(state: SpinState, n: int, by_metropolis: bool, learning_rate: float, rng: Stream) -> None:
    system = state.system
    is_tested = by_metropolis or system.rest.current.size > 0
    for colour in range(system.colours.size - 1):
        if is_tested:
            save(system, colour, n)
        if by_metropolis:
            displace(system, colour, n, state.steps, rng)
        else:
            reflect(system, colour, n)
        if is_tested:
            decide(system, colour, n, state.steps, learning_rate * by_metropolis, rng)


@functools.cache
def _kernel(width: int) -> Kernel:
    """For spins of this width, so that loops over the components are unrolled; or with 0, of any."""

    def move_spins(state: SpinState, target: Target, rng: Stream) -> int:
        system, wolff, learning_rate = state.system, state.wolff, 0.0
        n = width or system.width
        if target.tune:
            state.tuned += 1
            learning_rate = max(SLOWEST_LEARNING, min(1.0, 20 / state.tuned))
        refresh(system)
        load(system, state.position, n)
        evaluate_remainder(system)
        if state.all_clusters:
            sweep_clusters(system, state.clusters, state.axes, n, rng)
            evaluate_remainder(system)
        is_ordered = wolff.mean_size >= PERCOLATING * system.density.copy_size or wolff.stiffness > STIFF
        lead = state.may_lead and not is_ordered
        count = min(state.overrelaxations, FEW_OVERRELAXATIONS) if lead else state.overrelaxations
        is_local = not lead or below(rng, RARELY) == 0
        for sweep in range(1 + count if is_local else 0):
            _sweep(state, n, sweep == 0, learning_rate, rng)
            if stopped(target):
                return OK
        if state.single_clusters:
            flip_clusters(system, wolff, state.axes, n, lead, target.tune, rng)
        store(system, state.position, n)
        return OK

    return move_spins
