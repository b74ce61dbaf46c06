"""Batched ridge in fp32: a Cholesky solve of the smaller system, or one eigendecomposition for a path."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from bench.problems import PATH, Fit, Problem, fit_each


def batched(problem: Problem, compiled: bool = False) -> Fit:
    solve = _compiled_solve() if compiled else _solve

    def fit(group: Problem, inputs: Tensor) -> Tensor:
        l2 = _best_penalty(group, inputs) if group.l2 == "auto" else inputs.new_full((len(inputs),), float(group.l2))
        return solve(inputs, group.targets, l2)

    return fit_each(problem.in_groups(), fit)


def with_cupy(problem: Problem) -> Fit:
    import cupy

    def fit(group: Problem, inputs: Tensor) -> Tensor:
        x, y = cupy.from_dlpack(inputs), cupy.from_dlpack(group.targets)
        turned = x.swapaxes(1, 2)
        system = turned @ x + len(y) * float(group.l2) * cupy.eye(x.shape[2], dtype=x.dtype)
        slopes = cupy.linalg.solve(system, turned @ (y - y.mean())[:, None])
        return _with_intercept(torch.as_tensor(slopes, device=inputs.device), group.targets)

    return fit_each(problem.in_groups(), fit)


def exact_weights(problem: Problem) -> Tensor:
    inputs = problem.standardised()[0].double()
    return _solve(inputs, problem.targets.double(), inputs.new_full((len(inputs),), float(problem.l2)))


def _solve(inputs: Tensor, targets: Tensor, l2: Tensor) -> Tensor:
    (cells, rows, width), sides = inputs.shape, (targets - targets.mean())[:, None]
    ridge = torch.diag_embed(rows * l2[:, None].expand(-1, min(rows, width)))
    if rows < width:
        factor = torch.linalg.cholesky(inputs @ inputs.mT + ridge)
        return _with_intercept(inputs.mT @ torch.cholesky_solve(sides.expand(cells, -1, -1), factor), targets)
    factor = torch.linalg.cholesky(inputs.mT @ inputs + ridge)
    return _with_intercept(torch.cholesky_solve((sides.T @ inputs).mT, factor), targets)


@cache
def _compiled_solve() -> Any:
    return torch.compile(_solve, dynamic=True)


def _best_penalty(problem: Problem, inputs: Tensor) -> Tensor:
    path = inputs.new_tensor(PATH)

    def errors(kept: Tensor, held: Tensor) -> Tensor:
        fitted, targets = inputs[:, kept], problem.targets - problem.targets[kept].mean()
        if len(kept) < inputs.shape[2]:
            spectrum, axes = torch.linalg.eigh(fitted @ fitted.mT)
            slopes = fitted.mT @ (axes @ ((targets[kept][None] @ axes).mT / (spectrum[..., None] + len(kept) * path)))
        else:
            spectrum, axes = torch.linalg.eigh(fitted.mT @ fitted)
            slopes = axes @ ((targets[kept][None] @ fitted @ axes).mT / (spectrum[..., None] + len(kept) * path))
        return (inputs[:, held] @ slopes - targets[held, None]).square().sum(1)

    return path[torch.stack([errors(*split) for split in problem.validation_splits()]).sum(0).argmin(1)]


def _with_intercept(slopes: Tensor, targets: Tensor) -> Tensor:
    return torch.cat([slopes.mT, targets.mean().expand(len(slopes), 1, 1)], dim=2)
