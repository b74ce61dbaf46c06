"""Bags of words and phrases: from names, files or lists to weighted entries, and finding them in text."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from lingprobe.data.text_files import read_entries, tidy
from lingprobe.utils.errors import InputError

_FOLDER = Path(__file__).with_name("topics")
TOPICS = sorted(path.stem for path in _FOLDER.glob("*.txt"))
# Scripts written without spaces: Thai to Myanmar, Khmer, and those of Chinese and Japanese.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\uff00-\uff9f\U00020000-\U0003ffff"
# `\w` leaves out combining accents, and the vowel signs of Indian scripts.
_MARKS = "".join(filter(lambda sign: unicodedata.category(sign)[0] == "M", map(chr, range(0x300, 0xE00))))
_LETTER = rf"(?:[^\W{_UNSPACED}]|[{_MARKS}])"

Bag = dict[str, float]  # entry -> weight
BagPart = str | os.PathLike[str] | Mapping[str, float] | Iterable[str]
BagSource = str | os.PathLike[str] | Mapping[str, float] | Sequence[BagPart]


def read_bags(source: BagSource | None) -> list[Bag]:
    """`source` is topics or paths joined by `;`, or a list of topics, paths, word lists and word -> weight maps."""
    if source is None:
        return []
    if isinstance(source, str):
        source = [part.strip() for part in source.split(";") if part.strip()]
    parts = [source] if isinstance(source, os.PathLike | Mapping) else list(source)
    if not parts:
        raise InputError("the bag of words is empty")
    return [_read_bag(part, number) for number, part in enumerate(parts, start=1)]


def read_topics(source: str | Sequence[str] | None) -> list[str]:
    topics = [] if source is None else list(source) if isinstance(source, list | tuple) else [source]
    if not all(isinstance(topic, str) and topic.strip(" .\t\r\n") for topic in topics):
        raise InputError(f'topic must be a few words, such as "life in the ocean", or a list of such, not {source!r}')
    return list(dict.fromkeys(" ".join(str(topic).split()).rstrip(".") for topic in topics))


def merged(bags: Iterable[Bag]) -> Bag:
    return {entry: weight for bag in bags for entry, weight in bag.items()}


def follows_a_space(entry: str) -> bool:
    return not re.match(f"[{_UNSPACED}]", entry)


def joins(before: str, after: str) -> bool:
    """Whether the two texts would meet inside a word."""
    return bool(re.fullmatch(_LETTER * 2, before[-1:] + after[:1]))


def entry_pattern(entries: Iterable[str]) -> re.Pattern[str]:
    """Finds whole entries in any case, the longest first."""
    choices = "|".join(r"\s+".join(map(re.escape, entry.split())) for entry in sorted(entries, key=len, reverse=True))
    edge = rf"(?:(?<!{_LETTER})|(?!{_LETTER}))"
    return re.compile(f"{edge}(?:{choices or '(?!)'}){edge}", re.IGNORECASE)


def _read_bag(part: BagPart, number: int) -> Bag:
    """An entry that is repeated counts once, with its first weight."""
    name = os.fspath(part) if isinstance(part, str | os.PathLike) else f"number {number}"
    entries: Iterable[tuple[str, Any, Any]]
    if isinstance(part, str | os.PathLike):
        if part not in TOPICS and not os.path.exists(name):
            raise InputError(f"unknown topic {name!r}: it is neither a file nor one of {', '.join(TOPICS)}")
        lines = read_entries(_FOLDER / f"{name}.txt" if part in TOPICS else Path(name))
        entries = ((place, entry, _number(weight or "1")) for place, entry, weight in lines)
    else:
        words = part if isinstance(part, Iterable) else [part]
        entries = ((f"the bag {name}", word, part[word] if isinstance(part, Mapping) else 1) for word in words)
    bag: Bag = {}
    for place, entry, weight in entries:
        if not isinstance(entry, str):
            raise InputError(f"{place} must be a list of words, but holds {entry!r}")
        if not (isinstance(weight, Real) and 0 < float(weight) < math.inf):
            raise InputError(f"{place}: the weight of {entry!r} must be a number above 0, not {weight!r}")
        if entry.strip():
            bag.setdefault(tidy(entry), float(weight))
    if not bag:
        raise InputError(f"the bag {name} is empty")
    return bag


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text
