"""Scores on the test sentences, with intervals and p-values from resamples of them.

Every score is a function of sums over sentences, so all resamples of all cells come from one matrix product.
A study uses the same resamples throughout, which makes any difference between two scores a paired one.
Scores come as *draws*, [1 + resamples, cells], whose first row is the test set as it is.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lingprobe.linear.grid import spearman_influence
from lingprobe_kernels import HOST, piece_size

if TYPE_CHECKING:
    from pandas import DataFrame

ERROR_RATE = 0.05
_NEGATIVES_PER_FALSE_ALARM = 100
_WEIGHTS_AT_ONCE = 2**17  # so that they stay in cache
_RANKS_AT_ONCE = 2**18  # each takes about 130 bytes


class Bootstrap:
    """Rows are described by `sentences`, [rows], which count from 0 within the test text.

    Where that holds several sets, `sentences` has the size of each, and each is resampled as if it were alone.
    """

    def __init__(self, sentences: int | Sequence[int], resamples: int, seed: int) -> None:
        sizes = [sentences] if isinstance(sentences, int) else list(sentences)
        # A byte for each count: the chance that a sentence is drawn 256 times is below 1 in 256 factorial.
        self._counts = torch.zeros(sum(sizes), 1 + resamples, dtype=torch.uint8, device=HOST)
        self._counts[:, 0] = 1
        self._step = max(piece_size(HOST) // (1 + resamples), 1)
        for counts in filter(len, self._counts.split(sizes)):
            random = torch.Generator().manual_seed(seed)
            for part in counts.split(self._step):
                drawn = torch.randint(len(counts), (len(part), resamples), generator=random, device=HOST)
                counts[:, 1:].scatter_add_(0, drawn, torch.ones_like(drawn, dtype=torch.uint8))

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
        shifted = truth - truth[:1]  # the squares of numbers as large as timestamps would drown their variance
        moments = self.mean(torch.cat([shifted, shifted.square()], dim=1), sentences)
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

    def roc(self, scores: Tensor, truth: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor]:
        """AUROC, in which a tie counts half, and the best recall with at most 1% of the negatives let through.

        `scores` is [rows, cells], and `truth` is 1 for a positive row and 0 for a negative one. Both are NaN for a
        resample that lacks a class. The rows are sorted once, and a resample only weights them.
        """
        (negatives, order), positives = scores[truth == 0].T.contiguous().neg_().sort(), scores[truth == 1].T.neg()
        # For each positive row, how many negative ones score above it, and how many at least as high.
        above, reach = (torch.searchsorted(negatives, positives.contiguous(), right=right) for right in (False, True))
        areas, recalls = torch.zeros(2, scores.shape[1], self._counts.shape[1], dtype=torch.float64, device=HOST)
        step, sides = max(_WEIGHTS_AT_ONCE // len(truth), 1), (sentences[truth == 0], sentences[truth == 1])
        for first in range(0, self._counts.shape[1], step):
            draws = slice(first, first + step)
            against, weights = (self._counts[own, draws].float() for own in sides)
            totals, found = against.sum(0), weights.sum(0).double()
            running = against.new_zeros(len(against) + 1, against.shape[1])
            for cell, (own_order, own_above, own_reach) in enumerate(zip(order, above, reach, strict=True)):
                torch.cumsum(against.index_select(0, own_order), 0, out=running[1:])
                passed = running.index_select(0, own_reach)
                areas[cell, draws] = running.index_select(0, own_above).add_(passed).mul_(weights).sum(0)
                recalls[cell, draws] = passed.le_((totals / _NEGATIVES_PER_FALSE_ALARM).floor()).mul_(weights).sum(0)
            areas[:, draws] = 1 - areas[:, draws] / (2 * found * totals)
            recalls[:, draws] /= found.where(totals > 0, torch.nan)
        return areas.T.clamp(0, 1), recalls.T

    def p_values(self, chance: Tensor, draws: Tensor, sentences: int | None = None) -> Tensor:
        """For each cell, against the hypothesis that it does no better than `chance`, corrected for their number.

        Westfall and Young's method: a cell's standardised lead is compared with the largest that luck gives any cell.
        `sentences` counts those of the scored set, if there are several.
        """
        count = sentences or len(self._counts)
        lead = draws[0] - chance[0]
        noise = (draws[1:] - chance[1:] - lead).nan_to_num(0.0)
        variance = noise.square().mean(0)
        # A few sentences can agree by luck. Measuring their spread from 0, not from their mean, allows for that.
        evidence = lead / (variance + lead.square() / count).sqrt()
        largest = (noise / variance.sqrt().clamp_min(1e-12)).amax(1, keepdim=True)
        # A lead that no resample changes is no evidence, and two sentences have too few resamples to compare with.
        stands_out = (largest < evidence) & (variance > 1e-24) & (count > 2)
        return (1 + (~stands_out).sum(0).double()) / len(draws)


def _ones(values: Tensor) -> Tensor:
    return values.new_ones(len(values), 1)


def interval(draws: Tensor) -> tuple[Tensor, Tensor]:
    """The middle 95% of each cell's resamples; NaN where there are none."""
    if len(draws) == 1:
        return draws[0] * torch.nan, draws[0] * torch.nan
    low, high = draws[1:].T.contiguous().nanquantile(draws.new_tensor([ERROR_RATE / 2, 1 - ERROR_RATE / 2]), dim=1)
    return low, high


