"""Scores for every cell at once. Predictions are [rows, cells, ...] and the truth is [rows, ...]."""

import torch
from torch import Tensor


def accuracy(predicted: Tensor, truth: Tensor) -> Tensor:
    return (predicted == truth[:, None]).sum(0).double() / len(truth)


def r2(predicted: Tensor, truth: Tensor) -> Tensor:
    """Averaged over the targets on the last axis. A constant target scores 1 if met and 0 if not."""
    truth = truth.double()
    residual = (predicted - truth[:, None]).square_().sum(0)
    total = (truth - truth.mean(0)).square().sum(0)
    varies = (truth != truth[0]).any(0)
    return torch.where(varies, 1 - residual / total, (residual == 0).double()).mean(1)


def spearman(predicted: Tensor, truth: Tensor) -> Tensor:
    """For one target. Ties share their mean rank; a constant scores 0."""
    ranks, true_ranks = _centred_ranks(predicted[..., 0].T), _centred_ranks(truth.T)[0]
    return (ranks @ true_ranks / (ranks.norm(dim=1) * true_ranks.norm())).nan_to_num(0.0)


def _centred_ranks(values: Tensor) -> Tensor:
    ordered, order = values.contiguous().sort(1)
    doubled = torch.searchsorted(ordered, ordered) + torch.searchsorted(ordered, ordered, right=True)
    return torch.empty_like(doubled).scatter_(1, order, doubled).double() - values.shape[1]
