"""The activations of layers and heads, from one forward pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import accumulate, groupby, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lingprobe.errors import InputError
from lingprobe.models.anatomy import Anatomy
from lingprobe.models.encoding import EncodedText, Window, require_known_tokens
from lingprobe_kernels.memory import allocate, free_bytes

# A CPU is fastest while a batch's activations stay in cache; a GPU needs more to be kept busy.
_BATCH_TOKENS = {"cpu": 1024, "cuda": 16384}


@dataclass(frozen=True)
class Activations:
    layer_numbers: list[int]
    layers: Tensor  # [rows, len(layer_numbers), width]
    head_layer_numbers: list[int]
    heads: Tensor  # [rows, len(head_layer_numbers), heads, head_width]


class _Captured(Exception):
    """Ends a forward pass at the deepest layer wanted."""


@torch.no_grad()
def capture(
    model: Any,
    anatomy: Anatomy,
    text: EncodedText,
    layers: Sequence[int],
    with_heads: bool = True,
    training_rows: int = 0,
    batch_tokens: int | None = None,
    advance: Callable[[int], None] = lambda rows: None,
) -> Activations:
    """Layer 0 is the first block's input and layer k is block k's output; `layers` ascend.

    The first `training_rows` get batches of their own, so that the test text cannot touch even their rounding.
    """
    require_known_tokens((max(window.token_ids) for window in text.windows), len(model.get_input_embeddings().weight))
    rows, device = len(text.sources), model.device
    head_layers = [layer for layer in layers if with_heads and layer > 0]
    shapes = (rows, len(layers), anatomy.width), (rows, len(head_layers), anatomy.heads, anatomy.head_width)
    _check_memory(sum(map(math.prod, shapes)) * model.dtype.itemsize, device)
    layer_store, head_store = (allocate(shape, model.dtype, device) for shape in shapes)
    recorder = _Recorder()
    with ExitStack() as hooks:
        for slot, layer in enumerate(head_layers):
            hook = recorder.input_hook(head_store[:, slot].flatten(1), last=False)
            hooks.enter_context(anatomy.projections[layer - 1].register_forward_pre_hook(hook, with_kwargs=True))
        for slot, layer in enumerate(layers):
            store, last = layer_store[:, slot], layer == layers[-1]
            hooks.enter_context(
                anatomy.blocks[layer - 1].register_forward_hook(recorder.output_hook(store, last))
                if layer
                else anatomy.blocks[0].register_forward_pre_hook(recorder.input_hook(store, last), with_kwargs=True)
            )
        no_cache = {"use_cache": False} if anatomy.causal else {}
        for batch in _batches(text.windows, training_rows, batch_tokens or _BATCH_TOKENS[device.type]):
            token_ids, mask = _pad(batch, device)
            recorder.aim(batch, token_ids.shape[1], device)
            with suppress(_Captured):
                model(input_ids=token_ids, attention_mask=mask, **no_cache)
            advance(len(recorder.rows))
    return Activations(list(layers), layer_store, head_layers, head_store)


class _Recorder:
    """Pools the states of the current batch into their rows."""

    def aim(self, batch: list[Window], length: int, device: torch.device) -> None:
        spans = [(i * length, span) for i, window in enumerate(batch) for span in window.spans]
        self.rows = torch.tensor([row for window in batch for row in window.rows], device=device)
        self.tokens = torch.tensor([base + token for base, span in spans for token in span], device=device)
        self.starts = torch.tensor([0, *accumulate(len(span) for _, span in spans[:-1])], device=device)

    def input_hook(self, store: Tensor, last: bool) -> Callable[..., None]:
        return lambda _, args, kwargs: self._keep(args[0] if args else kwargs["hidden_states"], store, last)

    def output_hook(self, store: Tensor, last: bool) -> Callable[..., None]:
        return lambda _, args, output: self._keep(output if isinstance(output, Tensor) else output[0], store, last)

    def _keep(self, states: Tensor, store: Tensor, last: bool) -> None:
        states = states.flatten(0, 1)
        if len(self.tokens) == len(self.rows):
            pooled = states.index_select(0, self.tokens)
        else:
            wide = states.to(torch.promote_types(states.dtype, torch.float32))
            pooled = functional.embedding_bag(self.tokens, wide, self.starts, mode="mean")
        store.index_copy_(0, self.rows, pooled.to(store.dtype))
        if last:
            raise _Captured


def _check_memory(needed: int, device: torch.device) -> None:
    if needed > (free := free_bytes(device)):
        raise InputError(
            f"the activations need {needed / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB free; "
            "use fewer layers, no heads, a 16-bit dtype or less text"
        )


def _batches(windows: list[Window], training_rows: int, batch_tokens: int) -> Iterator[list[Window]]:
    """Windows of like length, the longest first, so that a batch too large fails at once."""
    for _, part in groupby(windows, lambda window: window.rows[0] < training_rows):
        ordered = iter(sorted(part, key=lambda window: -len(window.token_ids)))
        for longest in ordered:
            yield [longest, *islice(ordered, max(batch_tokens // len(longest.token_ids) - 1, 0))]


def _pad(batch: list[Window], device: torch.device) -> tuple[Tensor, Tensor]:
    """Padded on the right, whatever the tokenizer prefers, so that positions start at the text."""
    lengths = torch.tensor([len(window.token_ids) for window in batch], device=device)
    longest = len(batch[0].token_ids)
    padded = [window.token_ids + [0] * (longest - len(window.token_ids)) for window in batch]
    return torch.tensor(padded, device=device), (torch.arange(longest, device=device) < lengths[:, None]).long()
