"""The folds of cross-validation, and the choice of a penalty on them. One fifth of few rows is too noisy for that."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lingprobe.linear.grid import Features, numbered_groups
from lingprobe_kernels import HOST

FOLDS = 5
_FEW_ROWS, _MAX_ROWS, _FEW_ROWS_PER_FEATURE = 2000, 6000, 8
# Each fold costs a fit for each class, so many classes are cross-validated on fewer rows.
_MAX_OUTPUTS, _MAX_OUTPUTS_PER_FEATURE = 10_000, 20
# Of penalties that score alike, the stronger is the safer and the quicker to fit.
_COST_OF_A_DECADE = 0.3


def cross_validates(rows: int, width: int, outputs: int) -> bool:
    """`outputs` is the number of classes, or of targets."""
    are_few = rows <= min(max(_FEW_ROWS, _FEW_ROWS_PER_FEATURE * width), _MAX_ROWS)
    return are_few and rows * outputs <= max(_MAX_OUTPUTS, _MAX_OUTPUTS_PER_FEATURE * width)


def assign_folds(groups: Tensor, seed: int, labels: Tensor | None = None) -> Tensor:
    """Each row's fold, on the host. Whole groups are dealt out in turn, class by class and the largest first."""
    group_of_row, sizes = numbered_groups(groups)
    order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(int(seed)), device=HOST)
    order = order[sizes[order].argsort(descending=True, stable=True)]
    if labels is not None:
        rarest = torch.zeros_like(sizes).scatter_reduce_(0, group_of_row, _strata(labels.cpu(), sizes), "amax")
        order = order[rarest[order].argsort(descending=True, stable=True)]
    return (order.argsort() % FOLDS)[group_of_row]


def _strata(labels: Tensor, group_sizes: Tensor) -> Tensor:
    """For each row, a number that is higher for a rarer class.

    Classes that only chance may separate from the commonest share its number. Spread evenly, they would tell each fit
    which of them leads in the rows that score it, and coin flips would score above one half.
    """
    counts = labels.bincount()
    noise = ((counts.max() + counts) * group_sizes.square().sum() / len(labels)).sqrt()
    ranks = counts.argsort(descending=True, stable=True).argsort()
    return (ranks * (counts < counts.max() - 3 * noise))[labels]


def membership(folds: Tensor) -> Tensor:
    """[folds, rows]. With fewer groups than folds, there are fewer folds."""
    return folds == folds.unique()[:, None]


def row_shares(features: Features) -> Tensor:
    """The rows' weights in fp64, summing to 1."""
    weights = torch.ones_like(features.rows, dtype=torch.float64) if features.weights is None else features.weights
    return weights / weights.sum()


@dataclass(frozen=True)
class Criterion:
    """How to judge penalties by the losses of rows that the fits did not see."""

    penalties: Tensor  # from strong to weak, evenly spaced in their logarithms
    shares: Tensor  # [folds]: of the rows' weight
    in_noise: Callable[[Tensor], Tensor]  # from mean losses, [..., penalties], to a unit that is hardly worth having

    def costs(self, losses: Tensor) -> Tensor:
        """Of mean losses, [..., penalties], which are infinite for penalties that were not tried."""
        return self.in_noise(losses.nan_to_num(torch.inf, torch.inf)) - _COST_OF_A_DECADE * self.penalties.log10()

    def choose(self, losses: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's place among the penalties, and its score. Both arguments are [cells, folds, penalties].

        They hold each fold's part of the mean over all rows. The best of several scores is flattered by luck, so each
        fold is scored at the choice of the others.
        """
        others = 1 - torch.eye(len(self.shares), dtype=losses.dtype, device=losses.device)
        tried = losses.isfinite().all(1, keepdim=True)
        by_others = (others @ losses.where(tried, 0)).where(tried, torch.inf) / (others @ self.shares)[:, None]
        return self._place(losses.sum(1)), scores.gather(2, self._place(by_others)[..., None]).sum((1, 2))

    def _place(self, losses: Tensor) -> Tensor:
        """The centre of the good penalties. The very best of them jumps about with the folds wherever several tie."""
        places = torch.arange(len(self.penalties), dtype=losses.dtype, device=losses.device)
        return ((-self.costs(losses)).softmax(-1) @ places).nan_to_num(0.0).round().long()
