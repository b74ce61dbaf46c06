"""PPLM's steps as run_pplm.py takes them."""

import torch
from torch import Tensor

from lingprobe.decoding.decoder import Step
from lingprobe.steering.methods import Perturbation, Plain
from lingprobe_kernels import MIN_LOG_PROBABILITY


class PublishedRule(Perturbation):
    def iterate(self, steered: Step, plain: Plain) -> Tensor:
        descend = steered.logits.requires_grad
        loss, gradient = self._logit_loss(steered, plain)
        if self._attributes.classifier is not None:
            with torch.set_grad_enabled(descend):
                leaf = steered.logits.detach().requires_grad_(descend)
                head_loss = self._head_loss(leaf, steered.hidden.detach(), plain)
                if descend:
                    gradient += torch.autograd.grad(head_loss.sum(), leaf)[0]
            loss += head_loss.detach()
        if descend:
            self.window.fill([steered.logits], [gradient])
            self._step()
        return loss

    def fuse(self, steered: Step, plain: Plain) -> tuple[Tensor, Tensor | None]:
        return steered.logits, plain.step.logits

    def _head_loss(self, logits: Tensor, hidden: Tensor, plain: Plain) -> Tensor:
        horizon = self._settings.horizon_length
        # The floor keeps slow, subnormal numbers out of the products.
        odds = (logits - logits.detach().amax(1, keepdim=True)).clamp_min(MIN_LOG_PROBABILITY).exp()
        probabilities = odds / odds.sum(1, keepdim=True)  # `sum` keeps the many small terms that `softmax` rounds away
        total = plain.hidden_sum + hidden + self._decoder.look_ahead(probabilities, plain.cache, horizon)
        return self._attributes.class_loss(total / (self._cache.lengths[:, None] + 1 + horizon))
