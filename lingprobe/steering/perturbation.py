"""One iteration of PPLM: the loss, its gradient on the cache, and the step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lingprobe.models.decoder import Decoder, Step
from lingprobe.models.kv_cache import KVCache, WindowGradient
from lingprobe.steering.settings import Settings
from lingprobe_kernels.kv_step.reference import StepRule
from lingprobe_kernels.steering_loss.tuned import LOWEST_LOG_PROBABILITY


@dataclass(frozen=True)
class Attributes:
    """What to steer toward."""

    bags: list[list[int]]
    classifier: Callable[[Tensor], Tensor] | None = None  # mean hidden state -> class logits
    class_index: int = 0

    def __bool__(self) -> bool:
        return bool(self.bags) or self.classifier is not None


class Plain(NamedTuple):
    """What the unsteered model made of the same tokens."""

    log_probabilities: Tensor  # [samples, vocabulary], of the next token
    hidden_sum: Tensor  # [samples, width], over all tokens but the last
    cache: KVCache  # including the last token


class Perturbation:
    """Steers one cache. Every tensor that outlives a call is allocated here, once."""

    def __init__(self, decoder: Decoder, cache: KVCache, attributes: Attributes, settings: Settings) -> None:
        self._decoder, self._cache, self._attributes, self._settings = decoder, cache, attributes, settings
        bags = [torch.tensor(bag) for bag in attributes.bags]
        padded = pad_sequence(bags, batch_first=True, padding_value=-1) if bags else torch.zeros(0, 1, dtype=torch.long)
        self._bags = padded.to(decoder.device)
        self.window = WindowGradient.of(cache, settings.window_length, settings.window == "recent")
        self.norms = cache.entries.new_zeros(len(cache.entries), len(cache.lengths))
        running_max = attributes.classifier is None
        self._rule = StepRule(settings.stepsize, settings.gamma, self.window.recent, bool(settings.decay), running_max)

    def iterate(self, steered: Step, plain: Plain) -> Tensor:
        """Each sample's loss. If `steered` was run with this window, the cache also takes a step down it."""
        descend, logits = steered.logits.requires_grad, steered.logits.detach()
        operations = self._decoder.operations
        loss, gradient = operations.steering_loss(logits, plain.log_probabilities, self._bags, self._settings.kl_scale)
        if (classifier := self._attributes.classifier) is not None:
            with torch.set_grad_enabled(descend):
                leaf = logits.detach().requires_grad_(descend)
                head_loss = self._head_loss(classifier, leaf, steered.hidden.detach(), plain)
                if descend:
                    gradient += torch.autograd.grad(head_loss.sum(), leaf)[0]
            loss += head_loss.detach()
        if descend:
            steered.logits.backward(gradient)
            operations.kv_step(self._cache.entries, self.window.values, self._cache.lengths, self.norms, self._rule)
        return loss

    def _head_loss(
        self, classifier: Callable[[Tensor], Tensor], logits: Tensor, hidden: Tensor, plain: Plain
    ) -> Tensor:
        horizon = self._settings.horizon_length
        # The floor keeps slow, subnormal numbers out of the products.
        probabilities = logits.log_softmax(1).clamp_min(LOWEST_LOG_PROBABILITY).exp()
        total = plain.hidden_sum + hidden + self._decoder.look_ahead(probabilities, plain.cache, horizon)
        mean = total / (self._cache.lengths[:, None] + 1 + horizon)
        return -classifier(mean).log_softmax(1)[:, self._attributes.class_index]
