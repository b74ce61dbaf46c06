"""The objectives in plain float64, and their optima according to scikit-learn."""

import numpy
import pytest
import torch
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler


def host(array):
    return torch.as_tensor(array).double().cpu().numpy()


def softmax_objective(X, y, coef, intercept, l2):
    """`y` holds class numbers; the weights are in the units of `X`."""
    X, coef, intercept = host(X), host(coef), host(intercept)
    loss = -log_softmax(X @ coef.T + intercept, axis=1)[numpy.arange(len(X)), host(y).astype(int)].mean()
    return loss + l2 / 2 * ((coef * X.std(0)) ** 2).sum()


def softmax_optimum(X, y, l2):
    X, y = StandardScaler().fit_transform(host(X)), host(y).astype(int)
    binary = y.max() == 1
    fit = LogisticRegression(C=(2 if binary else 1) / (len(X) * l2), solver="newton-cg", tol=1e-9, max_iter=1000)
    fit.fit(X, y)
    halves = numpy.array([[-0.5], [0.5]]) if binary else numpy.eye(len(fit.classes_))
    return softmax_objective(X, y, halves @ fit.coef_, halves @ fit.intercept_, l2)


def ridge_objective(X, y, coef, intercept, l2):
    X, coef = host(X), host(coef)
    return ((X @ coef + host(intercept) - host(y)) ** 2).mean() / 2 + l2 / 2 * ((coef * X.std(0)) ** 2).sum()


def ridge_optimum(X, y, l2):
    X = StandardScaler().fit_transform(host(X))
    fit = Ridge(alpha=len(X) * l2, solver="svd").fit(X, host(y))
    return ridge_objective(X, y, fit.coef_, fit.intercept_, l2)


def assert_softmax_optimal(X, y, probe):
    assert probe.converged_.all()
    for cell, l2 in enumerate(probe.l2_.tolist()):
        ours = softmax_objective(X[:, cell], y, probe.coef_[cell], probe.intercept_[cell], l2)
        assert ours == pytest.approx(softmax_optimum(X[:, cell], y, l2), abs=1e-4)


def assert_ridge_optimal(X, y, probe):
    assert probe.converged_.all()
    for cell, l2 in enumerate(probe.l2_.tolist()):
        ours = ridge_objective(X[:, cell], y, probe.coef_[cell], probe.intercept_[cell], l2)
        assert ours == pytest.approx(ridge_optimum(X[:, cell], y, l2), abs=1e-4)
