"""The general decoder: the model's own forward pass, attention and cache, and autograd.

The keys and values stay in our buffers, in fp32. Each pass gets a fresh copy of the model's cache with them put in, so
running a token again neither appends to a cache nor advances a recurrent state.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lingprobe.decoding import Step
from lingprobe.decoding.base import ModelDecoder, Network, Output
from lingprobe.decoding.kv_cache import KVCache, WindowGradient
from lingprobe.decoding.past import (
    attention_layers,
    keeping_states,
    mapped,
    of_rows,
    other_states,
    parts_of,
    set_parts,
    torch_recurrences,
    without_entries,
)
from lingprobe.decoding.shift import Shift
from lingprobe.decoding.trial import TOLERANCE, TRIAL_LENGTH, in_fp32, is_narrow, logit_distance, trial_tokens
from lingprobe.utils.errors import InputError
from lingprobe_kernels import Operations, allocate, full_precision, window_positions

# Of `distance`, where rounding cannot be taken out of a trial: a quantised layer rounds its inputs by the batch.
_ROUGH_TOLERANCE = 0.25
_MAX_TRIED_WINDOW = 128  # tokens


@dataclass
class _Group:
    """Rows that run together, padded on the left to the longest."""

    rows: list[int]  # of the whole cache, in order
    columns: int  # the longest row's length
    past: Any = None  # the model's cache, `without_entries`; None while there are none
    after: Any = None  # the same, as the last step left it


@dataclass(frozen=True)
class GeneralCache(KVCache):
    """`entries` has a part for each layer that caches keys and values, padded with zeros to the largest."""

    groups: list[_Group] = field(default_factory=list)  # of the whole cache
    first: int = 0  # the row of the whole cache at which this one starts

    def own_groups(self) -> list[_Group]:
        """A group that reaches beyond these rows is split, for good."""
        inside = range(self.first, self.first + len(self.lengths))
        for group in list(self.groups):
            places = [[place for place, row in enumerate(group.rows) if (row in inside) == is_in] for is_in in (1, 0)]
            if all(places):
                self.groups[:] = [own for own in self.groups if own is not group]
                self.groups.extend(self._part(group, own) for own in places)
        return [group for group in self.groups if group.rows[0] in inside]

    def _part(self, group: _Group, places: list[int]) -> _Group:
        pasts = of_rows((group.past, group.after), len(group.rows), self.lengths.new_tensor(places))
        return _Group([group.rows[place] for place in places], group.columns, *pasts)

    def index(self, group: _Group) -> Tensor:
        return self.lengths.new_tensor(group.rows) - self.first

    def rows(self, which: slice) -> KVCache:
        part = super().rows(which)
        assert isinstance(part, GeneralCache)
        return replace(part, first=self.first + which.indices(len(self.lengths))[0])

    def including_newest(self) -> KVCache:
        groups = [_Group(group.rows, group.columns + 1, group.after) for group in self.own_groups()]
        return replace(self, lengths=self.lengths + 1, groups=groups)

    def advance(self) -> None:
        super().advance()
        for group in self.own_groups():
            group.columns, group.past, group.after = group.columns + 1, group.after, None


class GeneralDecoder(ModelDecoder):
    """For any causal model with a key/value cache. In a hybrid, the attention layers are steered."""

    kind = "general"
    can_replay = False

    def __init__(self, own: Network, operations: Operations) -> None:
        self._network, self.device, self.is_customised = own, own.device, own.is_customised
        self._pads = False
        window = getattr(own.config, "sliding_window", None)
        past_window = window + 3 if isinstance(window, int) and window <= _MAX_TRIED_WINDOW else 0
        self._tried_length = min(max(TRIAL_LENGTH, past_window), own.context)
        self._hold_to_own_output(self._tried_length)
        super().__init__(own, own.copy(), operations)
        self._network = self._fast
        with _refusing("its backward pass fails"), full_precision(self.device):
            tokens = trial_tokens(own, 3).tolist()
            cache = self._filled([tokens])
            window = WindowGradient.of(cache, 0, recent=False)
            logits = self.step(cache.lengths.new_tensor(tokens[-1:]), cache, window).logits
            window.fill([logits], [logits.detach()])

    def for_length(self, length: int) -> ModelDecoder:
        """A user's code may show itself only on longer texts."""
        if self.is_customised and self._tried_length < min(length * 3 // 2, self.context):
            self._network = self._own
            try:
                self._hold_to_own_output(tried := min(2 * length, self.context))
                self._tried_length = tried
            finally:
                self._network = self._fast
        return self

    def cache_bytes(self, entries: int) -> int:
        # A pass copies the entries, and the model does so again. Other states are held before, during and after it.
        return 3 * (4 * 2 * len(self.kv_heads) * max(self.kv_heads) * entries * self._entry_width + self._state_bytes)

    def new_cache(self, lengths: list[int], capacity: int, shift: Shift | None = None) -> GeneralCache:
        shape = len(self.kv_heads), 2, len(lengths), max(self.kv_heads), capacity, self._entry_width
        entries = allocate(shape, torch.float32, self.device).zero_()
        return GeneralCache(entries, torch.tensor(lengths, device=self.device), shift)

    @torch.no_grad()
    def prefill(self, cache: KVCache, contexts: list[list[int]]) -> Tensor:
        assert isinstance(cache, GeneralCache)
        sums = torch.zeros(len(contexts), self.width, dtype=torch.float32, device=self.device)
        if empty := [row for row, context in enumerate(contexts) if len(context) == 1]:
            cache.groups.append(_Group(empty, 0))
        batches: dict[int, list[tuple[list[int], list[int]]]] = {}
        for context, rows in cache.equal_rows([context if len(context) > 1 else [] for context in contexts]):
            batches.setdefault(0 if self._pads else len(context), []).append((context, rows))
        for batch in batches.values():
            texts, owners = zip(*batch, strict=True)
            pairs = sorted((row, place) for place, own in enumerate(owners) for row in own)
            rows, sources = torch.tensor(pairs, device=self.device).T
            shift = cache.shift and cache.shift.rows([own[0] for own in owners])
            hidden, past = self._read([text[:-1] for text in texts], shift)
            past = of_rows(past, len(texts), sources)
            store_entries(cache, rows, past)
            cache.groups.append(_Group([row for row, _ in pairs], hidden.shape[1], without_entries(past)))
            if self.is_customised:
                # A hook that edits the last position must meet the prompt's own last token there, as in transformers.
                hidden, past = self._read(texts, shift)
                hidden = hidden[:, :-1]
                store_entries(replace(cache, lengths=cache.lengths + 1), rows, of_rows(past, len(texts), sources))
            sums[rows] = hidden.sum(1)[sources]
        return sums

    def adopt(self, cache: KVCache, past: Any, length: int) -> None:
        """Go on from one of the model's own caches, whose entries `cache` already holds."""
        assert isinstance(cache, GeneralCache)
        cache.groups.append(_Group(list(range(len(cache.lengths))), length, without_entries(past)))

    def step(self, tokens: Tensor, cache: KVCache, window: WindowGradient | None = None) -> Step:
        assert isinstance(cache, GeneralCache)
        steered = 0 if window is None else window.values.shape[2]
        groups = [group for which in (slice(steered), slice(steered, None)) for group in _groups(cache.rows(which))]
        steps, indices = [], [cache.index(group) for group in groups]
        for group, index in zip(groups, indices, strict=True):
            own_window = window if group.rows[0] - cache.first < steered else None
            with torch.set_grad_enabled(own_window is not None):
                past = _with_entries(cache, group, own_window)
                output = self._next(tokens[index, None], cache, group, past, with_logits=True)
                logits = output.own_logits()[:, -1]
                if own_window is not None and past is None:  # with nothing to steer yet, the gradient stays zero
                    logits = logits + 0 * own_window.anchor
                steps.append(Step(logits, output.hidden[:, -1].float()))
            if own_window is not None and not logits.requires_grad:
                raise InputError("steering needs gradients, but a hook or a wrapped forward of the model cuts them off")
            store_entries(replace(cache, lengths=cache.lengths + 1), index, output.cache, newest=1)
            group.after = without_entries(output.cache)
        with torch.set_grad_enabled(window is not None):
            return Step(*(_in_order(parts, indices) for parts in zip(*steps, strict=True)))

    def look_ahead(self, probabilities: Tensor, cache: KVCache, steps: int) -> Tensor:
        assert isinstance(cache, GeneralCache)
        sums, indices = [], []
        for group in cache.own_groups():
            indices.append(index := cache.index(group))
            past, states = _with_entries(cache, group, None), []
            with self._embedding_as_expected(probabilities[index]) as tokens:
                for ahead in range(steps):  # recurrent layers go on from a cache only a token at a time
                    output = self._next(tokens, cache, group, past, with_logits=False, ahead=ahead)
                    states.append(output.hidden[:, -1].float())
            sums.append(torch.stack(states).sum(0))
        return _in_order(sums, indices)

    @contextmanager
    def _embedding_as_expected(self, probabilities: Tensor) -> Iterator[Tensor]:
        """Tokens that stand for the expected embedding. Some models need tokens, to look up a table for each layer."""
        expected = {self.embeddings: self._expected_embedding(probabilities)}
        if (table := getattr(self._fast.body, "embed_tokens_per_layer", None)) is not None:
            known = min(len(table.weight), self.vocabulary)
            expected[table] = probabilities[:, :known].to(table.weight) @ table.weight[:known] * table.embed_scale
        with self._fast.lock, ExitStack() as hooks:
            for module, value in expected.items():
                hooks.enter_context(
                    module.register_forward_hook(lambda _, __, out, new=value: new[:, None].to(out, copy=True))
                )
            yield trial_tokens(self._own, 1).expand(len(probabilities), 1)

    def _next(
        self, tokens: Tensor, cache: GeneralCache, group: _Group, past: Any, with_logits: bool, ahead: int = 0
    ) -> Output:
        """A group's next token, or one further `ahead`."""
        index = cache.index(group)
        lengths, columns = cache.lengths[index, None] + ahead, group.columns + ahead
        mask = torch.arange(columns + 1, device=self.device) >= columns - lengths
        with keeping_states(past), torch_recurrences() if self._state_bytes else nullcontext():
            return self._call(tokens, lengths, mask, past, with_logits, cache.shift and cache.shift.rows(index))

    def _read(self, texts: Sequence[Sequence[int]], shift: Shift | None = None) -> tuple[Tensor, Any]:
        """Padded on the left: the final states, with zeros for padding, and the model's cache."""
        longest = max(map(len, texts))
        tokens = torch.tensor([[*[text[0]] * (longest - len(text)), *text] for text in texts], device=self.device)
        positions = tokens.new_tensor([range(len(text) - longest, len(text)) for text in texts])
        output = self._call(tokens, positions.clamp_min(0), positions >= 0, None, False, shift)
        return output.hidden.float().masked_fill(positions[..., None] < 0, 0), output.cache

    def _call(
        self, tokens: Tensor, positions: Tensor, mask: Tensor, past: Any, with_logits: bool, shift: Shift | None
    ) -> Output:
        options = self._network.caching(past) | self._at(positions)
        with self._shifting(shift, positions):
            return self._network(tokens, with_logits, attention_mask=mask.long(), **options)

    def _at(self, positions: Tensor) -> dict[str, Tensor]:
        """As `generate` gives them."""
        return {"position_ids": positions} if self._network.takes("position_ids") else {}

    def _read_into(self, cache: KVCache, tokens: list[int]) -> Tensor:
        hidden, past = self._read([tokens])
        store_entries(cache, cache.lengths.new_zeros(1), past)
        return hidden[0]

    def _whole_texts(self, tokens: Tensor, positions: Tensor, with_logits: bool) -> Output:
        return self._network(tokens, with_logits, use_cache=False, **self._at(positions.repeat(len(tokens), 1)))

    def _filled(self, contexts: list[list[int]]) -> GeneralCache:
        cache = self.new_cache([len(context) - 1 for context in contexts], max(map(len, contexts)) + 1)
        self.prefill(cache, contexts)
        return cache

    def _hold_to_own_output(self, length: int) -> None:
        """Decoding over a cache, in a batch, must give what the model gives for whole texts. Padding is tried too."""
        own, tokens = self._network, trial_tokens(self._network, length).tolist()
        error: float | None = None
        tolerance = TOLERANCE
        for pads in (False,) if self.is_customised else (True, False):  # a user's code may take padding for text
            try:
                with in_fp32(own):
                    if (error := self._error(tokens, pads)) <= TOLERANCE:
                        return
            except (InputError, torch.OutOfMemoryError):
                raise
            except Exception:  # the last trial reports it
                error = None
        failing = f"its forward, with its hooks, fails on {length} trial tokens, whole or one at a time"
        with _refusing(failing), torch.no_grad(), full_precision(self.device):
            if error is None or own.is_quantised:
                error = self._error(tokens, pads=False)
                tolerance = _ROUGH_TOLERANCE if own.is_quantised or is_narrow(own) else tolerance
            if self.is_customised:  # a hook that adds noise does not agree with itself either
                tolerance = max(tolerance, 3 * logit_distance(self._own_logits(tokens), self._own_logits(tokens)))
        if error > tolerance:
            raise InputError(
                f"unsupported architecture: on {length} tokens, decoding over a causal cache misses the model's own "
                f"logits by {error:.1%}, so it attends both ways, sees what its cache lacks, or mixes positions "
                "or samples"
            )

    def _error(self, tokens: list[int], pads: bool) -> float:
        self._measure(tokens[:3])
        self._pads = pads
        texts = [tokens[::-1], tokens[-max(len(tokens) // 2, 3) :] if pads else tokens]
        # The last token but one is decoded too, unless a user's hook may treat the last position differently.
        decoded = 1 if self.is_customised else 2
        cache = self._filled([text[: len(text) - decoded + 1] for text in texts])
        for back in range(-decoded, 0):
            for _ in range(2):  # a second run must change nothing
                found = self.step(cache.lengths.new_tensor([text[back] for text in texts]), cache).logits
            cache.advance()
        return max(logit_distance(own, self._own_logits(text)) for own, text in zip(found, texts, strict=True))

    def _own_logits(self, tokens: list[int]) -> Tensor:
        return self._whole_texts(*self._padded([tokens]), with_logits=True).own_logits()[0, -1]

    def _measure(self, tokens: list[int]) -> None:
        """The sizes of the model's output and of its cache."""
        own = self._network
        output = own(self._padded([tokens])[0], True, **own.caching(None))
        if not (layers := attention_layers(output.cache)):
            raise InputError(
                f"steering edits a cache of keys and values, but this {own.config.model_type} returns none"
            )
        self.vocabulary, self.width = output.own_logits().shape[-1], output.hidden.shape[-1]
        if self.vocabulary > (embedded := len(own.model.get_input_embeddings().weight)):
            raise InputError(
                f"the language-model head must score the {embedded} embedded tokens, not {self.vocabulary}"
            )
        self.cached_layers = list(layers)
        self.kv_heads = [max(layer.keys.shape[1], layer.values.shape[1]) for layer in layers.values()]
        self._entry_width = max(part.shape[3] for _, part in parts_of(output.cache))
        self._state_bytes = sum(state.nbytes for state in other_states(output.cache))


@torch.no_grad()
def store_entries(cache: KVCache, rows: Tensor, past: Any, newest: int | None = None) -> None:
    """Copy what `past` holds, or its `newest` entries, to the ends of these rows."""
    ends = cache.lengths[rows, None]
    for place, part in parts_of(past):
        part = part[:, :, -(newest or part.shape[2]) :].to(cache.entries)
        # Padding wraps round to entries beyond the row's length, which do not count.
        positions = ends + torch.arange(-part.shape[2], 0, device=rows.device)
        cache.entries[place][:, : part.shape[1], :, : part.shape[3]][rows[:, None], :, positions] = part.transpose(1, 2)


def read_entries(cache: KVCache, rows: Tensor, like: Any) -> list[Tensor]:
    """The ends of these rows, in the sizes, dtype and place of each of `parts_of(like)`."""
    ends, parts = cache.lengths[rows, None], []
    for place, part in parts_of(like):
        positions = (ends + torch.arange(-part.shape[2], 0, device=rows.device)).clamp_min(0)
        own = cache.entries[place][:, : part.shape[1], :, : part.shape[3]][rows[:, None], :, positions]
        parts.append(own.transpose(1, 2).to(part))
    return parts


def _groups(cache: KVCache) -> list[_Group]:
    assert isinstance(cache, GeneralCache)
    return cache.own_groups()


def _with_entries(cache: GeneralCache, group: _Group, window: WindowGradient | None) -> Any:
    """A cache for the model to use up."""
    if (past := mapped(group.past, Tensor.clone)) is not None:
        rows = cache.index(group)
        parts = (
            read_entries(cache, rows, past)
            if window is None
            else _Entries.apply(window.anchor, cache, rows, past, window)
        )
        set_parts(past, list(parts))
    return past


class _Entries(torch.autograd.Function):
    """Reads the entries, and leaves their gradient in a window."""

    @staticmethod
    def forward(ctx: Any, _: Tensor, cache: KVCache, rows: Tensor, past: Any, window: WindowGradient) -> Any:
        ctx.inputs = rows, cache.lengths[rows], window
        return tuple(part.detach() for part in read_entries(cache, rows, past))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        rows, lengths, window = ctx.inputs
        ages = lengths[:, None] - window_positions(lengths, window.values.shape[4], window.recent)
        for number, gradient in enumerate(gradients):
            _, heads, held, width = gradient.shape
            columns = (held - ages)[:, None, :, None]  # below 0 for an entry that a sliding window has dropped
            own = gradient.to(window.values).gather(2, columns.clamp(0, held - 1).expand(-1, heads, -1, width))
            window.values[divmod(number, 2)][rows, :heads, :, :width] = own * ((columns >= 0) & (columns < held))
        return (None,) * 5


def _in_order(parts: Sequence[Tensor], indices: list[Tensor]) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(list(parts))[torch.cat(indices).argsort()]


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as failure:  # a model's code can raise anything
        cause = f"{type(failure).__name__}: {' '.join(str(failure).split())[:160]}"
        raise InputError(f"unsupported architecture: {what} ({cause})") from failure
