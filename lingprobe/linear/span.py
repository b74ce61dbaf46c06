"""The span of each cell's rows, where the weights of every penalised linear probe lie, whatever its labels.

A vector of weights is held either as it is, or as a combination of the rows. The second form needs only the rows' Gram
matrix, which then serves every penalty, fold and label column.

Iterations magnify rounding until it can tip a penalty, and torch rounds differently on each number of threads. So only
the products with the matrix, which do not, run on more than one.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.linear.folds import FOLDS
from lingprobe.linear.grid import Features, PerCell, weighted_mean
from lingprobe_kernels import Design, Operations, one_thread, set_own_threads

# CUDA decomposes a whole batch of matrices in one launch only up to this size.
_RANK = 32
_JITTER = 1e-5
_VECTORS = 16  # that a fit holds at once
_MIN_NUMBERS_IN_16_BITS = 2**16


class Plan(NamedTuple):
    """How to hold a cell's rows. Its own shape decides, so that its result does not depend on the other cells."""

    rows: int
    width: int
    columns: int  # the outputs of all its fits
    as_gram: bool
    dtype: torch.dtype  # of the standardised rows
    copies: int  # of the matrix: on some back ends, dropping the finished cells copies the others

    @classmethod
    def of(cls, ops: Operations, features: Features, outputs: int, searches: bool, device: torch.device) -> Plan:
        rows, width = len(features.rows), features.width
        if device.type != "cpu":  # where little counts but launches, and the matrix spares one product of two
            as_gram = rows <= 2 * width
        elif searches:  # nanoseconds on one core for each activation, over a typical number of iterations
            as_gram = rows / 55 + (8 + 4 * outputs) * rows / width < 9 + 5 * outputs
        else:
            as_gram = rows / 55 + (9 + 1.5 * outputs) * rows / width < 4 + 3 * outputs
        in_16_bits = ops.feature_dtype == torch.int16 and not as_gram and rows * width >= _MIN_NUMBERS_IN_16_BITS
        dtype = ops.feature_dtype if in_16_bits else torch.promote_types(ops.feature_dtype, torch.float32)
        return cls(
            rows,
            width,
            outputs * (FOLDS if searches else 2),
            as_gram,
            dtype,
            1 if ops.name == "numba" and rows * min(rows, width) >= _MIN_NUMBERS_IN_16_BITS else 3,
        )

    @property
    def gram_bytes(self) -> int:
        return self.as_gram * self.rows**2 * self.dtype.itemsize

    @property
    def bytes_per_cell(self) -> int:
        rows, width, size = self.rows, self.width, self.dtype.itemsize
        working = (_VECTORS * self.columns + 4 * _RANK) * (rows + (2 * rows if self.as_gram else width)) * max(size, 4)
        if self.as_gram:
            return working + rows * width * size + self.copies * self.gram_bytes
        return working + rows * width * size * self.copies


