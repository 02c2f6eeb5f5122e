"""`x.at[index].set(value)`: a copy of a tensor with some elements changed, as in JAX."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl.expressions.graph import movement
from ppl.expressions.graph.node import placeholder, value_of
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api.shaping import broadcast_to
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor, spelt


@spelt("Tensor.at")
@dataclass(frozen=True)
class Update:
    """Elements of an array, to `set` or to `add` to. The array itself never changes."""

    array: Tensor
    key: tuple[Any, ...] = ()

    def __getitem__(self, key: Any) -> "Update":
        if self.key:
            raise TypeError("Give .at all its indices at once, as in x.at[i, j].")
        return Update(self.array, key if isinstance(key, tuple) else (key,))

    def add(self, value: Operand) -> Tensor:
        """The array with `value` added to these elements, once for each time that the index names them."""
        positions = self._positions(self.key)
        return self.array + self._scattered(positions, self._fitted(value, positions))

    def set(self, value: Operand) -> Tensor:
        """The array with `value` in these elements. Where the index repeats, the last value stands."""
        latent = [isinstance(item, Tensor) and not item.node.constant for item in self.key]
        positions = self._positions(self.key)
        if any(item.ndim for item, unknown in zip(self.key, latent) if unknown):
            raise TypeError("A latent array of indices may name an element twice. Use .at[index].add(value).")
        values = self._fitted(value, positions)
        # A latent number shifts all the positions alike, so it does not change which of them repeat.
        known = self._positions(tuple(0 if unknown else item for item, unknown in zip(self.key, latent)))
        lasts = known.size - 1 - np.unique(value_of(known.node).ravel()[::-1], return_index=True)[1]
        if len(lasts) < known.size:
            positions, values = positions.ravel()[lasts], values.ravel()[lasts]
        changed = self._scattered(positions, broadcast_to(1, positions.shape)) > 0
        result = fn.where(changed, self._scattered(positions, values), self.array)
        return Tensor(result.node, self.array.labelled_axes)

    def _positions(self, key: tuple[Any, ...]) -> Tensor:
        places = as_tensor(np.arange(self.array.size).reshape(self.array.shape))
        return Tensor(places.node, self.array.labelled_axes)[key]

    def _fitted(self, value: Operand, positions: Tensor) -> Tensor:
        values = as_tensor(value, "new value")
        if not movement.broadcasts_to(values.shape, positions.shape):
            raise ValueError(f"The index picks shape {positions.shape}, but the value has {values.shape}.")
        return broadcast_to(values, positions.shape)

    def _scattered(self, positions: Tensor, values: Tensor) -> Tensor:
        """Zeros with the values added in: the transpose of reading these positions, which may be a plain slice."""
        whole = placeholder("array", self.array.shape)
        read = movement.take(whole, positions.node)
        if read is whole:
            return values
        parts = []
        if isinstance(read.op, movement.Read):  # Otherwise the index picks nothing.
            parts = [movement.Deposit(read.op.placement, values.node, read.args[1:])]
        return Tensor(movement.accumulate(whole.shape, parts, "float" if values.dtype == float else "int"))
