"""Checkpoints: resuming gives the unbroken run, and nothing that goes wrong loses what was stored."""

import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from collections import deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import run_models
from run_models import (
    INPUTS,
    Tripwire,
    Walk,
    X,
    Y,
    assert_same,
    gamma,
    ising,
    line,
    magnet,
    outside,
    ridge,
    switch,
)

import ppl
from ppl.engine.snapshot import restore, snapshot
from ppl.runner import resources, run
from ppl.runner.storage import checkpoint

TESTS = Path(run_models.__file__).parent


class Crash(Exception):
    pass


def crashing(monkeypatch, call, commits):
    """Make a call again and again, each time losing all that follows its first few commits."""
    commit, crashes = checkpoint.Checkpoint.commit, 0

    def fragile(self, state):
        if next(left, None) is None:
            raise Crash
        commit(self, state)

    monkeypatch.setattr(checkpoint.Checkpoint, "commit", fragile)
    while True:
        left = iter(range(commits))
        try:
            return call(), crashes
        except Crash:
            crashes += 1


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


CASES = {
    "nuts": (ridge, "nuts"),
    "random-walk": (line, "random-walk"),
    "slice": (line, "slice"),
    "metropolis": (gamma, ppl.samplers.Metropolis(lambda x: ppl.LogNormal(np.log(x), 0.7))),
    "python": (line, {"a": Walk(), "b": Walk()}),
    "discrete": (switch, None),
    "external": (outside, None),
    "field": (ising, None),
    "wolff": (ising, "wolff"),
    "magnet": (magnet, None),
    "exchange": (run_models.picture, None),
    "tempering": (line, "tempering"),
    "tempered field": (ising, "tempering"),
    "smc": (line, ppl.samplers.SMC(particles=50)),
}


@pytest.mark.parametrize("case", CASES)
def test_every_sampler_resumes_bit_for_bit(case, tmp_path, monkeypatch, short_rounds):
    model, sampler = CASES[case]
    options = dict(draws=60, warmup=100, thin=2, chains=2, seed=5, save_warmup=True)
    unbroken = ppl.sample(model(), sampler, **options)
    resumed, crashes = crashing(
        monkeypatch, lambda: ppl.sample(model(), sampler, checkpoint=tmp_path, **options), 2
    )
    assert crashes >= 3
    assert_same(unbroken, resumed)
    np.testing.assert_equal(unbroken.attrs | {"sampling_time": 0}, resumed.attrs | {"sampling_time": 0})


def test_a_run_of_its_own_length_resumes(tmp_path, monkeypatch, short_rounds):
    monkeypatch.setattr(run.Run, "_longest_round", lambda self, tune: 701)
    options = dict(seed=1, draws=50, init=[{"x": 2000.0}, {"x": 1.0}], chains=2, keep=[], average="x")
    options.update(sampler=ppl.samplers.RandomWalk(scale=1.0), until=ppl.Precision(ess=300))
    unbroken = ppl.sample(gamma(), **options)
    assert unbroken.attrs["warmup"] > 3000 and unbroken.attrs["draws"] > 500
    resumed, _ = crashing(monkeypatch, lambda: ppl.sample(gamma(), checkpoint=tmp_path, **options), 1 + 1)
    assert_same(unbroken, resumed)


def test_more_draws_extend_and_fewer_cut(tmp_path):
    options = dict(keep={"H": 1, "x": 7}, thin=2)
    first = ppl.sample(ising(), draws=30, checkpoint=tmp_path / "new" / "run", **options)
    longer = ppl.sample(ising(), draws=100, checkpoint=str(tmp_path / "new" / "run"), **options)
    assert_same(longer, ppl.sample(ising(), draws=100, seed=first.attrs["seed"], **options))
    assert_same(first, ppl.sample(ising(), draws=30, checkpoint=tmp_path / "new" / "run", **options))
    ppl.sample(ising(), draws=30, average="m", checkpoint=tmp_path / "means")
    with pytest.raises(ValueError, match="averages are over 30 draws"):
        ppl.sample(ising(), draws=20, average="m", checkpoint=tmp_path / "means")


