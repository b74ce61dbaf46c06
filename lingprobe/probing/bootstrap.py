"""Scores on the test sentences, and on resamples of them.

Every score is a function of sums over sentences, so all resamples of all cells come from one matrix product.
A study uses the same resamples throughout, which makes any difference between two scores a paired one.
Scores come as *draws*, [1 + resamples, cells], whose first row is the test set as it is.
"""

import torch
from torch import Tensor

from lingprobe.solvers.metrics import spearman_influence
from lingprobe_kernels import HOST, piece_size

ERROR_RATE = 0.05
_RANKS_AT_ONCE = 2**18  # each takes about 130 bytes


class Bootstrap:
    """Rows are described by `sentences`, [rows], which count from 0 within the test text."""

    def __init__(self, sentences: int, resamples: int, seed: int) -> None:
        # A byte for each count: the chance that a sentence is drawn 256 times is below 1 in 256 factorial.
        self._counts = torch.zeros(sentences, 1 + resamples, dtype=torch.uint8, device=HOST)
        self._counts[:, 0] = 1
        self._step, random = max(piece_size(HOST) // (1 + resamples), 1), torch.Generator().manual_seed(seed)
        for part in self._counts.split(self._step):
            drawn = torch.randint(sentences, (len(part), resamples), generator=random, device=HOST)
            self._counts[:, 1:].scatter_add_(0, drawn, torch.ones_like(drawn, dtype=torch.uint8))

    def sums(self, values: Tensor, sentences: Tensor) -> Tensor:
        """The draws of the sum of `values`, [rows, cells]."""
        present, slots = sentences.unique(return_inverse=True)
        by_sentence = torch.zeros(len(present), values.shape[1], dtype=torch.float64, device=HOST)
        step = max(piece_size(HOST) // values.shape[1], 1)
        for own_slots, own in zip(slots.split(step), values.split(step), strict=True):
            by_sentence.index_add_(0, own_slots, own.to(by_sentence))
        total = by_sentence.new_zeros(self._counts.shape[1], values.shape[1])
        for numbers, own in zip(present.split(self._step), by_sentence.split(self._step), strict=True):
            total.addmm_(self._counts.index_select(0, numbers).double().T, own)
        return total

    def mean(self, values: Tensor, sentences: Tensor, weights: Tensor | None = None) -> Tensor:
        """The sum of `values` over that of `weights`, [rows, 1 or cells], which default to 1."""
        return self.sums(values, sentences) / self.sums(_ones(values) if weights is None else weights, sentences)

    def balanced_mean(self, values: Tensor, sentences: Tensor, groups: Tensor) -> Tensor:
        """The mean of each group's mean, over the groups that a resample has."""
        total = torch.zeros(self._counts.shape[1], values.shape[1], dtype=torch.float64, device=HOST)
        present, counted = torch.zeros_like(total[:, :1]), torch.cat([values, _ones(values)], dim=1)
        for rows in groups.argsort(stable=True).split(groups.unique(return_counts=True)[1].tolist()):
            sums = self.sums(counted[rows], sentences[rows])
            total.addcdiv_(sums[:, :-1], sums[:, -1:].clamp_min(1))
            present += sums[:, -1:] > 0
        return total / present

    def r2(self, predicted: Tensor, truth: Tensor, sentences: Tensor) -> Tensor:
        """`predicted` is [rows, cells] and `truth` [rows, 1]. A constant truth has no R²."""
        moments = self.mean(torch.cat([truth, truth.square()], dim=1), sentences)
        variance = moments[:, 1:] - moments[:, :1].square()
        return torch.where(variance > 0, 1 - self.mean((predicted - truth).square_(), sentences) / variance, torch.nan)

    def spearman(self, predicted: Tensor, truth: Tensor, sentences: Tensor) -> Tensor:
        """Ranking every resample afresh would take longer than the probes. Each is taken to first order instead."""
        draws = []
        for cells in predicted.T.split(max(_RANKS_AT_ONCE // len(truth), 1)):
            correlation, influence = spearman_influence(cells, truth.T)
            shifts = self.sums(influence.T, sentences)
            draws.append(correlation + (shifts - shifts[:1]))
        return torch.cat(draws, dim=1).clamp_(-1, 1)

    def p_values(self, chance: Tensor, draws: Tensor) -> Tensor:
        """For each cell, against the hypothesis that it does no better than `chance`, corrected for their number.

        Westfall and Young's method: a cell's standardised lead is compared with the largest that luck gives any cell.
        """
        lead = draws[0] - chance[0]
        noise = (draws[1:] - chance[1:] - lead).nan_to_num(0.0)
        variance = noise.square().mean(0)
        # A few sentences can agree by luck. Measuring their spread from 0, not from their mean, allows for that.
        evidence = lead / (variance + lead.square() / len(self._counts)).sqrt()
        largest = (noise / variance.sqrt().clamp_min(1e-12)).amax(1, keepdim=True)
        # A lead that no resample changes is no evidence, and two sentences have too few resamples to compare with.
        stands_out = (largest < evidence) & (variance > 1e-24) & (len(self._counts) > 2)
        return (1 + (~stands_out).sum(0).double()) / len(draws)


def _ones(values: Tensor) -> Tensor:
    return values.new_ones(len(values), 1)


def interval(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The middle 95% of each cell's resamples; NaN where there are none."""
    if len(draws) == 1:
        return draws[0] * torch.nan, draws[0] * torch.nan
    low, high = draws[1:].T.contiguous().nanquantile(draws.new_tensor([ERROR_RATE / 2, 1 - ERROR_RATE / 2]), dim=1)
    return low, high
