"""Norms and rotary positions. A program takes one row, which stays in registers."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.blocks.reference import Norm
from lingprobe_kernels.cache_attention.triton_impl import with_dense_heads
from lingprobe_kernels.launching import on_device_of


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
    total, normed = x if residual is None else x.new_empty(*x.shape), x.new_empty(*x.shape)
    with on_device_of(x):
        _add_norm[(x.numel() // x.shape[-1],)](
            x=x.contiguous(),
            residual=x if residual is None else residual.contiguous(),
            bias=x if norm.bias is None else norm.bias.contiguous(),
            total=total,
            normed=normed,
            HAS_RESIDUAL=residual is not None,
            HAS_BIAS=norm.bias is not None,
            **_shared(norm),
        )
    return total, normed


def add_norm_backward(total: Tensor, to_normed: Tensor, to_total: Tensor | None, norm: Norm) -> Tensor:
    gradient = total.new_empty(*total.shape)
    with on_device_of(total):
        _add_norm_gradient[(total.numel() // total.shape[-1],)](
            total=total.contiguous(),
            to_normed=to_normed.contiguous(),
            to_total=total if to_total is None else to_total.contiguous(),
            gradient=gradient,
            HAS_RESIDUAL=to_total is not None,
            **_shared(norm),
        )
    return gradient


def _shared(norm: Norm) -> dict[str, Any]:
    block = triton.next_power_of_2(len(norm.weight))
    return {
        "weight": norm.weight.contiguous(),
        "EPS": norm.eps,
        "CENTRED": norm.centred,
        "OFFSET": norm.offset,
        "WIDTH": len(norm.weight),
        "BLOCK": block,
        "num_warps": min(max(block // 256, 1), 16),
        "enable_fp_fusion": True,
    }


@triton.jit
def _add_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    HAS_RESIDUAL: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    EPS: tl.constexpr,
    CENTRED: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, d = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    row = _row(x + start, d, WIDTH)
    if HAS_RESIDUAL:
        rounded = (row + _row(residual + start, d, WIDTH)).to(total.dtype.element_ty)
        tl.store(total + start + d, rounded, d < WIDTH)
        row = rounded.to(tl.float32)  # as the backward pass will find it
    result = _standardised(row, d, EPS, CENTRED, WIDTH)[0] * (_row(weight, d, WIDTH) + OFFSET)
    if HAS_BIAS:
        result += _row(bias, d, WIDTH)
    tl.store(normed + start + d, result, d < WIDTH)


@triton.jit
def _add_norm_gradient(
    total: tl.tensor,
    to_normed: tl.tensor,
    to_total: tl.tensor,
    weight: tl.tensor,
    gradient: tl.tensor,
    HAS_RESIDUAL: tl.constexpr,
    EPS: tl.constexpr,
    CENTRED: tl.constexpr,
    OFFSET: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    start, d = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)
    unit, scale = _standardised(_row(total + start, d, WIDTH), d, EPS, CENTRED, WIDTH)
    to_unit = _row(to_normed + start, d, WIDTH) * (_row(weight, d, WIDTH) + OFFSET)
    result = to_unit - unit * (tl.sum(to_unit * unit) / WIDTH)
    if CENTRED:
        result -= tl.sum(to_unit) / WIDTH
    result *= scale
    if HAS_RESIDUAL:
        result += _row(to_total + start, d, WIDTH)
    tl.store(gradient + start + d, result, d < WIDTH)


@triton.jit
def _row(start: tl.tensor, d: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.load(start + d, d < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _standardised(
    row: tl.tensor, d: tl.tensor, EPS: tl.constexpr, CENTRED: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row at a mean square of 1, and the factor that took it there."""
    if CENTRED:
        row = tl.where(d < WIDTH, row - tl.sum(row) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + EPS)
    return row * scale, scale


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, back: bool) -> tuple[Tensor, Tensor]:
    (rows, heads, width), query, key = query.shape, with_dense_heads(query), with_dense_heads(key)
    new_query, new_key = query.new_empty(*query.shape), key.new_empty(*key.shape)
    with on_device_of(query):
        _rotate[rows, heads](
            query,
            *query.stride()[:2],
            key,
            *key.stride()[:2],
            new_query=new_query,
            new_key=new_key,
            cos=cos,
            sin=sin,
            angle_stride=cos.stride(0),
            BACK=back,
            HEADS=heads,
            KV_HEADS=key.shape[1],
            PAIRS=cos.shape[1],
            WIDTH=width,
            BLOCK=triton.next_power_of_2(width),
            num_warps=1,
            enable_fp_fusion=True,
        )
    return new_query, new_key


@triton.jit
def _rotate(
    query: tl.tensor,
    query_row: tl.tensor,
    query_head: tl.tensor,
    key: tl.tensor,
    key_row: tl.tensor,
    key_head: tl.tensor,
    new_query: tl.tensor,
    new_key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_stride: tl.tensor,
    BACK: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One query head, and the key head of the same number if there is one."""
    row, head, d = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    turns, angles = d < 2 * PAIRS, row * angle_stride + d % PAIRS
    of_own, of_partner = (
        tl.load(cos + angles, turns, 1.0).to(tl.float32),
        tl.load(sin + angles, turns, 0.0).to(tl.float32),
    )
    of_partner *= tl.where(d < PAIRS, -1.0, 1.0) * (-1.0 if BACK else 1.0)
    turned = _turned(query + row * query_row + head * query_head, of_own, of_partner, d, PAIRS, WIDTH)
    tl.store(new_query + (row * HEADS + head) * WIDTH + d, turned, d < WIDTH)
    if head < KV_HEADS:
        turned = _turned(key + row * key_row + head * key_head, of_own, of_partner, d, PAIRS, WIDTH)
        tl.store(new_key + (row * KV_HEADS + head) * WIDTH + d, turned, d < WIDTH)


@triton.jit
def _turned(
    head: tl.tensor, of_own: tl.tensor, of_partner: tl.tensor, d: tl.tensor, PAIRS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    partners = tl.load(head + tl.where(d < PAIRS, d + PAIRS, d - PAIRS), d < 2 * PAIRS, 0.0).to(tl.float32)
    return tl.load(head + d, d < WIDTH, 0.0).to(tl.float32) * of_own + partners * of_partner
