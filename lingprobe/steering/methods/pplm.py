"""PPLM: gradient steps on the key/value cache, as run_pplm.py takes them."""

import torch
from torch import Tensor

from lingprobe.decoding import Decoder, Step
from lingprobe.decoding.kv_cache import KVCache, WindowGradient
from lingprobe.steering.attributes import Attributes, BagTracker
from lingprobe.steering.methods import Plain, SteeringMethod
from lingprobe.steering.settings import Settings
from lingprobe_kernels import MIN_LOG_PROBABILITY, StepRule


class CacheGradientMethod(SteeringMethod):
    """What the methods that step down the cache's gradient share: the bags' loss, the gradient's buffer, the step."""

    window: WindowGradient

    def __init__(
        self, decoder: Decoder, cache: KVCache, contexts: list[list[int]], attributes: Attributes, settings: Settings
    ) -> None:
        self._decoder, self._cache, self._attributes, self._settings = decoder, cache, attributes, settings
        layers, _, samples, heads = cache.entries.shape[:4]
        self._tracker = BagTracker(attributes.bags, attributes.avoid_last, samples, decoder.device)
        self._tracker.begin(contexts)
        self.window = WindowGradient.of(cache, settings.window_length, settings.window == "recent")
        self.norms = cache.entries.new_zeros(layers, samples)  # that the last step divided the gradient by
        scales = cache.entries.new_ones(layers, 2, heads)
        if attributes.head_mask is not None:
            scales *= attributes.head_mask[:, None]
        stepsizes = torch.full_like(self.norms[0], settings.stepsize or 0)
        running_max = settings.strength is None and attributes.classifier is None
        self._rule = StepRule(scales, stepsizes, settings.gamma, self.window.recent, bool(settings.decay), running_max)

    def prepare(self, plain: Plain) -> None:
        self._tracker.weigh()

    def follow(self, tokens: Tensor) -> None:
        self._tracker.follow(tokens)

    def _logit_loss(self, steered: Step, plain: Plain) -> tuple[Tensor, Tensor]:
        """The loss of the bags and the divergence, [samples], and its gradient on the logits."""
        arguments = steered.logits.detach(), plain.log_probabilities, self._tracker.bags, self._settings.kl_scale
        return self._decoder.operations.steering_loss(*arguments)

    def _step(self) -> None:
        """Move the cache down the gradient that `window` holds."""
        cache = self._cache
        self._decoder.operations.kv_step(cache.entries, self.window.values, cache.lengths, self.norms, self._rule)


class PPLMMethod(CacheGradientMethod):
    """Steps of `stepsize`, token for token as published."""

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

    def next_logits(self, steered: Step, plain: Plain) -> tuple[Tensor, Tensor | None]:
        return steered.logits, plain.step.logits

    def _head_loss(self, logits: Tensor, hidden: Tensor, plain: Plain) -> Tensor:
        horizon = self._settings.horizon_length
        # The floor keeps slow, subnormal numbers out of the products.
        odds = (logits - logits.detach().amax(1, keepdim=True)).clamp_min(MIN_LOG_PROBABILITY).exp()
        probabilities = odds / odds.sum(1, keepdim=True)  # `sum` keeps the many small terms that `softmax` rounds away
        total = plain.hidden_sum + hidden + self._decoder.look_ahead(probabilities, plain.cache, horizon)
        return self._attributes.class_loss(total / (self._cache.lengths[:, None] + 1 + horizon))
