"""Plain text as sentences, which spaCy tags and parses. Each paragraph is a document, which a split keeps whole."""

from __future__ import annotations

import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress, pairwise
from pathlib import Path
from sys import intern
from typing import Any

from lingprobe.data.sentence import ROOT, Sentence, Word
from lingprobe.data.text_files import read_text, without_comments
from lingprobe.utils.errors import InputError

# The parser's memory grows with a passage, and spaCy refuses one of a million characters.
_MAX_PASSAGE_LENGTH = 100_000
_WRAPPED_SHARE = 0.2
_SENTENCE_END = re.compile(r"[.!?]\W*$")
_TAG = re.compile(r"[A-Z][A-Z0-9$_]*(?:-\S+)?")
_SLASHED_TAG = re.compile(r"\S+[/_][A-Z][A-Z$]{1,5}")
_LAYOUTS = {
    "fastText's labelled lines": re.compile("__label__"),
    "JSON": re.compile(r'\[?\{\s*"[^"]*"\s*:|"[^"]*"\s*:\s*["\d\[{-]|[\[\]{},\s]+$'),
    "bracketed trees": re.compile(r"\(\s*[^\s()]*\s*\(|\([^\s()]+ [^\s()]+\)+(?:$| \()"),
}
# In prose a comma has a space after it, unless it is inside a number.
_LABEL_COLUMNS = re.compile(r'^"?([\w-]+)"?[,;|](?![\s\d])'), re.compile(r'(?<!\d)[,;|]"?([\w-]+)"?$')
_MIN_ROWS, _MAX_COLUMNS = 8, 20

DOCUMENT_START = "-DOCSTART-"

_BATCH_CHARACTERS = 20_000
_UNUSED_COMPONENTS = ("ner", "lemmatizer")


def read_paragraphs(path: str | Path) -> list[list[str]]:
    """Blank lines part paragraphs. Each line is a passage, unless the file is hard-wrapped."""
    text, is_markdown = read_text(path), Path(path).suffix.lower() == ".md"  # where # starts a heading
    blocks = re.split(r"\n\s*\n", text if is_markdown else without_comments(text))
    paragraphs = [block.strip().split("\n") for block in blocks if block.strip()]
    if not paragraphs:
        raise InputError(f"{path} holds no text")
    rows = [line for lines in paragraphs for line in lines if not line.startswith("#")]
    if has_tab_columns(rows):
        raise InputError(
            f"{path} holds tab-separated columns, not plain text; name it .conllu, or .tsv if it is label<TAB>text"
        )
    if layout := _annotation(rows, len(paragraphs)):
        raise InputError(f"{path} holds {layout}, not plain text; convert it to CoNLL-U, or to label<TAB>text as .tsv")
    return [[" ".join(lines)] for lines in paragraphs] if _is_wrapped(paragraphs) else paragraphs


def has_tab_columns(rows: Sequence[str]) -> bool:
    """A title, or a few broken rows, do not make a table prose."""
    return _mostly(["\t" in row.strip() for row in rows])


def annotate_paragraphs(paragraphs: Sequence[Sequence[str]], annotator: Annotator) -> list[Sentence]:
    """Each paragraph is a list of passages, and no sentence runs from one passage into the next."""
    passages = [
        (document, part)
        for document, paragraph in enumerate(paragraphs)
        for passage in paragraph
        for part in _short_enough(" ".join(passage.split()))
    ]
    annotated = annotator.annotate([text for _, text in passages])
    return [
        replace(sentence, document=document)
        for (document, _), sentences in zip(passages, annotated, strict=True)
        for _, sentence in sentences
    ]


class Annotator:
    """`name` is an installed pipeline or a folder."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._pipeline = _load_pipeline(os.fspath(name))

    def annotate(self, texts: Sequence[str]) -> Iterator[list[tuple[int, Sentence]]]:
        """For each text, its sentences and the character at which each starts."""
        batch_size = max(_BATCH_CHARACTERS * len(texts) // max(sum(map(len, texts)), 1), 1)
        for document in self._pipeline.pipe(texts, batch_size=batch_size):
            spans = document.sents if document.has_annotation("SENT_START") else [document[:]]
            parsed = document.has_annotation("DEP")
            yield [(span.start_char, _spacy_sentence(span, parsed)) for span in spans if len(span)]


def _load_pipeline(name: str) -> Any:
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


def _spacy_sentence(span: Any, parsed: bool) -> Sentence:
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


def _annotation(rows: list[str], blocks: int) -> str | None:
    """What the lines are, if they are labelled data that would pass for prose."""
    cells = [row.split() for row in rows[:1000]]
    if any(own[0] == DOCUMENT_START for own in cells) or has_a_tag_column(cells, blocks):
        return "a word and its tags in columns on each line, as CoNLL-2003 does"
    for layout, pattern in _LAYOUTS.items():
        if _mostly([bool(pattern.match(row.strip())) for row in rows[:1000]]):
            return layout
    if _have_a_label_column(rows[:1000]):
        return "a label beside each text"
    tagged = [bool(_SLASHED_TAG.fullmatch(cell)) for own in cells for cell in own]
    return "words joined to their tags" if len(tagged) >= _MIN_ROWS and sum(tagged) > 0.7 * len(tagged) else None


def _mostly(answers: list[bool]) -> bool:
    return sum(answers) > 0.9 * len(answers)


def _have_a_label_column(rows: list[str]) -> bool:
    """Whether the lines start, or end, with one of a few words, which a delimiter parts from the rest."""
    for pattern in _LABEL_COLUMNS if len(rows) >= _MIN_ROWS else ():
        found = [pattern.search(row.strip()) for row in rows]
        if _mostly(list(map(bool, found))) and 1 < len({own[1] for own in found if own}) <= len(rows) / 4:
            return True
    return False


def has_a_tag_column(cells: list[list[str]], blocks: int) -> bool:
    """`cells` are those of each filled line, and `blocks` counts the stretches between blank lines."""
    if len(cells) < _MIN_ROWS:
        return False
    ((width, count),) = Counter(map(len, cells)).most_common(1)
    if not 2 <= width <= _MAX_COLUMNS or count < 0.9 * len(cells):
        return False
    columns = list(zip(*(own for own in cells if len(own) == width), strict=True))
    capitals = [sum(bool(_TAG.fullmatch(cell)) for cell in column) > 0.7 * count for column in columns]
    # Sentences made from a template have columns too, but a column of "A" and "I" holds no tags.
    tags = (set(column) - {"A", "I"} for column in compress(columns, capitals))
    if not all(capitals) and any(tags):
        return True
    # Tags in lower case or as numbers show only by being few, beside one word, in sentence-like blocks.
    is_few = min(len(set(column)) for column in columns) <= count / 4
    return width == 2 and blocks > 2 and is_few and not any(all(map(_SENTENCE_END.search, own)) for own in columns)


def _is_wrapped(paragraphs: list[list[str]]) -> bool:
    """Whether lines break in the middle of sentences, rather than between them."""
    breaks = [pair for lines in paragraphs for pair in pairwise(lines)]
    inside = sum(after.lstrip()[:1].islower() and not _SENTENCE_END.search(before[-20:]) for before, after in breaks)
    return inside > _WRAPPED_SHARE * len(breaks)


def _short_enough(passage: str) -> list[str]:
    return [passage] if len(passage) <= _MAX_PASSAGE_LENGTH else textwrap.wrap(passage, _MAX_PASSAGE_LENGTH)
