"""`SoftmaxProbe` and `RidgeProbe`: scikit-learn estimators over the solvers, with a probe for each cell of a grid."""

import math
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Self

import numpy
import torch
from numpy.random import RandomState
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
from torch import Tensor

from lingprobe import defaults
from lingprobe.linear.arrays import InputGrid, in_kind, look_up, number_classes, to_labels, to_tensor
from lingprobe.linear.grid import Features, ProbeGrid, SolverSettings, accuracy, r2
from lingprobe.linear.ridge import fit_ridge
from lingprobe.linear.softmax import fit_softmax
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST

_MAX_CLASSES = 50_000

Solver = Callable[[Features, Tensor], ProbeGrid]  # given the rows that count, and their groups


class GridProbe(BaseEstimator):
    """What the two probes share: reading a grid of features, and publishing a grid of results."""

    l2: float | str
    backend: str
    random_state: int | RandomState | None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_probes")

    def _settings(self, max_iter: int = defaults.MAX_ITER) -> SolverSettings:
        seed = self.random_state
        if seed is None or isinstance(seed, RandomState):
            seed = int(check_random_state(seed).randint(2**31 - 1))
        return SolverSettings(self.l2, self.backend, seed, max_iter)

    def _read_training(self, X: Any, y: Any) -> InputGrid:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        return InputGrid(X)

    @staticmethod
    def _read_weights(sample_weight: Any, inputs: InputGrid) -> Tensor | None:
        """On the host, in fp64."""
        if sample_weight is None:
            return None
        weights = to_tensor(sample_weight, "sample_weight").to(HOST).double()
        if weights.shape not in ((), (inputs.rows,)):
            raise InputError(f"X has {inputs.rows} rows, but sample_weight has shape {tuple(weights.shape)}")
        weights = weights.expand(inputs.rows)
        if len(bad := (~(weights.isfinite() & (weights >= 0))).nonzero()):
            raise InputError(f"sample_weight is negative, NaN or infinite, first in row {int(bad[0])}")
        if not weights.any():
            raise InputError("sample_weight is zero for every row; weights must contain at least one non-zero number")
        return weights / weights.max()

    @staticmethod
    def _fit_rows(inputs: InputGrid, weights: Tensor | None, groups: Any, solver: Solver) -> ProbeGrid:
        """Rows of no weight are left out, and equal weights are as good as none."""
        rows = torch.arange(inputs.rows, device=HOST) if weights is None else weights.nonzero()[:, 0]
        numbers = rows if groups is None else number_classes(to_labels(groups, "groups", inputs.rows))[1][rows]
        weights = None if weights is None or (weights[rows] == weights.max()).all() else weights[rows]
        return inputs.fit(lambda features: solver(features, numbers), rows, weights)

    def _read_fitted(self, X: Any) -> InputGrid:
        check_is_fitted(self)
        self._match_columns(X, reset=False)
        inputs = InputGrid(X)
        if (found := inputs.row_shape) != self._row_shape:
            name = type(self).__name__
            raise InputError(
                f"X has {found[0]} features, but {name} is expecting {self._row_shape[0]} features as input"
                if len(found) == len(self._row_shape) == 1
                else f"each row of X has shape {found}, but the probe was fitted on {self._row_shape}"
            )
        return inputs

    def _match_columns(self, X: Any, reset: bool) -> None:
        """Note or check the names of a DataFrame's columns."""
        if hasattr(X, "columns") or hasattr(self, "feature_names_in_"):
            try:
                validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)
            except ValueError as error:
                raise InputError(str(error)) from None

    def _apply(self, method: Callable[[ProbeGrid, Features, str], Tensor], inputs: InputGrid) -> Tensor:
        # A probe fitted on one device may be applied on another, where its back end cannot run.
        backend = self.backend if inputs.device == self._probes.l2.device else "auto"
        return inputs.apply(self._probes, method, backend)

    def _publish(self, probes: ProbeGrid, row_shape: tuple[int, ...], X: Any, one_output: bool = False) -> None:
        self._match_columns(X, reset=True)
        self._probes, self._row_shape, self.n_features_in_ = probes, row_shape, row_shape[-1]
        outputs = 0 if one_output else slice(None)
        self.coef_ = self._per_cell(probes.coef[:, outputs].clone(), X)
        self.intercept_ = self._per_cell(probes.uncentred_intercept()[:, outputs], X)
        self.l2_ = self._per_cell(probes.l2, X)
        self.n_iter_ = self._per_cell(probes.iterations, X)
        self.converged_ = self._per_cell(probes.converged, X)
        if unfinished := int((~probes.converged).sum()):
            message = f"{unfinished} of {len(probes.l2)} probes did not converge; see converged_"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)

    def _per_cell(self, values: Tensor, X: Any) -> Any:
        """[cells, ...] as [*grid, ...], in the kind of X. NumPy users get a scalar for a 0-d array."""
        return in_kind(values.reshape(self._row_shape[:-1] + values.shape[1:]), X)[()]

    def _per_row(self, values: Tensor) -> Tensor:
        """[rows, cells, ...] as [rows, *grid, ...]."""
        return values.reshape(len(values), *self._row_shape[:-1], *values.shape[2:])

    def _scores(self, scores: Tensor, X: Any) -> Any:
        return self._per_cell(scores, X) if len(self._row_shape) > 1 else float(scores)


