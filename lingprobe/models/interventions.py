"""Changing a head's output inside the forward pass, so that every later layer feels it."""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from lingprobe.models.capture import (
    CPU_BATCH_TOKENS,
    Batch,
    HookPoint,
    NextTokenLoss,
    Pooling,
    allocate_stores,
    bytes_per_token,
    distinct_tokens_only,
    logit_bytes,
    map_batches,
    read,
    skipping_modules,
    tokens_per_batch,
)
from lingprobe.models.loading import LanguageModel
from lingprobe.models.sites import HEADS
from lingprobe.models.spec import ModelSpec
from lingprobe.models.tokenization import EncodedText, Window
from lingprobe.models.working_copy import replacing_forward
from lingprobe.utils.errors import InputError
from lingprobe_kernels import HOST, fitting_device, widest_float

Edit = Callable[[Batch], AbstractContextManager[object]]
_MAX_CPU_LOGITS = 2**26

# One head, as "4,2" or (4, 2), or several.
Heads = str | Sequence[int] | Sequence[str | Sequence[int]] | None


class Head(NamedTuple):
    """Both count from 1."""

    layer: int
    head: int

    def __str__(self) -> str:
        return f"{self.layer},{self.head}"

    def __repr__(self) -> str:  # hashed into the names of a cache's files, so it never changes
        return f"Head(layer={self.layer!r}, head={self.head!r})"


def parse_heads(option: str, heads: Heads) -> tuple[list[Head], bool]:
    """The heads, and whether "all" was among them."""
    if not isinstance(heads, list | tuple) or (heads and isinstance(heads[0], Integral)):
        listed: Sequence[object] = [] if heads is None else [heads]
    else:
        listed = heads
    texts = [",".join(map(str, head)) if isinstance(head, list | tuple) else str(head) for head in listed]
    parsed = []
    for text in texts:
        if match := re.fullmatch(r"\s*(-?[0-9]{1,6})\s*,\s*(-?[0-9]{1,6})\s*", text):
            parsed.append(Head(int(match[1]), int(match[2])))
        elif (option, text) != ("ablate", "all"):
            raise InputError(f"{option} takes a layer and a head, such as 4,2, not {text!r}")
    return sorted(set(parsed)), "all" in texts


