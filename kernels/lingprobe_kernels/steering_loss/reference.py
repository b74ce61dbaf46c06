import torch
from torch import Tensor


def steering_loss(logits: Tensor, plain: Tensor, bags: Tensor, kl_scale: float) -> tuple[Tensor, Tensor]:
    """For each sample: the sum over bags of -log p(bag), plus kl_scale · KL(p ‖ q); and its gradient.

    logits: [samples, vocabulary], fp32, of p; each row contiguous
    plain:  the same shape, contiguous: log q
    bags:   [bags, longest], int64: each bag's distinct tokens, padded with -1. There may be no bags.
    returns [samples] and [samples, vocabulary]
    """
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        log_p = logits.log_softmax(1)
        in_bags = log_p[:, bags].masked_fill(bags < 0, -torch.inf).logsumexp(2)
        loss = kl_scale * (log_p.exp() * (log_p - plain)).sum(1) - in_bags.sum(1)
        return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]
