"""A softmax classifier in Triton. Rows of data lie along a tile's first axis.

For head-sized problems the gradient takes one pass, and the logits never reach memory. All else takes two: one for the
logits, and one for the sums over the rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.devices import has_triton_products
from lingprobe_kernels.launching import Blocks, block_for, load_rows, on_device_of, split_rows
from lingprobe_kernels.softmax_xent import torch_impl

_MAX_WIDTH, _MAX_CLASSES = 128, 64
_MAX_LOGITS_AT_ONCE = 2**26
# Rows of logits that start at multiples of 16 bytes are read in wide loads, straight into shared memory.
_ALIGNMENT = tl.constexpr(4)
_UNSPECIALISED = ["cells", "labels", "row_weights", "weights", "rows", "classes", "split_size", "wants_margins"]
# Lifts small residuals out of fp16's subnormal range.
_RESIDUAL_SCALE = tl.constexpr(1024.0)


def softmax_xent(
    design: Design, labels: Tensor, weights: Tensor, cells: Tensor, row_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    if not _has_kernel(design, len(labels), weights):
        return torch_impl.softmax_xent(design, labels, weights, cells, row_weights)
    launch = _in_one_pass if _fits_one_pass(design.values, weights) else _in_two_passes
    row_weights = None if row_weights is None else row_weights.contiguous()
    with on_device_of(weights):
        loss, gradient = launch(
            design.values, labels.contiguous(), weights.contiguous(), cells.contiguous(), row_weights
        )
    return loss.div_(len(labels)), gradient.div_(len(labels))


def margins(design: Design, labels: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    if not _has_kernel(design, len(labels), weights):
        return torch_impl.margins(design, labels, weights, cells)
    with on_device_of(weights):
        passes = _first_pass(design.values, labels.contiguous(), weights.contiguous(), cells.contiguous(), True)
        return _joined([own for own, _ in passes])


def doubt_moments(design: Design, row_weights: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    # Squares overflow fp16.
    if not (_has_kernel(design, row_weights.shape[1], weights) and design.values.dtype == torch.float32):
        return torch_impl.doubt_moments(design, row_weights, weights, cells)
    with on_device_of(weights):
        passes = _first_pass(
            design.values, cells.new_zeros(row_weights.shape[1]), weights.contiguous(), cells.contiguous()
        )
        return _joined([_second_pass(shared, row_weights.contiguous(), powers=2) for _, shared in passes])


def _has_kernel(design: Design, rows: int, weights: Tensor) -> bool:
    features = design.values
    if not features[0].is_contiguous() or features.shape[1:] != (rows, weights.shape[2] - 1):
        raise ValueError("each cell's features must be contiguous, and fit the labels and the weights")
    is_typical = features.dtype in (torch.float16, torch.float32) and weights.dtype == torch.float32
    return is_typical and has_triton_products(features.device)


def _fits_one_pass(features: Tensor, weights: Tensor) -> bool:
    """Whether a cell's whole gradient fits in one program's registers."""
    return features.dtype == torch.float16 and features.shape[2] <= _MAX_WIDTH and weights.shape[1] <= _MAX_CLASSES


def blocks_for(gradient_size: int) -> Blocks:
    return Blocks(rows=64, warps=8 if gradient_size > 4096 else 4, stages=3)


def _in_one_pass(
    features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor, row_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The loss and the gradient, summed over the rows."""
    (count, classes, _), (_, rows, width) = weights.shape, features.shape
    block_width, block_classes = block_for(width, _MAX_WIDTH), block_for(classes, _MAX_CLASSES)
    blocks = blocks_for(block_width * block_classes)
    splits, split_size = split_rows(rows, count, blocks.rows, min_rows=512, max_rows=8192)
    losses, gradients = weights.new_empty(count, splits), weights.new_empty(count, splits, classes, width + 1)
    _one_pass[(count, splits)](
        features=features,
        cell_stride=features.stride(0),
        cells=cells,
        labels=labels,
        row_weights=row_weights,
        weights=weights,
        losses=losses,
        gradients=gradients,
        rows=rows,
        split_size=split_size,
        WIDTH=width,
        classes=classes,
        BLOCK_ROWS=blocks.rows,
        BLOCK_WIDTH=block_width,
        BLOCK_CLASSES=block_classes,
        num_warps=blocks.warps,
        num_stages=blocks.stages,
        enable_fp_fusion=True,
    )
    return losses.sum(1, dtype=torch.float64), gradients.sum(1)


