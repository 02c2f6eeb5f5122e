"""The conformance kit passes what is correct, and says what is wrong with what is not."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy import stats

import ppl
from ppl import plugin
from ppl.testing import ConformanceError, check_sampler, conformance, invariance
from ppl.testing.targets import targets, with_second_block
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
        counted = {"no Hastings": 0, "Hastings of four": 4, "Hastings of sixteen": 16}.get(self.fault)
        hastings = (noise**2 - back**2)[:counted].sum() / 2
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


@dataclass(frozen=True)
class HeatBath(ppl.Sampler):
    """A compiled sweep over the pairwise form, whose `init` may misread it."""

    fault: str = ""

    handles = {"field"}
    provides = {"log_density_change", "valid_position"}
    joint = False

    def init(self, target, position, rng):
        form = plugin.pairwise(target)
        if form is None:
            raise ValueError("HeatBath needs a pairwise form.")
        weights = np.broadcast_to(form.weights, (len(form.tables), form.graph.n_edges)).copy()
        if self.fault == "first weight":
            weights[:] = weights[:, :1]
        if self.fault == "first layer":
            weights[1:] = 0
        return {
            "position": position,
            "form": form.state(),
            "edges": np.array(form.graph.edges, np.int64),
            "weights": weights,
            "reversed": (form.tables if self.fault == "facing" else form.tables.transpose(0, 2, 1)).copy(),
            "strengths": form.strengths.copy() if self.fault == "old strengths" else form.strengths,
            "site_rows": 1 if self.fault == "first site" else len(form.site),
            "has_total": form.has_total and self.fault != "no total",
            "sites": target.dim - (self.fault == "last site"),
            "share": 0.5 if self.fault == "wrong change" else 1.0,
            "lowest": int(self.fault == "invalid"),
            "log_density_change": 0.0,
        }

    def kernel(self, target, state):
        return heat_bath

    def warmup(self, target):
        return 0


@plugin.inline
def local_terms(state, i):
    x, form = state.position, state.form
    value, total = form.site[i % state.site_rows, x[i]], 0.0
    for k in range(len(form.tables)):
        for e in range(len(state.edges)):
            u, v, weight = state.edges[e, 0], state.edges[e, 1], state.strengths[k] * state.weights[k, e]
            if weight != 0 and (u == i or v == i):
                value += weight * (form.tables[k, x[i], x[v]] if u == i else state.reversed[k, x[i], x[u]])
    if state.has_total:
        for j in range(x.size):
            total += form.scores[j % len(form.scores), x[j]]
        value += form.penalty[int(total)] if form.counted else form.penalty[0] * total**2
    return value


def heat_bath(state, target, rng):
    x, change = state.position, 0.0
    if target.changed:
        plugin.refresh_form(state.form, x)
    for i in range(state.sites):
        old, before = x[i], local_terms(state, i)
        x[i] = plugin.below(rng, state.form.site.shape[1])
        difference = local_terms(state, i) - before
        if plugin.uniform(rng) * (1 + np.exp(-difference)) < 1:
            change += difference
        else:
            x[i] = old
    x[0] += state.lowest
    state.log_density_change = state.share * change
    return plugin.OK


class WalkState(plugin.Record):
    position: plugin.Array
    new: plugin.Array
    size: float = 1.0
    log_density: float = 0.0
    tunes_on: bool
    refreshes: bool
    retries: bool
    stride: int


@dataclass(frozen=True)
class Walk(ppl.Sampler):
    """A compiled random walk on a declared record, which moves one element at a time."""

    fault: str = ""

    handles = {"continuous", "finite", "integer"}
    provides = {"log_density"}

    def init(self, target, position, rng):
        kinds = {part.kind == "continuous" for part in target.parts}
        if len(kinds) > 1:
            raise ValueError("Walk takes one kind at a time.")
        return WalkState(
            position=position,
            new=position.copy(),
            tunes_on=self.fault == "adapts",
            refreshes=self.fault != "stale",
            retries=self.fault == "retries",
            stride=int(not kinds.pop()),
        )

    def kernel(self, target, state):
        return walk

    def warmup(self, target):
        return 30


def walk(state, target, rng):
    x, new = state.position, state.new
    if target.changed and (state.refreshes or state.log_density == 0):
        state.log_density = plugin.log_density(target, x)
    for i in range(target.dim):
        for j in range(target.dim):
            new[j] = x[j]
        while True:
            step = state.size * plugin.normal(rng)
            new[i] = x[i] + (np.sign(step) if state.stride else step)
            proposed = plugin.log_density(target, new)
            if proposed > -np.inf or not state.retries:
                break
        accepted = -plugin.exponential(rng) < proposed - state.log_density
        if accepted:
            x[i], state.log_density = new[i], proposed
        if target.tune or state.tunes_on:
            state.size *= np.exp(0.05 * (accepted - 0.5))
    return plugin.OK


@dataclass(frozen=True)
class Twice(plugin.Wrapper):
    sampler: object
    fault: str = ""

    def init(self, target, position, rng):
        flags = {"tunes_on": self.fault == "adapts", "passes_on": self.fault != "stale"}
        return {"position": position, "inner": target.fork(self.sampler).start(rng), **flags}

    def kernel(self, target, state):
        return twice


def twice(state, target, rng):
    for k in range(2):
        changed = state.passes_on and target.changed and k == 0
        if plugin.advance(state.inner, rng, target.tune or state.tunes_on, changed) != plugin.OK:
            return 0
    return plugin.OK


@dataclass(frozen=True)
class Independence(ppl.Sampler):
    """It proposes from the prior, so only the likelihood belongs in the ratio."""

    ratio: str = "log_likelihood"

    def step(self, target, state, rng, tune):
        x, weight = state["position"], getattr(target, self.ratio)
        new = np.where(np.arange(target.dim) == rng.integers(target.dim), target.draw_prior(rng), x)
        return {"position": new} if -rng.exponential() < weight(new) - weight(x) else state, {}

    def init(self, target, position, rng):
        if target.gaussian_prior_mean() is None or target.dim < 3:
            raise ValueError("Independence takes a vector of independent normals.")
        return {"position": position}

    def warmup(self, target):
        return 0


@dataclass(frozen=True)
class Scaling(ppl.Sampler):
    """A multiplicative proposal on the user's scale, without its Jacobian."""

    needs = {"user_scale"}

    def init(self, target, position, rng):
        if target.parts[0].bounds != (0, np.inf):
            raise ValueError("Scaling takes positive variables.")
        return {"position": position}

    def step(self, target, state, rng, tune):
        new = state["position"] * rng.lognormal(size=target.dim)
        log_ratio = target.log_density(new) - target.log_density(state["position"])
        return {"position": new} if -rng.exponential() < log_ratio else state, {}

    def warmup(self, target):
        return 0


