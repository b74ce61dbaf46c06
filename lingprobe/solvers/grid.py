"""Fitted linear probes, one per cell, and what they predict."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.backend import operations_for
from lingprobe.solvers.features import Features
from lingprobe.solvers.per_cell import CellRecord
from lingprobe_kernels import full_precision, piece_size

_ROWS_PER_PRODUCT = 1024


@dataclass(frozen=True)
class ProbeGrid(CellRecord):
    """outputs = slopes · (x - centre) + offsets. Centring first keeps large means from eating the precision."""

    centre: Tensor  # [cells, width]
    slopes: Tensor  # [cells, outputs, width]
    offsets: Tensor  # [cells, outputs]
    l2: Tensor  # [cells], as are the rest
    iterations: Tensor
    converged: Tensor
    validation: Tensor  # accuracy or R² on held-out training rows, of a fit to the others; NaN if none were held out

    def intercepts(self) -> Tensor:
        """The offsets for uncentred features."""
        return (self.offsets - (self.slopes.double() @ self.centre.double()[..., None])[..., 0]).to(self.slopes)

    def outputs(self, features: Features, backend: str = "auto") -> Tensor:
        """[rows, cells, outputs]"""
        result = self.offsets.new_empty(len(features.rows), *self.offsets.shape)
        for rows, cells, piece in self._pieces(features, backend):
            result[rows, cells] = piece.permute(2, 0, 1)
        return result

    def top_classes(self, features: Features, backend: str = "auto") -> Tensor:
        """[rows, cells]: the first largest output, without ever holding all of them."""
        result = features.rows.new_empty(features.cells, len(features.rows))
        for rows, cells, piece in self._pieces(features, backend):
            result[cells, rows] = piece.max(1).indices
        return result.T

    def probabilities(self, features: Features, labels: Tensor, backend: str) -> Tensor:
        """[rows, cells]: of each row's own label."""
        result = self.offsets.new_empty(features.cells, len(features.rows))
        for rows, cells, piece in self._pieces(features, backend):
            result[cells, rows] = piece.softmax(1).gather(1, labels[rows].expand(len(piece), 1, -1))[:, 0]
        return result.T

    def _pieces(self, features: Features, backend: str) -> Iterator[tuple[slice, slice, Tensor]]:
        """(which rows, which cells, their outputs as [cells, outputs, rows])"""
        dtype = torch.promote_types(features.dtype, self.centre.dtype)
        size, outputs = piece_size(self.centre.device), self.slopes.shape[1]
        is_small = len(features.rows) * self.centre.numel() < size  # not worth loading compiled code for
        project = operations_for("torch" if is_small else backend, self.centre.device).project
        step = max(size // (min(_ROWS_PER_PRODUCT, len(features.rows) or 1) * max(features.width, outputs)), 1)
        total = self.offsets.new_zeros(())
        for first in range(0, features.cells, step):
            cells = slice(first, first + step)
            group, centre = features.select(cells), self.centre[cells].to(dtype)
            at_once = max(size // (group.cells * outputs), 1)
            for start in range(0, len(group.rows), at_once):
                rows = slice(start, start + at_once)
                with full_precision(centre.device):
                    piece = project(group.values, group.rows[rows], centre, self.slopes[cells])
                total += piece[:, 0].sum()
                yield rows, cells, piece + self.offsets[cells, :, None]
        features.require_finite(total)
