"""The loss on the next token's logits, and the gradient step that it leads to on the KV cache."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from lingprobe_kernels.cache_attention.reference import window_positions
from lingprobe_kernels.devices import widest_float

# Avoided words are pushed down until they are about this likely.
LOG_TOLERATED = math.log(1e-3)
MIN_NORM = 1e-15
# With gamma above 1, a vanishing gradient asks for an unbounded step. No step is longer than this.
LONGEST_STEP = 1e4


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


class StepRule(NamedTuple):
    scales: Tensor  # [layers, 2, kv heads], contiguous: the unit in which each head moves; 0 leaves it out
    stepsizes: Tensor  # [samples]
    gamma: float
    recent: bool  # the window covers the most recent entries, not the oldest
    decay: bool  # once the cache outgrows the window, its entries count 1/size, 2/size, ..., 1
    running_max: bool  # divide by the largest norm so far, not by the present one


def kv_step(cache: Tensor, gradient: Tensor, lengths: Tensor, norms: Tensor, rule: StepRule) -> None:
    """cache -= scale · stepsize · g / ‖g‖^gamma, where g is scale · the masked gradient of a layer and sample.

    cache:    [layers, 2, samples, kv heads, capacity, width], fp32; contiguous from the samples on
    gradient: [layers, 2, samples, kv heads, size, width], contiguous, from `cache_attention_backward`
    lengths:  [samples], int64
    norms:    [layers, samples]: the norms divided by so far, updated too
    """
    size = gradient.shape[4]
    positions = window_positions(lengths, size, rule.recent)
    ramp = torch.arange(1, size + 1, device=cache.device) / size
    mask = torch.where((lengths[:, None] > size) & rule.decay, ramp, 1.0) * (positions < lengths[:, None])
    scales = rule.scales[:, :, None, :, None, None]
    masked = gradient * mask[:, None, :, None] * scales
    wide = widest_float(cache.device)
    present = masked.to(wide).square().sum((1, 3, 4, 5)).sqrt().float() + MIN_NORM
    norms.copy_(torch.maximum(norms, present) if rule.running_max else present)
    factors = torch.minimum(rule.stepsizes / norms.to(wide) ** rule.gamma, LONGEST_STEP / norms).float()
    factors = factors.masked_fill(rule.stepsizes == 0, 0)  # in fp32 the power can be 0 too
    steps = masked * scales * -factors[:, None, :, None, None, None]
    cache.scatter_add_(4, positions[:, None, :, None].expand_as(steps), steps)
