"""A causal model's own loss, for seeing what an ablation costs it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from lingprobe.models.batches import Batch
from lingprobe_kernels import piece_size, widest_float

_FEWEST_PIECES = 16


class NextTokenLoss(NamedTuple):
    """`sums` gives each window's summed loss in nats. Whatever watches the layers sees them as it runs."""

    sums: Callable[[Batch], Tensor]
    network: nn.Module  # with its head
    batch_tokens: int | None = None  # 1 for a model that gives a single number for the whole batch


def logit_bytes(vocabulary: int, dtype: torch.dtype) -> int:
    """For each token of a batch: its logits, and its share of what `summed_cross_entropy` makes of them."""
    return vocabulary * (dtype.itemsize + 1)


def summed_cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    # In pieces, so that the log-probabilities are never a second array of the logits' size.
    dtype, truth = torch.promote_types(logits.dtype, torch.float32), batch.next_tokens().to(logits.device)
    step = max(min(piece_size(logits.device) // logits.shape[2], truth.numel() // _FEWEST_PIECES), 1)
    pieces = zip(logits.flatten(0, 1).split(step), truth.flatten().split(step), strict=True)
    losses = torch.cat([functional.cross_entropy(own.to(dtype), tokens, reduction="none") for own, tokens in pieces])
    return losses.view_as(truth).sum(1, dtype=widest_float(losses.device))
