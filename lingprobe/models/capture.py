"""The forward pass: windows go in as padded batches, and the pooled activations of layers and heads come out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from lingprobe.models.sites import HEADS, RESIDUAL, SITES
from lingprobe.models.spec import Batching, ModelSpec
from lingprobe.models.tokenization import EncodedText, Window, require_known_tokens
from lingprobe.models.trial import first_input, first_output, without_cache
from lingprobe.models.working_copy import replacing_forward
from lingprobe.utils.devices import upload
from lingprobe.utils.errors import InputError
from lingprobe_kernels import (
    HOST,
    allocate,
    fitting_device,
    free_bytes,
    in_parts_that_fit,
    piece_size,
    shared_by_threads,
    widest_float,
)

Watcher = Callable[[Tensor], None]  # shown the states of a batch, [windows, length, width] or flattened

Result = TypeVar("Result")

_NO_TARGET = -100  # cross_entropy's own mark for a position with no target
# A CPU is fastest while a batch's activations stay in cache. On a GPU, a larger batch would only add padding.
CPU_BATCH_TOKENS, _MAX_GPU_TOKENS, _MAX_GPU_BYTES = 1024, 2**16, 6 * 2**30
# What a block holds for a token at its fullest, in a gated MLP, as a multiple of the layer's width.
_WIDTHS_PER_TOKEN = 32
_BYTES_PER_ATTENTION_SCORE = 12
# cuDNN's attention makes a new plan for every shape.
_without_cudnn = shared_by_threads(
    partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
)

_MIN_LOSS_PIECES = 16
_DISTINCT_ROWS_STEP = 32


class HookPoint(NamedTuple):
    """One of the `SITES`, at one layer."""

    layer: int
    site: str = RESIDUAL

    def __str__(self) -> str:  # names its tensors in a cache, so it never changes
        return f"{'layer' if self.site == RESIDUAL else self.site}.{self.layer}"

    def __repr__(self) -> str:  # hashed into the names of a cache's files, so it never changes
        which = f"of_heads={self.of_heads}" if self.site in (RESIDUAL, HEADS) else f"site={self.site!r}"
        return f"Site(layer={self.layer!r}, {which})"

    @property
    def of_heads(self) -> bool:
        return self.site == HEADS

    def width(self, spec: ModelSpec) -> int:
        return math.prod(spec.head_shapes[self.layer]) if self.of_heads else SITES[self.site].width(spec)

    def watch(self, spec: ModelSpec, watcher: Watcher) -> Any:
        """A hook, as a context manager."""
        module, side = SITES[self.site].locate(spec, self.layer)

        def show(states: Tensor) -> None:
            states = spec.layout.arranged(states) if self.site == RESIDUAL else states
            watcher(states[:, spec.layout.prefix :] if spec.layout.prefix else states)

        if side == "input":
            return module.register_forward_pre_hook(lambda _, *given: show(first_input(*given)), with_kwargs=True)
        return module.register_forward_hook(lambda _, args, output: show(first_output(output)))


def hook_points(spec: ModelSpec, layers: Sequence[int], with_heads: bool, site: str = RESIDUAL) -> list[HookPoint]:
    """The whole layers come first. Heads that are slices of their layer need no point of their own."""
    heads = [HookPoint(layer, HEADS) for layer in layers if layer in spec.head_shapes]
    return [HookPoint(layer, site) for layer in layers] + (heads if with_heads and not spec.heads_are_slices else [])


@dataclass(frozen=True)
class Activations:
    layers: Tensor  # [rows, layers, the site's width]
    heads: Tensor  # [rows, layers that have heads, heads, head_width], with zeros where a layer has fewer or narrower


def capture(
    model: Any,
    spec: ModelSpec,
    text: EncodedText,
    layers: Sequence[int],
    with_heads: bool = True,
    batch_tokens: int | None = None,
    site: str = RESIDUAL,
) -> Activations:
    """All of a text's activations at once, at `site` and at the heads. `layers` ascend.

    The result lies where probes are fitted: on the model's GPU if that has the room, and else on the host.
    """
    rows, points = len(text.sources), hook_points(spec, layers, with_heads, site)
    layer_shape = rows, len(layers), SITES[site].width(spec)
    head_shape = rows, len(points) - len(layers), spec.heads, spec.head_width
    layer_store, head_store = allocate_stores(model.dtype, fitting_device(model.device), layer_shape, head_shape)
    stores = dict(zip(points, layer_store.unbind(1), strict=False))
    if len(set(spec.head_shapes.values())) > 1:
        head_store.zero_()
    for point, store in zip(points[len(layers) :], head_store.unbind(1), strict=True):
        count, width = spec.head_shapes[point.layer]
        stores[point] = store.flatten(1) if (count, width) == store.shape[1:] else store[:, :count, :width]
    capture_into(model, spec, text.windows, stores, batch_tokens)
    head_layers = [layer for layer in layers if with_heads and layer > 0]
    if head_layers and spec.heads_are_slices:
        head_store = layer_store[:, -len(head_layers) :].unflatten(2, (spec.heads, -1))
    return Activations(layer_store, head_store)


@torch.no_grad()
def capture_into(
    model: Any,
    spec: ModelSpec,
    windows: list[Window],
    stores: Mapping[HookPoint, Tensor],
    batch_tokens: int | None = None,
) -> None:
    """Fill each point's store: [rows, width], or [rows, heads, head_width]."""
    require_known_tokens((max(window.token_ids) for window in windows), spec.vocabulary)
    pooling, skipping = Pooling(windows), skipping_modules(spec, stores)

    def read_batch(batch: Batch) -> None:
        texts = [window.token_ids for window in batch.windows]
        with pooling.reading(batch), distinct_tokens_only(skipping, texts):
            read(model, spec, batch, max(stores).layer)

    with ExitStack() as hooks:
        for point, store in stores.items():
            hooks.enter_context(point.watch(spec, pooling.into(store)))
        tokens = batch_tokens or tokens_per_batch(model.device, bytes_per_token(model, spec, windows))
        list(map_batches(read_batch, windows, model.device, tokens, spec.batching))


