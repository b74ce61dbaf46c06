"""The register-blocked inner loops of the CPU's products, which fetch the next tile while they compute.

In int16, weights and residuals are rounded in short runs, each in a unit of its own, chosen so that no int32 sum can
overflow. Columns and rows past the design's end are read, and multiplied by zero.
"""

import math
from typing import Any

import numpy
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.loops import inner, numeric
from lingprobe_kernels.cpu.simd import FLOAT, LANES, SHORT, VECTOR, load_up_to, splat, store

# In an int16 design, a row's unit is such that no span of its columns has a norm above `LONGEST`.
SPAN, LONGEST = 2 * LANES, 32700.0
_MAX_ROWS = 5
_PREFETCHES = VECTOR // 64  # cache lines in a vector
_I64 = ir.IntType(64)
Array = numpy.ndarray

# Longer weights are rounded to two terms, or the loss would move in steps that an optimiser trips over.
_LONGEST_IN_ONE_TERM = 32.0
_RUN = 64 + VECTOR  # bytes for a run of rounded numbers: a cache line that ends in their unit, then they
RUN_FLOATS = _RUN // FLOAT
ROWS_AHEAD = 4  # of the one being read, in fetching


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
    """The same, where `left` and the tile hold two bf16 numbers in the place of each float.

    On a processor without bf16 products only the tile does, and `left` holds two floats for each such place.
    """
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
    blocks = builder.sdiv(builder.add(rows, _I64(_MAX_ROWS - 1)), _I64(_MAX_ROWS))
    share = builder.sdiv(fetch, blocks)
    pace = builder.sdiv(share, depth)
    with cgutils.for_range(builder, blocks) as block:
        first = builder.sdiv(builder.mul(block.index, rows), blocks)
        size = builder.sub(builder.sdiv(builder.mul(builder.add(block.index, _I64(1)), rows), blocks), first)
        for count in range(1, _MAX_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", size, _I64(count))):
                numbers = [builder.add(first, _I64(row)) for row in range(count)]
                outs = [_step(builder, out, number, out_stride) for number in numbers]
                lefts = [_step(builder, left, number, left_stride) for number in numbers]
                own_ahead = _step(builder, ahead, block.index, share)
                _emit_block(builder, outs, lefts, tile, depth, own_ahead, pace, multiply_add)


def _emit_block(
    builder: Any, outs: list[Any], lefts: list[Any], tile: Any, depth: Any, ahead: Any, pace: Any, multiply_add: Any
) -> None:
    widens = multiply_add is simd.emit_bf16_multiply_add and not simd.HAS_BF16_PRODUCTS
    add = simd.multiply_add.emit if widens else multiply_add
    sums = [cgutils.alloca_once_value(builder, simd.ZEROS) for _ in outs]
    with cgutils.for_range(builder, depth) as loop:
        k = loop.index
        vector = simd.load.emit(builder, _step(builder, tile, k, _I64(VECTOR)))
        vectors = simd.bf16_halves(builder, vector) if widens else [vector]
        for half, right in enumerate(vectors):
            for total, left in zip(sums, lefts, strict=True):
                place = _step(builder, builder.add(left, _I64(half * FLOAT)), k, _I64((1 + widens) * FLOAT))
                builder.store(add(builder, simd.load_splat.emit(builder, place), right, builder.load(total)), total)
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


@inner
def round_weights(weights: Array, runs: int, exact: bool) -> int:
    """Fill `runs`, [term, span, class], and return how many terms the weights need."""
    classes, width = len(weights), weights.shape[1] - 1
    second_term, longest = (width + SPAN - 1) // SPAN * classes * _RUN, 0.0
    for c in range(classes):
        total = 0.0
        for column in range(0, width, SPAN):
            start, count = simd.address(weights) + (c * (width + 1) + column) * FLOAT, min(SPAN, width - column)
            left, right = load_up_to(start, min(count, LANES)), load_up_to(start + VECTOR, max(count - LANES, 0))
            run = runs + (column // SPAN * classes + c + 1) * _RUN - VECTOR
            total += simd.lane_sum(left * left + right * right)
            for term in (run, run + second_term):
                unit = numpy.float32(math.sqrt(simd.lane_sum(left * left + right * right) + 1e-30) / LONGEST)
                simd.store_one(term - FLOAT, unit)
                reciprocal = splat(numpy.float32(1) / unit)
                left = left - simd.store_int16(term, left * reciprocal) * splat(unit)
                right = right - simd.store_int16(term + VECTOR // 2, right * reciprocal) * splat(unit)
        longest = max(longest, total)
    return 2 if exact or longest > _LONGEST_IN_ONE_TERM**2 else 1


@numeric
def logit_products(
    logits: Array, source: int, width: int, runs: int, free: int, terms: int, tile: int, ahead: int, fetch: int
) -> None:
    """logits[class, row] = weights · row, in each row's unit."""
    spans = (width + SPAN - 1) // SPAN
    for place in range(simd.address(logits), simd.address(logits) + len(logits) * FLOAT, VECTOR):
        store(place, splat(0.0))
    for span in range(spans):
        pairs = (min(SPAN, width - span * SPAN) + 1) // 2
        simd.transpose(source + span * VECTOR, tile, LANES, pairs, width * SHORT)
        for term in range(terms):
            left, share = runs + ((term * spans + span) * free + 1) * _RUN - VECTOR, fetch // spans
            multiply_int16(simd.address(logits), VECTOR, left, _RUN, tile, free, pairs, ahead + span * share, share)


@numeric
def round_residuals(residuals: int, units: Any, rows: int, free: int, runs: int) -> None:
    """Times the rows' units, into a run for each class."""
    for c in range(free):
        scaled, run = load_up_to(residuals + c * VECTOR, rows) * units, runs + (c + 1) * _RUN - VECTOR
        unit = simd.lane_sum(simd.absolute(scaled)) * numpy.float32(1 / LONGEST) + numpy.float32(1e-35)
        simd.store_one(run - FLOAT, unit)
        simd.store_int16(run, scaled * splat(numpy.float32(1) / unit))


@numeric
def add_row_sums(
    out: int,
    stride: int,
    source: int,
    width: int,
    squared: bool,
    runs: int,
    free: int,
    tile: int,
    ahead: int,
    fetch: int,
) -> None:
    """out[class] += residuals[class] · rows, or the rows' squares over 2¹⁶."""
    tiles, step = (width + LANES - 1) // LANES, width * SHORT
    for number in range(tiles):
        for pair in range(LANES // 2):
            row = source + 2 * pair * step + number * LANES * SHORT
            pairs = simd.load_interleaved(row, row + step)
            store(tile + pair * VECTOR, simd.square_int16(pairs) if squared else pairs)
        left, share = runs + _RUN - VECTOR, fetch // tiles
        multiply_int16(out + number * VECTOR, stride, left, _RUN, tile, free, LANES // 2, ahead + number * share, share)


def simd_readable(features: Tensor, centre: Tensor) -> bool:
    if features.shape[1:] != centre.shape:
        raise ValueError("the centre does not fit the features")
    return features.dtype == centre.dtype == torch.float32 and features.stride(2) == 1


def row_addresses(features: Tensor, rows: Tensor) -> numpy.ndarray:
    return features.data_ptr() + numpy.arange(len(features))[rows.numpy()] * features.stride(0) * FLOAT


@inner
def centre_tiles(rows: numpy.ndarray, offset: int, stride: int, centre: numpy.ndarray, tiles: int) -> None:
    """Copy rows, less the centre, into one tile for every `LANES` columns of each cell."""
    cells, width = centre.shape
    for row in range(len(rows)):
        tile, ahead = tiles + row * VECTOR, rows[min(row + ROWS_AHEAD, len(rows) - 1)] - rows[row]
        for cell in range(cells):
            source, middle = rows[row] + offset + cell * stride, simd.address(centre) + cell * width * FLOAT
            for column in range(0, width, LANES):
                count, step = min(LANES, width - column), column * FLOAT
                simd.prefetch_vector(source + ahead + step)
                store(tile, load_up_to(source + step, count) - load_up_to(middle + step, count))
                tile += LANES * VECTOR
