"""One new token attending over a key/value cache, with gradients for a window of the cache."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Scoring(NamedTuple):
    """How a layer scores a key."""

    scale: float
    sliding_window: int = 0  # the most recent entries that a token sees, itself included; 0 for all
    softcap: float = 0.0  # scores become softcap · tanh(score / softcap); 0 for no cap


def attend(query: Tensor, keys: Tensor, values: Tensor, ages: Tensor, scoring: Scoring) -> Tensor:
    """Plain attention. `ages`, [rows, 1, queries, keys], is a query's position minus a key's; negative hides it."""
    visible = (ages >= 0) & (ages < scoring.sliding_window) if scoring.sliding_window else ages >= 0
    keys, values = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (keys, values))
    if not scoring.softcap:
        return functional.scaled_dot_product_attention(query, keys, values, visible, scale=scoring.scale)
    scores = (query @ keys.mT * (scoring.scale / scoring.softcap)).tanh() * scoring.softcap
    return scores.masked_fill(~visible, -torch.inf).softmax(3) @ values


def window_positions(lengths: Tensor, size: int, recent: bool) -> Tensor:
    """[rows, size]: the cache entries in each row's window. Those from its length on do not count."""
    return torch.arange(size, device=lengths.device) + (lengths[:, None] - size).clamp_min(0) * recent


def cache_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, lengths: Tensor, scoring: Scoring
) -> Tensor:
    """Store each row's new key and value at its length, and attend over everything up to there.

    query:      [rows, heads, width], fp32, as is everything else
    key, value: [rows, kv heads, width]
    cache:      [2, rows, kv heads, capacity, width]: keys, then values; each row contiguous, and finite throughout
    lengths:    [rows], int64
    returns     [rows, heads, width]

    The Triton kernels also take a query, key and value of another dtype, and give results and gradients in it.
    """
    cache.scatter_(3, _along_entries(lengths[:, None], cache), torch.stack([key, value])[:, :, :, None])
    return _attend_to_cache(query, cache, lengths, scoring)


def cache_attention_backward(
    query: Tensor, out_gradient: Tensor, cache: Tensor, lengths: Tensor, scoring: Scoring, window: Tensor, recent: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, the new key and the new value. Those of the cache go into `window`.

    window: [2, steered rows, kv heads, size, width], for the first rows only, which may be none. It covers the
            oldest `size` entries, or the most recent. Slots past a row's length are left undefined, but finite.
    """
    with torch.enable_grad():
        inputs = query.detach().requires_grad_(), cache.detach().requires_grad_()
        to_query, to_cache = torch.autograd.grad(_attend_to_cache(*inputs, lengths, scoring), inputs, out_gradient)
    positions = window_positions(lengths[: window.shape[1]], window.shape[3], recent)
    window.copy_(to_cache.gather(3, _along_entries(positions, cache)))
    to_key, to_value = to_cache.gather(3, _along_entries(lengths[:, None], cache))[:, :, :, 0]
    return to_query, to_key, to_value


def _attend_to_cache(query: Tensor, cache: Tensor, lengths: Tensor, scoring: Scoring) -> Tensor:
    ages = lengths[:, None, None, None] - torch.arange(cache.shape[3], device=cache.device)
    return attend(query[:, :, None], cache[0], cache[1], ages, scoring)[:, :, 0]


def _along_entries(positions: Tensor, cache: Tensor) -> Tensor:
    return positions[None, :, None, :, None].expand(2, -1, cache.shape[2], -1, cache.shape[4])
