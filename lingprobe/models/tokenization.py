"""Sentences as the token sequences that a model reads, with its special tokens, and where each row lies in them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby, islice, takewhile
from typing import Any, NamedTuple

from lingprobe.data.sentence import (
    POOLERS,
    Chat,
    Extent,
    Row,
    Sentence,
    Word,
    decode_pieces,
    first_copies,
    sharing_words,
    word_tokens,
)
from lingprobe.models.chats import content_span, render, require_template
from lingprobe.models.spec import ModelSpec
from lingprobe.utils.errors import InputError

_UNSTATED_CONTEXT = 2048
_TEXTS_AT_ONCE = 256  # the tokenizer's output takes hundreds of bytes a token

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's fallback for a character that has no piece


def encode(
    sentences: Sequence[Sentence], tokenizer: Any, spec: ModelSpec, pool: str, groups: Sequence[int] | None = None
) -> EncodedText:
    """The windows that the model reads. `pool` names the `Pooler`, which says what tokens make a row.

    `groups` has, for each sentence, the first that is held out and resampled with it; by default, its first copy.
    """
    text, groups = EncodedText(), groups or first_copies(sentence.text for sentence in sentences)
    tokenized = _tokenize(sentences, tokenizer, spec)
    for number, (sentence, (tokens, frame)) in enumerate(zip(sentences, tokenized, strict=True)):
        (text.add_chat if sentence.chat else text.add)(
            sentence, places_in(sentence, number, groups[number]), tokens, frame, pool
        )
    return text


class Window(NamedTuple):
    """One input of the model. Row `rows[i]` is the mean over the positions `spans[i]`.

    A row that is longer than a window has a span in several, and a chat's may have several in one.
    """

    token_ids: list[int]
    rows: list[int]
    spans: list[range]

    def __repr__(self) -> str:  # hashed into the names of a cache's files, so it never changes
        return f"Window(token_ids={self.token_ids!r}, rows={self.rows!r}, spans={self.spans!r})"


class RowSource(NamedTuple):
    """What a row stands for."""

    word: Word
    type: str  # the word's form, or the token's id where every token is a row
    position: int  # of the word in its sentence
    sentence: int
    sentence_words: Sequence[Word] = ()
    first_copy: int | None = None  # the first sentence with the same text or of the same group, if known

    @property
    def text_number(self) -> int:
        """The same for the rows of equal sentences, or of one group."""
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
        pooler, extents = POOLERS[pool], word_tokens(passage, tokens.offsets)
        rows = pooler.rows(passage, tokens.offsets, extents)
        self._count_words(passage, extents, rows, tokens.ids, frame.unknown)
        self._add_windows(rows, range(len(self.sources), len(self.sources) + len(rows)), tokens, frame)
        for row in rows:
            word = passage.words[row.word]
            word_type = str(tokens.ids[row.start]) if pooler.per_token else word.form
            self.sources.append(RowSource(word, word_type, *places[row.word]))

    def add_chat(self, passage: Sentence, places: Sequence[Place], tokens: Tokens, frame: Frame, pool: str) -> None:
        """One row. The pooled messages' tokens count as one word, though the others' lie between them."""
        if POOLERS[pool].per_token:
            raise InputError("a chat has one row: pool it by mean, last or first")
        (row,) = POOLERS[pool].rows(passage, (), [(0, 0, len(tokens.pooled))])
        chosen = enumerate(tokens.pooled[row.start : row.stop])
        runs = [[token for _, token in run] for _, run in groupby(chosen, lambda pair: pair[1] - pair[0])]
        self._add_windows([Row(0, run[0], run[-1] + 1) for run in runs], [len(self.sources)] * len(runs), tokens, frame)
        self.sources.append(RowSource(passage.words[0], passage.text, *places[0]))

    def _add_windows(self, spans: list[Row], rows: Sequence[int], tokens: Tokens, frame: Frame) -> None:
        for start, members in _cut(spans, len(tokens.ids), frame):
            prefix = [] if frame.opens_itself and not start else frame.prefix
            shift = len(prefix) - start
            self.windows.append(
                Window(
                    prefix + tokens.ids[start : start + frame.room] + frame.suffix,
                    [rows[member] for member in members],
                    [range(span.start + shift, span.stop + shift) for span in members.values()],
                )
            )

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

    def part(self, rows: Sequence[int]) -> EncodedText:
        """These rows, numbered from 0 again, and the windows that hold them."""
        numbers = {row: number for number, row in enumerate(rows)}
        windows = []
        for token_ids, own_rows, spans in self.windows:
            if kept := [(numbers[row], span) for row, span in zip(own_rows, spans, strict=True) if row in numbers]:
                windows.append(Window(token_ids, [row for row, _ in kept], [span for _, span in kept]))
        return EncodedText(windows, [self.sources[row] for row in rows])

    def isolated(self, causal: bool) -> EncodedText:
        """With a window for each row, so that an edit to one cannot reach another."""
        windows = [
            Window(token_ids[: span.stop] if causal else token_ids, [row], [span])
            for token_ids, rows, spans in self.windows
            for row, span in zip(rows, spans, strict=True)
        ]
        return EncodedText(windows, self.sources)


def _tokenize(sentences: Sequence[Sentence], tokenizer: Any, spec: ModelSpec) -> Iterator[tuple[Tokens, Frame]]:
    context = spec.positions or _UNSTATED_CONTEXT
    if isinstance(tokenizer, ByteTokenizer):
        for chat in (own.chat for own in sentences if own.chat):
            require_template(tokenizer, chat)
        frame = Frame([tokenizer.start_token], [], context - 1, spec.causal)
        for ids in (tokenizer.encode(sentence.text, sentence.markup) for sentence in sentences):
            yield Tokens(ids, tokenizer.decode(ids)[1]), frame._replace(opens_itself=ids[:1] == frame.prefix)
        return
    if not tokenizer.is_fast:
        raise InputError(f"{type(tokenizer).__name__} gives no character offsets; use a fast tokenizer")
    prefix, suffix = special_tokens(tokenizer, spec.causal, spec.start_token)
    room = int(min(context, tokenizer.model_max_length)) - len(prefix) - len(suffix)
    # An encoder always needs its own first token, which only that token can replace.
    openers = {n: text for n, text in opening_tokens(tokenizer).items() if spec.causal or [n] == prefix}
    is_boundary = tokenizer.unk_token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id)
    for (markup, are_chats), run in groupby(sentences, lambda sentence: (sentence.markup, bool(sentence.chat))):
        frame = Frame(prefix, suffix, room, spec.causal, None if markup and is_boundary else tokenizer.unk_token_id)
        if are_chats:  # the template gives any start token
            yield from (
                (chat_tokens(tokenizer, own.chat), frame._replace(opens_itself=True)) for own in run if own.chat
            )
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


class Tokens(NamedTuple):
    ids: list[int]
    offsets: Sequence[tuple[int, int]]  # in characters
    pooled: Sequence[int] = ()  # of a chat: the places of those that its role picks


@contextmanager
def left_unchanged(tokenizer: Any) -> Iterator[None]:
    """transformers leaves the options of each call set on the tokenizer's back end, which is the caller's."""
    if not tokenizer.is_fast:
        yield
        return
    backend = tokenizer.backend_tokenizer
    truncation, padding, splits = backend.truncation, backend.padding, backend.encode_special_tokens
    try:
        yield
    finally:
        backend.enable_truncation(**truncation) if truncation else backend.no_truncation()
        backend.enable_padding(**padding) if padding else backend.no_padding()
        backend.encode_special_tokens = splits


def tokenize(tokenizer: Any, texts: Sequence[str], markup: bool, **options: Any) -> Any:
    """With nothing added. In `markup`, "<|im_start|>" is that special token; otherwise it is text like any other."""
    options |= {} if markup else {"split_special_tokens": True}
    with left_unchanged(tokenizer):
        return tokenizer(list(texts), add_special_tokens=False, verbose=False, **options)


def tokens_with_offsets(tokenizer: Any, texts: Sequence[str], markup: bool) -> Iterator[Tokens]:
    """With the offsets mended where the tokenizers library misplaces them."""
    normalizer = tokenizer.backend_tokenizer.normalizer
    is_deleted = cache(lambda character: normalizer is not None and not normalizer.normalize_str(character))
    has_byte_tokens = tokenizer.backend_tokenizer.token_to_id("<0xE2>") is not None
    encoded = tokenize(tokenizer, texts, markup, return_offsets_mapping=True)
    for text, ids, offsets in zip(texts, encoded["input_ids"], encoded["offset_mapping"], strict=True):
        # SentencePiece's normaliser forgets the characters that it deletes from the start of a text.
        if skipped := sum(1 for _ in takewhile(is_deleted, text)):
            rest = tokenize(tokenizer, [text[skipped:]], markup, return_offsets_mapping=True)
            if rest["input_ids"][0] == ids:
                offsets = [(start + skipped, end + skipped) for start, end in rest["offset_mapping"][0]]
        if has_byte_tokens and not text.isascii():
            offsets = list(_by_character(text, tokenizer.convert_ids_to_tokens(ids), offsets))
        yield Tokens(ids, offsets)


def chat_tokens(tokenizer: Any, chat: Chat) -> Tokens:
    """As the template gives them, but a special token that a message spells stays text."""
    require_template(tokenizer, chat)
    rendered, specials = render(tokenizer, chat), opening_tokens(tokenizer)
    span_of = partial(content_span, tokenizer, chat, rendered)
    (tokens,) = tokens_with_offsets(tokenizer, [rendered], markup=True)
    spelled = (n for n, own in enumerate(chat.messages) if any(text in own["content"] for text in specials.values()))
    if quoted := list(map(span_of, spelled)):
        inside, pieces = _overlapping(tokens.offsets, quoted), list[tuple[int, tuple[int, int]]]()
        marked = [
            (*pair, pair[0] in specials and place not in inside)
            for place, pair in enumerate(zip(*tokens[:2], strict=True))
        ]
        for are_markers, group in groupby(marked, lambda own: own[2]):
            run = [own[:2] for own in group]
            if not are_markers and any(token in specials for token, _ in run):
                first, last = pieces[-1][1][1] if pieces else 0, run[-1][1][1]
                (text,) = tokens_with_offsets(tokenizer, [rendered[first:last]], markup=False)
                run = [(token, (first + start, first + end)) for token, (start, end) in zip(*text[:2], strict=True)]
            pieces += run
        tokens = Tokens([token for token, _ in pieces], [offsets for _, offsets in pieces])
    spans = [] if chat.role == "all" else list(map(span_of, chat.pooled))
    if not (pooled := sorted(_overlapping(tokens.offsets, spans)) if spans else range(len(tokens.ids))):
        raise InputError(f"{chat.place}: the model's template leaves out what --role {chat.role} would pool")
    return tokens._replace(pooled=pooled)


def _overlapping(offsets: Sequence[tuple[int, int]], spans: Iterable[range]) -> set[int]:
    """The tokens from the first to the last that overlap a span. Some tokenizers give a space no characters."""
    found: set[int] = set()
    for span in spans:
        places = [place for place, (start, end) in enumerate(offsets) if max(start, span.start) < min(end, span.stop)]
        found.update(range(places[0], places[-1] + 1) if places else ())
    return found


def _by_character(text: str, tokens: list[str], offsets: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """A unigram model gives each byte of a run of rare characters the span of the whole run."""
    for (start, end), pairs in groupby(zip(offsets, tokens, strict=True), lambda pair: pair[0]):
        run = [token for _, token in pairs]
        if len(run) > 1 and run == _byte_tokens(text[start:end]):
            yield from ((place, place + 1) for place in range(start, end) for _ in text[place].encode())
        else:
            yield from [(start, end)] * len(run)


def decode(tokenizer: Any, token_ids: list[int]) -> str:
    """Only broken characters become U+FFFD. The library would also spoil the whole ones in the same run of bytes."""
    text: str = tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
    if "\ufffd" not in text:
        return text
    mended: list[int] = []
    matches = (_BYTE_TOKEN.fullmatch(token or "") for token in tokenizer.convert_ids_to_tokens(token_ids))
    for are_bytes, run in groupby(zip(token_ids, matches, strict=True), lambda pair: bool(pair[1])):
        if are_bytes:
            spelled = bytes(int(match[1], 16) for _, match in run if match).decode(errors="replace")
            mended += tokenizer.convert_tokens_to_ids(_byte_tokens(spelled))
        else:
            mended += [token for token, _ in run]
    return text if mended == token_ids else tokenizer.decode(mended, clean_up_tokenization_spaces=False)


def _byte_tokens(text: str) -> list[str]:
    return [f"<0x{byte:02X}>" for byte in text.encode()]


def special_tokens(tokenizer: Any, causal: bool, models_start: int | None = None) -> tuple[list[int], list[int]]:
    """The tokens that go before and after a text. `models_start` is the start token that the model's config names."""
    with left_unchanged(tokenizer):
        example = tokenizer("a", return_special_tokens_mask=True)
    token_ids, added = example["input_ids"], example["special_tokens_mask"]
    if 0 not in added:
        raise InputError("the tokenizer turns text into no tokens; are its vocabulary files missing?")
    prefix, suffix = token_ids[: added.index(0)], token_ids[len(added) - added[::-1].index(0) :]
    if not causal or prefix:
        return prefix, [] if causal else suffix
    # bos_token does not come first: Qwen has none, and in some chat models it opens a turn.
    bos, boundary = tokenizer.bos_token_id, tokenizer.get_vocab().get("<|endoftext|>")
    for start in boundary, bos if bos == models_start else None, tokenizer.eos_token_id, bos:
        if start is not None:
            return [start], []
    raise InputError("the tokenizer has no start, <|endoftext|> or end token to open a sentence with")


