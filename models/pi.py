"""Estimate pi by a random walk in the square, and see why correlated draws need wider error bars.

The walk is uniform on [-1, 1]^2 because a step that leaves the square is rejected and the old point is
counted again. The share of points inside the unit circle is pi / 4.
"""

import matplotlib.pyplot as plt
import numpy as np

import ppl
from ppl.models.figures import save

STEP = 0.3


@ppl.model
def square() -> None:
    point = ppl.prior("point", ppl.Uniform(-1, 1), shape=2)
    ppl.derived("pi", np.where((point**2).sum() < 1, 4.0, 0.0))


def main() -> None:
    walk = ppl.samplers.Metropolis(ppl.Uniform(-STEP, STEP))
    idata = ppl.sample(square(), walk, draws=100_000, seed=1)
    found, points = ppl.expectation(idata, "pi"), idata.posterior["point"].values
    print(f"pi:           {found}, exact {np.pi:.4f}")
    accepted = ppl.expectation(idata, "accepted", group="sample_stats")
    print(f"Acceptance:   {accepted}, exact {(1 - STEP / 4) ** 2:.4f}")
    rim = ppl.expectation(idata, lambda p: abs(p["point"].values).max(axis=-1) > 0.9)
    print(f"On the rim:   {rim}, exact {1 - 0.9**2:.4f} if uniform")
    print(f"R-hat:        {ppl.diagnostics.rhat(points).max():.4f}")

    # The true error is the scatter of many independent chains.
    repeats = ppl.sample(square(), walk, chains=200, draws=5000, warmup=500, keep=["pi"], seed=2)
    values = repeats.posterior["pi"].values
    errors = values.mean(axis=1) - np.pi
    bars = {"naive": values.std(axis=1) / np.sqrt(5000), "correct": ppl.diagnostics.mcse(values.T[None])}
    print(f"True error of one chain of 5,000 draws: {np.sqrt(np.mean(errors**2)):.4f}")
    for kind, bar in bars.items():
        print(
            f"  {kind:8} error bar {bar.mean():.4f}; twice it covers pi {np.mean(abs(errors) < 2 * bar):.0%}"
        )

    figure, ((path, density), (running, repeated)) = plt.subplots(2, 2, figsize=(10, 9), layout="constrained")
    path.plot(*points[0, :1000].T, ".-", linewidth=0.5, markersize=2)
    path.add_patch(plt.Circle((0, 0), 1, fill=False))
    path.set(title="1,000 steps", xlabel="x", ylabel="y", aspect=1, xlim=(-1, 1), ylim=(-1, 1))
    edges = np.linspace(-1, 1, 11)
    shares = np.histogramdd(points.reshape(-1, 2), [edges, edges], density=True)[0].T * 4
    image = density.pcolormesh(edges, edges, 100 * (shares - 1), cmap="RdBu_r", vmin=-15, vmax=15)
    figure.colorbar(image, shrink=0.8, label="visits above a uniform share, %")
    density.set(title="The rim is visited as often as the middle", xlabel="x", ylabel="y", aspect=1)
    ppl.plots.running_estimate(idata, "pi", exact=np.pi, ax=running)
    for (kind, bar), width in zip(reversed(bars.items()), (1, 3)):
        repeated.errorbar(range(40), np.pi + errors[:40], 2 * bar[:40], fmt=".", elinewidth=width, label=kind)
    repeated.axhline(np.pi, color="black", linestyle="--", linewidth=1)
    repeated.set(xlabel="independent chain", ylabel="estimate, with two standard errors")
    for axes in (running, repeated):
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize="small")
    save(figure, "pi")


if __name__ == "__main__":
    main()
