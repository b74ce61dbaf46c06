"""Changing a head's output inside the forward pass, so that every later layer feels it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lingprobe.models.anatomy import Anatomy
from lingprobe.models.batches import Batch, batches
from lingprobe.models.capture import allocate_stores, read, watch_heads, watch_layer
from lingprobe.models.encoding import EncodedText, Window
from lingprobe.models.language_model import LanguageModel
from lingprobe.models.next_token_loss import NextTokenLoss
from lingprobe.models.pooling import Pooling
from lingprobe.models.working_copy import replacing_forward

Edit = Callable[[Batch], AbstractContextManager[object]]


class Head(NamedTuple):
    """Both count from 1."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"{self.layer},{self.head}"


def replacing(anatomy: Anatomy, head: Head, value: Tensor, positions: Tensor | None = None) -> Any:
    """A context in which the head's output is `value`: everywhere, or at these positions of the flattened batch."""

    def replace(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        joined = args[0].clone(memory_format=torch.contiguous_format)
        by_head = joined.view(-1, anatomy.heads, anatomy.head_width)
        by_head[slice(None) if positions is None else positions.to(joined.device), head.head - 1] = value.to(joined)
        return joined, *args[1:]

    # Ahead of any hook that watches the heads, which must see what the model sees.
    return anatomy.projections[head.layer - 1].register_forward_pre_hook(replace, prepend=True)


@torch.no_grad()
def summed_outputs(
    model: LanguageModel, windows: Sequence[Window], layers: Sequence[int], advance: Callable[[int], None]
) -> Tensor:
    """The heads' outputs, summed over all tokens: [layers, heads, head_width], on the host."""
    network, anatomy = model.network, model.anatomy
    sums = torch.zeros(len(layers), anatomy.heads * anatomy.head_width, dtype=torch.float64)

    def add(total: Tensor, joined: Tensor) -> None:
        total += joined[batch.mask.to(joined.device, torch.bool)].sum(0, dtype=torch.float64).cpu()

    with ExitStack() as hooks:
        for layer, total in zip(layers, sums, strict=True):
            hooks.enter_context(watch_heads(anatomy, layer, partial(add, total)))
        for batch in batches(windows, network.device):
            read(network, anatomy, batch, max(layers))
            advance(len(batch.rows))
    return sums.unflatten(1, (anatomy.heads, -1))


class Variants(NamedTuple):
    layers: Tensor  # [rows, edits, layers, width]
    losses: Tensor  # [rows, edits]: each window's summed loss, at its first row
    predictions: Tensor  # [rows, 1]: how many tokens those sums cover


@torch.no_grad()
def run_variants(
    model: LanguageModel,
    text: EncodedText,
    edits: Sequence[Edit],
    first_edited: int,
    layers: Sequence[int],
    loss: NextTokenLoss | None,
    advance: Callable[[int], None],
) -> Variants:
    """Read the text once under each edit. The layers below `first_edited` run only once for them all."""
    network, anatomy, rows = model.network, model.anatomy, len(text.sources)
    (store,) = allocate_stores(network, (rows, len(edits), len(layers), anatomy.width))
    losses = torch.zeros(rows, len(edits) + 1, dtype=torch.float64, device=network.device)
    pooling = Pooling(text.windows, network.device)
    watchers = [[pooling.into(part) for part in variant.unbind(1)] for variant in store.unbind(1)]
    for batch in batches(text.windows, network.device, batch_tokens=loss.batch_tokens if loss else None):
        pooling.batch, sums = batch, []
        with _reusing_layers_below(anatomy, first_edited):
            for edit, own in zip(edits, watchers, strict=True):
                with edit(batch), ExitStack() as hooks:
                    for layer, watcher in zip(layers, own, strict=True):
                        hooks.enter_context(watch_layer(anatomy, layer, watcher))
                    if loss:
                        sums.append(loss.sums(batch))
                    else:
                        read(network, anatomy, batch, layers[-1])
                advance(len(batch.rows))
        if loss:
            first_rows = batch.rows.new_tensor([window.rows[0] for window in batch.windows])
            losses.index_add_(0, first_rows, torch.stack([*sums, batch.mask.sum(1) - 1], dim=1))
    return Variants(store, losses[:, :-1].cpu(), losses[:, -1:].cpu())


@contextmanager
def _reusing_layers_below(anatomy: Anatomy, layer: int) -> Iterator[None]:
    """Holds for one batch. A module that serves several layers has no single output to reuse."""
    uses = Counter(module for stage in anatomy.stages for module in stage)
    with ExitStack() as patches:
        for module in (module for stage in anatomy.stages[: layer - 1] for module in stage if uses[module] == 1):
            patches.enter_context(_remembering(module))
        yield


def _remembering(module: nn.Module) -> AbstractContextManager[None]:
    compute, outputs = module.forward, dict[object, Any]()

    def forward(*args: Any, **kwargs: Any) -> Any:
        # A model that gives its own loss reads the batch a second time, less its last token.
        shapes = tuple(leaf.shape for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if shapes not in outputs:
            outputs[shapes] = compute(*args, **kwargs)
        return tree_map_only(Tensor, Tensor.clone, outputs[shapes])  # the caller may change it in place

    return replacing_forward(module, forward)
