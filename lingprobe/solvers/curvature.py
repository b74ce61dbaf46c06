"""A cheap model of the softmax objective's Hessian, from a sample of the rows.

In the eigenbasis of the within-class covariance, and centred on the rows it is unsure about, each class's
block of the Hessian is close to diagonal. The solver works in that basis, so preconditioning is elementwise.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from lingprobe.solvers.basis import Basis, basis_for
from lingprobe.solvers.per_cell import PerCell
from lingprobe_kernels import Operations
from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.matmul import batched_product

# The share of the overall spread added to each class's, against directions that its few rows miss.
_SHRINKAGE = 0.02
_LEAST_CURVATURE = 1e-7
_LEAST_SPREAD = 1e-6


def sample_size(rows: int, width: int, classes: int) -> int:
    """An eighth of the rows, or less where few classes make a pass cheap; and enough for the classes and the width."""
    affordable = min(max(rows * min(classes, 4) // 32, 32 * classes), 2048)
    return min(rows, max(affordable, 512, min(3 * width, 4096), 16 * classes))


@dataclass(frozen=True)
class ClassDiagonal(PerCell):
    centres: Tensor  # [cells, classes, width + 1], with 0 in the intercept's place
    inverse: Tensor  # [cells, classes, width + 1]

    def __call__(self, gradient: Tensor) -> Tensor:
        gradient = gradient.view_as(self.inverse)
        step = torch.addcmul(gradient, gradient[..., -1:], self.centres, value=-1).mul_(self.inverse)
        step[..., -1] -= (step * self.centres).sum(2)
        # Adding the same weights to every class changes no probability; the optimum sums to zero.
        return step.sub_(step.mean(1, keepdim=True)).flatten(1)


@dataclass(frozen=True)
class RowSample:
    operations: Operations
    rows: Design  # [cells, sample, width], in the basis, each axis divided by its `deviation`
    weights: Tensor  # [cells, sample], summing to about 1
    deviation: Tensor  # [cells, 1, width]: within the classes

    def preconditioner(self, cells: Tensor, weights: Tensor, floor: Tensor) -> ClassDiagonal:
        """For the listed cells at these weights. `floor`, [cells, classes, 1], is added to the diagonal."""
        deviation, width = self.deviation[cells], weights.shape[2] - 1
        rescaled = weights * pad(deviation, (0, 1), value=1.0)
        sums = self.operations.doubt_moments(self.rows, self.weights, rescaled, cells)
        total = sums[..., -1:] + _LEAST_CURVATURE
        centres, squares = (sums[..., :-1] / total).split(width, dim=2)
        spread = squares.addcmul_(centres, centres, value=-1).clamp_min_(0).add_(_SHRINKAGE).mul_(deviation.square())
        diagonal = torch.cat([torch.addcmul(floor, total, spread), total], dim=2)
        return ClassDiagonal(pad(centres * deviation, (0, 1)), diagonal.reciprocal_())


def sample_rows(ops: Operations, design: Design, labels: Tensor, classes: int) -> tuple[Basis, RowSample]:
    """A basis for each cell's weights, and the sample in that basis."""
    (cells, count, width), device = design.values.shape, labels.device
    class_sizes = labels.bincount(minlength=classes)
    size = sample_size(count, width, classes)
    if size == count:
        rows, row_labels = design.floats(), labels.expand(cells, -1)
        weights = rows.new_full((cells, count), 1 / count)
    else:
        # Rare classes and far-out rows carry curvature out of all proportion to their number.
        energy = design.row_sizes().square()
        importance = (energy / (energy.mean(1, keepdim=True) + 1e-30) + 0.3) * class_sizes[labels].rsqrt()
        running = importance.cumsum(1, dtype=torch.float64)
        ticks = (torch.arange(size, device=device) + 0.5) * (running[:, -1:] / size)
        chosen = torch.searchsorted(running, ticks)
        rows = design[torch.arange(cells, device=device)[:, None], chosen].floats()
        row_labels = labels[chosen]
        weights = (running[:, -1:] / (size * count) / importance.gather(1, chosen)).to(rows.dtype)
    membership = rows.new_zeros(cells, classes, size).scatter_(1, row_labels[:, None], weights[:, None])
    shares = membership.sum(2, keepdim=True)
    means = batched_product(membership, rows) / shares.clamp_min(torch.finfo(rows.dtype).tiny)
    own_means = means.flatten(0, 1)[row_labels + classes * torch.arange(cells, device=device)[:, None]]
    deviations = torch.sub(rows, own_means, out=own_means).mul_(weights.sqrt()[..., None])
    basis = basis_for(deviations)
    rows = basis.coordinates(rows)
    squares = torch.square(rows, out=deviations)
    spread = weights[:, None] @ squares - shares.mT @ basis.coordinates(means).square()
    deviation = spread.clamp_min(_LEAST_SPREAD).sqrt()
    sample = Design.empty(cells, size, width, design.values.dtype if design.units is not None else rows.dtype, device)
    every_row, scale = torch.arange(size, device=device), deviation[:, 0].reciprocal()
    ops.standardise(rows.transpose(0, 1), every_row, torch.zeros_like(scale), scale, sample)
    return basis, RowSample(ops, sample, weights, deviation)
