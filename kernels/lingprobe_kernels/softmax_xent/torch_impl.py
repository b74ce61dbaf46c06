"""Piece by piece, so that the second product finds its rows in cache; classes on the slow axis."""

from collections.abc import Iterator

import torch
from torch import Tensor

from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.matmul import batched_product
from lingprobe_kernels.memory import piece_size

# Smaller probabilities would add nothing but slow, subnormal arithmetic.
_MIN_LOG_ODDS = -60.0


def softmax_xent(
    design: Design, labels: Tensor, weights: Tensor, cells: Tensor, row_weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    loss, gradient = weights.new_zeros(len(cells), dtype=torch.float64), torch.zeros_like(weights)
    for group, rows, piece, logits in _logits(design, weights, cells):
        index = labels[rows].expand(len(piece), 1, -1)
        true_logits = logits.sub_(logits.amax(1, keepdim=True)).gather(1, index)
        totals = logits.clamp_min_(_MIN_LOG_ODDS).exp_().sum(1, keepdim=True)
        residuals = logits.div_(totals).scatter_add_(1, index, logits.new_full((), -1).expand_as(index))
        losses = totals.log_().sub_(true_logits)
        if row_weights is not None:
            losses *= row_weights[rows]
            residuals *= row_weights[rows]
        loss[group] += losses.sum((1, 2), dtype=torch.float64)
        gradient[group, :, :-1] += batched_product(residuals, piece)
        gradient[group, :, -1] += residuals.sum(2)
    return loss / len(labels), gradient / len(labels)


def margins(design: Design, labels: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    leads = weights.new_empty(len(cells), len(labels))
    for group, rows, piece, logits in _logits(design, weights, cells):
        index = labels[rows].expand(len(piece), 1, -1)
        leads[group, rows] = logits.gather(1, index)[:, 0] - logits.scatter_(1, index, -torch.inf).amax(1)
    return leads


def doubt_moments(design: Design, row_weights: Tensor, weights: Tensor, cells: Tensor) -> Tensor:
    sums = weights.new_zeros(*weights.shape[:2], 2 * weights.shape[2] - 1)
    for group, rows, piece, logits in _logits(design, weights, cells):
        odds = logits.sub_(logits.amax(1, keepdim=True)).clamp_min_(_MIN_LOG_ODDS).exp_()
        chances = odds.div_(odds.sum(1, keepdim=True))
        doubt = chances.addcmul_(chances, chances, value=-1).mul_(row_weights[cells[group], None, rows])
        moments = batched_product(doubt, piece), batched_product(doubt, piece.square()), doubt.sum(2, keepdim=True)
        sums[group] += torch.cat(moments, dim=2)
    return sums


def _logits(design: Design, weights: Tensor, cells: Tensor) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
    """(which of `cells`, which rows, their features, their logits as [cells, classes, rows])"""
    _, count, width = design.values.shape
    row_step = max(3 * piece_size(cells.device) // (width + weights.shape[1]), 1)
    cell_step = max(row_step // count, 1)
    for first in range(0, len(cells), cell_step):
        group = slice(first, first + cell_step)
        # Reading a lone cell's index spares its copy, but would make the host wait for a GPU.
        own = (
            slice(int(cells[first]), int(cells[first]) + 1 or None) if cell_step == 1 and cells.is_cpu else cells[group]
        )
        slopes, intercepts = weights[group, :, :-1].contiguous(), weights[group, :, -1:]
        for start in range(0, count, row_step):
            rows = slice(start, start + row_step)
            piece = design[own, rows].floats()
            yield group, rows, piece, batched_product(slopes, piece.mT).add_(intercepts)
