"""The single-site sweep of any local energy that repeats over a lattice, in vector code that is compiled for it."""

from ppl.plugin import OK, Array, Stream, Target, Workspace
from ppl.plugin.discrete import StencilSweep, stencil, sweep_stencil
from ppl.samplers.discrete.acceptance import LAZINESS, METROPOLIS
from ppl.samplers.discrete.constraints import may_trap
from ppl.samplers.discrete.moves import Move, MoveState, Structure


class Stencil(MoveState, Workspace):
    sweep: StencilSweep
    changed: Array  # The whole sampler's `target.changed`, which leaves out what its other moves did.
    repeats: int = 1  # Sweeps in a step.


def stencil_sweep(block: Structure, rule: int) -> Move | None:
    """Under hard constraints, only if changes of one site are sure to get round them."""
    sweep = stencil(block.target, rule == METROPOLIS, LAZINESS)
    if sweep is None or (sweep.constrained and (not block.is_pairwise or may_trap(block.form))):
        return None
    state = Stencil(position=block.position, sweep=sweep, changed=block.target.cell("changed").reshape(1))
    return Move(sweep.path, repeat_sweeps, state)


def repeat_sweeps(state: Stencil, target: Target, rng: Stream) -> int:
    for repeat in range(state.repeats):
        sweep_stencil(state.sweep, repeat == 0 and state.changed[0] != 0, rng)
    return OK
