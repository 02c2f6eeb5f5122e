"""Long runs against real processes and signals: Ctrl-C, SIGKILL, a full disk, and remote workers."""

import _thread
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import numpy as np
import pytest
from run_models import Saboteur, Tripwire, Walk, assert_same, gamma, ising, line, magnet, outside, ridge

import ppl
from ppl.runner import run
from ppl.runner.storage import checkpoint

resource = pytest.importorskip("resource", reason="These tests fork, and send POSIX signals.")
# A fork starts with all code compiled, which keeps these tests quick.
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("interrupt", [ctrl_c, _thread.interrupt_main])
def test_ctrl_c_returns_the_draws_so_far(interrupt, monkeypatch):
    model, options = ising(n=128), dict(sampler="gibbs", warmup=0, seed=1, chains=3, cores=1, thin=20)
    options.update(keep=["H"], average="m")
    ppl.sample(model, draws=1, **options)
    show, sent = run.Run._show, []

    def interrupt_once_all_have_draws(self, tape):
        if not sent and min(tape.counts()) > 100:
            sent.append(time.monotonic())
            threading.Timer(0.02, interrupt).start()
        show(self, tape)

    monkeypatch.setattr(run.Run, "_show", interrupt_once_all_have_draws)
    with pytest.warns(ppl.SamplingWarning, match="interrupted after"):
        idata = ppl.sample(model, draws=10**6, **options)
    assert time.monotonic() - sent[0] < 1
    assert idata.attrs["interrupted"] == idata.posterior.attrs["interrupted"] == 1
    assert idata.posterior.sizes["draw"] == idata.attrs["draws"] >= 5
    assert_same(idata, ppl.sample(model, draws=idata.attrs["draws"], **options), leaving=["posterior_mean"])
    assert (abs(idata.posterior_mean.m) < 0.05).all()


def test_ctrl_c_does_not_wait_for_a_step_that_hangs():
    release, sent = threading.Event(), []
    Tripwire.countdown, Tripwire.action = (
        9,
        lambda: (sent.append(time.monotonic()), ctrl_c(), release.wait(30)),
    )
    with pytest.warns(ppl.SamplingWarning, match="interrupted in warm-up"):
        idata = ppl.sample(gamma(), Tripwire())
    release.set()
    assert time.monotonic() - sent[0] < 1 and idata.posterior.x.shape == (4, 0)


def test_ctrl_c_then_the_same_call(tmp_path, short_rounds):
    options = dict(warmup=20, draws=200, seed=1, chains=2)
    unbroken = ppl.sample(gamma(), Tripwire(), **options)
    Tripwire.countdown, Tripwire.action = 250, lambda: (ctrl_c(), time.sleep(0.2))
    part = ppl.sample(gamma(), Tripwire(), checkpoint=tmp_path, **options).posterior
    assert 0 < part.sizes["draw"] < 200 and np.array_equal(part.x, unbroken.posterior.x[:, part.draw])
    assert_same(unbroken, ppl.sample(gamma(), Tripwire(), checkpoint=tmp_path, **options))


@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_sigkill_at_any_moment(kills, tmp_path, monkeypatch):
    """The rounds are so short that most of the time, and so most kills, fall inside a write."""
    monkeypatch.setattr(run.Run, "_longest_round", lambda self, tune: 3)
    monkeypatch.setattr(checkpoint.Checkpoint, "due", lambda self: True)
    options = dict(warmup=15 * kills, draws=15 * kills, seed=1, chains=2, save_warmup=True, average="x")
    model, rng, phases = magnet(), np.random.default_rng(0), set()
    unbroken = ppl.sample(model, **options)

    def position():
        return checkpoint.Checkpoint(tmp_path).state.get("position", {"warmed": 0, "drawn": 0})

    for kill in range(kills - 1):
        child = FORK.Process(target=ppl.sample, args=[model], kwargs=options | {"checkpoint": tmp_path})
        child.start()
        wait_for(lambda done=25 * kill: position()["warmed"] + position()["drawn"] >= done)
        time.sleep(rng.uniform(0, 0.01))
        child.kill()
        child.join()
        assert child.exitcode in (0, -signal.SIGKILL)
        phases.add((child.exitcode, position()["drawn"] > 0))
    assert {(-signal.SIGKILL, False), (-signal.SIGKILL, True)} <= phases
    assert_same(unbroken, ppl.sample(model, checkpoint=tmp_path, **options))


def with_files_up_to(size, model, options):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    ppl.sample(model, **options)


