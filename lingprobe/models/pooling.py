"""From the states of tokens to those of rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from lingprobe.models.batches import Batch
from lingprobe.models.encoding import Window

Watcher = Callable[[Tensor], None]  # shown the states of a batch, [windows, length, width]


def spans_of(windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
    """The row and the length of each span."""
    rows = [row for window in windows for row in window.rows]
    lengths = [len(span) for window in windows for span in window.spans]
    return torch.tensor(rows, dtype=torch.long), torch.tensor(lengths, dtype=torch.long)


class Pooling:
    """Pools the states of the current `batch` into their rows."""

    batch: Batch

    def __init__(self, windows: Sequence[Window], device: torch.device) -> None:
        rows, lengths = spans_of(windows)
        self._split_rows = len(rows) > len(rows.unique())  # some row is longer than a window
        self._row_lengths = rows.bincount(lengths).to(device)

    def into(self, store: Tensor) -> Watcher:
        """`store` is [rows, width]."""
        self.clear(store)
        return lambda states: self.place(store, self.batch.rows, self.batch.span_lengths, self._span_means(states))

    def clear(self, store: Tensor) -> None:
        """Comes before any `place`."""
        if self._split_rows:
            store.zero_()

    def place(self, store: Tensor, rows: Tensor, lengths: Tensor, means: Tensor) -> None:
        """Put the means of some spans into their rows."""
        means = means.to(store.device)
        if self._split_rows:
            shares = (lengths / self._row_lengths[rows]).to(means.dtype)
            store.index_add_(0, rows, (means * shares[:, None]).to(store.dtype))
        else:
            store.index_copy_(0, rows, means.to(store.dtype))

    def _span_means(self, states: Tensor) -> Tensor:
        # The layers of a spread model are on several devices.
        lengths, positions = self.batch.span_lengths.to(states.device), self.batch.positions.to(states.device)
        if len(positions) == len(lengths):
            return states.flatten(0, 1).index_select(0, positions)
        wide = states.flatten(0, 1).to(torch.promote_types(states.dtype, torch.float32))
        return functional.embedding_bag(positions, wide, lengths.cumsum(0) - lengths, mode="mean")
