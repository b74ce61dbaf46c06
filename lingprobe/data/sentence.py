"""Annotated sentences, whatever file they came from, and the alignment of their words with tokens."""

import codecs
import re
import string
import unicodedata
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Protocol

ROOT = -1
ROLES = ("last", "assistant", "user", "all")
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


class Chat(NamedTuple):
    """Messages, which only a model's template can turn into a text."""

    messages: list[dict[str, Any]]
    role: str  # one of ROLES
    place: str  # for errors

    @property
    def pooled(self) -> list[int]:
        """The messages whose content makes the row."""
        if self.role == "last":
            return [len(self.messages) - 1]
        return [number for number, own in enumerate(self.messages) if self.role in (own["role"], "all")]


@dataclass(slots=True)
class Sentence:
    text: str
    words: list[Word]
    document: int = 0
    markup: bool = False  # whether a special token that the text spells is that token
    chat: Chat | None = None  # `text` is then its transcript


def whole_text(text: str, markup: bool = True, chat: Chat | None = None) -> Sentence:
    """A text that is probed as a whole, as one long word. With `markup`, it is read as its tokenizer reads it."""
    return Sentence(text, [Word(text, 0, len(text))], markup=markup, chat=chat)


def from_words(forms: Sequence[str]) -> Sentence:
    """With a space between each and the next."""
    starts = accumulate((len(form) + 1 for form in forms), initial=0)
    words = [Word(form, start, start + len(form)) for form, start in zip(forms, starts, strict=False)]
    return Sentence(" ".join(forms), words)


def plain_text(text: str) -> str:
    """The same for copies of a text. Case and spacing, which models may drop, do not count."""
    return " ".join(_PIECE.findall(unicodedata.normalize("NFKC", text).casefold()))


def first_copies(texts: Iterable[str]) -> list[int]:
    """For each text, the index of its first copy."""
    firsts: dict[str, int] = {}
    return [firsts.setdefault(plain_text(text), index) for index, text in enumerate(texts)]


def group_numbers(sentences: Sequence[Sentence], groups: Sequence[str | None] | None) -> list[int]:
    """Equal texts share one. They join their groups too, unless a stock phrase would then join most of the rows."""
    texts, firsts = first_copies(own.text for own in sentences), dict[str, int]()
    if groups is None:
        return texts
    given = [texts[row] if group is None else firsts.setdefault(group, row) for row, group in enumerate(groups)]
    joined = linked(given, texts)
    return joined if 2 * max(Counter(joined).values()) <= len(texts) else given


def linked(groups: Sequence[int], texts: Sequence[int]) -> list[int]:
    """For each sentence, the lowest group that its own is joined to by a chain of equal texts."""
    parents = {group: group for group in groups}

    def lowest(group: int) -> int:
        while parents[group] != group:
            parents[group] = parents[parents[group]]
            group = parents[group]
        return group

    first_groups: dict[int, int] = {}
    for group, text in zip(groups, texts, strict=True):
        low, high = sorted((lowest(group), lowest(first_groups.setdefault(text, group))))
        parents[high] = low
    return list(map(lowest, groups))


class Row(NamedTuple):
    """The mean of tokens `start` to `stop - 1`, labelled by the sentence's word at index `word`."""

    word: int
    start: int
    stop: int


Extent = tuple[int, int, int]  # as a Row, with all the tokens that overlap the word


def word_tokens(sentence: Sentence, offsets: Sequence[tuple[int, int]]) -> list[Extent]:
    """Of each word that has any."""
    visible = [token for token, (start, end) in enumerate(offsets) if end > start]
    starts, ends = [offsets[token][0] for token in visible], [offsets[token][1] for token in visible]
    return [
        (index, visible[low], visible[high - 1] + 1)
        for index, word in enumerate(sentence.words)
        if (low := bisect_right(ends, word.start)) < (high := bisect_left(starts, word.end))
    ]


def sharing_words(extents: Sequence[Extent]) -> set[int]:
    """Those that have a token in common with a neighbour."""
    return {word for (one, _, stop), (other, start, _) in pairwise(extents) if stop > start for word in (one, other)}


class Pooler(Protocol):
    """Says which tokens make each row. `POOLERS` names each."""

    per_token: bool  # whether a row stands for a token, of which a word may have several

    def rows(self, sentence: Sentence, offsets: Sequence[tuple[int, int]], extents: list[Extent]) -> list[Row]:
        """In order. `offsets` are the characters of each token, and `extents` the tokens of each word."""


@dataclass
class WordPooler:
    """A row for each word: the mean of this part of its tokens."""

    part: slice
    per_token = False

    def rows(self, sentence: Sentence, offsets: Sequence[tuple[int, int]], extents: list[Extent]) -> list[Row]:
        spans = ((word, range(start, stop)[self.part]) for word, start, stop in extents)
        return [Row(word, span.start, span.stop) for word, span in spans]


class TokenPooler:
    """A row for each token, labelled by the word under its first character that is not a space."""

    per_token = True

    def rows(self, sentence: Sentence, offsets: Sequence[tuple[int, int]], extents: list[Extent]) -> list[Row]:
        ends = [word.end for word in sentence.words]
        rows = []
        for token, (start, end) in enumerate(offsets):
            first_visible = end - len(sentence.text[start:end].lstrip(string.whitespace))
            index = bisect_right(ends, first_visible)
            if index < len(ends) and sentence.words[index].start <= first_visible:
                rows.append(Row(index, token, token + 1))
        return rows


# The names are stored with saved probes.
POOLERS: dict[str, Pooler] = {
    "last": WordPooler(slice(-1, None)),
    "first": WordPooler(slice(1)),
    "mean": WordPooler(slice(None)),
    "every": TokenPooler(),
}


def decode_pieces(pieces: Sequence[bytes]) -> tuple[str, list[tuple[int, int]]]:
    """The text that byte tokens spell, and the characters that each touches.

    A character cut off at either end of the sequence, or otherwise broken, becomes U+FFFD.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    parts, offsets, length = [], [], 0
    for piece in pieces:
        first = decoder.decode(piece[:1])
        start = length + len(first) + _unfinished(decoder) - 1
        rest = decoder.decode(piece[1:])
        parts += [first, rest]
        length += len(first) + len(rest)
        offsets.append((start, length + _unfinished(decoder)))
    return "".join(parts) + decoder.decode(b"", final=True), offsets


def _unfinished(decoder: codecs.IncrementalDecoder) -> int:
    """How many characters the bytes that the decoder is holding back will become."""
    return len(decoder.getstate()[0].decode("utf-8", "replace"))
