"""Ridge probes for every cell, from one pass over the activations."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.backend import operations_for
from lingprobe.errors import InputError
from lingprobe.solvers.features import Features
from lingprobe.solvers.grid import ProbeGrid
from lingprobe.solvers.holdout import VALIDATION_SHARE, hold_out
from lingprobe.solvers.settings import Settings
from lingprobe_kernels import Operations
from lingprobe_kernels.matmul import full_precision

_PATH = tuple(10 ** (step / 2) for step in range(-10, 5))
# What rounding does to an entry of a correlation matrix summed in fp32, and what the weights may lose by it.
_FP32_NOISE = 2e-7
_WEIGHT_ERROR = 1e-3


@dataclass(frozen=True)
class _Sums:
    """Over some rows: of x·xᵀ, of x·[y, 1]ᵀ and of [y, 1], with x measured from the cells' centres."""

    gram: Tensor
    cross: Tensor
    targets: Tensor

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(self.gram + other.gram, self.cross + other.cross, self.targets + other.targets)

    def means(self) -> tuple[Tensor, Tensor]:
        """Of the features, [cells, width, 1], and of the targets, [k]."""
        return self.cross[..., -1:] / self.targets[-1], self.targets[:-1] / self.targets[-1]

    def variances(self) -> Tensor:
        return self.gram.diagonal(dim1=1, dim2=2) / self.targets[-1] - self.means()[0][..., 0].square()

    def covariances(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        """Of the features, multiplied by `scale`, with each other and with the targets."""
        (x_mean, y_mean), count, column = self.means(), float(self.targets[-1]), scale[..., None]
        gram = torch.baddbmm(self.gram, x_mean, x_mean.mT, beta=1 / count, alpha=-1).mul_(column).mul_(column.mT)
        return gram, (self.cross[..., :-1] / count - x_mean * y_mean) * column


def fit_ridge(
    features: Features, targets: Tensor, groups: Tensor, settings: Settings, penalties: Tensor | None = None
) -> ProbeGrid:
    """`targets` is [rows, k]; rows that share a value of `groups` are held out together.

    `penalties`, one for each cell, take the place of `settings.l2`.
    """
    device = targets.device
    ops = operations_for(settings.backend, device)
    penalties = settings.fixed_penalties(features.cells, device) if penalties is None else penalties
    row_sets: tuple[Tensor, ...] = (torch.arange(len(targets), device=device),)
    if penalties is None or settings.validate:
        row_sets = hold_out(groups, VALIDATION_SHARE, settings.seed)

    def fit(cells: slice, dtype: torch.dtype) -> ProbeGrid:
        l2 = None if penalties is None else penalties[cells]
        return _fit(ops, features.select(cells), targets.double(), row_sets, l2, dtype)

    size, parts = features.group_size(_bytes_per_cell(features.width, targets.shape[1])), []
    with full_precision(device):
        for first in range(0, features.cells, size):
            grid = fit(slice(first, first + size), features.dtype)
            for cell in (~grid.converged).nonzero()[:, 0].tolist() if features.dtype != torch.float64 else ():
                grid.overwrite(cell, fit(slice(first + cell, first + cell + 1), torch.float64))
            parts.append(grid)
            settings.advance(len(grid.l2))
    grid = ProbeGrid.join(parts)
    if not grid.slopes.isfinite().all():
        raise InputError(f"l2={settings.l2} is too small for features this close to collinear; raise it")
    return grid


def _fit(
    ops: Operations,
    features: Features,
    targets: Tensor,
    row_sets: tuple[Tensor, ...],
    l2: Tensor | None,
    dtype: torch.dtype,
) -> ProbeGrid:
    """One fit with moments summed in `dtype`. Cells too ill-conditioned for it come back unconverged."""
    centre, target_centre = features.centre().to(dtype), targets.mean(0)
    unit = (targets - target_centre).abs().max().clamp_min(torch.finfo(targets.dtype).tiny)
    columns = torch.nn.functional.pad((targets - target_centre) / unit, (0, 1), value=1.0).to(dtype)
    sums = [
        _Sums(*ops.moments(features.values, features.rows[rows], centre, columns[rows]), columns[rows].double().sum(0))
        for rows in row_sets
    ]
    total = sum(sums[1:], sums[0])
    scale = features.inverse_deviation(total.variances())
    path = scale.new_tensor(_PATH).expand(features.cells, -1) if l2 is None else l2[:, None]
    l2, validation = path[:, 0], scale.new_full((features.cells,), torch.nan)
    if len(sums) > 1:
        excess, best = _held_out_excess(ops, sums[0], sums[1], scale, path).min(1)
        l2 = path.gather(1, best[:, None])[:, 0]
        validation = -excess / columns[row_sets[1], :-1].double().var(0, correction=0).sum()
    gram, cross = total.covariances(scale)
    # Solving for random noise too shows how much the system magnifies the rounding in its moments.
    noise = torch.randn(features.width, generator=torch.Generator().manual_seed(0)).to(scale) * (scale > 0)
    solved = ops.ridge_solve(gram, torch.cat([cross, noise[..., None]], dim=2), l2[:, None])[:, 0]
    error = solved[..., -1].norm(dim=1) * _FP32_NOISE * torch.finfo(dtype).eps / torch.finfo(torch.float32).eps
    slopes = (solved[..., :-1] * scale[..., None]).mT
    x_mean, y_mean = total.means()
    offsets = (y_mean - (slopes @ x_mean)[..., 0]) * unit + target_centre
    iterations = torch.ones_like(l2, dtype=torch.long)
    return ProbeGrid(centre, (slopes * unit).to(dtype), offsets, l2, iterations, error < _WEIGHT_ERROR, validation)


def _held_out_excess(ops: Operations, kept: _Sums, held: _Sums, scale: Tensor, path: Tensor) -> Tensor:
    """Squared error less the targets' variance, for each cell and penalty. The rows' moments give it exactly."""
    solved, steps = ops.ridge_solve(*kept.covariances(scale), path), path.shape[1]
    weights = solved.transpose(1, 2).flatten(2)  # [cells, width, penalties · k]
    gram, cross = held.covariances(scale)
    scatter = (weights * (gram @ weights - 2 * cross.repeat(1, 1, steps))).sum(1)
    (kept_x, kept_y), (held_x, held_y) = kept.means(), held.means()
    bias = (weights * (held_x - kept_x) * scale[..., None]).sum(1) - (held_y - kept_y).repeat(steps)
    return (scatter + bias.square()).unflatten(1, (steps, -1)).sum(2).nan_to_num(torch.inf)


def _bytes_per_cell(width: int, targets: int) -> int:
    return 8 * width * (8 * width + 4 * len(_PATH) * targets)
