from typing import Any, Self

import numpy
import torch
from sklearn.base import ClassifierMixin

from lingprobe import defaults
from lingprobe.errors import InputError
from lingprobe.estimators.arrays import in_kind
from lingprobe.estimators.base import GridProbe
from lingprobe.estimators.labels import look_up, number_classes, to_labels
from lingprobe.estimators.slabs import Slabs
from lingprobe.solvers.grid import ProbeGrid
from lingprobe.solvers.metrics import accuracy
from lingprobe.solvers.settings import Settings
from lingprobe.solvers.softmax import fit_softmax

_MOST_CLASSES = 50_000


class SoftmaxProbe(ClassifierMixin, GridProbe):
    """One multinomial logistic regression for each cell of `X`, [rows, *grid, width].

    Each minimises mean cross-entropy + l2/2 · ‖W‖² on standardised features, to within 1e-4.
    `l2="auto"` picks each cell's penalty on a fifth of the rows, drawn by `random_state`.

    After `fit`: `coef_` [*grid, classes, width] and `intercept_` [*grid, classes], in the units of `X`;
    `classes_`; and `l2_`, `n_iter_` and `converged_`, each [*grid].
    """

    def __init__(
        self, l2: float | str = "auto", backend: str = "auto", max_iter: int = defaults.MAX_ITER, random_state: int = 0
    ) -> None:
        self.l2, self.backend, self.max_iter, self.random_state = l2, backend, max_iter, random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Rows that share a value of `groups`, such as a sentence, stay together when `l2` is chosen."""
        settings = Settings(self.l2, self.backend, self.random_state, self.max_iter)
        slabs = Slabs(X)
        classes, numbers = number_classes(to_labels(y, "y", slabs.rows))
        _check_classes(classes, len(numbers))
        numbers, groups = numbers.to(slabs.device), self._read_groups(groups, slabs)
        probes = slabs.fit(lambda features: fit_softmax(features, numbers, len(classes), groups, settings))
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

    def score(self, X: Any, y: Any) -> Any:
        """Accuracy, [*grid], or a float where there is no grid. A class unseen in training counts as missed."""
        slabs = self._read_fitted(X)
        truth = look_up(to_labels(y, "y", slabs.rows), self._classes)
        return self._scores(accuracy(self._apply(ProbeGrid.top_classes, slabs), truth.to(slabs.device)), X)

    def _labels(self, numbers: torch.Tensor, X: Any) -> Any:
        if self._classes.dtype.kind not in "bif" and self._classes.dtype != numpy.uint8:
            return self._classes[numbers.cpu().numpy()]
        return in_kind(torch.tensor(self._classes, device=numbers.device)[numbers], X)


def _check_classes(classes: numpy.ndarray, rows: int) -> None:
    if len(classes) < 2:
        raise InputError(f"y has only one class, {classes.tolist()[0]!r}; a classifier needs at least two")
    if classes.dtype.kind == "f" and len(classes) > max(rows / 2, 10) and (classes % 1).any():
        raise InputError(f"y looks continuous, with {len(classes)} values in {rows} rows; use RidgeProbe")
    if len(classes) > _MOST_CLASSES:
        raise InputError(f"y has {len(classes):,} classes; the limit is {_MOST_CLASSES:,}")
