import torch
from torch import Tensor

from lingprobe_kernels.matmul import batched_product
from lingprobe_kernels.memory import piece_size

# Smaller probabilities would add nothing but slow, subnormal arithmetic.
_LOWEST_LOG_ODDS = -60.0


def softmax_xent(features: Tensor, labels: Tensor, weights: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Piece by piece, so that the second product finds its rows in cache; classes on the slow axis."""
    _, rows, width = features.shape
    fitting_rows = max(3 * piece_size(features.device) // (width + weights.shape[1]), 1)
    cell_step = max(fitting_rows // rows, 1)
    loss, gradient = weights.new_zeros(len(cells), dtype=torch.float64), torch.zeros_like(weights)
    for first in range(0, len(cells), cell_step):
        group = slice(first, first + cell_step)
        inputs = features[cells[group]] if cell_step > 1 else features[int(cells[first])][None]
        slopes, intercepts = weights[group, :, :-1].contiguous(), weights[group, :, -1:]
        for piece, truth in zip(inputs.split(fitting_rows, 1), labels.split(fitting_rows), strict=True):
            index = truth.expand(len(piece), 1, -1)
            logits = batched_product(slopes, piece.mT).add_(intercepts)
            true_logits = logits.sub_(logits.amax(1, keepdim=True)).gather(1, index)
            totals = logits.clamp_min_(_LOWEST_LOG_ODDS).exp_().sum(1, keepdim=True)
            residuals = logits.div_(totals).scatter_add_(1, index, logits.new_tensor(-1).expand_as(index))
            loss[group] += (totals.log_() - true_logits).sum((1, 2), dtype=torch.float64)
            gradient[group, :, :-1] += batched_product(residuals, piece)
            gradient[group, :, -1] += residuals.sum(2)
    return loss / rows, gradient / rows