class _Captured(Exception):
    """Ends a forward pass at the deepest layer wanted."""


def read(model: Any, spec: ModelSpec, batch: Batch, deepest: int) -> None:
    """Run the model to the end of a layer, for the sake of whatever watches it."""

    def stop(states: Tensor) -> None:
        raise _Captured

    no_cache = {"use_cache": False} if spec.causal else without_cache(model)
    # No token of a causal model sees the padding after it, and without a mask a GPU can use flash attention.
    mask = torch.ones_like(batch.mask) if spec.causal and batch.mask.is_cuda else batch.mask
    with HookPoint(deepest).watch(spec, stop), suppress(_Captured):
        model(input_ids=batch.token_ids, attention_mask=mask, **no_cache)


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


def spans_of(windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
    """The row and the length of each span."""
    rows = [row for window in windows for row in window.rows]
    lengths = [len(span) for window in windows for span in window.spans]
    return torch.tensor(rows, dtype=torch.long, device=HOST), torch.tensor(lengths, dtype=torch.long, device=HOST)


class Pooling:
    """Averages the states of each span of tokens into its row. A `Pooler` chose the spans, as the text was encoded."""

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
            means = means.view(len(rows), *store.shape[1:])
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
        shares = (lengths / self._row_lengths[rows]).to(means)
        return (means * shares.view(-1, *[1] * (means.ndim - 1))).to(store)

    def _span_means(self, states: Tensor) -> Tensor:
        # The layers of a spread model are on several devices.
        lengths, positions = self._batch.span_lengths.to(states.device), self._batch.positions.to(states.device)
        states = self._batch.at_tokens(states)
        if len(positions) == len(lengths):
            return states.flatten(0, -2).index_select(0, positions)
        wide = states.flatten(0, -2).to(torch.promote_types(states.dtype, torch.float32))
        return functional.embedding_bag(positions, wide, lengths.cumsum(0) - lengths, mode="mean")


@dataclass(frozen=True)
class Batch:
    windows: list[Window]
    token_ids: Tensor  # [windows, length], padded on the right, so that positions start at the text
    mask: Tensor
    rows: Tensor  # one for each span
    span_lengths: Tensor
    positions: Tensor  # of the spans' tokens, end to end, in the flattened batch

    @classmethod
    def of(cls, windows: list[Window], device: torch.device) -> Batch:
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

    def at_tokens(self, states: Tensor) -> Tensor:
        """Without the positions that a model adds after a batch, to fill its last window."""
        return states[:, : self.token_ids.shape[1]] if states.ndim > 2 else states

    def next_tokens(self) -> Tensor:
        """What a language model should predict at each position."""
        following = self.token_ids.masked_fill(self.mask == 0, _NO_TARGET)[:, 1:]
        return torch.nn.functional.pad(following, (0, 1), value=_NO_TARGET)


def bytes_per_token(model: Any, spec: ModelSpec, windows: Sequence[Window]) -> int:
    """Roughly what a forward pass needs. Only fused attention never holds a token's scores."""
    is_fused = getattr(getattr(model, "config", None), "_attn_implementation", "sdpa") != "eager"
    scores = 0 if is_fused else spec.heads * max((len(window.token_ids) for window in windows), default=0)
    return _WIDTHS_PER_TOKEN * spec.width * model.dtype.itemsize + _BYTES_PER_ATTENTION_SCORE * scores


def tokens_per_batch(device: torch.device, token_bytes: int, room: int | None = None) -> int:
    """On a GPU, as many as `room` and half of the free memory hold. On a CPU, memory must not change any rounding."""
    if device == HOST:
        return CPU_BATCH_TOKENS
    spare = min(free_bytes(device) // 2, _MAX_GPU_BYTES, _MAX_GPU_BYTES if room is None else room)
    return min(max(spare // token_bytes, 1), _MAX_GPU_TOKENS)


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


class NextTokenLoss(NamedTuple):
    """`sums` gives each window's summed loss in nats. Whatever watches the layers sees them as it runs."""

    sums: Callable[[Batch], Tensor]
    network: nn.Module  # with its head
    batch_tokens: int | None = None  # 1 for a model that gives a single number for the whole batch


def logit_bytes(vocabulary: int, dtype: torch.dtype) -> int:
    """For each token of a batch: its logits, and its share of what `summed_cross_entropy` makes of them."""
    return vocabulary * (dtype.itemsize + 1)


def summed_cross_entropy(logits: Tensor, batch: Batch) -> Tensor:
    # In pieces, so that the log-probabilities are never a second array of the logits' size.
    dtype, truth = torch.promote_types(logits.dtype, torch.float32), batch.next_tokens().to(logits.device)
    step = max(min(piece_size(logits.device) // logits.shape[2], truth.numel() // _MIN_LOSS_PIECES), 1)
    pieces = zip(logits.flatten(0, 1).split(step), truth.flatten().split(step), strict=True)
    losses = torch.cat([functional.cross_entropy(own.to(dtype), tokens, reduction="none") for own, tokens in pieces])
    return losses.view_as(truth).sum(1, dtype=widest_float(losses.device))


def distinct_cross_entropy(logits_of: Callable[[Batch], Tensor], head: nn.Module, batch: Batch) -> Tensor:
    """`summed_cross_entropy` on a CPU, with the head run once for each distinct start that a token follows."""
    firsts, numbers = _distinct_starts([window.token_ids[:-1] for window in batch.windows])
    with head.register_forward_pre_hook(lambda _, args: args[0][:, :-1].flatten(0, 1)[None, firsts]):
        (logits,) = logits_of(batch)
    dtype, truth = torch.promote_types(logits.dtype, torch.float32), batch.next_tokens()[:, :-1]
    pieces, rows = logits.split(max(len(logits) // _MIN_LOSS_PIECES, 1)), numbers.view_as(truth)
    losses = torch.cat([own.to(dtype).logsumexp(1) for own in pieces])[rows] - logits[rows, truth.clamp_min(0)]
    return losses.where(truth != _NO_TARGET, 0).sum(1, dtype=torch.float64)


def skipping_modules(spec: ModelSpec, points: Iterable[HookPoint]) -> list[nn.Module]:
    """Those that may skip tokens while these points are watched. A hook inside one would not see them all."""
    watched = {SITES[point.site].locate(spec, point.layer)[0] for point in points}
    return [own for own in spec.tokenwise if watched.isdisjoint(islice(own.modules(), 1, None))]


@contextmanager
def distinct_tokens_only(modules: list[nn.Module], texts: Sequence[Sequence[int]]) -> Iterator[None]:
    """For a forward pass over these texts, padded on the right.

    Most of a block's work is done token by token, and a causal model gives the same states to texts that start alike.
    So that work is done once for each distinct start, and never for padding: a seventh less, on sentences.
    """
    with ExitStack() as patches:
        if modules:
            firsts, numbers = _distinct_starts(texts)
            for module in modules:
                patches.enter_context(replacing_forward(module, partial(_once_each, module.forward, firsts, numbers)))
        yield


def _distinct_starts(texts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Where each start first ends in the flattened batch, and the number of the start that ends at each position."""
    length = max(map(len, texts))
    known: dict[tuple[int, int], int] = {}
    firsts: list[int] = []
    numbers = [0] * length * len(texts)  # nothing reads the padding, which may be any finite state
    for row, tokens in enumerate(texts):
        start = -1
        for position, token in enumerate(tokens, row * length):
            start = numbers[position] = known.setdefault((start, token), len(known))
            if start == len(firsts):
                firsts.append(position)
    # oneDNN compiles, and keeps, about 400 KB of code for each number of rows. Nothing reads the added ones.
    firsts += [0] * (-len(firsts) % _DISTINCT_ROWS_STEP)
    return torch.tensor(firsts, device=HOST), torch.tensor(numbers, device=HOST)


def _once_each(forward: Callable[[Tensor], Tensor], firsts: Tensor, numbers: Tensor, states: Tensor) -> Tensor:
    return forward(states.flatten(0, 1).index_select(0, firsts)).index_select(0, numbers).unflatten(0, states.shape[:2])
