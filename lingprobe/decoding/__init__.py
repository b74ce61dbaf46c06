"""A causal model, one token at a time, over a cache that can take gradients. Nothing here knows of attributes."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from lingprobe.decoding.kv_cache import KVCache, WindowGradient
from lingprobe.decoding.shift import Shift
from lingprobe_kernels import Operations


class Step(NamedTuple):
    """What the model makes of one token in each row."""

    logits: Tensor  # [rows, vocabulary], fp32
    hidden: Tensor  # [rows, width], fp32, after the final norm

    def rows(self, which: slice) -> "Step":
        return Step(self.logits[which], self.hidden[which])


class Decoder(Protocol):
    """All that the generation loop and the steering methods may ask of a model."""

    device: torch.device
    vocabulary: int
    operations: Operations  # the back end
    can_replay: bool  # a step makes the same calls each time, on fixed buffers

    def cache_bytes(self, entries: int) -> int:
        """What so many entries of one row take, over all layers."""

    def new_cache(self, lengths: list[int], capacity: int, shift: Shift | None = None) -> KVCache:
        """Zeros, with a row for each of `lengths`. Every pass over these rows applies `shift`."""

    def prefill(self, cache: KVCache, contexts: list[list[int]]) -> Tensor:
        """Fill each row from all its tokens but the last. Returns the sum of their final states, [rows, width]."""

    def step(self, tokens: Tensor, cache: KVCache, window: WindowGradient | None = None) -> Step:
        """Run each row's next token, [rows]. Its entry is stored, but counts only after `cache.advance()`.

        With a `window`, `window.fill` on the result gives the gradient on the cache.
        """

    def look_ahead(self, probabilities: Tensor, cache: KVCache, steps: int) -> Tensor:
        """The summed final states, [rows, width], of `steps` further tokens that are each the expected embedding.

        Differentiable in `probabilities`, [rows, vocabulary].
        """
