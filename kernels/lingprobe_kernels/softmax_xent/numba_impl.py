"""A softmax classifier on a CPU: logits, and what is wanted of them, while a tile of rows is in cache.

One loop serves the loss with its gradient, the margins and the curvature, and so is compiled once.
"""

import math
from typing import Any

import numba
import numpy
import torch
from torch import Tensor

from lingprobe_kernels.cpu import simd
from lingprobe_kernels.cpu.loops import inner, launch, numeric, parallel
from lingprobe_kernels.cpu.simd import FLOAT, LANES, SHORT, VECTOR, aligned, load, load_up_to, splat, store
from lingprobe_kernels.cpu.tiles import RUN_FLOATS, SPAN, add_row_sums, logit_products, round_residuals, round_weights
from lingprobe_kernels.design.reference import OVERREAD, Design
from lingprobe_kernels.softmax_xent import torch_impl

Array = numpy.ndarray
Mode = tuple[int, int]  # the task, and whether the weights must be exact

_MARGINS, _GRADIENT, _CURVATURE = range(3)  # also how many powers of the features each sums
_ROWS_PER_SHARE, _NUMBERS_PER_SHARE, _MAX_SHARES = 1024, 2**18, 64
_MIN_LOG_ODDS = -40.0


def softmax_xent(
    design: Design, labels: Tensor, weights: Tensor, cells: Tensor, row_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if design.units is None:
        return torch_impl.softmax_xent(design, labels, weights, cells, row_weights)
    if row_weights is not None and row_weights.shape != labels.shape:
        raise ValueError("the rows' weights must fit the labels")
    per_row = weights.new_empty(0, 0) if row_weights is None else row_weights.contiguous()[None]
    return _launch(_GRADIENT, design, design.units, labels, weights, cells, per_row)


def margins(design: Design, labels: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    if design.units is None:
        return torch_impl.margins(design, labels, weights, cells)
    leads = weights.new_empty(len(cells), len(labels), dtype=torch.float32)
    _launch(_MARGINS, design, design.units, labels, weights, cells, leads)
    return leads


def doubt_moments(design: Design, row_weights: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    if design.units is None:
        return torch_impl.doubt_moments(design, row_weights, weights, cells)
    if row_weights.shape != design.units.shape or row_weights.dtype != torch.float32:
        raise ValueError("the rows' weights must be fp32, and fit the design")
    unlabelled = cells.new_zeros(row_weights.shape[1])
    return _launch(_CURVATURE, design, design.units, unlabelled, weights, cells, row_weights[cells])[1]


def _launch(
    task: int, design: Design, units: Tensor, labels: Tensor, weights: Tensor, cells: Tensor, per_row: Tensor
) -> tuple[Tensor, Tensor]:
    """The losses and the sums over the rows. `per_row` gets the margins, or gives the rows' weights."""
    values, truth = design.values, labels.contiguous().numpy()
    (count, classes, _), (all_cells, rows, width) = weights.shape, values.shape
    end = values.storage_offset() + (all_cells - 1) * values.stride(0) + rows * width + OVERREAD * (width + 1)
    if values.stride()[1:] != (width, 1) or end * SHORT > values.untyped_storage().nbytes():
        raise ValueError("the design must be a range of rows of one that Design.empty made")
    if weights.dtype != torch.float32 or weights.shape != (len(cells), classes, width + 1):
        raise ValueError("the weights must be fp32, and fit the design")
    if len(truth) != rows or truth.min() < 0 or truth.max() >= classes:
        raise ValueError("the labels do not fit the design and the weights")
    shares, chosen = _shares(all_cells, rows, width), numpy.arange(all_cells)[cells.numpy()]
    addresses = numpy.array([part.data_ptr() + chosen * part.stride(0) * part.itemsize for part in (values, units)])
    losses, sums = numpy.empty((count, shares)), numpy.empty((count, shares, classes, task * width + 1), numpy.float32)
    launch(
        _run,
        (task, int(design.exact_weights)),
        addresses,
        truth,
        weights.contiguous().numpy(),
        losses,
        sums,
        per_row.float().numpy(),
    )
    return torch.from_numpy(losses.sum(1)), torch.from_numpy(sums.sum(1) if shares > 1 else sums[:, 0])


def _shares(cells: int, rows: int, width: int) -> int:
    """Into how many parts a cell's rows are cut: a power of two, whatever the number of threads."""
    least = 2 if cells == 1 and rows >= _ROWS_PER_SHARE // 4 else 1
    wanted = max(min(rows // _ROWS_PER_SHARE, rows * width // _NUMBERS_PER_SHARE, _MAX_SHARES), least)
    return 1 << (wanted.bit_length() - 1)


@parallel
def _run(
    workers: int, mode: Mode, addresses: Array, labels: Array, weights: Array, losses: Array, out: Array, per_row: Array
) -> None:
    if workers == 1:
        _work(range(0, losses.size, 1), mode, addresses, labels, weights, losses, out, per_row)
    else:
        for worker in numba.prange(workers):
            jobs = range(numpy.int64(worker), losses.size, workers)
            _work(jobs, mode, addresses, labels, weights, losses, out, per_row)


@inner
def _work(
    jobs: range, mode: Mode, addresses: Array, labels: Array, weights: Array, losses: Array, out: Array, per_row: Array
) -> None:
    """A job is a share of one cell's rows."""
    (task, exact), (_, shares, classes, _), width = mode, out.shape, weights.shape[2] - 1
    share_rows = (len(labels) + shares * LANES - 1) // (shares * LANES) * LANES
    # Of two classes, the second has the logit 0 and sums that mirror the first's, which halves the products.
    free, tiled = 1 if classes == 2 else classes, (width + LANES - 1) // LANES * LANES
    # For each class: the sums of each power of the features, then of 1.
    stride, sums = (task * tiled + LANES) * FLOAT, aligned(free * (task * tiled + LANES))
    rounded, logits = aligned(2 * ((width + SPAN - 1) // SPAN) * free * RUN_FLOATS), aligned((classes + 1) * LANES)
    buffers = aligned(free * RUN_FLOATS), aligned(LANES * LANES)
    first, runs, tile = simd.address(logits), simd.address(buffers[0]), simd.address(buffers[1])
    for job in jobs:
        cell, share = job // shares, job % shares
        own = weights[cell, :1] - weights[cell, 1:] if classes == 2 else weights[cell]
        terms, loss = round_weights(own, simd.address(rounded), exact > 0), 0.0
        sums[:] = 0
        for row in range(share * share_rows, min((share + 1) * share_rows, len(labels)), LANES):
            source, rows = addresses[0, cell] + row * width * SHORT, min(LANES, len(labels) - row)
            units = load_up_to(addresses[1, cell] + row * FLOAT, rows)
            # Each product fetches its part of the next rows.
            ahead, fetch = source + LANES * width * SHORT, LANES * width * SHORT // (task + 1)
            logit_products(logits, source, width, simd.address(rounded), free, terms, tile, ahead, fetch)
            for c in range(free):
                store(first + c * VECTOR, simd.multiply_add(load(first + c * VECTOR), units, splat(own[c, width])))
            if task == _MARGINS:
                _store_leads(logits, labels, row, rows, classes, per_row, cell)
                continue
            row_weights = simd.address(per_row) + row * FLOAT if task == _GRADIENT and len(per_row) else 0
            loss += _to_probabilities(logits, labels, row, rows, classes, row_weights)
            if task == _GRADIENT:
                _subtract_truth(logits, labels, row, rows)
                if row_weights:
                    loss += _weigh(logits, per_row[0, row : row + rows], free, classes)
            else:
                _to_doubt(first, free, load_up_to(simd.address(per_row) + (cell * len(labels) + row) * FLOAT, rows))
            for c in range(free):
                total = simd.address(sums) + (c + 1) * stride - VECTOR
                store(total, load(total) + load_up_to(first + c * VECTOR, rows))
            for power in range(task):
                round_residuals(first, units * units * splat(2.0**16) if power else units, rows, free, runs)
                ahead, total = ahead + fetch, simd.address(sums) + power * tiled * FLOAT
                add_row_sums(total, stride, source, width, power > 0, runs, free, tile, ahead, fetch)
        losses[cell, share] = loss / len(labels)
        _store_sums(sums, task, width, len(labels), out[cell, share])
    for buffer in (rounded, *buffers):
        simd.keep(buffer)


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
def _to_probabilities(logits: Array, labels: Array, start: int, rows: int, classes: int, row_weights: int) -> float:
    """In place. Returns the summed loss; given the address of the rows' weights, all of it but what `_weigh` adds."""
    first = simd.address(logits)
    every_class, spare = range(first, first + classes * VECTOR, VECTOR), classes * LANES
    top, total = _largest(first, classes), splat(0.0)
    for row in range(rows):
        logits[numpy.uint64(spare + row)] = logits[numpy.uint64(labels[numpy.uint64(start + row)] * LANES + row)]
    store(first + spare * FLOAT, top - load(first + spare * FLOAT))
    shortfalls = load_up_to(first + spare * FLOAT, rows)
    loss = simd.lane_sum(shortfalls * load_up_to(row_weights, rows) if row_weights else shortfalls)
    for logit in every_class:
        odds = simd.exp(simd.maximum(load(logit) - top, splat(_MIN_LOG_ODDS)))
        store(logit, odds)
        total = total + odds
    store(first + spare * FLOAT, total)
    reciprocal = splat(1.0) / total
    for logit in every_class:
        store(logit, load(logit) * reciprocal)
    # One logarithm for the tile: each total is at most `classes`, so the product fits a double up to 65,000.
    return loss if row_weights else loss + math.log(_product_of(logits, spare, rows))


@numeric
def _weigh(residuals: Array, row_weights: Array, free: int, classes: int) -> float:
    """In place. Returns the weighted sum of the logarithms of the rows' totals, which follow the classes."""
    first, lanes = simd.address(residuals), load_up_to(simd.address(row_weights), len(row_weights))
    for place in range(first, first + free * VECTOR, VECTOR):
        store(place, load(place) * lanes)
    loss = 0.0
    for row in range(len(row_weights)):
        loss += row_weights[row] * math.log(residuals[classes * LANES + row])
    return loss


@numeric
def _product_of(values: Array, first: int, count: int) -> float:
    product = 1.0
    for index in range(count):
        product *= values[numpy.uint64(first + index)]
    return product


@numeric
def _subtract_truth(probabilities: Array, labels: Array, start: int, rows: int) -> None:
    for row in range(rows):
        probabilities[numpy.uint64(labels[numpy.uint64(start + row)] * LANES + row)] -= numpy.float32(1)


@numeric
def _to_doubt(probabilities: int, free: int, row_weights: Any) -> None:
    for place in range(probabilities, probabilities + free * VECTOR, VECTOR):
        store(place, load(place) * (splat(1.0) - load(place)) * row_weights)


@numeric
def _store_sums(sums: Array, task: int, width: int, rows: int, out: Array) -> None:
    """Without their padding. The gradient is a mean."""
    tiled, free = (width + LANES - 1) // LANES * LANES, 1 if len(out) == 2 else len(out)
    for c in range(len(out)):
        own = sums[c % free * (task * tiled + LANES) :]
        factor = numpy.float32((1 if c < free else -1) / rows if task == _GRADIENT else 1)
        for power in range(task):
            source, target = own[power * tiled :], out[c, power * width :]
            for column in range(width):
                target[column] = source[column] * factor
        out[c, -1] = simd.lane_sum(load(simd.address(own) + task * tiled * FLOAT)) * factor
