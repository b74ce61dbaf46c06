"""Every fold of every cell along a path of penalties, from strong to weak, each fit starting from the last."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.linear.conjugate import Fits, Loss, Tolerance, minimize
from lingprobe.linear.folds import Criterion
from lingprobe.linear.span import Span
from lingprobe_kernels import one_thread

# Outputs change so smoothly with the penalty that those between two fits can be interpolated.
_STEPS_PER_DECADE = 4
_WEAKEST = -5
# A signal of low variance shows only under a weak penalty, so the search always goes this far.
_WEAKEST_ALWAYS_TRIED = -2
_HOPELESS_COST = 3.0
_TOLERANCE, _MAX_ITER = Tolerance(share=1e-2, least=1e-5, most=1e-3, is_strict=False), 60


class Judge(NamedTuple):
    strongest: int  # the exponent of the first penalty
    measure: Callable[[Tensor], tuple[Tensor, Tensor]]  # from [..., outputs, rows] to each row's loss and score
    in_noise: Callable[[Tensor], Tensor]  # as in `Criterion`


@one_thread()
def cross_validate(
    span: Span, loss: Loss, judge: Judge, held_out: Tensor, row_weights: Tensor
) -> tuple[Tensor, Tensor, Fits]:
    """Each cell's penalty, its score on rows that had no part in the choice, and a start for a fit to all rows.

    `held_out`, [folds, rows], is true once for each row. `row_weights` are in fp64, and sum to 1.
    """
    cells, device, dtype = len(span.axes), held_out.device, span.axes.dtype
    scored, kept = held_out * row_weights, ~held_out * row_weights
    shares, own_fold = (kept / kept.sum(1, keepdim=True)).to(dtype)[:, None], held_out[:, None].to(dtype)
    steps = torch.arange((judge.strongest - _WEAKEST) * _STEPS_PER_DECADE + 1, dtype=torch.float64, device=device)
    criterion = Criterion(10 ** (judge.strongest - steps / _STEPS_PER_DECADE), scored.sum(1), judge.in_noise)
    between = ((steps[:_STEPS_PER_DECADE] + 1) / _STEPS_PER_DECADE).to(dtype)[:, None, None]
    losses, scores = steps.new_full((2, cells, len(held_out), len(steps)), torch.inf)
    fits, active, last = Fits.without_features(span, loss, shares), torch.arange(cells, device=device), None
    start = fits.averaged()
    for decade, exponent in enumerate(range(judge.strongest, _WEAKEST - 1, -1)):
        end = decade * _STEPS_PER_DECADE
        minimize(span, loss, shares, criterion.penalties[end].expand(len(active)), fits, _TOLERANCE, _MAX_ITER)
        outputs = (fits.outputs * own_fold).sum(2)
        new = slice(max(end + 1 - _STEPS_PER_DECADE, 0), end + 1)
        measured = judge.measure(outputs if last is None else torch.lerp(last, outputs, between))
        losses[active, :, new], scores[active, :, new] = (scored @ own.double().mT for own in measured)
        costs, last = criterion.costs(losses[active].sum(1)), outputs
        start.update(active, fits.averaged(), costs.argmin(1) > end - _STEPS_PER_DECADE / 2)
        if _WEAKEST < exponent <= _WEAKEST_ALWAYS_TRIED:
            promising = (costs[:, end] < costs.amin(1) + _HOPELESS_COST) | (costs[:, end] < costs[:, end - 1])
            if not len(going_on := promising.nonzero()[:, 0]):
                break
            if len(going_on) < len(active):
                span, fits, active, last = (
                    span.select(going_on),
                    fits.select(going_on),
                    active[going_on],
                    last[going_on],
                )
    places, validation = criterion.choose(losses, scores)
    return criterion.penalties[places], validation, start
