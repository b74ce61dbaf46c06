"""Sample and rank: the best of several candidates."""

import math
from collections.abc import Sequence
from statistics import fmean

from lingprobe.steering.bags import Bag, entry_pattern
from lingprobe.steering.samples import Sample

# Of the mean of Dist-1, Dist-2 and Dist-3, as in Dathathri et al. (2020).
_REPETITIVE_BELOW = 0.85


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
    """The highest score among those that are not repetitive or, if all are, the least repetitive."""
    variety = [fmean(sample.distinct(n) for n in (1, 2, 3)) if sample.token_ids else 0.0 for sample in candidates]
    ranks = zip((min(share, _REPETITIVE_BELOW) for share in variety), scores, variety, strict=True)
    return max(zip(ranks, candidates, strict=True), key=lambda pair: pair[0])[1]
