"""Barker's proposal (Livingstone and Zanella, 2022), in NumPy: each coordinate tends to move uphill."""

from dataclasses import dataclass

import numpy as np

import ppl


@dataclass(frozen=True)
class Barker(ppl.Sampler):
    target_accept: float = 0.5

    needs = {"gradient"}
    stats = {"acceptance_rate": float}

    def init(self, target, position, rng):
        return {"position": position, "step_size": 0.5}

    def step(self, target, state, rng, tune):
        x, size, rate = state["position"], state["step_size"], 0.0
        logp, grad = target.log_density_and_gradient(x)
        move = size * rng.normal(size=target.dim)
        move = np.where(rng.logistic(size=target.dim) < move * grad, move, -move)
        new_logp, new_grad = target.log_density_and_gradient(x + move)
        if np.isfinite(new_logp):
            hastings = np.sum(np.logaddexp(0, -move * grad) - np.logaddexp(0, move * new_grad))
            rate = np.exp(min(0.0, new_logp - logp + hastings))
        if rng.random() < rate:
            x = x + move
        if tune:
            size *= np.exp(0.1 * (rate - self.target_accept))
        return {"position": x, "step_size": size}, {"acceptance_rate": rate}
