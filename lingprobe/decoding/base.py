"""What both decoders share: the model's parts and sizes, and the reading of whole texts."""

from __future__ import annotations

import inspect
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lingprobe.decoding import Decoder
from lingprobe.decoding.kv_cache import KVCache
from lingprobe.decoding.linear import FrozenLinear, FusedGelu, Packer, apply_linear
from lingprobe.decoding.shift import Place, Shift, Vectors, shifting
from lingprobe.models.adapters import embedding_scale, embedding_table
from lingprobe.models.capture import like_lengths
from lingprobe.models.quantised import is_quantised
from lingprobe.models.sites import HEADS, RESIDUAL, SITES
from lingprobe.models.spec import Layout, ModelSpec, find_model_spec
from lingprobe.models.working_copy import FastGelu, is_customised, is_spread, plain_copy, speed_up
from lingprobe.utils.errors import InputError
from lingprobe_kernels import Operations

_TOKENS_AT_ONCE = 1024
_LOGIT_ROWS, _LOGITS_AT_ONCE = 128, 2**26
# Hooks ban tokens with -inf, of which a divergence would make NaN.
_MIN_LOGIT = -1e4
_CONTEXT_SETTINGS = "max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length"
_UNLIMITED_CONTEXT = 2**17


class Output(NamedTuple):
    hidden: Tensor  # [rows, tokens, width], after the final norm, in the model's dtype
    logits: Tensor | None  # if the whole model ran, and they were asked for
    cache: Any = None  # transformers' own, if the model kept one

    def own_logits(self, *index: Tensor) -> Tensor:
        """In fp32, at these rows and positions, or at all."""
        assert self.logits is not None
        return self.logits[index].float().clamp_min(_MIN_LOGIT)


class _HaveStates(Exception):
    """Ends a pass before the language-model head."""


class Network:
    """A copy of a user's model, which is ours to change, and where its parts are."""

    def __init__(self, model: Any, device: torch.device, is_customised: bool) -> None:
        from transformers import PreTrainedModel

        self.model, self.device, self.is_customised = model, device, is_customised
        # Inside any adapter or multimodal wrapper, the body is the innermost model that embeds the tokens.
        table = model.get_input_embeddings()
        around = [own for own in model.modules() if isinstance(own, PreTrainedModel) and table in own.modules()]
        self.body: Any = min(around, key=lambda own: len(list(own.modules())))
        self.config = self.body.config.get_text_config(decoder=True)
        lists = [part for part in self.body.modules() if isinstance(part, nn.ModuleList | nn.Sequential)]
        self.blocks: Any = max(lists, key=lambda own: len(list(own.modules())), default=nn.ModuleList())
        self._keywords = [inspect.signature(type(own).forward).parameters for own in around]
        self.lock = threading.RLock()  # a hook on the body would see other threads' passes too

    def copy(self) -> Network:
        return Network(plain_copy(self.model, None, None), self.device, self.is_customised)

    @property
    def is_quantised(self) -> bool:
        return getattr(self.model, "is_quantized", False) or any(map(is_quantised, self.model.modules()))

    def takes(self, keyword: str) -> bool:
        return any(keyword in own for own in self._keywords)

    def caching(self, past: Any) -> dict[str, Any]:
        """The options that continue a cache, or start one. transformers has renamed `past_key_values` to `cache`."""
        name = "cache" if self.takes("cache") else "past_key_values"
        return {"use_cache": True} | ({} if past is None else {name: past})

    def __call__(self, inputs: Tensor, with_logits: bool, **options: Any) -> Output:
        """Call the whole model as its user does, on tokens, [rows, tokens], or on embeddings."""
        outputs: list[Any] = []

        def keep(module: Any, arguments: Any, output: Any) -> None:
            outputs.append(output)
            if not with_logits:
                raise _HaveStates

        options["inputs_embeds" if inputs.is_floating_point() else "input_ids"] = inputs
        options.setdefault("attention_mask", inputs.new_ones(inputs.shape[:2], dtype=torch.long))
        logits = None
        with self.lock, self.body.register_forward_hook(keep), suppress(_HaveStates):
            logits = self.model(**options, return_dict=True).logits.to(self.device)
        parts = list(outputs[-1].values() if isinstance(outputs[-1], dict) else outputs[-1])
        cache = next((part for part in parts if hasattr(part, "get_seq_length")), None)
        return Output(parts[0].to(self.device), logits, cache)

    @property
    def context(self) -> int:
        """The most tokens that it reads."""
        stated = [getattr(self.config, name, None) for name in _CONTEXT_SETTINGS]
        limit = next((size for size in stated if isinstance(size, int) and size > 0), _UNLIMITED_CONTEXT)
        rope = getattr(self.config, "rope_parameters", None) or {}
        # Past its first length, longrope changes every frequency, and the cache has to be made anew.
        kinds = [own for own in (rope, *rope.values()) if isinstance(own, dict) and own.get("rope_type") == "longrope"]
        return min([limit, *(own.get("original_max_position_embeddings", limit) for own in kinds)])


