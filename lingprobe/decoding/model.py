"""A transformers model made ready to decode: its tokenizer, and the quickest decoder that gives its own logits."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lingprobe.decoding.base import ModelDecoder, steerable_copy
from lingprobe.decoding.decoder import FusedDecoder
from lingprobe.decoding.general import GeneralDecoder
from lingprobe.decoding.trial import fused_fit
from lingprobe.models.chats import shared_length
from lingprobe.models.identity import model_digest
from lingprobe.models.loading import ModelSource, device_for, load_pretrained
from lingprobe.models.tokenization import (
    decode,
    opening_tokens,
    opens_itself,
    require_known_tokens,
    special_tokens,
    tokenize,
)
from lingprobe.utils.devices import operations_for, placing_weights, resolve_dtype
from lingprobe.utils.distributed import ProcessGroup
from lingprobe.utils.errors import InputError
from lingprobe_kernels import Operations, indexed


def make_decoder(model: Any, device: torch.device, dtype: torch.dtype | None, operations: Operations) -> ModelDecoder:
    """The fused decoder if it is seen to give what the model does, else the general one. Either runs a copy."""
    own = steerable_copy(model, indexed(device), dtype)
    if (fit := fused_fit(own)) is None:
        return GeneralDecoder(own, operations)
    return FusedDecoder(own, operations, fit)


def open_causal_model(
    source: ModelSource,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    backend: str,
    world: ProcessGroup | None = None,
) -> CausalModel:
    """Load the model, unless it is given with its tokenizer, and make a decoder of a copy of it."""
    place = device_for(source, device, world)
    precision, operations = resolve_dtype(dtype, place), operations_for(backend, place)
    with torch.inference_mode(False):
        if isinstance(source, str | os.PathLike):
            source = load_pretrained(os.fspath(source), precision, with_head=True)
        network, tokenizer = source
        precision = resolve_dtype(dtype, place, network.dtype)
        if world is not None and world.size > 1:
            world.require_same(model=model_digest(network), dtype=precision)
        with placing_weights(place):
            decoder = make_decoder(network, place, precision, operations)
    ends = network.generation_config.eos_token_id
    end_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    start, _ = special_tokens(tokenizer, True, getattr(network.config.get_text_config(), "bos_token_id", None))
    return CausalModel(decoder, tokenizer, start, end_tokens)


@dataclass(frozen=True)
class CausalModel:
    """A causal model with its tokenizer, ready to decode."""

    decoder: ModelDecoder
    tokenizer: Any
    start: list[int]  # the token that opens a text
    end_tokens: set[int]

    def tokenize(self, texts: Sequence[str], markup: bool = False) -> list[list[int]]:
        """Unless the texts are `markup`, "<|endoftext|>" in them is text like any other."""
        for text in texts:
            if not text.isascii() and any("\ud800" <= character <= "\udfff" for character in text):
                raise InputError(f"{text!r} is not valid UTF-8 text")
        encoded: list[list[int]] = tokenize(self.tokenizer, texts, markup)["input_ids"]
        require_known_tokens((max(token_ids, default=0) for token_ids in encoded), self.decoder.vocabulary)
        return encoded

    def contexts(self, prompts: Sequence[str]) -> list[list[int]]:
        """Each text as its tokenizer reads it, after the start token unless it opens with a special token."""
        openers, pairs = opening_tokens(self.tokenizer), zip(prompts, self.tokenize(prompts, True), strict=True)
        return [ids if opens_itself(prompt, ids, openers) else self.start + ids for prompt, ids in pairs]

    def continuation(self, context: list[int], token_ids: list[int]) -> str:
        """Decoded after their context, since some tokenizers drop a text's first space."""
        before, whole = decode(self.tokenizer, context), decode(self.tokenizer, context + token_ids)
        return whole[shared_length(before, whole) :]
