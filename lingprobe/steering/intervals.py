"""Measures over samples, each with a 95% interval for which the samples count as independent."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy
import pandas
from numpy.typing import ArrayLike

_LEVEL = 0.975
_RATES = "_rate", "_accuracy"


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def summarise(scores: pandas.DataFrame) -> dict[str, Estimate]:
    """From `Evaluator.score`, which has a row for each sample."""
    found = {}
    for name, column in scores.drop(columns="tokens").items():
        if name == "log_likelihood":
            loss = ratio(-column, scores["tokens"])
            found["perplexity"] = Estimate(*numpy.exp(loss).tolist())
        else:
            found[str(name)] = rate(column) if str(name).endswith(_RATES) else ratio(column, numpy.ones(len(column)))
    return found


def as_columns(estimates: dict[str, Estimate]) -> dict[str, float]:
    """The measures first, then NAME_low and NAME_high for each."""
    ends = {f"{name}_{end}": getattr(own, end) for name, own in estimates.items() for end in ("low", "high")}
    return {name: own.value for name, own in estimates.items()} | ends


def rate(hits: ArrayLike) -> Estimate:
    """Wilson's interval, which has a width even where every sample is a hit."""
    count, share, z = numpy.size(hits), float(numpy.asarray(hits).mean()), NormalDist().inv_cdf(_LEVEL)
    middle, reach = share + z**2 / (2 * count), z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    low, high = ((middle + sign * reach) / (1 + z**2 / count) for sign in (-1, 1))
    return Estimate(share, min(max(low, 0), share), max(min(high, 1), share))


def ratio(parts: ArrayLike, sizes: ArrayLike, total: float | None = None) -> Estimate:
    """`total` over the sum of `sizes`, by the jackknife. Without a sample, the total loses that sample's part.

    The total is the sum of the parts unless it is given. One sample has no interval.
    """
    from scipy.special import stdtrit

    parts, sizes = numpy.asarray(parts, float), numpy.asarray(sizes, float)
    total, count = parts.sum() if total is None else total, len(parts)
    value = float(total / sizes.sum()) if sizes.any() else math.nan
    if numpy.count_nonzero(sizes) < 2:
        return Estimate(value, math.nan, math.nan)
    without_each = (total - parts) / (sizes.sum() - sizes)
    reach = float(stdtrit(count - 1, _LEVEL) * math.sqrt((count - 1) * without_each.var()))
    return Estimate(value, value - reach, value + reach)
