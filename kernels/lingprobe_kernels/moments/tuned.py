import torch
from torch import Tensor

from lingprobe_kernels.centring import centred_pieces
from lingprobe_kernels.matmul import batched_product
from lingprobe_kernels.memory import allocate, piece_size

# Long enough for an efficient product, short enough for accurate fp32 sums.
_ROWS_PER_PRODUCT = 1024
_PANEL = 256  # features whose products with all earlier ones are taken at once; the rest are mirror images


def moments(features: Tensor, rows: Tensor, centre: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    (cells, width), device = centre.shape, centre.device
    gram = allocate((cells, width, width), torch.float64, device).zero_()
    cross = centre.new_zeros(cells, width, targets.shape[1], dtype=torch.float64)
    depth = min(len(rows), _ROWS_PER_PRODUCT)
    step = min(max(piece_size(device) // (width * depth), 1), cells)
    buffer = allocate((step * width * depth,), centre.dtype, device)
    for first in range(0, cells, step):
        group = slice(first, first + step)
        for chosen, own_targets in zip(rows.split(depth), targets.split(depth), strict=True):
            turned = buffer[: centre[group].numel() * len(chosen)].view(-1, width, len(chosen))
            for part, piece in centred_pieces(features[:, group], chosen, centre[group]):
                turned[..., part] = piece.permute(1, 2, 0)
            for start in range(0, width, _PANEL):
                end = start + _PANEL
                gram[group, start:end, :end] += batched_product(turned[:, start:end], turned[:, :end].mT)
            cross[group] += turned @ own_targets
    for start in range(_PANEL, width, _PANEL):
        gram[:, :start, start : start + _PANEL] = gram[:, start : start + _PANEL, :start].mT
    return gram, cross
