"""What the two probes share: reading a grid of features, and publishing a grid of results."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.estimators.arrays import in_kind
from lingprobe.estimators.labels import number_classes, to_labels
from lingprobe.estimators.slabs import Slabs
from lingprobe.solvers.features import Features
from lingprobe.solvers.grid import ProbeGrid


class GridProbe(BaseEstimator):
    backend: str

    @staticmethod
    def _read_groups(groups: Any, slabs: Slabs) -> Tensor:
        if groups is None:
            return torch.arange(slabs.rows, device=slabs.device)
        return number_classes(to_labels(groups, "groups", slabs.rows))[1].to(slabs.device)

    def _read_fitted(self, X: Any) -> Slabs:
        check_is_fitted(self)
        slabs = Slabs(X)
        if slabs.row_shape != self._row_shape:
            raise InputError(
                f"each row of X has shape {slabs.row_shape}, but the probe was fitted on {self._row_shape}"
            )
        return slabs

    def _apply(self, method: Callable[[ProbeGrid, Features, str], Tensor], slabs: Slabs) -> Tensor:
        # A probe fitted on one device may be applied on another, where its back end cannot run.
        backend = self.backend if slabs.device == self._probes.l2.device else "auto"
        return slabs.apply(self._probes, method, backend)

    def _publish(self, probes: ProbeGrid, row_shape: tuple[int, ...], X: Any, one_output: bool = False) -> None:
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
