import torch
from torch import Tensor

from lingprobe_kernels.ridge import reference

# One eigendecomposition serves every penalty, and costs about this many Cholesky factorisations.
_BREAK_EVEN_PENALTIES = 6
_NARROWEST_TRIDIAGONAL = 192


def ridge_solve(gram: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    if penalties.shape[1] < _BREAK_EVEN_PENALTIES:
        return reference.ridge_solve(gram, cross, penalties)
    if gram.is_cpu and gram.shape[1] >= _NARROWEST_TRIDIAGONAL:
        return torch.stack([_through_tridiagonal(*cell) for cell in zip(gram, cross, penalties, strict=True)])
    spectrum, basis = torch.linalg.eigh(gram)
    shifted = spectrum[:, :, None] + penalties[:, None]  # [cells, width, p]
    scaled = (basis.mT @ cross)[:, :, None] / shifted.masked_fill(shifted <= 0, torch.nan)[..., None]
    return (basis @ scaled.flatten(2)).view_as(scaled).transpose(1, 2)


def _through_tridiagonal(gram: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    """The first quarter of an eigendecomposition's work is enough: a tridiagonal system is solved in linear time."""
    from scipy.linalg import lapack

    packed, diagonal, beside, factors, _ = lapack.dsytrd(gram.numpy().T, lower=1, lwork=64 * len(gram))
    reflections = torch.from_numpy(packed)[1:, :-1], torch.from_numpy(factors)

    def turned(columns: Tensor, inverse: bool) -> Tensor:
        return torch.cat([columns[:1], torch.ormqr(*reflections, columns[1:], transpose=inverse)])

    sides = turned(cross, inverse=True).numpy()
    solutions = (lapack.dptsv(diagonal + penalty, beside, sides)[2:] for penalty in penalties.tolist())
    columns = torch.cat([torch.from_numpy(found) * (torch.nan if failed else 1) for found, failed in solutions], dim=1)
    return turned(columns, inverse=False).unflatten(1, (len(penalties), -1)).transpose(0, 1)