def test_draws_stream_to_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "total_memory", lambda: 8e6)
    monkeypatch.setattr(run, "ROUND_BYTES", 2**19)
    monkeypatch.setattr(checkpoint, "LOADED_BYTES", 2**20)
    model, options = ising(n=64), dict(sampler="gibbs", warmup=0, seed=1)
    start = ppl.sample(model, draws=100, **options)
    with pytest.raises(MemoryError, match="checkpoint="):
        ppl.sample(model, draws=2000, **options)
    tracemalloc.start()
    idata = ppl.sample(model, draws=2000, checkpoint=tmp_path, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6 < idata.posterior.x.nbytes / 4
    assert np.array_equal(idata.posterior.x[:, :100], start.posterior.x)
    assert np.allclose(idata.posterior.x[:, -1].mean(["x_dim_0", "x_dim_1"]), idata.posterior.m[:, -1])


def test_numpy_alone_reads_the_files(tmp_path):
    idata = ppl.sample(line(), draws=25, chains=3, checkpoint=tmp_path, save_warmup=True, warmup=10)
    rows = np.load(tmp_path / "values1.npy", allow_pickle=False)
    assert np.array_equal(rows["posterior/ends"].swapaxes(0, 1), idata.posterior.ends)
    assert np.array_equal(rows["posterior/steep"].T, idata.posterior.steep)
    with np.load(tmp_path / "state.npz", allow_pickle=False) as state:
        assert json.loads(state["manifest"].tobytes())["format"] == 1
    assert_same(idata, ppl.read_checkpoint(tmp_path), leaving=INPUTS)


def test_a_checkpoint_of_format_1_opens_and_goes_on(tmp_path):
    """The stored folder is never regenerated: every later release must pass this."""
    folder = shutil.copytree(TESTS / "runner" / "format1", tmp_path / "run")
    stored = ppl.read_checkpoint(folder).posterior
    assert stored.a.shape == (2, 10) and stored.end.values.tolist() == ["left", "right"]
    assert np.allclose(stored.ends.sel(end="left"), stored.b - 2 * stored.a)
    data = np.arange(5.0), np.array([0.25, 1.0, 2.5, 2.75, 4.5])
    idata = ppl.sample(line(*data), Walk(), chains=2, warmup=20, draws=30, seed=1, checkpoint=folder)
    assert idata.posterior.a.shape == (2, 30) and np.array_equal(idata.posterior.a[:, :10], stored.a)


def nudged(values):
    return np.append(values[:-1], values[-1] + 1e-8)


@pytest.mark.parametrize(
    ("model", "changes", "words"),
    [
        (gamma, {}, "another model: 'a'"),
        (lambda: line(X, nudged(Y)), {}, "other data for 'y'"),
        (lambda: line(nudged(X), Y), {}, "what 'y' is computed from"),
        (lambda: line(spread=11), {}, "what 'a' is computed from"),
        (line, {"seed": 2}, "seed=1, not 2"),
        (line, {"chains": 2}, "chains=4, not 2"),
        (line, {"thin": 2}, "thin"),
        (line, {"warmup": None}, "warmup"),
        (line, {"keep": ["a"]}, "keep"),
        (line, {"init": {"a": 1}}, "another init"),
        (line, {"sampler": ppl.samplers.NUTS(target_accept=0.95)}, "other samplers"),
    ],
)
def test_another_run_is_refused(model, changes, words, tmp_path):
    options = dict(draws=10, warmup=10, seed=1, checkpoint=tmp_path)
    ppl.sample(line(), **options)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=words):
        ppl.sample(model(), **options | changes)
    assert contents(tmp_path) == before


def test_what_hides_in_functions_is_noticed(tmp_path, monkeypatch):
    def stepping(size):
        return ppl.samplers.Metropolis(lambda x: ppl.Normal(x, size))

    options = dict(draws=10, warmup=10, checkpoint=tmp_path)
    ppl.sample(outside(), stepping(1.0), **options)
    with pytest.raises(ValueError, match="other samplers"):
        ppl.sample(outside(), stepping(2.0), **options)
    monkeypatch.setattr(run_models.well, "function", lambda x, depth: -depth * x**2)
    with pytest.raises(ValueError, match="what 'well' is computed from"):
        ppl.sample(outside(), stepping(1.0), **options)


