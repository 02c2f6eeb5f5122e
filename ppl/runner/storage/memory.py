"""Where the rows of a run's tracks go when there is no checkpoint: memory."""

import numpy as np

from ppl.native.memory import Array
from ppl.runner.layout import Track


class MemoryStore:
    """Rows are bytes (chain, draw, width). A run of one round is never copied."""

    def __init__(self, tracks: dict[str, Track]) -> None:
        self.tracks = tracks
        self._parts: dict[str, list[Array]] = {}

    def append(self, key: str, rows: Array) -> None:
        self._parts.setdefault(key, []).append(rows)

    def read(self, key: str, chains: int, width: int) -> Array:
        parts = self._parts.get(key, [np.empty((chains, 0, width), np.uint8)])
        if len(parts) > 1:
            parts[:] = [np.concatenate(parts, axis=1)]
        return parts[0]