FAULTS = (
    "sampler, message",
    [
        (Langevin("no Hastings"), "invariance on the skewed target.*standard errors off.*Hastings term"),
        (Langevin("stale"), "two-block skewed target. Its cached density is stale.*target.changed"),
        (Langevin("stale by another name"), r"cached density can go stale: it uses state\['logp'\]"),
        (Langevin("fresh"), "same seed gave other draws. Take every random number from the generator"),
        (Langevin("own"), "ignores its generator"),
        (Langevin("hidden"), "resumed from a checkpoint differs"),
        (Langevin("adapts"), r"tuning is not frozen: state\['size'\]"),
        (Langevin("stuck"), "never moved"),
        (Flip(always=True), "hard-core target. It kept a draw of zero density"),
        (Langevin("Hastings of four"), "invariance on the 19-dimensional target"),
        (Langevin("Hastings of sixteen"), r"invariance on the 19-dimensional target.*spread of x\[1[678]\]"),
        (HeatBath("wrong change"), "Ising target. It provides 'log_density_change'"),
        (HeatBath("invalid"), "shapes .* holds codes from 0 to 1"),
        (HeatBath("last site"), r"No chain moved x\[2, 2\]"),
        (Walk("stale"), "two-block skewed target. Its cached density is stale"),
        (Walk("adapts"), r"tuning is not frozen: state\['size'\]"),
        (Walk("retries"), "invariance on the truncated target"),
        (Twice(Walk(), "adapts"), r"tuning is not frozen: state\['inner'\]\[0\]\['size'\]"),
        (Twice(Walk(), "stale"), "stale"),
        (Independence("log_density"), "invariance on the 19-dimensional target"),
        (Scaling(), "invariance on the skewed target.*Jacobian"),
    ],
)


