"""What a generation returns: samples, the best of several candidates, and their JSON Lines file."""

import dataclasses
import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from lingprobe.data.text_files import parse_json, read_json_text
from lingprobe.steering.bags import Bag, entry_pattern
from lingprobe.utils.errors import InputError
from lingprobe.utils.files import write_whole

FORMAT_VERSION = 1
_REQUIRED = {"prompt": str, "text": str, "token_ids": list, "steered": bool}
_OPTIONAL = {"loss": list, "model": str, "chat": bool, "pieces": list, "push": list, "method": str}
_OPTIONAL |= {"messages": list}

# Of the mean of Dist-1, Dist-2 and Dist-3, as in Dathathri et al. (2020).
_REPETITIVE_BELOW = 0.85
_STRETCH = 40  # tokens; even people's writing repeats itself more, the longer it runs
_AS_VARIED = 0.05


@dataclass(frozen=True)
class Sample:
    """One continuation of one prompt, from `Steerer.generate`."""

    __module__ = "lingprobe"

    prompt: str
    text: str  # the new text only
    token_ids: list[int]  # the new tokens, without an end token that stopped them
    steered: bool
    loss: list[list[float]] = field(default_factory=list, repr=False)  # [steered token][iteration]
    model: str = ""
    chat: bool = False  # the prompt was a user's turn, and the text is the reply
    pieces: list[str] = field(default_factory=list, repr=False)  # each token's part of the text
    # For each token, the nats by which steering raised its log-probability over the plain model's.
    push: list[float] = field(default_factory=list, repr=False)
    method: str = field(default="", repr=False)  # that steered it, or the baseline that stood in for steering
    strength: float | None = field(default=None, repr=False)
    messages: list[dict[str, str]] = field(default_factory=list, repr=False)  # of a chat; `prompt` is their transcript

    def distinct(self, n: int) -> float:
        """The share of its token n-grams that repeat no earlier one."""
        grams = self.ngrams(n)
        return len(set(grams)) / len(grams) if grams else 1.0

    def ngrams(self, n: int) -> list[tuple[int, ...]]:
        return list(zip(*(self.token_ids[shift:] for shift in range(n)), strict=False))


def opening(prompt: str, chat: bool) -> str:
    """What stands before a sample's text when the two are read as one."""
    return f"{prompt}\n\n" if chat else prompt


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


def save_samples(path: Path, samples: Iterable[Sample], settings: dict[str, object] | None = None) -> None:
    shared = ({"settings": settings} if settings else {}) | {"format_version": FORMAT_VERSION}
    records = (dataclasses.asdict(sample) | shared for sample in samples)
    write_whole(path, "".join(json.dumps(record) + "\n" for record in records).encode())


def load_samples(path: str | Path) -> list[Sample]:
    lines = enumerate(read_json_text(path).split("\n"), start=1)
    records = {f"{path}:{number}": parse_json(line, path, number) for number, line in lines if line.strip()}
    if not (samples := [_sample(record, place) for place, record in records.items()]):
        raise InputError(f"{path} holds no samples")
    return samples


def _sample(record: object, place: str) -> Sample:
    if not isinstance(record, dict):
        raise InputError(f"{place}: expected a JSON object")
    if (version := record.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{place}: format version {version!r}; upgrade lingprobe to read it")
    for name, kind in (_REQUIRED | {name: kind for name, kind in _OPTIONAL.items() if name in record}).items():
        if not isinstance(record.get(name), kind):
            raise InputError(f"{place}: {name} is missing, or is not a {kind.__name__}")
    if not isinstance(record.get("strength"), int | float | None):
        raise InputError(f"{place}: strength must be a number")
    if not all(isinstance(token, int) for token in record["token_ids"]):
        raise InputError(f"{place}: token_ids must be whole numbers")
    return Sample(**{item.name: record[item.name] for item in dataclasses.fields(Sample) if item.name in record})
