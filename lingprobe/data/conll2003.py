"""CoNLL-2003's layout: a word and its tags on each line, and a blank line between sentences."""

from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

from lingprobe.data.raw_text import DOCUMENT_START, has_a_tag_column
from lingprobe.utils.errors import InputError

DOCUMENT = "-DOCSTART- count"  # a column that is no user's
_TAG_NAMES = {3: ["pos", "chunk", "label"]}
_HEADINGS = {"word", "words", "token", "tokens", "text", "form"}
_SAMPLE_LINES, _MIN_SENTENCES, _MAX_SENTENCE_WORDS = 3000, 3, 100


def is_conll2003(content: str) -> bool:
    """Neither prose, nor CoNLL-U, nor a list of words that are texts of their own."""
    lines = [line.strip() for line in content.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]]
    lines = [line for line in lines if not line.startswith("#")]
    if any(line.startswith(DOCUMENT_START) for line in lines):
        return True
    blocks = [[line.split() for line in run] for filled, run in groupby(lines, bool) if filled]
    cells = [own for block in blocks for own in block]
    if all(block[0][0].startswith("1") for block in blocks) or any("\t" in line and " " in line for line in lines):
        return False
    mixed = sum(all(len({own[end] for own in block}) > 1 for end in (0, -1)) for block in blocks)
    are_sentences = mixed >= max(_MIN_SENTENCES, len(blocks) / 10) and len(cells) <= _MAX_SENTENCE_WORDS * len(blocks)
    return are_sentences and has_a_tag_column(cells, len(blocks))


def read_conll2003(path: str | Path, content: str) -> dict[int, dict[str, Any]]:
    """By its first line, each sentence's `tokens`, its last column as `label`, any others, and its document."""
    lines = [(number, line.split()) for number, line in enumerate(content.split("\n"), start=1)]
    words = [cells for _, cells in lines if cells and cells[0] not in ("#", DOCUMENT_START)]
    if not words or (width := Counter(map(len, words)).most_common(1)[0][0]) < 2:
        raise InputError(f"{path} holds no words with tags")
    # Of two columns the tag may come first, as in label<TAB>text.
    is_swapped = width == 2 and len({cells[0] for cells in words}) < len({cells[-1] for cells in words})
    tags = Counter(cells[0 if is_swapped else -1] for cells in words)
    names = ["tokens", *_TAG_NAMES.get(width - 1, [*map(str, range(2, width)), "label"])]
    sentences: dict[int, dict[str, Any]] = {}
    document, start = 0, None
    for number, written in lines:
        cells = written[::-1] if is_swapped else written
        if not cells or written[0] == DOCUMENT_START:
            document, start = document + bool(cells), None
            continue
        is_header = written is words[0] and cells[0].lower() in _HEADINGS and tags[cells[-1]] == 1
        if is_header or (written[0] == "#" and not (len(cells) == width and cells[-1] in tags)):
            continue
        if len(cells) != width:
            raise InputError(f"{path}:{number}: expected {width} columns, a word and its tags, but found {len(cells)}")
        start = start or number
        sentence = sentences.setdefault(start, {name: [] for name in names} | {DOCUMENT: document})
        for name, cell in zip(names, cells, strict=True):
            sentence[name].append(cell)
    return sentences
