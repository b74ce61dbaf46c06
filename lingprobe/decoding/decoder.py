"""The fused decoder: a copy's own modules run, with our attention, cache and linear maps."""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from lingprobe.decoding import Step
from lingprobe.decoding.base import ModelDecoder, Network, Output, zeros_past_ends
from lingprobe.decoding.fused import fused_body
from lingprobe.decoding.general import GeneralDecoder
from lingprobe.decoding.kv_cache import KVCache, OneToken, Prompts, SeveralTokens, WindowGradient, attend_to_texts
from lingprobe.decoding.shift import Shift
from lingprobe.decoding.trial import FusedFit, fused_fit
from lingprobe.utils.errors import InputError
from lingprobe_kernels import Operations, allocate


class FusedDecoder(ModelDecoder):
    """For a model that `fused_fit` has passed. On the Triton back end a token also takes fused blocks."""

    kind = "fused"

    def __init__(self, own: Network, operations: Operations, fit: FusedFit) -> None:
        super().__init__(own, fit.forward.network, operations)
        self._forward, self._trusted_length, self._failed_length = fit.forward, fit.length, self.context + 1
        # A replay runs no Python, and a user's code or a quantised layer may do something else at each token.
        self.can_replay = fit.can_capture and not (self.is_customised or own.is_quantised)
        self.vocabulary, self.width = len(self.embeddings.weight), fit.hidden_width
        self.cached_layers, self.kv_heads = list(range(self.layers)), [fit.entry_shape[0]] * self.layers
        self._head_width = fit.entry_shape[1]
        if operations.name == "numba" and self.dtype.itemsize == 2:
            self._widen_all_but_products()
        can_fuse = operations.name == "triton" and self.dtype != torch.float64 and not fit.forward.whole
        self._fused = fused_body(self._forward, operations) if can_fuse else None

    def _widen_all_but_products(self) -> None:
        """Only they gain from 16 bits. A model with large weights of another kind, such as experts, stays as it is."""
        table, model = self.embeddings.weight, self._fast.model
        tables = {id(own.weight) for own in model.modules() if isinstance(own, torch.nn.Embedding)}
        if (
            all(own.ndim < 2 or id(own) in tables for own in model.parameters())
            and 2 * table.nbytes < self._packer.room
        ):
            self._packer.room -= 2 * table.nbytes
            model.float()

    def for_length(self, length: int) -> ModelDecoder:
        """Beyond the length that is trusted there is another trial, twice as long, so that a window shows."""
        if self._trusted_length < length < self._failed_length:
            if fit := fused_fit(self._own, 2 * length):
                self._trusted_length = fit.length
            else:
                self._failed_length = length
        return self if length < self._failed_length else self._general.for_length(length)

    @cached_property
    def _general(self) -> GeneralDecoder:
        return GeneralDecoder(self._own, self.operations)

    def cache_bytes(self, entries: int) -> int:
        return 4 * 2 * sum(self.kv_heads) * entries * self._head_width

    def new_cache(self, lengths: list[int], capacity: int, shift: Shift | None = None) -> KVCache:
        shape = self.layers, 2, len(lengths), self.kv_heads[0], capacity, self._head_width
        entries = allocate(shape, torch.float32, self.device).zero_()
        return KVCache(entries, torch.tensor(lengths, device=self.device), shift)

    @torch.no_grad()
    def prefill(self, cache: KVCache, contexts: list[list[int]]) -> Tensor:
        sums = torch.zeros(len(contexts), self.width, dtype=torch.float32, device=self.device)
        # A hook that edits the last position must meet the prompt's own last token there, as it does in transformers.
        end = None if self.is_customised else -1
        prompts = cache.equal_rows([context[:end] for context in contexts])
        for batch in self._batches([tokens for tokens, _ in prompts]):
            texts, owners = zip(*(prompts[index] for index in batch), strict=True)
            pairs = [(row, place) for place, own in enumerate(owners) for row in own]
            rows, sources = torch.tensor(pairs, device=self.device).T
            tokens, positions = self._padded(texts)
            with self._shifting(cache.shift and cache.shift.rows([own[0] for own in owners]), positions):
                hidden = self._forward(tokens, positions, Prompts(cache, rows, sources)).hidden
            sums[rows] = zeros_past_ends(hidden, [len(text) - self.is_customised for text in texts]).sum(1)[sources]
        return sums

    def step(self, tokens: Tensor, cache: KVCache, window: WindowGradient | None = None) -> Step:
        with torch.set_grad_enabled(window is not None):
            output = self._one_token(tokens[:, None], OneToken(self.operations, cache, window), with_logits=True)
            step = Step(self._forward.logits(output).squeeze(1), output.hidden.squeeze(1).float())
        if window is not None and not step.logits.requires_grad:
            raise InputError("steering needs gradients, but a hook or a wrapped forward of the model cuts them off")
        return step

    def look_ahead(self, probabilities: Tensor, cache: KVCache, steps: int) -> Tensor:
        inputs = self._expected_embedding(probabilities)[:, None].repeat(1, steps, 1)
        if steps == 1:
            nowhere = WindowGradient(cache.entries[:, :, :0], recent=False)
            output = self._one_token(inputs, OneToken(self.operations, cache, nowhere), with_logits=False)
        else:
            positions = cache.lengths[:, None] + torch.arange(steps, device=self.device)
            with self._shifting(cache.shift, positions):
                output = self._forward(inputs, positions, SeveralTokens(cache))
        return output.hidden.float().sum(1)

    def _one_token(self, inputs: Tensor, attention: OneToken, with_logits: bool) -> Output:
        positions, shift = attention.cache.lengths[:, None], attention.cache.shift
        with self._shifting(shift, positions):
            if self._fused is None:
                return self._forward(inputs, positions, attention, with_logits)
            return Output(self._fused(self._forward.embedded(inputs), positions, attention, shift), None)

    def _read_into(self, cache: KVCache, tokens: list[int]) -> Tensor:
        only = cache.lengths.new_zeros(1)
        return self._forward(*self._padded([tokens]), Prompts(cache, only, only)).hidden[0].float()

    def _whole_texts(self, tokens: Tensor, positions: Tensor, with_logits: bool) -> Output:
        return self._forward(tokens, positions, attend_to_texts, with_logits)

    def _logits(self, output: Output, *index: Tensor) -> Tensor:
        return self._forward.logits(output, *index)
