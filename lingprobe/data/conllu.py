"""A strict CoNLL-U reader whose errors name the file and the line."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from pathlib import Path
from sys import intern
from typing import NamedTuple

from lingprobe.data.sentence import Sentence, Word
from lingprobe.data.text_files import read_text
from lingprobe.utils.errors import InputError

SAMPLE_CORPUS = Path(__file__).with_name("sample.conllu")

_COLUMNS = ["ID", "FORM", "LEMMA", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "DEPS", "MISC"]
_READ = ("ID", "FORM", "UPOS", "XPOS", "FEATS", "HEAD", "DEPREL", "MISC")
_DECLARED_COLUMNS = re.compile(r"#\s*global\.columns\s*=(.*)")  # CoNLL-U Plus
_LINE = re.compile(r"(?m)^.*$")  # not splitlines(), which would also cut a form at U+2028 or U+0085
_ID = re.compile(r"([0-9]{1,9})(?:([-.])([0-9]{1,9}))?")
_NEW_DOCUMENT = re.compile(r"#\s*newdoc\b")


class _Line(NamedTuple):
    number: int
    id: str
    form: str
    upos: str
    xpos: str
    feats: str
    head: str
    deprel: str
    space_after: bool


class _Malformed(Exception):
    def __init__(self, line_number: int, cause: str) -> None:
        super().__init__(f"{line_number}: {cause}")


def read_conllu(path: str | Path) -> list[Sentence]:
    try:
        sentences = [_sentence(lines, document) for lines, document in _blocks(read_text(path))]
    except _Malformed as error:
        raise InputError(f"{path}:{error}") from None
    if not sentences:
        raise InputError(f"{path} holds no sentences")
    if all(not word.form.strip("_") for sentence in sentences for word in sentence.words):
        raise InputError(f"{path} has no text: every form is _. Merge in the words, as the treebank's README describes")
    return sentences


def is_withheld(sentence: Sentence) -> bool:
    """Treebanks of copyrighted text come with _ for every form, or for every letter. One long row of them is a rule."""
    forms = [word.form for word in sentence.words]
    return set(forms) == {"_"} or (len(forms) > 1 and not "".join(forms).strip("_"))


def _blocks(text: str) -> Iterator[tuple[list[_Line], int]]:
    """Each sentence's token lines, and the number of its document."""
    lines: list[_Line] = []
    document, columns = 0, _columns(0, _COLUMNS)
    for number, padded in enumerate(chain((line[0] for line in _LINE.finditer(text)), [""]), start=1):
        line = padded.strip(" \t\ufeff")
        if line.startswith("#"):
            document += bool(_NEW_DOCUMENT.match(line))
            if declared := _DECLARED_COLUMNS.match(line):
                columns = _columns(number, declared[1].upper().split())
        elif line:
            lines.append(_token_line(number, line, *columns))
        elif lines:
            yield lines, document
            lines = []


def _columns(number: int, names: list[str]) -> tuple[int, list[int]]:
    """How many there are, and the place of each that is read; one past the last for those that the file lacks."""
    if not {"ID", "FORM"} <= set(names) or len(set(names)) < len(names):
        raise _Malformed(number, "global.columns must name ID and FORM, and no column twice")
    return len(names), [names.index(name) if name in names else len(names) for name in _READ]


def _token_line(number: int, line: str, count: int, places: list[int]) -> _Line:
    fields = [field.strip(" ") for field in line.split("\t")]
    if len(fields) != count:
        raise _Malformed(number, f"expected {count} tab-separated CoNLL-U columns, found {len(fields)}")
    if not all(fields):
        raise _Malformed(number, f"column {fields.index('') + 1} is empty; CoNLL-U writes _ for no value")
    fields.append("_")
    word_id, form, upos, xpos, feats, head, deprel, misc = itemgetter(*places)(fields)
    return _Line(number, word_id, form, upos, xpos, feats, head, deprel, "SpaceAfter=No" not in misc.split("|"))


