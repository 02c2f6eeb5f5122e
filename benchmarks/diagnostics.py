"""R-hat, ESS and the health check against ArviZ's R-hat and ESS, on the same draws."""

import time
from functools import partial

import arviz as az
import numpy as np
import xarray as xr
from scipy.signal import lfilter

from ppl import diagnostics


def seconds(*functions):
    """The sum of each function's best of three runs."""
    total = 0.0
    for function in functions:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            function()
            times.append(time.perf_counter() - start)
        total += min(times)
    return total


def main():
    print("| Shape of the draws | ArviZ, R-hat and both ESS | ppl, the same | Ratio | Health check | Ratio |")
    print("| --- | --- | --- | --- | --- | --- |")
    for shape in [(4, 1000, 3), (4, 1000, 1000), (4, 100_000, 3)]:
        draws = np.ascontiguousarray(
            lfilter([1], [1, -0.5], np.random.default_rng(0).normal(size=shape), axis=1)
        )
        data = xr.Dataset({"x": (("chain", "draw", "element"), draws)})
        tail = partial(az.ess, data, method="tail", prob=(0.05, 0.95))
        theirs = seconds(partial(az.rhat, data), partial(az.ess, data), tail)
        ours = seconds(
            partial(diagnostics.rhat, draws), *(partial(diagnostics.ess, draws, m) for m in ("bulk", "tail"))
        )
        check = seconds(partial(diagnostics.check_health, {"x": draws}, {}))
        print(
            f"| {' x '.join(f'{n:,}' for n in shape)} | {1e3 * theirs:.1f} ms | {1e3 * ours:.1f} ms "
            f"| {theirs / ours:.1f} | {1e3 * check:.2f} ms | {theirs / check:.0f} |"
        )


if __name__ == "__main__":
    main()
