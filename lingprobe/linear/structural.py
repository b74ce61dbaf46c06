"""Hewitt and Manning's probes for every cell: linear maps under which squared lengths are those of the tree.

The objective is neither smooth nor convex, so this is AdamW, with one step size per cell. It is quick because
the features are whitened, and because sentences of one length are stacked, which needs no padding or mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.linear.grid import VALIDATION_SHARE, CellRecord, Features, SolverSettings
from lingprobe_kernels import HOST, allocate, batched_product, full_precision, in_parts_that_fit

RANK = 128
_MAX_HELD_SENTENCES = 500
_STACK_SENTENCES = 16
_STACKS_PER_STEP = 4
# The length of a step, and of the random start, for the whole matrix.
_FIRST_RATE, _START = 0.1, 0.3
_MOMENTUM, _MEMORY, _WEIGHT_DECAY = 0.9, 0.99, 0.02
_MIN_GAIN = 0.005
_RATE_CUT, _CUTS = 0.3, 2

_SAMPLE_ROWS = 8192
# Added to the correlations' eigenvalues, so that weak directions learn slowly. A wide cell has more to overfit with.
_SHRINKAGE_PER_FEATURE, _MAX_SHRINKAGE = 1 / 256, 3.0


def fit_maps(
    values: Tensor,
    kept: Sequence[Trees],
    held: Sequence[Trees],
    objectives: Sequence[Objective],
    settings: SolverSettings,
) -> list[Maps]:
    """A probe of each cell of `values`, [rows, cells, width], for each objective. Each stops by its loss on `held`."""
    stacks = [
        Trees(*parts) for trees in kept for parts in zip(*(p.split(_STACK_SENTENCES) for p in trees), strict=True)
    ]
    everything = [*stacks, *held]
    features = Features(values, torch.cat([trees.rows.flatten() for trees in everything]))
    sizes = [trees.rows.numel() for trees in everything]
    size = features.group_size(len(features.rows) * features.width * features.dtype.itemsize)

    def fit_group(cells: slice) -> list[Maps]:
        group = features.select(cells)
        design = allocate((group.cells, len(group.rows), group.width), quickest_dtype(values.device), values.device)
        whitening = whiten(group, design)
        data = list(zip(design.split(sizes, dim=1), everything, strict=True))
        fitted = (_descend(goal, data[: len(stacks)], data[len(stacks) :], settings) for goal in objectives)
        return [Maps(maps.weights.to(whitening) @ whitening.mT, maps.converged) for maps in fitted]

    with full_precision(values.device):
        parts = list(in_parts_that_fit(features.cells, size, fit_group))
    return [Maps.join(column) for column in zip(*parts, strict=True)]


class Trees(NamedTuple):
    """Sentences with the same number of words."""

    rows: Tensor  # [sentences, words]
    distances: Tensor  # [sentences, words, words]
    depths: Tensor  # [sentences, words]

    def take(self, sentences: Tensor) -> Trees:
        return Trees(*(part[sentences] for part in self))

    def to(self, device: torch.device) -> Trees:
        return Trees(*(part.to(device) for part in self))


@dataclass(frozen=True)
class Maps(CellRecord):
    """One kind of structural probe for each cell."""

    weights: Tensor  # [cells, rank, width], in the units of the activations
    converged: Tensor


def project(values: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """The `rows`, [sentences, words], of `values` under each cell's map: [cells, sentences, words, rank]."""
    inputs = values.transpose(0, 1).index_select(1, rows.flatten().to(values.device)).to(weights.dtype)
    with full_precision(values.device):
        points = batched_product(inputs, weights.mT)
    Features(values, rows.flatten().to(values.device)).require_finite(points[..., 0].sum())
    return points.unflatten(1, rows.shape)


def squared_distances(points: Tensor) -> Tensor:
    """[..., words, rank] to [..., words, words]"""
    products = points @ points.mT
    norms = products.diagonal(dim1=-2, dim2=-1).clone()
    return products.mul_(-2).add_(norms[..., None]).add_(norms[..., None, :])


class Objective(NamedTuple):
    """The L1 error of a sentence is the mean of `errors`. `gradient` takes the points and the errors' signs."""

    errors: Callable[[Tensor, Trees], Tensor]
    gradient: Callable[[Tensor, Tensor], Tensor]


def _distance_gradient(points: Tensor, signs: Tensor) -> Tensor:
    signs.diagonal(dim1=-2, dim2=-1).sub_(signs.sum(-1))
    return signs.mul_(-4 / points.shape[-2] ** 2) @ points


DISTANCE = Objective(lambda points, trees: squared_distances(points).sub_(trees.distances), _distance_gradient)
DEPTH = Objective(
    lambda points, trees: torch.linalg.vecdot(points, points) - trees.depths,
    lambda points, signs: points * (signs[..., None] * (2 / points.shape[-2])),
)


