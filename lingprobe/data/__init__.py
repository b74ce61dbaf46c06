"""Files and tables to sentences and words, and words to tokens. `open_sentences` picks the reader of a corpus."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from lingprobe.data.conllu import read_conllu
from lingprobe.data.raw_text import Annotator, annotate_paragraphs, read_paragraphs
from lingprobe.data.sentence import Sentence


def open_sentences(path: str | Path, annotator: Callable[[], Annotator]) -> Callable[[], list[Sentence]]:
    """Reads plain text or CoNLL-U, by the file's name.

    Any error comes now. Annotation, which is slow, waits until the sentences are asked for.
    """
    if is_raw_text(path):
        return partial(annotate_paragraphs, read_paragraphs(path), annotator())
    sentences = read_conllu(path)
    return lambda: sentences


def is_raw_text(path: str | Path | None) -> bool:
    return Path(path or "").suffix.lower() in (".txt", ".text", ".md")
