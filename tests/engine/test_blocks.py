"""What the runner gives a plugin, and what it says of one that misbehaves."""

import time
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
import pytest
from run_models import ising

import ppl
from ppl import plugin
from ppl.runner import progress

pytestmark = pytest.mark.filterwarnings("ignore::ppl.SamplingWarning")


@ppl.model
def pair():
    scale = ppl.prior("scale", ppl.Gamma(3, 1))
    ppl.prior("x", ppl.Uniform(0, scale), shape=2)


@ppl.model
def spins():
    ppl.field("x", 2)


@ppl.model
def counts():
    ppl.prior("x", ppl.Binomial(5, 0.5), shape=2)


class Walk(ppl.Sampler):
    stats = {"size": float, "tuning": bool}

    def init(self, target, position, rng):
        return {"position": position, "size": 1.0}

    def step(self, target, state, rng, tune):
        new = state["position"] + state["size"] * rng.normal(size=target.dim)
        accepted = -rng.exponential() < target.log_density(new) - target.log_density(state["position"])
        size = state["size"] * np.exp(0.05 * (accepted - 0.35) * tune)
        return {"position": new if accepted else state["position"], "size": size}, {
            "size": size,
            "tuning": tune,
        }


def test_python_samplers_get_blocks_and_transforms():
    result = ppl.sample(pair(), {"scale": Walk(), "x": Walk()}, draws=3000, warmup=300, seed=1)
    scale, x = result.posterior["scale"].values, result.posterior["x"].values
    assert ((x > 0) & (x < scale[..., None])).all()
    for draws, exact in ((scale, 3), (x[..., 0], 1.5), (x[..., 1] ** 2, 4)):
        assert abs(draws.mean() - exact) < 4 * ppl.diagnostics.mcse(draws) < 0.2 * exact
    assert {"scale_size", "x_size"} <= set(result.sample_stats)


class Undeclared(ppl.Sampler):
    """Its state has entries whose names mean something to the runner only if `provides` has them."""

    handles, joint = {"field"}, False

    def init(self, target, position, rng):
        return {"position": position, "gain": 0.0, "log_density_change": 0.0, "log_density": 7.0}

    def kernel(self, target, state):
        return flip_each


def flip_each(state, target, rng):
    x, current = state.position, plugin.log_density(target, state.position)
    for i in range(target.dim):
        x[i] ^= 1
        proposed = plugin.log_density(target, x)
        if plugin.uniform(rng) * (1 + np.exp(current - proposed)) < 1:
            current = proposed
        else:
            x[i] ^= 1
    return plugin.OK


def test_no_undeclared_key_steers_the_runner():
    assert ppl.anneal(ising(1.0, 6), Undeclared(), seed=1).values["H"] == -72
    result = ppl.sample(ising(0.3, 4), Undeclared(), draws=20, warmup=5, seed=1)
    np.testing.assert_allclose(result.sample_stats["lp"], -0.3 * result.posterior["H"])


def test_a_promise_needs_its_field():
    with pytest.raises(ValueError, match="declares 'log_density', but its state has no such float"):
        sampler = type("Boastful", (Undeclared,), {"provides": {"log_density"}, "init": ppl.Sampler.init})
        ppl.sample(ising(), sampler())


def test_tuning_ends_at_the_first_kept_draw():
    result = ppl.sample(pair(), Walk(), warmup=30, draws=70, save_warmup=True, seed=1)
    early, kept = result.warmup_sample_stats, result.sample_stats
    assert early["tuning"].values.all() and early["tuning"].shape == (4, 30)
    assert not kept["tuning"].values.any() and kept["tuning"].shape == (4, 70)
    assert (kept["size"].values == early["size"].values[:, -1:]).all()


def test_python_samplers_resume_from_a_checkpoint(tmp_path):
    def run(**options):
        return ppl.sample(pair(), {"scale": Walk(), "x": Walk()}, warmup=50, seed=1, **options).posterior["x"]

    run(draws=17, checkpoint=tmp_path)
    assert np.array_equal(run(draws=60, checkpoint=tmp_path), run(draws=60))


