"""The pieces in which a text is read, sent, and kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, groupby, islice

from torch import Tensor

from lingprobe.models.batches import like_lengths
from lingprobe.models.encoding import Window
from lingprobe.models.identity import digest
from lingprobe.models.pooling import spans_of

# The same on every device and under every budget, so that all of them can share a cache.
_BATCH_TOKENS, _BATCHES = 1024, 2
CHUNK_TOKENS = _BATCH_TOKENS * _BATCHES


@dataclass(frozen=True, eq=False)
class Chunk:
    """A site's activations for it are [spans, width]: the mean of each span, in the order of the windows."""

    windows: list[Window]
    rows: Tensor  # of each span, in the whole text
    lengths: Tensor

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def name(self) -> str:
        """Stands for all that the text, the tokenizer and the pooling do to its activations."""
        return digest([(own.token_ids, [(span.start, span.stop) for span in own.spans]) for own in self.windows])


def cut_into_chunks(windows: list[Window], training_rows: int) -> Iterator[Chunk]:
    """The training text gets chunks of its own, so that the test text cannot touch even its rounding."""
    for _, part in groupby(windows, lambda window: window.rows[0] < training_rows):
        own = sorted(part, key=lambda window: window.token_ids)  # those that start alike share their work
        batches = like_lengths([window.token_ids for window in own], _BATCH_TOKENS)
        while chosen := [own[index] for batch in islice(batches, _BATCHES) for index in batch]:
            yield Chunk(chosen, *spans_of(chosen))


def windows_by_span(chunks: Sequence[Chunk]) -> list[Window]:
    """Those of the chunks in turn, with a row for each span."""
    numbers = count()
    return [own._replace(rows=list(islice(numbers, len(own.spans)))) for chunk in chunks for own in chunk.windows]
