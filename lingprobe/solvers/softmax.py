"""Multinomial logistic probes for every cell."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from lingprobe.backend import operations_for
from lingprobe.solvers.curvature import LabelledRows, sample_size
from lingprobe.solvers.features import Features
from lingprobe.solvers.grid import ProbeGrid
from lingprobe.solvers.holdout import VALIDATION_SHARE, hold_out
from lingprobe.solvers.lbfgs import Solution, minimize
from lingprobe.solvers.settings import Settings
from lingprobe.solvers.softmax_penalty import choose_penalty, validate_penalty
from lingprobe.solvers.softmax_problem import SoftmaxProblem
from lingprobe_kernels import HOST, Design, Operations, full_precision, in_parts_that_fit

TOLERANCE = 1e-4
# Under a weaker penalty the weights can grow until 16-bit features stall the optimiser.
_LEAST_L2_FOR_16_BITS = 1e-5
_MOST_ROUNDING_GAP = TOLERANCE / 5


def fit_softmax(
    features: Features,
    labels: Tensor,
    classes: int,
    groups: Tensor,
    settings: Settings,
    penalties: Tensor | None = None,
) -> ProbeGrid:
    """`labels` run from 0 to `classes - 1`; rows that share a value of `groups` are held out together.

    `penalties`, one for each cell, take the place of `settings.l2`.
    """
    device = labels.device
    ops = operations_for(settings.backend, device)
    penalties = settings.fixed_penalties(features.cells, device) if penalties is None else penalties
    second_half = labels[:0].bool()
    if penalties is None or settings.validate:
        kept, held = hold_out(groups, VALIDATION_SHARE, settings.seed)
        order = torch.cat([kept, held]).to(device)
        second_half = (groups[held].unique(return_inverse=True)[1] % 2 == 1).to(device)
        features, labels = features.take(order), labels[order]
    job = _Job(ops, labels, classes, second_half, settings.max_iter)
    exact = torch.promote_types(ops.feature_dtype, torch.float32)
    too_weak = penalties is not None and penalties.min() < _LEAST_L2_FOR_16_BITS
    with full_precision(device):
        grid, rounding_gaps = job.fit(features, penalties, exact if too_weak else ops.feature_dtype)
        if len(doubtful := (rounding_gaps > _MOST_ROUNDING_GAP).nonzero()[:, 0]):
            again = replace(job, second_half=second_half[:0])
            for cells in _runs(doubtful.tolist()):
                refitted = again.fit(features.select(cells), grid.l2[cells], exact)[0]
                grid.overwrite(cells, replace(refitted, validation=grid.validation[cells].clone()))
    return grid


@dataclass(frozen=True)
class _Job:
    ops: Operations
    labels: Tensor
    classes: int
    second_half: Tensor  # for each of the last rows, which are held out until the final fit: which half it is in
    max_iter: int

    def fit(self, features: Features, penalties: Tensor | None, dtype: torch.dtype) -> tuple[ProbeGrid, Tensor]:
        """With features rounded to `dtype`. Also returns the most that this can have cost each objective."""
        count, width, device = len(self.labels), features.width, self.labels.device
        size = features.group_size(_bytes_per_cell(count, width, self.classes, dtype))
        # New memory is slow on a CPU. A GPU's is not, and must be given back if the groups have to shrink.
        reused = Design.empty(size, count, width, dtype, device) if device == HOST else None

        def fit_group(cells: slice) -> tuple[ProbeGrid, Tensor]:
            group = features.select(cells)
            design = reused[: group.cells] if reused else Design.empty(group.cells, count, width, dtype, device)
            grid, objective = self._fit_group(group, design, None if penalties is None else penalties[cells])
            # Rounding adds noise to the gradient, in step with the squared residuals, which the loss and 1 both exceed.
            return grid, objective.clamp_max(1) * (width * design.rounding**2 / 2) / (effective_rows * grid.l2)

        weights = features.weights
        effective_rows = count if weights is None else weights.sum().square() / weights.square().sum()
        grids, gaps = zip(*in_parts_that_fit(features.cells, size, fit_group), strict=True)
        return ProbeGrid.join(grids), torch.cat(gaps)

    def _fit_group(self, group: Features, design: Design, l2: Tensor | None) -> tuple[ProbeGrid, Tensor]:
        ops, max_iter, centre = self.ops, self.max_iter, group.centre()
        scale = group.inverse_deviation(group.variances(ops, centre)).to(centre.dtype)
        ops.standardise(group.values, group.rows, centre, scale, design)
        fitted_rows = len(self.labels) - len(self.second_half)
        row_weights = None if group.weights is None else (group.weights / group.weights.amax()).to(design.dtype)
        data = LabelledRows(design, self.labels, self.classes, row_weights)
        problem, held_out = (
            SoftmaxProblem.of(ops, data.part(slice(fitted_rows))),
            data.part(slice(fitted_rows, None)),
        )
        if l2 is None:
            l2, start, validation = choose_penalty(problem, held_out, self.second_half, max_iter)
        elif len(held_out.labels):
            start, validation = validate_penalty(problem, held_out, l2, max_iter)
        else:
            start, validation = Solution.starting_at(problem.prior()), torch.full_like(l2, torch.nan)
        found = minimize(problem.widened(data), l2, start, TOLERANCE, max_iter)
        weights = problem.weights(found.point).to(centre.dtype)
        slopes, offsets = weights[..., :-1] * scale[:, None], weights[..., -1]
        return ProbeGrid(centre, slopes, offsets, l2, found.iterations, found.converged, validation), found.value


def _runs(numbers: list[int]) -> Iterator[slice]:
    """Of consecutive ones."""
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield slice(run[0], run[-1] + 1)


def _bytes_per_cell(rows: int, width: int, classes: int, dtype: torch.dtype) -> int:
    sample = sample_size(rows, width, classes) * (3 * width + classes)
    solver = (3 * min(width, 256) + 40 * classes) * width
    return rows * width * dtype.itemsize + (sample + solver) * max(dtype.itemsize, 4)
