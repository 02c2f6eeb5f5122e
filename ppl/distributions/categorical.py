"""Distributions over classes 0 to K - 1, over counts of them, and over their probabilities."""

from collections.abc import Iterator

import numpy as np

from ppl.distributions.base import Distribution
from ppl.distributions.supports import (
    Compositions,
    Integers,
    counts,
    increasing,
    logits_of,
    positive,
    simplex,
    sums_from_right,
)
from ppl.expressions.graph.bounds import bounds
from ppl.expressions.graph.indexing import take_along
from ppl.expressions.graph.movement import take
from ppl.expressions.graph.node import Shape
from ppl.expressions.linalg.structure import row_sums
from ppl.expressions.numpy_api import functions as fn
from ppl.expressions.numpy_api import reductions
from ppl.expressions.numpy_api.shaping import broadcast_to, concatenate, diff, stack
from ppl.expressions.numpy_api.tensor import Operand, Tensor, as_tensor
from ppl.expressions.random import Random
from ppl.expressions.special import functions as special
from ppl.expressions.special.incomplete import Tails, from_smaller


def pick(table: Tensor, k: Tensor) -> Tensor:
    """Entry k of the last axis, where the other axes broadcast with k. Out of range, the nearest entry."""
    last = table.shape[-1] - 1
    if table.ndim > 1 and last < reductions.SHORT_AXIS:
        # Selections fuse with the loop, where a gather would not.
        *columns, result = reductions.unstack(table)
        for index in reversed(range(last)):
            result = fn.where(k <= index, columns[index], result)
        return result
    low, high = bounds(k.node)
    k = fn.astype(k if low >= 0 and high <= last else fn.where(k >= 0, fn.minimum(k, last), 0), int)
    if table.ndim == 1:
        return Tensor(take(table.node, k.node))
    return Tensor(take_along(table.node, k[..., None].node, table.ndim - 1))[..., 0]


def first_above(totals: Tensor, target: Tensor) -> Tensor:
    """The first place along the last axis where the increasing `totals` exceed the target, by binary search."""
    k, last = broadcast_to(0, target.shape), totals.shape[-1] - 1
    for bit in reversed(range(last.bit_length())):
        k = fn.where(pick(totals, k + (2**bit - 1)) <= target, k + 2**bit, k)
    return fn.minimum(k, last)  # So that the graph shows its range, to whatever it indexes.


def choose(weights: Tensor, u: Tensor) -> Tensor:
    """The class in whose share of the weights the uniform u falls.

    u is scaled to the weights' sum, so one that rounds to just under 1 leaves no gap past the last class.
    """
    totals = reductions.cumsum(weights, -1)
    return first_above(totals, u * totals[..., -1])


class Classes(Distribution):
    """A distribution with a probability `p` for each class along the last axis."""

    def declare_probabilities(self, p: Operand, logit_p: Operand) -> None:
        if self.given("p", "logit_p", p=p, logit_p=logit_p) == "p":
            self.p = self.parameter("p", p, simplex)
            self.logits = logits_of(self.p)
        else:
            self.logits = self.parameter("logit_p", logit_p, event_ndim=1)
            self.p = reductions.softmax(self.logits)

    def conditions(self) -> Iterator[Tensor]:
        """A product such as `theta[doc] @ phi` is checked by its factors, so that it need not be computed whole."""
        sums = row_sums(self.p) if self.logits is None and not self.p.node.constant else None
        if sums is None or bounds(self.p.node)[0] < 0:
            yield from super().conditions()
            return
        yield abs(sums - 1) <= simplex.tolerance
        others = (own for name, own in self.parameters.items() if name != "p")
        yield from (own.domain.contains(own.value) for own in others if not own.value.node.constant)


class Categorical(Classes):
    """Class k, counted from 0, with probability `p[k]`, or in proportion to exp(`logit_p[k]`)."""

    def __init__(self, p: Operand = None, logit_p: Operand = None) -> None:
        self.declare_probabilities(p, logit_p)
        self.support = Integers(0, self.p.shape[-1] - 1)

    def log_density(self, x: Tensor) -> Tensor:
        if self.p.ndim > 1 and self.logits is not None:
            return pick(self.logits, x) - reductions.logsumexp(self.logits, -1)
        if self.p.size > x.size and not self.p.node.constant:
            return fn.log(pick(self.p, x))
        return pick(fn.log(self.p), x)

    def tails(self, x: Tensor) -> Tails:
        lower = pick(reductions.cumsum(self.p, -1), x)
        upper = pick(reductions.cumsum(self.p[..., ::-1], -1), self.p.shape[-1] - 2 - x)
        return from_smaller(fn.log(lower), fn.log(upper))

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return choose(self.p, rng.uniform(shape))


class OrderedLogistic(Distribution):
    """How many of the increasing `cutpoints` lie below `eta` plus logistic noise: a class from 0."""

    def __init__(self, eta: Operand, cutpoints: Operand) -> None:
        self.eta = self.parameter("eta", eta)
        self.cutpoints = self.parameter("cutpoints", cutpoints, increasing)
        self.support = Integers(0, self.cutpoints.shape[-1])

    def log_density(self, x: Tensor) -> Tensor:
        # expit(b) - expit(a) = expit(b) expit(-a) (1 - exp(a - b)): no difference of near-equal numbers.
        far = np.full((*self.cutpoints.shape[:-1], 1), 1e300)
        edges = concatenate([-far, self.cutpoints, far], -1)
        below, above = pick(edges[..., :-1], x), pick(edges[..., 1:], x)
        width = pick(special.log1mexp(-diff(edges)), x)
        return width - fn.softplus(self.eta - above) - fn.softplus(below - self.eta)

    def tails(self, x: Tensor) -> Tails:
        excess = self.eta - pick(self.cutpoints, x)
        return -fn.softplus(excess), -fn.softplus(-excess)

    def quantile(self, lower: Tensor, upper: Tensor) -> Tensor:
        return reductions.sum(self.cutpoints < (self.eta + lower - upper)[..., None], -1)


