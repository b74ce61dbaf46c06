"""Ridge probes for every cell, from one pass over the activations.

The primal system is built from the features' moments, which serve every penalty. With fewer rows than features the
dual one, with a weight for each row, is smaller. The folds of a cross-validation are solved from the same sums, or
by conjugate gradients where those would be large.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

import torch
from torch import Tensor

from lingprobe.linear.conjugate import SquaredError
from lingprobe.linear.cross_validation import Judge, cross_validate
from lingprobe.linear.folds import FOLDS, Criterion, assign_folds, cross_validates, membership, row_shares
from lingprobe.linear.grid import (
    VALIDATION_SHARE,
    Features,
    ProbeGrid,
    SolverSettings,
    hold_out,
    weighted_mean,
    weighted_variance,
)
from lingprobe.linear.span import Plan, Span, StandardRows
from lingprobe.utils.devices import operations_for
from lingprobe.utils.errors import InputError
from lingprobe_kernels import (
    HOST,
    Operations,
    allocate,
    factorised,
    full_precision,
    in_parts_that_fit,
    row_products,
    solved,
)

_STRONGEST = 2
_PATH = tuple(10 ** (step / 2) for step in range(-10, 2 * _STRONGEST + 1))
_MAX_DECOMPOSED_FOLD = 128
_NEGLIGIBLE_STANDARD_ERRORS = 0.08
_LEAST_ERROR = 1e-12  # of targets that are at most 1

# For wider cells, a second pass over the features costs less than factorising in fp64.
_MAX_UNREFINED_WIDTH = 256
# What rounding does to an entry of a correlation matrix, and what the weights may lose by it.
_NOISE_OVER_EPSILON = 1.7
_WEIGHT_ERROR = 1e-3

# The correction is as inexact as the solution was, so what remains is about the square of this.
_MAX_CORRECTION = 0.03


def fit_ridge(
    features: Features, targets: Tensor, groups: Tensor, settings: SolverSettings, penalties: Tensor | None = None
) -> ProbeGrid:
    """`targets` is [rows, k]; rows that share a value of `groups` are held out together.

    `penalties`, one for each cell, take the place of `settings.l2`.
    """
    device = targets.device
    ops = operations_for(settings.backend, device)
    penalties = settings.fixed_penalties(features.cells, device) if penalties is None else penalties
    row_sets: tuple[Tensor, ...] = (torch.arange(len(targets), device=device),)
    held_out = None
    if penalties is None and cross_validates(len(targets), features.width, targets.shape[1]):
        held_out = membership(assign_folds(groups, settings.seed))
        if not _iterates(len(targets), features.width):
            row_sets = tuple(own.nonzero()[:, 0].to(device) for own in held_out)
        held_out = held_out.to(device)
    elif penalties is None or settings.validate:
        row_sets = tuple(rows.to(device) for rows in hold_out(groups, VALIDATION_SHARE, settings.seed))

    def fit(cells: slice, dtype: torch.dtype) -> ProbeGrid:
        l2 = None if penalties is None else penalties[cells]
        return _fit(ops, settings, features.select(cells), targets.double(), row_sets, held_out, l2, dtype)

    @torch.inference_mode()  # small fits are all overhead. Joining the groups gives ordinary tensors again
    def fit_group(cells: slice) -> ProbeGrid:
        grid = fit(cells, features.dtype)
        for cell in (~grid.converged).nonzero()[:, 0].tolist() if features.dtype != torch.float64 else ():
            grid.overwrite(slice(cell, cell + 1), fit(slice(cells.start + cell, cells.start + cell + 1), torch.float64))
        return grid

    size = features.group_size(_bytes_per_cell(ops, features, targets.shape[1], penalties is None, device))
    with full_precision(device):
        grid = ProbeGrid.join(list(in_parts_that_fit(features.cells, size, fit_group)))
    if not grid.coef.isfinite().all():
        raise InputError(f"l2={settings.l2} is too small for features this close to collinear; raise it")
    return grid


def _fit(
    ops: Operations,
    settings: SolverSettings,
    features: Features,
    targets: Tensor,
    row_sets: tuple[Tensor, ...],
    held_out: Tensor | None,
    l2: Tensor | None,
    dtype: torch.dtype,
) -> ProbeGrid:
    """One fit with moments summed in `dtype`. Cells too ill-conditioned for it come back unconverged.

    `held_out`, [folds, rows], is for cross-validation. Without it, the second of two `row_sets` is held out.
    """
    centre, target_centre = features.centre().to(dtype), weighted_mean(targets, features.weights)
    unit = (targets - target_centre).abs().max().clamp_min(torch.finfo(targets.dtype).tiny)
    targets = ((targets - target_centre) / unit).to(dtype)
    given = ops, features, centre, targets, row_sets
    system = DualSystem(*given, settings) if len(targets) < features.width else PrimalSystem(*given)
    path = unit.new_tensor(_PATH).expand(features.cells, -1) if l2 is None else l2[:, None]
    l2, validation = path[:, 0], unit.new_full((features.cells,), torch.nan)
    if held_out is not None:
        l2, error = _cross_validate(system, features, targets, row_sets, held_out)
        validation = 1 - error / weighted_variance(targets.double(), features.weights).sum()
    elif len(row_sets) > 1:
        error, best = system.held_out_error(1, path).min(1)
        l2 = path.gather(1, best[:, None])[:, 0]
        validation = (
            1 - error / weighted_variance(targets[row_sets[1]].double(), features.take(row_sets[1]).weights).sum()
        )
    coef, intercept, accurate = system.solve(l2)
    coef, intercept = (coef * unit).to(dtype), intercept * unit + target_centre
    return ProbeGrid(centre, coef, intercept, l2, torch.ones_like(l2, dtype=torch.long), accurate, validation)


def _iterates(rows: int, width: int) -> bool:
    """Whether the folds are fitted by conjugate gradients. A decomposition for each is quicker only if it is small."""
    return min(rows, width) > _MAX_DECOMPOSED_FOLD


def _cross_validate(
    system: "PrimalSystem | DualSystem",
    features: Features,
    targets: Tensor,
    row_sets: tuple[Tensor, ...],
    held_out: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each cell's penalty, and its mean squared error on rows that had no part in the choice."""
    row_weights, in_noise = row_shares(features), partial(_in_noise, rows=len(targets))
    if _iterates(len(targets), features.width):
        spread = weighted_variance(targets, features.weights).sum().clamp_min(torch.finfo(targets.dtype).tiny)
        span = system.span()
        truth = (targets * spread.rsqrt()).T.to(span.axes.dtype).contiguous()

        def measure(outputs: Tensor) -> tuple[Tensor, Tensor]:
            errors = (outputs - truth).square_().sum(-2)
            return errors, errors

        judge = Judge(_STRONGEST, measure, in_noise)
        l2, error, _ = cross_validate(span, SquaredError(truth), judge, held_out, row_weights)
        return l2, error * spread
    criterion = Criterion(row_weights.new_tensor(_PATH[::-1]), held_out.double() @ row_weights, in_noise)
    path = criterion.penalties.expand(features.cells, -1)
    errors = torch.stack([system.held_out_error(fold, path) for fold in range(len(row_sets))], dim=1)
    errors *= criterion.shares[:, None]
    places, error = criterion.choose(errors, errors)
    return criterion.penalties[places], error


