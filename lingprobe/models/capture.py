"""The activations of layers and heads, from one forward pass."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lingprobe.errors import InputError
from lingprobe.models.anatomy import Anatomy
from lingprobe.models.batches import Batch, bytes_per_token, map_batches, tokens_per_batch
from lingprobe.models.distinct_tokens import distinct_tokens_only
from lingprobe.models.encoding import EncodedText, Window, require_known_tokens
from lingprobe.models.pooling import Pooling, Watcher
from lingprobe_kernels import HOST, allocate, fitting_device, free_bytes


class Site(NamedTuple):
    """A place to read the model: a layer, or that layer's heads side by side."""

    layer: int
    of_heads: bool = False

    def __str__(self) -> str:
        return f"{'heads' if self.of_heads else 'layer'}.{self.layer}"

    def width(self, anatomy: Anatomy) -> int:
        return anatomy.heads * anatomy.head_width if self.of_heads else anatomy.width


def sites_of(anatomy: Anatomy, layers: Sequence[int], with_heads: bool) -> list[Site]:
    """The layers come first. Heads that are slices of their layer need no site of their own."""
    projected = with_heads and not anatomy.heads_are_slices
    return [Site(layer) for layer in layers] + [Site(layer, True) for layer in layers if projected and layer > 0]


@dataclass(frozen=True)
class Activations:
    layers: Tensor  # [rows, layers, width]
    heads: Tensor  # [rows, layers but the 0th, heads, head_width]


class _Captured(Exception):
    """Ends a forward pass at the deepest layer wanted."""


def capture(
    model: Any,
    anatomy: Anatomy,
    text: EncodedText,
    layers: Sequence[int],
    with_heads: bool = True,
    batch_tokens: int | None = None,
) -> Activations:
    """Layer 0 is the first block's input and layer k is block k's output; `layers` ascend.

    The result lies where probes are fitted: on the model's GPU if that has the room, and else on the host.
    """
    rows, sites = len(text.sources), sites_of(anatomy, layers, with_heads)
    shapes = (rows, len(layers), anatomy.width), (rows, len(sites) - len(layers), anatomy.heads, anatomy.head_width)
    layer_store, head_store = allocate_stores(model.dtype, fitting_device(model.device), *shapes)
    stores = dict(zip(sites, [*layer_store.unbind(1), *head_store.flatten(2).unbind(1)], strict=True))
    capture_into(model, anatomy, text.windows, stores, batch_tokens)
    head_layers = [layer for layer in layers if with_heads and layer > 0]
    if head_layers and anatomy.heads_are_slices:
        head_store = layer_store[:, -len(head_layers) :].unflatten(2, (anatomy.heads, -1))
    return Activations(layer_store, head_store)


@torch.no_grad()
def capture_into(
    model: Any, anatomy: Anatomy, windows: list[Window], stores: Mapping[Site, Tensor], batch_tokens: int | None = None
) -> None:
    """Fill each site's store, [rows, width]."""
    require_known_tokens((max(window.token_ids) for window in windows), anatomy.vocabulary)
    pooling = Pooling(windows)

    def read_batch(batch: Batch) -> None:
        texts = [window.token_ids for window in batch.windows]
        with pooling.reading(batch), distinct_tokens_only(anatomy.tokenwise, texts):
            read(model, anatomy, batch, max(stores).layer)

    with ExitStack() as hooks:
        for site, store in stores.items():
            watch = watch_heads if site.of_heads else watch_layer
            hooks.enter_context(watch(anatomy, site.layer, pooling.into(store)))
        tokens = batch_tokens or tokens_per_batch(model.device, bytes_per_token(model, anatomy, windows))
        list(map_batches(read_batch, windows, model.device, tokens, anatomy.batching))


def read(model: Any, anatomy: Anatomy, batch: Batch, deepest: int) -> None:
    """Run the model as far as a layer, for the sake of whatever watches it."""

    def stop(states: Tensor) -> None:
        raise _Captured

    no_cache = {"use_cache": False} if anatomy.causal else {}
    # No token of a causal model sees the padding after it, and without a mask a GPU can use flash attention.
    mask = torch.ones_like(batch.mask) if anatomy.causal and batch.mask.is_cuda else batch.mask
    with watch_layer(anatomy, deepest, stop), suppress(_Captured):
        model(input_ids=batch.token_ids, attention_mask=mask, **no_cache)


def watch_layer(anatomy: Anatomy, layer: int, watcher: Watcher) -> Any:
    """A hook, as a context manager."""
    if layer == 0:
        entry = anatomy.blocks[0] if anatomy.entry is None else anatomy.entry
        return entry.register_forward_pre_hook(
            lambda _, args, kwargs: watcher(args[0] if args else kwargs["hidden_states"]), with_kwargs=True
        )
    return anatomy.blocks[layer - 1].register_forward_hook(
        lambda _, args, output: watcher(output if isinstance(output, Tensor) else output[0])
    )


def watch_heads(anatomy: Anatomy, layer: int, watcher: Watcher) -> Any:
    """The same for a layer's heads, side by side."""
    return anatomy.projections[layer - 1].register_forward_pre_hook(lambda _, args: watcher(args[0]))


def allocate_stores(dtype: torch.dtype, device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    """On the host, if they would leave a GPU too little room for the forward pass."""
    needed = sum(map(math.prod, shapes)) * dtype.itemsize
    if device == HOST or needed > free_bytes(device) // 2:
        device = HOST
        if needed > (free := free_bytes(HOST)):
            raise InputError(
                f"the activations need {needed / 1e9:.1f} GB, but {device} has {free / 1e9:.1f} GB free; "
                "use fewer layers, no heads, a 16-bit dtype or less text"
            )
    return [allocate(shape, dtype, device) for shape in shapes]
