"""What is done at each token, with a file for each method. Here is what they share.

Each tensor that outlives a call is allocated once.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lingprobe.decoding.decoder import Decoder, Step
from lingprobe.decoding.kv_cache import KVCache, WindowGradient
from lingprobe.steering.attributes import Attributes, EncodedEntry
from lingprobe.steering.settings import Settings
from lingprobe_kernels import HOST, Bags, StepRule, widest_float

_LEFT_AFTER_A_USE = 0.1
_WEAR_KEPT = 0.98  # from one token to the next
# A start that leads nowhere wears an entry too, so that a phrase's first piece is not pushed for ever.
_USE_IN_A_FALSE_START = 0.5
_WEIGHTS_IN_FP32 = 1e-25, 1e25  # with room for the wear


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


class BagTracker:
    """Which pieces of the bags' entries can come next in each sample, kept in fixed buffers on the device.

    All entries' pieces lie in one row. A piece is live if it starts an entry or follows one just matched.
    """

    def __init__(
        self, bags: Sequence[Sequence[EncodedEntry]], avoid_last: bool, samples: int, device: torch.device
    ) -> None:
        places = [
            {token: place for place, token in enumerate(sorted({token for entry in bag for token in entry.tokens}))}
            for bag in bags
        ]
        longest = max(map(len, places), default=1)
        entries = [(number, entry) for number, bag in enumerate(bags) for entry in bag]
        pieces = [
            (token, number * longest + places[number][token], index, step == 0, step == len(entry.tokens) - 1)
            for index, (number, entry) in enumerate(entries)
            for step, token in enumerate(entry.tokens)
        ]
        columns = torch.tensor(pieces, dtype=torch.long, device=device).view(-1, 5).T
        self._tokens, self._slots, self._entries = columns[:3]
        self._first, self._last = columns[3:].bool()
        self._weights = _on_device([weight for _, entry in entries for weight in entry.weights], device)
        self._bag_numbers = self._slots // longest
        self._sought = self._bag_numbers < len(bags) - avoid_last
        self._reach = max((len(entry.tokens) for _, entry in entries), default=1) - 1
        self._live = self._first.repeat(samples, 1)
        self._uses, self._false_starts = self._weights.new_zeros(2, samples, len(entries))
        best_starts = [max(entry.weights[0] for entry in bag) for bag in bags]
        self.log_best_starts = _on_device(best_starts, device).log().float()
        padded = [[*own, *[-1] * (longest - len(own))] for own in places]
        table = torch.tensor(padded, dtype=torch.long, device=device).view(len(bags), longest)
        ones = self.log_best_starts.new_ones
        self.bags = Bags(table, ones(samples, *table.shape), ones(samples, len(bags)), avoid_last)

    def begin(self, contexts: Sequence[Sequence[int]]) -> None:
        """A prompt can end inside an entry. The entries that it holds do not count as used."""
        for back in range(self._reach, 0, -1):
            tokens = [context[-back] if back <= len(context) else -1 for context in contexts]
            self.follow(torch.tensor(tokens, device=self._live.device))
        self._uses.zero_()
        self._false_starts.zero_()

    def follow(self, tokens: Tensor) -> Tensor:
        """Take each sample's next token. Returns [samples, bags]: whether it completed an entry that is sought."""
        matched = self._live & (self._tokens == tokens[:, None])
        completed = (matched & self._last & self._sought).to(self._weights.dtype)
        self._uses.index_add_(1, self._entries, completed)
        self._false_starts.index_add_(
            1, self._entries, (self._live & ~self._first & ~matched & self._sought).to(self._weights.dtype)
        )
        self._live.copy_(matched.roll(1, 1) | self._first)
        return self._per_bag(completed) > 0

    def weigh(self) -> None:
        """Set `bags` for the next token."""
        self._publish(self._live * self._weights)

    def weigh_for_variety(self, log_probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """The same, but entries already used count for less, and an entry under way goes before a new one.

        Returns two shares, each [samples, bags]: of the bag's mass that lay in entries under way, and of its best
        start's weight that some entry still has.
        """
        self._uses *= _WEAR_KEPT
        self._false_starts *= _WEAR_KEPT
        wear = self._uses[:, self._entries] + _USE_IN_A_FALSE_START * self._false_starts[:, self._entries] * self._first
        weights = self._live * self._weights * _LEFT_AFTER_A_USE ** wear.clamp_max(8)
        masses = weights * log_probabilities[:, self._tokens].to(self._weights.dtype).exp()
        under_way = (self._per_bag(masses * (self._sought & ~self._first)) / self._per_bag(masses)).nan_to_num(0.0)
        self._publish(torch.where(self._first, weights * (1 - under_way[:, self._bag_numbers]) ** 2, weights))
        numbers = self._bag_numbers.expand_as(weights)
        best = torch.zeros_like(under_way).scatter_reduce_(1, numbers, weights * self._first, "amax")
        return under_way.float(), (best.log() - self.log_best_starts).exp().float()

    def _per_bag(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.bags.emphasis.shape).index_add_(1, self._bag_numbers, values)

    def _publish(self, weights: Tensor) -> None:
        log_weights = self.bags.log_weights.flatten(1)
        log_weights.copy_(weights.new_zeros(log_weights.shape).index_add_(1, self._slots, weights).log_())


def _on_device(weights: list[float], device: torch.device) -> Tensor:
    """A long phrase's weight is too small for fp32, in which its bag would have no mass at all."""
    exact = torch.tensor(weights, dtype=torch.float64, device=HOST)
    return (exact if widest_float(device) == exact.dtype else exact.clamp(*_WEIGHTS_IN_FP32).float()).to(device)
