"""Sentences as the token sequences that a model reads, and where each row lies in them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lingprobe.corpus.alignment import Row, align
from lingprobe.corpus.sentence import Sentence, Word
from lingprobe.errors import InputError
from lingprobe.models.anatomy import Anatomy

_UNSTATED_CONTEXT = 2048


class Window(NamedTuple):
    """One input of the model. Row `rows[i]` is the mean over the positions `spans[i]`."""

    token_ids: list[int]
    rows: list[int]
    spans: list[range]


class RowSource(NamedTuple):
    """What a row stands for."""

    word: Word
    type: str  # the word's form, or the token's id where every token is a row
    position: int  # of the word in its sentence
    sentence: int


@dataclass(frozen=True)
class EncodedText:
    windows: list[Window]
    sources: list[RowSource]
    words_without_tokens: int


def encode(sentences: Sequence[Sentence], tokenizer: Any, anatomy: Anatomy, pool: str) -> EncodedText:
    if not tokenizer.is_fast:
        raise InputError(f"{type(tokenizer).__name__} gives no character offsets; use a fast tokenizer")
    prefix, suffix = special_tokens(tokenizer, anatomy.causal)
    context = min(anatomy.positions or _UNSTATED_CONTEXT, tokenizer.model_max_length)
    room = int(context) - len(prefix) - len(suffix)
    encoded = tokenizer(
        [sentence.text for sentence in sentences],
        add_special_tokens=False,
        split_special_tokens=True,  # "[SEP]" in a sentence is text
        return_offsets_mapping=True,
        verbose=False,
    )
    windows: list[Window] = []
    sources: list[RowSource] = []
    missing = 0
    for number, sentence in enumerate(sentences):
        token_ids = encoded["input_ids"][number]
        rows = align(sentence, encoded["offset_mapping"][number], pool)
        missing += len(sentence.words) - len({row.word for row in rows})
        for start, members in _cut(rows, len(token_ids), room, anatomy.causal):
            shift = len(prefix) - start
            windows.append(
                Window(
                    prefix + token_ids[start : start + room] + suffix,
                    [len(sources) + member for member in members],
                    [range(max(rows[m].start, start) + shift, rows[m].stop + shift) for m in members],
                )
            )
        for row in rows:
            word = sentence.words[row.word]
            word_type = str(token_ids[row.start]) if pool == "every" else word.form
            sources.append(RowSource(word, word_type, row.word, number))
    return EncodedText(windows, sources, missing)


def special_tokens(tokenizer: Any, causal: bool) -> tuple[list[int], list[int]]:
    """The tokens that go before and after a text."""
    example = tokenizer("a", return_special_tokens_mask=True)
    token_ids, added = example["input_ids"], example["special_tokens_mask"]
    if 0 not in added:
        raise InputError("the tokenizer turns text into no tokens; are its vocabulary files missing?")
    prefix, suffix = token_ids[: added.index(0)], token_ids[len(added) - added[::-1].index(0) :]
    if not causal:
        return prefix, suffix
    # Not bos_token: Qwen has none, and in some chat models it opens a turn.
    start = prefix[0] if prefix else tokenizer.get_vocab().get("<|endoftext|>", tokenizer.eos_token_id)
    if start is None:
        raise InputError("the tokenizer has no start, <|endoftext|> or end token to open a sentence with")
    return [start], []


def require_known_tokens(token_ids: Iterable[int], known: int) -> None:
    if (highest := max(token_ids, default=0)) >= known:
        raise InputError(f"the tokenizer gives token {highest}, but the model has only {known} embeddings")


def _cut(rows: list[Row], tokens: int, room: int, causal: bool) -> Iterator[tuple[int, list[int]]]:
    """Half-overlapping windows of `room` tokens: where each starts, and the rows read from it.

    A row goes to the window that shows most of its context: what precedes it for a causal model,
    both sides for an encoder.
    """
    stride = max(room // 2, 1)
    lookahead = 0 if causal else room // 4
    members: dict[int, list[int]] = {}
    for index, row in enumerate(rows):
        overshoot = max(row.stop + lookahead - room, 0)
        start = min(-(-overshoot // stride) * stride, max(tokens - room, 0))
        members.setdefault(start, []).append(index)
    yield from members.items()
