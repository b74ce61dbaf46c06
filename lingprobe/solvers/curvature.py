"""A cheap model of the softmax objective's Hessian, from a sample of the rows.

In the eigenbasis of the within-class covariance, and centred on the rows it is unsure about, each class's
block of the Hessian is close to diagonal. The solver works in that basis, so preconditioning is elementwise.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from lingprobe.solvers.basis import Basis, basis_for
from lingprobe_kernels import Design, LbfgsState, Operations, batched_product

# The share of the overall spread added to each class's, against directions that its few rows miss.
_SHRINKAGE = 0.02
_DAMPING = 0.1
_LEAST_CURVATURE = 1e-7
_LEAST_SPREAD = 1e-6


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

    def part(self, rows: slice) -> "LabelledRows":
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
        total = sums[..., -1:] + _LEAST_CURVATURE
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
    deviation = spread.clamp_min(_LEAST_SPREAD).sqrt()
    sample = Design.empty(cells, size, width, design.values.dtype if design.units is not None else rows.dtype, device)
    every_row, scale = torch.arange(size, device=device), deviation[:, 0].reciprocal()
    ops.standardise(rows.transpose(0, 1), every_row, torch.zeros_like(scale), scale, sample)
    return basis, RowSample(ops, sample, weights, deviation)
