"""Softmax probes in the span of the rows: with a cross-validated penalty, or where a Gram matrix is the quicker way."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lingprobe.linear.conjugate import CrossEntropy, Fits, Tolerance, minimize
from lingprobe.linear.cross_validation import Judge, cross_validate
from lingprobe.linear.folds import assign_folds, membership, row_shares
from lingprobe.linear.grid import (
    MAX_ROUNDING_GAP,
    TOLERANCE,
    VALIDATION_SHARE,
    Features,
    ProbeGrid,
    SolverSettings,
    hold_out,
    near_accuracy,
)
from lingprobe.linear.span import Plan, Span, StandardRows
from lingprobe_kernels import Design, Operations, in_parts_that_fit, one_thread

_TOLERANCE = Tolerance(share=2e-2, least=TOLERANCE / 100, most=TOLERANCE, is_strict=True)
# The fewer the rows, the more a score moves when two of them change places, and the less an iteration costs.
_VERY_FEW_ROWS, _FINE_TOLERANCE = 256, replace(_TOLERANCE, most=TOLERANCE / 30)
# A cell that needs more is better served by L-BFGS.
_MAX_ITER = 800
_STRONGEST = 1
_LOG_LOSS_SHARE = 1 / 7
_NEGLIGIBLE_STANDARD_ERRORS = 0.35


def fit_few_rows(
    ops: Operations,
    features: Features,
    labels: Tensor,
    classes: int,
    groups: Tensor,
    settings: SolverSettings,
    penalties: Tensor | None,
) -> ProbeGrid:
    """As `fit_softmax`. A cell that is too ill-conditioned for this solver comes back unconverged."""
    device, held_out = labels.device, None
    if penalties is None:
        held_out = membership(assign_folds(groups, settings.seed, labels)).to(device)
    elif settings.validate:
        held = hold_out(groups, VALIDATION_SHARE, settings.seed)[1].to(device)
        held_out = torch.zeros_like(labels, dtype=torch.bool).index_fill_(0, held, True)[None]
    plan = plan_for(ops, features, classes, penalties is None, device)
    loss = CrossEntropy.of(labels, classes, torch.promote_types(plan.dtype, torch.float32))
    job = _Job(ops, loss, row_shares(features), held_out, plan, settings)

    def fit_group(cells: slice) -> ProbeGrid:
        return job.fit(features.select(cells), None if penalties is None else penalties[cells])

    size = features.group_size(plan.bytes_per_cell)
    return ProbeGrid.join(list(in_parts_that_fit(features.cells, size, fit_group)))


def plan_for(ops: Operations, features: Features, classes: int, searches: bool, device: torch.device) -> Plan:
    return Plan.of(ops, features, 1 if classes == 2 else classes, searches, device)


@dataclass(frozen=True)
class _Job:
    ops: Operations
    loss: CrossEntropy
    row_weights: Tensor  # fp64, summing to 1
    held_out: Tensor | None  # [folds, rows]; a single one where the penalty is only to be scored
    plan: Plan
    settings: SolverSettings

    def fit(self, features: Features, l2: Tensor | None) -> ProbeGrid:
        loss, held_out, dtype = self.loss, self.held_out, self.loss.truth.dtype
        rows = StandardRows.of(self.ops, features, features.centre(), self.plan.dtype)
        gram = self.settings.gram(features, rows.design.values) if self.plan.as_gram else None
        span = replace(Span.of(self.ops, rows.design, gram), zero_sum=not loss.is_binary)
        shares, max_iter = self.row_weights[None], min(self.settings.max_iter, _MAX_ITER)
        tolerance = _FINE_TOLERANCE if self.plan.rows <= _VERY_FEW_ROWS else _TOLERANCE
        if l2 is None:
            assert held_out is not None
            judge = Judge(_STRONGEST, self._measure, partial(_in_noise, rows=len(features.rows)))
            l2, validation, fits = cross_validate(span, loss, judge, held_out, self.row_weights)
            minimize(span, loss, shares[:, None].to(dtype), l2, fits, tolerance, max_iter)
        else:
            shares = shares if held_out is None else torch.cat([shares, ~held_out * shares])
            shares = (shares / shares.sum(1, keepdim=True))[:, None].to(dtype)
            fits, validation = Fits.without_features(span, loss, shares), torch.full_like(l2, torch.nan)
            minimize(span, loss, shares, l2, fits, tolerance, max_iter)
            if held_out is not None:
                scored = held_out[0] * self.row_weights
                validation = self._measure(fits.outputs[:, 0, 1])[1].double() @ (scored / scored.sum())
        weights, intercepts = fits.weights[:, 0, 0], fits.intercepts[:, 0, 0]
        with one_thread():
            weights = weights if gram is None else self.ops.row_combinations(rows.design, weights, None)
        gaps = self._rounding_gaps(rows.design, weights, fits, l2)
        converged = ~fits.running[:, 0, 0, 0, 0] & (gaps < MAX_ROUNDING_GAP)
        if loss.is_binary:
            weights, intercepts = (torch.cat([-own, own], dim=1) / 2 for own in (weights, intercepts))
        coef, intercept = (own.to(rows.centre.dtype) for own in rows.probe(weights, intercepts[..., 0]))
        return ProbeGrid(rows.centre, coef, intercept, l2, fits.iterations[:, 0, 0, 0, 0], converged, validation)

    def _rounding_gaps(self, rows: Design, weights: Tensor, fits: Fits, l2: Tensor) -> Tensor:
        """The most that rounding can have cost each objective."""
        outputs, shares = fits.outputs[:, 0, 0], self.row_weights.to(weights.dtype)
        # The outputs were only ever updated, through rounded products. One that is off by e costs at most e²/4.
        errors = self.ops.row_outputs(rows, weights, None) + fits.intercepts[:, 0, 0] - outputs
        drift = errors.square_().sum(1) @ shares
        # Rounded features add noise to the gradient, in step with the residuals.
        noise = self.loss.derivatives(outputs, shares)[0].square_().sum((1, 2)) * (self.plan.width * rows.rounding**2)
        return drift / 4 + noise / (2 * self.loss.penalty_factor * l2)

    def _measure(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and whether it is right. Log-loss alone prefers penalties that cost accuracy."""
        truth = self.loss.truth
        if self.loss.is_binary:
            margins = outputs[..., 0, :] * (2 * truth[0] - 1)
            log_likelihood = torch.nn.functional.logsigmoid(margins)
            right = (outputs[..., 0, :] > 0) == truth[0]
        else:
            own = (outputs * truth).sum(-2)
            margins = own - outputs.masked_fill(truth > 0, -torch.inf).amax(-2)
            log_likelihood, right = own - outputs.logsumexp(-2), margins > 0
        return torch.lerp(1 - near_accuracy(margins), -log_likelihood.clamp_min(-10), _LOG_LOSS_SHARE), right


def _in_noise(losses: Tensor, rows: int) -> Tensor:
    """They are close to error rates, whose variance is about their size over the number of rows."""
    return losses / (_NEGLIGIBLE_STANDARD_ERRORS * ((losses.amin(-1, keepdim=True) + 0.01) / rows).sqrt())
