"""What a chain of NUTS holds between transitions."""

import math

from ppl.plugin import Array, Handle, Record
from ppl.samplers.adaptation.jumps import Region, Regions


class Tuning(Region):
    """The metric (the inverse mass matrix) and the step size in one region. `scale` is padded to whole vectors."""

    basis: Array
    weights: Array
    """These two hold the metric's matrix B, as `integrator.laid_out` arranges it."""
    frequency: float = 0.0
    """That of the typical oscillation in whitened coordinates, or 0 for the plain leapfrog."""
    shortest_time: float = 0.0
    """Shorter parts of a trajectory are not checked for U-turns."""
    longest_step: float
    log_step: float
    mean_log_step: float
    final_step: float
    """The step size after warm-up."""
    tolerance: float = math.inf
    """After warm-up, a step of a tree that changes the energy by more than this is subdivided."""
    from_pathfinder: bool = False
    """Whether the metric is still that of a close approximation by Pathfinder."""
    tuned: int = 0
    """Transitions since the metric was fitted."""
    large_errors: int = 0
    """How many of them had a large energy error."""
    rejection: float = 0.0
    """The sum over them of the rejection rate over the squared step size, to which it is about proportional."""
    width: float = 1.0
    misfit: float = math.inf
    """These two are the results of `metric.whitened_widths`."""
    tree_share: float = 1.0
    """The share of transitions after warm-up that build a tree. The others take `quarter_steps` steps."""
    quarter_steps: int = 0


class NUTSState(Record):
    position: Array
    log_density: float = 0.0
    regions: Regions[Tuning]
    rows: Array
    """Vectors of `width` numbers: the gradient at the position, and scratch memory for a trajectory."""
    width: int
    kick: float = 0.0
    drift: float = 0.0
    max_treedepth: int
    tuning_depth: int
    target_accept: float

    starter: Handle | None
    start_pending: bool
    """Whether the first iteration of warm-up has yet to call `starter`, which moves the chain by Pathfinder."""
    in_transient: bool = True
    """Until the first metric is fitted, the chain takes its scales from `recent` points and gradients."""
    recent: Array
    moves: int = 0
    highest: float = -math.inf
    """The highest log-density of the initial transient."""
    patience: int = 0

    diverging: bool = False
    energy: float = 0.0
    energy_error: float = 0.0
    max_energy_error: float = 0.0
    tree_depth: int = 0
    n_steps: int = 0
    step_size: float = 0.0
    acceptance_rate: float = 0.0
    reached_max_treedepth: bool = False