def opening_tokens(tokenizer: Any) -> dict[int, str]:
    """The special tokens that take the start token's place when a text opens with one, with their spellings."""
    # These two stand for words, unless they double as a boundary, as GPT-2's unknown token does.
    words = {tokenizer.unk_token_id, tokenizer.mask_token_id} - {tokenizer.bos_token_id, tokenizer.eos_token_id}
    added = tokenizer.added_tokens_decoder.items()
    return {number: token.content for number, token in added if token.special and number not in words}


def opens_itself(text: str, token_ids: Sequence[int], openers: dict[int, str]) -> bool:
    return bool(token_ids) and token_ids[0] in openers and text.lstrip().startswith(openers[token_ids[0]].strip())


class ByteTokenizer:
    """The tiktoken encoding of a slot-stack model."""

    def __init__(self, name: str) -> None:
        try:
            import tiktoken
        except ImportError as error:
            raise InputError("a slot-stack model needs tiktoken: pip install tiktoken") from error
        if name not in tiktoken.list_encoding_names():
            raise InputError(
                f"tiktoken has no encoding {name!r}; choose from {', '.join(tiktoken.list_encoding_names())}"
            )
        try:
            self._encoding = tiktoken.get_encoding(name)
        except (OSError, ValueError) as error:
            raise InputError(
                f"tiktoken cannot download its {name} vocabulary; run once with a network, "
                "or set TIKTOKEN_CACHE_DIR to a cache that was filled on another machine"
            ) from error
        self.start_token: int = self._encoding.eot_token

    def encode(self, text: str, markup: bool = False) -> list[int]:
        """Only in `markup` is "<|endoftext|>" that token."""
        return self._encoding.encode(text, allowed_special="all") if markup else self._encoding.encode_ordinary(text)

    def decode(self, token_ids: Sequence[int]) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the characters that each token touches."""
        try:
            return decode_pieces(self._encoding.decode_tokens_bytes(token_ids))
        except (KeyError, OverflowError) as error:
            raise InputError(
                f"the shards hold token ids from {min(token_ids)} to {max(token_ids)}, but tiktoken's "
                f"{self._encoding.name} ends at {self._encoding.max_token_value}; set ENCODING in the model's file"
            ) from error
