"""Seeded splits that keep groups of rows together."""

import torch
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe_kernels import HOST

VALIDATION_SHARE = 0.2


def hold_out(groups: Tensor, share: float, seed: int) -> tuple[Tensor, Tensor]:
    """Indices of the rows kept and of the rows held out: whole groups, near to `share` of the rows."""
    _, group_of_row, sizes = groups.cpu().unique(return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError("choosing l2 needs more than one sample or group of training rows; give more, or a fixed l2")
    order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(int(seed)), device=HOST)
    count = int((sizes[order].cumsum(0)[:-1] - share * len(groups)).abs().argmin()) + 1
    held = torch.isin(group_of_row, order[:count])
    return (~held).nonzero()[:, 0].to(groups.device), held.nonzero()[:, 0].to(groups.device)