def hold_out_trees(texts: Sequence[Tensor], seed: int) -> list[list[Tensor]]:
    """Which sentences to fit, which to stop by, and which to score the result on: of each, those of every member.

    `texts` gives each member's sentences a number that copies share. A large corpus can spare a smaller share.
    """
    distinct, numbers = torch.cat(list(texts)).unique(return_inverse=True)
    held = min(max(min(round(VALIDATION_SHARE * len(distinct)), _MAX_HELD_SENTENCES), 2), len(distinct) - 1)
    places = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed), device=HOST)[numbers]
    shuffled = [own.sort(stable=True) for own in places.split([len(own) for own in texts])]
    bounds = (held, len(distinct)), (held // 2, held), (0, held // 2)
    return [[order[(low <= own) & (own < high)] for own, order in shuffled] for low, high in bounds]


def quickest_dtype(device: torch.device) -> torch.dtype:
    """For the large products. On whitened features, bf16's rounding is lost in the noise of the batches."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


Stack = tuple[Tensor, Trees]  # with its features, [cells, sentences · words, width]


def _descend(objective: Objective, kept: list[Stack], held: list[Stack], settings: SolverSettings) -> Maps:
    """Each epoch's averaged weights are scored. A cell's rate falls when they stop improving, and at last it stops."""
    cells, _, width = kept[0][0].shape
    rank, random = min(RANK, width), torch.Generator().manual_seed(int(settings.seed))
    start = torch.randn(rank, width, generator=random, device=HOST) * (_START / (rank * width) ** 0.5)
    weights = start.to(kept[0][0].device).repeat(cells, 1, 1)
    momentum, memory = torch.zeros_like(weights), weights.new_zeros(cells, 1, 1)
    best, least = weights.clone(), _mean_loss(objective, weights, held)
    cuts = torch.zeros(cells, dtype=torch.long, device=weights.device)
    steps = 0
    for _ in range(settings.max_iter):
        active = cuts < _CUTS
        if not active.any():
            break
        rate = (active * _FIRST_RATE * _RATE_CUT**cuts)[:, None, None].to(weights.dtype)
        average = torch.zeros_like(weights)
        for count, gradient in enumerate(_gradients(objective, weights, kept, random), start=1):
            steps += 1
            momentum.lerp_(gradient, 1 - _MOMENTUM)
            memory.lerp_(gradient.square().sum((1, 2), keepdim=True), max(1 - _MEMORY, 1 / steps))
            weights.mul_(1 - _WEIGHT_DECAY * rate).addcmul_(momentum, rate / (memory.sqrt() + 1e-12), value=-1)
            average.lerp_(weights, 2 / (count + 1))
        loss = _mean_loss(objective, average, held)
        best = torch.where((active & (loss < least))[:, None, None], average, best)
        cuts += active & ~(loss < least * (1 - _MIN_GAIN))
        least = torch.fmin(least, loss)
    return Maps(best, cuts >= _CUTS)


def _gradients(objective: Objective, weights: Tensor, stacks: list[Stack], random: torch.Generator) -> Iterator[Tensor]:
    """One epoch's, each taken at the weights as they then are."""
    for step in torch.randperm(len(stacks), generator=random, device=HOST).split(_STACKS_PER_STEP):
        gradient, rounded = torch.zeros_like(weights), weights.to(stacks[0][0].dtype)
        for inputs, trees in (stacks[number] for number in step.tolist()):
            points = _points(rounded, inputs, trees)
            by_point = objective.gradient(points, objective.errors(points, trees).sign_()).flatten(1, 2)
            gradient += batched_product(by_point.to(inputs.dtype).mT, inputs)
        yield gradient


def _mean_loss(objective: Objective, weights: Tensor, stacks: list[Stack]) -> Tensor:
    total, rounded = weights.new_zeros(len(weights)), weights.to(stacks[0][0].dtype)
    for inputs, trees in stacks:
        total += objective.errors(_points(rounded, inputs, trees), trees).abs_().flatten(2).mean(2).sum(1)
    return total / sum(len(trees.rows) for _, trees in stacks)


def _points(weights: Tensor, inputs: Tensor, trees: Trees) -> Tensor:
    return batched_product(inputs, weights.mT).float().unflatten(1, trees.rows.shape)


def whiten(features: Features, design: Tensor) -> Tensor:
    """Fill `design`, [cells, rows, width], and return the matrices that the features were multiplied by.

    Strong correlations are taken out, so that gradient descent needs few steps.
    The result is not centred, since a depth probe measures from the origin. The mean is only scaled down.
    """
    sample, centre = features.take(slice(None, None, -(-len(features.rows) // _SAMPLE_ROWS))), features.centre()
    gram = centre.new_zeros(features.cells, features.width, features.width, dtype=torch.float64)
    shift = torch.zeros_like(gram[..., :1])
    for _, piece in sample.centred(centre):
        by_cell = piece.transpose(0, 1).contiguous()
        gram += batched_product(by_cell.mT.contiguous(), by_cell) / len(sample.rows)
        shift += piece.sum(0)[..., None] / len(sample.rows)
    covariance = gram - shift @ shift.mT
    scale = sample.inverse_deviation(covariance.diagonal(dim1=1, dim2=2))[..., None]
    mean = (centre[..., None] + shift) * scale
    spread, axes = torch.linalg.eigh(covariance * scale * scale.mT + mean @ mean.mT)
    shrinkage = min(features.width * _SHRINKAGE_PER_FEATURE, _MAX_SHRINKAGE)
    exact = (axes * (spread[:, None].clamp_min(0) + shrinkage).rsqrt()) @ axes.mT
    # The centre goes round the product, which may have too few bits for it.
    rounded, offset = exact.to(design.dtype), (centre[:, None] * scale.mT @ exact).to(design.dtype)
    for rows, piece in features.centred(centre):
        standardised = piece.mul_(scale[..., 0].to(piece)).transpose(0, 1).to(design.dtype).contiguous()
        torch.add(batched_product(standardised, rounded), offset, out=design[:, rows])
    features.require_finite(design[..., 0].float().sum())
    return (scale * exact).to(centre.dtype)
