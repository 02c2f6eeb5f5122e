"""Whether a run will fit in memory."""

import contextlib
import functools
from collections.abc import Mapping
from pathlib import Path

import psutil

from ppl.runner.job import Job

USABLE_SHARE = 0.8
CHAINS = "the chains themselves"
_COPIES, _COPIES_TO_SAVE = 2, 5
"""How many times a chain holds its values, and how many more copies a snapshot and its probes make."""
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def total_memory() -> float:
    """The machine's bytes, or the container's."""
    limits: list[int] = [psutil.virtual_memory().total]
    for file in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
            limits.append(int(Path(file).read_text()))
    return min(limits)


def chain_bytes(job: Job, saved: bool) -> int:
    """Roughly what one chain takes, from shapes alone. A `saved` chain is copied after each round."""
    total, copies = 8192, _COPIES + _COPIES_TO_SAVE * saved
    for names, sampler in job.assigned:
        for name in names:
            is_field = name in job.model.discrete_fields
            each = copies * (1 if is_field else 8) + sampler.bytes_per_element(is_field)
            total += job.model.variables[name].node.size * each
    return total


def require_memory(sizes: Mapping[str, int]) -> None:
    """Refuse to allocate these bytes, listed by what they are for, if they will not fit."""
    if (needed := sum(sizes.values())) > USABLE_SHARE * total_memory():
        largest = max(sizes, key=sizes.__getitem__)
        advice = (
            "Run fewer chains= at a time, or a smaller model."
            if sizes.get(CHAINS, 0) > USABLE_SHARE * total_memory() or largest == CHAINS
            else "Take fewer draws with a larger thin=, store less with keep=[names] or keep={name: every}, store "
            "means with average=, or stream the draws to disk with checkpoint=."
        )
        raise MemoryError(
            f"The run would take {needed / 1e9:,.1f} GB, mostly for {largest}, and this machine has "
            f"{total_memory() / 1e9:,.1f} GB. {advice}"
        )
