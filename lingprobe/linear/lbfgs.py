"""Preconditioned L-BFGS on the softmax problems of many cells at once.

Every cell has its own history, step length and stopping time. An iteration never waits for a GPU, and the host checks
only now and then which cells have finished.

In the eigenbasis of the within-class covariance, and centred on the rows it is unsure about, each class's block of the
Hessian is close to diagonal. The solver works in that basis, so preconditioning is elementwise.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from lingprobe.linear.grid import PerCell
from lingprobe_kernels import (
    CudaGraphs,
    Design,
    LbfgsState,
    Operations,
    batched_product,
    has_triton_products,
    one_thread,
)

_REFRESH_EVERY = 16
# Curvature changes fastest just after a cold start.
_COLD_REFRESHES, _WARM_REFRESHES = (1, 2, 4, 8), (2, 8)
# A longer run ends on gradients so small that the rounding of a quick evaluation would drown them.
_MAX_QUICK_ITERATIONS = 112
_ITERATIONS_BETWEEN_GPU_CHECKS = 8
# Under graphs a finished cell costs next to nothing, so the checks are fewer, and a long run replays whole cycles.
_FIRST_CHECK, _FIRST_CYCLE, _MAX_ITERATIONS_BETWEEN_CHECKS = 2 * _REFRESH_EVERY, 4 * _REFRESH_EVERY, 16 * _REFRESH_EVERY

# The share of the overall spread added to each class's, against directions that its few rows miss.
_SHRINKAGE = 0.02
_DAMPING = 0.1
_MIN_CURVATURE = 1e-7
_MIN_SPREAD = 1e-6

# A long run on a CPU turns to each class's whole block of the Hessian, which costs about six iterations to estimate.
_FIRST_BLOCKS, _BLOCKS_EVERY = 12, 28
_MAX_BLOCK_ENTRIES, _MAX_ROWS_FOR_BLOCKS, _ROWS_PER_BLOCK = 2**20, 2**14, 256

# In a wider cell, finding every eigenvector costs more than the iterations that the weaker ones save.
_MAX_EIGENVECTORS = 256
_MIN_VARIANCE = 1e-8


def minimize(problem: SoftmaxProblem, l2: Tensor, start: Solution, tolerance: float, max_iter: int) -> Solution:
    """Bring each cell's loss + l2/2 · ‖W‖² within `tolerance` of its minimum.

    `start.iterations` are those already spent on nearby problems. They count toward neither the limit nor the result.
    """
    state = LbfgsState.starting_at(start.point, problem.cells, l2, start.iterations)
    schedule = _Schedule(tolerance, max_iter, _WARM_REFRESHES if start.is_warm else _COLD_REFRESHES)
    if problem.graphs is None:
        _run_dropping_finished_cells(problem, state, schedule)
    else:
        _run_as_graphs(problem, state, schedule, problem.graphs)
    return Solution(state.point, state.iterations, state.converged, state.value)


@dataclass
class Solution(PerCell):
    point: Tensor  # [cells, classes, width + 1]
    iterations: Tensor
    converged: Tensor
    value: Tensor  # of the objective
    is_warm: bool = True  # whether it comes from a fit

    @classmethod
    def starting_at(cls, point: Tensor) -> Solution:
        iterations = point.new_zeros(len(point), dtype=torch.long)
        return cls(point, iterations, iterations.bool(), iterations.double(), is_warm=False)


@dataclass(frozen=True)
class _Schedule:
    tolerance: float
    max_iter: int
    early_refreshes: tuple[int, ...]

    def refreshes(self, iteration: int) -> bool:
        return iteration % _REFRESH_EVERY == 0 or iteration in self.early_refreshes

    def iterate(self, problem: SoftmaxProblem, state: LbfgsState, *refreshes: bool) -> None:
        """Once for each of `refreshes`, which says whether to estimate the curvature anew."""
        for refresh in refreshes:
            problem.operations.lbfgs_record(state, *problem.loss(state.trial, state.cells))
            if refresh:
                problem.sample.precondition(state)
            problem.operations.lbfgs_propose(state, self.tolerance, self.max_iter)


def _run_dropping_finished_cells(problem: SoftmaxProblem, whole: LbfgsState, schedule: _Schedule) -> None:
    state, places = whole, torch.arange(len(whole.cells), device=whole.cells.device)
    between_checks = 1 if places.is_cpu else _ITERATIONS_BETWEEN_GPU_CHECKS
    for iteration in range(schedule.max_iter + 1):
        if iteration % _BLOCKS_EVERY == _FIRST_BLOCKS and problem.can_use_blocks:
            state = state._replace(blocks=problem.inverse_blocks(state))
        schedule.iterate(problem, state, state.blocks is None and schedule.refreshes(iteration))
        if iteration == _MAX_QUICK_ITERATIONS:
            problem = problem.with_exact_weights()
        if (iteration + 1) % between_checks and iteration < schedule.max_iter:
            continue
        if len(running := (state.cells >= 0).nonzero()[:, 0]) == len(places):
            continue
        for name in ("point", "iterations", "converged", "value") if state.point is not whole.point else ():
            getattr(whole, name)[places] = getattr(state, name)
        if not len(running):
            return
        problem, state, places = problem.select(running), state.select(running), places[running]


def _run_as_graphs(problem: SoftmaxProblem, state: LbfgsState, schedule: _Schedule, graphs: CudaGraphs) -> None:
    @cache
    def replay(*refreshes: bool) -> Callable[[], None]:
        return graphs.captured(partial(schedule.iterate, problem, state, *refreshes))

    graphs.warm_up(partial(schedule.iterate, problem, state, True))
    done, check = 0, _FIRST_CHECK
    while True:
        while done < min(check, schedule.max_iter):
            count = 1 if done < _FIRST_CYCLE else _REFRESH_EVERY
            replay(*map(schedule.refreshes, range(done + 1, done + count + 1)))()
            done += count
        if state.cells.amax() < 0:
            return
        check = done + min(done, _MAX_ITERATIONS_BETWEEN_CHECKS)


@dataclass(frozen=True)
class SoftmaxProblem(PerCell):
    """A point is [cells, classes, width + 1]: each class's weights in the basis, then its intercept."""

    operations: Operations
    data: LabelledRows
    cells: Tensor  # of the design
    basis: Basis
    sample: RowSample
    graphs: CudaGraphs | None  # where the kernels skip finished cells, so that every iteration has the same shapes

    @classmethod
    def of(cls, operations: Operations, data: LabelledRows) -> SoftmaxProblem:
        """Labels shape the basis and the curvature, and so every unfinished fit: give no rows that will score one."""
        basis, sample = sample_rows(operations, data)
        device = data.labels.device
        replays = operations.name == "triton" and device.type == "cuda" and has_triton_products(device)
        cells = torch.arange(len(sample.weights), device=device)
        return cls(operations, data, cells, basis, sample, CudaGraphs(device) if replays else None)

    def on(self, data: LabelledRows) -> SoftmaxProblem:
        """The same cells and basis, with other rows."""
        return replace(self, data=data)

    def on_more_rows(self, data: LabelledRows) -> SoftmaxProblem:
        """Eigenvectors fit the rows that they came from too well, so the curvature is sampled anew."""
        if len(data.labels) == len(self.data.labels) or not isinstance(self.basis, Eigenvectors):
            return self.on(data)
        return replace(self, data=data, sample=sample_rows(self.operations, data, self.basis)[1])

    def with_exact_weights(self) -> SoftmaxProblem:
        return self.on(replace(self.data, design=replace(self.data.design, exact_weights=True)))

    def prior(self) -> Tensor:
        """The point that ignores the features."""
        deviation, log_sizes = self.sample.deviation, self.data.class_sizes().clamp_min(0.01).log()
        point = deviation.new_zeros(len(self.cells), self.data.classes, deviation.shape[2] + 1)
        point[..., -1] = log_sizes - log_sizes.mean()
        return point

    def weights(self, point: Tensor) -> Tensor:
        """[cells, classes, width + 1], for the standardised features."""
        return _change_basis(point, self.basis.vectors)

    def loss(self, point: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """With its gradient. `cells` are the problem's own, with -1 for those that are no longer wanted."""
        data, evaluate = self.data, self.operations.softmax_xent
        loss, gradient = evaluate(data.design, data.labels, self.weights(point), cells, data.row_weights)
        if data.row_weights is not None:
            loss, gradient = loss / data.mean_weight, gradient / data.mean_weight
        return loss, _change_basis(gradient, self.basis.coordinates)

    @property
    def can_use_blocks(self) -> bool:
        _, rows, width = self.data.design.values.shape
        return (
            self.cells.is_cpu and self.operations.name != "triton" and any(block_bytes(rows, width, self.data.classes))
        )

    @one_thread()
    def inverse_blocks(self, state: LbfgsState) -> Tensor:
        """Of the Hessian, for each class, from rows drawn in proportion to the doubt about that class."""
        data = self.data.part(slice(None, None, -(-len(self.data.labels) // _MAX_ROWS_FOR_BLOCKS)))
        count, (_, _, size) = len(data.labels), state.point.shape
        ticks = (torch.arange(_ROWS_PER_BLOCK, device=state.point.device) + 0.5) / _ROWS_PER_BLOCK
        floors = state.l2[:, None, None] + _DAMPING * size**0.5 * state.gradient.norm(dim=2, keepdim=True)
        inverses = state.point.new_empty(*state.point.shape, size)
        for place, cell in enumerate(self.cells.tolist()):
            basis = self.basis.select(self.cells.new_tensor([place]))
            rows = pad(basis.coordinates(data.design[cell : cell + 1].floats()), (0, 1), value=1.0)
            chances = batched_product(state.point[place, None], rows.mT)[0].softmax(0)
            running = chances.addcmul_(chances, chances, value=-1).mul_(data.counts).cumsum(1)
            drawn = rows[0, torch.searchsorted(running, ticks * running[:, -1:]).clamp_max_(count - 1)]
            blocks = (drawn.mT @ drawn).mul_(running[:, -1:, None] / (_ROWS_PER_BLOCK * count))
            blocks.diagonal(dim1=1, dim2=2).mul_(1 + _SHRINKAGE).add_(floors[place] + _MIN_CURVATURE)
            inverses[place] = torch.cholesky_inverse(torch.linalg.cholesky_ex(blocks).L)
        return inverses

    def margins(self, point: Tensor) -> Tensor:
        return self.operations.margins(self.data.design, self.data.labels, self.weights(point), self.cells)


def _change_basis(weights: Tensor, turn: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.cat([turn(weights[..., :-1]), weights[..., -1:]], dim=2)


def block_bytes(rows: int, width: int, classes: int) -> tuple[int, int]:
    """What the blocks of a long run take for each cell, and once more while they are estimated; 0 if it has none."""
    size = width + 1
    if classes == 2 or width > _MAX_EIGENVECTORS // 2 or classes * size**2 > _MAX_BLOCK_ENTRIES:
        return 0, 0
    estimating = min(rows, _MAX_ROWS_FOR_BLOCKS) * (3 * size + 2 * classes) + classes * size * (
        _ROWS_PER_BLOCK + 3 * size
    )
    return 4 * 3 * classes * size**2, 4 * estimating


def sample_size(rows: int, width: int, classes: int) -> int:
    """An eighth of the rows, or less where few classes make a pass cheap; and enough for the classes and the width."""
    affordable = min(max(rows * min(classes, 4) // 32, 32 * classes), 2048)
    return min(rows, max(affordable, 512, min(3 * width, 4096), 16 * classes))


@dataclass(frozen=True)
class LabelledRows:
    design: Design
    labels: Tensor
    classes: int
    row_weights: Tensor | None = None  # the largest is at most 1

    def part(self, rows: slice) -> LabelledRows:
        row_weights = None if self.row_weights is None else self.row_weights[rows]
        return LabelledRows(self.design[:, rows], self.labels[rows], self.classes, row_weights)

    @cached_property
    def mean_weight(self) -> Tensor | float:
        return 1.0 if self.row_weights is None else self.row_weights.mean()

    @cached_property
    def counts(self) -> Tensor:
        """How many rows each stands for: 1 on average."""
        if self.row_weights is None:
            return torch.ones_like(self.labels, dtype=self.design.dtype)
        return self.row_weights / self.mean_weight

    def class_sizes(self) -> Tensor:
        # Not `bincount`, which waits for a GPU, nor `index_add_`, whose sums there come in any order.
        return self.counts.new_zeros(self.classes).index_put_((self.labels,), self.counts, accumulate=True)


@dataclass(frozen=True)
class RowSample:
    """A cheap model of the objective's Hessian, from a sample of the rows."""

    operations: Operations
    rows: Design  # [cells, sample, width], in the basis, each axis divided by its `deviation`
    weights: Tensor  # [cells, sample], summing to about 1
    deviation: Tensor  # [cells, 1, width]: within the classes

    def precondition(self, state: LbfgsState) -> None:
        """Set its preconditioner, for its point."""
        deviation, width = self.deviation[state.cells], self.deviation.shape[2]
        rescaled = state.point * pad(deviation, (0, 1), value=1.0)
        sums = self.operations.doubt_moments(self.rows, self.weights, rescaled, state.cells)
        # Far from the optimum a full Newton step saturates the softmax, which takes dozens of steps to undo.
        floor = torch.add(
            state.l2[:, None, None], state.gradient.norm(dim=2, keepdim=True), alpha=_DAMPING * width**0.5
        )
        total = sums[..., -1:] + _MIN_CURVATURE
        centres, squares = (sums[..., :-1] / total).split(width, dim=2)
        spread = squares.addcmul_(centres, centres, value=-1).clamp_min_(0).add_(_SHRINKAGE).mul_(deviation.square())
        torch.cat([torch.addcmul(floor, total, spread), total], dim=2, out=state.diagonal).reciprocal_()
        torch.mul(centres, deviation, out=state.centres[..., :-1])


def sample_rows(ops: Operations, data: LabelledRows, basis: Basis | None = None) -> tuple[Basis, RowSample]:
    """A basis for each cell's weights, unless one is given, and the sample in that basis."""
    design, labels, classes = data.design, data.labels, data.classes
    (cells, count, width), device = design.values.shape, labels.device
    size = sample_size(count, width, classes)
    if size == count:
        rows, row_labels = design.floats(), labels.expand(cells, -1)
        weights = (data.counts / count).repeat(cells, 1)
    else:
        # Rare classes and far-out rows carry curvature out of all proportion to their number.
        energy = design.row_sizes().square()
        importance = (energy / (energy.mean(1, keepdim=True) + 1e-30) + 0.3) * data.class_sizes()[labels].rsqrt()
        running = (importance if data.row_weights is None else importance * data.counts).cumsum(1, dtype=torch.float64)
        ticks = (torch.arange(size, device=device) + 0.5) * (running[:, -1:] / size)
        chosen = torch.searchsorted(running, ticks).clamp_max_(count - 1)
        rows = design[torch.arange(cells, device=device)[:, None], chosen].floats()
        row_labels = labels[chosen]
        weights = (running[:, -1:] / (size * count) / importance.gather(1, chosen)).to(rows.dtype)
    membership = rows.new_zeros(cells, classes, size).scatter_(1, row_labels[:, None], weights[:, None])
    shares = membership.sum(2, keepdim=True)
    means = batched_product(membership, rows) / shares.clamp_min(torch.finfo(rows.dtype).tiny)
    deviations = None
    if basis is None:
        own_means = means.flatten(0, 1)[row_labels + classes * torch.arange(cells, device=device)[:, None]]
        deviations = torch.sub(rows, own_means, out=own_means).mul_(weights.sqrt()[..., None])
        basis = basis_for(deviations)
    rows = basis.coordinates(rows)
    squares = torch.square(rows, out=deviations)
    spread = weights[:, None] @ squares - shares.mT @ basis.coordinates(means).square()
    deviation = spread.clamp_min(_MIN_SPREAD).sqrt()
    sample = Design.empty(cells, size, width, design.values.dtype if design.units is not None else rows.dtype, device)
    every_row, scale = torch.arange(size, device=device), deviation[:, 0].reciprocal()
    ops.standardise(rows.transpose(0, 1), every_row, torch.zeros_like(scale), scale, sample)
    return basis, RowSample(ops, sample, weights, deviation)


@dataclass(frozen=True)
class Eigenvectors(PerCell):
    axes: Tensor  # [cells, width, width]

    def coordinates(self, vectors: Tensor) -> Tensor:
        return batched_product(vectors, self.axes)

    def vectors(self, coordinates: Tensor) -> Tensor:
        return batched_product(coordinates, self.axes.mT)


@dataclass(frozen=True)
class Reflections(PerCell):
    """The axes I - left · rightᵀ: the leading eigenvectors, and then whatever completes them."""

    left: Tensor  # [cells, width, leading]
    right: Tensor

    def coordinates(self, vectors: Tensor) -> Tensor:
        return vectors - batched_product(batched_product(vectors, self.left), self.right.mT)

    def vectors(self, coordinates: Tensor) -> Tensor:
        return coordinates - batched_product(batched_product(coordinates, self.right), self.left.mT)


# Orthonormal axes for each cell's weights, along which its features are close to uncorrelated.
Basis = Eigenvectors | Reflections


def basis_for(deviations: Tensor) -> Basis:
    """The Gram matrix of `deviations`, [cells, n, width], is the covariance to take apart."""
    _, rows, width = deviations.shape
    if width <= _MAX_EIGENVECTORS:
        return Eigenvectors(_eigenvectors(deviations))
    return _completed(_leading_eigenvectors(deviations, min(max(width // 8, 64), _MAX_EIGENVECTORS, rows)))


def _eigenvectors(deviations: Tensor) -> Tensor:
    covariance = batched_product(deviations.mT.contiguous(), deviations)
    # This moves no eigenvector. Without it, rows that hardly differ leave numbers so small that LAPACK fails.
    covariance.diagonal(dim1=1, dim2=2).add_(_MIN_VARIANCE)
    with one_thread():
        return torch.linalg.eigh(covariance).eigenvectors


@one_thread()
def _orthonormal(columns: Tensor) -> Tensor:
    return torch.linalg.qr(columns).Q


def _leading_eigenvectors(deviations: Tensor, count: int) -> Tensor:
    """By one step of subspace iteration from a few of the rows."""
    start = _orthonormal(deviations[:, :: deviations.shape[1] // count][:, :count].mT)
    span = _orthonormal(batched_product(batched_product(deviations, start).mT.contiguous(), deviations).mT)
    return batched_product(span, _eigenvectors(batched_product(deviations, span)))


@one_thread()
def _completed(leading: Tensor) -> Reflections:
    """The product of the Householder reflections that take the first axes to these, in compact form."""
    normals = torch.geqrf(leading).a.tril(-1)
    normals.diagonal(dim1=1, dim2=2).fill_(1)
    overlaps = (normals.mT @ normals).triu()
    overlaps.diagonal(dim1=1, dim2=2).div_(2)
    return Reflections(torch.linalg.solve_triangular(overlaps, normals, upper=True, left=False), normals)
