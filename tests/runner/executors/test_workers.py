"""A shared value travels to each worker once, whatever order the executor hands out tasks in."""

import itertools
import multiprocessing
import os
from concurrent import futures

import numpy as np
import pytest
from run_models import assert_same, line

import ppl
from ppl.runner import run
from ppl.runner.executors import workers
from ppl.runner.job import Job


class Pretence(futures.Executor):
    """Runs each task at once, as the worker whose turn it is."""

    def __init__(self, turns, monkeypatch):
        self.turns, self.kept, self.deliveries = turns, {}, []
        monkeypatch.setattr(workers, "_kept", lambda token: self.kept.setdefault((self.worker, token), []))
        monkeypatch.setattr(workers.platform, "node", lambda: str(self.worker))

    def submit(self, function, parcel):
        self.worker, future = next(self.turns), futures.Future()
        self.deliveries += [self.worker] * len(parcel.shared)
        future.set_result(function(parcel))
        return future


@pytest.mark.parametrize(("count", "tasks"), [(1, 4), (2, 1), (3, 1), (8, 4), (4, 16), (5, 3)])
@pytest.mark.parametrize("order", ["in turn", "at random"])
def test_deliveries_do_not_grow_with_the_rounds(order, count, tasks, monkeypatch):
    rng = np.random.default_rng(0)
    turns = itertools.cycle(range(count)) if order == "in turn" else iter(lambda: rng.integers(count), None)
    executor = Pretence(turns, monkeypatch)
    team, work = workers.Workers(executor, 100), {str(k): k.__add__ for k in range(tasks)}
    for _ in range(300):
        assert dict(team.run(work, lambda: None)) == {str(k): 100 + k for k in range(tasks)}
    before = len(executor.deliveries)
    for _ in range(300):
        list(team.run(work, lambda: None))
    assert len(executor.deliveries) == before


def test_a_fresh_process_gets_the_model_once(monkeypatch):
    sent = []
    monkeypatch.setattr(run.Run, "_longest_round", lambda self, tune: 10)
    monkeypatch.setattr(Job, "__getstate__", lambda job: sent.append(os.getpid()) or vars(job), raising=False)
    options = dict(warmup=50, draws=100, seed=1)
    local = ppl.sample(line(), **options)
    with futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same(local, ppl.sample(line(), executor=pool, **options))
    assert len(sent) == 1