@pytest.mark.parametrize(*FAULTS, ids=lambda value: repr(value) if isinstance(value, ppl.Sampler) else "")
def test_a_planted_fault_fails_with_its_own_message(sampler, message):
    with pytest.raises(ConformanceError, match=f"^{type(sampler).__name__} fails .*{message}"):
        check_sampler(sampler, draws=100)


class Silent(HeatBath):
    """It promises nothing, so only its draws can show a fault."""

    provides = set()


@pytest.mark.parametrize(
    ("fault", "target"),
    [
        ("first weight", "spin glass"),
        ("first site", "spin glass"),
        ("facing", "asymmetric"),
        ("first layer", "layered"),
        ("no total", "squared total"),
        ("old strengths", "changing coupling"),
    ],
)
def test_a_misread_pairwise_form_fails(fault, target):
    with pytest.raises(ConformanceError, match=f"invariance on the {target} target.*standard errors off"):
        check_sampler(Silent(fault))


@pytest.mark.parametrize("sampler", [Langevin(), HeatBath(), Twice(Walk()), Independence()], ids=repr)
def test_the_same_samplers_pass_without_their_faults(sampler):
    outcomes = check_sampler(sampler, draws=100)
    assert any(check.startswith("invariance on the two-block") for check in outcomes)


def test_a_refusal_is_an_outcome():
    outcomes = check_sampler(Flip(), draws=40)
    assert outcomes["shapes on the Potts target"] == "declined: Flip takes fields of two values."
    assert outcomes["invariance on the two-block Ising target"] == "passed"


@ppl.model
def regression(y):
    slopes = ppl.prior(
        "slopes", ppl.Normal(0, ppl.prior("scale", ppl.Gamma(8, 8))), shape=21, noncentered=True
    )
    outlier = ppl.prior("outlier", ppl.Bernoulli(0.3))
    ppl.likelihood("y", ppl.Normal(slopes, 1 + outlier), y)
    ppl.likelihood("n", ppl.Poisson(np.exp(slopes[0] / 2)), 3)


@ppl.model
def hidden_ring():
    x = ppl.field("x", ppl.Lattice((10,), periodic=True))
    ppl.energy("H", -np.multiply(*x.pairs()), beta=0.5)
    ppl.likelihood("y", ppl.Normal(x, 2), np.linspace(-2, 2, 10))


@pytest.mark.parametrize(
    ("model", "right", "wrong"),
    [
        (regression(np.zeros(21)), "nuts", Langevin("Hastings of sixteen")),
        (hidden_ring(), HeatBath(), Silent("first site")),
    ],
    ids=["simulated", "enumerated"],
)
def test_an_authors_model_alone_tells_right_from_wrong(model, right, wrong, monkeypatch):
    monkeypatch.setattr(conformance, "targets", list)
    assert set(check_sampler(right, models=model, draws=100).values()) == {"passed"}
    with pytest.raises(ConformanceError, match=f"invariance on the '{model.name}'"):
        check_sampler(wrong, models=[model], draws=100)


