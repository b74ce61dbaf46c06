"""Any width and any number of classes: logits in one pass, the gradient tile by tile in a second."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.launching import block_for, load_rows, split_rows
from lingprobe_kernels.softmax_xent.tiles import (
    add_gradient,
    add_logits,
    load_intercepts,
    store_gradient,
)

_MOST_LOGITS_AT_ONCE = 2**26


def two_pass(features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """The loss and the gradient, summed over the rows."""
    step = max(_MOST_LOGITS_AT_ONCE // (len(labels) * weights.shape[1]), 1)
    groups = zip(weights.split(step), cells.split(step), strict=True)
    losses, gradients = zip(*(_launch(features, labels, *group) for group in groups), strict=True)
    return torch.cat(losses), torch.cat(gradients)


def _launch(features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    (count, classes, _), (_, rows, width) = weights.shape, features.shape
    # An fp32 product takes three tensor-core products, and their registers.
    half = features.dtype == torch.float16
    block_rows, block_width = 64 if half else 32, block_for(width, 64)
    block_classes = block_for(classes, 64 if half else 32)
    # Rows that start at multiples of 16 bytes are read in wide loads, straight into shared memory.
    padded = triton.cdiv(classes, 4) * 4
    high = weights[..., :-1].to(features.dtype).contiguous()
    low = (weights[..., :-1] - high).to(features.dtype) if half else high
    logits = weights.new_empty(count, rows, padded)
    normalisers, losses = weights.new_empty(count, rows), weights.new_empty(count, rows)
    shared = {
        "features": features,
        "cell_stride": features.stride(0),
        "cells": cells,
        "labels": labels,
        "logits": logits,
        "normalisers": normalisers,
        "rows": rows,
        "WIDTH": width,
        "CLASSES": classes,
        "PADDED": padded,
        "BLOCK_WIDTH": block_width,
        "BLOCK_CLASSES": block_classes,
        "num_warps": 4,
        "num_stages": 2,
        "enable_fp_fusion": True,
    }
    # Tall tiles, because every program reads all of its cell's weights; a loop over classes needs the registers.
    tall = 2 * block_rows if classes <= block_classes else block_rows
    slopes = {"weights": weights, "high": high, "low": low.contiguous()}
    _logits[(count * triton.cdiv(rows, tall),)](losses=losses, BLOCK_ROWS=tall, **slopes, **shared)
    programs = count * triton.cdiv(width, block_width) * triton.cdiv(classes, block_classes)
    splits, split_size = split_rows(rows, programs, block_rows, fewest=512, most=max(8192, 32 * classes))
    gradients = weights.new_empty(count, splits, classes, width + 1)
    _gradient[(programs, splits)](gradients=gradients, split_size=split_size, BLOCK_ROWS=block_rows, **shared)
    return losses.sum(1, dtype=torch.float64), gradients.sum(1)


@triton.jit(do_not_specialize=["rows"])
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
    losses: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    CLASSES: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """For one tile of one cell's rows: the logits, their running log-sum-exp, and the losses."""
    row_tiles = tl.cdiv(rows, BLOCK_ROWS)
    slot = (tl.program_id(0) // row_tiles).to(tl.int64)
    n = tl.program_id(0) % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    features += tl.load(cells + slot) * cell_stride
    weights += slot * CLASSES * (WIDTH + 1)
    label = tl.load(labels + n, n < rows, -1).to(tl.int32)
    top = tl.full((BLOCK_ROWS,), float("-inf"), tl.float32)
    totals, true_logit = tl.zeros_like(top), tl.zeros_like(top)

    for first_class in range(0, CLASSES, BLOCK_CLASSES):
        c = first_class + tl.arange(0, BLOCK_CLASSES)
        tile = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.float32)
        for first_feature in range(0, WIDTH, BLOCK_WIDTH):
            d = first_feature + tl.arange(0, BLOCK_WIDTH)
            x = load_rows(features, n, rows, d, WIDTH)  # [rows, width]
            first_term = load_rows(high + slot * CLASSES * WIDTH, c, CLASSES, d, WIDTH)  # [classes, width]
            second_term = load_rows(low + slot * CLASSES * WIDTH, c, CLASSES, d, WIDTH)
            tile = add_logits(tile, x, tl.trans(first_term), tl.trans(second_term))
        tile += load_intercepts(weights, c, CLASSES, WIDTH)
        inside = (n < rows)[:, None] & (c < PADDED)[None, :]
        tl.store(logits + (slot * rows + n)[:, None] * PADDED + c[None, :], tile, inside)
        true_logit += tl.sum(tl.where(label[:, None] == c[None, :], tile, 0.0), 1)
        new_top = tl.maximum(top, tl.max(tile, 1))
        totals = totals * tl.exp(top - new_top) + tl.sum(tl.exp(tile - new_top[:, None]), 1)
        top = new_top

    tl.store(normalisers + slot * rows + n, top + tl.log(totals), n < rows)
    tl.store(losses + slot * rows + n, top - true_logit + tl.log(totals), n < rows)


@triton.jit(do_not_specialize=["rows", "split_size"])
def _gradient(
    features: tl.tensor,
    cell_stride: tl.tensor,
    cells: tl.tensor,
    labels: tl.tensor,
    logits: tl.tensor,
    normalisers: tl.tensor,
    gradients: tl.tensor,
    rows: tl.tensor,
    split_size: tl.tensor,
    WIDTH: tl.constexpr,
    CLASSES: tl.constexpr,
    PADDED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
) -> None:
    """One tile of one cell's gradient, over one split of the rows."""
    WIDTH_TILES: tl.constexpr = (WIDTH + BLOCK_WIDTH - 1) // BLOCK_WIDTH
    CLASS_TILES: tl.constexpr = (CLASSES + BLOCK_CLASSES - 1) // BLOCK_CLASSES
    program, split = tl.program_id(0), tl.program_id(1)
    slot = (program // (WIDTH_TILES * CLASS_TILES)).to(tl.int64)
    d = program % WIDTH_TILES * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    c = program // WIDTH_TILES % CLASS_TILES * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)
    features += tl.load(cells + slot) * cell_stride
    gradient = tl.zeros((BLOCK_WIDTH, BLOCK_CLASSES), tl.float32)
    residual_sums = tl.zeros((BLOCK_ROWS, BLOCK_CLASSES), tl.float32)

    stop = tl.minimum((split + 1) * split_size, rows)
    for start in range(split * split_size, stop, BLOCK_ROWS):
        n = start + tl.arange(0, BLOCK_ROWS)
        inside = (n < stop)[:, None] & (c < PADDED)[None, :]
        tile = tl.load(logits + (slot * rows + n)[:, None] * PADDED + c[None, :], inside, float("-inf"))
        truth = tl.load(labels + n, n < stop, -1).to(tl.int32)[:, None] == c[None, :]
        normaliser = tl.load(normalisers + slot * rows + n, n < stop, 0.0)
        residuals = tl.exp(tile - normaliser[:, None]) - truth.to(tl.float32)  # [rows, classes]
        residual_sums += residuals
        gradient = add_gradient(gradient, load_rows(features, n, stop, d, WIDTH), residuals)

    out = gradients + (slot * tl.num_programs(1) + split) * CLASSES * (WIDTH + 1)
    store_gradient(out, gradient, residual_sums, d, c, CLASSES, WIDTH)
