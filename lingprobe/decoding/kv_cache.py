"""A key/value cache in static buffers, and the ways in which a forward pass attends to it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lingprobe.decoding.shift import Shift
from lingprobe_kernels import HOST, Operations, Scoring, attend

# (layer, query, key, value, scoring), each tensor [rows, heads, tokens, width] -> [rows, tokens, heads, width]
Attention = Callable[[int, Tensor, Tensor, Tensor, Scoring], Tensor]


@dataclass(frozen=True)
class KVCache:
    """Always fp32: added to 16-bit entries, most of a steering step would round away."""

    entries: Tensor  # [layers, 2, rows, kv heads, capacity, width]
    lengths: Tensor  # [rows]; a row's entries start at 0, so its length is also its next position
    shift: Shift | None = None  # what is added to each row's activations

    def rows(self, which: slice) -> "KVCache":
        shift = self.shift and self.shift.rows(which)
        return replace(self, entries=self.entries[:, :, which], lengths=self.lengths[which], shift=shift)

    def including_newest(self) -> "KVCache":
        """With the entry that the last step stored."""
        return replace(self, lengths=self.lengths + 1)

    def advance(self) -> None:
        """Keep what the last step stored."""
        self.lengths.add_(1)

    def equal_rows(self, texts: Sequence[Sequence[int]]) -> list[tuple[list[int], list[int]]]:
        """Each distinct text that is not empty, with its rows, so that it runs once for all that are shifted alike."""
        rows: dict[tuple[tuple[int, ...], float], list[int]] = {}
        scales = self.shift.scales.tolist() if self.shift else [0.0] * len(texts)
        for row, (text, scale) in enumerate(zip(texts, scales, strict=True)):
            rows.setdefault((tuple(text), scale), []).append(row)
        return [(list(text), own) for (text, _), own in sorted(rows.items()) if text]


@dataclass(frozen=True)
class WindowGradient:
    """Where a backward pass leaves the gradient of the cache's first rows."""

    values: Tensor  # [layers, 2, rows, kv heads, window size, width]
    recent: bool
    # The cache is not an input that autograd knows of. This stands in for it, so that every layer gets a backward pass.
    anchor: Tensor = field(default_factory=lambda: torch.zeros((), device=HOST, requires_grad=True))

    @classmethod
    def of(cls, cache: KVCache, size: int, recent: bool) -> "WindowGradient":
        """A `size` of 0 covers the whole cache."""
        *outer, capacity, width = cache.entries.shape
        return cls(cache.entries.new_zeros(*outer, min(size or capacity, capacity), width), recent)

    def fill(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """The backward pass. Parameters that a user's hook brings in get no gradient from it."""
        torch.autograd.backward(outputs, gradients, inputs=self.anchor)


@dataclass(frozen=True)
class OneToken:
    """Each row's next token. Its entry is stored past the row's length, where a rerun overwrites it."""

    operations: Operations
    cache: KVCache
    window: WindowGradient | None  # None for no gradients

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        new = query.squeeze(2), key.squeeze(2), value.squeeze(2)
        if self.operations.name != "triton":  # whose kernel converts as it loads
            new = new[0].float(), new[1].float(), new[2].float()
        if self.window is None:
            out = self.operations.cache_attention(*new, self.cache.entries[layer], self.cache.lengths, scoring)
        else:
            out = _CacheAttention.apply(*new, self.window.anchor, self, layer, scoring)
        return out.unsqueeze(1)


class _CacheAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, key, value, _, step, layer, scoring = inputs
        ctx.inputs = step, layer, scoring, query.detach()
        return step.operations.cache_attention(
            query, key, value, step.cache.entries[layer], step.cache.lengths, scoring
        )

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        step, layer, scoring, query = ctx.inputs
        cache, window = step.cache, step.window
        to_inputs = step.operations.cache_attention_backward(
            query, gradients[0], cache.entries[layer], cache.lengths, scoring, window.values[layer], window.recent
        )
        return *to_inputs, None, None, None, None


def attend_to_texts(layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """Right-padded texts, from position 0, with no cache."""
    positions = torch.arange(query.shape[2], device=query.device)
    return attend(query.float(), key.float(), value.float(), positions[:, None] - positions, scoring).transpose(1, 2)


@dataclass(frozen=True)
class Prompts:
    """Texts that fill a cache. Cache row `rows[i]` gets the entries of prompt `sources[i]`."""

    cache: KVCache
    rows: Tensor
    sources: Tensor

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        new = torch.stack([key, value]).float()
        self.cache.entries[layer, :, :, :, : key.shape[2]][:, self.rows] = new[:, self.sources]
        return attend_to_texts(layer, query, key, value, scoring)


@dataclass(frozen=True)
class SeveralTokens:
    """A few more tokens after each row's entries, with gradients through autograd. Nothing is stored."""

    cache: KVCache

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        (keys, values), lengths = self.cache.entries[layer], self.cache.lengths[:, None]
        stored = torch.arange(keys.shape[2], device=keys.device)
        new = lengths + torch.arange(query.shape[2], device=keys.device)
        # Unused entries are placed after every query, which hides them.
        positions = torch.cat([torch.where(stored < lengths, stored, new[:, -1:] + 1), new], dim=1)
        ages = new[:, None, :, None] - positions[:, None, None, :]
        keys, values = torch.cat([keys, key.float()], 2), torch.cat([values, value.float()], 2)
        return attend(query.float(), keys, values, ages, scoring).transpose(1, 2)
