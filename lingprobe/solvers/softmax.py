"""Multinomial logistic probes for every cell."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from lingprobe.backend import operations_for
from lingprobe.solvers.curvature import sample_size
from lingprobe.solvers.features import Features
from lingprobe.solvers.grid import ProbeGrid
from lingprobe.solvers.holdout import VALIDATION_SHARE, hold_out
from lingprobe.solvers.lbfgs import Solution, minimize
from lingprobe.solvers.settings import Settings
from lingprobe.solvers.softmax_penalty import choose_penalty, fit_loosely, held_out_accuracy
from lingprobe.solvers.softmax_problem import LabelledRows, SoftmaxProblem
from lingprobe_kernels import Operations
from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.matmul import full_precision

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
    ops = operations_for(settings.backend, labels.device)
    penalties = settings.fixed_penalties(features.cells, labels.device) if penalties is None else penalties
    fitted_rows = len(labels)
    if penalties is None or settings.validate:
        kept, held = hold_out(groups, VALIDATION_SHARE, settings.seed)
        order, fitted_rows = torch.cat([kept, held]), len(kept)
        features, labels = features.take(order), labels[order]
    job = _Job(ops, labels, classes, fitted_rows, settings.max_iter)
    exact = torch.promote_types(ops.feature_dtype, torch.float32)
    too_weak = penalties is not None and penalties.min() < _LEAST_L2_FOR_16_BITS
    with full_precision(labels.device):
        grid, rounding_gaps = job.fit(features, penalties, exact if too_weak else ops.feature_dtype)
        if len(doubtful := (rounding_gaps > _MOST_ROUNDING_GAP).nonzero()[:, 0]):
            again = replace(job, fitted_rows=len(labels))
            for cells in _runs(doubtful.tolist()):
                refitted = again.fit(features.select(cells), grid.l2[cells], exact)[0]
                grid.overwrite(cells, replace(refitted, validation=grid.validation[cells].clone()))
    return grid


@dataclass(frozen=True)
class _Job:
    ops: Operations
    labels: Tensor
    classes: int
    fitted_rows: int  # those that follow are held out, until the final fit
    max_iter: int

    def fit(self, features: Features, penalties: Tensor | None, dtype: torch.dtype) -> tuple[ProbeGrid, Tensor]:
        """With features rounded to `dtype`. Also returns the most that this can have cost each objective."""
        count, width = len(self.labels), features.width
        size = features.group_size(_bytes_per_cell(count, width, self.classes, dtype))
        buffer, parts, objectives = Design.empty(size, count, width, dtype, self.labels.device), [], []
        for number, group in enumerate(features.groups(size)):
            own = None if penalties is None else penalties[number * size :][:size]
            part, objective = self._fit_group(group, buffer[: group.cells], own)
            parts.append(part)
            objectives.append(objective)
        grid = ProbeGrid.join(parts)
        # Rounding adds noise to the gradient, in step with the squared residuals, which the loss and 1 both exceed.
        noise = torch.cat(objectives).clamp_max(1) * width * buffer.rounding**2 / count
        return grid, noise / (2 * grid.l2)

    def _fit_group(self, group: Features, design: Design, l2: Tensor | None) -> tuple[ProbeGrid, Tensor]:
        ops, max_iter, centre = self.ops, self.max_iter, group.centre()
        scale = group.inverse_deviation(ops.variances(group.values, group.rows, centre)).to(centre.dtype)
        ops.standardise(group.values, group.rows, centre, scale, design)
        problem = SoftmaxProblem.of(ops, LabelledRows(design, self.labels, self.classes))
        if l2 is None:
            l2, start = choose_penalty(problem, self.fitted_rows, max_iter)
        else:
            start = Solution.starting_at(problem.prior())
            if self.fitted_rows < len(self.labels):
                start = fit_loosely(problem.on_rows(slice(self.fitted_rows)), l2, start, max_iter)
        validation = held_out_accuracy(problem.on_rows(slice(self.fitted_rows, None)), start.point)
        found = minimize(problem.penalised(l2), start, TOLERANCE, max_iter)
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
