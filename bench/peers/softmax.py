"""A skilled user's batched solvers. Each is told the objective at which a cell may stop."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.problems import PATH, Fit, Problem, apply, fit_each

# From weights and inputs to the mean log-sum-exp of the logits, and its gradient.
Pass = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Steps = Iterator[tuple[Tensor, Tensor]]  # the weights and the objectives, after each step
_WIDEST_PRECONDITIONED = 1024
_MOST_STEPS = 2000
_FORCING, _MOST_CG_STEPS = 0.5, 200  # of 0.1, 0.3, 0.5 and 0.7, the quickest
_SEARCH_GAIN, _FINAL_GAIN = 1e-3, 2e-5


def eager_pass(weights: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """By hand, with the classes on the slow axis."""
    logits = apply(weights, inputs)
    top = logits.amax(1, keepdim=True)
    totals = logits.sub_(top).clamp_min_(-60).exp_().sum(1, keepdim=True)
    logits /= totals
    gradient = torch.cat([logits @ inputs / inputs.shape[1], logits.mean(2, keepdim=True)], dim=2)
    return (top + totals.log()).mean((1, 2)), gradient


@cache
def compiled_pass() -> Pass:
    return torch.compile(eager_pass, dynamic=True)


def cupy_pass(weights: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    import cupy

    w, x = cupy.from_dlpack(weights.contiguous()), cupy.from_dlpack(inputs)
    logits = w[..., :-1] @ x.swapaxes(1, 2) + w[..., -1:]
    top = logits.max(1, keepdims=True)
    odds = cupy.exp(logits - top)
    totals = odds.sum(1, keepdims=True)
    odds /= totals
    gradient = cupy.concatenate([odds @ x / x.shape[1], odds.mean(2, keepdims=True)], axis=2)
    value = (top + cupy.log(totals)).mean((1, 2))
    return torch.as_tensor(value, device=inputs.device), torch.as_tensor(gradient, device=inputs.device)


def lbfgs(problem: Problem, one_pass: Pass = eager_pass) -> Fit:
    """With a Kronecker preconditioner, and backtracking for each cell."""

    def fit(group: Problem, inputs: Tensor) -> Tensor:
        return _until_goals(group, _lbfgs_steps(group, inputs, one_pass))

    return fit_each(problem.in_groups(), fit)


def polished(problem: Problem, start: Tensor, steps: int) -> Tensor:
    """The weights after more steps in fp64."""
    inputs = problem.standardised()[0].double()
    return next(islice(_lbfgs_steps(problem, inputs, eager_pass, start.double()), steps, None))[0]


def newton(problem: Problem) -> Fit:
    """For two classes."""
    return fit_each(problem.in_groups(), lambda group, inputs: _until_goals(group, _newton_steps(group, inputs)))


def newton_cg(problem: Problem, batched: bool = True) -> Fit:
    """With one weight vector for two classes. Alone, a cell stays in a CPU's cache and waits for no other."""
    groups = problem.in_groups() if batched else problem.one_by_one()
    return fit_each(groups, lambda group, inputs: _until_goals(group, _newton_cg_steps(group, inputs)))


def cross_validated_newton_cg(problem: Problem) -> Fit:
    """By log-loss, on each fold down the path from the last solution. On a GPU, all cells share one choice."""
    path = PATH[:-4:2][::-1].tolist()

    def settled(group: Problem, inputs: Tensor, start: Tensor | None, gain: float) -> Tensor:
        steps = pairwise(_newton_cg_steps(group, inputs, start))
        return next(weights for (_, before), (weights, after) in steps if (before - after < gain).all())

    def fit(group: Problem, inputs: Tensor) -> Tensor:
        losses = inputs.new_zeros(len(path))
        for kept, held in group.validation_splits():
            fitted, unseen, weights = inputs[:, kept], inputs[:, held], None
            for place, l2 in enumerate(path):
                weights = settled(replace(group, targets=group.targets[kept], l2=l2), fitted, weights, _SEARCH_GAIN)
                losses[place] += functional.cross_entropy(
                    apply(weights, unseen), group.targets[held].expand(len(inputs), -1)
                )
        return settled(replace(group, l2=path[int(losses.argmin())]), inputs, None, _FINAL_GAIN)

    return fit_each(problem.one_by_one() if problem.train.is_cpu else problem.in_groups(), fit)


def _until_goals(problem: Problem, steps: Steps) -> Tensor:
    for weights, values in islice(steps, _MOST_STEPS):
        if problem.goals is None or (values <= problem.goals).all():
            return weights
    raise RuntimeError("the peer did not reach its goal")


def _newton_steps(problem: Problem, standardised: Tensor) -> Steps:
    inputs, truth = functional.pad(standardised, (0, 1), value=1.0), problem.targets.float()
    cells, rows, size = inputs.shape
    penalty = functional.pad(inputs.new_full((size - 1,), float(problem.l2) / 2), (0, 1))
    weights = inputs.new_zeros(cells, 1, size)
    while True:
        logits = weights @ inputs.mT
        losses = (functional.softplus(logits) - truth * logits).mean((1, 2))
        yield torch.cat([-weights, weights], dim=1) / 2, losses + _dot(penalty * weights, weights).flatten() / 2
        chances = logits.sigmoid()
        gradient = (chances - truth) @ inputs / rows + penalty * weights
        hessian = (inputs.mT * (chances * (1 - chances) / rows)) @ inputs + penalty.diag()
        weights = weights - torch.cholesky_solve(gradient.mT, torch.linalg.cholesky(hessian)).mT


