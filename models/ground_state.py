"""The ground state of a spin glass by annealing, on a strip narrow enough to be solved exactly."""

from typing import Any

import numpy as np

import ppl
from ppl.models.figures import save

ROWS, COLUMNS = 12, 40


@ppl.model
def spin_glass(lattice: ppl.Lattice, couplings: Any) -> None:
    u, v = ppl.field("x", lattice).pairs()
    ppl.energy("H", -(couplings * u * v).sum())


def exact_ground_energy(couplings: Any) -> float:
    """Dynamic programming: add one site at a time, with the least energy for each state of the frontier."""
    down, right = np.split(couplings, [(ROWS - 1) * COLUMNS])  # The order of `Lattice.edges`.
    down, right = down.reshape(ROWS - 1, COLUMNS), right.reshape(ROWS, COLUMNS - 1)
    states = np.arange(2**ROWS)
    spins, least = 2 * (states >> np.arange(ROWS)[:, None] & 1) - 1, np.zeros(2**ROWS)
    for column in range(COLUMNS):
        for row in range(ROWS if column else 0):
            coupling = right[row, column - 1]
            least = np.minimum(least - coupling, least[states ^ 1 << row] + coupling)
        least -= down[:, column] @ (spins[:-1] * spins[1:])
    return float(least.min())


def main() -> None:
    import matplotlib.pyplot as plt
    from matplotlib.collections import LineCollection

    lattice = ppl.Lattice((ROWS, COLUMNS), periodic=False)
    couplings = np.random.default_rng(1).choice([-1.0, 1.0], lattice.n_edges)
    best = ppl.anneal(spin_glass(lattice, couplings), sweeps=100_000, restarts=64, seed=1).values
    print(f"Lowest energy found: {best['H']:.0f}\nExact ground state:  {exact_ground_energy(couplings):.0f}")

    broken = couplings * best["x"].ravel()[lattice.edges].prod(axis=1) < 0
    rows, columns = np.unravel_index(lattice.edges[broken], lattice.shape)
    figure, axis = plt.subplots(figsize=(10, 3.6), layout="constrained")
    axis.imshow(best["x"], cmap="Greys", vmin=-1.3, vmax=3)
    axis.add_collection(LineCollection(list(np.stack([columns, rows], axis=-1)), colors="red"))
    axis.set(
        title=f"Energy {best['H']:.0f}, with the {broken.sum()} unsatisfied bonds in red",
        xticks=[],
        yticks=[],
    )
    save(figure, "ground_state")


if __name__ == "__main__":
    main()