def flip(file):
    data = bytearray(file.read_bytes())
    data[data.index(b"seed") if file.suffix == ".npz" else -9] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("name", ["state.npz", "values1.npy"])
@pytest.mark.parametrize("harm", [flip, os.remove, lambda file: os.truncate(file, file.stat().st_size // 2)])
def test_damage_is_found_and_nothing_is_overwritten(name, harm, tmp_path):
    ppl.sample(line(), draws=10, warmup=10, checkpoint=tmp_path)
    harm(tmp_path / name)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="damaged"):
        ppl.sample(line(), draws=20, warmup=10, checkpoint=tmp_path)
    assert contents(tmp_path) == before


def test_other_files_and_newer_formats_are_left_alone(tmp_path, monkeypatch):
    (tmp_path / "thesis.tex").write_text("mine")
    for path, words in ((tmp_path, "not a checkpoint"), (tmp_path / "thesis.tex", "is a file")):
        with pytest.raises(ValueError, match=words):
            ppl.sample(line(), checkpoint=path)
    assert contents(tmp_path) == {"thesis.tex": b"mine"}
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 2)
        ppl.sample(line(), draws=5, warmup=5, checkpoint=tmp_path / "run")
    with pytest.raises(ValueError, match=r"has format 2.*Upgrade"):
        ppl.read_checkpoint(tmp_path / "run")


def test_a_second_writer_in_this_process_is_refused(tmp_path):
    Tripwire.countdown, Tripwire.action = 5, lambda: ppl.sample(gamma(), Tripwire(), checkpoint=tmp_path)
    with pytest.raises(RuntimeError, match="Another run is writing"):
        ppl.sample(gamma(), Tripwire(), checkpoint=tmp_path)
    assert ppl.sample(gamma(), Tripwire(), draws=5, checkpoint=tmp_path).posterior.x.shape == (4, 5)


def test_a_state_that_cannot_be_stored_is_named_before_sampling(tmp_path):
    class Hoarder(Walk):
        def init(self, target, position, rng):
            return super().init(target, position, rng) | {"engine": object()}

    with pytest.raises(TypeError, match=r"Hoarder's state\['engine'\] is a object"):
        ppl.sample(gamma(), Hoarder(), checkpoint=tmp_path, draws=10**9)


def test_states_of_every_plain_kind_survive_the_file(tmp_path):
    @dataclass(frozen=True)
    class Moments:
        mean: float

    Pair = namedtuple("Pair", "low high")

    def state(k):
        return {
            (1, "key"): [np.float32(k / 3), np.bool_(k), None, 2**100 * k, float("inf") * k, "$array"],
            "$array": np.full((2, k), 0.1, order="F"),
            "objects": (Pair(k, 2), Moments(k / 7), deque(range(k), 5)),
            "rng": np.random.Generator(np.random.Philox(k)),
        }

    stored = checkpoint.Checkpoint(tmp_path)
    stored.commit({"it": snapshot(state(3))})
    found, wanted = restore(state(1), checkpoint.Checkpoint(tmp_path).state["it"]), state(3)
    assert found.pop("rng").random() == wanted.pop("rng").random()
    assert repr(found) == repr(wanted) and found["$array"].flags.f_contiguous


def test_another_interpreter_resumes(tmp_path):
    script = (
        "import ppl, run_models as m, sys\n"
        "ppl.sample(m.outside(), m.Walk(), draws=20, warmup=20, seed=1, checkpoint=sys.argv[1])"
    )
    path = os.pathsep.join([str(TESTS), str(Path(ppl.__file__).parent.parent)])
    environment = os.environ | {"PYTHONHASHSEED": "123", "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, check=True, timeout=300)
    options = dict(draws=50, warmup=20, seed=1)
    resumed = ppl.sample(outside(), Walk(), checkpoint=tmp_path, **options)
    assert_same(resumed, ppl.sample(outside(), Walk(), **options))
