"""Sharing one step among threads, from compiled code.

The workers are Python threads that wait in compiled code, on CPython's own locks, which are portable and
need no GIL. Waking one takes tens of microseconds.
"""

import ctypes
import threading
import weakref
from typing import Any

from ppl.native.jit import entry, inline
from ppl.native.memory import address, call
from ppl.native.record import Workspace

_ALLOCATE, _FREE, _ACQUIRE, _RELEASE = (
    int(ctypes.cast(getattr(ctypes.pythonapi, f"PyThread_{name}_lock"), ctypes.c_void_p).value or 0)
    for name in ("allocate", "free", "acquire", "release")
)
_on_lock = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int)


class Worker(Workspace):
    """Releasing the lock `begin` makes it call `function(job)`, after which it releases `end`."""

    acquire: int = _ACQUIRE
    release: int = _RELEASE
    begin: int
    end: int
    function: int = 0
    job: int = 0


class Team(Workspace):
    """The calling thread and `size - 1` workers, which end when the team is freed."""

    workers: list[Worker]

    def __init__(self, size: int) -> None:
        super().__init__(workers=[Worker(begin=_held_lock(), end=_held_lock()) for _ in range(size - 1)])
        for worker in self.workers:
            threading.Thread(target=_work, args=(worker,), name="ppl-team", daemon=True).start()
            weakref.finalize(self, _dismiss, worker).atexit = False


@inline
def in_parallel(team: Team, function: int, jobs: Any, count: int) -> None:
    """Call a C function on each of the first `count` jobs at once, and wait for all. The team must be that large."""
    for k in range(1, count):
        worker = team.workers[k - 1]
        worker.function, worker.job = function, address(jobs[k])
        call(worker.release, (worker.begin,))
    call(function, (jobs[0],))
    for k in range(1, count):
        worker = team.workers[k - 1]
        call(worker.acquire, (worker.end, 1))


def _held_lock() -> int:
    lock: int = ctypes.CFUNCTYPE(ctypes.c_int64)(_ALLOCATE)()
    _on_lock(_ACQUIRE)(lock, 1)
    return lock


def _dismiss(worker: Worker) -> None:
    worker.function = 0
    _on_lock(_RELEASE)(worker.begin, 0)


def _work(worker: Worker) -> None:
    _serve(worker)
    for lock in (worker.begin, worker.end):
        _on_lock(_RELEASE)(lock, 0)
        _on_lock(_FREE)(lock, 0)


@entry
def _serve(worker: Worker) -> None:
    while True:
        call(worker.acquire, (worker.begin, 1))
        if worker.function == 0:
            return
        call(worker.function, (worker.job,))
        call(worker.release, (worker.end,))
