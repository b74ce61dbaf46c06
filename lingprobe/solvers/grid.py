"""Fitted linear probes, one per cell, and what they predict."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from lingprobe.solvers.features import Features
from lingprobe_kernels.matmul import batched_product, full_precision
from lingprobe_kernels.memory import piece_size

_ROWS_PER_PRODUCT = 1024


@dataclass(frozen=True)
class ProbeGrid:
    """outputs = slopes · (x - centre) + offsets. Centring first keeps large means from eating the precision."""

    centre: Tensor  # [cells, width]
    slopes: Tensor  # [cells, outputs, width]
    offsets: Tensor  # [cells, outputs]
    l2: Tensor  # [cells], as are the next two
    iterations: Tensor
    converged: Tensor

    @classmethod
    def join(cls, parts: Sequence["ProbeGrid"]) -> "ProbeGrid":
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def to(self, device: torch.device) -> "ProbeGrid":
        return ProbeGrid(*(getattr(self, field.name).to(device) for field in fields(self)))

    def overwrite(self, cell: int, alone: "ProbeGrid") -> None:
        for field in fields(self):
            getattr(self, field.name)[cell] = getattr(alone, field.name)[0]

    def intercepts(self) -> Tensor:
        """The offsets for uncentred features."""
        return (self.offsets - (self.slopes.double() @ self.centre.double()[..., None])[..., 0]).to(self.slopes)

    def outputs(self, features: Features) -> Tensor:
        """[rows, cells, outputs]"""
        result = self.offsets.new_empty(len(features.rows), *self.offsets.shape)
        for rows, cells, piece in self._pieces(features):
            result[rows, cells] = piece.permute(2, 0, 1)
        return result

    def top_classes(self, features: Features) -> Tensor:
        """[rows, cells]: the first largest output, without ever holding all of them."""
        result = features.rows.new_empty(features.cells, len(features.rows))
        for rows, cells, piece in self._pieces(features):
            result[cells, rows] = piece.max(1).indices
        return result.T

    def _pieces(self, features: Features) -> Iterator[tuple[slice, slice, Tensor]]:
        """(which rows, which cells, their outputs as [cells, outputs, rows])"""
        dtype = torch.promote_types(features.dtype, self.centre.dtype)
        step = max(piece_size(self.centre.device) // (_ROWS_PER_PRODUCT * features.width), 1)
        for first in range(0, features.cells, step):
            cells = slice(first, first + step)
            group = features.select(cells)
            for rows, centred in group.centred(self.centre[cells].to(dtype)):
                with full_precision(centred.device):
                    piece = batched_product(self.slopes[cells], centred.permute(1, 2, 0).to(self.slopes.dtype))
                group.require_finite(piece[:, 0].sum())
                yield rows, cells, piece + self.offsets[cells, :, None]
