"""Tasks on an Executor that share a large value, such as a model with its data, which each worker keeps.

An Executor cannot address a worker. So a task travels without the value, and a worker that lacks it says so.
The task is then submitted again, and carries the value only once the same worker has refused it twice: until
then it may still reach a worker that has it. Any worker can thus run any task, and a new one can join at any time.
"""

import functools
import itertools
import os
import platform
import uuid
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping
from concurrent import futures
from typing import Any, Generic, TypeVar

from ppl.native.pool import TICK

S = TypeVar("S")
T = TypeVar("T")


class Workers(Generic[S]):
    """An executor's workers, each of which gets its own copy of `shared`, and may add to it."""

    def __init__(self, executor: futures.Executor, shared: S) -> None:
        self._executor, self._shared, self._token = executor, shared, uuid.uuid4().hex
        self._serials = itertools.count()

    def run(
        self, tasks: Mapping[str, Callable[[S], T]], tick: Callable[[], None]
    ) -> Generator[tuple[str, T], None, None]:
        """Each task's label and result, as they finish. Closing the iterator cancels the rest."""
        pending: dict[futures.Future[Any], tuple[str, int]] = {}
        refusers = defaultdict[str, set[str]](set)
        answered: dict[str, int] = {}  # For each worker, the last submission that carried the value for it.

        def submit(label: str, with_shared: bool = False) -> int:
            serial = next(self._serials)
            parcel = _Parcel(self._token, serial, tasks[label], (self._shared,) * with_shared)
            pending[self._executor.submit(_open, parcel)] = label, serial
            return serial

        try:
            for label in tasks:
                submit(label)
            while pending:
                futures.wait(pending, TICK, futures.FIRST_COMPLETED)
                # `wait` never reports a future that was cancelled before a worker took it.
                for future in [future for future in pending if future.done()]:
                    label, serial = pending.pop(future)
                    if future.cancelled():
                        raise Cancelled(f"The executor cancelled {label}, as it does when it is shut down.")
                    refuser, result = future.result()
                    if refuser is None:
                        yield label, result
                    elif refuser in refusers[label] and answered.get(refuser, -1) < serial:
                        answered[refuser] = submit(label, with_shared=True)
                    else:
                        refusers[label].add(refuser)
                        submit(label)
                tick()
        finally:
            for future in pending:
                future.cancel()


class Cancelled(RuntimeError):
    pass


class _Parcel:
    """A plain object, because Dask looks inside tuples and dataclasses. The serial keeps it from reusing a refusal."""

    def __init__(self, token: str, serial: int, task: Callable[[Any], Any], shared: tuple[Any, ...]) -> None:
        self.token, self.serial, self.task, self.shared = token, serial, task, shared


@functools.lru_cache(maxsize=4)
def _kept(_token: str) -> list[Any]:
    """The shared value of a recent call, once it has come to this process."""
    return []


def _open(parcel: _Parcel) -> tuple[str | None, Any]:
    """This worker's name, if it refuses the task. Otherwise None, and the task's result."""
    kept = _kept(parcel.token)
    if not kept:
        kept.extend(parcel.shared)
    return (None, parcel.task(kept[0])) if kept else (f"{platform.node()} {os.getpid()}", None)
