"""Ridge from the moments of the features, which take one pass and serve every penalty."""

from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.solvers.features import Features
from lingprobe.solvers.refinement import refined_solution
from lingprobe_kernels import HOST, Operations, allocate

# For wider cells, a second pass over the features costs less than factorising in fp64.
_WIDEST_UNREFINED = 256
# What rounding does to an entry of a correlation matrix, and what the weights may lose by it.
_NOISE_OVER_EPSILON = 1.7
_WEIGHT_ERROR = 1e-3


@dataclass(frozen=True)
class _Sums:
    """Over some rows: of x·xᵀ, of x·[y, 1]ᵀ and of [y, 1], with x measured from the cells' centres."""

    gram: Tensor
    cross: Tensor
    targets: Tensor

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(self.gram + other.gram, self.cross + other.cross, self.targets + other.targets)

    def means(self) -> tuple[Tensor, Tensor]:
        """Of the features, [cells, width, 1], and of the targets, [k]."""
        return self.cross[..., -1:] / self.targets[-1], self.targets[:-1] / self.targets[-1]

    def variances(self) -> Tensor:
        return self.gram.diagonal(dim1=1, dim2=2) / self.targets[-1] - self.means()[0][..., 0].square()

    def covariances(self, scale: Tensor, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
        """Of the features, multiplied by `scale`, with each other and with the targets."""
        (x_mean, y_mean), count, column = self.means(), self.targets[-1], scale[..., None]
        gram, mean, factor = allocate(self.gram.shape, dtype, scale.device), x_mean.to(dtype), column.to(dtype)
        gram.copy_(self.gram).mul_(factor / count).addcmul_(mean * factor, mean.mT, value=-1).mul_(factor.mT)
        return gram, (self.cross[..., :-1] / count - x_mean * y_mean) * column


class PrimalSystem:
    """`row_sets` is all rows, or the rows kept and the rows held out. The moments are summed in `centre`'s dtype."""

    def __init__(
        self, ops: Operations, features: Features, centre: Tensor, targets: Tensor, row_sets: tuple[Tensor, ...]
    ) -> None:
        def sums(rows: Tensor) -> _Sums:
            columns = torch.nn.functional.pad(targets[rows], (0, 1), value=1.0)
            if features.weights is None:
                return _Sums(
                    *ops.moments(features.values, features.rows[rows], centre, columns), columns.double().sum(0)
                )
            weights = features.weights[rows]
            roots = weights.sqrt().to(centre.dtype)[:, None]
            scaled = Features.of((features.values[features.rows[rows]] - centre).mul_(roots[..., None]))
            moments = ops.moments(scaled.values, scaled.rows, torch.zeros_like(centre), columns * roots)
            return _Sums(*moments, weights @ columns.double())

        self._ops, self._sums = ops, [sums(rows) for rows in row_sets]
        self._features, self._centre, self._targets = features, centre, targets
        self._total = sum(self._sums[1:], self._sums[0])
        self._scale = features.inverse_deviation(self._total.variances())

    def held_out_excess(self, path: Tensor) -> Tensor:
        """Squared error less the targets' variance, for each cell and penalty. The rows' moments give it exactly."""
        (kept, held), scale, steps = self._sums, self._scale, path.shape[1]
        solved = self._ops.ridge_solve(*kept.covariances(scale), path)
        weights = solved.transpose(1, 2).flatten(2)  # [cells, width, penalties · k]
        gram, cross = held.covariances(scale)
        scatter = (weights * (gram @ weights - 2 * cross.repeat(1, 1, steps))).sum(1)
        (kept_x, kept_y), (held_x, held_y) = kept.means(), held.means()
        bias = (weights * (held_x - kept_x) * scale[..., None]).sum(1) - (held_y - kept_y).repeat(steps)
        return (scatter + bias.square()).unflatten(1, (steps, -1)).sum(2).nan_to_num(torch.inf)

    def solve(self, l2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The slopes, the offsets, and for each cell whether they are accurate."""
        scale, dtype = self._scale, self._centre.dtype
        if scale.shape[1] > _WIDEST_UNREFINED:
            gram, cross = self._total.covariances(scale, dtype)
            weights, accurate = refined_solution(gram, l2, cross, self._residual)
        else:
            gram, cross = self._total.covariances(scale)
            # Solving for random noise too shows how much the system magnifies the rounding in its moments.
            noise = torch.randn(scale.shape[1], generator=torch.Generator().manual_seed(0), device=HOST).to(scale) * (
                scale > 0
            )
            solved = self._ops.ridge_solve(gram, torch.cat([cross, noise[..., None]], dim=2), l2[:, None])[:, 0]
            weights = solved[..., :-1]
            accurate = solved[..., -1].norm(dim=1) * _NOISE_OVER_EPSILON * torch.finfo(dtype).eps < _WEIGHT_ERROR
        return *self._probe(weights), accurate

    def _probe(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        slopes, (x_mean, y_mean) = (weights * self._scale[..., None]).mT, self._total.means()
        return slopes, y_mean - (slopes @ x_mean)[..., 0]

    def _residual(self, weights: Tensor) -> Tensor:
        """The covariance of the standardised features with the errors that these weights leave."""
        slopes, offsets = (part.to(self._centre.dtype) for part in self._probe(weights))
        sums, total = torch.zeros_like(weights.mT), torch.zeros_like(weights.mT[..., :1])
        for rows, piece in self._features.centred(self._centre):
            errors = (self._targets[rows].T - offsets[..., None]).baddbmm_(slopes, piece.permute(1, 2, 0), alpha=-1)
            if self._features.weights is not None:
                errors *= self._features.weights[rows]
            sums += errors @ piece.transpose(0, 1)
            total += errors.sum(2, keepdim=True)
        return (sums.mT - self._total.means()[0] * total.mT) * (self._scale[..., None] / self._total.targets[-1])
