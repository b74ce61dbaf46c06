"""A causal model's own loss, for seeing what an ablation costs it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lingprobe.models.batches import Batch


class NextTokenLoss(NamedTuple):
    """`sums` gives each window's summed loss in nats. Whatever watches the layers sees them as it runs."""

    sums: Callable[[Batch], Tensor]
    network: nn.Module  # with its head
    batch_tokens: int | None = None  # 1 for a model that gives a single number for the whole batch


def summed_cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    # A window at a time, so that the log-probabilities are never a second array of the logits' size.
    dtype = torch.promote_types(logits.dtype, torch.float32)
    pairs = zip(logits, batch.next_tokens().to(logits.device), strict=True)
    return torch.stack([functional.cross_entropy(own.to(dtype), truth, reduction="sum") for own, truth in pairs]).to(
        batch.rows.device, torch.float64
    )
