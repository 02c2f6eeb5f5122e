"""A run's draws as weighted draws at another beta: of a plain run, a temperature scan or a multicanonical run.

An energy may have further dimensions, over independent copies of a field. Each copy then has weights of its own.
A quantity that lacks one of those dimensions depends on all the copies along it, whose energies are added up. So
does one that mixes them, or any quantity if something in the model joins them. The result's attribute
`independent_dims` lists, for each variable, the dimensions for which none of this is so.
"""

import contextlib
import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl.diagnostics.mbar import NEGLIGIBLE, OutOfReach, Pooled, kish_size
from ppl.diagnostics.results import Quantity, dataset, value_in
from ppl.native.memory import Array

if TYPE_CHECKING:
    import xarray

PERTURBATION = 0.75
"""A replicate multiplies the weights of each block of iterations by 1 plus or minus this."""
POINTS_A_DRAW, FEWEST_POINTS = 2, 4096
"""The size of a resample: for each effective draw of its weights, and at least."""
ENERGY_CELLS = 256
PROBED_DRAWS = 32
MOST_JOINED = 4
"""The summed energy of more copies than this is too narrowly spread to reweight far."""


class Reweighting:
    """The group of a result that is best to reweight, as `data`, and the `betas` to take it to."""

    def __init__(self, idata: Any, beta: Any, energy: str | None, quantity: object = None) -> None:
        self.betas = np.asarray(beta)
        if self.betas.dtype.kind not in "iuf" or not self.betas.size or not np.isfinite(self.betas).all():
            raise ValueError(f"beta must be a finite number, or an array of them, not {beta!r}.")
        group = next((name for name in ("tempered", "multicanonical") if name in idata), "posterior")
        attrs = dataset(idata, group).attrs
        own_betas, varied = json.loads(attrs.get("energy_betas", "{}")), attrs.get("varied_energy")
        name = energy or varied or (next(iter(own_betas)) if len(own_betas) == 1 else None)
        if name not in own_betas:
            raise ValueError(
                f"Say which energy's beta is meant, with energy= one of {list(own_betas)}."
                if own_betas
                else "Reweighting needs a result of ppl.sample for a model with a ppl.energy whose beta is a number."
            )
        group = group if name == varied else "posterior"
        data, energies = dataset(idata, group, quantity), dataset(idata, group, name)
        if name not in energies:
            raise ValueError(f"Reweighting needs the draws of the energy {name!r}. Add it to keep.")
        if not np.isin(data["draw"], energies["draw"]).all():
            raise ValueError(
                f"Reweighting needs the energy {name!r} at every draw, but keep thinned it further."
            )
        self.data, self._energy = data, energies[name].sel(draw=data["draw"].values)
        self._leading = ("chain", "draw", "beta") if group == "tempered" else ("chain", "draw")
        self._states = data["beta"].values if group == "tempered" else np.array([own_betas[name]], float)
        self._log_bias, self._energy_name = None, name
        self._independent_dims: dict[Hashable, list[str]] = json.loads(attrs.get("independent_dims", "{}"))
        if group == "multicanonical":
            bias = dataset(idata, "sample_stats")["log_weight"].sel(chain=data["chain"], draw=data["draw"])
            self._states, self._log_bias = np.zeros(1), bias.values
        self.chains, self.length = data.sizes["chain"], data.sizes["draw"]

    def _flat(self, value: "xarray.DataArray", copies: Sequence[Hashable]) -> Array:
        """As (copy, iteration, state, ...)."""
        array = value.transpose(*copies, *self._leading, ...).values
        rest = array.shape[len(copies) + len(self._leading) :]
        return array.reshape(-1, self.chains * self.length, len(self._states), *rest)

    def _copy_dims(self, names: Iterable[Hashable]) -> list[Hashable]:
        """Those along which the elements of all these variables have weights of their own."""
        if self._log_bias is not None:  # Multicanonical weights are a function of all the copies' energies.
            return []
        lists = [self._independent_dims.get(name, self.data[name].dims) for name in names]
        lists.append(self._independent_dims.get(self._energy_name, self._energy.dims))
        return [d for d in self._energy.dims if d not in self._leading and all(d in own for own in lists)]

    def _copy_dims_of(self, quantity: Quantity, value: "xarray.DataArray") -> list[Hashable]:
        if self._energy.ndim == len(self._leading):
            return []
        if isinstance(quantity, str):
            return [dim for dim in self._copy_dims([quantity]) if dim in value.dims]
        dims = self._copy_dims(self._needed(lambda data: value_in(data, quantity)))
        return [dim for dim in dims if dim in value.dims and not self._mixes(quantity, dim)]

    def mixed_copies(self, quantity: Quantity, value: "xarray.DataArray") -> int:
        """How many independent copies a function combines, as an average over disorder does."""
        if isinstance(quantity, str) or self._energy.ndim == len(self._leading):
            return 1
        dims = self._copy_dims(self._needed(lambda data: value_in(data, quantity)))
        apart = self._copy_dims_of(quantity, value)
        return math.prod(self._energy.sizes[dim] for dim in dims if dim not in apart)

    def _mixes(self, quantity: Quantity, dim: Hashable) -> bool:
        """Whether a function's value for the first or the last copy changes when the others' draws are reordered."""
        import xarray

        few = self.data.isel(chain=[0], draw=slice(None, None, -(-self.length // PROBED_DRAWS)))
        along = {name: x for name, x in few.data_vars.items() if dim in x.dims}
        for copy in (0, few.sizes[dim] - 1):
            own = xarray.DataArray(np.arange(few.sizes[dim]) == copy, dims=[dim])
            mixed = few.assign({name: x.where(own, x.roll(draw=1)) for name, x in along.items()})
            before, after = (value_in(data, quantity).isel({dim: copy}) for data in (few, mixed))
            if not np.array_equal(before, after, equal_nan=True):
                return True
        return False

    def _pools(self, copies: Sequence[Hashable]) -> Iterator[Pooled]:
        joint = self._energy.sum([d for d in self._energy.dims if d not in (*self._leading, *copies)])
        for energies in self._flat(joint, copies):
            yield Pooled(energies.reshape(self.chains, self.length, -1), self._states, self._log_bias)

    def _hint(self, copies: Sequence[Hashable]) -> str:
        """For a refusal, where the energies of many copies had to be added up."""
        joined = [d for d in self._copy_dims([]) if d not in copies and self._energy.sizes[d] > MOST_JOINED]
        advice = (
            f" The quantity depends on all copies along {joined}, so their energies were added up. It reaches "
            "further if the model derives it for each copy, and the function that is reweighted combines those."
        )
        return advice if joined else ""

    def values_of(self, quantity: Quantity) -> "xarray.DataArray":
        """A variable, or a function of the data, at each draw."""
        import xarray

        value = value_in(self.data, quantity)
        sizes = tuple(self.data.sizes[dim] for dim in self._leading)
        if not hasattr(value, "dims") and np.shape(value)[: len(sizes)] == sizes:
            value = xarray.DataArray(
                value, dims=[*self._leading, *map(str, range(np.ndim(value) - len(sizes)))]
            )
        if not set(self._leading) <= set(getattr(value, "dims", ())):
            raise ValueError(
                f"Expected a value for each {' and '.join(self._leading)}, but got shape {np.shape(value)}. "
                "For a statistic of all the draws, such as a variance, use ppl.estimate."
            )
        return value  # type: ignore[no-any-return]

    def means(
        self, quantity: Quantity, value: "xarray.DataArray", summarize: Callable[[Array, Array, float], Array]
    ) -> Array:
        """Rows (row, *betas' shape, *value's shape) about the mean at each beta of a quantity's `values_of`.

        `summarize` makes the rows from a series (chain, draw, element) whose mean has that value and, to first order,
        that error; from the value's variance; and from the effective number of draws.
        """
        copies, found = self._copy_dims_of(quantity, value), []
        hint = self._hint(copies)
        for pool, values in zip(self._pools(copies), self._flat(value, copies)):
            values = values.reshape(*values.shape[:2], -1)
            for beta in self.betas.flat:
                weights = _weights(pool, beta, hint)
                mean, variance, influences = pool.linearized(weights, values)
                series = mean + len(influences) * (influences - influences.mean(0))
                size = pool.effective_size(weights)
                found.append(summarize(series.reshape(self.chains, self.length, -1), variance, size))
        own = [dim for dim in value.dims if dim not in self._leading]
        held = [*copies, *(dim for dim in own if dim not in copies)]
        rows = np.reshape(found, (-1, self.betas.size, *found[0].shape)).transpose(2, 1, 0, 3)
        rows = rows.reshape(*rows.shape[:2], *(value.sizes[dim] for dim in held))
        rows = rows.transpose(0, 1, *(2 + held.index(dim) for dim in own))
        return rows.reshape(len(rows), *self.betas.shape, *rows.shape[2:])

    def statistics(self, statistic: Callable[["xarray.Dataset"], Array], blocks: int) -> tuple[Array, Array]:
        """A statistic at each beta, and pseudovalues (chain, block, ...) whose mean has the same error.

        A statistic knows nothing of weights, so it gets a systematic resample. The jackknife would magnify the noise
        of resampling. Balanced repeated replication, in Fay's form (Judkins, 1990), changes all blocks at once by the
        signs of a Hadamard matrix, and counts that noise about once. The transposed matrix separates the blocks again.
        """
        import xarray
        from scipy.linalg import hadamard

        used = self._needed(statistic)
        copies, count = self._copy_dims(used), self.chains * blocks
        arrays = {name: self._flat(x, copies) for name, x in used.items()}
        arrays = {name: x.reshape(len(x), -1, *x.shape[3:]) for name, x in arrays.items()}
        labels = {k: x for k, x in self.data.coords.items() if set(x.dims).isdisjoint(self._leading)}
        within = np.arange(self.length) * blocks // self.length
        block_of = (blocks * np.arange(self.chains)[:, None] + within).ravel()
        signs = hadamard(1 << count.bit_length())[:, 1 : count + 1]
        changes = np.vstack([np.zeros(count), PERTURBATION * signs])  # The first is the estimate itself.

        def resampled(chosen: Array, beta: float) -> "xarray.Dataset":
            variables = {}
            for name, x in used.items():
                rest = [dim for dim in x.dims if dim not in (*self._leading, *copies)]
                drawn = arrays[name][np.arange(chosen.shape[1]), chosen]
                drawn = drawn.reshape(1, len(chosen), *(x.sizes[dim] for dim in (*copies, *rest)))
                own = xarray.Variable(("chain", "draw", *copies, *rest), drawn)
                variables[name] = own.transpose(
                    "chain", "draw", *(d for d in x.dims if d not in self._leading)
                )
            return xarray.Dataset(
                variables, labels if "beta" in (*variables, *labels) else labels | {"beta": beta}
            )

        pools, found, rng = list(self._pools(copies)), [], np.random.default_rng(0)
        for beta in self.betas.flat:
            samplers = [
                _Resampler(pool, _weights(pool, beta, self._hint(copies)), block_of, changes)
                for pool in pools
            ]
            size = max(sampler.size for sampler in samplers)
            for replicate in range(len(changes)):
                chosen = np.stack([sampler.choose(replicate, size) for sampler in samplers], 1)
                # Resamples are in order of energy. Side by side like that, independent copies would be correlated.
                chosen = rng.permuted(chosen, axis=0) if len(pools) > 1 else chosen
                found.append(statistic(resampled(chosen, beta)))
        values = np.moveaxis(np.reshape(found, (*self.betas.shape, -1, *found[0].shape)), self.betas.ndim, 0)
        influences = np.tensordot(signs.T, values[1:] - values[0], 1) / (len(signs) * PERTURBATION)
        return values[0], count * influences.reshape(self.chains, blocks, *values.shape[1:])

    def _needed(self, statistic: Callable[["xarray.Dataset"], Array]) -> dict[Hashable, "xarray.DataArray"]:
        """The variables without which the statistic of a few draws fails or differs."""
        few = self.data.isel(chain=[0], draw=slice(8), beta=0, missing_dims="ignore")
        few = few if "beta" in few.variables else few.assign_coords(beta=self.betas.flat[0])
        with np.errstate(all="ignore"):
            value = statistic(few)
            for name in list(few.data_vars):
                with contextlib.suppress(Exception):  # Whatever it raises, it needed that variable.
                    if np.array_equal(statistic(few.drop_vars([name])), value, equal_nan=True):
                        few = few.drop_vars([name])
        return {name: self.data[name] for name in few.data_vars}


def _weights(pool: Pooled, beta: float, hint: str) -> Array:
    try:
        return pool.weights(beta)
    except OutOfReach as reason:
        raise ValueError(f"The run cannot reach beta={beta:g}: {reason}{hint}") from None


class _Resampler:
    """Systematic resamples of one copy's draws, in order of energy. `changes` (replicate, block) alter the weights."""

    def __init__(self, pool: Pooled, weights: Array, block_of: Array, changes: Array) -> None:
        self.size = max(FEWEST_POINTS, round(POINTS_A_DRAW * kish_size(weights)))
        energies, kept = pool.energies.ravel(), np.flatnonzero(weights > NEGLIGIBLE)
        self._draws = kept[np.argsort(energies[kept], kind="stable")]
        self._weights, self._blocks = weights.ravel()[self._draws], block_of[self._draws // len(pool.betas)]
        # A replicate has other free energies too. They change the weights by a smooth function of the energy, which
        # is tabulated for cells of equal weight.
        cumulative = np.cumsum(self._weights) - self._weights / 2
        self._cells = np.minimum(cumulative * ENERGY_CELLS, ENERGY_CELLS - 1).astype(np.uint8)
        middles = np.interp((np.arange(ENERGY_CELLS) + 0.5) / ENERGY_CELLS, cumulative, energies[self._draws])
        shifts = changes @ np.add.reduceat(pool.influences, np.flatnonzero(np.diff(block_of, prepend=-1)))
        tilts = -shifts @ pool.shares(middles)[0].T
        self._factors, self._tilts = 1 + changes, np.exp(tilts - tilts.max(1, keepdims=True))

    def choose(self, replicate: int, size: int) -> Array:
        """Indices into the joined axes (iteration, state)."""
        factors = self._factors[replicate][self._blocks] * self._tilts[replicate][self._cells]
        cumulative = np.cumsum(self._weights * factors)
        ends = np.rint(cumulative * (size / cumulative[-1])).astype(int)
        return np.repeat(self._draws, np.diff(ends, prepend=0))
