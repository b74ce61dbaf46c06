"""Which pieces of the bags' entries can come next in each sample, kept in fixed buffers on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lingprobe.steering.spelling import Spelling
from lingprobe_kernels.steering_loss.reference import Bags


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
        weights = [weight for _, entry in entries for weight in entry.weights]
        self._weights = torch.tensor(weights, dtype=torch.float64, device=device)
        self._bag_numbers = self._slots // longest
        self._sought = self._bag_numbers < len(bags) - avoid_last
        self._reach = max((len(entry.tokens) for _, entry in entries), default=1) - 1
        self._live = self._first.repeat(samples, 1)
        self._uses = torch.zeros(samples, len(entries), dtype=torch.float32, device=device)
        padded = [[*own, *[-1] * (longest - len(own))] for own in places]
        table = torch.tensor(padded, dtype=torch.long, device=device).view(len(bags), longest)
        emphasis = self._uses.new_ones(samples, len(bags))
        self.bags = Bags(table, self._uses.new_zeros(samples, *table.shape), emphasis, avoid_last)

    def begin(self, contexts: Sequence[Sequence[int]]) -> None:
        """A prompt can end inside an entry. The entries that it holds do not count as used."""
        for back in range(self._reach, 0, -1):
            tokens = [context[-back] if back <= len(context) else -1 for context in contexts]
            self.follow(torch.tensor(tokens, device=self._uses.device))
        self._uses.zero_()

    def follow(self, tokens: Tensor) -> Tensor:
        """Take each sample's next token. Returns [samples, bags]: whether it completed an entry that is sought."""
        matched = self._live & (self._tokens == tokens[:, None])
        completed = (matched & self._last & self._sought).float()
        self._uses.index_add_(1, self._entries, completed)
        self._live.copy_(matched.roll(1, 1) | self._first)
        return torch.zeros_like(self.bags.emphasis).index_add_(1, self._bag_numbers, completed) > 0

    def weigh(self, reuse: float) -> None:
        """Set `bags` for the next token. Each use of an entry multiplies its weight by `reuse`."""
        weights = self._live * self._weights
        if reuse != 1:
            weights *= reuse ** self._uses.clamp_max(8)[:, self._entries].double()
        log_weights = self.bags.log_weights.flatten(1)
        log_weights.copy_(weights.new_zeros(log_weights.shape).index_add_(1, self._slots, weights).log_())
