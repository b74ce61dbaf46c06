"""Annotated text, whatever file it came from."""

from dataclasses import dataclass


@dataclass(slots=True)
class Word:
    form: str
    start: int  # characters of the sentence's text
    end: int
    upos: str | None = None
    depth: int | None = None  # edges to the root; None where the tree is not annotated


@dataclass(slots=True)
class Sentence:
    text: str
    words: list[Word]
    document: int = 0
