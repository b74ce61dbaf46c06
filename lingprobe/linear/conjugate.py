"""Preconditioned conjugate gradients in the span of the rows, for many fits to each cell at once.

The fits of a cell, such as its folds, differ only in the rows' weights, so one product an iteration serves them all.
Each has its own steps and its own stopping time, and the host checks only now and then whether all have stopped.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.linear.grid import PerCell
from lingprobe.linear.span import Span
from lingprobe_kernels import one_thread

_ITERATIONS_BETWEEN_GPU_CHECKS = 4
_REFRESH_EVERY = 4
_MIN_CURVATURE = 1e-7
_SHRINKAGE = 0.02  # of the centring, which could otherwise cancel all of an axis's curvature
_MARGIN = 40  # by which an estimate of the gap must clear a strict tolerance, at the least
_SHARE_WORTH_A_COPY = 0.8  # of the cells still running


@dataclass(frozen=True)
class SquaredError:
    truth: Tensor  # [outputs, rows]

    penalty_factor = 1.0

    def prior(self, shares: Tensor) -> Tensor:
        """The best intercepts without features, for the rows' shares of each fit, [fits, 1, rows]."""
        return (self.truth * shares).sum(2, keepdim=True)

    def derivatives(self, outputs: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the second, by each output."""
        return (outputs - self.truth).mul_(shares), shares.expand_as(outputs)


@dataclass(frozen=True)
class CrossEntropy:
    """Two classes have one output, the difference of their logits, which halves the penalty on its weights."""

    truth: Tensor  # [outputs, rows], 0 or 1

    @classmethod
    def of(cls, labels: Tensor, classes: int, dtype: torch.dtype) -> CrossEntropy:
        numbers = torch.arange(1 if classes == 2 else 0, classes, device=labels.device)
        return cls((labels == numbers[:, None]).to(dtype))

    @property
    def is_binary(self) -> bool:
        return len(self.truth) == 1

    @property
    def penalty_factor(self) -> float:
        return 0.5 if self.is_binary else 1.0

    def prior(self, shares: Tensor) -> Tensor:
        sizes, least = (self.truth * shares).sum(2, keepdim=True), 0.01 / shares.shape[2]
        return sizes.logit(least) if self.is_binary else _zero_sum(sizes.clamp_min(least).log())

    def probabilities(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid() if self.is_binary else outputs.softmax(-2)

    def derivatives(self, outputs: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        chances = self.probabilities(outputs)
        return (chances - self.truth).mul_(shares), torch.addcmul(chances, chances, chances, value=-1).mul_(shares)

    def along(self, outputs: Tensor, change: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """The first and the second derivative in the direction of `change`."""
        chances, weighted = self.probabilities(outputs), change * shares
        if self.is_binary:
            spread = torch.addcmul(chances, chances, chances, value=-1).mul_(change)
        else:
            spread = (change - (chances * change).sum(-2, keepdim=True)).mul_(chances)
        return _total(chances.sub_(self.truth).mul_(weighted)), _total(spread.mul_(weighted))


Loss = SquaredError | CrossEntropy


@dataclass(frozen=True)
class Fits(PerCell):
    """`minimize` changes these in place."""

    weights: Tensor  # vectors of the span, [cells, parts, fits, outputs, size]
    intercepts: Tensor  # [cells, 1, fits, outputs, 1]
    outputs: Tensor  # [cells, 1, fits, outputs, rows]
    iterations: Tensor  # [cells, 1, fits, 1, 1]
    running: Tensor  # likewise: whether it has yet to converge

    @classmethod
    def without_features(cls, span: Span, loss: Loss, shares: Tensor) -> Fits:
        intercepts = loss.prior(shares).repeat(len(span.axes), 1, 1, 1, 1)
        weights, outputs = span.zeros(*intercepts.shape[2:4]), intercepts.repeat(1, 1, 1, 1, shares.shape[2])
        iterations = torch.zeros_like(intercepts[..., :1, :], dtype=torch.long)
        return cls(weights, intercepts, outputs, iterations, iterations == 0)

    def averaged(self) -> Fits:
        """One fit for each cell, yet to be run."""
        weights, intercepts, outputs = (
            own.mean(2, keepdim=True) for own in (self.weights, self.intercepts, self.outputs)
        )
        iterations = torch.zeros_like(self.iterations[:, :, :1])
        return Fits(weights, intercepts, outputs, iterations, iterations == 0)

    def update(self, cells: Tensor, others: Fits, wanted: Tensor | None = None) -> None:
        """Take over the others, or the wanted ones among them, as these cells' fits."""
        for name, own in vars(self).items() if others is not self else ():
            new = vars(others)[name]
            own[cells] = new if wanted is None else torch.where(wanted.view(-1, 1, 1, 1, 1), new, own[cells])


@dataclass(frozen=True)
class Tolerance:
    """On the objective: a share of the penalty, which says how far off the weights are, but within these limits."""

    share: float
    least: float
    most: float
    is_strict: bool  # whether to assume the worst of the directions that the preconditioner does not know


@one_thread()
@torch.inference_mode()  # which spares each of the many small operations a quarter of its time
def minimize(
    span: Span, loss: Loss, shares: Tensor, l2: Tensor, whole: Fits, tolerance: Tolerance, max_iter: int
) -> None:
    """`shares`, [fits, 1, rows], are the rows' weights in each fit, and sum to 1. `l2` is [cells]."""
    whole.running.fill_(True)
    search = _Search(span, whole, (l2 * loss.penalty_factor).to(shares.dtype).view(-1, 1, 1, 1, 1))
    places = torch.arange(len(l2), device=l2.device)
    for iteration in range(max_iter + 1):
        search.turn(loss, shares, tolerance, iteration)
        if iteration == max_iter:
            break
        if not l2.is_cpu:  # where a finished cell costs less than its removal
            if iteration and not iteration % _ITERATIONS_BETWEEN_GPU_CHECKS and not whole.running.any():
                break
        elif not len(running := search.fits.running.flatten(1).any(1).nonzero()[:, 0]):
            break
        elif len(running) <= _SHARE_WORTH_A_COPY * len(places):
            whole.update(places, search.fits)
            search, places = search.select(running), places[running]
        search.step(loss, shares)
    whole.update(places, search.fits)


class _Search(PerCell):
    """Polak and Ribière's method."""

    gradient: _Vector
    ascent: _Vector
    size: Tensor  # the gradient's, as the preconditioner measures it

    def __init__(self, span: Span, fits: Fits, l2: Tensor) -> None:
        self.span, self.fits, self.l2 = span, fits, l2

    def turn(self, loss: Loss, shares: Tensor, tolerance: Tolerance, iteration: int) -> None:
        """Stop the fits that are near enough, and find the others' next direction."""
        span, weights, l2 = self.span, self.fits.weights, self.l2
        residuals, curvatures = loss.derivatives(self.fits.outputs, shares)
        gradient = _Vector(span.gradient(residuals, weights, l2), residuals.sum(-1, keepdim=True))
        if iteration == 0 or (isinstance(loss, CrossEntropy) and (iteration < 3 or not iteration % _REFRESH_EVERY)):
            self.preconditioner = _Preconditioner.of(span, curvatures, l2)
            penalty = _dot(weights, weights).mul_(l2)  # doubled, as is the gap below
            self.allowed = penalty.mul_(tolerance.share).clamp_(2 * tolerance.least, 2 * tolerance.most)
            if tolerance.is_strict:  # no curvature is below the penalty's
                self.allowed /= (self.preconditioner.rest.amax(-2, keepdim=True) / l2).add_(_MARGIN + iteration)
        ascent = self.preconditioner.solve(span, gradient)
        size = gradient.dot(ascent)  # twice the gap, if the preconditioner were exact
        self.fits.running.masked_fill_(size.abs() < self.allowed, False)
        if iteration:
            share = ((size - self.gradient.dot(ascent)) / self.size).nan_to_num_(0.0, 0.0, 0.0).clamp_min_(0)
            ascent.weights.addcmul_(self.ascent.weights, share)
            ascent.intercepts.addcmul_(self.ascent.intercepts, share)
        self.gradient, self.size, self.ascent = gradient, size, ascent

    def step(self, loss: Loss, shares: Tensor) -> None:
        fits, ascent = self.fits, self.ascent
        change, bend = self.span.outputs(ascent.weights) + ascent.intercepts, _dot(ascent.weights, ascent.weights)
        length = _line_search(loss, fits.outputs, change, shares, self.gradient.dot(ascent), bend.mul_(self.l2))
        length = length.nan_to_num_(0.0, 0.0, 0.0).mul_(fits.running)
        fits.weights.addcmul_(ascent.weights, length)
        fits.intercepts.addcmul_(ascent.intercepts, length)
        fits.outputs.addcmul_(change, length)
        fits.iterations.add_(fits.running)


def _line_search(loss: Loss, outputs: Tensor, change: Tensor, shares: Tensor, slope: Tensor, bend: Tensor) -> Tensor:
    """Two of Newton's steps. `slope` is the objective's at the start, and `bend` is the penalty's second derivative."""
    if isinstance(loss, SquaredError):
        return -slope / (bend + _total(change.square().mul_(shares)))
    own_slope, curvature = loss.along(outputs, change, shares)
    first = -slope / (curvature + bend)
    new_slope, curvature = loss.along(torch.addcmul(outputs, change, first), change, shares)
    left = (new_slope - own_slope).addcmul_(bend, first).div_(slope).add_(1)  # of the slope; below 0 past the minimum
    newton, secant = 1 - left * slope / ((curvature + bend) * first), 1 / (1 - left.clamp_max(2 / 3))
    # Where the probabilities have saturated, the curvature says nothing about the way back.
    return first * torch.minimum(torch.maximum(newton, secant / 4), torch.where(left < 0, secant, 3.0))


@dataclass(frozen=True)
class _Vector(PerCell):
    weights: Tensor
    intercepts: Tensor

    def dot(self, other: _Vector) -> Tensor:
        return _dot(self.weights, other.weights) + _total(self.intercepts * other.intercepts)


@dataclass(frozen=True)
class _Preconditioner(PerCell):
    """Each output's Hessian, taken as diagonal on the span's axes once the rows are centred, and as even elsewhere."""

    centres: Tensor
    on_axes: Tensor
    of_intercept: Tensor
    rest: Tensor

    @classmethod
    def of(cls, span: Span, curvatures: Tensor, l2: Tensor) -> _Preconditioner:
        sums = span.weighted_moments(curvatures)
        total = sums[..., -1:] + _MIN_CURVATURE
        firsts, seconds = sums[..., :-1].chunk(2, dim=-1)
        centres = firsts / total
        spreads = torch.addcmul(seconds, firsts, centres, value=_SHRINKAGE - 1)
        rest = spreads[..., :4].mean(-1, keepdim=True) + l2  # as on the weakest axes
        return cls(centres, spreads + l2, total, rest)

    def solve(self, span: Span, gradient: _Vector) -> _Vector:
        coordinates = span.coordinates(gradient.weights)
        solved = torch.addcmul(coordinates, gradient.intercepts, self.centres, value=-1).div_(self.on_axes)
        intercepts = gradient.intercepts / self.of_intercept - (solved * self.centres).sum(-1, keepdim=True)
        weights = span.along_axes(solved.addcdiv_(coordinates, self.rest, value=-1))
        weights.addcdiv_(gradient.weights, self.rest)
        if span.zero_sum:
            weights, intercepts = _zero_sum(weights), _zero_sum(intercepts)
        return _Vector(weights, intercepts)


def _zero_sum(values: Tensor) -> Tensor:
    """Adding the same weights to every class changes no probability; the optimum sums to zero."""
    return values.sub_(values.mean(-2, keepdim=True))


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return _total(left[:, :1] * right[:, -1:])


def _total(values: Tensor) -> Tensor:
    return values.sum((-2, -1), keepdim=True)
