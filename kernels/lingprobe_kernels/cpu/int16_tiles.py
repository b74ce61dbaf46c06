"""The two products of a linear classifier with a tile of `LANES` rows of an int16 design.

Weights and residuals are rounded in short runs, each in a unit of its own, chosen so that no int32 sum can overflow.
Columns and rows past the design's end are read, and multiplied by zero.
"""

import math
from typing import Any

import numpy

from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.compiling import inner, numeric
from lingprobe_kernels.cpu.simd import FLOAT, LANES, SHORT, VECTOR, load_up_to, splat, store
from lingprobe_kernels.cpu.tile_product import multiply_int16
from lingprobe_kernels.design.fused_loop import LONGEST, SPAN

Array = numpy.ndarray

# Longer weights are rounded to two terms, or the loss would move in steps that an optimiser trips over.
_LONGEST_IN_ONE_TERM = 32.0
_RUN = 64 + VECTOR  # bytes for a run of rounded numbers: a cache line that ends in their unit, then they
RUN_FLOATS = _RUN // FLOAT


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
