"""Sentences as the token sequences that a model reads, and where each row lies in them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any, NamedTuple

from lingprobe.corpus.alignment import Extent, Row, align, sharing_words, word_tokens
from lingprobe.corpus.sentence import Sentence, Word, first_copies
from lingprobe.errors import InputError
from lingprobe.models.anatomy import Anatomy
from lingprobe.models.byte_tokenizer import ByteTokenizer
from lingprobe.models.tokenization import Tokens, opening_tokens, opens_itself, special_tokens, tokens_with_offsets

_UNSTATED_CONTEXT = 2048
_TEXTS_AT_ONCE = 256  # the tokenizer's output takes hundreds of bytes a token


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
    first_copy: int | None = None  # the first sentence with the same text, if known

    @property
    def text_number(self) -> int:
        """The same for the rows of equal sentences."""
        return self.sentence if self.first_copy is None else self.first_copy


Place = tuple[int, int, Sequence[Word], int]  # the last four fields of a RowSource


def places_in(sentence: Sentence, number: int, first_copy: int) -> list[Place]:
    return [(position, number, sentence.words, first_copy) for position in range(len(sentence.words))]


class Frame(NamedTuple):
    """What surrounds a text in the model's input, and how many of its tokens fit between."""

    prefix: list[int]
    suffix: list[int]
    room: int
    causal: bool
    unknown: int | None = None  # the token for what the vocabulary cannot spell
    opens_itself: bool = False  # so the text's first window takes no prefix


@dataclass
class EncodedText:
    windows: list[Window] = field(default_factory=list)
    sources: list[RowSource] = field(default_factory=list)
    words_without_tokens: int = 0
    words_sharing_tokens: int = 0
    unknown_words: int = 0
    sharing_rows: list[int] = field(default_factory=list)  # those of the words that share a token
    unknown_rows: list[int] = field(default_factory=list)  # those that are nothing but the unknown token

    def add(self, passage: Sentence, places: Sequence[Place], tokens: Tokens, frame: Frame, pool: str) -> None:
        """Append a text that the model reads as one. `places` has an entry for each of its words."""
        extents = word_tokens(passage, tokens.offsets)
        rows = align(passage, tokens.offsets, pool, extents)
        self._count_words(passage, extents, rows, tokens.ids, frame.unknown)
        for start, members in _cut(rows, len(tokens.ids), frame):
            prefix = [] if frame.opens_itself and not start else frame.prefix
            shift = len(prefix) - start
            self.windows.append(
                Window(
                    prefix + tokens.ids[start : start + frame.room] + frame.suffix,
                    [len(self.sources) + member for member in members],
                    [range(span.start + shift, span.stop + shift) for span in members.values()],
                )
            )
        for row in rows:
            word = passage.words[row.word]
            word_type = str(tokens.ids[row.start]) if pool == "every" else word.form
            self.sources.append(RowSource(word, word_type, *places[row.word]))

    def _count_words(
        self, passage: Sentence, extents: list[Extent], rows: list[Row], token_ids: list[int], unknown: int | None
    ) -> None:
        words, found = passage.words, {row.word for row in rows}
        if len(found) < len(words):
            self.words_without_tokens += sum(n not in found and not own.form.isspace() for n, own in enumerate(words))
        if sharing := sharing_words([own for own in extents if not words[own[0]].form.isspace()]):
            self.words_sharing_tokens += len(sharing)
            self.sharing_rows += [number for number, row in enumerate(rows, len(self.sources)) if row.word in sharing]
        if unknown in token_ids:
            self.unknown_words += sum(unknown in token_ids[start:stop] for _, start, stop in extents)
            spelled = enumerate((set(token_ids[row.start : row.stop]) for row in rows), len(self.sources))
            self.unknown_rows += [number for number, own in spelled if own == {unknown}]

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
    text, copies = EncodedText(), first_copies(sentence.text for sentence in sentences)
    tokenized = _tokenize(sentences, tokenizer, anatomy)
    for number, (sentence, (tokens, frame)) in enumerate(zip(sentences, tokenized, strict=True)):
        text.add(sentence, places_in(sentence, number, copies[number]), tokens, frame, pool)
    return text


def _tokenize(sentences: Sequence[Sentence], tokenizer: Any, anatomy: Anatomy) -> Iterator[tuple[Tokens, Frame]]:
    context = anatomy.positions or _UNSTATED_CONTEXT
    if isinstance(tokenizer, ByteTokenizer):
        frame = Frame([tokenizer.start_token], [], context - 1, anatomy.causal)
        for ids in (tokenizer.encode(sentence.text, sentence.markup) for sentence in sentences):
            yield Tokens(ids, tokenizer.decode(ids)[1]), frame._replace(opens_itself=ids[:1] == frame.prefix)
        return
    if not tokenizer.is_fast:
        raise InputError(f"{type(tokenizer).__name__} gives no character offsets; use a fast tokenizer")
    prefix, suffix = special_tokens(tokenizer, anatomy.causal, anatomy.start_token)
    room = int(min(context, tokenizer.model_max_length)) - len(prefix) - len(suffix)
    # An encoder always needs its own first token, which only that token can replace.
    openers = {n: text for n, text in opening_tokens(tokenizer).items() if anatomy.causal or [n] == prefix}
    is_boundary = tokenizer.unk_token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id)
    for markup, run in groupby(sentences, lambda sentence: sentence.markup):
        frame = Frame(prefix, suffix, room, anatomy.causal, None if markup and is_boundary else tokenizer.unk_token_id)
        while texts := [sentence.text for sentence in islice(run, _TEXTS_AT_ONCE)]:
            for text, tokens in zip(texts, tokens_with_offsets(tokenizer, texts, markup), strict=True):
                yield tokens, frame._replace(opens_itself=markup and opens_itself(text, tokens.ids, openers))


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