def test_a_model_without_exact_draws_is_refused():
    tilted = ppl.model(lambda: ppl.factor("tilt", ppl.prior("x", ppl.Normal(0, 1))))()
    with pytest.raises(ValueError, match=r"no exact draws.*factor 'tilt'.*'x' is continuous"):
        check_sampler("nuts", models=[tilted])
    with pytest.raises(ValueError, match="cannot draw 'x'"):
        check_sampler("nuts", models=[ppl.model(lambda: ppl.prior("x", ppl.Flat()))()])
    with pytest.raises(ValueError, match="handles no variable"):
        check_sampler("nuts", models=[hidden_ring()])
    with pytest.raises(TypeError, match=r"Call the @ppl\.model function"):
        check_sampler("nuts", models=[hidden_ring])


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


TARGETS = {case.name: case for case in targets()}


@pytest.mark.parametrize("name", ["skewed", "19-dimensional", "truncated"])
def test_exact_draws_follow_the_models_density(name):
    """Stein's identity along a direction that is parallel to the truncation: E[f' + f d log p] = 0."""
    case = with_second_block(TARGETS[name])
    draws, terms = case.draw(np.random.default_rng(1), 2000), []
    for x, echo in zip(draws["x"], draws["echo"]):
        slope = case.model.gradient({"x": x, "echo": echo})["x"]
        terms.append(x[1] - x[0] + x[0] * x[1] * (slope[0] - slope[1]))
    assert abs(np.mean(terms)) < 4 * stats.sem(terms)


class Greedy(ppl.Sampler):
    """Its warm-up only climbs. After that it is exact, but too slow to get far from the mode."""

    def step(self, target, state, rng, tune):
        x = state["position"]
        new = x + (0.5 if tune else 0.01) * rng.normal(size=target.dim)
        level = target.log_density(x) - (0 if tune else rng.exponential())
        return {"position": new} if target.log_density(new) > level else state, {}

    def warmup(self, target):
        return 30


def test_what_warm_up_does_to_the_law_is_no_fault():
    invariance.invariance(Trial(Greedy(), TARGETS["skewed"], 0, 40, conformance.FALSE_ALARMS))


BUILT_IN = [
    *sorted(ppl.engine.registry._ours().keys() - {"pathfinder"}),  # That one is approximate.
    ppl.samplers.Metropolis(ppl.Normal(0.2, 0.7)),
    ppl.samplers.Metropolis(ppl.DiscreteUniform(-1, 2)),
    ppl.samplers.RandomWalk(scale=0.5),
    ppl.samplers.Swap(conserve=False),
]


@pytest.mark.conformance
@pytest.mark.parametrize("sampler", BUILT_IN, ids=str)
def test_a_built_in_passes(sampler):
    outcomes = check_sampler(sampler)
    assert any(check.startswith("invariance") for check in outcomes)
    if sampler in ("nuts", "random-walk", "slice", "gibbs", "field"):
        assert set(outcomes.values()) == {"passed"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sampler", "name"),
    [
        (ppl.samplers.RandomWalk(scale=0.1), "skewed"),
        (ppl.samplers.RandomWalk(scale=0.1), "19-dimensional"),
        (ppl.samplers.Slice(), "finite"),
        (ppl.samplers.Swap(conserve=True), "Ising"),
    ],
)
def test_one_stage_raises_false_alarms_at_its_nominal_rate(sampler, name, monkeypatch):
    """Also for a slow sampler, and for one that keeps each chain's counts."""
    seeds, alarms = 200, 0
    monkeypatch.setattr(invariance, "CHAINS", invariance.CHAINS[:1])
    for seed in range(seeds):
        try:
            invariance.invariance(Trial(sampler, TARGETS[name], seed, 100, conformance.FALSE_ALARMS))
        except Fault:
            alarms += 1
    print(f"{alarms} of {seeds}")
    assert stats.binom.sf(alarms - 1, seeds, invariance.FIRST_LEVEL) > 1e-3
