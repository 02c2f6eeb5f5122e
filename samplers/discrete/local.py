"""Choosing the fastest single-site sweep that a form allows."""

import numpy as np

from ppl.plugin import Pairwise
from ppl.plugin.discrete import Lattice
from ppl.samplers.discrete.chances import HEAT_BATH
from ppl.samplers.discrete.graph_sweeps import binary_work, general_work, sweep_binary, sweep_general
from ppl.samplers.discrete.moves import Move
from ppl.samplers.discrete.stencil import stencil_of
from ppl.samplers.discrete.threshold_sweep import sweep_by_thresholds, threshold_work
from ppl.samplers.discrete.vector_sweep import sweep_by_vectors, vector_work

THRESHOLDS = "lattice thresholds"


def local_move(form: Pairwise, rule: int) -> Move:
    """A sweep by the heat bath or by Metropolis."""
    plain = len(form.tables) == 1 and not form.has_total and np.isfinite(form.tables).all()
    symmetric = plain and np.array_equal(form.tables[0], form.tables[0].T)
    if symmetric and isinstance(form.graph, Lattice) and form.graph.n_edges:
        stencil = stencil_of(form.graph, form.weights[0])
        if work := threshold_work(form, stencil, rule):
            return Move(THRESHOLDS, sweep_by_thresholds, work)
        if rule == HEAT_BATH:
            return Move("lattice vectors", sweep_by_vectors, vector_work(form, stencil))
    if plain and form.q == 2:
        return Move("binary graph", sweep_binary, binary_work(form, rule), counts_gain=True)
    return Move("pairwise graph", sweep_general, general_work(form, rule), counts_gain=True)


def _allowed_totals(form: Pairwise) -> tuple[int, bool]:
    """How many there are, or 0 if all are; and whether a change of one site can cross each gap between them."""
    if not (form.has_total and form.counted and np.isinf(form.penalty).any()):
        return 0, True
    allowed = np.flatnonzero(np.isfinite(form.penalty))
    return len(allowed), bool((np.diff(allowed) <= np.ptp(form.scores, axis=1).max()).all())


def may_trap(form: Pairwise) -> bool:
    """Whether hard constraints might split the states into classes that sweeps and swaps do not join."""
    totals, joined = _allowed_totals(form)
    allowed = np.isfinite(form.tables).all(0)
    if not allowed.all():  # A value that may lie next to any other, as a vacancy may, joins all states.
        return totals > 0 or not (allowed & allowed.T).all(0).any()
    if not totals:
        return False
    steps = np.diff(np.sort(form.scores))
    return not (joined and (np.ptp(steps) == 0 or np.isfinite(form.penalty[[0, -1]]).any()))


def require_free_total(form: Pairwise) -> None:
    """Refuse a constraint on the total that no change of one site can get round."""
    totals, joined = _allowed_totals(form)
    if totals == 1 or not joined:
        raise ValueError("its total is fixed, and a change of one site cannot keep it. Use 'swap'.")
