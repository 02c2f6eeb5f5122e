"""A ladder of inverse temperatures: its rungs, and how warm-up spaces them."""

import math
from collections.abc import Iterable
from statistics import NormalDist
from typing import Any

import numpy as np

from ppl.plugin import Array, Record
from ppl.plugin.tempering import Rung

FEWEST_RUNGS, MOST_RUNGS = 8, 256
LADDER_BYTES = 2**29
"""Warm-up gives a chain no more rungs than fit in this, but allows it FEWEST_RUNGS."""
FEWEST_TRIPS = 20
UNSEEN, COOLING, WARMING = range(3)  # A point's direction on its round trip, by the end that it touched last.
SITE_BYTES, PARAMETER_BYTES = 32, 2048  # About what one rung takes for each.


class Ladder(Record):
    """One chain's rungs, in order of beta. The started rung `home` has the model's own density, and one of the `betas`.

    Only a ladder from the reference at beta = 0 to the posterior at beta = 1 can be arranged anew.
    """

    rungs: list[Rung]
    home: Rung

    def __init__(self, home: Rung, betas: Iterable[float], rng: np.random.Generator) -> None:
        super().__init__(
            rungs=[home if beta == home.beta else home.another(beta) for beta in betas], home=home
        )
        for rung in self.rungs:
            if rung is not home:
                rung.start(home.replica, rng)
        self._rng = rng
        each = SITE_BYTES * home.replica.codes.size + PARAMETER_BYTES * home.replica.reals.size
        self.most = min(MOST_RUNGS, max(FEWEST_RUNGS, LADDER_BYTES // each))

    @property
    def betas(self) -> Array:
        return np.array([float(rung.beta) for rung in self.rungs])

    def snapshot(self) -> Any:
        return self.betas, [rung.snapshot() for rung in self.rungs]

    def restore(self, data: Any) -> None:
        if not np.array_equal(data[0], self.betas):
            self.arrange(data[0])
        for rung, saved in zip(self.rungs, data[1]):
            rung.restore(saved)

    def arrange(self, betas: Array) -> None:
        """Each new beta takes over the nearest rung, with its tuning, or else starts from that rung's values."""
        hottest, *old = self.rungs
        places = np.interp(betas[1:-1], self.betas[1:], np.arange(len(old)))
        taken, middle = {len(old) - 1}, []
        for beta, nearest in zip(betas[1:-1], np.rint(places).astype(int)):
            rung = old[nearest]
            if nearest in taken:
                rung = self.home.another(beta)
                rung.start(old[nearest].replica, self._rng)
            rung.beta[...] = beta
            taken.add(nearest)
            middle.append(rung)
        self.rungs = [hottest, *middle, self.home]

    def respaced(self, rejection_rates: Array, count: int | None) -> Array:
        """Betas at equal steps of the communication barrier: the sum of the rejection rates of a very fine ladder."""
        betas, rates = self.betas, np.clip(rejection_rates, 1e-3, 0.995)
        # A rejection rate saturates at 1, so it understates the barrier between distant rungs. This correction is
        # exact if the log-ratios are normal.
        steps = [math.sqrt(2 / math.pi) * NormalDist().inv_cdf((1 + rate) / 2) for rate in rates]
        barrier = np.cumsum([0, *steps])
        count = count or min(self.most, max(3, math.ceil(2 * barrier[-1]) + 1))
        # The barrier grows as beta near zero, and mostly as log beta beyond the first rung.
        unit = max(betas[1], 1e-300)
        spread = np.interp(np.linspace(0, barrier[-1], count), barrier, np.log1p(betas / unit))
        return np.asarray(unit * np.expm1(spread))
