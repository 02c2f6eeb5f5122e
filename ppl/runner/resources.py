"""Whether a result will fit in memory."""

import contextlib
import functools
import math
import os
from collections.abc import Mapping
from pathlib import Path

USABLE_SHARE = 0.8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def total_memory() -> float:
    """The machine's bytes, or the container's. Where neither is known, allocation itself will refuse."""
    limits = [
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    ]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(Path(file).read_text()))
    return min(limits)


def require_memory(sizes: Mapping[str, int]) -> None:
    """Refuse to store these bytes, listed by what they are of, if they will not fit."""
    if (needed := sum(sizes.values())) > USABLE_SHARE * total_memory():
        raise MemoryError(
            f"The run would take {needed / 1e9:,.1f} GB, mostly for {max(sizes, key=sizes.__getitem__)}, and "
            f"this machine has {total_memory() / 1e9:,.1f} GB. Take fewer draws with a larger thin=, store "
            "less with keep=[names] or keep={name: every}, store means with average=, or stream the draws to "
            "disk with checkpoint=."
        )
