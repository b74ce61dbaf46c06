"""Preconditioned L-BFGS on many independent convex problems at once.

Every cell has its own history, step length and stopping time, and leaves the batch when it is done.
"""

from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from lingprobe.solvers.per_cell import PerCell
from lingprobe_kernels.matmul import row_sums

_MEMORY = 6
_REFRESH_EVERY = 16
# Curvature changes fastest just after a cold start.
_COLD_REFRESHES, _WARM_REFRESHES = (1, 2, 4, 8), (2, 8)
# A longer run ends on gradients so small that the rounding of a quick evaluation would drown them.
_LONGEST_QUICK_RUN = 112
_SUFFICIENT_DECREASE = 1e-4
_LOSS_NOISE = 1e-6


class Preconditioner(Protocol):
    def __call__(self, gradient: Tensor) -> Tensor: ...
    def select(self, cells: Tensor) -> Self: ...


class Problem(Protocol):
    def evaluate(self, point: Tensor) -> tuple[Tensor, Tensor]: ...
    def preconditioner(self, point: Tensor, gradient: Tensor) -> Preconditioner: ...
    def sharpened(self) -> Self: ...
    def select(self, cells: Tensor) -> Self: ...


@dataclass
class Solution(PerCell):
    point: Tensor  # [cells, parameters]
    iterations: Tensor
    converged: Tensor
    value: Tensor  # of the objective

    @classmethod
    def starting_at(cls, point: Tensor) -> "Solution":
        iterations = point.new_zeros(len(point), dtype=torch.long)
        return cls(point, iterations, iterations.bool(), iterations.double())


@dataclass
class _History(PerCell):
    """The last steps and gradient changes, in a ring. The two-loop recursion becomes a few products."""

    steps: Tensor  # [cells, memory, parameters]
    changes: Tensor
    curvatures: Tensor  # [cells, 1, memory]: step · change
    inverse: Tensor  # [cells, memory, memory]: of the triangle step_i · change_j, i no later than j
    scale: Tensor  # [cells, 1]: of the preconditioner

    @classmethod
    def empty(cls, point: Tensor) -> "_History":
        cells, size = point.shape
        zeros = point.new_zeros
        pairs = zeros(cells, _MEMORY, size), zeros(cells, _MEMORY, size)
        return cls(*pairs, zeros(cells, 1, _MEMORY), zeros(cells, _MEMORY, _MEMORY), zeros(cells, 1) + 1)

    def record(self, slot: int, step: Tensor, change: Tensor, preconditioner: Preconditioner) -> None:
        curvature = _dot(step, change)
        usable = curvature > torch.finfo(step.dtype).tiny ** 0.5
        reciprocal = torch.where(usable, 1 / curvature, 0.0)
        self.steps[:, slot], self.changes[:, slot], self.curvatures[:, :, slot] = step, change, curvature
        self.inverse[:, slot] = 0
        self.inverse[:, :, slot] = 0
        self.inverse[:, :, slot] = (change[:, None] @ self.steps.mT @ self.inverse.mT)[:, 0] * -reciprocal
        self.inverse[:, slot, slot] = reciprocal[:, 0]
        self.scale = torch.where(usable, curvature / _dot(change, preconditioner(change)), self.scale)

    def solve(self, gradient: Tensor, preconditioner: Preconditioner) -> Tensor:
        """The estimated inverse Hessian times the gradient."""
        shares = gradient[:, None] @ self.steps.mT @ self.inverse.mT
        first = preconditioner(gradient - (shares @ self.changes)[:, 0]) * self.scale
        corrections = (shares * self.curvatures - first[:, None] @ self.changes.mT) @ self.inverse
        return first + (corrections @ self.steps)[:, 0]


@dataclass
class _State(PerCell):
    cells: Tensor
    point: Tensor
    value: Tensor
    gradient: Tensor
    step_length: Tensor
    earlier_iterations: Tensor
    gap: Tensor
    history: _History


def minimize(problem: Problem, start: Solution, tolerance: float, max_iter: int) -> Solution:
    """Bring each objective within `tolerance` of its minimum.

    `start.iterations` are those already spent on nearby problems. They count toward neither the limit nor the result.
    """
    result = Solution.starting_at(start.point.clone())
    value, gradient = problem.evaluate(start.point)
    cells, ones = torch.arange(len(value), device=value.device), torch.ones_like(gradient[:, :1])
    state = _State(cells, start.point, value, gradient, ones, start.iterations, 0 * value, _History.empty(gradient))
    early_refreshes = _WARM_REFRESHES if start.iterations.any() else _COLD_REFRESHES
    iteration = 0
    while True:
        if iteration % _REFRESH_EVERY == 0 or iteration in early_refreshes:
            preconditioner = problem.preconditioner(state.point, state.gradient)
        if iteration == _LONGEST_QUICK_RUN:
            problem = problem.sharpened()
        direction = -state.history.solve(state.gradient, preconditioner)
        state.gap = _gap_bound(state, direction, state.earlier_iterations + iteration)
        converged = state.gap < tolerance
        finished = converged | (iteration >= max_iter)
        if finished.any():
            result.point[state.cells], result.iterations[state.cells] = state.point, iteration
            result.converged[state.cells], result.value[state.cells] = converged, state.value
            if not len(rest := (~finished).nonzero()[:, 0]):
                return result
            problem, preconditioner = problem.select(rest), preconditioner.select(rest)
            state, direction = state.select(rest), direction[rest]
        _try_step(problem, preconditioner, state, direction * state.step_length, iteration % _MEMORY)
        iteration += 1


def _gap_bound(state: _State, direction: Tensor, iterations: Tensor) -> Tensor:
    """How far above its minimum an objective may still be.

    Half of gᵀH⁻¹g is the gap if H is the true Hessian. The estimate of H misses the flattest directions, the more so
    the worse a problem is conditioned, which shows in the iterations it has needed. Hence the growing margin.
    In a long run the estimate also dips now and then, so it may not fall much faster than the run has converged.
    """
    estimate = _dot(state.gradient, direction)[:, 0].abs() / 2 * (40 + 3 * iterations)
    return torch.maximum(estimate, state.gap * (1 - 30 / iterations).clamp(0, 0.8))


def _try_step(problem: Problem, preconditioner: Preconditioner, state: _State, step: Tensor, slot: int) -> None:
    """One evaluation. Cells that reject their step try a shorter one in the next, so none waits for another."""
    point = state.point + step
    value, gradient = problem.evaluate(point)
    rise = (value - state.value)[:, None].to(step.dtype)
    slope, final_slope = _dot(state.gradient, step), _dot(gradient, step)
    # Near the optimum, rounding hides the decrease but the slopes still show it.
    accepted = (rise <= _SUFFICIENT_DECREASE * slope) | ((rise <= _LOSS_NOISE) & (final_slope <= -0.8 * slope))
    gradient = torch.where(accepted, gradient, state.gradient)
    state.history.record(slot, step * accepted, gradient - state.gradient, preconditioner)
    parabola_minimum = (slope / (2 * (slope - rise))).nan_to_num(0.0).clamp(0.05, 0.5)
    state.step_length = torch.where(accepted, 1.0, state.step_length * parabola_minimum)
    state.point, state.gradient = torch.where(accepted, point, state.point), gradient
    state.value = torch.where(accepted[:, 0], value, state.value)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return row_sums(left * right)[:, None]
