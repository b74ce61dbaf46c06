"""From logits to the next token."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor


def next_tokens(
    steered: Tensor, plain: Tensor | None, seen: Tensor, draws: Tensor, settings: SamplingSettings
) -> Tensor:
    """`seen` marks each sample's tokens so far, and `draws` holds a uniform number for each sample."""
    # Logits do in place of log-probabilities: the normalisers drop out of the geometric mean.
    scores = _penalised(steered, seen, settings.repetition_penalty) / settings.temperature
    if plain is not None:
        scores = torch.lerp(_penalised(plain, seen, settings.repetition_penalty), scores, settings.gm_scale)
    if not settings.sample:
        return scores.argmax(1)
    if not settings.top_k and settings.top_p == 1:
        return _draw(scores.softmax(1), draws)[:, 0]
    best, tokens = scores.topk(min(settings.top_k or scores.shape[1], scores.shape[1]))
    probabilities = best.softmax(1)
    if settings.top_p < 1:
        probabilities = probabilities * (probabilities.cumsum(1) - probabilities < settings.top_p)
    return tokens.gather(1, _draw(probabilities, draws))[:, 0]


class SamplingSettings(Protocol):
    @property
    def sample(self) -> bool: ...
    @property
    def temperature(self) -> float: ...
    @property
    def top_k(self) -> int: ...
    @property
    def top_p(self) -> float: ...
    @property
    def repetition_penalty(self) -> float: ...
    @property
    def gm_scale(self) -> float: ...


def _penalised(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """The rule of Keskar et al. (2019), as transformers applies it."""
    if penalty == 1:
        return logits
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def _draw(weights: Tensor, draws: Tensor) -> Tensor:
    running = weights.cumsum(1, dtype=draws.dtype)
    return torch.searchsorted(running, draws[:, None] * running[:, -1:], right=True).clamp_max(weights.shape[1] - 1)
