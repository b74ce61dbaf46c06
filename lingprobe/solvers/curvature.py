"""A cheap model of the softmax objective's Hessian, from a sample of the rows.

In the eigenbasis of the within-class covariance, and centred on the rows it is unsure about, each class's
block of the Hessian is close to diagonal. The solver works in that basis, so preconditioning is elementwise.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.solvers.per_cell import PerCell
from lingprobe_kernels.matmul import batched_product
from lingprobe_kernels.memory import piece_size

# The share of the overall spread added to each class's, against directions that its few rows miss.
_SHRINKAGE = 0.05
_LEAST_CURVATURE = 1e-7
_LOWEST_LOG_ODDS = -30.0


def sample_size(rows: int, width: int, classes: int) -> int:
    return min(rows, max(min(32 * width, 4096), 2048, 2 * width, 16 * classes))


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
        rows = self.rows.index_select(0, cells)
        logits = batched_product(weights[..., :-1].contiguous(), rows.mT).add_(weights[..., -1:])
        probabilities = logits.sub_(logits.amax(1, keepdim=True)).clamp_min_(_LOWEST_LOG_ODDS).exp_()
        probabilities /= probabilities.sum(1, keepdim=True)
        doubt = probabilities.addcmul_(probabilities, probabilities, value=-1).mul_(self.weights[cells])
        total = doubt.sum(2, keepdim=True) + _LEAST_CURVATURE
        centres = batched_product(doubt, rows) / total
        return total, centres, (batched_product(doubt, rows.mul_(rows)) / total - centres.square()).clamp_min(0)


def sample_rows(design: Tensor, labels: Tensor, classes: int, dtype: torch.dtype) -> tuple[Tensor, RowSample]:
    """An orthonormal basis for each cell's weights, [cells, width, rank], and the sample in that basis."""
    cells, count, width = design.shape
    class_sizes = labels.bincount(minlength=classes)
    size = sample_size(count, width, classes)
    if size == count:
        rows, row_labels = design.to(dtype), labels.expand(cells, -1)
        weights = rows.new_full((cells, count), 1 / count)
    else:
        # Rare classes and far-out rows carry curvature out of all proportion to their number.
        energy = torch.linalg.vector_norm(design, dim=2, dtype=dtype).square()
        importance = (energy / width + 0.3) * class_sizes[labels].rsqrt()
        running = importance.cumsum(1, dtype=torch.float64)
        ticks = (torch.arange(size, device=design.device) + 0.5) * (running[:, -1:] / size)
        chosen = torch.searchsorted(running, ticks)
        starts = torch.arange(cells, device=design.device)[:, None] * count
        rows = design.flatten(0, 1).index_select(0, (starts + chosen).flatten()).view(cells, size, width).to(dtype)
        row_labels = labels[chosen]
        weights = (running[:, -1:] / (size * count) / importance.gather(1, chosen)).to(dtype)
    # With fewer rows than features, the optimum lies in the span of the rows.
    span = torch.linalg.qr(rows.mT).Q if count < width else None
    if span is not None:
        rows = batched_product(rows, span)
    spread, axes = torch.linalg.eigh(_within_class_covariance(rows, row_labels, weights, classes))
    sample = RowSample(batched_product(rows, axes), weights[:, None], spread.clamp_min(0)[:, None])
    return (axes if span is None else span @ axes), sample


def _within_class_covariance(rows: Tensor, labels: Tensor, weights: Tensor, classes: int) -> Tensor:
    membership = rows.new_zeros(len(rows), classes, rows.shape[1]).scatter_(1, labels[:, None], weights[:, None])
    sums = batched_product(membership, rows)
    means = sums / membership.sum(2, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)
    return batched_product((rows * weights[..., None]).mT.contiguous(), rows) - means.mT @ sums
