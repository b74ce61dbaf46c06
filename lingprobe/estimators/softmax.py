import math
from collections.abc import Mapping
from numbers import Real
from typing import Any, Self

import numpy
import torch
from numpy.random import RandomState
from sklearn.base import ClassifierMixin
from torch import Tensor

from lingprobe import defaults
from lingprobe.errors import InputError
from lingprobe.estimators.arrays import in_kind
from lingprobe.estimators.base import GridProbe
from lingprobe.estimators.labels import look_up, number_classes, to_labels
from lingprobe.solvers.features import Features
from lingprobe.solvers.grid import ProbeGrid
from lingprobe.solvers.metrics import accuracy
from lingprobe.solvers.softmax import fit_softmax

_MOST_CLASSES = 50_000


class SoftmaxProbe(ClassifierMixin, GridProbe):
    """One multinomial logistic regression for each cell of `X`, [rows, *grid, width].

    Each minimises mean cross-entropy + l2/2 · ‖W‖² on standardised features, to within 1e-4.
    `l2="auto"` picks each cell's penalty on a fifth of the rows, drawn by `random_state`.
    `class_weight` multiplies the rows' weights: by label, or "balanced" to make all classes count alike.

    After `fit`: `coef_` [*grid, classes, width] and `intercept_` [*grid, classes], in the units of `X`;
    `classes_`; and `l2_`, `n_iter_` and `converged_`, each [*grid].
    """

    def __init__(
        self,
        l2: float | str = "auto",
        backend: str = "auto",
        max_iter: int = defaults.MAX_ITER,
        random_state: int | RandomState | None = 0,
        class_weight: Mapping[Any, float] | str | None = None,
    ) -> None:
        self.l2, self.backend, self.max_iter = l2, backend, max_iter
        self.random_state, self.class_weight = random_state, class_weight

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """A row of `sample_weight` 2 counts as two rows, in the mean and in standardising.

        Rows that share a value of `groups`, such as a sentence, stay together when `l2` is chosen.
        """
        settings, slabs = self._settings(self.max_iter), self._read_training(X, y)
        classes, numbers = number_classes(to_labels(y, "y", slabs.rows))
        _check_classes(classes, len(numbers))
        weights = _weigh_classes(self.class_weight, classes, numbers, self._read_weights(sample_weight, slabs))
        if weights is not None and len(numbers[weights > 0].unique()) < 2:
            raise InputError("at most one class has any weight; a classifier needs at least two")
        numbers = numbers.to(slabs.device)

        def solve(features: Features, groups: Tensor) -> ProbeGrid:
            return fit_softmax(features, numbers[features.rows], len(classes), groups, settings)

        probes = self._fit_rows(slabs, weights, groups, solve)
        self._classes = classes
        self.classes_ = self._labels(torch.arange(len(classes), device=numbers.device), X)
        self._publish(probes, slabs.row_shape, X)
        return self

    def predict(self, X: Any) -> Any:
        """[rows, *grid]. Labels that are not numbers come back in a NumPy array."""
        slabs = self._read_fitted(X)
        return self._labels(self._per_row(self._apply(ProbeGrid.top_classes, slabs)), X)

    def predict_proba(self, X: Any) -> Any:
        """[rows, *grid, classes]"""
        slabs = self._read_fitted(X)
        return in_kind(self._per_row(self._apply(ProbeGrid.outputs, slabs).softmax(2)), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Accuracy, [*grid], or a float where there is no grid. A class unseen in training counts as missed."""
        slabs = self._read_fitted(X)
        truth = look_up(to_labels(y, "y", slabs.rows), self._classes)
        weights = self._read_weights(sample_weight, slabs)
        return self._scores(accuracy(self._apply(ProbeGrid.top_classes, slabs), truth.to(slabs.device), weights), X)

    def _labels(self, numbers: Tensor, X: Any) -> Any:
        if self._classes.dtype.kind not in "bif" and self._classes.dtype != numpy.uint8:
            return self._classes[numbers.cpu().numpy()]
        return in_kind(torch.tensor(self._classes, device=numbers.device)[numbers], X)


def _weigh_classes(
    class_weight: object, classes: numpy.ndarray, numbers: Tensor, weights: Tensor | None
) -> Tensor | None:
    """Each row's weight."""
    if class_weight is None:
        return weights
    weights = torch.ones_like(numbers, dtype=torch.float64) if weights is None else weights
    if isinstance(class_weight, str) and class_weight == "balanced":
        return (weights / numbers.bincount(weights)[numbers]).nan_to_num(0.0)
    if not (
        isinstance(class_weight, Mapping)
        and all(isinstance(own, Real) and 0 <= float(own) < math.inf for own in class_weight.values())
    ):
        raise InputError(
            f"class_weight must be 'balanced', or map labels to numbers of at least 0, not {class_weight!r}"
        )
    labels = classes.tolist()
    # A fold may lack a class. Where another class also goes unnamed, the name is more likely a slip.
    if (unknown := set(class_weight) - set(labels)) and set(labels) - set(class_weight):
        raise InputError(f"class_weight names {unknown.pop()!r}, which is not a label in y")
    return weights * weights.new_tensor([class_weight.get(label, 1.0) for label in labels])[numbers]


def _check_classes(classes: numpy.ndarray, rows: int) -> None:
    if len(classes) < 2:
        raise InputError(f"y has only one class, {classes.tolist()[0]!r}; a classifier needs at least two")
    if classes.dtype.kind == "f" and len(classes) > max(rows / 2, 10) and (classes % 1).any():
        raise InputError(f"y looks continuous, with {len(classes)} values in {rows} rows; use RidgeProbe")
    if len(classes) > _MOST_CLASSES:
        raise InputError(f"y has {len(classes):,} classes; the limit is {_MOST_CLASSES:,}")
