"""A transformers model made ready to decode: `FusedDecoder` runs it, and `CausalModel` adds its tokenizer."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from lingprobe.decoding import Decoder, Step
from lingprobe.decoding.forward_pass import ForwardPass, Output, require_own_output
from lingprobe.decoding.fused import FrozenLinear, FusedGelu, apply_linear, fused_body
from lingprobe.decoding.kv_cache import (
    Attention,
    KVCache,
    OneToken,
    Prompts,
    SeveralTokens,
    WindowGradient,
    attend_to_texts,
)
from lingprobe.models.capture import like_lengths
from lingprobe.models.identity import model_digest
from lingprobe.models.loading import ModelSource, device_for, load_pretrained
from lingprobe.models.spec import require_steerable
from lingprobe.models.tokenization import (
    decode,
    opening_tokens,
    opens_itself,
    require_known_tokens,
    special_tokens,
    tokenize,
)
from lingprobe.models.working_copy import FastGelu, is_customised, is_spread, plain_copy, speed_up
from lingprobe.utils.devices import operations_for, placing_weights, resolve_dtype
from lingprobe.utils.distributed import ProcessGroup
from lingprobe.utils.errors import InputError
from lingprobe_kernels import Operations, allocate, indexed

_PLACEHOLDER = "\ue000"  # a private-use character, which no template holds

_TOKENS_AT_ONCE = 1024
_LOGIT_ROWS = 128
_MIN_TRIAL_LENGTH = 8  # tokens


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
            decoder = FusedDecoder(network, place, precision, operations)
    ends = network.generation_config.eos_token_id
    end_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
    start, _ = special_tokens(tokenizer, True, getattr(network.config.get_text_config(), "bos_token_id", None))
    return CausalModel(decoder, tokenizer, start, end_tokens)


@dataclass(frozen=True)
class CausalModel:
    """A causal model with its tokenizer, ready to decode."""

    decoder: FusedDecoder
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


class FusedDecoder(Decoder):
    """The `Decoder` of the checked families. A copy's own modules run, with our attention and linear maps.

    On the Triton back end a token takes fused blocks. It also reads whole texts, for attributes and for evaluation.
    """

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype | None, operations: Operations) -> None:
        require_steerable(model.config)
        if model.get_output_embeddings() is None:
            raise InputError(f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM")
        if not hasattr(model.get_input_embeddings(), "weight"):
            raise InputError("unsupported architecture: the model has no single table of token embeddings")
        places = sorted({"offloaded" if weight.is_meta else str(weight.device) for weight in model.parameters()})
        if "offloaded" in places or (is_spread(model) and len(places) > 1):
            raise InputError(f"steering needs the whole model on one device, but its weights are: {', '.join(places)}")
        self.is_customised = is_customised(model)
        self.operations, self.device, self.dtype = operations, indexed(device), dtype or model.dtype
        self.name: str = model.name_or_path or type(model).__name__
        self._tied = getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight
        self.context: int = model.config.max_position_embeddings
        self._copy_and_check(model, dtype)
        can_fuse = operations.name == "triton" and self.dtype != torch.float64 and not self.is_customised
        self._fused = fused_body(self._forward, operations) if can_fuse else None
        config, self.embeddings = self._model.config, self._model.get_input_embeddings()
        self.blocks = self._forward.blocks
        self.vocabulary, self.width = self.embeddings.weight.shape
        self.layers: int = config.num_hidden_layers
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = getattr(config, "num_key_value_heads", None) or self.heads
        self._head_width = getattr(config, "head_dim", None) or self.width // self.heads

    def _copy_and_check(self, model: Any, dtype: torch.dtype | None) -> None:
        """Make our copy of the model, with faster modules, and hold it to the model's own output."""
        own = ForwardPass(plain_copy(model, self.device, dtype), self.is_customised)
        on_numba = self.operations.name == "numba"
        self._checked_length = min(_MIN_TRIAL_LENGTH, self.context)
        # The trial comes after the speed-up, which makes it quicker, unless numba's bf16 rounding would fail it.
        rounds = on_numba and self.dtype == torch.bfloat16
        if rounds:
            require_own_output(own, self._checked_length)
        # A user's code may only show itself on longer texts, so it is kept for further trials.
        self._unoptimised = own if self.is_customised else None
        self._model = plain_copy(own.model, self.device, None) if self.is_customised else own.model
        gelu = partial(FusedGelu, self.operations) if on_numba else FastGelu
        speed_up(self._model, partial(FrozenLinear, self.operations), gelu)
        if not rounds:
            require_own_output(own, self._checked_length)
        elif not self.is_customised:
            self._model.float()  # only the products gain from bf16
        self._forward = ForwardPass(self._model, self.is_customised)

    def require_own_output(self, length: int) -> None:
        """Refuse a model that we would run wrongly on this many tokens. The trial is longer, so that a window shows."""
        if self._unoptimised is not None and self._checked_length < min(length * 3 // 2, self.context):
            require_own_output(self._unoptimised, tried := min(2 * length, self.context))
            self._checked_length = tried

    def cache_bytes(self, entries: int) -> int:
        return 4 * self.layers * 2 * self.kv_heads * entries * self._head_width

    def new_cache(self, lengths: list[int], capacity: int) -> KVCache:
        shape = self.layers, 2, len(lengths), self.kv_heads, capacity, self._head_width
        return KVCache(allocate(shape, torch.float32, self.device).zero_(), torch.tensor(lengths, device=self.device))

    @torch.no_grad()
    def prefill(self, cache: KVCache, contexts: list[list[int]]) -> Tensor:
        sums = torch.zeros(len(contexts), self.width, dtype=torch.float32, device=self.device)
        # A hook that edits the last position must meet the prompt's own last token there, as it does in transformers.
        end = None if self.is_customised else -1
        texts = [tuple(context[:end]) for context in contexts]
        distinct = sorted(set(texts) - {()})  # equal prompts run once
        for batch in self._batches(distinct):
            places = {distinct[index]: place for place, index in enumerate(batch)}
            pairs = [(row, places[text]) for row, text in enumerate(texts) if text in places]
            rows, sources = torch.tensor(pairs, device=self.device).T
            hidden = self._read(list(places), Prompts(cache, rows, sources))
            sums[rows] = (hidden[:, :-1] if self.is_customised else hidden).sum(1)[sources]
        return sums

    @torch.no_grad()
    def read_one(self, tokens: list[int]) -> tuple[KVCache, Tensor]:
        """A text's cache, and its final hidden states, [tokens, width]."""
        cache, only = self.new_cache([len(tokens)], len(tokens)), torch.zeros(1, dtype=torch.long, device=self.device)
        return cache, self._read([tokens], Prompts(cache, only, only))[0]

    @torch.no_grad()
    def mean_states(self, texts: Sequence[Sequence[int]], advance: Callable[[int], None] = lambda _: None) -> Tensor:
        """[texts, width]: what an attribute head reads. `advance` is told the count of tokens just read."""
        means = torch.zeros(len(texts), self.width, dtype=torch.float32, device=self.device)
        for batch in self._batches(texts):
            lengths = [len(texts[index]) for index in batch]
            sums = self._read([texts[index] for index in batch], attend_to_texts).sum(1)
            means[batch] = sums / sums.new_tensor(lengths)[:, None]
            advance(sum(lengths))
        return means

    @torch.no_grad()
    def log_probabilities(self, texts: Sequence[Sequence[int]], given: int | Sequence[int]) -> list[list[float]]:
        """Of each text's tokens, but for the first `given`: one number for all texts, or one for each."""
        firsts = [given] * len(texts) if isinstance(given, int) else given
        results: list[list[float]] = [[] for _ in texts]
        for batch in self._batches(texts):
            output = self._run([texts[index][:-1] for index in batch], attend_to_texts, with_logits=True)
            wanted = [
                (row, at - 1, texts[i][at]) for row, i in enumerate(batch) for at in range(firsts[i], len(texts[i]))
            ]
            for part in torch.tensor(wanted, dtype=torch.long, device=self.device).view(-1, 3).split(_LOGIT_ROWS):
                rows, positions, tokens = part.T
                scores = self._forward.logits(output, rows, positions).log_softmax(1).gather(1, tokens[:, None])[:, 0]
                for row, score in zip(rows.tolist(), scores.tolist(), strict=True):
                    results[batch[row]].append(score)
        return results

    @torch.no_grad()
    def likeliest_next(self, texts: Sequence[Sequence[int]], count: int) -> list[dict[int, float]]:
        """For each text, the `count` likeliest next tokens with their probabilities."""
        results: list[dict[int, float]] = [{} for _ in texts]
        for batch in self._batches(texts):
            output = self._run([texts[index] for index in batch], attend_to_texts, with_logits=True)
            ends = torch.tensor([(row, len(texts[index]) - 1) for row, index in enumerate(batch)], device=self.device)
            best = self._forward.logits(output, *ends.T).softmax(1).topk(min(count, self.vocabulary))
            for index, tokens, shares in zip(batch, best.indices.tolist(), best.values.tolist(), strict=True):
                results[index] = dict(zip(tokens, shares, strict=True))
        return results

    def step(self, tokens: Tensor, cache: KVCache, window: WindowGradient | None = None) -> Step:
        with torch.set_grad_enabled(window is not None):
            attention = OneToken(self.operations, cache, window)
            output = self._one_token(tokens[:, None], attention, with_logits=True)
            step = Step(self._forward.logits(output).squeeze(1), output.hidden.squeeze(1).float())
        if (scored := step.logits.shape[1]) != self.vocabulary:
            raise InputError(f"the language-model head must score the {self.vocabulary} embedded tokens, not {scored}")
        if window is not None and not step.logits.requires_grad:
            raise InputError("steering needs gradients, but a hook or a wrapped forward of the model cuts them off")
        return step

    def look_ahead(self, probabilities: Tensor, cache: KVCache, steps: int) -> Tensor:
        expected = apply_linear(probabilities.to(self.embeddings.weight.dtype), *self._embedding_products)
        inputs = (expected * getattr(self.embeddings, "embed_scale", 1))[:, None].expand(-1, steps, -1)
        if steps == 1:
            nowhere = WindowGradient(cache.entries[:, :, :0], recent=False)
            output = self._one_token(inputs, OneToken(self.operations, cache, nowhere), with_logits=False)
        else:
            positions = cache.lengths[:, None] + torch.arange(steps, device=self.device)
            output = self._forward(inputs, positions, SeveralTokens(cache))
        return output.hidden.float().sum(1)

    @cached_property
    def _embedding_products(self) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """From the vocabulary to an embedding, and back. A tied head has both laid out already."""
        head = self._model.get_output_embeddings()
        if not (self._tied and isinstance(head, FrozenLinear)):
            head = FrozenLinear(self.operations, self.embeddings.weight.to(self.dtype), None)
        return head.transposed, head.product

    def _one_token(self, inputs: Tensor, attention: OneToken, with_logits: bool) -> Output:
        positions = attention.cache.lengths[:, None]
        if self._fused is None:
            return self._forward(inputs, positions, attention, with_logits)
        return Output(self._fused(self._forward.embedded(inputs), positions, attention), None)

    def _batches(self, texts: Sequence[Sequence[int]]) -> Iterator[list[int]]:
        """A user's code is shown no padding, which it could take for the end of a text."""
        for batch in like_lengths(texts, _TOKENS_AT_ONCE):
            yield from (list(part) for _, part in groupby(batch, lambda index: self.is_customised * len(texts[index])))

    def _read(self, texts: Sequence[Sequence[int]], attention: Attention) -> Tensor:
        """[texts, longest, width]: the final hidden states, and zeros past each text's end."""
        hidden = self._run(texts, attention, with_logits=False).hidden.float()
        lengths = torch.tensor([len(tokens) for tokens in texts], device=self.device)
        return hidden.masked_fill_(
            (torch.arange(hidden.shape[1], device=self.device) >= lengths[:, None])[..., None], 0
        )

    def _run(self, texts: Sequence[Sequence[int]], attention: Attention, with_logits: bool) -> Output:
        self.require_own_output(longest := max(map(len, texts)))
        padded = torch.tensor([[*tokens, *[0] * (longest - len(tokens))] for tokens in texts], device=self.device)
        return self._forward(padded, torch.arange(longest, device=self.device)[None], attention, with_logits)
