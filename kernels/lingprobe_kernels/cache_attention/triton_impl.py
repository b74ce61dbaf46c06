"""Cache attention in Triton. Lengths are read on the device, so one launch serves every token of a CUDA graph."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.cache_attention.reference import Scoring
from lingprobe_kernels.launching import load_rows, on_device_of

_TILE = 4096  # numbers in a block of entries


def cache_attention(
    query: Tensor, key: Tensor, value: Tensor, cache: Tensor, lengths: Tensor, scoring: Scoring
) -> Tensor:
    out = query.new_empty(*query.shape)
    with on_device_of(query):
        _attention[query.shape[:2]](
            **_strided("key", key), **_strided("value", value), out=out, **_shared(query, cache, lengths, scoring)
        )
    return out


def cache_attention_backward(
    query: Tensor, out_gradient: Tensor, cache: Tensor, lengths: Tensor, scoring: Scoring, window: Tensor, recent: bool
) -> tuple[Tensor, Tensor, Tensor]:
    (rows, heads, width), (_, _, kv_heads, capacity, _) = query.shape, cache.shape
    to_query, to_new = query.new_empty(rows, heads, width), query.new_empty(2, rows, kv_heads, width)
    # For each query head and entry: its attention weight, then the gradient of query · key.
    factors = cache.new_empty(rows, heads, 2, capacity)
    shared = _shared(query, cache, lengths, scoring) | {"to_out": out_gradient.contiguous(), "factors": factors}
    with on_device_of(query):
        _query_gradient[rows, heads](to_query=to_query, **shared)
        shared["BLOCK_ENTRIES"] = max(shared["BLOCK_ENTRIES"] // 4, 1)  # two tiles of sums stay in registers
        _cache_gradient[rows, kv_heads, 1 + triton.cdiv(window.shape[3], shared["BLOCK_ENTRIES"])](
            to_key=to_new[0],
            to_value=to_new[1],
            window=window if window.numel() else factors,
            window_half=window.stride(0),
            steered_rows=window.shape[1],
            size=window.shape[3],
            RECENT=recent,
            **{name: shared[name] for name in shared.keys() - {"cache", "cache_half", "SCALE", "SOFTCAP"}},
        )
    return to_query, to_new[0], to_new[1]


def with_dense_heads(heads: Tensor) -> Tensor:
    """Kernels take any strides of rows and heads, so slices of one projection need no copy."""
    return heads if heads.stride(2) == 1 else heads.contiguous()


def _strided(name: str, heads: Tensor) -> dict[str, Any]:
    heads = with_dense_heads(heads)
    return {name: heads, f"{name}_row": heads.stride(0), f"{name}_head": heads.stride(1)}


def _shared(query: Tensor, cache: Tensor, lengths: Tensor, scoring: Scoring) -> dict[str, Any]:
    block_width = triton.next_power_of_2(query.shape[2])
    return {
        **_strided("query", query),
        "cache": cache,
        "cache_half": cache.stride(0),
        "capacity": cache.shape[3],
        "lengths": lengths,
        "KV_HEADS": cache.shape[2],
        "GROUP": query.shape[1] // cache.shape[2],
        "WIDTH": query.shape[2],
        "SCALE": scoring.scale,
        "SLIDING_WINDOW": scoring.sliding_window,
        "SOFTCAP": scoring.softcap,
        "BLOCK_WIDTH": block_width,
        "BLOCK_ENTRIES": min(max(_TILE // block_width, 1), 64),
        "num_warps": 4,
        "enable_fp_fusion": True,
    }


@triton.jit(do_not_specialize=["capacity"])
def _attention(
    query: tl.tensor,
    query_row: tl.tensor,
    query_head: tl.tensor,
    key: tl.tensor,
    key_row: tl.tensor,
    key_head: tl.tensor,
    value: tl.tensor,
    value_row: tl.tensor,
    value_head: tl.tensor,
    out: tl.tensor,
    cache: tl.tensor,
    cache_half: tl.tensor,
    capacity: tl.tensor,
    lengths: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    """One query head. It takes the new entry from its arguments, so it never reads what another program stores."""
    row = tl.program_id(0).to(tl.int64)
    head, d = row * KV_HEADS * GROUP + tl.program_id(1), tl.arange(0, BLOCK_WIDTH)
    keys, new = cache + head // GROUP * capacity * WIDTH, tl.load(lengths + row).to(tl.int32)
    q = _vector(query + row * query_row + tl.program_id(1) * query_head, d, WIDTH)
    k = _vector(key + row * key_row + tl.program_id(1) // GROUP * key_head, d, WIDTH)
    mixed = _vector(value + row * value_row + tl.program_id(1) // GROUP * value_head, d, WIDTH)
    if head % GROUP == 0:
        tl.store(keys + new * WIDTH + d, k, d < WIDTH)
        tl.store(keys + cache_half + new * WIDTH + d, mixed, d < WIDTH)
    top, total = _capped(tl.sum(q * k) * SCALE, SOFTCAP), 1.0

    for start in range(_first_visible(new, SLIDING_WINDOW), new, BLOCK_ENTRIES):
        n = start + tl.arange(0, BLOCK_ENTRIES)
        scores = _capped(tl.sum(load_rows(keys, n, new, d, WIDTH) * q[None, :], 1) * SCALE, SOFTCAP)
        scores = tl.where(n < new, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores))
        odds, shrink = tl.exp(scores - new_top), tl.exp(top - new_top)
        mixed = mixed * shrink + tl.sum(odds[:, None] * load_rows(keys + cache_half, n, new, d, WIDTH), 0)
        top, total = new_top, total * shrink + tl.sum(odds)

    tl.store(out + head * WIDTH + d, mixed / total, d < WIDTH)


@triton.jit(do_not_specialize=["capacity"])
def _query_gradient(
    query: tl.tensor,
    query_row: tl.tensor,
    query_head: tl.tensor,
    to_out: tl.tensor,
    to_query: tl.tensor,
    factors: tl.tensor,
    cache: tl.tensor,
    cache_half: tl.tensor,
    capacity: tl.tensor,
    lengths: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    """One query head: a pass for the softmax's sums, then one for the gradients."""
    row = tl.program_id(0).to(tl.int64)
    head, d = row * KV_HEADS * GROUP + tl.program_id(1), tl.arange(0, BLOCK_WIDTH)
    keys, new = cache + head // GROUP * capacity * WIDTH, tl.load(lengths + row).to(tl.int32)
    q = _vector(query + row * query_row + tl.program_id(1) * query_head, d, WIDTH)
    upstream, first = _vector(to_out + head * WIDTH, d, WIDTH), _first_visible(new, SLIDING_WINDOW)
    top, total, mean = float("-inf"), 0.0, 0.0

    for start in range(first, new + 1, BLOCK_ENTRIES):
        n = start + tl.arange(0, BLOCK_ENTRIES)
        scores = _capped(tl.sum(load_rows(keys, n, new + 1, d, WIDTH) * q[None, :], 1) * SCALE, SOFTCAP)
        scores = tl.where(n <= new, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores))
        odds, shrink = tl.exp(scores - new_top), tl.exp(top - new_top)
        pulls = tl.sum(load_rows(keys + cache_half, n, new + 1, d, WIDTH) * upstream[None, :], 1)
        top, total, mean = new_top, total * shrink + tl.sum(odds), mean * shrink + tl.sum(odds * pulls)

    gradient = tl.zeros((BLOCK_WIDTH,), tl.float32)
    for start in range(first, new + 1, BLOCK_ENTRIES):
        n = start + tl.arange(0, BLOCK_ENTRIES)
        block = load_rows(keys, n, new + 1, d, WIDTH)  # [entries, width]
        scores = _capped(tl.sum(block * q[None, :], 1) * SCALE, SOFTCAP)
        weights = tl.exp(tl.where(n <= new, scores - top, float("-inf"))) / total
        pulls = tl.sum(load_rows(keys + cache_half, n, new + 1, d, WIDTH) * upstream[None, :], 1)
        to_products = weights * (pulls - mean / total) * SCALE
        if SOFTCAP > 0:
            to_products *= 1 - scores * scores / (SOFTCAP * SOFTCAP)
        gradient += tl.sum(to_products[:, None] * block, 0)
        tl.store(factors + 2 * head * capacity + n, weights, n <= new)
        tl.store(factors + (2 * head + 1) * capacity + n, to_products, n <= new)

    tl.store(to_query + head * WIDTH + d, gradient, d < WIDTH)


