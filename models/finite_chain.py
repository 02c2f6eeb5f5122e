"""Metropolis-Hastings on six states with a lopsided proposal: the exact chain beside the simulated one."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save

WEIGHTS = np.array([1.0, 4.0, 2.0, 8.0, 3.0, 6.0])
STATES = np.arange(len(WEIGHTS))
PROPOSAL = 0.7 * np.roll(np.eye(6), 1, axis=1) + 0.3 * np.roll(np.eye(6), -1, axis=1)  # Round a ring.


@ppl.model
def weighted(weights: Any) -> None:
    state = ppl.prior("state", ppl.DiscreteUniform(0, len(weights) - 1))
    ppl.factor("weight", np.log(ppl.constant(weights)[state]))


def main() -> None:
    chain, law = ppl.finite.metropolis_matrix(WEIGHTS, PROPOSAL), WEIGHTS / WEIGHTS.sum()
    print(f"Irreducible: {ppl.finite.is_irreducible(chain)}; period: {ppl.finite.period(chain)}")
    print(f"Detailed balance: {ppl.finite.is_reversible(chain, WEIGHTS)}")
    gap = ppl.finite.spectral_gap(chain)
    print(f"Spectral gap: {gap:.4f}")

    idata = ppl.sample(weighted(WEIGHTS), ppl.samplers.Metropolis(PROPOSAL), draws=100_000, seed=1)
    draws = idata.posterior["state"].values
    counts = ppl.finite.transition_counts(draws, len(STATES)).toarray()
    visits = counts.sum(axis=1)
    with np.printoptions(formatter={"float": "{:.3f}".format}):
        print(f"{'Transitions, exact':40}simulated")
        for exact, simulated in zip(chain.toarray(), counts / visits[:, None]):
            print(f"{exact!s:40}{simulated}")
        print(f"Stationary law\n{ppl.finite.stationary(chain)!s:40}{visits / visits.sum()}")
    error = np.sqrt(ppl.finite.asymptotic_variance(chain, STATES) / draws.size)
    print(f"Mean state: {ppl.expectation(idata, 'state')}, exact {law @ STATES:.4f} ± {error:.4f}")

    figure, (bars, decay) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    bars.bar(STATES - 0.2, law, 0.4, label="exact")
    bars.bar(STATES + 0.2, visits / visits.sum(), 0.4, label="simulated")
    bars.set(xlabel="state", ylabel="probability")
    steps = np.arange(31)
    # Each return to state 0 starts the chain afresh.
    chains, times = np.nonzero(draws[:, : -steps[-1]] == 0)
    later = [np.bincount(draws[chains, times + step], minlength=len(STATES)) / len(times) for step in steps]
    decay.semilogy(steps, ppl.finite.distance(chain, steps, 0), label="exact")
    decay.semilogy(steps, abs(later - law).sum(axis=1) / 2, "o", label="simulated, down to its noise")
    decay.semilogy(steps, (1 - gap) ** steps, "k--", label="$(1 - gap)^n$")
    decay.set(xlabel="steps n from state 0", ylabel="total variation distance from the target")
    bars.legend()
    decay.legend()
    save(figure, "finite_chain")


if __name__ == "__main__":
    main()
