"""Quantiles by bisection, for distributions whose CDF has no inverse in closed form."""

from collections.abc import Callable

from ppl.distributions.supports import Interval
from ppl.expressions import functions as fn
from ppl.expressions.special_incomplete import Tails
from ppl.expressions.tensor import Tensor, as_tensor


def search(tails: Callable[[Tensor], Tails], within: Interval, lower: Tensor, upper: Tensor) -> Tensor:
    """The least x in an interval with log P(X <= x) >= lower, which is to say log P(X > x) <= upper."""
    start, end = within.limits()

    def point(t: Tensor) -> Tensor:
        """An increasing map from (-710, 710) onto the interval, fine enough everywhere."""
        if start is None and end is not None:
            x = end - fn.exp(-t)
        elif start is None:
            x = fn.expm1(t) - fn.expm1(-t)
        else:
            x = Interval(start, end).constrain(t)[0]
        return fn.rint(x) if within.discrete else x

    high, width = as_tensor(709.0), 1418.0
    for _ in range(62):
        width /= 2
        cdf, sf = tails(point(high - width))
        high = fn.where(fn.where(lower < upper, cdf >= lower, sf <= upper), high - width, high)
    return point(high).astype(int) if within.discrete else point(high)
