"""The order of a sweep's visits. Any fixed order is exact, so it is chosen for the processor's caches and threads."""

import numpy as np

from ppl.lowering.discrete.stencil.blocks import BLOCK, LARGE, PARTS, STRETCH, Blocks
from ppl.lowering.discrete.stencil.layers import Stencil
from ppl.native.memory import Array


class Batches(Blocks):
    """Batch b is the visits from `bounds[b]` to `bounds[b + 1]`, at most STRETCH, of one colour.

    Part p of stage s is the batches from `stages[s, p]` to `stages[s, p + 1]`. The parts of a stage may run at once.
    In the first stage, each part updates the blocks whose neighbours all lie in it. It finishes every colour of
    a stretch of the field while that is in the cache. The other blocks follow, with a stage for each colour.

    A run is the visits of a batch that have variant 0 and the same common pattern. `runs` has its length at its first
    visit, and 0 elsewhere. `in_order` has the visits' first sites, sorted within each stretch. Prefetching follows it,
    so that the loads from memory are spread over all colours.
    """

    def __init__(self, stencil: Stencil, colours: Array) -> None:
        super().__init__(stencil, colours)
        # The parts depend on the size alone, and so do the draws.
        parts, count = PARTS if stencil.n >= LARGE else 1, len(self.reach)
        block, colour = self.visits[:, 0] // BLOCK, self.colours
        part = np.arange(count) * parts // count
        is_border = (part.take(self.reach, mode="clip") != part[:, None]).any(1)
        stage = is_border[block] * (1 + colour)
        # A rare colour, such as that of a seam, has longer stretches.
        length = STRETCH * (count // np.bincount(colour).clip(1))[colour]
        end = np.minimum((block // length + 1) * length, count)
        place = (np.cumsum(np.bincount(stage) > 0) - 1)[stage] * parts + part[block]
        batch = (place * (count + 1) + end) * 256 + colour
        starts, places = self.visits.T
        self.in_order = starts[np.lexsort((starts, batch // 256))]
        # The runs of a batch come first. Its other visits go by variant, so that the branch is predicted.
        patterns = places // self.patterns.shape[1]
        in_run = (places % 4 == 0) & (8 * np.bincount(patterns)[patterns] > np.bincount(colour)[colour])
        kind = np.where(in_run, -1 - patterns, places % 4)
        order = np.lexsort((kind * np.int64(STRETCH) + self._turns()[block], batch))
        batch, kind = batch[order], kind[order]
        firsts = np.flatnonzero((np.arange(len(batch)) - np.searchsorted(batch, batch)) % STRETCH == 0)
        self.visits = self.visits[np.append(order, 0)][:-1]  # The code reads one row past the last.
        self.bounds, self.runs = np.append(firsts, len(order)), np.zeros(len(order), np.uint8)
        heads = np.union1d(firsts, np.flatnonzero(np.diff(kind)) + 1)
        self.runs[heads] = np.diff(heads, append=len(order)) * (kind[heads] < 0)
        starts = parts * np.arange(place.max() // parts + 1)[:, None] + np.arange(parts + 1)
        self.stages = np.searchsorted(place[order[firsts]], starts)
        del self.colours, self.reach

    def _turns(self) -> Array:
        """Each block's turn in its stretch, far from its neighbours', since a load would wait for a fresh store."""
        period, offsets = min(STRETCH, len(self.reach)), np.abs(self.stencil.offsets)
        distances = np.union1d(offsets // BLOCK, -(-offsets // BLOCK))
        delays = np.outer(np.arange(period), distances[(distances > 0) & (distances < period)]) % period
        factor = np.minimum(delays, period - delays).min(1, initial=period).argmax()
        return np.asarray(np.arange(len(self.reach)) * factor % period)
