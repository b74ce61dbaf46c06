"""Files to sentences and words, and words to tokens. `open_sentences` picks the reader that a file needs."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from lingprobe.data.conllu import read_conllu
from lingprobe.data.labelled import read_labelled
from lingprobe.data.raw_text import Annotator, annotate_paragraphs, read_paragraphs
from lingprobe.data.sentence import Sentence, whole_text


def open_sentences(
    path: str | Path, labelled: bool, annotator: Callable[[], Annotator]
) -> Callable[[], list[Sentence]]:
    """Reads labelled texts if told to, and otherwise plain text or CoNLL-U, by the file's name.

    Any error comes now. Annotation, which is slow, waits until the sentences are asked for.
    """
    if is_raw_text(path) and not labelled:
        return partial(annotate_paragraphs, read_paragraphs(path), annotator())
    sentences = [whole_text(text, label) for label, text in read_labelled(path)] if labelled else read_conllu(path)
    return lambda: sentences


def is_labelled(path: str | Path | None) -> bool:
    return _suffix(path) in (".tsv", ".csv")


def is_raw_text(path: str | Path | None) -> bool:
    return _suffix(path) in (".txt", ".text", ".md")


def _suffix(path: str | Path | None) -> str:
    return Path(path or "").suffix.lower()
