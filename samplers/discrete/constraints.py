"""Whether hard constraints split a block's states into classes that a sampler's moves do not join."""

import numpy as np

from ppl.plugin import Pairwise
from ppl.samplers.discrete.moves import Unsuitable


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
        raise Unsuitable("its total is fixed, and a change of one site cannot keep it. Use 'swap'.")
