"""An iteration of preconditioned L-BFGS for every cell, around the evaluation of the loss.

An iteration evaluates the loss at `trial`, then calls `lbfgs_record` and `lbfgs_propose`. Neither waits for a GPU.

The objective is that loss plus l2/2 times the squared weights, leaving out each class's last, the intercept.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

MEMORY = 6
SUFFICIENT_DECREASE = 1e-4
LOSS_NOISE = 1e-5  # what 16-bit arithmetic does to the loss of a few rows
MIN_CURVATURE = 1e-19


class LbfgsState(NamedTuple):
    """Every tensor is contiguous, has the cell as its first axis, and is changed in place."""

    cells: Tensor  # int64, for the loss; -1 once a cell has finished, after which its point and its facts stay
    l2: Tensor
    point: Tensor  # [cells, classes, width + 1], as are the next five
    gradient: Tensor
    step: Tensor
    trial: Tensor  # point + step
    centres: Tensor  # the preconditioner: each class's features are centred on these, with 0 for the intercept,
    diagonal: Tensor  # and the inverse Hessian is then this diagonal
    steps: Tensor  # [cells, MEMORY, parameters]: the last steps, in a ring
    changes: Tensor  # of the gradient, likewise
    curvatures: Tensor  # [cells, MEMORY]: step · change
    inverse: Tensor  # [cells, MEMORY, MEMORY]: of the triangle step_i · change_j, i no later than j
    value: Tensor  # fp64
    scale: Tensor  # of the preconditioner
    step_length: Tensor
    gap: Tensor  # how far above its minimum the objective may still be
    iterations: Tensor  # int64
    earlier_iterations: Tensor  # spent on nearby problems
    converged: Tensor
    # [cells, classes, width + 1, width + 1]: each class's inverse Hessian, in place of the diagonal. Not in Triton.
    blocks: Tensor | None = None

    @classmethod
    def starting_at(cls, point: Tensor, cells: Tensor, l2: Tensor, earlier_iterations: Tensor) -> "LbfgsState":
        """The start is a step of 0 from an infinite value, which any loss accepts."""
        count, size = len(point), point[0].numel()
        zeros, copies = point.new_zeros, (point.clone(memory_format=torch.contiguous_format) for _ in range(2))
        gradient, step, centres, diagonal = zeros(4, *point.shape)
        steps, changes = zeros(2, count, MEMORY, size)
        scale, step_length, gap = point.new_ones(3, count)
        return cls(
            *(cells.clone(), l2.to(point.dtype).contiguous(), next(copies), gradient, step, next(copies)),
            *(centres, diagonal, steps, changes, zeros(count, MEMORY), zeros(count, MEMORY, MEMORY)),
            *(point.new_full((count,), torch.inf, dtype=torch.float64), scale, step_length, gap.zero_()),
            *(torch.full_like(cells, -1), earlier_iterations.contiguous(), zeros(count, dtype=torch.bool)),
        )

    def select(self, cells: Tensor) -> "LbfgsState":
        chosen: list[Any] = [own if own is None else own.index_select(0, cells) for own in self]
        return LbfgsState(*chosen)


def lbfgs_record(state: LbfgsState, loss: Tensor, gradient: Tensor) -> None:
    """Accept or reject each trial, by the unpenalised `loss` and `gradient` there. `gradient` may be overwritten.

    A cell that rejects its step tries a shorter one in the next iteration, so that none waits for another.
    """
    running, slopes = state.cells >= 0, state.trial[..., :-1]
    gradient[..., :-1].addcmul_(slopes, state.l2[:, None, None])
    value = loss + state.l2 / 2 * _dot(slopes, slopes)
    rise = (value - state.value).to(gradient.dtype)
    slope, final_slope = _dot(state.gradient, state.step), _dot(gradient, state.step)
    # Near the optimum, rounding hides the decrease but the slopes still show it.
    accepted = (rise <= SUFFICIENT_DECREASE * slope) | ((rise <= LOSS_NOISE) & (final_slope <= -0.8 * slope))
    accepted &= running
    parabola_minimum = (slope / (2 * (slope - rise))).nan_to_num(0.0).clamp(0.05, 0.5)
    state.step_length.mul_(parabola_minimum).masked_fill_(accepted, 1.0)
    torch.where(accepted, value, state.value, out=state.value)
    state.iterations.add_(running)
    if not (gradient.is_cpu and accepted.all()):
        rejected = ~accepted[:, None, None]
        state.step.masked_fill_(rejected, 0)
        gradient = torch.where(rejected, state.gradient, gradient)
    state.point.add_(state.step)
    _remember(state, gradient - state.gradient)
    state.gradient.copy_(gradient)


def _remember(state: LbfgsState, change: Tensor) -> None:
    slot, curvature = state.iterations.amax(0, keepdim=True) % MEMORY, _dot(state.step, change)
    usable = curvature > MIN_CURVATURE
    reciprocal, flat = torch.where(usable, 1 / curvature, 0.0)[:, None, None], change.flatten(1)[:, None]
    state.steps.index_copy_(1, slot, state.step.view_as(flat))
    state.changes.index_copy_(1, slot, flat)
    state.curvatures.index_copy_(1, slot, curvature[:, None])
    state.inverse.index_fill_(1, slot, 0).index_fill_(2, slot, 0)
    column = (flat @ state.steps.mT @ state.inverse.mT).mT * -reciprocal
    state.inverse.index_copy_(2, slot, column.index_copy_(1, slot, reciprocal))
    if state.blocks is None:
        size = _dot(_centred(state, change).square_(), state.diagonal)
    else:
        size = _dot(change, _by_blocks(state.blocks, change))
    torch.where(usable, curvature / size, state.scale, out=state.scale)


def lbfgs_propose(state: LbfgsState, tolerance: float, max_iter: int) -> None:
    """Set each cell's next step and trial, or finish it if it is within `tolerance` of its minimum or at `max_iter`.

    Half of gᵀH⁻¹g is the gap if H is the true Hessian. The estimate of H misses the flattest directions, the more so
    the worse a problem is conditioned, which shows in the iterations it has needed. Hence the growing margin.
    In a long run the estimate also dips now and then, so it may not fall much faster than the run has converged.
    """
    # With the triangle's inverse, the two-loop recursion is a few products.
    gradient, shape = state.gradient.flatten(1)[:, None], state.point.shape
    shares = gradient @ state.steps.mT @ state.inverse.mT
    first = _preconditioned(state, (gradient - shares @ state.changes).view(shape)).view_as(gradient)
    corrections = (shares * state.curvatures[:, None] - first @ state.changes.mT) @ state.inverse
    ascent = first.add_(corrections @ state.steps).view(shape)
    spent = state.earlier_iterations + state.iterations
    estimate = _dot(state.gradient, ascent).abs() / 2 * (40 + 3 * spent)
    torch.maximum(estimate, state.gap * (1 - 30 / spent).clamp(0, 0.8), out=state.gap)
    state.converged.logical_or_((state.gap < tolerance) & (state.cells >= 0))
    state.cells.masked_fill_(state.converged | (state.iterations >= max_iter), -1)
    torch.mul(ascent, -state.step_length[:, None, None], out=state.step)
    torch.add(state.point, state.step, out=state.trial)


def _preconditioned(state: LbfgsState, gradient: Tensor) -> Tensor:
    if state.blocks is None:
        step = _centred(state, gradient).mul_(state.diagonal)
        step[..., -1] -= (step * state.centres).sum(2)
    else:
        step = _by_blocks(state.blocks, gradient)
    # Adding the same weights to every class changes no probability; the optimum sums to zero.
    return step.sub_(step.mean(1, keepdim=True)).mul_(state.scale[:, None, None])


def _by_blocks(blocks: Tensor, gradient: Tensor) -> Tensor:
    return (gradient[:, :, None] @ blocks)[:, :, 0]


def _centred(state: LbfgsState, gradient: Tensor) -> Tensor:
    return torch.addcmul(gradient, gradient[..., -1:], state.centres, value=-1)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    products = (left * right).flatten(1)
    # torch would split a lone row among threads, and so round it differently than it does in a group.
    return products.sum(1) if len(products) > 1 else products.expand(2, -1).sum(1)[:1]
