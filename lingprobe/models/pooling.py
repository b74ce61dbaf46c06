"""From the states of tokens to those of rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from lingprobe.models.batches import Batch
from lingprobe.models.encoding import Window
from lingprobe_kernels import HOST, widest_float

Watcher = Callable[[Tensor], None]  # shown the states of a batch, [windows, length, width]


def spans_of(windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
    """The row and the length of each span."""
    rows = [row for window in windows for row in window.rows]
    lengths = [len(span) for window in windows for span in window.spans]
    return torch.tensor(rows, dtype=torch.long, device=HOST), torch.tensor(lengths, dtype=torch.long, device=HOST)


class Pooling:
    """Pools the states of tokens into the rows of some windows."""

    _batch: Batch

    def __init__(self, windows: Sequence[Window]) -> None:
        rows, lengths = spans_of(windows)
        self._split_rows = len(rows) > len(rows.unique())  # some row is longer than a window
        self._row_lengths = rows.bincount(lengths) if self._split_rows else lengths[:0]
        self._waiting: list[tuple[Tensor, Tensor, Tensor]] = []

    def into(self, store: Tensor) -> Watcher:
        """`store` is [rows, width]."""

        def pool(states: Tensor) -> None:
            rows, lengths, means = self._batch.rows, self._batch.span_lengths, self._span_means(states)
            if self._split_rows:
                self._waiting.append((store, rows.to(store.device), self._shares(store, rows, lengths, means)))
            else:
                self.place(store, rows, lengths, means)

        self.clear(store)
        return pool

    @contextmanager
    def reading(self, batch: Batch) -> Iterator[None]:
        """The parts of split rows are added only at the end, so a batch that fails can be read again."""
        self._batch = batch
        try:
            yield
            for store, rows, shares in self._waiting:
                store.index_add_(0, rows, shares)
        finally:
            self._waiting.clear()

    def clear(self, store: Tensor) -> None:
        """Comes before any `place`."""
        if self._split_rows:
            store.zero_()

    def place(self, store: Tensor, rows: Tensor, lengths: Tensor, means: Tensor) -> None:
        """Put the means of some spans into their rows."""
        if self._split_rows:
            store.index_add_(0, rows.to(store.device), self._shares(store, rows, lengths, means))
        else:
            store.index_copy_(0, rows.to(store.device), means.to(store))

    def _shares(self, store: Tensor, rows: Tensor, lengths: Tensor, means: Tensor) -> Tensor:
        """What each span adds to the mean of its row."""
        self._row_lengths = self._row_lengths.to(rows.device, widest_float(rows.device))
        return (means * (lengths / self._row_lengths[rows]).to(means)[:, None]).to(store)

    def _span_means(self, states: Tensor) -> Tensor:
        # The layers of a spread model are on several devices.
        lengths, positions = self._batch.span_lengths.to(states.device), self._batch.positions.to(states.device)
        if len(positions) == len(lengths):
            return states.flatten(0, 1).index_select(0, positions)
        wide = states.flatten(0, 1).to(torch.promote_types(states.dtype, torch.float32))
        return functional.embedding_bag(positions, wide, lengths.cumsum(0) - lengths, mode="mean")
