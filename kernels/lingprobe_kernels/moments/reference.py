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