@triton.jit(do_not_specialize=["capacity", "steered_rows", "size"])
def _cache_gradient(
    query: tl.tensor,
    query_row: tl.tensor,
    query_head: tl.tensor,
    to_out: tl.tensor,
    factors: tl.tensor,
    to_key: tl.tensor,
    to_value: tl.tensor,
    window: tl.tensor,
    window_half: tl.tensor,
    steered_rows: tl.tensor,
    size: tl.tensor,
    capacity: tl.tensor,
    lengths: tl.tensor,
    RECENT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ENTRIES: tl.constexpr,
) -> None:
    """One key/value head, summed over its query heads in order. Block 0 is the new entry; the rest tile the window."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(2)
    kv_head, new = row * KV_HEADS + tl.program_id(1), tl.load(lengths + row).to(tl.int32)
    lane, d = tl.arange(0, BLOCK_ENTRIES), tl.arange(0, BLOCK_WIDTH)
    slots = (block - 1) * BLOCK_ENTRIES + lane
    n = tl.where(block == 0, new + lane, slots + (tl.maximum(new - size, 0) if RECENT else 0))
    visible = (n >= _first_visible(new, SLIDING_WINDOW)) & (n <= new)
    to_keys = tl.zeros((BLOCK_ENTRIES, BLOCK_WIDTH), tl.float32)
    to_values = tl.zeros_like(to_keys)

    for member in range(GROUP):
        head = kv_head * GROUP + member
        weights = tl.load(factors + 2 * head * capacity + n, visible, 0.0)
        to_products = tl.load(factors + (2 * head + 1) * capacity + n, visible, 0.0)
        q = _vector(query + row * query_row + (tl.program_id(1) * GROUP + member) * query_head, d, WIDTH)
        to_keys += to_products[:, None] * q[None, :]
        to_values += weights[:, None] * _vector(to_out + head * WIDTH, d, WIDTH)[None, :]

    if block == 0:
        tl.store(to_key + kv_head * WIDTH + d, tl.sum(to_keys, 0), d < WIDTH)
        tl.store(to_value + kv_head * WIDTH + d, tl.sum(to_values, 0), d < WIDTH)
    elif row < steered_rows:
        targets = window + (kv_head * size + slots)[:, None] * WIDTH + d[None, :]
        inside = ((slots < size) & (n < new))[:, None] & (d < WIDTH)[None, :]
        tl.store(targets, to_keys, inside)
        tl.store(targets + window_half, to_values, inside)


@triton.jit
def _vector(start: tl.tensor, d: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(start + d, d < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _first_visible(new: tl.tensor, SLIDING_WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(new + 1 - SLIDING_WINDOW, 0) if SLIDING_WINDOW else new * 0


@triton.jit
def _capped(scores: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 / (1 + tl.exp(scores * (-2 / SOFTCAP))) - 1)  # tanh
    return scores
