"""Every cell's second moments, and its ridge system for every penalty."""

import torch
from torch import Tensor


def moments(features: Tensor, rows: Tensor, centre: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """XᵀX and XᵀY for each cell, where X = features[rows, cell] - centre[cell].

    features: [all rows, cells, width], any float dtype and strides
    rows:     [n], int64
    centre:   [cells, width]; its dtype, fp32 or fp64, is the least precision to compute in
    targets:  [n, k], in the dtype of `centre`; a column of ones gives the sums of X
    returns   [cells, width, width] and [cells, width, k], fp64
    """
    centred = features[rows].double() - centre
    gram = torch.einsum("nbi,nbj->bij", centred, centred)
    return gram, torch.einsum("nbi,nk->bik", centred, targets.double())


def ridge_solve(gram: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    """(gram + penalty · I)⁻¹ cross, for each cell and each of its penalties. All fp64.

    gram:      [cells, width, width], symmetric
    cross:     [cells, width, k]
    penalties: [cells, p]
    returns    [cells, p, width, k]; NaN where the system is not positive definite
    """
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    factor, failed = torch.linalg.cholesky_ex(gram[:, None] + penalties[..., None, None] * identity)
    return torch.cholesky_solve(cross[:, None], factor).masked_fill(failed[..., None, None] > 0, torch.nan)
