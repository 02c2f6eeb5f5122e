"""Every spelling against NumPy itself: by the evaluator, by compiled code, and its gradient."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.special as sp
from graphs import assert_compiles_faithfully, central_differences, traced

import ppl
from ppl.expressions.graph.gradient import gradient
from ppl.expressions.graph.node import evaluate

rng = np.random.default_rng(0)
A, V, K = rng.uniform(0.1, 0.9, (9, 4)), rng.uniform(0.1, 0.9, 9), rng.integers(0, 4, 9)
DATA, WIDE, GROUP = rng.normal(size=(37, 9)), rng.normal(size=(9, 11)), rng.integers(0, 9, 21)
SPARSE = scipy.sparse.random(7, 9, 0.4, rng=rng).tocsr()


def wrap(data, like):
    return ppl.constant(data) if isinstance(like, ppl.Tensor) else data


def either(name, x):
    return getattr(ppl if isinstance(x, ppl.Tensor) else sp, name)


def expm(x):
    return (ppl if isinstance(x, ppl.Tensor) else scipy.linalg).expm(x)


def assigned(x, index, value):
    if isinstance(x, ppl.Tensor):
        return x.at[index].set(value)
    x = x.copy()
    x[index] = value
    return x


def added(x, index, value):
    if isinstance(x, ppl.Tensor):
        return x.at[index].add(value)
    x = x.copy()
    np.add.at(x, index, value)
    return x


windows = np.lib.stride_tricks.sliding_window_view

SPELLINGS = """
a + v[:, None] - 2 * a / (1 + a[0]) ** 2
a ** v[:, None] + 2.0 ** a + a ** -3 + a ** 0.5 + a ** 2.5 + np.exp(a) ** v[0]
np.exp(a) + np.expm1(a) + np.log(a) + np.log1p(a) + np.log2(a) + np.log10(a) + np.exp2(a)
np.sqrt(a) + np.cbrt(-a) + np.square(a) + np.reciprocal(a) + np.hypot(a, 2) + abs(a - 0.5)
np.sin(a) + np.cos(a) + np.tan(a) + np.arcsin(a) + np.arccos(a) + np.arctan(a) + np.arctan2(a, a[0])
np.sinh(a) + np.cosh(a) + np.tanh(a - 0.4) + np.arcsinh(a - 0.5) + np.arccosh(1 + a) + np.arctanh(a)
sp.expit(a) + sp.logit(a) + sp.log_expit(a) + sp.xlogy(k[:, None], a) + sp.xlog1py(a, a)
sp.gammaln(20 * a - 5) + sp.digamma(20 * a) + sp.betaln(a, 3)
np.logaddexp(a, v[:, None]) + np.logaddexp(a, a) + np.log(1 - sp.expit(a)) + np.log(np.sqrt(a))
np.floor(9 * a) + np.ceil(9 * a) + np.rint(9 * a) + np.trunc(-9 * a) + np.sign(a - 0.5) + a
(7 * a - 3) % 1.5 + (7 * a) // 2 + (k[:, None] - 2) % 3 + k[:, None] // 2 + (-1) ** k[:, None]
np.maximum(a, 0.5) + np.minimum(a, a[1] + 0.01) + np.clip(a, 0.3, 0.6) + a.clip(max=0.5)
np.where((a > 0.3) & ~(a >= 0.7) | (a < 0.15), a, -a) + ((a <= 0.5) ^ (a != a[0])) * a
np.where(k, v, 2) + (k == 1).astype(int) + (k != 2) + np.isfinite(v) * v
a.sum(0) + a.mean(0) + a.max(0) + a.min(0) + a.prod(0) + a.var(0) + a.std(0, ddof=1)
a.sum(1) + a.mean(-1) + a.max(1) + a.min(1) + a.prod(1) + np.linalg.norm(a, axis=1)
a.sum() + a.max() + a.prod() + (a > 0.5).sum() + (a > 0.5).any() * a[0, 0] + np.all(a > 0.5)
a / a.sum(0, keepdims=True) + a.reshape(3, 3, 4).sum((0, 2)).max()
np.cumsum(a, 0) + a.cumsum(1) + a.cumsum()[-1]
np.sort(a, 0) + np.sort(a) + a.argmax(0) + np.argsort(a) + a.argmin()
either("logsumexp", a)(50 * a, axis=0) + either("logsumexp", a)(a[:, :2], axis=1).sum()
either("softmax", a)(a, axis=1) + either("softmax", a)(a, axis=0) + either("logsumexp", a)(a)
a[::-1, 1:3] + a[2, ::2] + a[-1, -1] + a.T[1:3].T + a[..., None][:, :2, 0]
a.T.reshape(6, 6)[1:, ::2].T.ravel()[3:]
a[GROUP] * v[GROUP, None] + a[GROUP, GROUP % 4][:, None] + a[:, [3, 3, 0]].sum()
a[V > 0.5] + a[A > 0.5].sum() + v[[1, 1, 1, 0]]
v[np.array([[0, 1, 2], [1, 2, 3]])] + v[np.array([[0, 2, 4], [1, 3, 5]])]
a[k] + a[np.arange(9), k][:, None] + a[:, k].sum(0)[:, None] + a[k[0], k[1]]
a[k[:3, None], k[3:5]] + v[2 * k[:2] + 1] + wrap(DATA, a)[k[:3], :2]
np.take(a, [2, 0], 1) + np.take_along_axis(a, k[:, None], 1)
np.roll(a, 2, 0) + np.roll(a, -1) + np.flip(a) + np.tile(a[0], (9, 1)) + np.repeat(v[:3], 3)[:, None]
np.concatenate([a, v[:, None], DATA[:9, :2]], 1) ** 2
np.stack([v, 2 * v, V], -1)[:, 1] + np.stack([v, v * v])[1] + np.hstack([v[0], v[1:] ** 2])
np.stack([v[0], 3.0, v[1]]) + np.vstack([a[0], a[:2]])[:, 0] + np.append(v[:2], 1)
np.column_stack([v, a]) * np.diff(np.append(v, 0))[:, None]
np.diag(v[:4]) + np.tril(a[:4]) + np.triu(a[:4], 1) + np.diag(a[:4]) + np.trace(a[:4])
np.swapaxes(a.reshape(3, 3, 4), 0, 2) + np.moveaxis(a.reshape(3, 3, 4), 2, 0) + np.squeeze(a[:1, :3])
np.tanh(DATA @ v) @ DATA + v @ WIDE[:, :9] + DATA[:1] @ v
DATA @ a + (DATA[:, :4] @ a[0])[:, None] + (a.T @ a).sum() + v @ v + (a.T @ v) + np.dot(v, a)
(a.T @ WIDE) + (a.reshape(3, 3, 4) @ a[:4]).sum() + np.outer(a[0], WIDE[0])
np.subtract.outer(v, v) ** 2 + np.broadcast_to(v, (9, 9)) + np.zeros_like(v)
wrap(SPARSE, v) @ v + (wrap(SPARSE, v) @ a)[:, 0] + (v[:7] @ SPARSE).sum()
np.bincount(GROUP, v[GROUP] ** 2, 9) + np.bincount(k, v, 9) + np.bincount(k, minlength=9)
np.cumprod(a - 0.5, 0) + a.cumprod(1) + np.cumprod(v * (V > 0.3))[:, None] + np.cumprod(k + 1)[:, None]
np.average(a, 0, v) + np.average(a, weights=A) + np.average(a) + np.average(A, 1, a[0], keepdims=True)
np.diff(a, axis=0, prepend=0) + np.diff(a, 2, prepend=v[:, None], append=v[0]) + np.diff(V, prepend=v[0])[:, None]
np.pad(a, 1) + np.pad(a, ((2, 0), (1, 1)), constant_values=((v[0], 2), (v[1], 4))) + np.pad(a, (0, 2), "wrap")
np.pad(v, 3, "edge") + np.pad(v, (1, 5), "reflect") + np.pad(v, 3, "symmetric") + np.pad(v, 3, constant_values=(1, 2))
windows(a, 3, 0).sum(1) + windows(v, 3) + windows(a, (3, 2))[:, 0, :, 1] + windows(a.ravel(), 34)[:, :3].sum(0)
np.convolve(v, a[0]) + np.convolve(a[1], V) + np.convolve(v, A[0]) + np.convolve(a.ravel(), a.T.ravel())[30:42]
np.convolve(v, a[0], "same") + np.convolve(v[:3], v, "same") + np.convolve(a.ravel()[:12], v[:4], "valid")
np.kron(a[:2, :3], a[2:5, :2]) + np.kron(v[:3], a[:6, :2]) + np.kron(np.eye(2), a[:3, :3])
np.block([[a[:2, :2], np.zeros((2, 1))], [v[:2], 3]]) + np.block([v[0], v[:2]]) + np.split(a, [1], 1)[1][:3]
np.linalg.matrix_power(a[:4], 5) + np.linalg.matrix_power(a[:4] + 2 * np.eye(4), -2) + np.linalg.matrix_power(a[:4], 0)
np.einsum("ij,ik,i->jk", a, a, v) + np.einsum("ji", a[:4]) + np.einsum("ii->i", a[:4]) + np.einsum("ij->", a)
np.einsum("ni,ij,nj->n", DATA[:9, :4], a[:4], a) + np.einsum("ij,j", a, a[0]) + np.einsum("i,i,ij->i", v, v[:1], a)
np.einsum("...ij,...kj->...ik", a.reshape(3, 3, 4), a.reshape(3, 3, 4)) + np.einsum("i...,i->...", a[:, None, :3], v)
np.einsum("i,j->ji", v, a[0, :1]) + np.einsum(",i->i", v[0], v) + np.einsum("ij,jk,kl", DATA[:2], a, a.T)
np.tensordot(a.reshape(3, 3, 4), a[:3]) + np.tensordot(v[:3], a[:4, :3], (0, 1)).sum() + np.tensordot(v[:3], v[:3], 0)
assigned(a, (slice(2, 5), 1), v[:3]) + assigned(a, [3, 0, 3], a[:3] ** 2) + assigned(a, A > 0.5, v[0])
assigned(a, k[0], v[:4]) + assigned(a, ([1, 1], k[1]), v[:2]) + assigned(a, ..., 2.0) + assigned(a, [], v[0])
added(v, GROUP, a.ravel()[:21]) + added(v, k, v * v) + added(v, slice(None, None, 2), 1) + added(v, [2, 2, 2], v[0])
np.linalg.eigvalsh(a[:4]) + abs(np.linalg.eigh(a[4:8], "U")[1]) + np.linalg.eigvalsh(a[:8].reshape(2, 4, 4))[1]
expm(a[:4] - 0.5) + expm(-6 * a[4:8] * np.tri(4)) + expm(0.1 * a[:8].reshape(2, 4, 4)).sum(0) + expm(3 * a[:1, :1])
v[:0].sum() + a[:0].sum(0) + v[:1] * a[:1, :1]
""".strip().splitlines()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling(spelling):
    function = eval(f"lambda a, v, k: {spelling}")
    expected = function(A, V, K)
    node, inputs = traced(function, A, V, K)
    np.testing.assert_allclose(evaluate([node], inputs)[0], expected, rtol=1e-12, strict=True)

    weights = np.random.default_rng(1).normal(size=expected.shape)
    total, _ = traced(lambda *args: (function(*args) * weights).sum(), A, V, K)
    slopes = gradient(total, list(inputs)[:2])
    by_a, by_v = evaluate(slopes, inputs)
    close = {"rtol": 1e-5, "atol": 1e-6}
    np.testing.assert_allclose(
        by_a, central_differences(lambda a: np.sum(function(a, V, K) * weights), A), **close
    )
    np.testing.assert_allclose(
        by_v, central_differences(lambda v: np.sum(function(A, v, K) * weights), V), **close
    )
    assert_compiles_faithfully([node, total, *slopes], inputs)

    batch = {key: np.stack([value, value[::-1]]) for key, value in inputs.items()}
    np.testing.assert_allclose(
        evaluate([node], batch, True)[0][1], function(A[::-1], V[::-1], K[::-1]), 1e-11
    )
