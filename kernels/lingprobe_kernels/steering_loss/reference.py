import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# Avoided words are pushed down until they are about this likely.
LOG_TOLERATED = math.log(1e-3)


class Bags(NamedTuple):
    """A bag's mass is Σ weight · p(token)."""

    tokens: Tensor  # [bags, longest], int64: each bag's distinct tokens, padded with -1. There may be no bags.
    log_weights: Tensor  # [samples, bags, longest], fp32; -inf for padding, but never for a whole bag
    emphasis: Tensor  # [samples, bags], fp32, contiguous: multiplies each bag's loss
    avoid_last: bool


def steering_loss(logits: Tensor, plain: Tensor, bags: Bags, kl_scale: float) -> tuple[Tensor, Tensor]:
    """Each sample's loss, [samples], and its gradient, [samples, vocabulary].

    The loss is kl_scale · KL(p ‖ q), plus -log(mass) for each bag, or log(1 + mass / tolerated) for one to avoid.

    logits: [samples, vocabulary], fp32, of p; each row contiguous
    plain:  the same shape, contiguous: log q
    """
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        log_p = logits.log_softmax(1)
        log_masses = (log_p[:, bags.tokens] + bags.log_weights).logsumexp(2)
        loss = kl_scale * (log_p.exp() * (log_p - plain)).sum(1) + bag_loss(log_masses, bags)
        return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]


def bag_loss(log_masses: Tensor, bags: Bags) -> Tensor:
    losses = -log_masses
    if bags.avoid_last:
        losses = torch.cat([losses[:, :-1], functional.softplus(log_masses[:, -1:] - LOG_TOLERATED)], 1)
    return (losses * bags.emphasis).sum(1)