class OrderedProbit(Distribution):
    """How many of the increasing `cutpoints` lie below `eta` plus Normal(0, `sigma`) noise: a class from 0."""

    def __init__(self, eta: Operand, cutpoints: Operand, sigma: Operand = 1.0) -> None:
        self.eta = self.parameter("eta", eta)
        self.cutpoints = self.parameter("cutpoints", cutpoints, increasing)
        self.sigma = self.parameter("sigma", sigma, positive)
        self.support = Integers(0, self.cutpoints.shape[-1])

    def _edge(self, k: Tensor) -> Tensor:
        return (pick(self.cutpoints, k) - self.eta) / self.sigma

    def log_density(self, x: Tensor) -> Tensor:
        # An interval is reflected into the lower tail, where the difference of the CDFs keeps its digits.
        below, above = self._edge(x - 1), self._edge(x)
        lowest, highest = x == 0, x == self.cutpoints.shape[-1]
        reflected = highest | (~lowest & (below + above > 0))
        inner = special.log_ndtr(fn.where(reflected, -below, above))
        outer = special.log_ndtr(fn.where(reflected, -above, below))
        return inner + fn.where(lowest | highest, 0.0, special.log1mexp(outer - inner))

    def tails(self, x: Tensor) -> Tails:
        return special.log_ndtr(self._edge(x)), special.log_ndtr(-self._edge(x))

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return reductions.sum(self.cutpoints < (self.eta + self.sigma * rng.normal(shape))[..., None], -1)


class Multinomial(Classes):
    """How many of `n` draws fall in each class, with probabilities `p` or log-weights `logit_p`."""

    def __init__(self, n: Operand, p: Operand = None, logit_p: Operand = None) -> None:
        self.n = self.parameter("n", n, counts)
        self.declare_probabilities(p, logit_p)
        self.event_shape = self.p.shape[-1:]
        self.support = Compositions(self.n)

    def log_density(self, x: Tensor) -> Tensor:
        orders = fn.gammaln(self.n + 1) - reductions.sum(fn.gammaln(x + 1), -1)
        return orders + reductions.sum(fn.xlogy(x, self.p), -1)

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        # Binomials split the counts down a binary tree of classes, a whole level at a time.
        depth = (shape[-1] - 1).bit_length()
        levels = [concatenate([self.p, np.zeros((*self.p.shape[:-1], 2**depth - shape[-1]))], -1)]
        for _ in range(depth):
            levels.append(levels[-1][..., ::2] + levels[-1][..., 1::2])
        result = broadcast_to(fn.astype(self.n, int)[..., None], (*shape[:-1], 1))
        for whole, parts in zip(levels[::-1], levels[-2::-1]):
            left = rng.binomial(result, fn.where(whole > 0, parts[..., ::2] / whole, 1.0), result.shape)
            result = stack([left, result - left], -1).reshape(*shape[:-1], parts.shape[-1])
        return result[..., : shape[-1]]


class DirichletMultinomial(Distribution):
    """How many of `n` draws fall in each class, with probabilities drawn from a Dirichlet of concentrations `a`."""

    def __init__(self, n: Operand, a: Operand) -> None:
        self.n = self.parameter("n", n, counts)
        self.a = self.parameter("a", a, positive, event_ndim=1)
        self.event_shape = self.a.shape[-1:]
        self.support = Compositions(self.n)

    def log_density(self, x: Tensor) -> Tensor:
        # The multinomial that it tends to as the concentrations grow, and a correction that then vanishes.
        total = reductions.sum(self.a, -1)
        limit = Multinomial(self.n, self.a / total[..., None]).log_density(x)
        return (
            limit
            + reductions.sum(special.rising_excess(self.a, x), -1)
            - special.rising_excess(total, self.n)
        )

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return Multinomial(self.n, Dirichlet(self.a).draw(rng, shape)).draw(rng, shape)


class Dirichlet(Distribution):
    """Probabilities along the last axis, with concentrations `a`."""

    support = simplex

    def __init__(self, a: Operand) -> None:
        self.a = self.parameter("a", a, positive, event_ndim=1)
        self.event_shape = self.a.shape[-1:]

    def log_density(self, x: Tensor) -> Tensor:
        normaliser = fn.gammaln(reductions.sum(self.a, -1)) - reductions.sum(fn.gammaln(self.a), -1)
        return reductions.sum_whole(fn.xlogy(self.a - 1, x)) + normaliser

    def draw(self, rng: Random, shape: Shape) -> Tensor:
        return reductions.softmax(rng.log_gamma(self.a, shape))

    def draw_unconstrained(self, rng: Random, shape: Shape) -> Tensor:
        # Each break of the stick is an independent Beta(a[k], sum of a[k + 1:]).
        free, rest = self.support.free_shape(shape), sums_from_right(self.a[..., 1:])
        logits = rng.log_gamma(self.a[..., :-1], free) - rng.log_gamma(rest, free)
        return as_tensor(logits + np.log(np.arange(free[-1], 0, -1)))