@pytest.mark.parametrize(("size", "more"), [(100_000, 5000), (10_000, 1)])
def test_a_full_disk_loses_nothing(size, more, tmp_path):
    """The system refuses to write the draws in one case, and the state in the other."""
    options = dict(warmup=50, seed=1, checkpoint=tmp_path)
    first = ppl.sample(line(), draws=10, **options)
    with ProcessPoolExecutor(1, FORK) as pool, pytest.raises(OSError, match=r"could not be written.*intact"):
        pool.submit(with_files_up_to, size, line(), options | {"draws": 10 + more}).result()
    assert np.array_equal(ppl.read_checkpoint(tmp_path).posterior.a[:, :10], first.posterior.a)
    assert_same(ppl.sample(line(), draws=600, **options), ppl.sample(line(), draws=600, warmup=50, seed=1))


@pytest.mark.parametrize(
    ("model", "sampler"), [(ridge, None), (magnet, None), (outside, Walk()), (gamma, "tempering")]
)
def test_a_process_pool_gives_the_local_draws(model, sampler):
    options = dict(draws=50, thin=2, chains=3, seed=1, save_warmup=True, keep=["x"], average="x")
    local = ppl.sample(model(), sampler, **options)
    with ProcessPoolExecutor(2, FORK) as pool:
        assert_same(local, ppl.sample(model(), sampler, executor=pool, **options))


def test_a_worker_s_error_reaches_the_caller():
    Tripwire.countdown, Tripwire.action = 20, lambda: 1 / 0
    with ThreadPoolExecutor(1) as pool, pytest.raises(ZeroDivisionError):
        ppl.sample(gamma(), Tripwire(), executor=pool)


def test_a_checkpoint_outlives_a_broken_pool(tmp_path, short_rounds):
    options = dict(sampler=Saboteur(fuse=str(tmp_path / "fuse")), draws=50, warmup=50, seed=1)
    local = ppl.sample(gamma(), **options)
    (tmp_path / "fuse").touch()
    with ProcessPoolExecutor(1, FORK) as pool, pytest.raises(BrokenProcessPool):
        ppl.sample(gamma(), executor=pool, checkpoint=tmp_path / "run", **options)
    assert ppl.read_checkpoint(tmp_path / "run").attrs["warmup"] == 50
    assert_same(local, ppl.sample(gamma(), checkpoint=tmp_path / "run", **options))


def test_a_dask_cluster_survives_the_death_of_a_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    fuse = tmp_path / "fuse"
    options = dict(sampler={"a": Saboteur(fuse=str(fuse))}, draws=50, warmup=30, chains=2, seed=1)
    local = ppl.sample(line(), **options)
    fuse.touch()
    loopback = dict(host="127.0.0.1", dashboard_address="127.0.0.1:0", local_directory=str(tmp_path))
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **loopback) as cluster,
        distributed.Client(cluster) as client,
    ):
        with pytest.raises(TypeError, match=r"client.get_executor\(\)"):
            ppl.sample(line(), executor=client, **options)
        assert_same(local, ppl.sample(line(), executor=client.get_executor(), **options))
    assert not fuse.exists()


@pytest.mark.slow
def test_an_installation_that_cannot_be_written_to(tmp_path, tmp_path_factory):
    """Files stand where every cache folder would go, which stops even root."""
    package = shutil.copytree(
        Path(ppl.__file__).parent, tmp_path / "ppl", ignore=shutil.ignore_patterns("__pycache__")
    )
    for folder in [package, *filter(Path.is_dir, package.rglob("*"))]:
        (folder / "__pycache__").touch()
    (home := tmp_path / "home").touch()
    # ArviZ 0.23 cannot be imported without a cache folder of its own.
    (caches := tmp_path_factory.mktemp("caches")).joinpath("numba").touch()
    before = sorted(tmp_path.rglob("*"))
    script = (
        "import ppl\n"
        "model = ppl.model(lambda: ppl.prior('x', ppl.Gamma(3, 2)))()\n"
        "print(ppl.__file__, float(ppl.sample(model, seed=1).posterior.x.mean()))"
    )
    environment = {
        "HOME": str(home),
        "XDG_CACHE_HOME": str(caches),
        "PYTHONPATH": str(tmp_path),
        "MPLCONFIGDIR": str(tmp_path.parent / "mpl"),
    }
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path, text=True)
    file, mean = output.split()
    assert file.startswith(str(package)) and abs(float(mean) - 1.5) < 0.1
    assert sorted(tmp_path.rglob("*")) == before
