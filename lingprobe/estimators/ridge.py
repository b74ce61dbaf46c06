from typing import Any, Self

from numpy.random import RandomState
from sklearn.base import MultiOutputMixin, RegressorMixin
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.estimators.arrays import in_kind, to_tensor
from lingprobe.estimators.base import GridProbe
from lingprobe.estimators.slabs import Slabs
from lingprobe.solvers.features import Features
from lingprobe.solvers.grid import ProbeGrid
from lingprobe.solvers.metrics import r2
from lingprobe.solvers.ridge import fit_ridge


class RidgeProbe(MultiOutputMixin, RegressorMixin, GridProbe):
    """One ridge regression for each cell of `X`, [rows, *grid, width]; `y` is [rows] or [rows, k].

    Each minimises mean squared error / 2 + l2/2 · ‖w‖² on standardised features.
    `l2="auto"` picks each cell's penalty on a fifth of the rows, drawn by `random_state`.

    After `fit`: `coef_` [*grid, width] or [*grid, k, width] and `intercept_`, in the units of `X`;
    and `l2_`, `n_iter_` and `converged_`, each [*grid].
    """

    def __init__(
        self, l2: float | str = "auto", backend: str = "auto", random_state: int | RandomState | None = 0
    ) -> None:
        self.l2, self.backend, self.random_state = l2, backend, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """A row of `sample_weight` 2 counts as two rows, in the mean and in standardising.

        Rows that share a value of `groups`, such as a sentence, stay together when `l2` is chosen.
        """
        settings, slabs = self._settings(), self._read_training(X, y)
        targets = _read_targets(y, slabs)

        def solve(features: Features, groups: Tensor) -> ProbeGrid:
            return fit_ridge(features, targets.reshape(slabs.rows, -1)[features.rows], groups, settings)

        probes = self._fit_rows(slabs, self._read_weights(sample_weight, slabs), groups, solve)
        self._one_target = targets.ndim == 1
        self._publish(probes, slabs.row_shape, X, self._one_target)
        return self

    def predict(self, X: Any) -> Any:
        """[rows, *grid], or [rows, *grid, k]"""
        slabs = self._read_fitted(X)
        outputs = self._apply(ProbeGrid.outputs, slabs).to(self._probes.slopes.dtype)
        return in_kind(self._per_row(outputs[..., 0] if self._one_target else outputs), X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> Any:
        """R², averaged over the targets: [*grid], or a float where there is no grid."""
        slabs = self._read_fitted(X)
        targets, fitted = _read_targets(y, slabs).reshape(slabs.rows, -1), self._probes.offsets.shape[1]
        if targets.shape[1] != fitted:
            raise InputError(f"y has {targets.shape[1]} targets, but the probe was fitted on {fitted}")
        weights = self._read_weights(sample_weight, slabs)
        return self._scores(r2(self._apply(ProbeGrid.outputs, slabs), targets, weights), X)


def _read_targets(y: Any, slabs: Slabs) -> Tensor:
    targets = to_tensor(y, "y").to(slabs.device).double()
    if targets.ndim not in (1, 2) or 0 in targets.shape[1:]:
        raise InputError(f"y should be a 1d array or [rows, targets], but has shape {tuple(targets.shape)}")
    if len(targets) != slabs.rows:
        raise InputError(f"X has {slabs.rows} rows, but y has {len(targets)}")
    if len(bad := (~targets.isfinite()).nonzero()):
        raise InputError(f"y contains NaN or an infinite value, first in row {int(bad[0, 0])}")
    return targets