class SoftmaxProbe(ClassifierMixin, GridProbe):
    """One multinomial logistic regression for each cell of `X`, [rows, *grid, width].

    Each minimises mean cross-entropy + l2/2 · ‖W‖² on standardised features, to within 1e-4.
    `l2="auto"` picks each cell's penalty on five folds of few rows, or a fifth of many, drawn by `random_state`.
    `class_weight` multiplies the rows' weights: by label, or "balanced" to make all classes count alike.

    After `fit`: `coef_` [*grid, classes, width] and `intercept_` [*grid, classes], in the units of `X`;
    `classes_`; and `l2_`, `n_iter_` and `converged_`, each [*grid].
    """

    __module__ = "lingprobe"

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
        settings, inputs = self._settings(self.max_iter), self._read_training(X, y)
        classes, numbers = number_classes(to_labels(y, "y", inputs.rows))
        _check_classes(classes, len(numbers))
        weights = _weigh_classes(self.class_weight, classes, numbers, self._read_weights(sample_weight, inputs))
        if weights is not None and len(numbers[weights > 0].unique()) < 2:
            raise InputError("at most one class has any weight; a classifier needs at least two")
        numbers = numbers.to(inputs.device)

        def solve(features: Features, groups: Tensor) -> ProbeGrid:
            return fit_softmax(features, numbers[features.rows], len(classes), groups, settings)

        probes = self._fit_rows(inputs, weights, groups, solve)
        self._classes = classes
        self.classes_ = self._labels(torch.arange(len(classes), device=numbers.device), X)
        self._publish(probes, inputs.row_shape, X)
        return self

    def predict(self, X: Any) -> Any:
        """[rows, *grid]. Labels that are not numbers come back in a NumPy array."""
        inputs = self._read_fitted(X)
        return self._labels(self._per_row(self._apply(ProbeGrid.top_classes, inputs)), X)

    def predict_proba(self, X: Any) -> Any:
        """[rows, *grid, classes]"""
        inputs = self._read_fitted(X)
        return in_kind(self._per_row(self._apply(ProbeGrid.outputs, inputs).softmax(2)), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """Accuracy, [*grid], or a float where there is no grid. A class unseen in training counts as missed."""
        inputs = self._read_fitted(X)
        truth = look_up(to_labels(y, "y", inputs.rows), self._classes)
        weights = self._read_weights(sample_weight, inputs)
        return self._scores(accuracy(self._apply(ProbeGrid.top_classes, inputs), truth.to(inputs.device), weights), X)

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
    if len(classes) > _MAX_CLASSES:
        raise InputError(f"y has {len(classes):,} classes; the limit is {_MAX_CLASSES:,}")


class RidgeProbe(MultiOutputMixin, RegressorMixin, GridProbe):
    """One ridge regression for each cell of `X`, [rows, *grid, width]; `y` is [rows] or [rows, k].

    Each minimises mean squared error / 2 + l2/2 · ‖w‖² on standardised features.
    `l2="auto"` picks each cell's penalty on five folds of few rows, or a fifth of many, drawn by `random_state`.

    After `fit`: `coef_` [*grid, width] or [*grid, k, width] and `intercept_`, in the units of `X`;
    and `l2_`, `n_iter_` and `converged_`, each [*grid].
    """

    __module__ = "lingprobe"

    def __init__(
        self, l2: float | str = "auto", backend: str = "auto", random_state: int | RandomState | None = 0
    ) -> None:
        self.l2, self.backend, self.random_state = l2, backend, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """A row of `sample_weight` 2 counts as two rows, in the mean and in standardising.

        Rows that share a value of `groups`, such as a sentence, stay together when `l2` is chosen.
        """
        settings, inputs = self._settings(), self._read_training(X, y)
        targets = _read_targets(y, inputs)

        def solve(features: Features, groups: Tensor) -> ProbeGrid:
            return fit_ridge(features, targets.reshape(inputs.rows, -1)[features.rows], groups, settings)

        probes = self._fit_rows(inputs, self._read_weights(sample_weight, inputs), groups, solve)
        self._one_target = targets.ndim == 1
        self._publish(probes, inputs.row_shape, X, self._one_target)
        return self

    def predict(self, X: Any) -> Any:
        """[rows, *grid], or [rows, *grid, k]"""
        inputs = self._read_fitted(X)
        outputs = self._apply(ProbeGrid.outputs, inputs).to(self._probes.coef.dtype)
        return in_kind(self._per_row(outputs[..., 0] if self._one_target else outputs), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """R², averaged over the targets: [*grid], or a float where there is no grid."""
        inputs = self._read_fitted(X)
        targets, fitted = _read_targets(y, inputs).reshape(inputs.rows, -1), self._probes.intercept.shape[1]
        if targets.shape[1] != fitted:
            raise InputError(f"y has {targets.shape[1]} targets, but the probe was fitted on {fitted}")
        weights = self._read_weights(sample_weight, inputs)
        return self._scores(r2(self._apply(ProbeGrid.outputs, inputs), targets, weights), X)


def _read_targets(y: Any, inputs: InputGrid) -> Tensor:
    targets = to_tensor(y, "y").to(inputs.device).double()
    if targets.ndim not in (1, 2) or 0 in targets.shape[1:]:
        raise InputError(f"y should be a 1d array or [rows, targets], but has shape {tuple(targets.shape)}")
    if len(targets) != inputs.rows:
        raise InputError(f"X has {inputs.rows} rows, but y has {len(targets)}")
    if len(bad := (~targets.isfinite()).nonzero()):
        raise InputError(f"y contains NaN or an infinite value, first in row {int(bad[0, 0])}")
    return targets
