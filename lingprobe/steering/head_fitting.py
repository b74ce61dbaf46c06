"""A head's penalty, by cross-validated log-loss: steering and ranking use its probabilities, not only its top class."""

import math

import torch
from torch import Tensor

from lingprobe.estimators.softmax import SoftmaxProbe
from lingprobe_kernels import HOST

_PATH = [10 ** (-step / 2) for step in range(11)]
_FOLDS = 5


def fit_head(
    states: Tensor, labels: Tensor, groups: Tensor, l2: float | str = "auto", backend: str = "auto", seed: int = 0
) -> SoftmaxProbe:
    """`labels` are numbers from 0. Rows of one group stay in one fold."""
    if l2 == "auto":
        distinct, numbers = groups.unique(return_inverse=True)
        order = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(seed), device=HOST)
        folds, lowest = order.to(groups.device)[numbers] % _FOLDS, math.inf
        for penalty in _PATH:
            loss = sum(_loss(SoftmaxProbe(penalty, backend), states, labels, folds == fold) for fold in range(_FOLDS))
            if loss >= lowest:
                break
            l2, lowest = penalty, loss
    return SoftmaxProbe(l2, backend).fit(states, labels)


def _loss(probe: SoftmaxProbe, states: Tensor, labels: Tensor, held: Tensor) -> float:
    """Summed over the held rows. A class that the others lack costs the same at any penalty, and is left out."""
    known = labels[~held].unique()
    scored = held & torch.isin(labels, known)
    if len(known) < 2 or not scored.any():
        return 0.0
    probabilities = probe.fit(states[~held], labels[~held]).predict_proba(states[scored])
    return -float(
        probabilities.gather(1, torch.searchsorted(known, labels[scored])[:, None]).clamp_min(1e-12).log().sum()
    )
