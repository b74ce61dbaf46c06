"""What the two probes share: reading a grid of features, and publishing a grid of results."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from numpy.random import RandomState
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data
from torch import Tensor

from lingprobe import defaults
from lingprobe.errors import InputError
from lingprobe.estimators.arrays import in_kind, to_tensor
from lingprobe.estimators.labels import number_classes, to_labels
from lingprobe.estimators.slabs import Slabs
from lingprobe.solvers.features import Features
from lingprobe.solvers.grid import ProbeGrid
from lingprobe.solvers.settings import Settings
from lingprobe_kernels import HOST

Solver = Callable[[Features, Tensor], ProbeGrid]  # given the rows that count, and their groups


class GridProbe(BaseEstimator):
    l2: float | str
    backend: str
    random_state: int | RandomState | None

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_probes")

    def _settings(self, max_iter: int = defaults.MAX_ITER) -> Settings:
        seed = self.random_state
        if seed is None or isinstance(seed, RandomState):
            seed = int(check_random_state(seed).randint(2**31 - 1))
        return Settings(self.l2, self.backend, seed, max_iter)

    def _read_training(self, X: Any, y: Any) -> Slabs:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        return Slabs(X)

    @staticmethod
    def _read_weights(sample_weight: Any, slabs: Slabs) -> Tensor | None:
        """On the host, in fp64."""
        if sample_weight is None:
            return None
        weights = to_tensor(sample_weight, "sample_weight").to(HOST).double()
        if weights.shape not in ((), (slabs.rows,)):
            raise InputError(f"X has {slabs.rows} rows, but sample_weight has shape {tuple(weights.shape)}")
        weights = weights.expand(slabs.rows)
        if len(bad := (~(weights.isfinite() & (weights >= 0))).nonzero()):
            raise InputError(f"sample_weight is negative, NaN or infinite, first in row {int(bad[0])}")
        if not weights.any():
            raise InputError("sample_weight is zero for every row; weights must contain at least one non-zero number")
        return weights / weights.max()

    @staticmethod
    def _fit_rows(slabs: Slabs, weights: Tensor | None, groups: Any, solver: Solver) -> ProbeGrid:
        """Rows of no weight are left out, and equal weights are as good as none."""
        rows = torch.arange(slabs.rows, device=HOST) if weights is None else weights.nonzero()[:, 0]
        numbers = rows if groups is None else number_classes(to_labels(groups, "groups", slabs.rows))[1][rows]
        weights = None if weights is None or (weights[rows] == weights.max()).all() else weights[rows]
        return slabs.fit(lambda features: solver(features, numbers), rows, weights)

    def _read_fitted(self, X: Any) -> Slabs:
        check_is_fitted(self)
        self._match_columns(X, reset=False)
        slabs = Slabs(X)
        if (found := slabs.row_shape) != self._row_shape:
            name = type(self).__name__
            raise InputError(
                f"X has {found[0]} features, but {name} is expecting {self._row_shape[0]} features as input"
                if len(found) == len(self._row_shape) == 1
                else f"each row of X has shape {found}, but the probe was fitted on {self._row_shape}"
            )
        return slabs

    def _match_columns(self, X: Any, reset: bool) -> None:
        """Note or check the names of a DataFrame's columns."""
        if hasattr(X, "columns") or hasattr(self, "feature_names_in_"):
            try:
                validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)
            except ValueError as error:
                raise InputError(str(error)) from None

    def _apply(self, method: Callable[[ProbeGrid, Features, str], Tensor], slabs: Slabs) -> Tensor:
        # A probe fitted on one device may be applied on another, where its back end cannot run.
        backend = self.backend if slabs.device == self._probes.l2.device else "auto"
        return slabs.apply(self._probes, method, backend)

    def _publish(self, probes: ProbeGrid, row_shape: tuple[int, ...], X: Any, one_output: bool = False) -> None:
        self._match_columns(X, reset=True)
        self._probes, self._row_shape, self.n_features_in_ = probes, row_shape, row_shape[-1]
        outputs = 0 if one_output else slice(None)
        self.coef_ = self._per_cell(probes.slopes[:, outputs].clone(), X)
        self.intercept_ = self._per_cell(probes.intercepts()[:, outputs], X)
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