def steerable_copy(model: Any, device: torch.device, dtype: torch.dtype | None) -> Network:
    """Refuses what no decoder can run. A model that a device map spreads stays where it is."""
    config = model.config.get_text_config(decoder=True)
    if model.config.is_encoder_decoder:
        raise InputError(f"steering takes a causal language model, but {config.model_type} is an encoder-decoder")
    both_ways = getattr(config, "use_bidirectional_attention", None) not in (None, False, "vision")
    if both_ways or getattr(config, "is_causal", None) is False:
        raise InputError("the model is configured for bidirectional attention, but steering takes a causal one")
    if model.get_output_embeddings() is None:
        raise InputError(f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM")
    with suppress(NotImplementedError):
        if hasattr(model.get_input_embeddings(), "weight"):
            _require_plain_adapters(model)
            is_apart = is_spread(model) and len({weight.device for weight in model.parameters()}) > 1
            own = Network(plain_copy(model, None if is_apart else device, dtype), device, is_customised(model))
            _use_portable_attention(own.body.config)
            return own
    raise InputError("unsupported architecture: the model has no single table of token embeddings")


def _require_plain_adapters(model: Any) -> None:
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise InputError("steering takes adapters that change weights, such as LoRA; this one acts on the prompt")


def _use_portable_attention(config: Any) -> None:
    """The model's own attention, in a form that takes fp32, has gradients, and applies any soft cap."""
    own = config._attn_implementation
    own = "sdpa" if "flash" in str(own) or own == "flex_attention" else own
    is_capped = getattr(config, "attn_logit_softcapping", None)
    config._attn_implementation = "eager" if own == "sdpa" and is_capped else own


class ModelDecoder(Decoder):
    """A `Decoder` of a transformers model. It also reads whole texts, for attributes and for evaluation."""

    kind: str  # "fused" or "general"
    vocabulary: int
    width: int
    cached_layers: list[int]  # the layer, from 0, of each part of the cache
    kv_heads: list[int]  # in each of those

    def __init__(self, own: Network, fast: Network, operations: Operations) -> None:
        """`fast` is a copy of `own`, which is given faster modules here. `own` is kept as it is, for trials."""
        self._own, self._fast, self._packer = own, fast, Packer(operations, own.device)
        self.operations, self.device, self.dtype = operations, own.device, own.model.dtype
        self.name: str = own.model.name_or_path or type(own.model).__name__
        self.is_customised, self.context = own.is_customised, own.context
        self.blocks, self.layers, self.embeddings = fast.blocks, len(fast.blocks), fast.model.get_input_embeddings()
        self._tied = getattr(fast.model.get_output_embeddings(), "weight", None) is self.embeddings.weight
        gelu = partial(FusedGelu, operations) if operations.name == "numba" else FastGelu
        speed_up(fast.model, partial(FrozenLinear, self._packer), gelu)

    def for_length(self, length: int) -> ModelDecoder:
        """The decoder to use for texts of up to so many tokens."""
        return self

    def heads_of(self, layer: int) -> int:
        """The number of query heads of a layer, which counts from 0."""
        config = self._own.config
        return int(getattr(config, "per_layer_config", {layer: config})[layer].num_attention_heads)

    def site_width(self, site: str) -> int:
        """Raises `InputError` for a site that the model lacks."""
        return SITES[site].width(self._spec[0])

    @torch.no_grad()
    def read_one(self, tokens: list[int]) -> tuple[KVCache, Tensor]:
        """A text's cache, and its final hidden states, [tokens, width]."""
        decoder = self.for_length(len(tokens))
        cache = decoder.new_cache([len(tokens)], len(tokens))
        return cache, decoder._read_into(cache, tokens)

    @torch.no_grad()
    def mean_states(self, texts: Sequence[Sequence[int]], advance: Callable[[int], None] = lambda _: None) -> Tensor:
        """[texts, width]: what an attribute head reads. `advance` is told the count of tokens just read."""
        means = torch.zeros(len(texts), self.width, dtype=torch.float32, device=self.device)
        for batch in self._batches(texts):
            lengths = [len(texts[index]) for index in batch]
            hidden = self._run([texts[index] for index in batch], with_logits=False)[0]
            sums = zeros_past_ends(hidden, lengths).sum(1)
            means[batch] = sums / sums.new_tensor(lengths)[:, None]
            advance(sum(lengths))
        return means

    @torch.no_grad()
    def log_probabilities(self, texts: Sequence[Sequence[int]], given: int | Sequence[int]) -> list[list[float]]:
        """Of each text's tokens, but for the first `given`: one number for all texts, or one for each."""
        firsts = [given] * len(texts) if isinstance(given, int) else given
        results: list[list[float]] = [[] for _ in texts]
        for batch in self._batches(texts, with_logits=True):
            _, logits = self._run([texts[index][:-1] for index in batch], with_logits=True)
            wanted = [
                (row, at - 1, texts[i][at]) for row, i in enumerate(batch) for at in range(firsts[i], len(texts[i]))
            ]
            for part in torch.tensor(wanted, dtype=torch.long, device=self.device).view(-1, 3).split(_LOGIT_ROWS):
                rows, positions, tokens = part.T
                scores = logits(rows, positions).log_softmax(1).gather(1, tokens[:, None])[:, 0]
                for row, score in zip(rows.tolist(), scores.tolist(), strict=True):
                    results[batch[row]].append(score)
        return results

    @torch.no_grad()
    def likeliest_next(self, texts: Sequence[Sequence[int]], count: int) -> list[dict[int, float]]:
        """For each text, the `count` likeliest next tokens with their probabilities."""
        results: list[dict[int, float]] = [{} for _ in texts]
        for batch in self._batches(texts, with_logits=True):
            _, logits = self._run([texts[index] for index in batch], with_logits=True)
            ends = torch.tensor([(row, len(texts[index]) - 1) for row, index in enumerate(batch)], device=self.device)
            best = logits(*ends.T).softmax(1).topk(min(count, self.vocabulary))
            for index, tokens, shares in zip(batch, best.indices.tolist(), best.values.tolist(), strict=True):
                results[index] = dict(zip(tokens, shares, strict=True))
        return results

    @torch.no_grad()
    def text_log_probabilities(self, tokens: Sequence[int], added: Vectors | None = None, first: int = 1) -> Tensor:
        """[tokens - first + 1, vocabulary]: of the token after the first `first` tokens, after one more, and so on."""
        shift = Shift(added, torch.ones(1, device=self.device)) if added else None
        positions = torch.arange(first - 1, len(tokens), device=self.device)
        return self._run([tokens], True, shift)[1](torch.zeros_like(positions), positions).log_softmax(1)

    @abstractmethod
    def _read_into(self, cache: KVCache, tokens: list[int]) -> Tensor:
        """Fill a cache of one row. Returns the final hidden states, [tokens, width], in fp32."""

    @abstractmethod
    def _whole_texts(self, tokens: Tensor, positions: Tensor, with_logits: bool) -> Output:
        """Right-padded texts, with no cache."""

    def _logits(self, output: Output, *index: Tensor) -> Tensor:
        return output.own_logits(*index)

    def _run(
        self, texts: Sequence[Sequence[int]], with_logits: bool, shift: Shift | None = None
    ) -> tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]:
        """The final hidden states, and a function from rows and positions to their logits."""
        tokens, positions = self._padded(texts)
        decoder = self.for_length(tokens.shape[1])
        with decoder._shifting(shift, positions):
            output = decoder._whole_texts(tokens, positions, with_logits)
        return output.hidden, partial(decoder._logits, output)

    def _padded(self, texts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """[texts, longest], padded on the right, and the positions, [1, longest]."""
        longest = max(map(len, texts))
        padded = torch.tensor([[*tokens, *[0] * (longest - len(tokens))] for tokens in texts], device=self.device)
        return padded, torch.arange(longest, device=self.device)[None]

    def _batches(self, texts: Sequence[Sequence[int]], with_logits: bool = False) -> Iterator[list[int]]:
        """A user's code is shown no padding, which it could take for the end of a text."""
        size = min(_TOKENS_AT_ONCE, _LOGITS_AT_ONCE // self.vocabulary) if with_logits else _TOKENS_AT_ONCE
        for batch in like_lengths(texts, size):
            yield from (list(part) for _, part in groupby(batch, lambda index: self.is_customised * len(texts[index])))

    def _shifting(self, shift: Shift | None, positions: Tensor) -> AbstractContextManager[object]:
        return nullcontext() if shift is None else shifting(shift, positions, self._locate)

    def _locate(self, site: str, layer: int) -> Place:
        """Where a probe reads this site."""
        spec, paths = self._spec
        self.site_width(site)
        if site == HEADS and layer not in spec.projections:
            raise InputError(f"layer {layer} of {self.name} has no heads whose outputs can be changed")
        module, side = SITES[site].locate(spec, layer)
        return Place(self._fast.body.get_submodule(paths[module]), side, spec.layout if site == RESIDUAL else Layout())

    @cached_property
    def _spec(self) -> tuple[ModelSpec, dict[nn.Module, str]]:
        body = self._own.copy().body
        return find_model_spec(body), {module: path for path, module in body.named_modules()}

    def _expected_embedding(self, probabilities: Tensor) -> Tensor:
        expected = apply_linear(probabilities.to(self.embeddings.weight.dtype), *self._embedding_products)
        return expected * embedding_scale(self.embeddings)

    @cached_property
    def _embedding_products(self) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
        """From the vocabulary to an embedding, and back. A tied head has both already."""
        head = self._fast.model.get_output_embeddings()
        if not (self._tied and isinstance(head, FrozenLinear)):
            table = embedding_table(self._own.model.get_input_embeddings())
            head = FrozenLinear(self._packer, table[: self.vocabulary], None)
        return head.transposed, head.product


def zeros_past_ends(hidden: Tensor, lengths: Sequence[int]) -> Tensor:
    """The states of right-padded texts, [texts, longest, width], in fp32."""
    ends = torch.tensor(lengths, device=hidden.device)
    return hidden.float().masked_fill_(
        (torch.arange(hidden.shape[1], device=ends.device) >= ends[:, None])[..., None], 0
    )
