"""Small models and samplers for the runner's tests, importable by the processes that those start."""

import contextlib
import os
import time
from dataclasses import dataclass

import numpy as np

import ppl

X = np.linspace(-2, 2, 30)
Y = 1.5 * X + np.random.default_rng(0).normal(size=30)


@ppl.model
def line(x=X, y=Y, spread=10):
    a = ppl.prior("a", ppl.Normal(0, spread))
    b = ppl.prior("b", ppl.Normal(0, 10))
    sigma = ppl.prior("sigma", ppl.HalfNormal(5))
    ppl.likelihood("y", ppl.Normal(a * x + b, sigma), y)
    ppl.derived("ends", np.stack([b - 2 * a, b + 2 * a]), dims={"end": ["left", "right"]})
    ppl.derived("steep", a > 1.5)


@ppl.model
def ising(beta=0.3, n=8, values=(-1, 1)):
    x = ppl.field("x", ppl.Lattice((n, n), periodic=True), values=values)
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(), beta=beta)
    ppl.derived("m", x.mean())


@ppl.model
def gamma(size=()):
    ppl.prior("x", ppl.Gamma(3, 2), shape=size)


@ppl.model
def two_modes():
    x = ppl.prior("x", ppl.Flat())
    ppl.factor("wells", np.logaddexp(-((x - 30) ** 2), -((x + 30) ** 2)))


@ppl.model
def switch():
    z = ppl.prior("z", ppl.Bernoulli(0.3), shape=3)
    ppl.prior("count", ppl.Poisson(4.0))
    ppl.prior("x", ppl.Normal(2 * z.sum(), 1.5))


@ppl.model
def ridge():
    """Correlated enough for a metric that is not diagonal."""
    x = ppl.prior("x", ppl.Normal(0, 3), shape=6)
    ppl.likelihood("total", ppl.Normal(x.sum(), 0.05), 1.0)


@ppl.external
def well(x, depth):
    return -depth * np.abs(x) ** 1.5


@ppl.model
def outside(depth=2.0):
    x = ppl.prior("x", ppl.Normal(0, 3))
    _, path = ppl.scan(lambda last, shock: (0.5 * last + shock,) * 2, x, Y)
    ppl.factor("well", well(path[1], depth))


@ppl.model
def magnet():
    """A field whose site terms follow another block."""
    h = ppl.prior("h", ppl.Normal(0, 2))
    x = ppl.field("x", ppl.Lattice((5, 6), periodic=False))
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(), beta=0.3)
    ppl.likelihood("y", ppl.Normal(h * x, 1.5), Y.reshape(5, 6))


@ppl.model
def picture():
    """The field's normalising constant depends on beta."""
    x = ppl.field("x", ppl.Lattice((5, 6), periodic=False), observed=np.sign(Y).reshape(5, 6))
    u, v = x.pairs()
    ppl.energy("H", -(u * v).sum(), beta=ppl.prior("beta", ppl.Gamma(2, 6)))


@dataclass(frozen=True)
class Walk(ppl.Sampler):
    """A Python sampler that tunes, pools, and keeps a Generator and a growing list in its state."""

    pause: float = 0.0
    stats = {"step": float, "accepted": bool}

    def init(self, target, position, rng):
        return {"position": position, "step": 1.0, "own": rng.spawn(1)[0], "recent": []}

    def step(self, target, state, rng, tune):
        if self.pause:
            time.sleep(self.pause)
        old = state["position"]
        new = old + state["step"] * state["own"].normal(size=target.dim)
        accepted = np.log(rng.random()) < target.log_density(new) - target.log_density(old)
        recent = [*state["recent"][-4:], accepted]
        step = state["step"] * np.exp(0.1 * (np.mean(recent) - 0.4) * tune)
        changes = {"position": new if accepted else old, "step": step, "recent": recent}
        return state | changes, {"step": step, "accepted": accepted}

    def warmup(self, target):
        return 100

    def windows(self, target, length):
        return [length // 3]

    def adapt(self, targets, states, done, length):
        pooled = 1.1 * np.mean([state["step"] for state in states])
        for state in states:
            state["step"] = pooled


class Tripwire(Walk):
    """Calls `action` at the step that `countdown` reaches, in whichever process or thread that is."""

    countdown, action = 0, None

    def step(self, target, state, rng, tune):
        Tripwire.countdown -= 1
        if Tripwire.countdown == 0:
            Tripwire.action()
        return super().step(target, state, rng, tune)


@dataclass(frozen=True)
class Saboteur(Walk):
    """Kills the first process that takes a kept draw while the file `fuse` exists."""

    fuse: str = ""

    def step(self, target, state, rng, tune):
        if not tune:
            with contextlib.suppress(FileNotFoundError):  # Of two workers, only one can remove it.
                os.remove(self.fuse)
                os.kill(os.getpid(), 9)
        return super().step(target, state, rng, tune)


INPUTS = ("observed_data", "constant_data", "fit_densities")
"""The groups that come from the model, which a checkpoint does not hold."""


def groups(idata):
    names = idata.groups() if callable(idata.groups) else idata.children
    return {name: getattr(idata[name], "to_dataset", lambda n=name: idata[n])() for name in names}


def assert_same(first, second, leaving=()):
    """Bit for bit, in every group."""
    first, second = (
        {k: g for k, g in groups(idata).items() if k not in leaving} for idata in (first, second)
    )
    assert first.keys() == second.keys()
    for name, group in first.items():
        assert group.equals(second[name]), name
