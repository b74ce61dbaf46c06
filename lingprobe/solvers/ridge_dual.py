"""Ridge with fewer rows than features, solved for a weight on each row: the smaller system."""

import torch
from torch import Tensor

from lingprobe.solvers.features import Features
from lingprobe.solvers.refinement import refined_solution
from lingprobe_kernels import Operations
from lingprobe_kernels.design.reference import Design
from lingprobe_kernels.matmul import batched_product


class DualSystem:
    """Answers what `PrimalSystem` does."""

    def __init__(
        self, ops: Operations, features: Features, centre: Tensor, targets: Tensor, row_sets: tuple[Tensor, ...]
    ) -> None:
        self._ops, self._targets, self._row_sets = ops, targets.double(), row_sets
        self._scale = features.inverse_deviation(ops.variances(features.values, features.rows, centre))
        design = Design.empty(features.cells, len(targets), features.width, centre.dtype, centre.device)
        ops.standardise(features.values, features.rows, centre, self._scale.to(centre.dtype), design)
        self._mean = design.values.mean(1, keepdim=True)
        self._rows = design.values.sub_(self._mean)
        self._products = batched_product(self._rows, self._rows.mT)

    def held_out_excess(self, path: Tensor) -> Tensor:
        kept, held = self._row_sets
        products = self._products[:, :, kept].double()
        products -= products[:, kept].mean(1, keepdim=True)
        products -= products.mean(2, keepdim=True)
        targets = self._targets - self._targets[kept].mean(0)
        sides = targets[kept].expand(len(products), -1, -1)
        shares = self._ops.ridge_solve(products[:, kept] / len(kept), sides, path) / len(kept)
        predicted = (products[:, held] @ shares.transpose(1, 2).flatten(2)).unflatten(2, (path.shape[1], -1))
        errors = (predicted - targets[held, None]).square().mean(1).sum(2)
        return (errors - targets[held].var(0, correction=0).sum()).nan_to_num(torch.inf)

    def solve(self, l2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        cells, count, _ = self._rows.shape
        sides = (self._targets - self._targets.mean(0)).expand(cells, -1, -1)

        def weights(shares: Tensor) -> Tensor:
            return (shares.mT.to(self._rows.dtype) @ self._rows) / count

        def residual(shares: Tensor) -> Tensor:
            return sides - (weights(shares) @ self._rows.mT).mT - shares.mean(1, keepdim=True)

        # Centred rows sum to zero. The constant lifts that direction's eigenvalue, and changes no solution.
        shares, accurate = refined_solution((self._products + 1).div_(count), l2, sides, residual)
        found = weights(shares).double()
        return found * self._scale[:, None], self._targets.mean(0) - (found * self._mean).sum(2), accurate
