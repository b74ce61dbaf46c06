"""Any width and any number of classes: logits in one pass, and sums over the rows, tile by tile, in a second."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.launching import block_for, load_rows, split_rows
from lingprobe_kernels.softmax_xent.tiles import add_gradient, add_logits, load_intercepts, store_slopes, weigh

_MOST_LOGITS_AT_ONCE = 2**26
# Rows of logits that start at multiples of 16 bytes are read in wide loads, straight into shared memory.
_ALIGNMENT = tl.constexpr(4)
_UNSPECIALISED = ["cells", "labels", "row_weights", "weights", "rows", "classes", "split_size", "wants_margins"]


def loss_and_gradient(
    features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor, row_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Summed over the rows."""
    losses, gradients = [], []
    for own, shared in _first_pass(features, labels, weights, cells):
        losses.append((own if row_weights is None else own.mul_(row_weights)).sum(1, dtype=torch.float64))
        gradients.append(_second_pass(shared, row_weights, powers=1))
    return _joined(losses), _joined(gradients)


def margins(features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    return _joined([own for own, _ in _first_pass(features, labels, weights, cells, wants_margins=True)])


def doubt_moments(features: Tensor, row_weights: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    passes = _first_pass(features, cells.new_zeros(features.shape[1]), weights, cells)
    return _joined([_second_pass(shared, row_weights, powers=2) for _, shared in passes])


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
    step = max(_MOST_LOGITS_AT_ONCE // (rows * padded), 1)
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
            tile = add_logits(tile, x, tl.trans(first_term), tl.trans(second_term))
        tile += load_intercepts(weights, c, classes, WIDTH)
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
        residuals = weigh(residuals, row_weights, n, stop)
        residual_sums += residuals
        gradient = add_gradient(gradient, x, residuals)

    COLUMNS: tl.constexpr = POWERS * WIDTH + 1
    out = sums + (slot * tl.num_programs(1) + split) * classes * COLUMNS
    store_slopes(out + power * WIDTH, gradient, d, c, classes, COLUMNS, WIDTH)
    if (tl.min(d) == 0) & (power == 0):
        tl.store(out + c * COLUMNS + COLUMNS - 1, tl.sum(residual_sums, 0), c < classes)
