from collections.abc import Callable

from torch import Tensor

from lingprobe_kernels.steering.reference import LOG_TOLERATED, Bags, bag_loss

# Smaller probabilities would add nothing but slow, subnormal arithmetic to the backward pass.
MIN_LOG_PROBABILITY = -50.0


def over_the_vocabulary(log_p: Tensor, plain: Tensor, pull: Tensor, kl_scale: float) -> tuple[Tensor, Tensor]:
    """The divergence, [rows, 1], and the gradient but for the bags' own tokens. It overwrites `log_p`."""
    ratios = log_p - plain
    p = log_p.clamp_min_(MIN_LOG_PROBABILITY).exp_()
    divergence = ratios.mul_(p).sum(1, keepdim=True)
    return divergence, p.mul_(pull - kl_scale * divergence).add_(ratios, alpha=kl_scale)


def steering_loss(
    logits: Tensor,
    plain: Tensor,
    bags: Bags,
    kl_scale: float,
    dense: Callable[..., tuple[Tensor, Tensor]] = over_the_vocabulary,
) -> tuple[Tensor, Tensor]:
    log_p = logits.log_softmax(1)
    members = log_p[:, bags.tokens].add_(bags.log_weights)
    log_masses = members.logsumexp(2)
    pulls = bags.emphasis.clone()
    if bags.avoid_last:
        pulls[:, -1] *= -(log_masses[:, -1] - LOG_TOLERATED).sigmoid()
    divergence, gradient = dense(log_p, plain, pulls.sum(1, keepdim=True), kl_scale)
    shares = members.log_softmax(2).clamp_min_(MIN_LOG_PROBABILITY).exp_().mul_(-pulls[..., None])
    for tokens, own in zip(bags.tokens.clamp_min(0), shares.unbind(1), strict=True):
        gradient.scatter_add_(1, tokens.expand_as(own), own)
    return kl_scale * divergence[:, 0] + bag_loss(log_masses, bags), gradient
