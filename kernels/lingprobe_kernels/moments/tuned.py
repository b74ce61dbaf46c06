import torch
from torch import Tensor

from lingprobe_kernels.centring import centred_pieces
from lingprobe_kernels.matmul import batched_product
from lingprobe_kernels.memory import piece_size

# Long enough for an efficient product, short enough for accurate fp32 sums.
_ROWS_PER_PRODUCT = 4096


def moments(features: Tensor, rows: Tensor, centre: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    cells, width = centre.shape
    gram = centre.new_zeros(cells, width, width, dtype=torch.float64)
    cross = centre.new_zeros(cells, targets.shape[1], width, dtype=torch.float64)
    step = max(piece_size(features.device) // (width * min(len(rows), _ROWS_PER_PRODUCT)), 1)
    for first in range(0, cells, step):
        group = slice(first, first + step)
        for part, piece in centred_pieces(features[:, group], rows, centre[group], _ROWS_PER_PRODUCT):
            by_cell = piece.transpose(0, 1).contiguous()
            gram[group] += batched_product(by_cell.mT.contiguous(), by_cell)
            cross[group] += (targets[part].T @ piece.flatten(1)).unflatten(1, (-1, width)).transpose(0, 1)
    return gram, cross.mT
