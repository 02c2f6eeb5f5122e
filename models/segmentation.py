"""Segmenting a noisy picture: hidden labels under a Potts prior, with unknown levels, noise and beta."""

import matplotlib.pyplot as plt
import numpy as np
from numpy.typing import NDArray

import ppl
from ppl.models.figures import save

SIDE, LEVELS, NOISE = 48, np.array([0.0, 1.0, 2.0]), 0.6


@ppl.model
def segmentation(image: NDArray[np.float64], classes: int = 3) -> None:
    mu = ppl.prior("mu", ppl.Ordered(ppl.Normal(image.mean(), 2 * image.std())), shape=classes)
    sigma = ppl.prior("sigma", ppl.HalfNormal(image.std()))
    beta = ppl.prior("beta", ppl.Uniform(0, 2))
    x = ppl.field("x", ppl.Lattice(image.shape, periodic=False), values=range(classes))
    u, v = x.pairs()
    ppl.energy("H", (u != v).sum(), beta=beta)
    ppl.likelihood("y", ppl.Normal(mu[x], sigma), image)


def scene() -> NDArray[np.int64]:
    """A ring, a disc and a bar."""
    row, column = np.mgrid[:SIDE, :SIDE] / SIDE
    radius = np.hypot(row - 0.4, column - 0.42)
    bar = (abs(row - 0.86) < 0.07) & (abs(column - 0.6) < 0.32)
    return np.where((radius < 0.16) | bar, 2, radius < 0.32)


def main() -> None:
    truth = scene()
    image = np.random.default_rng(1).normal(LEVELS[truth], NOISE)
    idata = ppl.sample(segmentation(image), draws=750, average="x", seed=1)
    chances = idata.posterior_mean["x"].mean("chain").values
    nearest = abs(image[..., None] - LEVELS).argmin(-1)

    for name, exact in (("mu", LEVELS), ("sigma", NOISE), ("beta", "none: the scene is no Potts draw")):
        draws = idata.posterior[name].values
        print(f"{name:<6}{draws.mean((0, 1)).round(3)} +- {draws.std((0, 1)).round(3)}   (true: {exact})")
    print(f"wrong labels: {np.mean(chances.argmax(-1) != truth):.1%}", end="; ")
    print(f"by the nearest true level alone: {np.mean(nearest != truth):.1%}")
    print(f"auxiliary sweeps for each proposal of beta: {idata.attrs['auxiliary_sweeps']}")

    pictures = {
        "Scene": truth,
        "Noisy picture": image,
        "Most probable label": chances.argmax(-1),
        "Chance that it is wrong": 1 - chances.max(-1),
    }
    figure, axes = plt.subplots(1, 5, figsize=(15, 3.2), layout="constrained")
    for axis, (title, picture) in zip(axes, pictures.items()):
        shown = axis.imshow(picture, cmap="magma" if axis is axes[3] else "gray")
        axis.set(title=title, xticks=[], yticks=[])
    figure.colorbar(shown, ax=axes[3], shrink=0.8)
    axes[4].hist(idata.posterior["beta"].values.ravel(), bins=30, density=True)
    axes[4].set(title="Posterior of beta", yticks=[])
    save(figure, "segmentation")


if __name__ == "__main__":
    main()
