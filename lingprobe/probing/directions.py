"""Each cell's directions between two classes, and how the training rows lie along them."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lingprobe.linear.grid import CellRecord, ProbeGrid
from lingprobe.probing.tasks import RowTask
from lingprobe_kernels import full_precision

MEAN_DIFFERENCE = "mean-difference"


@dataclass(frozen=True)
class DirectionGrid(CellRecord):
    """The fields of `Direction`. The second axis is the method: the difference of the means, then the fitted probe."""

    vector: Tensor  # [cells, 2, width], of length 1, or 0 where the classes do not differ
    spread: Tensor  # [cells, 2]
    means: Tensor  # [cells, 2, 2]
    norm: Tensor  # [cells]


def find_directions(task: RowTask, probes: ProbeGrid, values: Tensor, backend: str) -> tuple[DirectionGrid, ProbeGrid]:
    """Also the mean-difference probe, which cuts at the midpoint. `values` are the training text's.

    For numbers, the two classes are the rows below and above their mean.
    """
    targets, features, centre = task.train.targets, task.train.features(values), probes.centre
    positive = targets == 1 if task.classes else targets[:, 0] > targets.mean()
    members = torch.stack([~positive, positive]).double()
    shares, counts = (members / members.sum(1, keepdim=True)).to(centre), members.mean(1).to(centre)
    means, squares = centre.new_zeros(2, centre.numel()), torch.zeros_like(centre[:, 0])
    with full_precision(centre.device):
        for part, piece in features.centred(centre):
            means.addmm_(shares[:, part], piece.flatten(1))
            squares += piece.add_(centre).square_().sum((0, 2))
        means = means.view(2, *centre.shape).permute(1, 2, 0)  # [cells, width, classes], less the centre
        fitted = probes.coef.diff(dim=1)[:, 0] if task.classes else probes.coef[:, 0]
        vectors = normalize(torch.stack([means.diff(dim=2)[..., 0], fitted.to(means)], dim=1), dim=2, eps=1e-30)
        along, offsets = vectors @ means, vectors @ centre[..., None]
    distances = replace(probes, coef=vectors, intercept=-(along * counts).sum(2)).outputs(features, backend)
    spread, norm = distances.square_().mean(0).sqrt(), (squares / len(targets)).sqrt()
    halves = torch.arange(2, device=centre.device) - 0.5
    cut = replace(probes, coef=halves[:, None] * vectors[:, :1], intercept=-halves * along[:, :1].mean(2))
    return DirectionGrid(vectors, spread, along + offsets, norm), cut
