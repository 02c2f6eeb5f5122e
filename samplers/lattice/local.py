"""Choosing the fastest single-site sweep that a form allows."""

import numpy as np

from ppl.plugin import Lattice, Pairwise
from ppl.samplers.lattice.chances import HEAT_BATH
from ppl.samplers.lattice.graph_sweeps import binary_work, general_work, sweep_binary, sweep_general
from ppl.samplers.lattice.moves import Move
from ppl.samplers.lattice.stencil import stencil_of
from ppl.samplers.lattice.threshold_sweep import sweep_by_thresholds, threshold_work
from ppl.samplers.lattice.vector_sweep import sweep_by_vectors, vector_work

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


def require_free_total(form: Pairwise) -> None:
    """Refuse a constraint on the total that no change of one site can get round."""
    if form.has_total and form.counted and np.isinf(form.penalty).any():
        gaps = np.diff(np.flatnonzero(np.isfinite(form.penalty)))
        if not len(gaps) or gaps.max() > np.ptp(form.scores, axis=1).max():
            raise ValueError("its total is fixed, and a change of one site cannot keep it. Use 'swap'.")
