"""Logits, softmax, loss and gradient in one read of the features. Logits never reach memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lingprobe_kernels.launching import Blocks, block_for, load_rows, split_rows
from lingprobe_kernels.softmax_xent.tiles import add_gradient, add_logits, load_intercepts, store_slopes, weigh

_WIDEST, _MOST_CLASSES = 128, 64


def fits_one_pass(features: Tensor, weights: Tensor) -> bool:
    """Whether a cell's whole gradient fits in one program's registers."""
    return features.dtype == torch.float16 and features.shape[2] <= _WIDEST and weights.shape[1] <= _MOST_CLASSES


def blocks_for(gradient_size: int) -> Blocks:
    return Blocks(rows=64, warps=8 if gradient_size > 4096 else 4, stages=3)


def one_pass(
    features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor, row_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The loss and the gradient, summed over the rows."""
    (count, classes, _), (_, rows, width) = weights.shape, features.shape
    block_width, block_classes = block_for(width, _WIDEST), block_for(classes, _MOST_CLASSES)
    blocks = blocks_for(block_width * block_classes)
    splits, split_size = split_rows(rows, count, blocks.rows, fewest=512, most=8192)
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
    intercepts = load_intercepts(weights, c, classes, WIDTH)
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
        logits = add_logits(tl.zeros(truth.shape, tl.float32), x, high, low) + intercepts  # [rows, classes]
        logits -= tl.max(logits, 1)[:, None]
        odds = tl.exp(logits)
        totals = tl.sum(odds, 1)
        surprise = tl.where(n < stop, tl.log(totals) - tl.sum(tl.where(truth, logits, 0.0), 1), 0.0)
        loss += surprise if row_weights is None else surprise * tl.load(row_weights + n, n < stop, 0.0)
        residuals = odds * tl.where(n < stop, 1.0 / totals, 0.0)[:, None] - truth.to(tl.float32)
        residuals = weigh(residuals, row_weights, n, stop)
        residual_sums += residuals if SUM_LATER else tl.sum(residuals, 0, keep_dims=True)
        gradient = add_gradient(gradient, x, residuals)

    out = slot * tl.num_programs(1) + split
    tl.store(losses + out, tl.sum(loss))
    # The same numbers, but the compiler cannot tell, and so keeps no offsets in registers throughout the loop.
    c += tl.minimum(stop, 0)
    gradients += out * classes * (WIDTH + 1)
    store_slopes(gradients, gradient, d, c, classes, WIDTH + 1, WIDTH)
    tl.store(gradients + c * (WIDTH + 1) + WIDTH, tl.sum(residual_sums, 0), c < classes)
