"""The cross-entropy of a group of cells, as the optimiser sees it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lingprobe.solvers.basis import Basis, Eigenvectors
from lingprobe.solvers.curvature import LabelledRows, RowSample, sample_rows
from lingprobe.solvers.per_cell import PerCell
from lingprobe_kernels import CudaGraphs, Operations, has_triton_products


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
    def of(cls, operations: Operations, data: LabelledRows) -> "SoftmaxProblem":
        """Labels shape the basis and the curvature, and so every unfinished fit: give no rows that will score one."""
        basis, sample = sample_rows(operations, data)
        device = data.labels.device
        replays = operations.name == "triton" and device.type == "cuda" and has_triton_products(device)
        cells = torch.arange(len(sample.weights), device=device)
        return cls(operations, data, cells, basis, sample, CudaGraphs(device) if replays else None)

    def on(self, data: LabelledRows) -> "SoftmaxProblem":
        """The same cells and basis, with other rows."""
        return replace(self, data=data)

    def widened(self, data: LabelledRows) -> "SoftmaxProblem":
        """On more rows. Eigenvectors fit the rows that they came from too well, so the curvature is sampled anew."""
        if len(data.labels) == len(self.data.labels) or not isinstance(self.basis, Eigenvectors):
            return self.on(data)
        return replace(self, data=data, sample=sample_rows(self.operations, data, self.basis)[1])

    def sharpened(self) -> "SoftmaxProblem":
        return self.on(replace(self.data, design=replace(self.data.design, exact_weights=True)))

    def prior(self) -> Tensor:
        """The point that ignores the features."""
        deviation, log_sizes = self.sample.deviation, self.data.class_sizes().clamp_min(0.01).log()
        point = deviation.new_zeros(len(self.cells), self.data.classes, deviation.shape[2] + 1)
        point[..., -1] = log_sizes - log_sizes.mean()
        return point

    def weights(self, point: Tensor) -> Tensor:
        """[cells, classes, width + 1], for the standardised features."""
        return _turn(point, self.basis.vectors)

    def point(self, weights: Tensor) -> Tensor:
        return _turn(weights, self.basis.coordinates)

    def loss(self, point: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """With its gradient. `cells` are the problem's own, with -1 for those that are no longer wanted."""
        data, evaluate = self.data, self.operations.softmax_xent
        loss, gradient = evaluate(data.design, data.labels, self.weights(point), cells, data.row_weights)
        if data.row_weights is not None:
            loss, gradient = loss / data.mean_weight, gradient / data.mean_weight
        return loss, self.point(gradient)

    def margins(self, point: Tensor) -> Tensor:
        return self.operations.margins(self.data.design, self.data.labels, self.weights(point), self.cells)


def _turn(weights: Tensor, turn: Callable[[Tensor], Tensor]) -> Tensor:
    return torch.cat([turn(weights[..., :-1]), weights[..., -1:]], dim=2)
