"""Moments in panels that stay in cache, and the cheapest factorisation for the number of penalties."""

import torch
from torch import Tensor

from lingprobe_kernels.design.reference import centred_pieces
from lingprobe_kernels.matmul import batched_product
from lingprobe_kernels.memory import allocate, piece_size

# Long enough for an efficient product, short enough for accurate fp32 sums.
_ROWS_PER_PRODUCT = 1024
_PANEL = 256  # features whose products with all earlier ones are taken at once; the rest are mirror images
# One eigendecomposition serves every penalty, and costs about this many Cholesky factorisations.
_BREAK_EVEN_PENALTIES = 6
_MIN_TRIDIAGONAL_WIDTH = 192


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


def ridge_solve(gram: Tensor, cross: Tensor, penalties: Tensor) -> Tensor:
    if penalties.shape[1] < _BREAK_EVEN_PENALTIES:
        return _by_cholesky(gram, cross, penalties)
    if gram.is_cpu and gram.shape[1] >= _MIN_TRIDIAGONAL_WIDTH:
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
