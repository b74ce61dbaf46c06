from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from lingprobe_kernels.steering_loss.reference import LOG_TOLERATED, Bags, bag_loss

# Smaller probabilities would add nothing but slow, subnormal arithmetic to the backward pass.
LOWEST_LOG_PROBABILITY = -50.0


class Dense(NamedTuple):
    """The work that covers the whole vocabulary."""

    tops: Tensor  # [rows, 1], as are the next two
    log_totals: Tensor  # log p = (logits - tops) - log_totals
    divergence: Tensor
    p: Tensor
    gradient: Tensor  # of the divergence, times its weight


def _dense(logits: Tensor, plain: Tensor, kl_scale: float) -> Dense:
    log_p, tops = logits.log_softmax(1), logits.amax(1, keepdim=True)
    ratios, log_totals = log_p - plain, -log_p.amax(1, keepdim=True)
    p = log_p.clamp_min_(LOWEST_LOG_PROBABILITY).exp_()
    divergence = ratios.mul_(p).sum(1, keepdim=True)
    return Dense(tops, log_totals, divergence, p, ratios.addcmul_(p, divergence, value=-1).mul_(kl_scale))


def steering_loss(
    logits: Tensor, plain: Tensor, bags: Bags, kl_scale: float, dense: Callable[[Tensor, Tensor, float], Dense] = _dense
) -> tuple[Tensor, Tensor]:
    tops, log_totals, divergence, p, gradient = dense(logits, plain, kl_scale)
    members = logits[:, bags.tokens].sub_(tops[..., None]).sub_(log_totals[..., None]).add_(bags.log_weights)
    log_masses = members.logsumexp(2)
    pulls = bags.emphasis.clone()
    if bags.avoid_last:
        pulls[:, -1] *= -(log_masses[:, -1] - LOG_TOLERATED).sigmoid()
    gradient.addcmul_(p, pulls.sum(1, keepdim=True))
    shares = members.log_softmax(2).clamp_min_(LOWEST_LOG_PROBABILITY).exp_().mul_(-pulls[..., None])
    for tokens, own in zip(bags.tokens.clamp_min(0), shares.unbind(1), strict=True):
        gradient.scatter_add_(1, tokens.expand_as(own), own)
    return kl_scale * divergence[:, 0] + bag_loss(log_masses, bags), gradient
