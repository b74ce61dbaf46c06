"""Annotated text, whatever file it came from."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

ROOT = -1
_PIECE = re.compile(r"\w+|\S")  # so that a tokenized text, with spaces around its punctuation, equals the original


@dataclass(slots=True)
class Word:
    form: str
    start: int  # characters of the sentence's text
    end: int
    upos: str | None = None
    depth: int | None = None  # edges to the root; None where the tree is not annotated
    head: int | None = None  # the parent's index in the sentence, or ROOT
    deprel: str | None = None
    xpos: str | None = None
    feats: str | None = None  # as in CoNLL-U: Case=Nom|Number=Sing
    label: str | None = None  # a labelled text is one long word


@dataclass(slots=True)
class Sentence:
    text: str
    words: list[Word]
    document: int = 0
    markup: bool = False  # whether a special token that the text spells is that token


def whole_text(text: str, label: str | None = None) -> Sentence:
    """A text that is probed as a whole, and read as its tokenizer reads it."""
    return Sentence(text, [Word(text, 0, len(text), label=label)], markup=True)


def first_copies(texts: Iterable[str]) -> list[int]:
    """For each text, the index of the first that equals it. Case and spacing, which models may drop, do not count."""
    firsts: dict[str, int] = {}
    plain = (" ".join(_PIECE.findall(unicodedata.normalize("NFKC", text).casefold())) for text in texts)
    return [firsts.setdefault(text, index) for index, text in enumerate(plain)]
