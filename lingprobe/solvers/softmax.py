"""Multinomial logistic probes for every cell."""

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
from lingprobe_kernels.matmul import full_precision
from lingprobe_kernels.memory import allocate

TOLERANCE = 1e-4
# Under a weaker penalty the weights can grow until the rounding of fp16 features matters.
_LEAST_L2_FOR_FP16 = 1e-5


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
    device, count, width = labels.device, len(labels), features.width
    ops = operations_for(settings.backend, device)
    penalties = settings.fixed_penalties(features.cells, device) if penalties is None else penalties
    dtype, fitted_rows = ops.feature_dtype, count
    if penalties is None or settings.validate:
        kept, held = hold_out(groups, VALIDATION_SHARE, settings.seed)
        order, fitted_rows = torch.cat([kept, held]), len(kept)
        features, labels = features.take(order), labels[order]
    if penalties is not None and penalties.min() < _LEAST_L2_FOR_FP16:
        dtype = torch.promote_types(dtype, torch.float32)
    size = features.group_size(_bytes_per_cell(count, width, classes, dtype))
    buffer = allocate((size, count, width), dtype, device)
    parts = []
    with full_precision(device):
        for number, group in enumerate(features.groups(size)):
            design, centre = buffer[: group.cells], group.centre()
            scale = _standardise(group, centre, design)
            problem = SoftmaxProblem.of(ops, LabelledRows(design, labels, classes))
            if penalties is None:
                l2, start = choose_penalty(problem, fitted_rows, settings.max_iter)
            else:
                l2, start = penalties[number * size :][:size], Solution.starting_at(problem.prior())
                if settings.validate:
                    start = fit_loosely(problem.on_rows(slice(fitted_rows)), l2, start, settings.max_iter)
            validation = held_out_accuracy(problem.data.part(slice(fitted_rows, None)), problem.weights(start.point))
            solution = minimize(problem.penalised(l2), start, TOLERANCE, settings.max_iter)
            weights = problem.weights(solution.point).to(centre.dtype)
            slopes, offsets = weights[..., :-1] * scale[:, None], weights[..., -1]
            parts.append(ProbeGrid(centre, slopes, offsets, l2, solution.iterations, solution.converged, validation))
            settings.advance(group.cells)
    return ProbeGrid.join(parts)


def _standardise(features: Features, centre: Tensor, design: Tensor) -> Tensor:
    """Fill `design`, [cells, rows, width], and return what each feature was multiplied by."""
    sums, squares = torch.zeros(2, *centre.shape, dtype=torch.float64, device=centre.device)
    for _, piece in features.centred(centre):
        sums += piece.sum(0)
        squares += piece.mul_(piece).sum(0)
    count = len(features.rows)
    scale = features.inverse_deviation(squares / count - (sums / count).square()).to(centre.dtype)
    for rows, piece in features.centred(centre):
        torch.mul(piece, scale, out=design[:, rows].transpose(0, 1))
    return scale


def _bytes_per_cell(rows: int, width: int, classes: int, dtype: torch.dtype) -> int:
    rank = min(rows, width)
    sample = sample_size(rows, width, classes) * (3 * rank + classes)
    solver = 3 * width * rank + 60 * classes * rank
    return rows * width * dtype.itemsize + (sample + solver) * max(dtype.itemsize, 4)
