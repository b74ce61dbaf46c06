"""Features with their strong correlations taken out, on which gradient descent needs few steps."""

import torch
from torch import Tensor

from lingprobe.solvers.features import Features
from lingprobe_kernels import batched_product

_SAMPLE_ROWS = 8192
# Added to the correlations' eigenvalues, so that weak directions learn slowly. A wide cell has more to overfit with.
_SHRINKAGE_PER_FEATURE, _MOST_SHRINKAGE = 1 / 256, 3.0


def whiten(features: Features, design: Tensor) -> Tensor:
    """Fill `design`, [cells, rows, width], and return the matrices that the features were multiplied by.

    The result is not centred, since a depth probe measures from the origin. The mean is only scaled down.
    """
    sample, centre = features.take(slice(None, None, -(-len(features.rows) // _SAMPLE_ROWS))), features.centre()
    gram = centre.new_zeros(features.cells, features.width, features.width, dtype=torch.float64)
    shift = torch.zeros_like(gram[..., :1])
    for _, piece in sample.centred(centre):
        by_cell = piece.transpose(0, 1).contiguous()
        gram += batched_product(by_cell.mT.contiguous(), by_cell) / len(sample.rows)
        shift += piece.sum(0)[..., None] / len(sample.rows)
    covariance = gram - shift @ shift.mT
    scale = sample.inverse_deviation(covariance.diagonal(dim1=1, dim2=2))[..., None]
    mean = (centre[..., None] + shift) * scale
    spread, axes = torch.linalg.eigh(covariance * scale * scale.mT + mean @ mean.mT)
    shrinkage = min(features.width * _SHRINKAGE_PER_FEATURE, _MOST_SHRINKAGE)
    exact = (axes * (spread[:, None].clamp_min(0) + shrinkage).rsqrt()) @ axes.mT
    # The centre goes round the product, which may have too few bits for it.
    rounded, offset = exact.to(design.dtype), (centre[:, None] * scale.mT @ exact).to(design.dtype)
    for rows, piece in features.centred(centre):
        standardised = piece.mul_(scale[..., 0].to(piece)).transpose(0, 1).to(design.dtype).contiguous()
        torch.add(batched_product(standardised, rounded), offset, out=design[:, rows])
    features.require_finite(design[..., 0].float().sum())
    return (scale * exact).to(centre.dtype)