def replacing(spec: ModelSpec, head: Head, value: Tensor, batch: Batch | None = None) -> Any:
    """A context in which the head's output is `value`: everywhere, or at the tokens of this batch's spans."""

    def replace(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        joined = args[0].clone(memory_format=torch.contiguous_format)
        own = joined.unflatten(2, spec.head_shapes[head.layer])[:, :, head.head - 1]
        if batch is None:
            own.copy_(value.to(own))
        else:
            positions, length = batch.positions.to(own.device), batch.token_ids.shape[1]
            own[positions // length, positions % length + spec.layout.prefix] = value.to(own)
        return joined, *args[1:]

    # Ahead of any hook that watches the heads, which must see what the model sees.
    return spec.projections[head.layer].register_forward_pre_hook(replace, prepend=True)


@torch.no_grad()
def summed_outputs(
    model: LanguageModel,
    windows: Sequence[Window],
    layers: Sequence[int],
    advance: Callable[[int], None],
    room: int | None = None,
) -> Tensor:
    """The heads' outputs, summed over all tokens, one layer after another in one flat tensor on the host.

    On a GPU, a batch takes about `room` bytes at most.
    """
    network, spec = model.network, model.spec
    total = torch.zeros(sum(HookPoint(layer, HEADS).width(spec) for layer in layers), dtype=torch.float64, device=HOST)

    def sums_of(batch: Batch) -> Tensor:
        sums, is_token = {}, batch.mask[..., None].bool()

        def add_up(layer: int, joined: Tensor) -> None:
            tokens = batch.at_tokens(joined).where(is_token.to(joined.device), 0).flatten(0, 1)
            sums[layer] = tokens.sum(0, dtype=widest_float(joined.device)).to(network.device)

        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(HookPoint(layer, HEADS).watch(spec, partial(add_up, layer)))
            read(network, spec, batch, max(layers))
        found = torch.cat([sums[layer] for layer in layers]).cpu()
        advance(len(batch.rows))
        return found

    tokens = tokens_per_batch(network.device, bytes_per_token(network, spec, windows), room)
    by_batch = map_batches(sums_of, windows, network.device, tokens, spec.batching)
    return sum(by_batch, total)


class Variants(NamedTuple):
    layers: Tensor  # [rows, edits, points, width]
    losses: Tensor  # [rows, edits]: each window's summed loss, at its first row
    predictions: Tensor  # [rows, 1]: how many tokens those sums cover


@torch.no_grad()
def run_variants(
    model: LanguageModel,
    text: EncodedText,
    edits: Sequence[Edit],
    first_edited: int,
    points: Sequence[HookPoint],
    loss: NextTokenLoss | None,
    advance: Callable[[int], None],
    room: int | None = None,
    place: torch.device | None = None,
    uniform: bool = False,
) -> Variants:
    """Read the text once under each edit. The layers below `first_edited` run only once for them all.

    `points` are of one site, and ascend from `first_edited` or later. Their states go to `place` if it has room for
    them. On a GPU, a batch takes about `room` bytes at most. If the edits are `uniform`, the same at every position,
    texts that start alike share that work. A `loss` is only for such edits.
    """
    network, spec, rows = model.network, model.spec, len(text.sources)
    shape = rows, len(edits), len(points), points[0].width(spec) if points else 0
    (store,) = allocate_stores(network.dtype, place or fitting_device(network.device), shape)
    losses = torch.zeros(rows, len(edits) + 1, dtype=torch.float64, device=HOST)
    pooling, skipping = Pooling(text.windows), skipping_modules(spec, points) if uniform else []
    watchers = [[pooling.into(part) for part in variant.unbind(1)] for variant in store.unbind(1)]

    def read_variants(batch: Batch) -> int:
        sums, texts = [], [window.token_ids for window in batch.windows]
        with pooling.reading(batch), distinct_tokens_only(skipping, texts), _reusing_layers_below(spec, first_edited):
            for edit, own in zip(edits, watchers, strict=True):
                with edit(batch), ExitStack() as hooks:
                    for point, watcher in zip(points, own, strict=True):
                        hooks.enter_context(point.watch(spec, watcher))
                    if loss:
                        sums.append(loss.sums(batch))
                    else:
                        read(network, spec, batch, points[-1].layer)
            if loss:
                facts = [(window.rows[0], len(window.token_ids) - 1) for window in batch.windows]
                first_rows, predictions = torch.tensor(facts, device=HOST).T
                losses.index_add_(0, first_rows, torch.column_stack([torch.stack(sums, 1).cpu(), predictions]).double())
        return len(batch.rows)

    tokens, _ = variant_batch(model, text.windows, first_edited, loss, room)
    for done in map_batches(read_variants, text.windows, network.device, tokens, spec.batching):
        advance(len(edits) * done)
    return Variants(store, losses[:, :-1], losses[:, -1:])


def variant_batch(
    model: LanguageModel, windows: Sequence[Window], first_edited: int, loss: NextTokenLoss | None, room: int | None
) -> tuple[int, int]:
    """The tokens in a batch of `run_variants`, and what each holds beside the forward pass: logits and lower layers."""
    network, spec = model.network, model.spec
    held = (first_edited - 1) * spec.width * network.dtype.itemsize
    if loss and spec.vocabulary < sys.maxsize:  # a slot stack may not show it
        held += logit_bytes(spec.vocabulary, network.dtype)
    if loss and network.device == HOST:
        tokens = min(CPU_BATCH_TOKENS, max(_MAX_CPU_LOGITS // spec.vocabulary, 1))
    else:
        tokens = tokens_per_batch(network.device, bytes_per_token(network, spec, windows) + held, room)
    return (loss and loss.batch_tokens) or tokens, held


@contextmanager
def _reusing_layers_below(spec: ModelSpec, layer: int) -> Iterator[None]:
    """Holds for one batch. A module that serves several layers has no single output to reuse."""
    uses = Counter(module for stage in spec.stages for module in stage)
    with ExitStack() as patches:
        for module in (module for stage in spec.stages[: layer - 1] for module in stage if uses[module] == 1):
            patches.enter_context(_remembering(module))
        yield


def _remembering(module: nn.Module) -> AbstractContextManager[None]:
    compute, outputs = module.forward, dict[object, Any]()

    def forward(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(own, MutableMapping | list) for own in (*args, *kwargs.values())):
            return compute(*args, **kwargs)  # it may leave something there for later layers, as Gemma 3n does its keys
        # A model that gives its own loss reads the batch a second time, less its last token.
        shapes = tuple(leaf.shape for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if shapes not in outputs:
            outputs[shapes] = compute(*args, **kwargs)
        return tree_map_only(Tensor, Tensor.clone, outputs[shapes])  # the caller may change it in place

    return replacing_forward(module, forward)