def _in_noise(errors: Tensor, rows: int) -> Tensor:
    return errors.clamp_min(_LEAST_ERROR).log() * (rows**0.5 / _NEGLIGIBLE_STANDARD_ERRORS)


def ridge_scratch(features: Features, targets: int, settings: SolverSettings, device: torch.device) -> int:
    """The bytes that a fit takes beside features of this shape. On a GPU it can make do with one cell at a time."""
    rows, ops = len(features.rows), operations_for(settings.backend, device)
    per_cell = _bytes_per_cell(ops, features, targets, settings.l2 == "auto", device)
    return features.scratch(per_cell, rows**2 * features.dtype.itemsize * (rows < features.width), device)


def _bytes_per_cell(ops: Operations, features: Features, targets: int, searches: bool, device: torch.device) -> int:
    rows, width, dtype = len(features.rows), features.width, features.dtype
    weighted_copy = 0 if features.weights is None else 2 * rows * width * dtype.itemsize
    common = 8 * 4 * len(_PATH) * targets * width + weighted_copy
    folded = searches and cross_validates(rows, width, targets)
    if folded and _iterates(rows, width):
        plan = Plan.of(ops, features, targets, True, device)
        plan = plan._replace(as_gram=True, dtype=dtype) if rows < width else plan
        return plan.bytes_per_cell + 24 * min(rows, width) ** 2 + common
    if rows < width:
        return dtype.itemsize * rows * width + 56 * rows**2 + common
    return 8 * (8 + FOLDS * folded) * width**2 + common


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
    """`row_sets` part the rows into those that may be held out. The moments are summed in `centre`'s dtype."""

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
        self._features, self._centre, self._targets, self._row_sets = features, centre, targets, row_sets
        self._total = reduce(add, self._sums)
        self._scale = features.inverse_deviation(self._total.variances())

    def span(self) -> Span:
        plan = Plan.of(self._ops, self._features, self._targets.shape[1], True, self._centre.device)
        rows = StandardRows.of(self._ops, self._features, self._centre, plan.dtype).design
        return Span.of(self._ops, rows, row_products(rows.values) if plan.as_gram else None)

    def held_out_error(self, place: int, path: Tensor) -> Tensor:
        """On one set of rows, of fits to the others, for each cell and penalty. The rows' moments give it exactly."""
        held, scale, steps, rows = self._sums[place], self._scale, path.shape[1], self._row_sets[place]
        kept = reduce(add, self._sums[:place] + self._sums[place + 1 :])
        variance = weighted_variance(self._targets[rows].double(), self._features.take(rows).weights).sum()
        solved = self._ops.ridge_solve(*kept.covariances(scale), path)
        weights = solved.transpose(1, 2).flatten(2)  # [cells, width, penalties · k]
        gram, cross = held.covariances(scale)
        scatter = (weights * (gram @ weights - 2 * cross.repeat(1, 1, steps))).sum(1)
        (kept_x, kept_y), (held_x, held_y) = kept.means(), held.means()
        bias = (weights * (held_x - kept_x) * scale[..., None]).sum(1) - (held_y - kept_y).repeat(steps)
        return (scatter + bias.square()).unflatten(1, (steps, -1)).sum(2).nan_to_num(torch.inf) + variance

    def solve(self, l2: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The coefficients, the intercepts, and for each cell whether they are accurate."""
        scale, dtype = self._scale, self._centre.dtype
        if scale.shape[1] > _MAX_UNREFINED_WIDTH:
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
        coef, (x_mean, y_mean) = (weights * self._scale[..., None]).mT, self._total.means()
        return coef, y_mean - (coef @ x_mean)[..., 0]

    def _residual(self, weights: Tensor) -> Tensor:
        """The covariance of the standardised features with the errors that these weights leave."""
        coef, intercept = (part.to(self._centre.dtype) for part in self._probe(weights))
        sums, total = torch.zeros_like(weights.mT), torch.zeros_like(weights.mT[..., :1])
        for rows, piece in self._features.centred(self._centre):
            errors = (self._targets[rows].T - intercept[..., None]).baddbmm_(coef, piece.permute(1, 2, 0), alpha=-1)
            if self._features.weights is not None:
                errors *= self._features.weights[rows]
            sums += errors @ piece.transpose(0, 1)
            total += errors.sum(2, keepdim=True)
        return (sums.mT - self._total.means()[0] * total.mT) * (self._scale[..., None] / self._total.targets[-1])


class DualSystem:
    """Answers what `PrimalSystem` does. A weighted row enters the system times the root of its weight."""

    def __init__(
        self,
        ops: Operations,
        features: Features,
        centre: Tensor,
        targets: Tensor,
        row_sets: tuple[Tensor, ...],
        settings: SolverSettings,
    ) -> None:
        self._ops, self._features, self._targets, self._row_sets = ops, features, targets.double(), row_sets
        self._standard = StandardRows.of(ops, features, centre, centre.dtype)
        self._rows = self._standard.design.values
        self._products = settings.gram(features, self._rows)

    def span(self) -> Span:
        return Span.of(self._ops, self._standard.design, self._products)

    def held_out_error(self, place: int, path: Tensor) -> Tensor:
        kept, held = torch.cat(self._row_sets[:place] + self._row_sets[place + 1 :]), self._row_sets[place]
        weights, held_weights = (self._features.take(rows).weights for rows in (kept, held))
        products, roots = self._products[:, :, kept].double(), self._roots(kept)
        products -= weighted_mean(products[:, kept], weights, axis=1)[:, None]
        products -= weighted_mean(products, weights, axis=2)[..., None]
        products *= roots.T / len(kept)
        targets = self._targets - weighted_mean(self._targets[kept], weights)
        sides = (targets[kept] * roots).expand(len(products), -1, -1)
        shares = self._ops.ridge_solve(products[:, kept].mul_(roots), sides, path)
        predicted = (products[:, held] @ shares.transpose(1, 2).flatten(2)).unflatten(2, (path.shape[1], -1))
        errors = weighted_mean((predicted - targets[held, None]).square(), held_weights, axis=1).sum(2)
        return errors.nan_to_num(torch.inf)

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
        return *self._standard.probe(found, target_mean), accurate

    def _roots(self, rows: Tensor | slice) -> Tensor:
        """[rows, 1], with a mean square of 1."""
        weights = self._features.take(rows).weights
        return self._targets.new_ones(1, 1) if weights is None else (weights / weights.mean()).sqrt()[:, None]


def refined_solution(
    matrix: Tensor, l2: Tensor, sides: Tensor, residual: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """(matrix + l2 · I)⁻¹ sides in fp64, and for each cell whether it is accurate. `matrix` is overwritten.

    It is solved in fp32, and corrected once by residuals that come from the features themselves:
    `residual(x)` is sides - matrix · x, without the rounding that the matrix holds.
    """
    factor = factorised(matrix, l2)
    rough = solved(factor, sides)
    correction = solved(factor, residual(rough) - l2[:, None, None] * rough)
    return rough + correction, (correction.norm(dim=1) <= _MAX_CORRECTION * rough.norm(dim=1)).all(1)