def _newton_cg_steps(problem: Problem, inputs: Tensor, start: Tensor | None = None) -> Steps:
    """Each step solves its system until the residual has shrunk by `_FORCING`, and backtracks."""
    (cells, rows, width), is_binary = inputs.shape, problem.classes == 2
    truth = functional.one_hot(problem.targets).T[is_binary:].to(inputs.dtype)
    penalty = functional.pad(inputs.new_full((width,), float(problem.l2) / (1 + is_binary)), (0, 1))

    def pulled(residuals: Tensor) -> Tensor:
        return torch.cat([residuals @ inputs, residuals.sum(2, keepdim=True)], dim=2) / rows

    def objectives(point: Tensor, logits: Tensor) -> Tensor:
        totals = functional.softplus(logits) if is_binary else logits.logsumexp(1, keepdim=True)
        return (totals.sum((1, 2), keepdim=True) - _dot(logits, truth)) / rows + _dot(penalty * point, point) / 2

    point = inputs.new_zeros(cells, len(truth), width + 1)
    if start is not None:
        point = start[:, 1:] - start[:, :1] if is_binary else start
    value = objectives(point, logits := apply(point, inputs))
    while True:
        yield torch.cat([-point, point], dim=1) / 2 if is_binary else point, value.flatten()
        chances = logits.sigmoid() if is_binary else logits.softmax(1)
        residual = direction = -pulled(chances - truth) - penalty * point
        step, change, size = torch.zeros_like(point), torch.zeros_like(logits), _dot(residual, residual)
        enough = size * _FORCING**2
        for _ in range(_MOST_CG_STEPS):
            moved = apply(direction, inputs)
            mean = chances * moved if is_binary else (chances * moved).sum(1, keepdim=True)
            curved = pulled(chances * (moved - mean)) + penalty * direction
            length = (size / _dot(direction, curved)).nan_to_num(0.0)
            step, change, residual = step + length * direction, change + length * moved, residual - length * curved
            last, size = size, _dot(residual, residual)
            if (size <= enough).all():
                break
            direction = residual + (size / last).nan_to_num(0.0) * direction
        length = torch.ones_like(value)
        while (worse := (new := objectives(point + length * step, logits + length * change)) > value + 1e-6).any():
            length = torch.where(worse, length / 2, length)
        point, logits, value = point + length * step, logits + length * change, new


def _lbfgs_steps(problem: Problem, inputs: Tensor, one_pass: Pass, start: Tensor | None = None) -> Steps:
    (cells, rows, width), l2 = inputs.shape, float(problem.l2)
    goals = inputs.new_zeros(cells) if problem.goals is None else problem.goals
    one_hot = functional.one_hot(problem.targets).T.to(inputs.dtype).contiguous()
    prior = one_hot.mean(1)
    class_sums = torch.cat([one_hot @ inputs / rows, prior[:, None].expand(cells, -1, 1)], dim=2)
    precondition = _kronecker(inputs, prior, l2)

    def evaluate(point: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = inputs.new_zeros(cells), torch.zeros_like(point)
        # Picking cells out copies them, so large ones go one by one.
        singly = inputs.is_cpu and rows * width > 2**18
        parts: Any = [slice(cell, cell + 1) for cell in active.tolist()] if singly else [active]
        for part in [slice(None)] if len(active) > cells * 0.7 else parts:
            value[part], gradient[part] = one_pass(point[part], inputs[part])
        slopes = functional.pad(point[..., :-1], (0, 1))
        value += (l2 / 2 * _dot(slopes, slopes) - _dot(point, class_sums)).flatten()
        return value, gradient - class_sums + l2 * slopes

    point = functional.pad(prior.log()[:, None], (width, 0)).repeat(cells, 1, 1) if start is None else start
    value, gradient = evaluate(point, torch.arange(cells))
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    length = scale = inputs.new_ones(cells, 1, 1)
    while True:
        yield point, value
        direction, shares = -gradient, []
        for step, change, reciprocal in reversed(history):
            shares.append(reciprocal * _dot(step, direction))
            direction = direction - shares[-1] * change
        direction = precondition(direction) * scale
        for step, change, reciprocal in history:
            direction = direction + step * (shares.pop() - reciprocal * _dot(change, direction))
        step = length * direction
        new_value, new_gradient = evaluate(point + step, (value > goals).nonzero()[:, 0])
        improved = (value > goals) & (new_value <= value + 1e-4 * _dot(gradient, step).flatten())
        taken, change = improved[:, None, None], new_gradient - gradient
        history = [*history[-9:], (step, change, torch.where(taken, 1 / _dot(step, change), 0.0))]
        scale = torch.where(taken, _dot(step, change) / _dot(change, precondition(change)), scale)
        point, gradient = torch.where(taken, point + step, point), torch.where(taken, new_gradient, gradient)
        value, length = torch.where(improved, new_value, value), torch.where(taken, 1.0, length / 3)


def _kronecker(inputs: Tensor, prior: Tensor, l2: float) -> Callable[[Tensor], Tensor]:
    """Where an eigendecomposition would cost more than it saves, only the classes are scaled."""
    curvature = (prior * (1 - prior))[:, None]
    if inputs.shape[2] > _WIDEST_PRECONDITIONED:
        return lambda vector: vector / curvature
    spectrum, axes = torch.linalg.eigh(inputs.mT @ inputs / inputs.shape[1])
    diagonal = curvature * spectrum[:, None] + l2
    return lambda v: torch.cat([(v[..., :-1] @ axes / diagonal) @ axes.mT, v[..., -1:] / curvature], dim=2)


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum((1, 2), keepdim=True)
