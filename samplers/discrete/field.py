"""The default for a field: local sweeps, clusters where they help, and a permutation of the values."""

from dataclasses import dataclass

import numpy as np

from ppl.plugin import Assigned, Sweep, pairwise
from ppl.samplers.discrete.acceptance import HEAT_BATH
from ppl.samplers.discrete.clusters import obstacle_to_clusters
from ppl.samplers.discrete.constraints import may_trap
from ppl.samplers.discrete.local import local_sweep
from ppl.samplers.discrete.moves import Move, MoveSampler, Structure
from ppl.samplers.discrete.permutations import permutation
from ppl.samplers.discrete.stencil_sweep import Stencil
from ppl.samplers.discrete.swap import Swap
from ppl.samplers.discrete.swendsen_wang import cluster_sweep

CHEAP_SWEEPS = 12
"""On the threshold path an iteration has this many sweeps, since its other moves cost as much as dozens of them.
A sweep of q values compares q - 1 thresholds at each site, so the number is divided by q - 1."""
GLASS_SWEEPS = 4
"""The number for a tempered glass. It is lower since a glass mixes by swaps between rungs, which cost only about a
sweep."""


@dataclass(frozen=True)
class FieldSampler(MoveSampler):
    """A heat-bath sweep, a Swendsen-Wang sweep where one applies, and a Metropolised permutation.

    With `cluster=None`, warm-up makes the cluster sweeps rare if they move little more than single sites.
    True makes one in every iteration, and False none. A field with a term in its total gets swaps instead.
    """

    cluster: bool | None = None
    joint = True

    def sweep(self, block: Structure) -> Sweep:
        """Several fields take turns, and are then permuted together, since their phases may flip only as one."""
        target = block.target
        if len(target.names) == 1:
            return super().sweep(block)
        apart = [Assigned((name,), self) for name in target.names]
        assigned = [*apart, Assigned(target.names, permutation(block))]
        sweep = Sweep(target.replica, assigned, threads=target.threads)
        forms = filter(None, map(pairwise, sweep.targets))
        # If one field may forbid values of another, only their joint conditionals can change both at once.
        tied = any(form.refresh is not None and np.isinf(form.site).any() for form in forms)
        return super().sweep(block) if tied else sweep

    def bytes_per_element(self, is_field: bool) -> int:
        return 0 if self.cluster is False else 16

    def moves(self, block: Structure) -> list[Move]:
        if block.is_pairwise and block.form.has_total and not may_trap(block.form):
            return [*Swap(conserve=False).moves(block), permutation(block)]
        local = local_sweep(block, HEAT_BATH)
        least_size = 1.0
        if isinstance(local.state, Stencil) and self.cluster is not False:
            sweeps = 1
            if local.name == "stencil thresholds":
                sweeps, least_size = CHEAP_SWEEPS, min(max(block.position.size / block.copies / 1024, 1), 32)
            sweeps = GLASS_SWEEPS if _is_tempered_glass(block) else sweeps
            local.state.repeats = max(sweeps // int(block.target.parts[0].bounds[1]), 1)
        if self.cluster is False or obstacle_to_clusters(block) or not len(block.form.tables):
            return [local, permutation(block)]
        return [local, cluster_sweep(block, 0 if self.cluster else least_size), permutation(block)]


def _is_tempered_glass(block: Structure) -> bool:
    """Whether the field is the only variable of a tempered model, and has pair couplings of both signs."""
    if not (block.target.takes_swaps and block.target.is_whole and block.is_pairwise):
        return False
    return any(weights.min(initial=0) < 0 < weights.max(initial=0) for weights in block.form.weights)
