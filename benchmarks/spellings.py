"""The cost of a gradient, for natural spellings of one model. A ratio is to the model's cheapest spelling.

python benchmarks/spellings.py [words that select models]
"""

import sys
import time

import numpy as np
from scipy.special import expit

import ppl
from ppl import factor, likelihood, prior
from ppl.lowering.density import density_of
from ppl.lowering.replica import Replica
from ppl.lowering.space import space_of
from ppl.native.memory import address_of, aligned

RNG, N = np.random.default_rng(0), 2600
X, Y, BITS = RNG.normal(size=(N, 10)), RNG.normal(size=N), RNG.integers(2, size=N)
GROUP, CLASS = RNG.integers(50, size=N), RNG.integers(10, size=N)
COUNTS, WORD = RNG.poisson(2, N), RNG.integers(200, size=N)
GAP = np.where(np.arange(X.size).reshape(X.shape) == 7, np.nan, X)
GAPS = np.where(RNG.random(X.shape) < 0.01, np.nan, X)


def normal(name, *shape):
    return prior(name, ppl.Normal(0, 1), shape=shape)


def scale(*shape):
    return prior("s", ppl.HalfNormal(1), shape=shape)


def topics(count):
    def declare(spell):
        theta = prior("theta", ppl.Dirichlet(np.ones((50, count))))
        spell(theta, prior("phi", ppl.Dirichlet(np.ones((count, 200)))))

    return declare, {
        "logsumexp": lambda t, p: factor("w", ppl.logsumexp(np.log(t[GROUP]) + np.log(p[:, WORD]).T, axis=1)),
        "rows @": lambda t, p: likelihood("w", ppl.Categorical(t[GROUP] @ p), WORD),
        "(@)[rows]": lambda t, p: likelihood("w", ppl.Categorical((t @ p)[GROUP]), WORD),
        "log of @": lambda t, p: factor("w", np.log(t[GROUP] @ p)[np.arange(N), WORD]),
    }


def vectors(spell):
    mu, s, corr = normal("mu", 10), scale(10), prior("corr", ppl.LKJCorr(10, 2))
    spell(mu, s, corr, s[:, None] * corr * s)


def observed(data=X, **form):
    likelihood("y", ppl.MvNormal(**form), data, missing="omit")


def quadratic(residuals, solved, cov):
    factor("y", -0.5 * (residuals * solved).sum() - 0.5 * N * np.linalg.slogdet(cov)[1])


def written_mixture(w, mu, s):
    return w * np.exp(-0.5 * ((Y[:, None] - mu) / s) ** 2) / s


def chosen(p):
    likelihood("y", ppl.Categorical(p), CLASS)


