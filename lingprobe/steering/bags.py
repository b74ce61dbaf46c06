"""Bags of words: from names, files or lists to token ids."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lingprobe.corpus.text_files import read_lines
from lingprobe.errors import InputError

_FOLDER = Path(__file__).with_name("topics")
TOPICS = sorted(path.stem for path in _FOLDER.glob("*.txt"))
_WORDS_NAMED = 12

BagSource = str | os.PathLike[str] | Sequence[str | os.PathLike[str] | Iterable[str]]


class Bag(NamedTuple):
    name: str
    words: list[str]


class SkippedWordsWarning(UserWarning):
    """Some of a bag's words are not one token, and so take no part in steering."""


def read_bags(source: BagSource | None) -> list[Bag]:
    """`source` is topic names or paths joined by `;`, or a list of topic names, paths and word lists."""
    if source is None:
        return []
    if isinstance(source, str):
        source = [part.strip() for part in source.split(";") if part.strip()]
    parts = [source] if isinstance(source, os.PathLike) else list(source)
    if not parts:
        raise InputError("bag_of_words is empty")
    return [_read_bag(part, number) for number, part in enumerate(parts, start=1)]


def _read_bag(part: str | os.PathLike[str] | Iterable[str], number: int) -> Bag:
    if isinstance(part, str | os.PathLike):
        name = os.fspath(part)
        if part not in TOPICS and not os.path.exists(name):
            raise InputError(f"unknown topic {name!r}: it is neither a file nor one of {', '.join(TOPICS)}")
        lines = read_lines(_FOLDER / f"{name}.txt" if part in TOPICS else name)
        words = [line for line in lines if not line.startswith("#")]
    else:
        name, entries = f"number {number}", list(part) if isinstance(part, Iterable) else [part]
        if not all(isinstance(entry, str) for entry in entries):
            raise InputError(f"the bag {name} must be a list of words")
        words = [entry.strip() for entry in entries if entry.strip()]
    if not words:
        raise InputError(f"the bag {name} is empty")
    return Bag(name, list(dict.fromkeys(words)))


def bag_tokens(bag: Bag, tokenizer: Any) -> list[int]:
    """The distinct tokens of the words that are one token after a space. A warning names the others."""
    # After another word, because some tokenizers treat a text's first space in a way of their own.
    texts = ["a", *(f"a {word}" for word in bag.words)]
    first, *encoded = tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    tokens = {
        word: ids[-1]
        for word, ids in zip(bag.words, encoded, strict=True)
        if ids[:-1] == first and ids[-1] != tokenizer.unk_token_id
    }
    skipped = [word for word in bag.words if word not in tokens]
    named = ", ".join(skipped[:_WORDS_NAMED]) + (", ..." if len(skipped) > _WORDS_NAMED else "")
    if not tokens:
        raise InputError(f"the bag {bag.name} is empty for this model: none of its words is a single token ({named})")
    if skipped:
        message = f"the bag {bag.name} leaves out {len(skipped)} of {len(bag.words)} words, which are not one token"
        warnings.warn(f"{message}: {named}", SkippedWordsWarning, stacklevel=4)
    return sorted(set(tokens.values()))
