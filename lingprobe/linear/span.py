"""The span of each cell's rows, where the weights of every penalised linear probe lie, whatever its labels.

A vector of weights is held either as it is, or as a combination of the rows. The second form needs only the rows' Gram
matrix, which then serves every penalty, fold and label column.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.linear.grid import Features, PerCell, weighted_mean
from lingprobe_kernels import Design, Operations, batched_product, one_thread, times_transposed

# CUDA decomposes a whole batch of matrices in one launch only up to this size.
RANK = 32
_JITTER = 1e-5
_VECTORS = 16  # that a fit holds at once


def gram_pays(rows: int, width: int, classes: int, searches: bool, device: torch.device) -> bool:
    """Whether its products save more than they cost, in a search for the penalty or else in one fit.

    In a GPU's time hardly anything counts but launches, and the matrix halves those of products.
    """
    if device.type != "cpu":
        return rows <= 2 * width
    outputs = 1 if classes <= 2 else classes
    # Nanoseconds for each activation on one core: the matrix and its passes, against passes over the rows.
    passes = 12 + (13 if searches else 2) * outputs
    return rows / 60 + passes * rows / width < (20 + 30 * outputs if searches else 14 + 4 * outputs)


def span_bytes(rows: int, width: int, columns: int, as_gram: bool, dtype: torch.dtype) -> int:
    """For one cell, with `columns` outputs over all its fits. Dropping finished cells copies those that are left."""
    matrix, vector = (rows * rows, 2 * rows) if as_gram else (rows * width, width)
    working = (_VECTORS * columns + 4 * RANK) * (vector + rows)
    return dtype.itemsize * (rows * width * as_gram + 5 * matrix // 2 + working)


@dataclass(frozen=True)
class StandardRows(PerCell):
    """(features - centre) · scale - mean"""

    values: Tensor  # [cells, rows, width]
    centre: Tensor  # [cells, width], as are the rest
    scale: Tensor
    mean: Tensor

    @classmethod
    def of(cls, ops: Operations, features: Features, centre: Tensor, dtype: torch.dtype) -> StandardRows:
        scale = features.inverse_deviation(features.variances(ops, centre))
        design = Design.empty(features.cells, len(features.rows), features.width, dtype, centre.device)
        ops.standardise(features.values, features.rows, centre, scale.to(centre.dtype), design)
        mean = weighted_mean(design.values, features.weights, axis=1)
        return cls(design.values.sub_(mean[:, None]), centre, scale, mean)

    def probe(self, weights: Tensor, intercept: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients and intercepts that give the same outputs from `features - centre`."""
        return weights * self.scale[:, None], intercept - (weights * self.mean[:, None]).sum(2)


@dataclass(frozen=True)
class Span(PerCell):
    """Vectors are [cells, parts, ..., size]. One part is the weights; two are each row's share in them, then outputs.

    Either way, a dot product is that of one vector's first part with another's last. What is given or returned for
    each row or axis has the same layout, with one part.
    """

    matrix: Tensor  # the rows, [cells, rows, width], or their Gram matrix
    is_gram: bool
    axes: Tensor  # [cells, parts, rank, size]: orthonormal vectors, close to the leading principal axes
    moments: Tensor  # [cells, 2 · rank + 1, rows]: the rows' coordinates on those axes, their squares, and 1

    @classmethod
    def of(cls, matrix: Tensor, is_gram: bool) -> Span:
        """One step of subspace iteration, from a few of the rows. No label has a part in it."""
        cells, count, width = matrix.shape
        rank = min(RANK, count, width)
        few = matrix[:, None, : count // rank * rank : count // rank]
        bare = cls(matrix, is_gram, matrix.new_empty(cells), matrix.new_empty(cells))
        axes = _orthonormal(bare.combination(_orthonormal(few if is_gram else bare.outputs(few))))
        outputs = bare.outputs(axes)
        with one_thread():
            turn = torch.linalg.eigh(_lifted(outputs @ outputs.mT)).eigenvectors.mT
        outputs = (turn @ outputs)[:, 0]
        moments = torch.cat([outputs, outputs.square(), torch.ones_like(outputs[:, :1])], dim=1)
        return cls(matrix, is_gram, turn @ axes, moments)

    def zeros(self, *shape: int) -> Tensor:
        return self.axes.new_zeros(*self.axes.shape[:2], *shape, self.axes.shape[3])

    def combination(self, shares: Tensor) -> Tensor:
        """The sum of the rows, each times its share."""
        if self.is_gram:
            return torch.cat([shares, _times_transposed(shares, self.matrix)], dim=1)
        return batched_product(shares.flatten(1, -2), self.matrix).view(*shares.shape[:-1], -1)

    def gradient(self, residuals: Tensor, weights: Tensor, l2: Tensor) -> Tensor:
        """Of the penalised loss. The two terms nearly cancel, which is best done before a product rounds them."""
        if self.is_gram:
            return self.combination(torch.addcmul(residuals, weights[:, :1], l2))
        return self.combination(residuals).addcmul_(weights, l2)

    def outputs(self, vectors: Tensor) -> Tensor:
        """Their products with the rows."""
        return vectors[:, 1:] if self.is_gram else _times_transposed(vectors, self.matrix)

    def coordinates(self, vectors: Tensor) -> Tensor:
        return _times_transposed(vectors[:, :1], self.axes[:, -1])

    def along_axes(self, coordinates: Tensor) -> Tensor:
        return (coordinates.flatten(2, -2) @ self.axes).unflatten(2, coordinates.shape[2:-1])

    def weighted_moments(self, row_weights: Tensor) -> Tensor:
        return _times_transposed(row_weights, self.moments)


def _times_transposed(vectors: Tensor, matrix: Tensor) -> Tensor:
    return times_transposed(vectors.flatten(1, -2), matrix).view(*vectors.shape[:-1], -1)


def _orthonormal(vectors: Tensor) -> Tensor:
    """By a Cholesky factor, which a GPU finds far sooner than QR. A vector that the others span comes out short."""
    overlaps = _lifted((vectors[:, :1] @ vectors[:, -1:].mT).double())
    with one_thread():
        factor = torch.linalg.cholesky_ex(overlaps).L
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        return torch.linalg.solve_triangular(factor, identity, upper=False).to(vectors.dtype) @ vectors


def _lifted(overlaps: Tensor) -> Tensor:
    """Positive definite despite rounding, and with the same eigenvectors."""
    diagonal = overlaps.diagonal(dim1=-2, dim2=-1)
    diagonal += diagonal.amax(-1, keepdim=True) * _JITTER + 1e-8
    return overlaps
