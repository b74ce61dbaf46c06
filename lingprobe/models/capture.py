"""The activations of layers and heads, from one forward pass."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lingprobe.errors import InputError
from lingprobe.models.anatomy import Anatomy
from lingprobe.models.batches import Batch, batches
from lingprobe.models.encoding import EncodedText, require_known_tokens
from lingprobe_kernels.memory import allocate, free_bytes

Watcher = Callable[[Tensor], None]  # shown the states of a batch, [windows, length, width]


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
    """Layer 0 is the first block's input and layer k is block k's output; `layers` ascend."""
    require_known_tokens((max(window.token_ids) for window in text.windows), anatomy.vocabulary)
    rows, device = len(text.sources), model.device
    head_layers = [layer for layer in layers if with_heads and layer > 0]
    projected = [] if anatomy.heads_are_slices else head_layers
    shapes = (rows, len(layers), anatomy.width), (rows, len(projected), anatomy.heads, anatomy.head_width)
    layer_store, head_store = allocate_stores(model, *shapes)
    pooling = Pooling(text, device)
    with ExitStack() as hooks:
        for slot, layer in enumerate(projected):
            hooks.enter_context(watch_heads(anatomy, layer, pooling.into(head_store[:, slot].flatten(1))))
        for slot, layer in enumerate(layers):
            hooks.enter_context(watch_layer(anatomy, layer, pooling.into(layer_store[:, slot])))
        for batch in batches(text.windows, device, training_rows, batch_tokens):
            pooling.batch = batch
            read(model, anatomy, batch, layers[-1])
            advance(len(batch.rows))
    if head_layers and anatomy.heads_are_slices:
        head_store = layer_store[:, -len(head_layers) :].unflatten(2, (anatomy.heads, -1))
    return Activations(list(layers), layer_store, head_layers, head_store)


def read(model: Any, anatomy: Anatomy, batch: Batch, deepest: int) -> None:
    """Run the model as far as a layer, for the sake of whatever watches it."""

    def stop(states: Tensor) -> None:
        raise _Captured

    no_cache = {"use_cache": False} if anatomy.causal else {}
    with watch_layer(anatomy, deepest, stop), suppress(_Captured):
        model(input_ids=batch.token_ids, attention_mask=batch.mask, **no_cache)


def watch_layer(anatomy: Anatomy, layer: int, watcher: Watcher) -> Any:
    """A hook, as a context manager."""
    if layer == 0:
        return anatomy.blocks[0].register_forward_pre_hook(
            lambda _, args, kwargs: watcher(args[0] if args else kwargs["hidden_states"]), with_kwargs=True
        )
    return anatomy.blocks[layer - 1].register_forward_hook(
        lambda _, args, output: watcher(output if isinstance(output, Tensor) else output[0])
    )


def watch_heads(anatomy: Anatomy, layer: int, watcher: Watcher) -> Any:
    """The same for a layer's heads, side by side."""
    return anatomy.projections[layer - 1].register_forward_pre_hook(lambda _, args: watcher(args[0]))


class Pooling:
    """Pools the states of the current `batch` into their rows."""

    batch: Batch

    def __init__(self, text: EncodedText, device: torch.device) -> None:
        rows = torch.tensor([row for window in text.windows for row in window.rows])
        lengths = torch.tensor([len(span) for window in text.windows for span in window.spans])
        self._split_rows = len(rows) > len(text.sources)
        self._row_lengths = rows.bincount(lengths).to(device)

    def into(self, store: Tensor) -> Watcher:
        """`store` is [rows, width]."""
        if self._split_rows:
            store.zero_()
        return lambda states: self._keep(states.flatten(0, 1), store)

    def _keep(self, states: Tensor, store: Tensor) -> None:
        rows, lengths, positions = self.batch.rows, self.batch.span_lengths, self.batch.positions
        if len(positions) == len(rows):
            pooled = states.index_select(0, positions)
        else:
            wide = states.to(torch.promote_types(states.dtype, torch.float32))
            pooled = functional.embedding_bag(positions, wide, lengths.cumsum(0) - lengths, mode="mean")
        if self._split_rows:
            shares = (lengths / self._row_lengths[rows]).to(pooled.dtype)
            store.index_add_(0, rows, (pooled * shares[:, None]).to(store.dtype))
        else:
            store.index_copy_(0, rows, pooled.to(store.dtype))


def allocate_stores(model: Any, *shapes: tuple[int, ...]) -> list[Tensor]:
    needed, device = sum(map(math.prod, shapes)) * model.dtype.itemsize, model.device
    if needed > (free := free_bytes(device)):
        raise InputError(
            f"the activations need {needed / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB free; "
            "use fewer layers, no heads, a 16-bit dtype or less text"
        )
    return [allocate(shape, model.dtype, device) for shape in shapes]
