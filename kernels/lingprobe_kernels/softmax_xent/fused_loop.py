"""Softmax cross-entropy on a CPU: logits, loss and gradient while a tile of rows is in cache.

Both products run on square tiles of `LANES` × `LANES` floats. The last class's logit is fixed at zero,
which changes no probability and saves that class's share of both products.
"""

import math
import threading

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels import simd
from lingprobe_kernels.simd import FLOAT, LANES, SQUARE, load, load_splat, multiply_add, splat, store

Array = numpy.ndarray

_VECTOR = LANES * FLOAT  # bytes
_CACHE_LINE = 64
_CLASS_BLOCK = 4
_LEAST_ROWS_PER_TASK = 4 * LANES
_LOWEST_LOG_ODDS = -60.0

_compiled = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Where Numba has no OpenMP, it aborts the process if two threads launch at once.
_launch = threading.Lock()


def softmax_xent(features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    (count, classes, _), (_, rows, width) = weights.shape, features.shape
    if features.dtype != torch.float32 or weights.dtype != torch.float32 or not features[0].is_contiguous():
        raise ValueError("the fused loop takes fp32 weights, and fp32 features that are contiguous in each cell")
    lowest, highest = labels.aminmax()
    if len(labels) != rows or weights.shape[2] != width + 1 or lowest < 0 or highest >= classes:
        raise ValueError("the labels or the weights do not fit the features")
    blocked_classes, tiled_width = _round_up(classes - 1, _CLASS_BLOCK), _round_up(width, LANES)
    threads = torch.get_num_threads()
    shares = max(min(threads // math.gcd(threads, count), rows // _LEAST_ROWS_PER_TASK), 1)
    relative = weights.new_zeros(count, blocked_classes, width + 1)
    torch.sub(weights[:, :-1], weights[:, -1:], out=relative[:, : classes - 1])
    sums = weights.new_zeros(count, shares, blocked_classes, tiled_width + LANES)
    losses = weights.new_zeros(count, shares, dtype=torch.float64)
    scratch = weights.new_zeros(min(threads, count * shares), (blocked_classes + 2 + LANES + tiled_width) * LANES)
    addresses = features.data_ptr() + torch.arange(len(features))[cells] * features.stride(0) * FLOAT
    arrays = (tensor.numpy() for tensor in (addresses, labels.contiguous(), relative, sums, losses, scratch))
    with _launch:
        _run(classes, *arrays)
        if torch.get_num_threads() != threads:  # Numba's first launch resets the OpenMP that it shares with torch
            torch.set_num_threads(threads)
    total = sums[:, :, : classes - 1].sum(1)
    gradient = torch.cat([total[..., :width], total[..., tiled_width:].sum(2, keepdim=True)], dim=2)
    return losses.sum(1) / rows, torch.cat([gradient, -gradient.sum(1, keepdim=True)], dim=1).div_(rows)


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@numba.njit(parallel=True, cache=True)
def _run(
    classes: int, addresses: Array, labels: Array, weights: Array, sums: Array, losses: Array, scratch: Array
) -> None:
    if len(scratch) == 1:  # no thread pool, which a forked worker could not use
        _work(numpy.int64(0), classes, addresses, labels, weights, sums, losses, scratch)
    else:
        for worker in numba.prange(len(scratch)):
            _work(numpy.int64(worker), classes, addresses, labels, weights, sums, losses, scratch)


@_compiled
def _work(
    worker: numpy.int64,
    classes: int,
    addresses: Array,
    labels: Array,
    weights: Array,
    sums: Array,
    losses: Array,
    scratch: Array,
) -> None:
    """One worker's tasks. A task is a share of one cell's rows, with sums of its own."""
    (count, shares), width = losses.shape, weights.shape[2] - 1
    share_rows = (len(labels) + shares * LANES - 1) // (shares * LANES) * LANES
    for task in range(worker, count * shares, len(scratch)):
        cell, share = task // shares, task % shares
        loss = 0.0
        for row in range(share * share_rows, min((share + 1) * share_rows, len(labels)), LANES):
            source, truth = addresses[cell] + row * width * FLOAT, labels[row : row + LANES]
            loss += _row_tile(source, truth, classes, weights[cell], sums[cell, share], scratch[worker])
        losses[cell, share] = loss


@_compiled
def _row_tile(source: int, labels: Array, classes: int, weights: Array, sums: Array, scratch: Array) -> float:
    """Add the gradient of up to `LANES` rows to `sums`, and return their loss."""
    rows, blocked_classes, width = len(labels), len(weights), weights.shape[1] - 1
    slopes, slope_stride = simd.address(weights), weights.strides[0]
    gradient, gradient_stride = simd.address(sums), sums.strides[0]
    # The scratch holds the logits [class, row], their totals, one transposed tile, and a copy of every tile.
    logits = simd.address(scratch)
    turned = logits + (blocked_classes + 2) * _VECTOR
    tiles = turned + LANES * _VECTOR
    ahead = source + LANES * width * FLOAT
    ahead_end = ahead + LANES * width * FLOAT

    for own in range(blocked_classes):
        store(logits + own * _VECTOR, load_splat(slopes + own * slope_stride + width * FLOAT))
    store(logits + blocked_classes * _VECTOR, splat(0.0))
    for column in range(0, width, LANES):
        columns, tile = min(LANES, width - column), tiles + column * _VECTOR
        _copy_and_turn(source + column * FLOAT, width * FLOAT, rows, columns, tile, turned)
        left = slopes + column * FLOAT
        ahead = _multiply(logits, _VECTOR, left, slope_stride, turned, blocked_classes, columns, ahead, ahead_end)

    loss = _logits_to_residuals(scratch, labels, classes, blocked_classes + 1)

    for own in range(blocked_classes):
        intercept = gradient + (own + 1) * gradient_stride - _VECTOR
        store(intercept, load(intercept) + simd.load_up_to(logits + own * _VECTOR, rows))
    for column in range(0, width, LANES):
        out, tile = gradient + column * FLOAT, tiles + column * _VECTOR
        ahead = _multiply(out, gradient_stride, logits, _VECTOR, tile, blocked_classes, rows, ahead, ahead_end)
    return loss


@_compiled
def _copy_and_turn(source: int, stride: int, rows: int, columns: int, tile: int, turned: int) -> None:
    for row in range(rows):
        store(tile + row * _VECTOR, simd.load_up_to(source + row * stride, columns))
    for row in range(0, rows, SQUARE):
        for column in range(0, columns, SQUARE):
            simd.transpose_square(tile + row * _VECTOR + column * FLOAT, turned + column * _VECTOR + row * FLOAT)


@_compiled
def _multiply(
    out: int, out_stride: int, left: int, left_stride: int, tile: int, count: int, depth: int, ahead: int, end: int
) -> int:
    """out[:count] += left[:count, :depth] @ tile[:depth], while fetching the next rows from `ahead` to `end`."""
    for first in range(0, count, _CLASS_BLOCK):
        a = b = c = d = splat(0.0)
        factors, pace = left + first * left_stride, _CACHE_LINE if ahead < end else 0
        for k in range(depth):
            vector, factor = load(tile + k * _VECTOR), factors + k * FLOAT
            a = multiply_add(load_splat(factor), vector, a)
            b = multiply_add(load_splat(factor + left_stride), vector, b)
            c = multiply_add(load_splat(factor + 2 * left_stride), vector, c)
            d = multiply_add(load_splat(factor + 3 * left_stride), vector, d)
            simd.prefetch(ahead)
            ahead += pace
        target = out + first * out_stride
        store(target, load(target) + a)
        store(target + out_stride, load(target + out_stride) + b)
        store(target + 2 * out_stride, load(target + 2 * out_stride) + c)
        store(target + 3 * out_stride, load(target + 3 * out_stride) + d)
    return ahead


@_compiled
def _logits_to_residuals(scratch: Array, labels: Array, classes: int, totals_slot: int) -> float:
    """In place: probabilities minus one at the true class. Returns the summed loss."""
    first = simd.address(scratch)
    every_class = range(first, first + classes * _VECTOR, _VECTOR)
    top, total, loss, product = splat(0.0), splat(0.0), 0.0, 1.0
    for logit in every_class:
        top = simd.maximum(top, load(logit))
    for logit in every_class:
        store(logit, load(logit) - top)
    for row in range(len(labels)):
        loss -= scratch[numpy.uint64(labels[row] * LANES + row)]
    for logit in every_class:
        odds = simd.exp(simd.maximum(load(logit), splat(_LOWEST_LOG_ODDS)))
        store(logit, odds)
        total = total + odds
    store(first + totals_slot * _VECTOR, total)
    reciprocal = splat(1.0) / total
    for logit in every_class:
        store(logit, load(logit) * reciprocal)
    for row in range(len(labels)):
        scratch[numpy.uint64(labels[row] * LANES + row)] -= numpy.float32(1)
    # One logarithm for the tile: each total is at most `classes`, so the product fits a double up to 65,000.
    for total_of_row in scratch[totals_slot * LANES :][: len(labels)]:
        product *= total_of_row
    return loss + math.log(product)