@triton.jit(do_not_specialize=["cells", "labels", "row_weights", "rows", "split_size", "classes"])
def _one_pass(
    features: tl.tensor,
    cell_stride: tl.tensor,
    cells: tl.tensor,
    labels: tl.tensor,
    row_weights: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    gradients: tl.tensor,
    rows: tl.tensor,
    split_size: tl.tensor,
    classes: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    slot, split = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cell = tl.load(cells + slot)
    features += cell * cell_stride
    weights += slot * classes * (WIDTH + 1)
    d, c = tl.arange(0, BLOCK_WIDTH), tl.arange(0, BLOCK_CLASSES)
    inside = (d < WIDTH)[:, None] & (c < classes)[None, :]
    slopes = tl.load(weights + c[None, :] * (WIDTH + 1) + d[:, None], inside, 0.0)
    high = slopes.to(tl.float16)
    low = (slopes - high.to(tl.float32)).to(tl.float16)
    intercepts = _load_intercepts(weights, c, classes, WIDTH)
    loss = tl.zeros((BLOCK_ROWS,), tl.float32)
    gradient = tl.zeros((BLOCK_WIDTH, BLOCK_CLASSES), tl.float32)
    # Summing over rows once, at the end, is cheaper, where the registers allow it.
    SUM_LATER: tl.constexpr = BLOCK_CLASSES <= 32
    residual_sums = tl.zeros((BLOCK_ROWS if SUM_LATER else 1, BLOCK_CLASSES), tl.float32)

    stop = tl.where(cell < 0, 0, tl.minimum((split + 1) * split_size, rows))
    for start in range(split * split_size, stop, BLOCK_ROWS):
        n = start + tl.arange(0, BLOCK_ROWS)
        x = load_rows(features, n, stop, d, WIDTH)  # [rows, width]
        truth = tl.load(labels + n, n < stop, -1).to(tl.int32)[:, None] == c[None, :]
        logits = _add_logits(tl.zeros(truth.shape, tl.float32), x, high, low) + intercepts  # [rows, classes]
        logits -= tl.max(logits, 1)[:, None]
        odds = tl.exp(logits)
        totals = tl.sum(odds, 1)
        surprise = tl.where(n < stop, tl.log(totals) - tl.sum(tl.where(truth, logits, 0.0), 1), 0.0)
        loss += surprise if row_weights is None else surprise * tl.load(row_weights + n, n < stop, 0.0)
        residuals = odds * tl.where(n < stop, 1.0 / totals, 0.0)[:, None] - truth.to(tl.float32)
        residuals = _weigh(residuals, row_weights, n, stop)
        residual_sums += residuals if SUM_LATER else tl.sum(residuals, 0, keep_dims=True)
        gradient = _add_gradient(gradient, x, residuals)

    out = slot * tl.num_programs(1) + split
    tl.store(losses + out, tl.sum(loss))
    # The same numbers, but the compiler cannot tell, and so keeps no offsets in registers throughout the loop.
    c += tl.minimum(stop, 0)
    gradients += out * classes * (WIDTH + 1)
    _store_slopes(gradients, gradient, d, c, classes, WIDTH + 1, WIDTH)
    tl.store(gradients + c * (WIDTH + 1) + WIDTH, tl.sum(residual_sums, 0), c < classes)


def _in_two_passes(
    features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor, row_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Summed over the rows."""
    losses, gradients = [], []
    for own, shared in _first_pass(features, labels, weights, cells):
        losses.append((own if row_weights is None else own.mul_(row_weights)).sum(1, dtype=torch.float64))
        gradients.append(_second_pass(shared, row_weights, powers=1))
    return _joined(losses), _joined(gradients)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _first_pass(
    features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor, wants_margins: bool = False
) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """For each group of cells: every row's loss or margin, and the arguments that the second pass shares."""
    classes, (_, rows, width) = weights.shape[1], features.shape
    # An fp32 product takes three tensor-core products, and their registers.
    half = features.dtype == torch.float16
    block_classes, padded = block_for(classes, 64 if half else 32), triton.cdiv(classes, 4) * 4
    # Tall tiles, because every program reads all of its cell's weights; a loop over classes needs the registers.
    block_rows = (64 if half else 32) * (2 if classes <= block_classes else 1)
    step = max(_MAX_LOGITS_AT_ONCE // (rows * padded), 1)
    for own_weights, own_cells in zip(weights.split(step), cells.split(step), strict=True):
        count, slopes = len(own_cells), own_weights[..., :-1]
        high = slopes.to(features.dtype, copy=True, memory_format=torch.contiguous_format)
        low = torch.sub(slopes, high, out=torch.empty_like(high)) if half else high
        per_row = weights.new_empty(count, rows)
        shared = {
            "features": features,
            "cell_stride": features.stride(0),
            "cells": own_cells,
            "labels": labels,
            "logits": weights.new_empty(count, rows, padded),
            "normalisers": weights.new_empty(count, rows),
            "rows": rows,
            "classes": classes,
            "WIDTH": width,
            "BLOCK_WIDTH": block_for(width, 64 if half or classes <= block_classes else 32),
            "BLOCK_CLASSES": block_classes,
            "num_warps": 4,
            "num_stages": 2,
            "enable_fp_fusion": True,
        }
        _logits[(count * triton.cdiv(rows, block_rows),)](
            weights=own_weights,
            high=high,
            low=low,
            per_row=per_row,
            wants_margins=int(wants_margins),
            ONE_TILE=classes <= block_classes,
            BLOCK_ROWS=block_rows,
            **shared,
        )
        yield per_row, shared


def _second_pass(shared: dict[str, Any], row_weights: Tensor | None, powers: int) -> Tensor:
    """The sums of one power of the features by the residuals, or of two by the doubts; then the sum of those."""
    logits, width, classes = shared["logits"], shared["WIDTH"], shared["classes"]
    block_rows = 64 if shared["features"].dtype == torch.float16 else 32
    tiles = powers * triton.cdiv(width, shared["BLOCK_WIDTH"]) * triton.cdiv(classes, shared["BLOCK_CLASSES"])
    splits, split_size = split_rows(shared["rows"], len(logits) * tiles, block_rows, 512, max(8192, 32 * classes))
    sums = logits.new_empty(len(logits), splits, classes, powers * width + 1)
    _gradient[(len(logits) * tiles, splits)](
        row_weights=row_weights, sums=sums, split_size=split_size, POWERS=powers, BLOCK_ROWS=block_rows, **shared
    )
    return sums.sum(1)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _logits(
    features: tl.tensor,
    cell_stride: tl.tensor,
    cells: tl.tensor,
    labels: tl.tensor,
    weights: tl.tensor,
    high: tl.tensor,
    low: tl.tensor,
    logits: tl.tensor,
    normalisers: tl.tensor,
    per_row: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    wants_margins: tl.tensor,
    WIDTH: tl.constexpr,
    ONE_TILE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """For one tile of one cell's rows: the logits, their running log-sum-exp, and the losses or the margins."""
    row_tiles, padded = tl.cdiv(rows, BLOCK_ROWS), tl.cdiv(classes, _ALIGNMENT) * _ALIGNMENT
    slot = (tl.program_id(0) // row_tiles).to(tl.int64)
    cell = tl.load(cells + slot)
    if cell < 0:
        return
    n = tl.program_id(0) % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    features += cell * cell_stride
    weights += slot * classes * (WIDTH + 1)
    label = tl.load(labels + n, n < rows, -1).to(tl.int32)
    true_logit = tl.full((BLOCK_ROWS,), -3e38, tl.float32)  # finite, so that the first difference is no NaN
    best_other, totals = true_logit, tl.zeros_like(true_logit)

    for first_class in range(0, 1 if ONE_TILE else classes, BLOCK_CLASSES):
        c = first_class + tl.arange(0, BLOCK_CLASSES)
        tile = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.float32)
        for first_feature in range(0, WIDTH, BLOCK_WIDTH):
            d = first_feature + tl.arange(0, BLOCK_WIDTH)
            x = load_rows(features, n, rows, d, WIDTH)  # [rows, width]
            first_term = load_rows(high + slot * classes * WIDTH, c, classes, d, WIDTH)  # [classes, width]
            second_term = load_rows(low + slot * classes * WIDTH, c, classes, d, WIDTH)
            tile = _add_logits(tile, x, tl.trans(first_term), tl.trans(second_term))
        tile += _load_intercepts(weights, c, classes, WIDTH)
        inside, truth = (n < rows)[:, None] & (c < padded)[None, :], label[:, None] == c[None, :]
        tl.store(logits + (slot * rows + n)[:, None] * padded + c[None, :], tile, inside)
        earlier_top = tl.maximum(true_logit, best_other)
        true_logit = tl.maximum(true_logit, tl.max(tl.where(truth, tile, float("-inf")), 1))
        best_other = tl.maximum(best_other, tl.max(tl.where(truth, float("-inf"), tile), 1))
        top = tl.maximum(true_logit, best_other)
        totals = totals * tl.exp(earlier_top - top) + tl.sum(tl.exp(tile - top[:, None]), 1)

    top = tl.maximum(true_logit, best_other)
    tl.store(normalisers + slot * rows + n, top + tl.log(totals), n < rows)
    result = tl.where(wants_margins != 0, true_logit - best_other, top - true_logit + tl.log(totals))
    tl.store(per_row + slot * rows + n, result, n < rows)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def _gradient(
    features: tl.tensor,
    cell_stride: tl.tensor,
    cells: tl.tensor,
    labels: tl.tensor,
    row_weights: tl.tensor,
    logits: tl.tensor,
    normalisers: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    split_size: tl.tensor,
    WIDTH: tl.constexpr,
    POWERS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """One tile of one cell's sums for one power of the features, over one split of the rows."""
    WIDTH_TILES: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    class_tiles, padded = tl.cdiv(classes, BLOCK_CLASSES), tl.cdiv(classes, _ALIGNMENT) * _ALIGNMENT
    program, power, split = tl.program_id(0) // POWERS, tl.program_id(0) % POWERS, tl.program_id(1)
    slot = (program // (WIDTH_TILES * class_tiles)).to(tl.int64)
    cell = tl.load(cells + slot)
    if cell < 0:
        return
    d = program % WIDTH_TILES * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    c = program // WIDTH_TILES % class_tiles * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)
    features += cell * cell_stride
    if POWERS == 2:
        row_weights += cell * rows
    gradient = tl.zeros((BLOCK_WIDTH, BLOCK_CLASSES), tl.float32)
    residual_sums = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.float32)

    stop = tl.minimum((split + 1) * split_size, rows)
    for start in range(split * split_size, stop, BLOCK_ROWS):
        n = start + tl.arange(0, BLOCK_ROWS)
        inside = (n < stop)[:, None] & (c < padded)[None, :]
        tile = tl.load(logits + (slot * rows + n)[:, None] * padded + c[None, :], inside, float("-inf"))
        chances = tl.exp(tile - tl.load(normalisers + slot * rows + n, n < stop, 0.0)[:, None])  # [rows, classes]
        x = load_rows(features, n, stop, d, WIDTH)
        if POWERS == 2:
            residuals, x = chances * (1 - chances), tl.where(power == 1, x * x, x)
        else:
            residuals = chances - (tl.load(labels + n, n < stop, -1).to(tl.int32)[:, None] == c[None, :]).to(tl.float32)
        residuals = _weigh(residuals, row_weights, n, stop)
        residual_sums += residuals
        gradient = _add_gradient(gradient, x, residuals)

    COLUMNS: tl.constexpr = POWERS * WIDTH + 1
    out = sums + (slot * tl.num_programs(1) + split) * classes * COLUMNS
    _store_slopes(out + power * WIDTH, gradient, d, c, classes, COLUMNS, WIDTH)
    if (tl.min(d) == 0) & (power == 0):
        tl.store(out + c * COLUMNS + COLUMNS - 1, tl.sum(residual_sums, 0), c < classes)


@triton.jit
def _load_intercepts(weights: tl.tensor, c: tl.tensor, classes: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[1, classes]; padding classes get no probability."""
    return tl.load(weights + c * (WIDTH + 1) + WIDTH, c < classes, float("-inf"))[None, :]


@triton.jit
def _add_logits(logits: tl.tensor, x: tl.tensor, high: tl.tensor, low: tl.tensor) -> tl.tensor:
    """fp16 slopes come as two terms, [width, classes]: rounded to one, the loss would move in steps."""
    if x.dtype == tl.float16:
        logits = tl.dot(x, high, tl.dot(x, low, logits))
    else:
        logits = tl.dot(x, high, logits, input_precision="tf32x3")
    return logits


@triton.jit
def _weigh(values: tl.tensor, row_weights: tl.tensor, n: tl.tensor, stop: tl.tensor) -> tl.tensor:
    """`values` is [rows, classes], and `row_weights` may be None."""
    if row_weights is not None:
        values *= tl.load(row_weights + n, n < stop, 0.0)[:, None]
    return values


@triton.jit
def _add_gradient(gradient: tl.tensor, x: tl.tensor, residuals: tl.tensor) -> tl.tensor:
    """[width, classes], scaled up until `_store_slopes`."""
    return tl.dot(tl.trans(x), (residuals * _RESIDUAL_SCALE).to(x.dtype), gradient, input_precision="tf32x3")


@triton.jit
def _store_slopes(
    out: tl.tensor,
    gradient: tl.tensor,
    d: tl.tensor,
    c: tl.tensor,
    classes: tl.tensor,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`out` is [classes, columns]."""
    inside = (d < WIDTH)[:, None] & (c < classes)[None, :]
    tl.store(out + c[None, :] * COLUMNS + d[:, None], gradient / _RESIDUAL_SCALE, inside)