def test_python_samplers_show_progress_within_a_round(monkeypatch):
    shown = []
    monkeypatch.setattr(progress.Progress, "show", lambda self, phase, done, total: shown.append(done))

    class Waiting(Walk):
        def step(self, target, state, rng, tune):
            state["steps"] = steps = state.get("steps", 0) + 1
            for _ in range(2000 if steps == 6 else 0):
                if 5 not in shown:
                    time.sleep(0.01)
            return state, {"size": 0.0, "tuning": tune}

    ppl.sample(pair(), Waiting(), warmup=0, draws=10, chains=1, seed=1)
    assert 5 in shown and shown[-1] == 10


@dataclass(frozen=True)
class Rogue(ppl.Sampler):
    result: Any

    handles = {"continuous", "finite", "field"}
    stats = {"count": int}

    def step(self, target, state, rng, tune):
        return self.result


def moved(position, **stats):
    return {"position": position}, {"count": 1} | stats


@pytest.mark.parametrize(
    ("model", "result", "message"),
    [
        (pair, moved(np.zeros(3)), r"shape \(3,\), but the block's is \(2,\)"),
        (pair, moved(0.0), r"shape \(\)"),
        (pair, moved([0, np.nan]), "'x' the position nan"),
        (pair, moved([np.inf, 0]), "'x' the position inf"),
        (pair, moved([None, 0]), "not of real numbers"),
        (pair, {"position": np.zeros(2)}, "its state and a dict of statistics"),
        (pair, ({"place": 0}, {}), "not one with"),
        (pair, moved([0, 0], other=1), r"\['count', 'other'\], but declares \['count'\]"),
        (pair, moved([0, 0], count=np.nan), "count=nan, but declares one int"),
        (pair, moved([0, 0], count=0.5), "count=0.5"),
        (pair, moved([0, 0], count=np.ones(2)), "count=array"),
        (spins, moved([1, -1]), "position -1. A field's position holds codes from 0 to 1"),
        (spins, moved(np.array([0, 2], np.uint8)), "position 2"),
        (counts, moved([1, 2.5]), "position 2.5. It must be a whole number"),
        (counts, moved([6, 0]), "position 6"),
    ],
)
def test_a_python_step_at_fault_is_named(model, result, message):
    with pytest.raises((TypeError, ValueError), match=f"Rogue.step .*{message}"):
        ppl.sample(model(), {"x": Rogue(result)}, seed=1)


def spoil_once(state, target, rng):
    state.steps += 1
    state.position[1] = state.value if state.steps == 3 else 0
    return plugin.OK if state.value != 99 else 0


@dataclass(frozen=True)
class Spoiler(ppl.Sampler):
    value: float
    size: int = 2

    handles = Rogue.handles

    def init(self, target, position, rng):
        return {"position": np.resize(position, self.size), "steps": 0, "value": float(self.value)}

    def kernel(self, target, state):
        return spoil_once


@pytest.mark.parametrize(
    ("model", "sampler", "message"),
    [
        (pair, Spoiler(np.nan), "Spoiler.kernel gave 'x' the position nan"),
        (pair, Spoiler(-np.inf), "Spoiler.kernel gave 'x' the position -inf"),
        (pair, Spoiler(0, size=3), r"Spoiler.init gave a position of shape \(3,\)"),
        (pair, Spoiler(99), "Spoiler.* did not return OK"),
        (spins, Spoiler(2), "Spoiler.kernel gave 'x' the position 2"),
        (counts, Spoiler(0.5), "Spoiler.kernel gave 'x' the position 0.5"),
    ],
)
def test_a_kernel_at_fault_is_named_even_for_one_step_of_warm_up(model, sampler, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        ppl.sample(model(), {"x": sampler}, seed=1)


def test_a_kernel_that_does_not_compile_is_named():
    class Forgetful(Spoiler):
        def init(self, target, position, rng):
            return {"position": position}

    with pytest.raises(numba.TypingError) as caught:
        ppl.sample(pair(), Forgetful(0), seed=1)
    named, advice = caught.value.__notes__
    assert named == "This is Forgetful's kernel, whose state has position."
    assert "return plugin.OK" in advice


def climb(state, target, rng):
    plugin.log_density_and_gradient(target, state.position, state.slope)
    return plugin.OK


def test_a_kernel_that_calls_what_it_did_not_declare_is_told_so():
    class Climber(ppl.Sampler):
        def init(self, target, position, rng):
            return {"position": position, "slope": position.copy()}

        def kernel(self, target, state):
            return climb

    with pytest.raises(ValueError, match=r"Climber\.kernel .* Add 'gradient' to its needs"):
        ppl.sample(pair(), Climber(), seed=1)
