"""Preconditioned L-BFGS on the softmax problems of many cells at once.

Every cell has its own history, step length and stopping time. An iteration never waits for a GPU, and the host looks
only now and then at which cells have finished.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from lingprobe.solvers.per_cell import PerCell
from lingprobe.solvers.softmax_problem import SoftmaxProblem
from lingprobe_kernels import CudaGraphs, LbfgsState

_REFRESH_EVERY = 16
# Curvature changes fastest just after a cold start.
_COLD_REFRESHES, _WARM_REFRESHES = (1, 2, 4, 8), (2, 8)
# A longer run ends on gradients so small that the rounding of a quick evaluation would drown them.
_LONGEST_QUICK_RUN = 112
_ITERATIONS_BETWEEN_GPU_LOOKS = 8
# Under graphs a finished cell costs next to nothing, so the looks are fewer, and a long run replays whole cycles.
_FIRST_LOOK, _FIRST_CYCLE, _LONGEST_UNWATCHED = 2 * _REFRESH_EVERY, 4 * _REFRESH_EVERY, 16 * _REFRESH_EVERY


@dataclass
class Solution(PerCell):
    point: Tensor  # [cells, classes, width + 1]
    iterations: Tensor
    converged: Tensor
    value: Tensor  # of the objective
    is_warm: bool = True  # whether it comes from a fit

    @classmethod
    def starting_at(cls, point: Tensor) -> "Solution":
        iterations = point.new_zeros(len(point), dtype=torch.long)
        return cls(point, iterations, iterations.bool(), iterations.double(), is_warm=False)


@dataclass(frozen=True)
class _Schedule:
    tolerance: float
    max_iter: int
    early_refreshes: tuple[int, ...]

    def refreshes(self, iteration: int) -> bool:
        return iteration % _REFRESH_EVERY == 0 or iteration in self.early_refreshes

    def iterate(self, problem: SoftmaxProblem, state: LbfgsState, *refreshes: bool) -> None:
        """Once for each of `refreshes`, which says whether to estimate the curvature anew."""
        for refresh in refreshes:
            problem.operations.lbfgs_record(state, *problem.loss(state.trial, state.cells))
            if refresh:
                problem.sample.precondition(state)
            problem.operations.lbfgs_propose(state, self.tolerance, self.max_iter)


def minimize(problem: SoftmaxProblem, l2: Tensor, start: Solution, tolerance: float, max_iter: int) -> Solution:
    """Bring each cell's loss + l2/2 · ‖W‖² within `tolerance` of its minimum.

    `start.iterations` are those already spent on nearby problems. They count toward neither the limit nor the result.
    """
    state = LbfgsState.starting_at(start.point, problem.cells, l2, start.iterations)
    schedule = _Schedule(tolerance, max_iter, _WARM_REFRESHES if start.is_warm else _COLD_REFRESHES)
    if problem.graphs is None:
        _run_dropping_finished_cells(problem, state, schedule)
    else:
        _run_as_graphs(problem, state, schedule, problem.graphs)
    return Solution(state.point, state.iterations, state.converged, state.value)


def _run_dropping_finished_cells(problem: SoftmaxProblem, whole: LbfgsState, schedule: _Schedule) -> None:
    state, places = whole, torch.arange(len(whole.cells), device=whole.cells.device)
    between_looks = 1 if places.is_cpu else _ITERATIONS_BETWEEN_GPU_LOOKS
    for iteration in range(schedule.max_iter + 1):
        schedule.iterate(problem, state, schedule.refreshes(iteration))
        if iteration == _LONGEST_QUICK_RUN:
            problem = problem.sharpened()
        if (iteration + 1) % between_looks and iteration < schedule.max_iter:
            continue
        if len(running := (state.cells >= 0).nonzero()[:, 0]) == len(places):
            continue
        for name in ("point", "iterations", "converged", "value") if state is not whole else ():
            getattr(whole, name)[places] = getattr(state, name)
        if not len(running):
            return
        problem, state, places = problem.select(running), state.select(running), places[running]


def _run_as_graphs(problem: SoftmaxProblem, state: LbfgsState, schedule: _Schedule, graphs: CudaGraphs) -> None:
    @cache
    def replay(*refreshes: bool) -> Callable[[], None]:
        return graphs.captured(partial(schedule.iterate, problem, state, *refreshes))

    graphs.warm_up(partial(schedule.iterate, problem, state, True))
    done, look = 0, _FIRST_LOOK
    while True:
        while done < min(look, schedule.max_iter):
            count = 1 if done < _FIRST_CYCLE else _REFRESH_EVERY
            replay(*map(schedule.refreshes, range(done + 1, done + count + 1)))()
            done += count
        if state.cells.amax() < 0:
            return
        look = done + min(done, _LONGEST_UNWATCHED)
