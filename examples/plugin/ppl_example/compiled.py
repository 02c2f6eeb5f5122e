"""Barker's proposal as a Numba kernel, which keeps the density and the gradient between steps."""

from dataclasses import dataclass

import numpy as np

import ppl
from ppl import plugin


@dataclass(frozen=True)
class CompiledBarker(ppl.Sampler):
    target_accept: float = 0.5

    needs = {"gradient"}
    provides = {"log_density"}
    stats = {"acceptance_rate": float}

    def init(self, target, position, rng):
        scratch = {name: np.zeros(target.dim) for name in ("grad", "new", "new_grad")}
        numbers = {"log_density": 0.0, "step_size": 0.5, "target_accept": float(self.target_accept)}
        return {"position": position, **scratch, **numbers}

    def kernel(self, target, state):
        return barker


def barker(state, target, rng):
    x, grad, new, new_grad = state.position, state.grad, state.new, state.new_grad
    if target.changed:
        state.log_density = plugin.log_density_and_gradient(target, x, grad)
    for i in range(target.dim):
        move = state.step_size * plugin.normal(rng)
        new[i] = x[i] + (move if plugin.uniform(rng) * (1 + np.exp(-move * grad[i])) < 1 else -move)
    new_logp = plugin.log_density_and_gradient(target, new, new_grad)
    log_ratio = new_logp - state.log_density
    for i in range(target.dim):
        move = new[i] - x[i]
        log_ratio += np.logaddexp(0.0, -move * grad[i]) - np.logaddexp(0.0, move * new_grad[i])
    accepted, state.acceptance_rate = plugin.metropolis(log_ratio, rng)
    if accepted:
        state.log_density = new_logp
        for i in range(target.dim):
            x[i], grad[i] = new[i], new_grad[i]
    if target.tune:
        state.step_size *= np.exp(0.1 * (state.acceptance_rate - state.target_accept))
    return plugin.OK
