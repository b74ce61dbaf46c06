"""Multinomial logistic probes for every cell.

The shape decides between the solver in few_rows.py and L-BFGS. With L-BFGS, under `l2="auto"`, each cell moves along a
path of penalties, a decade at a time, while that pays on a held-out fifth of the rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import torch
from torch import Tensor

from lingprobe.linear.few_rows import fit_few_rows, plan_for
from lingprobe.linear.folds import cross_validates
from lingprobe.linear.grid import (
    MAX_ROUNDING_GAP,
    TOLERANCE,
    VALIDATION_SHARE,
    Features,
    ProbeGrid,
    SolverSettings,
    hold_out,
    near_accuracy,
    weighted_mean,
)
from lingprobe.linear.lbfgs import LabelledRows, SoftmaxProblem, Solution, block_bytes, minimize, sample_size
from lingprobe.utils.devices import operations_for
from lingprobe_kernels import HOST, Design, Operations, full_precision, in_parts_that_fit

# Under a weaker penalty the weights can grow until 16-bit features stall the optimiser.
_MIN_L2_FOR_16_BITS = 1e-5

_PATH = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0, 10.0)
_FIRST = _PATH.index(1e-2)
_LOOSE_TOLERANCE = 2e-2  # near enough to the optimum to be scored, and to start the final fit from
_GAIN_WORTH_A_STEP = 2e-4
_LOG_LOSS_WEIGHT = 2.0

_MAX_NARROW_WIDTH, _FEW_CLASSES, _FEW_ROWS_PER_FEATURE = 255, 5, 32
_MAX_TINY_OUTPUTS = 12_000

_WEIGHT_COPIES = 40  # L-BFGS's history, and its other vectors
_PER_ROW = 40  # bytes, for each cell


def fit_softmax(
    features: Features,
    labels: Tensor,
    classes: int,
    groups: Tensor,
    settings: SolverSettings,
    penalties: Tensor | None = None,
) -> ProbeGrid:
    """`labels` run from 0 to `classes - 1`; rows that share a value of `groups` are held out together.

    `penalties`, one for each cell, take the place of `settings.l2`.
    """
    device = labels.device
    ops = operations_for(settings.backend, device)
    penalties = settings.fixed_penalties(features.cells, device) if penalties is None else penalties
    if not _in_the_span(ops, features, classes, penalties is None, device):
        return _fit_by_lbfgs(ops, features, labels, classes, groups, settings, penalties)
    with full_precision(device):
        grid = fit_few_rows(ops, features, labels, classes, groups, settings, penalties)
    for cells in _runs((~grid.converged).nonzero()[:, 0].tolist()):
        again = features.select(cells), labels, classes, groups, replace(settings, validate=False), grid.l2[cells]
        grid.overwrite(cells, replace(_fit_by_lbfgs(ops, *again), validation=grid.validation[cells].clone()))
    return grid


def softmax_scratch(features: Features, classes: int, settings: SolverSettings, device: torch.device) -> int:
    """The bytes that a fit takes beside features of this shape. On a GPU it can make do with one cell at a time."""
    ops, rows, width = operations_for(settings.backend, device), len(features.rows), features.width
    is_weak = settings.l2 != "auto" and float(settings.l2) < _MIN_L2_FOR_16_BITS
    dtype = torch.promote_types(ops.feature_dtype, torch.float32) if is_weak else ops.feature_dtype
    group = features.group_size(_bytes_per_cell(rows, width, classes, dtype)) if device == HOST else 1
    matrices = 4 * (sample_size(rows, width, classes) * (5 * width + classes) + _WEIGHT_COPIES * classes * width)
    blocks, estimating = block_bytes(rows, width, classes) if device == HOST else (0, 0)
    needs = [group * (rows * (width * dtype.itemsize + _PER_ROW) + matrices + blocks) + estimating]
    # Controls take the penalties that a search has found.
    for searches in {settings.l2 == "auto", False}:
        if _in_the_span(ops, features, classes, searches, device):
            plan = plan_for(ops, features, classes, searches, device)
            needs.append(features.scratch(plan.bytes_per_cell, plan.gram_bytes, device))
    return max(needs)


def _in_the_span(ops: Operations, features: Features, classes: int, searches: bool, device: torch.device) -> bool:
    """Whether the solver for few rows takes a cell of this shape. Their number must not count: `memory` changes it."""
    rows, width = len(features.rows), features.width
    if searches:
        return cross_validates(rows, width, classes)
    if ops.name == "numba" and rows * classes <= _MAX_TINY_OUTPUTS:
        return True  # fewer operations an iteration, and no loop to compile
    plan = plan_for(ops, features, classes, searches, device)
    if plan.as_gram:
        return rows < width or width > _MAX_NARROW_WIDTH
    # L-BFGS spends more on its preconditioner, which only many classes or many rows repay.
    is_short = classes <= _FEW_CLASSES and rows <= _FEW_ROWS_PER_FEATURE * width
    return plan.dtype == torch.int16 and width > _MAX_NARROW_WIDTH and is_short


def _fit_by_lbfgs(
    ops: Operations,
    features: Features,
    labels: Tensor,
    classes: int,
    groups: Tensor,
    settings: SolverSettings,
    penalties: Tensor | None,
) -> ProbeGrid:
    device, second_half = labels.device, labels[:0].bool()
    if penalties is None or settings.validate:
        kept, held = hold_out(groups, VALIDATION_SHARE, settings.seed)
        order = torch.cat([kept, held]).to(device)
        second_half = (groups[held].unique(return_inverse=True)[1] % 2 == 1).to(device)
        features, labels = features.take(order), labels[order]
    job = _Job(ops, labels, classes, second_half, settings.max_iter)
    exact = torch.promote_types(ops.feature_dtype, torch.float32)
    too_weak = penalties is not None and penalties.min() < _MIN_L2_FOR_16_BITS
    with full_precision(device):
        grid, rounding_gaps = job.fit(features, penalties, exact if too_weak else ops.feature_dtype)
        if len(doubtful := (rounding_gaps > MAX_ROUNDING_GAP).nonzero()[:, 0]):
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
        problem = SoftmaxProblem.of(ops, data.part(slice(fitted_rows)))
        held_out = data.part(slice(fitted_rows, None))
        if l2 is None:
            l2, start, validation = _choose_penalty(problem, held_out, self.second_half, max_iter)
        elif len(held_out.labels):
            start, validation = _validate_penalty(problem, held_out, l2, max_iter)
        else:
            start, validation = Solution.starting_at(problem.prior()), torch.full_like(l2, torch.nan)
        found = minimize(problem.on_more_rows(data), l2, start, TOLERANCE, max_iter)
        weights = problem.weights(found.point).to(centre.dtype)
        coef, intercept = weights[..., :-1] * scale[:, None], weights[..., -1]
        return ProbeGrid(centre, coef, intercept, l2, found.iterations, found.converged, validation), found.value


def _runs(numbers: list[int]) -> Iterator[slice]:
    """Of consecutive ones."""
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield slice(run[0], run[-1] + 1)


def _bytes_per_cell(rows: int, width: int, classes: int, dtype: torch.dtype) -> int:
    sample = sample_size(rows, width, classes) * (3 * width + classes)
    solver = (3 * min(width, 256) + _WEIGHT_COPIES * classes) * width
    return rows * width * dtype.itemsize + (sample + solver) * max(dtype.itemsize, 4)


def _choose_penalty(
    problem: SoftmaxProblem, held_out: LabelledRows, second_half: Tensor, max_iter: int
) -> tuple[Tensor, Solution, Tensor]:
    """Each cell's penalty, a start for the final fit, and the accuracy on the held-out rows.

    The best of several accuracies is flattered by luck, so each half of the rows is scored at the other's choice.
    """
    cells = problem.cells
    path = torch.tensor(_PATH, dtype=torch.float64, device=cells.device)
    shares = torch.stack([~second_half, second_half], dim=1) * (held_out.counts.double() / len(second_half))[:, None]
    # A spare column at each end, so that every place on the path has two neighbours.
    scores = path.new_full((len(cells), len(path) + 2), -torch.inf)
    half_scores, half_accuracies = path.new_full((2, *scores.shape, 2), -torch.inf)
    best = Solution.starting_at(problem.prior())

    def fit_at(active: Tensor, place: int) -> Tensor:
        """Fit these cells at one place on the path; return how much each beat its best score by."""
        trial, start = (problem, best) if len(active) == len(cells) else (problem.select(active), best.select(active))
        solution = minimize(trial, path[place].expand(len(active)), start, _LOOSE_TOLERANCE, max_iter)
        margins = trial.on(held_out).margins(solution.point).double()  # so that no rounding can tip a choice
        own_scores = _row_scores(margins) @ shares
        half_scores[active, place + 1] = own_scores
        half_accuracies[active, place + 1] = (margins > 0).double() @ shares
        score = own_scores.sum(1)
        gain = score - scores[active].amax(1)
        scores[active, place + 1] = score
        better, best.is_warm = gain > 0, True
        best.point[active] = torch.where(better[:, None, None], solution.point, start.point)
        best.iterations.index_add_(0, active, solution.iterations * better)
        return gain

    def search(active: Tensor, places: range, least_gain: float) -> None:
        for place in places:
            if len(active):
                going_on = fit_at(active, place) > least_gain
                active = active[going_on] if place != places[-1] else active[:0]

    fit_at(cells, _FIRST)
    search(cells, range(_FIRST - 1, -1, -1), _GAIN_WORTH_A_STEP)
    # Stronger penalties are cheap to try, and may lie beyond a plateau: go on until a loss stands out from the noise.
    noise = 0.25 / len(held_out.labels) ** 0.5
    search(cells[scores[:, _FIRST + 1] > scores.amax(1) - noise], range(_FIRST + 1, len(path)), -noise)
    return _peak(scores, path), best, half_accuracies.gather(1, half_scores.argmax(1, keepdim=True).flip(2)).sum((1, 2))


def _validate_penalty(
    problem: SoftmaxProblem, held_out: LabelledRows, l2: Tensor, max_iter: int
) -> tuple[Solution, Tensor]:
    """A start for the final fit, and the accuracy on the held-out rows."""
    solution = minimize(problem, l2, Solution.starting_at(problem.prior()), _LOOSE_TOLERANCE, max_iter)
    right = problem.on(held_out).margins(solution.point) > 0
    return solution, weighted_mean(right.double(), held_out.row_weights, axis=1)


def _peak(scores: Tensor, path: Tensor) -> Tensor:
    """The top of a parabola through the best score and its neighbours, where both were fitted."""
    column = scores.argmax(1, keepdim=True)
    below, top, above = (scores.gather(1, column + shift)[:, 0] for shift in (-1, 0, 1))
    decades = ((above - below) / (2 * (2 * top - above - below))).nan_to_num(0.0, 0.0, 0.0)
    return path[column[:, 0] - 1] * 10 ** ((decades * 4).round() / 4)


def _row_scores(margins: Tensor) -> Tensor:
    """Log-loss alone prefers penalties that cost accuracy.

    It counts in proportion to accuracy's sampling error, and so decides where accuracy is flat.
    """
    log_likelihood = torch.nn.functional.logsigmoid(margins).clamp_min(-10)
    return near_accuracy(margins).add_(log_likelihood, alpha=_LOG_LOSS_WEIGHT / margins.shape[1] ** 0.5)