MODELS = {
    "topics, 3": topics(3),
    "topics, 10": topics(10),
    "vectors": (
        vectors,
        {
            "cov": lambda mu, s, r, cov: observed(mu=mu, cov=cov),
            "diag @": lambda mu, s, r, cov: observed(mu=mu, cov=np.diag(s) @ r @ np.diag(s)),
            "chol": lambda mu, s, r, cov: observed(mu=mu, chol=np.linalg.cholesky(cov)),
            "inv": lambda mu, s, r, cov: observed(mu=mu, tau=np.linalg.inv(cov)),
            "one gap": lambda mu, s, r, cov: observed(GAP, mu=mu, cov=cov),
            "1% gaps": lambda mu, s, r, cov: observed(GAPS, mu=mu, cov=cov),
            "written": lambda mu, s, r, cov: quadratic(X - mu, (X - mu) @ np.linalg.inv(cov), cov),
        },
    ),
    "groups": (
        lambda spell: likelihood("y", ppl.Poisson(np.exp(spell(normal("a", 50)) + normal("b") * Y)), COUNTS),
        {
            "gather": lambda a: a[GROUP],
            "one-hot": lambda a: np.eye(50)[GROUP] @ a,
            "mask": lambda a: ((GROUP[:, None] == np.arange(50)) * a).sum(1),
        },
    ),
    "linear": (
        lambda spell: likelihood("y", ppl.Normal(spell(normal("b", 10)), scale()), Y),
        {
            "@": lambda b: X @ b,
            "dot": lambda b: np.dot(X, b),
            "sum": lambda b: (X * b).sum(1),
            "columns": lambda b: sum(X[:, k] * b[k] for k in range(10)),
            "einsum": lambda b: np.einsum("nk,k->n", X, b),
            "column vector": lambda b: (X @ b[:, None])[:, 0],
        },
    ),
    "logistic": (
        lambda spell: spell(normal("b", 10)),
        {
            "logit_p": lambda b: likelihood("y", ppl.Bernoulli(logit_p=X @ b), BITS),
            "sigmoid": lambda b: likelihood("y", ppl.Bernoulli(1 / (1 + np.exp(-X @ b))), BITS),
            "sum": lambda b: likelihood("y", ppl.Bernoulli(expit((X * b).sum(1))), BITS),
            "binomial": lambda b: likelihood("y", ppl.Binomial(1, expit(X @ b)), BITS),
            "written": lambda b: factor("y", BITS * np.log(p := expit(X @ b)) + (1 - BITS) * np.log(1 - p)),
        },
    ),
    "slopes": (
        lambda spell: likelihood("y", ppl.Normal(spell(normal("b", 50, 10)), scale()), Y),
        {
            "sum": lambda b: (X * b[GROUP]).sum(1),
            "columns": lambda b: sum(X[:, k] * b[GROUP, k] for k in range(10)),
            "all, then pick": lambda b: (X @ b.T)[np.arange(N), GROUP],
        },
    ),
    "factors": (
        lambda spell: likelihood("y", ppl.Normal(spell(normal("u", 500, 8), normal("v", 2000, 8)), 1), Y),
        {
            "rows": lambda u, v: (u[GROUP * 10 + CLASS] * v[WORD * 10 + CLASS]).sum(1),
            "all, then pick": lambda u, v: (u @ v.T)[GROUP * 10 + CLASS, WORD * 10 + CLASS],
        },
    ),
    "items": (
        lambda spell: likelihood("y", ppl.Bernoulli(spell(normal("a", 500), normal("d", 200))), BITS),
        {
            "rows": lambda a, d: expit(a[GROUP * 10 + CLASS] - d[WORD]),
            "all, then pick": lambda a, d: expit(a[:, None] - d)[GROUP * 10 + CLASS, WORD],
        },
    ),
    "softmax": (
        lambda spell: spell(X @ normal("b", 10, 10)),
        {
            "logit_p": lambda eta: likelihood("y", ppl.Categorical(logit_p=eta), CLASS),
            "softmax": lambda eta: chosen(ppl.softmax(eta)),
            "written": lambda eta: chosen(np.exp(eta) / np.exp(eta).sum(1, keepdims=True)),
            "one-hot": lambda eta: likelihood("y", ppl.Multinomial(1, ppl.softmax(eta)), np.eye(10)[CLASS]),
        },
    ),
    "mixture": (
        lambda spell: spell(prior("w", ppl.Dirichlet(np.ones(8))), normal("mu", 8), scale(8)),
        {
            "Mixture": lambda w, mu, s: likelihood("y", ppl.Mixture(w, ppl.Normal(mu, s)), Y),
            "list": lambda w, mu, s: likelihood("y", ppl.Mixture(w, [*map(ppl.Normal, mu, s)]), Y),
            "logsumexp": lambda w, mu, s: factor(
                "y", ppl.logsumexp(np.log(w) + ppl.Normal(mu, s).logp(Y[:, None]), 1)
            ),
            "log of sum": lambda w, mu, s: factor("y", np.log(written_mixture(w, mu, s).sum(1))),
        },
    ),
    "walk": (
        lambda spell: likelihood("y", ppl.Normal(spell(normal("e", 500)), 1), Y[:500]),
        {"cumsum": np.cumsum, "triangle": lambda e: np.tri(500) @ e},
    ),
    "diagonal": (
        lambda spell: spell(normal("mu", 200), scale(200)),
        {
            "Normal": lambda mu, s: likelihood("y", ppl.Normal(mu, s), Y[:200]),
            "MvNormal": lambda mu, s: likelihood("y", ppl.MvNormal(mu, np.diag(s**2)), Y[:200]),
            "eye": lambda mu, s: likelihood("y", ppl.MvNormal(mu, s**2 * np.eye(200)), Y[:200]),
        },
    ),
}


def gradient_of(model):
    """A function that computes the gradient once."""
    density = density_of(space_of(model))
    replica, names = Replica(density), tuple(model.latents)
    context, out = replica.bind(density.program(names, True)), aligned(replica.reals.size)
    replica.reals[:] = RNG.uniform(-0.3, 0.3, replica.reals.size)
    addresses = address_of(replica.reals), address_of(out)
    return lambda keep=out: context(*addresses)


def microseconds(run, calls=20):
    started = time.process_time()
    for _ in range(calls):
        run()
    return 1e6 * (time.process_time() - started) / calls


def main():
    for name, (declare, spellings) in MODELS.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            runs = [gradient_of(ppl.model(declare)(spell)) for spell in spellings.values()]
            costs = np.min([[*map(microseconds, runs)] for _ in range(4)], axis=0)
            ratios = ", ".join(f"{key} {cost / costs.min():.1f}" for key, cost in zip(spellings, costs))
            print(f"{name} ({costs.min():.1f} us): {ratios}", flush=True)


if __name__ == "__main__":
    main()
