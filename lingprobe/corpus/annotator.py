"""Words, tags and trees for text that has none, from a spaCy pipeline."""

import os
from collections.abc import Iterator, Sequence
from sys import intern
from typing import Any

from lingprobe.corpus.sentence import ROOT, Sentence, Word
from lingprobe.errors import InputError

_BATCH_CHARACTERS = 20_000
_UNUSED_COMPONENTS = ("ner", "lemmatizer")


class Annotator:
    """`name` is an installed pipeline or a folder."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._pipeline = _load(os.fspath(name))

    def annotate(self, texts: Sequence[str]) -> Iterator[list[tuple[int, Sentence]]]:
        """For each text, its sentences and the character at which each starts."""
        batch_size = max(_BATCH_CHARACTERS * len(texts) // max(sum(map(len, texts)), 1), 1)
        for document in self._pipeline.pipe(texts, batch_size=batch_size):
            spans = document.sents if document.has_annotation("SENT_START") else [document[:]]
            parsed = document.has_annotation("DEP")
            yield [(span.start_char, _sentence(span, parsed)) for span in spans if len(span)]


def _load(name: str) -> Any:
    try:
        import spacy
    except ImportError as error:
        raise InputError("text without tags needs spaCy: pip install spacy") from error
    try:
        return spacy.load(name, exclude=_UNUSED_COMPONENTS)
    except Exception as error:  # spaCy imports any package of that name, and calls into it
        cause = "" if "[E050]" in str(error) else f" ({str(error).strip().partition(chr(10))[0]})"
        raise InputError(
            f"cannot load the spaCy pipeline {name!r}{cause}; install it with "
            f"`python -m spacy download {name}`, or name another with --spacy-model"
        ) from error


def _sentence(span: Any, parsed: bool) -> Sentence:
    words = []
    for token in span:
        start = token.idx - span.start_char
        word = Word(intern(token.text), start, start + len(token), intern(token.pos_) or None)
        word.xpos, word.feats = intern(token.tag_) or None, intern(str(token.morph)) or None
        if parsed:
            word.depth = sum(1 for _ in token.ancestors)
            word.head, word.deprel = (token.head.i - span.start, intern(token.dep_)) if word.depth else (ROOT, "root")
        words.append(word)
    return Sentence(span.text, words)
