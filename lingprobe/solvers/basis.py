"""Orthonormal axes for each cell's weights, along which its features are close to uncorrelated."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.solvers.per_cell import PerCell
from lingprobe_kernels import batched_product, one_thread

# In a wider cell, finding every eigenvector costs more than the iterations that the weaker ones save.
_MOST_EIGENVECTORS = 256
_LEAST_VARIANCE = 1e-8


@dataclass(frozen=True)
class Eigenvectors(PerCell):
    axes: Tensor  # [cells, width, width]

    def coordinates(self, vectors: Tensor) -> Tensor:
        return batched_product(vectors, self.axes)

    def vectors(self, coordinates: Tensor) -> Tensor:
        return batched_product(coordinates, self.axes.mT)


@dataclass(frozen=True)
class Reflections(PerCell):
    """The axes I - left · rightᵀ: the leading eigenvectors, and then whatever completes them."""

    left: Tensor  # [cells, width, leading]
    right: Tensor

    def coordinates(self, vectors: Tensor) -> Tensor:
        return vectors - batched_product(batched_product(vectors, self.left), self.right.mT)

    def vectors(self, coordinates: Tensor) -> Tensor:
        return coordinates - batched_product(batched_product(coordinates, self.right), self.left.mT)


Basis = Eigenvectors | Reflections


def basis_for(deviations: Tensor) -> Basis:
    """The Gram matrix of `deviations`, [cells, n, width], is the covariance to take apart."""
    _, rows, width = deviations.shape
    if width <= _MOST_EIGENVECTORS:
        return Eigenvectors(_eigenvectors(deviations))
    return _completed(_leading_eigenvectors(deviations, min(max(width // 8, 64), _MOST_EIGENVECTORS, rows)))


def _eigenvectors(deviations: Tensor) -> Tensor:
    covariance = batched_product(deviations.mT.contiguous(), deviations)
    # This moves no eigenvector. Without it, rows that hardly differ leave numbers so small that LAPACK fails.
    covariance.diagonal(dim1=1, dim2=2).add_(_LEAST_VARIANCE)
    with one_thread():
        return torch.linalg.eigh(covariance).eigenvectors


@one_thread()
def _orthonormal(columns: Tensor) -> Tensor:
    return torch.linalg.qr(columns).Q


def _leading_eigenvectors(deviations: Tensor, count: int) -> Tensor:
    """By one step of subspace iteration from a few of the rows."""
    start = _orthonormal(deviations[:, :: deviations.shape[1] // count][:, :count].mT)
    span = _orthonormal(batched_product(batched_product(deviations, start).mT.contiguous(), deviations).mT)
    return batched_product(span, _eigenvectors(batched_product(deviations, span)))


@one_thread()
def _completed(leading: Tensor) -> Reflections:
    """The product of the Householder reflections that take the first axes to these, in compact form."""
    normals = torch.geqrf(leading).a.tril(-1)
    normals.diagonal(dim1=1, dim2=2).fill_(1)
    overlaps = (normals.mT @ normals).triu()
    overlaps.diagonal(dim1=1, dim2=2).div_(2)
    return Reflections(torch.linalg.solve_triangular(overlaps, normals, upper=True, left=False), normals)
