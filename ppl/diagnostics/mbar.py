"""The weights that take draws of an energy at some inverse temperatures to another one.

This is the multistate Bennett acceptance ratio, MBAR (Shirts and Chodera, J. Chem. Phys. 129, 124105, 2008). For one
sampled temperature it is the single-histogram method of Ferrenberg and Swendsen (1988).
"""

import numpy as np

from ppl.diagnostics.convergence import ess
from ppl.native.memory import Array

FEWEST_DRAWS = 30
"""A beta is out of reach if its weights are uneven, and leave fewer effective draws than this."""
LEAST_OVERLAP = 10
"""So is one between two sampled betas that have fewer draws than this in common."""
NEGLIGIBLE = 1e-12
"""A share of the total weight that cannot matter."""


class OutOfReach(ValueError):
    """The draws say too little about a beta. The message follows "The run cannot reach beta=...:"."""


class Pooled:
    """The `energies` (chain, draw, state) of states whose log-densities are `-betas[state] * energy`.

    A chain under any other function of the energy is one state at beta = 0, with that function as its `log_bias`.
    Chain and draw are joined into one axis, the iterations.
    """

    def __init__(self, energies: Array, betas: Array, log_bias: Array | None = None) -> None:
        self.chains, self.betas = len(energies), betas
        energies = energies.reshape(-1, len(betas))
        allowed = np.isfinite(energies)  # At beta = 0, draws may break a hard constraint.
        self.energies = np.where(allowed, energies - energies[allowed].mean(), 1e100)
        means = (self.energies * allowed).sum(0) / np.maximum(allowed.sum(0), 1)
        # Thermodynamic integration is close enough for Newton's method to start from.
        self.free_energies = np.append(0, np.cumsum(np.diff(betas) * (means[1:] + means[:-1]) / 2))
        self._solve()
        if log_bias is not None:
            self._log_mixture += log_bias.reshape(-1, 1)

    def shares(self, energies: Array) -> tuple[Array, Array]:
        """The probability (draw, state) that each energy came from each state, and the mixture's log-density."""
        logs = self.free_energies - np.multiply.outer(energies, self.betas)
        top = logs.max(1, keepdims=True)
        shares = np.exp(logs - top)
        total = shares.sum(1, keepdims=True)
        return shares / total, (top + np.log(total))[:, 0]

    def _solve(self) -> None:
        """Minimise MBAR's convex function of the free energies by Newton's method, halving steps that go too far."""
        count, states = self.energies.shape
        lowest, step = np.inf, np.zeros(states)
        for _ in range(100):
            self._log_mixture = np.empty((count, states))
            residuals, products = np.full((count, states), -1.0), np.zeros((states, states))
            for state in range(states):  # One at a time, so that memory stays a multiple of the draws'.
                shares, self._log_mixture[:, state] = self.shares(self.energies[:, state])
                residuals += shares
                products += shares.T @ shares
            value = self._log_mixture.sum() / count - self.free_energies.sum()
            if value > lowest + 1e-9:
                step /= 2
                self.free_energies -= step
                continue
            # The small ridge fixes the constant that is free, and keeps states that overlap no other in place.
            hessian = np.diag(products.sum(1) + 1e-6) - products
            self.influences = -np.linalg.solve(hessian, residuals.T).T
            """(iteration, state): what the free energies would gain if an iteration counted twice."""
            lowest, step, self._products = value, self.influences.sum(0), products
            if -step @ residuals.sum(0) < 1e-6:  # The squared step, in standard errors of independent draws.
                return
            step /= max(1.0, np.abs(np.diff(step)).max() / 5)
            self.free_energies += step
        raise OutOfReach("the equations of MBAR could not be solved, since the sampled betas hardly overlap.")

    def weights(self, beta: float) -> Array:
        """(iteration, state), with the sum 1."""
        above = int(self.betas.searchsorted(beta))
        between = 0 < above < len(self.betas) and not np.isclose(self.betas, beta, rtol=1e-9, atol=0).any()
        if between and self._products[:above, above:].sum() < LEAST_OVERLAP:
            low, high = self.betas[above - 1 : above + 1]
            raise OutOfReach(
                f"the energies at {low:g} and {high:g} do not overlap. Add betas between the two."
            )
        logs = -beta * self.energies - self._log_mixture
        weights = np.exp(logs - logs.max())
        weights /= weights.sum()
        even = 2 * kish_size(weights.sum(1)) > len(weights)
        if not even and (size := self.effective_size(weights)) < FEWEST_DRAWS:
            raise OutOfReach(
                f"its weight falls on about {max(size, 1):.0f} effective draws, and {FEWEST_DRAWS} are needed. Take "
                "more draws, or sample nearer to it, as with Tempering(betas=...) or Multicanonical(betas=...)."
            )
        return np.asarray(weights)

    def effective_size(self, weights: Array) -> float:
        """How many independent draws some weights leave, allowing for their autocorrelation."""
        totals = weights.sum(1)
        return kish_size(totals) * float(
            np.fmin(ess(totals.reshape(self.chains, -1), "mean") / len(totals), 1)
        )

    def linearized(self, weights: Array, values: Array) -> tuple[Array, Array, Array]:
        """The mean and variance of `values` (iteration, state, element), and each iteration's influence on that mean.

        An iteration acts through its own values, and through the free energies. All states of an iteration count as
        one draw, so the correlation that swaps make between them is allowed for.
        """
        used = np.flatnonzero(weights.sum(0) > NEGLIGIBLE)
        values = np.where(weights[:, :, None] > 0, values, 0)
        mean = sum(weights[:, state] @ values[:, state] for state in used)
        direct, gradient, variance = 0.0, 0.0, 0.0
        for state in used:
            deviations = values[:, state] - mean
            weighted = weights[:, state, None] * deviations
            direct, variance = direct + weighted, variance + (weighted * deviations).sum(0)
            gradient = gradient - self.shares(self.energies[:, state])[0].T @ weighted
        return np.asarray(mean), np.asarray(variance), direct + self.influences @ gradient


def kish_size(weights: Array) -> float:
    """Kish's effective sample size of weights that sum to 1."""
    return float(1 / np.square(weights).sum())
