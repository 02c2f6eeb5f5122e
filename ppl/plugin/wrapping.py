"""For samplers that wrap samplers."""

import functools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from ppl.engine.registry import find_sampler
from ppl.engine.sampler import Sampler, State
from ppl.engine.sweep import adapt, reports
from ppl.engine.target import Target
from ppl.native.jit import inline
from ppl.native.memory import Array, address_of, copy_bytes
from ppl.native.record import Workspace


class Wrapper(Sampler):
    """The base of a sampler that advances `target.fork(self.sampler)`. It passes warm-up on to that sampler.

    It reports the statistics of that sampler's last step, unless a subclass declares `stats` of its own.
    """

    sampler: str | Sampler

    @functools.cached_property
    def needs(self) -> Set[str]:  # type: ignore[override]
        return find_sampler(self.sampler).needs & {"normaliser"}

    @functools.cached_property
    def stats(self) -> Mapping[str, type]:  # type: ignore[override]
        return find_sampler(self.sampler).stats

    def borrowed_stats(self, target: Target) -> Mapping[str, Array]:
        blocks = target.fork(self.sampler).blocks
        return blocks[0].cells if blocks and type(self).stats is Wrapper.stats else {}

    @functools.cached_property
    def handles(self) -> Set[str]:  # type: ignore[override]
        return find_sampler(self.sampler).handles

    @functools.cached_property
    def joint(self) -> bool:  # type: ignore[override]
        return find_sampler(self.sampler).joint

    def untransformed(self, names: Sequence[str]) -> Iterable[str]:
        return find_sampler(self.sampler).untransformed(names)

    def warmup(self, target: Target) -> int:
        return target.fork(self.sampler).warmup()

    def windows(self, target: Target, length: int) -> Iterable[int]:
        return target.fork(self.sampler).windows(length)

    def adapt(self, targets: Sequence[Target], states: Sequence[State], done: int, length: int) -> None:
        adapt([target.fork(self.sampler) for target in targets], done, length)

    def report(self, targets: Sequence[Target], states: Sequence[State]) -> Mapping[str, Any]:
        return reports([target.fork(self.sampler) for target in targets])[0]


class _Copy(Workspace):
    to: int
    source: int
    size: int


def _copy(to: Array, source: Array) -> _Copy:
    alike = (to.size, to.dtype) == (source.size, source.dtype)
    if not (alike and to.flags.c_contiguous and source.flags.c_contiguous):
        raise ValueError(
            "Copies takes pairs of C-contiguous arrays of one size and dtype, but got "
            f"{to.dtype}{list(to.shape)} and {source.dtype}{list(source.shape)}."
        )
    return _Copy(to=address_of(to), source=address_of(source), size=to.nbytes)


class Copies(Workspace):
    """Some `pairs` (to, source) of arrays. A call, or `copy_all` in a kernel, overwrites each `to`."""

    pairs: list[_Copy]

    def __init__(self, pairs: Iterable[tuple[Array, Array]]) -> None:
        self._arrays = list(pairs)
        super().__init__(pairs=[_copy(to, source) for to, source in self._arrays])

    def __call__(self) -> None:
        for to, source in self._arrays:
            to[...] = source


@inline
def copy_all(copies: Copies) -> None:
    """In a kernel, overwrite each destination of some `Copies` with its source."""
    for k in range(len(copies.pairs)):
        pair = copies.pairs[k]
        copy_bytes(pair.to, pair.source, pair.size)
