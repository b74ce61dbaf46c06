"""Plain text as sentences. Each paragraph is a document, which a split keeps whole."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from lingprobe.corpus.annotator import Annotator
from lingprobe.corpus.sentence import Sentence
from lingprobe.corpus.text_files import read_text, without_comments
from lingprobe.errors import InputError

# The parser's memory grows with a passage, and spaCy refuses one of a million characters.
_LONGEST_PASSAGE = 100_000
_WRAPPED_SHARE = 0.2
_SENTENCE_END = re.compile(r"[.!?]\W*$")


def read_paragraphs(path: str | Path) -> list[list[str]]:
    """Blank lines part paragraphs. Each line is a passage, unless the file is hard-wrapped."""
    text, is_markdown = read_text(path), Path(path).suffix.lower() == ".md"  # where # starts a heading
    blocks = re.split(r"\n\s*\n", text if is_markdown else without_comments(text))
    paragraphs = [block.strip().split("\n") for block in blocks if block.strip()]
    if not paragraphs:
        raise InputError(f"{path} holds no text")
    rows = [line for lines in paragraphs for line in lines if not line.startswith("#")]
    if rows and all("\t" in line.strip() for line in rows):
        raise InputError(
            f"{path} holds tab-separated columns, not plain text; name it .conllu, or .tsv if it is label<TAB>text"
        )
    return [[" ".join(lines)] for lines in paragraphs] if _is_wrapped(paragraphs) else paragraphs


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


def _is_wrapped(paragraphs: list[list[str]]) -> bool:
    """Whether lines break in the middle of sentences, rather than between them."""
    breaks = [pair for lines in paragraphs for pair in pairwise(lines)]
    inside = sum(after.lstrip()[:1].islower() and not _SENTENCE_END.search(before[-20:]) for before, after in breaks)
    return inside > _WRAPPED_SHARE * len(breaks)


def _short_enough(passage: str) -> list[str]:
    return [passage] if len(passage) <= _LONGEST_PASSAGE else textwrap.wrap(passage, _LONGEST_PASSAGE)