def _sentence(lines: list[_Line], document: int) -> Sentence:
    tokens = _surface_tokens(lines)
    word_lines = [line for _, parts in tokens for line in parts]
    if not word_lines:
        raise _Malformed(lines[0].number, "the sentence has no words")
    heads = [_head(line, len(word_lines)) for line in word_lines]
    tree = zip(_depths(word_lines, heads), heads, strict=True)
    text = ""
    words = []
    for token, parts in tokens:
        start, end = len(text), len(text) + len(token.form)
        spelled_out = "".join(part.form for part in parts) == token.form
        for part in parts:
            if spelled_out:
                end = start + len(part.form)
            words.append(_word(part, start, end, *next(tree)))
            if spelled_out:
                start = end
        text += token.form + " " * (token.space_after and parts[-1].space_after)
    return Sentence(text.removesuffix(" "), words, document)


def _word(line: _Line, start: int, end: int, depth: int | None, head: int | None) -> Word:
    # Interned, because a corpus repeats a few tags and common words very many times.
    upos, deprel, xpos, feats = map(_tag, (line.upos, line.deprel, line.xpos, line.feats))
    return Word(intern(line.form), start, end, upos, depth, None if head is None else head - 1, deprel, xpos, feats)


@lru_cache(maxsize=4096)
def _tag(field: str) -> str | None:
    return None if field == "_" else intern(field)


def _surface_tokens(lines: list[_Line]) -> list[tuple[_Line, list[_Line]]]:
    """Each token as it was written, with its words: one, or several for a multiword token."""
    tokens: list[tuple[_Line, list[_Line]]] = []
    expected, covered_until = 1, 0
    for line in lines:
        match = _ID.fullmatch(line.id)
        if not match:
            raise _Malformed(line.number, f"{line.id!r} is not a word ID")
        first, separator, last = match.groups()
        if separator == ".":
            continue
        if int(first) != expected:
            hint = " (is a blank line missing?)" if int(first) == 1 else ""
            raise _Malformed(line.number, f"expected word ID {expected}, found {line.id}{hint}")
        if separator:
            if expected <= covered_until or int(last) < expected:
                raise _Malformed(line.number, f"the multiword range {line.id} is empty or overlaps another")
            covered_until = int(last)
            tokens.append((line, []))
            continue
        if expected > covered_until:
            tokens.append((line, []))
        tokens[-1][1].append(line)
        expected += 1
    if expected <= covered_until:
        token = tokens[-1][0]
        raise _Malformed(token.number, f"the multiword range {token.id} runs past the sentence's last word")
    return tokens


def _depths(words: list[_Line], heads: list[int | None]) -> list[int | None]:
    """Edges from each word to the root; None below a word whose HEAD is `_`."""
    roots = [word for word, head in zip(words, heads, strict=True) if head == 0]
    if len(roots) > 1:
        raise _Malformed(roots[1].number, f"the tree has a second root; the first is word {roots[0].id}")
    known: dict[int | None, int | None] = {0: -1, None: None}
    for first in range(1, len(words) + 1):
        trail: dict[int, None] = {}
        word: int | None = first
        while word is not None and word not in known:
            if word in trail:
                raise _Malformed(words[word - 1].number, f"the tree has a cycle through word {word}")
            trail[word] = None
            word = heads[word - 1]
        above = known[word]
        for steps, below in enumerate(reversed(trail), start=1):
            known[below] = None if above is None else above + steps
    return [known[word] for word in range(1, len(words) + 1)]


def _head(word: _Line, length: int) -> int | None:
    if word.head == "_":
        return None
    if not (word.head.isdecimal() and len(word.head) < 10 and int(word.head) <= length):
        raise _Malformed(word.number, f"HEAD {word.head!r} is not 0, _ or a word ID from 1 to {length}")
    return int(word.head)
