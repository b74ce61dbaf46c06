"""Which tokens make up each row of a probe's data."""

import codecs
import string
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from lingprobe.corpus.sentence import Sentence

POOLS = ("last", "first", "mean", "every")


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


def align(
    sentence: Sentence, offsets: Sequence[tuple[int, int]], pool: str, extents: list[Extent] | None = None
) -> list[Row]:
    """The rows of a sentence whose tokens cover the character spans `offsets`."""
    if pool == "every":
        return _token_rows(sentence, offsets)
    return [
        Row(word, stop - 1 if pool == "last" else start, start + 1 if pool == "first" else stop)
        for word, start, stop in extents or word_tokens(sentence, offsets)
    ]


def sharing_words(extents: Sequence[Extent]) -> set[int]:
    """Those that have a token in common with a neighbour."""
    return {word for (one, _, stop), (other, start, _) in pairwise(extents) if stop > start for word in (one, other)}


def _token_rows(sentence: Sentence, offsets: Sequence[tuple[int, int]]) -> list[Row]:
    ends = [word.end for word in sentence.words]
    rows = []
    for token, (start, end) in enumerate(offsets):
        first_visible = end - len(sentence.text[start:end].lstrip(string.whitespace))
        index = bisect_right(ends, first_visible)
        if index < len(ends) and sentence.words[index].start <= first_visible:
            rows.append(Row(index, token, token + 1))
    return rows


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
