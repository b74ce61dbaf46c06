"""The penalised cross-entropy of a group of cells, as the optimiser sees it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lingprobe.solvers.basis import Basis
from lingprobe.solvers.curvature import ClassDiagonal, RowSample, sample_rows
from lingprobe.solvers.per_cell import PerCell
from lingprobe_kernels import Operations
from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.matmul import row_sums

_DAMPING = 0.1


@dataclass(frozen=True)
class LabelledRows:
    design: Design
    labels: Tensor
    classes: int

    def part(self, rows: slice) -> "LabelledRows":
        return LabelledRows(self.design[:, rows], self.labels[rows], self.classes)


@dataclass(frozen=True)
class SoftmaxProblem(PerCell):
    """A point is [cells, classes · (width + 1)]: each class's weights in the basis, then its intercept."""

    operations: Operations
    data: LabelledRows
    cells: Tensor  # of the design
    l2: Tensor
    basis: Basis
    sample: RowSample

    @classmethod
    def of(cls, operations: Operations, data: LabelledRows) -> "SoftmaxProblem":
        basis, sample = sample_rows(operations, data.design, data.labels, data.classes)
        cells = torch.arange(len(sample.weights), device=data.labels.device)
        return cls(operations, data, cells, sample.weights.new_zeros(len(cells)), basis, sample)

    def penalised(self, l2: Tensor) -> "SoftmaxProblem":
        return replace(self, l2=l2.to(self.l2.dtype))

    def on_rows(self, rows: slice) -> "SoftmaxProblem":
        return replace(self, data=self.data.part(rows))

    def sharpened(self) -> "SoftmaxProblem":
        return replace(self, data=replace(self.data, design=replace(self.data.design, exact_weights=True)))

    def prior(self) -> Tensor:
        """The point that ignores the features."""
        point = self.l2.new_zeros(len(self.cells), self.data.classes, self.sample.deviation.shape[2] + 1)
        log_sizes = self.data.labels.bincount(minlength=self.data.classes).clamp_min(0.01).log()
        point[..., -1] = log_sizes - log_sizes.mean()
        return point.flatten(1)

    def weights(self, point: Tensor) -> Tensor:
        """[cells, classes, width + 1], for the standardised features."""
        return _turn(self._by_class(point), self.basis.vectors)

    def evaluate(self, point: Tensor) -> tuple[Tensor, Tensor]:
        data = self.data
        loss, gradient = self.operations.softmax_xent(data.design, data.labels, self.weights(point), self.cells)
        slopes, gradient = self._by_class(point)[..., :-1], _turn(gradient, self.basis.coordinates)
        gradient[..., :-1].addcmul_(slopes, self.l2[:, None, None])
        return loss + self.l2 / 2 * row_sums(slopes.square().flatten(1)), gradient.flatten(1)

    def margins(self, point: Tensor) -> Tensor:
        return self.operations.margins(self.data.design, self.data.labels, self.weights(point), self.cells)

    def preconditioner(self, point: Tensor, gradient: Tensor) -> ClassDiagonal:
        # Far from the optimum a full Newton step saturates the softmax, which takes dozens of steps to undo.
        damping = _DAMPING * self.sample.deviation.shape[2] ** 0.5 * self._by_class(gradient).norm(dim=2, keepdim=True)
        return self.sample.preconditioner(self.cells, self._by_class(point), self.l2[:, None, None] + damping)

    def _by_class(self, point: Tensor) -> Tensor:
        return point.unflatten(1, (self.data.classes, -1))


def _turn(weights: Tensor, turn: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.cat([turn(weights[..., :-1]), weights[..., -1:]], dim=2)
