"""A causal model with its tokenizer, ready to decode."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lingprobe.backend import operations_for
from lingprobe.errors import InputError
from lingprobe.models.decoder import Decoder
from lingprobe.models.encoding import require_known_tokens
from lingprobe.models.identity import model_digest
from lingprobe.models.language_model import ModelSource, device_for
from lingprobe.models.loading import load_pretrained, placing_weights, resolve_dtype
from lingprobe.models.tokenization import decode, opening_tokens, opens_itself, special_tokens, tokenize
from lingprobe.team import Team

_PLACEHOLDER = "\ue000"  # a private-use character, which no template holds


@dataclass(frozen=True)
class CausalModel:
    decoder: Decoder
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

    def contexts(self, prompts: Sequence[str], chat: bool) -> list[list[int]]:
        """What the model reads before it writes: the prompt as its tokenizer reads it, or as a user's turn.

        The start token comes first, unless the prompt opens with a special token.
        """
        if not chat:
            openers, pairs = opening_tokens(self.tokenizer), zip(prompts, self.tokenize(prompts, True), strict=True)
            return [ids if opens_itself(prompt, ids, openers) else self.start + ids for prompt, ids in pairs]
        if not self.tokenizer.chat_template:
            raise InputError(f"{self.decoder.name} has no chat template; leave chat off")
        return [self._turn(prompt) for prompt in prompts]

    def continuation(self, context: list[int], token_ids: list[int]) -> str:
        """Decoded after their context, since some tokenizers drop a text's first space."""
        before, whole = decode(self.tokenizer, context), decode(self.tokenizer, context + token_ids)
        return whole[shared_length(before, whole) :]

    def _turn(self, prompt: str) -> list[int]:
        (as_text,), (as_markup,) = self.tokenize([prompt]), self.tokenize([prompt], markup=True)
        # A prompt that spells a special token is kept apart from the template, so that it cannot end its turn.
        turn = [{"role": "user", "content": prompt if as_text == as_markup else _PLACEHOLDER}]
        rendered = self.tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        if as_text == as_markup:
            return self.tokenize([rendered], markup=True)[0]
        before, after = self.tokenize(rendered.split(_PLACEHOLDER, 1), markup=True)
        return before + as_text + after


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """Of the start that two sequences have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def open_causal_model(
    source: ModelSource,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    backend: str,
    team: Team | None = None,
) -> CausalModel:
    place = device_for(source, device)
    precision, operations = resolve_dtype(dtype, place), operations_for(backend, place)
    with torch.inference_mode(False):
        if isinstance(source, str | os.PathLike):
            source = load_pretrained(os.fspath(source), precision, with_head=True)
        network, tokenizer = source
        precision = resolve_dtype(dtype, place, network.dtype)
        if team is not None and team.size > 1:
            team.require_same(model=model_digest(network), dtype=precision)
        with placing_weights(place):
            decoder = Decoder(network, place, precision, operations)
    ends = network.generation_config.eos_token_id
    end_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    start, _ = special_tokens(tokenizer, True, getattr(network.config.get_text_config(), "bos_token_id", None))
    return CausalModel(decoder, tokenizer, start, end_tokens)
