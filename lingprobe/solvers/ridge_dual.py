"""Ridge with fewer rows than features, solved for a weight on each row: the smaller system."""

import torch
from torch import Tensor

from lingprobe.solvers.features import Features
from lingprobe.solvers.metrics import weighted_mean, weighted_variance
from lingprobe.solvers.refinement import refined_solution
from lingprobe_kernels import Design, Operations, batched_product


class DualSystem:
    """Answers what `PrimalSystem` does. A weighted row enters the system times the root of its weight."""

    def __init__(
        self, ops: Operations, features: Features, centre: Tensor, targets: Tensor, row_sets: tuple[Tensor, ...]
    ) -> None:
        self._ops, self._features, self._targets, self._row_sets = ops, features, targets.double(), row_sets
        self._scale = features.inverse_deviation(features.variances(ops, centre))
        design = Design.empty(features.cells, len(targets), features.width, centre.dtype, centre.device)
        ops.standardise(features.values, features.rows, centre, self._scale.to(centre.dtype), design)
        self._mean = weighted_mean(design.values, features.weights, axis=1)[:, None]
        self._rows = design.values.sub_(self._mean)
        self._products = batched_product(self._rows, self._rows.mT)

    def held_out_excess(self, path: Tensor) -> Tensor:
        kept, held = self._row_sets
        weights, held_weights = (self._features.take(rows).weights for rows in self._row_sets)
        products, roots = self._products[:, :, kept].double(), self._roots(kept)
        products -= weighted_mean(products[:, kept], weights, axis=1)[:, None]
        products -= weighted_mean(products, weights, axis=2)[..., None]
        products *= roots.T / len(kept)
        targets = self._targets - weighted_mean(self._targets[kept], weights)
        sides = (targets[kept] * roots).expand(len(products), -1, -1)
        shares = self._ops.ridge_solve(products[:, kept].mul_(roots), sides, path)
        predicted = (products[:, held] @ shares.transpose(1, 2).flatten(2)).unflatten(2, (path.shape[1], -1))
        errors = weighted_mean((predicted - targets[held, None]).square(), held_weights, axis=1).sum(2)
        return (errors - weighted_variance(targets[held], held_weights).sum()).nan_to_num(torch.inf)

    def solve(self, l2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (cells, count, _), roots = self._rows.shape, self._roots(slice(None))
        target_mean = weighted_mean(self._targets, self._features.weights)
        sides = ((self._targets - target_mean) * roots).expand(cells, -1, -1)

        def weights(shares: Tensor) -> Tensor:
            return ((shares * roots).mT.to(self._rows.dtype) @ self._rows) / count

        def residual(shares: Tensor) -> Tensor:
            return sides - roots * ((weights(shares) @ self._rows.mT).mT + (shares * roots).mean(1, keepdim=True))

        # Centred rows sum to zero. The constant lifts that direction's eigenvalue, and changes no solution.
        matrix = (self._products + 1).mul_((roots * roots.T / count).to(self._products.dtype))
        shares, accurate = refined_solution(matrix, l2, sides, residual)
        found = weights(shares).double()
        return found * self._scale[:, None], target_mean - (found * self._mean).sum(2), accurate

    def _roots(self, rows: Tensor | slice) -> Tensor:
        """[rows, 1], with a mean square of 1."""
        weights = self._features.take(rows).weights
        return self._targets.new_ones(1, 1) if weights is None else (weights / weights.mean()).sqrt()[:, None]
