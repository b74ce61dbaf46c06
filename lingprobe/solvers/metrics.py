"""Scores for every cell at once. Unless stated, predictions are [rows, cells, ...] and the truth is [rows, ...]."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def weighted_mean(values: Tensor, weights: Tensor | None, axis: int = 0) -> Tensor:
    """`weights` lie along that axis; None stands for equal ones."""
    return values.mean(axis) if weights is None else values.movedim(axis, -1) @ (weights / weights.sum()).to(values)


def weighted_variance(values: Tensor, weights: Tensor | None) -> Tensor:
    return weighted_mean((values - weighted_mean(values, weights)).square_(), weights)


def accuracy(predicted: Tensor, truth: Tensor, weights: Tensor | None = None) -> Tensor:
    right = predicted == truth[:, None]
    return right.sum(0).double() / len(truth) if weights is None else weighted_mean(right.double(), weights)


def r2(predicted: Tensor, truth: Tensor, weights: Tensor | None = None) -> Tensor:
    """Averaged over the targets on the last axis. A constant target scores 1 if met and 0 if not."""
    truth = truth.double()
    residual = weighted_mean((predicted - truth[:, None]).square_(), weights)
    counted = truth if weights is None else truth[weights > 0]
    varies = (counted != counted[0]).any(0)
    return torch.where(varies, 1 - residual / weighted_variance(truth, weights), (residual == 0).double()).mean(1)


def spearman(predicted: Tensor, truth: Tensor) -> Tensor:
    """Along the last axis. Ties share their mean rank; a constant scores 0."""
    return torch.linalg.vecdot(_Ranking(predicted).unit_ranks, _Ranking(truth).unit_ranks)


def spearman_influence(predicted: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The correlation of each cell, [cells, rows], with the truth, and its derivative by each row's weight.

    A heavier row counts for more in the correlation of the ranks, and also raises the rank of every row above it.
    """
    first, second = _Ranking(predicted, torch.float64), _Ranking(truth, torch.float64)
    u, v = first.unit_ranks, second.unit_ranks
    correlation = torch.linalg.vecdot(u, v)[:, None]
    direct = u * v - correlation / 2 * (u.square() + v.square())
    return correlation[:, 0], direct + first.lifting(v - correlation * u) + second.lifting(u - correlation * v)


class _Ranking:
    """Of values along the last axis. `unit_ranks` are centred and of length 1, or all 0."""

    def __init__(self, values: Tensor, dtype: torch.dtype = torch.float32) -> None:
        ordered, self._order = values.contiguous().sort(-1)
        count = values.shape[-1]
        places = torch.arange(count, device=values.device)
        differs = ordered[..., 1:] != ordered[..., :-1]
        # For each sorted value, where its run of ties begins and ends.
        self._first = (pad(differs, (1, 0)) * places).cummax(-1).values
        self._past = count - (pad(differs, (0, 1)).flip(-1) * places).cummax(-1).values.flip(-1)
        ranks = (self._first + self._past - count).to(dtype) / 2
        self._scale = (1 / ranks.norm(dim=-1, keepdim=True)).nan_to_num(posinf=0.0)
        self.unit_ranks = torch.empty_like(ranks).scatter_(-1, self._order, ranks * self._scale)

    def lifting(self, slopes: Tensor) -> Tensor:
        """What each row's weight does to Σ slopes · unit_ranks, through the ranks of the rows. The slopes sum to 0."""
        order, first, past = (part.expand_as(slopes) for part in (self._order, self._first, self._past))
        below = pad(slopes.gather(-1, order).cumsum(-1), (1, 0))
        lifted = (below.gather(-1, first) + below.gather(-1, past)) * (-self._scale / 2)
        return torch.empty_like(lifted).scatter_(-1, order, lifted)
