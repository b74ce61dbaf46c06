"""Text as tokens and back, with the special tokens that a model expects around it."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from lingprobe.errors import InputError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's fallback for a character that has no piece


class Tokens(NamedTuple):
    ids: list[int]
    offsets: Sequence[tuple[int, int]]  # in characters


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
