"""Windows of like length, padded into the tensors that a model takes."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from lingprobe.models.encoding import Window

_IGNORED = -100  # cross_entropy's own mark for a position with no target
# A CPU is fastest while a batch's activations stay in cache; a GPU needs more to be kept busy.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True)
class Batch:
    windows: list[Window]
    token_ids: Tensor  # [windows, length], padded on the right, so that positions start at the text
    mask: Tensor
    rows: Tensor  # one for each span
    span_lengths: Tensor
    positions: Tensor  # of the spans' tokens, end to end, in the flattened batch

    @classmethod
    def of(cls, windows: list[Window], device: torch.device) -> "Batch":
        length = max(len(window.token_ids) for window in windows)
        spans = [(i * length, span) for i, window in enumerate(windows) for span in window.spans]
        columns = (
            [window.token_ids + [0] * (length - len(window.token_ids)) for window in windows],
            [[1] * len(window.token_ids) + [0] * (length - len(window.token_ids)) for window in windows],
            [row for window in windows for row in window.rows],
            [len(span) for _, span in spans],
            [base + token for base, span in spans for token in span],
        )
        return cls(windows, *(torch.tensor(column, device=device) for column in columns))

    def next_tokens(self) -> Tensor:
        """What a language model should predict at each position."""
        following = self.token_ids.masked_fill(self.mask == 0, _IGNORED)[:, 1:]
        return torch.nn.functional.pad(following, (0, 1), value=_IGNORED)


def batches(windows: Sequence[Window], device: torch.device, batch_tokens: int | None = None) -> Iterator[Batch]:
    """The longest first, so that a batch too large fails at once."""
    for batch in like_lengths([window.token_ids for window in windows], batch_tokens or _BATCH_TOKENS[device.type]):
        yield Batch.of([windows[index] for index in batch], device)


def like_lengths(texts: Sequence[Sized], tokens: int) -> Iterator[list[int]]:
    """Batches of indices, the longest texts first, each of at most `tokens` once padded, or of a single text."""
    waiting = iter(sorted(range(len(texts)), key=lambda index: -len(texts[index])))
    for longest in waiting:
        yield [longest, *islice(waiting, max(tokens // len(texts[longest]) - 1, 0))]
