"""Softmax cross-entropy on a CPU: logits, loss and gradient while a tile of `LANES` rows is in cache.

Both products multiply int16 pairs. Weights and residuals are rounded in short runs, each in a unit of its own,
chosen so that no int32 sum can overflow. Columns and rows past the design's end are read, and multiplied by zero.
"""

import math
from typing import Any

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.simd import FLOAT, LANES, SHORT, VECTOR, load, load_up_to, splat, store
from lingprobe_kernels.cpu.threads import inner, launch, numeric
from lingprobe_kernels.cpu.tile_product import multiply_int16
from lingprobe_kernels.design.fused_loop import LONGEST, SPAN
from lingprobe_kernels.design.reference import OVERREAD, Design
from lingprobe_kernels.softmax_xent import tuned

Array = numpy.ndarray

_LEAST_ROWS_PER_TASK = 4 * LANES
_LOWEST_LOG_ODDS = -50.0
# Longer weights are rounded to two terms, or the loss would move in steps that an optimiser trips over.
_LONGEST_IN_ONE_TERM = 32.0
_RUN = 64 + VECTOR  # bytes for a run of rounded numbers: a cache line that ends in their unit, then they
_RUN_FLOATS = _RUN // FLOAT


def softmax_xent(design: Design, labels: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    if design.units is None:
        return tuned.softmax_xent(design, labels, weights, cells)
    losses, gradients = _launch(design, design.units, labels, weights, cells, numpy.empty((0, 0), numpy.float32))
    gradient = gradients.sum(1) if gradients.shape[1] > 1 else gradients[:, 0]
    return torch.from_numpy(losses.sum(1)), torch.from_numpy(gradient)


def margins(design: Design, labels: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    if design.units is None:
        return tuned.margins(design, labels, weights, cells)
    leads = numpy.empty((len(cells), len(labels)), numpy.float32)
    _launch(design, design.units, labels, weights, cells, leads)
    return torch.from_numpy(leads)


def _launch(
    design: Design, units: Tensor, labels: Tensor, weights: Tensor, cells: Tensor, leads: Array
) -> tuple[Array, Array]:
    """Fill `leads` if it has room. Otherwise return the loss and gradient of each share of each cell's rows."""
    values, truth, chosen = design.values, labels.contiguous().numpy(), cells.numpy()
    (count, classes, _), (all_cells, rows, width) = weights.shape, values.shape
    end = values.storage_offset() + (all_cells - 1) * values.stride(0) + rows * width + OVERREAD * (width + 1)
    if values.stride()[1:] != (width, 1) or end * SHORT > values.untyped_storage().nbytes():
        raise ValueError("the design must be a range of rows of one that Design.empty made")
    if weights.dtype != torch.float32 or weights.shape != (len(cells), classes, width + 1):
        raise ValueError("the weights must be fp32, and fit the design")
    if len(truth) != rows or truth.min() < 0 or truth.max() >= classes:
        raise ValueError("the labels do not fit the design and the weights")
    threads, chosen = torch.get_num_threads(), numpy.arange(all_cells)[chosen]
    shares = max(min(threads // math.gcd(threads, count), rows // _LEAST_ROWS_PER_TASK), 1)
    addresses = [part.data_ptr() + chosen * part.stride(0) * part.itemsize for part in (values, units)]
    losses, gradients = numpy.empty((count, shares)), numpy.empty((count, shares, classes, width + 1), numpy.float32)
    launch(_run, numpy.stack(addresses, 1), truth, weights.contiguous().numpy(), losses, gradients, leads)
    return losses, gradients


@numba.njit(parallel=True, cache=True)
def _run(
    workers: int, addresses: Array, labels: Array, weights: Array, losses: Array, gradients: Array, leads: Array
) -> None:
    if workers == 1:  # no thread pool, which a forked process could not use
        _work(numpy.int64(0), workers, addresses, labels, weights, losses, gradients, leads)
    else:
        for worker in numba.prange(workers):
            _work(numpy.int64(worker), workers, addresses, labels, weights, losses, gradients, leads)


@inner
def _work(
    worker: numpy.int64,
    workers: int,
    addresses: Array,
    labels: Array,
    weights: Array,
    losses: Array,
    gradients: Array,
    leads: Array,
) -> None:
    """One worker's tasks. A task is a share of one cell's rows."""
    (count, shares, classes, _), width = gradients.shape, weights.shape[2] - 1
    share_rows = (len(labels) + shares * LANES - 1) // (shares * LANES) * LANES
    # Of two classes, the second has the logit 0 and minus the first's gradient, which halves the products.
    free, spans = 1 if classes == 2 else classes, (width + SPAN - 1) // SPAN
    tiled = (width + LANES - 1) // LANES * LANES
    rounded, sums = _aligned(2 * spans * free * _RUN_FLOATS), _aligned(free * (tiled + LANES))
    logits, residuals, tile = _aligned((classes + 1) * LANES), _aligned(free * _RUN_FLOATS), _aligned(LANES * LANES)
    for task in range(worker, count * shares, workers):
        cell, share = task // shares, task % shares
        own = weights[cell, :1] - weights[cell, 1:] if classes == 2 else weights[cell]
        terms, loss = _round_weights(own, simd.address(rounded)), 0.0
        sums[:] = 0
        for row in range(share * share_rows, min((share + 1) * share_rows, len(labels)), LANES):
            source, rows = addresses[cell, 0] + row * width * SHORT, min(LANES, len(labels) - row)
            units = load_up_to(addresses[cell, 1] + row * FLOAT, rows)
            # Each of the two products fetches half of the next rows.
            ahead, fetch = source + LANES * width * SHORT, LANES * width * SHORT // (1 if len(leads) else 2)
            _products(logits, source, width, simd.address(rounded), free, terms, simd.address(tile), ahead, fetch)
            for c in range(classes):
                logit = simd.address(logits) + c * VECTOR
                intercept = own[c, width] if c < free else numpy.float32(0)
                store(logit, simd.multiply_add(load(logit), units, splat(intercept)))
            if len(leads):
                _store_leads(logits, labels, row, rows, classes, leads, cell)
                continue
            loss += _logits_to_residuals(logits, labels, row, rows, classes)
            _round_residuals(simd.address(logits), units, rows, free, simd.address(residuals), sums)
            _add_gradient(sums, source, width, simd.address(residuals), free, simd.address(tile), ahead + fetch, fetch)
        losses[cell, share] = loss / len(labels)
        _store_gradient(sums, free, numpy.float32(1 / len(labels)), gradients[cell, share])
    for buffer in (rounded, residuals, tile):
        simd.keep(buffer)


@inner
def _aligned(size: int) -> Array:
    buffer = numpy.zeros(size + LANES, numpy.float32)
    return buffer[-simd.address(buffer) % VECTOR // FLOAT :][:size]


@inner
def _round_weights(weights: Array, runs: int) -> int:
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
    return 2 if longest > _LONGEST_IN_ONE_TERM**2 else 1


@numeric
def _products(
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
def _store_leads(logits: Array, labels: Array, first: int, rows: int, classes: int, leads: Array, cell: int) -> None:
    for row in range(rows):
        leads[cell, first + row] = logits[labels[first + row] * LANES + row]
        logits[labels[first + row] * LANES + row] = -numpy.inf
    store(simd.address(logits), _largest(simd.address(logits), classes))
    for row in range(rows):
        leads[cell, first + row] -= logits[row]


@numeric
def _largest(logits: int, classes: int) -> Any:
    top = load(logits)
    for c in range(1, classes):
        top = simd.maximum(top, load(logits + c * VECTOR))
    return top


@inner
def _logits_to_residuals(logits: Array, labels: Array, start: int, rows: int, classes: int) -> float:
    """In place: probabilities minus one at the true class. Returns the summed loss."""
    first = simd.address(logits)
    every_class, spare = range(first, first + classes * VECTOR, VECTOR), classes * LANES
    top, total = _largest(first, classes), splat(0.0)
    for row in range(rows):
        logits[numpy.uint64(spare + row)] = logits[numpy.uint64(labels[numpy.uint64(start + row)] * LANES + row)]
    store(first + spare * FLOAT, top - load(first + spare * FLOAT))
    loss = simd.lane_sum(load_up_to(first + spare * FLOAT, rows))
    for logit in every_class:
        odds = simd.exp(simd.maximum(load(logit) - top, splat(_LOWEST_LOG_ODDS)))
        store(logit, odds)
        total = total + odds
    store(first + spare * FLOAT, total)
    reciprocal = splat(1.0) / total
    for logit in every_class:
        store(logit, load(logit) * reciprocal)
    for row in range(rows):
        logits[numpy.uint64(labels[numpy.uint64(start + row)] * LANES + row)] -= numpy.float32(1)
    # One logarithm for the tile: each total is at most `classes`, so the product fits a double up to 65,000.
    return loss + math.log(_product_of(logits, spare, rows))


@numeric
def _product_of(values: Array, first: int, count: int) -> float:
    product = 1.0
    for index in range(count):
        product *= values[numpy.uint64(first + index)]
    return product


@numeric
def _round_residuals(logits: int, units: Any, rows: int, free: int, runs: int, sums: Array) -> None:
    """Times the rows' units, into a run for each class. The intercepts' gradient is added here, unrounded."""
    stride = len(sums) // free * FLOAT
    for c in range(free):
        residuals, intercept = load_up_to(logits + c * VECTOR, rows), simd.address(sums) + (c + 1) * stride - VECTOR
        store(intercept, load(intercept) + residuals)
        residuals, run = residuals * units, runs + (c + 1) * _RUN - VECTOR
        unit = simd.lane_sum(simd.absolute(residuals)) * numpy.float32(1 / LONGEST) + numpy.float32(1e-35)
        simd.store_one(run - FLOAT, unit)
        simd.store_int16(run, residuals * splat(numpy.float32(1) / unit))


@numeric
def _add_gradient(
    sums: Array, source: int, width: int, runs: int, free: int, tile: int, ahead: int, fetch: int
) -> None:
    stride, tiles, step = len(sums) // free * FLOAT, (width + LANES - 1) // LANES, width * SHORT
    for number in range(tiles):
        for pair in range(LANES // 2):
            row = source + 2 * pair * step + number * LANES * SHORT
            store(tile + pair * VECTOR, simd.load_interleaved(row, row + step))
        out, left, share = simd.address(sums) + number * VECTOR, runs + _RUN - VECTOR, fetch // tiles
        multiply_int16(out, stride, left, _RUN, tile, free, LANES // 2, ahead + number * share, share)


@numeric
def _store_gradient(sums: Array, free: int, factor: numpy.float32, gradient: Array) -> None:
    (classes, size), stride = gradient.shape, len(sums) // free
    for c in range(classes):
        own, signed = sums[c % free * stride :], factor if c < free else -factor
        for column in range(size - 1):
            gradient[c, column] = own[column] * signed
        gradient[c, size - 1] = simd.lane_sum(load(simd.address(own) + (stride - LANES) * FLOAT)) * signed
