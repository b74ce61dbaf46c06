import torch
from torch import Tensor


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
