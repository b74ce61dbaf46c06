"""What reads the raw features row by row: their variances, the standardised `Design`, and fitted probes' outputs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe_kernels.matmul import batched_product
from lingprobe_kernels.memory import allocate, piece_size

# The CPU's loop reads whole tiles, and so up to this many rows and columns past the last.
OVERREAD = 128
# The typical error of a feature whose variance is 1.
_ROUNDING = {torch.int16: 1e-4, torch.float16: 2e-4}


@dataclass(frozen=True)
class Design:
    """Floats, or whole numbers in a unit that each row has to itself."""

    values: Tensor  # [cells, rows, width], each cell contiguous
    units: Tensor | None = None  # [cells, rows], for int16 values
    exact_weights: bool = False  # forbids rounding the weights as coarsely as int16 values are

    @classmethod
    def empty(cls, cells: int, rows: int, width: int, dtype: torch.dtype, device: torch.device) -> "Design":
        shape = cells, rows, width
        if dtype.is_floating_point:
            return cls(allocate(shape, dtype, device))
        values = allocate((math.prod(shape) + OVERREAD * (width + 1),), dtype, device)
        return cls(values[: math.prod(shape)].view(shape), allocate((cells, rows), torch.float32, device))

    @property
    def dtype(self) -> torch.dtype:
        """What to compute in."""
        return torch.promote_types(self.values.dtype, torch.float32)

    @property
    def rounding(self) -> float:
        return _ROUNDING.get(self.values.dtype, 0.0)

    def __getitem__(self, index: slice | Tensor | tuple[slice | Tensor, slice | Tensor]) -> "Design":
        """Some cells, or some cells and rows."""
        return Design(self.values[index], None if self.units is None else self.units[index], self.exact_weights)

    def floats(self) -> Tensor:
        values = self.values.to(self.dtype)
        return values if self.units is None else values.mul_(self.units[..., None])

    def row_sizes(self) -> Tensor:
        """[cells, rows], roughly in proportion to the rows' norms."""
        return torch.linalg.vector_norm(self.values, dim=2, dtype=self.dtype) if self.units is None else self.units


def variances(features: Tensor, rows: Tensor, centre: Tensor) -> Tensor:
    """Of `features[rows]`: [cells, width], fp64. The arguments are as for `moments`."""
    return means_and_variances(features, rows, centre)[1]


def means_and_variances(features: Tensor, rows: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """The same, with the means as measured from `centre`."""
    sums, squares = torch.zeros(2, *centre.shape, dtype=torch.float64, device=centre.device)
    for _, piece in centred_pieces(features, rows, centre):
        sums += piece.sum(0)
        squares += piece.mul_(piece).sum(0)
    return sums / len(rows), squares / len(rows) - (sums / len(rows)).square()


def standardise(features: Tensor, rows: Tensor, centre: Tensor, scale: Tensor, design: Design) -> None:
    """Fill `design` with (features[rows] - centre) · scale."""
    for part, piece in centred_pieces(features, rows, centre):
        torch.mul(piece, scale, out=design.values[:, part].transpose(0, 1))


def project(features: Tensor, rows: Tensor, centre: Tensor, slopes: Tensor) -> Tensor:
    """slopes · (features[rows] - centre), as [cells, outputs, n].

    slopes: [cells, outputs, width]; the other arguments are as for `moments`
    """
    outputs = slopes.new_empty(*slopes.shape[:2], len(rows))
    for part, piece in centred_pieces(features, rows, centre):
        outputs[..., part] = batched_product(slopes, piece.permute(1, 2, 0).to(slopes.dtype))
    return outputs


def centred_pieces(features: Tensor, rows: Tensor, centre: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """`features[rows] - centre` as (which of `rows`, [r, cells, width]). Each piece overwrites the last."""
    step = min(max(piece_size(features.device) // centre.numel(), 1), len(rows))
    centred = allocate((step, *centre.shape), centre.dtype, centre.device)
    gathered = centred if features.dtype == centre.dtype else torch.empty_like(centred, dtype=features.dtype)
    consecutive = features.is_cpu and bool((rows.diff() == 1).all())
    for start in range(0, len(rows), step):
        chosen = rows[start : start + step]
        if consecutive:
            piece = features[int(chosen[0]) :][: len(chosen)]
        else:
            piece = torch.index_select(features, 0, chosen, out=gathered[: len(chosen)])
        yield slice(start, start + step), torch.sub(piece, centre, out=centred[: len(chosen)])
