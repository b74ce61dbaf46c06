"""The register-blocked inner loop of every CPU matrix product, which fetches the next tile while it computes."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.compiling import inner
from lingprobe_kernels.cpu.simd import FLOAT, VECTOR

_MOST_ROWS = 5
_PREFETCHES = VECTOR // 64  # cache lines in a vector
_I64 = ir.IntType(64)


@inner
def multiply(
    out: int, out_stride: int, left: int, left_stride: int, tile: int, rows: int, depth: int, ahead: int, fetch: int
) -> None:
    """out[:rows] += left[:rows, :depth] @ tile[:depth], with one vector in each row of `out` and of `tile`.

    Meanwhile `fetch` bytes at `ahead` are brought into cache, at an even pace.
    """
    _fp32_blocks(out, out_stride, left, left_stride, tile, rows, depth, ahead, fetch)


@inner
def multiply_bf16(
    out: int, out_stride: int, left: int, left_stride: int, tile: int, rows: int, depth: int, ahead: int, fetch: int
) -> None:
    """The same, where `left` and the tile hold two bf16 numbers in the place of each float."""
    _bf16_blocks(out, out_stride, left, left_stride, tile, rows, depth, ahead, fetch)


@inner
def multiply_int16(
    out: int, out_stride: int, left: int, left_stride: int, tile: int, rows: int, depth: int, ahead: int, fetch: int
) -> None:
    """The same for pairs of int16. Each row's sums must fit int32, and are scaled by the float before that row."""
    _int16_blocks(out, out_stride, left, left_stride, tile, rows, depth, ahead, fetch)


def _emit_blocks(builder: Any, operands: Any, multiply_add: Any) -> None:
    """Cut the rows into near-equal blocks, and run the loop that was unrolled for each block's size."""
    out, out_stride, left, left_stride, tile, rows, depth, ahead, fetch = operands
    blocks = builder.sdiv(builder.add(rows, _I64(_MOST_ROWS - 1)), _I64(_MOST_ROWS))
    share = builder.sdiv(fetch, blocks)
    pace = builder.sdiv(share, depth)
    with cgutils.for_range(builder, blocks) as block:
        first = builder.sdiv(builder.mul(block.index, rows), blocks)
        size = builder.sub(builder.sdiv(builder.mul(builder.add(block.index, _I64(1)), rows), blocks), first)
        for count in range(1, _MOST_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", size, _I64(count))):
                numbers = [builder.add(first, _I64(row)) for row in range(count)]
                outs = [_step(builder, out, number, out_stride) for number in numbers]
                lefts = [_step(builder, left, number, left_stride) for number in numbers]
                own_ahead = _step(builder, ahead, block.index, share)
                _emit_block(builder, outs, lefts, tile, depth, own_ahead, pace, multiply_add)


def _emit_block(
    builder: Any, outs: list[Any], lefts: list[Any], tile: Any, depth: Any, ahead: Any, pace: Any, multiply_add: Any
) -> None:
    sums = [cgutils.alloca_once_value(builder, simd.ZEROS) for _ in outs]
    with cgutils.for_range(builder, depth) as loop:
        k = loop.index
        vector = simd.load.emit(builder, _step(builder, tile, k, _I64(VECTOR)))
        for total, left in zip(sums, lefts, strict=True):
            factor = simd.load_splat.emit(builder, _step(builder, left, k, _I64(FLOAT)))
            builder.store(multiply_add(builder, factor, vector, builder.load(total)), total)
        for line in range(_PREFETCHES):
            offset = builder.sdiv(builder.mul(pace, _I64(line)), _I64(_PREFETCHES))
            simd.emit_prefetch(builder, _step(builder, builder.add(ahead, offset), k, pace))
    for total, out, left in zip(sums, outs, lefts, strict=True):
        product, earlier = builder.load(total), simd.load.emit(builder, out)
        if multiply_add is simd.emit_int16_multiply_add:
            scale = simd.load_splat.emit(builder, builder.sub(left, _I64(FLOAT)))
            result = simd.multiply_add.emit(builder, simd.emit_int32_to_float(builder, product), scale, earlier)
        else:
            result = builder.fadd(earlier, product)
        simd.store.emit(builder, out, result)


def _step(builder: Any, start: Any, count: Any, stride: Any) -> Any:
    return builder.add(start, builder.mul(count, stride))


def _blocks_intrinsic(multiply_add: Any) -> Any:
    def typer(context: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any, i: Any) -> Any:
        signature = types.void(*[types.int64] * 9)
        return signature, lambda context, builder, _, operands: _emit_blocks(builder, operands, multiply_add)

    return intrinsic(typer)


_fp32_blocks = _blocks_intrinsic(simd.multiply_add.emit)
_bf16_blocks = _blocks_intrinsic(simd.emit_bf16_multiply_add)
_int16_blocks = _blocks_intrinsic(simd.emit_int16_multiply_add)