class Cell(NamedTuple):
    layer: int | None = None  # None for a score that uses no activations
    head: int | None = None  # from 1; None for a whole layer


@dataclass(frozen=True)
class Score:
    """One line of results.csv, which docs/formats.md explains."""

    task: str
    condition: str
    layer: int | None
    head: int | None
    metric: str
    value: float
    ci_low: float
    ci_high: float
    l2: float | None = None
    converged: bool | None = None
    gain: float | None = None
    gain_ci_low: float | None = None
    gain_ci_high: float | None = None
    change: float | None = None
    change_ci_low: float | None = None
    change_ci_high: float | None = None
    validation: float | None = None
    p_value: float | None = None
    beats_baseline: bool | None = None


@dataclass(frozen=True)
class Outcome:
    """What some cells score on one task under one condition."""

    cells: list[Cell]
    draws: dict[str, Tensor]  # for each metric, the main one first: [1 + resamples, cells]
    facts: dict[str, Tensor] = field(default_factory=dict)  # l2, converged, validation: each [cells]

    @classmethod
    def join(cls, parts: Sequence["Outcome"]) -> "Outcome":
        draws = {metric: torch.cat([part.draws[metric] for part in parts], dim=1) for metric in parts[0].draws}
        facts = {name: torch.cat([part.facts[name] for part in parts]) for name in parts[0].facts}
        return cls([cell for part in parts for cell in part.cells], draws, facts)

    def at(self, cells: Sequence[Cell]) -> "Outcome":
        """Of a cell that is here twice, the later counts."""
        places = {cell: place for place, cell in enumerate(self.cells)}
        chosen = [places[cell] for cell in cells]
        draws = {metric: values[:, chosen] for metric, values in self.draws.items()}
        return Outcome(list(cells), draws, {name: values[chosen] for name, values in self.facts.items()})

    def scores(
        self,
        task: str,
        condition: str,
        reference: "Outcome | None" = None,
        test: Callable[[Tensor], Tensor] | None = None,
    ) -> Iterator[Score]:
        """`change` is measured from `reference`, cell by cell. `test` turns the main metric's draws into p-values."""
        everything = list(range(len(self.cells)))
        layers = [place for place in everything if self.cells[place].head is None]
        for number, (metric, draws) in enumerate(self.draws.items()):
            lines: list[dict[str, Any]] = [{} for _ in everything]
            _fill(lines, everything, _estimates(draws, "value", "ci"))
            _fill(lines, everything, {name: v for name, v in self.facts.items() if name != "validation" or not number})
            if Cell(0) in self.cells:
                gains = draws[:, layers] - draws[:, self.cells.index(Cell(0)), None]
                _fill(lines, layers, _estimates(gains, "gain", "gain_ci"))
            if reference is not None:
                _fill(lines, everything, _estimates(draws - reference.draws[metric], "change", "change_ci"))
            if test is not None and not number and len(draws) > 1:
                for family in filter(None, (layers, sorted(set(everything) - set(layers)))):
                    p_values = test(draws[:, family])
                    _fill(lines, family, {"p_value": p_values, "beats_baseline": p_values <= ERROR_RATE})
            for cell, line in zip(self.cells, lines, strict=True):
                yield Score(task, condition, cell.layer, cell.head, metric, **line)


def ranked_heads(rows: "DataFrame") -> "DataFrame":
    """The heads among the lines of one task's main metric, the best on held-out training rows first.

    So their test scores carry no winner's luck.
    """
    heads = rows[(rows["condition"] == "probe") & rows["head"].notna()]
    return heads.sort_values("validation", ascending=False, kind="stable")


def _estimates(draws: Tensor, name: str, bounds: str) -> dict[str, Tensor]:
    low, high = interval(draws)
    return {name: draws[0], f"{bounds}_low": low, f"{bounds}_high": high}


def _fill(lines: list[dict[str, Any]], places: list[int], columns: dict[str, Tensor]) -> None:
    for name, values in columns.items():
        for place, value in zip(places, values.tolist(), strict=True):
            lines[place][name] = value
