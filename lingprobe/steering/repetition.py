"""What each sample has just said, so that steering does not make it say the same again."""

from collections.abc import Collection

import torch
from torch import Tensor

from lingprobe.steering.settings import Settings

_MEMORY = 64  # tokens
# At strength 1 and above. Chosen on the tuning topics of bench/steering_topics.py.
_SHARPENING = 0.7  # the temperature is divided by one more than this
_REPEAT_PENALTY = 2.5  # nats, for each time that a bigram was there before
_SAID_PENALTY = 0.5  # nats, for a token that was


class RepetitionGuard:
    """Steering costs fluency, which sharper sampling pays back. That in turn brings loops, which a penalty stops."""

    def __init__(
        self, last: list[int], bigrams: Collection[tuple[int, int]], settings: Settings, device: torch.device
    ) -> None:
        """`last` is each sample's last token, and `bigrams` count as said already."""
        self._care = min(abs(settings.strength or 0.0), 1.0)
        self._recent = torch.tensor([[token] * _MEMORY for token in last], device=device)
        self._before = torch.full_like(self._recent, -1)  # the token before each of those
        pairs = torch.tensor(sorted(bigrams), dtype=torch.long, device=device).view(-1, 2)
        self._firsts, self._seconds = pairs.T[:, None].expand(-1, len(last), -1)

    def follow(self, tokens: Tensor) -> None:
        self._before.copy_(torch.cat([self._before[:, 1:], self._recent[:, -1:]], 1))
        self._recent.copy_(torch.cat([self._recent[:, 1:], tokens[:, None]], 1))

    def holds(self, tokens: Tensor) -> Tensor:
        """Whether each of the tokens, [samples, candidates], was said of late."""
        return (tokens[:, :, None] == self._recent[:, None]).any(2)

    def sharpened(self, logits: Tensor, bonus: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`bonus` is tokens and their nats, each [samples, candidates], which are added after the sharpening."""
        logits = logits * (1 + self._care * _SHARPENING)
        if bonus is not None:
            logits.scatter_add_(1, *bonus)
        logits.scatter_(1, self._recent, logits.gather(1, self._recent) - self._care * _SAID_PENALTY)
        repeats = torch.cat([self._before, self._firsts], 1) == self._recent[:, -1:]
        seconds = torch.cat([self._recent, self._seconds], 1)
        return logits.scatter_add_(1, seconds, repeats.to(logits.dtype) * (-self._care * _REPEAT_PENALTY))
