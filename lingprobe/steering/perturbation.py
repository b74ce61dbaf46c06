"""What every way of steering a cache shares. Each tensor that outlives a call is allocated once."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.models.decoder import Decoder, Step
from lingprobe.models.kv_cache import KVCache, WindowGradient
from lingprobe.steering.attributes import Attributes
from lingprobe.steering.bag_tracker import BagTracker
from lingprobe.steering.settings import Settings
from lingprobe_kernels import StepRule


class Plain(NamedTuple):
    """What the unsteered model made of the same tokens."""

    step: Step  # of the last token
    log_probabilities: Tensor  # [samples, vocabulary], of the next token
    hidden_sum: Tensor  # [samples, width], over all tokens but the last
    cache: KVCache  # including the last token


class Perturbation(ABC):
    def __init__(self, decoder: Decoder, cache: KVCache, attributes: Attributes, settings: Settings) -> None:
        self._decoder, self._cache, self._attributes, self._settings = decoder, cache, attributes, settings
        layers, _, samples, heads = cache.entries.shape[:4]
        self.tracker = BagTracker(attributes.bags, attributes.avoid_last, samples, decoder.device)
        self.window = WindowGradient.of(cache, settings.window_length, settings.window == "recent")
        self.norms = cache.entries.new_zeros(layers, samples)
        scales = cache.entries.new_ones(layers, 2, heads)
        if attributes.head_mask is not None:
            scales *= attributes.head_mask[:, None]
        stepsizes = torch.full_like(self.norms[0], settings.stepsize or 0)
        running_max = settings.strength is None and attributes.classifier is None
        self._rule = StepRule(scales, stepsizes, settings.gamma, self.window.recent, bool(settings.decay), running_max)

    def prepare(self, plain: Plain) -> None:
        """Before a token's iterations."""
        self.tracker.weigh()

    def follow(self, tokens: Tensor) -> None:
        """After each sample's token is chosen."""
        self.tracker.follow(tokens)

    @abstractmethod
    def iterate(self, steered: Step, plain: Plain) -> Tensor:
        """Each sample's loss. If `steered` was run with this window, the cache also takes a step down it."""

    @abstractmethod
    def fuse(self, steered: Step, plain: Plain) -> tuple[Tensor, Tensor | None]:
        """The logits to sample from, and the plain logits if the sampler is to take the mean with them."""

    def _logit_loss(self, steered: Step, plain: Plain) -> tuple[Tensor, Tensor]:
        arguments = steered.logits.detach(), plain.log_probabilities, self.tracker.bags, self._settings.kl_scale
        return self._decoder.operations.steering_loss(*arguments)

    def _step(self) -> None:
        cache = self._cache
        self._decoder.operations.kv_step(cache.entries, self.window.values, cache.lengths, self.norms, self._rule)
