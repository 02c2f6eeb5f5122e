"""A checkpoint between two processes, by what every system has: no fork, and no signal."""

import multiprocessing
import time

import pytest
from run_models import Walk, gamma

import ppl


def test_a_second_process_may_read_but_not_write_until_the_first_dies(tmp_path):
    options = dict(sampler=Walk(0.01), warmup=0, seed=1, checkpoint=tmp_path, progress=False)
    spawn = multiprocessing.get_context("spawn")
    child = spawn.Process(target=ppl.sample, args=[gamma()], kwargs=options | {"draws": 10**7})
    child.start()
    try:
        deadline, drawn = time.monotonic() + 300, 0
        while not drawn:  # These reads race with the writer's commits.
            assert time.monotonic() < deadline and child.is_alive()
            time.sleep(0.05)
            if (tmp_path / "state.npz").exists():
                drawn = ppl.read_checkpoint(tmp_path).posterior.sizes["draw"]
        with pytest.raises(RuntimeError, match="Another run is writing"):
            ppl.sample(gamma(), draws=drawn, **options)
    finally:
        child.kill()
        child.join()
    assert ppl.sample(gamma(), draws=drawn, **options).posterior.sizes["draw"] == drawn
