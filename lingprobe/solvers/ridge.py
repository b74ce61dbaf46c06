"""Ridge probes for every cell, from one pass over the activations."""

import torch
from torch import Tensor

from lingprobe.backend import operations_for
from lingprobe.errors import InputError
from lingprobe.solvers.features import Features
from lingprobe.solvers.grid import ProbeGrid
from lingprobe.solvers.holdout import VALIDATION_SHARE, hold_out
from lingprobe.solvers.metrics import weighted_mean, weighted_variance
from lingprobe.solvers.ridge_dual import DualSystem
from lingprobe.solvers.ridge_primal import PrimalSystem
from lingprobe.solvers.settings import Settings
from lingprobe_kernels import Operations, full_precision, in_parts_that_fit

_PATH = tuple(10 ** (step / 2) for step in range(-10, 5))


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
        row_sets = tuple(rows.to(device) for rows in hold_out(groups, VALIDATION_SHARE, settings.seed))

    def fit(cells: slice, dtype: torch.dtype) -> ProbeGrid:
        l2 = None if penalties is None else penalties[cells]
        return _fit(ops, features.select(cells), targets.double(), row_sets, l2, dtype)

    def fit_group(cells: slice) -> ProbeGrid:
        grid = fit(cells, features.dtype)
        for cell in (~grid.converged).nonzero()[:, 0].tolist() if features.dtype != torch.float64 else ():
            grid.overwrite(slice(cell, cell + 1), fit(slice(cells.start + cell, cells.start + cell + 1), torch.float64))
        return grid

    size = features.group_size(_bytes_per_cell(features, targets.shape[1]))
    with full_precision(device):
        grid = ProbeGrid.join(list(in_parts_that_fit(features.cells, size, fit_group)))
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
    centre, target_centre = features.centre().to(dtype), weighted_mean(targets, features.weights)
    unit = (targets - target_centre).abs().max().clamp_min(torch.finfo(targets.dtype).tiny)
    targets = ((targets - target_centre) / unit).to(dtype)
    system = (DualSystem if len(targets) < features.width else PrimalSystem)(ops, features, centre, targets, row_sets)
    path = unit.new_tensor(_PATH).expand(features.cells, -1) if l2 is None else l2[:, None]
    l2, validation = path[:, 0], unit.new_full((features.cells,), torch.nan)
    if len(row_sets) > 1:
        excess, best = system.held_out_excess(path).min(1)
        l2 = path.gather(1, best[:, None])[:, 0]
        validation = (
            -excess / weighted_variance(targets[row_sets[1]].double(), features.take(row_sets[1]).weights).sum()
        )
    slopes, offsets, accurate = system.solve(l2)
    slopes, offsets = (slopes * unit).to(dtype), offsets * unit + target_centre
    return ProbeGrid(centre, slopes, offsets, l2, torch.ones_like(l2, dtype=torch.long), accurate, validation)


def _bytes_per_cell(features: Features, targets: int) -> int:
    rows, width = len(features.rows), features.width
    weighted_copy = 0 if features.weights is None else 2 * rows * width * features.dtype.itemsize
    return 8 * width * (8 * min(rows, width) + 4 * len(_PATH) * targets) + weighted_copy
