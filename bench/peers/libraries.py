"""scikit-learn and himalaya, one cell at a time. For `l2="auto"` they search on the rows that lingprobe holds out."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy
import torch
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV, Ridge, RidgeCV
from sklearn.model_selection import PredefinedSplit
from threadpoolctl import ThreadpoolController
from torch import Tensor

from bench.problems import PATH, Fit, Problem, fit_each


def scikit_learn(problem: Problem) -> Fit:
    count = len(problem.targets)
    # Two classes share one weight vector, which is the difference of lingprobe's two.
    weight = (2 if problem.classes == 2 else 1) / count
    if problem.l2 != "auto":
        l2 = float(problem.l2)
        model = LogisticRegression(C=weight / l2, max_iter=5000) if problem.classes else Ridge(count * l2)
    elif problem.classes:
        model = LogisticRegressionCV(Cs=weight / PATH[:-4:2][::-1], cv=_split(problem), max_iter=5000)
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
    if problem.l2 == "auto":
        model = (kernel_ridge.KernelRidgeCV if count < width else ridge.RidgeCV)(count * PATH, cv=_split(problem))
    else:
        model = (kernel_ridge.KernelRidge if count < width else ridge.Ridge)(count * float(problem.l2))

    def fit(inputs: Tensor) -> Tensor:
        model.fit(inputs, problem.targets - mean)
        slopes = model.dual_coef_.to(inputs) @ inputs if count < width else model.coef_.to(inputs)
        return torch.cat([slopes, mean[None]])[None]

    return _cell_by_cell(problem, fit)


def _split(problem: Problem) -> Any:
    folds = numpy.full(len(problem.targets), -1)
    folds[problem.validation_split()[1].cpu()] = 0
    return PredefinedSplit(folds)


def _cell_by_cell(problem: Problem, fit: Callable[[Tensor], Tensor]) -> Fit:
    def solve(cell: Problem, inputs: Tensor) -> Tensor:
        return fit(inputs[0])[None]

    with warnings.catch_warnings(action="ignore"):
        return fit_each(problem.one_by_one(), solve)
