"""Advancing all chains by some iterations, on threads, while the caller's thread shows progress."""

from collections.abc import Sequence
from concurrent import futures
from types import TracebackType

from tqdm.auto import tqdm

from ppl.native.memory import Array
from ppl.runner.chain import NO_PLAN, Chain
from ppl.runner.driver import ITERATIONS, STOP


class Rounds:
    def __init__(self, chains: Sequence[Chain], cores: int, total: int, progress: bool) -> None:
        self.chains, self.total, self.progress = chains, total, progress
        self._pool = futures.ThreadPoolExecutor(cores, "ppl")
        self._bar: tqdm | None = None

    def __enter__(self) -> "Rounds":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        for chain in self.chains if error else ():
            chain.control[STOP] = 1
        self._pool.shutdown()
        if self._bar is not None:
            self._show()
            self._bar.close()

    def run(self, count: int, tune: bool, plans: Sequence[Array] | None = None) -> None:
        plans = plans or [NO_PLAN] * len(self.chains)
        pending = {
            self._pool.submit(chain.advance, count, tune, plan) for chain, plan in zip(self.chains, plans)
        }
        while pending:
            done, pending = futures.wait(pending, 0.2, futures.FIRST_EXCEPTION)
            for future in done:
                future.result()
            if pending and self.progress:
                self._show()

    def _show(self) -> None:
        if self._bar is None:
            self._bar = tqdm(total=self.total * len(self.chains), desc="Sampling", disable=None)
        self._bar.update(sum(int(chain.control[ITERATIONS]) for chain in self.chains) - self._bar.n)
