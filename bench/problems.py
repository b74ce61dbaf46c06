"""A grid of probes to fit and score, and made-up ones of any shape."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from lingprobe.linear.folds import assign_folds, cross_validates, membership
from lingprobe.linear.grid import VALIDATION_SHARE, hold_out

L2 = 1e-3
PATH = numpy.logspace(-5, 2, 15)
_MOST_FACTORS = 256


class Fit(NamedTuple):
    scores: Tensor  # [cells], on the test rows
    weights: Tensor | None = None  # [cells, outputs, width + 1], for standardised features


@dataclass(frozen=True)
class Problem:
    train: Tensor  # [rows, cells, width]
    targets: Tensor  # class numbers, or floats for ridge
    groups: Tensor
    test: Tensor
    truth: Tensor
    l2: float | str = L2
    goals: Tensor | None = None  # for each cell, the objective that counts as converged

    @property
    def cells(self) -> int:
        return self.train.shape[1]

    @property
    def classes(self) -> int:
        """0 for ridge."""
        return 0 if self.targets.is_floating_point() else int(self.targets.max()) + 1

    def only(self, cells: slice) -> "Problem":
        goals = None if self.goals is None else self.goals[cells]
        return replace(self, train=self.train[:, cells], test=self.test[:, cells], goals=goals)

    def in_groups(self) -> list["Problem"]:
        """As many cells at a time as stay in a CPU's cache, or as fit on a GPU several times over."""
        step = max((2**23 if self.train.is_cpu else 2**30) // self.train[:, 0].numel(), 1)
        return [self.only(slice(first, first + step)) for first in range(0, self.cells, step)]

    def one_by_one(self) -> list["Problem"]:
        return [self.only(slice(cell, cell + 1)) for cell in range(self.cells)]

    def validation_split(self) -> tuple[Tensor, Tensor]:
        """The rows that lingprobe fits on, and those it chooses a penalty on."""
        return hold_out(self.groups, VALIDATION_SHARE, 0)

    def validation_splits(self) -> list[tuple[Tensor, Tensor]]:
        """That one split, or lingprobe's folds where it cross-validates."""
        if not cross_validates(len(self.train), self.train.shape[2], self.classes or 1):
            return [self.validation_split()]
        folds = membership(assign_folds(self.groups, 0, self.targets if self.classes else None)).to(self.groups.device)
        return [((~held).nonzero()[:, 0], held.nonzero()[:, 0]) for held in folds]

    def standardised(self) -> tuple[Tensor, Tensor]:
        """The training and the test features, each [cells, rows, width]."""
        train, test = (part.transpose(0, 1).float() for part in (self.train, self.test))
        mean = train.mean(1, keepdim=True)
        centred = torch.sub(train, mean, out=train.new_empty(train.shape))
        scale = centred.square().mean(1, keepdim=True).rsqrt().clamp_max(1e6)
        return centred.mul_(scale), (test - mean).mul_(scale)

    def score(self, outputs: Tensor) -> Tensor:
        """Accuracy or R², from [cells, outputs, test rows]."""
        if self.classes:
            return outputs.max(1).indices.eq(self.truth).float().mean(1)
        return 1 - (outputs[:, 0] - self.truth).square().mean(1) / self.truth.var(correction=0)

    def objectives(self, weights: Tensor) -> Tensor:
        """In the dtype of `weights`, [cells, outputs, width + 1]."""
        outputs = apply(weights, replace(self, test=self.test[:1]).standardised()[0].to(weights.dtype))
        if self.classes:
            losses = outputs.logsumexp(1) - outputs.gather(1, self.targets.expand(len(outputs), 1, -1))[:, 0]
        else:
            losses = (outputs[:, 0] - self.targets).square() / 2
        return losses.mean(1) + float(self.l2) / 2 * weights[..., :-1].square().sum((1, 2))


def apply(weights: Tensor, inputs: Tensor) -> Tensor:
    """[cells, outputs, rows]"""
    return torch.baddbmm(weights[..., -1:], weights[..., :-1], inputs.mT)


def fit_each(groups: list[Problem], solve: Callable[[Problem, Tensor], Tensor]) -> Fit:
    """`solve` takes a group and its standardised features, and returns its weights."""
    scores, weights = [], []
    for group in groups:
        inputs, unseen = group.standardised()
        weights.append(solve(group, inputs))
        scores.append(group.score(apply(weights[-1], unseen)))
    return Fit(torch.cat(scores), torch.cat(weights))


class Shape(NamedTuple):
    rows: int
    cells: int
    width: int
    classes: int  # 0 for ridge
    l2: float | str = L2

    def __str__(self) -> str:
        task = f"{self.classes} classes" if self.classes else "ridge"
        return f"{self.rows:,} × {self.cells:,} × {self.width:,}, {task}" + ", auto" * (self.l2 == "auto")


def synthetic(shape: Shape, device: torch.device, dtype: torch.dtype = torch.float32) -> Problem:
    """Like activations: a power-law spectrum, rows of uneven size, far-off means, and Zipf's law for the classes."""
    torch.manual_seed(0)
    rows, factors, kinds = shape.rows + max(shape.rows // 4, 500), min(shape.width, _MOST_FACTORS), shape.classes or 16
    with device:
        labels = torch.multinomial(1 / torch.arange(1.0, kinds + 1), rows, replacement=True)
        labels[:kinds] = torch.arange(kinds)
        spectrum, latent = torch.arange(1.0, factors + 1) ** -0.6, torch.randn(rows, factors)
        noise, values = torch.randn(rows, shape.width) / 8, torch.empty(rows, shape.cells, shape.width, dtype=dtype)
        for cell in range(shape.cells):
            signal = torch.randn(kinds, factors) * (1 + 2 * torch.rand(())) / factors**0.5
            mixed = (latent + signal[labels]) @ (torch.randn(factors, shape.width) * spectrum[:, None])
            values[:, cell] = (mixed + noise) * (torch.randn(rows, 1) / 3).exp() + 3 * torch.randn(shape.width)
        targets, groups = labels if shape.classes else labels.float().sqrt(), torch.arange(shape.rows) // 10
    (train, test), (targets, truth) = (part.tensor_split([shape.rows]) for part in (values, targets))
    return Problem(train, targets, groups, test, truth, shape.l2)
