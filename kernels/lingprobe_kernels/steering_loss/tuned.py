import torch
from torch import Tensor

# Smaller probabilities would add nothing but slow, subnormal arithmetic to the backward pass.
LOWEST_LOG_PROBABILITY = -50.0


def steering_loss(logits: Tensor, plain: Tensor, bags: Tensor, kl_scale: float) -> tuple[Tensor, Tensor]:
    log_p = logits.log_softmax(1)
    members = log_p[:, bags].masked_fill_(bags < 0, -torch.inf)
    ratios = log_p - plain
    p = log_p.clamp_min_(LOWEST_LOG_PROBABILITY).exp_()
    divergence = ratios.mul_(p).sum(1, keepdim=True)
    gradient = p.mul_(len(bags) - kl_scale * divergence).add_(ratios, alpha=kl_scale)
    for tokens, shares in zip(bags.clamp_min(0), members.softmax(2).unbind(1), strict=True):
        gradient.scatter_add_(1, tokens.expand_as(shares), -shares)
    return kl_scale * divergence[:, 0] - members.logsumexp(2).sum(1), gradient
