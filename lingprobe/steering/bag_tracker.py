"""Which pieces of the bags' entries can come next in each sample, kept in fixed buffers on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lingprobe.steering.spelling import Spelling
from lingprobe_kernels import HOST, Bags, widest_float

_LEFT_AFTER_A_USE = 0.1
_WEAR_KEPT = 0.98  # from one token to the next
# A start that leads nowhere wears an entry too, so that a phrase's first piece is not pushed for ever.
_USE_IN_A_FALSE_START = 0.5
_WEIGHTS_IN_FP32 = 1e-25, 1e25  # with room for the wear


class BagTracker:
    """All entries' pieces lie in one row. A piece is live if it starts an entry or follows one just matched."""

    def __init__(
        self, bags: Sequence[Sequence[Spelling]], avoid_last: bool, samples: int, device: torch.device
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
