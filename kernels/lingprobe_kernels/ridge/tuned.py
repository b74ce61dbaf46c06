import torch
from torch import Tensor

# One eigendecomposition serves every penalty, and costs about this many Cholesky factorisations.
_BREAK_EVEN_PENALTIES = 6
_NARROWEST_TRIDIAGONAL = 192


def ridge_solve(gram: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    if penalties.shape[1] < _BREAK_EVEN_PENALTIES:
        return _by_cholesky(gram, cross, penalties)
    if gram.is_cpu and gram.shape[1] >= _NARROWEST_TRIDIAGONAL:
        return torch.stack([_through_tridiagonal(*cell) for cell in zip(gram, cross, penalties, strict=True)])
    spectrum, basis = torch.linalg.eigh(gram)
    shifted = spectrum[:, :, None] + penalties[:, None]  # [cells, width, p]
    scaled = (basis.mT @ cross)[:, :, None] / shifted.masked_fill(shifted <= 0, torch.nan)[..., None]
    return (basis @ scaled.flatten(2)).view_as(scaled).transpose(1, 2)


def _by_cholesky(gram: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    factor = factorised(gram[:, None].repeat(1, penalties.shape[1], 1, 1), penalties)
    return solved(factor, cross[:, None])


def factorised(matrices: Tensor, penalties: Tensor) -> Tensor:
    """The Cholesky factors of matrices + penalty · I, in the matrices' own memory. One that fails solves to NaN."""
    matrices.diagonal(dim1=-2, dim2=-1).add_(penalties[..., None])
    # They are symmetric, and LAPACK works on their transposes in place.
    out = matrices.mT, penalties.new_empty(penalties.shape, dtype=torch.int32)
    factors, failed = torch.linalg.cholesky_ex(matrices.mT, out=out)
    factors[..., 0, 0].masked_fill_(failed > 0, torch.nan)
    return factors


def solved(factors: Tensor, sides: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factors, sides.to(factors.dtype), upper=False)
    return torch.linalg.solve_triangular(factors.mT, half, upper=True).double()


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
