"""The activations that a solver reads, and their statistics."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe_kernels import Operations, centred_pieces, free_bytes

_CENTRE_ROWS = 15
_SMALLEST_BUDGET = 2**25
_CPU_BUDGET = 2**28
GPU_SCRATCH = 3  # the most that a solver takes on a GPU, as a multiple of the activations that it is given


@dataclass(frozen=True)
class Features:
    """Some rows of a grid of activations. Choosing rows or cells copies nothing."""

    values: Tensor  # [all rows, cells, width]
    rows: Tensor
    weights: Tensor | None = None  # of those rows in a fit: fp64, above 0

    @classmethod
    def of(cls, values: Tensor) -> "Features":
        return cls(values, torch.arange(len(values), device=values.device))

    @property
    def cells(self) -> int:
        return self.values.shape[1]

    @property
    def width(self) -> int:
        return self.values.shape[2]

    @property
    def dtype(self) -> torch.dtype:
        """What to compute in: 16-bit activations overflow when squared."""
        needs_fp64 = self.values.itemsize > (4 if self.values.is_floating_point() else 2)
        return torch.float64 if needs_fp64 else torch.float32

    def take(self, rows: Tensor | slice) -> "Features":
        return Features(self.values, self.rows[rows], None if self.weights is None else self.weights[rows])

    def select(self, cells: slice) -> "Features":
        return Features(self.values[:, cells], self.rows, self.weights)

    def group_size(self, bytes_per_cell: int) -> int:
        """How many cells to fit together, given the working memory that each needs."""
        if self.values.is_cuda:  # each group costs as many launches as the whole grid would
            budget = min(GPU_SCRATCH * max(self.values.nbytes, _SMALLEST_BUDGET), free_bytes(self.values.device) // 2)
        else:
            budget = min(max(self.values.nbytes, _SMALLEST_BUDGET), _CPU_BUDGET)
        groups = -(-self.cells // max(budget // bytes_per_cell, 1))
        return -(-self.cells // groups)

    def centre(self) -> Tensor:
        """A typical value of each feature, to subtract before squaring.

        The intercept is free, so any value near the mean will do. A median of a few rows needs no pass
        over the data, and turns a constant feature into exact zeros.
        """
        few = self.rows[:: -(-len(self.rows) // _CENTRE_ROWS)]
        if self.weights is not None:  # rows that hardly count may lie anywhere
            running = self.weights.cumsum(0)
            few = self.rows[
                torch.searchsorted(running, running[-1] * torch.linspace(0.03, 0.97, _CENTRE_ROWS, device=few.device))
            ]
        return self.values[few].to(self.dtype).median(0).values

    def centred(self, centre: Tensor) -> Iterator[tuple[slice, Tensor]]:
        return centred_pieces(self.values, self.rows, centre)

    def variances(self, ops: Operations, centre: Tensor) -> Tensor:
        if self.weights is None:
            return ops.variances(self.values, self.rows, centre)
        shares, sums = self.weights / self.weights.sum(), self.weights.new_zeros(2, centre.numel())
        for part, piece in self.centred(centre):
            own, flat = shares[part].to(piece.dtype), piece.flatten(1)
            sums[0] += own @ flat
            sums[1] += own @ flat.square_()
        return (sums[1] - sums[0].square()).view_as(centre)

    def require_finite(self, summary: Tensor) -> None:
        """`summary` is anything that every value went into, so that good data costs no pass of its own."""
        if summary.isfinite().all():
            return
        for part, piece in self.centred(summary.new_zeros(self.cells, self.width, dtype=self.dtype)):
            if len(bad := (~piece.isfinite()).flatten(1).any(1).nonzero()):
                kind = "NaN" if piece[bad[0]].isnan().any() else "an infinite value"
                raise InputError(f"the activations contain {kind}, first in row {int(self.rows[part][bad[0]])}")
        raise InputError(f"the activations are too large to compute with in {self.dtype}; scale them down")

    def inverse_deviation(self, variance: Tensor) -> Tensor:
        """What standardises each feature. It is 0 for a constant one, which thus gets no weight."""
        self.require_finite(variance)
        return torch.where(variance > torch.finfo(self.dtype).tiny, variance.rsqrt(), 0.0)
