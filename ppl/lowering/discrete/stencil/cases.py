"""Small whole numbers that stand for the rows of tables, so that vector code can add up bytes in place of energies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ppl.native.memory import Array

LARGEST_MULTIPLE = 12
LONGEST_TABLE = 256


class Coordinates(NamedTuple):
    """Row r of table t is `origins[t] + digits[t][r] @ generators`. The digits are whole numbers from 0."""

    generators: Array
    origins: list[Array]
    digits: list[Array]

    @property
    def radices(self) -> list[int]:
        """How many values each digit can take when one row of each table is added."""
        return [int(top) + 1 for top in np.sum([digits.max(0) for digits in self.digits], 0)]


def coordinates_of(tables: Sequence[Array], most: int) -> Coordinates | None:
    """Rows as multiples of at most so many generators, with few sums. Rows that differ by rounding count as equal."""
    if any(len(table) > LONGEST_TABLE or not np.isfinite(table).all() for table in tables):
        return None
    # A row of zeros is the natural origin of couplings with either sign, and any row is that of a Potts model.
    choices = [[table[0] for table in tables], [table[0] * (np.ptp(table, 0).max() == 0) for table in tables]]
    found = filter(None, (_from_origins(tables, origins, most) for origins in choices))
    return min(found, key=lambda coordinates: np.prod(coordinates.radices, dtype=float), default=None)


def _from_origins(tables: Sequence[Array], origins: Sequence[Array], most: int) -> Coordinates | None:
    rows = np.concatenate([table - origin for table, origin in zip(tables, origins)])
    tolerance = 8e-16 * np.concatenate([np.full(len(table), np.abs(table).max()) for table in tables])
    sizes, generators, columns = np.abs(rows).max(1), list[Array](), list[Array]()
    left = sizes > tolerance
    while left.any():
        if len(generators) == most:
            return None
        generator = rows[np.where(left, sizes, np.inf).argmin()]
        largest = np.abs(generator).argmax()
        multiples = np.rint(rows[:, largest] / generator[largest]).clip(-LARGEST_MULTIPLE, LARGEST_MULTIPLE)
        fits = left & (np.abs(rows - np.outer(multiples, generator)).max(1) <= tolerance)
        generators.append(generator)
        columns.append(multiples * fits)
        left &= ~fits
    basis = np.reshape(generators, (len(generators), rows.shape[1]))
    whole = np.reshape(columns, (len(columns), len(rows))).T.astype(np.int64)
    parts = np.split(whole, np.cumsum([len(table) for table in tables[:-1]], dtype=int))
    shifted = [origin + part.min(0) @ basis for origin, part in zip(origins, parts)]
    return Coordinates(basis, shifted, [part - part.min(0) for part in parts])
