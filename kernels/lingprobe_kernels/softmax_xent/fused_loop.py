"""Softmax cross-entropy on a CPU: logits, loss and gradient while a tile of rows is in cache.

Both products run on square tiles of `LANES` × `LANES` floats. The last class's logit is fixed at zero,
which changes no probability and saves that class's share of both products.
"""

import math

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.simd import FLOAT, LANES, VECTOR, load, load_splat, splat, store
from lingprobe_kernels.cpu.threads import inner, launch
from lingprobe_kernels.cpu.tile_product import multiply

Array = numpy.ndarray

_LEAST_ROWS_PER_TASK = 4 * LANES
_LOWEST_LOG_ODDS = -60.0


def softmax_xent(features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    (count, classes, _), (_, rows, width) = weights.shape, features.shape
    if features.dtype != torch.float32 or weights.dtype != torch.float32 or not features[0].is_contiguous():
        raise ValueError("the fused loop takes fp32 weights, and fp32 features that are contiguous in each cell")
    lowest, highest = labels.aminmax()
    if len(labels) != rows or weights.shape[2] != width + 1 or lowest < 0 or highest >= classes:
        raise ValueError("the labels or the weights do not fit the features")
    tiled_width, threads = -(-width // LANES) * LANES, torch.get_num_threads()
    shares = max(min(threads // math.gcd(threads, count), rows // _LEAST_ROWS_PER_TASK), 1)
    relative = (weights[:, :-1] - weights[:, -1:]).contiguous()
    sums = weights.new_zeros(count, shares, classes - 1, tiled_width + LANES)
    losses = weights.new_zeros(count, shares, dtype=torch.float64)
    scratch = weights.new_zeros(threads, (classes + 1 + LANES + tiled_width) * LANES)
    addresses = features.data_ptr() + torch.arange(len(features))[cells] * features.stride(0) * FLOAT
    launch(_run, *(tensor.numpy() for tensor in (addresses, labels.contiguous(), relative, sums, losses, scratch)))
    total = sums.sum(1)
    gradient = torch.cat([total[..., :width], total[..., tiled_width:].sum(2, keepdim=True)], dim=2)
    return losses.sum(1) / rows, torch.cat([gradient, -gradient.sum(1, keepdim=True)], dim=1).div_(rows)


@numba.njit(parallel=True, cache=True)
def _run(
    workers: int, addresses: Array, labels: Array, weights: Array, sums: Array, losses: Array, scratch: Array
) -> None:
    if workers == 1:  # no thread pool, which a forked process could not use
        _work(numpy.int64(0), addresses, labels, weights, sums, losses, scratch)
    else:
        for worker in numba.prange(len(scratch)):
            _work(numpy.int64(worker), addresses, labels, weights, sums, losses, scratch)


@inner
def _work(
    worker: numpy.int64, addresses: Array, labels: Array, weights: Array, sums: Array, losses: Array, scratch: Array
) -> None:
    """One worker's tasks. A task is a share of one cell's rows, with sums of its own."""
    (count, shares), width = losses.shape, weights.shape[2] - 1
    share_rows = (len(labels) + shares * LANES - 1) // (shares * LANES) * LANES
    for task in range(worker, count * shares, len(scratch)):
        cell, share = task // shares, task % shares
        loss = 0.0
        for row in range(share * share_rows, min((share + 1) * share_rows, len(labels)), LANES):
            source, truth = addresses[cell] + row * width * FLOAT, labels[row : row + LANES]
            loss += _row_tile(source, truth, weights[cell], sums[cell, share], scratch[worker])
        losses[cell, share] = loss


@inner
def _row_tile(source: int, labels: Array, weights: Array, sums: Array, scratch: Array) -> float:
    """Add the gradient of up to `LANES` rows to `sums`, and return their loss."""
    rows, free_classes, width = len(labels), len(weights), weights.shape[1] - 1
    slopes, slope_stride = simd.address(weights), (width + 1) * FLOAT
    gradient, gradient_stride = simd.address(sums), sums.shape[1] * FLOAT
    # The scratch holds the logits [class, row], their totals, one transposed tile, and a copy of every tile.
    logits = simd.address(scratch)
    turned = logits + (free_classes + 2) * VECTOR
    tiles = turned + LANES * VECTOR
    # Each of the two products fetches half of the next rows.
    ahead = source + width * VECTOR

    for own in range(free_classes):
        store(logits + own * VECTOR, load_splat(slopes + own * slope_stride + width * FLOAT))
    store(logits + free_classes * VECTOR, splat(0.0))
    for column in range(0, width, LANES):
        columns = min(LANES, width - column)
        _copy_and_turn(source + column * FLOAT, width * FLOAT, rows, columns, tiles + column * VECTOR, turned)
        left, fetch = slopes + column * FLOAT, columns * VECTOR // 2
        multiply(logits, VECTOR, left, slope_stride, turned, free_classes, columns, ahead, fetch)
        ahead += fetch

    loss = _logits_to_residuals(scratch, labels, free_classes + 1)

    for own in range(free_classes):
        intercept = gradient + (own + 1) * gradient_stride - VECTOR
        store(intercept, load(intercept) + simd.load_up_to(logits + own * VECTOR, rows))
    for column in range(0, width, LANES):
        out, fetch = gradient + column * FLOAT, min(LANES, width - column) * VECTOR // 2
        multiply(out, gradient_stride, logits, VECTOR, tiles + column * VECTOR, free_classes, rows, ahead, fetch)
        ahead += fetch
    return loss


@inner
def _copy_and_turn(source: int, stride: int, rows: int, columns: int, tile: int, turned: int) -> None:
    for row in range(rows):
        store(tile + row * VECTOR, simd.load_up_to(source + row * stride, columns))
    simd.transpose(tile, turned, rows, columns)


@inner
def _logits_to_residuals(scratch: Array, labels: Array, classes: int) -> float:
    """In place: probabilities minus one at the true class. Returns the summed loss."""
    first = simd.address(scratch)
    every_class = range(first, first + classes * VECTOR, VECTOR)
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
    store(first + classes * VECTOR, total)
    reciprocal = splat(1.0) / total
    for logit in every_class:
        store(logit, load(logit) * reciprocal)
    for row in range(len(labels)):
        scratch[numpy.uint64(labels[row] * LANES + row)] -= numpy.float32(1)
    # One logarithm for the tile: each total is at most `classes`, so the product fits a double up to 65,000.
    for total_of_row in scratch[classes * LANES :][: len(labels)]:
        product *= total_of_row
    return loss + math.log(product)
