import torch
from torch import Tensor

from lingprobe_kernels.ridge import reference

# One eigendecomposition serves every penalty, and costs about this many Cholesky factorisations.
_BREAK_EVEN_PENALTIES = 6


def ridge_solve(gram: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    if penalties.shape[1] < _BREAK_EVEN_PENALTIES:
        return reference.ridge_solve(gram, cross, penalties)
    spectrum, basis = torch.linalg.eigh(gram)
    shifted = spectrum[:, :, None] + penalties[:, None]  # [cells, width, p]
    scaled = (basis.mT @ cross)[:, :, None] / shifted.masked_fill(shifted <= 0, torch.nan)[..., None]
    return (basis @ scaled.flatten(2)).view_as(scaled).transpose(1, 2)
