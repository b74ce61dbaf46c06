"""The steered model's share of the geometric mean, chosen anew for every token."""

import torch
from torch import Tensor

_CANDIDATES = 128
_SHARES = 33
_PREFERENCE = 0.02  # nats, for the steered model over the plain one where nothing else decides


def fuse_within_budget(
    steered: Tensor, plain: Tensor, log_plain: Tensor, rewards: Tensor | None, budget: float, most: float
) -> Tensor:
    """Logits at the share, from 0 to `most`, with the best expected reward less the divergence beyond `budget`.

    So a token departs far from the plain model only where that is likely to yield a word of the bag.
    """
    log_steered = steered.log_softmax(1)
    tokens = torch.maximum(log_steered, log_plain).topk(min(_CANDIDATES, plain.shape[1])).indices
    shift = log_steered.sub_(log_plain)
    base, lifts = log_plain.gather(1, tokens).log_softmax(1)[:, None], shift.gather(1, tokens)
    shares = torch.linspace(0, most, _SHARES, device=plain.device)
    fused = (base + shares[:, None] * lifts[:, None]).log_softmax(2)  # [samples, shares, candidates]
    probabilities = fused.clamp_min(-50).exp()
    # Past a share of 1 the preference turns, so that only a reward can carry it there.
    merits = -_PREFERENCE * (shares - 1).abs() - ((probabilities * (fused - base)).sum(2) - budget).clamp_min(0)
    if rewards is not None:
        merits += (probabilities * rewards.gather(1, tokens)[:, None]).sum(2)
    share = shares[merits.argmax(1, keepdim=True)]
    # Tokens that were not weighed are not extrapolated.
    return shift.mul_(share.clamp_max(1)).scatter_(1, tokens, share * lifts).add_(plain)
