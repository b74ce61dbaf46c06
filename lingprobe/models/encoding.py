"""Sentences as the token sequences that a model reads, and where each row lies in them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lingprobe.corpus.alignment import Row, align
from lingprobe.corpus.sentence import Sentence, Word
from lingprobe.errors import InputError
from lingprobe.models.anatomy import Anatomy
from lingprobe.models.byte_tokenizer import ByteTokenizer

_UNSTATED_CONTEXT = 2048


class Window(NamedTuple):
    """One input of the model. Row `rows[i]` is the mean over the positions `spans[i]`.

    A row that is longer than a window has a span in several.
    """

    token_ids: list[int]
    rows: list[int]
    spans: list[range]


class RowSource(NamedTuple):
    """What a row stands for."""

    word: Word
    type: str  # the word's form, or the token's id where every token is a row
    position: int  # of the word in its sentence
    sentence: int
    sentence_words: Sequence[Word] = ()


Place = tuple[int, int, Sequence[Word]]  # the last three fields of a RowSource


def places_in(sentence: Sentence, number: int) -> list[Place]:
    return [(position, number, sentence.words) for position in range(len(sentence.words))]


class Tokens(NamedTuple):
    ids: list[int]
    offsets: Sequence[tuple[int, int]]  # in characters


class Frame(NamedTuple):
    """What surrounds a text in the model's input, and how many of its tokens fit between."""

    prefix: list[int]
    suffix: list[int]
    room: int
    causal: bool


@dataclass
class EncodedText:
    windows: list[Window] = field(default_factory=list)
    sources: list[RowSource] = field(default_factory=list)
    words_without_tokens: int = 0

    def add(self, passage: Sentence, places: Sequence[Place], tokens: Tokens, frame: Frame, pool: str) -> None:
        """Append a text that the model reads as one. `places` has an entry for each of its words."""
        rows = align(passage, tokens.offsets, pool)
        found = {row.word for row in rows}
        self.words_without_tokens += sum(
            index not in found and not word.form.isspace() for index, word in enumerate(passage.words)
        )
        for start, members in _cut(rows, len(tokens.ids), frame):
            shift = len(frame.prefix) - start
            self.windows.append(
                Window(
                    frame.prefix + tokens.ids[start : start + frame.room] + frame.suffix,
                    [len(self.sources) + member for member in members],
                    [range(span.start + shift, span.stop + shift) for span in members.values()],
                )
            )
        for row in rows:
            word = passage.words[row.word]
            word_type = str(tokens.ids[row.start]) if pool == "every" else word.form
            self.sources.append(RowSource(word, word_type, *places[row.word]))

    def part(self, rows: Sequence[int]) -> "EncodedText":
        """These rows, numbered from 0 again, and the windows that hold them."""
        numbers = {row: number for number, row in enumerate(rows)}
        windows = []
        for token_ids, own_rows, spans in self.windows:
            if kept := {numbers[row]: span for row, span in zip(own_rows, spans, strict=True) if row in numbers}:
                windows.append(Window(token_ids, list(kept), list(kept.values())))
        return EncodedText(windows, [self.sources[row] for row in rows])

    def isolated(self, causal: bool) -> "EncodedText":
        """With a window for each row, so that an edit to one cannot reach another."""
        windows = [
            Window(token_ids[: span.stop] if causal else token_ids, [row], [span])
            for token_ids, rows, spans in self.windows
            for row, span in zip(rows, spans, strict=True)
        ]
        return EncodedText(windows, self.sources)


def encode(sentences: Sequence[Sentence], tokenizer: Any, anatomy: Anatomy, pool: str) -> EncodedText:
    tokenized, frame = _tokenize([sentence.text for sentence in sentences], tokenizer, anatomy)
    text = EncodedText()
    for number, (sentence, tokens) in enumerate(zip(sentences, tokenized, strict=True)):
        text.add(sentence, places_in(sentence, number), tokens, frame, pool)
    return text


def _tokenize(texts: list[str], tokenizer: Any, anatomy: Anatomy) -> tuple[Iterable[Tokens], Frame]:
    context = anatomy.positions or _UNSTATED_CONTEXT
    if isinstance(tokenizer, ByteTokenizer):
        tokens = (Tokens(ids, tokenizer.decode(ids)[1]) for ids in map(tokenizer.encode, texts))
        return tokens, Frame([tokenizer.start_token], [], context - 1, anatomy.causal)
    if not tokenizer.is_fast:
        raise InputError(f"{type(tokenizer).__name__} gives no character offsets; use a fast tokenizer")
    prefix, suffix = special_tokens(tokenizer, anatomy.causal)
    room = int(min(context, tokenizer.model_max_length)) - len(prefix) - len(suffix)
    encoded = tokenizer(
        texts,
        add_special_tokens=False,
        split_special_tokens=True,  # "[SEP]" in a sentence is text
        return_offsets_mapping=True,
        verbose=False,
    )
    return map(Tokens, encoded["input_ids"], encoded["offset_mapping"]), Frame(prefix, suffix, room, anatomy.causal)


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


def _cut(rows: list[Row], tokens: int, frame: Frame) -> Iterator[tuple[int, dict[int, range]]]:
    """Half-overlapping windows: where each starts, and the tokens that each row takes from it.

    A token is read in the window that shows most of its context: what precedes it for a causal model,
    both sides for an encoder.
    """
    stride = max(frame.room // 2, 1)
    lookahead = 0 if frame.causal else frame.room // 4
    members: dict[int, dict[int, range]] = {}
    for index, row in enumerate(rows):
        for token in range(row.start, row.stop):
            overshoot = max(token + 1 + lookahead - frame.room, 0)
            start = min(-(-overshoot // stride) * stride, max(tokens - frame.room, 0))
            spans = members.setdefault(start, {})
            spans[index] = range(spans[index].start if index in spans else token, token + 1)
    yield from members.items()
