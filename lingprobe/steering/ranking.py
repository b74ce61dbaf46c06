"""Sample and rank: the best of several candidates."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from lingprobe.steering.bags import Bag, entry_pattern
from lingprobe.steering.samples import Sample

# Of the mean of Dist-1, Dist-2 and Dist-3, as in Dathathri et al. (2020).
_REPETITIVE_BELOW = 0.85
_STRETCH = 40  # tokens; even people's writing repeats itself more, the longer it runs
_AS_VARIED = 0.05


def bag_scores(texts: Sequence[str], bags: Sequence[Bag], avoided: Bag) -> list[float]:
    """Each bag adds log(1 + the weight of its distinct entries in the text); avoided entries count far more."""
    scores = [0.0] * len(texts)
    for bag, sign in [*((bag, 1) for bag in bags), (avoided, -10)]:
        pattern, heaviest = entry_pattern(bag), max(bag.values(), default=1)
        weights = {entry.casefold(): weight / heaviest for entry, weight in bag.items()}
        for index, text in enumerate(texts):
            found = {" ".join(match.split()).casefold() for match in pattern.findall(text)}
            scores[index] += sign * math.log1p(sum(weights.get(entry, 0) for entry in found))
    return scores


def best(candidates: Sequence[Sample], scores: Sequence[float]) -> Sample:
    """The highest score among those that are not repetitive or, if all are, among the least repetitive."""
    varieties = [_variety(sample) for sample in candidates]
    least = _REPETITIVE_BELOW if max(varieties) >= _REPETITIVE_BELOW else max(varieties) - _AS_VARIED
    fit = [index for index, variety in enumerate(varieties) if variety >= least]
    return candidates[max(fit, key=lambda index: (scores[index], varieties[index]))]


def _variety(sample: Sample) -> float:
    if not (tokens := sample.token_ids):
        return 0.0
    starts = range(0, max(len(tokens) - _STRETCH // 2, 1), _STRETCH // 2)
    stretches = [replace(sample, token_ids=tokens[start : start + _STRETCH]) for start in starts]
    return fmean(stretch.distinct(n) for stretch in stretches for n in (1, 2, 3))
