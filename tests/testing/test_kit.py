"""The conformance kit passes what is correct, and says what is wrong with what is not."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl.testing import ConformanceError, check_sampler, invariance
from ppl.testing.cases import cases
from ppl.testing.invariance import STAGES
from ppl.testing.trial import Fault, Trial


@dataclass(frozen=True)
class Langevin(ppl.Sampler):
    """Metropolis with a bounded drift up the gradient, and one fault to choose."""

    fault: str = ""

    needs = {"gradient"}

    def init(self, target, position, rng):
        state = {"position": position, "size": 1.0, "own": np.random.default_rng(0)}
        state["logp" if self.fault == "stale by another name" else "log_density"] = target.log_density(
            position
        )
        counter = iter(range(10**9))
        return state | {"count": lambda: next(counter)}

    def step(self, target, state, rng, tune):
        rng = {"fresh": np.random.default_rng, "own": lambda: state["own"]}.get(self.fault, lambda: rng)()
        x, size, cache = state["position"], state["size"], "logp" if "logp" in state else "log_density"
        if self.fault == "hidden":
            size *= 1 + state["count"]() % 7
        if target.changed and not self.fault.startswith("stale"):
            state[cache] = target.log_density(x)
        noise = rng.normal(size=target.dim)
        new = x + size * (noise + 0.5 * np.tanh(target.log_density_and_gradient(x)[1]))
        logp, slope = target.log_density_and_gradient(new)
        back = (x - new) / size - 0.5 * np.tanh(slope)
        hastings = 0 if self.fault == "no Hastings" else (noise @ noise - back @ back) / 2
        accepted = -rng.exponential() < logp - state[cache] + hastings
        if accepted and self.fault != "stuck":
            state["position"], state[cache] = new, logp
        if tune or self.fault == "adapts":
            state["size"] *= np.exp(0.05 * (accepted - 0.5))
        return state, {}

    def warmup(self, target):
        return 30


@dataclass(frozen=True)
class Flip(ppl.Sampler):
    always: bool = False

    handles = {"field"}

    def init(self, target, position, rng):
        if target.parts[0].bounds[1] > 1:
            raise ValueError("Flip takes fields of two values.")
        return {"position": position}

    def step(self, target, state, rng, tune):
        new = state["position"].copy()
        new[rng.integers(target.dim)] ^= 1
        gain = target.log_density(new) - target.log_density(state["position"])
        return {"position": new} if self.always or -rng.exponential() < gain else state, {}

    def warmup(self, target):
        return 0


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (Langevin("no Hastings"), "invariance on the skewed target.*standard errors off.*Hastings term"),
        (Langevin("stale"), "two-block skewed target. Its cached density is stale.*target.changed"),
        (Langevin("stale by another name"), r"cached density can go stale: it uses state\['logp'\]"),
        (Langevin("fresh"), "same seed gave other draws. Take every random number from the generator"),
        (Langevin("own"), "ignores its generator"),
        (Langevin("hidden"), "resumed from a checkpoint differs"),
        (Langevin("adapts"), r"tuning is not frozen: state\['size'\]"),
        (Langevin("stuck"), "never moved"),
        (Flip(always=True), "invariance on the Ising target.*must sometimes be rejected"),
    ],
    ids=lambda value: repr(value) if isinstance(value, ppl.Sampler) else "",
)
def test_a_planted_fault_fails_with_its_own_message(sampler, message):
    with pytest.raises(ConformanceError, match=f"^{type(sampler).__name__} fails .*{message}"):
        check_sampler(sampler, draws=100)


def test_the_same_samplers_pass_without_their_faults():
    assert set(check_sampler(Langevin(), draws=100).values()) == {"passed"}
    outcomes = check_sampler(Flip(), draws=100)
    assert outcomes.pop("shapes on the Potts target") == "declined: Flip takes fields of two values."
    assert set(outcomes.values()) == {"passed"} and "invariance on the two-block Ising target" in outcomes


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda state: ({"position": np.zeros(7)}, {}),
            r"shapes .* Odd.step gave a position of shape \(7,\)",
        ),
        (lambda state: state["position"] + np.zeros(7), "shapes .* ValueError: operands"),
        (lambda state: ({"position": state["position"] * 0 + 1e300}, {}), "zero density"),
    ],
)
def test_an_accident_is_no_refusal(step, message):
    class Odd(ppl.Sampler):
        def step(self, target, state, rng, tune):
            return step(state)

    with pytest.raises(ConformanceError, match=message):
        check_sampler(Odd())


def test_declining_everything_is_no_pass():
    class Shy(ppl.Sampler):
        def init(self, target, position, rng):
            raise ValueError("Shy would rather not.")

    with pytest.raises(ConformanceError, match=r"no target\. It declined: Shy would rather not"):
        check_sampler(Shy())


@pytest.mark.parametrize("case", cases(), ids=lambda case: case.name)
def test_exact_draws_have_the_exact_means(case):
    rng = np.random.default_rng(1)
    draws = [case.draw(rng) for _ in range(2000)]
    stacked = {name: np.array([[draw[name] for draw in draws]]) for name in draws[0]}
    for values, exact in case.quantities(stacked).values():
        assert abs(values.mean() - exact) < 4 * stats.sem(values[0])


def test_the_false_alarm_rate_is_as_stated():
    assert len(cases()) * np.prod([chance for _, chance in STAGES]) < 1e-4


def slow(*samplers):
    return [pytest.param(sampler, marks=pytest.mark.slow) for sampler in samplers]


QUICK = ["nuts", "random-walk", "slice", "gibbs", "field"]
SLOW = ["single-site", "wolff", "swendsen-wang", "swap", "exchange", "tempering", "smc"]
CONFIGURED = [
    ppl.samplers.Metropolis(ppl.Normal(0.2, 0.7)),
    ppl.samplers.Metropolis(ppl.DiscreteUniform(-1, 2)),
    ppl.samplers.RandomWalk(scale=0.5),
    ppl.samplers.Swap(conserve=False),
]


def test_every_built_in_is_listed_here():
    assert set(QUICK + SLOW) == set(ppl.engine.registry._ours())


@pytest.mark.parametrize("sampler", [*QUICK, *slow(*SLOW, *CONFIGURED)], ids=str)
def test_a_built_in_passes(sampler):
    outcomes = check_sampler(sampler)
    assert any(check.startswith("invariance") for check in outcomes)
    if sampler in QUICK:
        assert set(outcomes.values()) == {"passed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "name"),
    [
        (ppl.samplers.RandomWalk(scale=0.1), "skewed"),
        (ppl.samplers.Slice(), "finite"),
        (ppl.samplers.Swap(), "Ising"),
    ],
)
def test_one_stage_raises_false_alarms_at_its_nominal_rate(sampler, name, monkeypatch):
    """Also for a slow sampler, and for one that keeps each chain's counts."""
    (case,), seeds, alarms = [case for case in cases() if case.name == name], 400, 0
    monkeypatch.setattr(invariance, "STAGES", STAGES[:1])
    for seed in range(seeds):
        try:
            invariance.invariance(Trial(sampler, case, seed, 100))
        except Fault:
            alarms += 1
    print(f"{alarms} of {seeds}")
    assert stats.binom.sf(alarms - 1, seeds, STAGES[0][1]) > 1e-3
