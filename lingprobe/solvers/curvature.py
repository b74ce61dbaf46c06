"""A cheap model of the softmax objective's Hessian, from a sample of the rows.

In the eigenbasis of the within-class covariance, and centred on the rows it is unsure about, each class's
block of the Hessian is close to diagonal. The solver works in that basis, so preconditioning is elementwise.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.solvers.basis import Basis, basis_for
from lingprobe.solvers.per_cell import PerCell
from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.matmul import batched_product
from lingprobe_kernels.memory import piece_size

# The share of the overall spread added to each class's, against directions that its few rows miss.
_SHRINKAGE = 0.05
_LEAST_CURVATURE = 1e-7
_LOWEST_LOG_ODDS = -30.0


def sample_size(rows: int, width: int, classes: int) -> int:
    return min(rows, max(2048, min(3 * width, 4096), 16 * classes))


@dataclass(frozen=True)
class ClassDiagonal(PerCell):
    centres: Tensor  # [cells, classes, rank + 1], with 0 in the intercept's place
    inverse: Tensor  # [cells, classes, rank + 1]

    def __call__(self, gradient: Tensor) -> Tensor:
        gradient = gradient.view_as(self.inverse)
        step = torch.addcmul(gradient, gradient[..., -1:], self.centres, value=-1).mul_(self.inverse)
        step[..., -1] -= (step * self.centres).sum(2)
        # Adding the same weights to every class changes no probability; the optimum sums to zero.
        return step.sub_(step.mean(1, keepdim=True)).flatten(1)


@dataclass(frozen=True)
class RowSample:
    rows: Tensor  # [cells, sample, rank], in the basis
    weights: Tensor  # [cells, 1, sample], summing to about 1
    spread: Tensor  # [cells, 1, rank]: the within-class variance along each axis

    def preconditioner(self, cells: Tensor, weights: Tensor, floor: Tensor) -> ClassDiagonal:
        """For the listed cells at these weights. `floor`, [cells, classes, 1], is added to the diagonal."""
        _, size, rank = self.rows.shape
        step = max(piece_size(cells.device) // (size * (rank + weights.shape[1])), 1)
        parts = map(self._curvature, cells.split(step), weights.split(step))
        total, centres, spread = map(torch.cat, zip(*parts, strict=True))
        diagonal = total * (spread + _SHRINKAGE * self.spread[cells]) + floor
        return ClassDiagonal(torch.nn.functional.pad(centres, (0, 1)), 1 / torch.cat([diagonal, total], dim=2))

    def _curvature(self, cells: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each class's total doubt, p(1 - p), and the mean and variance of the rows weighted by it."""
        rows = self.rows.index_select(0, cells) if len(cells) > 1 else self.rows[int(cells)][None]
        logits = batched_product(weights[..., :-1].contiguous(), rows.mT).add_(weights[..., -1:])
        probabilities = logits.sub_(logits.amax(1, keepdim=True)).clamp_min_(_LOWEST_LOG_ODDS).exp_()
        probabilities /= probabilities.sum(1, keepdim=True)
        doubt = probabilities.addcmul_(probabilities, probabilities, value=-1).mul_(self.weights[cells])
        total = doubt.sum(2, keepdim=True) + _LEAST_CURVATURE
        centres = batched_product(doubt, rows) / total
        return total, centres, (batched_product(doubt, rows.square()) / total - centres.square()).clamp_min(0)


def sample_rows(design: Design, labels: Tensor, classes: int) -> tuple[Basis, RowSample]:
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
    basis = basis_for(rows, deviations)
    rows, weights = basis.coordinates(rows), weights[:, None]
    squares = torch.square(rows, out=deviations[..., : rows.shape[2]])
    spread = weights @ squares - shares.mT @ basis.coordinates(means).square()
    return basis, RowSample(rows, weights, spread.clamp_min(0))
