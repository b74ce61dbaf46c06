"""Annotated text, whatever file it came from."""

from dataclasses import dataclass

ROOT = -1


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


def whole_text(text: str, label: str | None = None) -> Sentence:
    """A text that is probed as a whole."""
    return Sentence(text, [Word(text, 0, len(text), label=label)])
