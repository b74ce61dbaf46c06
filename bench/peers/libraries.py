"""scikit-learn, himalaya and probekit. For `l2="auto"` they search on the rows that lingprobe holds out."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy
import torch
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge, RidgeCV
from threadpoolctl import ThreadpoolController
from torch import Tensor

from bench.problems import PATH, Fit, Problem, fit_each


def scikit_learn(problem: Problem, solver: str = "lbfgs", tolerance: float = 1e-4) -> Fit:
    count = len(problem.targets)
    # Two classes share one weight vector, which is the difference of lingprobe's two.
    weight = (2 if problem.classes == 2 else 1) / count
    if problem.l2 != "auto":
        l2 = float(problem.l2)
        options = {"C": weight / l2, "solver": solver, "tol": tolerance, "max_iter": 5000}
        model = LogisticRegression(**options) if problem.classes else Ridge(count * l2)
    elif problem.classes:
        splits = [tuple(rows.numpy(force=True) for rows in split) for split in problem.validation_splits()]
        model = LogisticRegressionCV(Cs=weight / PATH[:-4:2][::-1], cv=splits, max_iter=5000)
    else:
        model = RidgeCV(count * PATH)  # leave-one-out, which is its quickest

    def fit(inputs: Tensor) -> Tensor:
        model.fit(inputs.numpy(force=True), problem.targets.numpy(force=True))
        weights = numpy.column_stack([numpy.atleast_2d(model.coef_), numpy.atleast_1d(model.intercept_)])
        return torch.tensor(weights * [[-0.5], [0.5]] if problem.classes == 2 else weights).to(inputs)

    # With more threads, L-BFGS's small products take ten times as long.
    with _thread_pools().limit(limits=1 if problem.classes else None):
        return _cell_by_cell(problem, fit)


@cache
def _thread_pools() -> Any:
    return ThreadpoolController()


def himalaya(problem: Problem) -> Fit:
    from himalaya import backend, kernel_ridge, ridge

    backend.set_backend("torch" if problem.train.is_cpu else "torch_cuda")
    (count, _, width), mean = problem.train.shape, problem.targets.mean()
    kind, targets = kernel_ridge.KernelRidge if count < width else ridge.Ridge, problem.targets - mean

    def slopes(inputs: Tensor, columns: Tensor, penalties: Any) -> Tensor:
        model = kind(len(inputs) * penalties).fit(inputs, columns)
        return inputs.T @ model.dual_coef_.to(inputs) if count < width else model.coef_.to(inputs)

    def fit(inputs: Tensor) -> Tensor:
        l2 = problem.l2
        if l2 == "auto":
            # A copy of the target for each penalty shares one decomposition. RidgeCV, which is made for thousands of
            # targets, would build a matrix of held-out by fitted rows for each penalty.
            errors = inputs.new_zeros(len(PATH))
            for kept, held in problem.validation_splits():
                path = slopes(inputs[kept], targets[kept, None].repeat(1, len(PATH)), PATH)
                errors += (inputs[held] @ path - targets[held, None]).square().sum(0)
            l2 = PATH[int(errors.argmin())]
        return torch.cat([slopes(inputs, targets, float(l2)), mean[None]])[None]

    return _cell_by_cell(problem, fit)


def probekit(problem: Problem, steps: int) -> Fit:
    """For two classes. A CPU is quickest on one cell at a time, since every cell waits for the slowest."""
    from probekit.fitters.batch.logistic import fit_logistic_batch

    def fit(group: Problem, inputs: Tensor) -> Tensor:
        strength = 2 / (len(group.targets) * float(group.l2))
        found = fit_logistic_batch(
            inputs, group.targets, strength, steps, normalize=False, solver="newton-cg", cg_tol=1e-3
        )
        weights = torch.tensor(numpy.column_stack([found.weights, found.biases])).to(inputs)[:, None]
        return torch.cat([-weights, weights], dim=1) / 2

    return fit_each(problem.one_by_one() if problem.train.is_cpu else problem.in_groups(), fit)


def _cell_by_cell(problem: Problem, fit: Callable[[Tensor], Tensor]) -> Fit:
    def solve(cell: Problem, inputs: Tensor) -> Tensor:
        return fit(inputs[0])[None]

    with warnings.catch_warnings(action="ignore"):
        return fit_each(problem.one_by_one(), solve)