@dataclass(frozen=True)
class StandardRows:
    """(features - centre) · scale - mean"""

    design: Design
    centre: Tensor  # [cells, width], as are the rest
    scale: Tensor
    mean: Tensor  # 0 for rows in 16 bits

    @classmethod
    def of(cls, ops: Operations, features: Features, centre: Tensor, dtype: torch.dtype) -> StandardRows:
        if dtype.is_floating_point:
            variances = features.variances(ops, centre)
        else:  # whole numbers cannot be centred afterwards
            means, variances = features.means_and_variances(ops, centre)
            centre = centre + means.to(centre.dtype)
        scale = features.inverse_deviation(variances)
        design = Design.empty(features.cells, len(features.rows), features.width, dtype, centre.device)
        ops.standardise(features.values, features.rows, centre, scale.to(centre.dtype), design)
        if design.units is not None:
            return cls(design, centre, scale, torch.zeros_like(centre))
        mean = weighted_mean(design.values, features.weights, axis=1)
        design.values.sub_(mean[:, None])
        return cls(design, centre, scale, mean)

    def probe(self, weights: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients and intercepts that give the same outputs from `features - centre`."""
        return weights * self.scale[:, None], intercept - (weights * self.mean[:, None]).sum(2)


@dataclass(frozen=True)
class Span(PerCell):
    """Vectors are [cells, parts, ..., size]. One part is the weights; two are each row's share in them, then outputs.

    Either way, a dot product is that of one vector's first part with another's last. What is given or returned for
    each row or axis has the same layout, with one part.
    """

    ops: Operations
    matrix: Design  # the rows, or their Gram matrix
    is_gram: bool
    threads: int  # for the products with it
    axes: Tensor  # [cells, parts, rank, size]: orthonormal vectors, close to the leading principal axes
    moments: Tensor  # [cells, 2 · rank + 1, rows]: the rows' coordinates on those axes, their squares, and 1
    cells: Tensor | None = None  # of the matrix, where not all are wanted
    zero_sum: bool = False  # whether the outputs of a fit sum to zero, so that the last needs no product

    @classmethod
    def of(cls, ops: Operations, rows: Design, gram: Tensor | None) -> Span:
        matrix, unset = rows if gram is None else Design(gram), rows.values[:, 0, 0]
        return cls(ops, matrix, gram is not None, torch.get_num_threads(), unset, unset)._with_axes()

    @one_thread()
    def _with_axes(self) -> Span:
        """The axes are one step of subspace iteration from a few of the rows. No label has a part in them."""
        count, rank = self.matrix.values.shape[1], min(_RANK, *self.matrix.values.shape[1:])
        few = self.matrix[:, : count // rank * rank : count // rank].floats().contiguous()[:, None]
        shares = _orthonormal(few if self.is_gram else self.outputs(few))
        combined = self.combination(shares)
        axes = _orthonormal(combined)
        # Without a Gram matrix, a product with the rows is spared by taking them to lie in the span of the shares.
        outputs = self.outputs(axes) if self.is_gram else (axes @ combined.mT) @ shares
        turn = torch.linalg.eigh(_lifted(outputs @ outputs.mT)).eigenvectors.mT
        outputs = (turn @ outputs)[:, 0]
        moments = torch.cat([outputs, outputs.square(), torch.ones_like(outputs[:, :1])], dim=1)
        return replace(self, axes=turn @ axes, moments=moments)

    def select(self, cells: Tensor) -> Span:
        if self.ops.name == "numba":  # whose loops read the cells where they lie
            return replace(super().select(cells), cells=cells if self.cells is None else self.cells[cells])
        return replace(super().select(cells), matrix=self.matrix[cells])

    def zeros(self, *shape: int) -> Tensor:
        return self.axes.new_zeros(*self.axes.shape[:2], *shape, self.axes.shape[3])

    def combination(self, shares: Tensor) -> Tensor:
        """The sum of the rows, each times its share."""
        return self._times(self.ops.row_outputs if self.is_gram else self.ops.row_combinations, shares)

    def gradient(self, residuals: Tensor, weights: Tensor, l2: Tensor) -> Tensor:
        """Of the penalised loss. The two terms nearly cancel, which is best done before a product rounds them."""
        if self.is_gram:
            return self.combination(torch.addcmul(residuals, weights[:, :1], l2))
        return self.combination(residuals).addcmul_(weights, l2)

    def outputs(self, vectors: Tensor) -> Tensor:
        """Their products with the rows."""
        return vectors[:, 1:] if self.is_gram else self._times(self.ops.row_outputs, vectors)

    def coordinates(self, vectors: Tensor) -> Tensor:
        return _times_transposed(vectors[:, :1], self.axes[:, -1])

    def along_axes(self, coordinates: Tensor) -> Tensor:
        return (coordinates.flatten(2, -2) @ self.axes).unflatten(2, coordinates.shape[2:-1])

    def weighted_moments(self, row_weights: Tensor) -> Tensor:
        return _times_transposed(row_weights, self.moments)

    def _times(self, multiply: Callable[[Design, Tensor, Tensor | None], Tensor], vectors: Tensor) -> Tensor:
        """A product with the Gram matrix comes back as the second part, after what it was made from."""
        spares_last = self.zero_sum and vectors.is_cpu
        own = vectors[..., :-1, :] if spares_last else vectors
        others = torch.get_num_threads()
        set_own_threads(self.threads)
        try:
            products = multiply(self.matrix, own.flatten(1, -2), self.cells).view(*own.shape[:-1], -1)
        finally:
            set_own_threads(others)
        products = torch.cat([own, products], dim=1) if self.is_gram else products
        return torch.cat([products, products.sum(-2, keepdim=True).neg_()], dim=-2) if spares_last else products


def _times_transposed(vectors: Tensor, matrix: Tensor) -> Tensor:
    return torch.bmm(vectors.flatten(1, -2), matrix.mT).view(*vectors.shape[:-1], -1)


def _orthonormal(vectors: Tensor) -> Tensor:
    """By a Cholesky factor, which a GPU finds far sooner than QR. A vector that the others span comes out short."""
    overlaps = _lifted((vectors[:, :1] @ vectors[:, -1:].mT).double())
    factor = torch.linalg.cholesky_ex(overlaps).L
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    return torch.linalg.solve_triangular(factor, identity, upper=False).to(vectors.dtype) @ vectors


def _lifted(overlaps: Tensor) -> Tensor:
    """Positive definite despite rounding, and with the same eigenvectors."""
    diagonal = overlaps.diagonal(dim1=-2, dim2=-1)
    diagonal += diagonal.amax(-1, keepdim=True) * _JITTER + 1e-8
    return overlaps
