"""Windows of like length, padded into the tensors that a model takes."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lingprobe.models.anatomy import Anatomy, Batching
from lingprobe.models.encoding import Window
from lingprobe.models.transfers import upload
from lingprobe_kernels import HOST, free_bytes, in_parts_that_fit, shared_by_threads

Result = TypeVar("Result")

_IGNORED = -100  # cross_entropy's own mark for a position with no target
# A CPU is fastest while a batch's activations stay in cache. On a GPU, a larger batch would only add padding.
CPU_BATCH_TOKENS, _MOST_GPU_TOKENS, _MOST_GPU_BYTES = 1024, 2**16, 6 * 2**30
# What a block holds for a token at its fullest, in a gated MLP, as a multiple of the layer's width.
_WIDTHS_PER_TOKEN = 32
_BYTES_PER_ATTENTION_SCORE = 12
# cuDNN's attention makes a new plan for every shape.
_without_cudnn = shared_by_threads(
    partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
)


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
        return cls(windows, *(upload([torch.tensor(column, device=HOST)], device) for column in columns))

    def next_tokens(self) -> Tensor:
        """What a language model should predict at each position."""
        following = self.token_ids.masked_fill(self.mask == 0, _IGNORED)[:, 1:]
        return torch.nn.functional.pad(following, (0, 1), value=_IGNORED)


def bytes_per_token(model: Any, anatomy: Anatomy, windows: Sequence[Window]) -> int:
    """Roughly what a forward pass needs. Only fused attention never holds a token's scores."""
    is_fused = getattr(getattr(model, "config", None), "_attn_implementation", "sdpa") != "eager"
    scores = 0 if is_fused else anatomy.heads * max((len(window.token_ids) for window in windows), default=0)
    return _WIDTHS_PER_TOKEN * anatomy.width * model.dtype.itemsize + _BYTES_PER_ATTENTION_SCORE * scores


def tokens_per_batch(device: torch.device, token_bytes: int, room: int | None = None) -> int:
    """On a GPU, as many as `room` and half of the free memory hold. On a CPU, memory must not change any rounding."""
    if device == HOST:
        return CPU_BATCH_TOKENS
    spare = min(free_bytes(device) // 2, _MOST_GPU_BYTES, _MOST_GPU_BYTES if room is None else room)
    return min(max(spare // token_bytes, 1), _MOST_GPU_TOKENS)


def map_batches(
    work: Callable[[Batch], Result], windows: Sequence[Window], device: torch.device, tokens: int, batching: Batching
) -> Iterator[Result]:
    """The longest first. A batch that a GPU has no room for is halved, so `work` must be safe to repeat."""

    def attempt(chosen: list[int], part: slice) -> Result:
        with _without_cudnn() if device.type == "cuda" else nullcontext():
            return work(Batch.of([windows[index] for index in chosen[part]], device))

    texts = [window.token_ids for window in windows]
    for batch in like_lengths(texts, 1 if batching == "single" else tokens):
        for _, alike in groupby(batch, lambda index: batching == "padded" or len(texts[index])):
            chosen = list(alike)
            yield from in_parts_that_fit(len(chosen), len(chosen), partial(attempt, chosen))


def like_lengths(texts: Sequence[Sized], tokens: int) -> Iterator[list[int]]:
    """Batches of indices, the longest texts first, each of at most `tokens` once padded, or of a single text."""
    waiting = iter(sorted(range(len(texts)), key=lambda index: -len(texts[index])))
    for longest in waiting:
        yield [longest, *islice(waiting, max(tokens // len(texts[longest]) - 1, 0))]
