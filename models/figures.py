"""Where the model scripts put their figures."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure


def save(figure: Figure, name: str) -> None:
    """Write ./figures/<name>.png and close the figure."""
    path = Path("figures") / f"{name}.png"
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path)
    plt.close(figure)
    print(f"Saved {path}")
